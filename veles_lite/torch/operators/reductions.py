"""Sums, extremes, moments, norms and running totals."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from veles_lite import ops
from veles_lite.ops.graph import DType, Value
from veles_lite.ops.pending import under_transpose
from veles_lite.torch.operators.shapes import axis_in, squeezed
from veles_lite.torch.operators.table import Compute, computes, converted

Dims = int | list[int] | None


def reduced(function: Compute, x: Value, dims: Dims = None, keep: bool = False) -> Value:
    """The function takes `axis` and `keepdims`. No dims, and an empty list, mean all."""
    if not x.ndim:
        return ops.reshape(function(ops.reshape(x, 1), axis=(0,), keepdims=True), ())
    axes = [*range(x.ndim)] if dims is None or dims == [] else np.atleast_1d(dims).tolist()
    y: Value = under_transpose(lambda x, *axes: function(x, axis=axes, keepdims=True), [x], axes)
    return y if keep else squeezed(y, axes)


def _in_its_type(function: Compute) -> Compute:
    def compute(x: Value, dims: Dims = None, keep: bool = False, *, dtype: DType) -> Value:
        return reduced(function, converted(x, dtype), dims, keep)

    return compute


def _mean(x: Value, axis: tuple[int, ...], keepdims: bool) -> Value:
    return ops.mean(x, axis, keepdims=keepdims) if x.padded_size else ops.sum(x, axis, keepdims=keepdims) * math.nan


def _logsumexp(x: Value, axis: tuple[int, ...], keepdims: bool) -> Value:
    return (ops.logsumexp if x.padded_size else lambda *a, **k: ops.sum(*a, **k) - math.inf)(x, axis, keepdims=keepdims)


computes("sum")(_in_its_type(ops.sum))
computes("prod")(_in_its_type(ops.prod))
computes("mean")(_in_its_type(_mean))
computes("logsumexp")(_in_its_type(_logsumexp))
computes("amax max.default")(_in_its_type(ops.max))
computes("amin min.default")(_in_its_type(ops.min))
computes("any")(lambda x, dims=None, keep=False: x != 0 if dims == [] else reduced(ops.any, x, dims, keep))
computes("all")(lambda x, dims=None, keep=False: x != 0 if dims == [] else reduced(ops.all, x, dims, keep))
computes("prims::sum")(lambda x, dims: reduced(ops.sum, x, dims) if dims else x)


def _place_of(function: Compute) -> Compute:
    def compute(x: Value, dim: int | None, keep: bool) -> Value:
        if dim is None or not x.ndim:
            return function(x, keepdims=keep) if x.ndim else ops.zeros((), ops.int32)
        return reduced(lambda x, axis, keepdims: function(x, axis[0], keepdims=keepdims), x, dim, keep)

    return compute


def _with_its_place(place_of: Compute) -> Compute:
    """The gradient goes to that place alone, also in a tie."""

    def compute(x: Value, dim: int, keep: bool) -> list[Value]:
        places = _place_of(place_of)(x, dim, True)
        if not x.ndim:
            return [x, places]
        y = under_transpose(ops.take_along_axis, [x, places], [dim])
        return [y, places] if keep else [squeezed(y, dim), squeezed(places, dim)]

    return compute


computes("argmax")(_place_of(ops.argmax))
computes("argmin")(_place_of(ops.argmin))
computes("max.dim")(_with_its_place(ops.argmax))
computes("min.dim")(_with_its_place(ops.argmin))


@computes("var.correction")
def _variance(x: Value, dims: Dims, *, correction: float | None = None, keepdim: bool = False) -> Value:
    def variance(x: Value, axis: tuple[int, ...], keepdims: bool) -> Value:
        y = ops.var(x, axis, ddof=1 if correction is None else correction, keepdims=keepdims)
        return y if x.padded_size else y * math.nan

    return reduced(variance, x, dims, keepdim)


@computes("std.correction")
def _deviation(x: Value, dims: Dims, **settings: Any) -> Value:
    """Equal values have no slope."""
    variance = _variance(x, dims, **settings)
    return ops.where(variance == 0, 0, ops.sqrt(ops.where(variance == 0, 1, variance)))


def _with_the_mean(function: Compute) -> Compute:
    def compute(x: Value, dims: Dims, **settings: Any) -> list[Value]:
        return [function(x, dims, **settings), reduced(_mean, x, dims, settings.get("keepdim", False))]

    return compute


computes("var_mean.correction")(_with_the_mean(_variance))
computes("std_mean.correction")(_with_the_mean(_deviation))


@computes("linalg_vector_norm")
def _norm(x: Value, order: float, dims: Dims, keep: bool, *, dtype: DType) -> Value:
    def norm(x: Value, axis: tuple[int, ...], keepdims: bool) -> Value:
        if order < 1:  # a zero would have an infinite slope, and PyTorch gives it none
            x = ops.where(x == 0, 0, x)
        return ops.linalg.vector_norm(x, axis=axis, keepdims=keepdims, ord=order)

    return reduced(norm, converted(abs(x) if x.dtype.kind == "c" else x, dtype), dims, keep)


def along_a_line(function: Callable[[Value, int], Value], x: Value, dim: int) -> Value:
    """For a function that keeps the shape."""
    y: Value = under_transpose(function, [x], [dim]) if x.ndim else ops.reshape(function(ops.reshape(x, 1), 0), ())
    return y


computes("cumsum")(lambda x, dim, *, dtype: along_a_line(ops.cumulative_sum, converted(x, dtype), dim))
computes("cumprod")(lambda x, dim, *, dtype: along_a_line(ops.cumulative_prod, converted(x, dtype), dim))


def _by_doubling(combine: Callable[[list[Value], list[Value]], list[Value]], terms: list[Value]) -> list[Value]:
    """A running total along the last axis, for an associative way to combine the earlier terms with the later."""
    size, reach = terms[0].shape[-1], 1
    while reach < size:
        merged = combine([x[..., :-reach] for x in terms], [x[..., reach:] for x in terms])
        terms = [ops.concatenate([x[..., :reach], new], -1) for x, new in zip(terms, merged, strict=True)]
        reach *= 2
    return terms


@computes("logcumsumexp")
def _running_logsumexp(x: Value, dim: int) -> Value:
    def running(x: Value, axis: int) -> Value:
        (y,) = _by_doubling(lambda earlier, later: [ops.logaddexp(*earlier, *later)], [ops.moveaxis(x, axis, -1)])
        return ops.moveaxis(y, -1, axis)

    return along_a_line(running, x, dim)


def _running_extreme(beats: Compute) -> Compute:
    """The last of equals wins, and so does NaN."""

    def better(earlier: list[Value], later: list[Value]) -> list[Value]:
        wins = ops.isnan(later[0]) | beats(later[0], earlier[0])
        return [ops.where(wins, new, old) for old, new in zip(earlier, later, strict=True)]

    def compute(x: Value, dim: int) -> list[Value]:
        if not x.ndim:
            return [x, ops.zeros((), ops.int32)]
        rows = ops.moveaxis(x, axis_in(x, dim), -1)
        both = _by_doubling(better, [rows, ops.broadcast_to(ops.arange(rows.shape[-1]), rows.shape)])
        return [ops.moveaxis(y, -1, dim) for y in both]

    return compute


computes("cummax")(_running_extreme(ops.greater_equal))
computes("cummin")(_running_extreme(ops.less_equal))
