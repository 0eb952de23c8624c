"""The arrays that flow between layers."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from veles_lite.array import Array, Shape, Values
from veles_lite.errors import shape_text
from veles_lite.flow.gates import Bool
from veles_lite.flow.traced import ALWAYS
from veles_lite.flow.unit import Unit
from veles_lite.ops.graph import Type, Value
from veles_lite.ops.leaves import value_type
from veles_lite.ops.pooling import pooling_of
from veles_lite.ops.sizes import BatchSize, Steps
from veles_lite.ops.window import Window


class Live(Array):
    """Three int32: how many rows of a batch hold samples, whether they are being trained on, and how many rows come
    before them in the whole batch, of which this may be a slice. The host knows the second as `training`."""

    def __init__(self, rows: int = 0, training: Bool = ALWAYS) -> None:
        super().__init__(np.array([rows, bool(training), 0], np.int32))
        self.training = training
        self.all_reduce: Callable[[Values], Values] | None = None
        """If batch norms are to standardize by the whole batch: it sums an array over all of its slices."""

    def set(self, rows: int, training: bool) -> None:
        if self.read()[:2].tolist() != [rows, training]:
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

    def frozen(self) -> Self:
        other = super().frozen()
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

    pooled: tuple[Window, Shape] | None = None
    """The pool's window, and the shape of its input."""
    last_call: "Offsets | None" = None
    """Those of a call on a pool that belongs to a workflow."""

    def take(self, offsets: Value) -> None:
        """Get ready to hold these."""
        self.allocate(offsets.shape, offsets.dtype)
        self.pooled = pooling_of(offsets)


def live_of(*batches: Array) -> Live:
    """The first `live` that these batches have. A batch that doesn't come from a loader is all samples."""
    lives = (batch.live for batch in batches if isinstance(batch, Tensor) and batch.live is not None)
    return next(lives, None) or Live(batches[0].shape[0])


def parts_of(batch: Array) -> Mapping[str, Array]:
    return batch.parts if isinstance(batch, Tensor) and batch.parts else {"": batch}


def steps_of(batch: Array) -> Steps | None:
    return batch.steps if isinstance(batch, Tensor) else None


def batch_type(batch: Array, live: Live | None) -> Type:
    """Its shape, with the padded axes marked, and its type."""
    time = [steps] if (steps := steps_of(batch)) is not None else batch.shape[1:2]
    return (BatchSize(batch.shape[0], live), *time, *batch.shape[2:]), value_type(batch.dtype)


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
