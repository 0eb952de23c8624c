"""Layers compiled for one shape, apart from any workflow: for prediction, and for calls."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from veles_lite.array import Array, Values, as_numbers
from veles_lite.compiler.executable import Executable, Options
from veles_lite.compiler.memory import Arena
from veles_lite.compiler.precision import Precision
from veles_lite.compiler.tracing import Trace
from veles_lite.devices.device import Device
from veles_lite.errors import BadFormatError, GraphError, blame
from veles_lite.flow.gates import Bool
from veles_lite.locks import Lock
from veles_lite.ops.creation import ones
from veles_lite.ops.graph import FLOAT, Scope
from veles_lite.ops.reductions import mean
from veles_lite.ops.sizes import Steps
from veles_lite.selection import with_fallback
from veles_lite.units.batches.calls import read_batch, write_gradient
from veles_lite.units.batches.feed import Batch, Feed, InputSpec, input_specs
from veles_lite.units.batches.parts import as_parts, each_part, first_part, from_parts
from veles_lite.units.batches.sequences import Sequences, padded_sequences
from veles_lite.units.batches.tensor import Live, Offsets, Tensor, parts_of, steps_of
from veles_lite.units.layers.backward import backward_terms, seed_of
from veles_lite.units.layers.tracer import Traced, Tracer, dtype_for

Apply = Callable[[Any], Traced]


@dataclass(frozen=True)
class Mode:
    """See `Tracer`. With `weights` a function only predicts, and otherwise it has a backward pass."""

    training: bool = False
    carry: bool | None = None
    weights: Collection[Array] | None = None
    substitutes: MutableMapping[Array, Array] = field(default_factory=dict)


class Function:
    """It takes any batch up to the shapes of its `kinds`. Threads take turns at it."""

    def __init__(self, apply: Apply, kinds: Mapping[str, InputSpec], options: Options, mode: Mode) -> None:
        self.lock, self._live, self._mode = Lock(), Live(training=Bool()), mode
        self._feed, self._output = Feed(self._live), Tensor()
        self._feed.arrange(kinds)
        trace, on_host = Trace(), options.device.backend == "numpy"
        tracer = Tracer(trace, options.device, options.dtype, mode.training, None, options.constants)
        tracer.weights, tracer.substitutes, tracer.carry = mode.weights or (), mode.substitutes, mode.carry
        with trace.at(Scope(on_host=on_host)), tracer.active():
            results = as_parts(apply(tracer.load_batch(self._feed.batch, self._live)))
            self._outputs = self._output.arrange(results, self._feed.batch.shape[0], options.dtype)
            for tensor, y in zip(self._outputs.values(), results.values(), strict=True):
                tensor.allocate(y.shape, options.dtype if y.dtype == FLOAT else y.dtype)
                tensor.steps = y.shape[1] if y.ndim > 1 and isinstance(y.shape[1], Steps) else None
                trace.store(tensor, y)
            if mode.weights is None:
                _keep_offsets(tracer)
        self._sources = [] if mode.weights is not None else [*tracer.sources]
        with trace.at(Scope(None, 1, 1, on_host)):
            floats = {key: y for key, y in results.items() if y.dtype == FLOAT and self._sources}
            seeds = [seed_of(trace, y, self._outputs[key].gradient) for key, y in floats.items()]
            seeds += [(mean(loss), ones(())) for loss in tracer.losses.values() if self._sources]
            for array, term in backward_terms(tracer, seeds, self._sources).items():
                if isinstance(array, Tensor) and array.dtype.kind == "f":
                    trace.store(array.gradient, term)
        self._hooks, self.executable = trace.hooks.get(0, []), Executable(trace.finish(), options)
        self.executable.bind([[0]], Arena() if mode.weights is not None and options.fuse else None)

    def __call__(self, x: Batch) -> Any:
        """The results are read-only."""
        with self.lock:
            self._feed.write(x)
            self._feed.check_lengths()
            self._live.set(count := len(np.asarray(first_part(x))), self._mode.training)
            for owner, hook in self._hooks:
                with blame(owner):
                    hook()
            self._run(0)
            return from_parts({key: self._result(tensor, count, x) for key, tensor in self._outputs.items()})

    def backward(self, dy: Batch) -> Any:
        with self.lock:
            write_gradient(self._output, dy)
            for tensor in (array for array in self._sources if isinstance(array, Tensor) and array.dtype.kind == "f"):
                tensor.gradient.allocate(tensor.shape, tensor.dtype)
            self._run(1)
            return read_batch(self._feed.batch, gradient=True)

    def _result(self, tensor: Tensor, count: int, x: Batch) -> Values | Sequences:
        values, steps = tensor.read()[:count], tensor.steps
        if steps is None or steps.lengths is None:
            return values
        inputs = ((key, steps_of(part)) for key, part in parts_of(self._feed.batch).items())
        given = next(as_parts(x)[key] for key, own in inputs if own and own.lengths is steps.lengths)
        return padded_sequences(values[:, : steps.table[np.shape(given)[1]]], steps.table[steps.lengths.read()[:count]])

    def _run(self, position: int) -> None:
        for step in self.executable.steps(position):
            step.run()


class FunctionCalls:
    """Calls on numpy values, for layers whose own arrays belong to a workflow, so that `Calls` can't feed them.

    It compiles again only when a shape, a mode, a setting or the device has changed.
    """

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
        x: Batch,
        device: Device,
        training: bool,
        carry: bool | None,
        precision: Precision = "float32",
    ) -> Any:
        values = {key: as_numbers(part, f"The {key or 'input'}") for key, part in as_parts(x).items()}
        if not all(part.shape and part.size for part in values.values()):
            raise BadFormatError("its input holds no samples.")
        dtype, mode = dtype_for(device, *values.values()), Mode(training, carry, None, self._stand_ins)
        kinds = input_specs(x, values, dtype, floats=True)

        def build(device: Device) -> None:
            self._function = Function(apply, kinds, Options(device, dtype=dtype, precision=precision), mode)

        setup = device, kinds, training, carry, precision
        if (setup, settings()) != self._setup:
            self._setup = self._function = None
            with_fallback(device, build)
            self._setup, self.device = (setup, settings()), device  # tracing may have made weights
        assert self._function is not None
        return each_part(np.array, self._function(x))

    def backward(self, dy: Batch) -> Any:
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
