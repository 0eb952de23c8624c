"""The pass that lets a carry which a scan also stacks live in that stack, so that no turn copies it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from veles_lite.compiler.graph import Graph, unshaped
from veles_lite.ops.control.scanning import Scan
from veles_lite.ops.graph import Node, Value, emit
from veles_lite.ops.slicing import Slice
from veles_lite.ops.subgraph import Subgraph
from veles_lite.ops.views import Reshape


@dataclass(frozen=True, eq=False)
class ScanWithHistories(Scan):
    """For the carries at the places `histories`, it gives all length + 1 values, in the order of the sequences."""

    histories: frozenset[int] = frozenset()


def keep_histories(graph: Graph, moves_pointers: Callable[[Node], bool]) -> Graph:
    def rule(node: Node, inputs: Sequence[Value]) -> Sequence[Value] | None:
        return _with_histories(node, node.op, inputs) if type(node.op) is Scan and moves_pointers(node) else None

    return graph.rewritten(rule)


def _with_histories(node: Node, op: Scan, inputs: Sequence[Value]) -> list[Value]:
    body, length = op.body, op.length
    first_before, first_after = (1, 0) if op.reverse else (0, 1)
    # For each value of a carry: the carry's place, and the row of its history that the first entry has.
    rows = {unshaped(body.results[place]): (place, first_after) for place in range(op.carries)}
    rows |= {body.inputs[place]: (place, first_before) for place in range(op.carries)}
    found = [rows.get(unshaped(y)) for y in body.results[op.carries :]]
    kept = [*range(op.carries), *(place for place, row in enumerate(found, op.carries) if row is None)]
    histories = frozenset(row[0] for row in found if row)

    types = [node.outputs[place].type for place in kept]
    for place in histories:
        types[place] = (length + 1, node.outputs[place].size), node.outputs[place].dtype
    rest = Subgraph(body.inputs, tuple(body.results[place] for place in kept))
    new = Node(ScanWithHistories(rest, op.carries, op.sequences, length, op.reverse, False, histories), inputs, types)

    outputs = dict(zip(kept, new.outputs, strict=True))
    for place in histories:
        outputs[place] = _rows(new.outputs[place], 0 if op.reverse else length, 1, node.outputs[place])
    for place, row in enumerate(found, op.carries):
        if row is not None:
            outputs[place] = _rows(new.outputs[row[0]], row[1], length, node.outputs[place])
    return [outputs[place] for place in range(len(node.outputs))]


def _rows(history: Value, first: int, count: int, like: Value) -> Value:
    size = history.shape[1]
    rows = emit(Slice((range(first, first + count), range(size))), [history], (count, size), history.dtype)
    return emit(Reshape(like.shape), [rows], *like.type)
