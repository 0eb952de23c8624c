"""Gather and scatter. An index below zero counts from the end.

One that is out of range writes nothing, and reads NaN or 0. For the 0, see compiler/index_checks.py.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from veles_lite.array import Shape, Values
from veles_lite.errors import BadFormatError, shape_text
from veles_lite.ops.bounds import bounds_of
from veles_lite.ops.context import CHECKS_INDICES
from veles_lite.ops.elementwise import cast, clip, promote, where, widened
from veles_lite.ops.graph import INT, Gradients, Node, Operand, Operation, Value, emit
from veles_lite.ops.leaves import Constant, Iota, Scalar, as_value
from veles_lite.ops.masks import masked, refuse_across_sequences
from veles_lite.ops.sizes import Samples, axis_of, broadcast_shapes, is_ragged, time_axes
from veles_lite.ops.steps import TOO_SHORT, Steps
from veles_lite.ops.symbolic import extent, extents
from veles_lite.ops.views import broadcast_to, reshape, stretched, with_shape

_OUT_OF_RANGE = "a computed index is out of range. Clip it, or mask the result with ops.where."
_TAKE_FAILS = f"take, or indexing by an array: {_OUT_OF_RANGE}"


@dataclass(frozen=True)
class Lookup(Operation):
    """A table is (outer, rows, inner), and the entries that the indices name are (outer, count, inner).

    With `along` there is an index for each entry. Otherwise one list of `count` serves all.
    """

    axis: int
    along: bool

    TAKES_COMPLEX = True

    def sizes(self, table: Shape, entries: Shape) -> tuple[int, int, int, int]:
        """Outer, rows, count and inner."""
        outer, inner = (math.prod(map(int, part)) for part in (table[: self.axis], table[self.axis + 1 :]))
        return outer, int(table[self.axis]), math.prod(map(int, entries)) // (outer * inner), inner

    def locate(self, indices: Values, table: Shape, entries: Shape) -> tuple[Values, Values]:
        """Each entry's flat place in the table, and whether it has one."""
        outer, rows, count, inner = self.sizes(table, entries)
        indices = indices.reshape((outer, count, inner) if self.along else (count, 1))
        places = (np.arange(outer)[:, None, None] * rows + indices % rows) * inner + np.arange(inner)
        inside = np.broadcast_to((indices >= -rows) & (indices < rows), places.shape)
        return places.reshape(entries), inside.reshape(entries)


@dataclass(frozen=True)
class Gather(Lookup):
    checked_as: str = ""
    """The error's message, if an index out of range is one."""

    def selects(self) -> bool:
        return True

    def compute(self, node: Node, *inputs: Values) -> Values:
        table, indices = inputs
        places, inside = self.locate(indices, table.shape, node.outputs[0].shape)
        return np.where(inside, table.take(places), np.nan if table.dtype.kind in "fc" else 0)

    def gradient(self, node: Node, dy: Value) -> Gradients:
        table, indices = node.inputs
        return [_scattered(dy, indices, table.shape, self.axis, self.along)]


@dataclass(frozen=True)
class Scatter(Lookup):
    """Puts entries into a new table of this shape."""

    shape: Shape


@dataclass(frozen=True)
class ScatterAdd(Scatter):
    """A table of zeros, to which each entry is added."""

    def compute(self, node: Node, *inputs: Values) -> Values:
        entries, indices = inputs
        places, inside = self.locate(indices, self.shape, entries.shape)
        if entries.dtype.kind == "f":
            return np.bincount(places[inside], entries[inside], node.outputs[0].size).reshape(self.shape)
        table = np.zeros(node.outputs[0].size, entries.dtype)  # bincount would add them as floats
        np.add.at(table, places[inside], entries[inside])
        return table.reshape(self.shape)

    def gradient(self, node: Node, dy: Value) -> Gradients:
        entries, indices = node.inputs
        taken, rows = emit(Gather(self.axis, self.along), [dy, indices], *entries.type), int(self.shape[self.axis])
        inside = (indices >= -rows) & (indices < rows)
        inner = () if self.along else (1,) * (len(self.shape) - self.axis - 1)
        return [where(with_shape(inside, inside.shape + inner), taken, 0)]


def take(x: Operand, indices: Operand, axis: int | None = None) -> Value:
    """The entries of an axis that the indices name. Without an axis, x is flattened."""
    x, axis = (reshape(x, -1), 0) if axis is None else (as_value(x), axis)
    chosen = checked_indices(indices, x, axis := axis_of(axis, x.ndim))
    if not _needs_a_check(x, chosen, axis):
        return rearranged(_zero_past_the_ends(x, axis), chosen, axis)
    return rearranged(_zero_past_the_ends(x, axis), _zero_in_the_padding(chosen), axis, _TAKE_FAILS)


def rearranged(x: Value, places: Operand, axis: int, checked_as: str = "") -> Value:
    """As `take`, for places that lie within each sequence wherever the result isn't padding."""
    indices = as_value(places)
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    shape = (*before, *indices.shape, *after)
    if not indices.awaits_batch:
        return _gathered(x, indices, Gather(axis, False, checked_as), shape)
    # Each sample has its own indices.
    line = tuple(size if isinstance(size, Samples) else 1 for size in after)
    each = masked(stretched(with_shape(indices, indices.shape + (1,) * len(after)), (*before, *indices.shape, *line)))
    count = indices.shape[0] if indices.ndim == 1 else indices.padded_size
    each = stretched(with_shape(each, (*before, count, *line)), (*before, count, *after))
    return with_shape(_gathered(x, each, Gather(axis, True, checked_as), each.shape), shape)


