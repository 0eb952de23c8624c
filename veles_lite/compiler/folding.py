"""The pass that folds a scale and a shift, such as a batch norm's, into the constant weights before it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from veles_lite.compiler.graph import Graph
from veles_lite.ops.assembly import repeat
from veles_lite.ops.convolution import Conv
from veles_lite.ops.elementwise import Elementwise
from veles_lite.ops.graph import Node, Value, emit
from veles_lite.ops.leaves import Constant, Scalar
from veles_lite.ops.products import MatMul
from veles_lite.ops.views import Broadcast, broadcast_to, reshape, unviewed


@dataclass(frozen=True, eq=False)
class _Affine:
    """product(x, weights) × scale + shift, with a number for each channel."""

    product: Node
    inputs: Sequence[Value]
    scale: Value | None = None
    shift: Value | None = None

    def then(self, name: str, operand: Value) -> _Affine:
        if name == "multiply":
            shift = None if self.shift is None else self.shift * operand
            return replace(self, scale=operand if self.scale is None else self.scale * operand, shift=shift)
        operand = operand if name == "add" else -operand
        return replace(self, shift=operand if self.shift is None else self.shift + operand)

    def value(self) -> Value:
        (x, weights, *live), op = self.inputs, self.product.op
        if (scale := self.scale) is not None:
            if isinstance(op, Conv) and op.transposed:  # its filters lie on the axis before the last, in groups
                scale = repeat(reshape(scale, (op.groups, -1)).T, weights.shape[-1] // op.groups, axis=1)
            weights = weights * scale
        sums = emit(op, [x, weights, *live], *self.product.outputs[0].type)
        return sums if self.shift is None else sums + self.shift


def fold_scales(graph: Graph) -> Graph:
    """The graph is simplified, and needs that again afterwards."""
    chains: dict[Value, _Affine] = {}

    def rule(node: Node, inputs: Sequence[Value]) -> Sequence[Value] | None:
        result = node.outputs[0]
        match node.op, inputs:
            case Conv() | MatMul(), [_, weights, *_] if _is_constant(weights) and (
                isinstance(node.op, Conv) or weights.ndim == 2
            ):
                chains[result] = _Affine(node, inputs)
            case Elementwise("add" | "subtract" | "multiply" as name), [_, operand]:
                first, channels = node.inputs[0], _per_channel(operand)
                if first in chains and channels is not None and len(graph.users[first]) == 1:
                    chains[result] = chains[first].then(name, channels)
                    if chains[result].scale is not None and chains[result].product.scope.on_host == node.scope.on_host:
                        return [chains[result].value()]
        return None

    return graph.rewritten(rule)


def _is_constant(value: Value) -> bool:
    return value.dtype.itemsize > 1 and isinstance(unviewed(value).node.op, Constant | Scalar)


def _per_channel(value: Value) -> Value | None:
    if not (isinstance(value.node.op, Broadcast) and _is_constant(value)):
        return None
    (small,) = value.node.inputs
    if any(size > 1 for size in small.shape[:-1]):
        return None
    return broadcast_to(reshape(small, -1), value.shape[-1:])
