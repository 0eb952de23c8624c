"""The stand-in that a trace gets for a Python number that keeps changing."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from veles_lite.array import Array, Values
from veles_lite.ops.context import CONTEXT
from veles_lite.ops.graph import Value

Assume = Callable[[Callable[[], object], object], None]
"""Notes that the trace is right only as long as this function gives this result."""


class Varying:
    """It acts as its number does, and is a run-time scalar to operations.

    Python's arithmetic on it is done again before each run. A comparison is assumed to keep its outcome. Any other use,
    such as `math.exp`, assumes that the number stays as it is.
    """

    __slots__ = ("_assume", "_context", "read", "value")

    def __init__(self, value: Any, read: Callable[[], Any], assume: Assume, trace: object = None) -> None:
        self.value, self.read, self._assume, self._context = value, read, assume, trace or CONTEXT.get()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance` takes it for its number."""
        return type(self.value)

    def is_in_its_trace(self) -> bool:
        return CONTEXT.get() is self._context

    def pinned(self) -> Any:
        self._assume(self.read, self.value)
        return self.value

    def __getattr__(self, name: str) -> Any:
        return getattr(self.pinned(), name)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Values:
        return np.array(self.pinned(), dtype)

    def __bool__(self) -> bool:
        return bool(_combined(operator.truth, self, is_a_test=True))


def pinned(item: Any) -> Any:
    return item.pinned() if type(item) is Varying else item


def _combined(function: Callable[..., Any], *operands: Any, is_a_test: bool = False) -> Any:
    if any(isinstance(item, Value | Array) for item in operands):
        return NotImplemented  # that one's own operator takes over
    varying = [item for item in operands if type(item) is Varying]
    if not all(isinstance(item, int | float | np.number) for item in operands) or not varying[0].is_in_its_trace():
        return function(*map(pinned, operands))
    readers = [item.read if type(item) is Varying else _constantly(item) for item in operands]
    assume = varying[0]._assume  # noqa: SLF001
    value = function(*(item.value if type(item) is Varying else item for item in operands))
    result = Varying(value, lambda: function(*map(operator.call, readers)), assume)
    if not is_a_test:
        return result
    assume(result.read, result.value)
    return result.value


def _constantly(number: object) -> Callable[[], object]:
    return lambda: number


def _operator(function: Callable[..., Any], *, reflected: bool = False, is_a_test: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        return _combined(function, *(operands[::-1] if reflected else operands), is_a_test=is_a_test)

    return method


def _of_the_pinned(name: str) -> Callable[..., Any]:
    return lambda number, *others: getattr(number.pinned(), name)(*map(pinned, others))


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    setattr(Varying, f"__{_name}__", _operator(getattr(operator, _name)))
    setattr(Varying, f"__r{_name}__", _operator(getattr(operator, _name), reflected=True))
for _name in ("neg", "pos", "abs"):
    setattr(Varying, f"__{_name}__", _operator(getattr(operator, _name)))
for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
    setattr(Varying, f"__{_name}__", _operator(getattr(operator, _name), is_a_test=True))
for _name in "float int index hash repr str format round floor ceil trunc divmod and or xor lshift rshift".split():  # noqa: SIM905
    setattr(Varying, f"__{_name}__", _of_the_pinned(f"__{_name}__"))
