"""Plans ocl/cpu/winograd.cl."""

import math
from collections.abc import Iterator

from veles_lite.array import Array
from veles_lite.devices.device import Target
from veles_lite.kernels.launch import Launch, ceil_div, round_up, spread
from veles_lite.units.products.cpu.tasks import correlation_launch
from veles_lite.units.products.cpu.tiles import even_bands, register_tiles, step_cycles
from veles_lite.units.products.geometry import Correlation
from veles_lite.units.products.operands import Images, Result
from veles_lite.units.products.packing import Packing

_POINTS = 16
# Enough for the last register tile of a band to waste little.
_SQUARES_PER_BAND = 64


def correlation_cycles(target: Target, geometry: Correlation, source: Images) -> float:
    if any((walk.kernel, walk.stride, walk.up, walk.dilation) != (3, 1, 1, 1) for walk in (geometry.y, geometry.x)):
        return math.inf
    packing = 100 * geometry.channels * ceil_div(geometry.filters, target.width) / geometry.batch
    return _best_tile(target, geometry, _band(geometry, 2))[0] + packing


def correlate(
    target: Target, geometry: Correlation, source: Images, weights: Array, result: Result
) -> Iterator[Launch]:
    band = _band(geometry, math.lcm(2, result.images.window[0]))
    _, squares, vectors = _best_tile(target, geometry, band)
    packing = Packing.of(geometry, "yxcf", vectors * target.width)
    packed = Array.temporary([packing.size // 9 * _POINTS])
    grid = spread(target, packed.size // target.width)
    yield Launch("cpu/winograd_weights.cl", grid=grid, reads=[weights], writes=[packed], constants=packing.constants())

    across, depth = ceil_div(geometry.x.target, 2), round_up(geometry.channels, target.width)
    sums, staged = band * 2 * across * packing.blocks * packing.lanes, (band + 2) * (2 * across + 2) * depth
    points = _POINTS * (squares * (depth + packing.lanes) + 2 * target.width)
    yield correlation_launch(
        "cpu/winograd.cl", target, geometry, source, packed, result, band=band, scratch=sums + points + staged,
        TILE_SQUARES=squares, TILE_VECTORS=vectors, SQUARES_ACROSS=across, BLOCKS=packing.blocks,
    )  # fmt: skip


def _band(geometry: Correlation, multiple: int) -> int:
    return even_bands(geometry.y.target, 2 * ceil_div(_SQUARES_PER_BAND, ceil_div(geometry.x.target, 2)), multiple)


def _best_tile(target: Target, geometry: Correlation, band: int) -> tuple[float, int, int]:
    """Cycles for one sample and group, and the squares and vectors of the tile that needs fewest."""
    per_band, bands = band // 2 * ceil_div(geometry.x.target, 2), ceil_div(geometry.y.target, band)
    options = []
    for vectors, most in register_tiles(target, geometry.filters):
        blocks = ceil_div(geometry.filters, vectors * target.width)
        for squares in range(1, min(most, per_band) + 1):
            multiplying = _POINTS * (geometry.channels * step_cycles(squares, vectors) + 1.5 * squares * vectors + 10)
            transforming = squares * (30 * ceil_div(geometry.channels, target.width) + 24 * blocks * vectors)
            options.append(
                (bands * ceil_div(per_band, squares) * (blocks * multiplying + transforming), squares, vectors)
            )
    return min(options)
