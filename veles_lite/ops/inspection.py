"""The array API standard's questions about types, shapes and the namespace itself. None of them makes a value."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from veles_lite.array import Array
from veles_lite.ops.dtypes import common_type, refuse_device, weak_float
from veles_lite.ops.elementwise import promote
from veles_lite.ops.graph import INT, DType, Operand, Value
from veles_lite.ops.leaves import is_weak, scalar

Kinds = str | DTypeLike | tuple[str | DTypeLike, ...]
Typed = Value | Array | DTypeLike
_NAMES = ["bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
_NAMES += ["float32", "float64", "complex64", "complex128"]


class FloatInfo(NamedTuple):
    """Python's floats, which take the type of what they meet."""

    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType


def _type_of(given: Any) -> DType:
    dtype: DType = given.dtype if isinstance(given, Value | Array | np.ndarray | np.generic) else np.dtype(given)
    return dtype


def finfo(type: Typed) -> FloatInfo:
    """The limits of a float type, or of a value's."""
    info = np.finfo(_type_of(type))
    eps, largest, least, tiny = map(float, (info.eps, info.max, info.min, info.smallest_normal))
    return FloatInfo(info.bits, eps, largest, least, tiny, info.dtype)


def iinfo(type: Typed) -> np.iinfo[Any]:
    """The limits of an integer type, or of a value's."""
    return np.iinfo(_type_of(type))


def result_type(*arrays_and_dtypes: Operand | DTypeLike) -> DType:
    """The type in which operands of these types are computed together."""
    given: list[Any] = [*arrays_and_dtypes]
    return promote(*(x if is_weak(x) or isinstance(x, Value) else scalar(0, _type_of(x)) for x in given))[0].dtype


def can_cast(from_: Typed, to: DTypeLike) -> bool:
    """Whether the second type is of the same kind as the first, and holds all its values."""
    given, wanted = _type_of(from_), np.dtype(to)
    alike = any(given.kind in kinds and wanted.kind in kinds for kinds in ("b", "iu", "fc"))
    return alike and np.can_cast(given, wanted) and common_type(given, wanted) == wanted


def isdtype(dtype: DTypeLike, kind: Kinds) -> bool:
    """Whether a type is of a kind, such as "integral" or "real floating", or of one in a tuple."""
    return np.isdtype(np.dtype(dtype), kind)


class NamespaceInfo:
    """What `ops` can do. Its only device is None: a value lies wherever its program runs."""

    def capabilities(self) -> dict[str, object]:
        return {"boolean indexing": False, "data-dependent shapes": False, "max dimensions": 64}

    def default_device(self) -> None:
        return None

    def devices(self) -> tuple[None]:
        return (None,)

    def default_dtypes(self, *, device: None = None) -> dict[str, DType]:
        refuse_device(device)
        real = weak_float()
        return {"real floating": real, "complex floating": np.result_type(real, 1j), "integral": INT, "indexing": INT}

    def dtypes(self, *, device: None = None, kind: Kinds | None = None) -> dict[str, DType]:
        refuse_device(device)
        return {name: np.dtype(name) for name in _NAMES if kind is None or isdtype(name, kind)}
