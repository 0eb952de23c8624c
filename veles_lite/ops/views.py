"""Views: the same values under other indices. A kernel reads through them, so they cost nothing."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from veles_lite.array import Shape, Values
from veles_lite.errors import BadFormatError, shape_text
from veles_lite.ops.graph import Gradients, Node, Operand, Operation, Value, emit
from veles_lite.ops.leaves import OwnLength, as_value
from veles_lite.ops.sizes import (
    Marked,
    Samples,
    as_shape,
    axes_of,
    axis_of,
    batch_axes,
    broadcast_shapes,
    is_one,
    is_ragged,
    reshaped,
    same_shape,
    time_axes,
)
from veles_lite.ops.symbolic import extent, extents, refusal


class View(Operation):
    IS_VIEW = TAKES_COMPLEX = True
    SPREADS = True


@dataclass(frozen=True)
class Reshape(View):
    shape: Shape

    def compute(self, node: Node, *inputs: Values) -> Values:
        return inputs[0].reshape(self.shape)

    def gradient(self, node: Node, dy: Value) -> Gradients:
        return [with_shape(_without_new_padding(dy, node), node.inputs[0].shape)]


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
        # The mark on a size of 1 is worth keeping.
        grown = [
            axis
            for axis, size in enumerate(own)
            if extent(size) == 1 and (not isinstance(size, Marked) or dy.padded_shape[axis] > 1)
        ]
        return [with_shape(_without_new_padding(dy.sum(grown), node), shape)]


def _without_new_padding(dy: Value, node: Node) -> Value:
    """An input that lacks the time or the samples can't tell which part of its gradient is padding."""
    shape = node.inputs[0].shape
    knows_it = batch_axes(shape) and len(time_axes(shape)) >= len(time_axes(dy.shape))
    return dy if knows_it else Value.methods.masked(dy, time_axes(dy.shape))


@dataclass(frozen=True, eq=False)
class Named(View):
    """Its input, which is the function `name` of the node's operands. Export can write that instead of the parts.

    With a `rule`, the gradient goes by that to the operands, and not through the input. A rule gets the output's
    gradient, the output and the operands. It may use no other value, since `vmap` and loops put others in their place.
    """

    name: str
    settings: Mapping[str, Any] = field(default_factory=dict)
    rule: Callable[..., Gradients] | None = None

    SPREADS = False

    def compute(self, node: Node, *inputs: Values) -> Values:
        return inputs[0]

    def gradient(self, node: Node, dy: Value) -> Gradients:
        return self.rule(dy, *node.outputs, *node.operands) if self.rule else [dy]

    def sources(self, node: Node) -> Sequence[Value]:
        return node.operands if self.rule else node.inputs


def named(
    result: Value, name: str, *operands: Value, rule: Callable[..., Gradients] | None = None, **settings: Any
) -> Value:
    return Node(Named(name, settings, rule), [result], [result.type], operands).outputs[0]


def unviewed(value: Value, kinds: type | tuple[type, ...] = View) -> Value:
    """What lies under its views."""
    while isinstance(value.node.op, kinds):
        (value,) = value.node.inputs
    return value


def stop_gradient(x: Operand) -> Value:
    """The same values, through which no gradient flows."""
    return named(as_value(x), "stop_gradient", rule=lambda dy, y: ())


def with_shape(x: Value, shape: Shape) -> Value:
    """A reshape that takes the marks of samples and time from `shape`, unchecked."""
    return x if same_shape(x.shape, shape) else emit(Reshape(extents(shape)), [x], shape, x.dtype)


def as_plain(x: Value) -> Value:
    """With the padding of its sequences as data. A free time stays free, and has no padding."""
    return with_shape(x, tuple(extent(size) if is_ragged(size) else size for size in x.shape))


def reshape(x: Operand, shape: int | Sequence[int], *, copy: bool | None = None) -> Value:
    """The same values in another shape. One size may be -1, for the rest."""
    x, given = as_value(x), as_shape(shape, least=-1)
    rest = x.padded_size // abs(others) if (others := math.prod(extents(given))) else -1
    sizes = tuple(rest if extent(size) == -1 else size for size in given)
    if extents(given).count(-1) > 1 or -1 in extents(sizes) or math.prod(extents(sizes)) != x.padded_size:
        raise BadFormatError(f"{shape_text(x.shape)} values don't make {shape_text(given)}.")
    return with_shape(x, reshaped(x.shape, sizes) if x.padded_size else extents(sizes))


