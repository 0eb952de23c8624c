"""What convolutions and dense layers share: weights, a bias, and the order of their backward pass."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from veles_lite.array import Array, Shape, Values
from veles_lite.devices.device import Target
from veles_lite.errors import BadFormatError, shape_text
from veles_lite.flow.readers import Readers
from veles_lite.kernels.launch import Launch
from veles_lite.units.layers.fusion import Fusion, fuse
from veles_lite.units.layers.layer import Layer
from veles_lite.units.products.delta import delta_launches
from veles_lite.units.products.geometry import Correlation
from veles_lite.units.products.operands import Elementwise, Images, Result
from veles_lite.units.tensor import Tensor


class Weighted(Layer):
    """output = product(input, weights) + bias. A subclass supplies the product and its two gradients."""

    STATE = ("weights", "bias")

    geometry: Correlation | None = None
    """Set if the product is a correlation, whose kernels can also pool and depool."""

    def __init__(self, *, bias: bool, name: str | None, force_numpy: bool) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        self.weights = Tensor(owner=self)
        self.bias = Tensor(owner=self) if bias else None
        self._fusion = Fusion()
        self._unactivated: Array | None = None

    def draw_parameters(self, weights: Shape, outputs: int) -> None:
        """Uniform within 1 / sqrt(the weights per slice of the last axis), as PyTorch does."""
        bound = 1 / math.sqrt(math.prod(weights[:-1]))
        for name, tensor in self.state().items():
            self._draw(tensor, name, weights if name == "weights" else (outputs,), bound)

    def _draw(self, tensor: Array, name: str, shape: Shape, bound: float) -> None:
        """Give a parameter uniform values within the bound, unless it has values already."""
        if not tensor.allocated:
            tensor.allocate(shape, self.dtype)
            # Rounded to float32 first, so that a float64 reference starts from the same values.
            tensor.write(self.random(*name.encode()).uniform(-bound, bound, shape).astype(np.float32))
        elif tensor.shape != shape:
            raise BadFormatError(
                f"its {name} array is {shape_text(tensor.shape)}, but a {shape_text(self.input.shape)} input needs "
                f"{shape_text(shape)}."
            )
        elif tensor.dtype.kind != "f":
            values = tensor.read()
            tensor.allocate(shape, self.dtype)
            tensor.write(values)

    def state(self) -> dict[str, Array]:
        # Plain values may have been assigned in a parameter's place.
        for name in self.STATE:
            if not isinstance(given := getattr(self, name), Tensor | None):
                setattr(self, name, Tensor(given.read() if isinstance(given, Array) else given, owner=self))
        return super().state()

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
        return self.product_launches(target, self._source(self._first.input), self._result())

    def backward_launches(self, target: Target) -> Iterator[Launch]:
        forward = self._result()
        bias_gradient = None if self.bias is None else self.bias.gradient
        values, launches = delta_launches(target, forward, self._last.output.gradient, bias_gradient)
        delta = replace(forward.images, values=values)
        yield from launches
        yield from self.weight_gradient_launches(target, self._source(self._first.input), delta)
        if self.input_gradient is not None and (gradient := self._first.input_gradient) is not None:
            yield from self.input_gradient_launches(target, delta, Result(self._source(gradient), self.live))

    @property
    def _first(self) -> Layer:
        return self._fusion.depooling or self

    @property
    def _last(self) -> Layer:
        return self._fusion.pool or self._fusion.activation or self

    def _source(self, values: Array) -> Images:
        """The layer's input, or its gradient, from the values that the fused group has in its place."""
        pool = self._fusion.depooling and self._fusion.depooling.disjoint_pool
        return Images(values, pool.input_offset, pool.window) if pool else Images(values)

    def _result(self) -> Result:
        activation, pool, output = self._fusion.activation, self._fusion.pool, self._last.output
        return Result(
            Images(output, pool.input_offset if pool.stores_offsets else None, pool.window) if pool else Images(output),
            self.live,
            self.bias,
            activation.elementwise if activation else Elementwise(),
            rank=pool.RANK if pool else None,
            unactivated=self._unactivated,
            only_in_training=self.backward_unit is not None and self.backward_unit.only_in_training,
            offsets_watched=pool is not None and not pool.input_offset._lost,
        )

    def _reset_optimizations(self) -> None:
        super()._reset_optimizations()
        self._fusion, self._unactivated = Fusion(), None

    def _optimize(self, readers: Readers) -> None:
        super()._optimize(readers)
        if not self._launches_like(Weighted):
            return
        self._fusion = fuse(self, self.geometry, readers)
        activation, pool, backward = self._fusion.activation, self._fusion.pool, self.backward_unit
        if backward and activation and activation.SLOPE_NEEDS_INPUT:
            self._unactivated = Array.temporary(self._last.output.shape)
        if backward and backward.only_in_training and pool and readers.private(pool.input_offset, [pool]):
            pool.input_offset._lose(f"only {backward} reads them")
