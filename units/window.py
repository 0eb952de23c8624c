"""The geometry of a sliding window, shared by convolution, deconvolution and pooling on every backend."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from veles_lite.array import Array, Shape, Values
from veles_lite.errors import BadFormatError, shape_text
from veles_lite.kernels.launch import ceil_div
from veles_lite.settings import Pair, Sides
from veles_lite.units.batches.tensor import input_text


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

    def windows_over(self, cells: int, ceil_mode: bool = False) -> int:
        room = cells + self.before + self.after - self.span
        count = room // self.stride + 1
        # Ceil mode adds a window that hangs over the edge, unless it would start in the padding.
        return count + bool(ceil_mode and room % self.stride and count * self.stride < cells + self.before)

    @property
    def padded(self) -> int:
        return max(self.before + self.wide, (self.narrow - 1) * self.stride + self.span)


@dataclass(frozen=True)
class Window:
    """How a wide image maps to a narrow one. Conv and pooling go from wide to narrow, Deconv the other way.

    A sequence is an image of one row.
    """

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
        y, x, wide = self.y, self.x, as_images(wide)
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
            axis = Axis(wide, 0, kernel, stride, dilation, *padding)
            narrow = axis.windows_over(wide, ceil_mode)
            if narrow < 1:
                size = images.shape[1:-1]
                dilated = "" if self.dilation == (1, 1) else f" with dilation {shape_text(self.dilation[: len(size)])}"
                raise BadFormatError(
                    f"a {shape_text(self.kernel[: len(size)])} kernel{dilated} doesn't fit its "
                    f"{input_text(images, size)}. Add padding, or use a smaller kernel."
                )
            axes.append(replace(axis, narrow=narrow))
        return Window(*axes)

    def widening(self, images: Array, output_padding: Pair) -> Window:
        """The window whose narrow side is these images."""
        axes = []
        extras = output_padding if len(images.shape) == 4 else (0, along_time("output_padding", output_padding))
        for (narrow, kernel, stride, dilation, span, padding), extra in zip(self._axes(images), extras, strict=True):
            if padding is None:
                padding, wide = _halves(max(0, span - stride)), narrow * stride + extra
            else:
                wide = (narrow - 1) * stride + span - sum(padding) + extra
            if wide < 1:
                raise BadFormatError(
                    f"padding {self.padding} crops away all that its {input_text(images, images.shape[1:-1])} "
                    "gives. Use less padding."
                )
            axes.append(Axis(wide, narrow, kernel, stride, dilation, *padding))
        return Window(*axes)

    def narrow_lengths(self, window: Window, lengths: Values, *, ceil_mode: bool = False) -> Values:
        """How many windows each of these sequences would have alone."""
        if self.padding == "same" and window.x.stride > 1:
            raise BadFormatError(
                'with a stride, padding="same" would depend on each sequence\'s length. Give the padding as numbers.'
            )
        return np.array([max(0, window.x.windows_over(length, ceil_mode)) if length else 0 for length in lengths])

    def _axes(self, images: Array) -> Iterator[tuple[int, int, int, int, int, Pair | None]]:
        size = spatial_size(images)
        kernel, stride, dilation, padding = self.kernel, self.stride, self.dilation, self.padding
        if len(images.shape) == 3:
            kernel, stride = (1, along_time("kernel", kernel)), (1, along_time("stride", stride))
            dilation = 1, along_time("dilation", dilation)
            padding = "same" if padding == "same" else sides_of(images, "padding", padding)
        for i in range(2):
            span = (kernel[i] - 1) * dilation[i] + 1
            yield size[i], kernel[i], stride[i], dilation[i], span, None if padding == "same" else padding[i]


def spatial_size(images: Array) -> Pair:
    """The rows and columns of a batch of images or sequences."""
    match images.shape:
        case (_, rows, columns, _):
            return rows, columns
        case (_, steps, _):
            return 1, steps
    raise BadFormatError(
        f"it needs (batch, rows, columns, channels) or (batch, time, features), not a {input_text(images)}."
    )


def resized(shape: Shape, size: Pair, channels: int) -> Shape:
    """The shape of a batch of the same kind, images or sequences, with another size."""
    return (shape[0], *(size if len(shape) == 4 else size[1:]), channels)


def as_images(values: Values) -> Values:
    return values if values.ndim == 4 else values[:, None]


def along_time(name: str, setting: Pair) -> int:
    if setting[0] != setting[1]:
        raise BadFormatError(
            f"its {name} {setting} is for images, but its input is (batch, time, features). Give one number, or for "
            "images of one channel add an axis: x[..., None]."
        )
    return setting[0]


def sides_of(images: Array, name: str, sides: Sides) -> Sides:
    """On sequences, a pair means before and after."""
    if len(images.shape) == 4:
        return sides
    return (0, 0), (along_time(name, sides[0]), along_time(name, sides[1]))


def _halves(total: int) -> Pair:
    return total // 2, total - total // 2
