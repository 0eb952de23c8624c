"""The pass that gathers nodes into kernels.

Elementwise values join the kernel that makes their input: as a product's epilogue, or beside a reduction. Kernels that
read the same array become one. On a CPU, an epilogue also sums over all but the last axis, as for a bias's gradient.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from veles_lite.array import Array
from veles_lite.compiler.graph import Graph, unshaped
from veles_lite.compiler.inlining import (
    MOST_OPERANDS,
    MOST_OPERATIONS,
    Assembly,
    assembly_of,
    choose_roots,
    is_inlinable,
    is_simple,
    pooled_products,
    runs_along_lines,
)
from veles_lite.compiler.layouts import Path, Placed, path_to
from veles_lite.compiler.patterns import operands, reduction_space, sums_the_columns, unpooled_operand
from veles_lite.compiler.regions import inputs_along
from veles_lite.compiler.sealing import is_seal_between, is_sealed
from veles_lite.ops.convolution import Conv
from veles_lite.ops.elementwise import Elementwise, Foreign
from veles_lite.ops.graph import Node, Scope, Value
from veles_lite.ops.leaves import Constant, Load, Store
from veles_lite.ops.products import MatMul
from veles_lite.ops.reductions import Reduce
from veles_lite.ops.slicing import Assemble, Slice
from veles_lite.ops.views import View

SMALL_BYTES = 64 * 1024
"""A smaller array stays readable wherever that costs no launch."""
_FEW_ENTRIES = 16
"""An operand that is repeated so often stays in the cache."""


@dataclass(eq=False)
class Group:
    """What one launch computes, or the few launches of one tuned operation. A store is a group too."""

    scope: Scope
    anchor: Node | None = None
    """The tuned operation. Without one, the kernel is generated."""
    pool: Node | None = None
    """The selecting pool that is fused into the anchor's epilogue."""
    producer: Group | None = None
    """What the anchor's kernel computes its first operand by. See producers.py."""
    opposite: Node | None = None
    """The other direction of a recurrent anchor. See both_ways.py."""
    results: dict[Value, None] = field(default_factory=dict)
    """In order. A list would compare values with ==, which is an operation."""
    inputs: dict[Value, set[Path]] = field(default_factory=dict)
    """What it reads from memory, and along which paths."""
    nodes: set[Node] = field(default_factory=set)
    in_place: set[Value] = field(default_factory=set)
    """The values that it computes at its own index."""
    size: int = 0
    space: tuple[tuple[int, int, int], Path] | None = None
    """The (outer, reduced, inner) sizes of its reductions, and the views that give that order."""

    @property
    def takes_an_epilogue(self) -> bool:
        return self.anchor is not None and isinstance(self.anchor.op, Conv | MatMul) and self.pool is None

    @property
    def assembles(self) -> bool:
        return any(isinstance(node.op, Assemble) for node in self.nodes)

    def absorb(self, other: Group) -> None:
        for value, paths in other.inputs.items():
            self.inputs.setdefault(value, set()).update(paths)
        self.results |= other.results
        self.inputs = {value: paths for value, paths in self.inputs.items() if value not in self.results}
        self.nodes |= other.nodes
        self.in_place |= other.in_place
        self.space = self.space or other.space


_WHOLE: Path = ((Elementwise("whole", id), ()),)
"""The path of a tuned operation's own operand, of which it may read any entry at any time."""


