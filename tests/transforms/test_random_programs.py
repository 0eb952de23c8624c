"""Seeded random programs that nest grad, vmap, scan, cond and while_loop, against PyTorch in float64."""

import numpy as np
import pytest
import torch

from tests.backends import open_backend
from tests.transforms.programs import IN_OPS, IN_TORCH, Programs, to_second_order
from veles_lite import jit
from veles_lite.testing import TOLERANCE, assert_close

# How many seeds `make test` takes, and `make test-slow`, and `make test-full`.
SEEDS = {"numpy": (30, 150, 600), "cpu": (2, 8, 60), "cpu-width4": (0, 1, 15), "opencl": (0, 1, 15)}
SEEDS |= {"opencl-gpu": (0, 1, 15), "cuda": (0, 2, 20)}


def runs():
    """Each backend gets other seeds."""
    for number, (label, (quick, slow, sweep)) in enumerate(SEEDS.items()):
        for place in range(sweep):
            marks = [] if place < quick else pytest.mark.slow if place < slow else pytest.mark.sweep
            yield pytest.param(label, 1000 * number + place, marks=marks)


def compare(seed, device):
    programs, rng = Programs(seed), np.random.default_rng(seed)
    program = programs.program(depth=2 + seed % 2)
    given = rng.standard_normal((3, rng.choice([2, 3, 5]), rng.choice([4, 7, 16, 19])), np.float32)
    expected = to_second_order(IN_TORCH, program, *torch.tensor(given, dtype=float))
    dtype, tolerance = (np.float64, 1e-9) if device.backend == "numpy" else (np.float32, TOLERANCE)
    found = jit(lambda *arrays: to_second_order(IN_OPS, program, *arrays), device=device)(*given.astype(dtype))
    for order, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        assert theirs.isfinite().all()
        assert_close(np.asarray(ours), theirs.detach(), f"order {order} of {' '.join(programs.names)}", tolerance)


@pytest.mark.parametrize(("label", "seed"), list(runs()))
def test_a_program_agrees_with_pytorch(label, seed):
    compare(seed, open_backend(label))
