"""Plans running totals: those of chunks' totals first, and then each chunk's own. That keeps long sums accurate."""

from __future__ import annotations

import math
from collections.abc import Iterator

from veles_lite.array import Array
from veles_lite.compiler.lowering.site import Site, lowers
from veles_lite.devices.device import Target
from veles_lite.kernels.free_sizes import is_free, require_fixed, size_code
from veles_lite.kernels.launch import Grid, Launch, ceil_div, floor_power_of_two, group_size, spread
from veles_lite.ops.cumulative import Accumulate
from veles_lite.ops.graph import INT

_CPU_STEPS, _GPU_STEPS = 128, 16
"""How many sums in a row a work-item takes."""
_WIDEST_BAND, _MOST_STAGED_CHUNKS = 32, 128


@lowers(Accumulate)
def _accumulate(site: Site, op: Accumulate) -> Iterator[Launch]:
    shape = site.node.inputs[0].shape
    sizes = math.prod(shape[: op.axis]), shape[op.axis], math.prod(shape[op.axis + 1 :])
    if op.kind == "prod" and site.target.shapes == "gpu" and site.target.dtype.kind == "f":
        return _running_products(site.target, [*site.inputs, None], [*site.outputs, None], sizes)
    return _running_totals(site.target, *site.inputs, *site.outputs, sizes=sizes, multiplies=op.kind == "prod")


def _running_totals(target: Target, *arrays: Array, sizes: tuple[int, int, int], multiplies: bool) -> Iterator[Launch]:
    (x, y), (outer, length, inner), on_cpu = arrays, sizes, target.shapes == "cpu"
    require_fixed(target.free, inner)
    along_lanes = on_cpu and inner == 1 and not multiplies
    steps = _CPU_STEPS if on_cpu else _GPU_STEPS
    # A product of floats isn't cut here: a chunk's own might overflow where the running one doesn't.
    is_whole = (multiplies and target.dtype.kind == "f") or is_free(length, target.free)
    chunk = length if is_whole else min(length, steps * (target.width if along_lanes else 1))
    chunks, vectors = ceil_div(length, chunk), ceil_div(inner, target.width)
    band = min(vectors, _WIDEST_BAND) if on_cpu else 1
    staged = _staging_grid(target, outer * chunks, inner)
    grid = staged or spread(target, outer * chunks * ceil_div(vectors, band), least=ceil_div(4096, chunk * band))
    counts = {"OUTER": outer, "LENGTH": length, "INNER": inner, "CHUNK": chunk, "BAND": band}
    constants = {name: size_code(count, target.free) for name, count in counts.items()}
    constants |= {"MULTIPLIES": multiplies, "ALONG_LANES": along_lanes, "STAGED": bool(staged)}
    file, before = "shape/running_totals.cl", None
    if chunks > 1:
        ends, before = (Array.temporary([outer, chunks, inner], target.dtype) for _ in range(2))
        yield Launch(file, grid=grid, reads=[x, None], writes=[ends], constants=constants | {"ENDS_ONLY": True})
        yield from _running_totals(target, ends, before, sizes=(outer, chunks, inner), multiplies=multiplies)
    yield Launch(file, grid=grid, reads=[x, before], writes=[y], constants=constants | {"ENDS_ONLY": False})


def _running_products(
    target: Target, x: list[Array | None], y: list[Array | None], sizes: tuple[int, int, int]
) -> Iterator[Launch]:
    """On a GPU. Both x and y are an array of floats and perhaps one of their exponents."""
    (outer, length, inner), file = sizes, "shape/running_products.cl"
    shape = outer, ceil_div(length, _GPU_STEPS), inner
    staged = _staging_grid(target, math.prod(shape), inner)
    constants = {
        "STAGED": bool(staged),
        "OUTER": outer,
        "LENGTH": length,
        "INNER": inner,
        "CHUNK": _GPU_STEPS,
        "HAS_EXPONENTS": x[1] is not None,
    }
    grid, before = staged or math.prod(shape), list[Array | None]([None, None])
    if length > _GPU_STEPS:
        ends: list[Array | None] = [Array.temporary(shape, target.dtype), Array.temporary(shape, INT)]
        before = [Array.temporary(shape, target.dtype), Array.temporary(shape, INT)]
        yield Launch(file, grid=grid, reads=[*x, None, None], writes=ends, constants=constants | {"ENDS_ONLY": True})
        yield from _running_products(target, ends, before, shape)
    yield Launch(file, grid=grid, reads=[*x, *before], writes=y, constants=constants | {"ENDS_ONLY": False})


def _staging_grid(target: Target, chunks: int, inner: int) -> Grid | None:
    """If the entries go through local memory. See ocl/shape/chunks.cl."""
    if target.shapes == "cpu" or inner > 1:
        return None
    fitting = floor_power_of_two(target.local_memory // (4 * (_GPU_STEPS + 1)))
    size = min(group_size(target, chunks), fitting, _MOST_STAGED_CHUNKS)
    return Grid(ceil_div(chunks, size), size)
