"""Columns in Arrow's memory, whose kernels find their spellings, numbers and dates."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import DTypeLike

from veles_lite.array import Values
from veles_lite.data.tables.cells import BLANKS, as_text
from veles_lite.data.tables.columns import Cells, Clue, Coded, Numbers, Plain, as_plain

TEXT = pa.large_string()
_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
# A cast is slow to fail, so it is tried on so many cells first.
_TRIED_FIRST = 64


class ArrowCells(Cells):
    """Of any type that Arrow can tell the different values of."""

    def __init__(self, array: pa.Array) -> None:
        self.array = array

    def __len__(self) -> int:
        return len(self.array)

    def take(self, rows: Values) -> Cells:
        return type(self)(self.array.take(from_numpy(rows)))

    def text(self, row: int) -> str:
        return as_text(self.array[int(row)].as_py())

    @cached_property
    def coded(self) -> Coded:
        coded = self.array.dictionary_encode(null_encoding="encode")
        return Coded(to_numpy(coded.indices, np.int32), [*map(as_text, coded.dictionary.to_pylist())])


class Moments(ArrowCells):
    """Dates or timestamps."""

    @cached_property
    def plain_moments(self) -> Values | None:
        return _seconds(self.array if pa.types.is_timestamp(self.array.type) else self.array.cast(pa.timestamp("s")))

    def offsets(self) -> Values:
        if getattr(self.array.type, "tz", None) is None:
            return np.full(len(self), np.nan)
        offsets: Values = np.rint(_seconds(pc.local_timestamp(self.array)) - _seconds(self.array))
        return offsets


class Texts(ArrowCells):
    @cached_property
    def plain(self) -> Plain | None:
        head = self.array[:_TRIED_FIRST]
        for decimal in ".,":
            if _floats(head, decimal) is not None and (values := _floats(self.array, decimal)) is not None:
                if decimal == "," and holds(self.array, b"."):
                    return None
                return as_plain(values, decimal if holds(self.array, decimal.encode()) else "")
        return None

    @cached_property
    def plain_moments(self) -> Values | None:
        for dtype in (pa.timestamp("us"), pa.timestamp("us", "UTC")):
            if _cast(self.array[:_TRIED_FIRST], dtype) is not None and (times := _cast(self.array, dtype)) is not None:
                return _seconds(times)
        return None

    def first_with(self, clue: Clue) -> int | None:
        """A clue that is there at all is mostly in the first rows."""
        if len(self) <= _TRIED_FIRST or (self.plain and not (self.plain.decimal and self.plain.decimal in clue)):
            return super().first_with(clue)
        row = Texts(self.array[:_TRIED_FIRST]).first_with(clue)
        return super().first_with(clue) if row is None else row


def arrow_cells(values: Any) -> Cells | None:
    """Of an Arrow array, or a column of pandas or polars. None if only Python can spell its type."""
    if not isinstance(values, pa.Array | pa.ChunkedArray):
        try:
            values = values.to_arrow() if hasattr(values, "to_arrow") else pa.array(values)
        except (pa.ArrowException, TypeError):
            return None
    if pa.types.is_dictionary(values.type):
        values = values.cast(values.type.value_type)
    dtype, types = values.type, pa.types
    if types.is_string(dtype) or types.is_large_string(dtype) or types.is_string_view(dtype):
        return Texts(whole(values.cast(TEXT)))
    array = whole(values)
    if types.is_timestamp(dtype) or types.is_date(dtype):
        return Moments(array)
    if types.is_duration(dtype):
        return Numbers(_seconds(array))
    if types.is_floating(dtype):
        return Numbers(to_floats(array))
    if types.is_integer(dtype):
        if array.null_count:
            floats = to_floats(array)
            return None if (np.abs(floats) >= 2**53).any() else Numbers(floats)
        return Numbers(to_numpy(array, str(dtype)))
    return ArrowCells(array) if types.is_boolean(dtype) or types.is_time(dtype) else None


# Arrow's own conversions import pandas wherever that is installed, which takes longer than most commands do.
def to_numpy(array: pa.Array, dtype: DTypeLike) -> Values:
    """A view of an array of this type. Its nulls hold anything."""
    if not len(array):
        return np.zeros(0, dtype)
    return np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * np.dtype(dtype).itemsize)


def to_floats(array: pa.Array) -> Values:
    """With NaN for nulls."""
    values = to_numpy(array if array.type == pa.float64() else array.cast(pa.float64(), safe=False), float)
    return np.where(to_flags(array.is_null()), np.nan, values) if array.null_count else values


def to_flags(array: pa.Array) -> Values:
    return to_numpy(array.cast(pa.uint8()), bool)


def from_numpy(values: Values) -> pa.Array:
    values = np.ascontiguousarray(values)
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, pa.py_buffer(values)])


def from_texts(texts: Sequence[str]) -> pa.Array:
    encoded = [text.encode() for text in texts]
    ends = np.cumsum([0, *map(len, encoded)], dtype=np.int64)
    return pa.Array.from_buffers(TEXT, len(encoded), [None, pa.py_buffer(ends), pa.py_buffer(b"".join(encoded))])


def holds(texts: pa.Array, sign: bytes) -> bool:
    """Whether any text has this byte."""
    _, ends, content = texts.buffers()
    if content is None or not len(texts):
        return False
    start, end = np.frombuffer(ends, np.int64)[[texts.offset, texts.offset + len(texts)]]
    return sign[0] in np.frombuffer(content, np.uint8)[start:end]


def whole(values: pa.Array | pa.ChunkedArray) -> pa.Array:
    if isinstance(values, pa.Array):
        return values
    return values.chunk(0) if values.num_chunks == 1 else pa.concat_arrays([pa.nulls(0, values.type), *values.chunks])


def _seconds(times: pa.Array) -> Values:
    return to_floats(times.view(pa.int64())) / _PER_SECOND[times.type.unit]


def _floats(texts: pa.Array, decimal: str) -> Values | None:
    """None unless each cell is a blank, or a bare number with this decimal sign."""
    texts = texts if decimal == "." else pc.replace_substring(texts, decimal, ".")
    if (numbers := _cast(texts, pa.float64())) is None:
        texts = pc.ascii_trim_whitespace(texts)
        blank = pc.is_in(pc.ascii_lower(texts), value_set=_blanks())
        numbers = _cast(pc.if_else(blank, pa.nulls(len(texts), TEXT), texts), pa.float64())
    return None if numbers is None else to_floats(numbers)


def _cast(texts: pa.Array, dtype: pa.DataType) -> pa.Array | None:
    try:
        return texts.cast(dtype)
    except pa.ArrowInvalid:
        return None


@functools.cache
def _blanks() -> pa.Array:
    return from_texts([*BLANKS])
