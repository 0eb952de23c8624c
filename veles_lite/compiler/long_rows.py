"""The pass that spreads a softmax or a layer norm of a few long rows over a whole GPU.

Their own kernels give each row one work-group. Written out, their sums are cut into parts, as any others are.
"""

from collections.abc import Sequence

from veles_lite.compiler.graph import Graph
from veles_lite.ops.graph import Node, Value
from veles_lite.ops.normalization import LayerNorm, LayerNormGradient, Softmax, SoftmaxGradient

_LONG_ROW, _ENOUGH_ROWS = 2**15, 128


def spread_long_rows(graph: Graph) -> Graph:
    def rule(node: Node, inputs: Sequence[Value]) -> Sequence[Value] | None:
        return node.op.composed(node, *inputs) if _has_few_long_rows(node) else None

    return graph.rewritten(rule) if any(map(_has_few_long_rows, graph.nodes)) else graph


def _has_few_long_rows(node: Node) -> bool:
    if node.scope.on_host or not isinstance(node.op, Softmax | SoftmaxGradient | LayerNorm | LayerNormGradient):
        return False
    y = node.outputs[0]
    return y.shape[-1] >= _LONG_ROW and y.size < _ENOUGH_ROWS * y.shape[-1]
