"""The short function that a CPU computes GELUs with."""

import math

import numpy as np
import pytest

from tests.backends import open_backend
from veles_lite import grad, jit, ops
from veles_lite.units.layers.activations import gelu

X = np.concatenate([np.linspace(-8, 8, 40_001), np.geomspace(1e-20, 1, 99), -np.geomspace(1e-20, 1, 99)], dtype="f")


def with_its_slope(function, device):
    return jit(lambda x: (function(x), grad(lambda x: ops.sum(function(x)))(x)), device=device)


def operations(compiled):
    groups = next(iter(compiled.programs)).executable.groups
    return {getattr(node.op, "name", "") for group in groups for node in group.nodes}


@pytest.mark.parametrize("label", ["cpu", "cpu-width8", "opencl"])
def test_it_and_its_slope_are_right_to_the_last_bits(label):
    compiled = with_its_slope(gelu, open_backend(label))
    (y, slope), (exact, exact_slope) = compiled(X), with_its_slope(gelu, "numpy")(X.astype(float))
    assert (np.abs(np.asarray(y) - np.asarray(exact)) <= 2e-7 * np.abs(X)).all()
    assert np.abs(np.asarray(slope) - np.asarray(exact_slope)).max() < 2.5e-7
    assert operations(compiled).isdisjoint({"erf", "exp"})


def test_far_out_it_is_what_numpy_gives():
    x = np.float32([np.inf, -np.inf, np.nan, 1e15, -1e15, 0])
    for ours, wanted in zip(*(with_its_slope(gelu, own)(x) for own in (open_backend("cpu"), "numpy")), strict=True):
        np.testing.assert_array_equal(ours, wanted)


def test_a_users_own_erf_keeps_the_digits_of_its_slope():
    x = np.float32([5, 7])
    slope = with_its_slope(lambda x: 0.5 * (1 + ops.erf(x * math.sqrt(0.5))), open_backend("cpu"))(x)[1]
    np.testing.assert_allclose(slope, np.exp(-x * x / 2) / math.sqrt(2 * math.pi), 1e-4)
