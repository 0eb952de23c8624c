"""The arrays that flow between layers."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from veles_lite.array import Array, Shape, Values
from veles_lite.errors import BadFormatError, shape_text
from veles_lite.flow.gates import ALWAYS, Bool
from veles_lite.flow.precision import floats_of
from veles_lite.flow.unit import Unit
from veles_lite.ops.graph import Value
from veles_lite.ops.pooling import pooling_of
from veles_lite.ops.sizes import Samples, time_of
from veles_lite.ops.steps import Lengths, Steps
from veles_lite.ops.views import with_shape
from veles_lite.ops.window import Window
from veles_lite.transforms.tracing import Trace, untraced


class Live(Array):
    """Three int32, for layers' own kernels: a batch's samples, whether it trains, and its first row among ranks.

    A rank that has no sample left repeats one, and counts 0.
    """

    def __init__(self, rows: int = 0, training: Bool = ALWAYS) -> None:
        super().__init__(np.array([rows, bool(training), 0], np.int32))
        self.training, self.first_row = training, 0
        self.is_shared = False
        """Whether the batch is one rank's slice."""
        self.all_reduce: Callable[[Values], Values] | None = None
        """If batch norms are to standardize by the whole batch: it sums an array over all of its slices."""

    def set(self, rows: int, training: bool) -> None:
        if self.peek()[:2].tolist() != [rows, training]:
            self.write([rows, training, 0])
        self.training.set(training)


@dataclass(frozen=True)
class Targets:
    """A loader's targets after augmentation and mixup, for the loss."""

    versions: Mapping[Array, Sequence[Array]] = field(default_factory=dict)
    """For each: itself, as augmentation has moved it, and after mixup that of each sample's partner."""
    fractions: Array | None = None
    """After mixup, how much of each sample is its own."""


class Tensor(Array):
    """An Array with a `gradient`, which is allocated if a backward pass needs it.

    Examples:
        >>> dense = FullyConnected(2)
        >>> _ = dense.backward(np.ones_like(dense(np.ones((4, 3)))))
        >>> dense.weights.gradient.read().shape
        (3, 2)
    """

    def __init__(self, values: ArrayLike | None = None, *, owner: Unit | None = None) -> None:
        super().__init__(values)
        self.owner = owner
        self.gradient = Array()
        self.live: Live | None = None
        self.steps: Steps | None = None
        """For sequences of unequal length, the size of the second axis. Past each one's end, the values are zero."""
        self.computed_lengths: Lengths | None = None
        """Where its sequences end, if its unit computes that."""
        self.parts: dict[str, Tensor] = {}
        """If it stands for a dict, its entries. It then has no values of its own."""
        self.added_losses: dict[Tensor, str] = {}
        """Those of the layers that it came through, each with a value for each sample, and their names."""
        self.targets = Targets()
        self.known: Mapping[str, Values] = {}
        """All values to come, by split, so that a bad one is refused early."""
        self.from_bytes = False
        self.gradient_writers: WeakKeyDictionary[Unit, None] = WeakKeyDictionary()
        """In firing order."""
        self.gradient_terms: set[Unit] = set()
        """The writers whose terms the gradient holds now."""
        self.gradient_reader: Unit | None = None
        """The Backward unit that passes the gradient on, once that is initialized."""

    def __getstate__(self) -> dict[str, Any]:
        """A copy belongs to no workflow."""
        fresh = {name: value for name, value in vars(Tensor()).items() if name not in vars(Array())}
        del fresh["gradient_writers"]
        return super().__getstate__() | fresh | {"owner": self.owner, "gradient_writers": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"gradient_writers": WeakKeyDictionary()})

    @property
    def traced_shape(self) -> Shape:
        return self.shape if self.steps is None else (Samples(self.shape[0]), self.steps, *self.shape[2:])

    @property
    def time(self) -> object:
        """What `steps` stands for, to compare."""
        return self.steps and self.steps.key

    def end_at(self, lengths: Lengths) -> None:
        """It holds sequences of unequal length, and these are their lengths."""
        self.steps = Steps(self.shape[1], lengths)

    def frozen(self) -> Self:
        other = super().frozen()
        other.live, other.steps = self.live, self.steps
        other.gradient, other.parts = self.gradient.frozen(), {key: part.frozen() for key, part in self.parts.items()}
        return other

    def arrange(self, keys: Iterable[str], batch: int, dtype: DTypeLike) -> dict[str, "Tensor"]:
        """The tensors that are to hold these parts. A dict keeps only the size of its batch."""
        self.parts = {key: self.parts.get(key) or Tensor(owner=self.owner) for key in keys if key}
        if self.parts:
            self.allocate([batch], dtype)
            self.elided = f"it is a dict, whose arrays are in its `parts`: {', '.join(self.parts)}"
        return self.parts or {"": self}


