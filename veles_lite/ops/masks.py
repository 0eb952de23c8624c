"""Padding masks: which entries lie before the end of their sequence."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from veles_lite.array import Shape
from veles_lite.ops.creation import arange
from veles_lite.ops.elementwise import bitwise_and, where
from veles_lite.ops.graph import Value
from veles_lite.ops.leaves import lengths_of
from veles_lite.ops.sizes import Samples, batch_axes, is_ragged, time_axes
from veles_lite.ops.steps import Steps
from veles_lite.ops.symbolic import refusal
from veles_lite.ops.views import along, by_sample

_DIFFERENTIATING = ContextVar("differentiating", default=False)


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
    if is_ragged(steps) and not (batch_axes(shape) or _DIFFERENTIATING.get()):
        raise refusal(
            "it mixes the steps of sequences of unequal length, apart from their batch. Broadcast it to x first, or "
            "take the size of its batch from x.shape[0], which knows the samples, as len(x) can't."
        )


def refuse_padded(size: int, what: str) -> None:
    """For operations that have no meaning along an axis that ends in padding."""
    if isinstance(size, Steps):
        raise refusal(f"it can't {what} along sequences of unequal length.")


def refuse_across_sequences(shape: Shape, axis: int, what: str) -> None:
    """For operations along the batch that can't take each sample's length along."""
    if isinstance(shape[axis], Samples) and time_axes(shape):
        raise refusal(f"it can't {what} across a batch of sequences of unequal length. Pool each one first.")


def _valid_along(shape: Shape, axis: int) -> Value | None:
    size = shape[axis]
    require_batch(shape, size)
    if not batch_axes(shape) or (lengths := lengths_of(size)) is None:
        return None
    return along(arange(size), shape, axis) < by_sample(lengths, shape)
