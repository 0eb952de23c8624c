"""Taking slices of a value, and putting values into slices. Each is the other's gradient."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from veles_lite.array import Shape, Values
from veles_lite.errors import BadFormatError
from veles_lite.ops.context import unchecked_indices
from veles_lite.ops.creation import arange
from veles_lite.ops.gathering import rearranged, take
from veles_lite.ops.graph import Gradients, Node, Operand, Operation, Value, emit
from veles_lite.ops.leaves import as_value
from veles_lite.ops.masks import masked, refuse_across_sequences
from veles_lite.ops.sizes import Samples, axes_of, axis_of, time_axes
from veles_lite.ops.steps import Steps, as_steps
from veles_lite.ops.symbolic import Formula, Symbolic
from veles_lite.ops.views import View, named, squeeze, with_shape


@dataclass(frozen=True)
class Slice(View):
    """For each axis, the entries that it takes."""

    ranges: tuple[range, ...]

    @property
    def key(self) -> tuple[slice, ...]:
        return tuple(slice(own.start, own.stop if own.stop >= 0 else None, own.step) for own in self.ranges)

    def compute(self, node: Node, *inputs: Values) -> Values:
        return inputs[0][self.key]

    def gradient(self, node: Node, dy: Value) -> Gradients:
        (x,) = node.inputs
        # The padding of x[:, :-1] begins on the last real step of x.
        dy = masked(dy, [axis for axis in time_axes(dy.shape) if dy.shape[axis] is not x.shape[axis]])
        return [emit(Assemble(x.padded_shape, (self,)), [dy], *x.type)]


@dataclass(frozen=True)
class Assemble(Operation):
    """Each input goes to its own slice of the output. What none covers is `fill`."""

    shape: Shape
    places: tuple[Slice, ...]
    fill: float = 0.0

    TAKES_COMPLEX = True

    def compute(self, node: Node, *inputs: Values) -> Values:
        result = np.full(self.shape, self.fill, inputs[0].dtype)
        for place, part in zip(self.places, inputs, strict=True):
            result[place.key] = part
        return result

    def gradient(self, node: Node, dy: Value) -> Gradients:
        return [emit(place, [dy], *part.type) for place, part in zip(self.places, node.inputs, strict=True)]


def sliced(x: Value, cuts: Mapping[int, slice]) -> Value:
    """Each of these axes, cut as Python cuts a list. Each sequence is cut by its own length."""
    of_steps = {axis: cut for axis, cut in cuts.items() if _goes_by_lengths(x.shape[axis], cut)}
    for axis, cut in of_steps.items():
        x = _sliced_by_lengths(x, axis, cut)
    cuts = {axis: cut for axis, cut in cuts.items() if axis not in of_steps and not _is_whole(cut)}
    ranges = tuple(range(size)[cuts.get(axis, slice(None))] for axis, size in enumerate(x.padded_shape))
    shape = tuple(_cut(size, ranges[axis]) if axis in cuts else size for axis, size in enumerate(x.shape))
    for axis in (axis for axis in cuts if not isinstance(shape[axis], Samples)):
        refuse_across_sequences(x.shape, axis, "pick samples")
    return _view(x, ranges, shape)


def flip(x: Operand, axis: int | Sequence[int] | None = None) -> Value:
    """Reversed along these axes."""
    x = as_value(x)
    return sliced(x, dict.fromkeys(axes_of(axis, x.ndim), slice(None, None, -1)))


def split(x: Operand, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[Value]:
    """Cut into so many equal parts along an axis, or at these indices."""
    x = as_value(x)
    size, cuts = x.shape[axis := axis_of(axis, x.ndim)], indices_or_sections
    if isinstance(cuts, int | np.integer):
        if cuts < 1 or (not isinstance(size, Steps) and size % cuts):
            raise BadFormatError(f"an axis of size {size} can't be split into {cuts} equal parts.")
        if isinstance(size, Steps):
            size.refuse(size.table % cuts > 0, f"can't be split into {cuts} equal parts.")
        cuts = [size // cuts * part for part in range(1, cuts)]
    return [sliced(x, {axis: slice(start, stop)}) for start, stop in zip([0, *cuts], [*cuts, size], strict=True)]


def unstack(x: Operand, axis: int = 0) -> tuple[Value, ...]:
    """Each entry of an axis, as a value without that axis."""
    x = as_value(x)
    count = int(x.shape[axis := axis_of(axis, x.ndim)])
    return tuple(squeeze(sliced(x, {axis: slice(place, place + 1)}), axis) for place in range(count))


def _view(x: Value, ranges: tuple[range, ...], shape: Shape) -> Value:
    whole = all(own == range(size) for own, size in zip(ranges, x.padded_shape, strict=True))
    return with_shape(x, shape) if whole else emit(Slice(ranges), [x], shape, x.dtype)


def _cut(size: int, taken: range) -> int:
    if taken == range(size):
        return size
    if isinstance(size, Samples) and taken:
        batch = size.count * size.step
        if taken.step == 1 and not taken.start % batch and not len(taken) % batch:
            return size.resized(len(taken), size.step)
    return len(taken)


def _is_whole(cut: slice) -> bool:
    return cut.start is None and cut.stop is None and cut.step is None


def _goes_by_lengths(size: int, cut: slice) -> bool:
    return not _is_whole(cut) and any(isinstance(item, Symbolic) for item in (size, cut.start, cut.stop))


def _sliced_by_lengths(x: Value, axis: int, cut: slice) -> Value:
    """As in `x[:, -3:]` or `table[: x.shape[1]]`."""
    refuse_across_sequences(x.shape, axis, "pick samples")
    size, step = x.shape[axis], 1 if cut.step is None else operator.index(cut.step)
    if not step:
        raise BadFormatError("a slice needs a step other than 0.")
    start, stop = _bounds(size, cut, step)
    taken = as_steps((stop - start + step - (1 if step > 0 else -1)) // step)
    taken.is_bounded, is_one_step = _is_bounded(cut), _takes_one_step(cut)
    if taken.lengths is not None and isinstance(start, int):
        ranges = [*map(range, x.padded_shape)]
        ranges[axis] = range(start, start + taken.extent * step, step)
        shape = (*x.shape[:axis], 1 if is_one_step else taken, *x.shape[axis + 1 :])
        return _view(masked(x, [axis]) if is_one_step and taken.is_computed else x, (*ranges,), shape)
    with unchecked_indices():  # a slice has no index to be out of range
        y = take(x, [cut.start or 0], axis) if is_one_step else rearranged(x, arange(taken) * step + start, axis)
    return y if taken.lengths is not None else named(y, "slice", x, cuts={axis: cut})


def _bounds(size: int, cut: slice, step: int) -> tuple[Any, Any]:
    """As `cut.indices(size)`, in formulas. Going forward, a start that is a number may lie past the end."""
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def from_the_front(bound: Any, default: int) -> int:
        if bound is None:
            return default
        if isinstance(bound, Steps) or (not isinstance(bound, Symbolic) and operator.index(bound) >= 0):
            return Formula("minimum", bound, high)
        is_negative = Formula("minimum", Formula("maximum", -bound, 0), 1) if isinstance(bound, Symbolic) else 1
        return Formula("minimum", Formula("maximum", bound + is_negative * size, low), high)

    if step < 0:
        return from_the_front(cut.start, high), from_the_front(cut.stop, low)
    start = 0 if cut.start is None else cut.start
    is_fixed = not isinstance(start, Symbolic) and start >= 0
    return operator.index(start) if is_fixed else from_the_front(start, low), from_the_front(cut.stop, high)


def _is_bounded(cut: slice) -> bool:
    """Whether both bounds are numbers that count from the same end."""
    if isinstance(cut.start, Symbolic) or isinstance(cut.stop, Symbolic):
        return False
    is_reversed = (cut.step or 1) < 0
    start_from_the_end = is_reversed if cut.start is None else cut.start < 0
    return bool(start_from_the_end == (not is_reversed if cut.stop is None else cut.stop < 0))


def _takes_one_step(cut: slice) -> bool:
    return _is_bounded(cut) and cut.step is None and (cut.stop or 0) - (cut.start or 0) == 1
