"""Plans ocl/cpu/few_filters.cl."""

import math
from collections.abc import Iterator

from veles_lite.array import Array
from veles_lite.compiler.products.cpu.tasks import correlation_launch
from veles_lite.compiler.products.cpu.tiles import L1_FLOATS, even_bands, step_cycles
from veles_lite.compiler.products.geometry import Correlation
from veles_lite.compiler.products.operands import Epilogue, Images
from veles_lite.compiler.products.packing import Packing
from veles_lite.devices.device import Target
from veles_lite.kernels.launch import Launch, ceil_div, round_up


def correlation_cycles(target: Target, geometry: Correlation, source: Images, epilogue: Epilogue) -> float:
    if geometry.upsamples or 2 * geometry.filters > target.width:
        return math.inf
    tiles, columns = _tiles(target, geometry)
    steps = geometry.taps * ceil_div(geometry.channels, target.width)
    return geometry.y.target * tiles * (steps * step_cycles(columns, geometry.filters) + 3 * target.width)


def correlate(
    target: Target, geometry: Correlation, source: Images, weights: Array, epilogue: Epilogue
) -> Iterator[Launch]:
    y, x = geometry.y, geometry.x
    packing = Packing.of(geometry, "yxfc", round_up(geometry.channels, target.width))
    packed = Array.temporary([packing.size], target.dtype)
    yield packing.pack(target, weights, packed)

    tiles, columns = _tiles(target, geometry)
    staged_columns = x.cells_under(tiles * columns)
    fitting = L1_FLOATS // (staged_columns * packing.lanes * y.stride)
    band = even_bands(y.target, max(fitting, 2 * y.reach), epilogue.window[0])
    staged_rows = y.cells_under(band)
    scratch = staged_rows * staged_columns * packing.lanes + band * tiles * columns * geometry.filters
    yield correlation_launch(
        "cpu/few_filters.cl", target, geometry, source, packed, epilogue, band=band, scratch=scratch,
        TILE_COLUMNS=columns, TILES_ACROSS=tiles, STAGED_ROWS=staged_rows, STAGED_COLUMNS=staged_columns,
    )  # fmt: skip


def _tiles(target: Target, geometry: Correlation) -> tuple[int, int]:
    """How many tiles make a row, and how many pixels a tile."""
    tiles = ceil_div(geometry.x.target, target.width // geometry.filters)
    return tiles, ceil_div(geometry.x.target, tiles)
