"""Values made from nothing but numbers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from veles_lite import limits
from veles_lite.errors import BadFormatError
from veles_lite.ops.dtypes import traced_type
from veles_lite.ops.elementwise import astype
from veles_lite.ops.graph import INT, Operand, Value, emit
from veles_lite.ops.leaves import Iota, as_value, is_weak, scalar
from veles_lite.ops.sizes import as_shape
from veles_lite.ops.symbolic import Symbolic, extent, refusal
from veles_lite.ops.views import broadcast_to


def asarray(x: Operand, dtype: DTypeLike | None = None) -> Value:
    """Numbers and numpy arrays become constants. An `Array` is read anew at each firing."""
    return as_value(x) if dtype is None else astype(x, dtype)


def full(shape: int | Sequence[int], fill_value: Operand, dtype: DTypeLike | None = None) -> Value:
    """The same value everywhere."""
    if dtype is not None and is_weak(fill_value):
        return broadcast_to(scalar(fill_value, traced_type(dtype)), shape)
    return broadcast_to(asarray(fill_value, dtype), shape)


def zeros(shape: int | Sequence[int], dtype: DTypeLike | None = None) -> Value:
    """Zero everywhere."""
    return full(shape, 0.0, dtype)


def ones(shape: int | Sequence[int], dtype: DTypeLike | None = None) -> Value:
    """One everywhere."""
    return full(shape, 1.0, dtype)


def zeros_like(x: Operand, dtype: DTypeLike | None = None) -> Value:
    """Zeros, in the shape of x."""
    x = as_value(x)
    return zeros(x.shape, dtype or (None if x.weak else x.dtype))


def ones_like(x: Operand, dtype: DTypeLike | None = None) -> Value:
    """Ones, in the shape of x."""
    x = as_value(x)
    return ones(x.shape, dtype or (None if x.weak else x.dtype))


def arange(start: float, stop: float | None = None, step: float = 1, dtype: DTypeLike | None = None) -> Value:
    """Evenly spaced numbers, up to but without `stop`."""
    if isinstance(start, Symbolic) or isinstance(stop, Symbolic):
        start, stop = (0, start) if stop is None else (start, stop)
        return asarray(_range_of_steps(start, stop, step), dtype)
    if stop is None and step == 1 and isinstance(start, int) and start > 0:
        return asarray(_counting(start), dtype)
    if not step:
        raise BadFormatError("arange needs a step other than 0.")
    start, stop = (0, start) if stop is None else (start, stop)
    limits.require_axis((stop - start) / step)
    return asarray(np.arange(start, stop, step), dtype)


def _counting(count: int) -> Value:
    shape = as_shape(count)
    return emit(Iota(extent(shape[0])), (), shape, INT)


def _range_of_steps(start: Any, stop: Any, step: Any) -> Value:
    if not isinstance(step, int | np.integer) or not step:
        raise refusal("over the time of sequences, arange needs a whole step other than 0. Scale its result instead.")
    if isinstance(start, int) and (start, step) == (0, 1):
        return _counting(stop)
    places: Value = _counting(-((start - stop) // step)) * step + start
    return places
