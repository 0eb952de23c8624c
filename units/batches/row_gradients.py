"""The gradient of a large table, handed from the backward pass to the optimizer as the few rows that were read.

The gradient's array then holds no values. Whoever reads it gets them from the rows. Whoever writes it ends that state,
and the optimizer, which guards it, goes by the array.
"""

from __future__ import annotations

from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np

from veles_lite.array import Array, Values
from veles_lite.compiler.row_updates import Rows, has_few_rows, rows_of
from veles_lite.flow.steady import Steady
from veles_lite.ops.graph import INT, Value
from veles_lite.ops.interpreter import evaluate
from veles_lite.ops.leaves import constant
from veles_lite.transforms.cache import INSPECTOR
from veles_lite.transforms.tracing import Trace, untraced

_KNOWN: WeakKeyDictionary[Array, WeakValueDictionary[object, _GradientRows]] = WeakKeyDictionary()
"""Traces of one shape share their rows, and so the optimizer's program."""


class _GradientRows:
    def __init__(self, gradient: Array, rows: Rows) -> None:
        self.shape = gradient.shape
        self.entries = Array.zeros(rows.entries.shape, gradient.dtype)
        self.indices = Array.zeros(rows.indices.shape, INT)

    def __call__(self) -> Values:
        """The whole gradient."""
        with untraced():
            rows = Rows(*(constant(array.peek(), array.dtype) for array in (self.entries, self.indices)))
            (table,) = evaluate([rows.scattered(self.shape)], None, self.entries.dtype)
        return np.asarray(table, self.entries.dtype)


class _HandOver(Steady):
    """Comes before each backward pass, whose rows then stand for the gradient."""

    def __init__(self, gradient: Array, rows: _GradientRows) -> None:
        self._gradient, self._rows = gradient, rows

    def __call__(self) -> None:
        self._gradient.compact(self._rows)
        self._gradient.version += 1

    def skip_firings(self, count: int) -> None:
        self()

    def counters(self) -> list[tuple[object, str]]:
        return [(self._gradient, "version")]


def store_by_rows(trace: Trace, gradient: Array) -> None:
    """If the whole gradient that the trace has stored has few rows, store those in its place."""
    table = trace.stored(gradient)
    # A search for a NaN follows it through the gradient's array.
    if table is None or not trace.options.fuse or INSPECTOR.get() is not None:
        return
    if table.dtype != gradient.dtype or not has_few_rows(table):
        return
    rows = rows_of(table)
    with untraced():
        known = _KNOWN.setdefault(gradient, WeakValueDictionary())
        own = known.setdefault((gradient.layout, len(rows.indices)), _GradientRows(gradient, rows))
    trace.withdraw(gradient)
    trace.store(own.entries, rows.entries)
    trace.store(own.indices, rows.indices)
    trace.before_region(_HandOver(gradient, own))
    if not (gradient.on_host or gradient.fresh_on or gradient.expand):
        gradient.compact(own)  # both read as zeros, and the optimizer's first program is then the one that runs


def load_gradient(trace: Trace, gradient: Array) -> Value:
    trace.guards.expect(gradient, "expand")
    if not isinstance(own := gradient.expand, _GradientRows):
        return trace.load(gradient)
    return Rows(trace.load(own.entries), trace.load(own.indices)).scattered(own.shape)
