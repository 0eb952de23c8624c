"""The recurrent layers, with PyTorch's formulas and order of gates. Their kernel files are in ocl/recurrent/."""

import numpy as np

from veles_lite.array import Values
from veles_lite.units.layers.activations import sigmoid
from veles_lite.units.layers.recurrent.recurrence import Gates, Recurrence


class Recurrent(Recurrence):
    """Elman's network: tanh(x @ weights + previous @ recurrent_weights + bias)."""

    MAPPING = ("recurrent",)
    FILE = "recurrent/elman.cl"
    GATES = KEPT = 1

    def advance(self, from_input: Gates, from_output: Gates, memory: Gates) -> tuple[Gates, Gates]:
        output = [np.tanh(from_input[0] + from_output[0])]
        return output, output

    def retreat(self, kept: Gates, previous: Values, gradient: Gates) -> tuple[Gates, Gates, Gates]:
        delta = [gradient[0] * (1 - kept[0] ** 2)]
        return [np.zeros_like(previous)], delta, delta


class LSTM(Recurrence):
    """Long short-term memory. The gates are input, forget, candidate and output."""

    MAPPING = ("lstm",)
    FILE = "recurrent/lstm.cl"
    GATES, KEPT, MEMORIES = 4, 5, 2

    def advance(self, from_input: Gates, from_output: Gates, memory: Gates) -> tuple[Gates, Gates]:
        sums = np.add(from_input, from_output)
        entry, forget, candidate, release = sigmoid(sums[0]), sigmoid(sums[1]), np.tanh(sums[2]), sigmoid(sums[3])
        cell = forget * memory[1] + entry * candidate
        return [release * np.tanh(cell), cell], [entry, forget, candidate, release, memory[1]]

    def retreat(self, kept: Gates, previous: Values, gradient: Gates) -> tuple[Gates, Gates, Gates]:
        entry, forget, candidate, release, old_cell = kept
        squashed = np.tanh(forget * old_cell + entry * candidate)
        of_cell = gradient[1] + gradient[0] * release * (1 - squashed**2)
        deltas = [
            of_cell * candidate * entry * (1 - entry),
            of_cell * old_cell * forget * (1 - forget),
            of_cell * entry * (1 - candidate**2),
            gradient[0] * squashed * release * (1 - release),
        ]
        return [np.zeros_like(previous), of_cell * forget], deltas, deltas


class GRU(Recurrence):
    """The gated recurrent unit. The gates are reset, update and candidate.

    The reset acts after the recurrent weights, so those have a `recurrent_bias` of their own.
    """

    MAPPING = ("gru",)
    FILE = "recurrent/gru.cl"
    GATES, KEPT, TWO_BIASES = 3, 4, True

    def advance(self, from_input: Gates, from_output: Gates, memory: Gates) -> tuple[Gates, Gates]:
        reset, update = sigmoid(from_input[0] + from_output[0]), sigmoid(from_input[1] + from_output[1])
        candidate = np.tanh(from_input[2] + reset * from_output[2])
        return [candidate + update * (memory[0] - candidate)], [reset, update, candidate, from_output[2]]

    def retreat(self, kept: Gates, previous: Values, gradient: Gates) -> tuple[Gates, Gates, Gates]:
        reset, update, candidate, recurrent_sum = kept
        of_candidate = gradient[0] * (1 - update) * (1 - candidate**2)
        of_gates = [
            of_candidate * recurrent_sum * reset * (1 - reset),
            gradient[0] * (previous - candidate) * update * (1 - update),
        ]
        return [gradient[0] * update], [*of_gates, of_candidate], [*of_gates, of_candidate * reset]
