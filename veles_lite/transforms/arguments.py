"""How the leaves of a call's arguments get into a program, and those of its results out of it."""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from typing import Any

import numpy as np

from veles_lite.array import Array, as_numbers
from veles_lite.devices.device import Device
from veles_lite.errors import BadFormatError
from veles_lite.ops.graph import FLOAT, Value
from veles_lite.ops.leaves import as_value, value_type
from veles_lite.ops.numbers import Varying
from veles_lite.ops.sizes import Lengths, Samples, Steps, time_of
from veles_lite.ops.views import with_shape
from veles_lite.sequences import Sequences, padded_sequences
from veles_lite.transforms.results import Result
from veles_lite.transforms.tracing import Trace

_ARRAYS = np.ndarray, np.generic, Array, Sequences


def is_run_time(leaf: object) -> bool:
    """Whether a program takes it as data. Any other leaf chooses the program."""
    return isinstance(leaf, (float, *_ARRAYS)) or hasattr(leaf, "__dlpack__")


class Call(list[Any]):
    """The leaves of a call that are data, in their order."""

    def take(self, leaf: Any) -> Hashable:
        """Gives what the program depends on."""
        kind = type(leaf)
        if kind is float:
            self.append(leaf)
            return "float"
        if kind is not np.ndarray and not isinstance(leaf, _ARRAYS):
            if not hasattr(leaf, "__dlpack__"):
                return kind, leaf
            leaf = np.from_dlpack(leaf.detach() if hasattr(leaf, "requires_grad") else leaf)
        self.append(leaf)
        return leaf.shape, leaf.dtype, kind is Sequences

    def float_type(self, device: Device) -> np.dtype[Any]:
        """What floats are computed in."""
        if not any(getattr(leaf, "dtype", None) == np.float64 and leaf.shape for leaf in self):
            return device.dtype
        if device.backend != "numpy":
            raise BadFormatError(
                f"an argument is float64, and the {device.backend} device computes in float32. Pass "
                'x.astype(np.float32), or use device="numpy".'
            )
        return np.dtype(np.float64)


class Input:
    def __init__(self, trace: Trace, leaf: Any) -> None:
        given = as_numbers(leaf, "An argument") if isinstance(leaf, float | np.generic | np.ndarray) else leaf
        dtype, self._device = value_type(given.dtype), trace.options.device
        self._array = Array.zeros(given.shape, trace.options.dtype if dtype == FLOAT else dtype)
        self._lengths = Lengths(len(leaf)) if isinstance(leaf, Sequences) else None
        self.value = trace.load(self._array)
        if self._lengths is not None:
            samples, steps, *rest = given.shape
            self.value = with_shape(self.value, (Samples(samples), Steps(steps, self._lengths), *rest))

    def write(self, leaf: Any) -> None:
        array = self._array
        if type(leaf) is np.ndarray and leaf.dtype == array.dtype:
            array.hold(leaf.copy())
        elif isinstance(leaf, Array) and leaf.dtype == array.dtype:
            array.take_from(leaf, self._device)
        else:
            array.write(leaf)
        if self._lengths is not None:
            self._lengths.write(leaf.lengths)
            self._lengths.expect(self._lengths.peek())


class Output:
    """The array that each run writes. A result borrows its buffer, and gets its own only if it outlives the run."""

    def __init__(self, trace: Trace, leaf: Any) -> None:
        value = as_value(leaf)
        self.array = Array.zeros(value.shape, trace.options.dtype if value.dtype == FLOAT else value.dtype)
        self._steps = time_of(value.shape)
        self._borrower: weakref.ref[Result] | None = None
        trace.store(self.array, value)

    @staticmethod
    def is_needed_for(leaf: object) -> bool:
        return isinstance(leaf, Value | Array | np.ndarray) or type(leaf) is Varying

    def result(self) -> Result | Sequences:
        if self._steps is not None and self._steps.lengths is not None:
            return padded_sequences(self.array.read(), self._steps.table[self._steps.lengths.peek()])
        result = Result()
        result.borrow_from(self.array)
        self._borrower = weakref.ref(result)
        return result

    def reclaim(self) -> None:
        if self._borrower is not None:
            result, self._borrower = self._borrower(), None
            if result is not None:
                result.give_back()
