"""What one spelling means: a gap, a number with a decimal point or comma and perhaps a unit, a category, or words."""

import datetime
import functools
import math
import re
import unicodedata
from typing import Any, NamedTuple

import numpy as np

from veles_lite.data.files.loaded import tidy
from veles_lite.data.tables import dates

LARGEST = float(np.finfo(np.float32).max)
_GAPS = frozenset(["", "na", "n/a", "#n/a", "nan", "null", "?"])
BLANKS = _GAPS | {"none", "-", "--", "."}
"""Among numbers these are all gaps, but a category may be called "none"."""
_TRUTHS = dict.fromkeys(["true", "t", "yes", "y", "1"], True) | dict.fromkeys(["false", "f", "no", "n", "0"], False)
_SPACES = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{RIGHT SINGLE QUOTATION MARK}"
_NUMBER = {
    point: re.compile(
        rf"[-+]?(?=\{point}?\d)([1-9]\d{{0,2}}(?:[{group}{_SPACES}]\d{{3}})+|\d*)(?:\{point}\d*)?([eE][-+]?\d+)?",
        re.ASCII,
    )
    for point, group in (".,", ",.")
}
FOR_FLOAT = {point: str.maketrans(point, ".", group + _SPACES) for point, group in (".,", ",.")}
_MONEY = r"[A-Z]{0,2}[$¢£¥₩₪₫€₱₴₹₺₽฿]|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|kr\.?|Rs\.?|zł"
_AMOUNT = re.compile(
    rf"\s*(?P<debit>\()?(?P<sign>[-+]?)\s*(?P<before>{_MONEY})?\s*"
    rf"(?P<number>[-+]?[\d.,](?:[\d.,{_SPACES}]*[\d.,])?(?:[eE][-+]?\d+)?)"
    rf"\s*(?P<after>%|{_MONEY}|(?![\d_])[°\w/²³]{{1,8}})?(?(debit)\))\s*"
)
# Full-width forms, as East Asian keyboards type them, and the typographer's minus.
IN_ASCII = {0xFEE0 + ord(sign): sign for sign in "0123456789+-.,"} | {ord("\N{MINUS SIGN}"): "-"}
ALIKE_DIGITS = bytes.maketrans(b"23456789", b"11111111")
# Thai, Lao, Burmese, Khmer, kana and Han are written without spaces between their words.
UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]+")
_WORD, _WHOLE = re.compile(r"\w+"), re.compile(r"(-?\d+)\.0+")


class Amount(NamedTuple):
    """A cell's number as each decimal sign gives it, with NaN for none."""

    with_point: float
    with_comma: float
    unit: str = ""


class Layout(NamedTuple):
    """Where a shape has its number and its unit, and the decimal signs that it can be read with."""

    number: tuple[int, int]
    unit: tuple[int, int]
    factor: int
    takes_point: bool
    takes_comma: bool


_NO_AMOUNT = Amount(math.nan, math.nan)


def as_text(value: Any) -> str:
    """As a file would have it. None, NaN, NaT and pandas' NA are gaps."""
    if isinstance(value, str):
        return value
    if isinstance(value, float):
        return "" if value != value else repr(float(value)).removesuffix(".0")
    if isinstance(value, datetime.timedelta):
        return repr(value.total_seconds())
    return "" if value is None or (text := str(value)) in ("nan", "NaT", "<NA>") else text


def amount_in(cell: str) -> Amount:
    """An amount in brackets is negative, as accountants write it."""
    cell = cell if cell.isascii() else cell.translate(IN_ASCII)
    if (layout := layout_of(cell.encode(errors="replace").translate(ALIKE_DIGITS))) is None:
        return _NO_AMOUNT
    (start, end), unit, factor, takes_point, takes_comma = layout
    return Amount(
        factor * float(cell[start:end].translate(FOR_FLOAT["."])) if takes_point else math.nan,
        factor * float(cell[start:end].translate(FOR_FLOAT[","])) if takes_comma else math.nan,
        cell[unit[0] : unit[1]],
    )


@functools.lru_cache(4096)
def layout_of(shape: bytes) -> Layout | None:
    """A shape is a cell with 1 for each digit but 0. A column has few, so the patterns are matched once for each."""
    match = _AMOUNT.fullmatch(shape.decode())
    if not match or (match["before"] and match["after"]):
        return None
    sign = ("-" if match["debit"] else "") + match["sign"]
    takes_point, takes_comma = (bool(_NUMBER[point].fullmatch(sign + match["number"])) for point in ".,")
    if not (takes_point or takes_comma):
        return None
    number, unit = match.span("number"), match.span("before" if match["before"] else "after")
    return Layout(number, unit, -1 if sign == "-" else 1, takes_point, takes_comma)


def is_a_number(cell: str) -> bool:
    return amount_in(cell) is not _NO_AMOUNT


def is_money_or_percent(unit: str) -> bool:
    return bool(re.fullmatch(f"%|{_MONEY}", unit))


def is_blank(cell: str) -> bool:
    return cell.strip().casefold() in BLANKS


def is_a_gap(cell: str) -> bool:
    """Even among categories."""
    return cell.strip().casefold() in _GAPS


def truth_of(cell: str) -> bool | None:
    """True, yes and 1 mean the same."""
    return _TRUTHS.get(category_key(cell).casefold())


def words_of(cell: str, unspaced: bool) -> list[str]:
    """With `unspaced`, a script that has no spaces gives its characters and their pairs."""
    text = unicodedata.normalize("NFKC", cell).casefold()
    if not unspaced:
        return _WORD.findall(text)
    words = _WORD.findall(UNSPACED.sub(" ", text))
    for run in UNSPACED.findall(text):
        words += [*run, *(run[start : start + 2] for start in range(len(run) - 1))]
    return words


def word_count(cell: str) -> float:
    """Where a script has no spaces, about two characters make a word."""
    return len(UNSPACED.sub(" ", cell).split()) + sum(map(len, UNSPACED.findall(cell))) / 2


def category_key(cell: str) -> str:
    """Words match whatever their case, width or full stop. Codes such as "Aa" and "aa" don't. 1.0 is 1."""
    text = tidy(cell)
    if whole := _WHOLE.fullmatch(text):
        text = whole[1]
    if len(text) < 3 and text.casefold() != "no":
        return text
    text = unicodedata.normalize("NFKC", text).casefold()
    return text.removesuffix(".") if text[:-1].isalpha() else text


def value_key(cell: str) -> str | float | None:
    """What pandas or a spreadsheet keeps of a code or a date: 01069 becomes 1069, and 08:30 becomes 08:30:00."""
    if cell.isdecimal():
        return cell.lstrip("0")
    if not dates.looks_like_a_date(cell) or dates.order_shown(cell) == "either":
        return None
    seconds = dates.seconds_in(cell, day_first=False)
    return None if math.isnan(seconds) else seconds
