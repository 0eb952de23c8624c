"""Plans the kernels that move pixels: pooling, resampling and augmentation."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from veles_lite.array import Array, Shape
from veles_lite.compiler.lowering.generated import gpu_span
from veles_lite.compiler.lowering.site import Site, lowers
from veles_lite.kernels.launch import Launch, ceil_div, spread, teams
from veles_lite.kernels.number_types import number_type
from veles_lite.ops.narrow import LargestBytes
from veles_lite.ops.pooling import Average, SelectPool, Unpool
from veles_lite.ops.random import RandomFlipShift
from veles_lite.ops.resampling import Resample
from veles_lite.ops.warping import Warp
from veles_lite.ops.window import Window

RANKS = {"max": "(x)", "min": "(-(x))", "max_abs": "fabs(x)"}


@lowers(SelectPool)
def _select(site: Site, op: SelectPool) -> Iterator[Launch]:
    (x, *others), offsets = site.inputs, site.placement.wanted(site.node.outputs[1])
    draws, lengths = others.pop(0) if op.drawn else None, others[0] if others else None
    constants = {"RANK(x)": RANKS[op.rank], "STORE_OFFSETS": offsets is not None}
    constants |= {"DRAWN": op.drawn, "RAGGED": lengths is not None}
    reads, output = [x, draws, lengths], site.placement.array(site.node.outputs[0])
    yield _launch(site, "select_best", op.window, reads, [output, offsets], **constants)


@lowers(LargestBytes)
def _largest_bytes(site: Site, op: LargestBytes) -> Iterator[Launch]:
    dtype = site.node.outputs[0].dtype
    constants = {"BYTE": number_type(dtype).entry, "LEAST": np.iinfo(dtype).min}
    yield _launch(site, "largest_bytes", op.window, site.inputs, site.outputs, **constants)


@lowers(Unpool)
def _unpool(site: Site, op: Unpool) -> Iterator[Launch]:
    yield _launch(site, "unpool", op.window, site.inputs, site.outputs)


@lowers(Average)
def _average(site: Site, op: Average) -> Iterator[Launch]:
    counts = [Array(own.astype(site.target.dtype)) for own in op.counts]
    yield _launch(site, "average", op.window, site.inputs + counts, site.outputs, BACKWARD=op.transposed)


@lowers(Resample)
def _resample(site: Site, op: Resample) -> Iterator[Launch]:
    rows, columns, shape = op.rows, op.columns, site.node.outputs[0].shape
    dtype = site.target.dtype
    tables = [table for own in (rows, columns) for table in (own.cells.astype(np.int32), own.weights.astype(dtype))]
    sizes = dict(zip(("ROWS", "TAPS_Y", "COLUMNS", "TAPS_X"), rows.cells.shape + columns.cells.shape, strict=True))
    sizes |= {"CHANNELS": shape[-1], "SOURCE_ROWS": rows.sources, "SOURCE_COLUMNS": columns.sources}
    yield Launch(
        "shape/resample.cl",
        grid=spread(site.target, _steps(site, shape)),
        reads=[*site.inputs, *map(Array, tables)],
        writes=site.outputs,
        constants={**sizes, "FILLER": float(op.fill), "SPAN": _span(site, shape)},
        sizes={"BATCH": shape[0]},
    )


@lowers(RandomFlipShift)
def _move(site: Site, op: RandomFlipShift) -> Iterator[Launch]:
    batch, rows, columns, channels = site.node.outputs[0].shape
    constants = {"ROWS": rows, "COLUMNS": columns, "CHANNELS": channels, "BACKWARD": op.transposed}
    constants |= dict(zip(("FLIP_Y", "FLIP_X", "SHIFT_Y", "SHIFT_X"), op.flips + op.shifts, strict=True))
    pieces = constants["PIECES"] = ceil_div(rows * columns, 256) if site.target.shapes == "gpu" else 1
    grid = teams(site.target, int(batch) * pieces, rows * columns)
    yield Launch("random/move.cl", grid=grid, reads=site.inputs, writes=site.outputs, constants=constants)


@lowers(Warp)
def _warp(site: Site, op: Warp) -> Iterator[Launch]:
    batch, rows, columns, channels = site.node.outputs[0].shape
    yield Launch(
        "shape/warp.cl",
        grid=spread(site.target, int(batch) * rows * ceil_div(columns, site.target.width)),
        reads=site.inputs,
        writes=site.outputs,
        constants={"ROWS": rows, "COLUMNS": columns, "CHANNELS": channels, "ZEROS": op.outside == "zero"},
        sizes={"BATCH": batch},
    )


def _launch(
    site: Site,
    kernel: str,
    window: Window,
    reads: Sequence[Array | None],
    writes: Sequence[Array | None],
    **more: object,
) -> Launch:
    shape = site.node.outputs[0].shape
    shape = (*shape[:-1], shape[-1] // 4) if kernel == "largest_bytes" else shape
    constants = {"CHANNELS": shape[-1], "SPAN": _span(site, shape), **more}
    for axis, letter, lines in ((window.y, "Y", "ROWS"), (window.x, "X", "COLUMNS")):
        constants |= {f"WIDE_{lines}": axis.source, f"NARROW_{lines}": axis.target}
        constants |= {f"KERNEL_{letter}": axis.kernel, f"STRIDE_{letter}": axis.stride}
        constants |= {f"DILATION_{letter}": axis.dilation, f"PADDING_{letter}": axis.before}
    cells = window.y.kernel * window.x.kernel if kernel in ("select_best", "largest_bytes") else 1
    grid = spread(site.target, _steps(site, shape), ceil_div(64, cells))
    return Launch(
        f"pooling/{kernel}.cl", grid=grid, reads=reads, writes=writes, constants=constants, sizes={"BATCH": shape[0]}
    )


def _span(site: Site, shape: Shape) -> int:
    """On a CPU, neighbouring vectors share the work on their addresses, and their choices overlap."""
    if site.target.shapes == "cpu":
        return math.gcd(4, ceil_div(shape[-1], site.target.width))
    return gpu_span(site.target, int(shape[-1]), int(np.prod(shape)))


def _steps(site: Site, shape: Shape) -> int:
    return int(np.prod(shape[:-1])) * ceil_div(shape[-1], site.target.width) // _span(site, shape)
