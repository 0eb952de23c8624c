"""Layers compiled for one shape, apart from any workflow: for prediction, and for calls."""

from __future__ import annotations

from collections.abc import Callable, Collection, MutableMapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from veles_lite.array import Array, Shape, Values, as_numbers
from veles_lite.compiler.executable import Executable, Options
from veles_lite.compiler.gradients import gradients
from veles_lite.compiler.memory import Arena
from veles_lite.compiler.tracing import Trace
from veles_lite.devices.device import Device
from veles_lite.errors import BadFormatError, GraphError, blame
from veles_lite.flow.gates import Bool
from veles_lite.locks import Lock
from veles_lite.ops.creation import zeros
from veles_lite.ops.graph import FLOAT, Scope, Value
from veles_lite.ops.masks import masked
from veles_lite.ops.reductions import mean
from veles_lite.ops.sizes import Lengths, Steps
from veles_lite.selection import with_fallback
from veles_lite.units.batches.calls import fitting_gradient
from veles_lite.units.batches.sequences import Sequences
from veles_lite.units.batches.tensor import Live, Offsets, Tensor
from veles_lite.units.layers.tracer import Tracer, precision_for

Apply = Callable[[Value], Value]


@dataclass(frozen=True)
class Mode:
    """See `Tracer`. With `weights` a function only predicts, and otherwise it has a backward pass."""

    training: bool = False
    carry: bool | None = None
    weights: Collection[Array] | None = None
    stand_ins: MutableMapping[Array, Array] = field(default_factory=dict)


class Function:
    """It takes any batch up to its `shape`. Threads take turns at it."""

    def __init__(self, apply: Apply, shape: Shape, ragged: bool, options: Options, mode: Mode) -> None:
        self.lock, self._live, self._mode = Lock(), Live(training=Bool()), mode
        self._batch, self._output, self._precision = Tensor(), Tensor(), options.precision
        self._batch.allocate(shape, options.precision)
        self._batch.steps = Steps(shape[1], Lengths(shape[0])) if ragged else None
        trace, on_host = Trace(), options.device.backend == "numpy"
        tracer = Tracer(trace, options.device, options.precision, mode.training, None, options.constants)
        tracer.weights, tracer.stand_ins, tracer.carry = mode.weights or (), mode.stand_ins, mode.carry
        with trace.at(Scope(on_host=on_host)), tracer.active():
            y = apply(tracer.load(self._batch, self._live))
            self._output.allocate(y.shape, options.precision if y.dtype == FLOAT else y.dtype)
            self._steps = y.shape[1] if y.ndim > 1 and isinstance(y.shape[1], Steps) else None
            trace.store(self._output, y)
            if mode.weights is None:
                _keep_offsets(tracer)
        self._sources = [] if mode.weights is not None else [*tracer.sources]
        with trace.at(Scope(None, 1, 1, on_host)):
            if self._sources and y.dtype == FLOAT:
                seeds = [(y, masked(trace.load(self._output.gradient, y.type)))]
                seeds += [(mean(loss), zeros(()) + 1) for loss in tracer.losses]
                terms = gradients(seeds, [*tracer.sources.values()])
                for array, term in zip(self._sources, terms, strict=True):
                    assert isinstance(array, Tensor)
                    trace.store(array.gradient, zeros(array.shape) if term is None else term)
        self._hooks, self.executable = trace.hooks.get(0, []), Executable(trace.finish(), options)
        self.executable.bind([[0]], Arena() if mode.weights is not None and options.fuse else None)

    def __call__(self, x: Values, lengths: Values | None) -> Values | Sequences:
        """The results are read-only."""
        batch, steps = self._batch, self._batch.steps
        missing = [(0, room - used) for room, used in zip(batch.shape, x.shape, strict=True)]
        with self.lock:
            batch.write(x if x.shape == batch.shape else np.pad(x, missing))
            if steps is not None and steps.lengths is not None:
                lengths = np.full(len(x), x.shape[1]) if lengths is None else lengths
                steps.lengths.expect(lengths)
                steps.lengths.write(np.pad(lengths, missing[0]))
            self._live.set(len(x), self._mode.training)
            for owner, hook in self._hooks:
                with blame(owner):
                    hook()
            self._run(0)
            results = self._output.read()[: len(x)]
        if self._steps is None or lengths is None:
            return results
        return Sequences(results[:, : self._steps.table[x.shape[1]]], self._steps.table[lengths])

    def backward(self, dy: ArrayLike) -> Values:
        with self.lock:
            values = fitting_gradient(dy, self._output.shape)
            for tensor in (array for array in (self._output, *self._sources) if isinstance(array, Tensor)):
                tensor.gradient.allocate(tensor.shape, tensor.dtype)
            self._output.gradient.write(values)
            self._run(1)
            return self._batch.gradient.read().copy()

    def _run(self, position: int) -> None:
        for step in self.executable.steps(position):
            step.run()


class FunctionCalls:
    """Calls on numpy values. It compiles again only when a shape, a mode, a setting or the device has changed."""

    def __init__(self) -> None:
        self.device: Device | None = None
        """The last one used."""
        self._function: Function | None = None
        self._setup: object = None
        self._stand_ins: dict[Array, Array] = {}

    def forward(
        self,
        apply: Apply,
        settings: Callable[[], object],
        x: ArrayLike,
        device: Device,
        training: bool,
        carry: bool | None,
    ) -> Values:
        values, ragged = as_numbers(x, "The input"), isinstance(x, Sequences)
        if not values.shape or not values.size:
            raise BadFormatError("its input holds no samples.")
        precision, mode = precision_for(device, values), Mode(training, carry, None, self._stand_ins)

        def build(device: Device) -> None:
            self._function = Function(apply, values.shape, ragged, Options(device, precision=precision), mode)

        setup = device, values.shape, precision, ragged, training, carry
        if (setup, settings()) != self._setup:
            self._setup = self._function = None
            with_fallback(device, build)
            self._setup, self.device = (setup, settings()), device  # tracing may have made weights
        assert self._function is not None
        return np.array(self._function(values, x.lengths if isinstance(x, Sequences) else None))

    def backward(self, dy: ArrayLike) -> Values:
        if self._function is None:
            raise GraphError("call it on a batch before backward.")
        return self._function.backward(dy)


def _keep_offsets(tracer: Tracer) -> None:
    """A pool that is called by itself may be followed by a call of its Depooling."""
    for array, value in tracer.published.items() if len(tracer.published) == 1 else ():
        if isinstance(array, Offsets):
            array.last_call = array.last_call or Offsets(owner=array.owner)
            array.last_call.take(value)
            tracer.trace.store(array.last_call, value)
