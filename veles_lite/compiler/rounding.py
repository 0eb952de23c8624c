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
from veles_lite.ops.narrow import ROUND_TO_BFLOAT16, ROUND_TO_TF32, Unfold
from veles_lite.ops.pooling import Unpool
from veles_lite.ops.products import MatMul
from veles_lite.ops.reductions import Reduce
from veles_lite.ops.slicing import Assemble
from veles_lite.ops.views import View

# Up to so many multiplies, a GPU's product loses less by reading floats than a launch that rounds them would take.
_SMALL_PRODUCT = 2**28


def round_to_bfloat16(graph: Graph, dtype: DTypeLike, *, on_gpu: bool) -> Graph:
    products = [node for node in graph.nodes if _is_rounded(node, dtype)]
    operands = {source for node in products for value in node.inputs[:2] for source in _sources(value)}
    # All their users see these rounded, so that no kernel stores them twice.
    stored = {value for value in operands if isinstance(value.node.op, Elementwise)}
    stored |= {node.outputs[0] for node in products if _is_kept(graph, node, stored)}
    places = {(node, place) for node in products for place in (0, 1)}
    for node in products:
        if on_gpu and _rounds_as_it_loads(node) and _multiplies(node) <= _SMALL_PRODUCT:
            places -= {(node, place) for place in (0, 1) if _needs_a_launch(node.inputs[place])}
    return _rounded(graph, ROUND_TO_BFLOAT16, places, stored)


def round_to_tf32(graph: Graph, dtype: DTypeLike, *, on_gpu: bool) -> Graph:
    products = (node for node in graph.nodes if _is_rounded(node, dtype))
    rest = (node for node in products if not (on_gpu and _rounds_as_it_loads(node)))
    return _rounded(graph, ROUND_TO_TF32, {(node, place) for node in rest for place in (0, 1)}, set())


def _is_rounded(node: Node, dtype: DTypeLike) -> bool:
    """Only products in the trace's own float type are. Those of integers, and of doubles beside floats, stay exact."""
    return isinstance(node.op, Conv | WeightGradient | MatMul) and node.outputs[0].dtype == dtype


def _rounds_as_it_loads(product: Node) -> bool:
    """On a GPU, the tiled kernels do."""
    return not product.scope.on_host and not _is_depthwise(product)


def _multiplies(product: Node) -> int:
    (left, right, *_), (result,) = product.inputs, product.outputs
    if isinstance(product.op, MatMul):
        return result.size * int(left.shape[-1])
    weights, target = (right, result) if isinstance(product.op, Conv) else (result, right)
    return weights.size * target.size // int(target.shape[-1])


def _needs_a_launch(operand: Value) -> bool:
    """To be rounded, since no kernel that makes it can do that on the way."""
    return not any(isinstance(source.node.op, Elementwise | Conv | MatMul) for source in _sources(operand))


def _is_depthwise(node: Node) -> bool:
    if not isinstance(node.op, Conv | WeightGradient):
        return False
    weights = node.inputs[1] if isinstance(node.op, Conv) else node.outputs[0]
    return Correlation.of(node.op.window, 1, weights.shape, node.op.groups).depthwise


def _rounded(
    graph: Graph, rounding: Elementwise, operands: Container[tuple[Node, int]], stored: Container[Value]
) -> Graph:
    """`operands` are products, each with the place of an input."""
    known: dict[Value, Value] = {}

    def rounded(value: Value) -> Value:
        if value not in known:
            node, moved = value.node, _moved(value.node)
            if isinstance(node.op, Unfold):  # a view under it needs a copy anyway, which can round
                (x,) = node.inputs
                known[value] = emit(
                    node.op, [x if x.node.op == rounding else emit(rounding, [x], *x.type)], *value.type
                )
            elif moved:
                known[value] = emit(node.op, [*map(rounded, node.inputs[:moved]), *node.inputs[moved:]], *value.type)
            else:
                known[value] = value if node.op == rounding else emit(rounding, [value], *value.type)
        return known[value]

    def rule(node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
        inputs = [rounded(value) if (node, place) in operands else value for place, value in enumerate(inputs)]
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
