"""The types of values, and which one several of them have in common.

Python's floats, float64 constants and quotients of integers are weak: they take the float type of what they meet. Until
then they are float32, or float64 in a trace that has any float64, so that they lose no digits there. Data in
64-bit integers counts as a float64 once it becomes a weak float.
"""

import numpy as np
from numpy.typing import DTypeLike

from veles_lite.array import Values
from veles_lite.errors import BadFormatError
from veles_lite.ops.context import CONTEXT
from veles_lite.ops.graph import FLOAT, DType

DOUBLE: DType = np.dtype(np.float64)
LONG: DType = np.dtype(np.int64)


def value_type(dtype: DTypeLike) -> DType:
    """The type of the values that an array of this type gives. float16 is widened."""
    given = np.dtype(dtype)
    if given.kind not in "biufc" or real_type(given).itemsize > 8:
        raise BadFormatError(f"values are bool, integers or floats of up to 64 bits, or complex, not {given.name}.")
    return FLOAT if given.char == "e" else np.dtype(f"{given.kind}{given.itemsize}")


def traced_type(dtype: DTypeLike) -> DType:
    """As `value_type`, for a value of the trace that is under way. In precision "float64", all floats are that."""
    wanted, context = value_type(dtype), CONTEXT.get()
    if context is None or wanted.kind not in "fc":
        return wanted
    return context.float_type(wanted) if wanted.kind == "f" else complex_type(context.float_type(real_type(wanted)))


def real_type(dtype: DType) -> DType:
    """Of a complex type's parts. Any other type is its own."""
    return np.finfo(dtype).dtype if dtype.kind == "c" else dtype


def complex_type(dtype: DType) -> DType:
    """The one whose parts have this float type."""
    return np.promote_types(dtype, np.complex64)


def weak_float(*sources: DType) -> DType:
    """`sources` are the types of the values that are to become one."""
    context = CONTEXT.get()
    if context is not None and context.has_longs and any(map(is_long, sources)):
        return context.float_type(DOUBLE)
    return FLOAT if context is None else context.weak_float()


def is_long(dtype: DType) -> bool:
    return dtype.kind in "iu" and dtype.itemsize == 8


def common_type(*dtypes: DType) -> DType:
    """numpy's, except that integers never widen a float."""
    inexact = [dtype for dtype in dtypes if dtype.kind in "fc"]
    common: DType = np.result_type(*(inexact or dtypes))
    if common.kind == "f" and not inexact:
        signed = next(dtype for dtype in dtypes if dtype.kind == "i")
        raise BadFormatError(f"no integer type holds both uint64 and {signed.name}. Convert one of them with astype.")
    return common


def fits(integers: Values, dtype: DType) -> bool:
    """Whether an integer type holds them all."""
    bounds = np.iinfo(dtype)
    return not integers.size or (bounds.min <= int(integers.min()) and int(integers.max()) <= bounds.max)


def refuse_device(device: object) -> None:
    """The array API standard's functions take a device, but a value lies wherever its program runs."""
    if device is not None:
        raise BadFormatError(f"a value has no device of its own, so {device!r} can't be it. Use jit(device=...).")
