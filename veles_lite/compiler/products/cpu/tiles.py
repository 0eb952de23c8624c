"""A rough model of a CPU core, by which tiles are chosen and work is shared out."""

from collections.abc import Iterable, Iterator

from veles_lite.compiler.products.operands import Words
from veles_lite.devices.device import Target
from veles_lite.kernels.launch import ceil_div, round_up
from veles_lite.ops.window import Axis

L1_FLOATS = 8192
"""What a work-item may keep hot: 32 KiB, the smallest first-level cache in common use."""
L2_FLOATS = 2**17
"""512 KiB, a common second-level cache. Larger weights are streamed."""


def registers(target: Target) -> int:
    """How many vectors they hold. AVX-512 has 32 registers of 64 bytes, NEON 32 of 16 bytes, and the others 16."""
    return 32 if target.width * target.dtype.itemsize == (16 if target.has_neon else 64) else 16


def register_tiles(target: Target, filters: int, words: Words = Words.FLOATS) -> Iterator[tuple[int, int]]:
    """Each tile that fits the registers: its vectors of filters, and the most values to multiply them by."""
    widening = words in (Words.UINT8, Words.INT8) and words.name.lower() not in target.dot_types
    for vectors in range(1, min(4, ceil_div(filters, target.width)) + 1):
        free = registers(target) - 1 - vectors - widening * (3 + vectors) - 2 * (words is Words.SMALL_PAIRS)
        if target.has_neon and not widening:  # which loads values two steps ahead, each into a register of its own
            yield vectors, (free - 1) // (vectors + 1)
        else:
            yield vectors, free // vectors


def step_cycles(values: int, vectors: int) -> float:
    """One step of a tile: two multiplies or two loads a cycle, and four cycles before a sum can be used again."""
    loads = values + vectors
    return max(values * vectors / 2, loads / 2, 4) + loads / 16 + 0.5


def blocks_cycles(target: Target, filters: int, values: int, vectors: int) -> float:
    """One step of a tile in each block of the filters. The last multiplies only the vectors that it has."""
    blocks, rest = divmod(ceil_div(filters, target.width), vectors)
    # With a load for each multiply, the loads never keep up.
    crowding = 1.15 if vectors == 1 < blocks else 1
    return crowding * blocks * step_cycles(values, vectors) + (step_cycles(values, rest) if rest else 0)


def best_shards(target: Target, tasks: int, options: Iterable[int], repeated: float) -> int:
    """Into how many shards to cut each task, if there are too few for the cores. Cutting must change no sum.

    `repeated` is the work that each shard does anew, such as staging, as a part of the work that they share.
    """
    return min(options, key=lambda shards: (ceil_div(tasks * shards, target.cores) * (1 / shards + repeated), shards))


def divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def even_bands(rows: int, most: int, multiple: int = 1) -> int:
    """A band height near `most`, which is a multiple and cuts the rows evenly."""
    bands = ceil_div(rows, round_up(max(1, most), multiple))
    return round_up(ceil_div(rows, bands), multiple)


def shift_of(axis: Axis) -> int:
    """Padding beyond the axis's own, which makes the staged copy begin on a source cell."""
    return round_up(axis.before, axis.up) - axis.before
