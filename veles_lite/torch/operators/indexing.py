"""Gathering and scattering. Each index is required to be in range."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from veles_lite import ops
from veles_lite.ops.elementwise import Elementwise
from veles_lite.ops.graph import BOOL, Gradients, Value
from veles_lite.ops.leaves import Iota
from veles_lite.ops.pending import transposed, under_transpose
from veles_lite.ops.scattering import overwritten
from veles_lite.ops.slicing import sliced
from veles_lite.ops.views import Named, Reshape, named
from veles_lite.torch.operators.requirements import in_range, require
from veles_lite.torch.operators.table import computes, converted, refuse

_WIDENING = "to_int32", "to_int64"


def _to_read(indices: Value, x: Value, dim: int, name: str, *, wraps: bool = False) -> Value:
    return in_range(indices, x.shape[dim], name, wraps=wraps, shows_as_nan=x.dtype.kind in "fc")


def _with_an_axis(x: Value) -> Value:
    return x if x.ndim else ops.reshape(x, 1)


@computes("embedding")
def _embedding(table: Value, tokens: Value, padding: int, by_frequency: bool, sparse: bool) -> Value:
    """A gradient is dense here. A caller that must hand PyTorch a `sparse` one keeps the node to itself."""
    rows = _to_read(tokens, table, 0, "embedding")
    y = ops.take(table, rows, 0)
    if by_frequency:
        counts = ops.take(ops.bincount(rows, length=len(table)), rows)[..., None]
        y = named(y, "pytorch_gradient", y, counts, rule=lambda dy, _, y, counts: [dy / counts])
    if padding >= 0:
        is_padding = (rows == padding)[..., None]
        y = named(y, "pytorch_gradient", y, is_padding, rule=lambda dy, _, y, gone: [ops.where(gone, 0, dy)])
    return y


@computes("embedding_bag")
def _embedding_bag(
    table: Value,
    tokens: Value,
    starts: Value,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Value | None,
    has_last_end: bool,
    padding: int | None = None,
) -> list[Value | None]:
    """The sum, the mean or the maximum of each bag's rows. The other results serve only PyTorch's backward pass."""
    refuse(by_frequency, "that scales by frequency")
    refuse(sparse, "with a sparse gradient")
    count, places = len(starts) - has_last_end, ops.arange(len(tokens))
    require(starts[:1] == 0, "embedding_bag: the first offset isn't 0")
    bags = ops.searchsorted(starts, places, "right") - 1
    bags = bags if padding is None else ops.where(tokens == padding % len(table), count, bags)
    rows = _embedding(table, tokens, -1, False, sparse)
    rows = rows if weights is None else rows * weights[:, None]
    zeros = ops.zeros((count, table.shape[1]), table.dtype)
    y = _scattered(zeros, bags, rows, ("sum", "mean", "amax")[mode], with_old=False)
    if mode == 2:  # the first of equal rows gets the gradient
        wins = ops.where(rows == ops.take(y, bags, 0), places[:, None], len(tokens))
        first = ops.scatter_min(ops.full(y.shape, len(tokens)), bags, wins, 0)
        y = ops.where(first < len(tokens), ops.take_along_axis(rows, first, 0), ops.stop_gradient(y))
    return [y, None, None, None]


@computes("repeat_interleave.Tensor")
def _repeated_places(counts: Value, *, output_size: int) -> Value:
    ends = ops.cumulative_sum(counts)
    require((counts >= 0) & (ends[-1] == output_size), "repeat_interleave: the counts don't add up to output_size")
    return ops.searchsorted(ends, ops.arange(output_size), "right")


@computes("index_select")
def _index_select(x: Value, dim: int, indices: Value) -> Value:
    rows = _to_read(ops.reshape(indices, -1), _with_an_axis(x), dim, "index_select")
    y: Value = under_transpose(lambda x, axis: ops.take(x, rows, axis), [_with_an_axis(x)], [dim])
    return y if x.ndim else ops.reshape(y, ())


@computes("take")
def _take(x: Value, indices: Value) -> Value:
    return ops.take(x, _to_read(indices, ops.reshape(x, -1), 0, "take", wraps=True))


@computes("gather")
def _gather(x: Value, dim: int, indices: Value, *, sparse_grad: bool = False) -> Value:
    refuse(sparse_grad, "with a sparse gradient")
    x, places = _with_an_axis(x), _with_an_axis(indices)
    x = sliced(x, {axis: slice(size) for axis, size in enumerate(places.shape) if axis != dim % x.ndim})
    return ops.reshape(ops.take_along_axis(x, _to_read(places, x, dim, "gather"), dim), indices.shape)


class _Rows:
    """A tensor as a table, whose rows are what `x[indices]` picks. An index of None takes a whole axis."""

    def __init__(self, x: Value, indices: Sequence[Value | None], name: str, *, shows_as_nan: bool = False) -> None:
        given = {axis: own for axis, own in enumerate(indices) if own is not None}
        refuse(any(own.dtype.kind != "i" for own in given.values()), "by a mask")
        self.order = [*given, *(axis for axis in range(x.ndim) if axis not in given)]
        self.moved: Value = transposed(x, self.order)
        self.rest = self.moved.shape[len(given) :]
        count = math.prod(self.moved.shape[: len(given)])
        self.table = ops.reshape(self.moved, (count, *self.rest))
        places = [in_range(own, x.shape[a], name, wraps=True, shows_as_nan=shows_as_nan) for a, own in given.items()]
        self.rows = places[0]
        for axis, own in zip([*given][1:], places[1:], strict=True):
            self.rows = ops.where(own < x.shape[axis], self.rows * x.shape[axis] + own, count)
        # The indices' axes take the place of those that they index, if these lie side by side.
        first = min(given) if max(given) - min(given) == len(given) - 1 else 0
        self.places_in_the_result = [*range(first, first + self.rows.ndim)]


@computes("index.Tensor _unsafe_index.Tensor")
def _index(x: Value, indices: list[Value | None]) -> Value:
    *skipped, last = indices
    if last is not None and last.dtype.kind == "i" and all(own is None for own in skipped):
        return ops.take(x, _to_read(last, x, len(skipped), "index", wraps=True), len(skipped))
    match indices:
        case [Value() as rows, Value() as places] if places.dtype.kind == "i" and _counts_the_rows(
            rows, x, places.ndim
        ):
            return _in_each_row(x, ops.broadcast_arrays(rows, places)[1])
    own = _Rows(x, indices, "index", shows_as_nan=x.dtype.kind in "fc")
    return ops.moveaxis(ops.take(own.table, own.rows, 0), range(own.rows.ndim), own.places_in_the_result)


def _counts_the_rows(index: Value, x: Value, ndim: int) -> bool:
    """Whether it is `arange(len(x))` along its first axis, beside an index with so many axes."""
    if index.ndim < max(ndim, 1) or index.padded_shape[0] != index.padded_size:
        return False
    source = index
    while isinstance(op := source.node.op, Reshape | Named) or (isinstance(op, Elementwise) and op.name in _WIDENING):
        source = source.node.inputs[0]
    return isinstance(op, Iota) and index.padded_size == x.padded_shape[0]


def _in_each_row(x: Value, indices: Value) -> Value:
    """`x[arange(len(x)), indices]`, in a form which shows that no sample reads another's row."""
    rest = x.shape[2:]
    places = ops.reshape(_to_read(indices, x, 1, "index", wraps=True), (indices.shape[0], -1, *[1] * len(rest)))
    return ops.reshape(ops.take_along_axis(x, places, 1), (*indices.shape, *rest))


