"""The batching rules of loops and branches."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from veles_lite.ops import reductions
from veles_lite.ops.batching.axes import by_member, like_each, moved
from veles_lite.ops.batching.replay import Batch, batches, replayed
from veles_lite.ops.control.branches import Cond, branched
from veles_lite.ops.control.nesting import closed
from veles_lite.ops.control.repeating import While
from veles_lite.ops.control.scanning import Scan, scanned
from veles_lite.ops.creation import zeros_like
from veles_lite.ops.elementwise import where
from veles_lite.ops.graph import Value, next_serial
from veles_lite.ops.subgraph import Subgraph, depending_on, parameter
from veles_lite.ops.views import stop_gradient


@batches(Scan)
def _scan(batch: Batch, op: Scan) -> Sequence[Value]:
    (_, xs, captured), (_, mapped_xs, _) = op.split(batch.inputs), op.split(batch.is_mapped)
    is_mapped = _mapped_carries(op.body, op.carries, batch.is_mapped)
    firsts = [batch.mapped(place) if own else batch.inputs[place] for place, own in enumerate(is_mapped)]

    def step(carries: Sequence[Value], entries: Sequence[Value]) -> list[Value]:
        results = replayed(op.body, [*carries, *entries, *captured], batch.size)
        return [*map(like_each, results, carries), *results[op.carries :]]

    xs = [moved(x, 0, 1) if own else x for x, own in zip(xs, mapped_xs, strict=True)]
    outputs = scanned(step, firsts, xs, op.length, reverse=op.reverse, recomputes=op.recomputes)
    stacks = zip(outputs[op.carries :], batch.node.outputs[op.carries :], strict=True)
    return [*outputs[: op.carries], *(moved(new, 1, 0) if new.ndim > old.ndim else new for new, old in stacks)]


@batches(While)
def _while(batch: Batch, op: While) -> Sequence[Value]:
    """If the test is mapped, the loop turns until it holds for no member, and those that are done hold still."""
    is_mapped, captured = _mapped_carries(op.body, op.carries, batch.is_mapped), batch.inputs[op.carries :]
    if _reached(op.test, [*is_mapped, *batch.is_mapped[op.carries :]])[0]:
        is_mapped = [True] * op.carries
    firsts = [batch.mapped(place) if own else batch.inputs[place] for place, own in enumerate(is_mapped)]
    befores = [parameter(*first.type) for first in firsts]
    inputs = [*befores, *captured]
    (goes_on,) = replayed(op.test, inputs, batch.size)
    if goes_on.ndim and any(isinstance(node.op, While) for node in op.all_nodes):  # which might never end
        inputs = _with_stand_ins(op.body, inputs, goes_on)
    afters = [*map(like_each, replayed(op.body, inputs, batch.size), befores)]
    if goes_on.ndim:
        members = zip(afters, befores, batch.node.outputs, strict=True)
        afters = [where(by_member(goes_on, own), after, before) for after, before, own in members]
        goes_on = reductions.any(goes_on)
    (test, body), outside = closed(befores, [goes_on], afters)
    return replace(op, test=test, body=body)([*firsts, *outside])


@batches(Cond)
def _cond(batch: Batch, op: Cond) -> Sequence[Value]:
    (predicate, *operands), since = batch.inputs, next_serial()
    if not batch.is_mapped[0]:
        pairs = [*zip(*(replayed(branch, operands, batch.size) for branch in op.subgraphs), strict=True)]
        return branched(predicate, [like_each(a, b) for a, b in pairs], [like_each(b, a) for a, b in pairs], since)
    pairs = [*zip(_if_taken(batch, op.if_true, predicate), _if_taken(batch, op.if_false, ~predicate), strict=True)]
    return [where(by_member(predicate, y), *pair) for pair, y in zip(pairs, batch.node.outputs, strict=True)]


def _if_taken(batch: Batch, branch: Subgraph, takes: Value) -> Sequence[Value]:
    """The branch's results, which count for the members that take it. If none does, it doesn't run."""
    is_taken, since = reductions.any(takes), next_serial()
    results = replayed(branch, _with_stand_ins(branch, batch.inputs[1:], takes), batch.size)
    return branched(is_taken, results, [*map(zeros_like, results)], since)


def _with_stand_ins(subgraph: Subgraph, inputs: Sequence[Value], runs: Value) -> list[Value]:
    """A member that shouldn't run the subgraph gets the inputs of one that does.

    With its own it might loop forever, or make a NaN that would reach the gradient of what the members share.
    """
    first = reductions.argmax(runs)
    return [
        where(by_member(runs, own), x, stop_gradient(x)[first]) if x.ndim > own.ndim else x
        for x, own in zip(inputs, subgraph.inputs, strict=True)
    ]


def _mapped_carries(body: Subgraph, count: int, is_mapped: Sequence[bool]) -> list[bool]:
    """A carry that begins as shared is mapped if some turn makes it so."""
    carries, others = [*is_mapped[:count]], is_mapped[count:]
    while True:
        after = [own or reached for own, reached in zip(carries, _reached(body, [*carries, *others]), strict=False)]
        if after == carries:
            return carries
        carries = after


def _reached(subgraph: Subgraph, is_mapped: Sequence[bool]) -> list[bool]:
    """Which results depend on a mapped input."""
    found = depending_on((x for x, own in zip(subgraph.inputs, is_mapped, strict=True) if own), subgraph.nodes)
    return [y in found for y in subgraph.results]
