"""The steps of a time series: even ones, months, or some days of the week and some hours of the day."""

from dataclasses import replace
from datetime import timedelta, timezone

import numpy as np

from veles_lite.array import Values
from veles_lite.data.preprocessing import SeriesFormat
from veles_lite.data.tables.dates import DAY, EPOCH

WEEK, YEAR = 7 * DAY, 365.25 * DAY
EVERY_DAY = "1111111"
_LONGEST_SEASON = 512
# A weekday or an hour is no part of the calendar if it is so much rarer than the commonest.
_RARE, _FEWEST_RECURRENCES = 0.1, 3
_DAY_NAMES = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")


def fit_calendar(form: SeriesFormat, times: Values, offsets: Values) -> SeriesFormat:
    """With the steps and the likeliest season of these times, which are in order. `offsets` are their zones'."""
    if form.time.kind != "date":
        step = _commonest(np.diff(times))
        if 0 < step < 1 and abs(step * round(1 / step) - 1) < 0.02:  # a fraction of a year, perhaps
            step = 1 / round(1 / step)
        return replace(form, step=step, season=round(1 / step) if step < 1 else 1)
    if offsets.any() and (np.diff(times + offsets) > 0).all():
        local = _of_dates(replace(form, local=True), times + offsets)
        # Around the clock, an hour follows an hour whatever the clocks are set to.
        if local.in_months or local.step >= DAY or local.hours or local.weekdays != EVERY_DAY:
            return local
    return _of_dates(form, times)


def _of_dates(form: SeriesFormat, times: Values) -> SeriesFormat:
    months = np.diff(_whole(times, "M").astype(float))
    if _commonest(np.diff(times)) >= 28 * DAY and months.min() >= 1 and _commonest(np.diff(times)) != 4 * WEEK:
        return _with_season(replace(form, step=_commonest(months), in_months=True), [12 / _commonest(months)])
    step, weekdays, hours = _commonest(np.diff(times)), EVERY_DAY, list[float]()
    is_in_days = step % DAY == 0 and step < WEEK
    if is_in_days or DAY % step == 0:
        taken = _usual(np.bincount(_weekday(times), minlength=7))
        if times[-1] - times[0] >= _FEWEST_RECURRENCES * WEEK and taken.sum() > 1:
            weekdays = "".join("01"[own] for own in taken.tolist())
    if is_in_days and weekdays != EVERY_DAY:
        step = DAY
    elif step < DAY and DAY % step == 0 and times[-1] - times[0] >= _FEWEST_RECURRENCES * DAY:
        clock, counts = np.unique(np.round(times % DAY, 3), return_counts=True)
        usual = clock[_usual(counts)]
        is_even = np.array_equal(usual % step, np.full(len(usual), usual[0] % step))
        if is_even and counts.max() >= _FEWEST_RECURRENCES and (len(usual) < DAY / step or weekdays != EVERY_DAY):
            hours = usual.tolist()
        else:
            weekdays = EVERY_DAY
    a_day, days = len(hours) or DAY / step, weekdays.count("1")
    cycles = [days * a_day, a_day, YEAR / step] if step >= 1800 else [a_day]
    return _with_season(replace(form, step=step, weekdays=weekdays, hours=hours), cycles)


def _with_season(form: SeriesFormat, cycles: list[float]) -> SeriesFormat:
    return replace(form, season=next((round(cycle) for cycle in cycles if 2 <= cycle <= _LONGEST_SEASON), 1))


def has_breaks(form: SeriesFormat) -> bool:
    return form.weekdays != EVERY_DAY or bool(form.hours)


def is_on_the_calendar(form: SeriesFormat, times: Values) -> Values:
    found: Values = np.is_busday(_whole(times, "D"), form.weekdays) if has_breaks(form) else np.ones(len(times), bool)
    return found & np.isin(np.round(times % DAY, 3), form.hours) if form.hours else found


