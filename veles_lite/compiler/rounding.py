"""The passes for TF32 and bfloat16. They round products' operands, and in bfloat16 what a backward pass keeps.

A rounded value is still a float to every other pass. Where the target multiplies pairs, it is stored in 16 bits.
"""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence

from numpy.typing import DTypeLike

from veles_lite.compiler.graph import Graph, copied
from veles_lite.compiler.products.geometry import Correlation
from veles_lite.ops.convolution import Conv, WeightGradient
from veles_lite.ops.elementwise import Elementwise
from veles_lite.ops.graph import FLOAT, Node, Value, emit
from veles_lite.ops.narrow import ROUND_TO_BFLOAT16, ROUND_TO_TF32
from veles_lite.ops.pooling import Unpool
from veles_lite.ops.products import MatMul
from veles_lite.ops.reductions import Reduce
from veles_lite.ops.slicing import Assemble
from veles_lite.ops.views import View


def round_to_bfloat16(graph: Graph, dtype: DTypeLike) -> Graph:
    products = [node for node in graph.nodes if _is_rounded(node, dtype)]
    operands = {source for node in products for value in node.inputs[:2] for source in _sources(value)}
    # All their users see these rounded, so that no kernel stores them twice.
    stored = {value for value in operands if isinstance(value.node.op, Elementwise)}
    stored |= {node.outputs[0] for node in products if _is_kept(graph, node, stored)}
    return _rounded(graph, ROUND_TO_BFLOAT16, {*products}, stored)


def round_to_tf32(graph: Graph, dtype: DTypeLike, *, on_gpu: bool) -> Graph:
    """A GPU's tiled kernel rounds as it loads, which leaves only depthwise convolutions to this pass."""
    products = (node for node in graph.nodes if _is_rounded(node, dtype))
    rest = {node for node in products if not on_gpu or node.scope.on_host or _is_depthwise(node)}
    return _rounded(graph, ROUND_TO_TF32, rest, set())


def _is_rounded(node: Node, dtype: DTypeLike) -> bool:
    """Only products in the trace's own float type are. Those of integers, and of doubles beside floats, stay exact."""
    return isinstance(node.op, Conv | WeightGradient | MatMul) and node.outputs[0].dtype == dtype


def _is_depthwise(node: Node) -> bool:
    if not isinstance(node.op, Conv | WeightGradient):
        return False
    weights = node.inputs[1] if isinstance(node.op, Conv) else node.outputs[0]
    return Correlation.of(node.op.window, 1, weights.shape, node.op.groups).depthwise


def _rounded(graph: Graph, rounding: Elementwise, products: Container[Node], stored: Container[Value]) -> Graph:
    known: dict[Value, Value] = {}

    def rounded(value: Value) -> Value:
        if value not in known:
            node, moved = value.node, _moved(value.node)
            if moved:
                known[value] = emit(node.op, [*map(rounded, node.inputs[:moved]), *node.inputs[moved:]], *value.type)
            else:
                known[value] = value if node.op == rounding else emit(rounding, [value], *value.type)
        return known[value]

    def rule(node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        if node in products:
            inputs = [*map(rounded, inputs[:2]), *inputs[2:]]
        outputs = copied(node, inputs)
        return [rounded(outputs[0])] if node.outputs[0] in stored else outputs

    return graph.rewritten(rule)


def _moved(node: Node) -> int:
    """How many of its inputs the node only moves. Rounding goes before that, where kernels expect it."""
    if isinstance(node.op, Assemble):
        return 0 if node.op.fill else len(node.inputs)
    return int(isinstance(node.op, View) or (isinstance(node.op, Unpool) and not node.op.window.overlaps))


def _sources(value: Value) -> Iterator[Value]:
    if moved := _moved(value.node):
        for source in value.node.inputs[:moved]:
            yield from _sources(source)
    else:
        yield value


def _is_kept(graph: Graph, product: Node, operands: set[Value]) -> bool:
    """Whether a backward pass needs its result, which otherwise only passes through an activation or a batch norm.

    What feeds a layer norm, attention, a pool or the loss stays as it is.
    """
    waiting, seen, kept, leads_on = [*product.outputs], set[Node](), False, False
    while waiting:
        if (value := waiting.pop()) in operands:
            leads_on = True
            continue
        for user in graph.users[value]:
            if user.scope.region != product.scope.region:
                kept = True
            elif user.outputs and not isinstance(user.op, Elementwise | View | Reduce):
                return False
            elif user not in seen:
                seen.add(user)
                waiting += (result for result in user.outputs if result.dtype == FLOAT)
    return kept and leads_on
