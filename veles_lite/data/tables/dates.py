"""Dates and times in cells, and the features that they become."""

import re
from collections.abc import Callable, Sequence
from datetime import UTC, datetime, timedelta

import numpy as np

from veles_lite.array import Values

DAY = 86_400
EPOCH = datetime(1970, 1, 1)
_CLOCK = r"\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?\s*(?:[ap]\.?m\.?)?\s*(?:z|utc|gmt|[-+]\d\d:?(?:\d\d)?)?"
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_IN_DIGITS = re.compile(r"(\d\d?)([-/.])(\d\d?)\2(?:\d{4}|\d\d)\b")
_QUARTER = re.compile(r"(?P<year>\d{4})[- ]?q(?P<quarter>[1-4])|q(?P<first>[1-4])[-/ ]?(?P<last>\d{4})")
# The library would make a date of nearly anything.
_DATE = re.compile(
    rf"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?"
    rf"(?:\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d{{4}}[-/]\d\d|\d\d?/\d{{4}}|{_IN_DIGITS.pattern}|\d{{4}}[- ]{_MONTH}"
    rf"|(?:\d\d?(?:st|nd|rd|th|\.)?[- /]?)?{_MONTH}[- /]?(?:\d\d?(?:st|nd|rd|th)?,? )?\d{{4}}"
    rf"|\d\d?[- /]{_MONTH}[- /]\d\d)(?:(?:t|,? +){_CLOCK})?|{_CLOCK}"
)


def _calendar(unit: str, within: str) -> Callable[[Values], Values]:
    def count(seconds: Values) -> Values:
        moments = np.floor(seconds).astype("datetime64[s]")
        elapsed: Values = moments.astype(f"datetime64[{unit}]") - moments.astype(f"datetime64[{within}]")
        return elapsed.astype(float)

    return count


def _season(wave: Callable[[Values], Values]) -> Callable[[Values], Values]:
    return lambda seconds: wave(_calendar("D", "Y")(seconds) * (2 * np.pi / 365.25))


PARTS: dict[str, Callable[[Values], Values]] = {
    "days": lambda seconds: seconds / DAY,
    "season's sine": _season(np.sin),
    "season's cosine": _season(np.cos),
    "day of the month": _calendar("D", "M"),
    "weekday": lambda seconds: (seconds // DAY + 3) % 7,
    "hour": lambda seconds: seconds % DAY / 3600,
}
"""From seconds since 1970, in UTC if the cell names a zone."""


def looks_like_a_date(cell: str) -> bool:
    text = cell.strip().casefold()
    return bool(_DATE.fullmatch(text) or _QUARTER.fullmatch(text))


def order_shown(cell: str) -> str | None:
    """Whether the "day" comes first, the "month", or "either". None if that makes no difference."""
    if not (match := _IN_DIGITS.search(cell)) or re.match(r"\s*\d{4}", cell):
        return None
    first, second = int(match[1]), int(match[3])
    if first == second:
        return None
    # Nobody writes the month first with full stops.
    return "month" if second > 12 else "day" if first > 12 or match[2] == "." else "either"


def moments(cells: Sequence[str], day_first: bool | None) -> Values:
    """Seconds since 1970, and NaN where a cell holds no date."""
    known = {cell: _moment(cell.strip(), bool(day_first)) for cell in set(cells)}
    return np.array([known[cell] for cell in cells])


def as_text(seconds: float) -> str:
    return (EPOCH + timedelta(seconds=seconds)).isoformat(" ").removesuffix(" 00:00:00")


def _moment(cell: str, day_first: bool) -> float:
    from dateutil import parser

    if not looks_like_a_date(cell):
        return np.nan
    if quarter := _QUARTER.fullmatch(cell.casefold()):
        cell = f"{quarter['year'] or quarter['last']}-{3 * int(quarter['quarter'] or quarter['first']) - 2}-01"
    try:
        moment = parser.parse(cell, default=EPOCH, dayfirst=day_first and order_shown(cell) is not None)
        moment = moment.astimezone(UTC).replace(tzinfo=None) if moment.tzinfo else moment
    except (ValueError, OverflowError):
        return np.nan
    return (moment - EPOCH).total_seconds()
