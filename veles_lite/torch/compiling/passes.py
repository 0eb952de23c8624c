"""A forward pass and its backward pass, traced and compiled as one graph, as a workflow's are."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Collection, Sequence
from weakref import WeakValueDictionary

import numpy as np

from veles_lite.array import Array
from veles_lite.compiler.memory import Arena
from veles_lite.compiler.options import Options
from veles_lite.compiler.precision import Precision, default_float
from veles_lite.devices.device import Device
from veles_lite.locks import Lock
from veles_lite.ops.differentiation import Sums, gradients
from veles_lite.ops.elementwise import mix_bits, where
from veles_lite.ops.graph import INT, Value
from veles_lite.ops.leaves import as_value, constant
from veles_lite.ops.views import named
from veles_lite.torch.compiling.layouts import ONE_INT, Layout
from veles_lite.torch.compiling.spares import Spares
from veles_lite.torch.operators.requirements import Requirement, first_failure
from veles_lite.torch.replay import Graph, replay
from veles_lite.transforms.cache import Cache
from veles_lite.transforms.tracing import Reader, Trace

FORWARD, BACKWARD = 0, 1


class Workspace:
    """The memory that all programs on a device share. Passes take turns at it."""

    def __init__(self) -> None:
        self.lock, self.arena = Lock(), Arena()
        self.spares: dict[object, Spares] = {}


_WORKSPACES = WeakValueDictionary[Device, Workspace]()


class Passes:
    """The arrays at the ends of both passes, and the steps between them."""

    def __init__(
        self,
        graph: Graph,
        inputs: Sequence[Layout],
        outputs: Sequence[Layout],
        differentiated: Collection[int],
        differentiable: Sequence[int],
    ) -> None:
        """`differentiated` are the places of the inputs that need a gradient, and `differentiable` those of outputs."""
        self._graph, self._differentiated, self._result_layouts = graph, differentiated, outputs
        self.input_layouts, self.differentiable = inputs, differentiable

    def compile(self, device: Device, precision: Precision) -> None:
        options = Options(device, dtype=default_float(precision, device), precision=precision)
        executable = Cache[None]("torch.compile").compile(None, options, self._record).executable
        self.device, self.workspace = device, _WORKSPACES.setdefault(device, Workspace())
        with self.workspace.lock:
            executable.bind([[FORWARD], [BACKWARD]], self.workspace.arena, lasting=True)
        self.steps = executable.steps(FORWARD), executable.steps(BACKWARD)
        later, array_of = [group for group in executable.groups if group.scope.position], executable.placement.array
        read = dict.fromkeys(array_of(value) for group in later for value in group.inputs)
        made = {array_of(value) for group in later for value in group.results}
        self.saved = [place for place, array in enumerate(self.inputs) if array in read]
        """The places of the inputs that the backward pass reads."""
        given = {*self.inputs, *self.seeds, *made}
        self.residuals = [array for array in read if array not in given and not array.is_constant]
        """What the forward pass leaves for the backward pass. Outputs may be among them."""

    def _record(self, trace: Trace) -> None:
        self.inputs = [layout.new_array() for layout in self.input_layouts]
        """If it draws random values, their key follows the graph's own."""
        key, streams, required = ONE_INT.new_array(), itertools.count(), list[Requirement]()
        # As arrays, so that the draws of all layers share their kernels.
        trace.reader = Reader(trace, lambda: mix_bits(trace.load(key), constant(np.array([next(streams)], INT))))
        with trace.at():
            loaded = [*map(trace.load, self.inputs)]
            variables = {place: named(loaded[place], "variable") for place in self._differentiated}
            given = (variables.get(place, value) for place, value in enumerate(loaded))
            results = replay(self._graph, [*map(Layout.from_memory, self.input_layouts, given)], required)
            results = [*map(Layout.to_memory, self._result_layouts, map(as_value, results))]
            self.complaints = [requirement.complaint for requirement in required]
            """If there are any, a last output has the number of the first that applies, from 1, or else 0."""
            self.output_layouts = [*self._result_layouts]
            if required:
                results.append(first_failure(required))
                self.output_layouts.append(ONE_INT)
            self.outputs = [layout.new_array() for layout in self.output_layouts]
            for array, result in zip(self.outputs, results, strict=True):
                trace.store(array, result)
        self.draws = next(streams) > 0
        if self.draws:
            self.inputs.append(key)
        with trace.at(position=BACKWARD, region=BACKWARD):
            self._record_backward(trace, variables, [results[place] for place in self.differentiable])

    def _record_backward(self, trace: Trace, variables: dict[int, Value], results: Sequence[Value]) -> None:
        self.seeds = [self.output_layouts[place].new_array() for place in self.differentiable]
        """The outputs' gradients. If there are several, an array that says which of them are given comes last."""
        is_given = Array.zeros([max(1, len(results))], np.bool_)
        sums = _GatedSums(trace.load(is_given))
        for number, (result, seed) in enumerate(zip(results, self.seeds, strict=True)):
            sums.outputs = frozenset([number])
            sums.add(result, trace.load(seed))
        if len(results) > 1:
            self.seeds.append(is_given)
        self.gradients: dict[int, Array] = {}
        self.reached_from: dict[int, frozenset[int]] = {}
        """For each input with a gradient, the seeds that it follows from."""
        for (place, variable), term in zip(variables.items(), gradients((), [*variables.values()], sums), strict=True):
            if term is not None:
                self.gradients[place], self.reached_from[place] = (
                    self.input_layouts[place].new_array(),
                    sums.of(variable),
                )
                trace.store(self.gradients[place], term)


class _GatedSums(Sums):
    """Only the backward call shows which outputs were used. The others get zeros, and 0 × ∞ must not spread from there.

    So where terms from different outputs meet, each counts only if one of its outputs `is_given`.
    """

    def __init__(self, is_given: Value) -> None:
        super().__init__()
        self._is_given = is_given
        self.outputs = frozenset[int]()
        """Those that the next terms follow from."""
        self._parts: dict[Value, dict[frozenset[int], Sums]] = {}

    def reached(self) -> list[Value]:
        return [*self._parts]

    def of(self, value: Value) -> frozenset[int]:
        return frozenset[int]().union(*self._parts.get(value, ()))

    def add(self, value: Value, term: Value) -> None:
        self._parts.setdefault(value, {}).setdefault(self.outputs, Sums()).add(value, term)

    def totals(self, values: Sequence[Value]) -> list[Value | None]:
        self.outputs = frozenset[int]().union(*map(self.of, values))
        return [self._total(value) if value in self._parts else None for value in values]

    def _total(self, value: Value) -> Value:
        terms = []
        for outputs, sums in self._parts[value].items():
            (term,) = sums.totals([value])
            assert term is not None
            if outputs != self.outputs:
                term = where(functools.reduce(operator.or_, (self._is_given[own] for own in sorted(outputs))), term, 0)
            terms.append(term)
        return functools.reduce(operator.add, terms)