class Fusion:
    """`groups` are in running order. Of their results, those `in_memory` are written."""

    def __init__(self, graph: Graph, fuse: bool, *, on_cpu: bool = False, fixed_sizes: bool = True) -> None:
        self._epilogues_sum, self._fixed_sizes = on_cpu, fixed_sizes
        self.fuse, self._pooled = fuse, pooled_products(graph) if fuse else {}
        self._roots = choose_roots(graph, self._pooled, fuse, fixed_sizes)
        self.groups: list[Group] = []
        self._makers: dict[Value, Group] = {}
        self._readers: dict[Value, list[Group]] = {}
        for node in graph.nodes:
            if not isinstance(node.op, Load | Constant) and (not is_inlinable(node) or node.outputs[0] in self._roots):
                self._place(node, self._group_of(node))
        if fuse and on_cpu and fixed_sizes:
            for group in self.groups:
                self._spare_reads(group)
        self._drop_the_unread()
        self.in_memory = {value for group in self.groups for value in group.inputs}
        self._keep_the_small(graph.labels)

    def _group_of(self, node: Node) -> Group:
        assembly = assembly_of(node, self.fuse, self._fixed_sizes) if isinstance(node.op, Assemble) else None
        if assembly is Assembly.ABREAST:
            group = _expression(node.inputs, self._roots)
        elif is_inlinable(node) and assembly is not Assembly.BY_PARTS:
            group = _expression(node.outputs, self._roots - {*node.outputs})
        elif isinstance(node.op, Reduce):
            group = _expression(node.inputs, self._roots, (space := reduction_space(node))[1])
            group.space = space
        elif isinstance(node.op, Assemble) or (node.scope.on_host and node.outputs):
            group = _expression(node.inputs, self._roots)
            group.anchor, group.inputs = node, {value: {_WHOLE} for value in group.inputs}
        elif node in self._pooled:
            group = _expression(node.inputs[:1], self._roots)
            group.inputs |= {unshaped(value): {_WHOLE} for value in node.inputs[1:]}
        else:
            group = Group(node.scope, node, inputs={value: {_WHOLE} for value in operands(node, self.fuse)})
            group.nodes = {
                *filter(None, (unpooled_operand(node, place) for place in range(len(node.inputs) * self.fuse)))
            }
        group.scope, group.results = node.scope, dict.fromkeys(node.outputs)
        goes_over_an_input = group.space or not node.outputs or assembly is Assembly.ABREAST
        group.size = (node.inputs if goes_over_an_input else node.outputs)[0].size
        group.nodes.add(node)
        return group

    def _place(self, node: Node, new: Group) -> None:
        home = None
        if node in self._pooled:
            home = self._makers[self._pooled[node].outputs[0]]
            home.pool = home.pool or node
        elif (self.fuse or is_sealed(new.scope)) and new.anchor is None and not new.scope.on_host:
            home = self._home_for(new)
        if home is None:
            self.groups.append(home := new)
        else:
            if not self._is_ready_at(home, new):
                self.groups.remove(home)
                self.groups.append(home)
                home.scope = new.scope
            home.absorb(new)
        self._makers.update(dict.fromkeys(new.results, home))
        for value in new.inputs:
            self._readers.setdefault(value, []).append(home)
        if home is not new and home.anchor is None:
            self._join_the_related(home, new)

    def _join_the_related(self, home: Group, new: Group) -> None:
        """What has joined one generated kernel may link it to others."""
        makers = [self._makers[value] for value in new.inputs if value in self._makers]
        for other in dict.fromkeys([*makers, *self._siblings(new)]):
            if other is home or other.anchor is not None or other.size != home.size or other not in self.groups:
                continue
            first, second = sorted([home, other], key=self.groups.index)
            if _fits(first, second) and self._is_ready_at(first, second):
                home = self._join(first, second)
            elif _fits(first, second) and self._is_only_read_by(first, second):
                home = self._join(second, first)

    def _join(self, home: Group, other: Group) -> Group:
        self.groups.remove(other)
        home.absorb(other)
        self._makers.update(dict.fromkeys(other.results, home))
        for value in self._readers.keys() & {*other.inputs, *other.results}:
            self._readers[value] = [home if group is other else group for group in self._readers[value]]
        return home

    def _siblings(self, new: Group) -> list[Group]:
        """The generated kernels that read what it reads. Those that do so at the same index come first."""
        alike = [value for value, paths in new.inputs.items() if () in paths]
        shifted = [value for value, paths in new.inputs.items() if _is_read_in_order(value, paths, new.size)]
        return [group for value in alike + shifted for group in self._readers.get(value, ()) if group.anchor is None]

    def _is_only_read_by(self, maker: Group, reader: Group) -> bool:
        return all(group in (maker, reader) for value in maker.results for group in self._readers.get(value, ()))

    def _home_for(self, new: Group) -> Group | None:
        alike = [value for value, paths in new.inputs.items() if () in paths]
        makers = [self._makers[value] for value in alike if value in self._makers]
        for maker in sorted(makers, key=self.groups.index, reverse=True):
            unread = self._is_only_read_by(maker, maker)
            if _fits(maker, new, self._epilogues_sum) and (unread or self._is_ready_at(maker, new)):
                return maker
        return next((own for own in self._siblings(new) if _fits(own, new) and self._is_ready_at(own, new)), None)

    def _is_ready_at(self, home: Group, new: Group) -> bool:
        later = self.groups[self.groups.index(home) + 1 :]
        return not any(self._makers.get(value) in later for value in new.inputs)

    def _spare_reads(self, group: Group) -> None:
        """Computes a large input again if the kernel reads all its large operands anyway.

        So a batch norm's backward pass gets the mask of its ReLU from the norm's input.
        """
        if group.scope.on_host or is_sealed(group.scope) or (group.anchor and not group.takes_an_epilogue):
            return
        for value in [value for value, paths in group.inputs.items() if paths == {()}]:
            if not isinstance(value.node.op, Elementwise) or value.size * 4 < SMALL_BYTES or value.node.scope.on_host:
                continue
            again = _expression([value], self._roots - {value})
            large = {leaf: paths for leaf, paths in again.inputs.items() if leaf.size * _FEW_ENTRIES > value.size}
            is_at_hand = all(paths == {()} and () in group.inputs.get(leaf, ()) for leaf, paths in large.items())
            is_plain = all(map(is_simple, again.nodes)) and len(again.nodes | group.nodes) <= MOST_OPERATIONS
            if large and is_at_hand and is_plain and len(again.inputs | group.inputs) <= MOST_OPERANDS:
                del group.inputs[value]
                group.absorb(again)

    def _drop_the_unread(self) -> None:
        """Drops groups whose results nothing reads, such as an unpooling whose users all go by its offsets."""
        read: set[Value] = set()
        for group in self.groups[::-1]:
            if (group.anchor and isinstance(group.anchor.op, Store)) or not read.isdisjoint(group.results):
                read.update(group.inputs)
            else:
                self.groups.remove(group)

    def _keep_the_small(self, labels: dict[Array, Value]) -> None:
        """Also stores small outputs of layers where that costs no launch, so that users can read them."""
        for value in map(unshaped, labels.values()):
            if (maker := self._makers.get(value)) and maker.anchor is value.node and not maker.takes_an_epilogue:
                self.in_memory.update([value] if maker.pool is None and maker in self.groups else [])
        for value in (unshaped(value) for value in labels.values() if value.size * 4 < SMALL_BYTES):
            near = (g for g in self.groups if g.scope.region == value.node.scope.region and not g.scope.on_host)
            for group in (group for group in near if group.anchor is None or group.takes_an_epilogue):
                if value in group.results or (value in group.in_place and value not in self._makers):
                    group.results[value] = None
                    self._makers[value] = group
                    self.in_memory.add(value)
                    break


