"""The life cycle that all layers share."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from veles_lite.array import Array, Shape, Values, as_numbers
from veles_lite.devices.device import Device, Target
from veles_lite.errors import BadFormatError, GraphError, blame, shape_text
from veles_lite.flow.readers import Readers
from veles_lite.flow.unit import Unit
from veles_lite.kernels.kernel_unit import KernelUnit
from veles_lite.kernels.launch import Launch
from veles_lite.kernels.program import Program
from veles_lite.units.batch_unit import BatchUnit
from veles_lite.units.tensor import Tensor, live_of


class Layer(BatchUnit):
    """Turns a batch `input` into a batch `output`. A `Backward` unit runs its backward pass.

    A subclass supplies `output_shape`, `numpy_forward` and `numpy_backward`, and for devices `forward_launches`
    and `backward_launches`.
    """

    def __init__(self, *, name: str | None = None, force_numpy: bool = False) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        self.output = Tensor(owner=self)
        self.backward_unit: Backward | None = None
        self.fused_into: Layer | None = None
        """The layer whose kernels do this one's work, if any."""
        self._loaded: list[Tensor] = []  # a loader's batch, in case a user's unit doesn't pass the live rows on
        self._twin: Self | None = None
        self._lone_backward: Backward | None = None

    def output_shape(self, shape: Shape) -> Shape:
        """Check the input's shape, set up what depends on it, and give the output's."""
        return shape

    def numpy_forward(self, x: Values) -> Values:
        raise NotImplementedError(f"{self} must define numpy_forward(x)")

    def numpy_backward(self, dy: Values) -> Values | None:
        """Write the parameters' gradients, and return the input's. That may be None if `input_gradient` is."""
        raise NotImplementedError(f"{self} must define numpy_backward(dy)")

    def forward_launches(self, target: Target) -> Iterable[Launch]:
        return KernelUnit.launches(self, target)

    def backward_launches(self, target: Target) -> Iterable[Launch]:
        """From `output.gradient`, write the parameters' gradients, and `input_gradient` unless that is None."""
        return KernelUnit.launches(self, target)

    def parameters(self) -> list[Tensor]:
        """What an optimizer trains: the tensors among `STATE`."""
        return [array for array in self.state().values() if isinstance(array, Tensor)]

    def prepare(self) -> None:
        super().prepare()
        if self.backward_unit is self._lone_backward:
            self.backward_unit = None
        self._lone_backward = self._twin = None
        self.output.allocate(self.output_shape(self.input.shape), self.dtype)
        self.output.gradient_writer = None
        batches = [batch for batch in self._loaded if batch.shape[0] == self.input.shape[0]]
        self.live = self.output.live = live_of(self.input, *batches)
        if self.backward_unit is not None:
            self._allocate_gradients()

    def numpy_run(self) -> None:
        with np.errstate(all="ignore"):  # NaN and infinity pass through, as they do on devices
            self.output.write(self.numpy_forward(self.values(self.input)))

    def launches(self, target: Target) -> Iterable[Launch]:
        return () if self.fused_into else self.forward_launches(target)

    def __call__(self, x: ArrayLike, device: Device | str | None = None) -> Values:
        """The output for a numpy batch. The device is the last one used, or at first "auto"."""
        layer = self._alone()
        with blame(self):
            layer._run_alone(device, input=x)
        return layer.output.read().copy()

    def one(self, x: ArrayLike, device: Device | str | None = None) -> Values:
        """The output for a single sample."""
        sample: Values = self(as_numbers(x, "The input")[None], device)[0]
        return sample

    def backward(self, dy: ArrayLike) -> Values:
        """The input's gradient for the last call, given the output's. It also sets the parameters' gradients."""
        layer = self._alone()
        with blame(self):
            if layer._backend_run is None:
                raise GraphError("call the layer on a batch before backward.")
            dy = as_numbers(dy, "The output's gradient")
            if dy.shape != layer.output.shape:
                raise BadFormatError(
                    f"a {shape_text(dy.shape)} gradient doesn't fit its {shape_text(layer.output.shape)} output."
                )
            layer._allocate_gradients()
            layer._own_input_gradient.allocate(layer.input.shape, layer.dtype)
            layer.output.gradient.write(dy)
            if layer._lone_backward is None:
                layer._lone_backward = Backward(layer)
                layer._lone_backward.initialize(layer.device)
            layer._lone_backward.run()
        assert layer.input_gradient is not None
        return layer.input_gradient.read().copy()

    def twin(self, twins: Mapping[Unit, Unit]) -> Self:
        """A fresh layer that shares this one's weights. Where it refers to other units, it takes their twins."""
        arguments: dict[str, Any] = self._constructor_arguments()
        for name in self.UNIT_ARGUMENTS:
            if (other := arguments.get(name)) is not None:
                arguments[name] = twins.get(other, other)
        twin = type(self)(**arguments)
        for name, value in vars(self).items():
            # Settings may have changed since construction.
            if not name.startswith("_") and not isinstance(value, Array | Unit | Program):
                setattr(twin, name, value)
        for name, array in self.state().items():
            setattr(twin, name, array)
        borrowed: dict[str, tuple[Unit, str]] = {name: (self, name) for name in self._demands}
        borrowed |= {name: (twins.get(slot.unit, slot.unit), slot.name) for name, slot in self._data_links()}
        for name, (unit, theirs) in borrowed.items():
            if name != "input":
                twin.link_attrs(unit, (name, theirs))
        return twin

    @property
    def runs_plainly(self) -> bool:
        return super().runs_plainly and not (self.backward_unit and self.backward_unit._gated())

    def _rebind(self) -> None:
        backward = None if self.backward_unit is self._lone_backward else self.backward_unit
        if backward and any(name in self.STATE and getattr(self, name) is not old for name, old in self._inputs):
            raise GraphError("an optimizer may hold its old weights. Use weights.write(), or initialize the workflow.")
        self.initialize(self.device)
        if backward:
            backward._rebind()

    def _launches_like(self, kind: type[Layer]) -> bool:
        """Whether a subclass has left the launches of `kind` as they are."""
        methods = ("launches", "forward_launches", "backward_launches")
        return all(getattr(type(self), method) is getattr(kind, method) for method in methods)

    def _pin(self) -> None:
        """Refuse gates from now on, since an optimization relies on there being none."""
        for unit in filter(None, (self, self.backward_unit)):
            unit._optimized = True

    def _reset_optimizations(self) -> None:
        super()._reset_optimizations()
        self.fused_into = None
        self.output._restore()
        self.output.gradient._restore()

    def _optimize(self, readers: Readers) -> None:
        """Offer the output and its gradient for reuse, if only layers and losses see them."""
        arrays = self.output, self.output.gradient
        users = [unit for unit in readers[self.output] if isinstance(unit, BatchUnit) and unit.runs_plainly]
        if all(readers.private(array, users) for array in arrays):
            for array in arrays:
                array._transient = True

    def _alone(self) -> Self:
        """The layer that serves direct calls. One that is wired into a graph leaves them to a twin."""
        if self.workflow is None and "input" not in dict(self._data_links()):
            return self
        if self._twin is None:
            others = {slot.unit for name, slot in self._data_links() if name != "input"}
            self._twin = self.twin({other: other._alone() for other in others if isinstance(other, Layer)})
        return self._twin

    def _allocate_gradients(self) -> None:
        for tensor in [self.output, *self.parameters()]:
            tensor.gradient.allocate(tensor.shape, tensor.dtype)


