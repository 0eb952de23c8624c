"""Deciding from its survey what each column is to become."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from veles_lite.array import Values
from veles_lite.data.files.loaded import in_natural_order
from veles_lite.data.preprocessing import Column
from veles_lite.data.tables import dates, notation
from veles_lite.data.tables.cells import (
    UNSPACED,
    category_key,
    is_a_gap,
    is_money_or_percent,
    truth_of,
    word_count,
    words_of,
)
from veles_lite.data.tables.columns import Cells
from veles_lite.data.tables.sheet import Sheet
from veles_lite.data.tables.survey import Survey, counts_of
from veles_lite.errors import BadFormatError

MOST_CATEGORIES = 1000
_LOG = logging.getLogger("veles_lite.data")
_MOST_ONE_HOT, _MOST_EMBEDDED = 12, 10_000
_MOST_WORDS_AMONG_NUMBERS, _VOCABULARY, _LEAST_RECURRENCES = 20, 300, 3
# Beyond this ratio of a column's size to its spread, float32 keeps fewer than three digits of the differences.
_FAR_FROM_ZERO = 1e4


@dataclass(frozen=True)
class Choices:
    """The user's, each a list of columns. If `automatic`, it decides what else would be an error or stay as it is."""

    ignore: Sequence[str] = ()
    categorical: Sequence[str] = ()
    numeric: Sequence[str] = ()
    dates: Sequence[str] = ()
    texts: Sequence[str] = ()
    automatic: bool = False


def decide(sheet: Sheet, survey: Survey, forced: str | None, automatic: bool, day_first: bool | None) -> Column | str:
    """The column, or why it is left out. `forced` is the field of `Choices` that names it."""
    kind = forced or _kind_of(survey, automatic)
    match kind:
        case "numeric":
            column = number_column(sheet.name, survey)
            return _with_gaps_flagged(sheet.name, column, survey) if automatic else column
        case "categorical":
            return _category_column(sheet.name, survey, automatic)
        case "dates":
            column = date_column(sheet, survey, day_first)
            return _with_gaps_flagged(sheet.name, column, survey) if automatic else column
        case "texts":
            return _text_column(survey)
    return kind


def _with_gaps_flagged(where: str, column: Column, survey: Survey) -> Column:
    if strays := _strays(column, survey):
        _LOG.warning(
            "%s: %d cells of column %r can't be read, such as %r. They count as gaps.",
            where, strays.total(), column.name, next(iter(strays))[:40],
        )  # fmt: skip
    return replace(column, flagged=True) if survey.blanks or strays else column


def _strays(column: Column, survey: Survey) -> Counter[str]:
    """The cells of a column of numbers or dates that are neither, nor a word of its own."""
    cells = survey.cells
    if column.kind == "date":
        odd = np.isnan(cells.moments(column.day_first))
    elif cells.plain:
        return Counter()
    else:
        odd = np.isnan(cells.own_numbers)
        if cells.units:
            others = [unit not in ("", survey.unit) and not is_money_or_percent(unit) for unit in cells.units.spellings]
            odd |= np.array(others)[cells.units.codes]
    if not (odd := odd & ~cells.blank).any():
        return Counter()
    own = {*map(category_key, column.words)}
    return Counter(
        {
            cell: count
            for cell, count in survey.spellings_of(odd).items()
            if category_key(cell) not in own and not (column.is_a_flag and truth_of(cell) is not None)
        }
    )


def _kind_of(survey: Survey, automatic: bool) -> str:
    if not survey.filled and (automatic or not survey.counts):
        return "it is empty"
    if automatic and survey.is_constant():
        return "it has only one value"
    if survey.is_dated and (automatic or _has_many_values(survey.cells)):
        return "dates"
    if survey.is_numeric:
        if automatic and survey.numbers_the_rows():
            return "it numbers the rows"
        if not (automatic and (survey.is_named_like_a_key() or survey.has_leading_zeros())):
            return "numeric"
    counts = survey.counts
    lengths = {cell: word_count(cell) for cell in counts}
    wordy = sum(count * lengths[cell] for cell, count in counts.items()) >= 1.5 * counts.total()
    # Remarks that most rows lack leave one value in the majority.
    remarks = sum(count == 1 and lengths[cell] > 3 for cell, count in counts.items()) > max(20, len(counts) / 2)
    if ((wordy and survey.is_mostly_unique()) or (automatic and remarks)) and _text_column(survey).words:
        return "texts"
    different, rows = survey.variety()
    recurring = sum(count for count in counts.values() if count >= _LEAST_RECURRENCES) > rows / 4
    if survey.is_mostly_unique() and not (automatic and recurring):
        return f"it has {different:,} different values in {rows:,} rows, as identifiers do"
    return "categorical"


def _has_many_values(cells: Cells) -> bool:
    """More than three. The first rows mostly show it."""
    head = cells.take(np.arange(min(len(cells), 100)))
    return any(len({*map(str.strip, own.coded.spellings)} - {""}) > 3 for own in (head, cells))


