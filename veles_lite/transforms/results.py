"""The arrays that compiled functions return."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from veles_lite.array import TRACE, Array, Values


class Result(Array):
    """Unlike other Arrays, which are told apart by identity, it also compares, tests and prints by its values."""

    __slots__ = ("_plain",)
    __hash__ = Array.__hash__
    _is_state = False
    """Whether a function or a unit reads it live. Its memory is then shared no more freely than any Array's."""

    def __eq__(self, other: object) -> Any:
        return self.as_operand() == (other.as_operand() if isinstance(other, Array) else other)

    def __ne__(self, other: object) -> Any:
        return ~(self == other)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Values:
        """Its values are its own, so numpy gets them read-only, without a copy."""
        if dtype is None and not copy and TRACE.get() is None and not self._is_state:
            return self._host if self._host is not None and not self.fresh_on else self._only_on_the_host()
        return np.array(self.as_operand(), dtype, copy=copy or None)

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
