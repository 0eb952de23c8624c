"""Reductions. Along sequences of unequal length, they leave the padding out."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import DTypeLike

from veles_lite.array import Shape, Values
from veles_lite.errors import BadFormatError, shape_text
from veles_lite.ops import elementwise
from veles_lite.ops.creation import arange, full
from veles_lite.ops.differentiation import pulled_back
from veles_lite.ops.dtypes import LONG
from veles_lite.ops.elementwise import as_float, astype, cast, exp, log, sqrt, squared_size, where, widened
from veles_lite.ops.graph import BOOL, INT, DType, Gradients, Node, Operand, Operation, Value, complex_refusal, emit
from veles_lite.ops.leaves import as_value
from veles_lite.ops.masks import masked, valid
from veles_lite.ops.sizes import Samples, axes_of, axis_of, time_axes
from veles_lite.ops.slicing import sliced
from veles_lite.ops.steps import Steps
from veles_lite.ops.symbolic import extent
from veles_lite.ops.views import broadcast_to, named, reshape, stop_gradient, with_shape

Axes = int | Sequence[int] | None
Kind = Literal["sum", "prod", "max", "min"]


@dataclass(frozen=True)
class Reduce(Operation):
    """Its output keeps the reduced axes, with size 1."""

    kind: Kind
    axes: tuple[int, ...]

    def selects(self) -> bool:
        return self.kind in ("max", "min")

    def require_complex(self, dtype: DType) -> None:
        if self.kind in ("max", "min"):
            raise complex_refusal(self.kind, dtype)

    def compute(self, node: Node, *inputs: Values) -> Values:
        (x,) = inputs
        wide = {"dtype": np.result_type(x, np.float64)} if self.kind == "sum" and x.dtype.kind in "fc" else {}
        result: Values = getattr(x, self.kind)(self.axes, keepdims=True, **wide)
        return result

    def gradient(self, node: Node, dy: Value) -> Gradients:
        (x,), (y,) = node.inputs, node.outputs
        if self.kind == "sum":
            return [broadcast_to(dy, x.shape)]
        if self.kind == "prod":
            return [_product_gradient(x, dy, self.axes)]
        chosen = x == y
        return [where(chosen, dy / sum(chosen, self.axes, keepdims=True), 0)]


def product_in_pairs(x: Value, axes: Sequence[int]) -> Value:
    x = with_shape(x, x.padded_shape)
    for axis in axes:
        left_over = []
        while (size := x.shape[axis]) > 1:
            if size % 2:
                left_over.append(sliced(x, {axis: slice(-1, None)}))
            x = sliced(x, {axis: slice(0, size - 1, 2)}) * sliced(x, {axis: slice(1, size, 2)})
        x = functools.reduce(elementwise.multiply, left_over, x)
    return x


def _product_gradient(x: Value, dy: Value, axes: Sequence[int]) -> Value:
    """A quotient is fast, but its own derivatives are wrong where x has zeros. Those of products in pairs are right."""

    def rule(ddx: Value, dx: Value, x: Value, dy: Value) -> Gradients:
        return pulled_back(lambda x, dy: pulled_back(lambda x: [product_in_pairs(x, axes)], [x], [dy]), [x, dy], [ddx])

    zeros, others = sum(x == 0, axes, keepdims=True), where(x == 0, 1, x)
    dx = where(zeros == astype(x == 0, INT), dy * prod(others, axes, keepdims=True) / others, 0)
    return named(dx, "product_gradient", x, dy, rule=rule)


def neutral(kind: Kind, dtype: DType) -> float:
    """What changes no reduction."""
    low, high = (-math.inf, math.inf) if dtype.kind in "fc" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return {"sum": 0, "prod": 1, "max": low, "min": high}[kind]


def sum(x: Operand, axis: Axes = None, *, dtype: DTypeLike | None = None, keepdims: bool = False) -> Value:
    """The sum along these axes, by default all. Integers are summed in 64 bits, and bools in 32."""
    return _accumulated("sum", x, axis, dtype, keepdims)


def prod(x: Operand, axis: Axes = None, *, dtype: DTypeLike | None = None, keepdims: bool = False) -> Value:
    """The product along these axes, by default all. Integers are multiplied in 64 bits."""
    return _accumulated("prod", x, axis, dtype, keepdims)


def sum_type(dtype: DType) -> DType:
    """As in numpy, except for bools: no array has more of them than int32 counts."""
    return {"b": INT, "i": LONG, "u": np.dtype(np.uint64)}.get(dtype.kind, dtype)


def _accumulated(kind: Kind, x: Operand, axis: Axes, dtype: DTypeLike | None, keepdims: bool) -> Value:
    x = cast(x := as_value(x), sum_type(x.dtype)) if dtype is None else astype(x, dtype)
    return cast(_reduce(kind, _countable(x), axis, keepdims), x.dtype)


def max(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Value:
    """The largest value along these axes. NaN wins, and ties share the gradient."""
    return cast(_reduce("max", _countable(x := as_value(x)), axis, keepdims), x.dtype)


def min(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Value:
    """The smallest value along these axes. NaN wins, and ties share the gradient."""
    return cast(_reduce("min", _countable(x := as_value(x)), axis, keepdims), x.dtype)


def any(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Value:
    """Whether some value along these axes is nonzero."""
    return sum(astype(x, BOOL), axis, keepdims=keepdims) > 0


def all(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Value:
    """Whether every value along these axes is nonzero."""
    return sum(~astype(x, BOOL), axis, keepdims=keepdims) == 0


def count_nonzero(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Value:
    """How many values along these axes are nonzero."""
    return sum(astype(x, BOOL), axis, keepdims=keepdims)


def count(shape: Shape, axes: Sequence[int]) -> Value | int:
    """How many entries a reduction takes in. It broadcasts to the result with its axes kept."""
    if (ragged := valid(shape, [axis for axis in time_axes(shape) if axis in _mixed(shape, axes)])) is not None:
        padded = [axis for axis in axes if isinstance(ragged.shape[axis], Samples | Steps)]
        return sum(ragged, padded, keepdims=True) * math.prod(extent(shape[a]) for a in axes if a not in padded)
    total: Value | int = 1
    for size in (shape[axis] for axis in axes):
        total = total * (as_value(size) if isinstance(size, Steps) else int(size))
    return total


def mean(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Value:
    """The mean along these axes, by default all."""
    x = as_float(x)
    axes = axes_of(axis, x.ndim)
    means = sum(x, axes, keepdims=True) * _reciprocal(count(x.shape, axes))
    return _finished(named(means, "mean", x, axes=axes), axes, keepdims)


def var(x: Operand, axis: Axes = None, *, ddof: float = 0, correction: float = 0, keepdims: bool = False) -> Value:
    """The variance along these axes. The squares are divided by their number minus `ddof`, or `correction`."""
    if ddof and correction:
        raise BadFormatError("ddof and correction are two names for one setting. Give only one.")
    x, ddof = as_value(x), ddof or correction
    axes = axes_of(axis, x.ndim)
    if x.dtype in (np.int32, np.uint32) and x.padded_size:  # float32 would round away the spread of, say, Unix times
        x = astype(x, np.uint32) - astype(min(x, axes, keepdims=True), np.uint32)
    x = as_float(x)
    variance = mean(squared_size(x - mean(x, axes, keepdims=True)), axes, keepdims=True)
    entries = count(x.shape, axes)
    return _finished(variance * entries * _reciprocal(entries - ddof) if ddof else variance, axes, keepdims)


def std(x: Operand, axis: Axes = None, *, ddof: float = 0, correction: float = 0, keepdims: bool = False) -> Value:
    """The standard deviation: the root of `var`."""
    return sqrt(var(x, axis, ddof=ddof, correction=correction, keepdims=keepdims))


def logsumexp(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Value:
    """log(sum(exp(x))), without overflow."""
    x = as_float(x)
    top = stop_gradient(max(x, axes := axes_of(axis, x.ndim), keepdims=True))
    top = where(elementwise.isfinite(top), top, 0)
    return _finished(log(sum(exp(masked(x - top, axes, -math.inf)), axes, keepdims=True)) + top, axes, keepdims)


def argmax(x: Operand, axis: int | None = None, *, keepdims: bool = False) -> Value:
    """Where the first largest value lies along an axis, or in the flattened value."""
    return _first("max", _countable(x), axis, keepdims)


def argmin(x: Operand, axis: int | None = None, *, keepdims: bool = False) -> Value:
    """Where the first smallest value lies along an axis, or in the flattened value."""
    return _first("min", _countable(x), axis, keepdims)


def _first(kind: Kind, x: Value, axis: int | None, keepdims: bool) -> Value:
    if axis is None:
        return with_shape(_first(kind, reshape(x, -1), 0, False), (1,) * x.ndim if keepdims else ())
    size = x.shape[axis := axis_of(axis, x.ndim)]
    size, beyond = (size, np.iinfo(INT).max) if isinstance(size, Steps) else (int(size), int(size) - 1)
    places = with_shape(arange(size), (size,) + (1,) * (x.ndim - axis - 1))
    wins = (x == _reduce(kind, x, axis, keepdims=True)) | (x != x)
    return min(where(wins, places, beyond), axis, keepdims=keepdims)


def _reduce(kind: Kind, x: Value, axis: Axes, keepdims: bool) -> Value:
    axes = axes_of(axis, x.ndim)
    if empty := [axis for axis in axes if not x.padded_shape[axis]]:
        if kind in ("max", "min"):
            raise BadFormatError(f"axis {empty[0]} of a {shape_text(x.shape)} value is empty, and has no {kind}.")
        x = full([1 if a in axes else size for a, size in enumerate(x.shape)], neutral(kind, x.dtype), x.dtype)
    mixed = _mixed(x.shape, axes)
    x = masked(x, mixed, neutral(kind, x.dtype))
    # Once the samples are mixed, their steps have no lengths any more.
    shape = tuple(1 if a in axes else extent(size) if a in mixed else size for a, size in enumerate(x.shape))
    real = tuple(sorted(a for a in axes if x.padded_shape[a] > 1))
    return _finished(emit(Reduce(kind, real), [x], shape, x.dtype) if real else with_shape(x, shape), axes, keepdims)


def _mixed(shape: Shape, axes: Sequence[int]) -> list[int]:
    """The axes whose padding a reduction must leave out."""
    across_samples = [axis for axis in axes if isinstance(shape[axis], Samples)]
    return sorted({*axes, *(time_axes(shape) if across_samples else ())})


def _finished(result: Value, axes: Sequence[int], keepdims: bool) -> Value:
    return result if keepdims else with_shape(result, tuple(n for a, n in enumerate(result.shape) if a not in axes))


def _countable(x: Operand) -> Value:
    return widened(as_value(x))


def _reciprocal(entries: Value | float) -> Value | float:
    """A sequence of no steps has no entries, and gets a mean of zero."""
    return (
        1 / where(entries > 0, entries, 1) if isinstance(entries, Value) else 1 / entries if entries > 0 else math.inf
    )
