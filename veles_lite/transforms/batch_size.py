"""Finding out how a trace depends on the size of its batch, which is a plain int while it is traced.

Two traces of neighbouring small sizes give each number as a line in the batch size. Traces of a large batch and of a
single sample then confirm those lines, or show that `len(x) // 2` and `max(len(x) - 1, 1)` are none.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from veles_lite.errors import VelesError
from veles_lite.limits import LimitError
from veles_lite.ops.symbolic import Symbolic

Result = TypeVar("Result")

# Few other axes have these sizes, and a Python loop over so many samples is still short.
FIRST_SIZE, SECOND_SIZE = 23, 22
LARGE_SIZES = 4099, 521, 67
_DIGITS, _TOLERANCE = 10, 1e-7


class BatchSizeError(VelesError):
    """A trace depends on the size of its batch in a way that no line describes."""


@dataclass(frozen=True)
class Linear:
    """The number `slope * batch size + offset`."""

    slope: float
    offset: float

    def at(self, size: int) -> Any:
        return self.slope * int(size) + self.offset


def fitted(first: Any, second: Any) -> Any:
    """Plain data from traces of `FIRST_SIZE` and `SECOND_SIZE`, with a `Linear` for each number that differs."""
    if (pairs := _paired_parts(first, second)) is not None:
        parts = [fitted(*pair) for pair in pairs]
        if isinstance(first, dict):
            return dict(zip(first, parts, strict=True))
        return slice(*parts) if isinstance(first, slice) else type(first)(parts)
    if are_equal(first, second):
        return first
    if _is_integer(first) and _is_integer(second):
        slope = int(first) - int(second)
        return Linear(slope, int(first) - slope * FIRST_SIZE)
    if isinstance(first, float) and isinstance(second, float) and math.isfinite(first - second):
        offset = first - (first - second) * FIRST_SIZE
        is_noise = abs(offset) < abs(first) * 10**-_DIGITS
        return Linear(_rounded(first - second), 0.0 if is_noise else _rounded(offset))
    raise BatchSizeError("its operations depend on the size of the batch, or differ from call to call")


def holds_at(size: int, fit: Any, actual: Any) -> bool:
    """Whether a result of `fitted` gives the data of a trace of this size."""
    if isinstance(fit, Linear):
        if isinstance(fit.slope, int):
            return _is_integer(actual) and fit.at(size) == actual
        margin = _TOLERANCE * abs(fit.slope)
        return isinstance(actual, float) and math.isclose(fit.at(size), actual, rel_tol=_TOLERANCE, abs_tol=margin)
    if (pairs := _paired_parts(fit, actual)) is not None:
        return all(holds_at(size, *pair) for pair in pairs)
    return are_equal(fit, actual)


def lines_in(fit: Any) -> Iterator[Linear]:
    if isinstance(fit, Linear):
        yield fit
    for part in _parts(fit) or ():
        yield from lines_in(part)


def traced_at(size: int, trace_at: Callable[[int], Result]) -> Result:
    """`trace_at(size)`. Users' code may fail in any way at a size that it wasn't written for."""
    try:
        return trace_at(size)
    except VelesError:
        raise
    except Exception as error:
        raise BatchSizeError(f"it fails on a batch of {size} ({error!r})") from error


def traced_large(trace_at: Callable[[int], Result], sizes: Sequence[int] = LARGE_SIZES) -> tuple[int, Result]:
    """The first of these sizes that the limits of a model's file allow, and its trace."""
    for size in sizes[:-1]:
        try:
            return size, traced_at(size, trace_at)
        except LimitError:
            continue
    return sizes[-1], traced_at(sizes[-1], trace_at)


def _parts(item: object) -> Sequence[object] | None:
    if isinstance(item, dict):
        return [*item.values()]
    if isinstance(item, slice):
        return item.start, item.stop, item.step
    return item if isinstance(item, list | tuple) else None


def _paired_parts(first: Any, second: Any) -> list[tuple[object, object]] | None:
    """None unless both are containers of the same kind and layout."""
    ours, theirs = _parts(first), _parts(second)
    if ours is None or theirs is None or type(first) is not type(second) or len(ours) != len(theirs):
        return None
    if isinstance(first, dict) and [*first] != [*second]:
        return None
    return [*zip(ours, theirs, strict=True)]


def are_equal(first: Any, second: Any) -> bool:
    """Of plain data, arrays included."""
    if first is second:
        return True
    if (pairs := _paired_parts(first, second)) is not None:
        return all(are_equal(*pair) for pair in pairs)
    if isinstance(first, Symbolic) or isinstance(second, Symbolic):  # each trace has its own lengths
        return type(first) is type(second) and bool(first.extent == second.extent)
    if isinstance(first, np.ndarray) or isinstance(second, np.ndarray):
        alike = type(first) is type(second) and (first.shape, first.dtype) == (second.shape, second.dtype)
        return alike and (_share_memory(first, second) or np.array_equal(first, second, equal_nan=True))
    if isinstance(first, float) and isinstance(second, float) and math.isnan(first):
        return math.isnan(second)
    return _parts(first) is None and bool(first == second)


def _share_memory(first: Any, second: Any) -> bool:
    """Weights are seen to be equal without being read."""
    return bool(first.ctypes.data == second.ctypes.data and first.strides == second.strides)


def _is_integer(item: object) -> bool:
    return isinstance(item, int | np.integer) and not isinstance(item, bool)


def _rounded(number: float) -> float:
    return float(f"{number:.{_DIGITS}g}")
