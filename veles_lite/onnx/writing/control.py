"""The ONNX nodes for loops and branches, whose bodies read the values around them by name."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from veles_lite.onnx.writing.draft import Draft, Term, writes
from veles_lite.ops.control.branches import Cond
from veles_lite.ops.control.nesting import Control
from veles_lite.ops.control.scanning import Scan
from veles_lite.ops.graph import BOOL, Value
from veles_lite.ops.subgraph import Subgraph


@dataclass(frozen=True, eq=False)
class Loop(Control):
    """A `While` as ONNX has it. The first input says whether to begin, and the body's first result whether to go on."""

    body: Subgraph
    carries: int

    @property
    def subgraphs(self) -> Sequence[Subgraph]:
        return [self.body]


@writes(Scan)
def _scan(draft: Draft, node: Any, *operands: Value) -> list[Term]:
    op, body = node.op, node.op.body
    (firsts, xs, _), (carries, entries, _) = op.split(node.inputs), op.split(body.inputs)
    read = {*body.results, *(value for inner in body.nodes for value in (*inner.inputs, *inner.operands))}
    used = {entry: draft.last(x) for entry, x in zip(entries, xs, strict=True) if entry in read}
    if used:
        sequences, graph = [*used.values()], draft.subgraph(body, [*carries, *used])
    else:
        count = draft.node("Squeeze", draft.sizes([_length(draft, node)]))
        sequences = [draft.node("Range", np.array(0), count, np.array(1))]
        graph = draft.subgraph(body, [*carries, np.dtype(np.int64)])
    settings: dict[str, Any] = {"body": graph, "num_scan_inputs": len(sequences)}
    if op.reverse:
        settings["scan_input_directions"] = [1] * len(sequences)
    if op.reverse and len(body.results) > op.carries:
        settings["scan_output_directions"] = [1] * (len(body.results) - op.carries)
    return _outputs(draft, node, "Scan", *map(draft.last, firsts), *sequences, **settings)


def _length(draft: Draft, node: Any) -> Any:
    """A sequence's axis tells whether that goes by the time."""
    _, xs, _ = node.op.split(node.inputs)
    return draft.graph.shapes[xs[0]][0] if xs else draft.graph.settings[node]["length"]


@writes(Loop)
def _loop(draft: Draft, node: Any, *operands: Value) -> list[Term]:
    body, carries = node.op.body, node.op.carries
    graph = draft.subgraph(body, [np.dtype(np.int64), BOOL, *body.inputs[:carries]])
    return _outputs(draft, node, "Loop", "", *map(draft.last, node.inputs[: 1 + carries]), body=graph)


@writes(Cond)
def _if(draft: Draft, node: Any, *operands: Value) -> list[Term]:
    then, otherwise = (draft.subgraph(branch, []) for branch in node.op.subgraphs)
    return _outputs(draft, node, "If", draft.last(node.inputs[0]), then_branch=then, else_branch=otherwise)


def _outputs(draft: Draft, node: Any, kind: str, *inputs: str, **attributes: Any) -> list[Term]:
    names = draft.node_with(len(node.outputs), kind, *inputs, **attributes)
    return [Term(name, y.ndim) for name, y in zip(names, node.outputs, strict=True)]
