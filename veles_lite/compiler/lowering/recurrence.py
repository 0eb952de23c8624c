"""Plans the kernels in ocl/recurrent/, in the schedule that suits the target and the layer's size."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from veles_lite.array import Array, Shape
from veles_lite.compiler import products
from veles_lite.compiler.layouts import Dim
from veles_lite.compiler.lowering.site import Site, lowers
from veles_lite.compiler.patterns import turned_weights
from veles_lite.compiler.products.cpu.tiles import L1_FLOATS, even_bands, registers, step_cycles
from veles_lite.compiler.products.operands import Epilogue, Matrix
from veles_lite.compiler.products.packing import Packing
from veles_lite.devices.device import Target
from veles_lite.kernels.free_sizes import require_fixed
from veles_lite.kernels.launch import Grid, Launch, ceil_div, round_up
from veles_lite.ops.recurrence import Recur, RecurGradient

# Each band reads all the weights at every step, so taller ones read less, but are fewer to share out.
_TALLEST_BAND, _TILE_ROWS = 48, 4
# A GPU core has 128 registers for each of 512 work-items, and the cell needs some of them.
_MOST_RESIDENT_ITEMS, _MOST_RESIDENT_WEIGHTS, _SHORTEST_SPAN = 512, 80, 16


@lowers(Recur)
def _forward(site: Site, op: Recur) -> Iterator[Launch]:
    if (opposite := site.group.opposite) is None:
        yield from _one_way(site, op)
        return
    assert isinstance(opposite.op, Recur)
    other = replace(site, group=replace(site.group, anchor=opposite))
    ways = [[*_one_way(site, op)], [*_one_way(other, opposite.op)]]
    (*packs, onward), (*more_packs, back) = ways[::-1] if op.reverse else ways
    yield from (*packs, *more_packs)
    groups = onward.grid_on(site.target).groups
    both = groups if groups % 2 == 0 and groups >= site.target.cores else 2 * groups
    yield replace(
        onward,
        file="recurrent/both_ways.cl",
        grid=Grid(both),
        reads=[*onward.reads, *back.reads],
        writes=[*onward.writes, *back.writes],
        scratch=onward.scratch // groups * both,
        constants={**onward.constants, "WAYS": 2, "REVERSE": "(GROUP_ID % 2)"},
    )


def _one_way(site: Site, op: Recur) -> Iterator[Launch]:
    (projected, bias, memory, *lengths), weights = _operands(site)
    result, last, previous, kept = site.node.outputs
    writes: list[Array | None] = [*map(site.placement.array, (last, result))]
    keeping = not site.placement.in_memory.isdisjoint([previous, kept])
    writes += map(site.placement.array, (previous, kept)) if keeping else [None, None]
    reads = [projected, bias, memory, lengths[0] if lengths else None]
    yield from _launches(site.target, "forward", op, previous.shape, weights, reads, writes, KEEPING=keeping)


@lowers(RecurGradient)
def _backward(site: Site, op: RecurGradient) -> Iterator[Launch]:
    (dy, previous, kept, *lengths), weights = _operands(site)
    reads, writes = [dy, previous, kept, lengths[0] if lengths else None], [*site.outputs, None][:2]
    yield from _launches(site.target, "backward", op.forward, site.node.inputs[2].shape, weights.T, reads, writes)


def _operands(site: Site) -> tuple[list[Array], Matrix]:
    """The arrays of all inputs but the recurrent weights, and those."""
    first, weights, *others = site.node.inputs
    base, down, across = weights, Dim(weights.shape[0], weights.shape[1]), Dim(weights.shape[1], 1)
    if turned := turned_weights(site.node, 1):
        base, (down, across) = turned[0], turned[1].dims
    return [*map(site.placement.array, (first, *others))], Matrix(site.placement.array(base), down, across)


def _launches(
    target: Target,
    kernel: str,
    op: Recur,
    shape: Shape,
    weights: Matrix,
    reads: Sequence[Array | None],
    writes: Sequence[Array | None],
    **constants: object,
) -> Iterator[Launch]:
    """The lengths are read last."""
    (batch, steps, outputs), cell = map(int, shape), op.cell
    require_fixed(target.free, outputs)
    constants |= {name: getattr(cell, name) for name in ("GATES", "KEPT", "MEMORIES", "TWO_BIASES")}
    constants |= {"OUTPUTS": outputs, "RAGGED": reads[-1] is not None, "WAYS": 1}
    constants |= {"K_SIZE": weights.rows, "COLUMNS": weights.columns, "ALL_STEPS": op.all_steps, "REVERSE": op.reverse}
    launch = Launch(
        f"recurrent/{kernel}.cl",
        grid=batch * outputs,
        reads=reads,
        writes=writes,
        constants=constants,
        includes=["vectors.cl", f"recurrent/{cell.NAME}.cl"],
        sizes={"BATCH": batch, "STEPS": steps},
    )
    if target.shapes == "cpu":
        return _in_bands(target, launch, weights, (cell.MEMORIES, batch, outputs))
    resident = _resident(target, launch, weights, batch)
    return iter([resident]) if resident else _stepwise(target, launch, weights, (cell.MEMORIES, batch, outputs), steps)


def _scheduled(launch: Launch, schedule: str, first: Sequence[Array | None], **constants: object) -> Launch:
    includes = [*launch.includes, f"recurrent/{schedule}.cl"]
    return replace(
        launch, reads=[*first, *launch.reads], includes=includes, constants={**launch.constants, **constants}
    )


def _in_bands(target: Target, launch: Launch, weights: Matrix, memory: Shape) -> Iterator[Launch]:
    (memories, batch, outputs), width = memory, target.width
    band, vectors = _TALLEST_BAND, _tile_vectors(target, weights.columns)
    groups = target.cores if target.free else min(batch, round_up(ceil_div(batch, band), target.cores))
    packing = Packing(weights.across, vectors * width, ((1, 0), (1, 0), weights.down))
    packed = Array.temporary([packing.size], target.dtype)
    deltas = (weights.rows + width) * (launch.name == "backward")
    scratch = round_up(
        band * (memories * round_up(outputs, width) + deltas + packing.blocks * packing.lanes + width), 32
    )
    tiling = {"BAND": band, "TILE_VECTORS": vectors, "BLOCKS": packing.blocks, "LANES": packing.lanes}
    tiling["SLICE"] = even_bands(weights.rows, 3 * L1_FLOATS // (target.dtype.itemsize * packing.lanes), 2)
    yield packing.pack(target, weights.values, packed)
    launch = _scheduled(launch, "bands", [packed], SCRATCH=scratch, **tiling)
    yield replace(launch, grid=Grid(groups), scratch=groups * scratch)


def _resident(target: Target, launch: Launch, weights: Matrix, batch: int) -> Launch | None:
    limit = min(target.group_limit // 32 * 32, _MOST_RESIDENT_ITEMS)
    splits = min(limit // weights.columns, ceil_div(weights.rows, _SHORTEST_SPAN))
    most = _MOST_RESIDENT_WEIGHTS * 4 // target.dtype.itemsize
    if not splits or (span := round_up(ceil_div(weights.rows, splits), 4)) > most:
        return None
    steps = {"K_STEP": weights.down.stride, "COLUMN_STEP": weights.across.stride}
    launch = _scheduled(launch, "resident", [weights.values], SPLITS=splits, SPAN=span, **steps)
    return replace(launch, grid=Grid(batch, round_up(splits * weights.columns, 32)))


def _stepwise(target: Target, launch: Launch, weights: Matrix, memory: Shape, steps: int) -> Iterator[Launch]:
    batch, first = memory[1], -1 if launch.name == "forward" else 0
    memories, sums = Array.temporary(memory, target.dtype), Array.temporary([batch, weights.columns], target.dtype)
    deltas = None if first else Array.temporary([batch, weights.rows], target.dtype)
    left = Matrix(deltas or memories, Dim(batch, weights.rows), Dim(weights.rows, 1))
    epilogue = Epilogue.storing(target, sums, weights.columns)
    product = [*products.matmul(replace(target, precision="float32"), left, weights, epilogue)]
    launch = replace(launch, writes=[*launch.writes, memories, deltas])
    for step in range(first, steps):
        given = Array.constant(np.array([step], np.int32))
        own = _scheduled(launch, "stepwise", [given, None if step == first else sums], FIRST_STEP=first)
        yield from [own] if step == first else [*product, replace(own, updates=own.writes, writes=())]


def _tile_vectors(target: Target, columns: int) -> int:
    def cycles(vectors: int) -> float:
        blocks, rest = divmod(ceil_div(columns, target.width), vectors)
        return blocks * step_cycles(_TILE_ROWS, vectors) + (step_cycles(_TILE_ROWS, rest) if rest else 0)

    most = min((registers(target) - 1) // (_TILE_ROWS + 1), ceil_div(columns, target.width))
    return min(range(1, most + 1), key=cycles)
