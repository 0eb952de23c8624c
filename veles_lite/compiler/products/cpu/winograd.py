"""Plans ocl/cpu/winograd.cl and winograd_gradient.cl."""

import math
from collections.abc import Iterator

from veles_lite.array import Array
from veles_lite.compiler.products.cpu.tasks import correlation_launch, filter_shares, gradient_launches, gradient_parts
from veles_lite.compiler.products.cpu.tiles import best_shares, divisors, even_bands, register_tiles, step_cycles
from veles_lite.compiler.products.geometry import Correlation
from veles_lite.compiler.products.operands import Epilogue, Images
from veles_lite.compiler.products.packing import Packing
from veles_lite.devices.device import Target
from veles_lite.kernels.launch import Launch, PackLaunch, ceil_div, round_up, spread

_POINTS = 16
# Enough for the last register tile of a band to waste little.
_SQUARES_PER_BAND = 64
# With these, a gradient task's sums and points stay within a second-level cache of 512 KiB.
_MOST_CHANNELS, _CHUNK_FLOATS = 64, 4096
_SECOND_CACHE_FLOATS = 2**17
# Each share transforms the other operand again, which costs about as much as so many filters or channels.
_TRANSFORMING = 16


def correlation_cycles(target: Target, geometry: Correlation, source: Images) -> float:
    if not _applies(geometry):
        return math.inf
    packing = 100 * geometry.channels * ceil_div(geometry.filters, target.width) / geometry.batch
    return _best_tile(target, geometry, _band(geometry, 2))[0] + packing


def correlate(
    target: Target, geometry: Correlation, source: Images, weights: Array, epilogue: Epilogue
) -> Iterator[Launch]:
    band = _band(geometry, math.lcm(2, epilogue.window[0]))
    _, squares, vectors = _best_tile(target, geometry, band)
    packing = Packing.of(geometry, "yxcf", vectors * target.width)
    packed = Array.temporary([packing.size // 9 * _POINTS])
    grid = spread(target, packed.size // target.width)
    yield PackLaunch(
        "cpu/winograd_weights.cl", grid=grid, reads=[weights], writes=[packed], constants=packing.constants()
    )

    across, depth = ceil_div(geometry.x.target, 2), round_up(geometry.channels, target.width)
    # Weights that outgrow the cache are fetched anew for each chunk, so then a chunk is as many tiles as stay in it.
    fitting = _SECOND_CACHE_FLOATS // (_POINTS * depth) if packed.size > _SECOND_CACHE_FLOATS else 1
    chunk = even_bands(band // 2 * across, fitting, squares)
    shares = filter_shares(target, geometry, band, packing, _TRANSFORMING)
    sums, staged = band * 2 * across * packing.blocks * packing.lanes // shares, (band + 2) * (2 * across + 2) * depth
    points = _POINTS * (chunk * (depth + packing.lanes) + 2 * target.width)
    yield correlation_launch(
        "cpu/winograd.cl", target, geometry, source, packed, epilogue, band=band, scratch=sums + points + staged,
        shares=shares, TILE_SQUARES=squares, TILE_VECTORS=vectors, SQUARES_ACROSS=across, BLOCKS=packing.blocks,
        CHUNK=chunk, SHARES=shares,
    )  # fmt: skip


def gradient_cycles(target: Target, geometry: Correlation, delta: Images) -> float:
    return _best_gradient_tile(target, geometry)[0] if _applies(geometry) else math.inf


def weight_gradient(
    target: Target, geometry: Correlation, source: Images, delta: Images, live: Array, gradient: Array
) -> Iterator[Launch]:
    _, channels, vectors = _best_gradient_tile(target, geometry)
    packing = Packing.of(geometry, "yxcf", vectors * target.width)
    depth, lanes, across = _slice(target, geometry), packing.lanes, ceil_div(geometry.x.target, 2)
    band, chunk = _band(geometry, 2), min(64, _CHUNK_FLOATS // (depth + lanes))
    bands, blocks = ceil_div(geometry.y.target, band), geometry.groups * packing.blocks
    slices = ceil_div(geometry.channels, depth)
    parts = gradient_parts(geometry, bands, band * geometry.x.target, blocks * slices)
    # Only now may the cores have a say: thinner slices leave the parts and the chunks, and so the sums, as they are.
    shares = best_shares(target, parts * blocks * slices, divisors(depth // target.width), _TRANSFORMING / depth)
    if shares > 1:
        depth //= shares
        channels = even_bands(depth, channels)
    points = _POINTS * (round_up(depth, channels) * lanes + chunk * (depth + lanes) + 32 + 2 * target.width)
    yield from gradient_launches(
        "cpu/winograd_gradient.cl", target, geometry, source, delta, live, gradient,
        packing=packing, bands=bands, parts=parts, tasks_per_part=blocks * ceil_div(geometry.channels, depth),
        scratch=points + band * 2 * across * lanes + (band + 2) * (2 * across + 2) * depth,
        TILE_CHANNELS=channels, TILE_VECTORS=vectors, BLOCKS=packing.blocks, DEPTH=depth, CHUNK=chunk,
        BAND_ROWS=band, SQUARES_ACROSS=across,
    )  # fmt: skip


def _applies(geometry: Correlation) -> bool:
    return all((axis.kernel, axis.stride, axis.up, axis.dilation) == (3, 1, 1, 1) for axis in (geometry.y, geometry.x))


def _slice(target: Target, geometry: Correlation) -> int:
    return even_bands(geometry.channels, _MOST_CHANNELS, target.width)


def _best_gradient_tile(target: Target, geometry: Correlation) -> tuple[float, int, int]:
    """Cycles for one sample and group, and the channels and vectors of the tile that needs fewest."""
    squares, depth = ceil_div(geometry.y.target, 2) * ceil_div(geometry.x.target, 2), _slice(target, geometry)
    options = []
    for vectors, most in register_tiles(target, geometry.filters):
        tasks = ceil_div(geometry.filters, vectors * target.width) * ceil_div(geometry.channels, depth)
        for channels in range(1, min(most, depth) + 1):
            multiplying = 1.15 * _POINTS * ceil_div(depth, channels) * step_cycles(channels, vectors)
            transforming = 40 * depth / target.width + 24 * vectors
            finishing = 200 * depth * vectors / geometry.batch
            options.append((tasks * (squares * (multiplying + transforming) + finishing), channels, vectors))
    return min(options)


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
