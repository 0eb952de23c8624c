"""The unit that runs a layer's backward pass."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from numpy.typing import DTypeLike

from veles_lite.array import Array
from veles_lite.errors import GraphError, NoGradientError
from veles_lite.flow.gates import Bool
from veles_lite.flow.traced import TracedUnit
from veles_lite.flow.unit import Unit, wiring
from veles_lite.ops.creation import ones, zeros
from veles_lite.ops.differentiation import gradients
from veles_lite.ops.graph import Value
from veles_lite.ops.masks import masked
from veles_lite.ops.reductions import mean
from veles_lite.transforms.tracing import Trace, untraced
from veles_lite.units.batches.gradient_parts import store_in_parts
from veles_lite.units.batches.gradients import add_term, register_writer
from veles_lite.units.batches.tensor import Tensor
from veles_lite.units.layers.holdings import is_a_layer, output_of, tensors
from veles_lite.units.layers.tracer import Tracer

if TYPE_CHECKING:
    from veles_lite.units.layers.layer import Layer
    from veles_lite.units.layers.work import LayerWork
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
        if hasattr(type(layer), "backward_workflow"):
            return layer.backward_workflow(name)
        return super().__new__(cls, layer, name=name)

    def __init__(self, layer: Layer | Composite, *, name: str | None = None) -> None:
        if not is_a_layer(layer):
            raise GraphError(f"Backward takes a layer, not {layer!r}.")
        own = cast("Layer", layer)
        super().__init__(name=name, force_numpy=own.force_numpy)
        self.layer = own
        self._work: LayerWork = wiring(layer).work
        self._trained: list[Tensor] | None = None
        self.only_in_training = False
        """Set it if the unit never runs on batches of validation or test. Those then keep nothing for it."""
        self.on_standby = False
        """Whether it is there only in case somebody calls `backward`."""
        self.refusal = ""
        """On standby: why the layer's last call has no backward pass."""
        self.in_parts: list[Tensor] = []
        """The parameters whose optimizer takes a gradient in small parts, if it has such."""
        self._work.backward = self

    def stand_by(self) -> None:
        """It is then ready as soon as the layer's plan is."""
        self.on_standby, self.device = True, self.layer.device
        wiring(self).backend_run = self.numpy_run

    def prepare(self) -> None:
        layer, output = self.layer, output_of(self.layer)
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
        for tensor in tensors(layer):
            tensor.gradient_writers.pop(self, None)  # the layer may have been frozen since
        register_writer(self, self._work.gradient_arrays() if output.gradient.allocated else ())
        self._trained, self.in_parts = tensors(layer, trained=True), []

    def trace_firing(self, trace: Trace, training: bool) -> None:
        (tracer, parts), output, added = trace.notes[self.layer], output_of(self.layer), self._work.added_losses
        if self.only_in_training and not training:
            return
        if not self.on_standby and self._trained != tensors(self.layer, trained=True):
            raise GraphError(
                f"{self.layer} was frozen or unfrozen after its workflow was initialized. Call fit or initialize "
                "again. To hold a layer still for a part of a run, use tune(rate_factor=0)."
            )
        if not (self.on_standby or output.gradient.allocated):
            return
        results = {output.parts.get(key, output): y for key, y in parts.items() if y.dtype.kind == "f"}
        if output.parts and not self.on_standby:
            results = {tensor: y for tensor, y in results.items() if _is_written(tensor)}
        seeds = [seed_of(trace, y, tensor.gradient) for tensor, y in results.items()]
        for name, loss in tracer.losses.items():
            weighed = added[name].gradient_writers  # by a loss, which knows the samples' weights
            seeds.append(seed_of(trace, loss, added[name].gradient) if weighed else (mean(loss), ones(())))
        with untraced():
            wanted, in_parts = self._work.gradient_arrays(self.on_standby), self.in_parts
        try:
            terms, refusal = backward_terms(tracer, seeds, wanted), ""
        except NoGradientError as error:
            if not self.on_standby:
                raise
            terms, refusal = {}, error.args[0]
        if self.on_standby:
            trace.on_entry(partial(setattr, self, "refusal", refusal))
        for array, term in terms.items():
            add_term(trace, self, array, wanted[array], term)
        for tensor in in_parts:
            store_in_parts(trace, tensor.gradient)
        for tensor in (tensor for tensor in results if len(tensor.gradient_writers) > 1):
            trace.before_region(tensor.gradient_terms.clear)

    def traced_with(self) -> Unit:
        return self.layer

    def training_flag(self) -> Bool:
        return self._work.training_flag()

    def host_dtype(self) -> DTypeLike:
        return self._work.dtype

    def touched_arrays(self) -> Iterable[Array]:
        return [output_of(self.layer).gradient, *self._work.gradient_arrays().values()]


def _is_written(tensor: Tensor) -> bool:
    return bool(tensor.gradient_writers or tensor.gradient.kept or tensor.gradient.host_writes)


def seed_of(trace: Trace, y: Value, dy: Array) -> tuple[Value, Value]:
    seed = trace.load_like(dy, y)
    return y, seed if trace.stored(dy) is not None else masked(seed)


def backward_terms(tracer: Tracer, seeds: Iterable[tuple[Value, Value]], wanted: Iterable[Array]) -> dict[Array, Value]:
    """The gradients of those arrays, from pairs of a traced layer's result and its gradient."""
    read = [array for array in wanted if array in tracer.sources]
    terms = dict(zip(read, gradients(seeds, [tracer.sources[array] for array in read]), strict=True))
    return {array: zeros(array.shape) if (term := terms.get(array)) is None else term for array in wanted}
