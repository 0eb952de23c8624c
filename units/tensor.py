"""The arrays that flow between layers."""

import numpy as np
from numpy.typing import ArrayLike

from veles_lite.array import Array
from veles_lite.errors import BadFormatError, shape_text
from veles_lite.flow.unit import Unit


class Tensor(Array):
    """An Array with a `gradient`, which is allocated if a backward pass needs it."""

    def __init__(self, values: ArrayLike | None = None, *, owner: Unit | None = None) -> None:
        super().__init__(values)
        self.owner = owner
        self.gradient = Array()
        self.gradient_writer: Unit | None = None
        self.live: Array | None = None
        """Two int32: how many of the batch's rows hold samples, and whether they are being trained on."""


def live_of(*batches: Array) -> Array:
    """The first `live` that these batches have. A batch that doesn't come from a loader is all samples."""
    for batch in batches:
        if isinstance(batch, Tensor) and batch.live is not None:
            return batch.live
    return Array(np.array([batches[0].shape[0], 1], np.int32))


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
