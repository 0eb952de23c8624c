"""Plans the kernels in ocl/lookups/."""

from __future__ import annotations

import math
from collections.abc import Iterator

from veles_lite.array import Array
from veles_lite.compiler.lowering.generated import add_parts
from veles_lite.compiler.lowering.site import Site, lowers
from veles_lite.compiler.lowering.sorted_scatters import sorted_scatter
from veles_lite.compiler.row_updates import StoreRows
from veles_lite.devices.device import Target
from veles_lite.kernels.free_sizes import require_fixed, size_code
from veles_lite.kernels.launch import Grid, Launch, ceil_div, floor_power_of_two, group_size, resident_groups, spread
from veles_lite.ops.gathering import Gather, ScatterAdd
from veles_lite.ops.graph import emit
from veles_lite.ops.pooling import Owners, Pick
from veles_lite.ops.reductions import Kind, Reduce, neutral
from veles_lite.ops.scattering import ScatterExtreme

_LINES_PER_SPLIT, _MOST_PARTIAL_CELLS = 256, 2**22
_CPU_LINES_PER_SPLIT, _MOST_SPLITS = 2048, 1024
_MOST_EXACT_COUNT = 2**24
"""In float32."""
_MANY_PARTS, _LONG_ROW = 8, 64
_STRETCH, _LARGE_TABLE = 512, 2**16
# A turn of a work-group takes about as long as one work-item needs for so many indices.
_INDICES_AT_ONCE_ALONG = 8
_MOST_TURNS, _ENOUGH_COLUMNS = 128, 2**16
_WARP, _SHORT_LIST = 32, 32
_COMBINATIONS = {"sum": "SUM", "max": "LARGER", "min": "SMALLER"}


@lowers(Gather, Pick)
def _gather(site: Site, op: Gather | Pick) -> Iterator[Launch]:
    (table, _), (entries,) = site.node.inputs, site.node.outputs
    picks = isinstance(op, Pick)
    sizes = (1, table.size, entries.size, 1) if isinstance(op, Pick) else op.sizes(table.shape, entries.shape)
    by_lines = isinstance(op, Gather) and not op.along and sizes[3] > 1
    free = site.target.free
    constants: dict[str, object] = {name: size_code(size, free) for name, size in _constants(sizes).items()}
    leading = "OUTER" if sizes[0] > 1 else "COUNT"
    del constants[leading]
    constants |= {"BY_LINES": by_lines, "ALONG": isinstance(op, Gather) and op.along}
    constants |= {"FROM_THE_END": not picks, "MISSING": math.nan if table.dtype.kind == "f" and not picks else 0}
    grid = spread(site.target, entries.size)
    if by_lines and site.target.shapes == "cpu":
        grid = spread(site.target, sizes[0] * sizes[2] * ceil_div(sizes[3], site.target.width))
        constants |= {"STRETCH": _STRETCH, "PREFETCHES": not free and table.size >= _LARGE_TABLE}
    yield Launch(
        "lookups/gather.cl",
        grid=grid,
        reads=site.inputs,
        writes=site.outputs,
        constants=constants | {"ONE_TABLE": sizes[0] == 1},
        sizes={leading: _constants(sizes)[leading]},
    )