def _zero_past_the_ends(x: Value, axis: int) -> Value:
    return masked(x, [axis]) if isinstance(x.shape[axis], Steps) else x


def take_along_axis(x: Operand, indices: Operand, axis: int = -1) -> Value:
    """From each line along the axis, the entries that the same line of `indices` names."""
    x = as_value(x)
    x, chosen = _lined_up(x, checked_indices(indices, x, axis := axis_of(axis, x.ndim)), axis)
    if not _needs_a_check(x, chosen, axis):
        return _gathered(_zero_past_the_ends(x, axis), chosen, Gather(axis, True), chosen.shape)
    op = Gather(axis, True, f"take_along_axis: {_OUT_OF_RANGE}")
    return _gathered(_zero_past_the_ends(x, axis), _zero_in_the_padding(chosen), op, chosen.shape)


def _needs_a_check(x: Value, indices: Value, axis: int) -> bool:
    """Floats have NaN to show a bad index."""
    if x.dtype.kind not in "biu" or not CHECKS_INDICES.get():
        return False
    (least, most), rows = bounds_of(indices), extent(x.shape[axis])
    return least < -rows or most >= rows


def _zero_in_the_padding(indices: Value) -> Value:
    return indices if indices.awaits_batch else masked(indices)


def scatter_add(x: Operand, indices: Operand, values: Operand, axis: int = -1) -> Value:
    """x, with each value added where `take_along_axis` would have taken it from. The sums have a fixed order.

    One list of indices names whole rows instead, as for `take`.
    """
    x, values = promote(x, values)
    x, chosen, entries, along = scatter_operands(x, indices, widened(values), axis := axis_of(axis, x.ndim))
    return x + cast(_scattered(entries, chosen, x.shape, axis, along), x.dtype)


def scatter_operands(x: Value, indices: Operand, values: Value, axis: int) -> tuple[Value, Value, Value, bool]:
    """The table, the indices and the entries in their full shapes, and whether each entry has an index."""
    chosen = checked_indices(indices, x, axis)
    if chosen.ndim != x.ndim and (chosen.ndim < 2 or x.ndim == 1):
        return x, chosen, broadcast_to(values, (*x.shape[:axis], *chosen.shape, *x.shape[axis + 1 :])), False
    x, chosen = _lined_up(x, chosen, axis)
    return x, chosen, broadcast_to(values, chosen.shape), True


def without_padding(entries: Value, indices: Value, axis: int, along: bool, fill: float = 0) -> Value:
    """The entries of a scatter, with `fill` in their padding."""
    combined = [axis] if along else range(axis, axis + indices.ndim)
    return masked(entries, sorted({*combined, *time_axes(entries.shape)}), fill)


def _gathered(x: Value, indices: Value, op: Gather, shape: Shape) -> Value:
    return cast(emit(op, [widened(x), indices], shape), x.dtype)


def _scattered(entries: Value, indices: Value, shape: Shape, axis: int, along: bool) -> Value:
    op = ScatterAdd(axis, along, extents(shape))
    return emit(op, [without_padding(entries, indices, axis, along), indices], shape)


def checked_indices(given: Operand, x: Value, axis: int) -> Value:
    """Indices into an axis of x, as int32. Fixed ones must be in range."""
    indices, size = as_value(given), x.shape[axis]
    if indices.dtype.kind not in "iu":
        hint = "Use ops.where for a mask." if indices.dtype.kind == "b" else "Convert them with astype."
        raise BadFormatError(f"indices are integers, not {indices.dtype.name}. {hint}")
    refuse_across_sequences(x.shape, axis, "gather")
    if isinstance(indices.node.op, Constant | Scalar):
        known = np.asarray(indices)
        if (bad := known[(known < -extent(size)) | (known >= extent(size))]).size:
            raise BadFormatError(f"index {bad[0]} is out of range for axis {axis} of a {shape_text(x.shape)} value.")
        if isinstance(size, Steps) and not size.is_computed:
            size.refuse(size.table < max(int(known.max()) + 1, -int(known.min())), TOO_SHORT)
    indices = as_int32(indices)
    if not is_ragged(size) or _is_never_negative(indices):
        return indices
    return where(indices >= 0, indices, where(indices + size >= 0, indices + size, extent(size)))


def as_int32(indices: Value) -> Value:
    """No axis is longer than int32 counts, so what is out of range stays so."""
    if not np.can_cast(indices.dtype, INT):
        bounds = np.iinfo(INT)
        indices = clip(indices, bounds.min if indices.dtype.kind == "i" else None, bounds.max)
    return cast(indices, INT)


def _is_never_negative(indices: Value) -> bool:
    """As far as a glance shows. Such indices are the same for all samples, and whole rows can move."""
    op = indices.node.op
    return isinstance(op, Iota) or (isinstance(op, Constant | Scalar) and np.asarray(indices).min() >= 0)


def _lined_up(x: Value, indices: Value, axis: int) -> list[Value]:
    """Broadcast together along all other axes."""
    if indices.ndim != x.ndim:
        raise BadFormatError(f"{shape_text(indices.shape)} indices need as many axes as a {shape_text(x.shape)} value.")
    rest = broadcast_shapes(*((*v.shape[:axis], 1, *v.shape[axis + 1 :]) for v in (x, indices)))
    return [broadcast_to(v, (*rest[:axis], v.shape[axis], *rest[axis + 1 :])) for v in (x, indices)]