@computes("index_put _unsafe_index_put")
def _index_put(x: Value, indices: list[Value | None], values: Value, accumulate: bool) -> Value:
    *skipped, last = indices
    values = converted(values, x.dtype)
    if last is not None and last.dtype == BOOL and all(own is None for own in skipped):
        rest = x.shape[len(skipped) + last.ndim :]
        refuse(values.size != math.prod(values.shape[max(values.ndim - len(rest), 0) :]), "of a value for each")
        values = ops.reshape(values, values.shape[max(values.ndim - len(rest), 0) :])
        return ops.where(ops.reshape(last, (*last.shape, *[1] * len(rest))), x + values if accumulate else values, x)
    own = _Rows(x, indices, "index_put")
    if not own.rows.padded_size:
        return x
    shape = [*own.rest]
    for place, size in zip(own.places_in_the_result, own.rows.shape, strict=True):
        shape.insert(place, size)
    values = ops.broadcast_to(ops.reshape(values, values.shape[max(values.ndim - len(shape), 0) :]), shape)
    values = ops.moveaxis(values, own.places_in_the_result, range(own.rows.ndim))
    y = _scattered(own.table, own.rows, values, "sum" if accumulate else None)
    moved_back: Value = transposed(ops.reshape(y, own.moved.shape), [*map(own.order.index, range(x.ndim))])
    return moved_back


def _scattered(x: Value, rows: Value, values: Value, reduction: str | None, with_old: bool = True) -> Value:
    """x has a row for each number that `rows` may hold, and `values` one for each that it does."""
    table, rows = ops.reshape(x, (len(x), -1)), ops.reshape(rows, -1)
    values = ops.reshape(converted(values, x.dtype), (len(rows), table.shape[1]))
    if reduction is None:
        return ops.reshape(_overwritten(table, rows, values), x.shape)
    refuse(reduction not in ("sum", "mean", "amax", "amin"), f"with the reduction {reduction}")
    counts = ops.bincount(rows, length=len(table))[:, None]
    if reduction in ("amax", "amin"):
        return ops.reshape(_extremes(table, rows, values, reduction, (counts == 0) | with_old), x.shape)
    y = ops.scatter_add(table if with_old else ops.where(counts == 0, table, 0), rows, values, 0)
    if reduction == "mean":
        counts = ops.maximum(counts + with_old, 1)
        y = y / counts if y.dtype.kind == "f" else y // counts
    return ops.reshape(y, x.shape)


