"""A column's cells, in the type that they came in. A rule runs once for each different spelling, not for each cell."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cached_property, partial
from numbers import Number
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from veles_lite.array import Values
from veles_lite.data.tables import dates
from veles_lite.data.tables.cells import LARGEST, Amount, amount_in, as_text, is_blank

Key = TypeVar("Key", bound=Hashable)
Clue = Literal[".", ",", "1.000", "1,000"]
"""A number that needs this decimal sign, or one like these, which reads two ways."""
NUMBER_TYPES = frozenset([float, int, np.float64, np.float32, np.int64, np.int32])
_EXACT_INTEGERS = 2**53


class Coded(NamedTuple):
    codes: Values
    """Each row's place among the `spellings`."""
    spellings: Sequence[str]


class Plain(NamedTuple):
    """A column of nothing but blanks and bare numbers."""

    values: Values
    decimal: str
    """The sign that it is written with, or "" if either gives the same."""


class Amounts(NamedTuple):
    readings: Values
    """Each row's number with a decimal point, and with a comma. It is NaN for none."""
    units: Coded


class Cells:
    """Each array that it gives has an entry for each row."""

    def __len__(self) -> int:
        raise NotImplementedError

    def take(self, rows: Values) -> Cells:
        raise NotImplementedError

    def text(self, row: int) -> str:
        raise NotImplementedError

    @cached_property
    def coded(self) -> Coded:
        raise NotImplementedError

    @cached_property
    def plain(self) -> Plain | None:
        """None unless that is quick to find."""
        return None

    @cached_property
    def plain_moments(self) -> Values | None:
        """The same for a column of nothing but gaps and dates that read only one way."""
        return None

    def texts(self) -> list[str]:
        codes, spellings = self.coded
        return [*map(spellings.__getitem__, codes.tolist())]

    def each(self, rule: Callable[[str], Any], dtype: DTypeLike) -> Values:
        codes, spellings = self.coded
        results: Values = np.fromiter(map(rule, spellings), dtype, len(spellings))[codes]
        return results

    @cached_property
    def blank(self) -> Values:
        if self.plain is None and self.plain_moments is None:
            return self._find_blanks()
        blank: Values = np.isnan(self.plain_moments if self.plain is None else self.plain.values)  # type: ignore[arg-type]
        return blank

    def numbers(self, decimal: str) -> Values:
        """NaN where a cell holds no number that float32 has."""
        if self.plain and self.plain.decimal in ("", decimal):
            return self.plain.values
        values: Values = self._readings[".,".index(decimal)]
        return values

    @cached_property
    def own_numbers(self) -> Values:
        """The numbers by the column's own decimal sign, before the table's is known."""
        if self.plain and (self.plain.decimal != "," or self.first_with(",") is not None):
            return self.plain.values
        own, other = self._readings[:: 1 if self.first_with(",") is None else -1]
        values: Values = np.where(np.isnan(own), other, own)
        return values

    @cached_property
    def units(self) -> Coded | None:
        """None if no number has one."""
        return self._amounts.units if not self.plain and any(self._amounts.units.spellings) else None

    def first_with(self, clue: Clue) -> int | None:
        """The first row that has it."""
        if self.plain and not (self.plain.decimal and self.plain.decimal in clue):
            return None
        point, comma = np.abs(self._readings)
        match clue:
            case ".":
                found = np.isfinite(point) & np.isnan(comma)
            case ",":
                found = np.isfinite(comma) & np.isnan(point)
            case _:
                found = point < comma if clue == "1.000" else point > comma
        return int(found.argmax()) if found.any() else None

    def moments(self, day_first: bool | None) -> Values:
        """Seconds since 1970, and NaN where a cell holds no date."""
        if self.plain_moments is not None:
            return self.plain_moments
        if (order := bool(day_first)) not in self._moments:
            self._moments[order] = self._find_moments(order)
        return self._moments[order]

    def offsets(self) -> Values:
        """The seconds by which each time's zone is ahead of UTC, and NaN where it has none."""
        return self.each(dates.offset_in, float)

    @cached_property
    def orders(self) -> dict[str, int]:
        """The first row with each order of `dates.order_shown`."""
        if self.plain_moments is not None:
            return {}
        codes, orders = numbered(map(dates.order_shown, self.coded.spellings))
        return {order: int((codes == code)[self.coded.codes].argmax()) for code, order in enumerate(orders) if order}

    def _find_blanks(self) -> Values:
        return self.each(is_blank, bool)

    def _find_moments(self, day_first: bool) -> Values:
        return self.each(partial(dates.seconds_in, day_first=day_first), float)

    @cached_property
    def _moments(self) -> dict[bool, Values]:
        return {}

    @cached_property
    def _amounts(self) -> Amounts:
        amounts, codes = self._read_spellings(), self.coded.codes
        readings = np.array([[own.with_point for own in amounts], [own.with_comma for own in amounts]])
        units, names = numbered(amount.unit for amount in amounts)
        return Amounts(readings[:, codes], Coded(units[codes], names))

    def _read_spellings(self) -> list[Amount]:
        return [*map(amount_in, self.coded.spellings)]

    @cached_property
    def _readings(self) -> Values:
        return np.where(np.abs(self._amounts.readings) <= LARGEST, self._amounts.readings, np.nan)


