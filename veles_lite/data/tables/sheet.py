"""The cells of a table as text, whatever it came in: a CSV, TSV, Excel or Parquet file, a frame, or a list of dicts."""

import csv
import datetime
import itertools
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from veles_lite.data.files.loaded import tidy
from veles_lite.errors import BadFormatError, VelesError, extra, suggest

_WORKBOOKS, _PARQUET = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), (".parquet", ".pq")
SUFFIXES = (".csv", ".tsv", ".tab", ".txt", *_WORKBOOKS, *_PARQUET)
MOST_BYTES, _LONGEST_CELL = 16 * 2**30, 2**24
_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 50
_CELLS_PER_BLOCK = 2**18
_LOG = logging.getLogger("veles_lite.data")

Block = tuple[list[int], list[Sequence[str]]]
"""Some rows: their lines' numbers, and each column's cells."""
Reading = Callable[[bool], Iterator[tuple[int, list[str]]]]
"""Gives each row with its line. If asked to be strict, it raises where the file is invalid."""


class MissingColumnError(BadFormatError):
    pass


def column_key(name: str) -> str:
    """Names match whatever their case and spacing."""
    return " ".join(tidy(name).casefold().replace("_", " ").split())


def is_a_frame(x: object) -> bool:
    """Of pandas, polars or Arrow, or a list of dicts."""
    rows = isinstance(x, list | tuple) and bool(x) and all(isinstance(row, Mapping) for row in x)
    return rows or (hasattr(x, "columns") and hasattr(x, "shape"))


class Sheet:
    """`name` is for messages, and so is `line`, the word for a row's number."""

    delimiter, line = ",", "line"

    def __init__(self, name: str, header: Sequence[str]) -> None:
        self.name, self.header = name, [tidy(cell) for cell in header]
        self.places = {column_key(name): place for place, name in enumerate(self.header) if name}

    def place(self, name: str) -> int:
        if column_key(name) not in self.places:
            shown = ", ".join(repr(cell[:40]) for cell in self.header[:20] if cell)
            raise MissingColumnError(f"{self.name} has no column {name!r}.{suggest(name, self.header)} It has {shown}.")
        return self.places[column_key(name)]

    def only_place(self, name: str) -> int:
        if [*map(column_key, self.header)].count(column_key(name)) > 1:
            raise BadFormatError(f"{self.name}: two columns are named {name!r}. Rename one, or `ignore` them.")
        return self.place(name)

    def at(self, line: int) -> str:
        return f"{self.name}, {self.line} {line}"

    def blocks(self) -> Iterator[Block]:
        raise NotImplementedError


def open_sheet(source: Any, expected: Sequence[str], encoding: str | None) -> Sheet:
    """It has the `expected` columns."""
    sheet = _of_file(Path(source).expanduser(), expected, encoding) if isinstance(source, str | os.PathLike) else None
    sheet = sheet or _Frame("The table", source)
    for name in expected:
        sheet.place(name)
    return sheet


def _of_file(path: Path, expected: Sequence[str], encoding: str | None) -> Sheet:
    if path.stat().st_size > MOST_BYTES:
        raise BadFormatError(f"{path} is too large. A table may have {MOST_BYTES:,} bytes.")
    if path.suffix.lower() in _PARQUET:
        with _by_a_library(path):
            return _Frame(str(path), extra("pyarrow.parquet", "tables").read_table(path))
    if path.suffix.lower() not in _WORKBOOKS:
        readings = {
            delimiter: partial(_csv_rows, path, encoding or "utf-8-sig", delimiter) for delimiter in _DELIMITERS
        }
        return _Rows(str(path), readings, expected)
    with _by_a_library(path):
        book = extra("python_calamine", "tables").CalamineWorkbook.from_path(path)
        grids = {name: book.get_sheet_by_name(name).to_python(skip_empty_area=False) for name in book.sheet_names}
    sheets = [
        _Rows(f"{path} ({name})", {",": partial(_grid_rows, grid)}, expected) for name, grid in grids.items() if grid
    ]
    fitting = [sheet for sheet in sheets if {*map(column_key, expected)} <= sheet.places.keys()] or sheets[:1]
    if not fitting:
        raise BadFormatError(f"{path} is empty.")
    if fitting[1:]:
        _LOG.warning("Only %s is read, and not %s.", fitting[0].name, ", ".join(sheet.name for sheet in fitting[1:]))
    return fitting[0]


def as_columns(frame: Any, *, index: bool = True) -> list[tuple[str, list[Any]]]:
    """Each one's name and values. With `index`, so are the named levels of pandas' index."""
    if isinstance(frame, list | tuple):
        frame = {key: [row.get(key) for row in frame] for key in dict.fromkeys(itertools.chain(*frame))}
    elif hasattr(frame, "to_pydict"):
        frame = frame.to_pydict()
    elif index and any(getattr(getattr(frame, "index", None), "names", ())):
        frame = frame.reset_index(allow_duplicates=True)
    named = frame.items() if hasattr(frame, "items") else ((name, frame[name]) for name in frame.columns)
    return [(str(name), [*values]) for name, values in named]


