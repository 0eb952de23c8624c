"""What a column holds, as far as deciding its meaning needs to know. Each finding is made on demand."""

import re
from collections import Counter
from collections.abc import Callable
from functools import cached_property

import numpy as np

from veles_lite.array import Values
from veles_lite.data.files.loaded import in_natural_order, tidy
from veles_lite.data.tables import dates
from veles_lite.data.tables.cells import category_key, is_a_number, is_money_or_percent
from veles_lite.data.tables.columns import Cells

MOST_SPELLINGS = 20_000
_SAMPLED = 1000
_NAME_OF_A_DATE = re.compile(r"^day$|^dat(e|um)\b|(?<!\bto) dat(e|um)$")


class Survey:
    def __init__(self, name: str, read: Callable[[], Cells]) -> None:
        self.name, self._read = name, read

    @property
    def cells(self) -> Cells:
        return self._read()

    @cached_property
    def blanks(self) -> int:
        return int(np.count_nonzero(self.cells.blank))

    @property
    def filled(self) -> int:
        return len(self.cells) - self.blanks

    @cached_property
    def spellings(self) -> Counter[str]:
        """With their counts. Of very many, only the commonest."""
        return self.spellings_of(slice(None))

    def spellings_of(self, rows: Values | slice) -> Counter[str]:
        codes, spellings = self.cells.coded
        counts, found = np.bincount(codes[rows], minlength=len(spellings)), Counter[str]()
        common = np.sort(np.argsort(-counts, kind="stable")[:MOST_SPELLINGS])
        for code, count in zip(common.tolist(), counts[common].tolist(), strict=True):
            if count:
                found[spellings[code]] += count
        return found

    @cached_property
    def counts(self) -> Counter[str]:
        """Of the categories among its `spellings`."""
        return counts_of(self.spellings)

    @cached_property
    def units(self) -> Counter[str]:
        """Of the cells that hold a number, with "" for none."""
        if self.cells.plain:
            return Counter({"": self.filled})
        if self.filled > _SAMPLED and sum(map(is_a_number, self._sample)) < _SAMPLED / 10:
            return Counter()
        is_number, units = np.isfinite(self.cells.own_numbers), self.cells.units
        if units is None:
            return Counter({"": int(is_number.sum())})
        counts = np.bincount(units.codes[is_number], minlength=len(units.spellings))
        return +Counter(dict(zip(units.spellings, counts.tolist(), strict=True)))

    @cached_property
    def unit(self) -> str:
        """A currency or a percent sign, or a word that most cells of many values end in."""
        named = [(unit, count) for unit, count in self.units.most_common() if unit]
        if signs := [unit for unit, _ in named if is_money_or_percent(unit)]:
            return signs[0]
        return named[0][0] if len(named) == 1 and 2 * named[0][1] > self.filled and len(self.spellings) > 3 else ""

    @cached_property
    def is_numeric(self) -> bool:
        numeric = (count for unit, count in self.units.items() if unit in ("", self.unit) or is_money_or_percent(unit))
        return 2 * sum(numeric) > self.filled

    @cached_property
    def span(self) -> tuple[float, float]:
        """Its lowest number and its highest."""
        values = self.cells.own_numbers
        return float(np.fmin.reduce(values)), float(np.fmax.reduce(values))

    @cached_property
    def is_whole(self) -> bool:
        """Whether none of its numbers has a fraction."""
        values = self.cells.own_numbers
        return not any((part != np.floor(part))[np.isfinite(part)].any() for part in (values[:20], values))

    @cached_property
    def is_dated(self) -> bool:
        """Numbers are, if all are like 20240131, or a spreadsheet's counts of days under a name that says so."""
        if not self.filled:
            return False
        if self.cells.plain:
            low, high = self.span
            are_compact = 19_000_101 <= low <= high <= 20_991_231 and self.is_whole
            are_serial = 20_000 <= low <= high <= 60_000 and bool(_NAME_OF_A_DATE.search(self._words))
            return (are_compact or are_serial) and np.isfinite(self.cells.moments(None)).sum() > 0.99 * self.filled
        if self.cells.plain_moments is not None:
            return True
        dated = sum(map(dates.looks_like_a_date, self._sample))
        serials = sum(map(dates.is_a_serial, self._sample))
        return 10 * dated > serials and dated + serials > 0.9 * len(self._sample)

    def categories(self) -> list[str]:
        return in_natural_order(self.counts)

    def variety(self) -> tuple[int, int]:
        """How many different values it has, in how many rows."""
        rare = len(self.cells.coded.spellings) - len(self.spellings)
        return len(self.counts) + rare, self.counts.total() + len(self.cells) - self.spellings.total()

    def is_constant(self) -> bool:
        return self.cells.text(0) == self.cells.text(len(self.cells) - 1) and len(self.spellings) == 1

    def is_mostly_unique(self) -> bool:
        different, rows = self.variety()
        return different > 20 and 2 * different > rows

    def numbers_the_rows(self) -> bool:
        """Whether it holds each whole number once, and is a counter or named like an identifier."""
        (low, high), rows = self.span, len(self.cells)
        if rows < 20 or self.units[""] < rows or low < 0 or not self.is_whole:
            return False
        is_a_time = re.search("year|month|week|day|date|time|age", self.name.casefold())
        fits = self.is_named_like_a_key() or (high - low < 1.2 * rows and not is_a_time)
        return fits and len(self.cells.coded.spellings) == rows

    def is_named_like_a_key(self) -> bool:
        return bool(re.search(r"(^|\W)(id|key|uuid|zip|zipcode|postcode|rownames?|unnamed: \d+)$", self._words))

    def has_leading_zeros(self) -> bool:
        return self.is_whole and any(cell[:1] == "0" and cell[1:].isdecimal() for cell in self.cells.coded.spellings)

    @property
    def _words(self) -> str:
        """Those of its name."""
        return re.sub(r"([a-z])([A-Z])", r"\1 \2", self.name).casefold().replace("_", " ")

    @cached_property
    def _sample(self) -> list[str]:
        """Of the cells that aren't blank. It spares the reading of a million identifiers."""
        filled = np.flatnonzero(~self.cells.blank)
        rows = filled if len(filled) <= _SAMPLED else np.random.default_rng(0).choice(filled, _SAMPLED)
        return self.cells.take(rows).texts()


def counts_of(spellings: Counter[str]) -> Counter[str]:
    """Of their categories, each in its most frequent spelling."""
    names, counts = dict[str, str](), Counter[str]()
    for cell, count in spellings.most_common():
        counts[names.setdefault(category_key(cell), tidy(cell))] += count
    del counts[""]
    return counts
