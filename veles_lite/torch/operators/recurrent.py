"""`nn.RNN`, `nn.LSTM` and `nn.GRU`: on the tuned cells where those do what is asked, and otherwise as a loop."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from veles_lite import ops
from veles_lite.ops.cells import Cell, Gates, GRUCell, LSTMCell, PlainCell
from veles_lite.ops.graph import Value
from veles_lite.ops.recurrence import Recur, recur
from veles_lite.torch.operators.products import linear
from veles_lite.torch.operators.random import dropout
from veles_lite.torch.operators.shapes import swapped
from veles_lite.torch.operators.table import Compute, computes, refuse

_MISFIT = "a recurrent layer's weights or first memory don't fit its input."


class _RectifiedCell(PlainCell):
    """No kernel has it."""

    @staticmethod
    def step_forward(from_input: Gates, from_output: Gates, memory: Gates) -> tuple[Gates, Gates]:
        return [ops.maximum(from_input[0] + from_output[0], 0)], []


def _direction(
    cell: type[Cell], x: Value, memory: list[Value], weights: Sequence[Value], has_biases: bool, reverse: bool
) -> tuple[Value, list[Value]]:
    """From (batch, time, features), each step's output and the last memory. A last weight projects the output."""
    of_input, recurrent, *rest = weights
    bias, recurrent_bias = rest[:2] if has_biases else (None, ops.zeros(len(recurrent), x.dtype))
    projection = rest[2 * has_biases :]
    if bias is not None and not cell.TWO_BIASES:
        bias, recurrent_bias = bias + recurrent_bias, ops.zeros_like(bias)
    projected = linear(x, of_input, bias)
    gates, width = recurrent.shape
    shapes = projected.padded_shape[2:], recurrent_bias.padded_shape, memory[0].padded_shape, len(memory)
    refuse(shapes != ((gates,), (gates,), (x.padded_shape[0], width), 1 + (cell is LSTMCell)), _MISFIT)
    refuse(gates != cell.GATES * memory[-1].shape[-1], _MISFIT)
    if cell is not _RectifiedCell and not projection:
        every, last = recur(Recur(cell, True, reverse), projected, recurrent.T, recurrent_bias, ops.stack(memory))
        # The tuned gradient is that of the outputs alone, so the last one is taken from there.
        return every, [every[:, 0 if reverse else -1], *[*last][1:]]

    def step(memory: list[Value], own: Value) -> tuple[list[Value], Value]:
        sums = own, linear(memory[0], recurrent, recurrent_bias)
        from_input, from_output = (ops.split(terms, cell.GATES, 1) for terms in sums)
        output, *others = cell.step_forward(from_input, from_output, memory)[0]
        output = linear(output, projection[0]) if projection else output
        return [output, *others], output

    lasts, every = ops.scan(step, memory, projected, axis=1, reverse=reverse)
    return every, lasts


def _layers(cell: type[Cell]) -> Compute:
    def compute(
        x: Value,
        first: Any,
        weights: list[Value],
        has_biases: bool,
        layers: int,
        probability: float,
        training: bool,
        both_ways: bool,
        batch_first: bool,
    ) -> list[Value]:
        x, firsts = x if batch_first else swapped(x, 0, 1), first if isinstance(first, list) else [first]
        sides, lasts = 2 if both_ways else 1, []
        count = len(weights) // (layers * sides)
        for layer in range(layers):
            x, outputs = dropout(x, probability, training and layer > 0), []
            for place in range(layer * sides, (layer + 1) * sides):
                own, memory = weights[place * count : (place + 1) * count], [memory[place] for memory in firsts]
                every, last = _direction(cell, x, memory, own, has_biases, reverse=place % sides == 1)
                outputs.append(every)
                lasts.append(last)
            x = ops.concatenate(outputs, -1)
        return [x if batch_first else swapped(x, 0, 1), *(ops.stack(memory) for memory in zip(*lasts, strict=True))]

    return compute


for _name, _cell in {"rnn_tanh": PlainCell, "rnn_relu": _RectifiedCell, "lstm": LSTMCell, "gru": GRUCell}.items():
    computes(f"{_name}.input")(_layers(_cell))
