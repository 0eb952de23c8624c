"""What people write around a table's rows: units below the header, and totals and notes at the end."""

import logging
import re
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from veles_lite.array import Values
from veles_lite.data.tables import dates
from veles_lite.data.tables.cells import is_a_number, is_blank
from veles_lite.data.tables.columns import Cells
from veles_lite.data.tables.sheet import Sheet
from veles_lite.errors import BadFormatError

Known = Callable[[str, str], bool]
"""Whether a model knows a column's cell as a category."""
_LOG = logging.getLogger("veles_lite.data")
_TOTAL = re.compile(r"((grand|sub|overall) ?)?(totals?|sum|average|mean):?")
_NOTE = re.compile(r"\s*([*#†©]|(sources?|notes?)\b.*:)", re.IGNORECASE)
_MOST_ROWS_BELOW, _FEWEST_SUMMED, _SAMPLED = 30, 3, 9


def without_margins(sheet: Sheet, known: Known) -> Sheet:
    """A warning names each row that it leaves out. One that may be data or not is an error."""
    first, end, left_out = 0, len(sheet), dict[int, str]()
    if end > 1 and _holds_units(sheet, known):
        first, left_out[int(sheet.lines[0])] = 1, "units"
    while end - first > 1 and len(sheet) - end < _MOST_ROWS_BELOW and _is_a_note(sheet, end - 1, known):
        end -= 1
        left_out[int(sheet.lines[end])] = "a note"
    for row in sheet.misfits:
        if not (end and row.line > sheet.lines[end - 1] and _is_prose(row.cells, len(sheet.header))):
            raise BadFormatError(
                f"{sheet.at(row.line)}: it has {len(row.cells)} cells, but the header has {len(sheet.header)}. "
                f"Remove notes, and put quotes around a value with {sheet.delimiter!r} in it."
            )
        left_out[row.line] = "a note"
    totals = _rows_of_totals(sheet, first, end, known)
    left_out |= dict.fromkeys(sheet.lines[end - totals : end].tolist(), "totals")
    end -= totals
    for line, what in sorted(left_out.items()):
        _LOG.warning("%s holds %s, and is left out.", sheet.at(line), what)
    return sheet if (first, end) == (0, len(sheet)) else sheet.take(np.arange(first, end))


def _is_a_value(cell: str) -> bool:
    return is_a_number(cell) or dates.looks_like_a_date(cell)


def _holds_values(cells: Cells) -> bool:
    """Whether it is a column of numbers or dates, by a few of its cells."""
    sample = (cells.text(row) for row in np.unique(np.linspace(0, len(cells) - 1, _SAMPLED + 2, dtype=int)[1:-1]))
    verdicts = [_is_a_value(cell) for cell in sample if not is_blank(cell)]
    return 2 * sum(verdicts) > len(verdicts)


def _is_strange(sheet: Sheet, place: int, row: int, known: Known) -> bool:
    """Whether the cell is a word that no other row has, and no model knows."""
    cells = sheet.column(place)
    if is_blank(cell := cells.text(row)) or _is_a_value(cell) or known(sheet.header[place], cell):
        return False
    return int(np.count_nonzero(cells.coded.codes == cells.coded.codes[row])) == 1


def _holds_units(sheet: Sheet, known: Known) -> bool:
    """Whether the first row has only short words, and has them above numbers."""
    places = sheet.places.values()
    if any(_is_a_value(cell) or len(cell) > 30 for cell in (sheet.column(place).text(0) for place in places)):
        return False
    filled = [place for place in places if not is_blank(sheet.column(place).text(0))]
    above_values = [place for place in filled if _holds_values(sheet.column(place))]
    is_plain = len(above_values) > 1 or len(above_values) == len(filled) > 0
    return is_plain and all(_is_strange(sheet, place, 0, known) for place in filled)


def _is_prose(cells: Sequence[str], width: int) -> bool:
    """Whether the cells are a note, and no row that was cut off or has a delimiter too many."""
    has_words = bool(re.search(r"\S[ :]+\S", cells[0]))
    return bool(_NOTE.match(cells[0])) or (has_words and len(cells) < width and not any(map(_is_a_value, cells)))


