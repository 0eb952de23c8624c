"""The pass that updates a large table by the few rows that a scatter names, as a step on an embedding does.

The scatter's entries are summed for each distinct row, and the update is computed on those rows alone. The others get
the update for a gradient of zero, which for plain SGD is none at all. The table of zeros never exists.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from veles_lite.compiler.graph import Graph, copied
from veles_lite.compiler.sealing import LEAST_MOMENT, is_sealed
from veles_lite.ops.assembly import concatenate
from veles_lite.ops.creation import arange
from veles_lite.ops.elementwise import Elementwise, Foreign, operands_of, where
from veles_lite.ops.gathering import Gather, ScatterAdd
from veles_lite.ops.graph import Node, Value, emit, scoped
from veles_lite.ops.leaves import Load, Store, number_of, scalar
from veles_lite.ops.norms import SumOfSquares
from veles_lite.ops.sorting import searchsorted, sort
from veles_lite.ops.views import Broadcast, View, broadcast_to, with_shape

LEAST_TABLE = 2**16
"""In entries. A smaller one stays in the cache, where a pass over it costs less than a few more launches."""
# A row costs about as much as so many passes over it, and sorting its index as much as so many more entries.
_PASSES_PER_ROW, _ENTRIES_PER_INDEX = 4, 32


@dataclass(frozen=True)
class StoreRows(Store):
    """Puts (count, inner) values into the array's rows that its second input names, once each. The others stay."""


class Rows(NamedTuple):
    """A table of zeros, to whose rows `indices` the (count, inner) `entries` are added."""

    entries: Value
    indices: Value

    def whole(self, shape: tuple[int, ...]) -> Value:
        entries = with_shape(self.entries, (len(self.indices), *shape[1:]))
        return emit(ScatterAdd(0, False, shape), [entries, self.indices], shape)


def has_few_rows(table: Value) -> bool:
    """Whether it is a sum of scatters into a small part of its rows."""
    if table.padded_size < LEAST_TABLE or not (scatters := _scatters(table)):
        return False
    count, inner = sum(node.inputs[1].padded_size for node in scatters), table.padded_size // table.padded_shape[0]
    return _PASSES_PER_ROW * count * (inner + _ENTRIES_PER_INDEX) <= table.padded_size


def rows_of(table: Value) -> Rows:
    """Of one that `has_few_rows`."""
    scatters, inner = _scatters(table), table.padded_size // table.padded_shape[0]
    indices = [with_shape(node.inputs[1], (node.inputs[1].padded_size,)) for node in scatters]
    entries = [with_shape(node.inputs[0], (len(own), inner)) for node, own in zip(scatters, indices, strict=True)]
    return Rows(concatenate(entries), concatenate(indices)) if len(scatters) > 1 else Rows(*entries, *indices)


def _scatters(table: Value) -> list[Node]:
    """Its terms, if all are scatters of whole rows."""
    found, waiting, seen = [], [table], set[Value]()
    while waiting:
        node = (value := waiting.pop()).node
        if value in seen or node.scope.on_host or node.scope.region != table.node.scope.region:
            return []
        seen.add(value)
        if operands_of(value, "add"):
            waiting += node.inputs[::-1]
        elif isinstance(node.op, ScatterAdd) and not (node.op.along or node.op.axis) and value.dtype.kind == "f":
            found.append(node)
        else:
            return []
    return found


def update_by_rows(graph: Graph) -> Graph:
    """It gives the same graph if there is nothing to do."""
    tables = _tables_in_updates(graph)
    if not tables:
        return graph
    summed: dict[Value, Rows] = {}

    def sum_by_rows(node: Node, inputs: Sequence[Value]) -> Sequence[Value] | None:
        if isinstance(node.op, SumOfSquares):
            return copied(node, [summed[x].entries if x in summed else x for x in inputs])
        if node.outputs[0] not in tables:
            return None
        (table,) = copied(node, inputs)
        rows = _distinct(rows_of(table), len(table))
        summed[table := rows.whole(table.shape)] = rows
        return [table]

    graph = graph.rewritten(sum_by_rows)
    replacements: dict[Node, list[tuple[Store, list[Value]]]] = {}
    for table, rows in summed.items():
        replacements |= _Update(graph, table).by_rows(rows)
    stores = []
    for node in (node for node in graph.nodes if isinstance(node.op, Store)):
        with scoped(node.scope):
            stores += [Node(op, inputs, ()) for op, inputs in replacements.get(node, [(node.op, node.inputs)])]
    return Graph(stores, graph.labels)


def _tables_in_updates(graph: Graph) -> set[Value]:
    if not any(isinstance(node.op, ScatterAdd) for node in graph.nodes):
        return set()
    sparse = {y for node in graph.nodes for y in node.outputs if has_few_rows(y)}
    terms = {x for table in sparse for x in table.node.inputs}
    updates = [_Update(graph, table) for table in sparse - terms]
    claims = Counter(node for update in updates for node in update.dependent)
    return {own.table for own in updates if own.is_in_place() and all(claims[node] == 1 for node in own.dependent)}


def _distinct(rows: Rows, length: int) -> Rows:
    """The same table, with each row named once. The spare indices are out of range, and their entries are zero."""
    count, indices = len(rows.indices), where(rows.indices < 0, rows.indices + length, rows.indices)
    is_inside = (indices >= 0) & (indices < length)
    in_order, places = sort(where(is_inside, indices, length)), arange(count)
    slots = where(is_inside, searchsorted(in_order, indices), count)
    before = concatenate([in_order[:1], in_order[:-1]]) if count > 1 else in_order
    is_first = (places == 0) | (in_order != before)
    return Rows(Rows(rows.entries, slots).whole(rows.entries.shape), where(is_first, in_order, length))


