"""Convolutions and pools, in any number of dimensions."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from veles_lite import ops
from veles_lite.onnx.running import unpooling
from veles_lite.onnx.running.calls import Call, computes
from veles_lite.onnx.running.operators.indexing import scattered
from veles_lite.onnx.running.tensors import Tensor
from veles_lite.onnx.windows import (
    AUTO_PADS,
    UNCHANGED,
    WindowAxis,
    conv_axes,
    conv_transpose_axes,
    refuse_dilated_overhang,
)
from veles_lite.ops.convolution import unpromoted_conv
from veles_lite.ops.elementwise import as_float, promote
from veles_lite.ops.graph import FLOAT, Value
from veles_lite.ops.pending import channels_first, channels_last, transposed


@computes("Conv ConvTranspose", auto_pad=AUTO_PADS)
def _conv(call: Call) -> Tensor:
    y = convolution(call, *promote(call.value(0), call.value(1), least=FLOAT))
    return channels_first(y if call[2] is None else y + call.value(2))


def convolution(call: Call, x: Value, weights: Value) -> Value:
    """Of operands that are laid out as in the file, by the node's attributes. The result has its channels last."""
    x, weights = channels_last(x), transposed(weights, [*range(2, weights.ndim), 1, 0])
    find = conv_transpose_axes if call.kind == "ConvTranspose" else conv_axes
    return _convolved(x, weights, find(call.node.attributes, x.shape[1:-1], weights.shape[:-2]), call)


def _convolved(x: Value, weights: Value, sides: Sequence[WindowAxis], call: Call) -> Value:
    if len(sides) == 1:
        return _convolved(x[:, None], weights[None], [UNCHANGED, *sides], call)[:, 0]
    if call.kind != "ConvTranspose":
        return unpromoted_conv(x, weights, **_settings(sides), groups=call["group"])
    extras = tuple(side.extra for side in sides)
    return ops.conv_transpose(x, weights, **_settings(sides), groups=call["group"], output_padding=extras)


@computes("MaxPool", auto_pad=AUTO_PADS, storage_order=[0, 1])
def _max_pool(call: Call) -> tuple[Tensor, ...]:
    x, sides, ceil_mode = _pooling(call)
    if not call.wants(1):
        y = _pooled(lambda x, **own: ops.max_pool(x, **own, ceil_mode=ceil_mode)[0], x, sides)
        return (channels_first(y.astype(call[0].dtype)),)
    images = x if len(sides) > 1 else x[:, None]
    y, offsets = ops.max_pool(images, **_window(sides), ceil_mode=ceil_mode)
    *sizes, channels = map(int, images.shape[1:])
    cells = math.prod(sizes)
    sample, pixel = offsets // (cells * channels), offsets // channels % cells
    if call["storage_order"]:
        places = [pixel // math.prod(sizes[axis + 1 :]) % size for axis, size in enumerate(sizes)]
        pixel = sum((place * math.prod(sizes[:axis]) for axis, place in enumerate(places) if axis), places[0])
    indices = ((sample * channels + offsets % channels) * cells + pixel).astype(np.int64)
    y, indices = (channels_first(own if len(sides) > 1 else own[:, 0]) for own in (y.astype(call[0].dtype), indices))
    picks_each = all(side == UNCHANGED for side in sides)
    return y, indices if call["storage_order"] else unpooling.as_indices(indices, offsets, call[0].shape, picks_each)


@computes("AveragePool", auto_pad=AUTO_PADS)
def _average_pool(call: Call) -> Tensor:
    (x, sides, ceil_mode), padding = _pooling(call), bool(call["count_include_pad"])
    if padding and ceil_mode:
        refuse_dilated_overhang(x.shape[1:-1], sides)
    y = _pooled(lambda x, **own: ops.avg_pool(x, **own, ceil_mode=ceil_mode, count_padding=padding), x, sides)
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
    sums = _pooled(ops.avg_pool, abs(x) ** call["p"], bare) * math.prod(side.kernel for side in sides)
    return channels_first(sums ** (1 / call["p"]))


@computes("MaxUnpool")
def _unpool(call: Call) -> Tensor:
    x = call.value(0)
    sides = conv_transpose_axes(call.node.attributes, x.shape[2:], call["kernel_shape"])
    grown = [side.grown(int(size)) for side, size in zip(sides, x.shape[2:], strict=True)]
    call.fits(shape := call.ints(2, "output_shape", [*map(int, x.shape[:2]), *grown]))
    if x.dtype.kind == "f" and (y := unpooling.unpooled(x, call[1], tuple(shape))) is not None:
        return y
    return scattered(call, ops.zeros(shape), call.indices(call[1], math.prod(shape)), x, 1, None)


def _pooling(call: Call) -> tuple[Value, list[WindowAxis], bool]:
    x = channels_last(as_float(call.value(0)))
    sides = conv_axes(call.node.attributes, x.shape[1:-1], call["kernel_shape"])
    for size, side in zip(x.shape[1:-1], sides, strict=True):
        call.fits([8, (size + sum(side.pads)) // side.stride, side.kernel])  # the table of each window's cells
    return x, sides, bool(call["ceil_mode"])


def _pooled(pool: Callable[..., Value], x: Value, sides: Sequence[WindowAxis]) -> Value:
    return pool(x, **_window(sides)) if len(sides) > 1 else pool(x[:, None], **_window(sides))[:, 0]


def _settings(sides: Sequence[WindowAxis]) -> dict[str, Any]:
    names = {"stride": "stride", "dilation": "dilation", "padding": "pads"}
    return {ours: tuple(getattr(side, name) for side in sides) for ours, name in names.items()}


def _window(sides: Sequence[WindowAxis]) -> dict[str, Any]:
    """A pool's settings. A sequence is an image of one row."""
    both = sides if len(sides) > 1 else [UNCHANGED, *sides]
    return _settings(both) | {"kernel": tuple(side.kernel for side in both)}
