"""A time series in a table: its regular steps, its gaps, and the windows that a forecaster learns from."""

import logging
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from veles_lite import settings
from veles_lite.array import Values
from veles_lite.data.files.loaded import Loaded, RawSplit
from veles_lite.data.preprocessing import Column, Preprocessing, Scaling, SeriesFormat
from veles_lite.data.rows import Rows
from veles_lite.data.tables import calendars, dates, decisions, notation
from veles_lite.data.tables.calendars import WEEK, YEAR
from veles_lite.data.tables.dialect import Dialect
from veles_lite.data.tables.encoding import Encoder
from veles_lite.data.tables.loading import time_column
from veles_lite.data.tables.table import Table
from veles_lite.errors import BadFormatError

CALENDAR = 6
"""The features after a window's values: a sine and a cosine for the day, the week and the year."""
_LOG = logging.getLogger("veles_lite.data")
_MOST_MISSING, _MOST_OFF_THE_CALENDAR = 0.4, 0.1
_LONGEST_CONTEXT, _FEWEST_WINDOWS = 1024, 8


class Observations(NamedTuple):
    """In the order of time, from the first row with a value to the last."""

    times: Values
    offsets: Values
    """The seconds by which each time's zone is ahead of UTC, and NaN where it has none."""
    values: Values


@dataclass(frozen=True)
class Series:
    """A value for each step, and NaN in the gaps."""

    form: SeriesFormat
    observed: Values
    """The times of its rows: in seconds, or as the plain numbers that they were."""
    values: Values
    offset: float | None = None
    """That of the last row's zone."""

    def times(self, steps: Values) -> Values:
        return calendars.times_of(self.form, float(self.observed[0]), steps)

    def names(self, steps: Values) -> list[str]:
        """As the table writes its times. Those by a local clock have no offset, since summer time may change it."""
        times, form = self.times(steps), self.form
        if form.time.kind != "date":
            return [f"{time:.12g}" for time in times.tolist()]
        if self.offset is None or form.local:
            times = calendars.on_the_usual_day(times, self.observed) if form.in_months else times
            return [*map(calendars.name_of, times.tolist())]
        if form.in_months:
            times = calendars.on_the_usual_day(times, self.observed)
        elif not calendars.has_breaks(form):  # from the last row, which may lie an hour off the first one's steps
            times = times + self.observed[-1] - self.times(np.array([len(self.values) - 1]))
        return [calendars.name_of(time + self.offset, self.offset) for time in times.tolist()]

    def inputs(self, origins: Values) -> Rows:
        """For forecasts whose first step is each of these. A gap has the last value before it."""
        known = np.maximum.accumulate(np.where(np.isnan(self.values), 0, np.arange(len(self.values))))
        windows = sliding_window_view(self.values[known], self.form.context)[origins - self.form.context]
        angles = 2 * np.pi * self.times(origins)[:, None] / np.array([dates.DAY, WEEK, YEAR])
        # A cycle counts if the steps are shorter than it, and the series would show it.
        seconds = self.form.step * (YEAR / 12 if self.form.in_months else 1)
        counts = (self.form.time.kind == "date") & (seconds < np.array([dates.DAY, WEEK, YEAR]) / 2)
        counts[2] &= "season's sine" in self.form.time.words
        return Rows(np.hstack([windows, np.sin(angles) * counts, np.cos(angles) * counts]), dtype=np.float32)

    def windows(self, first: int, end: int) -> RawSplit:
        """Those whose targets lie between these steps, and have no gap."""
        origins = np.arange(max(first, self.form.context), end - self.form.horizon + 1)
        y = sliding_window_view(self.values, self.form.horizon)[origins]
        whole = np.isfinite(y).all(axis=1)
        return RawSplit(self.inputs(origins[whole]), Rows(y[whole], dtype=np.float32), self.names(origins[whole]))


def read_series(source: Any, form: SeriesFormat, dialect: Dialect) -> Series:
    """Its rows are one sample, so they may settle together how numbers and dates are written."""
    table, time = Table(source, [form.time.name, form.value.name], dialect), form.time
    if time.kind == "date":
        usual = time.day_first if dialect.day_first is None else dialect.day_first
        time = replace(time, day_first=notation.day_first(table.sheet, time.name, usual))
    usual_sign = "." if table.sheet.delimiter == "," else form.decimal
    decimal = table.decimal_sign([column for column in (time, form.value) if column.is_a_number], usual_sign)
    series = _series(table, form, _observations(table, time, form.value, decimal))
    if len(series.values) < form.context:
        raise BadFormatError(
            f"{table.name} has {len(series.values)} steps, and the model needs the last {form.context}."
        )
    return series


