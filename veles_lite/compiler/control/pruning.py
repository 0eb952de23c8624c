"""The pass that merges a scan with its gradient's copy of it, and drops what nothing needs of loops and branches."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from veles_lite.compiler.graph import Graph, Rule, unmarked_copy
from veles_lite.ops.control.branches import Cond
from veles_lite.ops.control.nesting import Control
from veles_lite.ops.control.repeating import While
from veles_lite.ops.control.scanning import Scan
from veles_lite.ops.graph import Node, Value
from veles_lite.ops.subgraph import Subgraph, parameter


class _Needs(NamedTuple):
    """Places among a node's inputs and outputs."""

    inputs: list[int]
    outputs: list[int]


def prune(graph: Graph) -> Graph:
    graph = graph.rewritten(_merging(graph.nodes))
    stored = (value for node in graph.nodes if not node.outputs for value in node.inputs)
    return graph.rewritten(_dropping(graph.nodes, stored))


def _pruned(subgraph: Subgraph, inputs: Collection[int], outputs: Collection[int]) -> Subgraph:
    """With only the inputs and results at these places, and with plain ints for shapes."""

    def rewritten(old: Subgraph, rule: Rule) -> Subgraph:
        return Subgraph(old.inputs, tuple(old.replay(old.inputs, lambda node, given, _: rule(node, given))))

    plain = tuple(parameter(value.padded_shape, value.dtype) for value in subgraph.inputs)
    part = Subgraph(subgraph.inputs, tuple(subgraph.results[place] for place in outputs))
    part = Subgraph(plain, tuple(part.replay(plain, lambda node, given, _: unmarked_copy(node, given))))
    part = rewritten(part, _merging(part.nodes))
    part = rewritten(part, _dropping(part.nodes, part.results))
    return Subgraph(tuple(part.inputs[place] for place in inputs), part.results)


def _merging(nodes: Sequence[Node]) -> Rule:
    """Scans of the same inputs through the same body become one, with each result once."""
    results: dict[Hashable, dict[Value, None]] = {}
    for node in nodes:
        if isinstance(op := node.op, Scan):
            results.setdefault(_identity(node, op), {}).update(dict.fromkeys(op.body.results[op.carries :]))
    merged: dict[Hashable, Sequence[Value]] = {}

    def rule(node: Node, inputs: Sequence[Value]) -> Sequence[Value] | None:
        if not isinstance(op := node.op, Scan):
            return None
        if (key := _identity(node, op)) not in merged:
            body = Subgraph(op.body.inputs, (*op.body.results[: op.carries], *results[key]))
            merged[key] = unmarked_copy(replace(op, body=body)(inputs)[0].node, inputs)
        stacks = dict(zip(results[key], merged[key][op.carries :], strict=True))
        return [*merged[key][: op.carries], *(stacks[y] for y in op.body.results[op.carries :])]

    return rule


def _identity(node: Node, op: Scan) -> Hashable:
    values = *node.inputs, *op.body.inputs, *op.body.results[: op.carries]
    return op.length, op.reverse, node.scope.on_host, *map(id, values)


def _dropping(nodes: Sequence[Node], results: Iterable[Value]) -> Rule:
    needs: dict[Node, _Needs] = {}
    _live(nodes, results, needs)

    def rule(node: Node, inputs: Sequence[Value]) -> Sequence[Value] | None:
        if node not in needs:
            return None
        kept_inputs, kept_outputs = needs[node]
        types = [node.outputs[place].type for place in kept_outputs]
        new = Node(_narrowed(node.op, needs[node]), [inputs[place] for place in kept_inputs], types)
        outputs = dict(zip(kept_outputs, new.outputs, strict=True))
        # What reads the others is dropped too.
        return [outputs[place] if place in outputs else parameter(*old.type) for place, old in enumerate(node.outputs)]

    return rule


def _live(nodes: Sequence[Node], results: Iterable[Value], needs: dict[Node, _Needs]) -> set[Value]:
    live = {*results}
    for node in reversed(nodes):
        outputs = [place for place, value in enumerate(node.outputs) if value in live]
        if outputs and isinstance(node.op, Control):
            needs[node] = _needs(node.op, outputs)
            live.update(node.inputs[place] for place in needs[node].inputs)
        elif outputs:
            live.update(node.inputs)
    return live


def _read_by(subgraph: Subgraph, outputs: Iterable[int]) -> set[int]:
    live = _live(subgraph.nodes, (subgraph.results[place] for place in outputs), {})
    return {place for place, value in enumerate(subgraph.inputs) if value in live}


def _needs(op: Control, outputs: list[int]) -> _Needs:
    if isinstance(op, Cond):
        read = _read_by(op.if_true, outputs) | _read_by(op.if_false, outputs)
        return _Needs([0, *(1 + place for place in sorted(read))], outputs)
    assert isinstance(op, Scan | While)
    tested, kept = _read_by(op.test, [0]) if isinstance(op, While) else set(), {*outputs}
    while True:
        read = tested | _read_by(op.body, kept)
        carries = {place for place in read if place < op.carries}
        if carries <= kept:
            return _Needs(sorted(read | {place for place in kept if place < op.carries}), sorted(kept))
        kept |= carries


def _narrowed(op: object, needs: _Needs) -> Control:
    if isinstance(op, Cond):
        inputs = [place - 1 for place in needs.inputs[1:]]
        return Cond(*(_pruned(branch, inputs, needs.outputs) for branch in op.subgraphs))
    assert isinstance(op, Scan | While)
    body, carries = _pruned(op.body, *needs), sum(place < op.carries for place in needs.inputs)
    if isinstance(op, While):
        return replace(op, test=_pruned(op.test, needs.inputs, [0]), body=body, carries=carries)
    sequences = sum(place < op.carries + op.sequences for place in needs.inputs) - carries
    return replace(op, body=body, carries=carries, sequences=sequences)
