"""The cases for doubles and for integers of all sizes. Each goes wrong in a narrower type."""

from collections.abc import Callable
from dataclasses import replace

from veles_lite import ops
from veles_lite.array import Shape
from veles_lite.flow.unit import Unit
from veles_lite.ops import Value
from veles_lite.parity.case import Case
from veles_lite.parity.operations import case
from veles_lite.units import LSTM, AvgPooling, Conv, Layer, LayerNorm, MaxPooling, Sequential, Tanh, TransformerBlock


def _steps(x: Value) -> Value:
    """Doubles with all their digits, which have no gradient for rounding errors to spoil."""
    return ops.astype(ops.round(8 * x), ops.float64) / 7


def _doubles(x: Value) -> Value:
    """What is left of a sum after its large terms cancel."""
    d = _steps(x)
    large = 1e6 * ops.exp(ops.sin(d)) + (2 + ops.tanh(d)) ** d * ops.log1p(d * d) + 1e7 * ops.erf(d)
    return x * ops.astype((large + d) - large + ops.sum(d + 1e9, 1, keepdims=True) % 1e9, x.dtype)


def _double_products(x: Value) -> Value:
    d = _steps(x)
    return x[:, :2] * ops.astype((d + 1e8) @ ops.softmax(d.mT @ d / 9).mT - 1e8, x.dtype)[:, [2, 0]]


def _bits(x: Value, dtype: str) -> Value:
    """Integers that fill their type."""
    small = ops.astype(ops.astype(x * 40, ops.int32), dtype)
    return (small * small * 101 + small) ** 7


def _integers(dtype: str) -> Callable[[Value], Value]:
    def function(x: Value) -> Value:
        a = _bits(x, dtype)
        b = ops.where(a > ops.roll(a, 1, 1), a // 77, ~a) + ops.max(a, 1, keepdims=True)
        mixed = ops.sum(b, 0, dtype=dtype) ^ b[[2, 0, 1]] ^ ops.scatter_add(a, ops.astype(a % 3, ops.int32), b, axis=0)
        return x * ops.astype((mixed + mixed @ a.T @ b) % 11, x.dtype)

    return function


def _in_doubles(title: str, shape: Shape, make: Callable[[], list[Layer]]) -> Case:
    def network() -> Unit:
        sequential = Sequential(*make())
        sequential.precision = "float64"
        return sequential

    return Case(f"float64, {title}", network, {"input": shape}, needs=frozenset(["float64"]))


def _in_type(title: str, shape: Shape, function: Callable[[Value], Value]) -> Case:
    """The title begins with the type."""
    return replace(case(title, shape, function), needs=frozenset(title.split()[:1]))


TYPE_CASES = [
    _in_type("float64", (3, 21), _doubles),
    _in_type("float64 products", (2, 5, 19), _double_products),
    *(_in_type(dtype, (3, 21), _integers(dtype)) for dtype in ("uint16", "uint32", "int64", "uint64")),
    _in_doubles("convolutions", (2, 8, 6, 3), lambda: [Conv(9, 3, padding=1), Tanh(), MaxPooling(2), AvgPooling(2)]),
    _in_doubles("sequences", (2, 5, 6), lambda: [TransformerBlock(2, 5), LayerNorm(), LSTM(7)]),
]
