"""A layer with backends of its own, as one operation in a graph."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from veles_lite.array import Array, Values
from veles_lite.compiler.lowering.site import Opaque
from veles_lite.devices.device import NumpyDevice, Target
from veles_lite.errors import BadFormatError
from veles_lite.flow.kernel_unit import KernelUnit, overrides
from veles_lite.flow.links import data_links, slots
from veles_lite.flow.traced import TracedUnit
from veles_lite.kernels.launch import Launch
from veles_lite.ops.elementwise import astype
from veles_lite.ops.graph import FLOAT, Gradients, Node, Value, current_scope, emit, scoped
from veles_lite.ops.masks import masked
from veles_lite.ops.sizes import BatchSize, Steps
from veles_lite.ops.views import named
from veles_lite.units.batches.tensor import Live, Tensor, array_text, steps_of
from veles_lite.units.layers.tracer import Tracer

if TYPE_CHECKING:
    from veles_lite.units.layers.layer import Layer


@dataclass(frozen=True, eq=False)
class CustomForward(Opaque):
    """The layer's forward pass. `arrays` are where it expects the node's inputs.

    A layer that is `nested` is no unit of the graph that it is traced in, and on the host is fired as a whole.
    """

    layer: Layer
    arrays: Sequence[Array]
    nested: bool
    training: bool

    def compute(self, node: Node, *inputs: Values) -> Values:
        if not self.nested:
            return self.in_its_mode().numpy_forward(inputs[0])
        for array, values in zip(self.arrays, inputs, strict=True):
            array.write(values)
        self.layer.run()
        return self.layer.output.read()

    def launches(self, target: Target, inputs: Sequence[Array], outputs: Sequence[Array | None]) -> Iterable[Launch]:
        return _redirected(self.in_its_mode().launches(target), [*self.arrays, self.layer.output], [*inputs, *outputs])

    def in_its_mode(self) -> Layer:
        self.layer.inherited.training = self.training
        return self.layer


@dataclass(frozen=True, eq=False)
class CustomBackward(Opaque):
    """From the forward pass's inputs, its output and the output's gradient, to the input's and the tensors'."""

    forward: CustomForward
    tensors: Sequence[Tensor]

    def compute(self, node: Node, *inputs: Values) -> tuple[Values, ...]:
        layer = self._ready()
        earlier = [tensor.gradient.read() for tensor in self.tensors]
        if self.forward.nested:
            dx: Values | None = layer.backward(inputs[-1])
        elif (dx := layer.numpy_backward(inputs[-1])) is None and layer.input_gradient is not None:
            dx = layer.input_gradient.read()
        results = [tensor.gradient.read() for tensor in self.tensors]
        # The graph decides what becomes of them: they may be added to others, or dropped.
        for tensor, values in zip(self.tensors, earlier, strict=True):
            tensor.gradient.write(values)
        return np.zeros(layer.input.shape) if dx is None else dx, *results

    def launches(self, target: Target, inputs: Sequence[Array], outputs: Sequence[Array | None]) -> Iterable[Launch]:
        layer = self._ready()
        own = [*self.forward.arrays, layer.output, layer.output.gradient, layer.input_gradient]
        return _redirected(
            layer.backward_launches(target), own + [t.gradient for t in self.tensors], [*inputs, *outputs]
        )

    def _ready(self) -> Layer:
        self.forward.layer.allocate_gradients(own_input=self.forward.nested)
        return self.forward.in_its_mode()


def apply(layer: Layer, x: Value, tracer: Tracer) -> Value:
    nested, scope = layer is not tracer.unit, current_scope()
    inputs = {layer.input: x} if not nested else {}
    if nested:
        layer, inputs = _at_the_shape_of(layer, masked(astype(x, FLOAT)), tracer)
        whole = overrides(layer, TracedUnit, "run", "ocl_init", "ocl_run", "cuda_init", "cuda_run")
        scope = replace(scope, on_host=scope.on_host or whole)
        if scope.on_host:
            layer.initialize(layer.device)
    op, batch, tensors = CustomForward(layer, [*inputs], nested, tracer.training), x.shape[0], layer.tensors()
    first = batch if layer.output.shape[0] == batch else layer.output.shape[0]
    time = layer.output.shape[1:2] if layer.output.steps is None else [layer.output.steps]
    with scoped(scope):
        y = emit(op, inputs.values(), (first, *time, *layer.output.shape[2:]))

        def rule(dy: Value) -> Gradients:
            types = [x.type, *((tensor.shape, FLOAT) for tensor in tensors)]
            return Node(CustomBackward(op, tensors), [*inputs.values(), y, masked(dy)], types).outputs

        return named(y, "opaque", x, *map(tracer.load, tensors), rule=rule, layer=str(tracer.callers[-1]))


def output_steps(layer: Layer) -> Steps | None:
    if (steps := steps_of(layer.input)) is None:
        return None
    if len(layer.input.shape) != 3:
        raise BadFormatError(
            f"it takes sequences of unequal length as (batch, time, features), not as a {array_text(layer.input)}. "
            "Put an Embedding or a Reshape before it."
        )
    table = layer.output_lengths(np.arange(steps + 1))
    with scoped(replace(current_scope(), unit=layer)):
        return None if table is None else steps.through(table, layer.output.shape[1])


def _at_the_shape_of(layer: Layer, x: Value, tracer: Tracer) -> tuple[Layer, dict[Array, Value]]:
    """Its own backends know only one shape, so a twin does the work. Also gives its arrays, with their values."""
    twin, batch = layer.twin_among({}), Tensor()
    twin.part_of, twin.input = layer.part_of, batch
    batch.allocate(x.shape, tracer.dtype)
    size = x.shape[0]
    live = size.live if isinstance(size, BatchSize) and size == size.samples else None
    batch.live = live if isinstance(live, Live) else Live(int(size))
    batch.steps = x.shape[1] if x.ndim > 1 and isinstance(x.shape[1], Steps) else None
    inputs: dict[Array, Value] = {batch: x}
    for name in [name for name, _ in data_links(twin)]:
        if isinstance(array := getattr(twin, name, None), Array) and array in tracer.published:
            value, slots(twin)[name].source = masked(tracer.published[array]), None
            setattr(twin, name, own := Tensor())
            own.allocate(value.shape, tracer.dtype if value.dtype == FLOAT else value.dtype)
            inputs[own] = value
    on_numpy = current_scope().on_host and tracer.device.backend != "numpy"
    twin.device = NumpyDevice() if on_numpy else tracer.device
    if not overrides(twin, KernelUnit, "ocl_init", "ocl_run") or on_numpy:
        twin.prepare()
    else:
        twin.initialize(twin.device)
    return twin, inputs


def _redirected(launches: Iterable[Launch], own: Sequence[Array | None], given: Sequence[Array | None]) -> list[Launch]:
    pairs = ((array, other) for array, other in zip(own, given, strict=True) if array is not None)
    arrays = {array: other or Array.temporary(array.shape) for array, other in pairs}
    return [launch.redirected(arrays) for launch in launches]
