"""Windows over (batch, depth, rows, columns, channels), as windows over the planes and then along the depth.

The planes of all samples are one batch of images, so the tuned kernels do the work. Further axes peel off likewise.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from veles_lite import settings
from veles_lite.array import Shape
from veles_lite.errors import BadFormatError
from veles_lite.ops.assembly import concatenate, pad
from veles_lite.ops.elementwise import add
from veles_lite.ops.graph import Value, emit, input_text
from veles_lite.ops.masks import refuse_padded
from veles_lite.ops.slicing import Assemble, Slice
from veles_lite.ops.views import moveaxis, named, reshape
from veles_lite.ops.window import Axis, Window, window_onto, window_over
from veles_lite.settings import Padding, Size

Settings = dict[str, Any]
Setting = TypeVar("Setting")


def is_volume(x: Value) -> bool:
    return x.ndim > 4


def sizes_for(x: Value, name: str, size: Size, least: int = 1) -> tuple[int, ...]:
    """A setting, for each axis of a volume."""
    return _for_each_axis(x, name, settings.window_size(name, size, least))


def split_settings(x: Value, padding: Padding, **sizes: Size) -> tuple[Settings, Settings]:
    """A window's settings for an image whose rows are the depth, and those for the planes."""
    for size in x.shape:
        refuse_padded(size, "slide a window of three axes")
    given = {name: sizes_for(x, name, size, int(name != "output_padding")) for name, size in sizes.items()}
    depth: Settings = {name: (own[0], int(name != "output_padding")) for name, own in given.items()}
    planes: Settings = {name: own[1:] for name, own in given.items()}
    if (sides := settings.window_sides(padding)) == "same":
        return depth | {"padding": sides}, planes | {"padding": sides}
    first, *others = _for_each_axis(x, "padding", sides)
    return depth | {"padding": (first, (0, 0))}, planes | {"padding": (*others,)}


def pool_settings(
    x: Value, kernel: Size, stride: Size | None, padding: Padding, dilation: Size
) -> tuple[Settings, Settings]:
    """As `split_settings`. Both the best value and the mean of a box can be taken axis by axis."""
    depth, planes = split_settings(
        x, padding, kernel=kernel, stride=kernel if stride is None else stride, dilation=dilation
    )
    _require_depth(x, depth["kernel"][0], depth)
    return depth, planes


def as_planes(x: Value) -> Value:
    return reshape(x, (-1, *x.shape[2:]))


def as_columns(planes: Value, x: Value) -> Value:
    """What was made of the planes of x, as images whose rows are its depth."""
    return reshape(planes, (*x.shape[:2], -1, planes.shape[-1]))


def convolved(
    conv: Callable[..., Value], x: Value, weights: Value, groups: int, padding: Padding, **sizes: Size
) -> Value:
    """The planes under a window's taps become more channels of one image."""
    axes, planes = window_axes(x, padding, kernel=weights.shape[:-2], **sizes), split_settings(x, padding, **sizes)[1]
    axis = axes[0]
    padded = pad(x, [(0, 0), (axis.before, axis.after), *[(0, 0)] * (x.ndim - 2)])
    taps = [as_planes(padded[:, cells.start : cells.stop : cells.step]) for cells in _cells(axis)]
    if _is_depthwise(weights, groups):
        y = functools.reduce(add, (conv(own, weights[tap], groups=groups, **planes) for tap, own in enumerate(taps)))
    else:
        by_group = concatenate([reshape(own, (*own.shape[:-1], groups, -1)) for own in taps], -1)
        y = conv(reshape(by_group, (*by_group.shape[:-2], -1)), _folded(weights), groups=groups, **planes)
    y = reshape(y, (x.shape[0], axis.target, *y.shape[1:]))
    return named(y, "volume_convolution", x, weights, axes=axes, groups=groups, transposed=False)


