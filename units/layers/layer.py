"""The life cycle that all layers share."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from veles_lite import settings
from veles_lite.array import Array, Shape, Values, as_numbers
from veles_lite.devices.device import Device, Target
from veles_lite.errors import BadFormatError, GraphError, blame
from veles_lite.flow.kernel_unit import KernelUnit
from veles_lite.flow.readers import Readers
from veles_lite.flow.unit import Unit
from veles_lite.kernels.launch import Launch
from veles_lite.kernels.program import Program
from veles_lite.units.batches.batch_unit import BatchUnit
from veles_lite.units.batches.calls import fitting_gradient
from veles_lite.units.batches.tensor import Tensor, gradient_of, input_text, lengths_of, live_of
from veles_lite.units.layers.backward import Backward
from veles_lite.units.layers.ends import Ends


class Layer(BatchUnit):
    """Turns a batch `input` into a batch `output`. A `Backward` unit runs its backward pass.

    A subclass supplies `output_shape`, `numpy_forward` and `numpy_backward`, and for devices `forward_launches`
    and `backward_launches`.
    """

    VALUE_BY_VALUE: ClassVar[bool] = False
    """Whether it mixes no values along an axis. Only then can it take sequences that aren't (batch, time, features)."""
    RUNNING: ClassVar[tuple[str, ...]] = ()
    """The part of `STATE` that follows the training batches, unless the layer is frozen. Ranks average it."""

    def __init__(self, *, name: str | None = None, force_numpy: bool = False) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        self.output = Tensor(owner=self)
        self.frozen, self.rate_factor = False, 1.0
        self.weight_decay: float | None = None
        self.backward_unit: Backward | None = None
        self.fused_into: Layer | None = None
        """The layer whose kernels do this one's work, if any."""
        self._input_names = ["input"]
        self._ends: Ends | None = None
        self._loaded: list[Tensor] = []  # a loader's batch, in case a user's unit doesn't pass the live rows on
        self._twin: Self | None = None
        self._lone_backward: Backward | None = None

    def output_shape(self, shape: Shape) -> Shape:
        """Check the input's shape, set up what depends on it, and give the output's."""
        return shape

    def output_lengths(self, lengths: Values) -> Values | None:
        """For sequences of these lengths, those of the output, or None if the layer sums each one up."""
        if self.output.shape[:2] != self.input.shape[:2]:
            raise BadFormatError(
                'it would take the padding of shorter sequences for data. Use steps="last" or a global pool.'
            )
        return lengths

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

    def _tensors(self) -> list[Tensor]:
        """The tensors among `STATE`."""
        return [array for array in self.state().values() if isinstance(array, Tensor)]

    def parameters(self) -> list[Tensor]:
        """What an optimizer trains: its tensors, unless the layer is frozen."""
        return [] if self.frozen else self._tensors()

    def freeze(self, frozen: bool = True) -> Self:
        """From the next `initialize` on, this layer doesn't train its weights. Gradients still pass through."""
        self.frozen = bool(frozen)
        return self

    def tune(self, *, rate_factor: float | None = None, weight_decay: float | None = None) -> Self:
        """Train this layer at a multiple of the optimizer's rate, or with its own weight decay."""
        with blame(self):
            if rate_factor is not None:
                self.rate_factor = settings.number("rate_factor", rate_factor)
            if weight_decay is not None:
                self.weight_decay = settings.number("weight_decay", weight_decay)
        return self

    @property
    def _input_arrays(self) -> list[Array]:
        return [getattr(self, name) for name in self._input_names]

    @property
    def _differentiated(self) -> bool:
        """Whether a backward pass goes through the layer."""
        return self.output.gradient.allocated

    def prepare(self) -> None:
        super().prepare()
        if self.backward_unit is self._lone_backward:
            self.backward_unit = None
        self._lone_backward = self._twin = None
        self.output.allocate(self.output_shape(self.input.shape), self.dtype)
        self.output._gradient_writers.clear()
        self.output._gradient_reader = None
        batches = [batch for batch in self._loaded if batch.shape[0] == self.input.shape[0]]
        self.live = self.output.live = live_of(self.input, *batches)
        self._find_ends()
        wanted = self.parameters() or any(map(gradient_of, self._input_arrays)) or self.output.gradient.kept
        if self.backward_unit is not None and wanted:
            self._allocate_gradients()
        else:
            self.output.gradient._release()

    def numpy_run(self) -> None:
        with np.errstate(all="ignore"):  # NaN and infinity pass through, as they do on devices
            self.output.write(self.numpy_forward(self._values(self.input)))
        if self._ends:
            self._ends.numpy_measure()
            self._ends.numpy_clear(self.output)

    def launches(self, target: Target) -> Iterator[Launch]:
        if not self.fused_into:
            yield from self.forward_launches(target)
        if self._ends:
            yield from self._ends.measure_launches(target)
            yield self._ends.clear_launch(target, self.output)

    def __call__(self, x: ArrayLike, device: Device | str | None = None, *, training: bool | None = None) -> Values:
        """The output for a numpy batch. The device is the last one used, or at first "auto".

        Dropout, batch norm and augmentation act as in `training`: by default, unless it is part of a workflow.
        """
        with self._calls.lock, blame(self):
            layer = self._alone()
            layer._calls.fire(device, not self._serves_a_workflow() if training is None else training, input=x)
            return layer.output.read().copy()

    def one(self, x: ArrayLike, device: Device | str | None = None, **modes: Any) -> Values:
        """The output for a single sample, by default in evaluation."""
        sample: Values = self(as_numbers(x, "The input")[None], device, **{"training": False} | modes)[0]
        return sample

    def backward(self, dy: ArrayLike) -> Values:
        """The input's gradient for the last call, given the output's. It also sets the parameters' gradients."""
        with self._calls.lock, blame(self):
            layer = self._alone()
            if layer._backend_run is None:
                raise GraphError("call the layer on a batch before backward.")
            values = fitting_gradient(dy, layer.output)
            layer._allocate_gradients()
            layer._own_input_gradient.allocate(layer.input.shape, layer.dtype)
            layer.output.gradient.write(values)
            if layer._lone_backward is None:
                layer._lone_backward = Backward(layer)
                layer._lone_backward.initialize(layer.device)
            layer._lone_backward.run()
            assert layer.input_gradient is not None
            return layer.input_gradient.read().copy()

    def twin(self) -> Self:
        """A new layer with the same settings, which shares this one's weights. Their gradients add up."""
        twin = self._copy({})
        twin.name = None
        return twin

    @property
    def _runs_plainly(self) -> bool:
        return super()._runs_plainly and not (self.backward_unit and self.backward_unit._gated())

    def _copy(self, twins: Mapping[Unit, Unit]) -> Self:
        """A twin of the same name. Where this layer refers to other units, it takes their twins."""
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
            if name not in self._input_names:
                twin.link_attrs(unit, (name, theirs))
        return twin

    def _find_ends(self) -> None:
        self._ends = self.output.lengths = None
        if (lengths := lengths_of(*self._input_arrays)) is None:
            return
        if len(self.input.shape) != 3 and not self.VALUE_BY_VALUE:
            raise BadFormatError(
                f"it takes sequences of unequal length as (batch, time, features), not as a {input_text(self.input)}. "
                "Put an Embedding or a Reshape before it."
            )
        for other in filter(None, map(lengths_of, self._input_arrays)):
            lengths.refuse(
                other.by_origin != lengths.by_origin, self, "comes out of its branches at different lengths."
            )
        if (table := self.output_lengths(np.arange(self.input.shape[1] + 1))) is not None:
            self._ends = Ends(lengths, table)
            self.output.lengths = self._ends.lengths
            lengths.refuse(self._ends.lengths.by_origin == 0, self, "is too short for it. Add padding.")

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
        users = [unit for unit in readers[self.output] if isinstance(unit, BatchUnit) and unit._runs_plainly]
        if all(readers.private(array, users) for array in arrays):
            for array in arrays:
                array._transient = True

    def _alone(self) -> Self:
        """The layer that serves direct calls. One that is wired into a graph leaves them to a twin."""
        if self.workflow is None and "input" not in dict(self._data_links()):
            return self
        if self._twin is None or self._twin_holdings != self._holdings():
            self._twin_holdings: object = self._holdings()
            others = {slot.unit for name, slot in self._data_links() if name not in self._input_names}
            self._twin = self._copy({other: other._alone() for other in others if isinstance(other, Layer)})
        return self._twin

    def _holdings(self) -> object:
        """Its settings and weights. When they change, a twin that serves its calls is out of date."""
        plain = {name: value for name, value in vars(self).items() if isinstance(value, int | float | str | tuple)}
        return {name: value for name, value in plain.items() if name[0] != "_" and name != "carry"}, self.state()

    def _serves_a_workflow(self) -> bool:
        """Whether it, or the layer whose weights it shares, is part of one."""
        return any(unit and unit.workflow for unit in [self, *(tensor.owner for tensor in self._tensors())])

    def _allocate_gradients(self) -> None:
        for tensor in [self.output, *self._tensors()]:
            tensor.gradient.allocate(tensor.shape, tensor.dtype)