def _overwritten(table: Value, rows: Value, values: Value) -> Value:
    """As in PyTorch, a value gets its row's gradient even if a later one took its place."""

    def rule(dy: Value, y: Value, table: Value, rows: Value, values: Value) -> Gradients:
        return overwritten(dy, rows, ops.zeros_like(values)), None, ops.take(dy, rows, 0)

    return named(overwritten(table, rows, values), "pytorch_gradient", table, rows, values, rule=rule)


def _extremes(table: Value, rows: Value, values: Value, reduction: str, old_counts: Value) -> Value:
    def rule(dy: Value, y: Value, table: Value, rows: Value, values: Value, old_counts: Value) -> Gradients:
        old_wins, wins = table == y, values == ops.take(y, rows, 0)
        share = dy / ops.scatter_add(ops.astype(old_wins, y.dtype), rows, ops.astype(wins, y.dtype), 0)
        return ops.where(old_wins & old_counts, share, 0), None, ops.where(wins, ops.take(share, rows, 0), 0)

    start = ops.where(old_counts, table, overwritten(table, rows, values))
    y = (ops.scatter_max if reduction == "amax" else ops.scatter_min)(start, rows, values, 0)
    return named(y, "pytorch_gradient", table, rows, values, old_counts, rule=rule)


@computes("scatter_reduce")
def scatter_reduce(
    x: Value, dim: int, indices: Value, source: Any, reduction: str | None, *, include_self: bool = True
) -> Value:
    if not indices.padded_size:
        return x
    table, indices = _with_an_axis(x), _with_an_axis(indices)
    source, axis = converted(source, x.dtype), dim % table.ndim
    values = sliced(source, dict(enumerate(map(slice, indices.shape)))) if source.ndim else source
    values, chosen = ops.broadcast_to(values, indices.shape), in_range(indices, table.shape[axis], "scatter")
    others = [size for own, size in enumerate(table.shape) if own != axis]
    if (
        reduction == "sum"
        and include_self
        and others == [size for own, size in enumerate(indices.shape) if own != axis]
    ):
        return ops.reshape(ops.scatter_add(table, chosen, values, axis), x.shape)
    grid = [*ops.meshgrid(*map(ops.arange, indices.shape), indexing="ij")]
    grid[axis] = chosen
    places = functools.reduce(lambda flat, own: flat * table.shape[own] + grid[own], range(1, table.ndim), grid[0])
    places = ops.where(chosen < table.shape[axis], places, x.size)
    return ops.reshape(_scattered(ops.reshape(x, -1), places, values, reduction, include_self), x.shape)


@computes("scatter")
def _scatter(x: Value, dim: int, indices: Value, source: Any, *, reduce: str | None = None) -> Value:
    return scatter_reduce(x, dim, indices, source, "sum" if reduce == "add" else reduce)


computes("scatter_add")(lambda x, dim, indices, source: scatter_reduce(x, dim, indices, source, "sum"))


@computes("index_reduce")
def _index_reduce(
    x: Value, dim: int, indices: Value, source: Value, reduction: str | None, *, include_self: bool = True
) -> Value:
    if not indices.padded_size:
        return x
    table, values = (ops.moveaxis(_with_an_axis(own), dim, 0) for own in (x, source))
    y = _scattered(table, in_range(indices, len(table), "index_add"), values, reduction, include_self)
    return ops.reshape(ops.moveaxis(y, 0, dim), x.shape)


computes("index_copy")(lambda x, dim, indices, source: _index_reduce(x, dim, indices, source, None))
computes("index_add")(lambda x, dim, indices, source, *, alpha=1: _index_reduce(x, dim, indices, source * alpha, "sum"))


@computes("index_fill")
def _index_fill(x: Value, dim: int, indices: Value, fill: Any) -> Value:
    size = _with_an_axis(x).shape[dim]
    hit = ops.bincount(in_range(indices, size, "index_fill", wraps=True), length=size) > 0
    hit = ops.reshape(hit, (size, *[1] * (x.ndim - 1 - dim % x.ndim)) if x.ndim else ())
    return ops.where(hit, converted(fill, x.dtype), x)


@computes("put")
def _put(x: Value, indices: Value, source: Value, accumulate: bool) -> Value:
    flat = [ops.reshape(own, -1) for own in (x, indices, source)]
    return ops.reshape(_index_put(flat[0], [flat[1]], flat[2], accumulate), x.shape)


@computes("masked_scatter")
def _masked_scatter(x: Value, mask: Value, source: Value) -> Value:
    x, mask = ops.broadcast_arrays(x, mask)
    places = ops.reshape(ops.cumulative_sum(ops.reshape(mask, -1)) - 1, x.shape)
    source = ops.reshape(source, -1)
    return ops.where(mask, ops.take(source, _to_read(ops.where(mask, places, 0), source, 0, "masked_scatter")), x)


@computes("one_hot")
def _one_hot(labels: Value, classes: int) -> Value:
    return in_range(labels, classes, "one_hot")[..., None] == ops.arange(classes)