def expand_dims(x: Operand, axis: int | Sequence[int]) -> Value:
    """With new axes of size 1 at these places."""
    x = as_value(x)
    rank, sizes = x.ndim + (len(axis) if isinstance(axis, Sequence) else 1), iter(x.shape)
    new = axes_of(axis, rank)
    return with_shape(x, tuple(1 if place in new else next(sizes) for place in range(rank)))


def squeeze(x: Operand, axis: int | Sequence[int] | None = None) -> Value:
    """Without these axes of size 1. By default that is all of them."""
    x = as_value(x)
    ones = [place for place, size in enumerate(x.shape) if is_one(size)]
    gone = ones if axis is None else axes_of(axis, x.ndim)
    if any(x.padded_shape[place] != 1 for place in gone):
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


def moveaxis(x: Operand, source: int | Sequence[int], destination: int | Sequence[int]) -> Value:
    """With some axes in other places."""
    x = as_value(x)
    sources, places = axes_of(source, x.ndim), axes_of(destination, x.ndim)
    if len(sources) != len(places):
        raise BadFormatError(f"the axes {source!r} don't pair up with the places {destination!r}.")
    order = [axis for axis in range(x.ndim) if axis not in sources]
    for place, axis in sorted(zip(places, sources, strict=True)):
        order.insert(place, axis)
    return transpose(x, order)


def swapaxes(x: Operand, axis1: int, axis2: int) -> Value:
    """With two axes exchanged."""
    x = as_value(x)
    first, second = axis_of(axis1, x.ndim), axis_of(axis2, x.ndim)
    return transpose(x, [{first: second, second: first}.get(axis, axis) for axis in range(x.ndim)])


def matrix_transpose(x: Operand) -> Value:
    """With the last two axes exchanged."""
    return swapaxes(x, -1, -2)


def broadcast_to(x: Operand, shape: int | Sequence[int]) -> Value:
    """Repeated along its axes of size 1, and along new ones in front."""
    x, wanted = as_value(x), as_shape(shape, least=0)
    if extents(sizes := broadcast_shapes(x.shape, wanted)) != extents(wanted):
        raise BadFormatError(f"a {shape_text(x.shape)} value doesn't broadcast to {shape_text(wanted)}.")
    return stretched(x, sizes)


def broadcast_arrays(*arrays: Operand) -> tuple[Value, ...]:
    """Each, broadcast to the shape that they have together."""
    values = [*map(as_value, arrays)]
    shape = broadcast_shapes(*(x.shape for x in values))
    return tuple(stretched(x, shape) for x in values)


def stretched(x: Value, shape: Shape) -> Value:
    """A broadcast to a shape that is known to fit. A value that awaits the batch of sequences gets it here."""
    if x.awaits_batch and batch_axes(shape):
        x = _for_each_sample(x, shape)
    return x if same_shape(x.shape, shape) else emit(Broadcast(extents(shape)), [x], shape, x.dtype)


def along(values: Value, shape: Shape, axis: int) -> Value:
    """A vector, laid along one axis of a shape."""
    return with_shape(values, tuple(size if place == axis else 1 for place, size in enumerate(shape)))


def by_sample(values: Value, shape: Shape) -> Value:
    """From a value for each sample, one for each entry along the batch axis of a shape."""
    axis, *others = batch_axes(shape)
    if others:
        raise refusal(
            "it mixes the steps of sequences of unequal length, beside two axes of their batch. "
            "Pool each sequence first."
        )
    size = shape[axis]
    assert isinstance(size, Samples)
    if size.count != values.size:
        raise refusal(f"it takes the time of {values.size} sequences for that of a batch of {size.count}.")
    if size > size.count:
        repeats = size // (size.count * size.step)
        values = broadcast_to(with_shape(values, (size.count, 1)), (repeats, size.count, size.step))
    return along(values, shape, axis)


def _for_each_sample(x: Value, shape: Shape) -> Value:
    """Computes x anew, with each sample's own length where that was a scalar.

    Only elementwise operations and views lie between, so the views can move to the other operands.
    """
    own = (1,) * (len(shape) - x.ndim) + x.shape
    target = tuple(size if isinstance(size, Samples) else own[axis] for axis, size in enumerate(shape))

    @functools.cache
    def spread(value: Value, views: tuple[Node, ...]) -> Value:
        node = value.node
        if not value.awaits_batch:
            for view in views:
                value = emit(view.op, [value], view.outputs[0].shape, value.dtype)
            return stretched(value, target)
        if isinstance(node.op, OwnLength):
            return stretched(by_sample(node.op.lengths, target), target)
        if isinstance(node.op, View):
            return spread(node.inputs[0], (node, *views))
        return emit(node.op, [spread(operand, views) for operand in node.inputs], target, value.dtype)

    return spread(x, ())
