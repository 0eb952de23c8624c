"""From a block of one column's cells to its features."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NoReturn

import numpy as np

from veles_lite.array import Values
from veles_lite.data.preprocessing import Column
from veles_lite.data.tables import dates
from veles_lite.data.tables.cells import (
    category_key,
    is_a_gap,
    is_blank,
    is_money_or_percent,
    numbers,
    without_units,
    words_of,
)
from veles_lite.data.tables.sheet import Sheet
from veles_lite.errors import BadFormatError, suggest

# Programs write float32's largest number where they have no data.
_NO_DATA = 1e30


@dataclass
class Encoder:
    """If `lenient`, what can't be read is a gap, and is counted by column. Otherwise it is an error."""

    sheet: Sheet
    decimal: str
    lenient: bool
    gaps: Counter[str] = field(default_factory=Counter)
    unseen: Counter[str] = field(default_factory=Counter)

    def values(self, column: Column, lines: list[int], cells: Sequence[str], *, is_label: bool = False) -> Values:
        """A number or a moment, and NaN for none. Or a category's place, with -1 for a gap and -2 for another."""
        values = self._read(column, lines, cells)
        bad = np.flatnonzero(np.isnan(values) if column.categories is None else values < 0).tolist()
        if column.kind == "plain" and column.words:
            own = {*map(category_key, column.words)}
            bad = [row for row in bad if category_key(cells[row]) not in own]
        for row in bad if is_label or not self.lenient else ():
            self._refuse(column, lines[row], cells[row].strip(), is_label)
        words = [row for row in bad if not is_blank(cells[row])]
        if column.categories is None and len(words) > 1 and 2 * len(words) >= len(cells):
            kind = "date" if column.kind == "date" else f"number with the decimal sign {self.decimal!r}"
            raise BadFormatError(
                f"{self._at(column, lines[words[0]])}: {cells[words[0]][:40]!r} is not a {kind}, and nor are many "
                "others. That is too many to fill."
            )
        unseen = len(words) * (column.categories is not None)
        self.unseen += Counter({column.name: unseen})
        self.gaps += Counter({column.name: len(bad) - unseen})
        return values

    def features(self, column: Column, values: Values | None, cells: Sequence[str]) -> Values:
        """A missing number stays NaN."""
        if values is None:
            return _bag_of_words(column, cells)
        if column.kind == "embedded":
            return np.column_stack([np.maximum(values + 1, 0)])
        if column.categories is not None:
            parts, gaps = [values[:, None] == np.arange(len(column.categories))], values == -1
        elif column.kind == "date":
            filled = np.where(gaps := np.isnan(values), column.fill, values)
            parts = [dates.PARTS[part](filled - column.origin * (part == "days")) for part in column.words]
        else:
            words = _places(column.words, cells if column.words else [""] * len(cells))
            parts, gaps = [values - column.origin, words[:, None] == np.arange(len(column.words))], np.isnan(values)
            gaps &= words < 0
        return np.column_stack([*parts, *[gaps] * column.flagged])

    def _read(self, column: Column, lines: list[int], cells: Sequence[str]) -> Values:
        if column.categories is not None:
            places = _places(column.categories, cells)
            return np.where(places >= 0, places, [-1 if is_a_gap(cell) else -2 for cell in cells]).astype(np.int32)
        if column.kind == "date":
            return dates.moments(cells, column.day_first)
        bare, units = without_units(cells)
        values = numbers(bare, self.decimal)
        signs = [unit for unit in set(units.tolist()) if is_money_or_percent(unit) and unit != column.unit]
        # A spreadsheet stores 12% as 0.12, but a person who types 12 means 12%.
        odd = np.isin(units, signs) | ((units == "") & (np.abs(values) > 1) & (column.unit == "%"))
        for row in np.flatnonzero(odd & np.isfinite(values)).tolist():
            usual = f"in {column.unit}" if column.unit else "plain numbers"
            raise BadFormatError(
                f"{self._at(column, lines[row])}: it has {cells[row][:40]!r}, but the column's values are {usual}. "
                "Write them all alike."
            )
        for row in np.flatnonzero(np.abs(values) >= _NO_DATA).tolist():
            raise BadFormatError(
                f"{self._at(column, lines[row])}: {cells[row]!r} is too large to compute with. If it means that there "
                "is no value, leave the cell empty."
            )
        return np.where(np.isin(units, ["", column.unit]), values / np.where(units == "%", 100, 1), np.nan)

    def _at(self, column: Column, line: int) -> str:
        return f"{self.sheet.at(line)}, column {column.name!r}"

    def _refuse(self, column: Column, line: int, cell: str, is_label: bool) -> NoReturn:
        problem, advice = "the cell is empty.", "Fix it, or set `missing` to fill."
        if cell and column.categories is not None:
            problem = f"{cell[:40]!r} didn't occur in training.{suggest(cell, column.categories)}"
        elif cell:
            problem = f"{cell[:40]!r} is not a {'date' if column.kind == 'date' else 'number'}."
            advice += " If the column holds categories, name it in `categorical`."
        if is_label:
            advice = "Fix or remove the row: the `missing` setting fills no labels."
        raise BadFormatError(f"{self._at(column, line)}: {problem} {advice}")


def _places(names: Sequence[str], cells: Sequence[str]) -> Values:
    known = {category_key(name): number for number, name in enumerate(names)}
    found = {cell: known.get(category_key(cell), -1) for cell in set(cells)}
    return np.array([found[cell] for cell in cells], np.int32)


def _bag_of_words(column: Column, cells: Sequence[str]) -> Values:
    places, features = {word: 1 + n for n, word in enumerate(column.words)}, np.zeros((len(cells), column.width))
    for row, words in enumerate(words_of("" if is_a_gap(cell) else cell) for cell in cells):
        features[row, [places[word] for word in words if word in places]] = 1
        features[row, 0] = np.log1p(len(words))
    return features
