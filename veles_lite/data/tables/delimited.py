"""CSV and its kin. Arrow parses the rows, and every cell stays text until its column's meaning is known."""

import csv
import io
import itertools
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from mmap import mmap
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from veles_lite.array import Values
from veles_lite.data import rows
from veles_lite.data.files.spool import on_disk
from veles_lite.data.files.text_files import in_utf8
from veles_lite.data.tables import arrow
from veles_lite.data.tables.sheet import HEADER_WITHIN, Row, Sheet, column_key, merit_as_header
from veles_lite.errors import BadFormatError

_DELIMITERS = ",;\t|"
_LONGEST_ROW, _HEAD_BYTES = 2**24, 2**16
_LINE_BREAK = r"\r\n|\r|\n"
_LINE = re.compile(rb"[^\r\n]*(?:\r\n|\r|\n|$)")
_LOG = logging.getLogger("veles_lite.data")


def delimited_sheet(path: Path, expected: Sequence[str], encoding: str | None) -> Sheet:
    """The header decides the delimiter too."""
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_ROW))
    # In memory a table takes about four times its file's size. A larger one is mapped, and read a column at a time.
    is_large = 4 * path.stat().st_size > rows.IN_MEMORY_BYTES
    data = on_disk(in_utf8(path, encoding)) if is_large else b"".join(in_utf8(path, encoding))
    header, delimiter, body_line = _find_header(path, data[:_LONGEST_ROW], expected)
    start = max(line.end() for line in itertools.islice(_LINE.finditer(data), body_line - 1))
    table, misfits = _parse(path, pa.py_buffer(data)[start:], len(header.cells), delimiter, is_large)

    # Records are numbered as they come, and one with a line break in quotes takes several lines.
    is_row = np.ones(table.num_rows + len(misfits), bool)
    is_row[[*misfits]] = False
    spans, has_quotes = np.ones(len(is_row), int), data.find(b'"', start) >= 0
    if has_quotes:
        spans[is_row] += _line_breaks(table)
        spans[~is_row] += np.array([len(re.findall(_LINE_BREAK, text)) for text in misfits.values()], int)
    lines = body_line + np.cumsum(spans) - spans
    _check_quotes(path, data, lines[spans > 1], spans[spans > 1], delimiter)
    has_late_quotes = has_quotes and data.find(f'{delimiter} "'.encode(), start) >= 0

    others = [Row(int(lines[record]), _cells_in(text, delimiter)) for record, text in misfits.items()]
    table, lines, others = _with_rows_that_fit(table, lines[is_row], others, header.cells)

    def read(place: int) -> arrow.Texts:
        column = arrow.whole(table.column(place))
        # Arrow takes a quote after a space for a letter.
        return arrow.Texts(pc.replace_substring_regex(column, '^ +"(.*)" *$', r"\1") if has_late_quotes else column)

    sheet = Sheet(str(path), header.cells, lines, read)
    sheet.delimiter, sheet.misfits, sheet.is_large = delimiter, others, is_large
    if not has_late_quotes:
        sheet.texts = lambda row: [column[row].as_py() or "" for column in table.columns]
    if delimiter == "," and not is_large:  # so a point is a decimal sign
        sheet.numbers = lambda places: arrow.side_by_side(table.select(places))
    filled = _filled_rows(table)
    return sheet if filled.all() else sheet.take(np.flatnonzero(filled))


def _find_header(path: Path, data: bytes, expected: Sequence[str]) -> tuple[Row, str, int]:
    """With its delimiter, and the line after it."""
    wanted = {*map(column_key, expected)}
    found = [own for delimiter in _DELIMITERS for own in _first_rows(data, delimiter, wanted)]
    if not found:
        raise BadFormatError(f"{path} is empty.")
    return max(found, key=lambda own: merit_as_header(own[0], wanted)) if found[1:] else found[0]


def _first_rows(data: bytes, delimiter: str, wanted: set[str]) -> Iterator[tuple[Row, str, int]]:
    """Those that may be the header."""
    if delimiter != "," and data.find(delimiter.encode(), 0, _HEAD_BYTES) < 0:
        return
    text = io.TextIOWrapper(io.BytesIO(data), "utf-8", "ignore", newline="")
    reader, line, count = csv.reader(text, delimiter=delimiter, skipinitialspace=True), 1, 0
    with suppress(csv.Error):  # with the wrong delimiter, a quote may never close
        for cells in reader:
            row, line = Row(line, cells), reader.line_num + 1
            if any(map(str.strip, cells)):
                yield row, delimiter, line
                count += 1
                if count == HEADER_WITHIN or (wanted and merit_as_header(row, wanted)[:2] == (len(wanted), True)):
                    return


