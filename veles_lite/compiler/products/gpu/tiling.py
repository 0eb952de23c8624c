"""How a matrix product is cut into work-groups, by a rough model of a large GPU. See ocl/gpu/tiles.cl.

The cut of K decides the order of the sums. So the model never asks how many cores the device has: it plans
for a large GPU, and a small one simply runs the same work-groups in more waves.
"""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from veles_lite.compiler.large_gpu import CORES, LATENCY_CYCLES, LAUNCH_CYCLES, REGISTERS_PER_CORE, SCHEDULERS, WARP
from veles_lite.kernels.launch import ceil_div, floor_power_of_two, round_up

_FLOATS_PER_CYCLE = 400
_MOST_PART_FLOATS = 2**24
_MOST_RIVALS = 18


@dataclass(frozen=True)
class Side:
    """How an operand lies in memory."""

    along_k: bool
    """Whether neighbours in memory are neighbours along K, rather than in rows or columns."""
    contiguous: int
    """How many elements lie side by side in that direction, from an address that is a multiple of as many."""
    cost: int
    """Instructions to find and load a run."""
    narrow: bool = False
    """Whether it is stored in bfloat16."""
    pooled: bool = False
    overlaps: bool = False
    """Whether it is an unfolded image whose neighbouring taps have most of their pixels in common."""

    def run(self, outer: int) -> int:
        return 4 if self.contiguous % 4 == 0 and (self.along_k or outer % 4 == 0) else 1


@dataclass(frozen=True)
class Product:
    problems: int
    rows: int
    columns: int
    k_size: int
    left: Side
    right: Side
    window: int = 1
    """So many neighbouring rows must end up in one work-item."""
    registers_each: int = 1
    """Of one number."""

    def constants(self) -> dict[str, object]:
        constants: dict[str, object] = {"PROBLEMS": self.problems, "ROWS": self.rows, "K_SIZE": self.k_size}
        for name, side in (("LEFT", self.left), ("RIGHT", self.right)):
            constants |= {f"{name}_ALONG_K": side.along_k, f"{name}_NARROW": side.narrow, f"{name}_POOLED": side.pooled}
        return constants | {"FILTERS": self.columns, "WINDOW": self.window}


