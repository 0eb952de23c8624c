"""What a node takes and gives.

A tensor is known, as a numpy array, if it follows from constants and shapes. Otherwise it is a traced value.
A transpose stays pending on top of that value (ops/pending.py).
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from veles_lite import ops
from veles_lite.array import Values
from veles_lite.onnx.refusals import RefusalError
from veles_lite.ops.dtypes import traced_type
from veles_lite.ops.graph import Value
from veles_lite.ops.leaves import constant, scalar

Tensor: TypeAlias = Any
"""A `Value` or a numpy array. Both have the same methods, and `namespace` gives their functions."""

TYPES = [*map(np.dtype, "float32 float64 int8 int16 int32 int64 uint8 uint16 uint32 uint64 bool".split())]  # noqa: SIM905
"""Those that a traced value can have."""


@dataclass(frozen=True)
class Labels:
    """A tensor of strings, as their places in a list."""

    places: Tensor
    names: Values


@dataclass(frozen=True)
class Maps:
    """For each row, a dict from these keys to its values."""

    rows: Tensor
    keys: list[Any]


class Collected(list[Tensor]):
    """A sequence whose tensors are also `stacked` on a first axis, as a loop gives and takes them."""

    def __init__(self, stacked: Value) -> None:
        super().__init__(stacked)
        self.stacked = stacked


def is_constant(tensor: Tensor) -> bool:
    return isinstance(tensor, np.ndarray)


def namespace(*tensors: Tensor) -> Any:
    return np if all(map(is_constant, tensors)) else ops


def as_traced(tensor: Tensor) -> Value:
    """As a traced value. A single number is compiled in."""
    if isinstance(tensor, Value):
        return tensor
    if not is_constant(tensor):
        raise RefusalError("on what is no tensor of numbers")
    if not tensor.size:
        raise RefusalError("on an empty tensor")
    if tensor.dtype not in TYPES:
        raise RefusalError(f"on {type_name(tensor.dtype)}")
    small, dtype = without_repeats(tensor), traced_type(tensor.dtype)
    value = scalar(small.item(), dtype) if small.size == 1 else constant(np.ascontiguousarray(small), dtype)
    return ops.broadcast_to(value, tensor.shape)


def type_name(dtype: np.dtype[Any]) -> str:
    return "strings" if dtype.kind in "OUS" else dtype.name


def compact(values: Values) -> Values:
    """A broadcast array, with the size 1 where it only repeats."""
    return np.asarray(values[tuple(slice(None if stride else 1) for stride in values.strides)])


def without_repeats(values: Values) -> Values:
    """The smallest array that broadcasts to them."""
    small = compact(values)
    for axis in range(small.ndim):
        first, last = small[along(axis, slice(1))], small[along(axis, slice(-1, None))]
        if small.shape[axis] > 1 and first.tobytes() == last.tobytes() and (small == first).all():
            small = first
    return small


def reshaped(x: Tensor, shape: Sequence[int]) -> Tensor:
    shape = tuple(map(int, shape))
    return x if x.shape == shape else x.reshape(shape)


def along(axis: int, cut: Any) -> tuple[Any, ...]:
    """The index that cuts one axis, counted from 0."""
    return (*[slice(None)] * axis, cut)


def spread(vector: Tensor, axis: int, rank: int) -> Tensor:
    """So that it broadcasts along this axis."""
    return vector.reshape((-1, *[1] * (rank - 1 - axis % rank)))
