"""A recurrent cell's way through time, forward and back."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from veles_lite.array import Values
from veles_lite.ops import reductions
from veles_lite.ops.assembly import concatenate, stack
from veles_lite.ops.cells import Cell
from veles_lite.ops.control.scanning import scanned
from veles_lite.ops.creation import arange, ones, zeros
from veles_lite.ops.elementwise import promote, where
from veles_lite.ops.graph import BOOL, Gradients, Node, Operation, Value
from veles_lite.ops.leaves import lengths_of
from veles_lite.ops.products import gradient_of_weights
from veles_lite.ops.slicing import split
from veles_lite.ops.views import as_plain, with_shape


@dataclass(frozen=True)
class Recur(Operation):
    """Its inputs are the projected sequences (batch, time, gates × outputs), the recurrent weights, their bias, the
    first memory (memories, batch, outputs), and for sequences of unequal length their lengths.

    Its outputs are the result, the last memory, and for the backward pass the output before each step, and what the
    cell keeps, up to each sequence's end. The tuned gradient is that of the result alone, and none reaches the first
    memory.
    """

    cell: type[Cell]
    all_steps: bool
    reverse: bool

    def times(self, sequences: Values, lengths: list[Values]) -> list[tuple[int, Values]]:
        """Each time in reading order, with a column that says which sequences reach it."""
        batch, steps = sequences.shape[:2]
        ends = lengths[0] if lengths else np.full(batch, steps)
        return [(time, time < ends[:, None]) for time in range(steps)][:: -1 if self.reverse else 1]

    def compute(self, node: Node, *inputs: Values) -> tuple[Values, ...]:
        projected, weights, bias, memory, *lengths = inputs
        outputs, previous, kept = (np.zeros(node.outputs[place].shape, weights.dtype) for place in (2, 2, 3))
        for time, inside in self.times(projected, lengths):
            sums = projected[:, time], memory[0] @ weights + bias
            from_input, from_output = (np.split(values, self.cell.GATES, axis=1) for values in sums)
            advanced, keep = self.cell.step_forward(from_input, from_output, list(memory))
            previous[:, time], kept[:, time] = memory[0], np.where(inside[..., None], np.stack(keep, axis=1), 0)
            memory = np.where(inside, advanced, memory)
            outputs[:, time] = memory[0]
        return outputs if self.all_steps else memory[0], memory, previous, kept

    def composed(self, node: Node, *inputs: Value) -> Sequence[Value]:
        projected, weights, bias, memory, *lengths = map(as_plain, inputs)
        inside = _inside(projected, lengths)

        def step(memory: Sequence[Value], entries: Sequence[Value]) -> Sequence[Value]:
            own, reached = entries
            from_input, from_output = (split(sums, self.cell.GATES, 1) for sums in (own, memory[0] @ weights + bias))
            advanced, keep = self.cell.step_forward(from_input, from_output, [*memory])
            after = [where(reached, new, old) for new, old in zip(advanced, memory, strict=True)]
            return *after, after[0], memory[0], stack(keep, 1)

        xs = [where(inside, projected.swapaxes(0, 1), 0), inside]
        *lasts, outputs, previous, kept = scanned(step, [*memory], xs, inside.shape[0], reverse=self.reverse)
        result = outputs.swapaxes(0, 1) if self.all_steps else lasts[0]
        return _as_outputs(node, [result, stack(lasts), previous.swapaxes(0, 1), kept.swapaxes(0, 1)])

    def multiplies(self, node: Node) -> int:
        return node.inputs[0].padded_size * node.inputs[1].padded_shape[0]

    def gradients(self, node: Node, dys: Gradients, wanted: Sequence[bool]) -> Gradients | None:
        return None if wanted[3] else super().gradients(node, dys, wanted)

    def gradient(self, node: Node, dy: Value) -> Gradients:
        (projected, weights, _, _, *lengths), (*_, previous, kept) = node.inputs, node.outputs
        types = [projected.type] * (1 + self.cell.TWO_BIASES)
        deltas = Node(RecurGradient(self), [dy, weights, previous, kept, *lengths], types).outputs
        return deltas[0], gradient_of_weights(weights, previous, deltas[-1]), reductions.sum(deltas[-1], (0, 1))


@dataclass(frozen=True)
class RecurGradient(Operation):
    """The gradient of the projected sequences, and if it differs that of the recurrent sums. Zero past the ends."""

    forward: Recur

    def compute(self, node: Node, *inputs: Values) -> tuple[Values, ...]:
        (dy, weights, previous, kept, *lengths), forward = inputs, self.forward
        gradient = np.zeros((forward.cell.MEMORIES, len(dy), len(weights)), dy.dtype)
        deltas = np.zeros((2, *node.outputs[0].shape), dy.dtype)
        gradient[0] = 0 if forward.all_steps else dy
        for time, inside in forward.times(previous, lengths)[::-1]:
            gradient[0] += np.where(inside, dy[:, time], 0) if forward.all_steps else 0
            direct, *of_sums = forward.cell.step_backward(
                list(kept[:, time].swapaxes(0, 1)), previous[:, time], [*gradient]
            )
            deltas[:, :, time] = np.where(inside, [np.concatenate(gates, axis=1) for gates in of_sums], 0)
            gradient = np.where(inside, direct, gradient)
            gradient[0] += deltas[1, :, time] @ weights.T
        return tuple(deltas[: len(node.outputs)])

    def composed(self, node: Node, *inputs: Value) -> Sequence[Value]:
        (dy, weights, previous, kept, *lengths), forward = map(as_plain, inputs), self.forward
        inside = _inside(previous, lengths)

        def step(gradient: Sequence[Value], entries: Sequence[Value]) -> Sequence[Value]:
            reached, before, own, *of_output = entries
            gradient = [gradient[0] + of_output[0] if of_output else gradient[0], *gradient[1:]]
            direct, *of_sums = forward.cell.step_backward([*own.swapaxes(0, 1)], before, gradient)
            deltas = [where(reached, concatenate(gates, 1), 0) for gates in of_sums]
            first, *rest = (where(reached, new, old) for new, old in zip(direct, gradient, strict=True))
            return first + deltas[1] @ weights.T, *rest, *deltas[: len(node.outputs)]

        xs = [inside, where(inside, previous.swapaxes(0, 1), 0), where(inside[..., None], kept.swapaxes(0, 1), 0)]
        firsts = [zeros((len(dy), len(weights)))] * forward.cell.MEMORIES
        if forward.all_steps:
            xs.append(where(inside, dy.swapaxes(0, 1), 0))
        else:
            firsts[0] = dy
        deltas = scanned(step, firsts, xs, inside.shape[0], reverse=not forward.reverse)[len(firsts) :]
        return _as_outputs(node, [delta.swapaxes(0, 1) for delta in deltas])


def _inside(sequences: Value, lengths: Sequence[Value]) -> Value:
    """(time, batch, 1): whether a sequence reaches that step. Without lengths, one column serves all."""
    steps = sequences.shape[1]
    return arange(steps)[:, None, None] < lengths[0][:, None] if lengths else ones((steps, 1, 1), BOOL)


def _as_outputs(node: Node, values: Sequence[Value]) -> list[Value]:
    return [with_shape(value, output.shape) for value, output in zip(values, node.outputs, strict=True)]


def recur(
    op: Recur, projected: Value, weights: Value, bias: Value, memory: Value, lengths: Value | None = None
) -> tuple[Value, Value]:
    """The output, and the memory after the last step. `lengths` are for a time axis that doesn't carry its own."""
    (batch, steps, _), outputs = projected.shape, weights.shape[0]
    shapes = [
        (batch, steps, outputs) if op.all_steps else (batch, outputs),
        memory.shape,
        (batch, steps, outputs),
        (batch, steps, op.cell.KEPT, outputs),
    ]
    lengths = lengths_of(steps) if lengths is None else lengths
    inputs = [*promote(projected, weights, bias, memory), *([] if lengths is None else [lengths])]
    result, last, *_ = Node(op, inputs, [(shape, inputs[0].dtype) for shape in shapes]).outputs
    return result, last
