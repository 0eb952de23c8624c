"""Taking slices of a value, and putting values into slices. Each is the other's gradient."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from veles_lite.array import Shape, Values
from veles_lite.errors import BadFormatError, shape_text
from veles_lite.ops.graph import Gradients, Node, Operand, Operation, Value, emit
from veles_lite.ops.leaves import as_value
from veles_lite.ops.masks import masked, refuse_across_sequences, time_axes
from veles_lite.ops.sizes import FROM_THE_END, Marked, Samples, Steps, axes_of, axis_of
from veles_lite.ops.views import View, named, with_shape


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
        return [emit(Assemble(x.shape, (self,)), [dy], *x.type)]


@dataclass(frozen=True)
class Assemble(Operation):
    """Each input goes to its own slice of the output. What none covers is `fill`."""

    shape: Shape
    places: tuple[Slice, ...]
    fill: float = 0.0

    def compute(self, node: Node, *inputs: Values) -> Values:
        result = np.full(self.shape, self.fill, inputs[0].dtype)
        for place, part in zip(self.places, inputs, strict=True):
            result[place.key] = part
        return result

    def gradient(self, node: Node, dy: Value) -> Gradients:
        return [emit(place, [dy], *part.type) for place, part in zip(self.places, node.inputs, strict=True)]


def sliced(x: Value, cuts: Mapping[int, slice]) -> Value:
    """Each of these axes, cut as Python cuts a list."""
    ranges = tuple(range(size)[cuts.get(axis, slice(None))] for axis, size in enumerate(x.shape))
    if not all(ranges):
        raise BadFormatError(f"the slice leaves nothing of a {shape_text(x.shape)} value.")
    shape = tuple(_cut(size, cuts.get(axis, slice(None))) for axis, size in enumerate(x.shape))
    for axis in (axis for axis in cuts if not isinstance(shape[axis], Samples)):
        refuse_across_sequences(x.shape, axis, "pick samples")
    whole = all(own == range(size) for own, size in zip(ranges, x.shape, strict=True))
    y = with_shape(x, shape) if whole else emit(Slice(ranges), [x], shape, x.dtype)
    # Where a size is free, export needs to know from which end each bound counts.
    free = any(_is_free(x.shape[axis], shape[axis], cut) for axis, cut in cuts.items())
    return named(y, "slice", x, cuts=cuts) if free else y


def flip(x: Operand, axis: int | Sequence[int] | None = None) -> Value:
    """Reversed along these axes."""
    x = as_value(x)
    return sliced(x, dict.fromkeys(axes_of(axis, x.ndim), slice(None, None, -1)))


def split(x: Operand, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[Value]:
    """Cut into so many equal parts along an axis, or at these indices."""
    x = as_value(x)
    size, cuts = x.shape[axis := axis_of(axis, x.ndim)], indices_or_sections
    if isinstance(cuts, int | np.integer):
        if cuts > 1 and isinstance(size, Steps):
            raise BadFormatError("it can't split sequences of unequal length into equal parts.")
        if cuts < 1 or size % cuts:
            raise BadFormatError(f"an axis of size {size} can't be split into {cuts} equal parts.")
        cuts = range(0, size, size // cuts)[1:]
    return [sliced(x, {axis: slice(start, stop)}) for start, stop in zip([0, *cuts], [*cuts, size], strict=True)]


def _is_free(size: int, taken: int, cut: slice) -> bool:
    """`x[:, :12]` takes all of 9 steps, but not of the 14 that an exported graph may get."""
    if isinstance(size, Steps):
        return cut != slice(None)
    return isinstance(taken, Steps)


def _cut(size: int, cut: slice) -> int:
    taken = range(size)[cut]
    if isinstance(cut.start, Steps) or (isinstance(cut.stop, Steps) and taken.step < 0):
        raise BadFormatError(FROM_THE_END)
    if isinstance(cut.stop, Steps) and cut.stop is not size and not isinstance(size, Samples):
        return _cut_to_lengths(size, cut, len(taken))
    if not isinstance(size, Marked) or (taken == range(size) and not isinstance(size, Steps)):
        return size if taken == range(size) else len(taken)
    if isinstance(size, Samples):
        batch = size.count * size.step
        whole_batches = taken.step == 1 and not taken.start % batch and not len(taken) % batch
        return size.resized(len(taken), size.step) if whole_batches else len(taken)
    assert isinstance(size, Steps)
    if taken.step < 0 or (cut.start or 0) < 0:
        raise BadFormatError(FROM_THE_END)
    table = [len(range(length)[cut]) for length in range(size + 1)]
    return size if table == [*range(size + 1)] else size.through(table, len(taken))


def _cut_to_lengths(size: int, cut: slice, taken: int) -> Steps:
    """As in `table[: x.shape[1]]`, where each sequence means its own length."""
    stop: Steps = cut.stop
    if (cut.start or 0) < 0:
        raise BadFormatError(FROM_THE_END)
    if isinstance(size, Steps) and (size.lengths is not stop.lengths or len(size.table) != len(stop.table)):
        raise BadFormatError("it cuts the sequences of one input to the lengths of another.")
    sizes = size.table if isinstance(size, Steps) else [size] * len(stop.table)
    table = np.array([len(range(own)[cut.start : end : cut.step]) for own, end in zip(sizes, stop.table, strict=True)])
    if np.array_equal(table, stop.table):
        return stop
    steps = Steps(taken, stop.lengths, table)
    steps.refuse(table == 0, "is too short for it. Add padding.")
    return steps
