"""Sorting, the largest values, and searches in sorted ones. NaN counts as larger than every number."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from veles_lite import settings
from veles_lite.array import Values
from veles_lite.errors import BadFormatError, shape_text
from veles_lite.ops import reductions
from veles_lite.ops.assembly import concatenate
from veles_lite.ops.context import unchecked_indices
from veles_lite.ops.control.loops import scan
from veles_lite.ops.creation import arange, zeros
from veles_lite.ops.differentiation import pulled_back
from veles_lite.ops.elementwise import cast, isnan, minimum, promote, where, widened
from veles_lite.ops.gathering import rearranged, take, take_along_axis
from veles_lite.ops.graph import BOOL, INT, Gradients, Node, Operand, Operation, Value, emit
from veles_lite.ops.leaves import as_value
from veles_lite.ops.masks import masked, refuse_across_sequences, refuse_padded
from veles_lite.ops.sizes import axis_of, time_axes
from veles_lite.ops.views import broadcast_to, moveaxis, named, reshape, stop_gradient, with_shape

_LEAST_GROUP = 8
"""`top_k` looks at groups' maxima first if the groups would have at least so many values."""


@dataclass(frozen=True)
class Sort(Operation):
    """Along the last axis. It gives the values, with -0 before 0, or else their places, with ties in their order."""

    descending: bool
    gives_places: bool

    def compute(self, node: Node, *inputs: Values) -> Values:
        (x,) = inputs
        if self.gives_places and self.descending:
            return np.flip(x.shape[-1] - 1 - np.argsort(x[..., ::-1], stable=True), -1)
        if self.gives_places:
            return np.argsort(x, stable=True)
        y = np.sort(x)
        if x.dtype.kind == "f" and not x.all():  # numpy takes the two zeros for one
            negatives = np.sum(np.signbit(x) & (x <= 0), -1, keepdims=True)
            y = np.copysign(y, np.where(np.arange(x.shape[-1]) < negatives, -1, 1))
        return y[..., ::-1] if self.descending else y

    def gradient(self, node: Node, dy: Value) -> Gradients:
        places = _sorted(node.inputs[0], -1, Sort(self.descending, gives_places=True))
        return pulled_back(lambda x: [take_along_axis(x, places)], node.inputs, [dy])

    def multiplies(self, node: Node) -> int:
        """A step of the network counts as one."""
        return node.inputs[0].padded_size * node.inputs[0].padded_shape[-1].bit_length() ** 2


@dataclass(frozen=True)
class Search(Operation):
    """In a sorted vector, where each value of the second input belongs."""

    side: Literal["left", "right"]

    COMPARABLE = False  # made-up values aren't sorted

    def compute(self, node: Node, *inputs: Values) -> Values:
        table, wanted = inputs
        return np.searchsorted(table, wanted, self.side)

    def composed(self, node: Node, *inputs: Value) -> Sequence[Value]:
        table, wanted = inputs

        def halve(passed: Value, step: Value) -> tuple[Value, None]:
            further = passed + minimum(step, len(table) - passed)
            entry = rearranged(table, further - 1, 0)
            is_passed = _is_less(entry, wanted) if self.side == "left" else ~_is_less(wanted, entry)
            return where(is_passed, further, passed), None

        steps = 2 ** np.arange(len(table).bit_length(), dtype=np.int32)
        return [scan(halve, zeros(wanted.shape, INT), steps, reverse=True)[0]]


def sort(x: Operand, axis: int = -1, *, descending: bool = False, stable: bool = True) -> Value:
    """The values in order along an axis. NaN is the largest."""
    return cast(_sorted(x := as_value(x), axis, Sort(bool(descending), gives_places=False)), x.dtype)


def argsort(x: Operand, axis: int = -1, *, descending: bool = False, stable: bool = True) -> Value:
    """The indices that sort an axis. Equal values always keep their order."""
    return _sorted(as_value(x), axis, Sort(bool(descending), gives_places=True))