def steps_of(form: SeriesFormat, times: Values) -> Values:
    """Counted from the first. They have fractions where times lie between steps."""
    if not has_breaks(form):
        own = _whole(times, "M").astype(float) if form.in_months else times
        steps: Values = (own - own[0]) / form.step
        return steps
    steps = np.busday_count(_whole(times[0], "D"), _whole(times, "D"), form.weekdays)
    if form.hours:
        steps = steps * len(form.hours) + np.searchsorted(form.hours, np.round(times % DAY, 3))
    return np.asarray(steps - steps[0], float)


def times_of(form: SeriesFormat, start: float, steps: Values) -> Values:
    """Those so many steps after `start`. A month's is that of its beginning."""
    if form.in_months:
        return _seconds(_whole(start, "M") + np.rint(steps * form.step).astype(int))
    if not has_breaks(form):
        times: Values = start + steps * form.step
        return times
    hours = np.array(form.hours or [start % DAY])
    days, places = np.divmod(steps + np.abs(hours - start % DAY).argmin(), len(hours))
    times = _seconds(np.busday_offset(_whole(start, "D"), days, weekmask=form.weekdays)) + hours[places]
    return times


def on_the_usual_day(months: Values, observed: Values) -> Values:
    """From the beginnings of months to the day that the `observed` times fall on, such as the last weekday."""
    own, first = _whole(observed, "D"), _whole(observed, "M")
    usual = np.max(own - first)

    def candidates(months: Values) -> Values:
        start, end = months.astype("datetime64[D]"), (months + 1).astype("datetime64[D]") - 1
        same_day = np.minimum(start + np.int64(_commonest((own - first).astype(float))), end)
        working = np.busday_offset(start, 0, "forward"), np.busday_offset(end, 0, "backward")
        return np.array([same_day, np.minimum(start + usual, end), end, *working])

    best = (candidates(first) == own).sum(axis=1).argmax()
    times: Values = _seconds(candidates(_whole(months, "M"))[best]) + observed[-1] % DAY
    return times


def name_of(seconds: float, offset: float | None = None) -> str:
    """Of a time on the clock of a zone that is `offset` seconds ahead of UTC."""
    moment = EPOCH + timedelta(seconds=seconds)
    if offset is None:
        return moment.isoformat(" ").removesuffix(" 00:00:00")
    return moment.replace(tzinfo=timezone(timedelta(seconds=offset))).isoformat(" ")


def description(form: SeriesFormat) -> str:
    """Such as "1 day, on Mon to Fri"."""
    if form.time.kind != "date":
        return f"{form.step:g}"
    units = {1: "month"} if form.in_months else {DAY: "day", 3600: "hour", 60: "minute"}
    size = next((size for size in units if form.step % size == 0), 1)
    words = f"{form.step / size:g} {units.get(size, 'second')}{'s' * (form.step != size)}"
    if form.weekdays != EVERY_DAY:
        days = [name for name, taken in zip(_DAY_NAMES, form.weekdays, strict=True) if taken == "1"]
        is_a_run = len(days) > 2 and "0" not in form.weekdays.strip("0")
        words += f" on {days[0]} to {days[-1]}" if is_a_run else f" on {', '.join(days)}"
    if 0 < len(form.hours) < DAY / form.step:
        words += f" between {timedelta(seconds=form.hours[0])} and {timedelta(seconds=form.hours[-1])}"
    return words


def _commonest(values: Values) -> float:
    distinct, counts = np.unique(np.round(values, 3), return_counts=True)
    return float(distinct[counts.argmax()])


def _usual(counts: Values) -> Values:
    usual: Values = counts > _RARE * counts.max()
    return usual


def _weekday(times: Values) -> Values:
    return ((times // DAY + 3) % 7).astype(int)


def _whole(times: Values | float, unit: str) -> Values:
    """The day or the month of each."""
    return np.floor(times).astype("datetime64[s]").astype(f"datetime64[{unit}]")


def _seconds(moments: Values) -> Values:
    return moments.astype("datetime64[s]").astype(float)
