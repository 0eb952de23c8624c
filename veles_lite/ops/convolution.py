"""Convolution and its transpose. Each is the other's input gradient.

Weights are (rows, columns, source channels / groups, target channels). Sequences, and their weights, have no rows.
Volumes and theirs have a depth before the rows.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from veles_lite import settings
from veles_lite.array import Shape, Values
from veles_lite.errors import BadFormatError, shape_text
from veles_lite.ops import volumes
from veles_lite.ops.creation import arange
from veles_lite.ops.elementwise import clip, maximum, promote, where
from veles_lite.ops.gathering import rearranged
from veles_lite.ops.graph import FLOAT, Gradients, Node, Operand, Operation, Value, emit, input_text
from veles_lite.ops.masks import masked
from veles_lite.ops.sizes import time_axes
from veles_lite.ops.window import Window, require_cells, window_onto, window_over
from veles_lite.settings import Padding, Size

# Unfolding windows multiplies an image's size by the taps, so a batch goes through in pieces of this many values.
_PIECE_VALUES = 2**22


@dataclass(frozen=True)
class Conv(Operation):
    """From the window's source to its target, or if `transposed` the other way."""

    window: Window
    groups: int
    transposed: bool = False

    def compute(self, node: Node, *inputs: Values) -> Values:
        (x, weights), window, groups = inputs, self.window, self.groups
        matrices, channels = _by_group(weights, groups), weights.shape[-2] * groups
        pieces = []
        for piece in _pieces(window, channels, len(x)):
            if self.transposed:
                patches = _by_group(x[piece], groups) @ matrices.transpose(0, 2, 1)
                patches = np.moveaxis(
                    patches.reshape(groups, -1, *window.target, *window.kernel, weights.shape[-2]), 0, -2
                )
                pieces.append(window.add_patches(patches.reshape(*patches.shape[:5], channels)))
            else:
                pieces.append((_unfold(window, x[piece], groups) @ matrices).transpose(1, 0, 2))
        return np.concatenate(pieces).reshape(node.outputs[0].shape)

    def gradient(self, node: Node, dy: Value) -> Gradients:
        (x, weights), dy = node.inputs, masked(dy)
        sides = [dy, x] if self.transposed else [x, dy]
        dx = emit(replace(self, transposed=not self.transposed), [dy, weights], x.shape)
        return dx, emit(WeightGradient(self.window, self.groups), sides, weights.shape)


