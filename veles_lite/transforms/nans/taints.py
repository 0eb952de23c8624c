"""Interpreting a graph while each entry that isn't finite carries the number of the fault that it comes from.

A NaN that nothing selects, as in padding or on the other side of a `where`, thus never reaches a result.
"""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from veles_lite.array import Array, Values
from veles_lite.ops.control.branches import Cond
from veles_lite.ops.control.nesting import Control
from veles_lite.ops.control.repeating import While
from veles_lite.ops.control.scanning import Scan
from veles_lite.ops.elementwise import Elementwise
from veles_lite.ops.graph import INT, Node, Value, ancestors
from veles_lite.ops.leaves import Load
from veles_lite.ops.subgraph import Subgraph
from veles_lite.ops.views import View
from veles_lite.transforms.nans.sources import Source

CLEAN = np.iinfo(np.int32).max
"""The taint of a finite entry. Faults are numbered in order, so the least of several taints is the first fault."""


class Tainted(NamedTuple):
    values: Values
    taints: Values | None = None
    """None if all values are finite."""


@dataclass(eq=False)
class Fault:
    """A node has made a NaN or an infinity, or let one into a gradient."""

    node: Node
    source: Source
    number: float
    """What it made."""
    operands: tuple[float, ...]
    """Those of an elementwise node's first bad entry. Of any other node, each float operand's largest entry."""
    row: int
    """Of its first bad entry."""
    steps: tuple[int, ...]
    """Of the loops around it, from the outermost in."""
    moment: int
    """How many nodes were computed before it."""
    cause: Fault | None = None
    """What made the infinity that it turned into NaN, or the value that it let into a gradient."""
    hidden_by: Source | None = None
    """The `where` that drops the value, if this is a gradient of its untaken side."""

    @property
    def array(self) -> Array | None:
        return self.node.op.array if isinstance(self.node.op, Load) else None

    @property
    def root(self) -> Fault:
        return self if self.cause is None else self.cause.root

    @property
    def is_a_mask(self) -> bool:
        """An infinity that was given as one is meant to be there."""
        return not self.node.inputs and not np.isnan(self.number)


