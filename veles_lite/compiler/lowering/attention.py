"""Plans the kernels in ocl/attention/."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np

from veles_lite.array import Array
from veles_lite.compiler.attention_gradients import JointGradient
from veles_lite.compiler.graph import unshaped
from veles_lite.compiler.layouts import Layout
from veles_lite.compiler.lowering.attention_tiles import Kernel, Problem, Tiling, local_room, tilings
from veles_lite.compiler.lowering.site import Site, lowers
from veles_lite.compiler.patterns import heads_layout
from veles_lite.compiler.products.cpu.tasks import task_launch
from veles_lite.compiler.products.cpu.tiles import registers
from veles_lite.compiler.products.packing import Packing
from veles_lite.devices.device import Target
from veles_lite.kernels.free_sizes import Markers, require_fixed, size_code
from veles_lite.kernels.launch import (
    Choice,
    Grid,
    Launch,
    Samples,
    ceil_div,
    floor_power_of_two,
    group_size,
    round_up,
    spread,
)
from veles_lite.ops.attending import Attention, AttentionGradient

_OPERANDS = ("q", "k", "v", "mask", "query_lengths", "key_lengths", "seeds")
_TALLEST_TILE = 8
_ENOUGH_TASKS, _FEWEST_KEYS_OF_A_PART = 32, 128
"""Few heads have their keys cut into parts. Those decide the order of a sum, so they follow from the shapes alone."""
_FEW_ROWS = 4
"""So few leave most of a tensor core's 16 rows empty."""
_LARGEST_HEAD_ON_TENSOR_CORES = 128
# Tensor cores round the attention weights, which the plain kernel doesn't: four times that rounding error.
_TOLERANCES = {"tf32": 2**-9, "bfloat16": 2**-6}


@lowers(Attention)
def _forward(site: Site, op: Attention) -> Iterator[Launch]:
    yield from _launches(site, "forward", op, [])


@lowers(AttentionGradient)
def _backward(site: Site, op: AttentionGradient) -> Iterator[Launch]:
    if op.of == "keys":
        yield from _launches(site, "keys", op.forward, ["dy", "statistics", "deltas"])
    else:
        yield from _launches(site, "queries", op.forward, ["dy", "statistics", "result"], OF_SCORES=op.of == "scores")


