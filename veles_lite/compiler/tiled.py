"""Generated code that reads its transposed operands tile by tile. See ocl/generated/tile.cl."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

from veles_lite.array import Array
from veles_lite.compiler.expressions import Expression, vector_type
from veles_lite.compiler.layouts import Layout
from veles_lite.devices.device import Target
from veles_lite.kernels.free_sizes import is_free
from veles_lite.ops.graph import Value

_GPU_SIDE, _SHORTEST_SIDE, _MOST_TILES, _MOST_WIDENING = 32, 8, 4, 4
_MOST_TILE_BYTES = 8 * _GPU_SIDE * (_GPU_SIDE + _MOST_WIDENING)


class Tiling(NamedTuple):
    """The kernel's entries are (outer, rows, middle, length), and a transposed operand lies along the rows."""

    rows: int
    middle: int
    length: int


def tile_shape(target: Target, tiling: Tiling) -> tuple[int, int]:
    """Its rows and columns. On a GPU, few rows make wide tiles."""
    if target.shapes == "cpu":
        return target.width, target.width
    rows = min(tiling.rows, _GPU_SIDE)
    return rows, _GPU_SIDE * min(_MOST_WIDENING, _GPU_SIDE // rows)


def tiling_for(target: Target, length: int, layouts: Sequence[Layout]) -> Tiling | None:
    """If some operand lies across the kernel's lines of this length."""
    if target.shapes == "cpu" and target.width == 1:
        return None
    tilings = [own for layout in layouts if (own := _tiling_of(target, layout)) and own.length == length]
    fits = target.shapes == "cpu" or len(tilings) * _MOST_TILE_BYTES <= target.local_memory
    return tilings[0] if 0 < len(tilings) <= _MOST_TILES and fits else None


def _tiling_of(target: Target, layout: Layout) -> Tiling | None:
    strides = [dim.stride for dim in layout.dims]
    if layout.below or 1 not in strides[:-1] or abs(strides[-1]) <= 1:
        return None
    rows, *middle, length = (dim.size for dim in layout.dims[strides.index(1) :])
    if any(is_free(size, target.free) for size in (rows, *middle, length, strides[-1])):
        return None
    fills_a_wide_tile = target.shapes == "gpu" and length >= _GPU_SIDE * _MOST_WIDENING
    return Tiling(rows, math.prod(middle), length) if min(rows, length) >= _SHORTEST_SIDE or fills_a_wide_tile else None


class TiledExpression(Expression):
    def __init__(
        self, target: Target, in_memory: Container[Value], array_of: Callable[[Value], Array], tiling: Tiling
    ) -> None:
        super().__init__(target, in_memory, array_of, tiling.length)
        self.tiling = tiling
        if target.shapes == "cpu":
            self._include("cpu/squares.cl")
        self.tiles: list[str] = []
        """The entries of the kernel's list TILES."""

    def _load(self, value: Value, layout: Layout) -> str:
        if value not in self._in_memory or _tiling_of(self._target, layout) != self.tiling:
            return super()._load(value, layout)
        array, vector, name = self._array_of(value), vector_type(value.dtype), f"tile{len(self.tiles)}"
        corner = f"{self.pointer(array, value.dtype)} + ({layout.address('corner', self.length, self._target.free)})"
        self.tiles.append(f"X({vector}, {self._suffix(array)}, {name}, {corner}, {layout.dims[-1].stride})")
        return self._variable(vector, f"FROM_TILE({name})")