class TaintInterpreter:
    """Floats are computed in their own types, so that they overflow as they did on the device."""

    def __init__(self) -> None:
        self.faults: list[Fault] = []
        self.sources: dict[Node, Source] = {}
        self._steps: tuple[int, ...] = ()
        self._moment = 0

    def run(self, nodes: Iterable[Node], known: dict[Value, Tainted], uses: Counter[Value]) -> None:
        """Adds the nodes' outputs to `known`, and drops each value after the last of its `uses`."""
        for node in nodes:
            if not isinstance(node.op, Load):
                with np.errstate(all="ignore"):
                    outputs = self._outputs(node, [known[value] for value in node.inputs])
                known.update(zip(node.outputs, outputs, strict=True))
            for value in node.inputs:
                uses[value] -= 1
                if not uses[value]:
                    del known[value]

    def loaded(self, node: Node, values: Values, taints: Values | None) -> Tainted:
        """`taints` are those that were stored in the array. A device may spread a NaN further than numpy does."""
        values = self._typed(node.outputs[0], values)
        if (bad := _bad(values)) is None:
            return Tainted(values)
        if taints is None or taints.size != values.size:
            return self._blamed(node, [], values, np.full(values.shape, CLEAN), bad)
        taints = taints.reshape(values.shape)
        return Tainted(values, np.where(bad, np.where(taints == CLEAN, taints.min(), taints), CLEAN))

    def _outputs(self, node: Node, inputs: list[Tainted]) -> Sequence[Tainted]:
        self._moment += 1
        if isinstance(node.op, Control):
            return self._control(node.op, inputs)
        results = self._computed(node, [x.values for x in inputs])
        if all(_bad(values) is None for values in results):
            return [*map(Tainted, results)]
        if isinstance(node.op, View):
            return [Tainted(results[0], np.reshape(node.op.compute(node, _taints(inputs[0])), results[0].shape))]
        if isinstance(node.op, Elementwise) and node.op.name == "where":
            return [Tainted(results[0], np.where(inputs[0].values, *map(_taints, inputs[1:])))]
        if isinstance(node.op, Elementwise):
            found = [_reached_by_entry(inputs, results[0])]
        else:
            found = self._reached_by_trial(node, inputs, results)
        return [
            Tainted(values) if (bad := _bad(values)) is None else self._blamed(node, inputs, values, reached, bad)
            for values, reached in zip(results, found, strict=True)
        ]

    def _control(self, op: Control, inputs: list[Tainted]) -> list[Tainted]:
        if isinstance(op, Cond):
            return self._subgraph(op.if_true if inputs[0].values else op.if_false, inputs[1:])
        if isinstance(op, Scan):
            return self._scan(op, inputs)
        assert isinstance(op, While)
        carries, captured = inputs[: op.carries], inputs[op.carries :]
        for turn in itertools.count():
            if turn == op.most or not self._subgraph(op.test, [*carries, *captured], turn)[0].values:
                break
            carries = self._subgraph(op.body, [*carries, *captured], turn)
        return carries

    def _scan(self, op: Scan, inputs: Sequence[Tainted]) -> list[Tainted]:
        (carries, xs, captured), rows = op.split(inputs), []
        # The last sequence of integers counts the user's steps. A scan over chunks of those has several in each turn.
        counts = next((x.values for x in reversed(xs) if x.values.dtype == INT), np.arange(op.length))
        order = slice(None, None, -1 if op.reverse else 1)
        for turn in range(op.length)[order]:
            entries = [Tainted(x.values[turn, ...], None if x.taints is None else x.taints[turn, ...]) for x in xs]
            step = int(counts[turn]) if counts.ndim == 1 else None
            results = self._subgraph(op.body, [*carries, *entries, *captured], step)
            carries = results[: op.carries]
            rows.append(results[op.carries :])
        return [*carries, *map(_stacked, zip(*rows[order], strict=True))]

    def _subgraph(self, subgraph: Subgraph, inputs: Sequence[Tainted], step: int | None = None) -> list[Tainted]:
        known, outer = dict(zip(subgraph.inputs, inputs, strict=True)), self._steps
        nodes = ancestors((y.node for y in subgraph.results if y not in known), known.__contains__)
        self._steps = outer if step is None else (*outer, step)
        self.run(nodes, known, Counter([*subgraph.results, *(value for node in nodes for value in node.inputs)]))
        self._steps = outer
        return [known[value] for value in subgraph.results]

    def _computed(self, node: Node, inputs: Sequence[Values]) -> list[Values]:
        results = node.op.compute(node.unmarked(), *inputs)
        return [*map(self._typed, node.outputs, results if isinstance(results, tuple) else [results])]

    def _typed(self, value: Value, values: Values) -> Values:
        return np.asarray(values).astype(value.dtype).reshape(value.padded_shape)

    def _reached_by_trial(self, node: Node, inputs: Sequence[Tainted], results: Sequence[Values]) -> list[Values]:
        """For each entry of each result, the fault that alone would spoil it. NaNs come before infinities."""
        numbers = {int(number) for x in inputs if x.taints is not None for number in np.unique(x.taints)} - {CLEAN}
        order = sorted(numbers, key=lambda number: (not np.isnan(self.faults[number].number), number))
        if not order or not node.op.PURE:  # a sum among ranks can't be repeated
            return [np.full(values.shape, order[0] if order else CLEAN) for values in results]

        def spoilt_by(number: int) -> list[Values]:
            kept = [x.values if x.taints is None else _with_only(x, number) for x in inputs]
            return [~np.isfinite(values) for values in self._computed(node, kept)]

        found = [np.full(values.shape, CLEAN) for values in results]
        open_entries = [~np.isfinite(values) & ~own for values, own in zip(results, spoilt_by(CLEAN), strict=True)]
        for number in order:
            if not any(entries.any() for entries in open_entries):
                break
            for place, spoilt in enumerate(spoilt_by(number)):
                found[place] = np.where(open_entries[place] & spoilt, number, found[place])
                open_entries[place] = open_entries[place] & ~spoilt
        return found

    def _blamed(self, node: Node, inputs: Sequence[Tainted], values: Values, reached: Values, bad: Values) -> Tainted:
        """`reached` has the fault that has come to each entry. The node is at fault unless it passes that on."""
        source, taints = self.sources.get(node, Source(type(node.op).__name__)), np.full(values.shape, CLEAN, np.int32)
        for number in np.unique(reached[bad]):
            cause = None if number == CLEAN else self.faults[number]
            for is_nan in (True, False):
                entries = bad & (reached == number) & (np.isnan(values) == is_nan)
                if not entries.any():
                    continue
                if cause is not None and _passes_on(cause, source, is_nan):
                    taints[entries] = number
                else:
                    taints[entries] = len(self.faults)
                    self.faults.append(self._fault(node, source, inputs, values, entries, cause))
                if is_nan and source.is_gradient and isinstance(node.op, Elementwise):
                    self._note_a_dropping_where(self.faults[taints[entries][0]], node, inputs, entries)
        return Tainted(values, taints)

    def _fault(
        self,
        node: Node,
        source: Source,
        inputs: Sequence[Tainted],
        values: Values,
        entries: Values,
        cause: Fault | None,
    ) -> Fault:
        first = np.unravel_index(np.argmax(entries), entries.shape)
        if isinstance(node.op, Elementwise):
            operands = [x.values[first] for x in inputs]
        else:
            floats = (x.values for x in inputs if x.values.dtype.kind in "fc")
            operands = [np.abs(own[np.isfinite(own)]).max(initial=0) for own in floats]
        number, row = values[first].item(), int(first[0]) if first else 0
        numbers = tuple((np.asarray(x) * 1.0).item() for x in operands)
        return Fault(node, source, number, numbers, row, self._steps, self._moment, cause)

    def _note_a_dropping_where(self, fault: Fault, node: Node, inputs: Sequence[Tainted], bad: Values) -> None:
        """On the untaken side of a `where` the gradient is zero, which doesn't cancel NaN or an infinity."""
        for value, x in zip(node.inputs, inputs, strict=True):
            if fault.hidden_by is None and not x.values[bad].any():
                fault.hidden_by = _selecting_where(value.node, self.sources)


