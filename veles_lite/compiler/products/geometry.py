"""One formula for convolution, deconvolution and their input gradients."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from veles_lite.array import Shape
from veles_lite.ops.window import Window


@dataclass(frozen=True)
class Correlation(Window):
    """target[n, y, x, f] = the sum over taps and channels c of source[n, ·, ·, c] * weights[taps, c, f].

    `channels` and `filters` count one group's. The steps say where a weight lies in its array.
    """

    batch: int
    groups: int
    channels: int
    filters: int
    first_weight: int
    group_step: int
    y_step: int
    x_step: int
    channel_step: int
    filter_step: int

    @classmethod
    def of(cls, window: Window, batch: int, weights: Shape, groups: int, order: Sequence[int] = ()) -> Correlation:
        """With weights (rows, columns, source channels / groups, target channels), whose axes lie in this order."""
        axes = [*(order or range(len(weights)))]
        *rows, x_step, channel_step, filter_step = (
            math.prod(weights[inner] for inner in axes[axes.index(axis) + 1 :]) for axis in range(len(weights))
        )
        channels, filters = weights[-2], weights[-1] // groups
        steps = filters * filter_step, rows[0] if rows else weights[0] * x_step, x_step, channel_step, filter_step
        return cls(window.y, window.x, batch, groups, channels, filters, 0, *steps)

    def reversed(self) -> Correlation:
        """The adjoint, from target to source: the same weights, flipped, with channels and filters swapped."""
        return replace(
            self,
            y=self.y.reversed(),
            x=self.x.reversed(),
            channels=self.filters,
            filters=self.channels,
            first_weight=self.first_weight + (self.y.kernel - 1) * self.y_step + (self.x.kernel - 1) * self.x_step,
            y_step=-self.y_step,
            x_step=-self.x_step,
            channel_step=self.filter_step,
            filter_step=self.channel_step,
        )

    @property
    def taps(self) -> int:
        return self.y.kernel * self.x.kernel

    @property
    def upsamples(self) -> bool:
        return self.y.up > 1 or self.x.up > 1

    @property
    def depthwise(self) -> bool:
        """Whether each of several channels has one filter to itself."""
        return self.groups > 1 and self.channels == self.filters == 1

    @property
    def pointwise(self) -> bool:
        """Whether it is a matrix product with a row for each pixel."""
        plain = all((a.kernel, a.stride, a.up, a.before, a.source) == (1, 1, 1, 0, a.target) for a in (self.y, self.x))
        return plain and self.groups == 1

    @property
    def source_shape(self) -> tuple[int, int, int]:
        return *self.source, self.groups * self.channels

    @property
    def target_shape(self) -> tuple[int, int, int]:
        return *self.target, self.groups * self.filters

    def constants(self) -> dict[str, object]:
        constants: dict[str, object] = {"GROUPS": self.groups}
        constants |= {"CHANNELS": self.channels, "FILTERS": self.filters}
        for axis, letter in ((self.y, "Y"), (self.x, "X")):
            constants |= {
                f"{name.upper()}_{letter}": getattr(axis, name) for name in ("kernel", "stride", "up", "dilation")
            }
            constants[f"PADDING_{letter}"] = axis.before
        return constants