class Offsets(Tensor):
    """What a pool chose."""

    pooled: tuple[Window | None, Shape] | None = None
    """The pool's window, and the shape of its input."""
    last_call: "Offsets | None" = None
    """Those of a call on a pool that belongs to a workflow."""

    def put(self, trace: Trace, offsets: Value) -> None:
        pooled = pooling_of(offsets)
        if not self.allocated:
            self.allocate(offsets.padded_shape, offsets.dtype)
        trace.on_entry(lambda: setattr(self, "pooled", pooled))
        put_batch(trace, self, offsets)


def load_batch(trace: Trace, batch: Array) -> Value:
    if isinstance(batch, Tensor) and batch.steps is not None and trace.stored(batch) is None:
        trace.guards.expect(batch, "time")
    return trace.load(batch)


def put_batch(trace: Trace, batch: Tensor, value: Value) -> None:
    """Store it, in whatever shape this trace gives it."""
    if (steps := time_of(value.shape)) is not None and steps.is_computed and not isinstance(steps.lengths, Lengths):
        with untraced():
            batch.computed_lengths = batch.computed_lengths or Lengths(len(value), is_computed=True)
        steps = trace.lasting(steps, batch.computed_lengths)
        assert steps is not None
        value = with_shape(value, (value.shape[0], steps, *value.shape[2:]))
    trace.resize(batch, value.shape, value.dtype)
    trace.on_entry(partial(setattr, batch, "steps", steps))
    trace.store(batch, value)


def live_of(*batches: Array) -> Live | None:
    """The first `live` that these batches have. Only a loader or a call gives one."""
    return next((batch.live for batch in batches if isinstance(batch, Tensor) and batch.live is not None), None)


def parts_of(batch: Array) -> Mapping[str, Array]:
    return batch.parts if isinstance(batch, Tensor) and batch.parts else {"": batch}


def steps_of(batch: Array) -> Steps | None:
    return batch.steps if isinstance(batch, Tensor) else None


def gradient_of(array: Array) -> Array | None:
    """The array's gradient, if anything needs it."""
    return array.gradient if isinstance(array, Tensor) and array.gradient.allocated else None


def known_values(array: Array) -> Mapping[str, Values]:
    return array.known if isinstance(array, Tensor) else {}


def numbered_below(values: Values, count: int) -> Values:
    """Which values are whole numbers from 0 to `count` - 1."""
    valid: Values = (values >= 0) & (values < count) & (values == np.floor(values))
    return valid


def owner_of(array: Array) -> Unit | None:
    return array.owner if isinstance(array, Tensor) else None


def origin_of(array: Array) -> str:
    owner = owner_of(array)
    return owner.path if owner and owner.name else ""


def array_text(array: Array) -> str:
    """For messages: "4×4 input from pool1"."""
    return f"{shape_text(array.shape)} input{f' from {origin_of(array)}' if origin_of(array) else ''}"


def demanded_array(unit: Unit, name: str) -> Array:
    """An attribute as an Array with a shape. Plain numpy values are wrapped."""
    value = getattr(unit, name, None)  # a loaded model's links have met no workflow's checks
    if isinstance(value, np.ndarray):
        on_numpy = getattr(unit, "device", None) is None or unit.device.backend == "numpy"
        if value.dtype == np.float64 and not on_numpy:
            value = value.astype(floats_of(unit))
        with untraced():
            setattr(unit, name, value := Array(value))
    if not isinstance(value, Array):
        raise BadFormatError(f"{name!r} must be an Array, not {value!r}.")
    if not value.allocated:
        raise BadFormatError(f"{name!r} has no shape yet. The unit that makes it must be initialized first.")
    return value


def float_type(batch: Array, unit: Unit) -> np.dtype[Any]:
    """What a unit computes in: float64 if its input is, or if its precision asks for that, and else float32."""
    require_samples(batch)
    return batch.dtype if batch.dtype == np.float64 else floats_of(unit)


def require_samples(batch: Array) -> None:
    if not batch.shape or not batch.size:
        raise BadFormatError(f"its {array_text(batch)} holds no samples.")


def require_floats(batch: Array) -> None:
    if batch.dtype.kind != "f":
        raise BadFormatError(f"it computes on floats, but its {array_text(batch)} holds {batch.dtype.name}.")
