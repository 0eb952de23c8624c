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
    Marked,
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
        # The mark on a size of 1 is worth keeping.
        grown = [axis for axis, size in enumerate(own) if size == 1 and not isinstance(size, Marked)]
        return [with_shape(dy.sum(grown), shape)]


@dataclass(frozen=True, eq=False)
class Named(View):
    """Its input, which is the function `name` of the node's operands. Export can write that instead of the parts.

    With a `rule`, the gradient goes by that to the operands, and not through the input. A rule gets the output's
    gradient, the output and the operands. It may use no other value, since `vmap` and loops put others in their place.
    """

    name: str
    settings: Mapping[str, Any] = field(default_factory=dict)
    rule: Callable[..., Gradients] | None = None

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


def stop_gradient(x: Operand) -> Value:
    """The same values, through which no gradient flows."""
    return named(as_value(x), "stop_gradient", rule=lambda dy, y: ())


def with_shape(x: Value, shape: Shape) -> Value:
    """A reshape that takes the marks of samples and time from `shape`, unchecked."""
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
    """Without these axes of size 1. By default that is all of them."""
    x = as_value(x)
    ones = [place for place, size in enumerate(x.shape) if size == 1 and not isinstance(size, Steps)]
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
