"""Plans ocl/recurrent/band.cl: how samples are shared out, and how each step's product is tiled."""

from dataclasses import dataclass

from veles_lite.array import Array
from veles_lite.devices.device import Target
from veles_lite.kernels.launch import Grid, Launch, ceil_div, floor_power_of_two, group_size, round_up
from veles_lite.units.products.cpu.tiles import registers, step_cycles
from veles_lite.units.products.operands import Matrix
from veles_lite.units.products.packing import Packing

# Each band reads all the weights at every step, so taller ones read less, but are fewer to share out.
_TALLEST_BAND = {"cpu": 16, "gpu": 4}
_GPU_LANES = 32


@dataclass(frozen=True)
class Bands:
    grid: Grid
    constants: dict[str, object]
    scratch: int
    packed: Array
    pack: Launch
    """Fills `packed`."""


def plan_bands(target: Target, batch: int, weights: Matrix, floats_per_sample: int) -> Bands:
    """For steps that multiply by `weights`, and need so much scratch memory besides their sums."""
    band = floor_power_of_two(min(_TALLEST_BAND[target.shapes], ceil_div(batch, target.cores)))
    rows, vectors = _register_tile(target, band, weights.columns) if target.shapes == "cpu" else (band, 1)
    depth_step, column_step = weights.steps
    lanes = vectors * target.width if target.shapes == "cpu" else _GPU_LANES
    packing = Packing((weights.columns, column_step), lanes, ((1, 0), (1, 0), (weights.rows, depth_step)))
    packed, columns = Array.temporary([packing.size]), packing.blocks * lanes
    grid = Grid(ceil_div(batch, band), group_size(target, columns) if target.shapes == "gpu" else 1)
    scratch = round_up(band * (floats_per_sample + columns + target.width), 32)
    constants: dict[str, object] = {"BAND": band, "TILE_ROWS": rows, "TILE_VECTORS": vectors, "SCRATCH": scratch}
    constants |= {"BLOCKS": packing.blocks, "LANES": lanes, "DEPTH": weights.rows}
    return Bands(grid, constants, grid.groups * scratch, packed, packing.pack(target, weights.values, packed))


def _register_tile(target: Target, band: int, columns: int) -> tuple[int, int]:
    _, rows, vectors = min(
        (band // rows * ceil_div(columns, vectors * target.width) * step_cycles(rows, vectors), rows, vectors)
        for rows in (1, 2, 4, 8)
        for vectors in range(1, min(8, (registers(target) - 1) // (rows + 1)) + 1)
        if rows <= band
    )
    return rows, vectors
