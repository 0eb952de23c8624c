"""Plans ocl/cpu/weight_gradient.cl."""

import itertools
from collections.abc import Iterator

from veles_lite.array import Array
from veles_lite.devices.device import Target
from veles_lite.kernels.launch import Launch, ceil_div, floor_power_of_two
from veles_lite.units.products.cpu.tiles import (
    CACHE_FLOATS,
    divisors,
    even_bands,
    register_tiles,
    step_cycles,
    workers,
)
from veles_lite.units.products.geometry import Correlation
from veles_lite.units.products.operands import Images
from veles_lite.units.products.packing import Packing


def weight_gradient(
    target: Target, geometry: Correlation, source: Images, delta: Images, live: Array, gradient: Array
) -> Iterator[Launch]:
    # The reversed correlation has the same weight gradient, and may fill the vector lanes better.
    ways = [(geometry, source, delta), (geometry.reversed(), delta, source)]
    geometry, source, delta = min(
        (way for way in ways if not way[0].upsamples), key=lambda way: best_tile(target, way[0])[0]
    )
    y, x = geometry.y, geometry.x
    _, tile_y, tile_x, tile_channels, vectors = best_tile(target, geometry)
    packing = Packing.of(geometry, "yxcf", vectors * target.width)
    band = even_bands(y.target, 3 * CACHE_FLOATS // 4 // (x.target * packing.lanes))
    bands = ceil_div(y.target, band)
    staged_rows, staged_columns = (band - 1) * y.stride + y.reach + 1, (x.target - 1) * x.stride + x.reach + 1
    tasks_per_part = geometry.groups * packing.blocks
    count = part_count(geometry.batch * bands, band * x.target, tasks_per_part)
    parts = Array.temporary([count, packing.size])
    grid, scratch = workers(
        target,
        count * tasks_per_part,
        band * x.target * packing.lanes + staged_rows * staged_columns * geometry.channels + tile_channels,
    )
    yield Launch(
        "cpu/weight_gradient.cl",
        grid=grid,
        reads=[source.values, source.offsets, delta.values, delta.offsets, live],
        writes=[parts],
        scratch=grid.groups * scratch,
        constants={
            **geometry.constants(),
            "SOURCE": source.layout(geometry.source_shape),
            "TARGET": delta.layout(geometry.target_shape),
            "TILE_Y": tile_y,
            "TILE_X": tile_x,
            "TILE_CHANNELS": tile_channels,
            "TILE_VECTORS": vectors,
            "BLOCKS": packing.blocks,
            "PARTS": count,
            "BAND_ROWS": band,
            "BANDS": bands,
            "STAGED_ROWS": staged_rows,
            "STAGED_COLUMNS": staged_columns,
            "SCRATCH": scratch,
        },
    )
    yield packing.sum_parts(target, parts, gradient)


def best_tile(target: Target, geometry: Correlation) -> tuple[float, int, int, int, int]:
    """Cycles for one sample and group, and the taps, channels and vectors of the tile that needs fewest."""
    options = []
    for vectors, most in register_tiles(target, geometry.filters):
        blocks = ceil_div(geometry.filters, vectors * target.width)
        for tile_y, tile_x in itertools.product(divisors(geometry.y.kernel), divisors(geometry.x.kernel)):
            taps = tile_y * tile_x
            for channels in range(1, min(geometry.channels, most // taps) + 1):
                tiles = blocks * geometry.taps // taps * ceil_div(geometry.channels, channels)
                cycles = geometry.y.target * geometry.x.target * step_cycles(taps * channels, vectors)
                options.append((tiles * cycles, tile_y, tile_x, channels, vectors))
    return min(options)


def part_count(bands: int, pixels_per_band: int, tasks_per_part: int) -> int:
    """Into how many partial sums a weight gradient is cut.

    It follows from the shapes alone, never from the cores, since it decides the order of the sum. More parts can
    keep more cores busy, and each costs a pass over the weights.
    """
    pixels = bands * pixels_per_band
    worthwhile = max(min(pixels // 2048, 64 // tasks_per_part), min(pixels // 128, ceil_div(8, tasks_per_part)))
    return floor_power_of_two(min(bands, worthwhile))
