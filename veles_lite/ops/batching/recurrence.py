"""The batching rules of recurrent cells."""

from __future__ import annotations

from collections.abc import Sequence

from veles_lite.ops.batching.merging import merged
from veles_lite.ops.batching.replay import Batch, batches, in_turn
from veles_lite.ops.batching.rows import in_one_batch
from veles_lite.ops.graph import Value
from veles_lite.ops.recurrence import Recur, RecurGradient


@batches(Recur)
def _recur(batch: Batch, op: Recur) -> Sequence[Value]:
    if any(batch.is_mapped[1:3]):
        return in_turn(batch, op)
    weights, bias = batch.inputs[1:3]
    lengths = [merged(batch.mapped(place)) for place in range(4, len(batch.inputs))]
    inputs = [merged(batch.mapped(0)), weights, bias, merged(batch.mapped(3), 1), *lengths]
    return batch.side_by_side(op, inputs, 0, 1, 0, 0)


@batches(RecurGradient)
def _recur_gradient(batch: Batch, op: RecurGradient) -> Sequence[Value]:
    return in_turn(batch, op) if batch.is_mapped[1] else in_one_batch(batch, op, shared=[1])
