"""A time series in a table: its regular steps, its gaps, and the windows that a forecaster learns from."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from veles_lite import settings
from veles_lite.array import Values
from veles_lite.data.files.loaded import Loaded, RawSplit
from veles_lite.data.preprocessing import Column, Preprocessing, Scaling, SeriesFormat
from veles_lite.data.rows import Rows
from veles_lite.data.tables import dates, decisions
from veles_lite.data.tables.loading import time_column
from veles_lite.data.tables.table import Dialect, Table
from veles_lite.errors import BadFormatError

CALENDAR = 6
"""The features after a window's values: a sine and a cosine for the day, the week and the year."""
_LOG = logging.getLogger("veles_lite.data")
_WEEK, _YEAR = 7 * dates.DAY, 365.25 * dates.DAY
_MOST_MISSING, _LONGEST_CONTEXT, _FEWEST_WINDOWS = 0.4, 1024, 8


@dataclass(frozen=True)
class Series:
    """A value for each step from `start` on, and NaN in the gaps."""

    form: SeriesFormat
    start: float
    values: Values

    def times(self, steps: Values) -> Values:
        """In seconds, or as the plain numbers that they were."""
        times: Values = self.start + steps * self.form.step
        return times.astype("datetime64[M]").astype("datetime64[s]").astype(float) if self.form.in_months else times

    def names(self, steps: Values) -> list[str]:
        return [dates.as_text(t) if self.form.time.kind == "date" else f"{t:.12g}" for t in self.times(steps).tolist()]

    def inputs(self, origins: Values) -> Rows:
        """For forecasts whose first step is each of these. A gap has the last value before it."""
        known = np.maximum.accumulate(np.where(np.isnan(self.values), 0, np.arange(len(self.values))))
        windows = sliding_window_view(self.values[known], self.form.context)[origins - self.form.context]
        angles = 2 * np.pi * self.times(origins)[:, None] / np.array([dates.DAY, _WEEK, _YEAR])
        # A cycle counts if the steps are shorter than it, and the series would show it.
        seconds = self.form.step * (_YEAR / 12 if self.form.in_months else 1)
        counts = (self.form.time.kind == "date") & (seconds < np.array([dates.DAY, _WEEK, _YEAR]) / 2)
        counts[2] &= "season's sine" in self.form.time.words
        return Rows(np.hstack([windows, np.sin(angles) * counts, np.cos(angles) * counts]), dtype=np.float32)

    def windows(self, first: int, end: int) -> RawSplit:
        """Those whose targets lie between these steps, and have no gap."""
        origins = np.arange(max(first, self.form.context), end - self.form.horizon + 1)
        y = sliding_window_view(self.values, self.form.horizon)[origins]
        whole = np.isfinite(y).all(axis=1)
        return RawSplit(self.inputs(origins[whole]), Rows(y[whole], dtype=np.float32), self.names(origins[whole]))


def read_series(source: Any, form: SeriesFormat, dialect: Dialect) -> Series:
    table = Table(source, [form.time.name, form.value.name], dialect, only_those=True)
    series = _series(table, form, *_observations(table, form.time, form.value, form.decimal))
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
    table = Table(source, [time, label], replace(dialect, missing="fill"), only_those=True)
    if not table.survey(label).is_numeric:
        raise BadFormatError(f"{table.name}: the label {label!r} holds no numbers to forecast.")
    value = replace(decisions.number_column(table.name, table.survey(label)), words=[], origin=0)
    columns = time_column(table, time), value
    times, values = _observations(table, *columns, ".")
    step, in_months, season = _step_of(times, columns[0])
    form = SeriesFormat(*columns, 1, horizon, step, in_months, season, table.decimal)
    series = _series(table, form, times, values)
    count = len(series.values)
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
    every = f"{step:g} month{'s' * (step > 1)}" if in_months else _duration(step, columns[0])
    notes = {
        time: f"time: {count:,} steps of {every}, from {first} to {last}; the latest are held out",
        label: f"label: the next {horizon} from the last {context}"
        + f", with a season of {form.season}" * (form.season > 1),
    }
    return Loaded(parts, None, Preprocessing(inputs=inputs, targets=Scaling([mean], [deviation]), series=form), notes)


