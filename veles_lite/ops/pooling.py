"""Pooling, and the way back by stored offsets. An offset is a flat index into the pool's whole input."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from veles_lite.array import Shape, Values
from veles_lite.errors import BadFormatError, shape_text
from veles_lite.ops import volumes
from veles_lite.ops.creation import arange
from veles_lite.ops.elementwise import as_float, cast, maximum, where, widened
from veles_lite.ops.gathering import ScatterAdd
from veles_lite.ops.graph import INT, Gradients, Node, Operand, Operation, Value, emit, input_text
from veles_lite.ops.leaves import as_value, lengths_of
from veles_lite.ops.masks import masked
from veles_lite.ops.random import uniform
from veles_lite.ops.sizes import as_shape, is_ragged, time_axes
from veles_lite.ops.symbolic import extents
from veles_lite.ops.views import Named, broadcast_to, named, reshape, with_shape
from veles_lite.ops.window import Window, as_images, spatial_size, window_over
from veles_lite.settings import Padding, Size

Criterion = Literal["max", "min", "max_abs"]
_VOLUME_OFFSETS = "volume_offsets"


@dataclass(frozen=True)
class SelectPool(Operation):
    """Each window's best value, and its offset. The first of equals wins, NaN beats all, and padding never wins.

    If `drawn`, a second input has a number from 0 up to 1 for each window. It picks a value with a chance in proportion
    to its rank, wherever the positive ranks have a finite sum. A last input holds the lengths of sequences whose
    windows may reach past their ends.
    """

    window: Window
    rank: Criterion
    ceil_mode: bool = False
    drawn: bool = False

    def compute(self, node: Node, *inputs: Values) -> tuple[Values, Values]:
        x, lengths = inputs[0], inputs[1 + self.drawn :]
        places = np.arange(x.size, dtype=INT).reshape(x.shape)
        ranked = {"max": np.positive, "min": np.negative, "max_abs": np.abs}[self.rank](x)
        cells, ranks = self._taps(places, -1), self._taps(ranked, -np.inf)
        inside = cells >= 0
        if lengths:
            inside &= self._taps(
                np.broadcast_to(np.arange(x.shape[1])[:, None] < lengths[0][:, None, None], x.shape), 0
            )
        ranks = np.where(inside, ranks, -np.inf)
        wins = inside & ((ranks == ranks.max(axis=3, keepdims=True)) | np.isnan(ranks))
        first = np.where(wins.any(axis=3), wins.argmax(axis=3), (cells >= 0).argmax(axis=3))
        first = _drawn_taps(ranks, as_images(inputs[1]), first) if self.drawn else first
        offsets = np.take_along_axis(cells, first[:, :, :, None], axis=3).reshape(node.outputs[0].shape)
        return x.take(offsets), offsets

    def gradient(self, node: Node, dy: Value) -> Gradients:
        return [emit(Unpool(self.window), [masked(dy), node.outputs[1]], node.inputs[0].shape)]

    def _taps(self, x: Values, fill: float) -> Values:
        patches = self.window.patches(x, fill)
        return patches.reshape(*patches.shape[:3], -1, patches.shape[-1])


def _drawn_taps(ranks: Values, draws: Values, otherwise: Values) -> Values:
    """In float32 and in the kernel's order, so that all backends draw the same."""
    with np.errstate(all="ignore"):
        weights = np.maximum(ranks, 0).astype(np.float32)
        sums = np.cumsum(weights, axis=3)
        before, total = np.concatenate([np.zeros_like(sums[:, :, :, :1]), sums[:, :, :, :-1]], 3), sums[:, :, :, -1]
        reached = (weights > 0) & (before <= (draws.astype(np.float32) * total)[:, :, :, None])
    last = reached.shape[3] - 1 - reached[:, :, :, ::-1].argmax(axis=3)
    return np.where((total > 0) & (total < np.inf), last, otherwise)


@dataclass(frozen=True)
class Unpool(Operation):
    """Zeros, to which each value is added at its offset. The offsets lie in the windows of their values."""

    window: Window

    def compute(self, node: Node, *inputs: Values) -> Values:
        values, offsets = inputs
        return np.bincount(offsets.ravel(), values.ravel(), node.outputs[0].size).reshape(node.outputs[0].shape)

    def gradient(self, node: Node, dy: Value) -> Gradients:
        return [pick(dy, node.inputs[1], self.window)]


@dataclass(frozen=True)
class Pick(Operation):
    """The values at the offsets, or zero where there are none. With a `window`, the offsets are a pool's."""

    window: Window | None

    def compute(self, node: Node, *inputs: Values) -> Values:
        x, offsets = inputs
        return np.where((offsets >= 0) & (offsets < x.size), x.take(offsets, mode="clip"), 0)

    def gradient(self, node: Node, dy: Value) -> Gradients:
        (x, offsets), dy = node.inputs, masked(dy)
        if self.window:
            return [emit(Unpool(self.window), [dy, offsets], x.shape)]
        cells, flat = x.padded_size, (offsets.padded_size,)
        places = with_shape(where(offsets < 0, cells, offsets), flat)
        return [emit(ScatterAdd(0, False, (cells,)), [with_shape(dy, flat), places], (cells,))]


