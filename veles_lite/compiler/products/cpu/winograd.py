"""Plans ocl/cpu/winograd.cl and winograd_gradient.cl."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from veles_lite.array import Array
from veles_lite.compiler.products.cpu.tasks import correlation_launch, gradient_launches, gradient_parts, least_batch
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
from veles_lite.compiler.products.operands import Epilogue, Images
from veles_lite.compiler.products.packing import Packing
from veles_lite.devices.device import Target
from veles_lite.kernels.free_sizes import is_free
from veles_lite.kernels.launch import Launch, PackLaunch, ceil_div, round_up, spread

SIDES = {3: (2, 4), 5: (2,)}
"""Of the squares, for each size of kernel. Larger ones would round too coarsely."""
# With fewer squares to a chunk, weights or sums come from the next cache more slowly than they are used.
_LEAST_CHUNK = 24
# A gradient's chunk shares the second-level cache with the sums of all points.
_GRADIENT_CHUNK = 16
_PIXELS_PER_TASK, _MOST_CHANNELS = 512, 64
# Where a work-item transforms the weights itself: the channels of a slice, and the squares that it does so for at once.
_SLICE, _UNPACKED_CHUNK = 32, 48
_MOST_UNPACKED_CHUNKS = 6
# Each shard transforms the other operand again, which costs about as much as so many filters or channels.
_TRANSFORMING = 16
# Small batches are planned for as this one, and so share its kernel.
# From so many squares on, the last tile's waste doesn't count.
_USUAL_BATCH, _MANY_SQUARES = 8, 128
_CYCLES_TO_FETCH = 0.7
"""For a float from main memory."""
_LOW_TILE, _NEAR = 5, 1.06


class _Squares(NamedTuple):
    """A correlation's target, cut into squares of `side` pixels."""

    geometry: Correlation
    side: int
    extent: tuple[int, int]
    """The rows and columns to cover: a pool may leave the last ones over."""

    @property
    def points(self) -> int:
        return (self.side + self.geometry.y.kernel - 1) ** 2

    @property
    def grid(self) -> tuple[int, int]:
        return ceil_div(self.extent[0], self.side), ceil_div(self.extent[1], self.side)

    @property
    def total(self) -> int:
        return self.geometry.batch * math.prod(self.grid)

    @property
    def transform_cycles(self) -> float:
        """For one vector of one square, in either direction."""
        return self.points * (3 if self.points == 16 else 5)

    def constants(self) -> dict[str, int]:
        down, across = self.grid
        return {"SIDE": self.side, "TAPS": self.geometry.y.kernel, "SQUARES_DOWN": down, "SQUARES_ACROSS": across}


def correlation_cycles(target: Target, geometry: Correlation, source: Images, epilogue: Epilogue) -> float:
    return min((_tile(target, squares)[0] for squares in _cuts(geometry, epilogue)), default=math.inf)


