"""Columns in Arrow's memory, whose kernels find their spellings, numbers and dates."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import DTypeLike

from veles_lite.array import Values
from veles_lite.data.tables.cells import ALIKE_DIGITS, BLANKS, FOR_FLOAT, IN_ASCII, as_text, is_blank, layout_of
from veles_lite.data.tables.columns import Amounts, Cells, Clue, Coded, Numbers, Plain, as_plain, numbered

TEXT = pa.large_string()
_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
# A cast is slow to fail, so it is tried on so many cells first.
_TRIED_FIRST = 64
# Up to so many cells, Python is done before Arrow's kernels are set up.
_MOST_ONE_BY_ONE = 128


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

    @cached_property
    def orders(self) -> dict[str, int]:
        if self.plain_moments is None and self._days_and_clocks:
            return self._days_and_clocks[0].orders
        return super().orders

    def _find_blanks(self) -> Values:
        return (self._shapes if len(self) > _MOST_ONE_BY_ONE else self).each(is_blank, bool)

    def _find_moments(self, day_first: bool) -> Values:
        if not self._days_and_clocks:
            return super()._find_moments(day_first)
        days, clocks = self._days_and_clocks
        seconds: Values = days.moments(day_first) + clocks.moments(None)
        return seconds

    @cached_property
    def _days_and_clocks(self) -> tuple[Texts, Texts] | None:
        """If each cell has both. They recur far more than the whole cells do."""
        if len(self) <= _MOST_ONE_BY_ONE or not re.search(r"\d:\d", self.text(int(self.blank.argmin()))):
            return None
        parts = pc.extract_regex(self.array, r"^(?P<day>[^:]*[-/. ][^:]*\d),? +(?P<clock>\d\d?:.*)$")
        if parts.null_count > np.count_nonzero(self.blank):
            return None
        days, clocks = parts.flatten()
        epoch, space = from_texts(["1970-01-01", " "])
        return Texts(days), _Clocks(pc.binary_join_element_wise(epoch, clocks, space))

    @cached_property
    def _shapes(self) -> Texts:
        """As `layout_of` takes them."""
        nulls, ends, content = self.array.buffers()
        alike = pa.py_buffer(b"" if content is None else content.to_pybytes().translate(ALIKE_DIGITS))
        return Texts(pa.Array.from_buffers(TEXT, len(self), [nulls, ends, alike], offset=self.array.offset))

    @cached_property
    def _amounts(self) -> Amounts:
        """The cells that are laid out alike are cut and converted together."""
        if len(self) <= _MOST_ONE_BY_ONE:
            return super()._amounts
        codes, shapes = self._shapes.coded
        layouts = [layout_of(shape.encode()) for shape in shapes]
        units = [shape[slice(*layout.unit)] if layout else "" for shape, layout in zip(shapes, layouts, strict=True)]
        written = {*map(ord, {*"".join(shapes)})}
        if "1" in "".join(units) or not written.isdisjoint(IN_ASCII):  # a shape hides those
            return super()._amounts
        (groups, distinct), readings = numbered(layouts), np.full((2, len(self)), np.nan)
        groups = groups[codes]
        for group, layout in enumerate(distinct):
            if layout is None:
                continue
            rows = np.flatnonzero(groups == group)
            numbers = pc.utf8_slice_codeunits(self.array.take(from_numpy(rows)), *layout.number)
            for sign, reading, is_valid in zip(".,", readings, (layout.takes_point, layout.takes_comma), strict=True):
                if is_valid:
                    reading[rows] = layout.factor * _converted(numbers, sign, written)
        places, names = numbered(units)
        return Amounts(readings, Coded(places[codes], names))


class _Clocks(Texts):
    """Times on the first day of 1970, which are split no further."""

    _days_and_clocks = None


def arrow_cells(values: Any) -> Cells | None:
    """Of an Arrow array, or a column of pandas or polars. None if only Python can spell its type."""
    try:
        if not isinstance(values, pa.Array | pa.ChunkedArray):
            values = values.to_arrow() if hasattr(values, "to_arrow") else pa.array(values)
        if pa.types.is_dictionary(values.type):
            values = values.cast(values.type.value_type)
    except (pa.ArrowException, TypeError):
        return None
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


def side_by_side(table: pa.Table) -> Values | None:
    """Its texts as numbers, unless one is neither a bare number nor null. One cast does all the columns."""

    def numbers(part: pa.Table) -> pa.ChunkedArray | None:
        return _cast(
            pa.chunked_array([chunk for column in part.columns for chunk in column.chunks], TEXT), pa.float64()
        )

    if numbers(table[:_TRIED_FIRST]) is None:
        return None
    return None if (values := numbers(table)) is None else to_floats(whole(values)).reshape(table.num_columns, -1).T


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
    encoded = [text.encode(errors="replace") for text in texts]
    ends = np.cumsum([0, *map(len, encoded)], dtype=np.int64)
    return pa.Array.from_buffers(TEXT, len(encoded), [None, pa.py_buffer(ends), pa.py_buffer(b"".join(encoded))])


def content_of(texts: pa.Array) -> Values:
    """Their bytes, one text after another."""
    _, ends, content = texts.buffers()
    if content is None or not len(texts):
        return np.zeros(0, np.uint8)
    start, end = np.frombuffer(ends, np.int64)[[texts.offset, texts.offset + len(texts)]]
    return np.frombuffer(content, np.uint8)[start:end]


def holds(texts: pa.Array, sign: bytes) -> bool:
    return sign in content_of(texts).tobytes()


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


def _converted(numbers: pa.Array, decimal: str, written: set[int]) -> Values:
    """Valid numbers with this decimal sign. Of the separators of thousands, only those `written` can occur."""
    for separator in sorted(written & FOR_FLOAT[decimal].keys() - {ord(decimal)}):
        numbers = pc.replace_substring(numbers, chr(separator), "")
    return to_floats((numbers if decimal == "." else pc.replace_substring(numbers, decimal, ".")).cast(pa.float64()))


def _cast(texts: pa.Array, dtype: pa.DataType) -> pa.Array | None:
    try:
        return texts.cast(dtype)
    except pa.ArrowInvalid:
        return None


@functools.cache
def _blanks() -> pa.Array:
    return from_texts([*BLANKS])
