"""A network that serves as a layer."""

from __future__ import annotations

from typing import Any, Self, overload

from veles_lite.array import Array, as_numbers
from veles_lite.compiler.precision import require_precision
from veles_lite.devices.device import Device
from veles_lite.errors import GraphError, blame
from veles_lite.flow.checks import check_demands
from veles_lite.flow.unit import Unit, wiring
from veles_lite.flow.workflow import Workflow
from veles_lite.ops.graph import Value
from veles_lite.units.batches.calls import Calls, write_gradient
from veles_lite.units.batches.feed import Batch
from veles_lite.units.batches.parts import each_part, first_part
from veles_lite.units.batches.tensor import Tensor
from veles_lite.units.layers.function import FunctionCalls
from veles_lite.units.layers.layer import Layer
from veles_lite.units.networks.network import Network, Source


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
        self._network, self.output = network, network.layers[-1].output
        self.backward_unit: Workflow | None = None
        self._calls, self._function_calls = Calls(self), FunctionCalls()
        self._was_called = self._stands_by = False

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
        return list(dict.fromkeys(tensor for layer in self.layers for tensor in layer.parameters()))

    def state(self) -> dict[str, Array]:
        states = ((layer.name or place, layer.state()) for place, layer in enumerate(self.layers))
        return {f"{owner}/{name}": array for owner, state in states for name, array in state.items()}

    def freeze(self, frozen: bool = True) -> Self:
        """Freeze each of its layers."""
        for layer in self.layers:
            layer.freeze(frozen)
        return self

    def tune(self, *, rate_factor: float | None = None, weight_decay: float | None = None) -> Self:
        """Tune each of its layers."""
        for layer in self.layers:
            layer.tune(rate_factor=rate_factor, weight_decay=weight_decay)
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

    @overload
    def __call__(self, x: Value) -> Value: ...

    @overload
    def __call__(
        self,
        x: Batch,
        device: Device | str | None = None,
        *,
        training: bool | None = None,
        carry: bool | None = None,
    ) -> Any: ...

    def __call__(
        self, x: Any, device: Device | str | None = None, *, training: bool | None = None, carry: bool | None = None
    ) -> Any:
        """As for a layer. With `carry=True`, recurrent layers go on from where the last call ended.

        Its layers' own arrays stay as they are, so they are free to join a workflow, or undisturbed in theirs.
        """
        if isinstance(first_part(x), Value):
            return self._network.apply(x)
        with self._calls.lock, blame(self):
            calls, layers = self._function_calls, self.layers
            opened = self._calls.open(device or calls.device or getattr(layers[0].workflow, "device", None))
            training = not any(layer.serves_a_workflow() for layer in layers) if training is None else training
            self._was_called = True
            require_precision(self.precision, training=True)
            return calls.forward(self._network.apply, self._cache_key, x, opened, training, carry, self.precision)

    def one(self, x: Batch, device: Device | str | None = None, **modes: Any) -> Any:
        """The output for a single sample, by default in evaluation."""
        batch = each_part(lambda part: as_numbers(part, "The input")[None], x)
        return each_part(lambda part: part[0], self(batch, device, **{"training": False} | modes))

    def backward(self, dy: Batch) -> Any:
        """The input's gradient for the last call, given the output's. It also sets the parameters' gradients."""
        with self._calls.lock, blame(self):
            if self._was_called or not self._stands_by:
                return self._function_calls.backward(dy)
            assert isinstance(self.input, Tensor) and self.backward_unit is not None
            write_gradient(self.output, dy)
            self.backward_unit.run()
            return self.input.gradient.read().copy()

    def initialize(self, device: Device | str = "auto", *, seed: int | None = None, fuse: bool | None = None) -> None:
        """With no workflow around it, it is ready for `backward` after any firing."""
        self._was_called = False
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

    def _warn_of_the_precision(self) -> None:
        """A network alone is no run, so its speed needs no comment."""

    def _keeps_all_arrays(self) -> bool:
        return True

    def _cache_key(self) -> object:
        return [(layer.cache_key(), layer.state(), getattr(layer, "carry", None)) for layer in self.layers]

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
