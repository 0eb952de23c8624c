"""Where the entries of a view lie in memory, as sizes and strides."""

from __future__ import annotations

import functools
import math
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from veles_lite.array import Shape
from veles_lite.kernels.free_sizes import Markers, is_free, size_code
from veles_lite.ops.graph import Operation, Value
from veles_lite.ops.slicing import Slice
from veles_lite.ops.views import Broadcast, Transpose, View


class Dim(NamedTuple):
    """A dimension in memory. Axes that lie one after another can merge into one."""

    size: int
    stride: int


@dataclass(frozen=True)
class Placed(Operation):
    """A step in a path, from a part of an `Assemble` to the whole. Outside the place, its addresses mean nothing."""

    place: Slice
    shape: Shape


Path = tuple[tuple[Operation, Shape], ...]
"""The views that lead from a value to a kernel's own index, innermost first, each with the shape of its input.

Reshapes are left out, since they change no flat index.
"""


@dataclass(frozen=True)
class Layout:
    """A flat index, split by the dims' sizes and summed by their strides, gives the address.

    Where strides can't express a reshape, that gives only the flat index into the layout `below`.
    """

    dims: tuple[Dim, ...]
    starts: tuple[int, ...] = ()
    """The terms of its offset. Each can go by a free size, where their sum couldn't."""
    below: Layout | None = None

    @staticmethod
    @functools.lru_cache(1024)
    def of(size: int, path: Path = ()) -> Layout:
        return Layout((Dim(int(size), 1),)).along(path)

    def along(self, path: Path) -> Layout:
        layout = self
        for view, shape in path:
            layout = layout.split(shape).viewed(view)
        return layout.merged()

    @property
    def size(self) -> int:
        return math.prod(dim.size for dim in self.dims)

    @property
    def offset(self) -> int:
        return sum(self.starts)

    @property
    def line(self) -> int:
        """Any stretch of so many entries, starting at a multiple of that, has one stride."""
        return 1 if self.below else self.dims[-1].size if self.dims else 1

    @property
    def lies_in_fours(self) -> bool:
        """Whether each four entries lie side by side, from a multiple of 4 on that a compiler can see to be one."""
        if self.line % 4 or self.offset % 4 or self.dims[-1].stride != 1:
            return False
        return all(dim.stride >= 0 and dim.stride % 4 == 0 for dim in self.dims[:-1])

    def stride_within(self, length: int) -> int | None:
        """The stride along lines of this length, if they have one."""
        if length == 1:
            return 0
        return None if self.line % length else self.dims[-1].stride

    def merged(self) -> Layout:
        """With as few dims as will do."""
        dims: list[Dim] = []
        for size, stride in (dim for dim in self.dims if dim.size > 1):
            if dims and dims[-1].stride == size * stride:
                size *= dims.pop().size
            dims.append(Dim(size, stride))
        return Layout(tuple(dims), self.starts, self.below)

    def split(self, shape: Shape) -> Layout:
        """With one dim for each axis of this shape."""
        waiting, dims = [*self.merged().dims], []
        for size in map(int, shape):
            if size > 1 and waiting[0].size % size:
                return Layout((Dim(self.size, 1),), (), self.merged()).split(shape)
            if size > 1:
                whole = waiting.pop(0)
                rest = whole.size // size
                waiting[:0] = [Dim(rest, whole.stride)] * (rest > 1)
            dims.append(Dim(size, whole.stride * rest if size > 1 else 0))
        return Layout(tuple(dims), self.starts, self.below)

    def viewed(self, view: Operation) -> Layout:
        """It has a dim for each axis of the view's input."""
        dims, starts = self.dims, self.starts
        match view:
            case Transpose(axes):
                dims = tuple(dims[axis] for axis in axes)
            case Broadcast(shape):
                strides = [0] * (len(shape) - len(dims)) + [dim.stride for dim in dims]
                dims = tuple(Dim(int(size), stride) for size, stride in zip(shape, strides, strict=True))
            case Slice(ranges):
                starts += tuple(own.start * dim.stride for own, dim in zip(ranges, dims, strict=True) if own.start)
                dims = tuple(Dim(len(own), own.step * dim.stride) for own, dim in zip(ranges, dims, strict=True))
            case Placed(place, shape):
                strides = [own.step * dim.stride for own, dim in zip(place.ranges, dims, strict=True)]
                starts += tuple(-own.start * stride for own, stride in zip(place.ranges, strides, strict=True))
                dims = tuple(map(Dim, shape, strides))
        return Layout(dims, starts, self.below)

    def distance_to(self, index: int) -> int:
        """From the first entry's address to that of this flat index."""
        distance = 0
        for size, stride in reversed(self.dims):
            index, place = divmod(index, size)
            distance += place * stride
        return distance

    def offset_code(self, free: Markers) -> str:
        if not any(is_free(start, free) for start in self.starts):
            return str(self.offset)
        return " + ".join(str(size_code(start, free)) for start in self.starts)

    def address(self, index: str, multiple_of: int = 1, free: Markers = ()) -> str:
        """The address as a C expression of an unsigned flat index."""
        terms, inner, total = [self.offset_code(free)] * any(self.starts), self.size, self.size
        for size, stride in self.dims:
            inner //= size
            if stride and multiple_of % (inner * size):
                term = f"{index} / {size_code(inner, free)}" if inner > 1 else index
                term += f" % {size_code(size, free)}" * (inner * size < total)
                terms.append(f"(int)({term})" + f" * {size_code(stride, free)}" * (stride != 1))
        address = " + ".join(terms) or "0"
        return self.below.address(f"(uint)({address})", free=free) if self.below else address


def path_to(value: Value, path: Path = (), in_memory: Container[Value] = ()) -> tuple[Value, Path]:
    """What lies under the value's views, or the first of them that is in memory, and the path from there."""
    while isinstance(view := value.node.op, View) and value not in in_memory:
        (below,) = value.node.inputs
        moves = isinstance(view, Slice) or below.size != value.size
        moves |= isinstance(view, Transpose) and bool(moving(view.axes, below.shape))
        value, path = below, ((view, tuple(map(int, below.shape))), *path) if moves else path
    return value, path


def moving(axes: Sequence[int], shape: Shape) -> Path:
    """The path that puts the axes in this order."""
    real = [axis for axis in axes if shape[axis] > 1]
    return () if real == sorted(real) else ((Transpose(tuple(axes)), tuple(map(int, shape))),)