def convolved_back(
    conv_transpose: Callable[..., Value], x: Value, weights: Value, groups: int, padding: Padding, **sizes: Size
) -> Value:
    """Each plane gives one for each tap, as more channels. Those are added where the taps lie."""
    axes, planes = window_axes(x, padding, kernel=weights.shape[:-2], **sizes), split_settings(x, padding, **sizes)[1]
    axis = axes[0]
    if _is_depthwise(weights, groups):
        taps = [conv_transpose(as_planes(x), own, groups=groups, **planes) for own in weights]
    else:
        y = conv_transpose(as_planes(x), _folded(weights), groups=groups, **planes)
        by_group = reshape(y, (*y.shape[:-1], groups, axis.kernel, -1))
        taps = [reshape(by_group[..., tap, :], (*y.shape[:-1], -1)) for tap in range(axis.kernel)]
    length = max(axis.before + axis.source, axis.cells_under(axis.target))
    shape = (int(x.shape[0]), length, *taps[0].shape[1:])
    places = (Slice((range(shape[0]), cells, *map(range, shape[2:]))) for cells in _cells(axis))
    parts = (
        emit(Assemble(shape, (place,)), [reshape(own, (*x.shape[:2], *shape[2:]))], (x.shape[0], *shape[1:]))
        for place, own in zip(places, taps, strict=True)
    )
    y = functools.reduce(add, parts)[:, axis.before : axis.before + axis.source]
    return named(y, "volume_convolution", x, weights, axes=axes, groups=groups, transposed=True)


def as_one_pool(y: Value, x: Value, window: Sequence[Any], count_padding: bool | None) -> Value:
    """Names y, the pool of x with this kernel, stride, padding, dilation and ceil mode, if ONNX has it as it is.

    Without `count_padding`, it is a maximum.
    """
    kernel, stride, padding, dilation, ceil_mode = window
    if ceil_mode:
        return y
    axes = window_axes(x, padding, kernel=kernel, stride=kernel if stride is None else stride, dilation=dilation)
    is_plain = all(axis.dilation == 1 and max(axis.before, axis.after) < axis.kernel for axis in axes)
    return named(y, "volume_pool", x, axes=axes, count_padding=count_padding) if is_plain else y


def window_axes(x: Value, padding: Padding, **sizes: Size) -> tuple[Axis, ...]:
    """The whole window. With an `output_padding`, x is its target."""
    depth, planes = split_settings(x, padding, **sizes)
    find: Callable[..., tuple[Window, Shape]] = window_onto if "output_padding" in sizes else window_over
    if find is window_over:
        _require_depth(x, depth["kernel"][0], depth)
    first = find(as_columns(x, x), **depth)[0].y
    if is_volume(images := as_planes(x)):
        return first, *window_axes(images, **planes)
    window = find(images, **planes)[0]
    return first, window.y, window.x


def _require_depth(x: Value, kernel: int, depth: Settings) -> None:
    """Says so in the volume's terms, if a window is deeper than the padded input."""
    if depth["padding"] != "same" and (kernel - 1) * depth["dilation"][0] >= x.shape[1] + sum(depth["padding"][0]):
        raise BadFormatError(
            f"a kernel of depth {kernel} doesn't fit its {input_text(x, x.shape[1:-1])}. Add padding, or use a "
            "smaller kernel."
        )


def _for_each_axis(x: Value, name: str, setting: Sequence[Setting]) -> tuple[Setting, ...]:
    """A pair of equals is what a layer has made of one number."""
    if len(setting) == 2 and setting[0] == setting[1]:
        return (setting[0],) * (x.ndim - 2)
    if len(setting) != x.ndim - 2:
        raise BadFormatError(
            f"its {name} {setting} needs one number, or one for each of the {x.ndim - 2} axes of its "
            f"{input_text(x, x.shape[1:-1])}."
        )
    return tuple(setting)


def _cells(axis: Axis) -> list[range]:
    """For each tap, the planes of the padded source that it reads."""
    starts = range(0, axis.reach + 1, axis.dilation)
    return [range(start, start + (axis.target - 1) * axis.stride + 1, axis.stride) for start in starts]


def _is_depthwise(weights: Value, groups: int) -> bool:
    """Its kernel is far faster than that for groups of several channels, so each tap in depth is taken alone."""
    return groups > 1 and weights.shape[-2:] == (1, groups)


def _folded(weights: Value) -> Value:
    """With the taps in depth as more source channels."""
    return reshape(moveaxis(weights, 0, -3), (*weights.shape[1:-2], -1, weights.shape[-1]))