@dataclass(frozen=True)
class Tiling:
    product: Product
    items_down: int
    items_across: int
    tile_rows: int
    tile_columns: int
    slice: int
    split_k: int

    @property
    def group_size(self) -> int:
        return self.items_down * self.items_across

    @property
    def block(self) -> tuple[int, int]:
        return self.items_down * self.tile_rows, self.items_across * self.tile_columns

    @property
    def splits(self) -> int:
        return ceil_div(self.product.k_size, self.split_k)

    @property
    def groups(self) -> int:
        product, (rows, columns) = self.product, self.block
        return self.splits * product.problems * ceil_div(product.rows, rows) * ceil_div(product.columns, columns)

    @property
    def local_bytes(self) -> int:
        return 2 * 4 * self.slice * sum(round_up(outer, 8) + 4 for outer in self.block)

    def fetches(self) -> list[tuple[Side, int, int]]:
        """For each side: the length of its runs, and how many of them a work-item fetches per slice."""
        sides = zip((self.product.left, self.product.right), self.block, strict=True)
        return [
            (side, side.run(outer), ceil_div(outer * self.slice // side.run(outer), self.group_size))
            for side, outer in sides
        ]

    @property
    def registers(self) -> int:
        # Each run in flight also holds on to the part of its address that doesn't change.
        each = self.product.registers_each
        in_flight = sum(turns * (each * run + max(3, side.cost // 4)) for side, run, turns in self.fetches())
        operands = self.tile_rows + self.tile_columns
        return each * (self.tile_rows * self.tile_columns + operands) + in_flight + 24

    def cycles(self) -> float:
        product, sums = self.product, self.tile_rows * self.tile_columns
        local_loads = sum(count / 4 if count % 4 == 0 else count for count in (self.tile_rows, self.tile_columns))
        fetching = sum(turns * (side.cost + 2 * run) for side, run, turns in self.fetches())
        # A load from local memory takes as long as four multiplies, though the two can overlap.
        per_slice = self.slice * max(sums + local_loads, 4 * local_loads) + fetching + 8
        slices = ceil_div(min(self.split_k, product.k_size), self.slice)
        instructions = slices * per_slice + 6 * sums + 60
        per_core, warps = ceil_div(self.groups, CORES), ceil_div(self.group_size, WARP)
        resident = max(1, min(per_core, 16, REGISTERS_PER_CORE // (self.registers * warps * WARP)))
        busy = instructions * max(1, per_core * warps / SCHEDULERS)
        waiting = (slices * max(LATENCY_CYCLES, 2 * per_slice) + LATENCY_CYCLES) * per_core / resident
        traffic = self.groups * slices * self.slice * sum(self.block) / (4 * _FLOATS_PER_CYCLE)
        parts = self.splits * product.problems * product.rows * product.columns
        finishing = 0 if self.splits == 1 else LAUNCH_CYCLES + 2 * parts / _FLOATS_PER_CYCLE
        return max(busy, waiting, traffic) + (busy + waiting + traffic) / 8 + finishing

    def constants(self) -> dict[str, object]:
        constants = self.product.constants() | {"SPLITS": self.splits, "ON_TENSOR_CORES": False}
        for name in ("items_down", "items_across", "tile_rows", "tile_columns", "slice", "split_k"):
            constants[name.upper()] = getattr(self, name)
        for name, (_, run, _) in zip(("LEFT", "RIGHT"), self.fetches(), strict=True):
            constants[f"{name}_RUN"] = run
        return constants


@functools.lru_cache(maxsize=256)
def best_tiling(product: Product, group_limit: int, local_memory: int) -> Tiling:
    options = _options(product, group_limit, local_memory)
    return min((split for tiling in options for split in _splits(tiling)), key=Tiling.cycles)


@functools.lru_cache(maxsize=256)
def candidates(best: Tiling, group_limit: int, local_memory: int) -> list[Tiling]:
    """Tilings that sum in its order, the likeliest first. Those with a new block or tile go before the others."""
    options = _options(best.product, group_limit, local_memory)
    ranked = sorted((replace(tiling, split_k=best.split_k) for tiling in options), key=Tiling.cycles)
    kinds = {(tiling.block, tiling.group_size): tiling for tiling in reversed(ranked)}
    unlike = sorted(kinds.values(), key=Tiling.cycles)[: _MOST_RIVALS * 2 // 3]
    return [*dict.fromkeys([*unlike, *ranked[:_MOST_RIVALS]])][:_MOST_RIVALS]


def _options(product: Product, group_limit: int, local_memory: int) -> list[Tiling]:
    blocks = _blocks(product, group_limit)
    options = [tiling for tiling in blocks if tiling.local_bytes <= local_memory and tiling.group_size <= group_limit]
    # 128 registers leave room for two full work-groups on a core. Tiny work-groups can't stay within that.
    most_registers = max(128, min(tiling.registers for tiling in options))
    return [tiling for tiling in options if tiling.registers <= most_registers]


def _blocks(product: Product, group_limit: int) -> Iterator[Tiling]:
    sizes = {min(size, floor_power_of_two(group_limit)) for size in (64, 128, 256)}
    heights = [product.window * count for count in (1, 2, 4, 8) if count == 1 or product.window * count <= 8]
    slices = [piece for piece in (4, 8, 12, 16, 32) if piece < product.k_size + 4]
    for size, across, tall, wide in itertools.product(sorted(sizes), (1, 2, 4, 8, 16, 32), heights, (1, 2, 4, 8)):
        # Fewer than 8 work-items across would waste most of each 32-byte store.
        if (
            min(8, size, floor_power_of_two(product.columns)) <= across <= size
            and wide * across < 2 * product.columns + 8
        ):
            for piece in slices:
                yield Tiling(product, size // across, across, tall, wide, piece, round_up(product.k_size, piece))


def _splits(whole: Tiling) -> Iterator[Tiling]:
    yield whole
    product = whole.product
    most = min(
        product.k_size // (2 * whole.slice), _MOST_PART_FLOATS // (product.problems * product.rows * product.columns)
    )
    for count in sorted({min(most, waves * CORES // whole.groups) for waves in (1, 2, 4)}):
        if count > 1:
            yield replace(whole, split_k=round_up(ceil_div(product.k_size, count), whole.slice))
