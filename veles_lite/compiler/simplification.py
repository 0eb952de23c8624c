"""The pass that drops what does nothing, computes constants, and finds equal nodes."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from veles_lite.compiler.constants import Constants
from veles_lite.compiler.graph import Graph, copied
from veles_lite.kernels.free_sizes import Markers, is_free
from veles_lite.ops.elementwise import Elementwise
from veles_lite.ops.graph import Node, Value, emit
from veles_lite.ops.leaves import number_of
from veles_lite.ops.slicing import Assemble, Slice
from veles_lite.ops.views import Broadcast, Named, Reshape, Transpose


def simplify(graph: Graph, constants: Constants, free: Markers = ()) -> Graph:
    """What has a `free` size isn't computed ahead, since that would serve only one."""
    seen: dict[Hashable, Sequence[Value]] = {}

    def rule(node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        scope, types = node.scope, tuple(value.type for value in node.outputs)
        key = node.op, scope.region, scope.on_host, types, *map(id, inputs)
        if key not in seen:
            if (simpler := _simpler(node, inputs)) is not None:
                seen[key] = [simpler]
            elif free and any(is_free(value.size, free) for value in (*inputs, *node.outputs)):
                seen[key] = copied(node, inputs)
            else:
                seen[key] = constants.folded(copied(node, inputs))
        return seen[key]

    return graph.rewritten(rule)


def _simpler(node: Node, inputs: Sequence[Value]) -> Value | None:
    result = node.outputs[0]
    match node.op, inputs:
        case Named(), [x]:
            return x
        case Reshape() | Broadcast(), [x] if x.shape == result.shape:
            return x
        case Reshape(), [x] if isinstance(x.node.op, Reshape):
            (first,) = x.node.inputs
            return first if first.shape == result.shape else emit(node.op, [first], *result.type)
        case Transpose(axes), [x] if isinstance(x.node.op, Transpose):
            order = tuple(x.node.op.axes[axis] for axis in axes)
            return (
                x.node.inputs[0]
                if order == tuple(sorted(order))
                else emit(Transpose(order), x.node.inputs, *result.type)
            )
        case Elementwise("multiply" | "divide"), [x, one] if number_of(one) == 1:
            return x
        case Elementwise("multiply"), [one, x] if number_of(one) == 1:
            return x
        case Elementwise("add"), [x, y]:
            return x if number_of(y) == 0 else y if number_of(x) == 0 else _joined(x, y)
        case Elementwise("where"), [condition, x, y]:
            if (known := number_of(condition)) is not None:
                return x if known else y
            if _masks_alike(x, condition, y):
                return x
    return None


def _masks_alike(x: Value, condition: Value, fill: Value) -> bool:
    if not (isinstance(x.node.op, Elementwise) and x.node.op.name == "where"):
        return False
    return x.node.inputs[0] is condition and x.node.inputs[2] is fill


def _joined(x: Value, y: Value) -> Value | None:
    """The gradients of a split's parts lie side by side, and need no sum."""
    first, second = x.node.op, y.node.op
    if not (isinstance(first, Assemble) and isinstance(second, Assemble)) or first.fill or second.fill:
        return None
    if not all(_apart(one, other) for one in first.places for other in second.places):
        return None
    return emit(Assemble(first.shape, first.places + second.places), x.node.inputs + y.node.inputs, *x.type)


def _apart(first: Slice, second: Slice) -> bool:
    return any(set(a).isdisjoint(b) for a, b in zip(first.ranges, second.ranges, strict=True) if a != b)
