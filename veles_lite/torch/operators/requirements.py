"""What PyTorch checks while it runs, such as that an index is in range."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from veles_lite import ops
from veles_lite.array import Values
from veles_lite.ops.bounds import bounds_of
from veles_lite.ops.gathering import as_int32, rearranged
from veles_lite.ops.graph import INT, Value
from veles_lite.ops.leaves import Constant, Iota, Scalar
from veles_lite.torch.operators.table import computes, refuse


class Requirement(NamedTuple):
    holds: Value
    """A bool scalar."""
    complaint: str
    shows_as_nan: bool
    """Whether the operator's own result is NaN wherever it fails."""
    test: tuple[Value, Callable[[Values], bool]] | None = None
    """The one value that decides, and whether it would hold for any that has only these entries."""


_REQUIRED: ContextVar[list[Requirement]] = ContextVar("required")


@contextmanager
def requirements() -> Iterator[list[Requirement]]:
    """What operators require meanwhile."""
    token = _REQUIRED.set([])
    try:
        yield _REQUIRED.get()
    finally:
        _REQUIRED.reset(token)


def require(holds: Value, complaint: str, *, shows_as_nan: bool = False, test: Any = None) -> None:
    """It must hold everywhere."""
    if is_known(holds):
        refuse(not np.asarray(holds).all(), f"({complaint})")
    else:
        _REQUIRED.get().append(Requirement(ops.all(holds), complaint, shows_as_nan, test))


computes("_assert_async")(lambda holds, complaint="an assertion failed": require(holds != 0, complaint))


def in_range(indices: Value, size: int, name: str, *, wraps: bool = False, shows_as_nan: bool = False) -> Value:
    """As int32, counted from 0. A bad one becomes `size`, for which a lookup reads NaN and a scatter writes nothing."""
    (least, most), lowest = bounds_of(indices), -size if wraps else 0
    given, indices = indices, as_int32(indices)
    counted = ops.where(indices < 0, indices + size, indices) if wraps and least < 0 else indices
    if lowest <= least and most < size:
        return counted
    inside = (indices >= lowest) & (indices < size)
    test = given, lambda values: lowest <= values.min() and values.max() < size
    require(inside, f"{name}: an index is out of range for a size of {size}", shows_as_nan=shows_as_nan, test=test)
    return ops.where(inside, counted, size)


def is_known(x: Value) -> bool:
    """Whether it is made of constants alone."""
    seen, waiting = {x.node}, [x.node]
    while waiting:
        node = waiting.pop()
        if not node.inputs and not isinstance(node.op, Scalar | Constant | Iota):
            return False
        new = {source.node for source in node.inputs} - seen
        seen |= new
        waiting += new
    return True


def first_failure(required: Sequence[Requirement]) -> Value:
    """Its number, counted from 1, or 0 if all hold. It has one axis."""
    failure = ops.zeros(1, INT)
    for number, requirement in reversed([*enumerate(required, 1)]):
        failure = ops.where(requirement.holds, failure, number)
    return failure


def spoilt(y: Value, required: Sequence[Requirement]) -> Value:
    """An output, for a caller that checks nothing. Integers go by a lookup, whose index the compiler checks."""
    conditions = [own.holds for own in required if not own.shows_as_nan]
    if not conditions:
        return y
    holds = functools.reduce(ops.logical_and, conditions)
    if y.dtype.kind in "fc":
        return y * ops.where(holds, 1.0, math.nan)
    return y * rearranged(ops.ones(1, y.dtype), ops.where(holds, 0, 1), 0, "an operator of PyTorch's")
