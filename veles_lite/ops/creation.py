"""Values made from nothing but numbers."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from veles_lite import limits, settings
from veles_lite.array import Shape
from veles_lite.errors import BadFormatError, shape_text
from veles_lite.ops.dtypes import refuse_device, traced_type
from veles_lite.ops.elementwise import as_float, astype, where
from veles_lite.ops.graph import INT, Operand, Value, emit
from veles_lite.ops.leaves import Iota, as_value, is_weak, scalar
from veles_lite.ops.sizes import as_shape
from veles_lite.ops.symbolic import Symbolic, extent, refusal
from veles_lite.ops.views import broadcast_arrays, broadcast_to, expand_dims, reshape

Sizes = int | Sequence[int]


def asarray(x: Operand, dtype: DTypeLike | None = None, *, device: None = None, copy: bool | None = None) -> Value:
    """Numbers and numpy arrays become constants. An `Array` is read anew at each firing."""
    refuse_device(device)
    return as_value(x) if dtype is None else astype(x, dtype)


def full(shape: Sizes, fill_value: Operand, dtype: DTypeLike | None = None, *, device: None = None) -> Value:
    """The same value everywhere."""
    refuse_device(device)
    if dtype is not None and is_weak(fill_value):
        return broadcast_to(scalar(fill_value, traced_type(dtype)), shape)
    return broadcast_to(asarray(fill_value, dtype), shape)


def zeros(shape: Sizes, dtype: DTypeLike | None = None, *, device: None = None) -> Value:
    """Zero everywhere."""
    return full(shape, 0.0, dtype, device=device)


def ones(shape: Sizes, dtype: DTypeLike | None = None, *, device: None = None) -> Value:
    """One everywhere."""
    return full(shape, 1.0, dtype, device=device)


def full_like(x: Operand, fill_value: Operand, dtype: DTypeLike | None = None, *, device: None = None) -> Value:
    """The same value everywhere, in the shape of x and by default in its type."""
    x = as_value(x)
    if dtype is None and x.weak:
        return full(x.shape, as_float(fill_value), device=device)
    return full(x.shape, fill_value, x.dtype if dtype is None else dtype, device=device)


def zeros_like(x: Operand, dtype: DTypeLike | None = None, *, device: None = None) -> Value:
    """Zeros, in the shape of x."""
    return full_like(x, 0.0, dtype, device=device)


def ones_like(x: Operand, dtype: DTypeLike | None = None, *, device: None = None) -> Value:
    """Ones, in the shape of x."""
    return full_like(x, 1.0, dtype, device=device)


def eye(
    n_rows: int, n_cols: int | None = None, k: int = 0, dtype: DTypeLike | None = None, *, device: None = None
) -> Value:
    """Ones on the diagonal that lies k above the main one, and zeros elsewhere."""
    shape = as_shape((n_rows, n_rows if n_cols is None else n_cols), least=0)
    return where(_diagonals(shape) == _near(k), ones((), dtype, device=device), zeros((), dtype))


def tril(x: Operand, k: int = 0) -> Value:
    """Matrices, with zeros above the diagonal that lies k above the main one."""
    x = as_value(x)
    return where(_diagonals(x.shape) <= _near(k), x, zeros_like(x))


def triu(x: Operand, k: int = 0) -> Value:
    """Matrices, with zeros below the diagonal that lies k above the main one."""
    x = as_value(x)
    return where(_diagonals(x.shape) >= _near(k), x, zeros_like(x))


def _diagonals(shape: Shape) -> Value:
    """How far each entry of a matrix lies above the main diagonal."""
    if len(shape) < 2:
        raise BadFormatError(f"a {shape_text(shape)} value has no diagonals. A matrix has two axes.")
    return arange(shape[-1]) - expand_dims(arange(shape[-2]), 1)


def _near(k: int) -> int:
    """A diagonal past int32 is as far outside as one at its end."""
    return int(np.clip(k, np.iinfo(INT).min, np.iinfo(INT).max)) if type(k) is int else k


def linspace(
    start: float, stop: float, num: int, *, endpoint: bool = True, dtype: DTypeLike | None = None, device: None = None
) -> Value:
    """So many evenly spaced numbers between two fixed ones."""
    limits.require_axis(num := settings.integer("num", num, 0))
    return asarray(np.linspace(float(start), float(stop), num, endpoint), dtype, device=device)


def meshgrid(*arrays: Operand, indexing: Literal["xy", "ij"] = "xy") -> tuple[Value, ...]:
    """For vectors of coordinates, those of each point of their grid. With "xy", the first two axes are exchanged."""
    axes = [*range(len(arrays))]
    if settings.choice("indexing", indexing, ("xy", "ij")) == "xy":
        axes[:2] = axes[:2][::-1]
    pairs = zip(arrays, axes, strict=True)
    return broadcast_arrays(*(expand_dims(reshape(x, -1), [a for a in axes if a != own]) for x, own in pairs))


def arange(
    start: float, stop: float | None = None, step: float = 1, dtype: DTypeLike | None = None, *, device: None = None
) -> Value:
    """Evenly spaced numbers, up to but without `stop`."""
    refuse_device(device)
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
    numbers = emit(Iota(extent(shape[0])), (), shape, INT)
    numbers.span = 0, extent(shape[0]) - 1
    return numbers


def _range_of_steps(start: Any, stop: Any, step: Any) -> Value:
    if not isinstance(step, int | np.integer) or not step:
        raise refusal("over the time of sequences, arange needs a whole step other than 0. Scale its result instead.")
    if isinstance(start, int) and (start, step) == (0, 1):
        return _counting(stop)
    places: Value = _counting(-((start - stop) // step)) * step + start
    return places
