"""Transposes that stay pending on top of a value, for graphs from ONNX and PyTorch, whose channels come first.

Operators work beneath such a transpose, and the next convolution cancels it. So channels stay last in memory.
The functions take numpy's arrays too, as ONNX's known tensors are.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from veles_lite.ops.graph import Value
from veles_lite.ops.sizes import Marked, axes_of, time_axes
from veles_lite.ops.symbolic import extents
from veles_lite.ops.views import Transpose, reshape, transpose, with_shape


def is_pending(x: object) -> bool:
    return isinstance(x, Value) and isinstance(x.node.op, Transpose)


def transposed(x: Any, order: Sequence[int]) -> Any:
    """It cancels a pending transpose."""
    order = axes_of([*order], x.ndim)
    if not isinstance(x, Value):
        return x.transpose(order)
    if isinstance(x.node.op, Transpose) and len(order) == x.ndim:
        order, x = tuple(x.node.op.axes[axis] for axis in order), x.node.inputs[0]
    return transpose(x, order)


def channels_last(x: Value) -> Value:
    y: Value = transposed(x, [0, *range(2, x.ndim), 1])
    return y


def channels_first(x: Value) -> Value:
    y: Value = transposed(x, [0, x.ndim - 1, *range(1, x.ndim - 1)])
    return y


def memory_order(*tensors: Any) -> list[int]:
    """The order of axes that undoes the pending transpose of the largest."""
    rank = max(x.ndim for x in tensors)
    largest = max(tensors, key=lambda x: (isinstance(x, Value) and x.ndim == rank, math.prod(extents(x.shape))))
    if largest.ndim < rank or not is_pending(largest):
        return [*range(rank)]
    return [*map(int, np.argsort(largest.node.op.axes))]


def under_transpose(
    function: Callable[..., Any], tensors: Sequence[Any], axes: Sequence[int] = (), order: Sequence[int] | None = None
) -> Any:
    """Applies a function that keeps the rank beneath a pending transpose. After the tensors, it gets these axes."""
    order = memory_order(*tensors) if order is None else [*order]
    places = [order.index(axis) for axis in axes_of([*axes], len(order))]
    if order == sorted(order):
        return function(*tensors, *places)
    return transposed(function(*(_laid_out(x, order) for x in tensors), *places), np.argsort(order).tolist())


def _laid_out(x: Any, order: Sequence[int]) -> Any:
    if x.ndim < len(order) and x.size == 1:
        return x
    x = transposed(x[(None,) * (len(order) - x.ndim)] if x.ndim < len(order) else x, order)
    # A vector of channels only changes its shape, which lets the compiler fold it into a convolution.
    return with_shape(x.node.inputs[0], x.shape) if is_pending(x) and _is_a_vector(x) else x


def _is_a_vector(x: Value) -> bool:
    return not time_axes(x.shape) and x.size == max(x.shape)


def reshaped_beneath(x: Value, shape: Sequence[int]) -> Value:
    """A reshape. A transpose stays pending if the axes that merge lie one after another in memory."""
    plain = reshape(x, shape)
    if plain is x or not is_pending(x) or not x.padded_size or time_axes(x.shape):
        return plain
    order, groups = [axis for axis in memory_order(x) if _counts(x.shape[axis])], _groups(x.shape, plain.shape)
    places = [[order.index(axis) for axis in old if axis in order] for old, _ in groups]
    if not all(own and own == [*range(own[0], own[0] + len(own))] for own in places):
        return plain
    new_order = [axis for _, (_, new) in sorted(zip(places, groups, strict=True)) for axis in new]
    beneath = reshape(x.node.inputs[0], [plain.shape[axis] for axis in new_order])
    return transpose(beneath, np.argsort(new_order).tolist())


def _counts(size: int) -> bool:
    """A batch of one sample counts, so that all batch sizes give the same graph."""
    return size > 1 or isinstance(size, Marked)


def _groups(old: Sequence[int], new: Sequence[int]) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of old and new axes that hold the same entries."""
    groups: list[tuple[list[int], list[int]]] = []
    olds, news = [*range(len(old))], [*range(len(new))]
    while olds and news:
        before, after = [olds.pop(0)], [news.pop(0)]
        while True:
            sizes = math.prod(old[axis] for axis in before), math.prod(new[axis] for axis in after)
            if olds and (sizes[0] < sizes[1] or not any(_counts(old[axis]) for axis in before)):
                before.append(olds.pop(0))
            elif sizes[1] < sizes[0]:
                after.append(news.pop(0))
            else:
                break
        if groups and not any(_counts(old[axis]) for axis in before):
            news[:0] = after
            break
        groups.append((before, after))
    if groups:
        groups[-1][1].extend(news)
    return groups
