"""Plans Gaussian elimination: a lane for each small matrix, and for larger ones a panel of columns at a time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from veles_lite.array import Array
from veles_lite.compiler.lowering.algebra import on_lanes
from veles_lite.compiler.lowering.site import Site, lowers
from veles_lite.kernels.free_sizes import require_fixed
from veles_lite.kernels.launch import Grid, Launch, ceil_div, looping_teams, round_up, spread
from veles_lite.ops.elimination import Cholesky, Elimination, Pivots, Solve
from veles_lite.ops.graph import INT

_STRIP = 32
# The most numbers of a system that a lane takes: in the first cache of a CPU, or in the registers of a GPU.
_ON_A_LANE = {"cpu": 600, "gpu": 72}


@lowers(Solve, Cholesky, Pivots)
def _elimination(site: Site, op: Elimination) -> Iterator[Launch]:
    matrices, target = site.node.inputs[0], site.target
    order, sides = matrices.shape[-1], site.node.inputs[1].shape[-1] if isinstance(op, Solve) else 0
    require_fixed(target.free, order, sides)
    count, numbers = matrices.size // order**2, order * (order + sides)
    constants = {"ORDER": order, "SIDES": sides, "SOLUTION": sides > 0, "CHOLESKY": isinstance(op, Cholesky)}
    inputs = [*site.inputs, None][:2]
    if numbers <= _ON_A_LANE[target.shapes]:
        launch = Launch("algebra/small_systems.cl", grid=0, reads=inputs, writes=site.outputs, constants=constants)
        yield on_lanes(target, launch, count, numbers)
        return

    def blocked(kernel: str, grid: int | Grid, *, back: bool = False, **arrays: Any) -> Launch:
        own = {"STRIP": _STRIP, "BACK": back, "TILE_ROWS": tile_rows, "TILE_VECTORS": tile_vectors}
        return Launch(f"algebra/{kernel}.cl", grid=grid, constants=constants | own, sizes={"COUNT": count}, **arrays)

    def sweep(panel: Array, rows: int, columns: int, *, back: bool) -> Iterator[Launch]:
        """Carries a panel's elimination into so many other columns, and there into so many other rows."""
        vectors = count * ceil_div(columns, target.width)
        if columns > 0:
            yield blocked("triangle", spread(target, vectors, 4), back=back, reads=[panel, swaps], updates=[strips])
        if rows > 0:
            tiles = ceil_div(vectors, tile_vectors) * ceil_div(rows, tile_rows)
            yield blocked("trailing", spread(target, tiles, 16), back=back, reads=[panel], updates=[strips])

    tile_rows = 8 if target.width * matrices.dtype.itemsize == 64 else 4
    tile_vectors = 2 if target.shapes == "cpu" else 1
    padded = round_up(order, _STRIP)
    strips = Array.temporary((count, padded, padded + round_up(sides, _STRIP)), matrices.dtype)
    swaps = None if isinstance(op, Cholesky) else Array.temporary((count, padded), INT)
    # As data, the panel's number lets all panels share their machine code.
    panels = {top: Array.constant(np.array([top // _STRIP], INT)) for top in range(0, order, _STRIP)}
    yield blocked("into_strips", spread(target, strips.size // target.width, 512), reads=inputs, writes=[strips])
    for top, panel in panels.items():
        arrays = {"updates": [strips, swaps]} if top else {"updates": [strips], "writes": [swaps]}
        yield blocked("panel", looping_teams(target, count, order), reads=[panel], **arrays)
        yield from sweep(panel, order - top - _STRIP, padded + sides - top - _STRIP, back=False)
    for top, panel in reversed(panels.items()) if sides else ():
        yield from sweep(panel, top, sides, back=True)
    (result,) = site.outputs
    grid = spread(target, ceil_div(result.size, target.width), 512)
    yield blocked("out_of_strips", grid, reads=[strips, swaps], writes=[result])
