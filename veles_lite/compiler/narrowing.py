"""The pass that computes only the rows that a slice keeps, such as a class token's in a transformer's last block."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from veles_lite.compiler.graph import Graph
from veles_lite.kernels.free_sizes import Markers, is_free
from veles_lite.ops.attending import Attention
from veles_lite.ops.creation import arange
from veles_lite.ops.elementwise import Elementwise, where
from veles_lite.ops.graph import Node, Value, emit
from veles_lite.ops.normalization import LayerNorm, Softmax
from veles_lite.ops.products import LiveRows, MatMul
from veles_lite.ops.slicing import Slice
from veles_lite.ops.views import Reshape, Transpose


class _Part(NamedTuple):
    """These entries along one axis."""

    axis: int
    entries: range

    def shape_in(self, whole: Value) -> tuple[int, ...]:
        return (*whole.shape[: self.axis], len(self.entries), *whole.shape[self.axis + 1 :])

    def of(self, whole: Value) -> Value:
        ranges = (self.entries if axis == self.axis else range(size) for axis, size in enumerate(whole.shape))
        return emit(Slice((*ranges,)), [whole], self.shape_in(whole), whole.dtype)


def narrow_to_slices(graph: Graph, free: Markers) -> Graph:
    if not any(isinstance(node.op, Slice) for node in graph.nodes):
        return graph
    needs, parts = _needed_parts(graph, free)
    # Generated kernels compute only what they store anyway, so it is worth while only from a product on.
    narrowed: set[Value] = set()
    for node in (node for node in graph.nodes if node in parts):
        if isinstance(node.op, MatMul | Attention) or not narrowed.isdisjoint(node.inputs):
            narrowed.add(node.outputs[0])

    def rule(node: Node, inputs: Sequence[Value]) -> Sequence[Value] | None:
        if node.outputs[0] not in narrowed:
            return inputs if isinstance(node.op, Slice) and node.inputs[0] in narrowed else None
        cut = [
            new if need is None or old in narrowed else need.of(new)
            for old, new, need in zip(node.inputs, inputs, needs[node], strict=True)
        ]
        return _remade(node, cut, parts[node])

    return graph.rewritten(rule) if narrowed else graph


def _needed_parts(graph: Graph, free: Markers) -> tuple[dict[Node, list[_Part | None]], dict[Node, _Part]]:
    """What nodes need of each input, where None is all of it; and the one part of its result that a node must give."""
    needs: dict[Node, list[_Part | None]] = {}
    parts: dict[Node, _Part] = {}
    labelled = {*graph.labels.values()}
    for node in reversed(graph.nodes):
        if node.scope.on_host or not node.outputs:
            continue
        result, *others = node.outputs
        if isinstance(node.op, Slice):
            needs[node] = [_small_part(node.op, node.inputs[0], free)]
        elif result not in labelled and not any(graph.users[other] for other in others):
            wanted = {
                needs[user][place] if user in needs else None
                for user in graph.users[result]
                for place, value in enumerate(user.inputs)
                if value is result
            }
            if len(wanted) == 1 and (part := wanted.pop()) and (axes := _input_axes(node, part)):
                parts[node] = part
                needs[node] = [
                    part._replace(axis=axes[place]) if place in axes else None for place in range(len(node.inputs))
                ]
    return needs, parts


def _small_part(op: Slice, whole: Value, free: Markers) -> _Part | None:
    """If it cuts one axis, and keeps half of that at most. Of a free axis, that is sure only of the first entry."""
    cuts = [_Part(axis, own) for axis, own in enumerate(op.ranges) if own != range(whole.shape[axis])]
    if len(cuts) != 1:
        return None
    size, entries = whole.shape[cuts[0].axis], cuts[0].entries
    is_small = entries == range(1) if is_free(size, free) else 0 < 2 * len(entries) <= size
    return cuts[0] if is_small else None


def _input_axes(node: Node, part: _Part) -> dict[int, int]:
    """By their places, the axes of the inputs that go with the part's. Empty if the node can't make the part alone."""
    (result, *_), axis = node.outputs, part.axis
    match node.op:
        case Elementwise():
            return dict.fromkeys(range(len(node.inputs)), axis)
        case Transpose(axes):
            return {0: axes[axis]}
        case Reshape():
            old, place = node.inputs[0].shape, (math.prod(result.shape[:axis]), result.shape[axis])
            places = [(math.prod(old[:own]), size) for own, size in enumerate(old)]
            return {0: places.index(place)} if place in places else {}
        case LayerNorm() | Softmax() if axis < result.ndim - 1:
            return {0: axis}
        case MatMul(ragged=None) if node.inputs[1].ndim == 2 and axis < result.ndim - 1:
            return {0: axis}
        case MatMul(ragged="rows") if axis == 1 and _has_a_row_for_each_step(node):
            return {0: axis}
        case Attention(causal, dropout=0, options=options) if axis == 1:
            goes_by_places = causal or "query_lengths" in options
            if not goes_by_places or part.entries == range(len(part.entries)):
                return {0: 2, 3: 2} if "mask" in options else {0: 2}
    return {}


def _has_a_row_for_each_step(product: Node) -> bool:
    left, _, live = product.inputs
    if not isinstance(live.node.op, LiveRows):
        return False
    return left.shape[:-1] == (live.node.inputs[0].size, live.node.op.steps)


def _remade(node: Node, inputs: Sequence[Value], part: _Part) -> Sequence[Value]:
    op, (result, *others) = node.op, node.outputs
    shape = part.shape_in(result)
    match op:
        case Reshape():
            op = replace(op, shape=shape)
        case MatMul(ragged="rows"):
            left, right, live = inputs
            steps = part.entries.start + part.entries.step * arange(len(part.entries))
            is_live = steps[:, None] < live.node.inputs[0][:, None, None]
            return [where(is_live, emit(MatMul(), [left, right], shape, result.dtype), 0)]
    # The second outputs are statistics of each row, and attention's have the queries last.
    of_statistics = part._replace(axis=3) if isinstance(op, Attention) else part
    types = [(shape, result.dtype), *((of_statistics.shape_in(other), other.dtype) for other in others)]
    return Node(op, inputs, types).outputs
