"""Convolutions and pools, in any number of dimensions. Those beyond two are composed from two-dimensional ones."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from veles_lite import ops
from veles_lite.onnx.refusals import RefusalError
from veles_lite.onnx.running.calls import Call, computes
from veles_lite.onnx.running.operators.indexing import scattered
from veles_lite.onnx.running.tensors import Tensor, reshaped, transposed
from veles_lite.onnx.windows import AUTO_PADS, UNCHANGED, WindowAxis, conv_axes, conv_transpose_axes
from veles_lite.ops.graph import Value


@computes("Conv ConvTranspose", auto_pad=AUTO_PADS)
def _conv(call: Call) -> Tensor:
    x, weights = channels_last(call.value(0)), transposed(call.value(1), [*range(2, call[1].ndim), 1, 0])
    find = conv_axes if call.kind == "Conv" else conv_transpose_axes
    y = _convolved(x, weights, find(call.node.attributes, x.shape[1:-1], weights.shape[:-2]), call)
    return channels_first(y if call[2] is None else y + call.value(2))


def _convolved(x: Value, weights: Value, sides: Sequence[WindowAxis], call: Call) -> Value:
    if len(sides) == 1:
        return _convolved(x[:, None], weights[None], [UNCHANGED, *sides], call)[:, 0]
    if len(sides) == 2 and call.kind == "Conv":
        return ops.conv(x, weights, **_settings(sides), groups=call["group"])
    if len(sides) == 2:
        extras = sides[0].extra, sides[1].extra
        return ops.conv_transpose(x, weights, **_settings(sides), groups=call["group"], output_padding=extras)
    # For each tap in depth, the planes under it go through a convolution of one dimension less.
    (side, *others), batch, stride, taps = sides, x.shape[0], sides[0].stride, range(sides[0].kernel)
    if call.kind == "Conv":
        x = _in_depth(x, *side.pads)
    else:
        gaps = _in_depth(reshaped(x, (-1, 1, *x.shape[2:])), 0, stride - 1)
        x = reshaped(gaps, (batch, -1, *x.shape[2:]))
        x = _in_depth(x, side.span - 1 - side.pads[0], side.span - stride - side.pads[1] + side.extra)
        stride, taps = 1, taps[::-1]
    if x.shape[1] < side.span:
        raise ValueError("the kernel is deeper than the input")
    ends = x.shape[1] - side.span + 1
    planes = (x[:, start : start + ends : stride] for start in range(0, side.span, side.dilation))
    first, *rest = (
        _convolved(reshaped(own, (-1, *x.shape[2:])), weights[tap], others, call)
        for tap, own in zip(taps, planes, strict=True)
    )
    y: Value = reshaped(sum(rest, first), (batch, -1, *first.shape[1:]))
    return y


def _in_depth(x: Value, before: int, after: int) -> Value:
    """Padded along its second axis, or with a negative number cropped."""
    padded = ops.pad(x, [(0, 0), (max(0, before), max(0, after)), *[(0, 0)] * (x.ndim - 2)])
    return padded[:, max(0, -before) : min(0, after) or None]


@computes("MaxPool", auto_pad=AUTO_PADS, storage_order=[0, 1])
def _max_pool(call: Call) -> tuple[Tensor, ...]:
    x, sides, ceil_mode = _pooling(call)
    if not call.wants(1):
        y = _separably(lambda x, **own: ops.max_pool(x, **own, ceil_mode=ceil_mode)[0], x, sides)
        return (channels_first(y.astype(call[0].dtype)),)
    if len(sides) > 2:
        raise RefusalError(f"with indices, in {len(sides)} dimensions")
    images = x if len(sides) == 2 else x[:, None]
    y, offsets = ops.max_pool(images, **_window(sides), ceil_mode=ceil_mode)
    rows, columns, channels = map(int, images.shape[1:])
    sample, pixel = offsets // (rows * columns * channels), offsets // channels % (rows * columns)
    pixel = pixel % columns * rows + pixel // columns if call["storage_order"] else pixel
    indices = (sample * channels + offsets % channels) * (rows * columns) + pixel
    return tuple(channels_first(part if len(sides) == 2 else part[:, 0]) for part in (y.astype(call[0].dtype), indices))


@computes("AveragePool", auto_pad=AUTO_PADS)
def _average_pool(call: Call) -> Tensor:
    (x, sides, ceil_mode), padding = _pooling(call), bool(call["count_include_pad"])
    pairs = zip(x.shape[1:-1], sides, strict=True)
    if padding and ceil_mode and any(s.dilation > 1 and (size + sum(s.pads) - s.span) % s.stride for size, s in pairs):
        # ONNX's own case counts the taps beyond the padding, and its runtimes don't.
        raise RefusalError("with count_include_pad, and a dilated window that ceil_mode lets hang over the edge")
    y = _separably(lambda x, **own: ops.avg_pool(x, **own, ceil_mode=ceil_mode, count_padding=padding), x, sides)
    return channels_first(y)


@computes("LpPool", auto_pad=AUTO_PADS)
def _lp_pool(call: Call) -> Tensor:
    x, sides, ceil_mode = _pooling(call)
    # With zeros for what hangs over the edge, every window has all its taps.
    for axis, side in enumerate(sides, start=1):
        room = x.shape[axis] + sum(side.pads) - side.span
        more = -room % side.stride if ceil_mode and room + -room % side.stride < x.shape[axis] + side.pads[0] else 0
        x = ops.pad(x, np.outer(np.arange(x.ndim) == axis, [side.pads[0], side.pads[1] + more]))
    bare = [WindowAxis(side.kernel, side.stride, side.dilation, (0, 0)) for side in sides]
    sums = _separably(ops.avg_pool, abs(x) ** call["p"], bare) * math.prod(side.kernel for side in sides)
    return channels_first(sums ** (1 / call["p"]))


@computes("MaxUnpool")
def _unpool(call: Call) -> Tensor:
    x = call.value(0)
    sides = conv_transpose_axes(call.node.attributes, x.shape[2:], call["kernel_shape"])
    grown = [side.grown(int(size)) for side, size in zip(sides, x.shape[2:], strict=True)]
    call.fits(shape := call.ints(2, "output_shape", [*map(int, x.shape[:2]), *grown]))
    return scattered(call, ops.zeros(shape), call.indices(call[1], math.prod(shape)), x, 1, None)


def _pooling(call: Call) -> tuple[Value, list[WindowAxis], bool]:
    x = channels_last(call.value(0).astype(ops.float32))
    sides = conv_axes(call.node.attributes, x.shape[1:-1], call["kernel_shape"])
    for size, side in zip(x.shape[1:-1], sides, strict=True):
        call.fits([8, (size + sum(side.pads)) // side.stride, side.kernel])  # the table of each window's cells
    return x, sides, bool(call["ceil_mode"])


def _separably(pool: Callable[..., Value], x: Value, sides: Sequence[WindowAxis]) -> Value:
    """Both the largest value and the mean of a box can be taken axis by axis."""
    if len(sides) < 3:
        y = pool(x if len(sides) == 2 else x[:, None], **_window(sides))
        return y if len(sides) == 2 else y[:, 0]
    planes = _separably(pool, reshaped(x, (-1, *x.shape[2:])), sides[1:])
    y = pool(reshaped(planes, (*x.shape[:2], -1, x.shape[-1])), **_window([sides[0], UNCHANGED]))
    return y.reshape(*y.shape[:2], *planes.shape[1:])


def _settings(sides: Sequence[WindowAxis]) -> dict[str, Any]:
    names = {"stride": "stride", "dilation": "dilation", "padding": "pads"}
    return {ours: tuple(getattr(side, name) for side in sides) for ours, name in names.items()}


def _window(sides: Sequence[WindowAxis]) -> dict[str, Any]:
    """A pool's settings. A sequence is an image of one row."""
    both = [UNCHANGED, *sides][-2:]
    return _settings(both) | {"kernel": tuple(side.kernel for side in both)}


def channels_last(x: Value) -> Value:
    y: Value = transposed(x, [0, *range(2, x.ndim), 1])
    return y


def channels_first(y: Value) -> Tensor:
    return transposed(y, [0, y.ndim - 1, *range(1, y.ndim - 1)])
