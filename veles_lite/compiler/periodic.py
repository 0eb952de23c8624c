"""Generated code for a CPU's kernel whose last axes are too short to fill a vector, such as a pixel's three colours.

Its vectors run across those axes. An operand's addresses then repeat with some period, so the statements are written
out for a stretch of whole periods and whole vectors, in which each operand is a fixed shuffle of a few loads.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from veles_lite.array import Array
from veles_lite.compiler.expressions import Expression, vector_type
from veles_lite.compiler.layouts import Dim, Layout
from veles_lite.devices.device import Target
from veles_lite.kernels.free_sizes import is_free
from veles_lite.ops.graph import Value

_SHORT_AXIS, _LONGEST_PERIOD = 7, 64
_LEAST_ENTRIES, _MOST_STATEMENTS = 256, 640


class Rhythm(NamedTuple):
    period: int
    length: int
    """Of the lines within which each period lies one stride after the last, in every operand."""


def rhythm_of(target: Target, size: int, layouts: Sequence[Layout], statements: int) -> Rhythm | None:
    """If a kernel with so many statements for each vector gains by it."""
    if target.width == 1 or size < _LEAST_ENTRIES or any(layout.below for layout in layouts):
        return None
    if not any(layout.line <= _SHORT_AXIS and layout.line % target.width for layout in layouts):
        return None
    period = math.lcm(*map(_short_entries, layouts))
    stretch, across = math.lcm(period, target.width), [_across_periods(layout, period) for layout in layouts]
    if None in across or stretch // target.width * statements > _MOST_STATEMENTS:
        return None
    if any(map(partial(_has_free_strides, target, period), layouts)):
        return None
    length = period * math.gcd(*(dim.size for dim in across if dim))
    return Rhythm(period, length) if length >= 2 * stretch and not is_free(length, target.free) else None


def _has_free_strides(target: Target, period: int, layout: Layout) -> bool:
    """Within a period, or from one to the next."""
    entries = 1
    for size, stride in reversed(layout.dims):
        if entries <= period and is_free(stride, target.free):
            return True
        entries *= size
    return False


def _short_entries(layout: Layout) -> int:
    """How many its short last axes have together."""
    entries = 1
    for size, _ in reversed(layout.dims):
        if size > _SHORT_AXIS or entries * size > _LONGEST_PERIOD:
            break
        entries *= size
    return entries


def _across_periods(layout: Layout, period: int) -> Dim | None:
    """The dimension that leads from one period to the next."""
    for size, stride in reversed(layout.dims):
        if period % size:
            return None if size % period else Dim(size // period, stride * period)
        period //= size
    return None


class PeriodicExpression(Expression):
    """The end of a line, where no whole stretch is left, is read lane by lane."""

    def __init__(
        self, target: Target, in_memory: Container[Value], array_of: Callable[[Value], Array], rhythm: Rhythm
    ) -> None:
        super().__init__(target, in_memory, array_of, rhythm.length)
        self._period, self._width = rhythm.period, target.width
        self.stretch, self.has_zones = math.lcm(rhythm.period, target.width), True
        self._vector: range | None = None
        """The entries of a whole stretch that the statements are being generated for."""

    def zones(self) -> Iterator[None]:
        self.add(f"const int first = at; if (first + {self.stretch} <= {self.length}) {{")
        for low in range(0, self.stretch, self._width):
            self._vector = range(low, low + self._width)
            with self._scope(""):
                self.add(f"const int at = first + {low};")
                yield
        self.add("}")
        self._vector = None
        if self.length % self.stretch:
            with self._scope(f'else _Pragma("unroll 1") for (int at = first; at < {self.length}; at += {self._width})'):
                yield

    def _load(self, value: Value, layout: Layout) -> str:
        if self._vector is None or value not in self._in_memory or layout.stride_within(self.length) in (0, 1):
            return super()._load(value, layout)
        array, across = self._array_of(value), _across_periods(layout, self._period)
        assert across is not None
        free = self._target.free
        here = f"{layout.address('start', self.length, free)} + first / {self._period} * {across.stride}"
        offsets = [layout.distance_to(entry) for entry in range(self.stretch)]
        needed = offsets[self._vector.start : self._vector.stop]
        # All that lies between the stretch's own addresses is inside the array.
        end = max(offsets) + 1
        count = min(self._width, end - min(offsets))
        starts: list[int] = []
        for offset in sorted(needed):
            if not starts or offset >= starts[-1] + count:
                starts.append(min(offset, end - count))
        if 2 * len(starts) > self._width:
            return super()._load(value, layout)
        pointer, lanes = self.pointer(array, value.dtype), dict[int, tuple[str, int]]()
        for start in starts:
            code = f"load_row{self._suffix(array)}({pointer} + ({here} + {start}), 0, {count})"
            name = self._variable(vector_type(value.dtype), code)
            lanes |= {start + lane: (name, lane) for lane in range(count)}
        return self._shuffled(value.dtype, [lanes[offset] for offset in needed])
