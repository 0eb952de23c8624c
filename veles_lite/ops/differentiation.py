"""Reverse-mode differentiation: it extends a graph with the nodes that compute gradients."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from veles_lite.ops.graph import FLOAT, Node, Value, current_scope, scoped
from veles_lite.ops.masks import differentiating
from veles_lite.ops.views import broadcast_to, with_shape


def gradients(seeds: Iterable[tuple[Value, Value]], inputs: Sequence[Value]) -> list[Value | None]:
    """From pairs of a value and its gradient, those of the inputs. None means that no seed depends on that input."""
    found: dict[Value, Value] = {}

    def add(value: Value, term: Value) -> None:
        term = with_shape(broadcast_to(term, value.shape) if term.size != value.size else term, value.shape)
        found[value] = found[value] + term if value in found else term

    for value, seed in seeds:
        add(value, seed)
    here = current_scope()
    on_host = replace(here, on_host=True)
    nodes, reached = _between(inputs, [*found])
    for node in reversed(nodes):
        dys, sources = [*map(found.get, node.outputs)], node.op.sources(node)
        if any(dy is not None for dy in dys):
            with scoped(on_host if node.scope.on_host and not here.on_host else here), differentiating():
                terms = node.op.gradients(node, dys, [source in reached for source in sources])
            for source, term in zip(sources, terms, strict=False):
                if term is not None and source in reached:
                    add(source, term)
    return [found.get(value) for value in inputs]


def _between(inputs: Sequence[Value], outputs: Sequence[Value]) -> tuple[list[Node], set[Value]]:
    """The nodes through which floats lead from the inputs to the outputs, in order, and the values on the way."""
    reached, nodes, waiting = {value for value in inputs if value.dtype == FLOAT}, set[Node](), [*outputs]
    ends = set(inputs)
    while waiting:
        if (value := waiting.pop()) not in ends and value.dtype == FLOAT and value.node not in nodes:
            nodes.add(value.node)
            waiting += value.node.op.sources(value.node)
    needed = []
    for node in sorted(nodes, key=lambda node: node.serial):
        if any(source in reached for source in node.op.sources(node)):
            reached.update(value for value in node.outputs if value.dtype == FLOAT)
            needed.append(node)
    return needed, reached