@dataclass(frozen=True)
class Owners(Operation):
    """For each cell, the last of the offsets that names it, or -1."""

    shape: Shape

    def compute(self, node: Node, *inputs: Values) -> Values:
        offsets, owners = inputs[0].ravel(), np.full(node.outputs[0].size, -1)
        (inside,) = np.nonzero((offsets >= 0) & (offsets < owners.size))
        np.maximum.at(owners, offsets[inside], inside)
        return owners.reshape(self.shape)


@dataclass(frozen=True)
class Average(Operation):
    """The mean of each window, or if `transposed` its adjoint."""

    window: Window
    count_padding: bool
    transposed: bool = False

    @property
    def counts(self) -> list[Values]:
        """For each axis, how many cells of each window count."""
        return [axis.taps_inside(padding_counts=self.count_padding) for axis in (self.window.y, self.window.x)]

    def compute(self, node: Node, *inputs: Values) -> Values:
        (x,), divisors = inputs, np.multiply.outer(*self.counts)[:, :, None]
        if self.transposed:
            terms = (as_images(x) / divisors)[:, :, :, None, None]
            y = self.window.add_patches(np.broadcast_to(terms, (*terms.shape[:3], *self.window.kernel, x.shape[-1])))
        else:
            y = self.window.patches(x).sum(axis=(3, 4)) / divisors
        return y.reshape(node.outputs[0].shape)

    def gradient(self, node: Node, dy: Value) -> Gradients:
        return [emit(replace(self, transposed=not self.transposed), [masked(dy)], node.inputs[0].shape)]


def max_pool(
    x: Operand,
    kernel: Size = 2,
    stride: Size | None = None,
    padding: Padding = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
) -> tuple[Value, Value]:
    """The largest value of each window, and its offset, for `depool`. The settings are those of `MaxPooling`."""
    return select("max", as_float(x), kernel, stride, padding, dilation, ceil_mode)


def select(
    rank: Criterion,
    x: Value,
    kernel: Size,
    stride: Size | None,
    padding: Padding,
    dilation: Size,
    ceil_mode: bool,
    *,
    drawn: bool = False,
) -> tuple[Value, Value]:
    if volumes.is_volume(x):
        if drawn:
            raise BadFormatError(f"it draws only from images and sequences, not from a {input_text(x)}.")
        depth, planes = volumes.pool_settings(x, kernel, stride, padding, dilation)
        best, places = select(rank, volumes.as_planes(x), **planes, ceil_mode=ceil_mode)
        y, chosen = select(rank, volumes.as_columns(best, x), **depth, ceil_mode=ceil_mode)
        shape = (*y.shape[:2], *best.shape[1:])
        y = reshape(y, shape)
        if rank == "max":
            y = volumes.as_one_pool(y, x, (kernel, stride, padding, dilation, ceil_mode), count_padding=None)
        return y, named(reshape(pick(places, chosen), shape), _VOLUME_OFFSETS, x)
    window, shape = _window(x, kernel, stride, padding, dilation, ceil_mode)
    op = SelectPool(window, rank, bool(ceil_mode), drawn)
    return _selected(x, op, shape, reaches_past_the_ends=ceil_mode or window.x.after > 0)


def select_globally(rank: Criterion, x: Value) -> tuple[Value, Value]:
    """With one window over each sample. Both results are (batch, channels)."""
    if volumes.is_volume(x):
        y, offsets = select_globally(rank, volumes.as_columns(x, x))
        return y, named(offsets, _VOLUME_OFFSETS, x)
    size = spatial_size(x)
    window, _ = window_over(with_shape(x, x.padded_shape), size if x.ndim == 4 else size[1], 1, 0, 1)
    return _selected(x, SelectPool(window, rank), (x.shape[0], x.shape[-1]), reaches_past_the_ends=True)


