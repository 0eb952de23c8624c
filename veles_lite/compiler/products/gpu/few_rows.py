"""Products with only a few rows, which take as long as reading their right side. See ocl/gpu/few_rows.cl."""

from dataclasses import dataclass

from veles_lite.array import Array
from veles_lite.compiler.large_gpu import CORES
from veles_lite.compiler.products.gpu.tiling import Product
from veles_lite.compiler.products.operands import Epilogue, is_bfloat16
from veles_lite.devices.device import Target
from veles_lite.kernels.launch import Constants, Grid, Launch, ceil_div, floor_power_of_two, group_size

_MOST_ROWS = 8
_IN_FLIGHT = 64
"""The registers that a work-item loads into at once."""
# A work-group that reads more entries than this takes longer than a second launch, which adds up splits of K.
_LONGEST_SHARE = 2**16


@dataclass(frozen=True)
class Teams:
    product: Product
    group_size: int
    team: int
    """The work-items that share a column."""
    wide: int
    batch: int
    """The turns along K whose loads start together."""

    @property
    def columns(self) -> int:
        return self.group_size // self.team * self.wide

    @property
    def grid(self) -> Grid:
        return Grid(self.product.problems * ceil_div(self.product.columns, self.columns), self.group_size)

    @property
    def local_bytes(self) -> int:
        return 4 * self.columns * self.product.rows * (self.team + 1 + min(16, ceil_div(self.team, 4)))

    def constants(self) -> dict[str, object]:
        left, right = self.product.left, self.product.right
        run = right.run(self.wide)
        constants = {"TEAM": self.team, "WIDE": self.wide, "BATCH": self.batch, "RIGHT_ALONG_K": right.along_k}
        return {**constants, "RIGHT_RUN": run, "LEFT_RUN": min(run, left.run(1)) if right.along_k else 1}


def teams_for(product: Product, target: Target) -> Teams | None:
    """None if tiles suit the product better."""
    if product.rows > _MOST_ROWS:
        return None
    along_k = product.right.along_k
    wide = 2 if along_k else product.right.run(4)
    k_run = product.right.run(wide) if along_k else 1
    steps, teams = ceil_div(product.k_size, k_run), product.problems * ceil_div(product.columns, wide)
    size = group_size(target, steps * ceil_div(product.columns, wide))
    # Neighbours in memory make up at least a sector, and more while there are work-groups enough.
    if along_k:
        team = max(min(size, 32), floor_power_of_two(min(size, steps // 4, 2 * CORES * size // teams)))
    else:
        team = size // min(size, max(8 // wide, floor_power_of_two(min(32, teams // CORES))))
    team = min(team, floor_power_of_two(2 * steps - 1))
    turns = ceil_div(steps, team)
    most_turns = max(1, _IN_FLIGHT // (k_run * (wide + product.rows) * target.dtype.itemsize // 4))
    found = Teams(product, size, team, wide, ceil_div(turns, ceil_div(turns, most_turns)))
    is_slow = found.grid.groups < CORES and found.columns * product.k_size > _LONGEST_SHARE
    return None if is_slow or found.local_bytes > target.local_memory else found


def few_rows(target: Target, teams: Teams, left: Array, right: Array, epilogue: Epilogue, shapes: Constants) -> Launch:
    types = {
        "IN_TF32": target.precision == "tf32",
        "IN_BFLOAT16": target.precision == "bfloat16",
        "LEFT_NARROW": is_bfloat16(left),
        "RIGHT_NARROW": is_bfloat16(right),
    }
    return Launch(
        "gpu/few_rows.cl",
        grid=teams.grid,
        reads=[left, right, *epilogue.reads],
        writes=epilogue.writes,
        constants={**shapes, **teams.constants(), **types, "LEFT_POOLED": False, "RIGHT_POOLED": False},
        includes=epilogue.includes,
    )
