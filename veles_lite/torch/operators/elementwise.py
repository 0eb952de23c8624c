"""Arithmetic, comparisons and logic, with PyTorch's type promotion and subgradients."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from veles_lite import ops
from veles_lite.onnx.running.tensors import under_transpose
from veles_lite.ops.graph import DType, Value
from veles_lite.torch.operators.table import Compute, Function, computes, converted


def pointwise(function: Compute, *args: Any) -> Value:
    """The function of these tensors and numbers, beneath the tensors' pending transpose."""

    def apply(*tensors: Value) -> Any:
        laid_out = iter(tensors)
        return function(*(next(laid_out) if isinstance(x, Value) else x for x in args))

    tensors = [x for x in args if isinstance(x, Value)]
    y: Value = under_transpose(apply, tensors) if tensors else function(*args)
    return y


def elementwise(names: str) -> Callable[[Function], Function]:
    """Registers a function whose tensors are first converted to the result's type."""

    def register(function: Function) -> Function:
        @computes(names)
        def compute(*args: Any, dtype: DType, **kwargs: Any) -> Value:
            operands = [converted(x, dtype) if isinstance(x, Value) else x for x in args]
            return pointwise(lambda *operands: function(*operands, **kwargs), *operands)

        return function

    return register


_SAME_NAMES = """abs acos acosh asin asinh atan atan2 atanh ceil cos cosh erf exp expm1 floor log log10 log1p log2
    reciprocal sigmoid sin sinh sqrt square tan tanh trunc bitwise_and bitwise_or bitwise_xor pow"""
for _name in _SAME_NAMES.split():
    elementwise(_name)(getattr(ops, _name))
elementwise("neg")(ops.negative)
elementwise("mul")(ops.multiply)
elementwise("div")(ops.divide)
elementwise("rsqrt")(lambda x: 1 / ops.sqrt(x))
elementwise("detach")(ops.stop_gradient)


@elementwise("add")
def _add(x: Any, y: Any, alpha: Any = 1) -> Any:
    return x + (y if alpha == 1 else y * alpha)


@elementwise("sub")
def _subtract(x: Any, y: Any, alpha: Any = 1) -> Any:
    return x - (y if alpha == 1 else y * alpha)
