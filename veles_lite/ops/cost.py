"""What a graph would cost to run, from its shapes alone."""

import math
from collections import Counter
from collections.abc import Sequence

from veles_lite import limits
from veles_lite.ops.attending import Attention, AttentionGradient
from veles_lite.ops.convolution import Conv
from veles_lite.ops.elementwise import Elementwise
from veles_lite.ops.graph import Node
from veles_lite.ops.normalization import LocalResponse
from veles_lite.ops.pooling import Average, SelectPool
from veles_lite.ops.products import MatMul
from veles_lite.ops.resampling import Resample
from veles_lite.ops.views import Broadcast, View

# Moving a value through memory takes about as long as so many multiply-adds of a tuned product.
_WORK_PER_MOVE = 16


def require_affordable(nodes: Sequence[Node], *, interpreted: bool = False) -> None:
    """Holds nodes, in running order, to the limits on files. Only numpy, which interprets them, unfolds windows."""
    if limits.ALLOWANCE.get() is None:
        return
    uses = Counter(value for node in nodes for value in node.inputs)
    # Other views count as copies, which stands for the values that they keep alive.
    sizes = {value: value.padded_size for node in nodes if not isinstance(node.op, Broadcast) for value in node.outputs}
    held = peak = 0
    for node in nodes:
        held += sum(sizes.get(value, 0) for value in node.outputs)
        peak = max(peak, held + _expanded(node) + (_unfolded(node) if interpreted else 0))
        for value in node.inputs:
            uses[value] -= 1
            if not uses[value]:
                held -= sizes.get(value, 0)
    limits.require_values(peak, "its intermediate results")
    limits.require_work(sum(_multiplies(node) + _WORK_PER_MOVE * _moves(node) for node in nodes))


def _expanded(node: Node) -> int:
    """The size of the broadcast operands that the node may have to write out. Attention reads its mask in place."""
    if isinstance(node.op, View | Elementwise):
        return 0
    operands = node.inputs[:3] if isinstance(node.op, Attention | AttentionGradient) else node.inputs
    return sum(value.padded_size for value in operands if isinstance(value.node.op, Broadcast))


def _unfolded(node: Node) -> int:
    match node.op:
        case Conv(window, groups):  # one sample at a time
            return math.prod([*window.target, *window.kernel, node.inputs[1].padded_shape[-2], groups])
        case SelectPool() | Resample():
            return _moves(node)
    return 0


def _moves(node: Node) -> int:
    largest = max(value.padded_size for value in (*node.inputs, *node.outputs))
    match node.op:
        case View():
            return 0
        case SelectPool(window) | Average(window):
            batch, *_, channels = node.inputs[0].padded_shape
            return max(largest, math.prod([batch, *window.target, *window.kernel, channels]))
        case Resample(rows, columns):
            return largest * int(max(rows.cells.shape[1], columns.cells.shape[1]))
        case LocalResponse(size):
            return largest * size
    return largest


def _multiplies(node: Node) -> int:
    match node.op, node.inputs:
        case MatMul(), [left, *_]:
            return node.outputs[0].padded_size * left.padded_shape[-1]
        case Conv(window), [images, weights, *_]:
            return images.padded_shape[0] * math.prod(window.target) * weights.padded_size
        case Attention(), [q, k, v, *_]:
            return math.prod([*q.padded_shape[:3], k.padded_shape[2]]) * (
                q.padded_shape[3] + v.padded_shape[3] + _WORK_PER_MOVE
            )
    return node.op.multiplies(node)
