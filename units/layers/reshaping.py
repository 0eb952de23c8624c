"""Layers that pass their values on as they are."""

import math
from collections.abc import Iterator, Sequence

from veles_lite.array import Array, Shape, Values
from veles_lite.devices.device import Target
from veles_lite.errors import BadFormatError, blame, shape_text
from veles_lite.kernels.launch import Launch, ceil_div, spread
from veles_lite.units import settings
from veles_lite.units.layers.layer import Layer
from veles_lite.units.tensor import input_text


class Identity(Layer):
    """The input, unchanged. Without a Backward unit, it is where a gradient stops."""

    MAPPING = ("identity",)
    VALUE_BY_VALUE = True

    def numpy_forward(self, x: Values) -> Values:
        return x.reshape(self.output.shape)

    def numpy_backward(self, dy: Values) -> Values:
        return dy.reshape(self.input.shape)

    def forward_launches(self, target: Target) -> Iterator[Launch]:
        yield _copy(target, self.input, self.output)

    def backward_launches(self, target: Target) -> Iterator[Launch]:
        if self.input_gradient is not None:
            yield _copy(target, self.output.gradient, self.input_gradient)


class Flatten(Identity):
    """Each sample as one row."""

    MAPPING = ("flatten",)

    def output_shape(self, shape: Shape) -> Shape:
        return shape[0], math.prod(shape[1:])


class Reshape(Identity):
    """Each sample in another `shape`, which leaves out the batch. One size may be -1, for the rest."""

    MAPPING = ("reshape",)

    def __init__(self, shape: int | Sequence[int], *, name: str | None = None, force_numpy: bool = False) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        sizes = list(shape) if isinstance(shape, tuple | list) else [shape]
        with blame(self):
            self.shape = tuple(-1 if size == -1 else settings.whole("each size but -1", size) for size in sizes)
            if self.shape.count(-1) > 1 or not self.shape:
                raise BadFormatError(f"shape must have at least one size, and at most one -1, not {shape!r}.")

    def output_shape(self, shape: Shape) -> Shape:
        count = math.prod(shape[1:])
        sample = [count // abs(math.prod(self.shape)) if size == -1 else size for size in self.shape]
        if math.prod(sample) != count:
            raise BadFormatError(
                f"each sample of its {input_text(self.input)} has {count:,} values, which don't make "
                f"{shape_text(self.shape)}. The shape leaves out the batch."
            )
        return (shape[0], *sample)


def _copy(target: Target, source: Array, result: Array) -> Launch:
    grid = spread(target, ceil_div(source.size, target.width))
    return Launch("shape/copy.cl", grid=grid, reads=[source], writes=[result], constants={"COUNT": source.size})
