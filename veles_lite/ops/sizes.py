"""Sizes of axes that end in padding: the batch, which may be partial, and the time of sequences of unequal length.

They are ints that know more. Shape rules pass them on, so whatever mixes values along such an axis can mask it.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from numbers import Integral
from typing import Any, Self

import numpy as np

from veles_lite.array import Array, Shape, Values
from veles_lite.errors import BadFormatError, blame, shape_text
from veles_lite.ops.graph import current_scope

FROM_THE_END = "it counts steps from the end, and these sequences end at different steps."


class Padded(int):
    """The size of an axis, some of whose entries may be padding."""

    def __getnewargs__(self) -> tuple[Any, ...]:
        return int(self), None  # a copy gets its attributes afterwards


class BatchSize(Padded):
    """Entry i belongs to sample i // step % samples. A reshape may merge the batch with other axes.

    `live` holds how many samples there really are, whether they are being trained on, and how many come before them
    on other ranks. Without it, all are real.
    """

    live: Array | None
    samples: int
    step: int

    def __new__(cls, size: int, live: Array | None, samples: int | None = None, step: int = 1) -> Self:
        self = super().__new__(cls, size)
        self.live, self.samples, self.step = live, int(size) if samples is None else samples, step
        return self

    def __mul__(self, other: int) -> int:
        if type(other) is not int or other < 1:
            return int(self) * other
        return BatchSize(int(self) * other, self.live, self.samples, self.step * other)

    __rmul__ = __mul__

    def resized(self, size: int, step: int) -> BatchSize:
        return BatchSize(size, self.live, self.samples, step)


class Lengths(Array):
    """The length of each sequence of a network's input. It knows the lengths that some layer can't take.

    So those are refused on the host, and no device has to be asked.
    """

    def __init__(self, batch: int) -> None:
        super().__init__()
        self.allocate([batch], np.int32)
        self.refusals: dict[int, tuple[object, str]] = {}
        self._expected: list[int] = []
        self.by_sample: Values | None = None
        self._partners: dict[Hashable, tuple[Values, Lengths, Values, object]] = {}

    def expect(self, lengths: Values | None = None) -> None:
        """Whoever feeds the network says here what is to come."""
        if lengths is not None:
            self._expected, self.by_sample = np.unique(lengths).tolist(), lengths
        for length in self.refusals.keys() & self._expected:
            unit, why = self.refusals[length]
            with blame(unit):
                raise BadFormatError(f"a sequence of {length} steps {why}")

    def pair_with(self, table: Values, other: Lengths, others_table: Values) -> None:
        """An operation combines the steps of two inputs, which must then end together. See `Steps` for the tables."""
        key = table.tobytes(), other, others_table.tobytes()
        self._partners.setdefault(key, (table, other, others_table, current_scope().unit))
        self.check_partners()

    def check_partners(self) -> None:
        """To be called once all inputs have said what is to come."""
        for table, other, others_table, unit in self._partners.values():
            if self.by_sample is None or other.by_sample is None:
                continue
            ours, theirs = table[self.by_sample], others_table[other.by_sample]
            if (rows := np.flatnonzero(ours != theirs)).size:
                with blame(unit):
                    raise BadFormatError(
                        f"it combines two inputs step by step, but a sample has {ours[rows[0]]} steps in one and "
                        f"{theirs[rows[0]]} in the other. Pass each through the layers by itself."
                    )

    def forget_refusals(self) -> None:
        self.refusals, self._partners, self.by_sample = {}, {}, None


class Steps(Padded):
    """A sequence that had n steps in `lengths` has table[n] here. Without `lengths`, all are full."""

    lengths: Lengths | None
    table: Values

    def __new__(cls, size: int, lengths: Lengths | None, table: Values | None = None) -> Self:
        self = super().__new__(cls, size)
        self.lengths, self.table = lengths, np.arange(size + 1) if table is None else table
        return self

    def through(self, table: Sequence[int] | Values, size: int) -> Steps:
        """After an operation that turns n steps into table[n]."""
        steps = Steps(size, self.lengths, np.where(self.table > 0, np.maximum(0, table)[self.table], 0))
        steps.refuse(steps.table == 0, "is too short for it. Add padding.")
        return steps

    def require_same(self, other: Steps) -> None:
        if self.lengths and self.lengths is other.lengths:
            self.refuse(self.table != other.table, "comes out of its branches at different lengths.")
        elif self.lengths and other.lengths:
            self.lengths.pair_with(self.table, other.lengths, other.table)

    def refuse(self, unfit: Values, why: str) -> None:
        """`unfit` is a mask like `table`."""
        if self.lengths is not None:
            for length in np.flatnonzero(unfit[1:]).tolist():
                self.lengths.refusals.setdefault(length + 1, (current_scope().unit, why))
            self.lengths.expect()


def as_shape(sizes: int | Sequence[int], least: int = 1) -> Shape:
    listed = sizes if isinstance(sizes, Sequence | np.ndarray) else [sizes]
    if not all(isinstance(size, int | np.integer) and (size >= 1 or size == least) for size in listed):
        raise BadFormatError(f"a shape is made of whole numbers from 1 up, unlike {sizes!r}.")
    return tuple(size if isinstance(size, Padded) else int(size) for size in listed)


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
        size = max(sizes, key=lambda size: (size, isinstance(size, Padded)))
        for other in sizes:
            if other not in (1, size):
                raise BadFormatError(f"the shapes {' and '.join(map(shape_text, shapes))} don't broadcast together.")
            if isinstance(size, Steps) and isinstance(other, Steps) and other is not size:
                size.require_same(other)
        result.append(size)
    return tuple(result)


def reshaped(old: Shape, new: Shape) -> Shape:
    """`new`, with the batch and the time marked where they now lie."""
    result: list[int] = [*map(int, new)]
    inners = [math.prod(result[axis + 1 :]) for axis in range(len(result))]
    for place, size in enumerate(old):
        inner = math.prod(map(int, old[place + 1 :]))
        free = [axis for axis, size in enumerate(result) if not isinstance(size, Padded)]
        if isinstance(size, BatchSize):
            stride = inner * size.step
            fits = (a for a in free if stride % inners[a] == 0 and inners[a] * result[a] % (stride * size.samples) == 0)
            if (axis := next(fits, None)) is not None:
                result[axis] = size.resized(result[axis], stride // inners[axis])
            elif size.samples > 1:
                raise BadFormatError(
                    f"a reshape from {shape_text(old)} to {shape_text(new)} splits the batch, which may be partial. "
                    "Keep it in one axis."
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
        a is b or not (isinstance(a, Padded) or isinstance(b, Padded)) for a, b in zip(first, second, strict=True)
    )
