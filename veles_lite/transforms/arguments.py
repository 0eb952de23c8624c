"""How the leaves of a call's arguments get into a program, and those of its results out of it."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np

from veles_lite.array import Array, Values, as_numbers, refuse_masked
from veles_lite.ops.dtypes import DOUBLE, real_type, value_type, weak_float
from veles_lite.ops.graph import Value
from veles_lite.ops.leaves import as_value, as_weak
from veles_lite.ops.numbers import Varying
from veles_lite.ops.sequences import as_sequences
from veles_lite.ops.sizes import time_of
from veles_lite.ops.steps import Lengths
from veles_lite.ops.symbolic import Symbolic
from veles_lite.sequences import Sequences, padded_sequences
from veles_lite.transforms.foreign import as_ours, is_foreign
from veles_lite.transforms.results import Result
from veles_lite.transforms.tracing import Trace

_ARRAYS = np.ndarray, np.generic, Array, Sequences
_NDARRAY, _CONTAINERS, _SETTINGS = np.ndarray, (tuple, list, dict), frozenset({type(None), bool, int, str})


def is_run_time(leaf: object) -> bool:
    """Whether a program takes it as data. Any other leaf chooses the program."""
    return isinstance(leaf, (float, *_ARRAYS)) or is_foreign(leaf)


def flatten(items: Iterable[Any], key: list[Any], leaves: list[Any]) -> None:
    """Add the trees' data to `leaves`, in `map_leaves`'s order, and all that their program depends on to `key`."""
    for item in items:
        kind = type(item)
        if kind is _NDARRAY or kind is Result:
            key += item.shape, item.dtype
            leaves.append(item)
        elif kind is float or kind is np.float64:
            key.append(kind)
            leaves.append(item)
        elif kind in _SETTINGS:
            key += kind, item
        elif isinstance(item, _CONTAINERS):
            key += (dict, [*item]) if isinstance(item, dict) else (kind, len(item))
            flatten(item.values() if isinstance(item, dict) else item, key, leaves)
        elif isinstance(item, _ARRAYS):
            refuse_masked(item, "An argument")
            key += (Sequences, item.shape, item.dtype) if kind is Sequences else (item.shape, item.dtype)
            leaves.append(item)
        elif is_foreign(item):
            flatten([as_ours(item)], key, leaves)
        else:
            key += kind, item


def has_doubles(leaves: Iterable[Any]) -> bool:
    return any(hasattr(leaf, "dtype") and real_type(leaf.dtype) == DOUBLE for leaf in leaves)


class Input:
    def __init__(self, trace: Trace, leaf: Any) -> None:
        given = (
            as_numbers(leaf, "An argument", complex_too=True)
            if isinstance(leaf, float | np.generic | np.ndarray)
            else leaf
        )
        self._device = trace.options.device
        self.array = Array.zeros(given.shape, weak_float() if isinstance(leaf, float) else value_type(given.dtype))
        self._lengths = Lengths(len(leaf)) if isinstance(leaf, Sequences) else None
        self.needs_its_array = self._lengths is not None
        """Whether there is more to `write` than a copy."""
        self.value = as_weak(trace.load(self.array)) if isinstance(leaf, float) else trace.load(self.array)
        if self._lengths is not None:
            self.value = as_sequences(self.value, self._lengths)

    def write(self, leaf: Any) -> None:
        array = self.array
        if type(leaf) is np.ndarray and leaf.dtype == array.dtype:
            array.hold(leaf.copy())
        elif isinstance(leaf, Array) and leaf.dtype == array.dtype:
            array.take_from(leaf, self._device)
        else:
            array.write(leaf)
        if self._lengths is not None:
            self._lengths.feed(leaf.lengths)


def as_output(trace: Trace, leaf: Any, gives_numpy: bool) -> object:
    """An `Output` for a leaf of the results, unless each call gives the same."""
    if not (isinstance(leaf, Value | Array | np.ndarray | Symbolic) or type(leaf) is Varying):
        return leaf
    if (value := as_value(leaf)).padded_size:
        return Output(trace, value)
    nothing = np.zeros(value.padded_shape, value.dtype)
    return nothing if gives_numpy else Result.holding(nothing)


class Output:
    """The array that each run writes. A result borrows its buffer, and gets its own only if it outlives the run."""

    def __init__(self, trace: Trace, value: Value) -> None:
        self.array = Array.zeros(value.padded_shape, value.dtype)
        self._steps = trace.lasting(time_of(value.shape))
        self.is_ragged = self._steps is not None and self._steps.lengths is not None
        self._borrower: weakref.ref[Result] | None = None
        trace.store(self.array, value)

    def result(self) -> Result | Sequences:
        if self._steps is not None and self._steps.lengths is not None:
            return padded_sequences(self.array.read(), self._steps.on_the_host())
        result = Result()
        result.borrow_from(self.array)
        self._borrower = weakref.ref(result)
        return result

    def values(self) -> Values:
        """In place of a result: a numpy array that is the caller's own."""
        return np.array(self.result()) if self.is_ragged else self.array.copy_out()

    def reclaim(self) -> None:
        if self._borrower is not None:
            result, self._borrower = self._borrower(), None
            if result is not None:
                result.give_back()
