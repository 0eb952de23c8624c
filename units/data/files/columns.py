"""What a table's cells mean: numbers with a decimal point or comma, or categories."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from veles_lite.array import Values
from veles_lite.errors import BadFormatError
from veles_lite.units.data.files.loaded import in_natural_order, tidy

MOST_CATEGORIES = 1000
# Whether a column is of numbers doesn't depend on these.
_BLANKS = frozenset(["", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-", "--", "."])
_SPACES = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{RIGHT SINGLE QUOTATION MARK}"
_NUMBER = {
    point: re.compile(
        rf"([-+]?)(?=\{point}?\d)([1-9]\d{{0,2}}(?:[{group}{_SPACES}]\d{{3}})+|\d*)(?:\{point}(\d*))?([eE][-+]?\d+)?",
        re.ASCII,
    )
    for point, group in (".,", ",.")
}
_LARGEST = float(np.finfo(np.float32).max)


def numbers(cells: Sequence[str], decimal: str) -> Values:
    """NaN where a cell holds no number that float32 has."""
    values = None
    if decimal == "." and "_" not in "".join(cells):  # Python reads 1_000
        with suppress(ValueError):
            values = np.array(cells, float)
    if values is None:
        known = {cell: _number(cell, decimal) for cell in set(cells)}
        values = np.array([known[cell] for cell in cells])
    return np.where(np.abs(values) <= _LARGEST, values, np.nan)


def _number(cell: str, decimal: str) -> float:
    match = _NUMBER[decimal].fullmatch(cell.strip().replace("\N{MINUS SIGN}", "-"))
    if not match:
        return np.nan
    sign, whole, fraction, exponent = match.groups("")
    return float(f"{sign}{''.join(filter(str.isdigit, whole))}.{fraction}0{exponent}")


def is_blank(cell: str) -> bool:
    return cell.strip().casefold() in _BLANKS


def category_key(cell: str) -> str:
    """Words match whatever their case, width or full stop. Codes such as "Aa" and "aa" don't. 1.0 is 1."""
    text = re.sub(r"^(-?\d+)\.0+$", r"\1", tidy(cell))
    if len(text) < 3 and text.casefold() != "no":
        return text
    text = unicodedata.normalize("NFKC", text).casefold()
    return text.removesuffix(".") if text[:-1].isalpha() else text


@dataclass(eq=False)
class Survey:
    """What a first pass through a table finds in one column."""

    name: str
    filled: int = 0
    numeric: int = 0
    spellings: Counter[str] = field(default_factory=Counter)
    examples: dict[str, str] = field(default_factory=dict)
    """Where a cell is a number only with the decimal ".", only with ",", or with "either" but another one."""

    def add(self, lines: Sequence[int], cells: Sequence[str], delimiter: str) -> None:
        counts, semicolons = Counter(cells), delimiter == ";"
        self.filled += sum(count for cell, count in counts.items() if not is_blank(cell))
        if len(self.spellings) <= 2 * MOST_CATEGORIES:
            self.spellings.update(counts)
        with_point = numbers(cells, ".")
        if not semicolons and "," not in "".join(counts):
            self.numeric += int(np.isfinite(with_point).sum())
            cells, with_point = cells[:100], with_point[:100]  # enough to show a decimal point
            with_comma = numbers(cells, ",")
        else:
            with_comma = numbers(cells, ",")
            self.numeric += int((np.isfinite(with_point) | np.isfinite(with_comma)).sum())
        point, comma = np.isfinite(with_point), np.isfinite(with_comma)
        in_doubt = point & comma & (with_point != with_comma) & [semicolons or "," in cell for cell in cells]
        # Where commas part the cells, a lone point is never one of thousands.
        comma &= [delimiter != "," or "," in cell or "." not in cell for cell in cells]
        for kind, found in ((".", point & ~comma), (",", comma & ~point), ("either", in_doubt)):
            if found.any():
                first = int(found.argmax())
                self.examples.setdefault(kind, f"{cells[first]!r} in line {lines[first]}, column {self.name!r}")

    @property
    def is_numeric(self) -> bool:
        return 2 * self.numeric > self.filled

    def categories(self) -> list[str]:
        """Each in its most frequent spelling."""
        by_key = {category_key(cell): tidy(cell) for cell, _ in reversed(self.spellings.most_common())}
        return in_natural_order(name for name in by_key.values() if name)

    def doubt(self, sure: bool) -> str | None:
        """Why its words can't be categories, or unless the user is `sure`, are unlikely to be."""
        names = self.categories()
        if not names or len(names) > MOST_CATEGORIES:
            return f"has more than {MOST_CATEGORIES:,} different values" if names else "is empty"
        if sure:
            return None
        if len(names) > 20 and 2 * len(names) > self.filled:
            return f"has {len(names):,} different values in {self.filled:,} rows, as names and identifiers do"
        if len(names) > 3 and 2 * sum(
            bool(re.fullmatch(r"\W{0,2}\d.*|\w{3} ?[\d.,]{3,}|\w+\.? (\d\d?,? )?\d{4}", n)) for n in names
        ) > len(names):
            return f"holds dates, codes or numbers with units, such as {names[0]!r}"
        return None


def decimal_sign(where: object, surveys: Iterable[Survey], usual: str) -> str:
    """The one that the numeric columns show, or else the `usual` one."""
    examples = {kind: example for survey in [*surveys][::-1] for kind, example in survey.examples.items()}
    advice = 'Say which it is with the `decimal` setting, "." or ",".'
    if "." in examples and "," in examples:
        raise BadFormatError(f"{where} has a decimal point, {examples['.']}, and a comma, {examples[',']}. Use one.")
    if examples.keys() == {"either"} and usual == ".":
        raise BadFormatError(f"{where}: {examples['either']} may have decimals or thousands. {advice}")
    return "," if "," in examples else "." if "." in examples else usual
