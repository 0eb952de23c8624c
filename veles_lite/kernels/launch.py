"""The description of one kernel launch, for any backend."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from veles_lite.array import Array, Values
from veles_lite.devices.device import Target
from veles_lite.kernels.number_types import FLOAT32, DType

Constants = Mapping[str, object]


@dataclass(frozen=True)
class Grid:
    """So many work-groups of so many work-items."""

    groups: int
    group_size: int = 1


@dataclass(frozen=True)
class Include:
    """A file with constants of its own. It comes before the launch's constants, so their names can't clash."""

    file: str | Path
    constants: tuple[tuple[str, object], ...] = ()
    dtype: DType = FLOAT32
    """As for a `Launch`."""


@dataclass(frozen=True)
class Launch:
    """The kernel's arguments are `reads`, `updates` and `writes`, in that order, and then the scratch memory.

    None among them is a null pointer. Numbers reach the kernel as `constants`, which it is compiled with.
    """

    file: str | Path
    kernel: str | None = None
    """The function's name, if not the file's stem."""
    _: KW_ONLY
    grid: int | Grid
    """A number asks for at least so many work-items."""
    reads: Sequence[Array | None] = ()
    updates: Sequence[Array | None] = ()
    writes: Sequence[Array | None] = ()
    """Arrays whose old values the kernel neither reads nor leaves."""
    dtype: DTypeLike | None = None
    """The type that `float` and `vec` stand for in its files, if not float32. A vector then has as many lanes as
    `target.for_type(dtype)` says."""
    scratch: int = 0
    """Floats of working memory that last for this launch."""
    dynamic_local_bytes: int = 0
    """On CUDA: the size of the kernel's DYNAMIC_LOCAL_BYTES(name), up to the target's `dynamic_local_memory`."""
    constants: Constants = field(default_factory=dict)
    includes: Sequence[str | Path | Include] = ()
    """Files to put before the kernel's own."""
    sizes: Mapping[str, int] = field(default_factory=dict)
    """Constants that the cpu device passes at run time, so that other values share the machine code. They can't
    stand in an #if, or give an array's length."""

    @property
    def name(self) -> str:
        return self.kernel or Path(self.file).stem

    @property
    def arrays(self) -> list[Array | None]:
        return [*self.reads, *self.updates, *self.writes]

    @property
    def argument_count(self) -> int:
        return len(self.arrays) + bool(self.scratch)

    @property
    def number_type(self) -> DType:
        return FLOAT32 if self.dtype is None else np.dtype(self.dtype)

    @property
    def scratch_bytes(self) -> int:
        return self.scratch * self.number_type.itemsize

    def redirected(self, arrays: Mapping[Array, Array]) -> "Launch":
        """With other arrays in the place of these."""
        reads, updates, writes = (
            [array and arrays.get(array, array) for array in own] for own in (self.reads, self.updates, self.writes)
        )
        return replace(self, reads=reads, updates=updates, writes=writes)

    def grid_on(self, target: Target) -> Grid:
        if isinstance(self.grid, Grid):
            return self.grid
        size = group_size(target, self.grid)
        return Grid(max(1, ceil_div(self.grid, size)), size)


class PackLaunch(Launch):
    """It lays weights out anew, in a temporary array that only the next launch reads."""


class Counter(Array):
    """It starts at zero, and only the work-items of one launch see it."""


Samples = Mapping[Array, Callable[[], Values]]


@dataclass(frozen=True, kw_only=True)
class Choice(Launch):
    """A plain launch, whose place one of its `variants` may take. See tuning.py."""

    variants: Sequence[Launch]
    """They have its arrays. The first is the likeliest to be fastest, and all give the same bits as that one."""
    cycles: float
    """A rough guess at its time."""
    samples: Samples
    """For a trial: the values of those arrays that can't hold just any."""
    tolerance: float | None = None
    """If the variants are unproven, how far they may differ from the plain launch, as a part of its largest result."""

    @classmethod
    def of(
        cls, plain: Launch, variants: Sequence[Launch], cycles: float, samples: Samples, tolerance: float | None = None
    ) -> "Choice":
        return cls(**vars(plain), variants=variants, cycles=cycles, samples=samples, tolerance=tolerance)


def ceil_div(count: int, step: int) -> int:
    return -(-count // step)


def round_up(count: int, step: int) -> int:
    return ceil_div(count, step) * step


def floor_power_of_two(count: int) -> int:
    return 1 << (max(1, int(count)).bit_length() - 1)


def group_size(target: Target, items: int) -> int:
    """A power of two that the target allows, and that so many work-items nearly fill."""
    return floor_power_of_two(min(256, target.group_limit, 2 * items - 1))


def spread(target: Target, count: int, least: int = 64) -> int | Grid:
    """The grid for a kernel whose body is FOR_EACH(index, count): on a CPU, a few long stretches per core.

    A stretch is worth its launch from `least` steps on.
    """
    if target.shapes == "gpu":
        return count
    return _stretches(target, count // least)


def _stretches(target: Target, worthwhile: int) -> Grid:
    """With free sizes, the work may be any amount."""
    return Grid(4 * target.cores if target.free else max(1, min(4 * target.cores, worthwhile)))


def resident_groups(target: Target) -> int:
    """About so many work-groups run at once."""
    return target.cores * (8 if target.shapes == "gpu" else 1)


def teams(target: Target, count: int, items: int) -> Grid:
    """A work-group for each of `count` jobs of `items` steps. On a CPU one work-item does a whole job."""
    return Grid(count, group_size(target, items) if target.shapes == "gpu" else 1)


def looping_teams(target: Target, count: int, items: int) -> Grid:
    """As `teams`, for a kernel whose body is FOR_TEAMS(job, count). That count may be free."""
    return _stretches(target, count) if target.free else teams(target, count, items)


def row_team(target: Target, length: int) -> int:
    """How many work-items share a row. On a GPU each takes about 8 entries, or 4 until the team fills a sector."""
    if target.shapes == "cpu":
        return 1
    return group_size(target, max(ceil_div(length, 8), min(8, ceil_div(length, 4))))


def row_teams(target: Target, rows: int, length: int) -> Grid:
    """The grid for a kernel whose body is FOR_ROWS(row), from ocl/normalization/row_sums.cl."""
    if target.shapes == "gpu":
        items = rows * row_team(target, length)
        return Grid(ceil_div(items, size := group_size(target, items)), size)
    return _stretches(target, min(rows, rows * ceil_div(length, target.width) // 64))


def column_teams(target: Target, vectors: int, rows: int) -> tuple[int, int]:
    """For sums down columns: how many vectors a work-group covers, and how many work-items share each."""
    if target.shapes == "cpu":
        return 1, 1
    size = group_size(target, 256)
    # Few columns make more groups in stretches of 8, which still fill a sector of memory.
    team = floor_power_of_two(min(rows // 4, size // min(32 if vectors > 2048 else 8, group_size(target, vectors))))
    return min(size // team, group_size(target, vectors)), team
