"""The pass that lets a CPU's convolutions take their weights in another order of axes, such as PyTorch's.

A CPU packs the weights anyway, and unpacks their gradient. So a transposition of either can be a part of that.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from veles_lite.array import Values
from veles_lite.compiler.graph import Graph
from veles_lite.ops.convolution import Conv, WeightGradient
from veles_lite.ops.graph import Node, Value, emit
from veles_lite.ops.views import Transpose, with_shape


@dataclass(frozen=True)
class ReorderedConv(Conv):
    """Its weights have their usual shape, but their axes lie in memory in this `order`, from the outermost."""

    order: tuple[int, ...] = ()

    def compute(self, node: Node, *inputs: Values) -> Values:
        x, weights = inputs
        in_memory = weights.reshape([weights.shape[axis] for axis in self.order])
        return super().compute(node, x, in_memory.transpose(np.argsort(self.order)))


@dataclass(frozen=True)
class ReorderedGradient(WeightGradient):
    """The gradient of such weights."""

    order: tuple[int, ...] = ()

    def compute(self, node: Node, *inputs: Values) -> Values:
        return super().compute(node, *inputs).transpose(self.order).reshape(node.outputs[0].shape)


def fold_weight_orders(graph: Graph) -> Graph:
    """It comes last, since no other pass knows that such weights' shape doesn't say where they lie."""
    labelled, reordered = {*graph.labels.values()}, set[Value]()

    def rule(node: Node, inputs: Sequence[Value]) -> Sequence[Value] | None:
        (result, *_), op = node.outputs, node.op
        if isinstance(op, Transpose) and node.inputs[0] in reordered:
            return [with_shape(inputs[0], result.shape)]
        if node.scope.on_host:
            return None
        if type(op) is Conv and isinstance(view := inputs[1].node.op, Transpose):
            order, weights = np.argsort(view.axes).tolist(), with_shape(inputs[1].node.inputs[0], inputs[1].shape)
            conv = ReorderedConv(op.window, op.groups, op.transposed, (*order,))
            return [emit(conv, [inputs[0], weights], *result.type)]
        if type(op) is WeightGradient and result not in labelled:
            first, *others = graph.users[result]
            if isinstance(first.op, Transpose) and not others:
                reordered.add(result)
                return [emit(ReorderedGradient(op.window, op.groups, first.op.axes), inputs, *result.type)]
        return None

    return graph.rewritten(rule)
