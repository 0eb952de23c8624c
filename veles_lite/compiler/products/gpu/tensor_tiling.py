"""How a matrix product is cut into work-groups on tensor cores, by a model of an H100. See cuda/gpu/tensor_tiles.cuh.

As in tiling.py, the cut of K decides the order of the sums, so the model never asks how many cores the device has.
"""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from veles_lite.compiler.large_gpu import REGISTERS_PER_CORE, SCHEDULERS, WARP
from veles_lite.compiler.products.gpu.tiling import Product, Side
from veles_lite.kernels.launch import ceil_div, round_up

_CORES, _SHARED_BYTES_PER_CORE = 132, 228 * 1024
_MOST_REGISTERS, _MOST_PART_FLOATS, _MOST_RIVALS = 250, 2**24, 12
_LEAST_K = 16
# The words of K in the deepest slice. Splits are multiples of it, so that rivals can share them.
_DEEPEST = 32

# In cycles.
_MULTIPLY = 6.2
_INSTRUCTION = 1.25
_LONE_INSTRUCTION = 2.2  # of a warp that has its scheduler to itself
_BARRIER = 80
_LATENCY = 700
_START = 1500
_FINISHING = 4000
# In bytes a cycle.
_FROM_SHARED = 128
_TO_ONE_CORE = 45
_TO_ALL_CORES = 3000
_OVERLAP_LOSS = 0.15


