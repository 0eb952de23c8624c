"""A large gradient, handed from the backward pass to the optimizer in small parts: the few rows that were read of a
table, or the two factors of a product.

The gradient's array then holds no values. Whoever reads it gets them from the parts. Whoever writes it ends that state,
and the optimizer, which guards it, goes by the array.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np

from veles_lite.array import Array, Values
from veles_lite.compiler.product_updates import Factors, can_update_in_products, thin_factors
from veles_lite.compiler.row_updates import Rows, has_few_rows, rows_of
from veles_lite.flow.steady import Steady
from veles_lite.ops.graph import Value
from veles_lite.ops.interpreter import evaluate
from veles_lite.ops.leaves import constant
from veles_lite.transforms.cache import INSPECTOR
from veles_lite.transforms.tracing import Trace, untraced

_KNOWN: WeakKeyDictionary[Array, WeakValueDictionary[object, _Parts]] = WeakKeyDictionary()
"""Traces of one shape share their parts, and so the optimizer's program."""


class PassesRows:
    """A unit between the backward pass and the optimizer, which leaves the gradients of its `tables` as rows."""

    tables: Collection[Array] = ()


class _Parts:
    def __init__(self, gradient: Array, kind: type[Rows | Factors], values: Sequence[Value | Values]) -> None:
        self.kind, self._shape, self._dtype = kind, gradient.shape, gradient.dtype
        self.arrays = [Array.zeros(value.shape, value.dtype) for value in values]

    @classmethod
    def for_values(cls, gradient: Array, kind: type[Rows | Factors], values: Sequence[Value | Values]) -> _Parts:
        with untraced():
            known = _KNOWN.setdefault(gradient, WeakValueDictionary())
            key = gradient.layout, kind, *(value.shape for value in values)
            return known.get(key) or known.setdefault(key, cls(gradient, kind, values))

    def whole(self, value_of: Callable[[Array], Value]) -> Value:
        return self.kind(*map(value_of, self.arrays)).whole(self._shape)

    def __call__(self) -> Values:
        """The whole gradient."""
        with untraced():
            (whole,) = evaluate([self.whole(lambda array: constant(array.peek(), array.dtype))], None, self._dtype)
        return np.asarray(whole, self._dtype)


class _HandOver(Steady):
    """Comes before each backward pass, whose parts then stand for the gradient."""

    def __init__(self, gradient: Array, parts: _Parts) -> None:
        self._gradient, self._parts = gradient, parts

    def __call__(self) -> None:
        self._gradient.compact(self._parts)
        self._gradient.version += 1

    def skip_firings(self, count: int) -> None:
        self()

    def counters(self) -> list[tuple[object, str]]:
        return [(self._gradient, "version")]


def store_in_parts(trace: Trace, gradient: Array) -> None:
    """If the whole gradient that the trace has stored has small parts, store those in its place."""
    whole = trace.stored(gradient)
    # A search for a NaN follows it through the gradient's array.
    if whole is None or whole.dtype != gradient.dtype or not trace.options.fuse or INSPECTOR.get() is not None:
        return
    if has_few_rows(whole):
        _hand_over(trace, gradient, rows_of(whole))
    elif can_update_in_products(trace.options) and (factors := thin_factors(whole)):
        _hand_over(trace, gradient, factors)


def _hand_over(trace: Trace, gradient: Array, values: Rows | Factors) -> None:
    parts = _Parts.for_values(gradient, type(values), values)
    trace.withdraw(gradient)
    for array, value in zip(parts.arrays, values, strict=True):
        trace.store(array, value)
    trace.before_region(_HandOver(gradient, parts))
    if not (gradient.on_host or gradient.fresh_on or gradient.expand):
        gradient.compact(parts)  # both read as zeros, and the optimizer's first program is then the one that runs


def read_rows(gradient: Array) -> list[Values] | None:
    """Its entries and their indices, if it lies in rows."""
    parts = gradient.expand
    return [array.peek() for array in parts.arrays] if isinstance(parts, _Parts) and parts.kind is Rows else None


def write_rows(gradient: Array, entries: Values, indices: Values) -> None:
    parts = _Parts.for_values(gradient, Rows, [entries, indices])
    for array, values in zip(parts.arrays, [entries, indices], strict=True):
        array.write(values)
    _HandOver(gradient, parts)()


def load_gradient(trace: Trace, gradient: Array) -> Value:
    trace.guards.expect(gradient, "expand")
    return gradient.expand.whole(trace.load) if isinstance(gradient.expand, _Parts) else trace.load(gradient)
