"""A scan's gradient is two more scans: one that also keeps residuals, and one that goes back through them.

The compiler merges the first with the scan that it repeats.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from veles_lite.errors import BadFormatError
from veles_lite.ops.control.nesting import varied_inputs
from veles_lite.ops.control.residuals import residuals_of
from veles_lite.ops.control.scanning import Scan, scanned
from veles_lite.ops.control.sums import SumOverTurns
from veles_lite.ops.creation import zeros_like
from veles_lite.ops.differentiation import gradients
from veles_lite.ops.graph import Gradients, Node, Value, ancestors
from veles_lite.ops.leaves import Load
from veles_lite.ops.subgraph import Subgraph, nodes_between, parameter


def scan_gradients(op: Scan, node: Node, dys: Gradients, wanted: Sequence[bool]) -> Gradients:
    body, (_, xs, captured) = op.body, op.split(node.inputs)
    varied = varied_inputs(body, op.carries, wanted)
    carried = _carried(op, varied, dys)
    stacked = [place for place in range(op.carries, len(dys)) if dys[place] is not None]
    seeds = {place: parameter(*body.results[place].type) for place in (*carried, *stacked)}
    variables = [body.inputs[place] for place in varied]
    found = gradients([(body.results[place], seed) for place, seed in seeds.items()], variables)
    terms = {place: term for place, term in zip(varied, found, strict=True) if term is not None}

    first_captured = op.carries + op.sequences
    of_carries = [terms[place] if place in terms else zeros_like(seeds[place]) for place in carried]
    of_entries = {place: term for place, term in terms.items() if op.carries <= place < first_captured}
    sums = {place: SumOverTurns.of(term) for place, term in terms.items() if place >= first_captured}
    running = {place: total.running for place, total in sums.items() if total.running is not None}
    to_stack = [*dict.fromkeys([*of_entries.values(), *(value for total in sums.values() for value in total.stacked)])]

    results = [*of_carries, *running.values(), *to_stack]
    outer = _from_outside(body, [*seeds.values()], results)
    _require_repeatable(nodes_between([*body.inputs, *seeds.values(), *outer], results))
    residuals = residuals_of(op, [*seeds.values(), *outer], results)
    keeping = replace(op, body=Subgraph(body.inputs, (*body.results, *residuals)))
    stacks = dict(zip(residuals, keeping(node.inputs)[len(dys) :], strict=True))
    stacks |= zip(op.split(body.inputs)[1], xs, strict=True)
    stacks |= {seeds[place]: dy for place in stacked if (dy := dys[place]) is not None}

    to_stack = [value for value in to_stack if value not in stacks]
    inputs = (*(seeds[place] for place in carried), *stacks, *body.inputs[first_captured:], *outer)
    backward = Subgraph(inputs, (*of_carries, *running.values(), *to_stack))

    def step(carries: Sequence[Value], entries: Sequence[Value]) -> Sequence[Value]:
        results = backward.replay([*carries[: len(carried)], *entries, *captured, *outer])
        for place in range(len(carried), len(carries)):
            results[place] += carries[place]
        return results

    firsts = [zeros_like(node.outputs[place]) if (dy := dys[place]) is None else dy for place in carried]
    firsts += map(zeros_like, running.values())
    outputs = scanned(step, firsts, [*stacks.values()], op.length, reverse=not op.reverse, recomputes=op.recomputes)
    lasts = dict(zip([*carried, *running], outputs, strict=False))
    stacks |= zip(to_stack, outputs[len(firsts) :], strict=True)

    totals = {place: lasts[place] for place in carried} | {place: stacks[term] for place, term in of_entries.items()}
    totals |= {place: total.finished(stacks, lasts.get(place)) for place, total in sums.items()}
    return [totals.get(place) for place in range(len(node.inputs))]


Scan.gradients = scan_gradients  # type: ignore[assignment, method-assign]


def _carried(op: Scan, varied: Sequence[int], dys: Gradients) -> list[int]:
    """The places of the varied carries that lead to an output with a gradient."""
    body, carries = op.body, [place for place in varied if place < op.carries]
    places, inputs = {place for place, dy in enumerate(dys) if dy is not None}, {*body.inputs}
    while True:
        results = [body.results[place] for place in places]
        nodes = nodes_between(inputs, results)
        read = {*results, *(value for node in nodes for value in (*node.inputs, *node.operands))}
        more = {place for place in carries if body.inputs[place] in read}
        if more <= places:
            return [place for place in carries if place in places]
        places |= more


def _from_outside(body: Subgraph, seeds: Sequence[Value], results: Sequence[Value]) -> list[Value]:
    """What the gradient reads beside the body's inputs: the lengths of sequences, which it masks by."""
    given, first = {*body.inputs, *seeds}, min(x.node.serial for x in body.inputs)

    def is_outside(value: Value) -> bool:
        return value not in given and (value.node.serial < first or isinstance(value.node.op, Load))

    nodes = ancestors((y.node for y in results if y not in given), lambda x: x in given or is_outside(x))
    return [*dict.fromkeys(x for node in nodes for x in node.inputs if is_outside(x))]


def _require_repeatable(nodes: Sequence[Node]) -> None:
    for node in nodes:
        if node.op.KEEPS_STATE:
            raise BadFormatError(
                "a layer with backends of its own remembers only its last input, so no gradient passes through it "
                "inside a loop. Write its forward in ops, or loop in Python."
            )
