"""The pass that lets lookups move whole lines where all entries of a line have one index, as the steps of a flip do."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from veles_lite.compiler.graph import Graph
from veles_lite.ops.creation import arange
from veles_lite.ops.elementwise import where
from veles_lite.ops.gathering import Gather, Scatter
from veles_lite.ops.graph import Node, Value, emit
from veles_lite.ops.views import Broadcast, broadcast_to, with_shape


def move_whole_lines(graph: Graph) -> Graph:
    return graph.rewritten(_by_lines) if any(map(_has_an_index_a_line, graph.nodes)) else graph


def _has_an_index_a_line(node: Node) -> bool:
    if not isinstance(node.op, Gather | Scatter) or not node.op.along:
        return False
    indices = node.inputs[1]
    line = indices.shape[node.op.axis + 1 :]
    if not isinstance(indices.node.op, Broadcast) or max(line, default=1) == 1:
        return False
    return max(indices.node.inputs[0].shape[-len(line) :], default=1) == 1


def _by_lines(node: Node, inputs: Sequence[Value]) -> Sequence[Value] | None:
    """The tables of all outer places become one, whose rows a single list of indices names."""
    if not _has_an_index_a_line(node):
        return None
    op, (y,), (x, indices) = node.op, node.outputs, inputs
    assert isinstance(op, Gather | Scatter)
    table, entries = (x, y) if isinstance(op, Gather) else (y, x)
    outer, rows, count, inner = op.sizes(table.shape, entries.shape)
    leading = indices.shape[: op.axis + 1]
    own = with_shape(broadcast_to(indices.node.inputs[0], leading + (1,) * (y.ndim - len(leading))), (outer, count))
    if outer > 1:
        shifted = where(own < 0, own + rows, own) + with_shape(arange(outer), (outer, 1)) * rows
        own = where((own >= -rows) & (own < rows), shifted, outer * rows)
    places = with_shape(own, (outer * count,))
    if isinstance(op, Gather):
        result = emit(Gather(0, False), [with_shape(x, (outer * rows, inner)), places], (outer * count, inner), y.dtype)
    else:
        by_rows = replace(op, axis=0, along=False, shape=(outer * rows, inner))
        result = emit(by_rows, [with_shape(x, (outer * count, inner)), places], by_rows.shape)
    return [with_shape(result, y.shape)]
