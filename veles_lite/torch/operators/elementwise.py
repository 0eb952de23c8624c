"""Arithmetic, comparisons and logic, with PyTorch's type promotion and subgradients."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from veles_lite import ops
from veles_lite.ops.dtypes import LONG, complex_type, traced_type
from veles_lite.ops.elementwise import fmod
from veles_lite.ops.graph import BOOL, FLOAT, INT, DType, Gradients, Value
from veles_lite.ops.leaves import number_of
from veles_lite.ops.pending import is_pending, memory_order, under_transpose
from veles_lite.ops.views import named
from veles_lite.torch.operators.requirements import require
from veles_lite.torch.operators.table import Compute, Function, computes, converted

_KINDS = {"b": 0, "u": 1, "i": 1, "f": 2, "c": 3}


def pointwise(function: Compute, *args: Any) -> Value:
    """The function of these tensors and numbers, beneath the tensors' pending transpose."""

    def apply(*tensors: Value) -> Any:
        laid_out = iter(tensors)
        return function(*(next(laid_out) if isinstance(x, Value) else x for x in args))

    tensors = [x for x in args if isinstance(x, Value)]
    # Of equally large ones a transposed one decides, since a convolution made it, and the next will want it so.
    order = memory_order(*sorted(tensors, key=lambda x: not is_pending(x))) if tensors else []
    y: Value = under_transpose(apply, tensors, order=order)
    return y


def elementwise(names: str) -> Callable[[Function], Function]:
    """Registers a function whose tensors are first converted to the result's type. Bools are computed as integers."""

    def register(function: Function) -> Function:
        @computes(names)
        def compute(*args: Any, dtype: DType, **kwargs: Any) -> Value:
            operands = [converted(x, INT if dtype == BOOL else dtype) if isinstance(x, Value) else x for x in args]
            return pointwise(lambda *operands: function(*operands, **kwargs), *operands)

        return function

    return register


def with_gradient(y: Value, rule: Callable[..., Gradients], *operands: Any) -> Value:
    """The rule gets y's gradient, y and the operands, all in y's shape."""
    spread = [ops.broadcast_to(converted(x, y.dtype), y.shape) for x in operands]
    return named(y, "pytorch_gradient", *spread, rule=rule) if y.dtype.kind == "f" else y


def promoted(*operands: Any) -> list[Value]:
    """In PyTorch's common type. A tensor without axes, and then a number, counts only if it is of a higher kind."""
    tensors = [x for x in operands if isinstance(x, Value)]
    numbers = [np.asarray(x).dtype.kind for x in operands if not isinstance(x, Value)]
    defaults = {"b": BOOL, "i": LONG, "u": LONG, "f": FLOAT, "c": complex_type(FLOAT)}
    ranks = (
        [x.dtype for x in tensors if x.ndim],
        [x.dtype for x in tensors if not x.ndim],
        [*map(defaults.get, numbers)],
    )
    kind = max(_KINDS[dtype.kind] for rank in ranks for dtype in rank if dtype)
    deciding = next(own for rank in ranks if (own := [dtype for dtype in rank if dtype and _KINDS[dtype.kind] == kind]))
    floats = [x.dtype for x in tensors if x.dtype.kind == "f" and kind == _KINDS["c"]]
    return [converted(x, traced_type(np.result_type(*deciding, *floats))) for x in operands]


_SAME_NAMES = """acos acosh asin asinh atan atanh ceil cos cosh erf exp expm1 floor hypot log log10 log1p log2
    logaddexp nextafter reciprocal sigmoid sin sinh sqrt square tan tanh trunc"""
for _name in _SAME_NAMES.split():
    elementwise(_name)(getattr(ops, _name))
for _name in ("abs", "isnan", "isinf", "isfinite", "logical_and", "logical_or", "logical_xor", "logical_not"):
    computes(_name)(partial(pointwise, getattr(ops, _name)))
elementwise("neg")(ops.negative)
elementwise("mul")(ops.multiply)
elementwise("rsqrt")(lambda x: with_gradient(1 / ops.sqrt(x), lambda dy, y, x: [-0.5 * dy * (y * y * y)], x))
elementwise("exp2")(lambda x: ops.power(2.0, x))
elementwise("sign")(lambda x: ops.where(x != x, 0, ops.sign(x)))
elementwise("sgn")(lambda x: ops.sign(x) if x.dtype.kind == "c" else ops.where(x != x, 0, ops.sign(x)))
elementwise("copysign")(ops.copysign)
elementwise("bitwise_left_shift __lshift__")(ops.bitwise_left_shift)
elementwise("bitwise_right_shift __rshift__")(ops.bitwise_right_shift)
computes("signbit")(lambda x: pointwise(ops.signbit, x))
computes("detach")(lambda x: pointwise(ops.stop_gradient, x))
computes("bitwise_not")(lambda x: pointwise(ops.invert, x))


def _in_the_common_type(function: Compute, *, orders: bool = False) -> Compute:
    def compute(x: Any, y: Any) -> Value:
        operands = [converted(x, INT) if orders and x.dtype == BOOL else x for x in promoted(x, y)]
        return pointwise(function, *operands)

    return compute


for _name, _function in {"lt": ops.less, "le": ops.less_equal, "gt": ops.greater, "ge": ops.greater_equal}.items():
    computes(_name)(_in_the_common_type(_function, orders=True))