def avg_pool(
    x: Operand,
    kernel: Size = 2,
    stride: Size | None = None,
    padding: Padding = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    count_padding: bool = True,
) -> Value:
    """The mean of each window. The settings are those of `AvgPooling`."""
    x = as_float(x)
    if volumes.is_volume(x):
        depth, planes = volumes.pool_settings(x, kernel, stride, padding, dilation)
        means = avg_pool(volumes.as_planes(x), **planes, ceil_mode=ceil_mode, count_padding=count_padding)
        y = avg_pool(volumes.as_columns(means, x), **depth, ceil_mode=ceil_mode, count_padding=count_padding)
        y = reshape(y, (*y.shape[:2], *means.shape[1:]))
        return volumes.as_one_pool(y, x, (kernel, stride, padding, dilation, ceil_mode), count_padding=count_padding)
    window, shape = _window(x, kernel, stride, padding, dilation, ceil_mode)
    op = Average(window, bool(count_padding))
    means = emit(op, [masked(x)], shape)
    if not time_axes(x.shape) or not (ceil_mode or (window.x.after and not count_padding)):
        return means
    if not is_ragged(steps := x.shape[1]):
        raise BadFormatError(
            "an exported graph takes any length, so every window must count the same number of steps. "
            "Use ceil_mode=False and count_padding=True."
        )
    # The last windows of each sequence count fewer steps than those in their place in the padded array.
    axis = window.x
    first, end = (-axis.before, steps + axis.after) if count_padding else (0, steps)
    counts = broadcast_to((axis.taps >= first) & (axis.taps < as_value(end)), (*shape[:2], axis.kernel))
    return means * (op.counts[1][:, None] / maximum(counts.sum(-1, keepdims=True), 1))


def depool(x: Operand, offsets: Operand, shape: Sequence[int] | None = None) -> Value:
    """Zeros of this shape, with each value at its offset. Where offsets collide, the last value wins.

    For the offsets of `max_pool`, the shape is by default that of the pool's input.
    """
    pool = pooling_of(offsets := as_value(offsets))
    if pool and (shape is None or extents(as_shape(shape)) == extents(pool[1])):
        return depool_from(as_float(x), offsets, *pool)
    if shape is None:
        raise BadFormatError("these offsets don't come straight from a pool, so depool needs the shape of its result.")
    return depool_from(as_float(x), offsets, None, as_shape(shape))


def pooling_of(offsets: Value) -> tuple[Window | None, Shape] | None:
    """If a pool of this graph made the offsets: its window, which a volume lacks, and the shape of its input."""
    while isinstance(offsets.node.op, Named):
        if offsets.node.op.name == _VOLUME_OFFSETS:
            return None, offsets.node.operands[0].shape
        (offsets,) = offsets.node.inputs
    node = offsets.node
    return (node.op.window, node.inputs[0].shape) if isinstance(node.op, SelectPool) else None


def depool_from(x: Value, offsets: Value, window: Window | None, shape: Shape) -> Value:
    """`window` is that of the pool that made the offsets from an input of this shape, if one did."""
    if offsets.dtype != INT:
        raise BadFormatError(f"its offsets must be int32, not {offsets.dtype.name}.")
    # A pool's offsets belong to certain pixels and channels, so the same number of values is not enough.
    if offsets.padded_size != x.padded_size or (
        window and x.ndim == len(shape) and x.padded_shape != offsets.padded_shape
    ):
        raise BadFormatError(
            f"its {shape_text(offsets.shape)} offsets{f' from {offsets.origin}' if offsets.origin else ''} don't fit "
            f"its {input_text(x)}. It needs one offset for each value."
        )
    x = masked(with_shape(x, offsets.shape))
    if window and not window.overlaps:
        return named(emit(Unpool(window), [x, offsets], shape), "depool", x, offsets)
    if time_axes(shape) and not window:
        raise BadFormatError("on sequences of unequal length, it needs the offsets of a pool.")

    def owners(offsets: Value) -> Value:
        return emit(Owners(extents(shape)), [masked(offsets, fill=-1)], shape, INT)

    def rule(dy: Value, y: Value, x: Value, offsets: Value) -> Gradients:
        return [where(pick(owners(offsets), offsets) == with_shape(arange(x.size), x.shape), pick(dy, offsets), 0)]

    return named(pick(x, owners(offsets)), "depool", x, offsets, rule=rule)


def pick(x: Value, offsets: Value, window: Window | None = None) -> Value:
    return cast(emit(Pick(window), [widened(x), offsets], offsets.shape), x.dtype)


def _selected(x: Value, op: SelectPool, shape: Shape, *, reaches_past_the_ends: bool) -> tuple[Value, Value]:
    lengths = lengths_of(x.shape[1]) if reaches_past_the_ends else None
    inputs = [x, *([cast(uniform(shape), x.dtype)] if op.drawn else []), *([] if lengths is None else [lengths])]
    y, offsets = Node(op, inputs, [(shape, x.dtype), (shape, INT)]).outputs
    return y, offsets


def _window(
    x: Value, kernel: Size, stride: Size | None, padding: Padding, dilation: Size, ceil_mode: bool
) -> tuple[Window, Shape]:
    window, shape = window_over(x, kernel, kernel if stride is None else stride, padding, dilation, ceil_mode)
    if not all(axis.taps_inside().all() for axis in (window.y, window.x)):
        raise BadFormatError(
            f"a {shape_text(window.kernel[4 - x.ndim :])} window would hold only padding on its "
            f"{input_text(x, x.shape[1:-1])}. Use less padding or dilation."
        )
    return window, (*shape, x.shape[-1])
