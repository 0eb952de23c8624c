"""A scan along the time of sequences of unequal length. Past its end, a sample's carry stands still."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from veles_lite.ops.context import CONTEXT
from veles_lite.ops.control.nesting import Control, Turn, closed
from veles_lite.ops.elementwise import where
from veles_lite.ops.graph import Node, Value, ancestors, emit
from veles_lite.ops.leaves import lengths_of
from veles_lite.ops.masks import masked, valid
from veles_lite.ops.reductions import Reduce
from veles_lite.ops.sizes import Samples, batch_axes, is_ragged
from veles_lite.ops.slicing import sliced
from veles_lite.ops.subgraph import Parameter, depending_on
from veles_lite.ops.symbolic import extent, refusal
from veles_lite.ops.views import View, by_sample, named, with_shape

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


def results_of(
    turn: Turn, ys: Sequence[Value], entries: Sequence[Value], time: Value, steps: int, *, reverse: bool
) -> list[Value]:
    """The next carries, and then the ys."""
    lengths = lengths_of(steps)
    assert lengths is not None
    parameters, results = [*turn.befores, *entries, time], [*turn.afters, *ys]
    _refuse_mixing(parameters, results)
    if (context := CONTEXT.get()) is not None and any(array is not context.token for array in turn.state):
        raise refusal("its step writes an array, which would go on past the ends of the shorter sequences.")
    if reverse and not all(batch_axes(carry.shape) for carry in turn.befores[: turn.carries]):
        raise refusal(_NO_BATCH)
    going = time < lengths
    (step,), captured = closed(parameters, results)
    inputs = [_shielded(value, going) for value in (*parameters, *captured)]
    results = step.replay(inputs, partial(_apart_from_the_weights, going))
    for place, before in enumerate(turn.befores):
        if batch_axes(before.shape):
            results[place] = where(by_sample(going, before.shape), results[place], before)
    return results


def _shielded(x: Value, going: Value) -> Value:
    """No gradient passes it for the samples that have ended. Their turns mean nothing, and may give 0 × NaN."""
    if not _is_by_sample(x, going):
        return x
    return named(x, "own_turns", x, by_sample(going, x.shape), rule=lambda dy, y, x, going: [where(going, dy, 0)])


def _apart_from_the_weights(
    going: Value, node: Node, inputs: Sequence[Value], operands: Sequence[Value]
) -> Sequence[Value] | None:
    """Where what all samples share meets the samples, its gradient is a sum over them."""
    if not any(x.dtype.kind in "fc" and not batch_axes(x.shape) for x in node.op.sources(node)):
        return None
    if not isinstance(node.op, View | Control):  # as in a product, whose other factor is a part of that sum
        inputs = [where(by_sample(going, x.shape), x, 0) if _is_by_sample(x, going) else x for x in inputs]
    outputs = Node(node.op, inputs, [y.type for y in node.outputs], operands).outputs
    return [_shielded(y, going) for y in outputs]


def _is_by_sample(x: Value, going: Value) -> bool:
    counts = [size.count for size in x.shape if isinstance(size, Samples)]
    return x.dtype.kind in "fc" and counts == [len(going)]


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