def from_series(
    source: Any,
    dialect: Dialect,
    time: str | None,
    label: str | None,
    horizon: int,
    context: int | None,
    shares: tuple[float, float],
) -> Loaded:
    """The `shares` of the steps are for validation and then for test, which comes last."""
    if not (time and label):
        raise BadFormatError("A forecast needs the columns `time` and `label`.")
    horizon, context = (
        settings.integer("horizon", horizon),
        None if context is None else settings.integer("context", context),
    )
    table = Table(source, [time, label], replace(dialect, missing="fill"))
    if not table.survey(label).is_numeric:
        raise BadFormatError(f"{table.name}: the label {label!r} holds no numbers to forecast.")
    value = replace(decisions.number_column(table.name, table.survey(label)), words=[], origin=0, is_a_flag=False)
    columns = time_column(table, time), value
    decimal = table.decimal_sign([column for column in columns if column.is_a_number])
    seen, form = _observations(table, *columns, decimal), SeriesFormat(*columns, 1, horizon, 1, False, 1, decimal)
    form = _with_calendar(form, seen)
    series = _series(table, form, seen)
    count, season = len(series.values), form.season
    validation, test = (max(round(share * count), horizon + 2) * bool(share) for share in shares)
    trained = count - validation - test
    season = season if 3 * season <= trained else 1
    context = context or min(max(2 * season, 3 * horizon, 12), max(season, trained // 3, 1), _LONGEST_CONTEXT)
    series = replace(series, form=(form := replace(form, context=context, season=season if season <= context else 1)))
    ends = {"train": (0, trained), "validation": (trained, count - test), "test": (count - test, count)}
    enough = trained - context - horizon >= _FEWEST_WINDOWS
    parts = {name: series.windows(*ends[name]) for name in ends if enough and (test or name != "test")}
    if not parts or not all(len(part.x) for part in parts.values()):
        raise BadFormatError(
            f"{table.name} has {count:,} steps, {np.isnan(series.values).sum():,} of them gaps. That leaves too few "
            f"windows of {context} and then {horizon} steps to train, validate and test on. Use a shorter horizon."
        )
    mean, deviation = float(np.nanmean(series.values[:trained])), float(np.nanstd(series.values[:trained])) or 1.0
    inputs = Scaling([mean] * context + [0.0] * CALENDAR, [deviation] * context + [1.0] * CALENDAR)
    first, last = series.names(np.array([0, count - 1]))
    every = calendars.description(form)
    notes = {
        time: f"time: {count:,} steps of {every}, from {first} to {last}; the latest are held out",
        label: f"label: the next {horizon} from the last {context}"
        + f", with a season of {form.season}" * (form.season > 1),
    }
    return Loaded(parts, None, Preprocessing(inputs=inputs, targets=Scaling([mean], [deviation]), series=form), notes)


def _observations(table: Table, time: Column, value: Column, decimal: str) -> Observations:
    encoder = Encoder(table.sheet, decimal, (table.dialect.missing or "fill") == "fill")
    times, values = encoder.values(time, is_label=True), encoder.values(value)
    order = np.argsort(times, kind="stable")
    if len(repeats := np.flatnonzero(np.diff(times[order]) == 0)):
        first, second = table.sheet.lines[order[repeats[0] : repeats[0] + 2]]
        raise BadFormatError(
            f"{table.sheet.at(second)}: it has the same {time.name!r} as {table.sheet.line} {first}. A forecast takes "
            "one series, with one row for each time. Sum the rows of a time, or keep those of one series."
        )
    known = np.flatnonzero(np.isfinite(values[order]))
    if len(known) < 2:
        raise BadFormatError(f"{table.name}: column {value.name!r} has fewer than two numbers.")
    kept = order[known[0] : known[-1] + 1]  # rows for the future may stand ready
    offsets = table.sheet.cells(time.name).offsets() if time.kind == "date" else np.full(len(times), np.nan)
    return Observations(times[kept], offsets[kept], values[kept])


def _with_calendar(form: SeriesFormat, seen: Observations) -> SeriesFormat:
    """Rows without a value show the step too, unless they are the weekends or the nights."""
    offsets, known = np.nan_to_num(seen.offsets), np.isfinite(seen.values)
    of_known = calendars.fit_calendar(form, seen.times[known], offsets[known])
    return (
        of_known if known.all() or calendars.has_breaks(of_known) else calendars.fit_calendar(form, seen.times, offsets)
    )


def _series(table: Table, form: SeriesFormat, seen: Observations) -> Series:
    times = seen.times + np.nan_to_num(seen.offsets) if form.local else seen.times
    usual, every = calendars.is_on_the_calendar(form, times), calendars.description(form)
    uneven = BadFormatError(
        f"{table.name}: the times in {form.time.name!r} aren't steps of {every}. Resample them to even steps."
    )
    others = np.flatnonzero(~usual & np.isfinite(seen.values))
    if len(others) > _MOST_OFF_THE_CALENDAR * len(times) or not usual.any():
        raise uneven
    if len(others):
        _LOG.warning(
            "%s: %d of its rows are off the steps of %s, first at %s. They are left out.",
            table.name, len(others), every, calendars.name_of(times[others[0]]),
        )  # fmt: skip
    places = calendars.steps_of(form, times[usual])
    steps = np.rint(places).astype(int)
    if (
        np.abs(places - steps).max() > 0.25
        or (np.diff(steps) == 0).any()
        or len(steps) < (1 - _MOST_MISSING) * steps[-1]
    ):
        raise uneven
    filled = np.full(steps[-1] + 1, np.nan)
    filled[steps] = seen.values[usual]
    series = Series(form, times[usual], filled, None if np.isnan(seen.offsets[-1]) else float(seen.offsets[-1]))
    if (gaps := np.flatnonzero(np.isnan(filled))).size:
        _LOG.warning(
            "%s: %d of its %d steps have no value, first at %s. They repeat the value before them, and are no targets.",
            table.name, len(gaps), len(filled), series.names(gaps[:1])[0],
        )  # fmt: skip
    return series


def baselines(form: SeriesFormat) -> dict[str, Any]:
    """From a window's features: the last value, and the value a season before each step."""
    seasonal = form.context - form.season + np.arange(form.horizon) % form.season
    naive = {"the naive forecast": lambda x: x[:, form.context - 1, None]}
    return naive | ({"the seasonal one": lambda x: x[:, seasonal]} if form.season > 1 else {})
