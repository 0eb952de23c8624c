"""Views that add the mapped axis and move it."""

from __future__ import annotations

import math

from veles_lite.ops.creation import arange
from veles_lite.ops.graph import Value
from veles_lite.ops.views import moveaxis, stretched, with_shape


def for_each(x: Value, size: int) -> Value:
    """The same values for each of so many members."""
    return with_shape(x, (1, *x.shape)) if size == 1 else stretched(x, (size, *x.shape))


def like_each(x: Value, other: Value) -> Value:
    """Mapped, if the other value is. Both stand for members of one shape."""
    return for_each(x, int(other.shape[0])) if other.ndim > x.ndim else x


def by_member(numbers: Value, member: Value) -> Value:
    """One number for each member, in a shape that broadcasts to the mapped form of this value."""
    return with_shape(numbers, (numbers.size, *[1] * member.ndim))


def member_numbers(like: Value) -> Value:
    """0, 1, 2 and so on, in a shape that broadcasts to a mapped value."""
    return with_shape(arange(size := like.padded_shape[0]), (size, *[1] * (like.ndim - 1)))


def moved(x: Value, source: int, destination: int) -> Value:
    """As `moveaxis`, but a reshape where no values change places, since tuned kernels read through those."""
    y, (low, high) = moveaxis(x, source, destination), sorted((source, destination))
    size = x.padded_shape[source]
    return with_shape(x, y.shape) if size in (1, math.prod(x.padded_shape[low : high + 1])) else y