@lowers(ScatterAdd, ScatterExtreme)
def _scatter(site: Site, op: ScatterAdd | ScatterExtreme) -> Iterator[Launch]:
    outer, rows, count, inner = sizes = op.sizes(op.shape, site.node.inputs[0].shape)
    (table,), target, cells = site.outputs, site.target, outer * rows * inner
    kind: Kind = op.kind if isinstance(op, ScatterExtreme) else "sum"
    require_fixed(target.free, rows, count, inner)
    splits = _splits(target, rows, count, cells)
    constants = {"COMBINE": _COMBINATIONS[kind], "NEUTRAL": neutral(kind, target.dtype)}
    if target.shapes == "gpu" and "int64" in target.types and _gains_by_sorting(sizes, splits, along=op.along):
        yield from sorted_scatter(site, sizes, constants, along=op.along)
        return
    by_columns = op.along or (_has_many_narrow_tables(sizes) and count <= _SHORT_LIST)
    if target.shapes == "cpu":
        parts = 1 if target.free else ceil_div(target.cores, splits * outer)
        # Whose row comes next is a branch that a CPU guesses badly, unless it is seldom a job's own.
        parts = min(rows, parts) if parts >= _MANY_PARTS or (inner >= _LONG_ROW and not op.along) else 1
        grid = spread(target, splits * outer * parts, least=1)
    else:
        size = 1 if by_columns else group_size(target, max(inner, 64))
        jobs = splits * outer * ceil_div(inner, size)
        parts = min(rows, ceil_div(resident_groups(target) * (256 if by_columns else 1), jobs))
        grid = jobs * parts if by_columns else Grid(jobs * parts, size)
    tables = table if splits == 1 else Array.temporary([splits, cells], target.dtype)
    constants |= {"OUTER": size_code(outer, target.free), "BY_COLUMNS": by_columns}
    yield Launch(
        "lookups/scatter.cl",
        grid=grid,
        reads=site.inputs,
        writes=[tables],
        constants=_constants(sizes) | constants | {"ALONG": op.along, "PARTS": parts, "SPLITS": splits},
    )
    if splits > 1:
        total = emit(Reduce(kind, (0,)), (), (cells,), target.dtype)
        yield from add_parts(site.float_target or target, [total], [tables], [table])


def _splits(target: Target, rows: int, count: int, cells: int) -> int:
    """Into how many copies of the table its entries go. They decide the order of a sum, so the cores mustn't."""
    if target.shapes == "gpu":
        splits = min(count // _LINES_PER_SPLIT, _MOST_PARTIAL_CELLS // cells)
    else:
        splits = min(count // max(_CPU_LINES_PER_SPLIT, 4 * rows), _MOST_SPLITS)
    return max(floor_power_of_two(splits), ceil_div(count, _MOST_EXACT_COUNT))


def _has_many_narrow_tables(sizes: tuple[int, int, int, int]) -> bool:
    """A work-group for each would leave most of a warp idle."""
    outer, _, _, inner = sizes
    return outer >= _WARP and inner <= _WARP // 4


def _gains_by_sorting(sizes: tuple[int, int, int, int], splits: int, *, along: bool) -> bool:
    """Whether a GPU's jobs would be few and long. More of them would each have to read the same indices."""
    outer, _, count, inner = sizes
    if not along and _has_many_narrow_tables(sizes):
        return count > _SHORT_LIST
    turns = ceil_div(count, splits * (_INDICES_AT_ONCE_ALONG if along else max(64, min(inner, 256))))
    return turns > _MOST_TURNS and splits * outer * inner < _ENOUGH_COLUMNS


@lowers(StoreRows)
def _store_rows(site: Site, op: StoreRows) -> Iterator[Launch]:
    count, inner = site.node.inputs[0].shape
    lines = spread(site.target, count, least=ceil_div(64 * site.target.width, inner))
    yield Launch(
        "lookups/store_rows.cl",
        grid=lines if site.target.shapes == "cpu" else count * inner,
        reads=site.inputs,
        updates=[op.array],
        constants={"INNER": inner},
        sizes={"ROWS": op.array.size // inner, "COUNT": count},
    )


@lowers(Owners)
def _owners(site: Site, op: Owners) -> Iterator[Launch]:
    count, cells = site.node.inputs[0].size, site.node.outputs[0].size
    file, sizes = "lookups/owners.cl", {"COUNT": count, "CELLS": cells}
    yield Launch(file, "disown", grid=spread(site.target, cells), writes=site.outputs, sizes=sizes)
    grid = spread(site.target, count)
    yield Launch(file, "claim", grid=grid, reads=site.inputs, updates=site.outputs, sizes=sizes)


def _constants(sizes: tuple[int, int, int, int]) -> dict[str, int]:
    return dict(zip(("OUTER", "ROWS", "COUNT", "INNER"), sizes, strict=True))
