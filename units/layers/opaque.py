"""A layer with backends of its own, as one operation in a graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from veles_lite.array import Array, Values
from veles_lite.compiler.lowering.site import Opaque
from veles_lite.devices.device import NumpyDevice, Target
from veles_lite.errors import BadFormatError
from veles_lite.flow.gates import Bool
from veles_lite.flow.kernel_unit import overrides
from veles_lite.flow.links import data_links, slots
from veles_lite.flow.refitting import Refit, note_preparation
from veles_lite.flow.traced import CompiledUnit
from veles_lite.flow.unit import wiring
from veles_lite.kernels.launch import Launch
from veles_lite.ops.elementwise import as_float
from veles_lite.ops.graph import Gradients, Node, Value, current_scope, emit, scoped
from veles_lite.ops.masks import masked
from veles_lite.ops.sizes import time_of
from veles_lite.ops.views import named
from veles_lite.transforms.guards import Guards
from veles_lite.transforms.tracing import untraced
from veles_lite.units.batches.arguments import plain_settings
from veles_lite.units.batches.tensor import Live, Tensor, array_text, float_type, parts_of, require_floats, steps_of
from veles_lite.units.layers.holdings import holdings_of, output_of, tensors
from veles_lite.units.layers.tracer import Tracer
from veles_lite.units.layers.twins import twin_of

if TYPE_CHECKING:
    from veles_lite.units.layers.layer import Layer

BACKEND_METHODS = "numpy_forward", "numpy_backward", "forward_launches", "backward_launches", "launches", "numpy_run"


def has_own_backends(layer: Layer) -> bool:
    return type(layer)._HAS_OWN_BACKENDS or not vars(layer).keys().isdisjoint(BACKEND_METHODS)  # noqa: SLF001


@dataclass(frozen=True, eq=False)
class CustomForward(Opaque):
    """The layer's forward pass. `arrays` are where it expects the node's inputs.

    A layer that is `nested` is no unit of the graph that it is traced in, and on the host is fired as a whole.
    """

    layer: Layer
    arrays: Sequence[Array]
    nested: bool
    guards: Guards

    def compute(self, node: Node, *inputs: Values) -> Values:
        if not self.nested:
            return self.layer.numpy_forward(inputs[0])
        for array, values in zip(self.arrays, inputs, strict=True):
            array.write(values)
        self.layer.run()
        return output_of(self.layer).peek()

    def launches(self, target: Target, inputs: Sequence[Array], outputs: Sequence[Array | None]) -> Iterable[Launch]:
        own = [*self.arrays, output_of(self.layer)]
        return self.redirected(lambda: self.layer.launches(target), own, [*inputs, *outputs])

    def redirected(
        self, launches: Callable[[], Iterable[Launch]], own: Sequence[Array | None], given: Sequence[Array | None]
    ) -> list[Launch]:
        pairs = ((array, other) for array, other in zip(own, given, strict=True) if array is not None)
        arrays = {array: other or Array.temporary(array.shape) for array, other in pairs}
        with self.guards.recording(as_numbers=True):
            return [launch.redirected(arrays) for launch in launches()]


@dataclass(frozen=True, eq=False)
class CustomBackward(Opaque):
    """From the forward pass's inputs, its output and the output's gradient, to the input's and the tensors'."""

    forward: CustomForward
    tensors: Sequence[Tensor]
    described: str

    def compute(self, node: Node, *inputs: Values) -> tuple[Values, ...]:
        layer, work = self.forward.layer, wiring(self.forward.layer).work
        work.allocate_gradients(own_input=self.forward.nested)
        earlier = [tensor.gradient.peek() for tensor in self.tensors]
        if self.forward.nested:
            dx: Values | None = type(layer).backward(layer, inputs[-1])
        elif (dx := layer.numpy_backward(inputs[-1])) is None and work.input_gradient is not None:
            dx = work.input_gradient.peek()
        results = [tensor.gradient.peek() for tensor in self.tensors]
        # The graph decides what becomes of them: they may be added to others, or dropped.
        for tensor, values in zip(self.tensors, earlier, strict=True):
            tensor.gradient.write(values)
        return np.zeros(work.input.shape) if dx is None else dx, *results

    def gradients(self, node: Node, dys: Gradients, wanted: Sequence[bool]) -> Gradients:
        raise BadFormatError(
            f"{self.described} can't be differentiated twice, since its backward pass is code of its own. "
            "Write it as forward(x) in veles_lite.ops."
        )

    def launches(self, target: Target, inputs: Sequence[Array], outputs: Sequence[Array | None]) -> Iterable[Launch]:
        layer, work, output = self.forward.layer, wiring(self.forward.layer).work, output_of(self.forward.layer)
        work.allocate_gradients(own_input=self.forward.nested)
        own = [*self.forward.arrays, output, output.gradient, work.input_gradient, *(t.gradient for t in self.tensors)]
        return self.forward.redirected(lambda: layer.backward_launches(target), own, [*inputs, *outputs])


def apply(layer: Layer, x: Value, tracer: Tracer) -> Value:
    nested, scope, described = layer is not tracer.unit, current_scope(), str(layer)
    if nested:
        for name in plain_settings(layer):
            getattr(layer, name)  # the twin has copies, so these must be guarded
        with untraced():
            twin = twin_of(layer, {})
        layer, inputs = twin, _shape_twin(twin, layer, masked(as_float(x)), tracer)
        if overrides(layer, CompiledUnit, "run", "ocl_init", "ocl_run", "cuda_init", "cuda_run"):
            scope = replace(scope, on_host=True)
        if scope.on_host:
            with untraced():
                layer.initialize(layer.device)
    else:
        inputs = {wiring(layer).work.input: x}
    op, weights, output = CustomForward(layer, [*inputs], nested, tracer.trace.guards), tensors(layer), output_of(layer)
    with untraced():
        steps = _output_steps(layer)
    first = x.shape[0] if output.shape[0] == x.shape[0] else output.shape[0]
    time = output.shape[1:2] if steps is None else [x.shape[1].through(steps, output.shape[1])]  # type: ignore[attr-defined]
    with scoped(scope):
        y = emit(op, inputs.values(), (first, *time, *output.shape[2:]))

        def rule(dy: Value, y: Value, x: Value, *operands: Value) -> Gradients:
            types = [x.type, *((tensor.shape, x.dtype) for tensor in weights)]
            backward = CustomBackward(op, weights, described)
            return Node(backward, [*operands[len(weights) :], y, masked(dy)], types).outputs

        return named(y, "opaque", x, *map(tracer.operand, weights), *inputs.values(), rule=rule, layer=described)


def shape_output(layer: Layer) -> None:
    """Tells the layer its input's shape, unless it knows it already."""
    work, output = wiring(layer).work, output_of(layer)
    if "" not in parts_of(work.input):
        raise BadFormatError("its input is a dict, which only a layer that defines forward can take.")
    require_floats(work.input)

    def allocate() -> None:
        output.allocate(layer.output_shape(work.input.shape), work.dtype)

    if work.shaped_for is None:
        allocate()
        note_preparation(layer)
    elif work.shaped_for != work.input.layout:
        work.shaped_for, work.dtype = (), float_type(work.input, layer)  # after an error, no shape is the right one
        Refit(layer, allocate)
    work.shaped_for, table = work.input.layout, _output_steps(layer)
    output.steps = None if table is None else work.input.steps.through(table, output.shape[1])


