"""The pass that merges neighbouring, independent, flat elementwise launches into one. See ocl/generated/merged.cl.

Parts whose code differs only in its length, arrays and float constants are of one kind, and share one loop.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence

from veles_lite.array import Array
from veles_lite.compiler.expressions import Expression
from veles_lite.compiler.layouts import Layout, Path
from veles_lite.compiler.lowering.chunks import choose_part, chunk_count, chunked_launch, over_the_chunk
from veles_lite.compiler.lowering.generated import GeneratedLaunch, store_all
from veles_lite.compiler.lowering.site import Site
from veles_lite.compiler.lowering.stages import can_be_staged
from veles_lite.compiler.planned import PlannedArray
from veles_lite.compiler.sealing import is_sealed
from veles_lite.devices.device import Target
from veles_lite.kernels.launch import Launch
from veles_lite.kernels.number_types import number_type
from veles_lite.kernels.source import literal
from veles_lite.ops.graph import INT, DType, Value
from veles_lite.ops.leaves import Iota, Scalar, number_of

_MOST_KINDS = 8


def merged(launches: Iterable[Launch], target: Target) -> Iterator[Launch]:
    run: list[GeneratedLaunch] = []
    read: set[Array | None] = set()
    written: set[Array | None] = set()
    for launch in launches:
        flat, outputs = _is_flat(launch), {*launch.updates, *launch.writes}
        if not (flat and written.isdisjoint(launch.arrays) and read.isdisjoint(outputs)):
            yield from _merge_run(run, target)
            run, read, written = [], set(), set()
        if flat and isinstance(launch, GeneratedLaunch):
            run.append(launch)
            read.update(launch.reads)
            written.update(outputs)
        else:
            yield launch
    yield from _merge_run(run, target)


def _is_flat(launch: Launch) -> bool:
    """Whether each operand is read entry by entry, or as one number for all entries."""
    if not isinstance(launch, GeneratedLaunch) or launch.site is None:
        return False
    group = launch.site.group
    if not (launch.site.fused or is_sealed(group.scope)) or any(isinstance(node.op, Iota) for node in group.nodes):
        return False
    views = (Layout.of(value.size, path) for value, paths in group.inputs.items() for path in paths if path)
    plain_types = all(dtype.itemsize >= 4 for dtype in launch.types.values())
    return launch.is_built_in and plain_types and all(map(_is_one_number, views))


def _is_one_number(layout: Layout) -> bool:
    return layout.below is None and not any(dim.stride for dim in layout.dims)


def _merge_run(run: Sequence[GeneratedLaunch], target: Target) -> Iterator[Launch]:
    # Only a merged launch reads planned numbers without an upload, so that is worth it even for one part.
    planned = any(isinstance(array, PlannedArray) for launch in run for array in launch.reads)
    if not planned and (len(run) < 2 or can_be_staged(run, target)):
        yield from run
        return
    kinds: dict[Hashable, list[_Part]] = {}
    arrays: set[Array] = set()
    for part in (_Part(launch.site) for launch in run if launch.site):
        more = arrays | {*part.types}
        arguments = len(more) + sum(isinstance(array, PlannedArray) for array in more)  # each brings a clock
        if arguments > target.argument_limit or len({*kinds, part.kind}) > _MOST_KINDS:
            yield _launch([*kinds.values()], target)
            kinds, more = {}, {*part.types}
        kinds.setdefault(part.kind, []).append(part)
        arrays = more
    yield _launch([*kinds.values()], target)


class _Part(Expression):
    """The code of a flat group. Its `length`, its pointers and its float `numbers` are variables."""

    POINTER = "row"

    def __init__(self, site: Site) -> None:
        super().__init__(site.target, site.group.inputs, site.placement.array, site.group.size)
        self.group = site.group
        self.numbers: dict[str, Value] = {}
        store_all(site, self)
        self.kind: Hashable = (*self.variables().items(), *self.prologue, *self.statements)

    def variables(self) -> dict[str, str]:
        """With their C types."""
        pointers = {
            name: f"GLOBAL {'' if array in self._stored else 'const '}{number_type(self.types[array]).entry}*"
            for array, name in self._arguments.items()
        }
        return pointers | {name: number_type(value.dtype).entry for name, value in self.numbers.items()}

    def bind_to(self, kernel: Expression) -> dict[str, str]:
        """Make its arrays arguments of the kernel, and give the values of its variables."""
        values = {name: literal(number_of(value), value.dtype) for name, value in self.numbers.items()}
        for array, name in self._arguments.items():
            if isinstance(array, PlannedArray):
                values[name] = f"{kernel.pointer(array.table, array.table.dtype)}_row"
                continue
            if array in self._loaded:
                values[name] = kernel.pointer(array, self.types[array])
            if array in self._stored:
                values[name] = kernel.pointer(array, self.types[array], writes=True)
        return values

    def store(self, variable: str, dtype: DType, array: Array, layout: Layout) -> None:
        pointer = self.pointer(array, dtype, writes=True)
        self.add(f"store_row{self._suffix(array)}({pointer}, at, length, {variable});")

    def _define(self, value: Value, path: Path) -> str:
        vector = self.vector_of(value.dtype)
        if value in self._in_memory:
            pointer = self.pointer(array := self._array_of(value), value.dtype)
            if not path:
                return self._variable(vector, f"load_row{self._suffix(array)}({pointer}, at, length)")
            return self._variable(vector, f"({vector})({pointer}[{Layout.of(value.size, path).offset}])", uniform=True)
        if isinstance(value.node.op, Scalar) and value.dtype.kind == "f":
            name = f"number{len(self.numbers)}"
            self.numbers[name] = value
            return self._variable(vector, f"({vector})({name})", uniform=True)
        return super()._define(value, path)


def _launch(kinds: Sequence[Sequence[_Part]], target: Target) -> Launch:
    kernel, groups = Expression(target, (), dict[Value, Array]().__getitem__, 1), 0
    for parts in kinds:
        code, sizes = parts[0], [part.length for part in parts]
        end = groups + chunk_count(target, sizes)
        kernel.add(f"if (GROUP_ID >= {groups} && GROUP_ID < {end}) {{")
        kernel.statements += choose_part(
            target, code.variables(), [part.bind_to(kernel) for part in parts], sizes, groups
        )
        kernel.statements += [*code.prologue, *over_the_chunk(target, sizes, code.statements), "}"]
        kernel.includes += [file for file in code.includes if file not in kernel.includes]
        groups = end
    clocks = []
    for array in dict.fromkeys(array for parts in kinds for part in parts for array in part.reads):
        if isinstance(array, PlannedArray):
            clock = array.clock(kinds[0][0].group, groups)
            kernel.pointer(clock, INT)
            table, cells = kernel.pointer(array.table, array.table.dtype), kernel.pointer(clock, INT, writes=True)
            entry = number_type(array.table.dtype).entry
            clocks.append(f"X({entry}, {table}, {array.table.shape[0]}, {array.size}, {cells})")
    return chunked_launch("merged", target, kernel, groups, **{"CLOCKS(X)": " ".join(clocks)})