def _is_a_note(sheet: Sheet, row: int, known: Known) -> bool:
    """Whether the row has only some words in its first cell, where data can't be meant."""
    place, *others = sheet.places.values()
    if not others or any(sheet.column(other).text(row).strip() for other in others):
        return False
    cell = sheet.column(place).text(row)
    if not _is_strange(sheet, place, row, known):
        return False
    if _holds_values(sheet.column(place)):
        return _is_prose([cell], len(sheet.header)) or sheet.lines[row] > sheet.lines[row - 1] + 1
    # In a column of texts, only a blank line or a note's opening sets it apart from a row with gaps.
    above = max(0, row - _MOST_ROWS_BELOW)
    full = [own for own in range(above, row) if any(sheet.column(other).text(own).strip() for other in others)]
    if not full or len(full) <= full[-1] - above:  # other rows have only that cell too
        return False
    lines_within = sum(text.count("\n") for own in range(full[-1], row) for text in sheet.row(own))
    return bool(_NOTE.match(cell) or sheet.lines[row] - sheet.lines[full[-1]] > row - full[-1] + lines_within)


def _rows_of_totals(sheet: Sheet, first: int, end: int, known: Known) -> int:
    """How many of the last rows sum up those above them."""
    words: dict[int, str] = {}
    for row in range(end - 1, first + 1, -1):
        if not (word := _word_for_totals(sheet, row, known)):
            break
        words[row] = word
    if not words:
        return int(end - first > _FEWEST_SUMMED and _sums_without_a_word(sheet, first, end - 1, known))
    for row, word in words.items():
        verdicts = [*_verdicts(sheet, first, min(words), row, means=True)]
        has_blanks = any(map(is_blank, sheet.row(row)))
        if not (2 * sum(verdicts) >= len(verdicts) > 0 or (has_blanks and (any(verdicts) or not verdicts))):
            raise BadFormatError(
                f"{sheet.at(sheet.lines[row])}: {word!r} looks like a row of totals, but its numbers aren't those of "
                "the rows above. Remove the row, or if it is data, move it up."
            )
    return len(words)


def _word_for_totals(sheet: Sheet, row: int, known: Known) -> str:
    for place, cell in zip(sheet.places.values(), sheet.row(row), strict=True):
        if _TOTAL.fullmatch(cell.strip().casefold()) and _is_strange(sheet, place, row, known):
            return cell
    return ""


def _sums_without_a_word(sheet: Sheet, first: int, row: int, known: Known) -> bool:
    """As in another language: each number is a sum, and the other cells are blank or found nowhere else."""
    cells = dict(zip(sheet.places.values(), sheet.row(row), strict=True))
    words = [place for place, cell in cells.items() if not is_a_number(cell)]
    blanks = [place for place in words if is_blank(cells[place])]
    if not words or not all(place in blanks or _is_strange(sheet, place, row, known) for place in words):
        return False
    # A column that is empty throughout, as that of the labels may be, sets no row apart.
    has_a_gap = any(not sheet.column(place).blank[first:row].any() for place in blanks)
    numbers, has_a_word = len(cells) - len(words), len(blanks) < len(words)
    stands_apart = (has_a_gap and numbers > 0) or (has_a_word and numbers > 1)
    return stands_apart and all(_verdicts(sheet, first, row, row, means=False))


def _verdicts(sheet: Sheet, first: int, end: int, row: int, *, means: bool) -> Iterator[bool]:
    """For each number in the row, whether it is the sum of its column from `first` to `end`, or else the mean."""
    for cells in map(sheet.column, sheet.places.values()):
        if is_a_number(cells.text(row)):  # the decimal sign isn't known yet
            yield any(_sums_up(cells.numbers(sign)[first:end], cells.numbers(sign)[row], means) for sign in ".,")


def _sums_up(above: Values, value: float, means: bool) -> bool:
    above = above[np.isfinite(above)]
    if means:  # what a spreadsheet shows is rounded
        return bool(len(above) and np.isclose([above.sum(), above.mean()], value, rtol=5e-3).any())
    return bool(np.count_nonzero(above) >= _FEWEST_SUMMED and abs(above.sum() - value) < 1e-6 * abs(value))