def _bad(values: Values) -> Values | None:
    bad = np.asarray(~np.isfinite(values)) if values.dtype.kind in "fc" else None
    return bad if bad is not None and bad.any() else None


def _taints(x: Tainted) -> Values:
    return np.full(x.values.shape, CLEAN, np.int32) if x.taints is None else x.taints


def _stacked(rows: Sequence[Tainted]) -> Tainted:
    is_finite = all(row.taints is None for row in rows)
    return Tainted(np.stack([row.values for row in rows]), None if is_finite else np.stack([*map(_taints, rows)]))


def _with_only(x: Tainted, number: int) -> Values:
    """With a plain number in place of what other faults have made."""
    return np.where((x.taints == number) | (x.taints == CLEAN), x.values, 1).astype(x.values.dtype)


def _reached_by_entry(inputs: Sequence[Tainted], result: Values) -> Values:
    clean = np.full(result.shape, CLEAN)
    by_nan = functools.reduce(np.minimum, (np.where(np.isnan(x.values), _taints(x), CLEAN) for x in inputs), clean)
    return np.where(by_nan == CLEAN, functools.reduce(np.minimum, map(_taints, inputs), clean), by_nan)


def _passes_on(cause: Fault, source: Source, is_nan: bool) -> bool:
    enters_a_gradient = source.is_gradient and not cause.source.is_gradient
    return not enters_a_gradient and (np.isnan(cause.number) or not is_nan)


def _selecting_where(node: Node, sources: Mapping[Node, Source]) -> Source | None:
    """The nearest `where` whose gradient comes to this node entry by entry."""
    waiting, seen = [node], {node}
    for node in waiting:
        source = sources.get(node)
        if source is not None and source.is_gradient and isinstance(node.op, Elementwise | View):
            if source.operation == "where":
                return source
            waiting += (value.node for value in node.inputs if value.node not in seen)
            seen.update(value.node for value in node.inputs)
    return None
