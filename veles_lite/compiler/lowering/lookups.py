"""Plans the kernels in ocl/lookups/."""

from __future__ import annotations

from collections.abc import Iterator

from veles_lite.compiler.lowering.site import Site, lowers
from veles_lite.kernels.launch import Launch, ceil_div, resident_groups, spread, teams
from veles_lite.ops.gathering import Gather, ScatterAdd
from veles_lite.ops.graph import FLOAT
from veles_lite.ops.pooling import Owners, Pick


@lowers(Gather, Pick)
def _gather(site: Site, op: Gather | Pick) -> Iterator[Launch]:
    (table, _), (entries,) = site.node.inputs, site.node.outputs
    picks = isinstance(op, Pick)
    sizes = (1, table.size, entries.size, 1) if isinstance(op, Pick) else op.sizes(table.shape, entries.shape)
    if table.dtype.itemsize == 1:  # quantized rows, which move as words
        sizes = (*sizes[:3], sizes[3] // 4)
    by_lines = isinstance(op, Gather) and not op.along and sizes[3] > 1
    constants = _constants(sizes) | {"BY_LINES": by_lines, "ALONG": isinstance(op, Gather) and op.along}
    constants |= {"FROM_THE_END": not picks, "MISSING": "as_int(NAN)" if table.dtype == FLOAT and not picks else 0}
    steps = sizes[0] * sizes[2] * ceil_div(sizes[3], site.target.width) if by_lines else entries.size
    grid = spread(site.target, steps)
    yield Launch("lookups/gather.cl", grid=grid, reads=site.inputs, writes=site.outputs, constants=constants)


@lowers(ScatterAdd)
def _scatter_add(site: Site, op: ScatterAdd) -> Iterator[Launch]:
    outer, rows, _, inner = sizes = op.sizes(op.shape, site.node.inputs[0].shape)
    parts = min(rows, ceil_div(resident_groups(site.target), outer))
    grid, constants = teams(site.target, outer * parts, inner), _constants(sizes) | {"ALONG": op.along, "PARTS": parts}
    yield Launch("lookups/scatter_add.cl", grid=grid, reads=site.inputs, writes=site.outputs, constants=constants)


@lowers(Owners)
def _owners(site: Site, op: Owners) -> Iterator[Launch]:
    count, cells = site.node.inputs[0].size, site.node.outputs[0].size
    file, constants = "lookups/owners.cl", {"COUNT": count, "CELLS": cells}
    yield Launch(file, "disown", grid=spread(site.target, cells), writes=site.outputs, constants=constants)
    grid = spread(site.target, count)
    yield Launch(file, "claim", grid=grid, reads=site.inputs, updates=site.outputs, constants=constants)


def _constants(sizes: tuple[int, int, int, int]) -> dict[str, object]:
    return dict(zip(("OUTER", "ROWS", "COUNT", "INNER"), sizes, strict=True))