def _sorted(x: Value, axis: int, op: Sort) -> Value:
    x, axis = widened(x), axis_of(axis, x.ndim)
    refuse_across_sequences(x.shape, axis, "sort")
    last = reductions.neutral("max" if op.descending else "min", x.dtype)
    rows = moveaxis(masked(x, [axis], math.nan if last == math.inf else last), axis, -1)
    return moveaxis(emit(op, [rows], rows.shape, INT if op.gives_places else x.dtype), -1, axis)


def top_k(x: Operand, k: int, axis: int = -1) -> tuple[Value, Value]:
    """The k largest values along an axis, from the largest on, and their indices. Of equal ones, the first comes first.

    Examples:
        >>> values, indices = top_k([3, 9, 1, 9], 3)
        >>> np.asarray(values).tolist(), np.asarray(indices).tolist()
        ([9, 9, 3], [1, 3, 0])
    """
    x, k = as_value(x), settings.integer("k", k, 0)
    rows = moveaxis(x, axis := axis_of(axis, x.ndim), -1)
    if time_axes(rows.shape[-1:]):
        indices = argsort(rows, descending=True)[..., :k]
    elif k > rows.shape[-1]:
        raise BadFormatError(f"top_k can't take {k} values from axis {axis} of a {shape_text(x.shape)} value.")
    else:
        refuse_across_sequences(x.shape, axis, "sort")
        keys = widened(stop_gradient(rows))
        indices = named(_largest(keys, k), "top_k", keys, k=k)
    with unchecked_indices():
        return moveaxis(take_along_axis(rows, indices), -1, axis), moveaxis(indices, -1, axis)


@unchecked_indices()
def _largest(x: Value, k: int) -> Value:
    """The k largest values of a long row lie in the k groups with the largest maxima, or after the last whole group."""
    *outer, length = x.shape
    group = 2 ** (math.isqrt(length // max(k, 1)).bit_length()) // 2
    if group < _LEAST_GROUP or not k or not x.padded_size:
        return argsort(x, descending=True)[..., :k]
    end = length - length % group
    maxima = reductions.max(with_shape(x[..., :end], (*outer, end // group, group)), -1)
    members = sort(_largest(maxima, k))[..., None] * group + arange(group)
    rest = broadcast_to(arange(end, length), (*outer, length - end))
    candidates = concatenate([with_shape(members, (*outer, k * group)), rest], -1)
    return take_along_axis(candidates, argsort(take_along_axis(x, candidates), descending=True)[..., :k])


def searchsorted(
    x1: Operand, x2: Operand, side: Literal["left", "right"] = "left", sorter: Operand | None = None
) -> Value:
    """For each value of x2, how many of the sorted x1 are less. On the "right" side, the equal ones count too."""
    settings.choice("side", side, ("left", "right"))
    table, wanted = (widened(stop_gradient(x)) for x in promote(x1, x2))
    if table.ndim != 1:
        raise BadFormatError(f"searchsorted searches one sorted axis, not a {shape_text(table.shape)} value.")
    refuse_padded(table.shape[0], "search")
    table = table if sorter is None else take(table, sorter)
    return emit(Search(side), [table, wanted], wanted.shape, INT) if table.size else zeros(wanted.shape, INT)


def _is_less(a: Value, b: Value) -> Value:
    return ~((a >= b) | isnan(a)) if a.dtype.kind == "f" else a < b


def isin(x1: Operand, x2: Operand, *, invert: bool = False) -> Value:
    """Whether each value of x1 is among those of x2."""
    wanted, table = promote(x1, x2)
    found = zeros(wanted.shape, BOOL)
    if table.padded_size:
        table = sort(reshape(table, -1))
        found = rearranged(table, searchsorted(table, wanted, "right") - 1, 0) == wanted
    return ~found if invert else found
