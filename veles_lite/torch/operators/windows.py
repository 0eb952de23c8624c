"""Convolutions and pools, in one to three dimensions, with or without a batch."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from veles_lite import limits, ops
from veles_lite.ops.graph import Value
from veles_lite.ops.pending import channels_first, channels_last, reshaped_beneath, transposed
from veles_lite.ops.resampling import Taps, resample
from veles_lite.ops.views import Named
from veles_lite.torch.operators.indexing import scatter_reduce
from veles_lite.torch.operators.shapes import squeezed, unsqueezed
from veles_lite.torch.operators.table import Compute, computes, refuse

Sizes = Sequence[int]


def on_images(function: Callable[[Value], Any], x: Value, rank: int) -> Any:
    """The function takes a batch with its channels last, and gives one or a list. `rank` counts the axes between."""
    refuse(x.ndim not in (rank + 1, rank + 2), f"with {x.ndim} axes")
    is_batch = x.ndim == rank + 2
    results = function(channels_last(x if is_batch else unsqueezed(x, 0)))

    def restored(y: Value) -> Value:
        return channels_first(y) if is_batch else squeezed(channels_first(y), 0)

    return [*map(restored, results)] if isinstance(results, list) else restored(results)


def _each(rank: int, sizes: Sizes) -> Any:
    """A size for each axis, as our operations take them."""
    full = [*sizes] * rank if len(sizes) == 1 else sizes
    return full[0] if rank == 1 else tuple(full)


def _sides(rank: int, padding: Sizes) -> Any:
    sizes = _each(rank, padding)
    return sizes if rank == 1 else tuple((size, size) for size in sizes)


@computes("convolution")
def _convolution(
    x: Value,
    weights: Value,
    bias: Value | None,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    is_transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Value:
    rank, kernel = weights.ndim - 2, transposed(weights, [*range(2, weights.ndim), 1, 0])
    sides = {"valid": 0, "same": "same"}[padding] if isinstance(padding, str) else _sides(rank, padding)
    settings: dict[str, Any] = {"stride": _each(rank, stride), "dilation": _each(rank, dilation), "padding": sides}
    if is_transposed:
        settings["output_padding"] = _each(rank, output_padding)

    def convolved(images: Value) -> Value:
        if not is_transposed and rank < 3 and not any(padding):
            images, settings["padding"] = _without_zeros_around(images)
        y = (ops.conv_transpose if is_transposed else ops.conv)(images, kernel, **settings, groups=groups)
        return y if bias is None else y + bias

    y: Value = on_images(convolved, x, rank)
    return y


def _without_zeros_around(images: Value) -> tuple[Value, Any]:
    """A convolution in PyTorch pads both sides alike, so an uneven border comes from a `pad`. Ours can do its work."""
    op = images.node.op
    if not (isinstance(op, Named) and op.name == "pad" and op.settings["mode"] == "constant"):
        return images, 0
    batch, *sides, channels = map(tuple, op.settings["sides"])
    if op.settings["value"] or any(batch) or any(channels):
        return images, 0
    return images.node.operands[0], tuple(sides) if len(sides) > 1 else sides[0]


@computes("conv1d conv2d conv3d")
def _conv(x: Value, w: Value, b: Value | None, stride: Sizes, padding: Any, dilation: Sizes, groups: int) -> Value:
    return _convolution(x, w, b, stride, padding, dilation, False, [0], groups)


@computes("conv_transpose1d conv_transpose2d conv_transpose3d")
def _conv_transpose(
    x: Value, w: Value, b: Value | None, stride: Sizes, padding: Sizes, extra: Sizes, groups: int, dilation: Sizes
) -> Value:
    return _convolution(x, w, b, stride, padding, dilation, True, extra, groups)


def _window(rank: int, kernel: Sizes, stride: Sizes, padding: Sizes) -> tuple[Any, Any, Any]:
    return _each(rank, kernel), _each(rank, stride or kernel), _sides(rank, padding)


def _max_pool(rank: int, *, with_places: bool) -> Compute:
    def compute(x: Value, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil_mode: bool) -> Any:
        def pooled(images: Value) -> Any:
            y, offsets = ops.max_pool(images, *_window(rank, kernel, stride, padding), _each(rank, dilation), ceil_mode)
            return [y, offsets // images.shape[-1] % math.prod(images.shape[1:-1])] if with_places else y

        refuse(x.dtype.kind != "f", "of integers")
        return on_images(pooled, x, rank)

    return compute


def _average_pool(rank: int) -> Compute:
    def compute(
        x: Value,
        kernel: Sizes,
        stride: Sizes,
        padding: Sizes,
        ceil_mode: bool,
        counts_padding: bool,
        divisor: Any = None,
    ) -> Any:
        def pooled(images: Value, counts_padding: bool = counts_padding) -> Value:
            return ops.avg_pool(images, *_window(rank, kernel, stride, padding), 1, ceil_mode, counts_padding)

        def divided(images: Value) -> Any:
            """Each mean of the cells inside, times their number, is their sum."""
            means, counts = pooled(images, False), np.ones(())
            window = (np.broadcast_to(own, rank) for own in (kernel, stride or kernel, padding))
            for old, new, size, step, before in zip(images.shape[1:-1], means.shape[1:-1], *window, strict=True):
                starts = np.arange(new) * step - before
                counts = np.multiply.outer(counts, np.minimum(starts + size, old) - np.maximum(starts, 0))
            return means * (counts[..., None] / divisor)

        refuse(x.dtype.kind != "f", "of integers")
        return on_images(pooled if divisor is None else divided, x, rank)

    return compute


def _adaptive_windows(old: int, new: int) -> Any:
    """(new, taps): the cells of each window along an axis. A short one ends in -1."""
    limits.require_axis(new)
    starts, ends = np.arange(new) * old // new, -(-np.arange(1, new + 1) * old // new)
    cells = starts[:, None] + np.arange(max(ends - starts))
    return np.where(cells < ends[:, None], cells, -1)


@computes("adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d")
def _adaptive_average_pool(x: Value, sizes: Sizes) -> Any:
    def pooled(images: Value) -> Value:
        olds = images.shape[1:-1]
        if all(size == 1 for size in sizes):
            return ops.mean(images, range(1, len(sizes) + 1), keepdims=True)
        if not any(old % new for old, new in zip(olds, sizes, strict=True)):
            kernel = [old // new for old, new in zip(olds, sizes, strict=True)]
            return ops.avg_pool(images, _each(len(sizes), kernel)) if max(kernel) > 1 else images
        tables = [_adaptive_windows(old, new) for old, new in zip(olds, sizes, strict=True)]
        weights = [(cells >= 0) / (cells >= 0).sum(1, keepdims=True) for cells in tables]
        return resampled(images, [*map(Taps, olds, tables, weights)])

    return on_images(pooled, x, len(sizes))


def resampled(images: Value, taps: Sequence[Taps]) -> Value:
    """With taps for each axis between the batch and the channels."""
    if len(taps) < 3:
        rows, columns = [Taps.identity(1), *taps][-2:]
        return resample(images, rows, columns)
    batch, depth, *_, channels = images.shape
    planes = resample(ops.reshape(images, (-1, *images.shape[2:])), taps[1], taps[2])
    y = resample(ops.reshape(planes, (batch, depth, -1)), Taps.identity(1), taps[0])
    return ops.reshape(y, (batch, -1, *planes.shape[1:3], channels))


@computes("adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d")
def _adaptive_max_pool(x: Value, sizes: Sizes) -> Any:
    def pooled(images: Value) -> list[Value]:
        cells = np.zeros((1, 1), int)
        for old, new in zip(images.shape[1:-1], sizes, strict=True):
            own = _adaptive_windows(old, new)
            own = np.where(own < 0, own[:, :1], own)
            limits.require_axis(cells.size * own.size)
            cells = (cells[:, None, :, None] * old + own[:, None, :]).reshape(len(cells) * new, -1)
        pixels = ops.reshape(images, (len(images), -1, images.shape[-1]))
        winners = ops.argmax(ops.take(pixels, cells, 1), 2)
        places = ops.take(cells, winners + np.arange(0, cells.size, cells.shape[1])[:, None])
        return [ops.reshape(y, (len(images), *sizes, -1)) for y in (ops.take_along_axis(pixels, places, 1), places)]

    return on_images(pooled, x, len(sizes))


@computes("max_unpool2d max_unpool3d")
def _unpool(x: Value, places: Value, sizes: Sizes, *_: Sizes) -> Value:
    outer, cells = x.shape[: -len(sizes)], math.prod(sizes)
    values, places = (ops.reshape(own, (math.prod(outer), -1)) for own in (x, places))
    y = scatter_reduce(ops.zeros((len(values), cells), x.dtype), 1, places, values, None)
    return reshaped_beneath(y, (*outer, *sizes))


for _rank in (1, 2, 3):
    computes(f"max_pool{_rank}d")(_max_pool(_rank, with_places=False))
    computes(f"max_pool{_rank}d_with_indices")(_max_pool(_rank, with_places=True))
    computes(f"avg_pool{_rank}d")(_average_pool(_rank))
