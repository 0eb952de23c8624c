"""The arrays that compiled functions return."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from veles_lite.array import TRACE, Array, Values

if TYPE_CHECKING:
    from veles_lite.devices.device import Buffer, KernelDevice


class _FromValues:
    """A part of a result's layout, until that is assigned."""

    def __init__(self, read: Callable[[Values], Any], default: object) -> None:
        self._read, self._default = read, default

    def __get__(self, result: Result | None, owner: type) -> Any:
        values = getattr(result, "_values", None)
        return self._default if values is None else self._read(values)


class Result(Array):
    """Unlike other Arrays, which are told apart by identity, it also compares, tests and prints by its values."""

    __slots__ = ("_plain", "_values")
    _values: Values
    """Those that it was made with, until anything changes. They stand for four attributes, which are slow to set."""
    __hash__ = Array.__hash__
    _is_state = False
    """Whether a function or a unit reads it live. Its memory is then shared no more freely than any Array's."""

    _shape: Any = _FromValues(attrgetter("shape"), None)
    dtype: Any = _FromValues(attrgetter("dtype"), Array.dtype)
    layout: Any = _FromValues(attrgetter("shape", "dtype"), Array.layout)

    @classmethod
    def holding(cls, values: Values) -> Result:
        """With these contiguous values, without a copy or a check. Nothing may change them afterwards."""
        values.setflags(False)  # type: ignore[call-arg]  # by keyword it takes twice as long
        result = cls.__new__(cls)
        result._values = values  # noqa: SLF001
        return result

    @property
    def _host(self) -> Values | None:
        values = getattr(self, "_values", None)
        return vars(self).get("_host") if values is None else values

    @_host.setter
    def _host(self, values: Values | None) -> None:
        self._settle()
        vars(self)["_host"] = values

    def _settle(self) -> None:
        """Get the attributes that any Array has, in place of `_values`."""
        if (values := getattr(self, "_values", None)) is not None:
            layout = values.shape, values.dtype
            for name, value in ("_shape", values.shape), ("dtype", values.dtype), ("layout", layout), ("_host", values):
                vars(self).setdefault(name, value)
            with suppress(AttributeError):  # another thread was quicker
                del self._values

    def __getstate__(self) -> dict[str, Any]:
        self._settle()
        return super().__getstate__()

    def reserve(self, device: KernelDevice) -> Buffer:
        self._settle()
        return super().reserve(device)

    def __eq__(self, other: object) -> Any:
        return self.as_operand() == (other.as_operand() if isinstance(other, Array) else other)

    def __ne__(self, other: object) -> Any:
        return ~(self == other)

    def _to_numpy(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Values:
        """Its values are its own, so numpy gets them read-only, without a copy."""
        if dtype is None and not copy and TRACE.get() is None and not self._is_state:
            host = self._host
            return host if host is not None and not self.fresh_on else self._only_on_the_host()
        return super().__array__(dtype, copy)

    __array__ = _to_numpy
    """From a function's first shortcut on, this is devices/cpu/shortcuts.c, which gives the `_values` if it has any."""

    def lend(self) -> Values:
        if self._is_state or self._lent_buffers:
            return super().lend()
        host = self._only_on_the_host()
        host.setflags(write=True)
        memory = host.view()
        host.setflags(write=False)
        return memory

    def _only_on_the_host(self) -> Values:
        """PyTorch writes even to what is read-only, and no device would learn of that."""
        values = self.peek()
        if self._host is not None:
            self.fresh_on = ()
        return values

    def __bool__(self) -> bool:
        return bool(self.as_operand())

    def __float__(self) -> float:
        return float(self.as_operand())

    def __int__(self) -> int:
        return int(self.as_operand())

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a scalar has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.as_operand())

    def __index__(self) -> int:
        return int(self.as_operand().__index__())

    def __format__(self, style: str) -> str:
        return format(self.peek(), style)

    def __repr__(self) -> str:
        return f"Array({self.peek()}, {self.dtype.name})"

    def plain(self) -> Array:
        if not hasattr(self, "_plain"):
            self._plain = Array.__new__(Array)
            self._plain.__dict__ = self.__dict__
            self._is_state = True
            if self._host is not None:
                self._host = self._host.copy()
                self._host.setflags(write=False)
        return self._plain

    def as_operand(self) -> Any:
        if TRACE.get() is not None or self._is_state:
            return super().as_operand()
        return np.asarray(self)


def plain(array: Array) -> Array:
    """For the engine, which asks `if array` and `array in arrays`: the same array, under the class that allows that."""
    return array.plain() if type(array) is Result else array
