"""A batch norm's statistics in the epilogue of a CPU's convolution."""

import numpy as np
import pytest

from tests.backends import open_backend
from tests.compiler.test_weight_orders import files_of
from tests.devices.cpu.test_many_cores import device_with
from veles_lite import jit, ops
from veles_lite.ops.normalization import batch_norm

MOMENTS = "cpu/moments.cl"
# For each kernel: the images, the weights, and the settings.
PRODUCTS = {
    "matmul": ((5, 21, 23, 7), (1, 1, 7, 37), {}),
    "winograd": ((4, 18, 23, 32), (3, 3, 32, 35), {}),
    "correlate": ((5, 41, 37, 3), (3, 2, 3, 21), {"stride": 2}),
    "grouped": ((3, 25, 30, 18), (3, 3, 2, 18), {"groups": 9}),
}


def statistics(device, name, *, mean=0.0, bias=None):
    images, kernel, settings = PRODUCTS[name]
    rng = np.random.default_rng(0)
    x, weights = rng.standard_normal(images, np.float32) + mean, rng.random(kernel, np.float32)

    def normalized(x, weights, shift):
        y = ops.conv(x, weights, **settings)
        y = y if bias is None else y + shift
        return y, *batch_norm(y, ops.ones(kernel[-1]), ops.zeros(kernel[-1]), 0)[:3]

    compiled = jit(normalized, device=device)
    results = compiled(x, weights, np.full(kernel[-1], bias or 0, np.float32))
    return [np.asarray(values, np.float64).reshape(-1, kernel[-1]) for values in results], files_of(compiled)


def check(label, name, **options):
    (y, standard, mean, variance), files = statistics(open_backend(label), name, **options)
    np.testing.assert_allclose(variance[0], y.var(axis=0), rtol=1e-6)
    np.testing.assert_allclose(mean[0], y.mean(axis=0), rtol=2e-7, atol=1e-6 * y.std(axis=0).max())
    np.testing.assert_allclose(standard, (y - y.mean(axis=0)) / y.std(axis=0), atol=4e-6)
    return files


@pytest.mark.parametrize("name", [pytest.param(n, marks=[] if n == "matmul" else pytest.mark.slow) for n in PRODUCTS])
def test_they_are_accurate_however_large_the_mean(name):
    for mean in 0.0, 1e4:
        assert {f"cpu/{name}.cl", MOMENTS} <= {*check("cpu-width8", name, mean=mean)}


def test_and_behind_a_bias():
    assert MOMENTS in check("cpu", "matmul", bias=3e4)


@pytest.mark.sweep
@pytest.mark.parametrize("label", ["cpu", "cpu-width4", "opencl-width16"])
@pytest.mark.parametrize("name", PRODUCTS)
def test_in_other_widths(label, name):
    assert MOMENTS in check(label, name, mean=100.0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["matmul", "winograd"])
def test_the_number_of_threads_changes_no_bit(name):
    few, many = (statistics(device_with(threads, 8), name)[0] for threads in (1, 7))
    assert [values.tobytes() for values in few] == [values.tobytes() for values in many]


def test_a_users_own_variance_gains_too():
    rng = np.random.default_rng(0)
    x, weights = rng.standard_normal((5, 21, 23, 7), np.float32), rng.random((1, 1, 7, 37), np.float32)

    def variance(x, weights):
        y = ops.conv(x, weights)
        deviations = y - ops.mean(y, (0, 1, 2))
        return ops.mean(deviations * deviations, (0, 1, 2))

    compiled = jit(variance, device=open_backend("cpu"))
    np.testing.assert_allclose(compiled(x, weights), (x.astype(float) @ weights[0, 0]).var((0, 1, 2)), rtol=1e-6)
    assert MOMENTS in files_of(compiled)
