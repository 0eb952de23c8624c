"""Plans the kernels in ocl/lookups/."""

from __future__ import annotations

import math
from collections.abc import Iterator

from veles_lite.array import Array
from veles_lite.compiler.lowering.site import Site, lowers
from veles_lite.compiler.products.packing import Packing
from veles_lite.kernels.free_sizes import size_code
from veles_lite.kernels.launch import Grid, Launch, ceil_div, floor_power_of_two, group_size, resident_groups, spread
from veles_lite.ops.gathering import Gather, ScatterAdd
from veles_lite.ops.pooling import Owners, Pick

# On a GPU, many entries for a small table are added into several copies of it.
_LINES_PER_SPLIT, _MOST_PARTIAL_CELLS = 256, 2**22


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
    steps = sizes[0] * sizes[2] * ceil_div(sizes[3], site.target.width) if by_lines else entries.size
    grid = spread(site.target, steps)
    yield Launch(
        "lookups/gather.cl",
        grid=grid,
        reads=site.inputs,
        writes=site.outputs,
        constants=constants | {"ONE_TABLE": sizes[0] == 1},
        sizes={leading: _constants(sizes)[leading]},
    )


@lowers(ScatterAdd)
def _scatter_add(site: Site, op: ScatterAdd) -> Iterator[Launch]:
    outer, rows, count, inner = sizes = op.sizes(op.shape, site.node.inputs[0].shape)
    (table,), target, cells = site.outputs, site.target, outer * rows * inner
    on_gpu = target.shapes == "gpu"
    splits = floor_power_of_two(min(count // _LINES_PER_SPLIT, _MOST_PARTIAL_CELLS // cells)) if on_gpu else 1
    size = group_size(target, max(inner, 64)) if on_gpu and not op.along else 1
    jobs = splits * outer * (ceil_div(inner, size) if on_gpu or op.along else 1)
    parts = min(rows, ceil_div(resident_groups(target) * (256 if on_gpu and op.along else 1), jobs))
    tables = table if splits == 1 else Array.temporary([splits, cells], target.dtype)
    yield Launch(
        "lookups/scatter_add.cl",
        grid=Grid(jobs * parts, size) if on_gpu and not op.along else spread(target, jobs * parts, least=1),
        reads=site.inputs,
        writes=[tables],
        constants=_constants(sizes) | {"ALONG": op.along, "PARTS": parts, "SPLITS": splits},
    )
    if splits > 1:
        yield Packing((cells, 1), cells).sum_parts(target, tables, table)


@lowers(Owners)
def _owners(site: Site, op: Owners) -> Iterator[Launch]:
    count, cells = site.node.inputs[0].size, site.node.outputs[0].size
    file, sizes = "lookups/owners.cl", {"COUNT": count, "CELLS": cells}
    yield Launch(file, "disown", grid=spread(site.target, cells), writes=site.outputs, sizes=sizes)
    grid = spread(site.target, count)
    yield Launch(file, "claim", grid=grid, reads=site.inputs, updates=site.outputs, sizes=sizes)


def _constants(sizes: tuple[int, int, int, int]) -> dict[str, int]:
    return dict(zip(("OUTER", "ROWS", "COUNT", "INNER"), sizes, strict=True))
