"""What a layer has learned: its own arrays and those of its sub-layers, and sharing them with twins."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from veles_lite import limits, settings
from veles_lite.array import Array, Shape, as_numbers
from veles_lite.errors import BadFormatError, GraphError, blame, shape_text
from veles_lite.flow.links import data_links
from veles_lite.flow.unit import Unit, constructor_arguments, wiring
from veles_lite.ops import recording
from veles_lite.ops.graph import Value
from veles_lite.ops.sizes import BatchSize, Steps, as_shape
from veles_lite.units.batches.arguments import plain_settings
from veles_lite.units.batches.batch_unit import BatchUnit
from veles_lite.units.batches.tensor import Tensor
from veles_lite.units.layers.sublayers import units_in, with_units_replaced
from veles_lite.units.layers.tracer import current_tracer

Init: TypeAlias = ArrayLike | Callable[[np.random.Generator, Shape], ArrayLike]


def uniform(bound: float) -> Init:
    return lambda random, shape: random.uniform(-bound, bound, shape)


def normal(deviation: float) -> Init:
    return lambda random, shape: random.normal(0, deviation, shape)


class Stateful(BatchUnit):
    """The half of `Layer` that keeps state."""

    RUNNING: ClassVar[tuple[str, ...]] = ()
    """The part of `STATE` that follows the training batches, unless the layer is frozen. Ranks average it."""
    TRAINED: ClassVar[tuple[str, ...]] = ()
    """The part of `STATE` that is a Tensor from the layer's construction on, so it can be written or shared at once."""

    def __init__(self, *, name: str | None = None, force_numpy: bool = False) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        self.frozen, self.rate_factor = False, 1.0
        self.weight_decay: float | None = None
        self.input_names = ["input"]
        self.part_of: tuple[Stateful, str] | None = None
        """For a sub-layer: the layer that holds it, and under which path."""
        self._made: dict[str, Array] = {}  # state beyond STATE, which twins share even before it exists
        self._listed: list[Tensor] | None = None
        vars(self).update({name: Tensor(owner=self) for name in self.TRAINED})

    def parameter(self, name: str, shape: int | Sequence[int], *, init: Init, trainable: bool = True) -> Value:
        """In `forward`: the weights of this name, which are also a `Tensor` attribute from then on.

        At first they are `init`: a number, an array, or a function of a numpy generator and the shape. Values that the
        attribute was given beforehand stay.
        """
        tracer, sizes = current_tracer("parameter()"), as_shape(shape, least=1)
        if any(isinstance(size, Steps) for size in sizes):
            raise BadFormatError(
                "it takes sequences of unequal length as (batch, time, features), since its weights can't depend on "
                "their length. Put an Embedding or a Reshape before it."
            )
        if any(isinstance(size, BatchSize) for size in sizes):
            raise BadFormatError(f"the shape of its {name} goes by the size of the batch. Leave out x.shape[0].")
        array = self._state_array(name, trainable)
        if not array.allocated:
            if limits.ALLOWANCE.get():
                raise BadFormatError(f"its file has no values for its {name}.")
            Array().allocate(sizes)  # refuses too large a shape before any values are drawn
            values = as_numbers(
                init(self.random(*name.encode()), sizes) if callable(init) else init, f"The init of {name}"
            )
            if values.shape != sizes[len(sizes) - values.ndim :]:
                raise BadFormatError(f"its {name} is {shape_text(sizes)}, but init gives {shape_text(values.shape)}.")
            array.allocate(sizes, tracer.dtype)
            # Rounded to float32 first, so that a float64 reference starts from the same values.
            array.write(np.broadcast_to(values.astype(np.float32), sizes))
        elif array.shape != sizes:
            raise BadFormatError(
                f"its {name} array is {shape_text(array.shape)}, but this input needs {shape_text(sizes)}."
            )
        elif array.dtype.kind != "f":
            values = array.read()
            array.allocate(sizes, tracer.dtype)
            array.write(values)
        with recording.step("parameter", self, name) as made:
            return made(tracer.load(array))

    def draw_counter(self) -> Array:
        """How many firings have drawn random values."""
        counter = self._state_array("draws", trainable=False)
        counter.allocate([1], np.int32)
        return counter

    def sub_layers(self) -> dict[str, Stateful]:
        """Those that it holds, and that they hold, by path. A network stands for its layers."""
        found: dict[str, Stateful] = {}
        waiting: list[tuple[str, Stateful]] = [("", self)]
        for prefix, holder in waiting:
            for path, unit in units_in(holder) if holder.defines_forward() else ():
                listed = {path: unit} if isinstance(unit, Stateful) else _numbered(path, getattr(unit, "layers", ()))
                for label, layer in listed.items():
                    if layer is not self and layer not in found.values():
                        found[prefix + label] = layer
                        waiting.append((f"{prefix}{label}/", layer))
                        layer.part_of = layer.part_of or (None if layer.workflow else (holder, label))
        return found

    def defines_forward(self) -> bool:
        return True

    def own_state(self) -> dict[str, Array]:
        return {name: array for name in dict.fromkeys([*self.STATE, *self._made]) if (array := self._wrapped(name))}

    def state(self) -> dict[str, Array]:
        """The arrays that `STATE` names, those that `parameter` has made, and those of sub-layers."""
        parts = self.sub_layers().items()
        inner = {f"{path}/{name}": a for path, part in parts for name, a in part.own_state().items() if a.allocated}
        return self.own_state() | inner

    def state_array(self, path: str, trainable: bool) -> Array:
        """The array that `state` has under this key, or will have once `forward` has asked for it."""
        owner, _, name = path.rpartition("/")
        return self.sub_layers()[owner].state_array(name, trainable) if owner else self._state_array(name, trainable)

    def share_state(self, path: str, array: Array) -> None:
        owner, _, name = path.rpartition("/")
        if owner:
            self.sub_layers()[owner].share_state(name, array)
        else:
            setattr(self, name, array)
            self._made.update({} if name in self.STATE else {name: array})

    def tensors(self) -> list[Tensor]:
        """Those of its state that have gradients, frozen or not."""
        return [*dict.fromkeys(array for array in self.state().values() if isinstance(array, Tensor))]

    def trained_tensors(self) -> list[Tensor]:
        tensors = (t for layer in self._unfrozen() for t in layer.own_state().values() if t.allocated or layer is self)
        return [*dict.fromkeys(tensor for tensor in tensors if isinstance(tensor, Tensor))]

    def running_arrays(self) -> list[Array]:
        return [getattr(layer, name) for layer in self._unfrozen() for name in layer.RUNNING]

    def parameters(self) -> list[Tensor]:
        """What an optimizer trains: its tensors and those of its sub-layers, unless they are frozen.

        Those that `parameter` makes, and those of sub-layers, exist only once the layer was initialized or called.
        """
        tensors = self.trained_tensors()
        self._listed = None if wiring(self).ready or self.frozen else tensors
        return tensors

    def unlisted_tensors(self) -> list[Tensor]:
        """Those that came into being after the last call of `parameters`."""
        return [] if self._listed is None else [t for t in self.trained_tensors() if t not in self._listed]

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

    def tuning_of(self, tensor: Tensor) -> tuple[float, float | None]:
        """The rate's factor and the decay. On the way down to a sub-layer, factors multiply and the last decay wins."""
        parts = self.sub_layers()
        home = next((path for path, part in parts.items() if tensor in part.own_state().values()), "")
        chain = [self, *(part for path, part in parts.items() if f"{home}/".startswith(f"{path}/"))]
        decays = [layer.weight_decay for layer in chain if layer.weight_decay is not None]
        return float(np.prod([layer.rate_factor for layer in chain])), decays[-1] if decays else None

    def twin(self) -> Self:
        """A new layer with the same settings, which shares this one's weights. Their gradients add up."""
        twin = self.twin_among({})
        twin.name = None
        return twin

    def twin_among(self, twins: Mapping[Unit, Unit]) -> Self:
        """A twin of the same name. Where this layer refers to other units, it takes their twins."""
        arguments: dict[str, Any] = constructor_arguments(self)
        for name in self.UNIT_ARGUMENTS:
            if (other := arguments.get(name)) is not None:
                arguments[name] = twins.get(other, other)
        twin, holding = type(self)(**arguments), {path.partition("/")[0] for path, _ in units_in(self)}
        for name, value in vars(self).items():
            if name in holding and self.defines_forward():
                setattr(twin, name, with_units_replaced(value, lambda unit: twins.get(unit) or _twin_of(unit)))
            elif (
                not name.startswith("_")
                and name not in ("part_of", "inherited", "added_losses")
                and not isinstance(value, Array | Unit)
            ):
                setattr(twin, name, value)  # settings may have changed since construction
        vars(twin).update(self.own_state(), _made=self._made)
        borrowed: dict[str, tuple[Unit, str]] = {name: (self, name) for name in wiring(self).demands}
        borrowed |= {name: (twins.get(slot.unit, slot.unit), slot.name) for name, slot in data_links(self)}
        for name, (unit, theirs) in borrowed.items():
            if name not in self.input_names:
                twin.link_attrs(unit, (name, theirs))
        return twin

    def cache_key(self) -> object:
        """Its settings and weights. When they change, what was compiled for its calls is out of date."""
        own = {name: value for name, value in plain_settings(self).items() if name not in ("part_of", "carry")}
        return own, [part.cache_key() for path, part in self.sub_layers().items() if part.part_of == (self, path)]

    @property
    def path(self) -> str:
        return f"{self.part_of[0].path}/{self.part_of[1]}" if self.part_of else super().path

    def __str__(self) -> str:
        return f"{self.path} ({type(self).__name__})" if getattr(self, "part_of", None) else super().__str__()

    def _run_seed(self) -> int:
        layer = self
        while layer.part_of:
            layer = layer.part_of[0]
        return layer.workflow.seed if layer.workflow else 0

    def _state_names(self) -> Iterable[str]:
        return self.own_state()

    def _unfrozen(self) -> list[Stateful]:
        parts = {} if self.frozen else {"": self, **self.sub_layers()}
        frozen = [f"{path}/" for path, part in parts.items() if part.frozen]
        return [part for path, part in parts.items() if not f"{path}/".startswith(tuple(frozen))]

    def _state_array(self, name: str, trainable: bool) -> Array:
        if name not in self.STATE and name not in self._made:
            given = getattr(self, name, None)
            if (
                name in ("input", "output")
                or not name.isidentifier()
                or not isinstance(given, Array | np.ndarray | None)
            ):
                raise GraphError(f"a parameter can't be named {name!r}. Choose an attribute name that is free.")
            self._made[name] = Tensor(owner=self) if trainable else Array()
        if (array := self._wrapped(name)) is None:
            setattr(self, name, array := Tensor(owner=self) if trainable else Array())
        return array

    def _wrapped(self, name: str) -> Array | None:
        """Plain values may have been assigned in an array's place."""
        given = getattr(self, name, None)
        if given is None and name in self._made:
            setattr(self, name, given := self._made[name])
        trainable = isinstance(self._made[name], Tensor) if name in self._made else name in self.TRAINED
        if given is not None and not isinstance(given, Tensor if trainable else Array):
            values = given.read() if isinstance(given, Array) else given
            setattr(self, name, given := Tensor(values, owner=self) if trainable else Array(values))
        return given


def _numbered(path: str, layers: Iterable[object]) -> dict[str, Stateful]:
    return {f"{path}/{place}": layer for place, layer in enumerate(layers) if isinstance(layer, Stateful)}


def _twin_of(unit: Any) -> Any:
    return unit.twin() if hasattr(unit, "twin") else unit
