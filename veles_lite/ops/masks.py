"""Padding masks: which entries lie before the end of their sequence."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from veles_lite.array import Shape
from veles_lite.errors import BadFormatError
from veles_lite.ops.creation import arange
from veles_lite.ops.elementwise import bitwise_and, where
from veles_lite.ops.graph import Value
from veles_lite.ops.leaves import as_value, constant
from veles_lite.ops.sizes import Samples, Steps
from veles_lite.ops.views import broadcast_to, with_shape

_DIFFERENTIATING = ContextVar("differentiating", default=False)


def lengths_of(steps: int) -> Value | None:
    """(samples,), if the size is that of sequences of unequal length."""
    if not isinstance(steps, Steps) or steps.lengths is None:
        return None
    lengths = as_value(steps.lengths)
    return lengths if np.array_equal(steps.table, range(len(steps.table))) else constant(steps.table)[lengths]


def time_axes(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if isinstance(size, Steps)]


def valid(shape: Shape, axes: Iterable[int]) -> Value | None:
    """Whether an entry is no padding along these axes. It broadcasts to `shape`. None means that all are."""
    masks = [mask for axis in axes if (mask := _valid_along(shape, axis)) is not None]
    return functools.reduce(bitwise_and, masks) if masks else None


def masked(x: Value, axes: Iterable[int] | None = None, fill: float = 0) -> Value:
    """With `fill` in the padding along these axes, by default the steps past each sequence's end."""
    mask = valid(x.shape, time_axes(x.shape) if axes is None else axes)
    return x if mask is None else where(mask, x, fill)


@contextmanager
def differentiating() -> Iterator[None]:
    """Gradients may sum over the steps of what has no batch, such as positions: the padding adds only zeros there."""
    token = _DIFFERENTIATING.set(True)
    try:
        yield
    finally:
        _DIFFERENTIATING.reset(token)


def require_batch(shape: Shape, steps: int) -> None:
    """For operations that mix these steps. Only the batch says where each sequence ends."""
    if isinstance(steps, Steps) and steps.lengths is not None and not (batch_axes(shape) or _DIFFERENTIATING.get()):
        raise BadFormatError(
            "it mixes the steps of sequences of unequal length, apart from their batch. Broadcast it to x first."
        )


def refuse_padded(size: int, what: str) -> None:
    """For operations that have no meaning along an axis that ends in padding."""
    if isinstance(size, Steps):
        raise BadFormatError(f"it can't {what} along sequences of unequal length.")


def refuse_across_sequences(shape: Shape, axis: int, what: str) -> None:
    """For operations along the batch that can't take each sample's length along."""
    if isinstance(shape[axis], Samples) and time_axes(shape):
        raise BadFormatError(f"it can't {what} across a batch of sequences of unequal length. Pool each one first.")


def batch_axes(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if isinstance(size, Samples)]


def _valid_along(shape: Shape, axis: int) -> Value | None:
    size = shape[axis]
    require_batch(shape, size)
    if not (batches := batch_axes(shape)) or (lengths := lengths_of(size)) is None:
        return None
    if len(batches) > 1:
        raise BadFormatError(
            "it mixes the steps of sequences of unequal length, beside two axes of their batch. "
            "Pool each sequence first."
        )
    return _along(arange(int(size)), shape, axis) < _by_sample(lengths, shape, batches[0])


def _by_sample(values: Value, shape: Shape, axis: int) -> Value:
    """For each entry of a batch axis, the value of its sample."""
    size = shape[axis]
    assert isinstance(size, Samples)
    if size > size.count:
        repeats = size // (size.count * size.step)
        values = broadcast_to(with_shape(values, (size.count, 1)), (repeats, size.count, size.step))
    return _along(values, shape, axis)


def _along(values: Value, shape: Shape, axis: int) -> Value:
    return with_shape(values, tuple(size if place == axis else 1 for place, size in enumerate(shape)))
