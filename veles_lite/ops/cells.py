"""One step of each recurrent cell, forward and back, with PyTorch's formulas and order of gates.

They take numpy's arrays, for the reference, or values, for the composed definition.
"""

from typing import Any, ClassVar

import numpy as np

from veles_lite.ops.elementwise import logistic, sigmoid
from veles_lite.ops.graph import Value

Gates = list[Any]


def _gate(sums: Any) -> Any:
    return sigmoid(sums) if isinstance(sums, Value) else logistic(sums)


class Cell:
    """The kernel file ocl/recurrent/NAME.cl has the same two functions."""

    NAME: ClassVar[str]
    GATES: ClassVar[int]
    KEPT: ClassVar[int]
    """How many vectors a step keeps for the backward pass."""
    MEMORIES: ClassVar[int] = 1
    TWO_BIASES: ClassVar[bool] = False

    @staticmethod
    def step_forward(from_input: Gates, from_output: Gates, memory: Gates) -> tuple[Gates, Gates]:
        """The new memory, and what `step_backward` needs."""
        raise NotImplementedError

    @staticmethod
    def step_backward(kept: Gates, previous: Any, gradient: Gates) -> tuple[Gates, Gates, Gates]:
        """From the new memory's gradient: the old one's (apart from the recurrent weights), and both sums'."""
        raise NotImplementedError


class PlainCell(Cell):
    NAME = "plain"
    GATES = KEPT = 1

    @staticmethod
    def step_forward(from_input: Gates, from_output: Gates, memory: Gates) -> tuple[Gates, Gates]:
        output = [np.tanh(from_input[0] + from_output[0])]
        return output, output

    @staticmethod
    def step_backward(kept: Gates, previous: Any, gradient: Gates) -> tuple[Gates, Gates, Gates]:
        delta = [gradient[0] * (1 - kept[0] ** 2)]
        return [previous.__array_namespace__().zeros_like(previous)], delta, delta


class LSTMCell(Cell):
    NAME = "lstm"
    GATES, KEPT, MEMORIES = 4, 5, 2

    @staticmethod
    def step_forward(from_input: Gates, from_output: Gates, memory: Gates) -> tuple[Gates, Gates]:
        sums = [first + second for first, second in zip(from_input, from_output, strict=True)]
        input_gate, forget_gate, candidate, output_gate = (
            _gate(sums[0]),
            _gate(sums[1]),
            np.tanh(sums[2]),
            _gate(sums[3]),
        )
        cell = forget_gate * memory[1] + input_gate * candidate
        return [output_gate * np.tanh(cell), cell], [input_gate, forget_gate, candidate, output_gate, memory[1]]

    @staticmethod
    def step_backward(kept: Gates, previous: Any, gradient: Gates) -> tuple[Gates, Gates, Gates]:
        input_gate, forget_gate, candidate, output_gate, old_cell = kept
        squashed = np.tanh(forget_gate * old_cell + input_gate * candidate)
        of_cell = gradient[1] + gradient[0] * output_gate * (1 - squashed**2)
        deltas = [
            of_cell * candidate * input_gate * (1 - input_gate),
            of_cell * old_cell * forget_gate * (1 - forget_gate),
            of_cell * input_gate * (1 - candidate**2),
            gradient[0] * squashed * output_gate * (1 - output_gate),
        ]
        return [previous.__array_namespace__().zeros_like(previous), of_cell * forget_gate], deltas, deltas


class GRUCell(Cell):
    NAME = "gru"
    GATES, KEPT, TWO_BIASES = 3, 4, True

    @staticmethod
    def step_forward(from_input: Gates, from_output: Gates, memory: Gates) -> tuple[Gates, Gates]:
        reset, update = _gate(from_input[0] + from_output[0]), _gate(from_input[1] + from_output[1])
        candidate = np.tanh(from_input[2] + reset * from_output[2])
        return [candidate + update * (memory[0] - candidate)], [reset, update, candidate, from_output[2]]

    @staticmethod
    def step_backward(kept: Gates, previous: Any, gradient: Gates) -> tuple[Gates, Gates, Gates]:
        reset, update, candidate, recurrent_sum = kept
        of_candidate = gradient[0] * (1 - update) * (1 - candidate**2)
        of_gates = [
            of_candidate * recurrent_sum * reset * (1 - reset),
            gradient[0] * (previous - candidate) * update * (1 - update),
        ]
        return [gradient[0] * update], [*of_gates, of_candidate], [*of_gates, of_candidate * reset]
