"""Turning a Python function into the closed subgraph of a loop or a branch."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from veles_lite.array import Array, Values
from veles_lite.errors import BadFormatError, shape_text
from veles_lite.ops.context import CONTEXT
from veles_lite.ops.elementwise import Elementwise, astype, cast
from veles_lite.ops.gathering import Gather
from veles_lite.ops.graph import FLOAT, Node, Operation, Value
from veles_lite.ops.leaves import Constant, Iota, Load, Scalar, as_value, is_weak
from veles_lite.ops.sizes import broadcast_shapes, same_shape
from veles_lite.ops.subgraph import Parameter, Subgraph, depending_on, nodes_between, parameter
from veles_lite.ops.views import Broadcast, Named, with_shape
from veles_lite.trees import leaves_of, map_leaves, with_leaves

State = dict[Array, Value]
"""Arrays that a function writes, such as running statistics, with their values."""
IN_A_BODY = ContextVar("in a body", default=False)
"""Whether a loop's body or a branch is being traced."""


class Control(Operation):
    """A loop or a branch. The inputs of its subgraphs stand for those of its node, by position."""

    PURE = False  # or one of constants alone would be interpreted while compiling
    TAKES_COMPLEX = True

    @property
    def subgraphs(self) -> Sequence[Subgraph]:
        raise NotImplementedError

    @property
    def turns(self) -> int | None:
        """How often a body runs, or None if the values decide."""
        return 1

    def limit_turns(self, most: int) -> None:
        """If the values decide: a run that would take more turns is to raise."""

    @property
    def all_nodes(self) -> list[Node]:
        """Those of its subgraphs, at any depth."""
        own = [node for subgraph in self.subgraphs for node in subgraph.nodes]
        return own + [inner for node in own if isinstance(node.op, Control) for inner in node.op.all_nodes]


def float_type(node: Node, inputs: Sequence[Values]) -> np.dtype[Any]:
    """What the interpreter that gave these inputs computes float32 values in."""
    return next((x.dtype for value, x in zip(node.inputs, inputs, strict=True) if value.dtype == FLOAT), FLOAT)


def checks_indices(node: Node) -> bool:
    """Whether it is or holds a lookup in which an index out of range is an error."""
    nodes = node.op.all_nodes if isinstance(node.op, Control) else [node]
    return any(isinstance(own.op, Gather) and own.op.checked_as for own in nodes)


def traced(function: Callable[[], Any], state: Mapping[Array, Value], turn: Value | None = None) -> tuple[Any, State]:
    """The function's result and what it writes, if these arrays hold these values. Its writes are taken back.

    `turn` counts a loop's turns, so that each draws other random values.
    """
    if (context := CONTEXT.get()) is None:
        return function(), {}
    token = IN_A_BODY.set(True)
    try:
        with context.nested(state, turn) as written:
            return function(), written
    finally:
        IN_A_BODY.reset(token)


def held_by(array: Array) -> Value:
    context = CONTEXT.get()
    assert context is not None
    return context.load(array)


def store_all(arrays: Collection[Array], values: Sequence[Value]) -> None:
    context = CONTEXT.get()
    for array, value in zip(arrays, values, strict=True):
        assert context is not None
        context.store(array, value)


def closed(
    parameters: Sequence[Value], *results: Sequence[Value], since: int | None = None
) -> tuple[list[Subgraph], list[Value]]:
    """A subgraph for each list of results, and what they capture. Their inputs are parameters for both."""
    captured = _captured(parameters, [value for own in results for value in own], since)
    inputs = (*parameters, *(parameter(*value.type) for value in captured))
    open_ones = (Subgraph((*parameters, *captured), tuple(own)) for own in results)
    return [Subgraph(inputs, tuple(subgraph.replay(inputs))) for subgraph in open_ones], captured


def _captured(parameters: Sequence[Value], results: Sequence[Value], since: int | None) -> list[Value]:
    """The values from outside that a function of these parameters needs.

    What is the same at each turn of a loop is computed once, outside. A branch keeps all nodes from the serial `since`
    on, since the branch that isn't taken must cost nothing and pass on no NaN.
    """
    nodes = nodes_between(parameters, results)
    effects = (value for node in nodes if _has_an_effect(node) for value in node.outputs)
    first = min(value.node.serial for value in parameters) if since is None else since
    inside = depending_on([*parameters, *(value for value in effects if value.node.serial >= first)], nodes)
    found: dict[Value, None] = {}
    seen, waiting = {*parameters}, [*results]
    while waiting:
        if (value := waiting.pop()) in seen:
            continue
        seen.add(value)
        node = value.node
        is_own = since is not None and node.serial >= since and not _reads_an_array(node)
        if value in inside or is_own or _needs_no_memory(node):
            waiting += (*node.inputs, *node.operands)
        else:
            found[value] = None
    return [*found][::-1]


def _has_an_effect(node: Node) -> bool:
    return not node.op.PURE and not isinstance(node.op, Parameter | Control)


def _reads_an_array(node: Node) -> bool:
    """The gradients of weights are taken at their `source`, which must therefore lie outside."""
    return isinstance(node.op, Load | Constant) or (isinstance(node.op, Named) and node.op.name == "source")


def _needs_no_memory(node: Node) -> bool:
    if isinstance(node.op, Elementwise):
        size = node.outputs[0].padded_size
        return all(isinstance(x.node.op, Broadcast) and x.node.inputs[0].padded_size < size for x in node.inputs)
    return isinstance(node.op, Broadcast | Scalar | Iota)


