"""The unit that runs a layer's backward pass."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from veles_lite.devices.device import Target
from veles_lite.errors import GraphError
from veles_lite.flow.kernel_unit import KernelUnit
from veles_lite.kernels.launch import Launch
from veles_lite.units.batches.batch_unit import BatchUnit
from veles_lite.units.batches.gradients import GradientShares

if TYPE_CHECKING:
    from veles_lite.units.layers.layer import Layer
    from veles_lite.units.networks.composite import Composite


class Backward(KernelUnit):
    """From the gradient of a layer's output to those of its parameters and input.

    It has nothing to do if the layer and all before it are frozen. For a network, such as a Sequential,
    `Backward(network)` is a workflow with such a unit for each of its layers.
    """

    MAPPING = ("backward",)
    UNIT_ARGUMENTS = ("layer",)

    def __new__(cls, layer: Any, *, name: str | None = None) -> Any:
        if hasattr(layer, "_backward_workflow"):
            return layer._backward_workflow(name)
        return super().__new__(cls, layer, name=name)

    def __init__(self, layer: Layer | Composite, *, name: str | None = None) -> None:
        if not isinstance(layer, BatchUnit) or not hasattr(layer, "backward_unit"):
            raise GraphError(f"Backward takes a layer, not {layer!r}.")
        super().__init__(name=name, force_numpy=layer.force_numpy)
        self.layer: Layer = layer
        self.only_in_training = False
        """Set it if the unit never runs on batches of validation or test. Those then keep nothing for it."""
        self._shares = GradientShares(self, ())
        layer.backward_unit = self

    def prepare(self) -> None:
        layer, output = self.layer, self.layer.output
        if layer._backend_run is None:
            raise GraphError(f"{layer} must come before it in the same workflow.")
        if layer._differentiated and not (output._gradient_writers or output.gradient.kept or output.gradient._writes):
            raise GraphError(
                f"nothing before it writes the gradient of {layer}'s output. Between a layer and the loss, every "
                "unit must be a Layer with a Backward unit, and those must run last layer first. If a unit of your own "
                "writes that gradient, call output.gradient.keep()."
            )
        output._gradient_reader = self
        for tensor in layer._tensors():
            tensor._gradient_writers.pop(self, None)  # the layer may have been frozen since
        frozen = layer._tensors() if layer.frozen and layer._differentiated else []
        self._shares = GradientShares(self, [*layer._input_arrays, *layer.parameters()], frozen)

    def run(self) -> None:
        self._shares.begin()
        super().run()
        self.layer.output._gradient_terms.clear()

    def numpy_run(self) -> None:
        layer = self.layer
        if not layer._differentiated:
            return
        if layer._ends:
            layer._ends.numpy_clear(layer.output.gradient)
        with self._shares.on_numpy():
            dx = layer.numpy_backward(layer._values(layer.output.gradient))
            if layer.input_gradient is not None and dx is not None:
                layer.input_gradient.write(dx)

    def launches(self, target: Target) -> Iterator[Launch]:
        layer = self.layer
        if layer._differentiated and not layer.fused_into:
            if layer._ends:
                yield layer._ends.clear_launch(target, layer.output.gradient)
            yield from self._shares.on_device(target, layer.backward_launches(target))
