"""Pooling over a whole image or sequence, which leaves (batch, channels)."""

import math
from collections.abc import Iterator
from typing import ClassVar

import numpy as np

from veles_lite.array import Array, Shape, Values
from veles_lite.devices.device import Target
from veles_lite.kernels.launch import Launch, ceil_div, spread
from veles_lite.units.batches.tensor import lengths_of
from veles_lite.units.layers.ends import steps_inside
from veles_lite.units.layers.layer import Layer
from veles_lite.units.layers.pooling import StoringOffsets
from veles_lite.units.window import spatial_size


class GlobalPooling(Layer):
    NAME = "pool"

    def output_shape(self, shape: Shape) -> Shape:
        self._shape = shape[0], math.prod(spatial_size(self.input)), shape[-1]
        return shape[0], shape[-1]

    def output_lengths(self, lengths: Values) -> None:
        return None

    def forward_launches(self, target: Target) -> Iterator[Launch]:
        batch, _, channels = self._shape
        grid = spread(target, batch * ceil_div(channels, target.width), least=1)
        reads, writes = [self.input, lengths_of(self.input)], [self.output, self._offsets]
        yield Launch("pooling/global.cl", "gather", grid=grid, reads=reads, writes=writes, constants=self._constants())

    def backward_launches(self, target: Target) -> Iterator[Launch]:
        if self.input_gradient is not None:
            batch, cells, channels = self._shape
            yield Launch(
                "pooling/global.cl",
                "scatter",
                grid=spread(target, batch * cells * ceil_div(channels, target.width)),
                reads=[self.output.gradient, lengths_of(self.input), self._offsets],
                writes=[self.input_gradient],
                constants=self._constants(),
            )

    @property
    def _offsets(self) -> Array | None:
        return None

    def _inside(self) -> Values:
        """(batch, cells, 1)"""
        lengths, (batch, cells, _) = lengths_of(self.input), self._shape
        return (np.ones((batch, cells), bool) if lengths is None else steps_inside(lengths, cells))[..., None]

    def _constants(self) -> dict[str, object]:
        sizes = dict(zip(("BATCH", "CELLS", "CHANNELS"), self._shape, strict=True))
        return {**sizes, "RAGGED": lengths_of(self.input) is not None}


class GlobalAvgPooling(GlobalPooling):
    """The mean of each channel."""

    MAPPING = ("global_avg_pooling",)

    def numpy_forward(self, x: Values) -> Values:
        means: Values = x.reshape(self._shape).sum(axis=1, dtype=float) / np.maximum(1, self._inside().sum(axis=1))
        return means

    def numpy_backward(self, dy: Values) -> Values:
        inside = self._inside()
        return np.where(inside, (dy / np.maximum(1, inside.sum(axis=1)))[:, None], 0).reshape(self.input.shape)


class GlobalSelectingPooling(GlobalPooling, StoringOffsets):
    """Chooses as a pool with one large window would, and stores `input_offset` likewise."""

    SIGN: ClassVar[int]

    def numpy_forward(self, x: Values) -> Values:
        batch, cells, channels = self._shape
        best = np.where(self._inside(), self.SIGN * x.reshape(self._shape), -np.inf).argmax(axis=1)
        self.input_offset.write((np.arange(batch)[:, None] * cells + best) * channels + np.arange(channels))
        return x.take(self.input_offset.read())

    def numpy_backward(self, dy: Values) -> Values:
        dx = np.zeros(self._shape, dy.dtype)
        dx.put(self.input_offset.read(), dy)
        return np.where(self._inside(), dx, 0).reshape(self.input.shape)

    @property
    def _offsets(self) -> Array | None:
        return self.input_offset

    def _constants(self) -> dict[str, object]:
        return super()._constants() | {"RANK(x)": "(x)" if self.SIGN > 0 else "(-(x))"}


class GlobalMaxPooling(GlobalSelectingPooling):
    """The largest value of each channel."""

    MAPPING = ("global_max_pooling",)
    SIGN = 1


class GlobalMinPooling(GlobalSelectingPooling):
    """The smallest value of each channel."""

    MAPPING = ("global_min_pooling",)
    SIGN = -1
