"""Counting, and scatters that keep the largest or the smallest value. `scatter_add` is in gathering.py."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from veles_lite import settings
from veles_lite.array import Values
from veles_lite.errors import BadFormatError, shape_text
from veles_lite.ops.creation import zeros
from veles_lite.ops.elementwise import cast, maximum, minimum, promote, where, widened
from veles_lite.ops.gathering import (
    Gather,
    Scatter,
    ScatterAdd,
    as_int32,
    scatter_add,
    scatter_operands,
    take,
    without_padding,
)
from veles_lite.ops.graph import INT, Gradients, Node, Operand, Value, emit
from veles_lite.ops.leaves import as_value
from veles_lite.ops.pooling import Owners
from veles_lite.ops.reductions import Kind, neutral, sum_type
from veles_lite.ops.sizes import axis_of
from veles_lite.ops.symbolic import extents


@dataclass(frozen=True)
class ScatterExtreme(Scatter):
    """Each cell gets the largest or the smallest of its entries, or what changes no maximum or minimum."""

    kind: Kind

    def compute(self, node: Node, *inputs: Values) -> Values:
        entries, indices = inputs
        places, inside = self.locate(indices, self.shape, entries.shape)
        table = np.full(node.outputs[0].size, neutral(self.kind, entries.dtype), entries.dtype)
        (np.maximum if self.kind == "max" else np.minimum).at(table, places[inside], entries[inside])
        return table.reshape(self.shape)

    def gradient(self, node: Node, dy: Value) -> Gradients:
        (entries, indices), (y,) = node.inputs, node.outputs

        def gathered(table: Value) -> Value:
            return emit(Gather(self.axis, self.along), [table, indices], *entries.type)

        chosen = entries == gathered(y)
        ties = emit(ScatterAdd(self.axis, self.along, self.shape), [cast(chosen, y.dtype), indices], *y.type)
        return [where(chosen, gathered(dy / maximum(ties, 1)), 0)]


def scatter_max(x: Operand, indices: Operand, values: Operand, axis: int = -1) -> Value:
    """As `scatter_add`, but each place keeps the largest of x and its values. NaN wins, and ties share the gradient."""
    return _scatter_extreme("max", x, indices, values, axis)


def scatter_min(x: Operand, indices: Operand, values: Operand, axis: int = -1) -> Value:
    """As `scatter_add`, but each place keeps the least of x and its values. NaN wins, and ties share the gradient."""
    return _scatter_extreme("min", x, indices, values, axis)


def _scatter_extreme(kind: Kind, x: Operand, indices: Operand, values: Operand, axis: int) -> Value:
    x, values = promote(x, values)
    axis = axis_of(axis, x.ndim)
    table, chosen, entries, along = scatter_operands(widened(x), indices, widened(values), axis)
    entries = without_padding(entries, chosen, axis, along, neutral(kind, entries.dtype))
    found = emit(ScatterExtreme(axis, along, extents(table.shape), kind), [entries, chosen], *table.type)
    return cast((maximum if kind == "max" else minimum)(table, found), x.dtype)


def overwritten(table: Value, rows: Value, values: Value) -> Value:
    """The table, with a row of `values` in each of these rows. Where they collide, the last wins."""
    owners = emit(Owners((len(table),)), [as_int32(rows)], (len(table),), INT)
    return where(owners[:, None] < 0, table, take(values, maximum(owners, 0), 0))


def bincount(x: Operand, weights: Operand | None = None, *, length: int) -> Value:
    """How often each of the integers from 0 up to `length` occurs in x, or the sum of its `weights`.

    Other integers aren't counted. Counts are int32, and the sums have the type that `sum` gives.

    Examples:
        >>> from veles_lite import ops
        >>> np.asarray(ops.bincount([1, 3, 1, 7], length=4)).tolist()
        [0, 2, 0, 1]
    """
    x, length = as_value(x), settings.integer("length", length, 1)
    terms = cast(terms := as_value(True if weights is None else weights), sum_type(terms.dtype))
    if x.dtype.kind not in "biu":
        raise BadFormatError(f"bincount counts integers, not {x.dtype.name}. Convert them with astype.")
    if weights is not None and terms.padded_shape != x.padded_shape:
        raise BadFormatError(f"bincount has {shape_text(terms.shape)} weights for {shape_text(x.shape)} integers.")
    places = as_int32(x)
    counts = (places >= 0) & (places < length)  # ONNX's scatter refuses the others
    return scatter_add(zeros(length, terms.dtype), where(counts, places, 0), where(counts, terms, 0), 0)
