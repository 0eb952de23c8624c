"""Plans ocl/cpu/correlate.cl."""

import math
from collections.abc import Iterator
from dataclasses import replace

from veles_lite.array import Array
from veles_lite.compiler.products.cpu import amx
from veles_lite.compiler.products.cpu.tasks import correlation_launch, filter_shards
from veles_lite.compiler.products.cpu.tiles import (
    L1_FLOATS,
    L2_FLOATS,
    blocks_cycles,
    even_bands,
    register_tiles,
    shift_of,
)
from veles_lite.compiler.products.geometry import Correlation
from veles_lite.compiler.products.operands import Epilogue, Images, Words, is_bfloat16
from veles_lite.compiler.products.packing import Packing
from veles_lite.devices.device import Target
from veles_lite.kernels.launch import Launch, ceil_div
from veles_lite.ops.window import Axis


def correlation_cycles(target: Target, geometry: Correlation, source: Images, epilogue: Epilogue) -> float:
    geometry, source = _in_pairs(target, geometry, source)
    return (amx.pixel_tile(target, geometry, source.words) or best_tile(target, geometry))[0]


def correlate(
    target: Target, geometry: Correlation, source: Images, weights: Array, epilogue: Epilogue
) -> Iterator[Launch]:
    geometry, source = _in_pairs(target, geometry, source)
    y, x = geometry.y, geometry.x
    _, tile_rows, tile_columns, vectors = best_tile(target, geometry, source.words)
    if on_amx := amx.pixel_tile(target, geometry, source.words):
        tile_rows, tile_columns, vectors = on_amx.rows, on_amx.columns, amx.vectors(target)
    packing = Packing.of(geometry, "yxcf", vectors * target.width)
    packed = Array.temporary([packing.size], target.dtype)
    yield packing.pack(target, weights, packed, pairs=source.words is Words.BFLOAT16)

    tiles_across = ceil_div(ceil_div(x.target, x.up), tile_columns)
    sums_pitch = tiles_across * tile_columns * x.up * packing.lanes
    staged_columns = _staged(x, tiles_across * tile_columns)
    row_floats = sums_pitch + ceil_div(staged_columns * geometry.channels * y.stride, y.up)
    # Each band reads all the weights. Where they outgrow L2, a band is sized for that in place of L1.
    room = L2_FLOATS // 2 if packing.size > L2_FLOATS else L1_FLOATS
    band = even_bands(y.target, room // row_floats, math.lcm(tile_rows * y.up, epilogue.window[0]))
    staged_rows = _staged(y, band // y.up)
    scratch = band * sums_pitch + staged_rows * staged_columns * geometry.channels
    shards = filter_shards(target, geometry, band, packing, staging=4 * y.stride * x.stride / geometry.taps)
    yield correlation_launch(
        "cpu/correlate.cl", target, geometry, source, packed, epilogue, band=band, scratch=scratch, shards=shards,
        TILE_ROWS=tile_rows, TILE_COLUMNS=tile_columns, TILE_VECTORS=vectors, TILES_ACROSS=tiles_across,
        STAGED_ROWS=staged_rows, STAGED_COLUMNS=staged_columns, SHIFT_Y=shift_of(y), SHIFT_X=shift_of(x),
        BLOCKS=packing.blocks, WORDS=int(source.words), STREAMED=packing.size > L2_FLOATS,
        **(on_amx.constants() if on_amx else {}),
    )  # fmt: skip


def _in_pairs(target: Target, geometry: Correlation, source: Images) -> tuple[Correlation, Images]:
    """Neighbouring channels in bfloat16 are a word as they lie."""
    if not is_bfloat16(source.values) or geometry.channels % 2:
        return geometry, source
    halved = replace(geometry, channels=geometry.channels // 2, channel_step=2 * geometry.channel_step)
    if target.has_amx and not amx.pixel_tile(target, halved, Words.BFLOAT16):
        return geometry, source  # such a processor's vectors multiply floats faster than pairs
    return halved, replace(source, words=Words.BFLOAT16)


def best_tile(target: Target, geometry: Correlation, words: Words = Words.FLOATS) -> tuple[float, int, int, int]:
    """Cycles for one sample and group, and the rows, columns and vectors of the tile that needs fewest."""
    rows, columns = (ceil_div(axis.target, axis.up) for axis in (geometry.y, geometry.x))
    options = []
    for vectors, most in register_tiles(target, geometry.filters, words):
        blocks = ceil_div(geometry.filters, vectors * target.width)
        for tile_rows in range(1, min(rows, most, 4) + 1):
            for tile_columns in range(1, min(columns, most // tile_rows) + 1):
                tiles = ceil_div(rows, tile_rows) * ceil_div(columns, tile_columns)
                pixels = tile_rows * tile_columns
                step = blocks_cycles(target, geometry.filters, pixels, vectors)
                cycles = geometry.taps * geometry.channels * step + blocks * (pixels * vectors + 10)
                options.append((tiles * cycles, tile_rows, tile_columns, vectors))
    return min(options)


def _staged(axis: Axis, cells: int) -> int:
    """How many source cells it takes to make so many target cells of every phase."""
    return (cells - 1) * axis.stride + (axis.up - 1 + axis.reach + shift_of(axis)) // axis.up + 1
