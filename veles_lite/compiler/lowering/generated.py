"""Plans the kernels in ocl/generated/, whose statements are generated."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from veles_lite.array import MAX_ELEMENTS, Array
from veles_lite.compiler.expressions import Expression, line_length, macros, vector_type
from veles_lite.compiler.layouts import Layout, Path, path_to
from veles_lite.compiler.lowering.site import Site, lowers
from veles_lite.devices.device import Target
from veles_lite.errors import BadFormatError
from veles_lite.kernels.free_sizes import size_code
from veles_lite.kernels.launch import Grid, Launch, ceil_div, column_teams, floor_power_of_two, group_size, spread
from veles_lite.kernels.source import literal
from veles_lite.ops.elementwise import Elementwise
from veles_lite.ops.graph import FLOAT, DType, Value, emit
from veles_lite.ops.leaves import Iota, Load, scalar
from veles_lite.ops.reductions import Reduce, neutral
from veles_lite.ops.slicing import Assemble

_COMBINE = {"sum": "SUM", "prod": "PRODUCT", "max": "LARGER", "min": "SMALLER"}
_STEPS_PER_PART = {"cpu": 256, "gpu": 16}
_MOST_PARTS = {"cpu": 64, "gpu": 512}
# With so many results to share out, a sum is cut into parts only to keep it from outgrowing its terms.
_ENOUGH_JOBS, _LONGEST_PART = {"cpu": 64, "gpu": 2**16}, 4096
_LEAST_IN_FOURS = 2**17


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


def elementwise(site: Site) -> Iterator[Launch]:
    size, values = site.group.size, plain_results(site)
    code = _map_code(site, size, _layouts(site, values))
    store_all(site, code, values)
    yield replace(_map(site.target, code, size), site=site)


@lowers(Assemble)
def _assemble(site: Site, op: Assemble) -> Iterator[Launch]:
    """A launch for each part, after one for the gaps."""
    (whole,), (array,) = site.node.outputs, site.outputs
    parts = [
        (x, Layout.of(whole.size, ((at, whole.shape),))) for x, at in zip(site.node.inputs, op.places, strict=True)
    ]
    if sum(x.size for x in site.node.inputs) < whole.size:
        parts.insert(0, (scalar(op.fill, whole.dtype), Layout.of(whole.size)))
    for number, (value, place) in enumerate(parts):
        code = _map_code(site, place.size, [place, *_layouts(site, [value])])
        code.store(code.name(value), whole.dtype, array, place)
        launch = _map(site.target, code, place.size)
        yield replace(launch, updates=launch.writes, writes=()) if number else launch


def reduction(site: Site) -> Iterator[Launch]:
    assert site.group.space is not None
    (outer, reduced, inner), path = site.group.space
    sums = reduced_results(site)
    terms, others = [value.node.inputs[0] for value in sums], plain_results(site)
    length = line_length(site.target, inner if inner > 1 else reduced, _layouts(site, terms + others, path))
    code = site.expression(length)
    names = [code.name(term, path) for term in terms]
    store_all(site, code, others)
    yield from _reduce(site.target, code, (outer, reduced, inner), sums, names, [*map(site.placement.array, sums)])


def store_all(site: Site, code: Expression, values: list[Value]) -> None:
    """All loads come first, since a result may take the place of an operand."""
    for value, name in [(value, code.name(value)) for value in values]:
        code.store(name, value.dtype, site.placement.array(value), Layout.of(value.size))


def plain_results(site: Site) -> list[Value]:
    return [v for v in site.group.results if v in site.placement.in_memory and not isinstance(v.node.op, Reduce)]


def reduced_results(site: Site) -> list[Value]:
    return [value for value in site.group.results if isinstance(value.node.op, Reduce)]


def _layouts(site: Site, values: list[Value], path: Path = ()) -> Iterator[Layout]:
    """Of all that these values are computed from."""
    waiting, seen = [(value, path) for value in values], set[tuple[Value, Path]]()
    while waiting:
        value, path = step = path_to(*waiting.pop(), site.group.inputs)
        if step not in seen:
            seen.add(step)
            if value in site.group.inputs or isinstance(value.node.op, Iota):
                yield Layout.of(value.size, path)
            elif isinstance(value.node.op, Elementwise):
                waiting += [(source, path) for source in value.node.inputs]


def _map_code(site: Site, size: int, layouts: Iterable[Layout]) -> Expression:
    code = site.expression(line_length(site.target, size, layouts))
    if _is_flat(site.target, code, size):
        code.length_code = "length"
    return code


def _is_flat(target: Target, code: Expression, size: int) -> bool:
    """Whether a CPU goes over a single line, whose length is then left to run time."""
    return target.shapes == "cpu" and code.length == size > 1


def _map(target: Target, code: Expression, size: int) -> GeneratedLaunch:
    _require_indexable(size)
    lines = size // code.length
    vectors = lines * ceil_div(code.length, target.width)
    span = _gpu_span(target, code, size)
    grid = spread(target, vectors // span)
    if _is_flat(target, code, size):
        return launch_of("map", code, grid, vectors, {"ENTRIES": size})
    return launch_of("map", code, grid, vectors, {"LINES": lines}, LENGTH=code.length_code, SPAN=span)


def _gpu_span(target: Target, code: Expression, size: int) -> int:
    """A GPU's work-item takes four neighbours, which load as one, if there are enough to go round."""
    return 4 if target.shapes == "gpu" and code.length % 4 == 0 and size >= _LEAST_IN_FOURS else 1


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
    if not (on_cpu or along_lines) and 16 * len(sums) * group_size(target, 256) <= target.local_memory:
        span = _gpu_span(target, code, math.prod(space) // _STEPS_PER_PART["gpu"])
    lines = outer * max(1, inner // code.length)
    steps, jobs = (
        (reduced // code.length * vectors, lines) if along_lines else (reduced, lines * ceil_div(vectors, span))
    )
    across, team = column_teams(target, jobs, steps)
    if along_lines and not on_cpu:
        team = group_size(target, steps)
        across = min(group_size(target, 256) // team, group_size(target, jobs))
    longest = _STEPS_PER_PART[target.shapes] if jobs * team < _ENOUGH_JOBS[target.shapes] else _LONGEST_PART
    parts = floor_power_of_two(min(_MOST_PARTS[target.shapes], steps // (team * longest)))
    results = arrays if parts == 1 else [Array.temporary([parts, outer * inner], value.dtype) for value in sums]
    table = []
    for value, name, array in zip(sums, names, results, strict=True):
        assert isinstance(value.node.op, Reduce)
        kind, pointer = value.node.op.kind, code.pointer(array, value.dtype, writes=True)
        kinds = f"{vector_type(value.dtype)}, {'' if value.dtype == FLOAT else '_ints'}"
        table.append(
            f"X({kinds}, {pointer}, {name}, {_COMBINE[kind]}, {literal(_typed(neutral(kind, value.dtype), value))})"
        )
    grid = Grid(ceil_div(parts * jobs, across), across * team)
    # The outermost size is the one that follows the batch.
    fixed = {"LINES": lines, "TERMS": reduced // code.length if along_lines else reduced, "MIDDLE": lines // outer}
    sizes = {name: fixed.pop(name) for name in ["LINES" if outer > 1 else "TERMS"]}
    yield launch_of(
        "reduce", code, spread(target, parts * jobs, max(1, 64 // (steps * span))) if on_cpu else grid,
        jobs * steps * span, sizes,
        LENGTH=code.length_code, ALONG_LINES=along_lines, PARTS=parts, SPAN=span, TEAM=team,
        **{name: size_code(size, target.free) for name, size in fixed.items()},
        **{"REDUCTIONS(X)": " ".join(table)},
    )  # fmt: skip
    if parts > 1:
        yield from add_parts(target, sums, results, arrays)


def add_parts(target: Target, sums: list[Value], parts: Sequence[Array], arrays: list[Array]) -> Iterator[Launch]:
    """Finishes reductions whose `parts` each have a row for each part."""
    count, size = parts[0].shape
    loaded = {emit(Load(a), (), a.shape, value.dtype): a for value, a in zip(sums, parts, strict=True)}
    final = Expression(target, loaded, loaded.__getitem__, size if size > 1 else count)
    return _reduce(target, final, (1, count, size), sums, [*map(final.name, loaded)], arrays)


def _typed(number: float, like: Value) -> float:
    return float(number) if like.dtype == FLOAT else int(number)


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
