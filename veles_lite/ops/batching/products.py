"""The batching rules of matrix products and convolutions."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

from veles_lite.ops import reductions
from veles_lite.ops.batching.merging import merged
from veles_lite.ops.batching.replay import Batch, batches
from veles_lite.ops.batching.rows import in_one_batch
from veles_lite.ops.convolution import Conv, WeightGradient
from veles_lite.ops.creation import arange, zeros
from veles_lite.ops.elementwise import add, where
from veles_lite.ops.gathering import scatter_add
from veles_lite.ops.graph import Value, emit
from veles_lite.ops.products import MatMul
from veles_lite.ops.sizes import Marked, is_one, time_axes
from veles_lite.ops.symbolic import extent
from veles_lite.ops.views import expand_dims, with_shape

# Narrower matrices are worth a copy that puts them side by side, as the columns of one product.
_FEW_COLUMNS = 32
# Up to so many multiplies, a member's product leaves most of a tuned kernel's tile idle.
_TINY = 256
# A shorter sum is written out, so that the members lie on the vector's lanes and no reduction ends the kernel.
_FEW_TERMS = 4


@batches(MatMul)
def _matmul(batch: Batch, op: MatMul) -> Sequence[Value]:
    (a, b, *_), (y,), size = batch.node.inputs, batch.node.outputs, batch.size
    if op.ragged:
        return batch.through(lambda a, b, live: [_masked_product(op, a, b, live, y)])
    if b.ndim > 2:
        return batch.through(_by_entries) if _is_slight(a, b) else batch.emit(op, batch.all_mapped)
    if not batch.is_mapped[1]:
        return batch.emit(op, batch.inputs)
    inner, columns = b.shape
    rows = a.shape[0] if a.ndim == 2 else a.padded_size // extent(inner)
    if not batch.is_mapped[0] and is_one(columns):  # the members' vectors are the rows of one matrix
        vectors, matrix = with_shape(batch.inputs[1], (size, inner)), with_shape(batch.inputs[0], (rows, inner))
        product = emit(op, [vectors, matrix.T], (size, rows))
    elif not (batch.is_mapped[0] or isinstance(columns, Marked)) and columns < _FEW_COLUMNS:
        return batch.side_by_side(op, [batch.inputs[0], merged(batch.inputs[1], 1)], y.ndim - 1)
    elif _is_slight(a, b):
        return batch.through(_by_entries)
    else:
        left = with_shape(batch.mapped(0), (size, rows, inner))
        product = emit(op, [left, batch.inputs[1]], (size, rows, columns))
    return [with_shape(product, (size, *y.shape))]


def _is_slight(a: Value, b: Value) -> bool:
    """Whether a generated kernel is faster. In one, the outer product of a gradient fuses with its readers."""
    if time_axes(a.shape) or time_axes(b.shape):
        return False
    matrices = math.prod(b.shape[:-2])
    return 1 in b.shape[-2:] or a.size // matrices * b.shape[-1] <= _TINY


def _by_entries(a: Value, b: Value) -> list[Value]:
    terms, (inner, columns) = expand_dims(a, -1) * expand_dims(b, -3), b.shape[-2:]
    if columns == 1 and inner <= _FEW_TERMS:
        return [functools.reduce(add, (terms[..., place, :] for place in range(inner)))]
    return [reductions.sum(terms, -2, dtype=terms.dtype if terms.dtype.kind in "iu" else None)]


def _masked_product(op: MatMul, a: Value, b: Value, live: Value, y: Value) -> Value:
    """A product over the live rows of sequences, as a plain one with zeros in the padding."""
    count = live.padded_size - 1
    is_live = scatter_add(zeros(count), live[1:], arange(count) < live[0]) > 0
    if op.ragged == "k":
        return emit(MatMul(), [where(is_live, a, 0), where(is_live[:, None], b, 0)], y.shape)
    rows = where(is_live[:, None], with_shape(a, (count, a.shape[-1])), 0)
    return with_shape(where(is_live[:, None], emit(MatMul(), [rows, b], (count, b.shape[-1])), 0), y.shape)


@batches(Conv)
def _convolution(batch: Batch, op: Conv) -> Sequence[Value]:
    last = batch.node.inputs[0].ndim - 1
    if not batch.is_mapped[1]:
        return in_one_batch(batch, op, shared=[1])
    weights = merged(batch.inputs[1], last)
    if not (batch.is_mapped[0] or op.transposed or op.groups > 1):  # more filters on the same images
        return batch.side_by_side(op, [batch.inputs[0], weights], last)
    grouped = replace(op, groups=op.groups * batch.size)
    return batch.side_by_side(grouped, [merged(batch.mapped(0), last), weights], last)


@batches(WeightGradient)
def _weight_gradient(batch: Batch, op: WeightGradient) -> Sequence[Value]:
    last = batch.node.inputs[0].ndim - 1
    target = merged(batch.mapped(1), last)
    if not (batch.is_mapped[0] or op.groups > 1):
        return batch.side_by_side(op, [batch.inputs[0], target], last)
    grouped = replace(op, groups=op.groups * batch.size)
    return batch.side_by_side(grouped, [merged(batch.mapped(0), last), target], last)
