"""A store that changes some rows of an array leaves the others alone, as a key-value cache needs."""

import re

import numpy as np
import pytest

from tests.backends import EVERY_SHAPE, open_backend
from veles_lite import Array, jit, ops
from veles_lite.kernels.source import kernel_source


@pytest.mark.parametrize("label", EVERY_SHAPE)
@pytest.mark.parametrize("other_rows", [0, 1], ids=["same rows", "other rows"])
def test_only_the_chosen_rows_change(label, other_rows):
    before = np.random.default_rng(0).random((2, 3, 50, 37), np.float32)
    (first, second), device = map(Array, before), open_backend(label)

    @jit(device=device)
    def update(new, chosen):
        rows = chosen[0][:, None]
        first.write(ops.where(rows, new, first))
        second.write(ops.where(chosen[1][:, None] if other_rows else rows, new + second, second))

    new, chosen = np.ones((3, 1, 37), np.float32), np.arange(50) % [[7], [9]] == 3
    update(new, chosen)
    assert np.array_equal(first.read(), np.where(chosen[0][:, None], new, before[0]))
    assert np.array_equal(second.read(), np.where(chosen[other_rows][:, None], new + before[1], before[1]))
    (program,) = update.programs
    launches = [launch for step in program.executable.steps(0) for launch in step.launches]
    text = "".join(kernel_source(launch, device.backend, device.target) for launch in launches)
    assert other_rows or re.search(r"if \((any\()?value", text)
