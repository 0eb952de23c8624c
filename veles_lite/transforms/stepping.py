"""From the trace of a whole sequence to that of a few more steps, with attention's keys and values in a cache.

The time is followed from the tokens through each node. Each must act on single steps, or be causal attention.
"""

from __future__ import annotations

import math
import operator
from collections.abc import MutableMapping, Sequence
from dataclasses import dataclass, field, replace

from veles_lite import ops
from veles_lite.array import Array, Shape
from veles_lite.ops.attending import Attention, attention_after
from veles_lite.ops.cumulative import Accumulate
from veles_lite.ops.elementwise import Elementwise
from veles_lite.ops.gathering import Gather
from veles_lite.ops.graph import INT, Node, Value, ancestors, emit
from veles_lite.ops.normalization import LayerNorm, Softmax
from veles_lite.ops.products import LiveRows, MatMul
from veles_lite.ops.reductions import Reduce
from veles_lite.ops.slicing import Assemble, Slice
from veles_lite.ops.sorting import Sort
from veles_lite.ops.views import Broadcast, Named, Reshape, Transpose
from veles_lite.transforms.independence import moved_axis
from veles_lite.transforms.tracing import Trace

_FOLLOWED = (Accumulate, Broadcast, Elementwise, Gather, LayerNorm, MatMul, Named, Reduce, Softmax, Sort, Transpose)


@dataclass(frozen=True)
class Cache:
    """Of keys and values, for so many steps. Programs that share one continue one sequence."""

    capacity: int
    arrays: MutableMapping[int, Array] = field(default_factory=dict, compare=False)
    """Empty for a network that can't use it."""


@dataclass
class _Stretch:
    """`count` steps from `start` on, in room for `size`, and what has been computed of them along an axis."""

    start: Value
    count: Value
    size: int
    parts: dict[tuple[Value, int], Value] = field(default_factory=dict)


def last_step(trace: Trace, tokens: Value, y: Value, start: Value, count: Value, room: int, cache: Cache) -> Value:
    """What `y` is at the last of `count` new steps. The cache must hold the `start` earlier ones, and takes these in.

    `tokens` and `y` are (1, time, ...). If the graph can't go step by step, it is computed whole.
    """
    end = start + count - 1
    nodes = ancestors([y.node], lambda value: value is tokens)
    if (axes := _time_axes(tokens, nodes)).get(y) != 1:
        return _taken(y, end[None], 1)
    new = _Stretch(start, count, room)
    last = new if room == 1 else _Stretch(end, ops.ones_like(count), 1)
    # Only what leads to keys and values is needed for each new step.
    attentions = (node for node in nodes if isinstance(node.op, Attention))
    for_each_step = {*ancestors((x.node for node in attentions for x in node.inputs[1:3]), lambda x: x not in axes)}
    stepping = _Stepping(trace, axes, cache, new)
    for node in nodes:
        if node.outputs[0] in axes and node is not tokens.node:
            stepping.follow(node, new if node in for_each_step else last)
    return stepping.part(y, 1, last)


def _time_axes(tokens: Value, nodes: Sequence[Node]) -> dict[Value, int]:
    """Of all values that depend on the tokens. Empty if a step may depend on others than the cache holds."""
    axes = {tokens: 1}
    for node in nodes:
        given = node.inputs[:1] if isinstance(node.op, Named) else node.inputs
        if moved := {_moved(node, number, axes[x]) for number, x in enumerate(given) if x in axes}:
            if (axis := moved.pop()) is None or moved:
                return {}
            axes |= dict.fromkeys(node.outputs, axis)
    return axes


def _moved(node: Node, number: int, axis: int) -> int | None:
    """The axis of the output that holds the steps along this axis of an input."""
    shape = node.inputs[number].shape
    match node.op:
        case Attention(causal=True, options=() | ("mask",)):
            return 1 if axis == 2 and number < 3 and node.inputs[0].shape[2] == node.inputs[1].shape[2] else None
        case Reshape(new):
            before = math.prod(shape[:axis])
            return next(
                (at for at, size in enumerate(new) if (math.prod(new[:at]), size) == (before, shape[axis])), None
            )
        case Slice(ranges):
            return axis if ranges[axis] == range(shape[axis]) else None
        case Assemble(whole, places):
            return axis if all(place.ranges[axis] == range(whole[axis]) for place in places) else None
    return moved_axis(node, number, axis) if isinstance(node.op, _FOLLOWED) else None


