"""Tracing a function of a batch at a few sizes, and compiling it if one graph serves them all.

The graph is the trace with the markers. It must keep the samples apart, and equal the traces of the fewest and the most
samples and steps. So `x[:, :100]` and `len(x) // 2` are found out. `if len(x) == 100` is left to the caller.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import numpy as np

from veles_lite import limits
from veles_lite.array import Array
from veles_lite.compiler.free_planning import free_plan
from veles_lite.compiler.options import Options
from veles_lite.devices.cpu.device import CPUDevice
from veles_lite.errors import VelesError
from veles_lite.kernels.free_program import FreeProgram
from veles_lite.kernels.free_sizes import NotFreeError, is_free, size_at
from veles_lite.ops.cost import require_affordable
from veles_lite.ops.graph import Value, ancestors
from veles_lite.ops.leaves import Constant, Load
from veles_lite.ops.sequences import as_sequences
from veles_lite.ops.sizes import time_of
from veles_lite.ops.steps import Lengths
from veles_lite.transforms.batch_size import traced_at
from veles_lite.transforms.free_function import Form, FreeFunction, Results
from veles_lite.transforms.guards import Guards
from veles_lite.transforms.independence import each_sample_is_apart
from veles_lite.transforms.other_sizes import MarkedGraph, require_free_operations
from veles_lite.transforms.tracing import Trace, untraced

# With fewer, an axis could broadcast or be squeezed away.
_FEW_ROWS = _FEW_STEPS = 2
_MANY_ROWS, _MANY_SEQUENCES = (4096, 512, 64, 16), 128
_MOST_VALUES = 2**24
_BATCH_MARKERS = 23, 29, 31, 37, 41, 43, 47, 53
_TIME_MARKERS = 61, 59, 67, 71, 73, 19, 17, 13, 11, 7


@dataclass(frozen=True)
class _Trial:
    trace: Trace
    arrays: list[Array]
    inputs: list[Value]
    results: Results

    @property
    def outputs(self) -> list[Value]:
        return [*self.results.rows, *self.results.totals]


class Trials:
    """The traces of one function. All share their guards."""

    def __init__(
        self, function: Callable[[list[Value]], Results], forms: Sequence[Form], options: Options, weights: int | None
    ) -> None:
        self._function, self._forms, self._options, self._weight_count = function, forms, options, weights
        self._guards = Guards()
        self._time = (_FEW_STEPS,) if any(None in form.shape for form in forms) else ()
        self._at = functools.cache(self._traced)

    def compiled(self, device: CPUDevice, longest: Sequence[int]) -> FreeFunction:
        fewest = _FEW_ROWS, *self._time
        nodes = ancestors(y.node for y in self._at(fewest).outputs)
        require_free_operations(nodes)
        fixed = {size for node in nodes for y in node.outputs for size in y.padded_shape}
        per_row = max(
            (y.padded_size // _FEW_ROWS for n in nodes for y in n.outputs if y.padded_shape[:1] == (_FEW_ROWS,)),
            default=1,
        )
        rows = next((rows for rows in _MANY_ROWS if rows * per_row <= _MOST_VALUES), _MANY_ROWS[-1])
        failure: VelesError = NotFreeError("it has no length to go up to.")
        for most in [(_MANY_SEQUENCES, steps) for steps in longest] if self._time else [(rows,)]:
            try:
                markers = _markers(fixed, most)
                marked = self._marked(markers, fewest, most)
                break
            except VelesError as error:
                failure = error
        else:
            raise failure
        least = 1 if self._holds(marked, (1, *self._time)) else 2, *self._time
        return self._planned(device, self._at(markers), marked, least, most)

    def compiled_for(self, device: CPUDevice, rows: int) -> FreeFunction:
        """With no size free."""
        trial = self._at((rows,))
        return self._planned(device, trial, MarkedGraph(trial.inputs, trial.outputs, ()), (), ())

    def _planned(
        self, device: CPUDevice, trial: _Trial, marked: MarkedGraph, least: tuple[int, ...], most: tuple[int, ...]
    ) -> FreeFunction:
        outputs = [Array.zeros(y.padded_shape, y.dtype) for y in trial.outputs]
        with trial.trace.at():
            for array, y in zip(outputs, trial.outputs, strict=True):
                trial.trace.store(array, y)
        graph, options = trial.trace.finish(), replace(self._options, free=marked.markers)
        with untraced(), limits.bounded(None):
            plan, constants = free_plan(marked.freed(graph), options, trial.arrays, outputs, least, most)
        program = FreeProgram(device, plan, [device.kernel(*source) for source in plan.sources])
        return FreeFunction(program, trial.results.notes, self._guards, constants)

    def _marked(self, markers: tuple[int, ...], fewest: tuple[int, ...], most: tuple[int, ...]) -> MarkedGraph:
        """The longest trace comes last, since its constants take real memory."""
        trial = self._at(markers)
        if not each_sample_is_apart(trial.inputs, trial.results.rows, markers[0]):
            raise NotFreeError("its samples may affect each other.")
        marked = MarkedGraph(trial.inputs, trial.outputs, markers)
        self._confirm(marked, fewest)
        if trial.results.check is not None:
            trial.results.check(markers, most)
        constants = (node for node in ancestors(y.node for y in trial.outputs) if isinstance(node.op, Constant))
        sizes = (node.outputs[0].padded_size for node in constants if is_free(node.outputs[0].padded_size, markers))
        if any(size_at(size, markers, most) > _MOST_VALUES for size in sizes):
            raise NotFreeError("a constant grows too large.")
        self._confirm(marked, most)
        return marked

    def _confirm(self, marked: MarkedGraph, sizes: tuple[int, ...]) -> None:
        other = self._at(sizes)
        if other.results.notes != self._at((_FEW_ROWS, *self._time)).results.notes:
            raise NotFreeError("its results depend on a size.")
        marked.confirm(other.inputs, other.outputs, sizes)

    def _holds(self, marked: MarkedGraph, sizes: tuple[int, ...]) -> bool:
        try:
            self._confirm(marked, sizes)
        except VelesError:
            return False
        return True

    def _traced(self, sizes: tuple[int, ...]) -> _Trial:
        rows, *time = sizes
        shapes = [(rows, *(time[0] if size is None else size for size in form.shape)) for form in self._forms]
        arrays = [Array.zeros(shape, form.dtype) for shape, form in zip(shapes, self._forms, strict=True)]
        lengths = {place: Lengths(rows) for place, form in enumerate(self._forms) if form.has_lengths}
        trace = Trace(self._options, self._guards)
        with self._within_limits(shapes), self._guards.recording(trace), trace.at():
            inputs = [trace.load(array) for array in (*arrays, *lengths.values())]
            given = inputs[: len(arrays)]
            for place, own in lengths.items():
                given[place] = as_sequences(given[place], own)
            results = traced_at(rows, lambda _: self._function(given))
            trial = _Trial(trace, [*arrays, *lengths.values()], inputs, results)
            nodes = ancestors(y.node for y in trial.outputs)
            require_affordable(nodes)
        loads = {node for node in nodes if isinstance(node.op, Load)}
        if trace.hooks or trace.has_stores or loads - {x.node for x in inputs}:
            raise NotFreeError("it has a state, or something for the host to check.")
        if not all(map(_keeps_its_lengths, results.rows)):
            raise NotFreeError("it gives sequences of other lengths.")
        return trial

    def _within_limits(self, shapes: Sequence[Sequence[int]]) -> AbstractContextManager[None]:
        count = self._weight_count
        return limits.bounded(None if count is None else count + sum(map(math.prod, shapes)))


def _keeps_its_lengths(y: Value) -> bool:
    steps = time_of(y.shape)
    if steps is None or steps.lengths is None:
        return True
    return isinstance(steps.lengths, Lengths) and np.array_equal(steps.table, np.arange(steps.extent + 1))


def _markers(fixed: set[int], most: Sequence[int]) -> tuple[int, ...]:
    """The time's must be a length that the function takes."""
    choices = [_BATCH_MARKERS, *([prime for prime in _TIME_MARKERS if prime < steps] for steps in most[1:])]
    usable = [[prime for prime in primes if all(size % prime for size in (*fixed, *most))] for primes in choices]
    if not all(usable):
        raise NotFreeError("its own sizes leave no marker.")
    return tuple(primes[0] for primes in usable)
