"""The pass that finds `argmax`, `argmin` and the head of an `argsort` along rows, for which a CPU has tuned kernels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from veles_lite.array import Values
from veles_lite.compiler.graph import Graph, unshaped
from veles_lite.compiler.inlining import is_inlinable
from veles_lite.compiler.layouts import Layout, path_to
from veles_lite.devices.device import Target
from veles_lite.kernels.free_sizes import is_free
from veles_lite.kernels.launch import floor_power_of_two
from veles_lite.ops.elementwise import operands_of
from veles_lite.ops.graph import INT, Node, Operation, Value, emit
from veles_lite.ops.leaves import Iota, number_of
from veles_lite.ops.reductions import Reduce
from veles_lite.ops.slicing import Slice
from veles_lite.ops.sorting import Sort

_SHORTEST_ROW, _MOST_CANDIDATES = 16, 4096


@dataclass(frozen=True)
class FirstExtreme(Operation):
    """`argmax` or `argmin` along the last axis."""

    is_largest: bool

    def compute(self, node: Node, *inputs: Values) -> Values:
        (x,) = inputs
        places: Values = (x.argmax if self.is_largest else x.argmin)(-1, keepdims=True)
        return places


@dataclass(frozen=True)
class SortedHead(Operation):
    """The first places that a `Sort` gives."""

    sort: Sort
    count: int

    def compute(self, node: Node, *inputs: Values) -> Values:
        return self.sort.compute(node, *inputs)[..., : self.count]

    @property
    def candidates(self) -> int:
        """How many values the kernel sorts at once: at least half as many again as it gives."""
        return max(32, floor_power_of_two(3 * self.count))


def find_selections(graph: Graph, target: Target) -> Graph:
    def rule(node: Node, inputs: Sequence[Value]) -> Sequence[Value] | None:
        if node.scope.on_host or not inputs or not inputs[0].ndim or is_free(inputs[0].shape[-1], target.free):
            return None
        if isinstance(node.op, Slice) and len(graph.users[node.inputs[0]]) == 1:
            return _sorted_head(node.op, inputs[0])
        return _first_extreme(inputs[0]) if node.op == Reduce("min", (inputs[0].ndim - 1,)) else None

    return graph.rewritten(rule) if any(rule(node, node.inputs) for node in graph.nodes) else graph


def _sorted_head(taken: Slice, places: Value) -> Sequence[Value] | None:
    sort, (*outer, head) = places.node.op, taken.ranges
    if not isinstance(sort, Sort) or not sort.gives_places or head != range(len(head)):
        return None
    (x,), op = places.node.inputs, SortedHead(sort, len(head))
    takes_all_rows = outer == [range(size) for size in x.shape[:-1]]
    is_worthwhile = op.candidates <= min(_MOST_CANDIDATES, x.shape[-1] // 3)
    if not (takes_all_rows and is_worthwhile and x.dtype.itemsize == 4):
        return None
    return [emit(op, [x], (*x.shape[:-1], op.count), INT)]


def _first_extreme(candidates: Value) -> Sequence[Value] | None:
    """If their least is `where((x == max(x)) | (x != x), places, last place)`, as `argmax` writes it."""
    if not (chosen := operands_of(candidates, "where")) or not (tests := operands_of(chosen[0], "bitwise_or")):
        return None
    if not (equal := operands_of(tests[0], "equal")) or not (unequal := operands_of(tests[1], "not_equal")):
        return None
    (x, repeated), (_, places, otherwise), length = equal, chosen, candidates.shape[-1]
    rows, (extreme, extreme_path), (counted, counted_path) = x.size // length, path_to(repeated), path_to(places)
    kinds = [kind for kind in ("max", "min") if extreme.node.op == Reduce(kind, (x.ndim - 1,))]
    if not kinds or any(own is not x for own in (*unequal, *extreme.node.inputs)):
        return None
    is_argmax = (
        Layout.of(extreme.size, extreme_path).split((rows, length)).dims == ((rows, int(rows > 1)), (length, 0))
        and Layout.of(counted.size, counted_path).split((rows, length)).dims == ((rows, 0), (length, 1))
        and isinstance(counted.node.op, Iota)
        and (counted.size, counted.dtype, number_of(otherwise)) == (length, INT, length - 1)
    )
    # A generated kernel needs no memory for what it can compute in passing.
    is_in_memory = not is_inlinable(unshaped(x).node)
    if not (is_argmax and is_in_memory and length >= _SHORTEST_ROW and x.dtype.itemsize >= 4):
        return None
    return [emit(FirstExtreme(kinds == ["max"]), [x], (*x.shape[:-1], 1), INT)]
