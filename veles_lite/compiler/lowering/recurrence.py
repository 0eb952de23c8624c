"""Plans the kernels in ocl/recurrent/: how samples are shared out in bands, and how each step's product is tiled."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from veles_lite.array import Array, Shape
from veles_lite.compiler.layouts import Run
from veles_lite.compiler.lowering.site import Site, lowers
from veles_lite.compiler.products.cpu.tiles import registers, step_cycles
from veles_lite.compiler.products.operands import Matrix
from veles_lite.compiler.products.packing import Packing
from veles_lite.devices.device import Target
from veles_lite.kernels.launch import Grid, Launch, ceil_div, floor_power_of_two, group_size, round_up
from veles_lite.ops.recurrence import Recur, RecurGradient

# Each band reads all the weights at every step, so taller ones read less, but are fewer to share out.
_TALLEST_BAND = {"cpu": 16, "gpu": 4}
_GPU_LANES = 32


@lowers(Recur)
def _forward(site: Site, op: Recur) -> Iterator[Launch]:
    (projected, weights, bias, memory, *lengths), (result, last, previous, kept) = site.inputs, site.node.outputs
    outputs, columns = site.node.inputs[1].shape
    writes: list[Array | None] = [*map(site.placement.array, (last, result))]
    if keeping := kept in site.placement.in_memory:
        site.placement.array(kept).allocate([*kept.shape[:-1], round_up(outputs, site.target.width)])
    writes += map(site.placement.array, (previous, kept)) if keeping else [None, None]
    reads = [projected, bias, memory, lengths[0] if lengths else None]
    matrix = Matrix(weights, Run(outputs, columns), Run(columns, 1))
    yield from _launches(site.target, "forward", op, previous.shape, matrix, 0, reads, writes, KEEPING=keeping)


@lowers(RecurGradient)
def _backward(site: Site, op: RecurGradient) -> Iterator[Launch]:
    (dy, weights, previous, kept, *lengths), (outputs, columns) = site.inputs, site.node.inputs[1].shape
    reads, writes = [dy, previous, kept, lengths[0] if lengths else None], [*site.outputs, None][:2]
    matrix, shape = Matrix(weights, Run(columns, 1), Run(outputs, columns)), site.node.inputs[2].shape
    yield from _launches(site.target, "backward", op.forward, shape, matrix, columns + site.target.width, reads, writes)


def _launches(
    target: Target,
    kernel: str,
    op: Recur,
    shape: Shape,
    weights: Matrix,
    room: int,
    reads: Sequence[Array | None],
    writes: Sequence[Array | None],
    **constants: object,
) -> Iterator[Launch]:
    """Each sample needs `room` floats of scratch memory, besides its memory and its sums. Its lengths are read last."""
    (batch, steps, outputs), cell, on_cpu = map(int, shape), op.cell, target.shapes == "cpu"
    band = floor_power_of_two(min(_TALLEST_BAND[target.shapes], ceil_div(batch, target.cores)))
    rows, vectors = _register_tile(target, band, weights.columns) if on_cpu else (band, 1)
    lanes = vectors * target.width if on_cpu else _GPU_LANES
    packing = Packing(weights.across, lanes, ((1, 0), (1, 0), weights.down))
    packed, columns = Array.temporary([packing.size]), packing.blocks * lanes
    grid = Grid(ceil_div(batch, band), 1 if on_cpu else group_size(target, columns))
    scratch = round_up(band * (cell.MEMORIES * round_up(outputs, target.width) + room + columns + target.width), 32)
    constants |= {"BAND": band, "TILE_ROWS": rows, "TILE_VECTORS": vectors, "SCRATCH": scratch}
    constants |= {"BLOCKS": packing.blocks, "LANES": lanes, "DEPTH": weights.rows}
    constants |= {name: getattr(cell, name) for name in ("GATES", "KEPT", "MEMORIES", "TWO_BIASES")}
    constants |= {"BATCH": batch, "STEPS": steps, "OUTPUTS": outputs, "RAGGED": reads[-1] is not None}
    yield packing.pack(target, weights.values, packed)
    yield Launch(
        f"recurrent/{kernel}.cl",
        grid=grid,
        reads=[packed, *reads],
        writes=writes,
        scratch=grid.groups * scratch,
        constants=constants | {"ALL_STEPS": op.all_steps, "REVERSE": op.reverse},
        includes=["vectors.cl", f"recurrent/{cell.NAME}.cl"],
    )


def _register_tile(target: Target, band: int, columns: int) -> tuple[int, int]:
    _, rows, vectors = min(
        (band // rows * ceil_div(columns, vectors * target.width) * step_cycles(rows, vectors), rows, vectors)
        for rows in (1, 2, 4, 8)
        for vectors in range(1, min(8, (registers(target) - 1) // (rows + 1)) + 1)
        if rows <= band
    )
    return rows, vectors
