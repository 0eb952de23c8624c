"""Products of bytes in programs. Quantized files are in tests/onnx/test_quantized.py."""

import numpy as np
import pytest

from tests.backends import open_backend
from veles_lite import grad, jit, ops
from veles_lite.ops.narrow import IntegerMatMul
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
    nodes = (node for group in next(iter(compiled.programs)).executable.groups for node in group.nodes)
    assert any(isinstance(node.op, IntegerMatMul) for node in nodes) == (name in IN_BYTES)


def test_a_scale_has_a_gradient():
    of_scales = grad(lambda s, x, w: ops.sum(floats(x) @ (floats(w) * s)))
    actual = jit(of_scales, device=open_backend("cpu"))(SCALES, X, W)
    assert_close(np.asarray(actual), floats(ints(X) @ ints(W)).sum(axis=(0, 1)))
