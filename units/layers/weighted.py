"""What convolutions and dense layers share: weights, a bias, and the order of their backward pass."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from veles_lite.array import Array, Shape, Values
from veles_lite.devices.device import Target
from veles_lite.flow.readers import Readers
from veles_lite.kernels.launch import Launch
from veles_lite.units.batches.tensor import Tensor
from veles_lite.units.layers.fusion import Fusing
from veles_lite.units.layers.learning import Learning, uniform
from veles_lite.units.products.delta import delta_launches
from veles_lite.units.products.operands import Images, Result


class Weighted(Learning, Fusing):
    """output = product(input, weights) + bias. A subclass supplies the product and its two gradients."""

    STATE = ("weights", "bias")

    def __init__(self, *, bias: bool, name: str | None, force_numpy: bool) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        self.weights = Tensor(owner=self)
        self.bias = Tensor(owner=self) if bias else None

    def _draw_parameters(self, weights: Shape, outputs: int) -> None:
        """Uniform within 1 / sqrt(the weights per slice of the last axis), as PyTorch does."""
        start = uniform(1 / math.sqrt(math.prod(weights[:-1])))
        self._set_up("weights", weights, start)
        self._set_up("bias", (outputs,), start)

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
        sums = self.numpy_product(x, self._values(self.weights))
        return sums if self.bias is None else sums + self._values(self.bias)

    def numpy_backward(self, dy: Values) -> Values | None:
        live = slice(self.live.read()[0])
        if not self.frozen:
            self.weights.gradient.write(self.numpy_weight_gradient(self._values(self.input)[live], dy[live]))
        if not self.frozen and self.bias is not None:
            self.bias.gradient.write(dy[live].reshape(-1, dy.shape[-1]).sum(axis=0, dtype=float))
        return None if self.input_gradient is None else self.numpy_input_gradient(dy, self._values(self.weights))

    def forward_launches(self, target: Target) -> Iterable[Launch]:
        return self.product_launches(target, self._source(self._first.input), self._result())

    def backward_launches(self, target: Target) -> Iterator[Launch]:
        forward = self._result()
        bias_gradient = None if self.bias is None or self.frozen else self.bias.gradient
        values, launches = delta_launches(target, forward, self._last.output.gradient, bias_gradient)
        delta = replace(forward.images, values=values)
        yield from launches
        if not self.frozen:
            yield from self.weight_gradient_launches(target, self._source(self._first.input), delta)
        if self.input_gradient is not None and (gradient := self._first.input_gradient) is not None:
            yield from self.input_gradient_launches(target, delta, Result(self._source(gradient), self.live))

    def _source(self, values: Array) -> Images:
        """The layer's input, or its gradient, from the values that the fused group has in its place."""
        pool = self._fusion.depooling and self._fusion.depooling._disjoint_pool
        return Images(values, pool.input_offset, pool.window) if pool else Images(values)

    def _result(self) -> Result:
        pool, output = self._fusion.pool, self._last.output
        return Result(
            Images(output, pool.input_offset if pool._stores_offsets else None, pool.window)
            if pool
            else Images(output),
            self.live,
            self.bias,
            self._activation,
            rank=pool.RANK if pool else None,
            unactivated=self._unactivated,
            only_in_training=self.backward_unit is not None and self.backward_unit.only_in_training,
            offsets_watched=pool is not None and not pool.input_offset._lost,
        )

    def _optimize(self, readers: Readers) -> None:
        super()._optimize(readers)
        pool, backward = self._fusion.pool, self.backward_unit
        if backward and backward.only_in_training and pool and readers.private(pool.input_offset, [pool]):
            pool.input_offset._lose(f"only {backward} reads them")
