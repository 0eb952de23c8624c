"""Products with a few rows, as in generating a token."""

import importlib

import numpy as np
import pytest

from tests.backends import open_backend
from veles_lite import Workflow, jit, ops
from veles_lite import units as u
from veles_lite.testing import assert_close

pytestmark = pytest.mark.slow

SIZES = [(1, 300, 24), (1, 1, 1), (3, 77, 1030), (8, 520, 10), (2, 4, 4100)]


@pytest.mark.parametrize("label", ["cuda", "opencl-gpu64", pytest.param("opencl-gpu1", marks=pytest.mark.sweep)])
@pytest.mark.parametrize(("rows", "k_size", "columns"), SIZES)
def test_either_side_may_be_transposed(label, rows, k_size, columns):
    rng = np.random.default_rng(0)
    x, w, bias = (rng.standard_normal(s, np.float32) for s in [(2, rows, k_size), (2, k_size, columns), columns])

    def products(x, w, turned_x, turned_w, bias):
        return x[1] @ w[1] + bias, ops.tanh(x @ turned_w.mT / 9), turned_x.mT @ turned_w.mT

    given = x, w, x.mT.copy(), w.mT.copy(), bias
    for actual, expected in zip(
        *(jit(products, device=on)(*given) for on in (open_backend(label), "numpy")), strict=True
    ):
        assert_close(np.asarray(actual), np.asarray(expected))


@pytest.mark.parametrize("precision", ["tf32", "bfloat16", "float64"])
def test_it_rounds_as_numpy_does(precision):
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((2, 72), np.float32), rng.standard_normal((72, 72), np.float32)
    on = open_backend("cuda"), "numpy"
    actual, expected = (jit(lambda x, w: x @ w + x @ w.T, device=own, precision=precision)(x, w) for own in on)
    assert_close(np.asarray(actual), np.asarray(expected), tolerance=1e-6)


@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 768, 768), (1, 3072, 768), (8, 768, 3072)])
def test_a_dense_layer_takes_one_launch_that_fills_the_gpu(rows, inputs, outputs):
    kernels = importlib.import_module("benchmarks.gpu_kernels")
    flow, layer = Workflow(), u.FullyConnected(outputs)
    layer.input = u.Tensor(np.zeros((rows, inputs), np.float32))
    layer.output.keep()
    flow.end_point.link_from(layer.link_from(flow.start_point))
    ((_, launch),) = kernels.planned_launches(flow)
    assert launch.name == "few_rows" and launch.grid.groups >= 0.7 * kernels.H100.cores
    assert kernels.resources(launch, 90).spilled_bytes == 0
