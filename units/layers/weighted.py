"""What convolutions and dense layers share: weights, a bias, and the order of their backward pass."""

import math
from collections.abc import Iterable, Iterator

from veles_lite.array import Array, Shape, Values
from veles_lite.devices.device import Target
from veles_lite.kernels.launch import Launch
from veles_lite.units.layers.layer import Layer, draw_parameter
from veles_lite.units.products.delta import delta_launches
from veles_lite.units.products.operands import Images, Result
from veles_lite.units.tensor import Tensor


class Weighted(Layer):
    """output = product(input, weights) + bias. A subclass supplies the product and its two gradients."""

    STATE = ("weights", "bias")

    def __init__(self, *, bias: bool, name: str | None, force_numpy: bool) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        self.weights = Tensor(owner=self)
        self.bias = Tensor(owner=self) if bias else None

    def draw_parameters(self, weights: Shape, outputs: int) -> None:
        """Uniform within 1 / sqrt(the weights per slice of the last axis), as PyTorch does."""
        bound = 1 / math.sqrt(math.prod(weights[:-1]))
        draw_parameter(self, self.weights, "weights", weights, bound)
        if self.bias is not None:
            draw_parameter(self, self.bias, "bias", (outputs,), bound)

    def numpy_product(self, x: Values, weights: Values) -> Values:
        raise NotImplementedError

    def numpy_weight_gradient(self, x: Values, dy: Values) -> Values:
        raise NotImplementedError

    def numpy_input_gradient(self, dy: Values, weights: Values) -> Values:
        raise NotImplementedError

    def product_launches(self, target: Target, x: Images, result: Result) -> Iterable[Launch]:
        raise NotImplementedError

    def weight_gradient_launches(self, target: Target, x: Images, delta: Images) -> Iterable[Launch]:
        raise NotImplementedError

    def input_gradient_launches(self, target: Target, delta: Images, result: Result) -> Iterable[Launch]:
        raise NotImplementedError

    def numpy_forward(self, x: Values) -> Values:
        sums = self.numpy_product(x, self.values(self.weights))
        return sums if self.bias is None else sums + self.values(self.bias)

    def numpy_backward(self, dy: Values) -> Values | None:
        live = slice(self.live.read()[0])
        self.weights.gradient.write(self.numpy_weight_gradient(self.values(self.input)[live], dy[live]))
        if self.bias is not None:
            self.bias.gradient.write(dy[live].reshape(-1, dy.shape[-1]).sum(axis=0, dtype=float))
        return None if self.input_gradient is None else self.numpy_input_gradient(dy, self.values(self.weights))

    def forward_launches(self, target: Target) -> Iterable[Launch]:
        return self.product_launches(target, Images(self.input), self._result())

    def backward_launches(self, target: Target) -> Iterator[Launch]:
        bias_gradient: Array | None = None if self.bias is None else self.bias.gradient
        values, launches = delta_launches(target, self._result(), self.output.gradient, bias_gradient)
        yield from launches
        yield from self.weight_gradient_launches(target, Images(self.input), Images(values))
        if self.input_gradient is not None:
            result = Result(Images(self.input_gradient), self.live)
            yield from self.input_gradient_launches(target, Images(values), result)

    def _result(self) -> Result:
        return Result(Images(self.output), self.live, self.bias)
