"""A whole graph, and rewriting one node by node."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property

from veles_lite.array import Array
from veles_lite.ops.graph import Node, Value, ancestors, scoped
from veles_lite.ops.leaves import Store
from veles_lite.ops.views import Named, Reshape, unviewed

Rule = Callable[[Node, Sequence[Value]], Sequence[Value] | None]
"""Given an old node and its new inputs, gives its new outputs, or None to keep it as it is."""


class Graph:
    """Its stores and all that they need, in running order.

    `labels` say which array a value would be in if nothing were fused. They keep no value alive.
    """

    def __init__(self, stores: Iterable[Node], labels: Mapping[Array, Value] | None = None) -> None:
        self.nodes = sorted(ancestors(stores), key=lambda node: (node.scope.position, node.serial))
        self.labels = dict(labels or {})

    @cached_property
    def users(self) -> Mapping[Value, list[Node]]:
        users: defaultdict[Value, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for value in dict.fromkeys(node.inputs):
                users[value].append(node)
        return users

    def unmarked(self) -> Graph:
        """With plain ints for shapes. The masks of sequences are nodes already, so no pass has to know of them."""
        if all(y.shape is y.padded_shape for node in self.nodes for y in node.outputs):
            return self
        return self.rewritten(unmarked_copy)

    def rewritten(self, rule: Rule, order: Sequence[Node] = ()) -> Graph:
        """The nodes that the rule makes belong to the scope of the node that they replace, in any given `order`."""
        new: dict[Value, Value] = {}
        stores = []
        for node in order or self.nodes:
            inputs = [new[value] for value in node.inputs]
            with scoped(node.scope):
                if isinstance(node.op, Store):
                    stores.append(Node(node.op, inputs, ()))
                else:
                    new.update(zip(node.outputs, rule(node, inputs) or copied(node, inputs), strict=True))
        labels = {array: _unnamed(value, new) for array, value in self.labels.items()}
        return Graph(stores, {array: new[value] for array, value in labels.items() if value in new})


def copied(node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
    return Node(node.op, inputs, [value.type for value in node.outputs]).outputs


def unmarked_copy(node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
    return Node(node.op, inputs, [(value.padded_shape, value.dtype) for value in node.outputs]).outputs


def unshaped(value: Value) -> Value:
    """What lies under the views that move nothing, and so shares its memory."""
    return unviewed(value, (Reshape, Named))


def _unnamed(value: Value, alive: Mapping[Value, Value]) -> Value:
    return value if value in alive else unshaped(value)
