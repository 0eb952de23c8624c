"""Random programs give each sequence what it gives alone, whatever its padding holds, or they raise."""

import numpy as np
import pytest

from tests.ops.sequence_programs import FEATURES, Program
from veles_lite import BadFormatError
from veles_lite.sequences import Sequences, padded_sequences
from veles_lite.testing import assert_close


def results(program, x, device):
    """The output, and the gradients of the inputs and the weights."""
    y = program(x, device)
    dx = program.backward(np.broadcast_to(np.arange(1, 1 + FEATURES), y.shape))
    return y, dx, np.concatenate([weights.gradient.read().ravel() for weights in program.parameters()])


def with_garbage(items, room, fill):
    padded = np.full((len(items), max(map(len, items)) + room, FEATURES), fill, items[0].dtype)
    for row, item in zip(padded, items, strict=True):
        row[: len(item)] = item
    return padded_sequences(padded, Sequences(items).lengths)


def is_refused(seed, device):
    """Otherwise it is compared. What fails on one sequence alone must fail on the batch, and doesn't count."""
    random, program = np.random.default_rng([seed, 1]), Program(seed)
    dtype, tolerance = (np.float64, 1e-9) if device == "numpy" else (np.float32, 1e-4)
    counts = random.integers(1 + (seed % 3 > 0), 9, (2, random.integers(1, 4)))
    items = {
        key: [random.standard_normal((count, FEATURES)).astype(dtype) for count in own]
        for key, own in zip(("x", "other"), counts, strict=True)
    }
    batch = {key: with_garbage(own, random.integers(2), program.fill) for key, own in items.items()}
    try:
        singles = [{"x": x[None], "other": other[None]} for x, other in zip(*items.values(), strict=True)]
        ys, dxs, dws = zip(*(results(program, x, "numpy") for x in singles), strict=True)
    except BadFormatError:
        if not any(name == "computed lengths" for _, name in program.plan):
            with pytest.raises(BadFormatError):
                program(batch, device)
        return False
    try:
        y, dx, dw = results(program, batch, device)
    except BadFormatError:
        return True
    what = f"seed {seed}, {program.plan}"
    assert_close(y, np.concatenate(ys), f"the output of {what}", tolerance)
    assert_close(dw, sum(dws), f"the weights' gradient of {what}", tolerance)
    for key, own in items.items():
        found = [row[: len(item)] for row, item in zip(np.asarray(dx[key]), own, strict=True)]
        expected = np.vstack([one[key][0] for one in dxs])
        assert_close(np.vstack(found), expected, f"{key}'s gradient of {what}", tolerance)
    return False


@pytest.mark.parametrize("first", [0, *(pytest.param(first, marks=pytest.mark.slow) for first in (100, 200, 300))])
def test_on_numpy(first):
    refused = [seed for seed in range(first, first + 100) if is_refused(seed, "numpy")]
    assert len(refused) <= 3, refused


@pytest.mark.parametrize("seed", range(1000, 1004))
def test_on_the_cpu(seed):
    assert not is_refused(seed, "cpu")
