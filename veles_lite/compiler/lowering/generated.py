"""Plans the kernels in ocl/generated/, whose statements are generated."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import NamedTuple

from veles_lite.array import MAX_ELEMENTS, Array
from veles_lite.compiler.expressions import Expression, line_length, macros, vector_type
from veles_lite.compiler.functions import combination
from veles_lite.compiler.inlining import runs_along_lines
from veles_lite.compiler.layouts import Layout, Path, path_to
from veles_lite.compiler.lowering.site import Site, lowers
from veles_lite.compiler.periodic import PeriodicExpression, rhythm_of
from veles_lite.compiler.piecewise import WIDEST_STRIDE, Lines, PiecewiseExpression
from veles_lite.compiler.regions import cuts_of, inputs_along, line_between, region_of
from veles_lite.compiler.tiled import TiledExpression, tile_shape, tiling_for
from veles_lite.devices.device import Target
from veles_lite.errors import BadFormatError
from veles_lite.kernels.free_sizes import size_code
from veles_lite.kernels.launch import (
    Grid,
    Launch,
    ceil_div,
    column_teams,
    floor_power_of_two,
    group_size,
    round_up,
    row_team,
    spread,
)
from veles_lite.kernels.number_types import number_type
from veles_lite.ops.elementwise import WHERE
from veles_lite.ops.graph import BOOL, FLOAT, DType, Value, emit
from veles_lite.ops.leaves import Iota, Load, scalar
from veles_lite.ops.reductions import Reduce, neutral
from veles_lite.ops.slicing import Assemble
from veles_lite.ops.views import Broadcast

_STEPS_PER_PART = {"cpu": 256, "gpu": 16}
_MOST_PARTS = {"cpu": 64, "gpu": 512}
# With so many results to share out, only a very long sum is cut into parts.
_ENOUGH_JOBS, _LONGEST_PART = {"cpu": 64, "gpu": 2**16}, 4096
_LEAST_IN_FOURS, _TILES_IN_A_STRIP = 2**17, 4
_ROW_WORTH_A_BRANCH = 32
_SHORTEST_SHARED_LINE = 9
_RUN = 16
"""So many vectors are summed plainly."""
# In vectors. A plain sum would wait for its one total, and the totals of short stretches overlap.
_SHORT_STRETCH, _LONG_STRETCH = 16, 64


@dataclass(frozen=True, kw_only=True)
class GeneratedLaunch(Launch):
    vectors: int
    """How many it goes over."""
    types: Mapping[Array, DType]
    site: Site | None = None
    """If the launch computes a whole elementwise group: that group, from which merging generates other code."""

    @property
    def is_built_in(self) -> bool:
        """Users' kernel files all define the same names, so a launch that includes one can't share a kernel."""
        return all(isinstance(file, str) for file in self.includes)


class _Store(NamedTuple):
    """Values that go to their places in one array."""

    array: Array
    values: Sequence[Value]
    places: Sequence[Layout]


def elementwise(site: Site) -> Iterator[Launch]:
    launch = _map(site, site.group.size, _stores(site))
    yield launch if site.group.assembles else replace(launch, site=site)


@lowers(Assemble)
def _assemble(site: Site, op: Assemble) -> Iterator[Launch]:
    """A launch for each part, after one for the gaps."""
    (whole,), (array,) = site.node.outputs, site.outputs
    parts = [*zip(site.node.inputs, _places(whole), strict=True)]
    if sum(x.size for x in site.node.inputs) < whole.size:
        parts.insert(0, (scalar(op.fill, whole.dtype), Layout.of(whole.size)))
    for number, (value, place) in enumerate(parts):
        launch = _map(site, place.size, [_Store(array, [value], [place])])
        yield replace(launch, updates=launch.writes, writes=()) if number else launch


def reduction(site: Site) -> Iterator[Launch]:
    assert site.group.space is not None
    (outer, reduced, inner), path = site.group.space
    sums, stores = reduced_results(site), _stores(site)
    terms = [(value.node.inputs[0], path) for value in sums]
    code = _code_for(site, site.group.size, inner if inner > 1 else reduced, stores, terms)
    if inner > 1:
        names = [code.name(*term) for term in terms]
        _store(code, stores)
    else:
        names = _totals_of_a_stretch(code, sums, path, stores)
    yield from _reduce(site.target, code, (outer, reduced, inner), sums, names, [*map(site.placement.array, sums)])


def _totals_of_a_stretch(code: Expression, sums: list[Value], path: Path, stores: Sequence[_Store]) -> list[str]:
    totals = [f"total{number}" for number in range(len(sums))]
    for total, value in zip(totals, sums, strict=True):
        code.add(f"{vector_type(value.dtype)} {total} = {_neutral(code, value)};")
    for _ in code.zones():
        for total, value in zip(totals, sums, strict=True):
            term = code.only_within_the_line(code.name(value.node.inputs[0], path), _neutral(code, value), value.dtype)
            code.add(f"{total} = {_combine(value)}({total}, {term});" if code.has_zones else f"{total} = {term};")
        _store(code, stores)
    return totals


def store_all(site: Site, code: Expression) -> None:
    _store(code, _stores(site))


def _store(code: Expression, stores: Sequence[_Store]) -> None:
    """All loads come first, since a result may take the place of an operand."""
    names = [[*map(code.name, store.values)] for store in stores]
    for store, own in zip(stores, names, strict=True):
        code.store_parts(own, store.values[0].dtype, store.array, store.places)


def _stores(site: Site) -> list[_Store]:
    """An `Assemble` that is larger than its kernel is written part by part."""
    stores = []
    for value in plain_results(site):
        if isinstance(value.node.op, Assemble) and value.size > site.group.size:
            stores.append(_Store(site.placement.array(value), value.node.inputs, _places(value)))
        else:
            stores.append(_Store(site.placement.array(value), [value], [Layout.of(value.size)]))
    return stores


def _places(whole: Value) -> list[Layout]:
    assert isinstance(whole.node.op, Assemble)
    return [Layout.of(whole.size, ((place, whole.shape),)) for place in whole.node.op.places]


def plain_results(site: Site) -> list[Value]:
    return [v for v in site.group.results if v in site.placement.in_memory and not isinstance(v.node.op, Reduce)]


def reduced_results(site: Site) -> list[Value]:
    return [value for value in site.group.results if isinstance(value.node.op, Reduce)]


def _reached(site: Site, steps: Iterable[tuple[Value, Path]]) -> Iterator[tuple[Value, Path]]:
    """These values and all that they are computed from, with their paths."""
    waiting, seen = [*steps], set[tuple[Value, Path]]()
    while waiting:
        value, path = step = path_to(*waiting.pop(), site.group.inputs)
        if step not in seen:
            seen.add(step)
            yield step
            if value not in site.group.inputs:
                waiting += inputs_along(value.node, path)


def _code_for(
    site: Site, size: int, whole: int, stores: Sequence[_Store], terms: Sequence[tuple[Value, Path]] = ()
) -> Expression:
    """For a kernel over `size` entries, with lines that divide `whole`."""
    target, inputs = site.target, site.group.inputs
    steps = [*_reached(site, [*terms, *((value, ()) for store in stores for value in store.values)])]
    layouts = [Layout.of(v.size, path) for v, path in steps if v in inputs or isinstance(v.node.op, Iota)]
    layouts += [place for store in stores for place in store.places]
    length, cuts = line_length(target, whole, layouts), cuts_of(region_of(path) for _, path in steps)
    reads_through = any(isinstance(value.node.op, Assemble) and value not in inputs for value, _ in steps)
    if not (reads_through or terms):
        if rhythm := rhythm_of(target, size, layouts, len(steps)):
            return PeriodicExpression(target, inputs, site.placement.array, rhythm)
        if tiling := tiling_for(target, length, [Layout.of(v.size, path) for v, path in steps if v in inputs]):
            return TiledExpression(target, inputs, site.placement.array, tiling)
    if not reads_through and not _gains_by_stretches(site, size, length, layouts):
        return site.expression(length)
    length, written = line_between(cuts, length, whole), {store.array for store in stores}
    longest = _SHORT_STRETCH if terms and not cuts else _LONG_STRETCH
    return PiecewiseExpression(target, inputs, site.placement.array, Lines(size, length, cuts, longest), written)


def _gains_by_stretches(site: Site, size: int, length: int, layouts: Iterable[Layout]) -> bool:
    """Addresses are then worked out once for a line, short strides become shuffles, and each stretch has a total."""
    target, space = site.target, site.group.space
    if target.width == 1 or target.free or (space and not runs_along_lines(space)):
        return False
    has_short_strides = any(1 < (layout.stride_within(length) or 0) <= WIDEST_STRIDE for layout in layouts)
    return has_short_strides or (length > target.width and (length < size or space is not None))


def _map(site: Site, size: int, stores: Sequence[_Store]) -> GeneratedLaunch:
    _require_indexable(size)
    target, code = site.target, _code_for(site, size, size, stores)
    # A CPU goes over a single line, whose length is then left to run time.
    is_flat = target.shapes == "cpu" and code.length == size > 1 and not code.has_zones
    if is_flat:
        code.length_code = "length"
    change = None if isinstance(code, TiledExpression | PeriodicExpression) else _place_of_change(site, stores)
    for _ in code.zones():
        with nullcontext() if change is None else code.only_if(change):
            _store(code, stores)
    lines = size // code.length
    vectors = lines * ceil_div(code.length, target.width)
    if isinstance(code, TiledExpression):
        return _in_tiles(target, code, size, vectors)
    is_apart = not (code.moves_in_fours and code.length % 4 == 0)
    span = gpu_span(target, size if is_apart else code.length, size)
    grid = spread(target, vectors // span)
    if is_flat:
        return launch_of("map", code, grid, vectors, {"ENTRIES": size})
    constants = {"LENGTH": code.length_code, "STRETCH": code.stretch, "SPAN": span, "APART": is_apart and span > 1}
    return launch_of("map", code, grid, vectors, {"LINES": lines}, **constants)


def _place_of_change(site: Site, stores: Sequence[_Store]) -> Value | None:
    """Where the stores overwrite whole rows of their arrays and keep the rest, as in a key-value cache."""
    conditions = set()
    for array, (value, *others), _ in stores:
        if others or value in site.group.inputs or value.node.op != WHERE:
            return None
        condition, _, old = value.node.inputs
        keeps_the_rest = old in site.group.inputs and site.placement.array(old) is array
        by_rows = isinstance(condition.node.op, Broadcast) and condition.node.inputs[0].shape[-1:] == (1,)
        if not (keeps_the_rest and by_rows and value.shape[-1] >= _ROW_WORTH_A_BRANCH):
            return None
        conditions.add(condition)
    return conditions.pop() if len(conditions) == 1 else None


def _in_tiles(target: Target, code: TiledExpression, size: int, vectors: int) -> GeneratedLaunch:
    (rows, middle, length), (tall, wide) = code.tiling, tile_shape(target, code.tiling)
    strip = min(ceil_div(length, wide), _TILES_IN_A_STRIP) if target.shapes == "cpu" else 1
    planes = size // (rows * length)
    tiles = planes * ceil_div(rows, tall) * round_up(ceil_div(length, wide), strip)
    grid = spread(target, tiles, least=8) if target.shapes == "cpu" else Grid(tiles, group_size(target, 256))
    constants = {"ROWS": rows, "MIDDLE": middle, "LENGTH": length, "TALL": tall, "WIDE": wide, "STRIP": strip}
    return launch_of("tile", code, grid, vectors, {"PLANES": planes}, **constants, **{"TILES(X)": " ".join(code.tiles)})


def gpu_span(target: Target, length: int, size: int) -> int:
    """A GPU's work-item takes four neighbours, which load as one, if there are enough to go round."""
    return 4 if target.shapes == "gpu" and length % 4 == 0 and size >= _LEAST_IN_FOURS else 1


