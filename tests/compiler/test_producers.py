"""The blocks of mobile nets, with constant weights: what is fused on a CPU, and that it is right."""

from dataclasses import replace

import numpy as np
import pytest

from tests.backends import open_backend
from tests.compiler.test_weight_orders import files_of
from veles_lite import jit, open_device, ops
from veles_lite.testing import assert_close

BANDS = "cpu/depthwise_bands.cl"
# The images, the wide channels, the depthwise kernel, and its settings.
BLOCKS = {
    "3×3": ((2, 30, 17, 5), 70, (3, 3), {"padding": 1}),
    "5×5, strided": ((3, 13, 31, 9), 48, (5, 5), {"padding": 2, "stride": 2}),
    "padded on one side": ((1, 8, 8, 3), 19, (3, 3), {"padding": "same", "stride": 2}),
    "dilated, no padding": ((2, 11, 12, 4), 33, (3, 2), {"dilation": (2, 3)}),
    "rows skipped": ((2, 14, 9, 6), 7, (2, 1), {"stride": 3}),
    "one pixel": ((2, 1, 1, 6), 40, (7, 7), {"padding": 3}),
    "rows of padding alone": ((1, 3, 2, 2), 16, (2, 2), {"padding": 3}),
}
SWEPT = ["cpu-width4", "cpu-width8", "cpu-width16", "opencl-width16", "opencl-width4", "opencl-gpu", "cuda"]
LABELS = ["cpu", *(pytest.param(label, marks=pytest.mark.sweep) for label in SWEPT)]


def random(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def silu(x):
    return x * ops.sigmoid(x)


def expanded(x, wide):
    return silu(ops.conv(x, random(1, 1, x.shape[-1], wide)) + random(wide))


def depthwise(x, kernel=(3, 3), **settings):
    """With weights in PyTorch's order."""
    weights = ops.transpose(random(x.shape[-1], 1, *kernel), (2, 3, 1, 0))
    return ops.clip(ops.conv(x, weights, groups=x.shape[-1], **settings) + random(1, x.shape[-1]), -1, 6)


def files_if_right(function, x, label="cpu"):
    compiled = jit(function, device=open_backend(label))
    for ours, theirs in zip(compiled(x), jit(function, device="numpy")(x), strict=True):
        assert_close(np.asarray(ours), np.asarray(theirs))
    return [file for file in files_of(compiled) if file != "products/pack.cl"]


@pytest.mark.parametrize("label", LABELS)
@pytest.mark.parametrize("name", BLOCKS)
def test_one_kernel_expands_filters_and_sums(name, label):
    shape, wide, kernel, settings = BLOCKS[name]

    def block(x):
        y = depthwise(expanded(x, wide), kernel, **settings)
        return y, y.sum((1, 2))

    files = files_if_right(block, random(*shape), label)
    if open_backend(label).target.shapes == "cpu":
        assert files[0] == BANDS
        assert "cpu/matmul.cl" not in files


@pytest.mark.parametrize("label", LABELS)
@pytest.mark.parametrize("name", ["3×3", "5×5, strided", "rows skipped"])
def test_a_depthwise_convolution_alone(name, label):
    (*shape, _), wide, kernel, settings = BLOCKS[name]

    def block(x):
        y = depthwise(x, kernel, **settings)
        return y, y.sum((0, 1, 2))

    files = files_if_right(block, random(*shape, wide), label)
    assert (BANDS in files) == (open_backend(label).target.shapes == "cpu")


def added_to_its_source(x):
    wide = expanded(x, 20)
    return [wide + depthwise(wide, padding=1)]


def also_a_result(x):
    wide = expanded(x, 20)
    return wide, depthwise(wide)


def folded_into_other_rows(x):
    return [depthwise(expanded(x, 20).reshape(2, 3, 14, 20))]


@pytest.mark.parametrize("function", [added_to_its_source, also_a_result, folded_into_other_rows])
def test_a_wide_image_that_is_needed_keeps_its_own_kernel(function):
    assert files_if_right(function, random(2, 6, 7, 5))[:2] == ["cpu/matmul.cl", BANDS]


def test_the_expansion_may_read_other_images():
    def block(x):
        return [depthwise(expanded(x, 5) * x + x[:, :1, :1])]

    assert files_if_right(block, random(2, 6, 7, 5)) == [BANDS]


def test_other_sums_stay_apart():
    def block(x):
        y = depthwise(x)
        return y.sum(1), (y * y).sum((1, 2)), y.max((1, 2))

    assert BANDS in files_if_right(block, random(2, 6, 7, 5))


def excited(x):
    y = depthwise(expanded(x, 40), padding=1)
    scales = ops.sigmoid(ops.conv(y.mean((1, 2), keepdims=True), random(1, 1, 40, 40) / 9))
    return [ops.conv(scales * y, random(1, 1, 40, 5)) + x]


@pytest.mark.parametrize("label", LABELS)
def test_an_excitation_scales_the_weights_and_not_large_images(label):
    x = random(3, 29, 8, 5)
    files_if_right(excited, x, label)
    if label == "cpu":
        compiled = jit(excited, device=open_backend(label))
        compiled(x)
        (program,) = compiled.programs
        launches = [launch for step in program.executable.programs([0]) for launch in step.launches]
        assert sum(array.size == 8 * x.size for launch in launches for array in launch.writes if array) == 1


@pytest.mark.slow
def test_the_bits_are_the_same_on_any_number_of_cores():
    x, results = random(2, 57, 9, 5), []
    for cores in (1, 2, 3, 40):
        device = open_device("cpu")
        device.target = replace(device.target, cores=cores)
        results.append(np.asarray(jit(excited, device=device)(x)[0]))
    assert all(np.array_equal(results[0], other) for other in results)
