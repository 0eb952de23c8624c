"""How much memory and work a model's file may ask for. A few bytes can describe any amount of both.

Users' own code is not bounded: outside `bounded`, the checks here do nothing.
"""

import math
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from veles_lite.errors import BadFormatError

_VARIABLE = "VELES_LITE_FILE_LIMITS"
_LEAST_VALUES, _GROWTH, _WORK_PER_VALUE, _OPERATIONS = 2**26, 1024, 1024, 300_000
# Shape rules make a few tables of 64-bit numbers along an axis.
_VALUES_PER_ENTRY = 16
_DEEPEST = 12


class LimitError(BadFormatError):
    """A file describes a larger job than its weights and inputs account for."""


@dataclass
class Allowance:
    values: int
    """The most to hold at once."""
    operations: int
    deepest: int
    """How many loops, branches and transforms may lie within each other."""
    traced: int = 0

    @property
    def work(self) -> int:
        """The most multiply-adds."""
        return _WORK_PER_VALUE * self.values


ALLOWANCE: ContextVar[Allowance | None] = ContextVar("allowance", default=None)


def allowance_for(given: int) -> Allowance:
    """`given` counts the values in the weights and the inputs."""
    factor = os.environ.get(_VARIABLE, "1")
    if not factor.isdecimal() or not int(factor):
        raise BadFormatError(f"{_VARIABLE} must be a whole number from 1 up, not {factor!r}.")
    return Allowance(*(int(factor) * most for most in (max(_LEAST_VALUES, _GROWTH * given), _OPERATIONS, _DEEPEST)))


@contextmanager
def bounded(given: int | None) -> Iterator[None]:
    """What is traced meanwhile comes from a file. An outer bound stays in force, unless `given` is None."""
    token = ALLOWANCE.set(None if given is None else ALLOWANCE.get() or allowance_for(given))
    try:
        yield
    finally:
        ALLOWANCE.reset(token)


def require_values(count: float, what: str) -> None:
    if allowance := ALLOWANCE.get():
        _require(count, allowance.values, f"values for {what}")


def require_axis(length: float) -> None:
    """Call it before making a table with so many entries."""
    if allowance := ALLOWANCE.get():
        _require(length, allowance.values // _VALUES_PER_ENTRY, "entries along one axis")


def require_work(count: int) -> None:
    if allowance := ALLOWANCE.get():
        _require(count, allowance.work, "multiply-adds")


def require_inputs(count: int) -> None:
    if allowance := ALLOWANCE.get():
        _require(count, allowance.operations, "inputs of one layer")


def require_depth(depth: int) -> None:
    if allowance := ALLOWANCE.get():
        _require(depth, allowance.deepest, "functions within each other")


def too_many_turns(most: int) -> LimitError:
    return LimitError(
        f"a loop in the file goes on past {most:,} turns, which is the limit for a model of its size. "
        f"If you trust the file, set {_VARIABLE} to a factor for the limits."
    )


def count_operation(shapes: Iterable[Iterable[int]] = ()) -> None:
    if allowance := ALLOWANCE.get():
        allowance.traced += 1
        _require(allowance.traced, allowance.operations, "operations")
        for shape in shapes:
            require_axis(max(shape, default=1))


def _require(count: float, most: int, what: str) -> None:
    if not count <= most:
        needed = f"{math.ceil(count):,}" if count < 1e18 else "countless"
        raise LimitError(
            f"the file asks for {needed} {what}, and the limit for a model of its size is {most:,}. "
            f"If you trust the file, set {_VARIABLE} to a factor for the limits."
        )