def _reduce(
    target: Target,
    code: Expression,
    space: tuple[int, int, int],
    sums: list[Value],
    names: list[str],
    arrays: list[Array],
) -> Iterator[Launch]:
    _require_indexable(math.prod(space))
    (outer, reduced, inner), vectors = space, ceil_div(code.length, target.width)
    along_lines, on_cpu = inner == 1, target.shapes == "cpu"
    span = ceil_div(vectors, ceil_div(vectors, 4)) if on_cpu and not along_lines else 1
    total_bytes = sum(max(4, value.dtype.itemsize) for value in sums)
    has_room_for_fours = 4 * total_bytes * group_size(target, 256) <= target.local_memory
    if not (on_cpu or along_lines) and code.moves_in_fours and has_room_for_fours:
        span = gpu_span(target, code.length, math.prod(space) // _STEPS_PER_PART["gpu"])
    lines = outer * max(1, inner // code.length)
    steps, jobs = (
        (reduced // code.length * vectors, lines) if along_lines else (reduced, lines * ceil_div(vectors, span))
    )
    across, team = column_teams(target, jobs, steps)
    if along_lines and not on_cpu:
        team = 1 if steps < _SHORTEST_SHARED_LINE else row_team(target, steps)
        across = min(group_size(target, 256) // team, group_size(target, jobs))
    longest = _STEPS_PER_PART[target.shapes] if jobs * team < _ENOUGH_JOBS[target.shapes] else _LONGEST_PART
    parts = floor_power_of_two(min(_MOST_PARTS[target.shapes], steps // (team * longest)))
    results = arrays if parts == 1 else [Array.temporary([parts, outer * inner], value.dtype) for value in sums]
    table, floats = [], []
    run = max(1, _RUN * target.width // code.stretch)
    is_long = outer == 1 or bool(target.free) or steps > run * team  # sizes that come at run time may be any
    for value, name, array in zip(sums, names, results, strict=True):
        pointer = code.pointer(array, value.dtype, writes=True)
        kinds = f"{vector_type(value.dtype)}, {number_type(value.dtype).suffix}"
        table.append(f"X({kinds}, {pointer}, {name}, {_combine(value)}, {_neutral(code, value)})")
        if is_long and _combine(value) == "SUM":
            floats.append(f"X({vector_type(value.dtype)}, {pointer})")
    grid = Grid(ceil_div(parts * jobs, across), across * team)
    # The outermost size is the one that follows the batch.
    fixed = {"LINES": lines, "TERMS": reduced // code.length if along_lines else reduced, "MIDDLE": lines // outer}
    sizes = {name: fixed.pop(name) for name in ["LINES" if outer > 1 else "TERMS"]}
    yield launch_of(
        "reduce", code, spread(target, parts * jobs, max(1, 64 // (steps * span))) if on_cpu else grid,
        jobs * steps * span, sizes,
        LENGTH=code.length_code, STRETCH=code.stretch, ALONG_LINES=along_lines, PARTS=parts, SPAN=span, TEAM=team,
        RUN=run if floats else 0,
        **{name: size_code(size, target.free) for name, size in fixed.items()},
        **{"REDUCTIONS(X)": " ".join(table), "SUMS(X)": " ".join(floats)},
    )  # fmt: skip
    if parts > 1:
        yield from add_parts(target, sums, results, arrays)


def add_parts(target: Target, sums: list[Value], parts: Sequence[Array], arrays: list[Array]) -> Iterator[Launch]:
    """Finishes reductions whose `parts` each have a row for each part."""
    count, size = parts[0].shape
    loaded = {emit(Load(a), (), a.shape, value.dtype): a for value, a in zip(sums, parts, strict=True)}
    final = Expression(target, loaded, loaded.__getitem__, size if size > 1 else count)
    names = [*map(final.name, loaded)]
    if size == 1:
        pairs = zip(names, sums, strict=True)
        names = [final.only_within_the_line(name, _neutral(final, value), value.dtype) for name, value in pairs]
    return _reduce(target, final, (1, count, size), sums, names, arrays)


def _combine(result: Value) -> str:
    assert isinstance(result.node.op, Reduce)
    return combination(result.node.op.kind, result.dtype)


def _neutral(code: Expression, result: Value) -> str:
    assert isinstance(result.node.op, Reduce)
    if result.dtype == BOOL:
        return code.number(result.node.op.kind in ("prod", "min"), BOOL)
    return code.number(neutral(result.node.op.kind, result.dtype), result.dtype)


def launch_of(
    kernel: str, code: Expression, grid: int | Grid, vectors: int, sizes: Mapping[str, int], **constants: object
) -> GeneratedLaunch:
    return GeneratedLaunch(
        f"generated/{kernel}.cl",
        kernel if kernel == "stages" else f"{kernel}_lines",
        grid=grid,
        reads=code.reads,
        updates=code.updates,
        writes=code.writes,
        dtype=FLOAT,  # the statements name their types themselves
        constants=constants | kernel_macros(code),
        sizes=sizes,
        includes=code.includes,
        vectors=vectors,
        types=code.types,
    )


def kernel_macros(code: Expression) -> dict[str, object]:
    """For a kernel whose PARAMETERS are all generated."""
    *others, last = code.updates + code.writes
    return macros(code) | {"WRITES(X)": code.listed(others), "LAST_WRITE(X)": code.listed([last])}


def _require_indexable(size: int) -> None:
    if size > MAX_ELEMENTS:
        raise BadFormatError(f"it goes over {size:,} values at once, and the limit is {MAX_ELEMENTS:,}.")
