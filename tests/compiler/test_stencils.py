"""Kernels that read through pads, rolls and concatenations: their values, and how few they are."""

import numpy as np
import pytest

from tests.backends import FORCED, open_backend
from tests.compiler.moves import Moves, input_for
from veles_lite import jit, ops
from veles_lite.parity.fused import FusedLayers
from veles_lite.parity.operations import Operations
from veles_lite.testing import assert_close, check_parity

QUICK = {"cpu": 8, "cpu-width8": 3, "cpu-width4": 3, "opencl-gpu": 1, "cuda": 3}


def runs():
    """Each backend gets other seeds."""
    for number, label in enumerate(dict.fromkeys([*QUICK, *FORCED])):
        for place in range(40):
            yield pytest.param(label, 1000 * number + place, marks=[pytest.mark.sweep] * (place >= QUICK.get(label, 0)))


def compare(seed, device, fuse):
    def make():
        return FusedLayers([Operations(lambda x: Moves(seed, ops).build(x))], fuse)

    assert check_parity(make, device, input=input_for(seed)) <= 1e-4


@pytest.mark.parametrize(("label", "seed"), list(runs()))
@pytest.mark.slow
def test_a_random_program_and_its_gradient_agree_with_the_reference(label, seed):
    for fuse in (True, False):
        compare(seed, open_backend(label), fuse)


@pytest.mark.parametrize("seed", range(30))
def test_the_reference_moves_values_as_numpy_does(seed):
    x = input_for(seed)
    assert_close(jit(lambda x: Moves(seed, ops).build(x), device="numpy")(x), Moves(seed, np).build(x))
