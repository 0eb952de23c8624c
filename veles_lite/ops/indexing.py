"""value[key], as numpy reads it."""

from __future__ import annotations

import math
from numbers import Integral
from types import EllipsisType
from typing import Any

import numpy as np

from veles_lite.errors import BadFormatError, shape_text
from veles_lite.ops.elementwise import where
from veles_lite.ops.gathering import checked_indices, take, take_along_axis
from veles_lite.ops.graph import Value
from veles_lite.ops.leaves import Constant, Iota, as_value
from veles_lite.ops.sizes import time_of
from veles_lite.ops.slicing import sliced
from veles_lite.ops.symbolic import Symbolic, extents
from veles_lite.ops.views import expand_dims, reshape, squeeze, transpose, with_shape


def index(x: Value, key: object) -> Value:
    written = [*key] if isinstance(key, tuple) else [key]
    bounds = (bound for item in written if isinstance(item, slice) for bound in (item.start, item.stop, item.step))
    if any(isinstance(bound, Value) for bound in bounds):
        raise BadFormatError("a slice's bounds can't be traced values. Take a window as x[start + ops.arange(size)].")
    given = _spelt_out(x, written)
    x = expand_dims(x, [axis for axis, item in enumerate(given) if item is None])
    items = [slice(None) if item is None else item for item in given]
    x = sliced(x, {axis: item for axis, item in enumerate(items) if isinstance(item, slice)})
    picks = {axis: item for axis, item in enumerate(items) if not isinstance(item, slice)}
    numbers = {axis: item for axis, item in picks.items() if isinstance(item, Integral | Symbolic)}
    for axis, number in numbers.items():
        if isinstance(number, Symbolic):
            x = take(x, expand_dims(number, 0), axis)
    x = sliced(x, {axis: _cut_at(x, axis, item) for axis, item in numbers.items() if not isinstance(item, Symbolic)})
    if len(numbers) == len(picks):
        return squeeze(x, [*numbers])
    # Beside arrays, numbers count as arrays in deciding where the new axes go.
    places = [place for place, item in enumerate(written) if not isinstance(item, slice | EllipsisType | None)]
    side_by_side = places[-1] - places[0] == len(places) - 1
    arrays = [as_value(item) for axis, item in picks.items() if axis not in numbers]
    axes = [axis - sum(other < axis for other in numbers) for axis in picks if axis not in numbers]
    x, first = squeeze(x, [*numbers]), axes[0] if side_by_side else 0
    if not side_by_side:
        x = transpose(x, [*axes, *(axis for axis in range(x.ndim) if axis not in axes)])
    if len(arrays) == 1:
        return take(x, arrays[0], first)
    if _picks_a_step_of_each(x, arrays, first):
        steps = with_shape(arrays[1], (x.shape[0], *[1] * (x.ndim - 1)))
        return squeeze(take_along_axis(x, steps, 1), 1)
    arrays = [checked_indices(indices, x, axis) for axis, indices in enumerate(arrays, first)]
    sizes, rest = x.shape[first : first + len(arrays)], x.shape[first + len(arrays) :]
    return take(reshape(x, (*x.shape[:first], -1, *rest)), _flat_index(arrays, [*extents(sizes)]), first)


def _spelt_out(x: Value, items: list[Any]) -> list[Any]:
    """With an item for each axis."""
    dots = [place for place, item in enumerate(items) if item is Ellipsis] or [len(items)]
    missing = x.ndim - sum(item is not None and item is not Ellipsis for item in items)
    if missing < 0 or len(dots) > 1:
        raise BadFormatError(f"there are too many indices for a {shape_text(x.shape)} value.")
    return [*items[: dots[0]], *[slice(None)] * missing, *items[dots[0] + 1 :]]


def _cut_at(x: Value, axis: int, item: Any) -> slice:
    size = x.padded_shape[axis]
    if not -size <= item < size or isinstance(item, bool):
        raise BadFormatError(f"index {item} is out of range for axis {axis} of a {shape_text(x.shape)} value.")
    return slice(int(item), int(item) + 1 or None)


def _picks_a_step_of_each(x: Value, arrays: list[Value], first: int) -> bool:
    """As `x[ops.arange(len(x)), steps]` does, of sequences."""
    if first or len(arrays) != 2 or time_of(x.shape) is None:
        return False
    rows, steps = arrays
    counts = isinstance(rows.node.op, Iota | Constant) and np.array_equal(rows, range(len(x)))
    return counts and steps.padded_shape == (len(x),)


def _flat_index(arrays: list[Value], sizes: list[int]) -> Value:
    flat, inside = as_value(0), as_value(True)
    for indices, size in zip(arrays, sizes, strict=True):
        flat = flat * size + where(indices < 0, indices + size, indices)
        inside &= (indices >= -size) & (indices < size)
    return where(inside, flat, math.prod(sizes))
