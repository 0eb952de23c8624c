"""The way from sequences of unequal length to plain arrays and their lengths, and back."""

from __future__ import annotations

import numpy as np

from veles_lite.errors import BadFormatError, shape_text
from veles_lite.ops.creation import full, ones
from veles_lite.ops.elementwise import astype, clip
from veles_lite.ops.graph import BOOL, INT, Operand, Value
from veles_lite.ops.leaves import Constant, as_value
from veles_lite.ops.masks import lengths_of, masked, time_axes
from veles_lite.ops.sizes import Samples, Steps, time_of
from veles_lite.ops.views import Named, broadcast_to, named, with_shape


def lengths(x: Operand) -> Value:
    """How many steps each sample of (batch, time, ...) has, as int32. In a plain array, all have `x.shape[1]`."""
    x = _as_batch(x, "lengths")
    batch, steps = x.shape[:2]
    if not isinstance(steps, Steps):
        return full((batch,), steps, INT)
    each = lengths_of(steps)
    each = broadcast_to(ones((steps,), INT).sum(), (batch,)) if each is None else with_shape(each, (batch,))
    return named(each, "lengths", x)


def padded(x: Operand) -> tuple[Value, Value]:
    """(batch, time, ...) as a plain array, zero past each sequence's end, and a (batch, time) mask of the true steps.

    Its `shape[1]` is an int, and operations take its padding for data.
    """
    x = _as_batch(x, "padded")
    mask = masked(ones(x.shape[:2], BOOL), fill=False)
    return _plain(masked(x, fill=False)), _plain(mask)


def with_lengths(x: Operand, lengths: Operand) -> Value:
    """A plain (batch, time, ...) as sequences that end after so many steps each.

    Computed `lengths` are held between 0 and `x.shape[1]`.
    """
    x, each = _as_batch(x, "with_lengths"), as_value(lengths)
    batch, room, *rest = x.shape
    if each.dtype.kind not in "iu" or each.shape != (batch,):
        raise BadFormatError(
            f"with_lengths needs a whole number for each of {batch} samples, not {shape_text(each.shape)} of "
            f"{each.dtype.name}."
        )
    if isinstance(each.node.op, Constant) and not np.isin(each.node.op.values, range(1, room + 1)).all():
        raise BadFormatError(f"with_lengths needs lengths from 1 to {room}, not {each.node.op.values.tolist()}.")
    op = each.node.op
    steps = time_of(each.node.operands[0].shape) if isinstance(op, Named) and op.name == "lengths" else None
    if steps is None or steps != room:
        steps = Steps(room, clip(astype(each, INT), 0, int(room)))  # type: ignore[arg-type]
    return masked(with_shape(masked(x, fill=False), (Samples(batch), steps, *rest)), fill=False)


def _as_batch(x: Operand, name: str) -> Value:
    x = as_value(x)
    times = time_axes(x.shape)
    if x.ndim < 2 or (times and (times[0] != 1 or not isinstance(x.shape[0], Samples))):
        raise BadFormatError(f"{name} takes (batch, time, ...), not a {shape_text(x.shape)} value.")
    return x


def _plain(x: Value) -> Value:
    return with_shape(x, tuple(int(size) if isinstance(size, Steps) else size for size in x.shape))
