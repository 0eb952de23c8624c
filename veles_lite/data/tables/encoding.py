"""From a column's cells to its values, and from those to its features."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, NoReturn

import numpy as np

from veles_lite.array import Values
from veles_lite.data.preprocessing import Column
from veles_lite.data.tables import dates
from veles_lite.data.tables.cells import category_key, is_a_gap, is_money_or_percent, truth_of, value_key, words_of
from veles_lite.data.tables.columns import Cells, Coded
from veles_lite.data.tables.sheet import Sheet
from veles_lite.errors import BadFormatError, suggest

NO_DATA = 1e30
"""Programs write float32's largest number where they have no data."""
GAP, UNSEEN = -1, -2


class Encoded(NamedTuple):
    """A column that is read and checked."""

    column: Column
    values: Values
    """As `Encoder.values` gives them. For texts, each row's place among `texts`."""
    words: Values | None = None
    """Where a column of numbers has words of its own: the place of each row's, or a negative number."""
    texts: Sequence[str] = ()


@dataclass
class Encoder:
    """If `lenient`, what can't be read is a gap, and is counted by column. Otherwise it is an error."""

    sheet: Sheet
    decimal: str
    lenient: bool
    gaps: Counter[str] = field(default_factory=Counter)
    unseen: Counter[str] = field(default_factory=Counter)

    def encoded(self, column: Column) -> Encoded:
        cells = self.sheet.cells(column.name)
        if column.kind == "text":
            self.gaps[column.name] += int(cells.each(is_a_gap, bool).sum())
            return Encoded(column, cells.coded.codes, texts=cells.coded.spellings)
        return Encoded(column, self.values(column), _own_words(column, cells))

    def values(self, column: Column, *, is_label: bool = False) -> Values:
        """A number or a moment, and NaN for none. Or a category's place, or else `GAP` or `UNSEEN`."""
        cells = self.sheet.cells(column.name)
        if column.categories is not None:
            values = cells.each(partial(_category_place, column), np.int32)
        else:
            values = cells.moments(column.day_first) if column.kind == "date" else self._numbers(column, cells)
        bad = np.isnan(values) if column.categories is None else values < 0
        if not bad.any():
            return values
        if (own := _own_words(column, cells)) is not None:
            bad &= own < 0
        if (is_label or not self.lenient) and bad.any():
            self._refuse(column, int(bad.argmax()), is_label)
        words = int(np.count_nonzero(unread := bad & ~cells.blank))
        if column.categories is None and words > 1 and 2 * words >= len(cells):
            kind = "date" if column.kind == "date" else f"number with the decimal sign {self.decimal!r}"
            raise BadFormatError(
                f"{self._at(column, row := int(unread.argmax()))}: {cells.text(row)[:40]!r} is not a {kind}, and nor "
                "are many others. That is too many to fill."
            )
        unseen = 0 if column.categories is None else words
        self.unseen[column.name] += unseen
        self.gaps[column.name] += int(np.count_nonzero(bad)) - unseen
        return values

    def _numbers(self, column: Column, cells: Cells) -> Values:
        values = cells.numbers(self.decimal)
        if cells.units or column.unit == "%":
            values = self._in_its_unit(column, values, cells.units or Coded(np.zeros(len(cells), int), [""]))
        if max(np.fmax.reduce(values), -np.fmin.reduce(values)) >= NO_DATA:
            row = int((np.abs(values) >= NO_DATA).argmax())
            raise BadFormatError(
                f"{self._at(column, row)}: {cells.text(row)!r} is too large to compute with. If it means that there "
                "is no value, leave the cell empty."
            )
        if column.is_a_flag and not cells.plain:
            values = np.where(np.isnan(values), cells.each(_as_flag, float), values)
        return values

    def _in_its_unit(self, column: Column, values: Values, units: Coded) -> Values:
        """A spreadsheet stores $12 as 12, so a column of bare numbers takes one currency."""
        signs = [unit for unit in units.spellings if unit and is_money_or_percent(unit)]
        own = column.unit or next((sign for sign in signs if sign != "%"), "")

        def having(names: Sequence[str]) -> Values:
            found: Values = np.array([unit in names for unit in units.spellings])[units.codes]
            return found

        odd = having([sign for sign in signs if sign != own])
        if own == "%":  # a spreadsheet stores 12% as 0.12, but a person who types 12 means 12%
            odd |= having([""]) & (np.abs(values) > 1)
        if (odd := odd & np.isfinite(values)).any():
            usual, row = f"in {own}" if own else "plain numbers", int(odd.argmax())
            raise BadFormatError(
                f"{self._at(column, row)}: it has {self.sheet.cells(column.name).text(row)[:40]!r}, but the column's "
                f"values are {usual}. Write them all alike."
            )
        return np.where(having(["", own]), values / np.where(having(["%"]), 100, 1), np.nan)

    def _at(self, column: Column, row: int) -> str:
        return f"{self.sheet.at(self.sheet.lines[row])}, column {column.name!r}"

    def _refuse(self, column: Column, row: int, is_label: bool) -> NoReturn:
        cell = self.sheet.cells(column.name).text(row).strip()
        problem, advice = "the cell is empty.", "Fix it, or set `missing` to fill."
        if cell and column.categories is not None:
            problem = f"{cell[:40]!r} didn't occur in training.{suggest(cell, column.categories)}"
        elif cell:
            problem = f"{cell[:40]!r} is not a {'date' if column.kind == 'date' else 'number'}."
            advice += " If the column holds categories, name it in `categorical`."
        if is_label:
            advice = "Fix or remove the row: the `missing` setting fills no labels."
        raise BadFormatError(f"{self._at(column, row)}: {problem} {advice}")


