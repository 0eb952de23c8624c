"""The batching rules of pools and their offsets. A member's offsets count from the start of its own input."""

from __future__ import annotations

from collections.abc import Sequence

from veles_lite.ops.batching.axes import member_numbers, merged
from veles_lite.ops.batching.replay import Batch, batches
from veles_lite.ops.batching.rows import in_one_batch, side_by_side
from veles_lite.ops.elementwise import where
from veles_lite.ops.graph import Value
from veles_lite.ops.pooling import Owners, Pick, SelectPool, Unpool
from veles_lite.ops.views import Named, named

_OWN_OFFSETS = "member_offsets"


@batches(SelectPool)
def _select_pool(batch: Batch, op: SelectPool) -> Sequence[Value]:
    y, offsets = in_one_batch(batch, op)
    cells, (whole,) = batch.node.inputs[0].padded_size, offsets.node.inputs
    return [y, named(offsets - member_numbers(offsets) * cells, _OWN_OFFSETS, whole, cells=cells)]


@batches(Unpool)
def _unpool(batch: Batch, op: Unpool) -> Sequence[Value]:
    offsets = _whole_offsets(batch.mapped(1), batch.node.outputs[0].padded_size)
    return side_by_side(batch, op, [merged(batch.mapped(0)), offsets], [0])


@batches(Pick)
def _pick(batch: Batch, op: Pick) -> Sequence[Value]:
    if not batch.is_mapped[0]:
        return batch.emit(Pick(None), batch.inputs)
    x, offsets, cells = batch.inputs[0], batch.mapped(1), batch.node.inputs[0].padded_size
    if op.window is None:
        return batch.emit(op, [x, _shifted(offsets, cells)])
    return side_by_side(batch, op, [merged(x), _whole_offsets(offsets, cells)], [0])


@batches(Owners)
def _owners(batch: Batch, op: Owners) -> Sequence[Value]:
    offsets = _shifted(batch.inputs[0], batch.node.outputs[0].padded_size)
    (owners,) = batch.emit(Owners((batch.size, *op.shape)), [offsets])
    return [where(owners < 0, -1, owners - member_numbers(owners) * batch.node.inputs[0].padded_size)]


def _shifted(offsets: Value, cells: int) -> Value:
    """Into all members' cells. An offset that lies outside its own member's stays outside."""
    return where((offsets >= 0) & (offsets < cells), offsets + member_numbers(offsets) * cells, -1)


def _whole_offsets(offsets: Value, cells: int) -> Value:
    """A pool's offsets, as those of one batch. If they are the pool's own, the products can go by them."""
    op = offsets.node.op
    if isinstance(op, Named) and op.name == _OWN_OFFSETS and op.settings["cells"] == cells:
        return offsets.node.operands[0]
    return merged(offsets + member_numbers(offsets) * cells)