class _Update:
    """All that is computed from a table entry by entry, and stored."""

    def __init__(self, graph: Graph, table: Value) -> None:
        self.table = table
        reached = {table}
        self.dependent: list[Node] = []
        for node in graph.nodes:
            if not reached.isdisjoint(node.inputs):
                if isinstance(node.op, SumOfSquares) and reached.intersection(node.inputs) == {table}:
                    continue
                self.dependent.append(node)
                reached.update(node.outputs if isinstance(node.op, Elementwise) else ())
        # What the same code computes from the old values, such as a decayed moment, is computed on the rows too.
        scopes, needed = {node.scope for node in self.dependent}, {x for node in self.dependent for x in node.inputs}
        self._computed: list[Node] = []
        for node in reversed(graph.nodes):
            is_own = isinstance(node.op, Elementwise) and node.scope in scopes and node is not table.node
            if is_own and node.outputs[0] in needed:
                self._computed.insert(0, node)
                needed.update(node.inputs)
        self._operands = needed - {table, *(node.outputs[0] for node in self._computed)}

    def is_in_place(self) -> bool:
        """Whether all that comes of the table ends in arrays whose old values it is computed from."""
        region = self.table.node.scope.region
        gathered = [x for x in self._operands if not _is_uniform(x)]
        if any(x.dtype != self.table.dtype or isinstance(x.node.op, View) for x in gathered):
            return False
        loaded = {x.node.op.array for x in gathered if isinstance(x.node.op, Load) and x.node.scope.region == region}
        for node in self.dependent:
            is_an_update = isinstance(node.op, Store) and node.op.array in loaded
            if node.scope.on_host or node.scope.region != region:
                return False
            if not (is_an_update or isinstance(node.op, Elementwise)):
                return False
        return bool(self.dependent)

    def by_rows(self, rows: Rows) -> dict[Node, list[tuple[Store, list[Value]]]]:
        """What takes the place of each store. The old rows are read first, so the rest can be updated in place."""
        shape = rows.entries.shape
        on_rows = {self.table: rows.entries}
        for node in self._computed:
            with scoped(node.scope):
                for x in (x for x in node.inputs if x not in on_rows):
                    on_rows[x] = _rows_from(x, rows)
                (y,) = node.outputs
                on_rows[y] = emit(node.op, [on_rows[x] for x in node.inputs], shape, y.dtype)
        with scoped(self.table.node.scope):
            elsewhere = {self.table: _filled(0, self.table)}
        stores: dict[Node, list[tuple[Store, list[Value]]]] = {}
        for node in self.dependent:
            inputs = [elsewhere.get(x, x) for x in node.inputs]
            if isinstance(node.op, Store):
                stores[node] = [(node.op, inputs), (StoreRows(node.op.array), [on_rows[node.inputs[0]], rows.indices])]
                continue
            with scoped(node.scope):
                simpler = _without_zeros(node, inputs)
                elsewhere[node.outputs[0]] = copied(node, inputs)[0] if simpler is None else simpler
        return stores


def _rows_from(x: Value, rows: Rows) -> Value:
    shape = rows.entries.shape
    if _is_uniform(x):
        return broadcast_to(with_shape(x.node.inputs[0], ()), shape)
    return emit(Gather(0, False), [with_shape(x, (len(x), shape[1])), rows.indices], shape)


def _without_zeros(node: Node, inputs: Sequence[Value]) -> Value | None:
    """A rate or a scale counts as finite here, and an optimizer's divisor with an epsilon in it as not zero."""
    (y,), numbers, op = node.outputs, [*map(number_of, inputs)], node.op
    if None not in numbers and not isinstance(op, Foreign):
        with np.errstate(all="ignore"):
            known = op.compute(node, *(np.array(number, x.dtype) for number, x in zip(numbers, inputs, strict=True)))
        return _filled(np.asarray(known, y.dtype).item(), y)
    match op, inputs, numbers:
        case (Elementwise("add" | "subtract"), [x, _], [_, 0]) | (Elementwise("add"), [_, x], [0, _]):
            return x
        case (Elementwise("multiply"), [x, factor], [0, _]) | (Elementwise("multiply"), [factor, x], [_, 0]):
            return x if _is_uniform(factor) else None
        case Elementwise("divide"), [x, divisor], [0, _] if is_sealed(node.scope):
            terms = divisor.node.inputs if operands_of(divisor, "add") else [divisor]
            return x if any(_is_uniform(term) and number_of(term) != 0 for term in terms) else None
        case Elementwise("where"), [is_tiny, _, moment], [_, 0, _] if is_sealed(node.scope):
            # The step that stored the moment has flushed it.
            flushes = operands_of(is_tiny, "less") and number_of(is_tiny.node.inputs[1]) == LEAST_MOMENT
            return moment if flushes and isinstance(moment.node.op, Load) else None
    return None


def _filled(number: float, like: Value) -> Value:
    return broadcast_to(scalar(number, like.dtype), like.shape)


def _is_uniform(x: Value) -> bool:
    return isinstance(x.node.op, Broadcast) and x.node.inputs[0].size == 1
