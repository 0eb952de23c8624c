"""The pass that lets a CPU compute attention's weights once for all three of its gradients."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from veles_lite.array import Values
from veles_lite.compiler.graph import Graph, copied
from veles_lite.ops.attending import AttentionGradient
from veles_lite.ops.graph import Node, Value


@dataclass(frozen=True)
class JointGradient(AttentionGradient):
    """It has the inputs of the queries' gradient, and gives those of the queries, the keys and the values."""

    def compute(self, node: Node, *inputs: Values) -> tuple[Values, ...]:
        dq, *others = (value.type for value in node.outputs)
        of_queries, of_keys = (AttentionGradient(self.forward, part) for part in ("queries", "keys"))
        first, deltas = of_queries.compute(Node(of_queries, node.inputs, [dq]), *inputs)
        return first, *of_keys.compute(Node(of_keys, node.inputs, others), *inputs[:-1], deltas)


def join_attention_gradients(graph: Graph) -> Graph:
    """Where the queries' gradient isn't needed, its kernel still runs for the deltas, so that is joined too."""
    pairs = {node.inputs[-1].node: node for node in graph.nodes if _follows_the_queries(graph, node)}
    joint: dict[Node, Sequence[Value]] = {}

    def rule(node: Node, inputs: Sequence[Value]) -> Sequence[Value] | None:
        if node in pairs:
            assert isinstance(node.op, AttentionGradient)
            types = [value.type for value in (node.outputs[0], *pairs[node].outputs)]
            dq, *joint[pairs[node]] = Node(JointGradient(node.op.forward, "queries"), inputs, types).outputs
            return [dq, copied(node, inputs)[1]]
        return joint.get(node)

    return graph.rewritten(rule) if pairs else graph


def _follows_the_queries(graph: Graph, node: Node) -> bool:
    if not (isinstance(node.op, AttentionGradient) and node.op.of == "keys") or node.scope.on_host:
        return False
    *shared, deltas = node.inputs
    earlier = deltas.node
    is_its_own = earlier.op == replace(node.op, of="queries") and earlier.scope == node.scope
    return is_its_own and len(graph.users[deltas]) == 1 and [*map(id, earlier.inputs[:-1])] == [*map(id, shared)]
