"""Reading safetensors from memory. The library would copy the whole twice, and takes no bfloat16 from there."""

import json
import math
from typing import Any, NamedTuple

import numpy as np

from veles_lite.array import Values

_TYPES: dict[str, np.dtype[Any]] = {"BOOL": np.dtype(bool), "C64": np.dtype("<c8")}
_TYPES |= {f"{kind.upper()}{8 * size}": np.dtype(f"<{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)}
_TYPES |= {f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)}
_LONGEST_HEADER = 10**8


class DamagedFileError(Exception):
    """The bytes are no sound safetensors file."""


class UnknownTypeError(DamagedFileError):
    """A tensor has a type that numpy lacks, such as an 8-bit float."""


class TensorFile(NamedTuple):
    tensors: dict[str, Values]
    metadata: dict[str, str]


def parse_tensors(data: Values) -> TensorFile:
    """`data` is the file's bytes, and the tensors are views of it."""
    try:
        return _parsed(data)
    except (LookupError, TypeError, AttributeError, OverflowError, RecursionError):
        raise DamagedFileError("its header is malformed") from None
    except ValueError as error:
        raise DamagedFileError(str(error)) from None


def _parsed(data: Values) -> TensorFile:
    start = 8 + int.from_bytes(data[:8].tobytes(), "little")
    if start > min(len(data), _LONGEST_HEADER):
        raise ValueError("its header is incomplete")
    header = json.loads(data[8:start].tobytes().decode())
    metadata, body, tensors, position = header.pop("__metadata__", None) or {}, data[start:], {}, 0
    if not all(isinstance(value, str) for value in metadata.values()):
        raise ValueError("its metadata must be text")
    for key, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        dtype, shape = _type_of(key, entry["dtype"]), entry["shape"]
        if not all(type(size) is int and size >= 0 for size in shape):
            raise ValueError(f"{key!r} has no valid shape")
        end = position + math.prod(shape) * dtype.itemsize
        if entry["data_offsets"] != [position, end] or end > len(body):
            raise ValueError(f"the values of {key!r} aren't where its header says")
        tensors[key], position = body[position:end].view(dtype).reshape(shape), end
    if position != len(body):
        raise ValueError("it goes on after its last tensor")
    return TensorFile(dict(sorted(tensors.items())), metadata)


def _type_of(key: str, name: str) -> np.dtype[Any]:
    if name == "BF16":
        import ml_dtypes  # slow to import

        bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
        return bfloat16
    if name not in _TYPES:
        raise UnknownTypeError(f"{key!r} is of the type {name!r}")
    return _TYPES[name]
