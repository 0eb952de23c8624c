"""The sigmoid and tanh of ocl/activations/squashing.cl, against float64."""

import numpy as np
import pytest

from tests.backends import open_backend
from veles_lite import jit, ops

pytestmark = pytest.mark.parametrize("label", ["cpu", "cpu-width4", "opencl-gpu", "cuda"])

X = np.concatenate([np.linspace(0, 12, 30_000), np.geomspace(1e-30, 87, 10_000)]).astype(np.float32)
ENDS = np.array([-np.inf, -1e30, -200, 0, 200, 1e30, np.inf, np.nan], np.float32)


def squashed(label, x):
    return [*map(np.asarray, jit(lambda x: (ops.tanh(x), ops.sigmoid(x)), device=open_backend(label))(x))]


def ulps(ours, exact):
    return (np.abs(ours - exact) / np.spacing(np.abs(exact).astype(np.float32))).max()


def test_both_are_within_four_ulp_and_tanh_is_odd(label):
    x = np.stack([X, -X])
    tanh, sigmoid = squashed(label, x)
    assert ulps(tanh, np.tanh(x.astype(float))) <= 4
    assert ulps(sigmoid, 1 / (1 + np.exp(-x.astype(float)))) <= 4
    assert np.array_equal(tanh[0], -tanh[1])
    assert max(tanh.max(), sigmoid.max()) == 1


def test_both_reach_their_limits_and_keep_nan(label):
    tanh, sigmoid = squashed(label, ENDS)
    np.testing.assert_array_equal(tanh, [-1, -1, -1, 0, 1, 1, 1, np.nan])
    np.testing.assert_array_equal(sigmoid, [0, 0, 0, 0.5, 1, 1, 1, np.nan])
