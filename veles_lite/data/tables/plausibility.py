"""Warnings about a table that would train without a word, and mislead."""

import logging
from collections.abc import Mapping

import numpy as np

from veles_lite.array import Values
from veles_lite.data.files.loaded import RawSplit
from veles_lite.data.preprocessing import TableFormat

_LOG = logging.getLogger("veles_lite.data")
_FEWEST_ROWS, _MOST_VALUES = 40, 2**23
_PLACEHOLDERS = (-99999, -9999, -999, -99, 999, 9999, 99999, 999999)
# A column gives the label away if it alone leaves so little of a constant guess's error.
_LEAKING = 0.01


def check(where: str, form: TableFormat, parts: Mapping[str, RawSplit], regression: bool) -> None:
    step = 1 + len(parts["train"].x) * form.starts[-1] // _MOST_VALUES
    x, y = (np.asarray(side[::step]) for side in (parts["train"].x, np.asarray(parts["train"].y)))
    if len(x) < _FEWEST_ROWS:
        return
    for column, start in zip(form.columns, form.starts, strict=False):
        own = x[:, start : start + column.width]
        one_hot = column.kind == "plain" and column.categories is not None
        values = own @ np.arange(1, 1 + column.width) if one_hot else own[:, 0]
        if column.kind != "text" and _error_left(values, y, regression, column.categories is None) < _LEAKING:
            _LOG.warning(
                "%s: column %r alone all but gives the label away. If it isn't known when you predict, `ignore` it.",
                where, column.name,
            )  # fmt: skip
        if column.categories is None and column.kind == "plain" and (marker := _placeholder(values)):
            _LOG.warning(
                "%s: column %r often has %d, far from its other values. If that means no value, empty those cells.",
                where, column.name, marker,
            )  # fmt: skip
    trained, held = {row.tobytes() for row in np.column_stack([x, y])}, parts.get("test", parts["validation"])
    rows = np.column_stack([held.x[:2000], np.asarray(held.y)[:2000]])
    # Few columns of few values repeat by themselves.
    varied = max(len(np.unique(feature)) for feature in x.T[:100]) > len(x) / 10
    if varied and x.shape[1] > 3 and (repeats := np.mean([row.tobytes() in trained for row in rows])) > 0.1:
        _LOG.warning(
            "%s: %.0f%% of the held-out rows are copies of rows in train, which flatters the scores.",
            where, 100 * repeats,
        )  # fmt: skip


def _error_left(values: Values, y: Values, regression: bool, ordered: bool) -> float:
    """Each row is guessed to have the label of its neighbour in this column's order."""
    order = np.lexsort([np.random.default_rng(0).random(len(y)), values])
    values, y = values[order], y[order].astype(float)
    if regression:
        errors, trivial = np.diff(y) ** 2 / 2, y.var()
    else:
        errors, trivial = np.diff(y) != 0, 1 - np.square(np.unique(y, return_counts=True)[1] / len(y)).sum()
    alike = np.ones(len(errors), bool) if ordered and regression else np.diff(values) == 0
    if ordered and not regression and alike.mean() < 0.5:  # each class's range has one border for free
        return float(max(0, errors.sum() - len(np.unique(y)) + 1) / len(errors) / (trivial or np.nan))
    return float(errors[alike].mean() / trivial) if alike.mean() >= 0.5 and trivial else 1.0


def _placeholder(values: Values) -> int:
    for marker in (marker for marker in _PLACEHOLDERS if (values == marker).sum() > 2):
        rest = values[values != marker]
        if len(np.unique(rest)) > 2 and np.abs(rest - marker).min() > 2 * np.ptp(rest):
            return marker
    return 0
