"""Layers that pass their values on as they are."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from veles_lite import settings
from veles_lite.array import Array, Shape, Values
from veles_lite.devices.device import Target
from veles_lite.errors import BadFormatError, blame, shape_text
from veles_lite.kernels.launch import Launch, ceil_div, spread
from veles_lite.units.batches.tensor import input_text
from veles_lite.units.layers.layer import Layer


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


class Transpose(Layer):
    """Each sample with its axes in another `order`: (1, 2, 0) takes channels from the front to the back."""

    MAPPING = ("transpose",)

    def __init__(self, order: Sequence[int], *, name: str | None = None, force_numpy: bool = False) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        if not isinstance(order, tuple | list) or set(order) != set(range(len(order))):
            raise BadFormatError(f"{self}: order must name each axis of a sample once, from 0, not {order!r}.")
        self.order = tuple(map(int, order))
        self._axes = [0, *(1 + axis for axis in self.order)]

    def output_shape(self, shape: Shape) -> Shape:
        if len(shape) != len(self._axes):
            raise BadFormatError(
                f"its order {self.order} doesn't fit its {input_text(self.input)}. It leaves out the batch."
            )
        return tuple(shape[axis] for axis in self._axes)

    def output_lengths(self, lengths: Values) -> Values | None:
        raise BadFormatError("it can't transpose sequences of unequal length.")

    def numpy_forward(self, x: Values) -> Values:
        return x.transpose(self._axes)

    def numpy_backward(self, dy: Values) -> Values:
        return dy.transpose(np.argsort(self._axes))

    def forward_launches(self, target: Target) -> Iterator[Launch]:
        yield _transpose(target, self.input, self.output, self._axes)

    def backward_launches(self, target: Target) -> Iterator[Launch]:
        if self.input_gradient is not None:
            yield _transpose(target, self.output.gradient, self.input_gradient, np.argsort(self._axes).tolist())


def _transpose(target: Target, source: Array, result: Array, axes: list[int]) -> Launch:
    table = " ".join(f"X({source.shape[axis]}, {math.prod(source.shape[axis + 1 :])})" for axis in reversed(axes))
    constants = {"COUNT": source.size, "AXES(X)": table}
    return Launch(
        "shape/transpose.cl", grid=spread(target, source.size), reads=[source], writes=[result], constants=constants
    )


def _copy(target: Target, source: Array, result: Array) -> Launch:
    grid = spread(target, ceil_div(source.size, target.width))
    return Launch("shape/copy.cl", grid=grid, reads=[source], writes=[result], constants={"COUNT": source.size})
