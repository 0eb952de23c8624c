"""Products of bytes in programs. Quantized files are in tests/onnx/test_quantized.py."""

import numpy as np
import pytest

from tests.backends import open_backend
from tests.compiler.precision_cases import with_pair_sums
from veles_lite import grad, jit, ops
from veles_lite.compiler.products.operands import Words
from veles_lite.ops.narrow import IntegerConv, IntegerMatMul, LargestBytes, Unfold
from veles_lite.testing import assert_close

RANDOM = np.random.default_rng(0)
X, W = RANDOM.integers(256, size=(2, 9, 64), dtype=np.uint8), RANDOM.integers(-128, 128, (64, 24), np.int8)
SCALES = RANDOM.random(24, np.float32)


def ints(x):
    return x.astype(np.int32)


def floats(x):
    return x.astype(np.float32)


IN_BYTES = {
    "plain": lambda x, w, s: ints(x) @ ints(w),
    "transposed": lambda x, w, s: ints(w).T @ ints(w),
    "sliced": lambda x, w, s: (floats(x[:, ::2, 3:42]) - 3) * 0.5 @ (floats(w[1:40, ::2]) * s[::2]),
    "vectors": lambda x, w, s: (ints(x[0, 0]) - 128) @ ints(w[:, 0]),
    "scaled by row": lambda x, w, s: (s[:9, None] * floats(x[0])) @ (floats(w) - 5),
}
WIDENED = {
    "scaled along the sum": lambda x, w, s: (floats(x[0, :, :24]) * s) @ floats(w.T),
    "a zero between levels": lambda x, w, s: (floats(x) - 127.5) @ floats(w),
    "shifted after its scale": lambda x, w, s: (floats(x) * 0.5 - 3) @ floats(w),
    "stacked": lambda x, w, s: ints(x) @ ints(x).transpose(0, 2, 1),
}


@pytest.mark.parametrize("label", ["numpy", "cpu"])
@pytest.mark.parametrize("name", IN_BYTES | WIDENED)
def test_programs_match_numpy(label, name):
    program = (IN_BYTES | WIDENED)[name]
    compiled = jit(program, device=open_backend(label))
    assert_close(np.asarray(compiled(X, W, SCALES)), program(X, W, SCALES))
    assert (IntegerMatMul in operations(compiled)) == (name in IN_BYTES)


def test_a_scale_has_a_gradient():
    of_scales = grad(lambda s, x, w: ops.sum(floats(x) @ (floats(w) * s)))
    actual = jit(of_scales, device=open_backend("cpu"))(SCALES, X, W)
    assert_close(np.asarray(actual), floats(ints(X) @ ints(W)).sum(axis=(0, 1)))


def operations(compiled):
    return {type(node.op) for group in next(iter(compiled.programs)).executable.groups for node in group.nodes}


@pytest.mark.parametrize("label", ["numpy", "cpu", "cpu-width4", "opencl"])
@pytest.mark.parametrize(
    ("shape", "kernel", "settings"),
    [
        ((2, 9, 31, 3), (5, 7), {"stride": 2, "padding": 3}),
        ((2, 6, 40, 1), (4, 5), {"padding": 1}),
        ((3, 29, 6), (3,), {"stride": 3, "padding": 2}),
    ],
)
def test_few_channels_are_unfolded_into_words(label, shape, kernel, settings):
    x, w = (
        RANDOM.integers(256, size=shape, dtype=np.uint8),
        RANDOM.integers(-128, 128, (*kernel, shape[-1], 5), np.int8),
    )
    compiled = jit(lambda x, w: ops.conv(floats(x) - 7, floats(w) - 2, **settings), device=open_backend(label))
    plain = jit(lambda x, w: ops.conv(x, w, **settings), device="numpy")(floats(x) - 7, floats(w) - 2)
    np.testing.assert_array_equal(compiled(x, w), plain)
    assert Unfold in operations(compiled)


@pytest.mark.parametrize("label", ["cpu", "cpu-width4", "opencl"])
@pytest.mark.parametrize(("dtype", "scale"), [(np.uint8, 0.5), (np.int8, SCALES), (np.int8, SCALES - 0.5)])
def test_a_max_pool_takes_the_largest_bytes_under_a_positive_scale(label, dtype, scale):
    def pooled(x):
        return ops.max_pool((floats(x) - 9) * scale, 3, 2, 1, ceil_mode=True)[0]

    x = RANDOM.integers(256, size=(2, 8, 7, 24)).astype(dtype)
    compiled = jit(pooled, device=open_backend(label))
    np.testing.assert_array_equal(compiled(x), jit(pooled, device="numpy")(x))
    assert (LargestBytes in operations(compiled)) == (np.min(scale) > 0)


@pytest.mark.parametrize("label", ["cpu-width4", "cpu-width8", "cpu-width16", "opencl"])
@pytest.mark.parametrize(
    ("pair", "is_small"), [((64, 64), True), ((-128, 0), True), ((127, 2), False), ((-64, -65), False)]
)
def test_pairs_are_summed_in_16_bits_only_where_none_can_saturate(label, pair, is_small, monkeypatch):
    x, w = np.full((7, 64), 255, np.uint8), RANDOM.integers(-64, 65, (64, 24), np.int8)
    w[10:12, 5] = pair
    device = with_pair_sums(monkeypatch, open_backend(label))
    compiled = jit(lambda x: ints(x) @ ints(ops.asarray(w)), device=device)
    np.testing.assert_array_equal(compiled(x), ints(x) @ ints(w))
    (program,) = next(iter(compiled.programs)).executable.programs([0])
    assert any(launch.constants.get("WORDS") == Words.SMALL_PAIRS for launch in program.launches) == is_small


@pytest.mark.parametrize("label", ["cpu", "cpu-width8", "opencl"])
@pytest.mark.parametrize("settings", [{"padding": 1}, {"padding": 2, "stride": 2}])
def test_padding_is_skipped_only_in_the_samples_whose_zero_point_is_zero(label, settings):
    x, w = RANDOM.integers(256, size=(2, 5, 3, 8), dtype=np.uint8), RANDOM.integers(-128, 128, (3, 3, 8, 20), np.int8)
    zeros = np.uint8([0, 9]).reshape(2, 1, 1, 1)
    compiled = jit(lambda x, z, w: ops.conv(floats(x) - floats(z), floats(w), **settings), device=open_backend(label))
    plain = jit(lambda x, w: ops.conv(x, w, **settings), device="numpy")(floats(x) - zeros, floats(w))
    np.testing.assert_array_equal(compiled(x, zeros, w), plain)
    assert IntegerConv in operations(compiled)