def _observations(table: Table, time: Column, value: Column, decimal: str) -> tuple[Values, Values]:
    """In the order of time."""
    encoder = table.encoder([time, value], decimal, "fill")
    times, values = table.values(time, encoder, is_label=True), table.values(value, encoder)
    order = np.argsort(times, kind="stable")
    for place in np.flatnonzero(np.diff(times[order]) == 0)[:1]:
        first, second = table.lines()[order[place : place + 2]]
        raise BadFormatError(
            f"{table.sheet.at(second)}: it has the same {time.name!r} as {table.sheet.line} {first}. A forecast takes "
            "one series, with one row for each time. Sum the rows of a time, or keep those of one series."
        )
    known = np.flatnonzero(np.isfinite(values[order]))
    if len(known) < 2:
        raise BadFormatError(f"{table.name}: column {value.name!r} has fewer than two numbers.")
    kept = order[known[0] : known[-1] + 1]  # rows for the future may stand ready
    return times[kept], values[kept]


def _months(times: Values) -> Values:
    return np.floor(times).astype("datetime64[s]").astype("datetime64[M]").astype(float)


def _step_of(times: Values, time: Column) -> tuple[float, bool, int]:
    """The commonest step, whether it is in months, and the steps of the likeliest season."""
    dated = time.kind == "date"
    in_months = dated and bool(np.diff(times).min() >= 28 * dates.DAY and np.diff(_months(times)).min() >= 1)
    steps, counts = np.unique(np.round(np.diff(_months(times) if in_months else times), 3), return_counts=True)
    step = float(steps[counts.argmax()])
    if not dated:  # a fraction of a year, perhaps
        step = 1 / round(1 / step) if 0 < step < 1 and abs(step * round(1 / step) - 1) < 0.02 else step
        return step, False, round(1 / step) if step < 1 else 1
    cycles = [12 / step] if in_months else [_WEEK / step] * (step >= 1800) + [dates.DAY / step, _YEAR / step]
    return step, in_months, next((round(cycle) for cycle in cycles if 2 <= cycle <= _LONGEST_CONTEXT / 2), 1)


def _series(table: Table, form: SeriesFormat, times: Values, values: Values) -> Series:
    places = ((own := _months(times) if form.in_months else times) - own[0]) / form.step
    steps = np.rint(places).astype(int)
    series = Series(form, float(own[0]), np.zeros(0))
    uneven = np.abs(places - steps).max() > 0.25 or (np.diff(steps) == 0).any()
    if uneven or len(steps) < (1 - _MOST_MISSING) * steps[-1]:
        every = f"{form.step:g} months" if form.in_months else _duration(form.step, form.time)
        raise BadFormatError(
            f"{table.name}: the times in {form.time.name!r} aren't steps of {every}. Resample them to even steps."
        )
    filled = np.full(steps[-1] + 1, np.nan)
    filled[steps] = values
    if (gaps := np.flatnonzero(np.isnan(filled))).size:
        _LOG.warning(
            "%s: %d of its %d steps have no value, first at %s. They repeat the value before them, and are no targets.",
            table.name, len(gaps), len(filled), series.names(gaps[:1])[0],
        )  # fmt: skip
    return replace(series, values=filled)


def _duration(step: float, time: Column) -> str:
    if time.kind != "date":
        return f"{step:g}"
    units = {dates.DAY: "day", 3600: "hour", 60: "minute"}
    size = next((size for size in units if step % size == 0), 1)
    return f"{step / size:g} {units.get(size, 'second')}{'s' * (step != size)}"


def baselines(form: SeriesFormat) -> dict[str, Any]:
    """From a window's features: the last value, and the value a season before each step."""
    seasonal = form.context - form.season + np.arange(form.horizon) % form.season
    naive = {"the naive forecast": lambda x: x[:, form.context - 1, None]}
    return naive | ({"the seasonal one": lambda x: x[:, seasonal]} if form.season > 1 else {})
