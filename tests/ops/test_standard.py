"""What the array API standard adds to the formulas of test_against_numpy.py: gradients, types and constants."""

import numpy as np
import pytest

from tests.backends import open_backend
from tests.ops.comparing import assert_like_torch, normal
from veles_lite import BadFormatError, grad, jit, ops

UNARY = ["tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh", "log2", "log10", "reciprocal"]


@pytest.mark.parametrize("name", [*UNARY, "atan2", "hypot", "copysign", "logaddexp", "remainder"])
def test_a_function_and_its_gradient(name):
    torch = pytest.importorskip("torch")
    inside = 0.5 + 0.4 * np.sin(normal(9)) + (name == "acosh")
    arrays = [inside] if name in UNARY else [normal(4, 9), normal(9, seed=1)]
    assert_like_torch("numpy", getattr(ops, name), getattr(torch, name), *arrays)


def test_gradients_at_ties_and_zeros():
    def slopes(x):
        tie = grad(lambda x: ops.logaddexp(x, 0.0))
        return tie(x), grad(tie)(x), grad(lambda x: ops.hypot(x, 0.0))(x), grad(lambda x: x % 2)(x)

    assert [*map(float, jit(slopes, device="numpy")(0.0))] == pytest.approx([0.5, 0.25, 0, 1])


def test_questions_about_types():
    assert ops.result_type(ops.int8, ops.uint8, 3) == np.int16
    assert ops.result_type(ops.ones(2, ops.int64), ops.float32) == np.float32
    assert [ops.can_cast(ops.uint8, to) for to in (ops.int8, ops.int16, ops.float32)] == [False, True, False]
    assert (ops.finfo(ops.ones(2)).eps, ops.iinfo(ops.int8).min) == (2**-23, -128)
    assert [*ops.__array_namespace_info__().dtypes(kind="real floating")] == ["float32", "float64"]


def test_a_value_of_constants_is_a_number():
    assert (int(ops.arange(5).sum()), float(ops.sqrt(4)), bool(ops.ones(1) > 1)) == (10, 2, False)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x[3:].reshape(0, -1), "don't make"),
        (lambda x: x[3:].max(), "has no max"),
        (lambda x: x if x[0] > 0 else -x, "can't branch"),
        (lambda x: x + ops.zeros(3, device="cpu"), "no device of its own"),
        (lambda x: ops.repeat(x, [1, 2]), "2 counts don't fit"),
    ],
)
def test_what_is_refused(function, message):
    with pytest.raises(BadFormatError, match=message):
        jit(function, device="numpy")(normal(3))


@pytest.mark.parametrize("label", ["numpy", "cpu"])
def test_large_integers_keep_their_spread(label):
    x = np.int32([[1_800_000_000, 1_800_000_003, 1_800_000_010], [-(2**31), 0, 2**31 - 1]])
    spread = jit(lambda x: ops.std(x, axis=1), device=open_backend(label))(x)
    np.testing.assert_allclose(spread, x.std(axis=1), rtol=1e-6)
