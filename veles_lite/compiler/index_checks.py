"""The pass that makes an index out of range an error, where a lookup of integers would otherwise give a plain 0.

Beside each value that follows from such a lookup, the graph computes its faults: for each entry 0, or the number of the
lookup that spoilt it. A mask clears them. Those that reach a stored array go to the host, which raises.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import replace

from veles_lite.array import Array
from veles_lite.compiler.graph import Graph, unmarked_copy
from veles_lite.ops import reductions
from veles_lite.ops.complaints import Complain
from veles_lite.ops.control.branches import Cond
from veles_lite.ops.control.nesting import Control, checks_indices
from veles_lite.ops.control.repeating import While
from veles_lite.ops.control.scanning import Scan
from veles_lite.ops.elementwise import Elementwise, maximum, where
from veles_lite.ops.gathering import Gather
from veles_lite.ops.graph import INT, Node, Scope, Value, emit, scoped
from veles_lite.ops.leaves import Store, scalar
from veles_lite.ops.reductions import Reduce
from veles_lite.ops.slicing import Assemble
from veles_lite.ops.subgraph import Subgraph, parameter
from veles_lite.ops.views import View, broadcast_to, with_shape


def check_indices(graph: Graph) -> Graph:
    if not any(map(checks_indices, graph.nodes)):
        return graph
    faults = _Faults([])
    graph, found = graph.rewritten(faults.followed), dict[Scope, list[Value]]()
    stores = [node for node in graph.nodes if isinstance(node.op, Store)]
    for store in stores:
        if store.inputs[0] in faults.of:
            found.setdefault(store.scope, []).append(faults.of[store.inputs[0]])
    for scope, own in found.items():
        with scoped(scope):
            worst = _worst(own)
        with scoped(replace(scope, on_host=True)):
            stores.append(Node(Store(Array.zeros((), INT)), [emit(Complain(faults.lookups), [worst], (), INT)], ()))
    return Graph(stores, graph.labels)


class _Faults:
    """Those of a graph or a subgraph that is being copied."""

    def __init__(self, lookups: list[tuple[str, object]]) -> None:
        self.lookups = lookups
        self.of: dict[Value, Value] = {}

    def followed(self, node: Node, inputs: Sequence[Value], _: object = None) -> Sequence[Value]:
        """A copy of the node, whose faults are noted."""
        if isinstance(node.op, Control) and checks_indices(node):
            outputs, own = self._with_inner_faults(node, inputs)
        elif isinstance(node.op, Gather) and node.op.checked_as:
            (old,) = node.outputs
            outputs = [emit(replace(node.op, checked_as=""), inputs, old.padded_shape, old.dtype)]
            own = [self._out_of_range(outputs[0].node, node.op.checked_as)]
        else:
            outputs, own = unmarked_copy(node, inputs), [None] * len(node.outputs)
        is_spoilt = any(x in self.of for x in inputs)
        for y, made_here in zip(outputs, own, strict=True):
            terms = [] if made_here is None else [made_here]
            if is_spoilt:
                terms.append(self._passed_on(y, inputs))
            if terms:
                self.of[y] = broadcast_to(functools.reduce(maximum, terms), y.shape)
        return outputs

    def _out_of_range(self, node: Node, message: str) -> Value:
        op, (table, indices) = node.op, node.inputs
        assert isinstance(op, Gather)
        rows = table.shape[op.axis]
        self.lookups.append((message, node.scope.owner))
        number = scalar(len(self.lookups), INT)
        return _beside_the_entries(node, where((indices >= -rows) & (indices < rows), 0, number))

    def _passed_on(self, y: Value, inputs: Sequence[Value]) -> Value:
        op, given = y.node.op, [self.at(x) for x in inputs]
        match op:
            case Elementwise("where"):
                return maximum(given[0], where(inputs[0], given[1], given[2]))
            case Elementwise("multiply" | "bitwise_and" | "bitwise_or" as name):
                # A sound operand that decides the result by itself is a mask.
                decisive = y.dtype.kind == "b" and name == "bitwise_or"
                a, b = ((own == 0) & (x == decisive) for own, x in zip(given, inputs, strict=True))
                is_masked = False if name == "bitwise_or" and not decisive else a | b
                return where(is_masked, 0, maximum(*given))
            case Elementwise():
                return functools.reduce(maximum, (self.of[x] for x in inputs if x in self.of))
            case View():
                return emit(op, given, y.shape, INT)
            case Assemble():
                return emit(replace(op, fill=0), given, y.shape, INT)
            case Reduce(axes=axes):
                return reductions.max(given[0], axes, keepdims=True)
            case Gather(axis, along):
                of_the_table = emit(Gather(axis, along), [given[0], inputs[1]], y.shape, INT)
                of_the_indices = _beside_the_entries(y.node, given[1])
                return maximum(of_the_table, of_the_indices) if inputs[0] in self.of else of_the_indices
        return _worst(self.of[x] for x in inputs if x in self.of)

    def at(self, x: Value) -> Value:
        return self.of[x] if x in self.of else broadcast_to(scalar(0, INT), x.shape)

    def _copied(self, subgraph: Subgraph) -> tuple[list[Value], list[Value], _Faults]:
        """Its new inputs, its results, and their faults."""
        inputs, inner = [parameter(x.padded_shape, x.dtype) for x in subgraph.inputs], _Faults(self.lookups)
        return inputs, subgraph.replay(inputs, inner.followed), inner

    def _with_inner_faults(self, node: Node, inputs: Sequence[Value]) -> tuple[Sequence[Value], list[Value | None]]:
        """A branch's results and a scan's stacks have their own. One in a carry spoils all that the loop gives."""
        op, count = node.op, len(node.outputs)
        if isinstance(op, Cond):
            copies = map(self._copied, op.subgraphs)
            branches = [Subgraph((*xs,), (*ys, *map(inner.at, ys))) for xs, ys, inner in copies]
            both = Node(Cond(*branches), inputs, [y.type for y in branches[0].results]).outputs
            return both[:count], [*both[count:]]
        assert isinstance(op, Scan | While)
        xs, ys, inner = self._copied(op.body)
        carries, stacked = ys[: op.carries], ys[op.carries :]
        # A new first carry holds the worst so far.
        before = parameter((), INT)
        after = _worst([before, *(inner.of[y] for y in carries if y in inner.of)])
        spoilt = [place for place, y in enumerate(ys) if place >= op.carries and y in inner.of]
        if isinstance(op, While):
            # A spoilt test ends the loop, and is made again outside it, so that its fault shows.
            test_xs, (goes_on,), of_the_test = self._copied(op.test)
            goes_on &= (of_the_test.at(goes_on) == 0) & ((earlier := parameter((), INT)) == 0)
            op = replace(op, test=Subgraph((earlier, *test_xs), (goes_on,)))
        body = Subgraph((before, *xs), (after, *carries, *stacked, *(inner.of[ys[place]] for place in spoilt)))
        worst, *outputs = replace(op, body=body, carries=op.carries + 1)([scalar(0, INT), *inputs])
        if isinstance(node.op, While):
            last = _Faults(self.lookups)
            (goes_on,) = node.op.test.replay([*outputs, *inputs[op.carries :]], last.followed)
            worst = _worst([worst, last.at(goes_on)])
        of_stacks = dict(zip(spoilt, outputs[count:], strict=True))
        return outputs[:count], [maximum(worst, of_stacks.get(place, 0)) for place in range(count)]


def _beside_the_entries(gather: Node, of_indices: Value) -> Value:
    """What has the shape of the indices, so that it broadcasts to the result."""
    assert isinstance(gather.op, Gather)
    inner = 0 if gather.op.along else gather.inputs[0].ndim - gather.op.axis - 1
    return with_shape(of_indices, of_indices.shape + (1,) * inner)


def _worst(faults: Iterable[Value]) -> Value:
    return functools.reduce(maximum, map(reductions.max, faults))
