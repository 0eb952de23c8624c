"""The unit that runs a layer's backward pass."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from numpy.typing import DTypeLike

from veles_lite.array import Array
from veles_lite.compiler.gradients import gradients
from veles_lite.compiler.tracing import Trace
from veles_lite.errors import GraphError
from veles_lite.flow.gates import Bool
from veles_lite.flow.traced import TracedUnit
from veles_lite.flow.unit import wiring
from veles_lite.ops.creation import ones, zeros
from veles_lite.ops.graph import FLOAT, Value
from veles_lite.ops.masks import masked
from veles_lite.ops.reductions import mean
from veles_lite.ops.views import with_shape
from veles_lite.units.batches.gradients import add_term, register_writer
from veles_lite.units.batches.tensor import Tensor
from veles_lite.units.layers.stateful import Stateful
from veles_lite.units.layers.tracer import Tracer

if TYPE_CHECKING:
    from veles_lite.units.layers.layer import Layer
    from veles_lite.units.networks.composite import Composite


class Backward(TracedUnit):
    """From the gradient of a layer's output to those of its parameters and input.

    It has nothing to do if the layer and all before it are frozen. For a network, such as a Sequential,
    `Backward(network)` is a workflow with such a unit for each of its layers.

    Examples:
        >>> dense = FullyConnected(10)
        >>> backward = Backward(layer=dense)
    """

    MAPPING = ("backward",)
    UNIT_ARGUMENTS = ("layer",)

    def __new__(cls, layer: Any = None, *, name: str | None = None) -> Any:
        if hasattr(layer, "backward_workflow"):
            return layer.backward_workflow(name)
        return super().__new__(cls, layer, name=name)

    def __init__(self, layer: Layer | Composite, *, name: str | None = None) -> None:
        if not isinstance(layer, Stateful):
            raise GraphError(f"Backward takes a layer, not {layer!r}.")
        super().__init__(name=name, force_numpy=layer.force_numpy)
        self.layer: Layer = layer
        self.only_in_training = False
        """Set it if the unit never runs on batches of validation or test. Those then keep nothing for it."""
        self.on_standby = False
        """Whether it is there only in case somebody calls `backward`."""
        layer.backward_unit = self

    @classmethod
    def standing_by(cls, layer: Layer) -> Backward:
        """One that is ready as soon as the layer's plan is."""
        unit: Backward = cls(layer)
        unit.stand_by()
        return unit

    def stand_by(self) -> None:
        self.on_standby, self.device = True, self.layer.device
        self._backend_run = self.numpy_run

    def prepare(self) -> None:
        layer, output = self.layer, self.layer.output
        if not wiring(layer).ready:
            raise GraphError(f"{layer} must come before it in the same workflow.")
        results = [*(output.parts.values() or [output])]
        written = self.on_standby or any(map(_is_written, results))
        if output.gradient.allocated and not written:
            raise GraphError(
                f"nothing before it writes the gradient of {layer}'s output. Between a layer and the loss, every "
                "unit must be a Layer with a Backward unit, and those must run last layer first. If a unit of your own "
                "writes that gradient, call output.gradient.keep()."
            )
        for result in results:
            result.gradient_reader = self
        for tensor in layer.tensors():
            tensor.gradient_writers.pop(self, None)  # the layer may have been frozen since
        register_writer(self, layer.gradient_arrays() if output.gradient.allocated else ())

    def trace_firing(self, trace: Trace, training: bool) -> None:
        (tracer, parts), layer = trace.notes[self.layer], self.layer
        if not (self.on_standby or layer.output.gradient.allocated) or (self.only_in_training and not training):
            return
        results = {(layer.output.parts.get(key, layer.output)): y for key, y in parts.items() if y.dtype == FLOAT}
        if layer.output.parts and not self.on_standby:
            results = {tensor: y for tensor, y in results.items() if _is_written(tensor)}
        seeds = [seed_of(trace, y, tensor.gradient) for tensor, y in results.items()]
        for name, loss in tracer.losses.items():
            weighed = layer.added_losses[name].gradient_writers  # by a loss, which knows the samples' weights
            seeds.append(seed_of(trace, loss, layer.added_losses[name].gradient) if weighed else (mean(loss), ones(())))
        wanted = layer.gradient_arrays(self.on_standby)
        for array, term in backward_terms(tracer, seeds, wanted).items():
            add_term(trace, self, array, wanted[array], term)
        for tensor in (tensor for tensor in results if len(tensor.gradient_writers) > 1):
            trace.before_region(tensor.gradient_terms.clear)

    def traced_with(self) -> TracedUnit:
        return self.layer

    def training_flag(self) -> Bool:
        return self.layer.training_flag()

    def host_dtype(self) -> DTypeLike:
        return self.layer.dtype

    def touched_arrays(self) -> Iterable[Array]:
        return [self.layer.output.gradient, *self.layer.gradient_arrays().values()]


def _is_written(tensor: Tensor) -> bool:
    return bool(tensor.gradient_writers or tensor.gradient.kept or tensor.gradient.host_writes)


def seed_of(trace: Trace, y: Value, dy: Array) -> tuple[Value, Value]:
    seed = with_shape(trace.load(dy, y.type), y.shape)
    return y, seed if trace.stored(dy) is not None else masked(seed)


def backward_terms(tracer: Tracer, seeds: Iterable[tuple[Value, Value]], wanted: Iterable[Array]) -> dict[Array, Value]:
    """The gradients of those arrays, from pairs of a traced layer's result and its gradient."""
    read = [array for array in wanted if array in tracer.sources]
    terms = dict(zip(read, gradients(seeds, [tracer.sources[array] for array in read]), strict=True))
    return {array: zeros(array.shape) if (term := terms.get(array)) is None else term for array in wanted}
