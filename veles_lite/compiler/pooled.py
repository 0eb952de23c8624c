"""The pass that keeps a pool's gradient small.

Unpooling gives mostly zeros. So what multiplies them, such as an activation's slope, is moved before it and applied to
the winners alone. The products can then go by the stored offsets, and the pool's input is never needed again.
"""

from __future__ import annotations

from collections.abc import Sequence

from veles_lite.compiler.graph import Graph, unshaped
from veles_lite.ops.convolution import Conv
from veles_lite.ops.elementwise import Elementwise
from veles_lite.ops.graph import Node, Value, current_scope, emit, scoped
from veles_lite.ops.leaves import Store, number_of
from veles_lite.ops.pooling import Pick, SelectPool, Unpool
from veles_lite.ops.reductions import Reduce
from veles_lite.ops.views import Broadcast, with_shape


def sink_unpools(graph: Graph) -> Graph:
    # A user's unit may overwrite an array that it can see.
    visible = {unshaped(node.inputs[0]) for node in graph.nodes if isinstance(node.op, Store)}
    winners: dict[Node, dict[Value, Value | None]] = {}

    def rule(node: Node, inputs: Sequence[Value]) -> Sequence[Value] | None:
        if isinstance(node.op, SelectPool):
            pool = Node(node.op, inputs, [value.type for value in node.outputs])
            winners[pool] = {} if node.outputs[0] in visible else {inputs[0]: pool.outputs[0]}
            return pool.outputs
        place = next((place for place, value in enumerate(inputs) if _is_sparse(value)), None)
        if place is None:
            return None
        unpool = inputs[place].node
        narrow, offsets = unpool.inputs
        if isinstance(node.op, Reduce) and node.op.kind == "sum" and node.outputs[0].size == narrow.shape[-1] > 1:
            return _summed(node, narrow)
        if not _is_linear(node, inputs, place):
            return None
        pool = offsets.node
        picked = [narrow if at == place else _at_winners(v, pool, winners[pool]) for at, v in enumerate(inputs)]
        if any(value is None for value in picked):
            return None
        small = emit(node.op, [value for value in picked if value is not None], *narrow.type)
        return [emit(unpool.op, [small, offsets], *node.outputs[0].type)]

    return graph.rewritten(rule)


def _is_sparse(value: Value) -> bool:
    node, here = value.node, current_scope()
    if not isinstance(node.op, Unpool) or node.op.window.overlaps or node.scope.region != here.region or here.on_host:
        return False
    narrow, offsets = node.inputs
    return isinstance(offsets.node.op, SelectPool) and narrow.ndim == value.ndim


def _is_linear(node: Node, inputs: Sequence[Value], place: int) -> bool:
    """Whether it gives zero where this input is zero."""
    match node.op, place:
        case (Elementwise("multiply"), _) | (Elementwise("divide" | "negative" | "chain_rule"), 0):
            return True
        case Elementwise("where"), 1 | 2:
            return number_of(inputs[3 - place]) == 0
    return False


def _summed(node: Node, narrow: Value) -> Sequence[Value] | None:
    assert isinstance(node.op, Reduce)
    if narrow.ndim - 1 in node.op.axes:
        return None
    axes = tuple(axis for axis in node.op.axes if narrow.shape[axis] > 1)
    result = node.outputs[0]
    return [emit(Reduce("sum", axes), [narrow], *result.type) if axes else with_shape(narrow, result.shape)]


def _at_winners(value: Value, pool: Node, known: dict[Value, Value | None]) -> Value | None:
    """The wide value at the pool's offsets, if that can be had without keeping it."""
    if value not in known:
        node, offsets = value.node, pool.outputs[1]
        assert isinstance(pool.op, SelectPool)
        known[value] = None
        if isinstance(node.op, Broadcast) and all(size == 1 for size in node.inputs[0].shape[1 - value.ndim : -1]):
            known[value] = emit(Broadcast(offsets.shape), node.inputs, offsets.shape, value.dtype)
        elif isinstance(node.op, Elementwise):
            inputs = [_at_winners(wide, pool, known) for wide in node.inputs]
            if not any(small is None for small in inputs):
                known[value] = emit(node.op, [v for v in inputs if v is not None], offsets.shape, value.dtype)
        elif isinstance(node.op, Conv) and node.scope.region == pool.scope.region and node.serial < pool.serial:
            with scoped(pool.scope):
                known[value] = emit(Pick(pool.op.window), [value, offsets], offsets.shape)
    return known[value]
