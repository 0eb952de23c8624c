"""The way from sequences of unequal length to plain arrays and their lengths, and back."""

from __future__ import annotations

import numpy as np

from veles_lite.errors import BadFormatError, shape_text
from veles_lite.ops.bounds import bounds_of
from veles_lite.ops.creation import arange, full, ones
from veles_lite.ops.elementwise import where
from veles_lite.ops.gathering import as_int32, rearranged
from veles_lite.ops.graph import BOOL, INT, Operand, Value
from veles_lite.ops.leaves import Constant, as_value, lengths_of
from veles_lite.ops.masks import masked
from veles_lite.ops.sizes import Samples, time_axes
from veles_lite.ops.steps import Computed, Lengths, Steps
from veles_lite.ops.symbolic import extent, refusal
from veles_lite.ops.views import Named, as_plain, named, with_shape


def lengths(x: Operand) -> Value:
    """How many steps each sample of (batch, time, ...) has, as int32. In a plain array, all have `x.shape[1]`."""
    x = _as_batch(x, "lengths")
    batch, steps = x.shape[:2]
    each = lengths_of(steps)
    each = full((batch,), steps, INT) if each is None else with_shape(each, (batch,))
    return named(each, "lengths", x)


def padded(x: Operand) -> tuple[Value, Value]:
    """(batch, time, ...) as a plain array, zero past each sequence's end, and a (batch, time) mask of the true steps.

    Its `shape[1]` is an int, and operations take its padding for data.
    """
    x = _as_batch(x, "padded")
    mask = masked(ones(x.shape[:2], BOOL), fill=False)
    return as_plain(masked(x, fill=False)), as_plain(mask)


def with_lengths(x: Operand, lengths: Operand) -> Value:
    """A plain (batch, time, ...) as sequences that end after so many steps each.

    Computed `lengths` must be from 0 to `x.shape[1]`.
    """
    x, each = _as_batch(x, "with_lengths"), as_value(lengths)
    batch, room = x.padded_shape[:2]
    if each.dtype.kind not in "iu" or each.padded_shape != (batch,):
        raise BadFormatError(
            f"with_lengths needs a whole number for each of {batch} samples, not {shape_text(each.shape)} of "
            f"{each.dtype.name}."
        )
    op = each.node.op
    if isinstance(op, Constant) and not np.isin(op.values, range(1, room + 1)).all():
        raise BadFormatError(f"with_lengths needs lengths from 1 to {room}, not {op.values.tolist()}.")
    steps = each.node.operands[0].shape[1] if isinstance(op, Named) and op.name == "lengths" else None
    if steps is None or extent(steps) != room:
        steps = _computed(each, x.shape[1])
    shape = Samples(batch) if isinstance(steps, Steps) else x.shape[0], steps, *x.shape[2:]
    return masked(with_shape(masked(x, fill=False), shape), fill=False)


def as_sequences(x: Value, lengths: Lengths) -> Value:
    """For whoever feeds a trace: a padded input, whose lengths are in that array."""
    batch, room, *rest = x.padded_shape
    return with_shape(x, (Samples(batch), Steps(room, lengths), *rest))


def _computed(lengths: Value, room: int) -> Steps:
    if isinstance(room, Steps) and room.lengths is None:
        raise refusal("it computes lengths of its own, which an exported graph with a free time can't have.")
    node = lengths.node
    key = node.op.values.astype(INT).tobytes() if isinstance(node.op, Constant) else (node, id(lengths))
    checked = _checked(as_int32(with_shape(lengths, lengths.padded_shape)), extent(room))
    return Steps(extent(room), Computed(checked, (key, extent(room))))


def _checked(lengths: Value, room: int) -> Value:
    """As indices into all valid lengths, unless the graph shows that they are valid."""
    least, most = bounds_of(lengths)
    if least >= 0 and most <= room:
        return lengths
    message = f"with_lengths needs lengths from 0 to {room}, and a computed one is out of that range. Clip them."
    return rearranged(arange(room + 1), where(lengths < 0, room + 1, lengths), 0, message)


def _as_batch(x: Operand, name: str) -> Value:
    x = as_value(x)
    times = time_axes(x.shape)
    if x.ndim < 2 or (times and (times[0] != 1 or not isinstance(x.shape[0], Samples))):
        raise BadFormatError(f"{name} takes (batch, time, ...), not a {shape_text(x.shape)} value.")
    return x
