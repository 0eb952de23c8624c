"""Plans ocl/cpu/weight_gradient.cl."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from veles_lite.array import Array
from veles_lite.compiler.products.cpu.pairs import paired_samples
from veles_lite.compiler.products.cpu.tasks import gradient_launches, gradient_parts
from veles_lite.compiler.products.cpu.tiles import (
    L1_FLOATS,
    L2_FLOATS,
    best_shards,
    blocks_cycles,
    divisors,
    even_bands,
    register_tiles,
)
from veles_lite.compiler.products.geometry import Correlation
from veles_lite.compiler.products.operands import Images, is_bfloat16
from veles_lite.compiler.products.packing import Packing
from veles_lite.devices.device import Target
from veles_lite.kernels.launch import Launch, ceil_div

_PAIRING_CYCLES = 0.5


def gradient_cycles(target: Target, geometry: Correlation, source: Images, delta: Images) -> float:
    return min(best_tile(target, geometry)[0], _paired_cycles(target, geometry, source, delta))


def weight_gradient(
    target: Target, geometry: Correlation, source: Images, delta: Images, gradient: Array
) -> Iterator[Launch]:
    if _paired_cycles(target, geometry, source, delta) < best_tile(target, geometry)[0]:
        source = yield from paired_samples(target, source, geometry.batch, geometry.source_shape)
        delta = yield from paired_samples(target, delta, geometry.batch, geometry.target_shape)
        geometry = replace(geometry, batch=ceil_div(geometry.batch, 2))
    y, x = geometry.y, geometry.x
    _, tile_y, tile_x, tile_channels, vectors = best_tile(target, geometry)
    packing = Packing.of(geometry, "yxcf", vectors * target.width)
    fitting = 3 * L1_FLOATS // 4 // (x.target * packing.lanes)
    band = even_bands(y.target, fitting)
    # An odd number of cache lines keeps the pixels from falling into the same cache sets.
    pitch = geometry.channels if geometry.channels % 64 else geometry.channels + 16
    is_plain = not (source.pool or delta.pool or is_bfloat16(source.values) or is_bfloat16(delta.values))
    staged_rows, staged_columns = y.cells_under(band), x.cells_under(x.target)
    stack = max(1, min(fitting // y.target, L2_FLOATS // (staged_rows * staged_columns * pitch)))
    bands, blocks = ceil_div(y.target, band), geometry.groups * packing.blocks
    parts = gradient_parts(geometry, bands, band * x.target, blocks)
    staging = 4 * (y.stride * x.stride / packing.lanes + 1 / geometry.channels) / geometry.taps
    shards = best_shards(target, parts * blocks, range(1, ceil_div(geometry.channels, tile_channels) + 1), staging)
    yield from gradient_launches(
        "cpu/weight_gradient.cl", target, geometry, source, delta, gradient,
        packing=packing, BANDS=bands, parts=parts, tasks_per_part=blocks * shards, shards=shards,
        scratch=stack * (band * x.target * packing.lanes + staged_rows * staged_columns * pitch) + tile_channels,
        STACK=stack, PITCH=pitch, PREFETCHING=is_plain,
        TILE_Y=tile_y, TILE_X=tile_x, TILE_CHANNELS=tile_channels, TILE_VECTORS=vectors, BLOCKS=packing.blocks,
        BAND_ROWS=band, STAGED_ROWS=staged_rows, STAGED_COLUMNS=staged_columns, WORDS=int(source.words),
    )  # fmt: skip


def _paired_cycles(target: Target, geometry: Correlation, source: Images, delta: Images) -> float:
    """With two samples in each word of bfloat16. Making those takes a pass over both operands."""
    # Where AMX is what multiplies pairs, vectors of them are slower than floats.
    if target.has_amx or not (is_bfloat16(source.values) and is_bfloat16(delta.values)):
        return math.inf
    pairing = (math.prod(geometry.source_shape) + math.prod(geometry.target_shape)) / geometry.groups
    return best_tile(target, geometry)[0] * ceil_div(geometry.batch, 2) / geometry.batch + _PAIRING_CYCLES * pairing


def best_tile(target: Target, geometry: Correlation) -> tuple[float, int, int, int, int]:
    """Cycles for one sample and group, and the taps, channels and vectors of the tile that needs fewest."""
    options = []
    for vectors, most in register_tiles(target, geometry.filters):
        for tile_y, tile_x in itertools.product(divisors(geometry.y.kernel), divisors(geometry.x.kernel)):
            taps = tile_y * tile_x
            for channels in range(1, min(geometry.channels, most // taps) + 1):
                tiles = geometry.taps // taps * ceil_div(geometry.channels, channels)
                step = blocks_cycles(target, geometry.filters, taps * channels, vectors)
                cycles = geometry.y.target * geometry.x.target * step
                options.append((tiles * cycles, tile_y, tile_x, channels, vectors))
    return min(options)
