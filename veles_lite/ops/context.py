"""What operations need from the trace that they are recorded in."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Protocol, cast

from veles_lite.array import TRACE, Array

if TYPE_CHECKING:
    from veles_lite.ops.graph import DType, Value


class Context(Protocol):
    token: Array
    """What each print loads and stores."""
    is_for_any_size: bool
    """Whether its graph stands for all sizes of the batch and the time, so that no choice may go by a size."""
    has_longs: bool
    """Whether it has loaded an array of 64-bit integers."""

    def operand(self, array: Array) -> Value:
        """The array's values at each run."""

    def load(self, array: Array) -> Value:
        """The same, but no gradient is taken there."""

    def store(self, array: Array, value: Value) -> None: ...

    def nested(self, state: Mapping[Array, Value], turn: Value | None) -> AbstractContextManager[dict[Array, Value]]:
        """Goes around a loop's body or a branch, in which these arrays hold these values. Gives what it stores."""

    def float_type(self, wanted: DType) -> DType:
        """The type of a value that is asked to be a float of this type."""

    def weak_float(self) -> DType:
        """The type of a Python float that has met no other."""

    def draws_doubles(self) -> bool:
        """Whether random floats need 53 bits."""

    def takes_print(self) -> bool:
        """Whether a print is to be a part of each run. Traces for files leave them out."""

    def run_time_number(self, read: Callable[[], float], dtype: DType) -> Value:
        """A scalar that the host reads before each run."""

    def is_volatile(self, number: float) -> bool:
        """Whether the next trace is likely to have another number in its place, so that no kernel should hold it."""

    def random_key(self) -> Value:
        """An int32 that differs for each call and each run."""

    def first_row(self, rows: int) -> int:
        """How many samples other ranks have before these, if so many rows are this rank's slice of a batch."""

    def before_region(self, hook: Callable[[], None]) -> None:
        """Has the host call this before each run."""


CONTEXT = cast("ContextVar[Context | None]", TRACE)
CHECKS_INDICES = ContextVar("checks indices", default=True)


@contextmanager
def unchecked_indices() -> Iterator[None]:
    """For lookups whose indices the caller checks itself, or knows to be in range."""
    token = CHECKS_INDICES.set(False)
    try:
        yield
    finally:
        CHECKS_INDICES.reset(token)


def is_for_any_size() -> bool:
    return (context := CONTEXT.get()) is not None and context.is_for_any_size
