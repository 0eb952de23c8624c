"""A network that serves as a layer."""

from __future__ import annotations

from functools import partial
from typing import Any, Self

import numpy as np

from veles_lite.array import TRACE, Array
from veles_lite.devices.device import Device
from veles_lite.errors import BadFormatError, GraphError, VelesError, blame
from veles_lite.flow.checks import check_demands
from veles_lite.flow.unit import Unit, wiring
from veles_lite.flow.workflow import Workflow
from veles_lite.locks import Lock
from veles_lite.units.batches.calls import write_gradient
from veles_lite.units.batches.feed import Batch
from veles_lite.units.batches.tensor import Tensor
from veles_lite.units.layers.applying import call_in_a_trace
from veles_lite.units.layers.calls import FunctionCalls, on_one_sample
from veles_lite.units.layers.holdings import output_of, whole_state
from veles_lite.units.layers.layer import Layer
from veles_lite.units.networks.network import Network, Source

_NOT_COPIED = {"input", "output", "backward_unit", "_network", "_lock", "_calls", "_stands_by"}


class Composite(Workflow):
    """Inside a Training or another composite, it dissolves: its layers become units of that graph.

    Linked by hand, it is a nested workflow with an `input` and an `output`. It can be called as a layer can.
    """

    NESTS = True

    input: Array

    def __init__(self, network: Network, *, name: str | None = None) -> None:
        super().__init__(name=name)
        if not network.layers:
            raise GraphError(f"{self} needs at least one layer.")
        self.demand("input")
        self._network, self.output = network, output_of(network.layers[-1])
        self.backward_unit: Workflow | None = None
        self._lock, self._calls = Lock(), FunctionCalls(self, partial(network.apply, owner=self))
        self._stands_by = False

    @property
    def layers(self) -> list[Layer]:
        """Its plain layers, those of all branches, in firing order."""
        return self._network.layers

    def __getitem__(self, key: str | int) -> Unit:
        """A layer by its place in `layers`, or a layer or a block by its name."""
        if isinstance(key, int):
            return self.layers[key]
        named = self._network.blocks | {layer.name: layer for layer in self.layers}
        return named.get(key) or super().__getitem__(key)

    def lay_out(self, network: Network, source: Source) -> Source:
        network.blocks |= self._network.blocks | ({self.name: self} if self.name else {})
        for layer, sources in self._network.sources.items():
            network.join(layer, [own or source for own in sources])
        return layer

    def parameters(self) -> list[Tensor]:
        return list(dict.fromkeys(tensor for layer in self.layers for tensor in Layer.parameters(layer)))

    def state(self) -> dict[str, Array]:
        states = ((layer.name or place, whole_state(layer)) for place, layer in enumerate(self.layers))
        return {f"{owner}/{name}": array for owner, state in states for name, array in state.items()}

    def freeze(self, frozen: bool = True) -> Self:
        """Freeze each of its layers."""
        for layer in self.layers:
            Layer.freeze(layer, frozen)
        return self

    def tune(self, *, rate_factor: float | None = None, weight_decay: float | None = None) -> Self:
        """Tune each of its layers."""
        for layer in self.layers:
            Layer.tune(layer, rate_factor=rate_factor, weight_decay=weight_decay)
        return self

    def on_device(self, device: Device | str) -> Self:
        """Put each of its layers there."""
        for layer in self.layers:
            layer.on_device(device)
        return super().on_device(device)

    def twin(self) -> Self:
        """A new network of the same form, which shares this one's weights. Their gradients add up."""
        network = self._network.copy()
        for layer in network.layers:
            layer.name = None
        args, kwargs = wiring(self).arguments
        twin = type(self).__new__(type(self), *args, **(kwargs | {"name": None}))
        Composite.__init__(twin, network)
        return twin

    def __call__(
        self, x: Any, device: Device | str | None = None, *, training: bool | None = None, carry: bool | None = None
    ) -> Any:
        """As for a layer. With `carry=True`, recurrent layers go on from where the last call ended.

        Its layers' own arrays stay as they are, so they are free to join a workflow, or undisturbed in theirs.
        """
        if device is not None and not isinstance(device, (Device, str)):
            raise BadFormatError(f"{self} takes one input, which may be a dict. Write a Layer that takes several.")
        if TRACE.get() is not None:
            apply = partial(self._network.apply, owner=self)
            return call_in_a_trace(self, apply, (x,), {}, training=training, carry=carry)
        calls = self._calls
        with self._lock:
            device = device or calls.device or getattr(self.layers[0].workflow, "device", None) or "auto"
            calls.was_last = True
            try:  # which costs less than a `with`
                return calls.forward((x,), {}, device, training, carry, self.precision)
            except VelesError:
                with blame(self):
                    raise

    def one(self, x: Batch, device: Device | str | None = None, **modes: Any) -> Any:
        """The output for a single sample, by default in evaluation."""
        return on_one_sample(self, x, device, modes)

    def backward(self, dy: Batch) -> Any:
        """The input's gradient for the last call, given the output's. It also sets the parameters' gradients."""
        with self._lock, blame(self):
            if self._calls.was_last or not self._stands_by:
                return self._calls.backward(dy)
            assert isinstance(self.input, Tensor) and self.backward_unit is not None
            write_gradient(self.output, dy)
            self.backward_unit.run()
            return np.array(self.input.gradient)

    def initialize(self, device: Device | str = "auto", *, seed: int | None = None, fuse: bool | None = None) -> None:
        """With no workflow around it, it is ready for `backward` after any firing."""
        self._calls.was_last = False
        self._stands_by = self.workflow is None and (self._stands_by or self.backward_unit is None)
        if self._stands_by:
            with blame(self):
                check_demands(self)
            self.input = self.input if isinstance(self.input, Tensor) else Tensor(self.input.read())
            self.input.gradient.allocate(self.input.shape, self.input.dtype)
            self.backward_workflow(None, on_standby=True)
        super().initialize(device, seed=seed, fuse=fuse)
        if self._stands_by and self.backward_unit is not None:
            self.backward_unit.initialize(self.device)

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the layers, and belongs to no workflow."""
        engines = {*vars(Workflow()), "device", *_NOT_COPIED} - {"name", "precision"}
        attributes = {name: value for name, value in vars(self).items() if name not in engines}
        return {"network": self._network, "arguments": wiring(self).arguments, "attributes": attributes}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Composite.__init__(self, state["network"])
        wiring(self).arguments = state["arguments"]
        vars(self).update(state["attributes"])

    def _warn_of_the_precision(self) -> None:
        """A network alone is no run, so its speed needs no comment."""

    def _keeps_all_arrays(self) -> bool:
        return True

    def _survey(self) -> tuple[list[Unit], list[Unit]]:
        """Only now is it certain that it is to be a workflow of its own."""
        if not wiring(self.end_point).sources:
            self.end_point.link_from(self._network.wire(self.start_point, self, "input"))
        return super()._survey()

    def backward_workflow(self, name: str | None, on_standby: bool = False) -> Workflow:
        self._survey()
        self.backward_unit = flow = Workflow(name=name or (self.name and f"{self.name}_backward"))
        last: Unit = flow.start_point
        for unit in self._network.backward_units():
            last, unit.on_standby = unit.link_from(last), on_standby
        flow.end_point.link_from(last)
        return flow
