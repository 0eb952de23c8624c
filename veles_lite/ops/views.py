"""Views: the same values under other indices. A kernel reads through them, so they cost nothing."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from veles_lite.array import Shape, Values
from veles_lite.errors import BadFormatError, shape_text
from veles_lite.ops.graph import Gradients, Node, Operand, Operation, Value, emit
from veles_lite.ops.leaves import as_value
from veles_lite.ops.sizes import (
    FROM_THE_END,
    BatchSize,
    Padded,
    Steps,
    as_shape,
    axes_of,
    axis_of,
    broadcast_shapes,
    reshaped,
    same_marks,
)


class View(Operation):
    IS_VIEW = True


@dataclass(frozen=True)
class Reshape(View):
    shape: Shape

    def compute(self, node: Node, *inputs: Values) -> Values:
        return inputs[0].reshape(self.shape)

    def gradient(self, node: Node, dy: Value) -> Gradients:
        return [with_shape(dy, node.inputs[0].shape)]


@dataclass(frozen=True)
class Transpose(View):
    axes: tuple[int, ...]

    def compute(self, node: Node, *inputs: Values) -> Values:
        return inputs[0].transpose(self.axes)

    def gradient(self, node: Node, dy: Value) -> Gradients:
        return [transpose(dy, np.argsort(self.axes).tolist())]


@dataclass(frozen=True)
class Broadcast(View):
    shape: Shape

    def compute(self, node: Node, *inputs: Values) -> Values:
        return np.broadcast_to(inputs[0], self.shape)

    def gradient(self, node: Node, dy: Value) -> Gradients:
        shape = node.inputs[0].shape
        own = (1,) * (dy.ndim - len(shape)) + shape
        # A batch of one may be padding too.
        grown = [axis for axis, size in enumerate(own) if size == 1 and not isinstance(size, Padded)]
        return [with_shape(dy.sum(grown), shape)]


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
        from veles_lite.ops.assembly import Assemble
        from veles_lite.ops.masks import masked, time_axes

        (x,) = node.inputs
        # The padding of x[:, :-1] begins on the last real step of x.
        dy = masked(dy, [axis for axis in time_axes(dy.shape) if dy.shape[axis] is not x.shape[axis]])
        return [emit(Assemble(x.shape, (self,)), [dy], *x.type)]


@dataclass(frozen=True, eq=False)
class Named(View):
    """Its input, which is the function `name` of `operands`. Export can write that instead of the parts.

    With a `rule`, the gradient goes by that to the operands, and not through the input.
    """

    name: str
    operands: tuple[Value, ...]
    settings: Mapping[str, Any] = field(default_factory=dict)
    rule: Callable[[Value], Gradients] | None = None

    def compute(self, node: Node, *inputs: Values) -> Values:
        return inputs[0]

    def gradient(self, node: Node, dy: Value) -> Gradients:
        return self.rule(dy) if self.rule else [dy]

    def sources(self, node: Node) -> Sequence[Value]:
        return self.operands if self.rule else node.inputs


def named(
    result: Value, name: str, *operands: Value, rule: Callable[[Value], Gradients] | None = None, **settings: Any
) -> Value:
    return emit(Named(name, operands, settings, rule), [result], *result.type)


def stop_gradient(x: Operand) -> Value:
    """The same values, through which no gradient flows."""
    return named(as_value(x), "stop_gradient", rule=lambda dy: ())


def with_shape(x: Value, shape: Shape) -> Value:
    """A reshape that takes the marks of batch and time from `shape`, unchecked."""
    return x if x.shape == shape and same_marks(x.shape, shape) else emit(Reshape(shape), [x], shape, x.dtype)


def reshape(x: Operand, shape: int | Sequence[int]) -> Value:
    """The same values in another shape. One size may be -1, for the rest."""
    x, given = as_value(x), as_shape(shape, least=-1)
    known = abs(math.prod(map(int, given)))
    sizes = tuple(x.size // known if size == -1 else size for size in given)
    if given.count(-1) > 1 or math.prod(map(int, sizes)) != x.size:
        raise BadFormatError(f"{shape_text(x.shape)} values don't make {shape_text(given)}.")
    return with_shape(x, reshaped(x.shape, sizes))


def expand_dims(x: Operand, axis: int | Sequence[int]) -> Value:
    """With new axes of size 1 at these places."""
    x = as_value(x)
    rank, sizes = x.ndim + (len(axis) if isinstance(axis, Sequence) else 1), iter(x.shape)
    new = axes_of(axis, rank)
    return with_shape(x, tuple(1 if place in new else next(sizes) for place in range(rank)))


def squeeze(x: Operand, axis: int | Sequence[int] | None = None) -> Value:
    """Without these axes of size 1. By default that is all of them but the batch."""
    x = as_value(x)
    ones = [place for place, size in enumerate(x.shape) if size == 1 and not isinstance(size, Padded)]
    gone = ones if axis is None else axes_of(axis, x.ndim)
    if any(x.shape[place] != 1 for place in gone):
        raise BadFormatError(f"axis {axis!r} of a {shape_text(x.shape)} value can't be squeezed: its size isn't 1.")
    return with_shape(x, tuple(size for place, size in enumerate(x.shape) if place not in gone))


def transpose(x: Operand, axes: Sequence[int] | None = None) -> Value:
    """With its axes in another order, by default reversed."""
    x = as_value(x)
    order = axes_of(range(x.ndim)[::-1] if axes is None else axes, x.ndim)
    if len(order) != x.ndim:
        raise BadFormatError(f"the order {tuple(order)} doesn't name each axis of a {shape_text(x.shape)} value.")
    if order == tuple(range(x.ndim)):
        return x
    return emit(Transpose(order), [x], tuple(x.shape[axis] for axis in order), x.dtype)


def moveaxis(x: Operand, source: int, destination: int) -> Value:
    """With one axis in another place."""
    order = [*range((x := as_value(x)).ndim)]
    order.insert(axis_of(destination, x.ndim), order.pop(axis_of(source, x.ndim)))
    return transpose(x, order)


def swapaxes(x: Operand, axis1: int, axis2: int) -> Value:
    """With two axes exchanged."""
    x = as_value(x)
    first, second = axis_of(axis1, x.ndim), axis_of(axis2, x.ndim)
    return transpose(x, [{first: second, second: first}.get(axis, axis) for axis in range(x.ndim)])


def broadcast_to(x: Operand, shape: int | Sequence[int]) -> Value:
    """Repeated along its axes of size 1, and along new ones in front."""
    x, wanted = as_value(x), as_shape(shape)
    if (sizes := broadcast_shapes(x.shape, wanted)) != wanted:
        raise BadFormatError(f"a {shape_text(x.shape)} value doesn't broadcast to {shape_text(wanted)}.")
    return stretched(x, sizes)


def stretched(x: Value, shape: Shape) -> Value:
    """A broadcast to a shape that is known to fit."""
    return x if x.shape == shape and same_marks(x.shape, shape) else emit(Broadcast(shape), [x], shape, x.dtype)


def sliced(x: Value, cuts: Mapping[int, slice]) -> Value:
    """Each of these axes, cut as Python cuts a list."""
    ranges = tuple(range(size)[cuts.get(axis, slice(None))] for axis, size in enumerate(x.shape))
    if not all(ranges):
        raise BadFormatError(f"the slice leaves nothing of a {shape_text(x.shape)} value.")
    shape = tuple(_cut(size, cuts.get(axis, slice(None))) for axis, size in enumerate(x.shape))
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
    return taken is not size and (isinstance(size, Padded) or isinstance(taken, Padded))


def _cut(size: int, cut: slice) -> int:
    taken = range(size)[cut]
    if isinstance(cut.start, Steps) or (isinstance(cut.stop, Steps) and taken.step < 0):
        raise BadFormatError(FROM_THE_END)
    if isinstance(cut.stop, Steps) and cut.stop is not size and not isinstance(size, BatchSize):
        return _cut_to_lengths(size, cut, len(taken))
    if not isinstance(size, Padded) or (taken == range(size) and not isinstance(size, Steps)):
        return size if taken == range(size) else len(taken)
    if isinstance(size, BatchSize):
        batch = size.samples * size.step
        if taken.step != 1 or taken.start % batch or len(taken) % batch:
            raise BadFormatError("it picks samples out of the batch, which may be partial. Index the other axes.")
        return size.resized(len(taken), size.step)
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