computes("eq")(_in_the_common_type(ops.equal))
computes("ne")(_in_the_common_type(ops.not_equal))
for _name in ("and", "or", "xor"):
    computes(f"bitwise_{_name} __{_name}__")(_in_the_common_type(getattr(ops, f"bitwise_{_name}")))


@elementwise("add")
def _add(x: Any, y: Any, alpha: Any = 1) -> Any:
    return x + (y if alpha == 1 else y * alpha)


@elementwise("sub")
def _subtract(x: Any, y: Any, alpha: Any = 1) -> Any:
    return x - (y if alpha == 1 else y * alpha)


elementwise("rsub")(lambda x, y, alpha=1: _subtract(y, x, alpha))


@elementwise("div true_divide")
def _divide(x: Any, y: Any, *, rounding_mode: str | None = None) -> Value:
    if rounding_mode is None:
        return ops.divide(x, y)
    x, y = _division(x, y)
    if rounding_mode == "floor":
        return ops.stop_gradient(x // y)
    return ops.stop_gradient(ops.trunc(x / y) if x.dtype.kind == "f" else (x - _fmod(x, y)) // y)


elementwise("floor_divide")(lambda x, y: _divide(x, y, rounding_mode="floor"))
elementwise("remainder")(lambda x, y: ops.remainder(*_division(x, y)))


@elementwise("fmod")
def _fmod(x: Any, y: Any) -> Value:
    x, y = _division(x, y)
    if x.dtype.kind == "f":
        return fmod(x, y)
    rest: Value = x % y
    return ops.where((rest != 0) & ((x < 0) != (y < 0)), rest - y, rest)


def _division(x: Any, y: Any) -> list[Value]:
    dtype = x.dtype if isinstance(x, Value) else y.dtype
    x, y = converted(x, dtype), converted(y, dtype)
    if dtype.kind in "iu":
        require(y != 0, "an integer is divided by zero")
    return [x, y]


@elementwise("pow")
def _power(x: Any, exponent: Any) -> Value:
    if isinstance(exponent, Value):
        # A known tensor mustn't take the short cuts for numbers, which differ at infinity.
        return ops.power(x, named(exponent, "exponent") if number_of(exponent) is not None else exponent)
    return ops.power(x, exponent) if exponent not in (-0.5, -1, -2) else 1 / ops.power(x, -exponent)


@elementwise("atan2")
def _atan2(y: Value, x: Value) -> Value:
    """The origin has no slope."""
    is_origin = (y == 0) & (x == 0)
    return ops.where(is_origin, ops.stop_gradient(ops.atan2(y, x)), ops.atan2(y, ops.where(is_origin, 1, x)))


@elementwise("round")
def _round(x: Value, *, decimals: int = 0) -> Value:
    scale = 10.0 ** abs(decimals)
    if not decimals:
        return ops.round(x)
    return ops.round(x * scale) / scale if decimals > 0 else ops.round(x / scale) * scale


def _shared_in_a_tie(dy: Value, first_loses: Value, second_loses: Value, tie: Value) -> Gradients:
    share = ops.where(tie, dy / 2, dy)
    return ops.where(first_loses, 0, share), ops.where(second_loses, 0, share)


@elementwise("maximum max.other")
def _maximum(x: Value, y: Value) -> Value:
    return with_gradient(ops.maximum(x, y), lambda dy, _, x, y: _shared_in_a_tie(dy, x < y, x > y, x == y), x, y)


@elementwise("minimum min.other")
def _minimum(x: Value, y: Value) -> Value:
    return with_gradient(ops.minimum(x, y), lambda dy, _, x, y: _shared_in_a_tie(dy, x > y, x < y, x == y), x, y)


elementwise("fmax")(lambda x, y: ops.where((x >= y) | (y != y), x, y))
elementwise("fmin")(lambda x, y: ops.where((x <= y) | (y != y), x, y))


@elementwise("clamp clip clamp_min")
def _clamp(x: Value, low: Any = None, high: Any = None) -> Value:
    def rule(dy: Value, _: Value, x: Value, low: Value, high: Value) -> Gradients:
        inside, below, above = (x >= low) & (x <= high), (x < low) & (low < high), (x > high) | (high < low)
        return [ops.where(chosen, dy, 0) for chosen in (inside, below, above)]

    bounds = -math.inf if low is None else low, math.inf if high is None else high
    y = ops.clip(x, low, high)
    return with_gradient(y, rule, x, *bounds) if y.dtype.kind == "f" else y


elementwise("clamp_max")(lambda x, high: _clamp(x, None, high))


@computes("where.self where.ScalarSelf where.ScalarOther where.Scalar")
def _where(condition: Value, x: Any, y: Any, *, dtype: DType) -> Value:
    return pointwise(ops.where, condition, converted(x, dtype), converted(y, dtype))


computes("masked_fill")(lambda x, mask, fill, *, dtype: _where(mask, fill, x, dtype=dtype))


@elementwise("nan_to_num")
def _nan_to_num(x: Value, nan: float | None, high: float | None, low: float | None) -> Value:
    if x.dtype.kind != "f":
        return x
    largest = float(np.finfo(x.dtype).max)
    y = ops.where(x == math.inf, largest if high is None else high, ops.where(x != x, nan or 0, x))
    return ops.where(x == -math.inf, -largest if low is None else low, y)
