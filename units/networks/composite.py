"""A network that serves as a layer."""

from __future__ import annotations

from typing import Any, Self

from numpy.typing import ArrayLike

from veles_lite.array import Array, Values, as_numbers
from veles_lite.devices.device import Device
from veles_lite.errors import GraphError, blame
from veles_lite.flow.unit import Unit
from veles_lite.flow.workflow import Workflow
from veles_lite.units.batches.calls import Calls, fitting_gradient
from veles_lite.units.batches.tensor import Tensor
from veles_lite.units.layers.layer import Layer
from veles_lite.units.layers.recurrent.recurrence import Recurrence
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
        # A backward pass may be asked for after any call, and needs the arrays that fusion would drop.
        self.fuse = False
        self.backward_unit: Workflow | None = None
        self._calls = Calls(self)
        self._twin: Composite | None = None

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

    def _lay_out(self, network: Network, source: Source) -> Source:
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

    def twin(self) -> Self:
        """A new network of the same form, which shares this one's weights. Their gradients add up."""
        network = self._network.copy()
        for layer in network.layers:
            layer.name = None
        args, kwargs = self._arguments
        twin = type(self).__new__(type(self), *args, **(kwargs | {"name": None}))
        Composite.__init__(twin, network)
        return twin

    def __call__(
        self,
        x: ArrayLike,
        device: Device | str | None = None,
        *,
        training: bool | None = None,
        carry: bool | None = None,
    ) -> Values:
        """As for a layer. With `carry=True`, recurrent layers go on from where the last call ended."""
        with self._calls.lock:
            # A twin does the work, so that its own layers stay free to join a workflow, or undisturbed in theirs.
            if self._twin is None or self._twin_holdings != self._holdings():
                self._twin_holdings: object = self._holdings()
                self._twin = Composite(self._network.copy(), name=self.name)
            twin, first = self._twin, self.layers[0]
            for layer, copy in zip(self.layers, twin.layers, strict=True):
                if isinstance(layer, Recurrence) and isinstance(copy, Recurrence):
                    copy.carry = layer.carry if carry is None else bool(carry)
            if device is None and not hasattr(twin, "device") and first.workflow is not None:
                device = getattr(first.workflow, "device", None)
            if training is None:
                training = not any(layer._serves_a_workflow() for layer in self.layers)
            with blame(self):
                twin._calls.fire(device, training, input=x)
            return twin.output.read().copy()

    def one(self, x: ArrayLike, device: Device | str | None = None, **modes: Any) -> Values:
        """The output for a single sample, by default in evaluation."""
        sample: Values = self(as_numbers(x, "The input")[None], device, **{"training": False} | modes)[0]
        return sample

    def backward(self, dy: ArrayLike) -> Values:
        """The input's gradient for the last call, given the output's. It also sets the parameters' gradients."""
        with self._calls.lock:
            fired = self._twin or self
            with blame(self):
                if fired._schedule is None or fired.workflow is not None:
                    raise GraphError("call it on a batch before backward.")
                values = fitting_gradient(dy, fired.output)
            assert isinstance(fired.input, Tensor)
            fired.input.gradient.allocate(fired.input.shape, fired.output.dtype)
            for layer in fired.layers:
                layer._allocate_gradients()
            fired.output.gradient.write(values)
            backward = fired.backward_unit or fired._backward_workflow(None)
            if backward._schedule is None:
                backward.initialize(fired.device, fuse=False)
            backward.run()
            return fired.input.gradient.read().copy()

    def initialize(self, device: Device | str = "auto", *, seed: int | None = None, fuse: bool | None = None) -> None:
        self._twin = None
        if self.workflow is None:
            with blame(self):
                self._check_demands()
            # Branches add up their input's gradient in a Tensor.
            self.input = self.input if isinstance(self.input, Tensor) else Tensor(self.input.read())
            self.input.gradient._release()
            if self.backward_unit is not None:
                self.backward_unit._schedule = None
        super().initialize(device, seed=seed, fuse=fuse)

    def _holdings(self) -> object:
        return [layer._holdings() for layer in self.layers]

    def _survey(self) -> tuple[list[Unit], list[Unit]]:
        """Only now is it certain that it is to be a workflow of its own."""
        if not self.end_point._sources:
            self.end_point.link_from(self._network.wire(self.start_point, self, "input"))
        return super()._survey()

    def _backward_workflow(self, name: str | None) -> Workflow:
        self._survey()
        self.backward_unit = flow = Workflow(name=name or (self.name and f"{self.name}_backward"))
        last: Unit = flow.start_point
        for unit in self._network.backward_units():
            last = unit.link_from(last)
        flow.end_point.link_from(last)
        return flow
