"""Keeping what programs read, in order to repeat their runs on numpy if a result turns out not to be finite."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np

from veles_lite.array import Array, Values
from veles_lite.compiler.graph import Graph
from veles_lite.ops.graph import Node, Value
from veles_lite.ops.leaves import Load, Store
from veles_lite.ops.printing import muted
from veles_lite.transforms.cache import INSPECTOR
from veles_lite.transforms.nans.sources import Source, noting_sources
from veles_lite.transforms.nans.taints import CLEAN, Fault, Tainted, TaintInterpreter
from veles_lite.transforms.tracing import Trace

Recorded = TypeVar("Recorded")


@dataclass(frozen=True, eq=False)
class _Program:
    graph: Graph
    sources: dict[Node, Source]

    def nodes(self, region: int) -> list[Node]:
        return [node for node in self.graph.nodes if node.scope.region == region]


@dataclass(frozen=True)
class _Run:
    """One region of a program has run on these values."""

    program: _Program
    region: int
    loaded: dict[Array, Values]


@dataclass(frozen=True)
class Findings:
    """What numpy makes of the same runs."""

    faults: list[Fault]
    taints: dict[Array, Values | None]
    """Of what was last stored in each array."""

    def faults_in(self, array: Array) -> list[Fault]:
        """Those that have reached it, from the first on."""
        taints = self.taints.get(array)
        return [] if taints is None else [self.faults[number] for number in np.unique(taints) if number != CLEAN]


class Inspector:
    """It sees the runs of the programs that were traced while one was active."""

    def __init__(self) -> None:
        self._runs: list[_Run] = []

    @contextmanager
    def active(self) -> Iterator[None]:
        token = INSPECTOR.set(self)
        try:
            yield
        finally:
            INSPECTOR.reset(token)

    def record(self, function: Callable[[Trace], Recorded], trace: Trace) -> Recorded:
        """Traces the function, for a program that reports its runs."""
        with noting_sources(trace, inspect.currentframe()) as sources:
            recorded = function(trace)
        program = _Program(trace.finish(), sources)
        for region in {node.scope.region for node in program.graph.nodes}:
            arrays = {node.op.array for node in program.nodes(region) if isinstance(node.op, Load)}
            trace.checked_on_the_host |= arrays
            trace.hooks.setdefault(region, []).append((None, partial(_report_a_run, program, region, arrays)))
        return recorded

    def note(self, run: _Run) -> None:
        self._runs.append(run)

    def forget(self) -> None:
        self._runs.clear()

    @property
    def stored_arrays(self) -> list[Array]:
        nodes = (node for run in self._runs for node in run.program.nodes(run.region))
        return [*dict.fromkeys(node.op.array for node in nodes if isinstance(node.op, Store))]

    @property
    def first_values(self) -> dict[Array, Values]:
        """What each array held when a run first read it."""
        return {array: values for run in reversed(self._runs) for array, values in run.loaded.items()}

    def repeat(self) -> Findings:
        """Among ranks all must call it, since a graph may hold sums over them."""
        interpreter, stored = TaintInterpreter(), dict[Array, Values | None]()
        states: dict[_Program, tuple[dict[Value, Tainted], Counter[Value]]] = {}
        for run in self._runs:
            program, nodes = run.program, run.program.nodes(run.region)
            if not run.region or program not in states:
                states[program] = {}, Counter(value for node in program.graph.nodes for value in node.inputs)
            known, uses = states[program]
            interpreter.sources = program.sources
            for node in nodes:
                if isinstance(op := node.op, Load):
                    known[node.outputs[0]] = interpreter.loaded(node, run.loaded[op.array], stored.get(op.array))
            with muted():
                interpreter.run((node for node in nodes if node.outputs), known, uses)
            stored |= {node.op.array: known[node.inputs[0]].taints for node in nodes if isinstance(node.op, Store)}
        return Findings(interpreter.faults, stored)


def _report_a_run(program: _Program, region: int, arrays: Collection[Array]) -> None:
    if (inspector := INSPECTOR.get()) is not None:
        inspector.note(_Run(program, region, {array: array.peek() for array in arrays}))
