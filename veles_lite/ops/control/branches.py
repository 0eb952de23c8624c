"""`cond`: one of two functions, as a value decides."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from veles_lite.array import Values
from veles_lite.errors import BadFormatError, shape_text
from veles_lite.ops.control.nesting import (
    Control,
    closed,
    filled,
    float_type,
    form_text,
    held_by,
    in_the_form_of,
    store_all,
    traced,
    values_of,
)
from veles_lite.ops.creation import zeros_like
from veles_lite.ops.differentiation import gradients
from veles_lite.ops.elementwise import astype, cast, promote
from veles_lite.ops.graph import BOOL, Gradients, Node, Operand, Value, next_serial
from veles_lite.ops.leaves import as_value, is_weak
from veles_lite.ops.sizes import broadcast_shapes
from veles_lite.ops.subgraph import Subgraph
from veles_lite.ops.views import named, with_shape
from veles_lite.trees import leaves_of


@dataclass(frozen=True, eq=False)
class Cond(Control):
    """Its inputs are the predicate, and then those of both branches."""

    if_true: Subgraph
    if_false: Subgraph

    @property
    def subgraphs(self) -> Sequence[Subgraph]:
        return [self.if_true, self.if_false]

    def compute(self, node: Node, *inputs: Values) -> tuple[Values, ...]:
        return tuple((self.if_true if inputs[0] else self.if_false).compute(inputs[1:], float_type(node, inputs)))

    def gradients(self, node: Node, dys: Gradients, wanted: Sequence[bool]) -> Gradients:
        """The branch that was taken is computed again, so that the other needs nothing kept."""
        (predicate, *operands), since = node.inputs, next_serial()
        places = [place for place, is_wanted in enumerate(wanted[1:]) if is_wanted]

        def backward(branch: Subgraph) -> list[Value]:
            inputs = [named(operand, "variable") for operand in operands]
            seeds = [(y, dy) for y, dy in zip(branch.replay(inputs), dys, strict=True) if dy is not None]
            terms = gradients(seeds, variables := [inputs[place] for place in places])
            return [zeros_like(x) if term is None else term for x, term in zip(variables, terms, strict=True)]

        found = dict(
            zip(places, branched(predicate, backward(self.if_true), backward(self.if_false), since), strict=True)
        )
        return [None, *map(found.get, range(len(operands)))]


def branched(predicate: Value, if_true: Sequence[Value], if_false: Sequence[Value], since: int) -> Sequence[Value]:
    """The outputs of a `Cond` between these results, whose nodes were made from the serial `since` on."""
    branches, captured = closed((), if_true, if_false, since=since)
    types = [
        (broadcast_shapes(one.shape, other.shape), one.dtype) for one, other in zip(if_true, if_false, strict=True)
    ]
    return Node(Cond(*branches), [predicate, *captured], types).outputs


def as_predicate(given: Operand, what: str) -> Value:
    predicate = as_value(given)
    if predicate.padded_size != 1:
        raise BadFormatError(
            f"{what} must be one truth value, not {shape_text(predicate.shape)} of them. Use ops.any or ops.all, or "
            "ops.where to choose for each entry."
        )
    return with_shape(astype(predicate, BOOL), ())


def cond(predicate: Operand, if_true: Callable[..., Any], if_false: Callable[..., Any], *operands: Any) -> Any:
    """`if_true(*operands)` if the predicate holds, and `if_false(*operands)` otherwise. Only that one runs.

    Both must give the same tree of shapes and types.

    Examples:
        >>> from veles_lite import jit, ops
        >>> root = jit(lambda x: ops.cond(x > 0, ops.sqrt, ops.zeros_like, x))
        >>> float(root(9.0)), float(root(-9.0))
        (3.0, 0.0)
    """
    if not (callable(if_true) and callable(if_false)):
        raise BadFormatError("cond takes two functions. To choose between values, use ops.where.")
    test, since = as_predicate(predicate, "cond's predicate"), next_serial()
    (one, written), (other, others_written) = (traced(lambda f=f: f(*operands), {}) for f in (if_true, if_false))  # type: ignore[misc]
    pairs = _paired(one, other)
    state = written | others_written
    for array in state:
        first, second = (own[array] if array in own else held_by(array) for own in (written, others_written))
        pairs.append((first, cast(second, first.dtype)))
    if not pairs:
        return one
    outputs = branched(test, [first for first, _ in pairs], [second for _, second in pairs], since)
    store_all(state, outputs[len(pairs) - len(state) :])
    return filled(one, outputs)


def _paired(one: Any, other: Any) -> list[tuple[Value, Value]]:
    """Their leaves. A Python number takes the type of the other branch's, and a narrow type a wider one of its kind."""
    try:
        pairs = []
        for leaves in zip(leaves_of(one), leaves_of(in_the_form_of(one, other)), strict=True):
            if leaves[0] is not None:
                first, second = values_of(leaves, "a branch's result")
                if any(map(is_weak, leaves)) or first.dtype.kind == second.dtype.kind:
                    first, second = promote(*leaves)
                if (first.padded_shape, first.dtype) != (second.padded_shape, second.dtype):
                    raise ValueError
                pairs.append((first, second))
    except ValueError:
        raise BadFormatError(
            f"cond's branches must give the same shapes and types, but they give {form_text(one)} and "
            f"{form_text(other)}."
        ) from None
    return pairs
