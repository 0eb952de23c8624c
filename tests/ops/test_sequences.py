"""The time of sequences of unequal length, and the operations that go by each one's own end."""

import numpy as np
import pytest

from veles_lite import BadFormatError, jit, ops
from veles_lite.testing import assert_close
from veles_lite.units import Sequences

LENGTHS = [5, 7, 3, 4]
X = Sequences([np.random.default_rng(n).standard_normal((n, 2)).astype(np.float32) for n in LENGTHS])


def test_lengths_and_padded(device):
    lengths, (plain, mask) = jit(lambda x: (ops.lengths(x[:, 1:]), ops.padded(x + 1)), device=device)(X)
    inside = np.arange(7) < X.lengths[:, None]
    assert np.asarray(lengths).tolist() == [4, 6, 2, 3]
    assert np.array_equal(mask, inside)
    assert_close(plain, (X.padded + 1) * inside[..., None])


def test_a_plain_array_is_all_steps():
    lengths, (plain, mask) = jit(lambda x: (ops.lengths(x), ops.padded(x)), device="numpy")(X.padded)
    assert np.asarray(lengths).tolist() == [7] * 4
    assert np.asarray(mask).all()
    assert_close(plain, X.padded)


def test_computed_lengths(device):
    mean = jit(lambda x, n: ops.with_lengths(x, n - 1).mean(1), device=device)
    assert_close(mean(X.padded, X.lengths), [x[:-1].mean(0) for x in X])


def test_the_way_back_gives_the_same_time():
    doubled = jit(lambda x: x + ops.with_lengths(ops.padded(x)[0], ops.lengths(x)), device="numpy")(X)
    assert doubled.lengths.tolist() == LENGTHS
    assert_close(doubled.padded, 2 * X.padded)


@pytest.mark.parametrize("lengths", [[1, 2, 3], [1.0, 2.0, 3.0, 4.0], [1, 2, 3, 8], [0, 1, 2, 3]])
def test_bad_lengths_are_refused(lengths):
    with pytest.raises(BadFormatError, match="with_lengths needs"):
        jit(lambda x: ops.with_lengths(x, np.array(lengths)), device="numpy")(X.padded)
