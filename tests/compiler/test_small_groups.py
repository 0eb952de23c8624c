"""A CPU's convolutions whose groups share a vector, and their gradients."""

import numpy as np
import pytest

from tests.backends import open_backend
from tests.compiler.test_weight_orders import files_of
from tests.devices.cpu.test_many_cores import device_with
from veles_lite import grad, jit, ops

# The images, the weights, and the settings beside the groups.
CASES = {
    "depthwise, 7×7": ((2, 9, 17, 19), (7, 7, 1, 19), {"padding": 3}),
    "groups of four": ((3, 5, 19, 20), (3, 3, 4, 20), {"padding": 1}),
    "two filters a channel": ((2, 8, 9, 11), (3, 2, 1, 22), {"stride": (2, 3), "padding": ((0, 2), (3, 1))}),
    "more channels than filters": ((2, 6, 7, 36), (2, 3, 4, 18), {"dilation": (3, 2), "padding": "same"}),
    "a stride beyond the kernel": ((2, 11, 14, 5), (2, 1, 1, 5), {"stride": (3, 4)}),
    "a dilation beyond the image": ((1, 5, 6, 17), (3, 3, 1, 17), {"dilation": 12, "padding": 12}),
    "padding beyond the kernel": ((1, 4, 2, 6), (3, 3, 2, 6), {"stride": 3, "padding": 4}),
    "a long kernel on sequences": ((2, 601, 18), (31, 1, 18), {"padding": 15}),
    "several patches": ((2, 70, 37, 70), (5, 3, 1, 70), {"stride": (2, 1), "padding": 1}),
    "several blocks": ((2, 3, 4, 282), (3, 3, 2, 282), {"padding": 1}),
    "1×1": ((2, 3, 4, 24), (1, 1, 2, 24), {}),
}
QUICK = [*CASES][:4]


def results(device, name, make, **options):
    images, kernel, settings = CASES[name]

    def loss(x, weights, bias):
        y = ops.conv(ops.maximum(x + bias, -2), weights, groups=images[-1] // kernel[-2], **settings)
        return ops.sum(y * (np.arange(y.size).reshape(y.shape) % 5 - 2)), y

    compiled = jit(grad(loss, (0, 1, 2), has_aux=True), device=device, **options)
    gradients, y = compiled(make(images), make(kernel), make(images[-1:]))
    return [*map(np.asarray, (y, *gradients))], compiled


def check(label, name, dtype=np.float32, **options):
    def whole_numbers(shape):
        return np.random.default_rng(len(shape)).integers(-3, 4, shape).astype(dtype)

    ours, compiled = results(open_backend(label), name, whole_numbers, **options)
    for own, truth in zip(ours, results("numpy", name, whole_numbers)[0], strict=True):
        np.testing.assert_array_equal(own, truth)
    return files_of(compiled)


@pytest.mark.parametrize("name", [pytest.param(n, marks=[] if n in QUICK else pytest.mark.slow) for n in CASES])
def test_they_are_exact_on_whole_numbers(name):
    assert {"cpu/grouped.cl", "cpu/grouped_gradient.cl"} <= {*check("cpu-width8", name)}


@pytest.mark.sweep
@pytest.mark.parametrize("label", ["cpu", "cpu-width4", "opencl-width16"])
@pytest.mark.parametrize("name", CASES)
def test_in_other_widths(label, name):
    check(label, name)


@pytest.mark.slow
def test_in_other_types():
    check("cpu", "two filters a channel", np.float64)
    check("cpu", "groups of four", precision="bfloat16")


@pytest.mark.slow
def test_the_number_of_threads_changes_no_bit():
    def bits(threads):
        rng = np.random.default_rng(0)
        own, _ = results(
            device_with(threads, 8), "several patches", lambda shape: rng.standard_normal(shape, np.float32)
        )
        return [values.tobytes() for values in own]

    assert bits(1) == bits(7)