class Backward(KernelUnit):
    """Runs a layer's backward pass: from the gradient of its output to those of its parameters and input."""

    MAPPING = ("backward",)
    UNIT_ARGUMENTS = ("layer",)

    def __init__(self, layer: Layer, *, name: str | None = None) -> None:
        if not isinstance(layer, Layer):
            raise GraphError(f"Backward takes a layer, not {layer!r}.")
        super().__init__(name=name, force_numpy=layer.force_numpy)
        self.layer = layer
        self.only_in_training = False
        """Set it if the unit never runs on batches of validation or test. Those then keep nothing for it."""
        layer.backward_unit = self

    def prepare(self) -> None:
        output = self.layer.output
        if not output.gradient.allocated:
            raise GraphError(f"{self.layer} must come before it in the same workflow.")
        if output.gradient_writer is None and not (output.gradient.kept or output.gradient._writes):
            raise GraphError(
                f"nothing before it writes the gradient of {self.layer}'s output. Between a layer and the loss, every "
                "unit must be a Layer with a Backward unit, and those must run last layer first. If a unit of your own "
                "writes that gradient, call output.gradient.keep()."
            )
        for array in [self.layer.input, *self.layer.parameters()]:
            self.layer.claim_gradient(array)

    def numpy_run(self) -> None:
        layer = self.layer
        with np.errstate(all="ignore"):
            dx = layer.numpy_backward(layer.values(layer.output.gradient))
        if layer.input_gradient is not None and dx is not None:
            layer.input_gradient.write(dx)

    def launches(self, target: Target) -> Iterable[Launch]:
        return () if self.layer.fused_into else self.layer.backward_launches(target)
