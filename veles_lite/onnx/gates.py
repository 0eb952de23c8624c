"""ONNX's recurrent operators beside our layers."""

from veles_lite.units.layers.recurrent import GRU, LSTM, Recurrence, Recurrent

CELLS: dict[str, tuple[type[Recurrence], list[int], list[str]]] = {
    "RNN": (Recurrent, [0], ["Tanh"]),
    "LSTM": (LSTM, [0, 3, 1, 2], ["Sigmoid", "Tanh", "Tanh"]),
    "GRU": (GRU, [1, 0, 2], ["Sigmoid", "Tanh"]),
}
"""The layer, which of our gates each of ONNX's is, and the activations."""
REVERSED = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
"""For each direction of a node, whether it reads from the end."""
