"""How a GPU's work-groups share attention, by a rough model of a large GPU. See ocl/attention/gpu/tiles.cl.

As for products, the model never asks how many cores the device has, since its choice decides the order of sums.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from veles_lite.compiler.large_gpu import CORES, LATENCY_CYCLES, LAUNCH_CYCLES, REGISTERS_PER_CORE, SCHEDULERS, WARP
from veles_lite.devices.device import Target
from veles_lite.kernels.launch import ceil_div, round_up

Kernel = Literal["forward", "queries", "keys"]
_LOCAL_BYTES_PER_CORE = 227 * 1024
_MOST_SPLITS, _MOST_RIVALS = 64, 8


@dataclass(frozen=True)
class Problem:
    kernel: Kernel
    heads: int
    """Of all samples."""
    rows: int
    """The keys in the kernel for their gradient, and else the queries."""
    others: int
    head_dim: int
    value_dim: int
    causal: bool = False
    alters_scores: bool = False
    """Whether it has a mask or dropout."""
    itemsize: int = 4

    @property
    def dotted(self) -> list[int]:
        """The lengths of the rows that are multiplied with each other."""
        return [self.head_dim] if self.kernel == "forward" else [self.head_dim, self.value_dim]

    @property
    def summed(self) -> list[int]:
        """The lengths of the rows that are added up."""
        return {"forward": [self.value_dim], "queries": [self.head_dim], "keys": self.dotted}[self.kernel]


@dataclass(frozen=True)
class Tiling:
    problem: Problem
    group_size: int
    across: int
    """The work-items that share a row."""
    tall: int
    """The rows that a work-item has a share of."""
    block: int
    pack: int = 0
    """On tensor cores, the numbers in a word."""
    splits: int = 1
    """So many work-groups share the keys of the same queries."""

    @property
    def rows(self) -> int:
        return self.group_size // self.across * self.tall

    @property
    def groups(self) -> int:
        return self.problem.heads * ceil_div(self.problem.rows, self.rows) * self.splits

    @property
    def span(self) -> int:
        """The keys of a split."""
        return round_up(ceil_div(self.problem.others, self.splits), 32)

    @property
    def grain(self) -> int:
        return 8 * self.pack or self.across

    def padded(self, dim: int) -> int:
        return round_up(dim, self.grain)

    @property
    def local_bytes(self) -> int:
        """The size of the kernel's `Tiles`."""
        problem = self.problem

        def pitch(dim: int) -> int:
            return self.padded(dim) // (self.pack or 1) | 4

        tiles = self.rows * sum(map(pitch, problem.dotted))
        tiles += self.block * (pitch(problem.head_dim) + pitch(problem.value_dim))
        passed = 4 if self.pack else self.rows * (self.block + (self.across if self.across in (8, 16) else 4))
        exchange = 1 if self.pack else self.tall * self.group_size
        rest = {"forward": exchange, "queries": 0, "keys": passed + 3 * self.block}[problem.kernel]
        return problem.itemsize * (tiles + passed + rest)

    @property
    def sums(self) -> int:
        return self.tall * sum(map(self.padded, self.problem.summed)) // self.across

    @property
    def scores(self) -> int:
        return self.tall * self.block // self.across

    @property
    def fetched(self) -> int:
        """The numbers of a block that a work-item brings."""
        total = 0
        for dim in (self.problem.head_dim, self.problem.value_dim):
            fours = self.padded(dim) // 4
            movers = max(self.group_size // self.block, 16 if fours % 16 == 0 else 8 if fours > 4 else 4)
            total += 4 * ceil_div(self.block * movers, self.group_size) * ceil_div(fours, movers)
        return total

    @property
    def kept_numbers(self) -> int:
        """In 32 bits."""
        return (self.sums + self.scores * len(self.problem.dotted) + self.fetched) * self.problem.itemsize // 4

    @property
    def may_spill(self) -> bool:
        """The limits are those seen in NVRTC's code."""
        if not self.pack:
            return self.kept_numbers > 144
        most = 192 if self.problem.kernel != "queries" else 160 if self.sums <= 64 else 144
        if self.problem.alters_scores:
            return self.tall > 2 or self.kept_numbers > most - 32
        return self.kept_numbers > most

    def cycles(self) -> float:
        problem, warps = self.problem, self.group_size // WARP
        dotted, summed = sum(map(self.padded, problem.dotted)), sum(map(self.padded, problem.summed))
        multiplies: float = self.scores * (dotted + summed)
        if self.pack:
            multiplies /= 16 * self.pack
            loads = (self.block * (dotted + summed) + 8 * self.tall * dotted) / (64 * self.pack)
        else:
            loads = (self.tall + self.block / self.across) * dotted / 4
            for held in (self.padded(dim) // self.across for dim in problem.summed):
                loads += self.block * (self.tall / 4 + (held / 4 if held % 4 == 0 else held / 3))
        softmax = 10 * self.scores + (self.sums + 16 * self.tall) * (problem.kernel == "forward")
        instructions = 3 * multiplies / 2 if self.pack else multiplies
        instructions += loads + softmax + 2 * self.fetched + 30
        # A load from local memory takes as long as eight multiplies, though the two overlap.
        per_block = max(instructions, 8 * (loads + self.fetched / 2)) + instructions / 8

        longest = ceil_div(self.span, self.block)
        blocks = min(longest, ceil_div((problem.others + self.rows) // 2, self.block)) if problem.causal else longest
        edges = 100 + 2 * self.sums + self.rows * dotted / self.group_size
        registers = min(255, self.kept_numbers + 80)
        resident = min(REGISTERS_PER_CORE // (registers * self.group_size), _LOCAL_BYTES_PER_CORE // self.local_bytes)
        per_core = ceil_div(self.groups, CORES)
        resident = max(1, min(resident, per_core))
        # While one work-group waits at a barrier, only another can use the core.
        busy = (blocks * per_block + edges) * max(1, per_core * warps / SCHEDULERS) * (1 + 0.25 / resident)
        waves = max(longest / blocks, per_core / resident)
        waiting = (blocks * max(LATENCY_CYCLES, 1.5 * per_block + 200) + 2 * LATENCY_CYCLES + edges) * waves
        return max(busy, waiting) + (busy + waiting) / 8 + LAUNCH_CYCLES * (self.splits > 1)

    def constants(self) -> dict[str, object]:
        sizes = {"ACROSS": self.across, "TILE_VECTORS": self.tall, "BLOCK": self.block, "GRAIN": self.grain}
        return {**sizes, "PACK": self.pack or 1, "SPLITS": self.splits, "SPAN": self.span}


def local_room(target: Target) -> int:
    """In bytes. A target for doubles has halved its `local_memory`."""
    return target.local_memory * target.dtype.itemsize // 4


def tilings(problem: Problem, target: Target, pack: int = 0, splits: int | None = None) -> list[Tiling]:
    """The likeliest to be fastest, and then others that give the same bits. None at all, if no tiles fit."""
    return _tilings(problem, target.group_limit, max(local_room(target), target.dynamic_local_memory), pack, splits)


@functools.lru_cache(maxsize=256)
def _tilings(problem: Problem, group_limit: int, room: int, pack: int, splits: int | None) -> list[Tiling]:
    options = [own for own in _options(problem, pack) if own.group_size <= group_limit and own.local_bytes <= room]
    if not options:
        return []
    options = [own for own in options if not own.may_spill] or [min(options, key=lambda own: own.kept_numbers)]
    split = (replace(own, splits=count) for own in options for count in ([splits] if splits else _splits(own)))
    best, *others = sorted(split, key=Tiling.cycles)
    if problem.kernel == "forward":  # its softmax goes block by block, and its totals holder by holder
        others = [
            own for own in others if (own.block, own.across, own.splits) == (best.block, best.across, best.splits)
        ]
    unlike = {(own.group_size, own.rows): own for own in reversed([best, *others])}
    return sorted(unlike.values(), key=lambda own: (own is not best, own.cycles()))[:_MOST_RIVALS]


def _options(problem: Problem, pack: int) -> Iterator[Tiling]:
    holders, heights = ([4], [2, 4]) if pack else ([4, 8, 16, 32], [1, 2, 4, 8])
    for size, across, tall, block in itertools.product((32, 64, 128, 256), holders, heights, (8, 16, 32, 64)):
        if block >= (16 if pack else across):
            yield Tiling(problem, size, across, tall, block, pack)


def _splits(whole: Tiling) -> set[int]:
    others = whole.problem.others
    if whole.problem.kernel != "forward":
        return {1}
    counts = {max(1, min(waves * CORES // whole.groups, _MOST_SPLITS)) for waves in (0, 1, 2, 4)}
    return {ceil_div(others, replace(whole, splits=count).span) for count in counts}
