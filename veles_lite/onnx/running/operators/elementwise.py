"""Operators that take each value by itself. Arithmetic and logic run on numpy too, for shapes."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from veles_lite import ops
from veles_lite.onnx.file import dtype_of
from veles_lite.onnx.refusals import RefusalError
from veles_lite.onnx.running import patterns
from veles_lite.onnx.running.calls import Call, computes
from veles_lite.onnx.running.tensors import TYPES, Labels, Tensor, compact, is_constant, namespace, type_name
from veles_lite.ops.elementwise import fmod
from veles_lite.ops.graph import Value
from veles_lite.ops.pending import under_transpose
from veles_lite.units.layers.activations import gelu, gelu_tanh
from veles_lite.units.layers.randomness import dropped


def _divide(xp: Any, a: Tensor, b: Tensor) -> Tensor:
    if a.dtype.kind == "f":
        return a / b
    quotient = a // b
    return xp.where((quotient < 0) & (quotient * b != a), quotient + 1, quotient)


def _power(xp: Any, base: Tensor, exponent: Tensor) -> Tensor:
    if base.dtype.kind == "f":
        return xp.power(base, exponent.astype(base.dtype)).astype(base.dtype)
    if exponent.dtype.kind == "f":
        whole = _power(xp, base, xp.clip(exponent, -1024, 1024).astype(np.int32))
        rounded = xp.power(base.astype(np.float64), exponent).astype(base.dtype)
        return xp.where(exponent == xp.floor(exponent), whole, rounded)
    # Beyond 63, only 0, 1 and -1 have powers in range, and those go by the exponent's parity.
    count = xp.where(abs(exponent) > 63, 62 + exponent % 2, abs(exponent))
    return xp.where((exponent < 0) & (abs(base) != 1), 0, xp.power(base, count.astype(base.dtype)))


def _chained(name: str) -> Callable[..., Tensor]:
    return lambda xp, *terms: functools.reduce(getattr(xp, name), terms)


_NUMPYS = {name: name.lower() for name in "Abs Ceil Floor Round Sign Sqrt Equal Greater Less Where".split()}  # noqa: SIM905
_NUMPYS |= {"Sub": "subtract", "Neg": "negative", "IsNaN": "isnan", "And": "logical_and", "Or": "logical_or"}
_NUMPYS |= {"LessOrEqual": "less_equal", "GreaterOrEqual": "greater_equal", "Not": "logical_not", "Xor": "not_equal"}
_NUMPYS |= {"BitwiseAnd": "bitwise_and", "BitwiseOr": "bitwise_or", "BitwiseXor": "bitwise_xor", "BitwiseNot": "invert"}
_ARITHMETIC: dict[str, Callable[..., Tensor]] = {
    **{kind: lambda xp, *terms, name=name: getattr(xp, name)(*terms) for kind, name in _NUMPYS.items()},
    **{"Add": _chained("add"), "Sum": _chained("add"), "Mul": _chained("multiply"), "Div": _divide, "Pow": _power},
    **{"Max": _chained("maximum"), "Min": _chained("minimum")},
    "Mean": lambda xp, *terms: _chained("add")(xp, *terms) / len(terms),
}


def elementwise(call: Call, function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """`function` gets numpy or `ops`, and then the tensors."""
    call.fits(shape := np.broadcast_shapes(*(x.shape for x in tensors)))
    if 0 in shape:
        return np.zeros(shape, np.asarray(function(np, *(np.zeros(0, x.dtype) for x in tensors))).dtype)
    if namespace(*tensors) is np:
        result = np.asarray(function(np, *map(compact, tensors)))
        return result if result.shape == shape else np.broadcast_to(result, shape)
    return under_transpose(lambda *terms: patterns.recognised(function(ops, *map(call.walk.as_traced, terms))), tensors)


@computes(" ".join(_ARITHMETIC))
def _arithmetic(call: Call) -> Tensor:
    terms, function = [*call.inputs], _ARITHMETIC[call.kind]
    if call["broadcast"] and call["axis"] is not None:  # before operator set 7
        terms[1] = terms[1].reshape((*terms[1].shape, *[1] * (terms[0].ndim - call.axis() - terms[1].ndim)))
    return elementwise(call, function, *terms)


@computes("Mod", fmod=[0, 1])
def _remainder(call: Call) -> Tensor:
    def remainder(xp: Any, a: Tensor, b: Tensor) -> Tensor:
        if not call["fmod"]:
            return xp.remainder(a, b)
        if xp is np:
            return np.fmod(a, b)
        return fmod(a, b) if a.dtype.kind == "f" else a - _divide(ops, a, b) * b

    return elementwise(call, remainder, *call.inputs)


@computes("BitShift", direction=["LEFT", "RIGHT"])
def _shift(call: Call) -> Tensor:
    name = f"bitwise_{call['direction'].lower()}_shift"
    return elementwise(call, lambda xp, x, count: getattr(xp, name)(x, count), *call.inputs)


@computes("Cast CastLike")
def _cast(call: Call) -> Tensor:
    x, dtype = call[0], dtype_of(call["to"]) if call.kind == "Cast" else call[1].dtype
    if isinstance(x, Labels) and dtype.kind == "O":
        return x
    if is_constant(x) and x.dtype.kind in "biuf" and dtype.kind in "biuf":
        return elementwise(call, lambda _, x: x.astype(dtype), x)
    for lacking in (own for own in (getattr(x, "dtype", np.dtype(object)), dtype) if own not in TYPES):
        raise RefusalError(f"{'to' if lacking is dtype else 'from'} {type_name(lacking)}")
    return elementwise(call, lambda _, x: x.astype(dtype), x)


@computes("Clip")
def _clip(call: Call) -> Tensor:
    y = call[0]
    for place, name, function in ((1, "min", "maximum"), (2, "max", "minimum")):
        bound = call[place] if call[name] is None else np.asarray(call[name], y.dtype)
        if is_constant(bound) and bound.dtype.kind == "i" and not is_constant(y):
            bound = np.asarray(bound.clip(np.iinfo(y.dtype).min, np.iinfo(y.dtype).max))
        y = y if bound is None else elementwise(call, _chained(function), y, bound)
    return y


@computes("PRelu")
def _prelu(call: Call) -> Tensor:
    x, slope = call.inputs
    if call.node.opset < 7 and slope.ndim == 1 and x.ndim > 2:
        slope = slope.reshape((-1, *[1] * (x.ndim - 2)))
    return elementwise(call, lambda xp, x, slope: xp.where(x < 0, x * slope, x), x, slope)


@computes("Dropout")
def _dropout(call: Call) -> tuple[Tensor, Tensor]:
    if call.known(2, "training_mode", False) and call.known(1, "ratio", 0.5):
        raise RefusalError("in training mode")
    if not (call.walk.learning and call.walk.learning.drops and (ratio := float(call.known(1, "ratio", 0.5)))):
        return call[0], np.broadcast_to(True, call[0].shape)
    if call.wants(1) or not 0 < ratio < 1:
        raise RefusalError("in training, with its mask as an output" if call.wants(1) else f"with the ratio {ratio}")
    return under_transpose(lambda x: dropped(x, ratio), [call.value(0)]), None


def _elu(x: Value, alpha: float, width: float = 1) -> Value:
    return ops.where(x > 0, x, alpha * ops.expm1(ops.minimum(x, 0) / width))


_FUNCTIONS: dict[str, Callable[[Value], Value]] = {
    **{kind: getattr(ops, kind.lower()) for kind in "Cos Erf Exp Expm1 Log Log1p Sigmoid Sin Softplus Tanh".split()},  # noqa: SIM905
    **{kind: getattr(ops, kind.lower()) for kind in "Tan Sinh Cosh Atan Asin Acos Asinh Acosh Atanh".split()},  # noqa: SIM905
    "Reciprocal": ops.reciprocal,
    "Relu": lambda x: ops.maximum(x, 0),
    "Erfc": lambda x: 1 - ops.erf(x),  # which is no standard operator, but tf2onnx writes it for Keras's GELU
    "Softsign": lambda x: x / (1 + abs(x)),
    "Mish": lambda x: x * ops.tanh(ops.softplus(x)),
    "HardSwish": lambda x: x * ops.clip(x / 6 + 0.5, 0, 1),
}
_WITH_SETTINGS: dict[str, Callable[[Value, Call], Value]] = {
    "LeakyRelu": lambda x, call: ops.where(x < 0, x * call["alpha"], x),
    "ThresholdedRelu": lambda x, call: ops.where(x > call["alpha"], x, 0),
    "Elu": lambda x, call: _elu(x, call["alpha"]),
    "Celu": lambda x, call: _elu(x, call["alpha"], call["alpha"]),
    "Selu": lambda x, call: _elu(x, call["alpha"]) * call["gamma"],
    "HardSigmoid": lambda x, call: ops.clip(x * call["alpha"] + call["beta"], 0, 1),
    "Gelu": lambda x, call: gelu_tanh(x) if call["approximate"] == "tanh" else gelu(x),
    "IsInf": lambda x, call: (
        (x == math.inf) & bool(call["detect_positive"]) | (x == -math.inf) & bool(call["detect_negative"])
    ),
}


@computes(" ".join(_FUNCTIONS | _WITH_SETTINGS), approximate=["none", "tanh"])
def _function(call: Call) -> Tensor:
    if not call[0].size:
        return np.zeros(call[0].shape, bool if call.kind == "IsInf" else call[0].dtype)
    function = _FUNCTIONS.get(call.kind) or (lambda x: _WITH_SETTINGS[call.kind](x, call))
    return under_transpose(function, [call.value(0)])
