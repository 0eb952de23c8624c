"""A table's header and columns, whatever it came in."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from veles_lite.array import Values
from veles_lite.data.files.loaded import tidy
from veles_lite.data.tables.cells import is_a_number
from veles_lite.data.tables.columns import Cells
from veles_lite.errors import BadFormatError, suggest

WORKBOOKS, PARQUET = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), (".parquet", ".pq")
SUFFIXES = (".csv", ".tsv", ".tab", ".txt", *WORKBOOKS, *PARQUET)
HEADER_WITHIN = 50
"""So many rows that aren't blank are searched for the header."""


class MissingColumnError(BadFormatError):
    pass


class Row(NamedTuple):
    line: int
    cells: list[str]


class _Header(NamedTuple):
    names: list[str]
    places: dict[str, int]
    repeated: frozenset[str]
    as_written: dict[str, int]
    """The places of the names that come once, which spares making their keys."""


def column_key(name: str) -> str:
    """Names match whatever their case and spacing."""
    return " ".join(tidy(name).casefold().replace("_", " ").split())


def is_a_frame(x: object) -> bool:
    """Of pandas, polars or Arrow, or a list of dicts."""
    rows = isinstance(x, list | tuple) and bool(x) and all(isinstance(row, Mapping) for row in x)
    return rows or (hasattr(x, "columns") and hasattr(x, "shape"))


def has_named_columns(x: Any) -> bool:
    """Whether x is a table in memory. A frame whose columns are only numbered is an array of features."""
    if isinstance(x, dict) or not is_a_frame(x):
        return isinstance(x, dict)
    if isinstance(x, list | tuple) or hasattr(type(x), "column_names"):
        return True
    names = x.columns  # pandas is slow to go through them, and mostly knows their type
    return getattr(names, "inferred_type", "") == "string" or any(isinstance(name, str) for name in names)


class Sheet:
    """A column is read when it is first asked for. `name` is for messages, and `line` the word for a row's number."""

    delimiter = ","
    numbers: Callable[[Sequence[int]], Values | None] | None = None
    """If the source has a quick way: the columns at these places side by side, with NaN for what is no number."""
    texts: Callable[[int], list[str]] | None = None
    """The same for all the cells of a row."""
    is_large = False
    """Whether it keeps only the last column that was asked for in memory."""
    misfits: Sequence[Row] = ()
    """A file's rows that have another number of cells than the header."""

    def __init__(
        self, name: str, header: Iterable[str], lines: Values, read: Callable[[int], Cells], line: str = "line"
    ) -> None:
        self.name, self.lines, self.line, self._read, self._given = name, lines, line, read, (*header,)
        self.header, self.places, self._repeated, self._as_written = _header(self._given)
        self._columns: dict[int, Cells] = {}

    def __len__(self) -> int:
        return len(self.lines)

    def column(self, place: int) -> Cells:
        if place not in self._columns:
            if self.is_large:
                self._columns.clear()
            self._columns[place] = self._read(place)
        return self._columns[place]

    def cells(self, name: str) -> Cells:
        return self.column(self.only_place(name))

    def row(self, row: int) -> list[str]:
        """The cells of the columns that have a name."""
        if self.texts:
            return [*map(self.texts(row).__getitem__, self.places.values())]
        return [self.column(place).text(row) for place in self.places.values()]

    def take(self, rows: Values) -> Sheet:
        sheet = Sheet(self.name, self._given, self.lines[rows], lambda place: self.column(place).take(rows), self.line)
        sheet.delimiter, sheet.misfits, sheet.is_large = self.delimiter, self.misfits, self.is_large
        return sheet

    def place(self, name: str) -> int:
        if (place := self.places.get(column_key(name))) is None:
            shown = ", ".join(repr(cell[:40]) for cell in self.header[:20] if cell)
            raise MissingColumnError(f"{self.name} has no column {name!r}.{suggest(name, self.header)} It has {shown}.")
        return place

    def only_place(self, name: str) -> int:
        if name in self._as_written:
            return self._as_written[name]
        if column_key(name) in self._repeated:
            raise BadFormatError(f"{self.name}: two columns are named {name!r}. Rename one, or `ignore` them.")
        return self.place(name)

    def only_places(self, names: tuple[str, ...]) -> Sequence[int]:
        places = _places(self._given, names)
        return [*map(self.only_place, names)] if places is None else places

    def at(self, line: int) -> str:
        return f"{self.name}, {self.line} {line}"

    def example(self, name: str, row: int) -> str:
        return f"{self.cells(name).text(row)!r} in {self.line} {self.lines[row]}, column {name!r}"


def merit_as_header(row: Row, wanted: set[str]) -> tuple[int, bool, int, int]:
    """The header is the first row that has the `wanted` columns' keys, or else the fullest."""
    filled, found = sum(map(bool, row.cells)), len(wanted.intersection(map(column_key, row.cells)))
    return found, filled > 1, -row.line if found else 0, filled * HEADER_WITHIN - row.line


def refuse_a_second_header(sheet: Sheet) -> None:
    places = sheet.places.values()
    if any(sheet.column(place).plain and not is_a_number(sheet.header[place]) for place in places):
        return
    rows = np.arange(len(sheet))
    for place in places:
        cells = sheet.column(place) if len(rows) == len(sheet) else sheet.column(place).take(rows)
        if not len(rows := rows[cells.each(str.strip, object) == sheet.header[place]]):
            return
    raise BadFormatError(f"{sheet.at(sheet.lines[rows[0]])}: the header comes again. Remove it.")


# A model that answers row by row meets the same header at each call.
@functools.lru_cache(16)
def _header(given: tuple[str, ...]) -> _Header:
    names = [*map(tidy, given)]
    keys = [*map(column_key, names)]
    places = {key: place for place, key in enumerate(keys) if names[place]}
    repeated = frozenset(key for key, count in Counter(keys).items() if count > 1 and key)
    return _Header(
        names, places, repeated, {names[place]: place for key, place in places.items() if key not in repeated}
    )


@functools.lru_cache(16)
def _places(given: tuple[str, ...], names: tuple[str, ...]) -> list[int] | None:
    """None unless each name is there once."""
    header, keys = _header(given), [*map(column_key, names)]
    fits = header.places.keys() >= {*keys} and header.repeated.isdisjoint(keys)
    return [header.places[key] for key in keys] if fits else None