def _output_steps(layer: Layer) -> Values | None:
    """The table for `Steps.through`, if the output has the time of sequences of unequal length."""
    batch = wiring(layer).work.input
    if (steps := steps_of(batch)) is None:
        return None
    if len(batch.shape) != 3:
        raise BadFormatError(
            f"it takes sequences of unequal length as (batch, time, features), not as a {array_text(batch)}. "
            "Put an Embedding or a Reshape before it."
        )
    return layer.output_lengths(np.arange(steps.extent + 1))


def _shape_twin(twin: Layer, layer: Layer, x: Value, tracer: Tracer) -> dict[Array, Value]:
    """Its own backends know only one shape, so a twin does the work. Gives the twin's inputs, with their values."""
    options, published = tracer.trace.options, tracer.published
    linked = {
        name: masked(published[array]) for name, _ in data_links(twin) if (array := _key(twin, name)) in published
    }
    inputs: dict[Array, Value] = {}
    with untraced():
        holdings_of(twin).part_of = holdings_of(layer).part_of
        for name, value in {"input": x, **linked}.items():
            if name in linked:
                slots(twin)[name].source = None
            setattr(twin, name, own := Tensor())
            own.allocate(value.padded_shape, value.dtype)
            own.steps = time_of(value.shape)
            inputs[own] = value
        is_the_batch = tracer.live is not None and tracer.live.is_shared and len(x) == tracer.rows
        wiring(twin).work.input.live = tracer.live if is_the_batch else Live(len(x), Bool(tracer.training))
        on_numpy = current_scope().on_host and options.device.backend != "numpy"
        twin.device = NumpyDevice() if on_numpy else options.device
        if on_numpy or not overrides(twin, CompiledUnit, "ocl_init", "ocl_run"):
            twin.prepare()
        else:
            twin.initialize(twin.device)
    return inputs


def _key(layer: Layer, name: str) -> Array | None:
    array = getattr(layer, name, None)
    return array if isinstance(array, Array) else None