def varied_inputs(body: Subgraph, carries: int, wanted: Sequence[bool]) -> list[int]:
    """The places of a loop's inputs that need a gradient, and of the carries that come to depend on those."""
    places = {place for place, is_wanted in enumerate(wanted) if is_wanted}
    while True:
        reached = depending_on([body.inputs[place] for place in places], body.nodes)
        more = {place for place, y in enumerate(body.results[:carries]) if y in reached and y.dtype.kind in "fc"}
        if more <= places:
            return sorted(places)
        places |= more


def values_of(tree: Any, what: str) -> list[Value]:
    """The leaves, but for None."""
    try:
        return [as_value(leaf) for leaf in leaves_of(tree) if leaf is not None]
    except BadFormatError as error:
        raise BadFormatError(f"{what} must be made of arrays and numbers. {error}") from None


def filled(tree: Any, values: Sequence[Value]) -> Any:
    """The tree with these in the place of its `values_of`."""
    return with_leaves(tree, values, lambda leaf: leaf is not None)


def in_the_form_of(model: Any, tree: Any) -> Any:
    """The tree with its dicts in the model's order. Raises ValueError if their forms differ."""
    if isinstance(model, dict) and isinstance(tree, dict) and model.keys() == tree.keys():
        return {key: in_the_form_of(item, tree[key]) for key, item in model.items()}
    if isinstance(model, tuple | list) and isinstance(tree, tuple | list):
        return [in_the_form_of(item, other) for item, other in zip(model, tree, strict=True)]
    if any(isinstance(item, dict | tuple | list) for item in (model, tree)) or (model is None) != (tree is None):
        raise ValueError
    return tree


def form_text(tree: Any) -> str:
    return repr(map_leaves(lambda leaf: None if leaf is None else as_value(leaf), tree))


class Turn(NamedTuple):
    """One turn of a loop, traced. Its carries are those of the user's tree, and then one for each array of `state`."""

    firsts: list[Value]
    befores: list[Value]
    """The parameters."""
    afters: list[Value]
    given: Any
    """What else the step gives."""
    state: list[Array]

    @property
    def carries(self) -> int:
        """How many are the user's."""
        return len(self.firsts) - len(self.state)

    def finished(self, carry: Any, lasts: Sequence[Value]) -> Any:
        """Stores the state, and gives the last carry in the form of the first."""
        store_all(self.state, lasts[self.carries :])
        return filled(carry, lasts[: self.carries])


def trace_a_turn(step: Callable[[Any], tuple[Any, Any]], carry: Any, turn: Value) -> Turn:
    """`step` gives the next carry and anything else. It is traced again if that shows that the carry needs more."""
    firsts, state = values_of(carry, "a loop's carry"), State()
    weak = [is_weak(leaf) for leaf in leaves_of(carry) if leaf is not None]
    while True:
        befores = [*map(_parameter_like, firsts)]
        held = {array: parameter(*first.type) for array, first in state.items()}
        (after, given), written = traced(lambda: step(filled(carry, befores)), held, turn)  # noqa: B023
        afters = _next_carries(filled(carry, befores), after)
        fitted = [*map(_fitted, firsts, afters, weak)]
        if written.keys() <= state.keys() and all(new is old for new, old in zip(fitted, firsts, strict=True)):
            break
        firsts, state = fitted, state | {array: held_by(array) for array in written}
    afters += [written.get(array, before) for array, before in held.items()]
    befores += held.values()
    afters = [with_shape(cast(after, like.dtype), like.shape) for after, like in zip(afters, befores, strict=True)]
    return Turn([*firsts, *state.values()], befores, afters, given, [*state])


def _parameter_like(first: Value) -> Value:
    before = parameter(*first.type)
    before.weak = first.weak
    return before


def _next_carries(before: Any, after: Any) -> list[Value]:
    try:
        leaves = [leaf for leaf in leaves_of(in_the_form_of(before, after)) if leaf is not None]
    except ValueError:
        raise BadFormatError(
            f"a loop's step must give a carry in the form that it gets, but it gets {form_text(before)} and gives "
            f"{form_text(after)}."
        ) from None
    pairs = zip(values_of(before, "a loop's carry"), leaves, strict=True)
    return [astype(new, old.dtype) if _fits_weakly(new, old) and not old.weak else as_value(new) for old, new in pairs]


def _fits_weakly(number: Any, like: Value) -> bool:
    return is_weak(number) and like.dtype.kind in {complex: "c", float: "fc"}.get(type(number), "iufc")


def _fitted(first: Value, after: Value, is_a_number: bool) -> Value:
    """A weak carry takes the type that it turns into, and any other a wider one. It takes the marks of sequences."""
    is_whole = is_a_number and after.dtype.kind in {"f": "c", "c": ""}.get(first.dtype.kind, "iufc")
    widens = not after.weak and first.dtype.kind == after.dtype.kind and first.dtype.itemsize < after.dtype.itemsize
    if is_whole or widens or (first.weak and after.dtype.kind == "f" and not after.weak):
        first = astype(first, after.dtype)
    if after.weak and first.dtype.kind == "f":
        after = cast(after, first.dtype)
    if (first.padded_shape, first.dtype) != (after.padded_shape, after.dtype):
        raise BadFormatError(
            f"a loop's carry must keep its shape and type, but a step turns {shape_text(first.shape)} "
            f"{first.dtype.name} into {shape_text(after.shape)} {after.dtype.name}. Begin with the latter."
        )
    shape = broadcast_shapes(first.shape, after.shape)
    return first if same_shape(first.shape, shape) else with_shape(first, shape)
