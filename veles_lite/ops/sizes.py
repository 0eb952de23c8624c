"""Shapes. In those of sequences of unequal length, the time is a `Steps`, and the batch is marked as `Samples`.

Shape rules pass both on, so whatever mixes values along the time can mask the padding. `Steps` is no int, so a rule
that forgets it raises.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any, Self

import numpy as np

from veles_lite.array import Shape
from veles_lite.errors import BadFormatError, shape_text
from veles_lite.ops.steps import Steps, as_steps
from veles_lite.ops.symbolic import Symbolic, extent, extents, refusal


class Samples(int):
    """The axis along which sequences differ in length. It has no padding, and limits nothing in a value with no time.

    A reshape may merge it with other axes: entry i then belongs to sample i // step % count.
    """

    count: int
    step: int

    def __new__(cls, size: int, count: int | None = None, step: int = 1) -> Self:
        self = super().__new__(cls, size)
        self.count, self.step = int(size) if count is None else count, step
        return self

    def __getnewargs__(self) -> tuple[Any, ...]:
        return (int(self),)  # a copy gets its attributes afterwards

    def resized(self, size: int, step: int) -> Samples:
        return Samples(size, self.count, step)


Marked = Samples | Steps


def time_of(shape: Shape) -> Steps | None:
    """The second axis, if it is the time of sequences."""
    return shape[1] if len(shape) > 1 and isinstance(shape[1], Steps) else None


def time_axes(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if isinstance(size, Steps)]


def batch_axes(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if isinstance(size, Samples)]


def is_ragged(size: int) -> bool:
    """Whether sequences may end before the axis does."""
    return isinstance(size, Steps) and size.lengths is not None


def is_one(size: int) -> bool:
    """Whether the size is a plain 1, and not a time that happens to have one step."""
    return not isinstance(size, Symbolic) and size == 1


def as_shape(sizes: int | Sequence[int], least: int = 1) -> Shape:
    listed = sizes if isinstance(sizes, Sequence | np.ndarray) else [sizes]
    numbers = (size for size in listed if not isinstance(size, Symbolic))
    if not all(isinstance(size, int | np.integer) and size >= least for size in numbers):
        raise BadFormatError(f"a shape is made of whole numbers from {max(least, 0)} up, unlike {sizes!r}.")
    return tuple(map(_as_size, listed))


def _as_size(size: int) -> int:
    return as_steps(size) if isinstance(size, Symbolic) else size if isinstance(size, Samples) else int(size)


def axis_of(axis: int, rank: int) -> int:
    if not isinstance(axis, Integral) or not -rank <= axis < rank:
        raise BadFormatError(f"there is no axis {axis!r} in a value of {rank} axes.")
    return int(axis) % rank


def axes_of(axis: int | Sequence[int] | None, rank: int) -> tuple[int, ...]:
    """None is all of them."""
    listed = range(rank) if axis is None else axis if isinstance(axis, Sequence) else [axis]
    axes = tuple(axis_of(one, rank) for one in listed)
    if len(set(axes)) < len(axes):
        raise BadFormatError(f"the axes {axis!r} name one twice.")
    return axes


def broadcast_shapes(*shapes: Shape) -> Shape:
    shapes = tuple(filter(None, shapes))
    if all(shape is shapes[0] for shape in shapes):
        return shapes[0] if shapes else ()
    rank = max(map(len, shapes))
    result = []
    for sizes in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        size = max(sizes, key=lambda size: (extent(size) != 1, isinstance(size, Steps), isinstance(size, Samples)))
        for other in sizes:
            if other is size or extent(other) == 1:
                continue
            if extent(other) != extent(size):
                raise BadFormatError(f"the shapes {' and '.join(map(shape_text, shapes))} don't broadcast together.")
            if isinstance(size, Steps) and isinstance(other, Steps):
                size.require_same(other)
            elif isinstance(size, Steps) and size.is_bounded:
                size.require_full()
        result.append(size)
    return tuple(result)


def reshaped(old: Shape, new: Shape) -> Shape:
    """`new`, with the samples and the time where they now lie."""
    before, after = extents(old), extents(new)
    result: list[int] = [*after]
    inners = [math.prod(after[axis + 1 :]) for axis in range(len(after))]
    for place, size in enumerate(old):
        inner = math.prod(before[place + 1 :])
        free = [axis for axis, size in enumerate(result) if not isinstance(size, Marked)]
        if isinstance(size, Samples):
            stride = inner * size.step
            free = [a for a in free if not isinstance(new[a], Steps)]
            fits = (a for a in free if stride % inners[a] == 0 and inners[a] * after[a] % (stride * size.count) == 0)
            if (axis := next(fits, None)) is not None:
                result[axis] = size.resized(after[axis], stride // inners[axis])
            elif size.count > 1 and time_axes(old):
                raise refusal(
                    f"a reshape from {shape_text(old)} to {shape_text(new)} splits a batch of sequences of unequal "
                    "length. Keep it in one axis."
                )
        elif isinstance(size, Steps):
            # These begin where the time did.
            starts = [a for a in free if after[a] * inners[a] == size.extent * inner]
            if given := [(a, steps) for a in starts if isinstance(steps := new[a], Steps)]:
                axis, steps = given[0]
                result[axis] = _regrouped(size, inner, steps, inners[axis])
            elif same := [a for a in starts if after[a] == size.extent]:
                result[same[0]] = size
            elif size.is_bounded:
                size.require_full()
            else:
                raise refusal(
                    'it would take the padding of shorter sequences for data. Use steps="last" or a global pool.'
                )
    for axis in time_axes(new):
        if not isinstance(result[axis], Steps):
            if time_axes(old):
                raise refusal(f"a reshape from {shape_text(old)} to {shape_text(new)} can't move the time.")
            result[axis] = new[axis]
    return tuple(result)


def _regrouped(old: Steps, old_inner: int, new: Steps, new_inner: int) -> Steps:
    """`new`, if each sequence has as many values in its steps as it had in the old ones."""
    if old_inner == new_inner:
        old.require_same(new)
    elif old.source_key == new.source_key:
        old.refuse(old.table * old_inner != new.table * new_inner, "doesn't fill its new shape.")
    elif old.lengths is not None:
        raise refusal("it reshapes the sequences of one input by the lengths of another.")
    return new


def same_shape(first: Shape, second: Shape) -> bool:
    """With the very same samples and time."""
    return first is second or (
        len(first) == len(second)
        and all(
            a is b or (not isinstance(a, Marked) and not isinstance(b, Marked) and a == b)
            for a, b in zip(first, second, strict=True)
        )
    )
