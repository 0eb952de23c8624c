"""Recognises values that go back to where a MaxPool took them from, which needs no scatter across the batch."""

import math
from typing import cast

import numpy as np

from veles_lite import ops
from veles_lite.array import Shape
from veles_lite.onnx.running.tensors import Tensor, compact, is_constant, reshaped
from veles_lite.ops.elementwise import operands_of
from veles_lite.ops.graph import Value
from veles_lite.ops.leaves import Constant, Scalar
from veles_lite.ops.pending import channels_first, channels_last
from veles_lite.ops.slicing import Slice
from veles_lite.ops.views import Broadcast, Named, Reshape, named, unviewed

_INDICES = "pool_indices"


def as_indices(indices: Value, offsets: Value, unpooled: Shape, picks_each: bool) -> Value:
    """A pool's, with its own `offsets` and its input's shape. With a window of one cell, it `picks_each`."""
    return named(indices, _INDICES, offsets, unpooled=unpooled, picks_each=picks_each)


def unpooled(x: Value, indices: Tensor, shape: Shape) -> Value | None:
    """Zeros of this shape with x at these flat places, if a pool of that shape chose them."""
    if (
        not _are_indices(indices)
        or indices.shape != x.shape
        or cast("Named", indices.node.op).settings["unpooled"] != shape
    ):
        return None
    y = ops.depool(channels_last(x), indices.node.operands[0])
    return channels_first(reshaped(y, (shape[0], *shape[2:], shape[1])))


def scattered_by_a_pool(table: Tensor, places: Tensor, values: Tensor) -> Value | None:
    """PyTorch takes each plane's first index off a pool's indices, adds it again, and scatters into flat zeros."""
    if not (is_constant(table) and table.ndim == 1 and isinstance(places, Value) and isinstance(values, Value)):
        return None
    within, starts = _operands(places, "add")
    indices, firsts = _operands(within, "subtract")
    cut = unviewed(firsts, Broadcast).node
    if not (_are_indices(indices) and isinstance(cut.op, Slice) and _are_indices(every := cut.inputs[0])):
        return None
    shape, added = cast("Named", indices.node.op).settings["unpooled"], unviewed(starts, (Broadcast, Reshape)).node
    planes, cells = shape[:2], math.prod(shape[2:])
    if (
        not cast("Named", every.node.op).settings["picks_each"]
        or every.shape != shape
        or table.size != math.prod(shape)
    ):
        return None
    if cut.op.ranges != (*map(range, planes), *[range(1)] * len(shape[2:])) or compact(table).any():
        return None
    if not isinstance(added.op, Constant | Scalar) or places.size != indices.size or values.size != indices.size:
        return None
    for_each_plane = math.prod(unviewed(starts, Broadcast).shape[2:]) == 1 and starts.shape == indices.shape
    if not for_each_plane or not np.array_equal(
        np.ravel(added.op.compute(added)), np.arange(math.prod(planes)) * cells
    ):
        return None
    y = unpooled(reshaped(values, indices.shape), indices, shape)
    return None if y is None else reshaped(y, table.shape)


def _are_indices(x: Tensor) -> bool:
    return isinstance(x, Value) and isinstance(x.node.op, Named) and x.node.op.name == _INDICES


def _operands(y: Value, name: str) -> tuple[Value, ...]:
    return (*operands_of(unviewed(y, Reshape), name),) or (y, y)