@dataclass(frozen=True)
class WeightGradient(Operation):
    """Each source patch times its target pixel, summed."""

    window: Window
    groups: int

    def compute(self, node: Node, *inputs: Values) -> Values:
        source, target = inputs
        shape, groups = node.outputs[0].shape, self.groups
        total = np.zeros((groups, np.prod(shape[:-1]), shape[-1] // groups), source.dtype)
        for piece in _pieces(self.window, source.shape[-1], len(source)):
            total += _unfold(self.window, source[piece], groups).transpose(0, 2, 1) @ _by_group(target[piece], groups)
        return total.transpose(1, 0, 2).reshape(shape)

    def gradient(self, node: Node, dy: Value) -> Gradients:
        source, target = node.inputs
        of_source = emit(Conv(self.window, self.groups, transposed=True), [target, dy], source.shape)
        return of_source, emit(Conv(self.window, self.groups), [source, dy], target.shape)


def conv(
    x: Operand, weights: Operand, *, stride: Size = 1, padding: Padding = 0, dilation: Size = 1, groups: int = 1
) -> Value:
    """Convolution without flipping, of images (batch, rows, columns, channels), of sequences or of volumes.

    `weights` are (rows, columns, channels / groups, filters): for sequences without the rows, and for volumes with a
    depth before them. The settings are those of `Conv`.
    """
    images, kernel = promote(x, weights, least=FLOAT)
    return unpromoted_conv(images, kernel, stride=stride, padding=padding, dilation=dilation, groups=groups)


def unpromoted_conv(
    images: Value, kernel: Value, *, stride: Size = 1, padding: Padding = 0, dilation: Size = 1, groups: int = 1
) -> Value:
    """`conv` in the type that both operands have, which may be int32."""
    _require_same_rank(images, kernel)
    _require_channels(images, kernel, kernel.shape[-2] * settings.integer("groups", groups), groups)
    if volumes.is_volume(images):
        return volumes.convolved(unpromoted_conv, images, kernel, groups, padding, stride=stride, dilation=dilation)
    if padding == "same" and time_axes(images.shape) and (step := settings.pair("stride", stride)[1]) > 1:
        reach = (kernel.shape[0] - 1) * settings.pair("dilation", dilation)[1]
        images, padding = _padded_by_own_length(images, reach, step), 0
    window, shape = window_over(images, _kernel_size(kernel), stride, padding, dilation)
    return emit(Conv(window, groups), [masked(images), kernel], (*shape, kernel.shape[-1]))


def conv_transpose(
    x: Operand,
    weights: Operand,
    *,
    stride: Size = 1,
    padding: Padding = 0,
    dilation: Size = 1,
    groups: int = 1,
    output_padding: Size = 0,
) -> Value:
    """The transpose of `conv`, with weights (rows, columns, filters / groups, channels). See `Deconv`."""
    images, kernel = promote(x, weights, least=FLOAT)
    _require_same_rank(images, kernel)
    _require_channels(images, kernel, kernel.shape[-1], settings.integer("groups", groups))
    if volumes.is_volume(images):
        sizes = {"stride": stride, "dilation": dilation, "output_padding": output_padding}
        return volumes.convolved_back(conv_transpose, images, kernel, groups, padding, **sizes)
    window, shape = window_onto(images, _kernel_size(kernel), stride, padding, dilation, output_padding)
    return emit(Conv(window, groups, True), [masked(images), kernel], (*shape, kernel.shape[-2] * groups))


def _padded_by_own_length(x: Value, reach: int, stride: int) -> Value:
    """With a stride, how many zeros "same" puts in front of a sequence depends on its length."""
    steps = x.shape[1]
    cells = (steps - 1) // stride * stride + reach + 1
    places = arange(cells) - maximum(cells - steps, 0) // 2
    return where(((places >= 0) & (places < steps))[:, None], rearranged(x, clip(places, 0, steps - 1), 1), 0)


def _kernel_size(weights: Value) -> Size:
    return weights.shape[0] if weights.ndim == 3 else weights.shape[:2]


def _require_same_rank(images: Value, weights: Value) -> None:
    require_cells(images)
    if weights.ndim != images.ndim:
        raise BadFormatError(f"{shape_text(weights.shape)} weights need as many axes as its {input_text(images)}.")


def _require_channels(images: Value, weights: Value, channels: int, groups: int) -> None:
    if images.shape[-1] != channels or weights.shape[-1] % groups:
        raise BadFormatError(
            f"{shape_text(weights.shape)} weights in {groups} groups don't fit its {input_text(images)}."
        )


def _by_group(values: Values, groups: int) -> Values:
    """(groups, everything else, last axis / groups)"""
    return values.reshape(-1, groups, values.shape[-1] // groups).transpose(1, 0, 2)


def _unfold(window: Window, source: Values, groups: int) -> Values:
    """(groups, target pixels, taps × channels / groups)"""
    patches = window.patches(source)
    patches = np.moveaxis(patches.reshape(*patches.shape[:5], groups, -1), -2, 0)
    shape: Shape = (groups, int(np.prod(patches.shape[1:4])), -1)
    return patches.reshape(shape)


def _pieces(window: Window, channels: int, batch: int) -> Iterator[slice]:
    samples = max(1, _PIECE_VALUES // int(np.prod([*window.target, *window.kernel, channels])))
    return (slice(start, min(batch, start + samples)) for start in range(0, batch, samples))
