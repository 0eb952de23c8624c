"""Shapes, and the two marked sizes in those of sequences of unequal length: their time, and their samples.

Shape rules pass the marks on, so whatever mixes values along the time can mask the padding.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any, Self

import numpy as np

from veles_lite.array import Array, Shape, Values
from veles_lite.errors import BadFormatError, shape_text
from veles_lite.ops.context import CONTEXT

FROM_THE_END = "it counts steps from the end, and these sequences end at different steps."


class Marked(int):
    def __getnewargs__(self) -> tuple[Any, ...]:
        return (int(self),)  # a copy gets its attributes afterwards


class Samples(Marked):
    """The axis along which sequences differ in length. It has no padding, and limits nothing in a value with no time.

    A reshape may merge it with other axes: entry i then belongs to sample i // step % count.
    """

    count: int
    step: int

    def __new__(cls, size: int, count: int | None = None, step: int = 1) -> Self:
        self = super().__new__(cls, size)
        self.count, self.step = int(size) if count is None else count, step
        return self

    def resized(self, size: int, step: int) -> Samples:
        return Samples(size, self.count, step)


class Lengths(Array):
    """The length of each sequence of an input. The host checks those that it `expect`s, so no device is asked."""

    def __init__(self, batch: int) -> None:
        super().__init__()
        self.allocate([batch], np.int32)
        self.expected: Values = np.zeros(0, np.int32)

    def expect(self, lengths: Values) -> None:
        """Whoever feeds the input says here what is to come: one batch, or a whole data set."""
        self.expected = lengths


class Steps(Marked):
    """A sequence that had n steps in `lengths` has table[n] here. Without `lengths`, all are full."""

    lengths: Lengths | None
    table: Values

    def __new__(cls, size: int, lengths: Lengths | None = None, table: Values | None = None) -> Self:
        self = super().__new__(cls, size)
        self.lengths, self.table = lengths, np.arange(size + 1) if table is None else table
        return self

    def through(self, table: Sequence[int] | Values, size: int) -> Steps:
        """The time after an operation that turns n steps into table[n]."""
        steps = Steps(size, self.lengths, np.where(self.table > 0, np.maximum(0, table)[self.table], 0))
        steps.refuse(steps.table == 0, "is too short for it. Add padding.")
        return steps

    def refuse(self, unfit: Values, why: str) -> None:
        """`unfit` is a mask like `table`."""

        def check(lengths: Values) -> None:
            if (refused := lengths[unfit[lengths] & (lengths > 0)]).size:
                raise BadFormatError(f"a sequence of {refused.min()} steps {why}")

        if isinstance(self.lengths, Lengths) and unfit[1:].any():
            _check_the_expected(check, self.lengths)

    def require_same(self, other: Steps) -> None:
        """An operation combines the two step by step, so each sample must end at the same step in both."""

        def check(own: Values, others: Values) -> None:
            ours, theirs = self.table[own], other.table[others]
            if len(ours) == len(theirs) and (rows := np.flatnonzero(ours != theirs)).size:
                raise BadFormatError(
                    f"it combines two inputs step by step, but a sample has {ours[rows[0]]} steps in one and "
                    f"{theirs[rows[0]]} in the other. Pass each through the layers by itself."
                )

        if self.lengths is None or other.lengths is None:
            return
        if self.lengths is other.lengths:
            self.refuse(self.table != other.table, "comes out of its branches at different lengths.")
        elif isinstance(self.lengths, Lengths) and isinstance(other.lengths, Lengths):
            _check_the_expected(check, self.lengths, other.lengths)
        else:
            raise BadFormatError("it combines sequences step by step, whose computed lengths may differ.")


def _check_the_expected(check: Callable[..., None], *inputs: Lengths) -> None:
    """Checks now, and before each run of the trace for which other lengths are expected."""
    passed: list[Values | None] = [None] * len(inputs)

    def check_if_new() -> None:
        expected = [lengths.expected for lengths in inputs]
        if not all(map(operator.is_, expected, passed)):
            check(*expected)
            passed[:] = expected

    check_if_new()
    if (context := CONTEXT.get()) is not None:
        context.before_region(check_if_new)


def time_of(shape: Shape) -> Steps | None:
    """The second axis, if it is the time of sequences."""
    return shape[1] if len(shape) > 1 and isinstance(shape[1], Steps) else None


def as_shape(sizes: int | Sequence[int], least: int = 1) -> Shape:
    listed = sizes if isinstance(sizes, Sequence | np.ndarray) else [sizes]
    if not all(isinstance(size, int | np.integer) and (size >= 1 or size == least) for size in listed):
        raise BadFormatError(f"a shape is made of whole numbers from 1 up, unlike {sizes!r}.")
    return tuple(size if isinstance(size, Marked) else int(size) for size in listed)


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
        size = max(sizes, key=lambda size: (size, isinstance(size, Marked)))
        for other in sizes:
            if other not in (1, size):
                raise BadFormatError(f"the shapes {' and '.join(map(shape_text, shapes))} don't broadcast together.")
            if isinstance(size, Steps) and isinstance(other, Steps) and other is not size:
                size.require_same(other)
        result.append(size)
    return tuple(result)


def reshaped(old: Shape, new: Shape) -> Shape:
    """`new`, with the samples and the time marked where they now lie."""
    result: list[int] = [*map(int, new)]
    inners = [math.prod(result[axis + 1 :]) for axis in range(len(result))]
    for place, size in enumerate(old):
        inner = math.prod(map(int, old[place + 1 :]))
        free = [axis for axis, size in enumerate(result) if not isinstance(size, Marked)]
        if isinstance(size, Samples):
            stride = inner * size.step
            fits = (a for a in free if stride % inners[a] == 0 and inners[a] * result[a] % (stride * size.count) == 0)
            if (axis := next(fits, None)) is not None:
                result[axis] = size.resized(result[axis], stride // inners[axis])
            elif size.count > 1 and any(isinstance(own, Steps) for own in old):
                raise BadFormatError(
                    f"a reshape from {shape_text(old)} to {shape_text(new)} splits a batch of sequences of unequal "
                    "length. Keep it in one axis."
                )
        elif isinstance(size, Steps):
            if (axis := next((a for a in free if (result[a], inners[a]) == (size, inner)), None)) is None:
                raise BadFormatError(
                    'it would take the padding of shorter sequences for data. Use steps="last" or a global pool.'
                )
            result[axis] = size
    return tuple(result)


def same_marks(first: Shape, second: Shape) -> bool:
    return all(
        a is b or not (isinstance(a, Marked) or isinstance(b, Marked)) for a, b in zip(first, second, strict=True)
    )
