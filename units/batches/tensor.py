"""The arrays that flow between layers."""

from collections.abc import Mapping
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike

from veles_lite.array import Array, Values
from veles_lite.errors import BadFormatError, shape_text
from veles_lite.flow.unit import Unit
from veles_lite.units.batches.lengths import Lengths


class Tensor(Array):
    """An Array with a `gradient`, which is allocated if a backward pass needs it."""

    def __init__(self, values: ArrayLike | None = None, *, owner: Unit | None = None) -> None:
        super().__init__(values)
        self.owner = owner
        self.gradient = Array()
        self.live: Array | None = None
        """Three int32: how many rows hold samples, whether they are being trained on, and how many rows come before
        them in the whole batch, of which this may be a slice."""
        self.lengths: Lengths | None = None
        """For sequences of unequal length, an int32 for each. Past it, the values are zero."""
        self._known: Mapping[str, Values] = {}  # all values to come, by split, so that a bad one is refused early
        self._pixels = False  # whether the values were bytes, and are divided by 255
        self._gradient_writers: WeakKeyDictionary[Unit, None] = WeakKeyDictionary()  # in firing order
        self._gradient_terms: set[Unit] = set()  # the writers whose shares the gradient holds now
        self._gradient_reader: Unit | None = None  # the Backward unit that passes it on, once that is initialized


def live_of(*batches: Array) -> Array:
    """The first `live` that these batches have. A batch that doesn't come from a loader is all samples."""
    for batch in batches:
        if isinstance(batch, Tensor) and batch.live is not None:
            return batch.live
    return Array(np.array([batches[0].shape[0], 1, 0], np.int32))


def lengths_of(*batches: Array) -> Lengths | None:
    """The first `lengths` that these batches have."""
    return next((batch.lengths for batch in batches if isinstance(batch, Tensor) and batch.lengths), None)


def gradient_of(array: Array) -> Array | None:
    """The array's gradient, if anything needs it."""
    return array.gradient if isinstance(array, Tensor) and array.gradient.allocated else None


def known_values(array: Array) -> Mapping[str, Values]:
    return array._known if isinstance(array, Tensor) else {}


def numbered_below(values: Values, count: int) -> Values:
    """Which values are whole numbers from 0 to `count` - 1."""
    valid: Values = (values >= 0) & (values < count) & (values == np.floor(values))
    return valid


def kernel_type(array: Array) -> str:
    """What kernels call the array's elements."""
    names = {"float32": "float", "float64": "float", "int32": "int", "uint8": "uchar"}
    if array.dtype.name not in names:
        raise BadFormatError(f"it takes float32 or int32 arrays, not {array.dtype.name}.")
    return names[array.dtype.name]


def owner_of(array: Array) -> Unit | None:
    return array.owner if isinstance(array, Tensor) else None


def input_text(array: Array, shape: tuple[int, ...] | None = None) -> str:
    """For messages: "4×4 input from pool1"."""
    owner = owner_of(array)
    origin = f" from {owner.path}" if owner and owner.name else ""
    return f"{shape_text(array.shape if shape is None else shape)} input{origin}"
