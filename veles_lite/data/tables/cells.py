"""What a cell means: a gap, a number with a decimal point or comma and perhaps a unit, a category, or words."""

import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from veles_lite.array import Values
from veles_lite.data.files.loaded import tidy

_GAPS = frozenset(["", "na", "n/a", "#n/a", "nan", "null", "?"])
# Among numbers these are gaps too, but a category may be called so.
_BLANKS = _GAPS | {"none", "-", "--", "."}
_SPACES = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{RIGHT SINGLE QUOTATION MARK}"
_NUMBER = {
    point: re.compile(
        rf"([-+]?)(?=\{point}?\d)([1-9]\d{{0,2}}(?:[{group}{_SPACES}]\d{{3}})+|\d*)(?:\{point}(\d*))?([eE][-+]?\d+)?",
        re.ASCII,
    )
    for point, group in (".,", ",.")
}
_MONEY = r"[A-Z]{0,2}[$¢£¥₩₪₫€₱₴₹₺₽฿]|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|kr\.?|Rs\.?|zł"
_WITH_UNIT = re.compile(
    rf"(?P<debit>\()?(?P<sign>[-+\N{{MINUS SIGN}}]?)\s*(?P<before>{_MONEY})?\s*"
    rf"(?P<number>[-+\N{{MINUS SIGN}}]?[\d.,](?:[\d.,{_SPACES}]*[\d.,])?(?:[eE][-+]?\d+)?)"
    rf"\s*(?P<after>%|{_MONEY}|[°\w/²³]{{1,8}})?(?(debit)\))"
)
# Full-width forms, as East Asian keyboards type them, and the typographer's minus.
_IN_ASCII = {0xFEE0 + ord(sign): sign for sign in "0123456789+-.,"} | {ord("\N{MINUS SIGN}"): "-"}
LARGEST = float(np.finfo(np.float32).max)


def plain_numbers(cells: Sequence[str]) -> Values | None:
    """If all cells are numbers as Python writes them, which is quick to find."""
    with suppress(ValueError):
        if "_" not in "".join(cells):  # Python reads 1_000
            return np.array(cells, float)
    return None


def numbers(cells: Sequence[str], decimal: str) -> Values:
    """NaN where a cell holds no number that float32 has."""
    values = plain_numbers(cells) if decimal == "." else None
    if values is None:
        known = {cell: _number(cell, decimal) for cell in set(cells)}
        values = np.array([known[cell] for cell in cells])
    return np.where(np.abs(values) <= LARGEST, values, np.nan)


def without_units(cells: Sequence[str]) -> tuple[Sequence[str], Values]:
    """Each cell's number as text, and its unit. An amount in brackets is negative, as accountants write it."""
    if plain_numbers(cells) is not None:
        return cells, np.full(len(cells), "")
    known = {cell: _without_unit(cell) for cell in set(cells)}
    return [known[cell][0] for cell in cells], np.array([known[cell][1] for cell in cells])


def _without_unit(cell: str) -> tuple[str, str]:
    match = _WITH_UNIT.fullmatch(cell.strip())
    if not match or (match["before"] and match["after"]) or (match["after"] or " ")[0] in "_0123456789":
        return cell, ""
    return ("-" if match["debit"] else "") + match["sign"] + match["number"], match["before"] or match["after"] or ""


def is_money_or_percent(unit: str) -> bool:
    return bool(re.fullmatch(f"%|{_MONEY}", unit))


def _number(cell: str, decimal: str) -> float:
    match = _NUMBER[decimal].fullmatch(cell.strip().translate(_IN_ASCII))
    if not match:
        return np.nan
    sign, whole, fraction, exponent = match.groups("")
    return float(f"{sign}{''.join(filter(str.isdigit, whole))}.{fraction}0{exponent}")


def is_blank(cell: str) -> bool:
    return cell.strip().casefold() in _BLANKS


def is_a_gap(cell: str) -> bool:
    """Even among categories."""
    return cell.strip().casefold() in _GAPS


def words_of(cell: str) -> list[str]:
    return re.findall(r"\w+", unicodedata.normalize("NFKC", cell).casefold())


def category_key(cell: str) -> str:
    """Words match whatever their case, width or full stop. Codes such as "Aa" and "aa" don't. 1.0 is 1."""
    text = re.sub(r"^(-?\d+)\.0+$", r"\1", tidy(cell))
    if len(text) < 3 and text.casefold() != "no":
        return text
    text = unicodedata.normalize("NFKC", text).casefold()
    return text.removesuffix(".") if text[:-1].isalpha() else text
