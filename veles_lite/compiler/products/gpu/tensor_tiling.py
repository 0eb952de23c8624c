"""How a matrix product is cut into work-groups on tensor cores. See cuda/gpu/tensor_tiles.cuh.

The model is fitted to timings of an H100. As in tiling.py, it never asks how many cores the device has.
"""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from veles_lite.compiler.products.gpu.tiling import Product, Side
from veles_lite.kernels.launch import ceil_div, round_up

_CORES, _SCHEDULERS, _WARP = 132, 4, 32
_REGISTERS_PER_CORE, _SHARED_BYTES_PER_CORE = 65536, 228 * 1024
_CHUNK_BYTES = 16
_MOST_PART_FLOATS = 2**24
_MOST_RIVALS = 12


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

    @property
    def warps(self) -> int:
        return self.warps_down * self.warps_across

    @property
    def group_size(self) -> int:
        return self.warps * _WARP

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

    @property
    def sides(self) -> list[tuple[Side, int]]:
        """Each with the block's rows or columns."""
        return [*zip((self.product.left, self.product.right), self.block, strict=True)]

    def is_copied(self, side: Side) -> bool:
        """Whether it lies in chunks that cp.async can copy as they are."""
        return not side.pooled and side.contiguous % (8 if side.narrow else 4) == 0

    def stage_bytes(self, side: Side, outer: int) -> int:
        are_floats = self.pack == 1 or (self.is_copied(side) and not side.narrow)
        return outer * self.slice * (4 if are_floats else 2)

    def turns(self, side: Side, outer: int) -> int:
        """How many chunks of a slice a work-item fetches."""
        return ceil_div(self.stage_bytes(side, outer) // _CHUNK_BYTES, self.group_size)

    @property
    def local_bytes(self) -> int:
        slices = sum(
            self.stage_bytes(side, outer) * (self.stages if self.is_copied(side) else 2) for side, outer in self.sides
        )
        rows, columns = self.block
        return max(slices, 4 * rows * (round_up(columns, 32) + (16 if self.tile_columns == 16 else 8)))

    @property
    def registers(self) -> int:
        fetching = 0
        for side, outer in self.sides:
            addresses = 1 + side.cost // 9
            gathered = 4 * self.pack * (1 + side.pooled) + addresses * 4 * self.pack // side.run(outer) // 2
            fetching += self.turns(side, outer) * (addresses if self.is_copied(side) else gathered)
        return self.tile_rows * self.tile_columns // _WARP + (self.tile_rows + self.tile_columns) // 2 + fetching + 32

    @property
    def resident(self) -> int:
        """How many of its groups fit on a core."""
        by_registers = _REGISTERS_PER_CORE // (round_up(self.registers, 8) * self.group_size)
        return min(by_registers, _SHARED_BYTES_PER_CORE // (self.local_bytes + 1024), 32 // self.warps)

    def cycles(self) -> float:
        product, steps = self.product, self.slice // (8 * self.pack)
        slices = ceil_div(min(self.split_k, product.k_size), self.slice)
        multiplies = steps * self.tile_rows * self.tile_columns / 128
        words = steps * (self.tile_rows + self.tile_columns) / 4
        fetching = sum(
            self.turns(side, outer) * side.cost * (0.5 if self.is_copied(side) else 4 * self.pack / side.run(outer))
            for side, outer in self.sides
        )
        issued = multiplies + words * (0.25 + 2 * (self.pack == 1)) + fetching + 20
        per_slice = max(6.5 * multiplies, 1.3 * issued, 4 * words)
        per_core = ceil_div(self.groups, _CORES)
        ends = self.tile_rows * self.tile_columns / 4 + 100
        busy = (slices * per_slice + ends) * max(1, per_core * self.warps / _SCHEDULERS)
        ahead = self.stages - 1 if all(self.is_copied(side) for side, _ in self.sides) else 1
        waiting = (slices * max(700 / ahead, per_slice) + 1500 + ends) * ceil_div(per_core, self.resident)
        traffic = per_core * slices * sum(self.stage_bytes(*side) for side in self.sides) / 30
        parts = self.splits * product.problems * product.rows * product.columns
        finishing = 0 if self.splits == 1 else 4000 + parts / 200
        return max(busy, waiting, traffic) + (busy + waiting + traffic) / 8 + finishing

    def constants(self) -> dict[str, object]:
        constants = self.product.constants() | {"SPLITS": self.splits, "ON_TENSOR_CORES": True}
        for name in ("pack", "warps_down", "warps_across", "tile_rows", "tile_columns", "slice", "stages", "split_k"):
            constants[name.upper()] = getattr(self, name)
        for name, (side, outer) in zip(("LEFT", "RIGHT"), self.sides, strict=True):
            constants |= {f"{name}_RUN": side.run(outer), f"{name}_COPIED": self.is_copied(side)}
        return constants | {"RESIDENT": min(self.resident, max(1, 16 // self.warps))}


@functools.lru_cache(maxsize=256)
def tensor_tilings(product: Product, pack: int, group_limit: int, local_memory: int) -> list[TensorTiling]:
    """The best one, and then rivals that sum in its order. There are none for a product that would gain nothing."""
    options = [
        tiling
        for tiling in _options(product, pack)
        if tiling.local_bytes <= local_memory and tiling.group_size <= group_limit
    ]
    if not options:
        return []
    best = min((split for tiling in options for split in _splits(tiling)), key=TensorTiling.cycles)
    ranked = sorted((replace(tiling, split_k=best.split_k) for tiling in options), key=TensorTiling.cycles)
    unlike = {(tiling.block, tiling.warps): tiling for tiling in reversed(ranked)}
    return [*dict.fromkeys([best, *sorted(unlike.values(), key=TensorTiling.cycles)])][:_MOST_RIVALS]


def _options(product: Product, pack: int) -> Iterator[TensorTiling]:
    sizes, counts = (16, 32, 64), (1, 2, 4, 8)
    for down, across, tall, wide in itertools.product(counts, counts, sizes, sizes):
        rows, columns = down * tall, across * wide
        if not (2 <= down * across <= 8 and product.window <= rows <= 256 and columns <= 256):
            continue
        if rows >= 2 * max(32, product.rows) or columns >= 2 * max(16, product.columns):
            continue
        for words, stages in itertools.product((16, 32), (3, 4)):
            whole = round_up(product.k_size, 32 * pack)
            tiling = TensorTiling(product, pack, down, across, tall, wide, words * pack, stages, whole)
            if (
                tiling.registers <= 250
                and tiling.resident
                and (stages == 3 or any(tiling.is_copied(side) for side, _ in tiling.sides))
            ):
                yield tiling


def _splits(whole: TensorTiling) -> Iterator[TensorTiling]:
    yield whole
    product, unit = whole.product, 32 * whole.pack
    most = min(product.k_size // unit, _MOST_PART_FLOATS // (product.problems * product.rows * product.columns))
    for count in sorted({min(most, waves * _CORES // whole.groups) for waves in (1, 2, 3, 4)}):
        if count > 1:
            yield replace(whole, split_k=round_up(ceil_div(product.k_size, count), unit))
