"""Where the entries of a view lie in memory, as sizes and strides."""

from __future__ import annotations

import functools
import math
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from veles_lite.array import Shape
from veles_lite.ops.graph import Operation, Value
from veles_lite.ops.views import Broadcast, Slice, Transpose, View


class Run(NamedTuple):
    size: int
    stride: int


Path = tuple[tuple[Operation, Shape], ...]
"""The views that lead from a value to a kernel's own index, innermost first, each with the shape of its input.

Reshapes are left out, since they change no flat index.
"""


@dataclass(frozen=True)
class Layout:
    """A flat index, split by the runs' sizes and summed by their strides, gives the address.

    Where strides can't express a reshape, that gives only the flat index into the layout `below`.
    """

    runs: tuple[Run, ...]
    offset: int = 0
    below: Layout | None = None

    @staticmethod
    @functools.lru_cache(1024)
    def of(size: int, path: Path = ()) -> Layout:
        layout = Layout((Run(int(size), 1),))
        for view, shape in path:
            layout = layout.split(shape).viewed(view)
        return layout.merged()

    @property
    def size(self) -> int:
        return math.prod(run.size for run in self.runs)

    @property
    def contiguous(self) -> bool:
        return (
            self.below is None
            and not self.offset
            and all(run.stride == 1 for run in self.runs[-1:])
            and len(self.runs) < 2
        )

    @property
    def line(self) -> int:
        """Any stretch of so many entries, starting at a multiple of that, has one stride."""
        return 1 if self.below else self.runs[-1].size if self.runs else 1

    def stride_within(self, length: int) -> int | None:
        """The stride along lines of this length, if they have one."""
        if length == 1:
            return 0
        return None if self.line % length else self.runs[-1].stride

    def merged(self) -> Layout:
        """With as few runs as will do."""
        runs: list[Run] = []
        for size, stride in (run for run in self.runs if run.size > 1):
            if runs and runs[-1].stride == size * stride:
                size *= runs.pop().size
            runs.append(Run(size, stride))
        return Layout(tuple(runs), self.offset, self.below)

    def split(self, shape: Shape) -> Layout:
        """With one run for each axis of this shape."""
        waiting, runs = [*self.merged().runs], []
        for size in map(int, shape):
            if size > 1 and waiting[0].size % size:
                return Layout((Run(self.size, 1),), 0, self.merged()).split(shape)
            if size > 1:
                whole = waiting.pop(0)
                rest = whole.size // size
                waiting[:0] = [Run(rest, whole.stride)] * (rest > 1)
            runs.append(Run(size, whole.stride * rest if size > 1 else 0))
        return Layout(tuple(runs), self.offset, self.below)

    def viewed(self, view: Operation) -> Layout:
        """It has a run for each axis of the view's input."""
        runs, offset = self.runs, self.offset
        match view:
            case Transpose(axes):
                runs = tuple(runs[axis] for axis in axes)
            case Broadcast(shape):
                strides = [0] * (len(shape) - len(runs)) + [run.stride for run in runs]
                runs = tuple(Run(int(size), stride) for size, stride in zip(shape, strides, strict=True))
            case Slice(ranges):
                offset += sum(own.start * run.stride for own, run in zip(ranges, runs, strict=True))
                runs = tuple(Run(len(own), own.step * run.stride) for own, run in zip(ranges, runs, strict=True))
        return Layout(runs, offset, self.below)

    def address(self, index: str, multiple_of: int = 1) -> str:
        """The address as a C expression of an unsigned flat index."""
        terms, inner, total = [str(self.offset)] * bool(self.offset), self.size, self.size
        for size, stride in self.runs:
            inner //= size
            if stride and multiple_of % (inner * size):
                term = f"{index} / {inner}" if inner > 1 else index
                term += f" % {size}" * (inner * size < total)
                terms.append(f"(int)({term})" + f" * {stride}" * (stride != 1))
        address = " + ".join(terms) or "0"
        return self.below.address(f"(uint)({address})") if self.below else address


def path_to(value: Value, path: Path = (), in_memory: Container[Value] = ()) -> tuple[Value, Path]:
    """What lies under the value's views, or the first of them that is in memory, and the path from there."""
    while isinstance(view := value.node.op, View) and value not in in_memory:
        (below,) = value.node.inputs
        moves = isinstance(view, Transpose | Slice) or below.size != value.size
        value, path = below, ((view, tuple(map(int, below.shape))), *path) if moves else path
    return value, path


def moving(axes: Sequence[int], shape: Shape) -> Path:
    """The path that puts the axes in this order."""
    real = [axis for axis in axes if shape[axis] > 1]
    return () if real == sorted(real) else ((Transpose(tuple(axes)), tuple(map(int, shape))),)
