"""Other libraries' arrays, as arguments."""

from typing import Any

import numpy as np

from veles_lite.array import Array, Values
from veles_lite.errors import BadFormatError
from veles_lite.selection import shared_device


def is_foreign(item: Any) -> bool:
    return hasattr(item, "__dlpack__") or hasattr(item, "__cuda_array_interface__")


def as_ours(item: Any) -> Array | Values:
    """What lies on the host isn't copied, and what lies on a GPU stays there."""
    if hasattr(item, "resolve_neg"):  # PyTorch's, whose DLPack drops the sign of a lazily negated tensor
        item = item.detach().resolve_conj().resolve_neg()
        item = item.float() if item.is_floating_point() and item.element_size() < 4 else item
    if (interface := getattr(item, "__cuda_array_interface__", None)) is None:
        return np.from_dlpack(item)
    array = Array.zeros(interface["shape"], interface["typestr"])
    if array.device_dtype != array.dtype or not _is_contiguous(interface, array) or interface.get("mask") is not None:
        raise BadFormatError("an argument that lies on a GPU must be contiguous, with no mask, and not float16.")
    device: Any = shared_device("cuda")
    device.copy_from_address(array.reserve(device), interface["data"][0], array.device_bytes)
    array.written_on((device,))
    return array


def _is_contiguous(interface: dict[str, Any], array: Array) -> bool:
    step = array.dtype.itemsize
    for size, stride in zip(array.shape[::-1], (interface.get("strides") or ())[::-1], strict=False):
        if size > 1 and stride != step:
            return False
        step *= size
    return True
