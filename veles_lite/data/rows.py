"""Samples that aren't in memory."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from veles_lite.array import Shape, Values

IN_MEMORY_BYTES = 2**30
"""Anything smaller is simply loaded."""
_CHUNK_VALUES, _CACHED_VALUES = 2**22, 2**15


class Rows:
    """Some rows of a memory-mapped array, or of something like one. Indexing reads them, as `dtype`."""

    def __init__(self, stored: Any, order: Values | None = None, dtype: DTypeLike | None = None) -> None:
        self.stored, self.order = stored, np.arange(len(stored)) if order is None else order
        self.dtype: np.dtype[Any] = stored.dtype if dtype is None else np.dtype(dtype)

    @property
    def shape(self) -> Shape:
        return (len(self), *self.stored.shape[1:])

    @property
    def large(self) -> bool:
        return math.prod(self.shape) * self.dtype.itemsize > IN_MEMORY_BYTES

    def subset(self, rows: Values) -> Rows:
        return Rows(self.stored, self.order[rows], self.dtype)

    def astype(self, dtype: DTypeLike) -> Rows:
        return Rows(self.stored, self.order, dtype)

    def __len__(self) -> int:
        return len(self.order)

    def __getitem__(self, rows: slice | Values) -> Values:
        order = self.order[rows]
        if not (isinstance(self.stored, np.ndarray) and self.stored.dtype != self.dtype and np.ndim(order) == 1):
            return np.asarray(self.stored[order], self.dtype)
        # Converted piece by piece, the rows are never held in both types.
        values = np.empty((len(order), *self.stored.shape[1:]), self.dtype)
        for some in chunks(values.shape, _CACHED_VALUES):
            values[some] = self.stored[order[some]]
        return values

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Values:
        return np.asarray(self[:], dtype)


class Joined:
    """The rows of two, one after the other."""

    def __init__(self, first: Any, second: Any) -> None:
        self.parts, self.dtype = (first, second), np.promote_types(first.dtype, second.dtype)
        self.shape = (len(first) + len(second), *first.shape[1:])

    def __len__(self) -> int:
        return int(self.shape[0])

    def __getitem__(self, rows: Values) -> Values:
        (first, second), values = self.parts, np.empty((len(rows), *self.shape[1:]), self.dtype)
        early = rows < len(first)
        values[early], values[~early] = first[rows[early]], second[rows[~early] - len(first)]
        return values


def in_doubles(values: Any) -> Any:
    """`Rows` that are read as float32 may have more digits stored. Anything else stays as it is."""
    if not isinstance(values, Rows) or values.dtype != np.float32:
        return values
    stored = values.stored
    return Rows(Joined(*map(in_doubles, stored.parts)) if isinstance(stored, Joined) else stored, values.order, float)


def chunks(shape: Shape, values: int | None = None) -> Iterator[slice]:
    """Runs of samples that are small enough to copy."""
    count = max(1, (values or _CHUNK_VALUES) // max(1, math.prod(shape[1:])))
    return (slice(start, start + count) for start in range(0, shape[0], count))
