"""Plans the kernels in ocl/attention/."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from veles_lite.array import Array
from veles_lite.compiler.graph import unshaped
from veles_lite.compiler.layouts import Layout
from veles_lite.compiler.lowering.site import Site, lowers
from veles_lite.compiler.patterns import heads_layout
from veles_lite.compiler.products.cpu.tiles import registers
from veles_lite.devices.device import Target
from veles_lite.kernels.free_sizes import Markers, require_fixed, size_code
from veles_lite.kernels.launch import Choice, Grid, Launch, ceil_div, group_size, spread
from veles_lite.ops.attending import Attention, AttentionGradient

_OPERANDS = ("q", "k", "v", "mask", "query_lengths", "key_lengths", "seeds")
# Small groups leave each work-item the most registers.
_GPU_GROUP, _LARGEST_HEAD_IN_REGISTERS = 64, 64
# Tensor cores round the attention weights, which the plain kernel doesn't: four times that rounding error.
_TOLERANCES = {"tf32": 2**-9, "bfloat16": 2**-6}


@lowers(Attention)
def _forward(site: Site, op: Attention) -> Iterator[Launch]:
    yield _launch(site, "forward", op, [])


@lowers(AttentionGradient)
def _backward(site: Site, op: AttentionGradient) -> Iterator[Launch]:
    if op.of == "keys":
        yield _launch(site, "keys", op.forward, ["dy", "statistics", "deltas"])
    else:
        yield _launch(site, "queries", op.forward, ["dy", "statistics", "result"], OF_SCORES=op.of == "scores")


def _launch(site: Site, kernel: str, op: Attention, more: list[str], **constants: object) -> Launch:
    arrays: dict[str, Array] = {}
    free = site.target.free
    constants |= {"MASK_START": 0, "MASK_STEP": 0, "MASK_KEY_STEP": 0}
    for place, name in enumerate([*_OPERANDS[:3], *op.options, *more]):
        value = site.node.inputs[place]
        base, layout = heads_layout(site.node, place) or (unshaped(value), Layout.of(value.size).split(value.shape))
        arrays[name] = site.placement.array(base)
        constants |= _strides(name.upper(), layout, free) if value.ndim == 4 and name != "statistics" else {}
    (batch, heads, queries, dim), (*_, keys, value_dim) = (map(int, site.node.inputs[at].shape) for at in (0, 2))
    require_fixed(free, dim, value_dim)
    counts = {"HEADS": heads, "QUERIES": queries, "KEYS": keys, "HEAD_DIM": dim}
    constants |= {name: size_code(count, free) for name, count in counts.items()}
    constants |= {"VALUE_DIM": value_dim, "CAUSAL": op.causal, "SCALE": op.scale, "MASKED": "mask" in arrays}
    constants |= {"RAGGED_QUERIES": "query_lengths" in arrays, "RAGGED_KEYS": "key_lengths" in arrays}
    constants |= {"THRESHOLD": op.threshold, "KEPT": 1 / (1 - op.dropout)}
    rows, target = keys if kernel == "keys" else queries, site.target
    tiling = _tiling(target, rows, max(dim, value_dim))
    tasks = batch * heads * ceil_div(rows, tiling["TILE_VECTORS"] * target.width)
    size = group_size(target, min(tasks, _GPU_GROUP))
    plain = Launch(
        f"attention/{kernel}.cl",
        grid=spread(target, tasks, least=1) if target.shapes == "cpu" else Grid(ceil_div(tasks, size), size),
        reads=[arrays.get(name) for name in (*_OPERANDS, *more)],
        writes=[*site.outputs, None][:2],
        constants=constants | tiling,
        includes=["attention/lanes.cl"],
        sizes={"BATCH": batch},
    )
    if not target.has_tensor_cores or max(dim, value_dim) > _LARGEST_HEAD_IN_REGISTERS or constants.get("OF_SCORES"):
        return plain
    warps, fragments = batch * heads * ceil_div(rows, 16), {"TILE_VECTORS": 2, "BLOCK": 16 if more else 32}
    on_tensor_cores = replace(
        plain,
        grid=Grid(ceil_div(32 * warps, _GPU_GROUP), _GPU_GROUP),
        constants=constants | fragments | {"PACK": 1 + (target.precision == "bfloat16")},
        includes=["attention/fragments.cl"],
    )
    lengths = {"query_lengths": queries, "key_lengths": keys}
    samples = {arrays[name]: partial(np.full, batch, full) for name, full in lengths.items() if name in arrays}
    cycles = warps * queries * keys / rows * dim / 128
    return Choice.of(plain, [on_tensor_cores], cycles, samples, tolerance=_TOLERANCES[target.precision])


def _strides(name: str, layout: Layout, free: Markers) -> dict[str, int | str]:
    sample, head, row, last = (size_code(dim.stride, free) for dim in layout.dims)
    start = f"({layout.offset_code(free)} + sample * {sample} + head * {head})"
    return {f"{name}_START": start, f"{name}_STEP": row} | ({"MASK_KEY_STEP": last} if name == "MASK" else {})


def _tiling(target: Target, rows: int, dim: int) -> dict[str, int]:
    """Rows are padded to a multiple of GRAIN. Long ones take one vector, so that they fit a thread's stack."""
    if target.shapes == "gpu":
        fits = dim * target.dtype.itemsize <= 4 * _LARGEST_HEAD_IN_REGISTERS
        return {"TILE": 2, "TILE_VECTORS": 1, "BLOCK": 2, "GRAIN": 2, "IN_REGISTERS": fits}
    vectors = 2 if rows > target.width and dim <= 256 else 1
    tile = min(8, registers(target) // 2 // vectors)
    return {"TILE": tile, "TILE_VECTORS": vectors, "BLOCK": 64, "GRAIN": max(tile, target.width), "IN_REGISTERS": False}
