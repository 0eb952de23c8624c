"""What a first pass through a table finds in each column."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from veles_lite.data.files.loaded import in_natural_order, tidy
from veles_lite.data.tables import dates
from veles_lite.data.tables.cells import (
    category_key,
    is_blank,
    is_money_or_percent,
    numbers,
    without_units,
)
from veles_lite.errors import BadFormatError, spelt

MOST_SPELLINGS = 20_000


@dataclass(eq=False)
class Survey:
    name: str
    filled: int = 0
    blanks: int = 0
    dated: int = 0
    units: Counter[str] = field(default_factory=Counter)
    """Of the cells that hold a number, with "" for none."""
    spellings: Counter[str] = field(default_factory=Counter)
    """Of the first rows, until there are too many."""
    words: Counter[str] = field(default_factory=Counter)
    """The same for cells that are neither blank, nor plain numbers, nor amounts."""
    low: float = math.inf
    high: float = -math.inf
    """Of its numbers, if they have a decimal point."""
    examples: dict[str, str] = field(default_factory=dict)
    """Where a cell is a number only with the decimal ".", only with ",", or with "either" but another one."""
    orders: dict[str, str] = field(default_factory=dict)
    """The same for the orders of `dates.order_shown`."""

    def add(self, places: Sequence[int], cells: Sequence[str], delimiter: str, line: str) -> None:
        counts, (bare, units) = Counter(cells), without_units(cells)
        self.blanks += (blanks := sum(count for cell, count in counts.items() if is_blank(cell)))
        self.filled += len(cells) - blanks
        if len(self.spellings) <= MOST_SPELLINGS:
            self.spellings.update(counts)

        def example(row: int) -> str:
            return f"{cells[row]!r} in {line} {places[row]}, column {self.name!r}"

        semicolons, with_point = delimiter == ";", numbers(bare, ".")
        # Without commas, some cells are enough to show a decimal point.
        shown = len(cells) if semicolons or "," in "".join(counts) else 100
        with_comma, is_number = numbers(bare[:shown], ","), np.isfinite(with_point)
        point, comma = is_number[:shown].copy(), np.isfinite(with_comma)
        is_number[:shown] |= comma
        in_doubt = point & comma & (with_point[:shown] != with_comma) & [semicolons or "," in c for c in bare[:shown]]
        # Where commas part the cells, a lone point is never one of thousands.
        comma &= [delimiter != "," or "," in cell or "." not in cell for cell in bare[:shown]]
        for kind, found in ((".", point & ~comma), (",", comma & ~point), ("either", in_doubt)):
            if found.any():
                self.examples.setdefault(kind, example(int(found.argmax())))
        self.units.update(units[is_number].tolist())
        self.low = np.fmin.reduce(with_point, initial=self.low)
        self.high = np.fmax.reduce(with_point, initial=self.high)
        odd = ~is_number | np.isin(units, [unit for unit in self.units if unit and not is_money_or_percent(unit)])
        for cell, row in {cells[row]: row for row in np.flatnonzero(odd)[::-1].tolist()}.items():
            if not is_blank(cell) and len(self.words) <= MOST_SPELLINGS:
                self.words[cell] += counts[cell]
            if dates.looks_like_a_date(cell):
                self.dated += counts[cell]
                if order := dates.order_shown(cell):
                    self.orders.setdefault(order, example(row))

    @property
    def unit(self) -> str:
        """A currency or a percent sign, or a word that most cells of many values end in."""
        named = [(unit, count) for unit, count in self.units.most_common() if unit]
        if signs := [unit for unit, _ in named if is_money_or_percent(unit)]:
            return signs[0]
        return named[0][0] if len(named) == 1 and 2 * named[0][1] > self.filled and len(self.spellings) > 3 else ""

    @property
    def is_numeric(self) -> bool:
        numeric = (count for unit, count in self.units.items() if unit in ("", self.unit) or is_money_or_percent(unit))
        return 2 * sum(numeric) > self.filled

    @property
    def is_dated(self) -> bool:
        return self.dated > 0.9 * self.filled

    def counts(self, spellings: Counter[str] | None = None) -> Counter[str]:
        """Of its categories, each in its most frequent spelling."""
        names, counts = dict[str, str](), Counter[str]()
        for cell, count in (self.spellings if spellings is None else spellings).most_common():
            counts[names.setdefault(category_key(cell), tidy(cell))] += count
        del counts[""]
        return counts

    def categories(self) -> list[str]:
        return in_natural_order(self.counts())

    def is_mostly_unique(self) -> bool:
        counts = self.counts()
        return len(counts) > 20 and 2 * len(counts) > counts.total()

    def numbers_the_rows(self) -> bool:
        """Whether it holds each whole number once, and is a counter or named like an identifier."""
        cells = self.spellings
        if len(cells) < 20 or cells.total() > len(cells) or not all(cell.strip().isdecimal() for cell in cells):
            return False
        is_a_time = re.search("year|month|week|day|date|time|age", self.name.casefold())
        return self.is_named_like_a_key() or (self.high - self.low < 1.2 * self.filled and not is_a_time)

    def is_named_like_a_key(self) -> bool:
        words = re.sub(r"([a-z])([A-Z])", r"\1 \2", self.name).casefold()
        return bool(re.search(r"(^|[\W_])(id|key|uuid|zip|zipcode|postcode|rownames?|unnamed: \d+)$", words))

    def day_first(self, where: object, usual: bool | None) -> bool | None:
        """What its cells show, or else the `usual` order."""
        if "day" in self.orders and "month" in self.orders:
            raise BadFormatError(
                f"{where} has a day first, {self.orders['day']}, and a month, {self.orders['month']}. Use one order."
            )
        if self.orders.keys() == {"either"} and usual is None:
            flags = "day_first=true or false (for a model, --day-first or --month-first)"
            raise BadFormatError(
                f"{where}: {self.orders['either']} may have its day or its month first. Say which with the setting "
                f"{spelt('day_first=True or False', flags)}."
            )
        return True if "day" in self.orders else False if "month" in self.orders else usual


def decimal_sign(where: object, surveys: Iterable[Survey], usual: str) -> str:
    """The one that the numeric columns show, or else the `usual` one."""
    examples = {kind: example for survey in [*surveys][::-1] for kind, example in survey.examples.items()}
    advice = 'Say which it is with the `decimal` setting, "." or ",".'
    if "." in examples and "," in examples:
        raise BadFormatError(f"{where} has a decimal point, {examples['.']}, and a comma, {examples[',']}. Use one.")
    if examples.keys() == {"either"} and usual == ".":
        raise BadFormatError(f"{where}: {examples['either']} may have decimals or thousands. {advice}")
    return "," if "," in examples else "." if "." in examples else usual