def number_column(where: str, survey: Survey) -> Column:
    if len(signs := [unit for unit in survey.units if unit and is_money_or_percent(unit)]) > 1:
        raise BadFormatError(f"{where}, column {survey.name!r}: it mixes {' and '.join(signs)}. Convert them to one.")
    words = []
    if not survey.cells.plain:
        common = counts_of(_strays(Column(survey.name), survey)).most_common(_MOST_WORDS_AMONG_NUMBERS)
        words = in_natural_order(word for word, count in common if count >= _LEAST_RECURRENCES)
    low, high = survey.span
    is_far = low < high and _FAR_FROM_ZERO * (high - low) < abs(low) and survey.unit != "%"
    is_a_flag = (low, high) == (0, 1) and survey.is_whole and not survey.unit
    words = [word for word in words if not (is_a_flag and truth_of(word) is not None)]
    return Column(survey.name, words=words, unit=survey.unit, origin=low if is_far else 0.0, is_a_flag=is_a_flag)


def date_column(sheet: Sheet, survey: Survey, day_first: bool | None) -> Column:
    """It has the parts that vary, and that its span of time repeats."""
    order = notation.day_first(sheet, survey.name, day_first)
    seconds = survey.cells.moments(order)
    if not len(seconds := _distinct(seconds[np.isfinite(seconds)])):
        raise BadFormatError(f"{sheet.name}, column {survey.name!r}: it holds no dates. Write them like 2024-01-31.")
    days = (seconds[-1] - seconds[0]) / dates.DAY
    is_daily = len(_distinct(seconds // dates.DAY)) > days / 20
    varies = {
        "days": True,
        "season's sine": days > 300,
        "season's cosine": days > 300,
        "day of the month": is_daily and days > 50,
        "weekday": is_daily and days > 10,
        "hour": (seconds % dates.DAY).any(),
    }
    parts, middle = [part for part in varies if varies[part]], float(seconds[len(seconds) // 2])
    return Column(survey.name, fill=middle, kind="date", words=parts, origin=float(seconds[0]), day_first=order)


def _distinct(values: Values) -> Values:
    return np.unique(values, return_counts=True)[0]  # with counts numpy sorts, which is ten times as quick


def _category_column(where: str, survey: Survey, automatic: bool) -> Column:
    counts = _with_truths_merged(survey.counts)
    if not automatic:
        if not 0 < len(counts) <= MOST_CATEGORIES:
            raise BadFormatError(
                f"{where}: column {survey.name!r} has {survey.variety()[0]:,} different values, and the limit is "
                f"{MOST_CATEGORIES:,}. Name it in the setting `ignore`, or use `veles-lite train`, which embeds them."
            )
        return Column(survey.name, in_natural_order(counts))
    known = Counter({name: count for name, count in counts.items() if not is_a_gap(name)})
    gaps = any(map(is_a_gap, survey.spellings))
    if len(known) <= _MOST_ONE_HOT:
        return Column(survey.name, in_natural_order(known), flagged=gaps)
    # The rare ones share an embedding, so that it is trained for those that come later.
    common = (name for name, count in known.most_common(_MOST_EMBEDDED) if count > 1)
    return Column(survey.name, in_natural_order(common), kind="embedded", flagged=gaps)


def _with_truths_merged(counts: Counter[str]) -> Counter[str]:
    """If a column says yes and no in several ways, the commonest of each stands for the others."""
    if not all(is_a_gap(name) or truth_of(name) is not None for name in counts):
        return counts
    names, merged = dict[object, str](), Counter[str]()
    for name, count in counts.most_common():
        merged[name if is_a_gap(name) else names.setdefault(truth_of(name), name)] += count
    return merged


def _text_column(survey: Survey) -> Column:
    unspaced, counts = any(map(UNSPACED.search, survey.spellings)), Counter[str]()
    for cell, count in survey.spellings.items():
        words = dict.fromkeys(words_of(cell, unspaced), count)
        counts.update(words if count > 1 else [*words])  # a list is counted faster
    least, most = max(5, survey.spellings.total() // 1000), 0.95 * survey.spellings.total()
    vocabulary = sorted([word for word, count in counts.most_common() if least <= count < most][:_VOCABULARY])
    return Column(survey.name, kind="text", words=vocabulary, unspaced=unspaced)


def description(column: Column, survey: Survey) -> str:
    count = len(column.categories or ())
    if column.kind == "date":
        parts = ", ".join(dict.fromkeys(part.partition("'")[0] for part in column.words))
        order = {None: "", True: ", day first", False: ", month first"}[
            column.day_first if survey.cells.orders else None
        ]
        what = f"date{order}, as {parts}"
    elif column.kind == "text":
        what = f"text, as its length and {len(column.words)} words"
    elif column.categories is not None:
        what = f"{count:,} categor{'y' if count == 1 else 'ies'}" + ", embedded" * (column.kind == "embedded")
    else:
        what = "number" + {"": "", "%": ", with 100% as 1"}.get(column.unit, f" in {column.unit}")
        what += f", or {', '.join(map(repr, column.words))}" * bool(column.words)
    if not column.flagged:
        return what
    if column.numbers:
        gaps, fate = survey.blanks + _strays(column, survey).total(), "filled and flagged"
    else:
        gaps, fate = sum(count for cell, count in survey.spellings.items() if is_a_gap(cell)), "flagged"
    return f"{what}; {gaps:,} gap{'s' * (gaps > 1)} {fate}"
