"""The dense layer."""

import math

from veles_lite import settings
from veles_lite.errors import BadFormatError, blame
from veles_lite.ops import Value
from veles_lite.ops.graph import input_text
from veles_lite.ops.views import named
from veles_lite.units.batches.tensor import Tensor
from veles_lite.units.layers.holdings import uniform
from veles_lite.units.layers.layer import Layer


class FullyConnected(Layer):
    """x @ weights + bias, with weights (inputs, outputs).

    It flattens images, and acts on each step of (batch, time, features).

    Args:
        outputs: The size of the output's last axis.
        bias: Whether it adds a trained `bias`.

    Examples:
        >>> FullyConnected(10)(np.ones((2, 6, 6, 3))).shape
        (2, 10)
    """

    MAPPING = ("fully_connected",)
    NAME = "dense"
    STATE = TRAINED = ("weights", "bias")

    weights: Tensor
    bias: Tensor | None

    def __init__(self, outputs: int, *, bias: bool = True, name: str | None = None, force_numpy: bool = False) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        with blame(self):
            self.outputs = settings.integer("outputs", outputs)
        self.bias = self.bias if bias else None

    def forward(self, x: Value) -> Value:
        if x.ndim < 2:
            raise BadFormatError(f"it needs (batch, features), not a {input_text(x)}.")
        rows = x.reshape(x.shape[0], -1) if x.ndim > 3 else x
        init = uniform(1 / math.sqrt(rows.padded_shape[-1]))
        weights = self.parameter("weights", (rows.shape[-1], self.outputs), init=init)
        if self.bias is None:
            return named(rows @ weights, "dense", x, weights)
        bias = self.parameter("bias", self.outputs, init=init)
        return named(rows @ weights + bias, "dense", x, weights, bias)
