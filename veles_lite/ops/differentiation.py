"""Reverse-mode differentiation: it extends a graph with the nodes that compute gradients."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from veles_lite.errors import BadFormatError
from veles_lite.ops.elementwise import cast
from veles_lite.ops.equality import first_of_equals
from veles_lite.ops.graph import Gradients, Node, Value, current_scope, scoped
from veles_lite.ops.masks import differentiating, masked
from veles_lite.ops.views import broadcast_to, named, with_shape


class Sums:
    """Adds up the terms of each value's gradient."""

    def __init__(self) -> None:
        self._found: dict[Value, Value] = {}

    def reached(self) -> list[Value]:
        return [*self._found]

    def add(self, value: Value, term: Value) -> None:
        term = cast(term, value.dtype)
        term = with_shape(
            broadcast_to(term, value.shape) if term.padded_size != value.padded_size else term, value.shape
        )
        self._found[value] = self._found[value] + term if value in self._found else term

    def totals(self, values: Sequence[Value]) -> list[Value | None]:
        """The terms that are added next follow from these."""
        return [*map(self._found.get, values)]


def gradients(
    seeds: Iterable[tuple[Value, Value]], inputs: Sequence[Value], sums: Sums | None = None
) -> list[Value | None]:
    """From pairs of a value and its gradient, those of the inputs. None means that no seed depends on that input."""
    sums = sums or Sums()
    for value, seed in seeds:
        sums.add(value, seed)
    here = current_scope()
    on_host = replace(here, on_host=True)
    nodes, reached = _between(inputs, sums.reached())
    sources: Sequence[Value]
    terms: Gradients
    originals = first_of_equals(nodes, inputs)
    for node in reversed(nodes):
        dys = sums.totals(node.outputs)
        if all(dy is None for dy in dys):
            continue
        if node in originals:  # work that was traced twice is differentiated once
            sources, terms = originals[node].outputs, dys
        else:
            sources = node.op.sources(node)
            with scoped(on_host if node.scope.on_host and not here.on_host else here), differentiating():
                terms = _terms(node, dys, [source in reached for source in sources])
        for source, term in zip(sources, terms, strict=False):
            if term is not None and source in reached:
                sums.add(source, term)
    return [sums.totals([value])[0] for value in inputs]


def pulled_back(function: Callable[..., Gradients], inputs: Sequence[Value], dys: Gradients) -> Gradients:
    """The gradients of a function's inputs, from those of its results."""
    variables = [named(x, "variable") if x.dtype.kind in "fc" else x for x in inputs]
    pairs = zip(function(*variables), dys, strict=False)
    return gradients([(y, dy) for y, dy in pairs if y is not None and dy is not None], variables)


def _terms(node: Node, dys: Gradients, wanted: Sequence[bool]) -> Gradients:
    def composed(*inputs: Value) -> Sequence[Value]:
        if (outputs := node.op.composed(node, *inputs)) is None:
            raise BadFormatError(f"{type(node.op).__name__} has no gradient.")
        return outputs

    if (terms := node.op.gradients(node, dys, wanted)) is not None:
        return terms
    return pulled_back(composed, node.inputs, [dy if dy is None else masked(dy) for dy in dys])


def _between(inputs: Sequence[Value], outputs: Sequence[Value]) -> tuple[list[Node], set[Value]]:
    """The nodes through which floats lead from the inputs to the outputs, in order, and the values on the way."""
    reached, nodes, waiting = {value for value in inputs if value.dtype.kind in "fc"}, set[Node](), [*outputs]
    ends, oldest = set(inputs), min((value.node.serial for value in inputs), default=0)
    while waiting:
        value = waiting.pop()
        if value.node.serial > oldest and value not in ends and value.dtype.kind in "fc" and value.node not in nodes:
            nodes.add(value.node)
            waiting += value.node.op.sources(value.node)
    needed = []
    for node in sorted(nodes, key=lambda node: node.serial):
        if any(source in reached for source in node.op.sources(node)):
            reached.update(value for value in node.outputs if value.dtype.kind in "fc")
            needed.append(node)
    return needed, reached
