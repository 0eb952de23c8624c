"""Dates and times in cells, and the features that they become."""

import functools
import math
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, time, timedelta

import numpy as np

from veles_lite.array import Values

DAY = 86_400
EPOCH = datetime(1970, 1, 1)
_CLOCK = r"\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?\s*(?:[ap]\.?m\.?)?\s*(?:z|utc|gmt|[-+]\d\d:?(?:\d\d)?)?"
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_IN_DIGITS = re.compile(r"(\d\d?)([-/.])(\d\d?)\2(?:\d{4}|\d\d)\b")
_QUARTER = re.compile(r"(?P<year>\d{4})[- ]?q(?P<quarter>[1-4])|q(?P<first>[1-4])[-/ ]?(?P<last>\d{4})")
_COMPACT = r"(?:19|20)\d{6}(?:t\d{4}(?:\d\d(?:\.\d+)?)?(?:z|[-+]\d\d:?(?:\d\d)?)?)?|\d{4}-?w\d\d(?:-?\d)?"
# Spreadsheets count days. These lead from 1927 to 2119, so no year is taken for one.
_SERIAL, _SERIAL_EPOCH = re.compile(r"[1-7]\d{4}(?:[.,]\d+)?"), datetime(1899, 12, 30)
_DAY_AND_CLOCK = re.compile(rf"(.*\d),? +({_CLOCK})")
# The library would make a date of nearly anything.
_DATE = re.compile(
    rf"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?"
    rf"(?:\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d{{4}}[-/]\d\d|\d\d?/\d{{4}}|{_IN_DIGITS.pattern}|\d{{4}}[- ]{_MONTH}"
    rf"|(?:\d\d?(?:st|nd|rd|th|\.)?[- /]?)?{_MONTH}[- /]?(?:\d\d?(?:st|nd|rd|th)?,? )?\d{{4}}"
    rf"|\d\d?[- /]{_MONTH}[- /]\d\d)(?:(?:t|,? +){_CLOCK})?|{_CLOCK}|{_COMPACT}"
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


def is_a_serial(cell: str) -> bool:
    return bool(_SERIAL.fullmatch(cell.strip()))


def seconds_in(cell: str, day_first: bool) -> float:
    """Since 1970, and NaN if the cell holds no date."""
    if (moment := _moment(cell, day_first)) is None:
        return math.nan
    return moment.timestamp() if moment.tzinfo else (moment - EPOCH).total_seconds()


def offset_in(cell: str) -> float:
    """The seconds by which the cell's zone is ahead of UTC, and NaN if it names none."""
    moment = _moment(cell, day_first=False)
    return math.nan if moment is None or (offset := moment.utcoffset()) is None else offset.total_seconds()


def _moment(cell: str, day_first: bool) -> datetime | None:
    text = cell.strip().casefold()
    if _SERIAL.fullmatch(text):
        return _SERIAL_EPOCH + timedelta(seconds=round(DAY * float(text.replace(",", "."))))
    if quarter := _QUARTER.fullmatch(text):
        text = f"{quarter['year'] or quarter['last']}-{3 * int(quarter['quarter'] or quarter['first']) - 2}-01"
    if not _DATE.fullmatch(text):
        return None
    with suppress(ValueError):
        return datetime.fromisoformat(text.upper())
    # The general parser is slow, and a column's days and times of day each recur.
    if parts := _DAY_AND_CLOCK.fullmatch(text):
        day, clock = _parsed(parts[1], day_first), _time_of_day(parts[2])
        return None if day is None or clock is None else datetime.combine(day, clock)
    return _parsed(text, day_first)


def _time_of_day(text: str) -> time | None:
    with suppress(ValueError):
        return time.fromisoformat(text if text[2] == ":" else f"0{text}")
    moment = _parsed(text, day_first=False)
    return None if moment is None else moment.timetz()


@functools.lru_cache(2**17)
def _parsed(text: str, day_first: bool) -> datetime | None:
    from dateutil import parser

    order = order_shown(text)
    try:
        moment = parser.parse(text.upper(), default=EPOCH, dayfirst=day_first if order == "either" else order == "day")
        moment.utcoffset()  # it raises for an offset beyond a day
    except (ValueError, OverflowError):
        return None
    return moment
