"""Gathering and scattering."""

import math

import numpy as np

from veles_lite import ops
from veles_lite.onnx.refusals import RefusalError
from veles_lite.onnx.running.calls import Call, computes
from veles_lite.onnx.running.operators.elementwise import elementwise
from veles_lite.onnx.running.tensors import (
    Labels,
    Tensor,
    along,
    is_constant,
    namespace,
    reshaped,
    spread,
    without_repeats,
)
from veles_lite.onnx.running.unpooling import scattered_by_a_pool
from veles_lite.ops.graph import INT, Value
from veles_lite.ops.scattering import overwritten
from veles_lite.ops.sizes import axis_of

_SCATTERS = {"add": ops.scatter_add, "max": ops.scatter_max, "min": ops.scatter_min}


@computes("Gather")
def _gather(call: Call) -> Tensor:
    return gathered(call, call[0], call[1], call.axis())


def gathered(call: Call, x: Tensor, given: Tensor, axis: int) -> Tensor:
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    call.fits(shape := (*before, *given.shape, *after))
    # transformers spreads its padding mask so. As a view, it shows that the samples stay apart.
    if isinstance(x, Value) and is_constant(given) and given.size:
        small = without_repeats(given)
        if small.size == x.shape[axis] and np.array_equal(small.ravel(), np.arange(small.size)):
            return ops.broadcast_to(reshaped(x, (*before, *small.shape, *after)), [*map(int, shape)])
    indices = call.indices(given, x.shape[axis])
    if 0 in shape:
        return np.zeros(shape, x.dtype)
    if namespace(x, indices) is np:
        return np.take(x, indices, axis)
    if is_constant(x) and x.dtype.kind == "O":
        return Labels(gathered(call, np.arange(x.size).reshape(x.shape), given, axis), x.ravel())
    if not is_constant(indices):  # unwrapped, so that an index below the range reads NaN too where nothing checks it
        return ops.take(call.walk.as_traced(x), given, axis)
    first = int(indices.flat[0])
    if np.array_equal(indices.ravel(), range(first, first + indices.size)):  # a view, which costs nothing
        return reshaped(x[along(axis, slice(first, first + indices.size))], shape)
    return ops.take(x, call.walk.as_traced(indices), axis)


@computes("GatherElements")
def _gather_elements(call: Call) -> Tensor:
    axis = call.axis()
    x, indices = call[0], call.indices(call[1], call[0].shape[axis])
    if not indices.size:
        return np.zeros(indices.shape, x.dtype)
    x = x[tuple(slice(None if place == axis else int(size)) for place, size in enumerate(indices.shape))]
    if namespace(x, indices) is np:
        return np.take_along_axis(x, indices, axis)
    return ops.take_along_axis(call.walk.as_traced(x), call.walk.as_traced(indices), axis)


@computes("GatherND")
def _gather_nd(call: Call) -> Tensor:
    x, indices, shared = call[0], call[1], call["batch_dims"] or 0
    indexed, rest = x.shape[shared : shared + indices.shape[-1]], x.shape[shared + indices.shape[-1] :]
    call.fits(shape := (*indices.shape[:-1], *rest))
    if 0 in shape:
        return np.zeros(shape, x.dtype)
    if not shared and is_constant(indices):
        return gathered(call, reshaped(x, (-1, *rest)), _rows(call, indices, tuple(map(int, indexed))), 0)
    xp, rows, inner = namespace(x, indices), _rows(call, indices, indexed), math.prod(map(int, rest))
    x, rows = (x, rows) if xp is np else (call.walk.as_traced(x), call.walk.as_traced(rows))
    table = reshaped(x, (*x.shape[:shared], -1, inner))
    if not shared:
        return reshaped(ops.take(table, rows, 0), shape)
    return reshaped(xp.take_along_axis(table, reshaped(rows, (*rows.shape[:shared], -1, 1)), shared), shape)


@computes("ScatterND", reduction=["none", "mean", "mul", *_SCATTERS])
def _scatter_nd(call: Call) -> Tensor:
    x, indices = call[0], call[1]
    if not call[2].size:
        return x
    if call["reduction"] in (None, "none") and (y := scattered_by_a_pool(x, indices, call[2])) is not None:
        return y
    inner = math.prod(map(int, x.shape[indices.shape[-1] :]))
    return scattered(call, x, _rows(call, indices, x.shape[: indices.shape[-1]]), call[2], inner, call["reduction"])