def _parse(path: Path, body: pa.Buffer, width: int, delimiter: str, is_large: bool) -> tuple[pa.Table, dict[int, str]]:
    """The rows that have so many cells, and the text of the others by their place among all."""
    names, misfits = [*map(str, range(width))], dict[int, str]()

    def note(row: pyarrow.csv.InvalidRow) -> str:
        misfits[row.number - 1] = row.text
        return "skip"

    if not body.size:
        return pa.table([arrow.from_texts([])] * width, names), misfits
    # Threads would leave the misfits without their numbers.
    reading = pyarrow.csv.ReadOptions(column_names=names, block_size=_LONGEST_ROW, use_threads=False)
    parsing = pyarrow.csv.ParseOptions(
        delimiter=delimiter, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=note
    )
    as_texts = pyarrow.csv.ConvertOptions(
        column_types=dict.fromkeys(names, arrow.TEXT), check_utf8=False, null_values=[""], strings_can_be_null=True
    )
    try:
        if not is_large:
            return pyarrow.csv.read_csv(pa.BufferReader(body), reading, parsing, as_texts), misfits
        batches = pyarrow.csv.open_csv(pa.BufferReader(body), reading, parsing, as_texts)
        stream = on_disk(part.serialize() for part in itertools.chain([batches.schema], batches))
        return pa.ipc.open_stream(pa.py_buffer(stream)).read_all(), misfits
    except pa.ArrowInvalid:
        raise BadFormatError(f"{path} has a row of more than {_LONGEST_ROW:,} bytes. Is a quote left open?") from None


def _line_breaks(table: pa.Table) -> Values:
    """Of each row, within its cells."""
    counts = np.zeros(table.num_rows, int)
    for column in table.columns:
        if any(arrow.holds(chunk, b"\n") or arrow.holds(chunk, b"\r") for chunk in column.chunks):
            found = arrow.to_floats(arrow.whole(pc.count_substring_regex(column, _LINE_BREAK)))
            counts += np.nan_to_num(found).astype(int)
    return counts


def _check_quotes(path: Path, data: bytes | mmap, firsts: Values, spans: Values, delimiter: str) -> None:
    """A quote that is left open swallows rows, so the standard applies to a record of several lines."""
    all_lines, next_line = _LINE.finditer(data), 1
    for first, span in zip(firsts.tolist(), spans.tolist(), strict=True):
        lines = [own[0].decode() for own in itertools.islice(all_lines, first - next_line, first + span - next_line)]
        next_line = first + span
        try:
            cells = next(csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True))
        except csv.Error as error:
            raise BadFormatError(f"{path}, line {first}: {error}. Is a quote left open?") from None
        if all(line.count(delimiter) == len(cells) - 1 > 0 for line in lines):
            _LOG.warning("%s, line %d: a quoted cell holds what look like %d rows.", path, first, len(lines))


def _cells_in(text: str, delimiter: str) -> list[str]:
    return next(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True), [])


def _with_rows_that_fit(
    table: pa.Table, lines: Values, others: Sequence[Row], header: Sequence[str]
) -> tuple[pa.Table, Values, list[Row]]:
    """A row may lack the columns that have no name, or end in empty cells. Gives the rows that remain, too."""
    named, width = max(place for place, name in enumerate(header) if name.strip()) + 1, len(header)
    fitting, misfits = list[Row](), list[Row]()
    for row in (row for row in others if any(map(str.strip, row.cells))):
        fits = len(row.cells) >= named and not any(map(str.strip, row.cells[width:]))
        (fitting if fits else misfits).append(row)
    if fitting:
        columns = zip(*((row.cells + [""] * width)[:width] for row in fitting), strict=True)
        table = pa.concat_tables([table, pa.table([*map(arrow.from_texts, columns)], table.column_names)])
        order = np.argsort(lines := np.concatenate([lines, [row.line for row in fitting]]))
        table, lines = table.take(arrow.from_numpy(order)), lines[order]
    return table, lines, misfits


def _filled_rows(table: pa.Table) -> Values:
    blank = np.arange(table.num_rows)
    for column in table.columns:
        cells = column if len(blank) == table.num_rows else column.take(arrow.from_numpy(blank))
        lengths = arrow.to_floats(arrow.whole(pc.binary_length(pc.utf8_trim_whitespace(cells))))
        if not len(blank := blank[~(lengths > 0)]):
            break
    filled = np.ones(table.num_rows, bool)
    filled[blank] = False
    return filled
