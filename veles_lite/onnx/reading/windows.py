"""Convolutions, pools and the way back through a pool."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from veles_lite.array import Values
from veles_lite.onnx.reading.arithmetic import affine
from veles_lite.onnx.reading.builder import Builder, DataTensor, Indices, Node, Value, reads
from veles_lite.onnx.reading.views import View
from veles_lite.onnx.refusals import RefusalError
from veles_lite.onnx.windows import AUTO_PADS, WindowAxis, conv_axes, conv_transpose_axes, refuse_dilated_overhang
from veles_lite.units.layers.conv import Conv, Deconv
from veles_lite.units.layers.depooling import Depooling
from veles_lite.units.layers.normalization import LocalResponseNorm
from veles_lite.units.layers.pooling import AvgPooling, GlobalAvgPooling, GlobalMaxPooling, GlobalMinPooling, MaxPooling

_WINDOW = "kernel_shape strides dilations pads"


@reads("Conv", f"{_WINDOW} group", auto_pad=AUTO_PADS)
def _conv(builder: Builder, node: Node) -> DataTensor:
    source, weights, bias = builder.channels_last(node.tensor()), node.given(1, "weights"), node.given(2, "a bias")
    settings = _window(node, weights.shape[2:]) | {"groups": node.attributes.get("group", 1), "bias": bias is not None}
    layer = builder.add(Conv(len(weights), **settings), source, weights=_our_layout(weights), bias=bias)
    return builder.channels_first(layer, node.tensor())


@reads("ConvTranspose", f"{_WINDOW} group output_padding output_shape", auto_pad=AUTO_PADS)
def _deconv(builder: Builder, node: Node) -> DataTensor:
    source, weights, bias = builder.channels_last(node.tensor()), node.given(1, "weights"), node.given(2, "a bias")
    sides, groups = (
        conv_transpose_axes(node.attributes, node.tensor().shape[2:], weights.shape[2:]),
        node.attributes.get("group", 1),
    )
    settings = _settings(sides) | {"output_padding": _setting([s.extra for s in sides]), "bias": bias is not None}
    layer = Deconv(weights.shape[1] * groups, groups=groups, **settings)
    return builder.channels_first(builder.add(layer, source, weights=_our_layout(weights), bias=bias), node.tensor())


@reads("MaxPool", f"{_WINDOW} ceil_mode", auto_pad=AUTO_PADS, storage_order=[0])
def _max_pool(builder: Builder, node: Node) -> tuple[Value, Value]:
    x, source = node.tensor(), builder.channels_last(node.tensor())
    settings = _window(node, node.attributes["kernel_shape"])
    pool = MaxPooling(**settings, ceil_mode=bool(node.attributes.get("ceil_mode")))
    pooled = builder.channels_first(builder.add(pool, source), x)
    # PyTorch counts a tensor's cells with a window of one.
    if pooled.shape == x.shape and math.prod(node.attributes["kernel_shape"]) == 1:
        return x, np.arange(math.prod(x.shape)).reshape(x.shape)
    return pooled, Indices(pool, x, pooled, np.broadcast_to(0, pooled.shape))


@reads("AveragePool", f"{_WINDOW} ceil_mode count_include_pad", auto_pad=AUTO_PADS)
def _average_pool(builder: Builder, node: Node) -> DataTensor:
    source, settings = builder.channels_last(node.tensor()), _window(node, node.attributes["kernel_shape"])
    ceil_mode, count_padding = (bool(node.attributes.get(name)) for name in ("ceil_mode", "count_include_pad"))
    if ceil_mode and count_padding and len(size := node.tensor().shape[2:]) > 2:
        refuse_dilated_overhang(size, conv_axes(node.attributes, size, node.attributes["kernel_shape"]))
    pool = builder.add(AvgPooling(**settings, ceil_mode=ceil_mode, count_padding=count_padding), source)
    return builder.channels_first(pool, node.tensor())


@reads("MaxUnpool", "kernel_shape strides pads")
def _unpool(builder: Builder, node: Node) -> DataTensor:
    x = node.tensor()
    sides = conv_transpose_axes(node.attributes, x.shape[2:], node.attributes["kernel_shape"])
    shape = node.given(2, "output_shape", [*x.shape[:2], *map(WindowAxis.grown, sides, x.shape[2:])])
    return _depooled(builder, x, node.inputs[1], shape)


@reads("ScatterND", reduction=["none"])
def _scatter(builder: Builder, node: Node) -> DataTensor:
    """As PyTorch writes MaxUnpool: into flat zeros."""
    zeros, indices = node.inputs[:2]
    if not (isinstance(zeros, np.ndarray) and zeros.ndim == 1 and not zeros.any() and isinstance(indices, Indices)):
        raise RefusalError("other than unpooling")
    shape = indices.unpooled.shape if zeros.size == math.prod(indices.unpooled.shape) else zeros.shape
    return builder.reshape(
        _depooled(builder, builder.reshape(node.tensor(2), indices.pooled.shape), indices, shape), [zeros.size]
    )


@reads("GlobalAveragePool GlobalMaxPool ReduceMean ReduceSum ReduceMax ReduceMin", "axes keepdims noop_with_empty_axes")
def _reduce(builder: Builder, node: Node) -> DataTensor:
    x, axes = node.tensor(), list(node.given(1, "axes", []))
    if not axes and node.attributes.get("noop_with_empty_axes"):
        return x
    axes = x.view.within_samples(*(axes or range(2 if node.kind.startswith("Global") else 0, len(x.shape))))
    source, order = builder.with_last(x, [axis for axis in x.view.memory_order if axis not in axes], ranks=(2, 3))
    kind = GlobalMaxPooling if "Max" in node.kind else GlobalMinPooling if "Min" in node.kind else GlobalAvgPooling
    view = x.view.laid_out(order, [1 if axis in axes else size for axis, size in enumerate(x.view.sizes)])
    if not node.attributes.get("keepdims", 1):
        view = View(tuple(dims for axis, dims in enumerate(view.axes) if axis not in axes))
    pooled = DataTensor(builder.add(kind(), source), view)
    return affine(builder, pooled, math.prod(x.shape[axis] for axis in axes)) if "Sum" in node.kind else pooled


@reads("LRN", "size alpha beta bias")
def _local_response(builder: Builder, node: Node) -> DataTensor:
    settings = {"alpha": 1e-4, "beta": 0.75, "bias": 1.0} | node.attributes
    if settings["size"] % 2 == 0:
        raise RefusalError("of an even size")
    layer = LocalResponseNorm(int(settings["size"]), settings["alpha"], settings["beta"], settings["bias"])
    return builder.channels_first(builder.add(layer, builder.channels_last(node.tensor())), node.tensor())


def _depooled(builder: Builder, x: DataTensor, indices: Value, shape: Sequence[int]) -> DataTensor:
    if not isinstance(indices, Indices) or indices.shift.any():
        raise RefusalError("with indices that no MaxPool made")
    if tuple(shape) != indices.unpooled.shape:
        raise RefusalError("into another shape than its pool had")
    return builder.channels_first(builder.add(Depooling(indices.pool), builder.channels_last(x)), x)


def _our_layout(weights: Values) -> Values:
    return weights.transpose(*range(2, weights.ndim), 1, 0)


def _window(node: Node, kernel: Sequence[int]) -> dict[str, Any]:
    return _settings(conv_axes(node.attributes, node.tensor().shape[2:], kernel))


def _settings(sides: Sequence[WindowAxis]) -> dict[str, Any]:
    pads = [[*map(int, side.pads)] for side in sides]
    sizes = {name: _setting([getattr(side, name) for side in sides]) for name in ("kernel", "stride", "dilation")}
    return sizes | {"padding": pads if len(sides) > 1 else pads[0]}


def _setting(values: Sequence[int] | Values) -> int | list[int]:
    numbers = [int(value) for value in values]
    return numbers[0] if len(set(numbers)) == 1 else numbers