def write_features(encoded: Encoded, rows: slice, out: Values, *, fill: bool) -> None:
    """`out` holds zeros, and has a column for each feature. Unless it is to `fill` them, missing numbers stay NaN."""
    column, values = encoded.column, encoded.values[rows]
    if column.kind == "text":
        codes, places = np.unique(values.astype(int), return_inverse=True)
        out[:] = _bags_of_words(column, [encoded.texts[code] for code in codes.tolist()], out.dtype)[places]
        return
    if column.kind == "embedded":
        out[:, 0] = np.maximum(values + 1, 0)
        return
    if column.categories is not None:
        _mark(out, values)
        gaps = values == GAP
    elif column.kind == "date":
        seconds = np.where(gaps := np.isnan(values), column.fill, values)
        for place, part in enumerate(column.words):
            out[:, place] = dates.PARTS[part](seconds - column.origin if part == "days" else seconds)
    else:
        gaps, values = np.isnan(values), values - column.origin if column.origin else values
        out[:, 0] = np.where(gaps, column.fill, values) if fill and gaps.any() else values
        if encoded.words is not None:
            _mark(out[:, 1:], encoded.words[rows])
            gaps &= encoded.words[rows] < 0
    if column.flagged:
        out[:, -1] = gaps


def _mark(out: Values, places: Values) -> None:
    """One-hot, where the place isn't negative."""
    (rows,) = (places >= 0).nonzero()
    out[rows, places[rows].astype(int)] = 1


def _category_place(column: Column, cell: str) -> int:
    key = category_key(cell)
    if (place := column.places.get(key)) is not None:
        return place
    if column.value_places and (value := value_key(key)) in column.value_places:
        return column.value_places[value]
    if (truth := truth_of(cell)) is not None:
        truths = [truth_of(name) for name in (column.categories or ())[:10] if not is_a_gap(name)]
        if None not in truths and truths.count(truth) == 1:
            return next(place for place, name in enumerate(column.categories or ()) if truth_of(name) == truth)
    return GAP if is_a_gap(cell) else UNSEEN


def _as_flag(cell: str) -> float:
    return math.nan if (truth := truth_of(cell)) is None else truth


def _own_words(column: Column, cells: Cells) -> Values | None:
    if not (column.is_a_number and column.words) or cells.plain:
        return None
    return cells.each(lambda cell: column.places.get(category_key(cell), UNSEEN), np.int32)


def _bags_of_words(column: Column, texts: Sequence[str], dtype: np.dtype[np.floating]) -> Values:
    """For each text its length, and which of the column's words it holds."""
    words = [words_of("" if is_a_gap(text) else text, column.unspaced) for text in texts]
    counts, features = np.array([*map(len, words)]), np.zeros((len(texts), column.width), dtype)
    places = np.fromiter(map(column.places.get, itertools.chain(*words), itertools.repeat(-1)), int, counts.sum())
    features[np.repeat(np.arange(len(texts)), counts), 1 + places] = 1
    features[:, 0] = np.log1p(counts)
    return features
