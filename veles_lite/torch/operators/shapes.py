"""Views, joins and borders. Each keeps a pending transpose where it can."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from veles_lite import limits, ops
from veles_lite.ops.graph import DType, Value
from veles_lite.ops.pending import is_pending, memory_order, reshaped_beneath, transposed, under_transpose
from veles_lite.ops.slicing import sliced
from veles_lite.ops.symbolic import extent
from veles_lite.torch.operators.table import computes, converted, refuse


def axis_in(x: Value, dim: int) -> int:
    """Counted from 0. PyTorch lets a tensor without axes have the axis 0."""
    return dim % max(x.ndim, 1)


def along_channels(vector: Value, x: Value) -> Value:
    """So that it broadcasts along the axis 1."""
    return ops.reshape(vector, (-1, *[1] * (x.ndim - 2)))


computes("view.default view_copy.default reshape _unsafe_view")(reshaped_beneath)
computes("view_as reshape_as")(lambda x, other: reshaped_beneath(x, other.shape))
computes("permute permute_copy")(transposed)
computes("t numpy_T")(lambda x: transposed(x, range(x.ndim)[::-1]))
computes("expand_as")(lambda x, other: ops.broadcast_to(x, other.shape))
computes("repeat tile")(ops.tile)


@computes("transpose swapaxes")
def swapped(x: Value, first: int, second: int) -> Value:
    first, second = axis_in(x, first), axis_in(x, second)
    y: Value = transposed(x, [{first: second, second: first}.get(axis, axis) for axis in range(x.ndim)])
    return y


@computes("flatten.using_ints")
def _flatten(x: Value, first: int, last: int) -> Value:
    first, end = axis_in(x, first), axis_in(x, last) + 1
    return reshaped_beneath(x, (*x.shape[:first], math.prod(x.shape[first:end]), *x.shape[end:]))


@computes("unflatten.int")
def _unflatten(x: Value, dim: int, sizes: list[int]) -> Value:
    return reshaped_beneath(x, (*x.shape[: dim % x.ndim], *sizes, *x.shape[dim % x.ndim + 1 :]))


@computes("unsqueeze")
def unsqueezed(x: Value, dim: int) -> Value:
    return reshaped_beneath(x, ops.expand_dims(x, dim).shape)


@computes("squeeze")
def squeezed(x: Value, dims: int | Sequence[int] | None = None) -> Value:
    axes = range(x.ndim) if dims is None else [axis_in(x, dim) for dim in np.atleast_1d(dims).tolist()]
    return reshaped_beneath(x, [size for axis, size in enumerate(x.shape) if axis not in axes or size != 1])


@computes("expand broadcast_to")
def _expand(x: Value, sizes: Sequence[int], *, implicit: bool = False) -> Value:
    old = (*[1] * (len(sizes) - x.ndim), *x.shape)
    return ops.broadcast_to(x, [own if size == -1 else size for own, size in zip(old, sizes, strict=True)])


@computes("prims::broadcast_in_dim")
def _broadcast_in_dim(x: Value, shape: list[int], axes: list[int]) -> Value:
    return ops.broadcast_to(ops.expand_dims(x, [axis for axis in range(len(shape)) if axis not in axes]), shape)


@computes("slice.Tensor")
def cut(x: Value, dim: int, start: int | None, end: int | None, step: int = 1) -> Value:
    part = slice(start or None, None if end is None or extent(end) >= 2**62 else end, None if step == 1 else step)
    y: Value = under_transpose(lambda x, axis: sliced(x, {axis: part}), [x], [dim])
    return y


@computes("narrow.default")
def _narrow(x: Value, dim: int, start: int, length: int) -> Value:
    start += x.shape[dim] if start < 0 else 0
    return cut(x, dim, start, start + length)


@computes("select.int")
def _select(x: Value, dim: int, index: int) -> Value:
    return squeezed(cut(x, dim, index, index + 1 or None), dim)


@computes("split split_with_sizes unsafe_split")
def _split(x: Value, sizes: int | list[int], dim: int) -> list[Value]:
    if isinstance(sizes, list):
        bounds = [*itertools.accumulate(sizes, initial=0)]
    else:
        bounds = [*range(0, x.shape[dim], sizes), x.shape[dim]]
    return [cut(x, dim, start, end) for start, end in itertools.pairwise(bounds)]


computes("chunk unsafe_chunk")(lambda x, chunks, dim: _split(x, -(-x.shape[dim] // chunks), dim))
computes("unbind.int")(lambda x, dim: [_select(x, dim, index) for index in range(x.shape[dim])])


@computes("cat concat concatenate")
def joined(tensors: list[Value], dim: int, *, dtype: DType) -> Value:
    parts = [converted(x, dtype) for x in tensors if x.padded_size]
    order = memory_order(*sorted(parts, key=lambda x: not is_pending(x)))
    y: Value = under_transpose(lambda *given: ops.concatenate(given[:-1], given[-1]), parts, [dim], order)
    return y


computes("stack")(lambda tensors, dim, *, dtype: joined([unsqueezed(x, dim) for x in tensors], dim, dtype=dtype))


@computes("flip")
def _flip(x: Value, dims: list[int]) -> Any:
    return under_transpose(lambda x, *axes: ops.flip(x, axes), [x], dims) if x.ndim else x


@computes("roll")
def _roll(x: Value, shifts: list[int], dims: list[int]) -> Any:
    if not dims:
        return ops.roll(x, shifts[0])
    for shift, dim in zip(shifts, dims, strict=True):
        x = under_transpose(lambda x, axis, shift=shift: ops.roll(x, shift, axis), [x], [dim])
    return x


@computes("repeat_interleave.self_int")
def _repeat_interleave(x: Value, times: int, dim: int | None, *, output_size: int | None = None) -> Any:
    return ops.repeat(x, times) if dim is None else under_transpose(lambda x, a: ops.repeat(x, times, a), [x], [dim])


@computes("pad")
def padded(x: Value, widths: list[int], mode: str, fill: Any = None) -> Any:
    """The widths are pairs, from the last axis on. One below zero crops."""
    sides = {x.ndim - 1 - place: widths[2 * place : 2 * place + 2] for place in range(len(widths) // 2)}
    refuse(mode != "constant" and min(widths) < 0, "that crops")
    ours: Any = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}[mode]

    def pad(x: Value, *axes: int) -> Value:
        own = dict(zip(axes, sides.values(), strict=True))
        growth = np.maximum([own.get(axis, (0, 0)) for axis in range(x.ndim)], 0)
        y = ops.pad(x, growth, ours, constant_values=x.dtype.type(fill or 0).item())
        return sliced(
            y, {a: slice(max(-before, 0) or None, min(after, 0) or None) for a, (before, after) in own.items()}
        )

    return under_transpose(pad, [x], [*sides]) if any(widths) else x


computes("constant_pad_nd")(lambda x, widths, fill: padded(x, widths, "constant", fill))
computes("reflection_pad1d reflection_pad2d reflection_pad3d")(lambda x, widths: padded(x, widths, "reflect"))
computes("replication_pad1d replication_pad2d replication_pad3d")(lambda x, widths: padded(x, widths, "replicate"))


@computes("slice_scatter")
def _slice_scatter(x: Value, part: Value, dim: int, start: int | None, end: int | None, step: int) -> Value:
    size, part = x.shape[dim], converted(part, x.dtype)
    places = range(size)[start:end:step]
    if step == 1 or len(places) < 2:
        before, after = cut(x, dim, 0, places.start), cut(x, dim, places.start + len(places), None)
        return joined([before, part, after], dim, dtype=x.dtype)
    sources = np.full(size, -1)
    sources[places] = range(len(places))
    written = (sources >= 0).reshape(-1, *[1] * (x.ndim - 1 - dim % x.ndim))
    return ops.where(written, ops.take(part, np.maximum(sources, 0), dim), x)


@computes("select_scatter")
def _select_scatter(x: Value, part: Value, dim: int, index: int) -> Value:
    return _slice_scatter(x, unsqueezed(part, dim % x.ndim), dim, index, index + 1 or None, 1)


@computes("diagonal.default diagonal_copy")
def _diagonal(x: Value, offset: int, first: int, second: int) -> Value:
    return ops.linalg.diagonal(ops.moveaxis(x, [first, second], [-2, -1]), offset=offset)


@computes("unfold unfold_copy")
def _unfold(x: Value, dim: int, size: int, step: int) -> Value:
    if not x.ndim:
        return ops.reshape(x, 1)
    starts = np.arange(0, x.shape[dim] - size + 1, step)
    limits.require_axis(max(len(starts), 1) * size)
    return ops.moveaxis(ops.take(x, starts[:, None] + np.arange(size), dim), dim % x.ndim + 1, -1)


@computes("as_strided as_strided_copy")
def _as_strided(x: Value, shape: list[int], strides: list[int], offset: int | None) -> Value:
    """graphs.py lets only a contiguous tensor come here."""
    limits.require_axis(math.prod(max(size, 1) for size in shape))
    steps = np.ix_(*(np.arange(size) * stride for size, stride in zip(shape, strides, strict=True)))
    return ops.take(x, np.asarray(sum(steps, offset or 0)))


@computes("diagonal_scatter")
def _diagonal_scatter(x: Value, part: Value, offset: int, first: int, second: int) -> Value:
    matrices = ops.moveaxis(x, [first, second], [-2, -1])
    limits.require_axis(math.prod(matrices.shape[-2:]))
    rows, columns = np.indices(matrices.shape[-2:])
    spread = ops.take(converted(part, x.dtype), np.minimum(np.minimum(rows, columns), part.shape[-1] - 1), -1)
    return ops.moveaxis(ops.where(columns - rows == offset, spread, matrices), [-2, -1], [first, second])


@computes("pixel_shuffle")
def _pixel_shuffle(x: Value, factor: int) -> Value:
    *outer, channels, rows, columns = x.shape
    blocks = reshaped_beneath(x, (-1, channels // factor**2, factor, factor, rows, columns))
    images = ops.reshape(transposed(blocks, [0, 4, 2, 5, 3, 1]), (-1, rows * factor, columns * factor, blocks.shape[1]))
    return reshaped_beneath(transposed(images, [0, 3, 1, 2]), (*outer, -1, rows * factor, columns * factor))
