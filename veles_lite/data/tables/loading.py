"""A table's splits, with the fills and the scaling that its train set gives."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from veles_lite.array import Values
from veles_lite.data.files.loaded import WHOLE, Loaded, RawSplit
from veles_lite.data.preprocessing import Column, Preprocessing, Scaling, TableFormat
from veles_lite.data.rows import Rows, chunks
from veles_lite.data.samples import fit_scaling
from veles_lite.data.tables import decisions, plausibility
from veles_lite.data.tables.cells import category_key
from veles_lite.data.tables.decisions import Choices
from veles_lite.data.tables.features import fill_gaps
from veles_lite.data.tables.table import Table
from veles_lite.errors import BadFormatError

Cut = Callable[[dict[str, RawSplit]], dict[str, RawSplit]]
_ROWS_FOR_QUANTILES = 100_000


def from_table(
    table: Table,
    label: str | None,
    choices: Choices,
    cut: Cut,
    regression: bool,
    normalize: bool,
    time: str | None,
    group: str | None,
) -> Loaded:
    if time and group:
        raise BadFormatError("A table is split by `time` or by `group`, not by both.")
    form = table.fit(label, replace(choices, ignore=[*choices.ignore, *filter(None, [group])]))
    skipped = table.skip_unlabelled(form.label, regression) if choices.automatic else 0
    classes = None if regression else table.classes(form.label)
    form = table.with_notation(form, regression=regression)
    whole = table.encode(form, classes)
    if not choices.automatic:
        table.warn_of_gaps()
    times = table.values(time_column(table, time)) if time else None
    parts = cut({WHOLE: replace(whole, times=times, groups=_groups(table, group) if group else None)})
    x, y = parts["train"].x, np.asarray(parts["train"].y)
    assert isinstance(x, Rows)
    fill_gaps(form := _with_fills(form, x, choices.automatic), x)
    plausibility.check(table.name, form, parts, regression)
    inputs = _scaling(form, x, choices.automatic) if normalize else None
    targets = fit_scaling([y[:, None]]) if normalize and regression else None
    kind = decisions.description(Column("", unit=form.label_unit), table.survey(form.label)) if regression else "class"
    notes = {
        form.label: f"label: {kind}" + f"; {skipped:,} rows without one are left out" * bool(skipped),
        **table.notes,
    }
    notes |= {table.survey(group).name: "left out: no group is in two splits"} if group else {}
    if time:
        notes[table.survey(time).name] += "; the latest rows are held out"
    return Loaded(parts, classes, Preprocessing(table=form, inputs=inputs, targets=targets), notes)


def time_column(table: Table, name: str) -> Column:
    """Of dates, or of plain numbers such as years."""
    survey, day_first = table.survey(name), table.dialect.day_first
    is_plain = survey.is_numeric and not survey.is_dated
    return Column(survey.name) if is_plain else decisions.date_column(table.sheet, survey, day_first)


def _groups(table: Table, name: str) -> Values:
    codes, spellings = table.sheet.cells(name).coded
    keys, places = np.unique([*map(category_key, spellings)], return_inverse=True)
    if not keys[0]:
        where = table.sheet.at(table.sheet.lines[places[codes].argmin()])
        raise BadFormatError(f"{where}: the group {name!r} is empty. Fill it in.")
    groups: Values = places[codes]
    return groups


def _with_fills(form: TableFormat, train: Rows, robust: bool) -> TableFormat:
    """A missing number is filled with its column's mean in the train set, or if `robust` with its median."""
    numeric = {start: c for c, start in zip(form.columns, form.starts, strict=False) if c.numbers and c.kind == "plain"}
    sums = np.zeros((2, train.shape[1]))
    for rows in chunks(train.shape):
        sums += np.nansum(part := train[rows], axis=0, dtype=float), np.isfinite(part).sum(axis=0)
    fills, sample = sums[0] / np.maximum(1, sums[1]), _sample(train)
    for start in numeric if robust else ():
        known = sample[:, start][np.isfinite(sample[:, start])]
        fills[start] = np.median(known) if known.size else fills[start]
    filled = {column.name: replace(column, fill=float(fills[start])) for start, column in numeric.items()}
    return replace(form, columns=[filled.get(column.name, column) for column in form.columns])


def _scaling(form: TableFormat, train: Rows, robust: bool) -> Scaling:
    """Of the measurements alone: scaling a rare category up would drown the other features."""
    fitted = fit_scaling(train[rows] for rows in chunks(train.shape))
    centre, spread = np.array(fitted.mean), np.array(fitted.deviation)
    if robust:  # a normal distribution's quartiles are 1.35 deviations apart
        low, centre, high = np.quantile(_sample(train).astype(float), [0.25, 0.5, 0.75], axis=0)
        spread = np.where(high - low > 0.05 * spread, (high - low) / 1.35, spread)
    numeric = np.concatenate([np.arange(column.width) < column.numbers for column in form.columns])
    return Scaling(np.where(numeric, centre, 0).tolist(), np.where(numeric, spread, 1).tolist())


def _sample(train: Rows) -> Values:
    most = max(1000, min(_ROWS_FOR_QUANTILES, 2**25 // train.shape[1]))
    return train[:: max(1, len(train) // most)]
