"""The bodies of a file's loops and branches, each traced once, as our `scan`, `while_loop` and `cond`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from veles_lite import ops
from veles_lite.onnx.file import Graph
from veles_lite.onnx.refusals import RefusalError
from veles_lite.onnx.running.calls import Call
from veles_lite.onnx.running.counting import affordable_turns
from veles_lite.onnx.running.tensors import Collected, Tensor, is_constant, reshaped
from veles_lite.ops.control.branches import branched
from veles_lite.ops.control.nesting import closed
from veles_lite.ops.dtypes import LONG
from veles_lite.ops.gathering import Gather
from veles_lite.ops.graph import FLOAT, Operand, Value, next_serial
from veles_lite.ops.interpreter import evaluate
from veles_lite.ops.subgraph import Subgraph, nodes_between, parameter


def branches(call: Call) -> Sequence[Value]:
    """The outputs of an `If`. What a branch requires counts only if it is taken."""
    predicate, since, results, checks = reshaped(call.value(0), ()), next_serial(), [], []
    for name in ("then_branch", "else_branch"):
        with call.walk.own_checks() as own:
            results.append([*map(call.walk.as_traced, call.walk.subgraph(call[name], [], call.scope))])
        checks.append([(ops.all(holds), complaint) for holds, complaint in own])
    if [y.type for y in results[0]] != [y.type for y in results[1]]:
        raise RefusalError("whose condition the data decides, and whose branches give different shapes")
    count, passes = len(results[0]), ops.asarray(True)
    results[0] += [holds for holds, _ in checks[0]] + [passes for _ in checks[1]]
    results[1] += [passes for _ in checks[0]] + [holds for holds, _ in checks[1]]
    outputs = branched(predicate, results[0], results[1], since)
    for holds, (_, complaint) in zip(outputs[count:], checks[0] + checks[1], strict=True):
        call.walk.require(holds, complaint)
    call.walk.has_compiled_bodies = True
    return outputs[:count]


def collects(call: Call, firsts: Sequence[Tensor], leading: int) -> bool:
    """Whether a loop has an output with an entry for each turn."""
    graph = call["body"]
    pairs = zip(graph.inputs[leading:], graph.outputs[1:], strict=False)
    return any(call.wanted[len(firsts) :]) or any(_appended(graph, *pair) for pair in pairs)


class Body:
    """One turn of a `Loop`, which has a `counter`, or of a `Scan`, which has the `entries` of its sequences.

    What the body requires is carried along, as a flag for each check.
    """

    def __init__(
        self, call: Call, firsts: Sequence[Tensor], *, counter: Value | None = None, entries: Sequence[Value] = ()
    ) -> None:
        self._call, self._given, self._counter, self._entries = call, firsts, counter, entries
        graph, walk = call["body"], call.walk
        leading, names = ([], graph.outputs) if counter is None else ([counter, np.array(True)], graph.outputs[1:])
        pairs = [*zip(graph.inputs[len(leading) :][: len(firsts)], names[: len(firsts)], strict=True)]

        # By the places of the node's outputs: the names of what is carried, and of what is stacked.
        stacked = {place: item for place, pair in enumerate(pairs) if (item := _appended(graph, *pair))}
        carried = {
            place: after
            for place, (before, after) in enumerate(pairs)
            if place not in stacked and _source(graph, after) != before
        }
        stacked |= {place: names[place] for place in range(len(firsts), len(names)) if call.wants(place)}
        self._carried, self._stacked = [*carried], [*stacked]

        self._firsts = [walk.as_traced(firsts[place]) for place in carried]
        befores = {place: parameter(*x.type) for place, x in zip(carried, self._firsts, strict=True)}
        inputs = [*leading, *(befores.get(place, first) for place, first in enumerate(firsts)), *entries]
        tests = graph.outputs[:1] if counter is not None and call[1] is not None else []
        with walk.own_checks() as checks:
            wanted = replace(graph, outputs=[*carried.values(), *stacked.values(), *tests])
            results = walk.subgraph(wanted, inputs, call.scope)
        goes_on = results.pop() if tests else np.array(True)
        self.always_goes_on = is_constant(goes_on) and bool(goes_on.item())
        self._goes_on, values = reshaped(walk.as_traced(goes_on), ()), [*map(walk.as_traced, results)]
        self._befores, self._afters, self._ys = [*befores.values()], values[: len(carried)], values[len(carried) :]
        if [x.type for x in self._befores] != [y.type for y in self._afters]:
            raise RefusalError("whose shapes change from step to step, and whose steps the data decides")

        self._complaints = [complaint for _, complaint in checks]
        for holds, _ in checks:
            self._firsts.append(ops.asarray(True))
            self._befores.append(held := parameter((), holds.dtype))
            self._afters.append(held & ops.all(holds))

    def scanned(self, sequences: Sequence[Value], turns: int) -> list[Tensor]:
        own, xs = self._entries, sequences
        if self._counter is not None:
            own, xs = [self._counter], [ops.arange(turns, dtype=LONG)]
        (turn,), captured = closed([*self._befores, *own], [*self._afters, *self._ys])
        lookups = {} if self._counter is None else _lookups(turn, self._counter, captured, turns)
        turn = Subgraph((*turn.inputs, *lookups), turn.results)

        def step(carries: list[Value], entries: tuple[list[Value], list[Value]]) -> tuple[list[Value], list[Value]]:
            results = turn.replay([*carries, *entries[0], *captured, *entries[1]])
            return results[: len(carries)], results[len(carries) :]

        return self._outputs(*ops.scan(step, self._firsts, (xs, [*lookups.values()]), length=turns))

    def repeated(self, begins: Value, most: Operand) -> list[Tensor]:
        assert self._counter is not None
        (turn,), captured = closed([self._counter, *self._befores], [self._counter + 1, self._goes_on, *self._afters])
        _, _, *lasts = ops.while_loop(
            lambda carry: carry[1] & (carry[0] < most),
            lambda carry: turn.replay([carry[0], *carry[2:], *captured]),
            [ops.zeros((), LONG), begins, *self._firsts],
        )
        return self._outputs(lasts, [])

    def turns_by_constants(self, most: int) -> int | None:
        """How many turns it takes, if its condition only counts, as in `while i < 10`."""
        assert self._counter is not None
        places: list[int] = []
        while True:
            inputs = self._counter, *(self._befores[place] for place in places)
            turn = Subgraph(inputs, (self._goes_on, *(self._afters[place] for place in places)))
            nodes = {*turn.nodes}
            if not (more := [place for place, x in enumerate(self._befores) if x.node in nodes]):
                break
            places += more
        firsts = [self._firsts[place] for place in places]
        if not affordable_turns(nodes_between((), firsts)):
            return None
        carries = evaluate(firsts)
        for count in range(affordable_turns(turn.nodes)):
            goes_on, *carries = turn.compute([np.array(count, LONG), *carries], FLOAT)
            if not goes_on or count + 1 == most:
                return count + 1
        return None

    def _outputs(self, lasts: Sequence[Value], stacks: Sequence[Value]) -> list[Tensor]:
        outputs = dict(enumerate(self._given)) | dict(zip(self._carried, lasts, strict=False))
        for place, stack in zip(self._stacked, stacks, strict=True):
            if (earlier := outputs.get(place)) is not None:
                self._call.fits([2**9, len(stack)])  # each tensor of a sequence is a node
            outputs[place] = stack if earlier is None else [*earlier, *stack] if len(earlier) else Collected(stack)
        for holds, complaint in zip(lasts[len(self._carried) :], self._complaints, strict=True):
            self._call.walk.require(holds, complaint)
        self._call.walk.has_compiled_bodies = True
        return [*map(outputs.get, range(len(self._call.wanted)))]


def _lookups(turn: Subgraph, counter: Value, captured: Sequence[Value], turns: int) -> dict[Value, Value]:
    """Each `x[:, i]` in the turn, with the sequence that it reads. As a lookup, its gradient would fill all of x."""
    found, outside = {}, dict(zip(reversed(turn.inputs), reversed(captured), strict=False))
    for node in turn.nodes:
        if isinstance(node.op, Gather) and node.inputs[1] is counter and node.inputs[0] in outside:
            entries = ops.moveaxis(outside[node.inputs[0]], node.op.axis, 0)
            if len(entries) >= turns:
                found[node.outputs[0]] = entries[:turns]
    return found


def _source(graph: Graph, name: str) -> str:
    while (node := graph.producers.get(name)) and node.kind == "Identity":
        name = node.inputs[0]
    return name


def _appended(graph: Graph, before: str, after: str) -> str | None:
    """The tensor that a turn appends to a carried sequence, if the body does nothing else with that."""
    node = graph.producers.get(after)
    if node is None or node.kind != "SequenceInsert" or node.inputs[0] != before or any(node.inputs[2:]):
        return None
    uses = [*graph.outputs, *(name for other in graph.nodes for name in other.reads)]
    return node.inputs[1] if uses.count(before) == uses.count(after) == 1 else None