def _expression(values: Iterable[Value], roots: set[Value], path: Path = ()) -> Group:
    """All that it takes to compute these values from memory."""
    group, seen = Group(Scope()), set[tuple[Value, Path]]()
    waiting = [(value, path) for value in values]
    while waiting:
        value, path = waiting.pop()
        if isinstance(value.node.op, View) and value not in roots:
            group.nodes.add(value.node)
        if (step := path_to(value, path, roots)) in seen:
            continue
        seen.add(step)
        value, path = step
        if value in roots or not is_inlinable(value.node):
            group.inputs.setdefault(value, set()).add(path)
        else:
            group.nodes.add(value.node)
            group.in_place.update([value] if not path and isinstance(value.node.op, Elementwise | Assemble) else [])
            waiting += inputs_along(value.node, path)
    return group


def _is_read_in_order(value: Value, paths: Iterable[Path], size: int) -> bool:
    """Whether a kernel of this size reads much of it, through nothing but slices and shifts."""
    return 2 * value.size > size > 1 and all(isinstance(step, Slice | Placed) for path in paths for step, _ in path)


def _fits(home: Group, new: Group, epilogues_sum: bool = False) -> bool:
    if (home.scope.region, home.scope.on_host, home.size) != (new.scope.region, False, new.size):
        return False
    if is_seal_between(home.scope, new.scope) or (home.anchor and not home.takes_an_epilogue):
        return False
    if (
        home.anchor
        and new.space
        and not (epilogues_sum and sums_the_columns(home.anchor, next(iter(new.results)).node))
    ):
        return False
    spaces = [space for space in (home.space, new.space) if space]
    if any(path for _, path in spaces) or len({sizes for sizes, _ in spaces}) > 1:
        return False
    if (home.assembles or new.assembles) and (home.anchor or not all(map(runs_along_lines, spaces))):
        return False
    for value in home.results:
        if value in new.inputs and (new.inputs[value] != {()} or isinstance(value.node.op, Reduce)):
            return False
    nodes = home.nodes | new.nodes
    files = {node.op.source for node in nodes if isinstance(node.op, Foreign)}
    arrays = len({*home.inputs, *new.inputs, *home.results, *new.results})
    return len(files) < 2 and len(nodes) <= 2 * MOST_OPERATIONS and arrays <= 2 * MOST_OPERANDS
