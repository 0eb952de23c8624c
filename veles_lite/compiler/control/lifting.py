"""The pass that takes the products of a scan's entries ahead of the loop, for all turns at once.

On a CPU that pays only for a few rows. More reuse the weights well enough, and their results stay in the cache.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from veles_lite.compiler.graph import Graph
from veles_lite.devices.device import Target
from veles_lite.ops.batching.replay import batched
from veles_lite.ops.control.loops import MOST_KEPT_BYTES
from veles_lite.ops.control.scanning import Scan
from veles_lite.ops.elementwise import Elementwise
from veles_lite.ops.gathering import Gather
from veles_lite.ops.graph import Node, Value
from veles_lite.ops.products import MatMul
from veles_lite.ops.slicing import Assemble
from veles_lite.ops.subgraph import Subgraph, depending_on
from veles_lite.ops.views import Named, Reshape, View

_MOST_ROWS = {"cpu": 8, "gpu": 4096}


def lift_products(graph: Graph, target: Target) -> Graph:
    def rule(node: Node, inputs: Sequence[Value]) -> Sequence[Value] | None:
        if not isinstance(op := node.op, Scan) or node.scope.on_host:
            return None
        lifted = _lifted(op, _MOST_ROWS[target.shapes])
        fits = 0 < 4 * op.length * sum(value.size for value in lifted) <= MOST_KEPT_BYTES
        return _ahead_of_the_loop(op, inputs, lifted) if fits else None

    return graph.rewritten(rule)


def _ahead_of_the_loop(op: Scan, inputs: Sequence[Value], lifted: Sequence[Value]) -> Sequence[Value]:
    (carries, entries, captured), (firsts, xs, outer) = op.split(op.body.inputs), op.split(inputs)
    ahead = Subgraph((*entries, *captured), (*lifted,))
    stacks = batched(ahead, [*xs, *outer], [place < len(xs) for place in range(len(ahead.inputs))])
    rest = Subgraph((*carries, *entries, *lifted, *captured), op.body.results)
    return Scan(rest, op.carries, len(xs) + len(stacks), op.length, op.reverse)([*firsts, *xs, *stacks, *outer])


def _lifted(op: Scan, most_rows: int) -> list[Value]:
    """The products, with what follows from them entry by entry, as far as the rest of the body reads them."""
    carries, entries, _ = op.split(op.body.inputs)
    nodes = op.body.nodes
    staying = (value for node in nodes if not _can_be_lifted(node) for value in node.outputs)
    in_turn, varying = depending_on([*carries, *staying], nodes), depending_on(entries, nodes)
    lifted: set[Value] = set()
    for node in (node for node in nodes if node.outputs[0] not in in_turn):
        is_a_product = isinstance(node.op, MatMul) and node.inputs[0] in varying and node.inputs[1] not in varying
        follows = isinstance(node.op, Elementwise | Reshape | Named) and not lifted.isdisjoint(node.inputs)
        if (is_a_product and math.prod(node.inputs[0].shape[:-1]) <= most_rows) or follows:
            lifted.update(node.outputs)
    rest = Subgraph((*op.body.inputs, *lifted), op.body.results)
    read = (*(value for node in rest.nodes for value in (*node.inputs, *node.operands)), *rest.results)
    return [value for value in dict.fromkeys(read) if value in lifted]


def _can_be_lifted(node: Node) -> bool:
    kinds = Elementwise | View | Assemble | Gather | MatMul
    return node.op.PURE and not node.scope.on_host and (not node.inputs or isinstance(node.op, kinds))
