"""Tracing an operator on shapes alone, to learn whether the table takes it."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import cast

from veles_lite.array import Array, Shape
from veles_lite.ops.context import CONTEXT, Context
from veles_lite.ops.graph import FLOAT, INT, DType, Operation, Value, emit


class _Unknown(Operation):
    def compute(self, node: object, *inputs: object) -> None:
        raise ValueError("it depends on a tensor's values")


def placeholder(shape: Shape, dtype: DType) -> Value:
    return emit(_Unknown(), (), shape, dtype)


class _Trial:
    """As much of a trace as operators need. Nothing runs."""

    is_for_any_size = has_longs = False

    def float_type(self, wanted: DType) -> DType:
        return wanted

    def weak_float(self) -> DType:
        return FLOAT

    def is_volatile(self, number: float) -> bool:
        return False

    def draws_doubles(self) -> bool:
        return False

    def random_key(self) -> Value:
        return placeholder((), INT)

    def nested(self, state: Mapping[Array, Value], turn: Value | None) -> AbstractContextManager[dict[Array, Value]]:
        return nullcontext({})

    def first_row(self, rows: int) -> int:
        return 0


@contextmanager
def trial() -> Iterator[None]:
    token = CONTEXT.set(cast(Context, _Trial()))
    try:
        yield
    finally:
        CONTEXT.reset(token)