@lowers(JointGradient)
def _joint_backward(site: Site, op: JointGradient) -> Iterator[Launch]:
    (launch,), target = _launches(site, "keys", op.forward, ["dy", "statistics", "result"]), site.target
    (batch, heads, queries, dim), (*_, keys, value_dim) = (map(int, site.node.inputs[at].shape) for at in (0, 2))
    (dq, *others), lanes = site.outputs, cast(int, launch.constants["TILE_VECTORS"]) * target.width
    parts = floor_power_of_two(min(_ENOUGH_TASKS // (batch * heads), keys // _FEWEST_KEYS_OF_A_PART))
    packing = Packing((dq.size, 1), target.width)
    sums = dq if parts == 1 else Array.temporary([parts, packing.size], target.dtype)
    pitch, value_pitch = round_up(dim, target.width), round_up(value_dim, target.width)
    yield task_launch(
        "attention/backward.cl",
        target,
        tasks=batch * heads * parts,
        scratch=(queries + 2 * _TALLEST_TILE) * (2 * pitch + value_pitch + 1) + lanes * (pitch + 1),
        reads=launch.reads,
        writes=[sums, *others],
        constants={**launch.constants},
        sizes={"BATCH": batch},
        schedule={"PARTS": parts, "PART_SIZE": packing.size},
    )
    if parts > 1:
        yield packing.sum_parts(target, sums, dq)


def _launches(site: Site, kernel: Kernel, op: Attention, more: list[str], **constants: object) -> Iterator[Launch]:
    arrays: dict[str, Array] = {}
    target, free, addresses = site.target, site.target.free, list[int]()
    constants |= {"MASK_START": 0, "MASK_STEP": 0, "MASK_KEY_STEP": 0}
    for place, name in enumerate([*_OPERANDS[:3], *op.options, *more]):
        value = site.node.inputs[place]
        base, layout = heads_layout(site.node, place) or (unshaped(value), Layout.of(value.size).split(value.shape))
        arrays[name] = site.placement.array(base)
        if value.ndim == 4 and name != "statistics":
            constants |= _strides(name.upper(), layout, free)
        if name in ("q", "k", "v", "dy"):
            addresses += [layout.offset, layout.dims[3].size, *(dim.stride for dim in layout.dims[:3] if dim.size > 1)]
    (batch, heads, queries, dim), (*_, keys, value_dim) = (map(int, site.node.inputs[at].shape) for at in (0, 2))
    require_fixed(free, dim, value_dim)
    counts = {"HEADS": heads, "QUERIES": queries, "KEYS": keys, "HEAD_DIM": dim}
    constants |= {name: size_code(count, free) for name, count in counts.items()}
    constants |= {"VALUE_DIM": value_dim, "CAUSAL": op.causal, "SCALE": op.scale, "MASKED": "mask" in arrays}
    constants |= {"RAGGED_QUERIES": "query_lengths" in arrays, "RAGGED_KEYS": "key_lengths" in arrays}
    constants |= {"THRESHOLD": op.threshold, "KEPT": 1 / (1 - op.dropout)}
    launch = Launch(
        f"attention/{kernel}.cl",
        grid=1,
        reads=[arrays.get(name) for name in (*_OPERANDS, *more)],
        writes=[*site.outputs, None][:2],
        constants=constants,
        sizes={"BATCH": batch},
    )
    rows, others = (keys, queries) if kernel == "keys" else (queries, keys)
    traits = op.causal, "mask" in arrays or op.dropout > 0, target.dtype.itemsize
    problem = Problem(kernel, batch * heads, rows, others, dim, value_dim, *traits)
    if target.shapes == "cpu" or not tilings(problem, target):
        yield _on_lanes(launch, problem, target)
        return
    launch = replace(launch, constants=constants | {"LOAD_RUN": 4 if math.gcd(*addresses) % 4 == 0 else 1})
    lengths = {"query_lengths": queries, "key_lengths": keys}
    samples = {arrays[name]: partial(np.full, batch, full) for name, full in lengths.items() if name in arrays}
    if kernel == "forward":
        yield from _in_splits(launch, problem, target, samples)
        return
    if kernel == "queries":
        gradient, deltas = launch.writes
        deltas = deltas or Array.temporary([batch, heads, queries], target.dtype)
        reads = [arrays.get(name) for name in ("dy", "result", "query_lengths")]
        grid = _small_groups(target, deltas.size)
        yield replace(launch, file="attention/gpu/deltas.cl", grid=grid, reads=reads, writes=[deltas])
        launch = replace(launch, reads=[*launch.reads[:-1], deltas], writes=[gradient])
    yield _in_tiles(launch, problem, target, samples, splits=1)


def _on_lanes(launch: Launch, problem: Problem, target: Target) -> Launch:
    """A work-item has a whole task: on a CPU, and on a GPU that has no room for tiles.

    Rows are padded to a multiple of GRAIN. Long ones take one vector, so that they fit a thread's stack.
    """
    vectors, tile, block = 1, 2, 2
    if target.shapes == "cpu":
        vectors = 2 if problem.rows > target.width and max(problem.head_dim, problem.value_dim) <= 256 else 1
        tile, block = min(_TALLEST_TILE, registers(target) // 2 // vectors), 64
    tiling = {"TILE": tile, "TILE_VECTORS": vectors, "BLOCK": block, "GRAIN": max(tile, target.width)}
    tasks = problem.heads * ceil_div(problem.rows, vectors * target.width)
    return replace(launch, grid=spread(target, tasks, least=1), constants={**launch.constants, **tiling})


def _in_splits(launch: Launch, problem: Problem, target: Target, samples: Samples) -> Iterator[Launch]:
    """Few queries fill a GPU only if several work-groups share their keys."""
    splits = (_on_tensor_cores(problem, target) or tilings(problem, target))[0].splits
    if splits == 1:
        yield _in_tiles(launch, problem, target, samples, splits)
        return
    parts = [Array.temporary([splits, array.size], target.dtype) for array in launch.writes if array]
    yield _in_tiles(replace(launch, writes=parts), problem, target, samples, splits)
    yield replace(
        launch,
        file="attention/gpu/merge.cl",
        grid=_small_groups(target, problem.heads * problem.rows * problem.value_dim),
        reads=parts,
        constants={**launch.constants, "SPLITS": splits},
    )


def _in_tiles(launch: Launch, problem: Problem, target: Target, samples: Samples, splits: int) -> Launch:
    def tiled(tiling: Tiling) -> Launch:
        return replace(
            launch,
            file=f"attention/gpu/{problem.kernel}.cl",
            grid=Grid(tiling.groups, tiling.group_size),
            dynamic_local_bytes=tiling.local_bytes if tiling.local_bytes > local_room(target) else 0,
            constants={**launch.constants, **tiling.constants()},
            includes=["attention/gpu/fragments.cl" if tiling.pack else "attention/gpu/products.cl"],
        )

    plain = tilings(problem, target, splits=splits)
    if not launch.constants.get("OF_SCORES") and (fast := _on_tensor_cores(problem, target, splits)):
        return Choice.of(tiled(plain[0]), [*map(tiled, fast)], fast[0].cycles(), samples, _TOLERANCES[target.precision])
    return Choice.of(tiled(plain[0]), [*map(tiled, plain)], plain[0].cycles(), samples)


def _on_tensor_cores(problem: Problem, target: Target, splits: int | None = None) -> list[Tiling]:
    suits = problem.rows > _FEW_ROWS and max(problem.head_dim, problem.value_dim) <= _LARGEST_HEAD_ON_TENSOR_CORES
    pack = 1 + (target.precision == "bfloat16")
    return tilings(problem, target, pack, splits) if target.has_tensor_cores and suits else []


def _small_groups(target: Target, items: int) -> Grid:
    """They spread a little work over many cores."""
    size = group_size(target, 64)
    return Grid(ceil_div(items, size), size)


def _strides(name: str, layout: Layout, free: Markers) -> dict[str, int | str]:
    sample, head, row, last = (size_code(dim.stride, free) for dim in layout.dims)
    start = f"({layout.offset_code(free)} + sample * {sample} + head * {head})"
    return {f"{name}_START": start, f"{name}_STEP": row} | ({"MASK_KEY_STEP": last} if name == "MASK" else {})
