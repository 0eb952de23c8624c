"""What a graph would cost to run, from its shapes alone."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeGuard

from veles_lite import limits
from veles_lite.ops.attending import Attention, AttentionGradient
from veles_lite.ops.convolution import Conv
from veles_lite.ops.elementwise import Elementwise
from veles_lite.ops.graph import Node, Operation
from veles_lite.ops.normalization import LocalResponse
from veles_lite.ops.pooling import Average, SelectPool
from veles_lite.ops.products import MatMul
from veles_lite.ops.resampling import Resample
from veles_lite.ops.views import Broadcast, View

if TYPE_CHECKING:  # its subgraphs are interpreted, and the interpreter imports this file
    from veles_lite.ops.control.nesting import Control

# Moving a value through memory takes about as long as so many multiply-adds of a tuned product.
_WORK_PER_MOVE = 16
# And so does each node in each turn of a loop, however small its values are.
_WORK_PER_NODE, _WORK_PER_INTERPRETED_NODE = 2**12, 2**14


def require_affordable(nodes: Sequence[Node], *, interpreted: bool = False) -> None:
    """Holds nodes, in running order, to the limits on files. Only numpy, which interprets them, unfolds windows.

    The work that is left over is shared among the `while_loop`s, as the most turns that each may take.
    """
    if (allowance := limits.ALLOWANCE.get()) is None:
        return
    costs = _Costs(interpreted)
    values, work, _ = costs.of(nodes)
    limits.require_values(values, "its intermediate results")
    limits.require_work(work)
    costs.share(nodes, allowance.work - work)


def interpreted_work(nodes: Sequence[Node]) -> int:
    """In multiply-adds of a tuned product."""
    return _Costs(interpreted=True).of(nodes).work


class _Cost(NamedTuple):
    values: int = 0
    """The most that are held at once."""
    work: int = 0
    is_open: bool = False
    """Whether it has a loop of unknown length, of which `work` counts one turn."""


class _Costs:
    def __init__(self, interpreted: bool) -> None:
        self._interpreted = interpreted
        self._of_a_turn = functools.cache(self._of_the_bodies)

    def of(self, nodes: Sequence[Node]) -> _Cost:
        uses = Counter(value for node in nodes for value in node.inputs)
        # Other views count as copies, which stands for the values that they keep alive.
        sizes = {
            value: value.padded_size for node in nodes if not isinstance(node.op, Broadcast) for value in node.outputs
        }
        held, peak, work, is_open = 0, 0, 0, False
        for node in nodes:
            turn, turns = (self._of_a_turn(op), op.turns or 1) if _has_bodies(op := node.op) else (_Cost(), 0)
            held += sum(sizes.get(value, 0) for value in node.outputs)
            peak = max(peak, held + turn.values + _expanded(node) + (_unfolded(node) if self._interpreted else 0))
            work += _multiplies(node) + _WORK_PER_MOVE * _moves(node) + turns * turn.work
            is_open |= turn.is_open
            for value in node.inputs:
                uses[value] -= 1
                if not uses[value]:
                    held -= sizes.get(value, 0)
        return _Cost(peak, work, is_open)

    def share(self, nodes: Sequence[Node], work: int) -> None:
        loops = [op for node in nodes if _has_bodies(op := node.op) and self._of_a_turn(op).is_open]
        for op in loops:
            inner, own = _nodes_within(op), work // len(loops)
            if (turns := op.turns) is None:
                turns = 1 + own // self._of_a_turn(op).work
                turns = math.isqrt(turns) if self.of(inner).is_open else turns
                op.limit_turns(turns)
            self.share(inner, own // turns)

    def _of_the_bodies(self, op: Control) -> _Cost:
        values, work, is_open = self.of(nodes := _nodes_within(op))
        passed = sum(value.padded_size for body in op.subgraphs for value in body.results)
        overhead = (1 + len(nodes)) * (_WORK_PER_INTERPRETED_NODE if self._interpreted else _WORK_PER_NODE)
        return _Cost(values + passed, work + _WORK_PER_MOVE * passed + overhead, is_open or op.turns is None)


def _has_bodies(op: Operation) -> TypeGuard[Control]:
    return hasattr(op, "subgraphs")


def _nodes_within(op: Control) -> list[Node]:
    return [*dict.fromkeys(node for body in op.subgraphs for node in body.nodes)]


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
