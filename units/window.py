"""The geometry of a sliding window, shared by convolution, deconvolution and pooling on every backend."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from veles_lite.array import Array, Values
from veles_lite.errors import BadFormatError, shape_text
from veles_lite.kernels.launch import ceil_div
from veles_lite.units.settings import Pair, Sides
from veles_lite.units.tensor import input_text


@dataclass(frozen=True)
class Axis:
    """`narrow` windows along `wide` cells. Window i has its taps at i * stride + tap * dilation - before."""

    wide: int
    narrow: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def taps(self) -> Values:
        """The cell under each tap of each window, (narrow, kernel). Some lie outside."""
        return np.add.outer(np.arange(self.narrow) * self.stride, np.arange(self.kernel) * self.dilation) - self.before

    def taps_inside(self, *, padding_counts: bool = False) -> Values:
        low, high = (-self.before, self.wide + self.after) if padding_counts else (0, self.wide)
        counts: Values = ((self.taps >= low) & (self.taps < high)).sum(axis=1)
        return counts

    @property
    def padded(self) -> int:
        return max(self.before + self.wide, (self.narrow - 1) * self.stride + self.span)


@dataclass(frozen=True)
class Window:
    """How a wide image maps to a narrow one. Conv and pooling go from wide to narrow, Deconv the other way."""

    y: Axis
    x: Axis

    @property
    def wide(self) -> Pair:
        return self.y.wide, self.x.wide

    @property
    def narrow(self) -> Pair:
        return self.y.narrow, self.x.narrow

    @property
    def kernel(self) -> Pair:
        return self.y.kernel, self.x.kernel

    @property
    def overlaps(self) -> bool:
        return any(axis.narrow > 1 and axis.span > axis.stride for axis in (self.y, self.x))

    @property
    def tiles(self) -> bool:
        """Whether the windows lie side by side from the corner on, with no gaps."""
        return all((a.stride, a.dilation, a.before) == (a.kernel, 1, 0) for a in (self.y, self.x))

    def patches(self, wide: Values, fill: float = 0) -> Values:
        """A view of every window: (batch, narrow rows, narrow columns, kernel rows, kernel columns, channels)."""
        y, x = self.y, self.x
        borders = [(axis.before, axis.padded - axis.before - axis.wide) for axis in (y, x)]
        padded = np.pad(wide, [(0, 0), *borders, (0, 0)], constant_values=fill)
        view = sliding_window_view(padded, (y.span, x.span), axis=(1, 2))
        view = view[:, :: y.stride, :: x.stride, :, :: y.dilation, :: x.dilation]
        return view[:, : y.narrow, : x.narrow].transpose(0, 1, 2, 4, 5, 3)

    def add_patches(self, patches: Values) -> Values:
        """The adjoint of `patches`: each patch is added to the cells it came from."""
        y, x = self.y, self.x
        padded = np.zeros((len(patches), y.padded, x.padded, patches.shape[-1]), patches.dtype)
        for ky, kx in np.ndindex(self.kernel):
            cells = padded[:, ky * y.dilation :: y.stride, kx * x.dilation :: x.stride]
            cells[:, : y.narrow, : x.narrow] += patches[:, :, :, ky, kx]
        return padded[:, y.before : y.before + y.wide, x.before : x.before + x.wide]

    def constants(self) -> dict[str, object]:
        constants: dict[str, object] = {}
        for axis, letter, lines in ((self.y, "Y", "ROWS"), (self.x, "X", "COLUMNS")):
            constants |= {f"WIDE_{lines}": axis.wide, f"NARROW_{lines}": axis.narrow}
            constants |= {f"KERNEL_{letter}": axis.kernel, f"STRIDE_{letter}": axis.stride}
            constants |= {f"DILATION_{letter}": axis.dilation, f"PADDING_{letter}": axis.before}
        return constants


@dataclass(frozen=True)
class Sliding:
    """A window's settings, before the image's size is known."""

    kernel: Pair
    stride: Pair
    padding: Sides | Literal["same"]
    dilation: Pair

    def narrowing(self, images: Array, *, ceil_mode: bool = False) -> Window:
        """The window over these images."""
        axes = []
        for wide, kernel, stride, dilation, span, padding in self._axes(images):
            if padding is None:
                padding = _halves(max(0, (ceil_div(wide, stride) - 1) * stride + span - wide))
            room = wide + sum(padding) - span
            narrow = room // stride + 1
            # Ceil mode adds a window that hangs over the edge, unless it would start in the padding.
            if ceil_mode and room % stride and narrow * stride < wide + padding[0]:
                narrow += 1
            if narrow < 1:
                dilated = "" if self.dilation == (1, 1) else f" with dilation {shape_text(self.dilation)}"
                raise BadFormatError(
                    f"a {shape_text(self.kernel)} kernel{dilated} doesn't fit its "
                    f"{input_text(images, images.shape[1:3])}. Add padding, or use a smaller kernel."
                )
            axes.append(Axis(wide, narrow, kernel, stride, dilation, *padding))
        return Window(*axes)

    def widening(self, images: Array, output_padding: Pair) -> Window:
        """The window whose narrow side is these images."""
        axes = []
        for (narrow, kernel, stride, dilation, span, padding), extra in zip(
            self._axes(images), output_padding, strict=True
        ):
            if padding is None:
                padding, wide = _halves(max(0, span - stride)), narrow * stride + extra
            else:
                wide = (narrow - 1) * stride + span - sum(padding) + extra
            if wide < 1:
                raise BadFormatError(
                    f"padding {self.padding} crops away all that its {input_text(images, images.shape[1:3])} "
                    "gives. Use less padding."
                )
            axes.append(Axis(wide, narrow, kernel, stride, dilation, *padding))
        return Window(*axes)

    def _axes(self, images: Array) -> Iterator[tuple[int, int, int, int, int, Pair | None]]:
        if len(images.shape) != 4:
            hint = " For one channel, add an axis: x[..., None]." if len(images.shape) == 3 else ""
            raise BadFormatError(f"it needs (batch, rows, columns, channels), not a {input_text(images)}.{hint}")
        for i in range(2):
            span = (self.kernel[i] - 1) * self.dilation[i] + 1
            padding = None if self.padding == "same" else self.padding[i]
            yield images.shape[1 + i], self.kernel[i], self.stride[i], self.dilation[i], span, padding


def _halves(total: int) -> Pair:
    return total // 2, total - total // 2
