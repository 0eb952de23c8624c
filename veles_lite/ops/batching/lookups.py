"""The batching rules of gather and scatter."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from veles_lite.ops.batching.axes import member_numbers, moved
from veles_lite.ops.batching.merging import merged, unmerged
from veles_lite.ops.batching.replay import Batch, batches
from veles_lite.ops.elementwise import where
from veles_lite.ops.gathering import Gather, Scatter, ScatterAdd
from veles_lite.ops.graph import Value, emit
from veles_lite.ops.scattering import ScatterExtreme


@batches(Gather)
def _gather(batch: Batch, op: Gather) -> Sequence[Value]:
    (table, indices), (y,), axis = batch.inputs, batch.node.outputs, op.axis
    if op.along and not batch.is_mapped[0]:
        return batch.side_by_side(op, [table, merged(indices, axis)], axis)
    if op.along or not batch.is_mapped[1]:
        return batch.emit(replace(op, axis=axis + 1), batch.all_mapped if op.along else batch.inputs)
    if batch.is_mapped[0]:
        table, indices = merged(table, axis), _among_all_rows(indices, table.padded_shape[axis + 1])
    entries = emit(op, [table, indices], (*y.shape[:axis], batch.size, *y.shape[axis:]), y.dtype)
    return [moved(entries, axis, 0)]


@batches(ScatterAdd, ScatterExtreme)
def _scatter(batch: Batch, op: Scatter) -> Sequence[Value]:
    axis, rows = op.axis, op.shape[op.axis]
    if op.along or not batch.is_mapped[1]:
        stacked = replace(op, axis=axis + 1, shape=(batch.size, *op.shape))
        return batch.emit(stacked, batch.all_mapped if op.along else batch.inputs)
    shape = (*op.shape[:axis], batch.size * rows, *op.shape[axis + 1 :])
    inputs = [moved(batch.mapped(0), 0, axis), _among_all_rows(batch.inputs[1], rows)]
    return [unmerged(emit(replace(op, shape=shape), inputs, shape), batch.node.outputs[0].shape, axis)]


def _among_all_rows(indices: Value, rows: int) -> Value:
    """For the members' tables one after another. An index that is out of range stays so."""
    places = where(indices < 0, indices + rows, indices) + member_numbers(indices) * rows
    return where((indices >= -rows) & (indices < rows), places, 2**31 - 1)
