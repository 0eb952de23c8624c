"""Softmax as a layer of its own."""

from collections.abc import Iterator

import numpy as np

from veles_lite.array import Array, Values
from veles_lite.devices.device import Target
from veles_lite.kernels.launch import Launch, row_teams
from veles_lite.units.layers.layer import Layer


def softmax(x: Values) -> Values:
    powers = np.exp(x - x.max(axis=-1, keepdims=True))
    shares: Values = powers / powers.sum(axis=-1, keepdims=True)
    return shares


class Softmax(Layer):
    """Probabilities along the last axis, or with `log` their logarithms. SoftmaxCrossEntropy has its own."""

    MAPPING = ("softmax",)

    def __init__(self, *, log: bool = False, name: str | None = None, force_numpy: bool = False) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        self.log = bool(log)

    def numpy_forward(self, x: Values) -> Values:
        shifted = x - x.max(axis=-1, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True)) if self.log else softmax(x)

    def numpy_backward(self, dy: Values) -> Values:
        y = self._values(self.output)
        total = (dy if self.log else y * dy).sum(axis=-1, keepdims=True)
        dx: Values = dy - np.exp(y) * total if self.log else y * (dy - total)
        return dx

    def forward_launches(self, target: Target) -> Iterator[Launch]:
        yield self._launch(target, [self.input], self.output, backward=False)

    def backward_launches(self, target: Target) -> Iterator[Launch]:
        if self.input_gradient is not None:
            yield self._launch(target, [self.output, self.output.gradient], self.input_gradient, backward=True)

    def _launch(self, target: Target, reads: list[Array], result: Array, *, backward: bool) -> Launch:
        rows, columns = result.size // result.shape[-1], result.shape[-1]
        return Launch(
            "activations/softmax.cl",
            grid=row_teams(target, rows, columns),
            reads=reads,
            writes=[result],
            constants={"ROWS": rows, "COLUMNS": columns, "LOGARITHM": self.log, "BACKWARD": backward},
        )
