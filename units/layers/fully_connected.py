"""The dense layer."""

import math
from collections.abc import Iterable

from veles_lite import settings
from veles_lite.array import Shape, Values
from veles_lite.devices.device import Target
from veles_lite.errors import BadFormatError, blame
from veles_lite.kernels.launch import Launch
from veles_lite.units import products
from veles_lite.units.batches.tensor import input_text
from veles_lite.units.layers.weighted import Weighted
from veles_lite.units.products.operands import Images, Matrix, Result


class FullyConnected(Weighted):
    """x @ weights + bias, with weights (inputs, outputs).

    It flattens images, and acts on each step of (batch, time, features).
    """

    MAPPING = ("fully_connected",)
    NAME = "dense"

    def __init__(self, outputs: int, *, bias: bool = True, name: str | None = None, force_numpy: bool = False) -> None:
        super().__init__(bias=bias, name=name, force_numpy=force_numpy)
        with blame(self):
            self.outputs = settings.whole("outputs", outputs)

    def output_shape(self, shape: Shape) -> Shape:
        if len(shape) < 2:
            raise BadFormatError(f"it needs (batch, features), not a {input_text(self.input)}.")
        kept = 2 if len(shape) == 3 else 1
        self.features = math.prod(shape[kept:])
        self._draw_parameters((self.features, self.outputs), self.outputs)
        return (*shape[:kept], self.outputs)

    def numpy_product(self, x: Values, weights: Values) -> Values:
        return (x.reshape(-1, self.features) @ weights).reshape(self.output.shape)

    def numpy_weight_gradient(self, x: Values, dy: Values) -> Values:
        return x.reshape(-1, self.features).T @ dy.reshape(-1, self.outputs)

    def numpy_input_gradient(self, dy: Values, weights: Values) -> Values:
        return (dy.reshape(-1, self.outputs) @ weights.T).reshape(self.input.shape)

    def product_launches(self, target: Target, x: Images, result: Result) -> Iterable[Launch]:
        return products.matmul(
            target, Matrix.of(x.values, self.features), Matrix.of(self.weights, self.outputs), result
        )

    def weight_gradient_launches(self, target: Target, x: Images, delta: Images) -> Iterable[Launch]:
        inputs, deltas = Matrix.of(x.values, self.features), Matrix.of(delta.values, self.outputs)
        result = Result(Images(self.weights.gradient), self.live)
        return products.matmul(target, inputs.T, deltas, result, inputs.rows // self.input.shape[0])

    def input_gradient_launches(self, target: Target, delta: Images, result: Result) -> Iterable[Launch]:
        weights = Matrix.of(self.weights, self.outputs)
        return products.matmul(target, Matrix.of(delta.values, self.outputs), weights.T, result)
