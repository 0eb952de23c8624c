"""Putting values side by side: concatenation, rolling and padding."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from veles_lite import limits
from veles_lite.array import Shape
from veles_lite.errors import BadFormatError, shape_text
from veles_lite.ops.creation import arange, full
from veles_lite.ops.elementwise import clip, minimum, promote, where
from veles_lite.ops.gathering import rearranged, take
from veles_lite.ops.graph import Operand, Value, emit
from veles_lite.ops.leaves import as_value
from veles_lite.ops.masks import masked, refuse_across_sequences
from veles_lite.ops.sizes import Samples, as_shape, axis_of, broadcast_shapes, is_one, is_ragged, time_axes
from veles_lite.ops.slicing import Assemble, Slice, sliced
from veles_lite.ops.steps import Steps
from veles_lite.ops.symbolic import Symbolic, extent, extents
from veles_lite.ops.views import broadcast_to, expand_dims, named, reshape, stretched
from veles_lite.settings import choice


def concatenate(arrays: Sequence[Operand], axis: int | None = 0) -> Value:
    """One after another along an axis. Their other axes must be alike. With None, they are flattened first."""
    if not arrays:
        raise BadFormatError("concatenate needs at least one value.")
    if axis is None:
        return concatenate([reshape(x, -1) for x in arrays])
    parts = promote(*map(as_value, arrays))
    axis = axis_of(axis, parts[0].ndim)
    rests = [(*part.shape[:axis], 1, *part.shape[axis + 1 :]) for part in parts]
    if len({*map(extents, rests)}) > 1 or len({part.ndim for part in parts}) > 1:
        shapes = " and ".join(shape_text(part.shape) for part in parts)
        raise BadFormatError(f"the shapes {shapes} can't be concatenated: only axis {axis} may differ.")
    parts = [part for part in parts if part.padded_shape[axis]] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    sizes, shape = [part.shape[axis] for part in parts], [*broadcast_shapes(*rests)]
    if time_axes((*shape, *sizes)) or any(part.awaits_batch for part in parts):
        parts = [stretched(part, (*shape[:axis], part.shape[axis], *shape[axis + 1 :])) for part in parts]
    *starts, shape[axis] = itertools.accumulate(extents(sizes), initial=0)
    has_gaps = any(map(is_ragged, sizes[:-1]))
    if time_axes((*sizes,)) and not has_gaps:
        (shape[axis],) = as_shape(sum(sizes))
    elif all(isinstance(size, Samples) and size.step == 1 for size in sizes) and isinstance(sizes[0], Samples):
        shape[axis] = sizes[0].resized(shape[axis], 1)
    else:
        for part in parts:
            refuse_across_sequences(part.shape, axis, "concatenate")
    corners = [[start * (place == axis) for place in range(len(shape))] for start in starts]
    places = tuple(_block(corner, part.padded_shape) for corner, part in zip(corners, parts, strict=True))
    y = named(emit(Assemble(extents(shape), places), parts, tuple(shape), parts[0].dtype), "concat", *parts, axis=axis)
    return _without_gaps(y, sizes, axis) if has_gaps else y


def _without_gaps(x: Value, sizes: Sequence[int], axis: int) -> Value:
    """x has parts of these sizes, each with its padding. The steps of each move up to the end of the one before."""
    places = steps = arange(sum(sizes))
    for size, end in zip(sizes[:-1], itertools.accumulate(sizes), strict=False):
        if is_ragged(size):
            places = places + where(steps >= end, extent(size) - size, 0)
    return rearranged(x, places, axis)


def stack(arrays: Sequence[Operand], axis: int = 0) -> Value:
    """One after another along a new axis."""
    return concatenate([expand_dims(x, axis) for x in arrays], axis)


def roll(x: Operand, shift: int | Sequence[int], axis: int | Sequence[int] | None = None) -> Value:
    """Shifted along these axes, and what leaves at one end enters at the other. Without an axis, as if x were flat."""
    x = as_value(x)
    if axis is None:
        return reshape(roll(reshape(x, -1), shift, 0), x.shape)
    shifts, axes = (list(given) if isinstance(given, Sequence | np.ndarray) else [given] for given in (shift, axis))
    if not all(isinstance(one, int | np.integer | Symbolic) for one in shifts):
        raise BadFormatError(f"roll needs fixed whole numbers, not {shift!r}. For a computed one, use ops.take.")
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        raise BadFormatError(f"the shifts {shift!r} don't pair up with the axes {axis!r}.")
    for place in range(max(len(shifts), len(axes))):
        x = _rolled(x, shifts[place % len(shifts)], axis_of(axes[place % len(axes)], x.ndim))
    return x


def _rolled(x: Value, shift: int, axis: int) -> Value:
    size = x.shape[axis]
    if isinstance(size, Steps) or isinstance(shift, Symbolic):
        return rearranged(x, (arange(size) - shift) % size, axis)
    cut = -int(shift) % max(size, 1)
    if cut == 0:
        return x
    return concatenate([sliced(x, {axis: slice(cut, None)}), sliced(x, {axis: slice(cut)})], axis)


def pad(
    x: Operand,
    pad_width: Any,
    mode: Literal["constant", "edge", "reflect", "symmetric", "wrap"] = "constant",
    *,
    constant_values: complex = 0,
) -> Value:
    """With a border. `pad_width` is one number, a pair (before, after), or a pair for each axis."""
    x, widths = as_value(x), np.asarray(pad_width)
    choice("mode", mode, ("constant", "edge", "reflect", "symmetric", "wrap"))
    if widths.dtype.kind != "i" or widths.shape not in [(), (1,), (2,), (1, 2), (x.ndim, 2)] or widths.min() < 0:
        raise BadFormatError(f"pad_width needs whole numbers from 0 up for {x.ndim} axes, not {pad_width!r}.")
    if np.iscomplexobj(constant_values) and mode == "constant":
        return where(pad(full(x.shape, True), pad_width), pad(x, pad_width), constant_values)
    constant_values = constant_values.real
    sides = np.broadcast_to(widths, (x.ndim, 2)).tolist()
    grown = [axis for axis in range(x.ndim) if any(sides[axis])]
    shape = [*x.shape]
    for axis in grown:
        size, more = x.shape[axis], sum(sides[axis])
        limits.require_axis(extent(size) + more)
        refuse_across_sequences(x.shape, axis, "pad")
        (shape[axis],) = as_shape(size + more)
    if not x.padded_size:
        if mode != "constant" and not all(x.padded_shape[axis] for axis in grown):
            raise BadFormatError(f"an empty axis has no values to pad with in mode {mode!r}.")
        return full(shape, constant_values, x.dtype)
    y = x
    if mode != "constant":
        for axis in grown:
            y = rearranged(y, _border_places(x.shape[axis], shape[axis], sides[axis], mode), axis)
    elif grown:
        place = _block([before for before, _ in sides], x.padded_shape)
        y = masked(x, grown, x.dtype.type(constant_values).item())
        fill = int(constant_values) if x.dtype.kind in "iu" else float(constant_values)
        y = emit(Assemble(extents(shape), (place,), fill), [y], tuple(shape), x.dtype)
    if mode == "symmetric" or (mode == "reflect" and not {*grown}.isdisjoint(time_axes(x.shape))):
        return y  # ONNX's Pad lacks the one, and fails on a sequence that is shorter than its border
    return named(y, "pad", x, sides=sides, mode=mode, value=constant_values)


def _border_places(size: int, padded: int, sides: Sequence[int], mode: Any) -> Operand:
    """For each entry of a padded axis, the one that it copies."""
    if not isinstance(size, Steps):
        places: Operand = np.pad(np.arange(size), sides, mode)
        return places
    steps = arange(padded) - sides[0]
    if mode == "symmetric":
        return minimum(steps % (2 * size), (-1 - steps) % (2 * size))
    if mode != "reflect":
        return steps % size if mode == "wrap" else clip(steps, 0, size - 1)
    period = clip(2 * size - 2, 1)
    return where(steps % period < size, steps % period, period - steps % period)


def repeat(x: Operand, repeats: Operand, axis: int | None = None) -> Value:
    """Each entry of an axis, or of the flattened x, so many times in a row: one fixed count, or one for each."""
    x, axis = (reshape(x, -1), 0) if axis is None else (as_value(x), axis)
    axis = axis_of(axis, x.ndim)
    counts = as_shape(repeats if isinstance(repeats, int | Symbolic) else [*np.asarray(repeats).flat], least=0)
    if len(counts) != 1:
        if len(counts) != x.shape[axis]:
            raise BadFormatError(f"{len(counts)} counts don't fit axis {axis} of a {shape_text(x.shape)} value.")
        limits.require_axis(sum(counts))
        return take(x, np.repeat(np.arange(len(counts)), np.array(counts, int)), axis)
    (times,) = counts
    before, after = x.shape[: axis + 1], x.shape[axis + 1 :]
    copies = broadcast_to(expand_dims(x, axis + 1), (*before, times, *after))
    return reshape(copies, (*before[:-1], before[-1] * times, *after))


def tile(x: Operand, reps: int | Sequence[int]) -> Value:
    """All of x, so many times along each axis."""
    x, times = as_value(x), as_shape(reps, least=0)
    x = expand_dims(x, range(len(times) - x.ndim))
    counts = [1] * (x.ndim - len(times)) + [*times]
    for axis in time_axes(x.shape):
        if not is_one(counts[axis]):
            x, counts[axis] = rearranged(x, arange(x.shape[axis] * counts[axis]) % x.shape[axis], axis), 1
    pairs = [*zip(counts, x.shape, strict=True)]
    copies = broadcast_to(expand_dims(x, range(0, 2 * x.ndim, 2)), [size for pair in pairs for size in pair])
    return reshape(copies, [size if is_one(count) else count * size for count, size in pairs])


def _block(corner: Sequence[int], shape: Shape) -> Slice:
    return Slice(tuple(range(start, start + size) for start, size in zip(corner, shape, strict=True)))
