"""The geometry of a sliding window: the one record that convolution and pooling share, on every backend."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from veles_lite import limits, settings
from veles_lite.array import Shape, Values
from veles_lite.errors import BadFormatError, shape_text
from veles_lite.ops.graph import Value, input_text
from veles_lite.ops.masks import require_batch
from veles_lite.ops.sizes import Samples, time_axes
from veles_lite.ops.steps import Steps
from veles_lite.ops.symbolic import extent
from veles_lite.settings import Padding, Pair, Sides, Size


@dataclass(frozen=True)
class Axis:
    """Tap k of target cell t reads source cell (t * stride + k * dilation - before) / up.

    Cells outside the source, or between its cells, are padding. `up` exceeds 1 only in a reversed axis.
    """

    source: int
    target: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int
    up: int = 1

    @property
    def reach(self) -> int:
        """From the first tap to the last."""
        return (self.kernel - 1) * self.dilation

    @property
    def taps(self) -> Values:
        """The cell under each tap of each window, (target, kernel). Some lie outside."""
        limits.require_axis(self.target * self.kernel)
        return np.add.outer(np.arange(self.target) * self.stride, np.arange(self.kernel) * self.dilation) - self.before

    def taps_inside(self, *, padding_counts: bool = False) -> Values:
        low, high = (-self.before, self.source + self.after) if padding_counts else (0, self.source)
        counts: Values = ((self.taps >= low) & (self.taps < high)).sum(axis=1)
        return counts

    def windows_over(self, cells: int, ceil_mode: bool = False) -> int:
        room = cells + self.before + self.after - self.reach - 1
        count = room // self.stride + 1
        # Ceil mode adds a window that hangs over the edge, unless it would start in the padding.
        return count + bool(ceil_mode and room % self.stride and count * self.stride < cells + self.before)

    def cells_under(self, targets: int) -> int:
        """How many source cells so many neighbouring windows read."""
        return (targets - 1) * self.stride + self.reach + 1

    def reversed(self) -> Axis:
        """From target to source, with the taps flipped."""
        sides = self.reach - self.before, self.reach - self.after
        return Axis(self.target, self.source, self.kernel, self.up, self.dilation, *sides, self.stride)


@dataclass(frozen=True)
class Window:
    """How a source image maps to a target image. A sequence is an image of one row."""

    y: Axis
    x: Axis

    @property
    def source(self) -> Pair:
        return self.y.source, self.x.source

    @property
    def target(self) -> Pair:
        return self.y.target, self.x.target

    @property
    def kernel(self) -> Pair:
        return self.y.kernel, self.x.kernel

    @property
    def overlaps(self) -> bool:
        return any(axis.target > 1 and axis.reach >= axis.stride for axis in (self.y, self.x))

    @property
    def tiles(self) -> bool:
        """Whether the windows lie side by side from the corner on, with no gaps."""
        return all((a.stride, a.dilation, a.before) == (a.kernel, 1, 0) for a in (self.y, self.x))

    def patches(self, source: Values, fill: float = 0) -> Values:
        """A view of every window: (batch, target rows, target columns, kernel rows, kernel columns, channels)."""
        y, x = self.y, self.x
        borders = [(axis.before, _padded(axis) - axis.before - axis.source) for axis in (y, x)]
        padded = np.pad(as_images(source), [(0, 0), *borders, (0, 0)], constant_values=fill)
        view = sliding_window_view(padded, (y.reach + 1, x.reach + 1), axis=(1, 2))
        view = view[:, :: y.stride, :: x.stride, :, :: y.dilation, :: x.dilation]
        return view[:, : y.target, : x.target].transpose(0, 1, 2, 4, 5, 3)

    def add_patches(self, patches: Values) -> Values:
        """The adjoint of `patches`: each patch is added to the cells it came from."""
        y, x = self.y, self.x
        padded = np.zeros((len(patches), _padded(y), _padded(x), patches.shape[-1]), patches.dtype)
        for ky, kx in np.ndindex(self.kernel):
            cells = padded[:, ky * y.dilation :: y.stride, kx * x.dilation :: x.stride]
            cells[:, : y.target, : x.target] += patches[:, :, :, ky, kx]
        return padded[:, y.before : y.before + y.source, x.before : x.before + x.source]


def window_over(
    images: Value, kernel: Size, stride: Size, padding: Padding, dilation: Size, ceil_mode: bool = False
) -> tuple[Window, Shape]:
    """The window whose source is these images, and its target's shape without the channels."""
    axes = []
    for axis in _axes(images, kernel, stride, padding, dilation):
        if padding == "same":
            axis = _padded_by(axis, axis.cells_under(-(-axis.source // axis.stride)) - axis.source)
        axes.append(replace(axis, target=axis.windows_over(axis.source, ceil_mode)))
    window, rank, steps = Window(*axes), images.ndim - 2, images.shape[1]
    if min(window.target) < 1:
        dilations = [axis.dilation for axis in axes][-rank:]
        dilated = f" with dilation {shape_text(dilations)}" * (max(dilations) > 1)
        raise BadFormatError(
            f"a {shape_text(window.kernel[-rank:])} kernel{dilated} doesn't fit its "
            f"{input_text(images, images.shape[1:-1])}. Add padding, or use a smaller kernel."
        )
    _require_room(window, images)
    if not isinstance(steps, Steps):
        return window, (images.shape[0], *window.target[-rank:])
    if padding == "same" and window.x.stride > 1:
        raise BadFormatError(
            'with a stride, padding="same" would depend on each sequence\'s length. Give the padding as numbers.'
        )
    table = [window.x.windows_over(length, ceil_mode) for length in range(steps.extent + 1)]
    return window, (images.shape[0], steps.through(table, window.x.target))


def window_onto(
    images: Value, kernel: Size, stride: Size, padding: Padding, dilation: Size, output_padding: Size
) -> tuple[Window, Shape]:
    """The window whose target is these images, and its source's shape without the channels."""
    axes = []
    extras = per_axis(images, "output_padding", settings.pair("output_padding", output_padding, least=0), 0)
    for axis, extra in zip(_axes(images, kernel, stride, padding, dilation), extras, strict=True):
        cells = axis.cells_under(axis.source) - axis.before - axis.after
        if padding == "same":
            axis, cells = _padded_by(axis, axis.reach + 1 - axis.stride), axis.source * axis.stride
        axes.append(replace(axis, source=cells + extra, target=axis.source))
    window, steps = Window(*axes), images.shape[1]
    if min(window.source) < 1:
        raise BadFormatError(
            f"padding {settings.sides(padding)} crops away all that its {input_text(images, images.shape[1:-1])} "
            "gives. Use less padding."
        )
    _require_room(window, images)
    if not isinstance(steps, Steps):
        return window, (images.shape[0], *window.source[4 - images.ndim :])
    table = window.x.source - (steps.extent - np.arange(steps.extent + 1)) * window.x.stride
    return window, (images.shape[0], steps.through(table, window.x.source))


def require_cells(x: Value) -> None:
    """Refuses what is no batch of sequences, images or volumes."""
    if x.ndim <= 4:
        spatial_size(x)


def spatial_size(images: Value) -> Pair:
    """The rows and columns of a batch of images or sequences."""
    if time_axes(images.shape) and any(isinstance(size, Samples) for size in images.shape[1:]):
        raise BadFormatError(f"it needs the samples as the first axis of its {input_text(images)}.")
    match images.shape:
        case (_, rows, columns, _) if not isinstance(rows, Steps) and not isinstance(columns, Steps):
            return int(rows), int(columns)
        case (_, steps, features) if not isinstance(features, Steps):
            require_batch(images.shape, steps)
            return 1, extent(steps)
    raise BadFormatError(
        f"it needs (batch, rows, columns, channels) or (batch, time, features), not a {input_text(images)}."
    )


def as_images(values: Values) -> Values:
    return values if values.ndim == 4 else values[:, None]


def per_axis(images: Value, name: str, setting: Pair, absent: int = 1) -> Pair:
    """For rows and columns. A sequence's one row gets `absent`."""
    if images.ndim == 4:
        return setting
    if setting[0] != setting[1]:
        raise BadFormatError(
            f"its {name} {setting} is for images, but its input is (batch, time, features). Give one number, or for "
            "images of one channel add an axis: x[..., None]."
        )
    return absent, setting[0]


def sides_of(images: Value, name: str, sides: Sides) -> Sides:
    """On sequences, a pair means before and after."""
    spatial_size(images)
    if images.ndim == 4:
        return sides
    return (0, 0), (per_axis(images, name, sides[0])[1], per_axis(images, name, sides[1])[1])


def _axes(images: Value, kernel: Size, stride: Size, padding: Padding, dilation: Size) -> list[Axis]:
    """With the images as their source, and no target yet."""
    size, given = spatial_size(images), {"kernel": kernel, "stride": stride, "dilation": dilation}
    pairs = [per_axis(images, name, settings.pair(name, setting)) for name, setting in given.items()]
    margins: Sides | Literal["same"] = settings.sides(padding)
    sides = ((0, 0), (0, 0)) if margins == "same" else sides_of(images, "padding", margins)
    return [Axis(size[i], 0, pairs[0][i], pairs[1][i], pairs[2][i], *sides[i]) for i in range(2)]


def _require_room(window: Window, images: Value) -> None:
    """A stride can hide any amount of padding from the result's shape."""
    rows, columns = _padded(window.y), _padded(window.x)
    limits.require_axis(max(rows, columns, window.y.stride, window.x.stride, window.y.dilation, window.x.dilation))
    limits.require_values(images.padded_shape[0] * rows * columns * images.padded_shape[-1], "a padded input")


def _padded_by(axis: Axis, total: int) -> Axis:
    total = max(0, total)
    return replace(axis, before=total // 2, after=total - total // 2)


def _padded(axis: Axis) -> int:
    return max(axis.before + axis.source, axis.cells_under(axis.target))