class _Stepping:
    def __init__(self, trace: Trace, axes: dict[Value, int], cache: Cache, new: _Stretch) -> None:
        self._trace, self._axes, self._cache, self._new = trace, axes, cache, new
        self._cached = 0

    def follow(self, node: Node, stretch: _Stretch) -> None:
        y = node.outputs[0]
        if isinstance(node.op, Attention):
            stretch.parts[y, self._axes[y]] = self._attended(node, node.op, stretch)
        else:
            self._remake(node, self._axes[y], stretch)

    def part(self, value: Value, axis: int, stretch: _Stretch) -> Value:
        """What doesn't depend on the tokens, such as a table of positions, is cut as near to its source as can be."""
        if (key := (value, axis)) in stretch.parts:
            return stretch.parts[key]
        if key in self._new.parts:
            stretch.parts[key] = _taken(self._new.parts[key], self._new.count[None] - 1, axis)
        elif value not in self._axes and not isinstance(value.node.op, Attention):
            self._remake(value.node, axis, stretch)
        if key not in stretch.parts:
            stretch.parts[key] = _taken(value, stretch.start + ops.arange(stretch.size), axis)
        return stretch.parts[key]

    def _remake(self, node: Node, axis: int, stretch: _Stretch) -> None:
        """Unless the axis begins at this node."""
        op, length, inputs = node.op, node.outputs[0].shape[axis], [*node.inputs]
        if isinstance(op, Named):
            stretch.parts[node.outputs[0], axis] = self.part(inputs[0], axis, stretch)
            return
        for number, x in enumerate(node.inputs):
            own = (at for at, size in enumerate(x.shape) if size == length and _moved(node, number, at) == axis)
            if (at := self._axes.get(x, next(own, None))) is not None:
                inputs[number] = self.part(x, at, stretch)
        if not isinstance(op, Broadcast) and all(map(operator.is_, inputs, node.inputs)):
            return
        shapes = [_resized(y.shape, axis, stretch.size) for y in node.outputs]
        match op:
            case Reshape() | Broadcast():
                op = replace(op, shape=shapes[0])
            case Slice():
                op = _shortened(op, axis, stretch.size)
            case Assemble(places=places):
                op = replace(op, shape=shapes[0], places=tuple(_shortened(own, axis, stretch.size) for own in places))
            case MatMul() if stretch.size > 1 and _has_a_row_for_each_step(node, axis):
                op = MatMul(ragged="rows")
                inputs.append(emit(LiveRows(stretch.size), [stretch.count[None]], (1 + stretch.size,), INT))
        made = Node(op, inputs, [(shape, y.dtype) for shape, y in zip(shapes, node.outputs, strict=True)]).outputs
        stretch.parts |= {(y, axis): part for y, part in zip(node.outputs, made, strict=True)}

    def _attended(self, node: Node, op: Attention, stretch: _Stretch) -> Value:
        keys, values = (self._extended(self.part(x, 2, self._new)) for x in node.inputs[1:3])
        q, masks = self.part(node.inputs[0], 2, stretch), [self.part(x, 2, stretch) for x in node.inputs[3:]]
        mask = masks[0][..., : keys.shape[2]] if masks else None
        return attention_after(stretch.start, q, keys, values, stretch.count, op.scale, mask).swapaxes(1, 2)

    def _extended(self, new: Value) -> Value:
        number, self._cached = self._cached, self._cached + 1
        (arrays, capacity), steps = (self._cache.arrays, self._cache.capacity), new.shape[2]
        if number not in arrays:
            arrays[number] = Array.zeros(_resized(new.shape, 2, capacity), self._trace.options.dtype)
        places = ops.arange(capacity) - self._new.start
        new = _taken(new, places, 2) if steps > 1 else new
        whole = ops.where(((places >= 0) & (places < steps))[:, None], new, self._trace.load(arrays[number]))
        self._trace.store(arrays[number], whole)
        return whole


def _taken(value: Value, steps: Value, axis: int) -> Value:
    """Only padding lies out of range. Clipped, the steps need no check."""
    return ops.take(value, ops.clip(steps, 0, value.shape[axis] - 1), axis=axis)


def _has_a_row_for_each_step(product: Node, axis: int) -> bool:
    left, right = product.inputs
    return right.ndim == 2 and axis < left.ndim - 1 and math.prod(left.shape[:-1]) == left.shape[axis]


def _resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _shortened(place: Slice, axis: int, size: int) -> Slice:
    return Slice((*place.ranges[:axis], range(size), *place.ranges[axis + 1 :]))