class Numbers(Cells):
    """Of a numpy type, with NaN for gaps."""

    def __init__(self, values: Values) -> None:
        self._values = values

    def __len__(self) -> int:
        return len(self._values)

    def take(self, rows: Values) -> Cells:
        return Numbers(self._values[rows])

    def text(self, row: int) -> str:
        return as_text(self._values[row].item())

    @cached_property
    def coded(self) -> Coded:
        distinct, codes = np.unique(self._values, return_inverse=True)
        return Coded(codes, [*map(as_text, distinct.tolist())])

    @cached_property
    def plain(self) -> Plain | None:
        return as_plain(self._values.astype(float, copy=False), "")

    def _read_spellings(self) -> list[Amount]:
        return [Amount(value, value) for value in np.unique(self._values).astype(float).tolist()]


class Listed(Cells):
    """Python's objects. A number among texts stays a number, whatever their decimal sign."""

    def __init__(self, values: Sequence[Any]) -> None:
        self._values = values

    def __len__(self) -> int:
        return len(self._values)

    def take(self, rows: Values) -> Cells:
        return Listed([self._values[row] for row in rows.tolist()])

    def text(self, row: int) -> str:
        return as_text(self._values[row])

    @cached_property
    def coded(self) -> Coded:
        codes, keys = self._numbered
        return Coded(codes, [key if isinstance(key, str) else key[0] for key in keys])

    @cached_property
    def _numbered(self) -> tuple[Values, list[str | tuple[str]]]:
        """A number's spelling stands in a tuple."""
        return numbered(
            value if type(value) is str else (as_text(value),) if isinstance(value, Number) else as_text(value)
            for value in self._values
        )

    def _read_spellings(self) -> list[Amount]:
        return [amount_in(key) if isinstance(key, str) else _exactly(key[0]) for key in self._numbered[1]]


def cells_of(values: Any) -> Cells:
    """Of a list, a numpy or an Arrow array, or a column of pandas or polars."""
    dtype = getattr(values, "dtype", None)
    if isinstance(dtype, np.dtype) and dtype.kind in "fiu" and np.ndim(values) == 1:
        return Numbers(np.asarray(values))
    if isinstance(dtype, np.dtype) and dtype.kind == "m":
        return Numbers(np.asarray(values) / np.timedelta64(1, "s"))
    library = type(values).__module__.partition(".")[0]
    if library in ("pyarrow", "pandas", "polars") and str(dtype).lower() != "object":
        from veles_lite.data.tables.arrow import arrow_cells  # pyarrow is slow to import

        if (cells := arrow_cells(values)) is not None:
            return cells
    listed = values.to_pylist() if library == "pyarrow" else [*values]
    types = {*map(type, listed)}
    if types <= NUMBER_TYPES | {type(None)} and not any(_loses_digits(listed, types)):
        return Numbers(np.array(listed, float))
    return Listed(listed)


def as_plain(values: Values, decimal: str) -> Plain | None:
    """None if a value is too large for float32, since it then counts as a word."""
    low, high = np.fmin.reduce(values, initial=0), np.fmax.reduce(values, initial=0)
    return Plain(values, decimal) if max(-low, high) <= LARGEST else None


def numbered(keys: Iterable[Key]) -> tuple[Values, list[Key]]:
    """Each key's place among the different ones, and those."""
    places: dict[Key, int] = {}
    codes = np.array([places.setdefault(key, len(places)) for key in keys], np.int32)
    return codes, [*places]


def _loses_digits(values: Sequence[Any], types: set[type]) -> Iterable[bool]:
    """Long keys may differ only in digits that a float lacks."""
    if types.isdisjoint([int, np.int64]):
        return ()
    return (value is not None and abs(value) > _EXACT_INTEGERS for value in values)


def _exactly(text: str) -> Amount:
    value = amount_in(text).with_point
    return Amount(value, value)
