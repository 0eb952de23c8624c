"""One formula for convolution, deconvolution and their input gradients."""

from __future__ import annotations

from dataclasses import dataclass, replace

from veles_lite.units.window import Axis, Window


@dataclass(frozen=True)
class Walk:
    """Along one axis, tap k of target cell t reads source cell (t * stride + k * dilation - padding) / up.

    Cells outside the source, or between its cells, are zero. At most one of `stride` and `up` exceeds 1.
    """

    source: int
    target: int
    kernel: int
    stride: int
    up: int
    dilation: int
    padding: int
    weight_step: int

    @property
    def reach(self) -> int:
        return (self.kernel - 1) * self.dilation

    def cells_under(self, targets: int) -> int:
        """How many source cells so many neighbouring target cells read, where `up` is 1."""
        return (targets - 1) * self.stride + self.reach + 1

    def reversed(self) -> Walk:
        return Walk(
            self.target, self.source, self.kernel, self.up, self.stride, self.dilation,
            self.reach - self.padding, -self.weight_step,
        )  # fmt: skip


@dataclass(frozen=True)
class Correlation:
    """target[n, y, x, f] = the sum over taps and channels c of source[n, ·, ·, c] * weights[taps, c, f].

    `channels` and `filters` count one group's. The steps say where a weight lies in its array.
    """

    batch: int
    y: Walk
    x: Walk
    groups: int
    channels: int
    filters: int
    first_weight: int
    group_step: int
    channel_step: int
    filter_step: int

    @classmethod
    def narrowing(cls, window: Window, batch: int, weights: tuple[int, ...], groups: int) -> Correlation:
        """From a window's wide side to its narrow side, with weights (rows, columns, wide / groups, narrow)."""
        _, columns, channels, narrow = weights

        def walk(axis: Axis, weight_step: int) -> Walk:
            return Walk(axis.wide, axis.narrow, axis.kernel, axis.stride, 1, axis.dilation, axis.before, weight_step)

        y, x = walk(window.y, columns * channels * narrow), walk(window.x, channels * narrow)
        return cls(batch, y, x, groups, channels, narrow // groups, 0, narrow // groups, narrow, 1)

    def reversed(self) -> Correlation:
        """The adjoint, from target to source: the same weights, flipped, with channels and filters swapped."""
        last_tap = sum((walk.kernel - 1) * walk.weight_step for walk in (self.y, self.x))
        return replace(
            self,
            y=self.y.reversed(),
            x=self.x.reversed(),
            channels=self.filters,
            filters=self.channels,
            first_weight=self.first_weight + last_tap,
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
        walks = self.y, self.x
        plain = all((w.kernel, w.stride, w.up, w.padding, w.source) == (1, 1, 1, 0, w.target) for w in walks)
        return plain and self.groups == 1

    @property
    def source_shape(self) -> tuple[int, int, int]:
        return self.y.source, self.x.source, self.groups * self.channels

    @property
    def target_shape(self) -> tuple[int, int, int]:
        return self.y.target, self.x.target, self.groups * self.filters

    def constants(self) -> dict[str, object]:
        constants: dict[str, object] = {"BATCH": self.batch, "GROUPS": self.groups}
        constants |= {"CHANNELS": self.channels, "FILTERS": self.filters}
        for walk, letter in ((self.y, "Y"), (self.x, "X")):
            for name in ("kernel", "stride", "up", "dilation", "padding"):
                constants[f"{name.upper()}_{letter}"] = getattr(walk, name)
        return constants