class _Frame(Sheet):
    line = "row"

    def __init__(self, name: str, frame: Any) -> None:
        named = as_columns(frame)
        self._columns = [values for _, values in named]
        if len({*map(len, self._columns)}) != 1:
            raise BadFormatError(f"{name} needs columns that are equally long.")
        super().__init__(name, [heading for heading, _ in named])

    def blocks(self) -> Iterator[Block]:
        count, each = len(self._columns[0]), 1 + _CELLS_PER_BLOCK // len(self._columns)
        for start in range(0, count, each):
            cells = ([*map(_as_text, column[start : start + each])] for column in self._columns)
            yield [*range(start, min(count, start + each))], [*cells]


class _Rows(Sheet):
    """The header is the first row that has the `expected` columns. It decides the delimiter too."""

    def __init__(self, name: str, readings: Mapping[str, Reading], expected: Sequence[str]) -> None:
        wanted = set(map(column_key, expected))
        rows = [
            (line, delimiter, cells)
            for delimiter, reading in readings.items()
            for line, cells in itertools.islice(_filled(reading(False)), _HEADER_WITHIN)
        ]
        if not rows:
            raise BadFormatError(f"{name} is empty.")

        def merit(row: tuple[int, str, list[str]]) -> tuple[int, bool, int, int]:
            line, _, cells = row
            filled = sum(map(bool, cells))
            found = len(wanted & set(map(column_key, cells)))
            return found, filled > 1, -line if found else 0, filled * _HEADER_WITHIN - line

        self._header_line, self.delimiter, self._header_cells = max(rows, key=merit)
        self._reading, self._checked = readings[self.delimiter], False
        super().__init__(name, self._header_cells)

    def blocks(self) -> Iterator[Block]:
        named, strict, self._checked = max(self.places.values()) + 1, not self._checked, True
        rows = ((line, cells) for line, cells in _filled(self._reading(strict)) if line > self._header_line)
        while block := list(itertools.islice(rows, 1 + _CELLS_PER_BLOCK // named)):
            for line, cells in block:
                if cells == self._header_cells:
                    raise BadFormatError(f"{self.at(line)}: the header comes again. Remove it.")
                if len(cells) < named or any(map(str.strip, cells[len(self.header) :])):
                    raise BadFormatError(
                        f"{self.at(line)}: it has {len(cells)} cells, but the header has {len(self.header)}. "
                        f"Remove notes, and put quotes around a value with {self.delimiter!r} in it."
                    )
            yield [line for line, _ in block], list(zip(*(cells[:named] for _, cells in block), strict=True))


def _filled(rows: Iterator[tuple[int, list[str]]]) -> Iterator[tuple[int, list[str]]]:
    return ((line, cells) for line, cells in rows if any(map(str.strip, cells)))


def _csv_rows(path: Path, encoding: str, delimiter: str, strict: bool) -> Iterator[tuple[int, list[str]]]:
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    line, lines = 1, list[str]()

    def noted(file: Iterable[str]) -> Iterator[str]:
        for text in file:
            lines.append(text)
            yield text

    try:
        with reading_text(path, encoding), path.open(encoding=encoding, newline="") as file:
            for cells in csv.reader(noted(file), delimiter=delimiter, skipinitialspace=True):
                if strict and lines[1:]:  # a quote that is left open swallows rows, so here the standard applies
                    next(csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True))
                    if all(text.count(delimiter) == len(cells) - 1 > 0 for text in lines):
                        _LOG.warning("%s, line %d: a quoted cell holds what look like %d rows.", path, line, len(lines))
                yield line, cells
                line += len(lines)
                lines.clear()
    except csv.Error as error:
        if strict:
            raise BadFormatError(f"{path}, line {line}: {error}. Is a quote left open?") from None


@contextmanager
def _by_a_library(path: Path) -> Iterator[None]:
    try:
        yield
    except VelesError:
        raise
    except Exception as error:  # each has classes of its own
        raise BadFormatError(f"{path} can't be read: {error}") from None


def _grid_rows(grid: Sequence[Sequence[object]], strict: bool) -> Iterator[tuple[int, list[str]]]:
    return ((line, [*map(_as_text, row)]) for line, row in enumerate(grid, start=1))


def _as_text(value: Any) -> str:
    """As a file would have it. None, NaN, NaT and pandas' NA are gaps."""
    if isinstance(value, str):
        return value
    if isinstance(value, float):
        return "" if value != value else repr(float(value)).removesuffix(".0")
    if isinstance(value, datetime.timedelta):
        return repr(value.total_seconds())
    return "" if value is None or (text := str(value)) in ("nan", "NaT", "<NA>") else text


@contextmanager
def reading_text(path: Path, encoding: str) -> Iterator[None]:
    try:
        yield
    except (UnicodeError, LookupError):
        raise BadFormatError(
            f"{path} is not text in {encoding.removesuffix('-sig')}. Save it in UTF-8, or name its encoding with the "
            "`encoding` setting, such as cp1252 or utf-16."
        ) from None
    except OSError as error:
        raise BadFormatError(f"{path} can't be read: {error.strerror}.") from None
