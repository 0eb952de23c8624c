"""Generated code that goes along lines, and can read through an `Assemble`, as a stencil's does.

On a GPU, an `if` around each part keeps its loads inside their arrays. On a CPU, the statements go along a stretch of
a line. They are generated once for each zone, in which more is known about the index: the inner vectors of inner lines
only load, and each vector that a border crosses has its own code, with constant masks.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from veles_lite.array import Array
from veles_lite.compiler.expressions import Expression, vector_type
from veles_lite.compiler.layouts import Layout, Path
from veles_lite.compiler.regions import Region, inputs_along, overlap, region_of
from veles_lite.devices.device import Target
from veles_lite.kernels.launch import ceil_div, round_up
from veles_lite.kernels.number_types import mask
from veles_lite.ops.graph import DType, Value
from veles_lite.ops.leaves import scalar
from veles_lite.ops.slicing import Assemble

WIDEST_STRIDE = 4
"""Up to this stride, loading whole vectors and shuffling them beats loading each lane."""


class Lines(NamedTuple):
    """How a kernel's entries are cut up."""

    size: int
    length: int
    cuts: Mapping[int, Sequence[int]]
    """Those of all regions that it reads."""
    longest_stretch: int
    """In vectors."""


class PiecewiseExpression(Expression):
    """A load may reach past the lanes that it needs, but not out of its array, nor in an array that is `written`."""

    def __init__(
        self,
        target: Target,
        in_memory: Container[Value],
        array_of: Callable[[Value], Array],
        lines: Lines,
        written: Collection[Array],
    ) -> None:
        super().__init__(target, in_memory, array_of, length := lines.length)
        self._size, self._cuts, self._written, self._width = lines.size, lines.cuts, written, target.width
        self._region: Region = {length: range(length)}
        """Where the statements that are being generated are needed."""
        self._vector = range(self._width)
        """In the line: the zone's only vector, or the first of its whole vectors."""
        self._is_loop = False
        self.has_zones = self._width > 1
        if self.has_zones:
            vectors = ceil_div(length, self._width)
            self.stretch = self._width * ceil_div(vectors, ceil_div(vectors, lines.longest_stretch))

    def zones(self) -> Iterator[None]:
        if self._width == 1:
            yield
            return
        self.add("const int first = at;")
        inner = self._inner_lines()
        if inner:
            with self._block(f"if ({self._test(inner)})", inner):
                yield from self._zones_of_a_line()
        with self._block("else" if inner else "", {}):
            yield from self._zones_of_a_line()

    def only_within_the_line(self, name: str, other: str, dtype: DType) -> str:
        return self._select(name, other, dtype, self._width)

    def store(self, variable: str, dtype: DType, array: Array, layout: Layout) -> None:
        if self._width > 1 and layout.stride_within(self.length) == 1:
            self._store_vector(variable, dtype, array, f"{self._line(layout)} + at", len(self._vector))
        else:
            super().store(variable, dtype, array, layout)

    def store_parts(self, variables: Sequence[str], dtype: DType, array: Array, layouts: Sequence[Layout]) -> None:
        """Parts that alternate in memory are shuffled into whole vectors."""
        count, first = len(layouts), min(layouts, key=lambda layout: layout.offset)
        ordered = {layout.offset - first.offset: name for name, layout in zip(variables, layouts, strict=True)}
        alike = all(layout.dims == first.dims and layout.stride_within(self.length) == count for layout in layouts)
        if self._width == 1 or not alike or ordered.keys() != {*range(count)}:
            super().store_parts(variables, dtype, array, layouts)
            return
        for start in range(0, count * len(self._vector), self._width):
            lanes = [(ordered[entry % count], entry // count) for entry in range(start, start + self._width)]
            address, rest = f"{self._line(first)} + at * {count} + {start}", count * len(self._vector) - start
            self._store_vector(self._shuffled(dtype, lanes), dtype, array, address, min(self._width, rest))

    def _inner_lines(self) -> Region:
        """The box between cuts that holds most lines."""
        inner = {}
        for period, cuts in self._cuts.items():
            widest = max(itertools.starmap(range, itertools.pairwise(cuts)), key=len)
            if period != self.length and 2 * len(widest) > period:
                inner[period] = widest
        return inner

    def _zones_of_a_line(self) -> Iterator[None]:
        width, length = self._width, self.length
        cuts = self._cuts.get(length, (0, length))
        edges = sorted({edge for cut in cuts for edge in (cut // width * width, min(length, round_up(cut, width)))})
        for low, high in itertools.pairwise(edges):
            self._vector, self._is_loop = range(low, min(high, low + width)), high - low > width
            begin, end = f"max(first, {low})", f"min(first + {self.stretch}, {high})"
            if self._is_loop:
                head = f"for (int at = {begin}; at < {end}; at += {width})"
            else:
                head = f"if (first == {low // self.stretch * self.stretch})"
            with self._block(head, {length: range(low, high)}):
                if not self._is_loop:
                    self.add(f"const int at = {low};")
                yield

    @contextmanager
    def _block(self, head: str, region: Region) -> Iterator[None]:
        """What is computed inside holds only in the region."""
        outer, self._region = self._region, overlap(self._region, region)
        with self._scope(head):
            yield
        self._region = outer

    @property
    def _lanes(self) -> range:
        """Those of the vector that are needed."""
        if self._is_loop:
            return range(self._width)
        needed = self._region[self.length]
        return range(needed.start - self._vector.start, needed.stop - self._vector.start)

    def _test(self, region: Region) -> str:
        """Of the bounds that aren't known to hold. A vector's lanes are left to `_select`."""
        tests = []
        for period, own in region.items():
            if period != self.length or self._width == 1:
                known = self._known(period)
                index = "at" if period == self.length else "start" if period == self._size else f"start % {period}"
                if own.start > known.start:
                    tests.append(f"{index} >= {own.start}")
                if own.stop < known.stop:
                    tests.append(f"{index} < {own.stop}")
        return " && ".join(tests)

    def _select(self, inside: str, outside: str, dtype: DType, needed: int) -> str:
        lanes = self._lanes
        if self._width == 1 or len(lanes) == needed:
            return inside
        return f"({mask(f'AMONG_LANES({lanes.start}, {lanes.stop})', dtype)} ? {inside} : {outside})"

    def _define(self, value: Value, path: Path) -> str:
        if value in self._in_memory or not isinstance(op := value.node.op, Assemble):
            return super()._define(value, path)
        parts = []
        for part, longer in inputs_along(value.node, path):
            region = overlap(self._region, region_of(longer))
            if all(own == self._known(period) for period, own in region.items()):
                return self.name(part, longer)
            if all(region.values()):
                parts.append((part, longer, region))
        fill = self.name(scalar(op.fill, value.dtype))
        if not parts:
            return fill
        name, needed = self._fresh_name(), len(self._lanes)
        self.add(f"{vector_type(value.dtype)} {name} = {fill};")
        for part, longer, region in parts:
            test = self._test(region)
            with self._block(f"if ({test})" if test else "", region):
                self.add(f"{name} = {self._select(self.name(part, longer), name, value.dtype, needed)};")
        return name

    def _known(self, period: int) -> range:
        return self._region.get(period, range(period))

    def _load(self, value: Value, layout: Layout) -> str:
        stride = layout.stride_within(self.length)
        if self._width == 1 or value not in self._in_memory or not stride or abs(stride) > WIDEST_STRIDE:
            return super()._load(value, layout)
        array, lanes, width = self._array_of(value), self._lanes, self._width
        pointer, vector = self.pointer(array, value.dtype), vector_type(value.dtype)
        here = f"{self._line(layout)} + at * {stride}"

        def loaded(offset: int, count: int = width) -> str:
            return self._variable(vector, f"load_row{self._suffix(array)}({pointer} + ({here} + {offset}), 0, {count})")

        if array in self._written:
            return loaded(0, len(lanes))
        # Offsets from the first lane's address: those that are needed, and those that lie in the array for certain.
        needed = sorted(stride * lane for lane in lanes)
        least, most = self._addresses(layout)
        safe = range(needed[0] - max(0, least), needed[-1] + max(1, value.size - most))
        if stride == 1 and 0 in safe and width - 1 in safe:
            return loaded(0)
        if len(lanes) == 1:
            return self._variable(vector, f"({vector})({self._entry(array, f'{here} + {needed[0]}')})")
        if len(safe) < width:
            return self._gather(value.dtype, self._entry(array, layout.address("index")))
        sources: dict[int, tuple[str, int]] = {}
        # Interleaved operands, such as the coordinates of points, then share their loads.
        origin = max(safe.start, needed[0] - (layout.offset + needed[0]) % abs(stride))
        for offset in needed:
            if offset not in sources:
                start = min(offset - (offset - origin) % width, safe.stop - width)
                name = loaded(start)
                sources = {start + lane: (name, lane) for lane in range(width)} | sources
        return self._shuffled(value.dtype, [sources.get(stride * lane, sources[needed[0]]) for lane in range(width)])

    def _lane_place(self) -> str:
        if self._width == 1 or self._is_loop:
            return "at + lane"
        needed = self._region[self.length]
        return f"min(max(at + lane, {needed.start}), {needed.stop - 1})"

    def _addresses(self, layout: Layout) -> tuple[int, int]:
        """Bounds on the least and the greatest address in the region."""
        least = most = layout.offset
        inner, along = layout.size, self._region[self.length]
        for size, stride in layout.dims:
            period, inner = inner, inner // size
            within = [(p, own) for p, own in self._region.items() if p != self.length and period % p == 0]
            low = max((own.start for _, own in within), default=0) + along.start
            high = period - max((p - own.stop for p, own in within), default=0) - (self.length - along.stop)
            ends = stride * (low // inner), stride * ((high - 1) // inner)
            least, most = least + min(ends), most + max(ends)
        return least, most

    def _line(self, layout: Layout) -> str:
        return layout.address("start", self.length)

    def _store_vector(self, variable: str, dtype: DType, array: Array, address: str, count: int) -> None:
        pointer = self.pointer(array, dtype, writes=True)
        self.add(f"store_row{self._suffix(array)}({pointer} + ({address}), 0, {count}, {variable});")
