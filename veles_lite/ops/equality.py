"""Finding the nodes of a trace that have both the same values and the same gradients, as two calls of one net do."""

from collections.abc import Collection, Hashable, Sequence

from veles_lite.ops.graph import Node, Value, ancestors
from veles_lite.ops.leaves import Load
from veles_lite.ops.sizes import Marked
from veles_lite.ops.views import Named


def first_of_equals(nodes: Sequence[Node], variables: Collection[Value]) -> dict[Node, Node]:
    """For each of these nodes that repeats an earlier one of them, the first. A variable equals only itself."""
    asked, unique = {*nodes}, {value.node for value in variables}

    def stands_alone(value: Value) -> bool:
        op = value.node.op
        has_a_rule = isinstance(op, Named) and op.rule is not None
        return value.node in unique or has_a_rule or isinstance(op, Load) or not op.PURE

    same: dict[Value, Value] = {}
    firsts: dict[Hashable, Node] = {}
    originals = {}
    for node in ancestors([node for node in nodes if not stands_alone(node.outputs[0])], stands_alone):
        inputs = [same.get(value, value) for value in node.inputs]
        if isinstance(node.op, Named):
            same[node.outputs[0]] = inputs[0]
            continue
        key = node.op, node.scope.region, node.scope.on_host, *map(_form, node.outputs), *map(id, inputs)
        if (first := firsts.setdefault(key, node)) is not node:
            same.update(zip(node.outputs, first.outputs, strict=True))
            if node in asked and first in asked:
                originals[node] = first
    return originals


def _form(value: Value) -> Hashable:
    """Sizes with different marks are masked differently."""
    return value.padded_shape, value.dtype, *(id(size) if isinstance(size, Marked) else None for size in value.shape)