@computes("ScatterElements Scatter", reduction=["none", "mean", "mul", *_SCATTERS])
def _scatter_elements(call: Call) -> Tensor:
    x, axis = call[0], call.axis()
    if not call[2].size:
        return x
    indices, places = call.indices(call[1], x.shape[axis]), 0
    for other, (size, used) in enumerate(zip(map(int, x.shape), map(int, indices.shape), strict=True)):
        if used > size and other != axis:
            raise ValueError("the indices reach beyond the data")
        places = places * size + (indices if other == axis else spread(np.arange(used), other, x.ndim))
    return scattered(call, x, places, call[2], 1, call["reduction"])


def scattered(call: Call, x: Tensor, rows: Tensor, updates: Tensor, inner: int, reduction: str | None) -> Tensor:
    """x is taken as rows of `inner` entries. Without a reduction, the last update of a row wins."""
    table, places = call.walk.as_traced(x).reshape(-1, inner), call.walk.as_traced(rows).reshape(-1)
    values = call.walk.as_traced(updates).reshape(places.size, inner)
    if reduction in (None, "none"):
        y = overwritten(table, places, values)
    elif reduction in _SCATTERS:
        y = _SCATTERS[reduction](table, places[:, None], values, 0)
    elif reduction == "mean":
        if table.dtype.kind != "f":
            raise RefusalError("with reduction=mean on integers")
        counts = ops.scatter_add(ops.ones((len(table), 1)), places[:, None], 1.0, 0)
        y = ops.scatter_add(table / counts, places[:, None], values / ops.take(counts, places, 0), 0)
    else:
        places, products = _running_products(places, values)
        y = table * overwritten(ops.ones_like(table), places, products)
    return reshaped(y, x.shape)


def _running_products(places: Value, values: Value) -> tuple[Value, Value]:
    """The places in order, and each value times the earlier ones of its place. Each pass doubles how many those are."""
    order = ops.argsort(places)
    places, values = places[order], values[order]
    for distance in (2**power for power in range((len(places) - 1).bit_length())):
        earlier = ops.where((places[distance:] == places[:-distance])[:, None], values[:-distance], 1)
        values = ops.concatenate([values[:distance], values[distance:] * earlier])
    return places, values


@computes("OneHot")
def _one_hot(call: Call) -> Tensor:
    indices, (depth,), values = call.value(0).astype(np.int64), call.ints(1, "depth"), call.value(2)
    axis = axis_of(call["axis"], indices.ndim + 1)
    call.fits([*indices.shape, depth])
    indices = ops.expand_dims(ops.where(indices < 0, indices + depth, indices), axis)
    return ops.where(indices == spread(ops.arange(depth), axis, indices.ndim), values[1], values[0])


@computes("Compress")
def _compress(call: Call) -> Tensor:
    x, axis = (reshaped(call[0], [-1]), 0) if call["axis"] is None else (call[0], call.axis())
    return gathered(call, x, np.flatnonzero(call.known(1, "condition")), axis)


@computes("NonZero")
def _nonzero(call: Call) -> Tensor:
    x = call.known(0, "size")
    call.fits([8, x.ndim, x.size])
    return np.array(np.nonzero(x), np.int64) if x.ndim else np.zeros((0, int(bool(x))), np.int64)


@computes("ReverseSequence")
def _reverse_sequence(call: Call) -> Tensor:
    x, time = call.value(0), call.axis("time_axis")
    lengths = spread(call.value(1), call.axis("batch_axis"), x.ndim)
    steps = spread(ops.arange(x.shape[time]), time, x.ndim)
    call.require((lengths >= 0) & (lengths <= x.shape[time]), "a length is out of range")
    return ops.take_along_axis(x, ops.where(steps < lengths, lengths - 1 - steps, steps), time)


@computes("TensorScatter", mode=["linear", "circular"])
def _tensor_scatter(call: Call) -> Tensor:
    cache, update, axis = call.value(0), call.value(1), call.axis()
    if not axis:
        raise RefusalError("along the batch")
    room, count = cache.shape[axis], update.shape[axis]
    starts: Value = spread(call.value(2, ops.zeros(1, INT)), 0, cache.ndim)
    steps = spread(ops.arange(room), axis, cache.ndim) - starts
    if call["mode"] == "circular":
        steps = steps % room
    else:
        call.require((starts >= 0) & (starts <= room - count), "an update reaches beyond the cache")
    written = ops.take_along_axis(update, ops.clip(steps, 0, count - 1), axis)
    return elementwise(call, lambda xp, *terms: xp.where(*terms), (steps >= 0) & (steps < count), written, cache)


def _rows(call: Call, indices: Tensor, sizes: tuple[int, ...]) -> Tensor:
    """The flat places that the last axis of the indices names, in axes of these sizes."""
    rows = np.zeros(indices.shape[:-1], np.int64) if not sizes else 0
    for axis, size in enumerate(sizes):
        rows = rows * int(size) + call.indices(indices[..., axis], size)
    return rows if isinstance(rows, Value) else np.asarray(rows)