@dataclass(frozen=True)
class Slices:
    """How one operand's slices reach a work-group. See cuda/gpu/tensor_slices.cuh."""

    side: Side
    pack: int
    of_block: int
    of_warp: int
    """Its rows or columns."""
    depth: int
    group_size: int

    @functools.cached_property
    def is_copied(self) -> bool:
        """Whether it lies in chunks of 16 bytes that cp.async can copy as they are."""
        return not self.side.pooled and self.side.contiguous % (8 if self.side.narrow else 4) == 0

    @functools.cached_property
    def entry_bytes(self) -> int:
        """In shared memory."""
        return 4 if self.pack == 1 or (self.is_copied and not self.side.narrow) else 2

    @functools.cached_property
    def stage_bytes(self) -> int:
        return self.of_block * self.depth * self.entry_bytes

    @functools.cached_property
    def global_bytes(self) -> int:
        return self.of_block * self.depth * ((2 if self.side.narrow else 4) + 4 * self.side.pooled)

    @functools.cached_property
    def fragment_bytes(self) -> int:
        return self.of_warp * self.depth * self.entry_bytes

    @functools.cached_property
    def run(self) -> int:
        return self.side.run(self.of_block)

    @functools.cached_property
    def loads(self) -> int:
        """From global memory, for each work-item."""
        chunks = ceil_div(self.stage_bytes // 16, self.group_size)
        return chunks if self.is_copied else chunks * 4 * self.pack // self.run

    @functools.cached_property
    def instructions(self) -> float:
        """For each warp."""
        fragments, words = self.fragment_bytes / (16 * WARP), self.of_warp * self.depth / (self.pack * WARP)
        if not self.is_copied:
            return fragments + self.loads * (self.side.cost + 2 + 3 * self.run)
        rounding = 0 if self.side.narrow else 2 if self.pack == 1 else 1.5
        return fragments + rounding * words + self.loads * (3 + self.side.cost / 2)

    @functools.cached_property
    def registers(self) -> int:
        addresses = 1 + self.side.cost // 9
        in_flight = 0 if self.is_copied else self.run * (1 + self.side.pooled) + 1
        return self.of_warp // 2 + self.loads * (addresses + in_flight)


# Many tilings share a side, and so its figures.
_slices = functools.lru_cache(maxsize=1024)(Slices)


@dataclass(frozen=True)
class TensorTiling:
    product: Product
    pack: int
    """The entries that a word holds: 1 of TF32, or 2 of bfloat16."""
    warps_down: int
    warps_across: int
    tile_rows: int
    tile_columns: int
    slice: int
    stages: int
    split_k: int
    left_in_l1: bool = False
    """Whether the left side's copies stay in the L1 cache, where a convolution's next tap finds most of them."""

    @property
    def warps(self) -> int:
        return self.warps_down * self.warps_across

    @property
    def group_size(self) -> int:
        return self.warps * WARP

    @property
    def block(self) -> tuple[int, int]:
        return self.warps_down * self.tile_rows, self.warps_across * self.tile_columns

    @property
    def splits(self) -> int:
        return ceil_div(self.product.k_size, self.split_k)

    @property
    def groups(self) -> int:
        product, (rows, columns) = self.product, self.block
        down = ceil_div(product.rows // product.window, rows // product.window)
        return self.splits * product.problems * down * ceil_div(product.columns, columns)

    @functools.cached_property
    def sides(self) -> tuple[Slices, Slices]:
        product, (rows, columns) = self.product, self.block
        return (
            _slices(product.left, self.pack, rows, self.tile_rows, self.slice, self.group_size),
            _slices(product.right, self.pack, columns, self.tile_columns, self.slice, self.group_size),
        )

    @property
    def local_bytes(self) -> int:
        slices = sum(side.stage_bytes * (self.stages if side.is_copied else 2) for side in self.sides)
        rows, columns = self.block
        return max(slices, 4 * rows * (round_up(columns, 32) + (16 if self.tile_columns == 16 else 8)))

    @property
    def registers(self) -> int:
        return self.tile_rows * self.tile_columns // WARP + sum(side.registers for side in self.sides) + 28

    @property
    def resident(self) -> int:
        """How many of its groups fit on a core."""
        by_registers = REGISTERS_PER_CORE // (round_up(self.registers, 8) * self.group_size)
        return min(by_registers, _SHARED_BYTES_PER_CORE // (self.local_bytes + 1024), 32 // self.warps)

    def cycles(self) -> float:
        product, sides, sums = self.product, self.sides, self.tile_rows * self.tile_columns
        slices, per_core = ceil_div(min(self.split_k, product.k_size), self.slice), ceil_div(self.groups, _CORES)
        multiplies = sums * self.slice / (16 * 8 * 8 * self.pack)
        instructions, at_the_end = multiplies + sum(side.instructions for side in sides) + 15, sums / 4 + 150

        issuing = slices * max(_MULTIPLY * multiplies, _INSTRUCTION * instructions) + _INSTRUCTION * at_the_end
        shared_bytes = sum(side.stage_bytes + self.warps * side.fragment_bytes for side in sides)
        busy = per_core * max(issuing * self.warps / SCHEDULERS, slices * shared_bytes / _FROM_SHARED)

        ahead = self.stages - 1 if all(side.is_copied for side in sides) else 1
        alone = max(_MULTIPLY * multiplies, _LONE_INSTRUCTION * instructions, _LATENCY / ahead) + _BARRIER
        waiting = (_START + slices * alone + _LONE_INSTRUCTION * at_the_end) * ceil_div(per_core, max(1, self.resident))

        left, right = (side.global_bytes for side in sides)
        moved = slices * (left / (2 if self.left_in_l1 else 1) + right) + 4 * self.warps * sums
        traffic = moved * max(per_core / _TO_ONE_CORE, self.groups / _TO_ALL_CORES)

        parts = self.splits * product.problems * product.rows * product.columns
        finishing = 0 if self.splits == 1 else _FINISHING + 8 * parts / _TO_ALL_CORES
        return max(busy, waiting, traffic) + _OVERLAP_LOSS * (busy + waiting + traffic) + finishing

    def constants(self) -> dict[str, object]:
        constants = self.product.constants() | {"SPLITS": self.splits, "ON_TENSOR_CORES": True}
        constants |= {name.upper(): value for name, value in vars(self).items() if isinstance(value, int)}
        for name, side in zip(("LEFT", "RIGHT"), self.sides, strict=True):
            constants |= {f"{name}_RUN": side.run, f"{name}_COPIED": side.is_copied}
        # The compiler is held to so many groups on a core only where that leaves it room, since spills cost more.
        with_room = REGISTERS_PER_CORE // (round_up(self.registers + 40, 8) * self.group_size)
        return constants | {"RESIDENT": max(1, min(self.resident, with_room))}


@functools.lru_cache(maxsize=256)
def tensor_tilings(product: Product, pack: int, group_limit: int, local_memory: int) -> list[TensorTiling]:
    """The best one, and then unlike rivals that sum in its order. A product that would gain nothing has none."""
    options = [
        tiling
        for tiling in _options(product, pack)
        if tiling.local_bytes <= local_memory and tiling.group_size <= group_limit
    ]
    if not options or product.k_size < _LEAST_K:
        return []
    best = min((split for tiling in options for split in _splits(tiling)), key=TensorTiling.cycles)
    ranked = sorted((replace(tiling, split_k=best.split_k) for tiling in options), key=TensorTiling.cycles)
    unlike = {(tiling.block, tiling.warps): tiling for tiling in reversed(ranked)}
    rivals = [best, replace(best, left_in_l1=False), *sorted(unlike.values(), key=TensorTiling.cycles)]
    return [*dict.fromkeys(rivals)][:_MOST_RIVALS]


def _options(product: Product, pack: int) -> Iterator[TensorTiling]:
    counts, sizes, whole = (1, 2, 4, 8), (16, 32, 64), round_up(product.k_size, _DEEPEST * pack)
    most_rows, most_columns = min(256, max(32, 2 * product.rows - 1)), min(256, max(16, 2 * product.columns - 1))
    # With more channels, a pixel has left the cache before the next tap comes to it.
    in_l1 = product.left.overlaps and product.left.contiguous <= 64 * pack
    for down, across, tall, wide in itertools.product(counts, counts, sizes, sizes):
        if 2 <= down * across <= 8 and product.window <= down * tall <= most_rows and across * wide <= most_columns:
            for words, stages in itertools.product((_DEEPEST // 2, _DEEPEST), (3, 4)):
                tiling = TensorTiling(product, pack, down, across, tall, wide, words * pack, stages, whole)
                if tiling.registers <= _MOST_REGISTERS and tiling.resident:
                    yield replace(tiling, left_in_l1=True) if in_l1 and tiling.sides[0].is_copied else tiling


def _splits(whole: TensorTiling) -> Iterator[TensorTiling]:
    yield whole
    product, unit = whole.product, _DEEPEST * whole.pack
    most = min(product.k_size // unit, _MOST_PART_FLOATS // (product.problems * product.rows * product.columns))
    for count in sorted({min(most, waves * _CORES // whole.groups) for waves in (1, 2, 3, 4)}):
        if count > 1:
            yield replace(whole, split_k=round_up(ceil_div(product.k_size, count), unit))
