"""Deciding from its survey what each column is to become."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from veles_lite.data.files.loaded import in_natural_order
from veles_lite.data.preprocessing import Column
from veles_lite.data.tables import dates
from veles_lite.data.tables.cells import category_key, is_a_gap, is_money_or_percent, without_units, words_of
from veles_lite.data.tables.survey import Survey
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


def decide(where: str, survey: Survey, forced: str | None, automatic: bool, day_first: bool | None) -> Column | str:
    """The column, or why it is left out. `forced` is the field of `Choices` that names it."""
    kind = forced or _kind_of(survey, automatic)
    match kind:
        case "numeric":
            column = number_column(where, survey)
            return _with_gaps_flagged(where, column, survey) if automatic else column
        case "categorical":
            return _category_column(where, survey, automatic)
        case "dates":
            column = date_column(where, survey, day_first)
            return _with_gaps_flagged(where, column, survey) if automatic else column
        case "texts":
            return Column(survey.name, kind="text", words=_vocabulary(survey))
    return kind


def _with_gaps_flagged(where: str, column: Column, survey: Survey) -> Column:
    if strays := _strays(column, survey):
        _LOG.warning(
            "%s: %d cells of column %r can't be read, such as %r. They count as gaps.",
            where, strays.total(), column.name, next(iter(strays))[:40],
        )  # fmt: skip
    return replace(column, flagged=bool(survey.blanks or strays))


def _strays(column: Column, survey: Survey) -> Counter[str]:
    """The cells of a column of numbers or dates that are neither, nor a word of its own."""
    own = {*map(category_key, column.words)}
    readable = dates.looks_like_a_date if column.kind == "date" else partial(_has_unit, survey.unit)
    return Counter(
        {cell: n for cell, n in survey.words.items() if not readable(cell) and category_key(cell) not in own}
    )


def _kind_of(survey: Survey, automatic: bool) -> str:
    counts = survey.counts()
    if not counts or (automatic and not survey.filled):
        return "it is empty"
    if automatic and len(survey.spellings) == 1:
        return "it has only one value"
    if survey.is_numeric:
        if automatic and survey.numbers_the_rows():
            return "it numbers the rows"
        codes = survey.is_named_like_a_key() or any(c[:1] == "0" and c[1:].isdecimal() for c in survey.spellings)
        if not (automatic and codes):
            return "numeric"
    elif survey.is_dated and (automatic or len(counts) > 3):
        return "dates"
    wordy = sum(count * len(cell.split()) for cell, count in counts.items()) >= 1.5 * counts.total()
    # Remarks that most rows lack leave one value in the majority.
    remarks = sum(count == 1 and len(cell.split()) > 3 for cell, count in counts.items()) > max(20, len(counts) / 2)
    if ((wordy and survey.is_mostly_unique()) or (automatic and remarks)) and _vocabulary(survey):
        return "texts"
    recurring = sum(count for count in counts.values() if count >= _LEAST_RECURRENCES) > counts.total() / 4
    if survey.is_mostly_unique() and not (automatic and recurring):
        return f"it has {len(counts):,} different values in {counts.total():,} rows, as identifiers do"
    return "categorical"


def number_column(where: str, survey: Survey) -> Column:
    if len(signs := [unit for unit in survey.units if is_money_or_percent(unit)]) > 1:
        raise BadFormatError(f"{where}, column {survey.name!r}: it mixes {' and '.join(signs)}. Convert them to one.")
    common = survey.counts(_strays(Column(survey.name), survey)).most_common(_MOST_WORDS_AMONG_NUMBERS)
    words = in_natural_order(word for word, count in common if count >= _LEAST_RECURRENCES)
    far = _FAR_FROM_ZERO * (survey.high - survey.low) < abs(survey.low) and survey.low < survey.high
    origin = float(survey.low) if far and "," not in survey.examples and survey.unit != "%" else 0.0
    return Column(survey.name, words=words, unit=survey.unit, origin=origin)


def date_column(where: str, survey: Survey, day_first: bool | None) -> Column:
    """It has the parts that vary, and that its span of time repeats."""
    order = survey.day_first(where, day_first)
    seconds = sorted(moment for moment in dates.moments([*survey.spellings], order).tolist() if moment == moment)
    if not seconds:
        raise BadFormatError(f"{where}, column {survey.name!r}: it holds no dates. Write them like 2024-01-31.")
    days = (seconds[-1] - seconds[0]) / dates.DAY
    daily = len({moment // dates.DAY for moment in seconds}) > days / 20
    seasons = ["season's sine", "season's cosine"] * (days > 300)
    parts = ["days", *seasons, *["day of the month"] * (daily and days > 50), *["weekday"] * (daily and days > 10)]
    parts += ["hour"] * any(moment % dates.DAY for moment in seconds)
    middle = seconds[len(seconds) // 2]
    return Column(survey.name, fill=middle, kind="date", words=parts, origin=seconds[0], day_first=order)


def _category_column(where: str, survey: Survey, automatic: bool) -> Column:
    counts = survey.counts()
    if not automatic:
        if not 0 < len(counts) <= MOST_CATEGORIES:
            raise BadFormatError(
                f"{where}: column {survey.name!r} has {len(counts):,} different values, and the limit is "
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


def _vocabulary(survey: Survey) -> list[str]:
    counts = Counter[str]()
    for cell, count in survey.spellings.items():
        counts.update(dict.fromkeys(words_of(cell), count))
    least, most = max(5, survey.spellings.total() // 1000), 0.95 * survey.spellings.total()
    return sorted([word for word, count in counts.most_common() if least <= count < most][:_VOCABULARY])


def _has_unit(unit: str, cell: str) -> bool:
    return bool(unit) and without_units([cell])[1][0] == unit


def description(column: Column, survey: Survey) -> str:
    count = len(column.categories or ())
    if column.kind == "date":
        parts = ", ".join(dict.fromkeys(part.partition("'")[0] for part in column.words))
        order = {None: "", True: ", day first", False: ", month first"}[column.day_first if survey.orders else None]
        what = f"date{order}, as {parts}"
    elif column.kind == "text":
        what = f"text, as its length and {len(column.words)} words"
    elif column.categories is not None:
        what = f"{count:,} categor{'y' if count == 1 else 'ies'}" + ", embedded" * (column.kind == "embedded")
    else:
        what = "number" + {"": "", "%": ", with 100% as 1"}.get(column.unit, f" in {column.unit}")
        what += f", or {', '.join(map(repr, column.words))}" * bool(column.words)
    gaps = sum(count for cell, count in survey.spellings.items() if is_a_gap(cell))
    gaps = survey.blanks + _strays(column, survey).total() if column.numbers and column.flagged else gaps
    return what + f"; {gaps:,} gap{'s' * (gaps > 1)} {'filled and ' * bool(column.numbers)}flagged" * column.flagged
