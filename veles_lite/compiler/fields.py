"""The pass that lets a simulation's step share one kernel where its values differ in shape.

A kernel goes over one shape. So fields that are stacked along a short axis are computed side by side, and the sum for
a parameter's gradient takes the shape of the kernel that computes the fields' gradients.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import replace

from veles_lite.array import Shape
from veles_lite.compiler.graph import Graph
from veles_lite.compiler.inlining import is_inlinable
from veles_lite.ops.elementwise import Elementwise
from veles_lite.ops.graph import Node, Value, emit
from veles_lite.ops.reductions import Reduce
from veles_lite.ops.slicing import Assemble, Slice
from veles_lite.ops.views import Transpose

_MOST_FIELDS, _LEAST_CELLS = 4, 64
# Padding a sum's terms must add little to them.
_LEAST_SHARE = 0.75


def align_fields(graph: Graph) -> Graph:
    if not any(_field_axis(node) is not None or _is_bordered(node) for node in graph.nodes):
        return graph

    def rule(node: Node, inputs: Sequence[Value]) -> Sequence[Value] | None:
        if node.scope.on_host or not isinstance(node.op, Elementwise | Transpose):
            return None
        for old, new in zip(node.inputs, inputs, strict=True):
            axis = _field_axis(new.node)
            if axis is not None and len(graph.users[old]) == 1 and old.node.scope is node.scope:
                return _turned(node, new, axis) if isinstance(node.op, Transpose) else [_by_fields(node, inputs, axis)]
        return None

    return _with_fitted_sums(graph.rewritten(rule))


def _field_axis(node: Node) -> int | None:
    """If the node stacks a few large fields, the axis along which it does."""
    if not isinstance(node.op, Assemble) or not 1 < len(node.inputs) <= _MOST_FIELDS or node.scope.on_host:
        return None
    shape = node.outputs[0].shape
    for axis, size in enumerate(shape):
        if size == len(node.inputs) and {*node.op.places} == {*_places(shape, axis)}:
            return axis if node.inputs[0].size >= _LEAST_CELLS else None
    return None


def _is_bordered(node: Node) -> bool:
    """Whether the node puts a thin border around one value."""
    is_pad = isinstance(node.op, Assemble) and len(node.inputs) == 1 and not node.scope.on_host
    return is_pad and _LEAST_SHARE <= node.inputs[0].size / node.outputs[0].size < 1


def _places(shape: Shape, axis: int) -> list[Slice]:
    ranges = [range(size) for size in shape]
    return [Slice((*ranges[:axis], range(field, field + 1), *ranges[axis + 1 :])) for field in ranges[axis]]


def _fields(x: Value, axis: int) -> list[Value]:
    places = _places(x.shape, axis)
    if isinstance(x.node.op, Assemble) and _field_axis(x.node) == axis:
        return [x.node.inputs[x.node.op.places.index(place)] for place in places]
    return [emit(place, [x], tuple(map(len, place.ranges)), x.dtype) for place in places]


def _stacked(fields: Sequence[Value], axis: int, like: Value) -> Value:
    return emit(Assemble(like.shape, tuple(_places(like.shape, axis))), fields, *like.type)


def _by_fields(node: Node, inputs: Sequence[Value], axis: int) -> Value:
    (result,), by_field = node.outputs, zip(*(_fields(x, axis) for x in inputs), strict=True)
    return _stacked([emit(node.op, own, own[0].shape, result.dtype) for own in by_field], axis, result)


def _turned(node: Node, stack: Value, axis: int) -> list[Value] | None:
    """Only where the stack's axis alone moves, so that each field keeps its order."""
    assert isinstance(node.op, Transpose)
    axes = node.op.axes
    if (others := [own for own in axes if own != axis]) != sorted(others):
        return None
    fields = [emit(node.op, [x], tuple(x.shape[own] for own in axes), x.dtype) for x in _fields(stack, axis)]
    return [_stacked(fields, axes.index(axis), node.outputs[0])]


def _with_fitted_sums(graph: Graph) -> Graph:
    stacks: dict[tuple[int, Shape], int] = {}
    borders: dict[tuple[int, Shape], Assemble] = {}
    takers = (node for node in graph.nodes if not is_inlinable(node) and not isinstance(node.op, Reduce))
    written = {value.size for node in takers for value in node.inputs}
    for node in graph.nodes:
        if (axis := _field_axis(node)) is not None:
            stacks[node.scope.region, node.outputs[0].shape] = axis
        elif isinstance(node.op, Assemble) and _is_bordered(node):
            (inside,), (whole,) = node.inputs, node.outputs
            if whole.size in written and inside.size not in written:
                borders.setdefault((node.scope.region, inside.shape), replace(node.op, fill=0.0))

    def rule(node: Node, inputs: Sequence[Value]) -> Sequence[Value] | None:
        if not _is_total(node):
            return None
        (terms,), key = inputs, (node.scope.region, inputs[0].shape)
        if key in stacks:
            terms = functools.reduce(operator.add, _fields(terms, stacks[key]))
        elif key in borders:
            terms = emit(borders[key], [terms], borders[key].shape)
        return [emit(Reduce("sum", tuple(range(terms.ndim))), [terms], *node.outputs[0].type)]

    return graph.rewritten(rule)


def _is_total(node: Node) -> bool:
    is_sum = isinstance(node.op, Reduce) and node.op.kind == "sum" and not node.scope.on_host
    return is_sum and node.outputs[0].size == 1 and node.outputs[0].dtype.kind == "f"
