"""The batching rules of matrix products and convolutions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from veles_lite.ops.batching.merging import merged
from veles_lite.ops.batching.replay import Batch, batches
from veles_lite.ops.batching.rows import in_one_batch
from veles_lite.ops.convolution import Conv, WeightGradient
from veles_lite.ops.creation import arange, zeros
from veles_lite.ops.elementwise import where
from veles_lite.ops.gathering import scatter_add
from veles_lite.ops.graph import Value, emit
from veles_lite.ops.products import MatMul
from veles_lite.ops.sizes import Marked, is_one
from veles_lite.ops.symbolic import extent
from veles_lite.ops.views import with_shape

# Narrower matrices are worth a copy that puts them side by side, as the columns of one product.
_FEW_COLUMNS = 32


@batches(MatMul)
def _matmul(batch: Batch, op: MatMul) -> Sequence[Value]:
    (a, b, *_), (y,) = batch.node.inputs, batch.node.outputs
    if op.ragged:
        return batch.through(lambda a, b, live: [_masked_product(op, a, b, live, y)])
    if b.ndim > 2:
        return batch.emit(op, batch.all_mapped)
    if not batch.is_mapped[1]:
        return batch.emit(op, batch.inputs)
    size, (inner, columns) = batch.size, b.shape
    rows = a.shape[0] if a.ndim == 2 else a.padded_size // extent(inner)
    if is_one(columns) and not batch.is_mapped[0]:  # the members' vectors are the rows of one matrix
        vectors, matrix = with_shape(batch.inputs[1], (size, inner)), with_shape(batch.inputs[0], (rows, inner))
        product = emit(op, [vectors, matrix.T], (size, rows))
    elif not (batch.is_mapped[0] or isinstance(columns, Marked)) and columns < _FEW_COLUMNS:
        return batch.side_by_side(op, [batch.inputs[0], merged(batch.inputs[1], 1)], y.ndim - 1)
    elif is_one(inner):  # outer products, as in each sample's gradient, can fuse with what reads them
        product = with_shape(batch.mapped(0), (size, rows, 1)) * batch.inputs[1]
    else:
        left = with_shape(batch.mapped(0), (size, rows, inner))
        product = emit(op, [left, batch.inputs[1]], (size, rows, columns))
    return [with_shape(product, (size, *y.shape))]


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
