"""A part of a graph as a function: the body of a loop, a branch, or what `vmap` maps."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from veles_lite.array import Shape, Values
from veles_lite.errors import BadFormatError
from veles_lite.ops.graph import DType, Node, Operation, Scope, Value, current_scope, emit, scoped
from veles_lite.ops.interpreter import Interpreter

Rule = Callable[[Node, Sequence[Value], Sequence[Value]], Sequence[Value] | None]
"""Given an old node, its new inputs and its new operands, gives its new outputs, or None for a plain copy."""
ESCAPED = "a value from inside a loop, a branch or vmap is used outside it. Return it from that function instead."


@dataclass(frozen=True, eq=False)
class Parameter(Operation):
    """Stands for whatever a subgraph is given."""

    PURE = False
    why_unavailable: str = ESCAPED
    """For a graph that needs it, but isn't that subgraph."""

    def compute(self, node: Node, *inputs: Values) -> Values:
        raise BadFormatError("a traced value has no contents yet, so numpy can't take it. Use the functions of ops.")


def parameter(shape: Shape, dtype: DType) -> Value:
    return emit(Parameter(), (), shape, dtype)


@dataclass(frozen=True, eq=False)
class Subgraph:
    """What computes the `results` from the `inputs`. Those may be any values: the graph is cut there."""

    inputs: tuple[Value, ...]
    results: tuple[Value, ...]
    _interpreters: dict[DType, Interpreter] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def nodes(self) -> list[Node]:
        return nodes_between(self.inputs, self.results)

    def compute(self, inputs: Sequence[Values], dtype: DType) -> list[Values]:
        """Its results on numpy, with floats in this type."""
        if dtype not in self._interpreters:
            self._interpreters[dtype] = Interpreter(self.results, {*self.inputs}.__contains__, dtype)
        return self._interpreters[dtype](dict(zip(self.inputs, inputs, strict=True)))

    def replay(self, inputs: Sequence[Value], rule: Rule | None = None) -> list[Value]:
        """Its results for other inputs, as new nodes."""
        new, here = dict(zip(self.inputs, inputs, strict=True)), current_scope()
        scopes = {scope: _moved(scope, here) for scope in {node.scope for node in self.nodes}}
        for node in self.nodes:
            given, operands = ([new[value] for value in own] for own in (node.inputs, node.operands))
            with scoped(scopes[node.scope]):
                outputs = rule(node, given, operands) if rule else None
                if outputs is None:
                    outputs = Node(node.op, given, [value.type for value in node.outputs], operands).outputs
            for old, value in zip(node.outputs, outputs, strict=True):
                new.setdefault(old, value)
        return [new[value] for value in self.results]


def _moved(scope: Scope, here: Scope) -> Scope:
    """A copy runs where it is made, but errors still name its layer, and what needs numpy still gets it."""
    owner, on_host = scope.owner or here.owner, scope.on_host or here.on_host
    return here if owner is here.owner and on_host == here.on_host else replace(here, owner=owner, on_host=on_host)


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
