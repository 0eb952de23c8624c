"""The life cycle that all layers share."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, overload

from veles_lite.array import Array, Shape, Values, as_numbers
from veles_lite.compiler.tracing import Trace
from veles_lite.devices.device import Device, Target
from veles_lite.errors import BadFormatError, GraphError, blame, shape_text
from veles_lite.flow.kernel_unit import KernelUnit, overrides
from veles_lite.flow.links import Default, data_links
from veles_lite.flow.traced import TracedUnit
from veles_lite.flow.unit import Unit, wiring
from veles_lite.kernels.launch import Launch
from veles_lite.ops import recording
from veles_lite.ops.creation import zeros
from veles_lite.ops.elementwise import astype
from veles_lite.ops.graph import FLOAT, Operand, Scope, Value
from veles_lite.ops.leaves import CONTEXT
from veles_lite.ops.reductions import mean
from veles_lite.ops.sizes import BatchSize, Padded, Steps
from veles_lite.ops.views import broadcast_to, named, with_shape
from veles_lite.units.batches.calls import read_batch, write_gradient
from veles_lite.units.batches.feed import Batch
from veles_lite.units.batches.parts import Item, as_parts, each_part, first_part, from_parts, keys_text
from veles_lite.units.batches.tensor import Offsets, Targets, Tensor, gradient_of, live_of, parts_of
from veles_lite.units.layers import opaque
from veles_lite.units.layers.backward import Backward
from veles_lite.units.layers.function import FunctionCalls
from veles_lite.units.layers.inherited import Inherited
from veles_lite.units.layers.stateful import Stateful
from veles_lite.units.layers.tracer import Traced, Tracer, current_tracer

_BACKEND_METHODS = ("numpy_forward", "numpy_backward", "forward_launches", "backward_launches", "launches", "numpy_run")


class Layer(Stateful):
    """Turns a batch `input` into a batch `output`. A `Backward` unit runs its backward pass.

    A subclass defines `forward` in `veles_lite.ops`, and gets its gradient, every backend and export from that:

        class Gain(Layer):
            def forward(self, x):
                return x * self.parameter("gains", x.shape[-1:], init=1.0)

    Or it brings its own backends: `output_shape`, `numpy_forward` and `numpy_backward`, and for devices
    `forward_launches` and `backward_launches`.
    """

    def __init__(self, *, name: str | None = None, force_numpy: bool = False) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        self.output = Tensor(owner=self)
        self.backward_unit: Backward | None = None
        self.loaded_batches: list[Tensor] = []
        """A loader's, in case a user's unit doesn't pass the live rows on."""
        self._read_arrays: list[Array] = []
        self.added_losses: dict[str, Tensor] = {}
        self._function_calls = FunctionCalls()
        self.inherited = Inherited(self)

    def forward(self, *inputs: Any, **parts: Any) -> Traced:
        """The output, or a dict of them, from the input. A dict's entries come by name.

        It is traced, so it runs a few times for each shape, not for each batch.
        """
        raise GraphError("it must define forward(x), or else numpy_forward(x) and its kernels.")

    @Default
    def training(self) -> bool:
        """In `forward`: whether the batch is one to learn from."""
        if not isinstance(tracer := CONTEXT.get(), Tracer):
            raise AttributeError(f"{self} knows `training` only in its forward")
        return tracer.training

    def add_loss(self, name: str, values: Operand) -> None:
        """In `forward`: a loss of the layer's own, for each sample or for all. Its mean is added to the workflow's."""
        tracer = current_tracer("add_loss()")
        if not isinstance(name, str) or not name:
            raise BadFormatError(f"add_loss takes a name first, not {name!r}.")
        with recording.step("add_loss", name, values):
            loss = astype(values, FLOAT)
            if loss.ndim and not isinstance(loss.shape[0], BatchSize):
                raise BadFormatError(
                    f"its loss {name!r} is {shape_text(loss.shape)}. Give one number, or one a sample."
                )
            each = mean(loss, range(1, loss.ndim))
            tracer.losses[name] = tracer.losses[name] + each if name in tracer.losses else each

    # What follows is for layers with backends of their own. By default each gives what `forward` does.

    def output_shape(self, shape: Shape) -> Shape:
        """Check the input's shape, set up what depends on it, and give the output's."""
        return self._shape_by_tracing() if self.defines_forward() else shape

    def output_lengths(self, lengths: Values) -> Values | None:
        """For sequences of these lengths, those of the output, or None if the layer sums each one up."""
        return self.inherited.output_lengths(lengths)

    def numpy_forward(self, x: Values) -> Values:
        return self.inherited.numpy_forward(x)

    def numpy_backward(self, dy: Values) -> Values | None:
        """Write the parameters' gradients, and return the input's. That may be None if `input_gradient` is."""
        return self.inherited.numpy_backward(dy)

    def forward_launches(self, target: Target) -> Iterable[Launch]:
        return self.inherited.launches(target, 0) if self.defines_forward() else KernelUnit.launches(self, target)

    def backward_launches(self, target: Target) -> Iterable[Launch]:
        """From `output.gradient`, write the parameters' gradients, and `input_gradient` unless that is None."""
        return self.inherited.launches(target, 1) if self.defines_forward() else KernelUnit.launches(self, target)

    def launches(self, target: Target) -> Iterable[Launch]:
        return self.forward_launches(target)

    # Calls.

    @overload
    def __call__(self, x: Value, device: None = None, *, training: None = None) -> Value: ...

    @overload
    def __call__(self, x: Batch, device: Device | str | None = None, *, training: bool | None = None) -> Any: ...

    def __call__(self, x: Any, device: Device | str | None = None, *, training: bool | None = None) -> Any:
        """The output for a numpy batch. The device is the last one used, or at first "auto".

        Dropout, batch norm and augmentation act as in `training`: by default, unless it is part of a workflow.
        In another layer's `forward`, it takes and gives a traced value.
        """
        return self._called(x, device, training, None)

    def one(self, x: Batch, device: Device | str | None = None, **modes: Any) -> Any:
        """The output for a single sample, by default in evaluation."""
        batch = each_part(lambda part: as_numbers(part, "The input")[None], x)
        return each_part(lambda part: part[0], self(batch, device, **{"training": False} | modes))

    def backward(self, dy: Batch) -> Any:
        """The input's gradient for the last call, given the output's. It also sets the parameters' gradients."""
        with self._calls.lock, blame(self):
            if self._is_wired():
                return self._function_calls.backward(dy)
            if not wiring(self).ready or self.backward_unit is None:
                raise GraphError("call the layer on a batch before backward.")
            self.allocate_gradients(own_input=True)
            write_gradient(self.output, dy)
            self.backward_unit.run()
            if "" not in parts_of(self.input):
                return read_batch(self.input, gradient=True)
            assert self.input_gradient is not None
            return self.input_gradient.read().copy()

    # The rest is for the engine, and may change.

    def apply(self, *inputs: Traced, by_forward: bool = False) -> Any:
        """Trace it on these values."""
        tracer = current_tracer("calling a layer on a traced value")
        with tracer.inside(self), recording.call(self, inputs) as called:
            if self.is_opaque() and not by_forward:
                tracer.outputs[self] = opaque.apply(self, _single(inputs[0]), tracer)
                return called(tracer.outputs[self])
            self.sub_layers()  # so that they know their paths
            y = self._forward_by_name(inputs[0]) if isinstance(inputs[0], Mapping) else self.forward(*inputs)
            if not all(isinstance(part, Value) for part in as_parts(y).values()):
                raise BadFormatError(f"its forward must return a traced value, or a dict of them, not {y!r}.")
            self._require_held(tracer)
            # With nodes of its own, so that a gradient can be taken at this very place.
            tracer.outputs[self] = y = each_part(lambda part: named(part, "output"), y)
            return called(y)

    def traced(
        self, trace: Trace, training: bool, inputs: Sequence[Array], by_forward: bool = False
    ) -> tuple[Tracer, dict[str, Value]]:
        """Trace it as a unit, on these arrays. It gives the parts of its output."""
        tracer = Tracer(trace, self.device, self.dtype, training, self)
        with tracer.active():
            values = [tracer.load_batch(array, self.live) for array in inputs]
            parts, batch = as_parts(self.apply(*values, by_forward=by_forward)), first_part(values[0]).shape[0]
            if not self.is_opaque():
                parts = {key: with_shape(y, _batch_first(y, batch)) for key, y in parts.items()}
            tracer.losses = {name: broadcast_to(loss, (batch,)) for name, loss in tracer.losses.items()}
        return tracer, parts

    def trace_firing(self, trace: Trace, training: bool) -> None:
        before, outputs = self.state(), parts_of(self.output)
        tracer, parts = trace.notes[self] = self.traced(trace, training, self.input_arrays())
        if (ours := _shapes_text(parts)) != (theirs := _shapes_text(outputs)):
            raise BadFormatError(f"its output is {theirs} in training, but {ours} here.")
        if any(self.state().get(name) is not array for name, array in before.items()):
            raise GraphError(
                "its forward makes new sub-layers each time, which would never learn. Make them in __init__."
            )
        for name in tracer.losses.keys() - self.added_losses.keys():
            raise BadFormatError(f"it adds the loss {name!r} in evaluation, so it must do so in training too.")
        for key, y in parts.items():
            trace.store(outputs[key], y)
        for array, value in tracer.published.items():
            if isinstance(array, Offsets) and array.owner is self:
                trace.store(array, value)
        for name, array in self.added_losses.items():
            trace.store(array, tracer.losses[name] if name in tracer.losses else zeros(array.shape))

    def initialize(self, device: Device | str) -> None:
        for tensor in (self.output, *self.output.parts.values(), *self.added_losses.values()):
            tensor.gradient_writers.clear()
            tensor.gradient_reader = None
        super().initialize(device)

    def prepare(self) -> None:
        super().prepare()
        if self.backward_unit is not None and self.backward_unit.on_standby and not self.backward_unit.name:
            self.backward_unit = None
        arrays, output = [self._array(name) for name in self.input_names], self.output
        for array in [output, output.gradient, *(a for a in vars(self).values() if isinstance(a, Offsets))]:
            array.elided = None
        batches = [batch for batch in self.loaded_batches if batch.shape[0] == self.input.shape[0]]
        self.live = output.live = live_of(self.input, *batches)
        self.inherited, self._read_arrays = Inherited(self), arrays
        if self.is_opaque():
            _single(from_parts(parts_of(self.input)))
            self._require_floats()
        self._output_dtype = self.dtype
        output.allocate(self.output_shape(self.input.shape), self._output_dtype)
        if self.is_opaque():
            output.steps = opaque.output_steps(self)
        tensors = [array for array in arrays if isinstance(array, Tensor)]
        output.added_losses = {loss: name for tensor in tensors for loss, name in tensor.added_losses.items()}
        output.added_losses |= {loss: name for name, loss in self.added_losses.items()}
        output.targets = next((tensor.targets for tensor in tensors if tensor.targets.versions), Targets())
        wanted = self.trained_tensors() or any(map(gradient_of, self._read_arrays)) or output.gradient.kept
        if self.backward_unit is not None and wanted and output.dtype.kind == "f":
            self.allocate_gradients()
        else:
            for tensor in (output, *output.parts.values(), *self.added_losses.values()):
                tensor.gradient.release()

    def follow_replacement(self, replaced: dict[str, Array]) -> None:
        backward = self.backward_unit
        if backward and not backward.on_standby and replaced.keys() & self.own_state().keys():
            raise GraphError("an optimizer may hold its old weights. Use weights.write(), or initialize the workflow.")
        self.prepare()
        self._watch_inputs()
        self.backward_unit = backward

    def is_opaque(self) -> bool:
        """Whether it has backends of its own, and so is one opaque operation in a graph."""
        return overrides(self, Layer, *_BACKEND_METHODS)

    def defines_forward(self) -> bool:
        return overrides(self, Layer, "forward")

    def is_fusible(self) -> bool:
        """Kernels of its own may do anything with the arrays that they can see."""
        return super().is_fusible() and not self.is_opaque()

    def input_arrays(self) -> list[Array]:
        return [getattr(self, name) for name in self.input_names]

    def gradient_arrays(self, on_standby: bool = False) -> dict[Array, Array]:
        """Where the gradient of each array that it reads goes. On standby, those needn't be allocated yet."""
        own: dict[Array, Array] = {tensor: tensor.gradient for tensor in self.trained_tensors()}
        state = self.state().values()
        others = {
            array: gradient for array in self._read_arrays if array not in state and (gradient := gradient_of(array))
        }
        first = self.input_gradient or (self._own_input_gradient if on_standby else None)
        return {**own, **others, **({self.input: first} if first and "" in parts_of(self.input) else {})}

    def allocate_gradients(self, own_input: bool = False) -> None:
        results = (
            part for part in [*self.output.parts.values(), *self.added_losses.values()] if part.dtype.kind == "f"
        )
        for tensor in (tensor for tensor in [self.output, *results, *self.tensors()] if tensor.allocated):
            tensor.gradient.allocate(tensor.shape, tensor.dtype)
        if own_input:
            self._own_input_gradient.allocate(self.input.shape, self.dtype)

    def touched_arrays(self) -> Iterable[Array]:
        return [*self._read_arrays, *self.output.parts.values()]

    def intermediate_arrays(self, holders: Callable[[Array], Collection[Unit]]) -> Iterable[Array]:
        """An output that no other unit takes is somebody's result."""
        if len(holders(self.output)) > 1 and not self.output.parts:
            yield from [self.output, *[self.output.gradient] * bool(holders(self.output.gradient))]
        yield from (array for array in vars(self).values() if isinstance(array, Offsets) and holders(array))

    def serves_a_workflow(self) -> bool:
        """Whether it, or the layer whose weights it shares, is part of one."""
        units = [self, *(tensor.owner for tensor in self.tensors())]
        return any(_outermost(unit).workflow for unit in units if unit)

    def _is_wired(self) -> bool:
        """Its own arrays are then not free for calls."""
        return self.workflow is not None or "input" in dict(data_links(self))

    def _called(self, x: Any, device: Device | str | None, training: bool | None, carry: bool | None) -> Any:
        if isinstance(first_part(x), Value):
            return self.apply(x)
        with self._calls.lock, blame(self):
            training = not self.serves_a_workflow() if training is None else training
            if not self._is_wired():
                self._calls.fire(device, training, self.cache_key, input=x)
                return read_batch(self.output)
            calls = self._function_calls
            return calls.forward(
                self.apply, self._call_key, x, self._calls.open(device or calls.device), training, carry
            )

    def _call_key(self) -> object:
        linked = (getattr(self, name, None) for name, _ in data_links(self))
        offsets = [array.last_call for array in linked if isinstance(array, Offsets)]
        return self.cache_key(), self.state(), [array and (array, array.generation) for array in offsets]

    def _standby_followers(self) -> Sequence[TracedUnit]:
        if self.backward_unit is None or self.backward_unit.on_standby:
            Backward.standing_by(self)
        return [self.backward_unit] if self.backward_unit and self.backward_unit.on_standby else []

    def _forward_by_name(self, parts: Mapping[str, Value]) -> Traced:
        try:
            inspect.signature(self.forward).bind(**parts)
        except TypeError:
            raise BadFormatError(
                f"its input is {keys_text(parts)}, so it needs forward(self, {', '.join(parts)}). "
                "Begin with a layer of your own, which may hold other layers."
            ) from None
        return self.forward(**parts)

    def _shape_by_tracing(self) -> Shape:
        trace = Trace()
        with trace.at(Scope(self, on_host=self.device.backend == "numpy")):
            tracer, parts = self.traced(trace, True, self.input_arrays(), by_forward=True)
        self._read_arrays, batch = [*tracer.sources], int(first_part(from_parts(parts)).shape[0])
        for tensor, y in zip(self.output.arrange(parts, batch, self.dtype).values(), parts.values(), strict=True):
            tensor.allocate(y.shape, self.dtype if y.dtype == FLOAT else y.dtype)
            tensor.live, tensor.steps = self.live, y.shape[1] if y.ndim > 1 and isinstance(y.shape[1], Steps) else None
        for array, value in tracer.published.items():
            if isinstance(array, Offsets) and array.owner is self:
                array.take(value)
        self.added_losses = {name: self.added_losses.get(name) or Tensor(owner=self) for name in tracer.losses}
        for loss in self.added_losses.values():
            loss.allocate([batch], self.dtype)
        self._output_dtype = self.output.dtype
        return self.output.shape

    def _require_held(self, tracer: Tracer) -> None:
        caller = tracer.callers[-2] if len(tracer.callers) > 1 else None
        if caller is not None and self.own_state() and self not in caller.sub_layers().values():
            raise GraphError(
                f"it has weights or other state, so {caller} must hold it in an attribute, a list or a dict."
            )


def _single(x: Item | Mapping[str, Item]) -> Item:
    if isinstance(x, Mapping):
        raise BadFormatError(f"its input is {keys_text(x)}, which only a layer that defines forward can take.")
    return x


def _shapes_text(parts: Mapping[str, Array | Value]) -> str:
    return ", ".join(f"{key} {shape_text(parts[key].shape)}".lstrip() for key in sorted(parts))


def _batch_first(y: Value, batch: int) -> Shape:
    misplaced = any(isinstance(size, Padded) for size in y.shape[2:]) or (
        y.ndim > 1 and isinstance(y.shape[1], BatchSize)
    )
    if y.shape[:1] != (batch,) or misplaced:
        raise BadFormatError(
            f"its output is {shape_text(y.shape)}, but must have the {batch} samples of its input as its first axis, "
            "and the steps of sequences of unequal length as its second."
        )
    return (batch, *y.shape[1:])


def _outermost(unit: Unit) -> Unit:
    while part_of := getattr(unit, "part_of", None):
        unit = part_of[0]
    return unit