def correlate(
    target: Target, geometry: Correlation, source: Images, weights: Array, epilogue: Epilogue
) -> Iterator[Launch]:
    best_tile = partial(_tile_for_any_batch if is_free(geometry.batch, target.free) else _tile, target)
    squares = min(_cuts(geometry, epilogue), key=best_tile)
    (_, tile, vectors), points = best_tile(squares), squares.points
    packing = Packing.of(geometry, "yxcf", vectors * target.width)
    constants = squares.constants() | {"LANES": packing.lanes, "BLOCKS": packing.blocks}
    piece = round_up(geometry.channels, target.width)
    # Weights that outgrow the cache are fetched anew for each chunk, so then a chunk is as many tiles as stay in it.
    streaming = packing.size // geometry.taps * points > L2_FLOATS
    if _is_packed(target, squares) or (weights.is_constant and squares.total > _UNPACKED_CHUNK):
        plain, weights = weights, Array.temporary([packing.size // geometry.taps * points], target.dtype)
        grid = spread(target, weights.size // target.width)
        own = packing.constants(target) | {"SIDE": squares.side, "TAPS": geometry.y.kernel}
        yield PackLaunch("cpu/winograd_weights.cl", grid=grid, reads=[plain], writes=[weights], constants=own)
        fitting = max(_LEAST_CHUNK, L2_FLOATS // (points * (piece + target.width + packing.lanes))) if streaming else 1
        chunk, transformed = round_up(fitting, tile), 0
        constants |= {"PACKED": True, "STREAMING": streaming}
    else:
        piece, chunk = min(piece, _SLICE), even_bands(squares.total, _UNPACKED_CHUNK, tile)
        transformed = piece * packing.lanes + target.width
        constants |= packing.constants(target) | packing.slice_constants(piece) | {"PACKED": False, "STREAMING": False}
    inputs = ceil_div(geometry.channels, piece) * (chunk * (piece + target.width) + target.width)
    epilogue.cut_into(ceil_div(squares.total, tile))
    fewest = least_batch(target, geometry) * math.prod(squares.grid)
    per_core = max(1, fewest * geometry.groups * packing.blocks // (target.cores * tile)) * tile
    chunks = ceil_div(fewest, min(chunk, per_core))
    transforming = _TRANSFORMING / (packing.blocks * packing.lanes)
    shards = best_shards(target, chunks * geometry.groups, divisors(packing.blocks), transforming)
    yield correlation_launch(
        "cpu/winograd.cl", target, geometry, source, weights, epilogue, pieces=chunks, shards=shards,
        run=ceil_div(_PIXELS_PER_TASK, chunk * squares.side**2),
        scratch=points * (inputs + chunk * packing.lanes + target.width + transformed + piece),
        TILE_SQUARES=tile, TILE_VECTORS=vectors, CHUNK=chunk, SLICE=piece, **constants,
    )  # fmt: skip


def gradient_cycles(target: Target, geometry: Correlation, source: Images, delta: Images) -> float:
    return min((_gradient_tile(target, squares)[0] for squares in _cuts(geometry)), default=math.inf)


def weight_gradient(
    target: Target, geometry: Correlation, source: Images, delta: Images, gradient: Array
) -> Iterator[Launch]:
    squares = min(_cuts(geometry), key=lambda squares: _gradient_tile(target, squares))
    (_, channels, vectors), points = _gradient_tile(target, squares), squares.points
    packing = Packing.of(geometry, "yxcf", vectors * target.width)
    piece, lanes, blocks = _slice(target, geometry), packing.lanes, geometry.groups * packing.blocks
    slices = ceil_div(geometry.channels, piece)
    # A square takes about half the time that its pixels would.
    parts = gradient_parts(geometry, math.prod(squares.grid), squares.side**2 // 2, blocks * slices)
    per_part = ceil_div(squares.total, parts)
    chunk = _GRADIENT_CHUNK if per_part >= _MANY_SQUARES else even_bands(per_part, _LEAST_CHUNK)
    # Only now may the cores have a say: thinner slices leave the parts and the chunks, and so the sums, as they are.
    shards = best_shards(target, parts * blocks * slices, divisors(piece // target.width), _TRANSFORMING / piece)
    if shards > 1:
        piece //= shards
        channels = even_bands(piece, channels)
    per_point = round_up(piece, channels) * lanes + chunk * (piece + lanes) + 32 + 3 * target.width + max(piece, lanes)
    constants = squares.constants() | {"LANES": lanes, "BLOCKS": packing.blocks, "PLAIN": parts == 1}
    if parts == 1:
        constants |= packing.constants(target) | packing.slice_constants(piece)
    yield from gradient_launches(
        "cpu/winograd_gradient.cl", target, geometry, source, delta, gradient, packing=packing, parts=parts,
        tasks_per_part=blocks * ceil_div(geometry.channels, piece), scratch=points * per_point, plain=parts == 1,
        TILE_CHANNELS=channels, TILE_VECTORS=vectors, SLICE=piece, CHUNK=chunk, **constants,
    )  # fmt: skip


def _cuts(geometry: Correlation, epilogue: Epilogue | None = None) -> list[_Squares]:
    """Under a pool, a square is one window at most: rounding would break the ties of a flat window in a larger one."""
    y, x, window = geometry.y, geometry.x, epilogue.window if epilogue else (1, 1)
    if y.kernel != x.kernel or any((axis.stride, axis.up, axis.dilation) != (1, 1, 1) for axis in (y, x)):
        return []
    sides = (side for side in SIDES.get(y.kernel, ()) if window == (1, 1) or side == max(window) == 2)
    rows, columns = epilogue.pool.target if epilogue and epilogue.pool else geometry.target
    return [_Squares(geometry, side, (rows * window[0], columns * window[1])) for side in sides]


def _is_packed(target: Target, squares: _Squares) -> bool:
    """Whether a launch of its own transforms the weights: if the cache holds them, or many chunks use them."""
    is_small = squares.points * squares.geometry.channels * squares.geometry.filters <= 2 * L2_FLOATS
    return is_small or bool(target.free) or squares.total > _MOST_UNPACKED_CHUNKS * _UNPACKED_CHUNK


def _slice(target: Target, geometry: Correlation) -> int:
    return even_bands(geometry.channels, _MOST_CHANNELS, target.width)


def _gradient_tile(target: Target, squares: _Squares) -> tuple[float, int, int]:
    """Cycles for one sample and group, and the channels and vectors of the tile that needs fewest."""
    geometry, piece, options = squares.geometry, _slice(target, squares.geometry), []
    for vectors, most in register_tiles(target, geometry.filters):
        blocks, slices = ceil_div(geometry.filters, vectors * target.width), ceil_div(geometry.channels, piece)
        for channels in range(1, min(most, piece) + 1):
            step = blocks_cycles(target, geometry.filters, channels, vectors)
            multiplying = 1.15 * squares.points * ceil_div(piece, channels) * step
            transforming = blocks * squares.transform_cycles * (piece / target.width + 0.7 * vectors)
            finishing = 5 * blocks * squares.points * piece * vectors
            cycles = slices * (squares.total * (multiplying + transforming) + finishing)
            options.append((cycles / geometry.batch, channels, vectors))
    return min(options)


def _tile(target: Target, squares: _Squares) -> tuple[float, int, int]:
    """Cycles for one sample and group, and the squares and vectors of the tile that needs fewest."""
    if is_free(squares.geometry.batch, target.free) or 1 < squares.geometry.batch < _USUAL_BATCH:
        squares = squares._replace(geometry=replace(squares.geometry, batch=_USUAL_BATCH))
    geometry, options = squares.geometry, []
    weights = geometry.channels * ceil_div(geometry.filters, target.width)
    cached = squares.points * weights * target.width <= L2_FLOATS
    packing = (squares.points - geometry.taps) * weights * (10 if cached else 60)
    if not _is_packed(target, squares):
        packing = ceil_div(squares.total, _UNPACKED_CHUNK) * weights * 5 * squares.points
    for vectors, most in register_tiles(target, geometry.filters):
        for tile in range(1, min(most, squares.total) + 1):
            tiles = squares.total / tile if squares.total >= _MANY_SQUARES else ceil_div(squares.total, tile)
            cycles = tiles * _tile_cycles(target, squares, tile, vectors) + packing
            options.append((cycles / geometry.batch, tile, vectors))
    return min(options)


def _tile_for_any_batch(target: Target, squares: _Squares) -> tuple[float, int, int]:
    """As `_tile`, for weights that were packed beforehand: the cycles of a lone sample, plus those of one in bulk."""
    geometry, own = squares.geometry, math.prod(squares.grid)
    weights = squares.points * geometry.channels * ceil_div(geometry.filters, target.width)
    fetching = weights * target.width * _CYCLES_TO_FETCH if weights * target.width > L2_FLOATS else 0
    options = []
    for vectors, most in register_tiles(target, geometry.filters):
        for tile in range(1, most + 1):
            # A low tile waits for weights that have outgrown the first-level cache.
            waits = tile < _LOW_TILE and geometry.channels * vectors * target.width > L1_FLOATS
            cycles = _tile_cycles(target, squares, tile, vectors) * (_LOW_TILE / tile if waits else 1)
            # For a lone sample, cores share out the blocks of filters, and an odd number leaves one of two idle.
            blocks = ceil_div(geometry.filters, vectors * target.width)
            idle = blocks % 2 / blocks if own <= _LEAST_CHUNK else 0
            alone = math.hypot(ceil_div(own, tile) * cycles, fetching) * (1 + idle)
            options.append((own / tile * cycles, alone, tile, vectors))
    fastest = min(options)[0]
    return min((bulk + alone, tile, vectors) for bulk, alone, tile, vectors in options if bulk <= _NEAR * fastest)


def _tile_cycles(target: Target, squares: _Squares, tile: int, vectors: int) -> float:
    """For so many squares and all filters."""
    channels, blocks = squares.geometry.channels, ceil_div(squares.geometry.filters, vectors * target.width)
    all_vectors = ceil_div(squares.geometry.filters, target.width)
    step = blocks_cycles(target, squares.geometry.filters, tile, vectors)
    multiplying = squares.points * (channels * step + 1.5 * tile * all_vectors + 10 * blocks)
    return multiplying + tile * squares.transform_cycles * (ceil_div(channels, target.width) + all_vectors)
