"""Warnings about a table that would train without a word, and mislead."""

import logging
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from veles_lite.array import Values
from veles_lite.data.files.loaded import RawSplit
from veles_lite.data.preprocessing import TableFormat

_LOG = logging.getLogger("veles_lite.data")
_FEWEST_ROWS, _MOST_ROWS, _MOST_VALUES = 40, 10_000, 2**23
_PLACEHOLDERS = (-99999, -9999, -999, -99, 999, 9999, 99999, 999999)
# A column gives the label away if it alone leaves so little of a constant guess's error.
_LEAKING = 0.01


class _Trivial(NamedTuple):
    """Of a constant guess."""

    regression: bool
    error: float
    classes: int


def check(where: str, form: TableFormat, parts: Mapping[str, RawSplit], regression: bool) -> None:
    step = 1 + len(parts["train"].x) * form.starts[-1] // _MOST_VALUES
    x, y = (np.asarray(side[::step]) for side in (parts["train"].x, np.asarray(parts["train"].y)))
    if len(x) < _FEWEST_ROWS:
        return
    sample = np.random.default_rng(0).permutation(len(x))[:_MOST_ROWS]
    features, labels = np.ascontiguousarray(x[sample].T), y[sample].astype(float)
    shares = np.unique(labels, return_counts=True)[1] / len(labels)
    trivial = _Trivial(regression, labels.var() if regression else 1 - np.square(shares).sum(), len(shares))
    for column, start in zip(form.columns, form.starts, strict=False):
        own = features[start : start + column.width]
        one_hot = column.kind == "plain" and column.categories is not None
        values = np.arange(1, 1 + column.width) @ own if one_hot else own[0]
        if column.kind != "text" and _error_left(values, labels, trivial, column.categories is None) < _LEAKING:
            _LOG.warning(
                "%s: column %r alone all but gives the label away. If it isn't known when you predict, `ignore` it.",
                where, column.name,
            )  # fmt: skip
        if column.is_a_number and (marker := _placeholder(values)):
            _LOG.warning(
                "%s: column %r often has %d, far from its other values. If that means no value, empty those cells.",
                where, column.name, marker,
            )  # fmt: skip
    held = parts.get("test", parts["validation"])
    trained, rows = np.sort(_hashes(x, y)), _hashes(held.x[:2000], np.asarray(held.y)[:2000])
    repeats = np.mean(trained[np.searchsorted(trained[:-1], rows)] == rows)
    # Few columns of few values repeat by themselves.
    if repeats > 0.1 and x.shape[1] > 3 and any(len(np.unique(feature)) > len(x) / 10 for feature in x.T[:100]):
        _LOG.warning(
            "%s: %.0f%% of the held-out rows are copies of rows in train, which flatters the scores.",
            where, 100 * repeats,
        )  # fmt: skip


def _error_left(values: Values, y: Values, trivial: _Trivial, ordered: bool) -> float:
    """Each row is guessed to have the label of its neighbour in this column's order. The rows come shuffled."""
    order = np.argsort(values)
    values, y = values[order], y[order]
    errors = (y[1:] - y[:-1]) ** 2 / 2 if trivial.regression else y[1:] != y[:-1]
    alike = np.ones(len(errors), bool) if ordered and trivial.regression else values[1:] == values[:-1]
    if not trivial.error:
        return 1.0
    if 2 * np.count_nonzero(alike) >= len(alike):
        return float(errors[alike].mean() / trivial.error)
    # Each class's range has one border for free.
    return max(0, int(np.count_nonzero(errors)) - trivial.classes + 1) / len(errors) / trivial.error if ordered else 1.0


def _hashes(x: Values, y: Values) -> Values:
    """Equal rows have equal ones."""
    factors = np.random.default_rng(0).integers(2**64, size=x.shape[1] + 1, dtype=np.uint64)
    bits = np.column_stack([x, y.astype(np.float32)]).view(np.uint32)
    hashes: Values = np.einsum("ij,j->i", bits, factors)
    return hashes


def _placeholder(values: Values) -> int:
    ends = float(values.min()), float(values.max())
    for marker in (marker for marker in _PLACEHOLDERS if marker in ends and (values == marker).sum() > 2):
        rest = values[values != marker]
        if len(np.unique(rest)) > 2 and np.abs(rest - marker).min() > 2 * np.ptp(rest):
            return marker
    return 0
