"""From a loop or a branch to its step. Each subgraph is compiled as a graph of its own, between loads and stores."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from veles_lite.array import Array
from veles_lite.compiler.control.histories import ScanWithHistories
from veles_lite.compiler.graph import Graph, unshaped
from veles_lite.compiler.memory import BufferAssignment
from veles_lite.compiler.patterns import rows_layout
from veles_lite.devices.cpu.device import CPUDevice
from veles_lite.devices.device import Device, KernelDevice
from veles_lite.kernels.control import Branch, Cursor, Loop, Step
from veles_lite.kernels.launch import round_up
from veles_lite.kernels.script import Script
from veles_lite.ops.control.branches import Cond
from veles_lite.ops.control.nesting import Control
from veles_lite.ops.control.repeating import While
from veles_lite.ops.control.scanning import Scan
from veles_lite.ops.graph import Node, Scope, Value, emit, scoped
from veles_lite.ops.leaves import Constant, Load, Scalar, Store
from veles_lite.ops.views import with_shape

Compile = Callable[[Graph], list[Step]]
# So that both copies of a carry begin a cache line.
_ENTRIES_OF_A_LINE = 32


def moves_pointers(node: Node, device: Device) -> bool:
    """Whether it runs as a script of the cpu device. Any other copies the rows of its stacks in and out."""
    assert isinstance(node.op, Control)
    return isinstance(device, CPUDevice) and not any(own.scope.on_host for own in (node, *node.op.all_nodes))


def lower_control(node: Node, placement: BufferAssignment, device: KernelDevice, compile: Compile) -> Step:
    lowering = _Lowering(node, placement, device, compile)
    with scoped(Scope(node.scope.owner)):
        if isinstance(node.op, Cond):
            step: Loop | Branch = lowering.branch(node.op)
        else:
            assert isinstance(node.op, Scan | While)
            step = lowering.loop(node.op)
    return Script(device, step) if lowering.moves_pointers else step


class _Lowering:
    def __init__(self, node: Node, placement: BufferAssignment, device: KernelDevice, compile: Compile) -> None:
        self._node, self._placement, self._device, self._compile = node, placement, device, compile
        self._outputs = [*map(placement.array, node.outputs)]
        self.moves_pointers = moves_pointers(node, device)

    def branch(self, op: Cond) -> Branch:
        predicate, *operands = self._node.inputs
        steps = [self._steps(self._outputs, own.replay([*map(self._given, operands)])) for own in op.subgraphs]
        return Branch(self._placement.array(predicate), *steps)

    def loop(self, op: Scan | While) -> Loop:
        inputs, count = self._node.inputs, op.carries
        sequences = range(count, count + op.sequences) if isinstance(op, Scan) else range(count, count)
        firsts, captured = ([*map(self._given, part)] for part in (inputs[:count], inputs[sequences.stop :]))
        befores, afters, cursors = self._carries(op)
        xs, ys = ([], []) if isinstance(op, While) else ([*map(self._x, sequences)], self._ys(op))
        arrays = [*befores, *(x.row for x in xs)]
        results = op.body.replay([*map(_loaded, arrays, op.body.inputs), *captured])
        targets, start_targets, start_results = [*afters, *(y.row for y in ys)], [*befores], [*firsts]
        flag = None
        if isinstance(op, While):
            flag = Array.zeros((), np.bool_)
            targets.append(flag)
            start_targets.append(flag)
            start_results += op.test.replay([*firsts, *captured])
            results += op.test.replay([*results, *captured])
        histories = op.histories if isinstance(op, ScanWithHistories) else frozenset()
        moved = [place for place in range(count) if self.moves_pointers and place not in histories]
        lasts = [_loaded(befores[place], firsts[place]) for place in moved]
        return Loop(
            self._device,
            start=self._steps(start_targets, start_results),
            body=self._steps(targets, results),
            end=self._steps([self._outputs[place] for place in moved], lasts),
            cursors=[*cursors, *xs, *ys],
            turns=op.length if isinstance(op, Scan) else op.most,
            flag=flag,
            copies_rows=not self.moves_pointers,
        )

    def _carries(self, op: Scan | While) -> tuple[list[Array], list[Array], list[Cursor]]:
        """Where the body finds the carries, where it leaves them, and what moves those."""
        if not self.moves_pointers:
            return self._outputs[: op.carries], self._outputs[: op.carries], []
        befores, afters = [], []
        for place, value in enumerate(op.body.inputs[: op.carries]):
            size = value.size
            if isinstance(op, ScanWithHistories) and place in op.histories:
                stack, wraps = self._outputs[place], False
                start, stride = (op.length * size, -size) if op.reverse else (0, size)
            else:
                stack, wraps = Array.temporary([2, round_up(size, _ENTRIES_OF_A_LINE)], value.dtype), True
                start, stride = 0, stack.shape[1]
            befores.append(Cursor(_row_for(value), stack, start, stride, True, 0, wraps))
            afters.append(Cursor(_row_for(value), stack, start, stride, True, 1, wraps))
        return [cursor.row for cursor in befores], [cursor.row for cursor in afters], [*befores, *afters]

    def _x(self, place: int) -> Cursor:
        op, sequence = self._node.op, self._node.inputs[place]
        assert isinstance(op, Scan)
        entry = op.body.inputs[place]
        base, start, stride = rows_layout(self._node, place) or (sequence, 0, entry.size)
        return Cursor(_row_for(entry), self._placement.array(base), *_in_turn(op, start, stride), False)

    def _ys(self, op: Scan) -> list[Cursor]:
        pairs = zip(op.body.results[op.carries :], self._outputs[op.carries :], strict=True)
        return [Cursor(_row_for(y), stack, *_in_turn(op, 0, y.size), True) for y, stack in pairs]

    def _given(self, value: Value) -> Value:
        """An input of the node, in a subgraph. Constants stay such, so that weights are packed only once."""
        base = unshaped(value)
        if isinstance(base.node.op, Constant | Scalar):
            return with_shape(emit(base.node.op, (), *base.type), value.shape)
        return _loaded(self._placement.array(value), value)

    def _steps(self, arrays: Iterable[Array], values: Sequence[Value]) -> list[Step]:
        stores = [Node(Store(array), [value], ()) for array, value in zip(arrays, values, strict=True)]
        return self._compile(Graph(stores)) if stores else []


def _loaded(array: Array, like: Value) -> Value:
    return emit(Load(array), (), *like.type)


def _row_for(value: Value) -> Array:
    return Array.zeros(value.shape, value.dtype)


def _in_turn(op: Scan, start: int, stride: int) -> tuple[int, int]:
    """The start and the stride of a stack's rows, in the order of the turns."""
    return (start + (op.length - 1) * stride, -stride) if op.reverse else (start, stride)
