"""A part of a graph as a function: the body of a loop, a branch, or what `vmap` maps."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from veles_lite.array import Shape, Values
from veles_lite.errors import BadFormatError
from veles_lite.ops.graph import DType, Node, Operation, Value, emit

Rule = Callable[[Node, Sequence[Value], Sequence[Value]], Sequence[Value] | None]
"""Given an old node, its new inputs and its new operands, gives its new outputs, or None for a plain copy."""
ESCAPED = "a value from inside a loop, a branch or vmap is used outside it. Return it from that function instead."


@dataclass(frozen=True, eq=False)
class Parameter(Operation):
    """Stands for whatever a subgraph is given."""

    PURE = False

    def compute(self, node: Node, *inputs: Values) -> Values:
        raise BadFormatError("a traced value has no contents yet, so numpy can't take it. Use the functions of ops.")


def parameter(shape: Shape, dtype: DType) -> Value:
    return emit(Parameter(), (), shape, dtype)


@dataclass(frozen=True, eq=False)
class Subgraph:
    """What computes the `results` from the `inputs`. Those may be any values: the graph is cut there."""

    inputs: tuple[Value, ...]
    results: tuple[Value, ...]

    @cached_property
    def nodes(self) -> list[Node]:
        return nodes_between(self.inputs, self.results)

    def replay(self, inputs: Sequence[Value], rule: Rule | None = None) -> list[Value]:
        """Its results for other inputs, as new nodes."""
        new = dict(zip(self.inputs, inputs, strict=True))
        for node in self.nodes:
            given, operands = ([new[value] for value in own] for own in (node.inputs, node.operands))
            outputs = rule(node, given, operands) if rule else None
            if outputs is None:
                outputs = Node(node.op, given, [value.type for value in node.outputs], operands).outputs
            for old, value in zip(node.outputs, outputs, strict=True):
                new.setdefault(old, value)
        return [new[value] for value in self.results]


def nodes_between(inputs: Iterable[Value], results: Iterable[Value]) -> list[Node]:
    """All that the results need, with their operands, in the order of their making."""
    ends, found, waiting = {*inputs}, set[Node](), [*results]
    while waiting:
        if (value := waiting.pop()) not in ends and value.node not in found:
            found.add(value.node)
            waiting += (*value.node.inputs, *value.node.operands)
    return sorted(found, key=lambda node: node.serial)


def depending_on(values: Iterable[Value], nodes: Iterable[Node]) -> set[Value]:
    """These values, and the outputs of those nodes that follow from any of them. The nodes are in order."""
    found = {*values}
    for node in nodes:
        if not (found.isdisjoint(node.inputs) and found.isdisjoint(node.operands)):
            found.update(node.outputs)
    return found
