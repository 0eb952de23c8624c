"""A scan along the time of sequences of unequal length. Past its end, a sample's carry stands still."""

from __future__ import annotations

from collections.abc import Sequence

from veles_lite.ops.context import CONTEXT
from veles_lite.ops.control.nesting import Turn
from veles_lite.ops.elementwise import where
from veles_lite.ops.graph import Value, ancestors, emit
from veles_lite.ops.leaves import lengths_of
from veles_lite.ops.masks import masked, valid
from veles_lite.ops.reductions import Reduce
from veles_lite.ops.sizes import batch_axes, is_ragged
from veles_lite.ops.slicing import sliced
from veles_lite.ops.subgraph import Parameter, depending_on
from veles_lite.ops.symbolic import extent, refusal
from veles_lite.ops.views import by_sample, with_shape

_NO_BATCH = (
    "these sequences end at different steps, so each needs a carry of its own, but one has no axis for the samples. "
    "Begin it with the batch as x.shape[0], not len(x): ops.zeros((x.shape[0], 1))."
)


def with_plain_time(x: Value) -> Value:
    """The time is its first axis. Turns past a sample's end get its first step, so that they compute no NaN."""
    if not is_ragged(x.shape[0]):  # an exported graph's free time stays free
        return x
    shape = extent(x.shape[0]), *x.shape[1:]
    if not batch_axes(x.shape) or (mask := valid(x.shape, [0])) is None:
        return with_shape(x, shape)
    plain = with_shape(masked(x, [0]), shape)
    return where(with_shape(mask, (shape[0], *mask.shape[1:])), plain, sliced(plain, {0: slice(1)}))


def with_time(stack: Value, steps: int) -> Value:
    """The mask keeps the gradients of the padding out of the loop."""
    y = with_shape(stack, (steps, *stack.shape[1:]))
    return masked(y, [0]) if batch_axes(y.shape) else y


def next_carries(
    turn: Turn, ys: Sequence[Value], entries: Sequence[Value], time: Value, steps: int, *, reverse: bool
) -> list[Value]:
    lengths = lengths_of(steps)
    assert lengths is not None
    _refuse_mixing([*turn.befores, *entries], [*turn.afters, *ys])
    if (context := CONTEXT.get()) is not None and any(array is not context.token for array in turn.state):
        raise refusal("its step writes an array, which would go on past the ends of the shorter sequences.")
    if reverse and not all(batch_axes(carry.shape) for carry in turn.befores[: turn.carries]):
        raise refusal(_NO_BATCH)
    return [
        where(by_sample(time < lengths, before.shape), after, before) if batch_axes(before.shape) else after
        for before, after in zip(turn.befores, turn.afters, strict=True)
    ]


def last_of_each(carry: Value) -> Value:
    """A carry that all samples share, such as a counter, is right at each step but has no one last value."""
    return carry if batch_axes(carry.shape) else emit(Parameter(str(refusal(_NO_BATCH))), (), *carry.type)


def _refuse_mixing(parameters: Sequence[Value], results: Sequence[Value]) -> None:
    nodes = ancestors(result.node for result in results)
    varying = depending_on(parameters, nodes)
    for node in nodes:
        mixed = node.op.axes if isinstance(node.op, Reduce) and node.inputs[0] in varying else ()
        if mixed and not {*mixed}.isdisjoint(batch_axes(node.inputs[0].shape)):
            raise refusal(
                "its step reduces over the batch, where some sequences have ended. Keep the samples apart in the "
                "step, and reduce what the scan gives."
            )
