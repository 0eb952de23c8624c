"""Sorting, order statistics and searching. Equal values keep their order."""

from __future__ import annotations

from typing import Any

from veles_lite import ops
from veles_lite.ops.graph import Value
from veles_lite.torch.operators.elementwise import promoted
from veles_lite.torch.operators.requirements import require
from veles_lite.torch.operators.table import computes, converted, refuse


@computes("sort.default")
def _sort(x: Value, dim: int = -1, descending: bool = False, *, stable: bool | None = None) -> list[Value]:
    if not x.ndim:
        return [x, ops.zeros((), ops.int32)]
    places = ops.argsort(x, dim, descending=descending)
    return [ops.take_along_axis(x, places, dim), places]


computes("sort.stable")(_sort)


@computes("topk")
def _top_k(x: Value, k: int, dim: int, largest: bool, in_order: bool) -> list[Value]:
    if largest and x.ndim:
        return [*ops.top_k(x, k, dim)]
    return [ops.take(y, ops.arange(k), dim) if x.ndim else y for y in _sort(x, dim)]


def _at_rank(x: Value, rank: Any, dim: int, keep: bool) -> list[Value]:
    """`rank` is a number, or one for each line."""
    if not x.ndim:
        return _sort(x)
    ranks = ops.reshape(rank, [1] * x.ndim) if isinstance(rank, int) else rank
    both = [ops.take_along_axis(y, ranks, dim) for y in _sort(x, dim)]
    return both if keep else [ops.squeeze(y, dim) for y in both]


computes("kthvalue")(lambda x, k, dim, keep: _at_rank(x, k - 1, dim, keep))


def _median(x: Value, dim: int, keep: bool, *, skips_nan: bool) -> list[Value]:
    """The lower of two middle values. NaN sorts last, so the first one comes after all numbers."""
    if not x.ndim:
        return _sort(x)
    numbers = ops.sum(x == x, dim, keepdims=True)
    middle = ops.maximum(numbers - 1, 0) // 2
    return _at_rank(x, middle if skips_nan else ops.where(numbers < x.shape[dim], numbers, middle), dim, keep)


def _median_of_all(x: Value, *, skips_nan: bool) -> Value:
    """Equal values share its gradient."""
    y = ops.stop_gradient(_median(ops.reshape(x, -1), 0, False, skips_nan=skips_nan)[0])
    if x.dtype.kind != "f":
        return y
    chosen = (x == y) | (ops.isnan(x) & ops.isnan(y))
    return y + ops.sum(ops.where(chosen & ops.isfinite(x), x - ops.stop_gradient(x), 0)) / ops.sum(chosen)


computes("median.dim")(lambda x, dim, keep: _median(x, dim, keep, skips_nan=False))
computes("nanmedian.dim")(lambda x, dim, keep: _median(x, dim, keep, skips_nan=True))
computes("median.default")(lambda x: _median_of_all(x, skips_nan=False))
computes("nanmedian.default")(lambda x: _median_of_all(x, skips_nan=True))


@computes("searchsorted")
def _search(
    table: Value,
    wanted: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Value | None = None,
) -> Value:
    table, wanted = promoted(table, wanted)
    table = table if sorter is None else ops.take_along_axis(table, sorter)
    right = right or side == "right"
    if table.ndim == 1:
        return ops.searchsorted(table, wanted, "right" if right else "left")
    refuse(table.size * wanted.shape[-1] > 2**26, "in many long rows")
    table, wanted = table[..., None, :], wanted[..., None]
    return ops.sum(~(table > wanted) if right else ~(table >= wanted), -1)


computes("bucketize")(lambda wanted, table, **settings: _search(table, wanted, **settings))


@computes("isin")
def _isin(wanted: Any, table: Any, *, assume_unique: bool = False, invert: bool = False) -> Value:
    wanted, table = promoted(wanted, table)
    return ops.isin(wanted, table, invert=invert)


@computes("histc")
def _histogram(x: Value, bins: int, low: float, high: float) -> Value:
    """Equal bounds stand for the least and the largest value. The last bin includes its end."""
    first, last = (ops.min(x), ops.max(x)) if low == high else (converted(low, x.dtype), converted(high, x.dtype))
    require(ops.isfinite(first) & ops.isfinite(last), "histc: its range isn't finite")
    first, last = ops.where(first == last, first - 1, first), ops.where(first == last, last + 1, last)
    places = ops.minimum((x - first) * bins / (last - first), bins - 1)
    return ops.bincount(ops.astype(ops.where((x >= first) & (x <= last), places, -1), ops.int32), length=bins)
