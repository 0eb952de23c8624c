"""A DLPack capsule of memory on a CUDA device.

numpy writes the capsule, for an array at that address which it never reads. Only the device in it is changed.
"""

import ctypes
from types import SimpleNamespace
from typing import Any

import numpy as np

HOST, CUDA = 1, 2
"""DLPack's numbers for them."""
# Where a capsule of each name has its device: after the address, and in a versioned one after four more words.
_DEVICE_OFFSETS = {b"dltensor": 8, b"dltensor_versioned": 40}
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def cuda_capsule(interface: dict[str, Any], owner: object, index: int, max_version: tuple[int, int] | None) -> object:
    """Of what a `__cuda_array_interface__` describes. The `owner` lives until the consumer lets go of the tensor."""
    holder = SimpleNamespace(__array_interface__=interface, owner=owner)
    capsule = np.asarray(holder).__dlpack__(max_version=max_version)
    name = _capsule_name(capsule)
    device = (ctypes.c_int32 * 2).from_address(_capsule_pointer(capsule, name) + _DEVICE_OFFSETS[name])
    device[:] = [CUDA, index]
    return capsule
