"""Plans the kernels that visit only the winners of a pooled operand. See ocl/cpu/winners.cl."""

import itertools
import math
from collections.abc import Iterator

from veles_lite.array import Array
from veles_lite.compiler.products.cpu.tasks import correlation_launch, gradient_launches, gradient_parts
from veles_lite.compiler.products.cpu.tiles import L1_FLOATS, best_shards, divisors, even_bands, registers
from veles_lite.compiler.products.geometry import Correlation
from veles_lite.compiler.products.operands import Epilogue, Images
from veles_lite.compiler.products.packing import Packing
from veles_lite.devices.device import Target
from veles_lite.kernels.launch import Launch, ceil_div, round_up
from veles_lite.ops.graph import FLOAT
from veles_lite.ops.window import Axis

# For comparing with the dense kernels: the fraction of winners that a ReLU leaves.
_DENSITY = 0.6
_SHARD_FLOATS = 64 * 1024
_LEAST_SHARD = 4


def correlation_cycles(target: Target, geometry: Correlation, source: Images, epilogue: Epilogue) -> float:
    if source.pool is None or target.dtype != FLOAT or geometry.reversed().upsamples:
        return math.inf
    windows = math.prod(source.pool.target)
    masks = windows * math.prod(source.window) * ceil_div(geometry.channels, 64)
    return _patch_cycles(target, geometry, geometry.filters, masks, windows * geometry.channels)


def gradient_cycles(target: Target, geometry: Correlation, source: Images, delta: Images) -> float:
    if delta.pool is None or target.dtype != FLOAT:
        return math.inf
    windows = math.prod(delta.pool.target)
    return geometry.filters * _patch_cycles(target, geometry, geometry.channels, ceil_div(windows, 64), windows)


def correlate(
    target: Target, geometry: Correlation, source: Images, weights: Array, epilogue: Epilogue
) -> Iterator[Launch]:
    assert source.pool is not None
    y, x = geometry.y, geometry.x
    packing = Packing.of(geometry, "cyxf", round_up(geometry.filters, target.width))
    packed = Array.temporary([packing.size])
    yield packing.pack(target, weights, packed)

    columns = source.pool.x.target * source.window[1]
    margin_left = max(0, x.reach - x.before)
    pitch = (margin_left + max(x.target, (columns - 1) * x.up + x.before + 1)) * packing.lanes
    # The winners near a band's edge are visited from both sides, so bands must be tall beside a patch.
    fitting = max(L1_FLOATS // pitch, 8 * (y.reach + source.window[0] * y.up))
    band = even_bands(y.target, fitting, epilogue.window[0])
    spans = [_landing_rows(y, source, top, band) for top in range(0, y.target, band)]
    margin_top = max(0, *(-low for low, _ in spans))
    sums_rows = margin_top + max(band, *(high for _, high in spans))
    masks = columns * source.window[0] * 2 * ceil_div(geometry.channels, 64)
    yield correlation_launch(
        "cpu/correlate_by_offsets.cl", target, geometry, source, packed, epilogue,
        band=band, scratch=sums_rows * pitch + masks, **_patch_constants(target, geometry, packing.lanes, pitch),
        MARGIN_TOP=margin_top, MARGIN_LEFT=margin_left, SUMS_ROWS=sums_rows,
    )  # fmt: skip


def weight_gradient(
    target: Target, geometry: Correlation, source: Images, delta: Images, gradient: Array
) -> Iterator[Launch]:
    assert delta.pool is not None
    y, x, (rows, columns) = geometry.y, geometry.x, delta.pool.target
    packing = Packing.of(geometry, "fyxc", round_up(geometry.channels, target.width))
    pitch = x.cells_under(x.target) * packing.lanes
    # A tile is loaded and stored once for each filter and band, so bands must not be small.
    band = even_bands(rows, max(L1_FLOATS // (pitch * delta.window[0] * y.stride), ceil_div(48, columns)))
    staged_rows = y.cells_under(band * delta.window[0])
    shard = even_bands(geometry.filters, _SHARD_FLOATS // (geometry.taps * packing.lanes), target.width)
    bands, tasks = ceil_div(rows, band), geometry.groups * ceil_div(geometry.filters, shard)
    parts = gradient_parts(geometry, bands, band * columns, tasks)
    staging = 4 * math.prod(delta.window) * y.stride * x.stride / (_DENSITY * geometry.taps * shard)
    shard //= best_shards(target, parts * tasks, divisors(shard // _LEAST_SHARD), staging)
    marks = (band * columns + 2 * ceil_div(band * columns, 64)) * target.width
    yield from gradient_launches(
        "cpu/weight_gradient_by_offsets.cl", target, geometry, source, delta, gradient,
        packing=packing, BANDS=bands, parts=parts, plain=False,
        tasks_per_part=geometry.groups * ceil_div(geometry.filters, shard), scratch=staged_rows * pitch + marks,
        SHARD=shard, BAND_ROWS=band, STAGED_ROWS=staged_rows,
        **_patch_constants(target, geometry, packing.lanes, pitch),
    )  # fmt: skip


def _landing_rows(y: Axis, source: Images, top: int, band: int) -> tuple[int, int]:
    """From which row to which, counted from a band's top, its winners' patches land."""
    assert source.pool is not None
    window = source.window[0] * y.up
    first = max(0, top - y.before) // window
    end = min(source.pool.y.target, ceil_div(max(0, top + band - y.before + y.reach), window))
    if end <= first:
        return 0, 0
    return first * window + y.before - y.reach - top, end * window - y.up + y.before + 1 - top


def _patch_tile(target: Target, geometry: Correlation, lanes: int) -> tuple[int, ...]:
    """The largest tile that divides a patch and fits the registers."""
    sizes = (geometry.y.kernel, geometry.x.kernel, ceil_div(lanes, target.width))
    tiles = (tile for tile in itertools.product(*map(divisors, sizes)) if math.prod(tile) <= registers(target) - 2)
    return max(tiles, key=lambda tile: (math.prod(tile), tile[::-1]))


def _patch_constants(target: Target, geometry: Correlation, lanes: int, pitch: int) -> dict[str, int]:
    tile_y, tile_x, vectors = _patch_tile(target, geometry, lanes)
    return {"TILE_Y": tile_y, "TILE_X": tile_x, "TILE_VECTORS": vectors, "LANES": lanes, "PITCH": pitch}


def _patch_cycles(target: Target, geometry: Correlation, lanes: int, masks: int, winners: int) -> float:
    """For a number of masks that have so many winners between them. The end of each is mispredicted."""
    tile = math.prod(_patch_tile(target, geometry, lanes))
    tiles = geometry.taps * ceil_div(lanes, target.width) / tile
    return tiles * (masks * (25 + 2 * tile) + _DENSITY * winners * max(4, 2 + 0.8 * tile))
