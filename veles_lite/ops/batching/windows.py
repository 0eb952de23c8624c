"""The batching rules of pools and their offsets. A member's offsets count from the start of its own input."""

from __future__ import annotations

from collections.abc import Sequence

from veles_lite.ops.batching.axes import member_numbers
from veles_lite.ops.batching.merging import merged, merged_axis
from veles_lite.ops.batching.replay import Batch, batches
from veles_lite.ops.batching.rows import image_axis
from veles_lite.ops.elementwise import where
from veles_lite.ops.graph import Value
from veles_lite.ops.pooling import Owners, Pick, SelectPool, Unpool
from veles_lite.ops.views import Named, named

_OWN_OFFSETS = "member_offsets"


@batches(SelectPool)
def _select_pool(batch: Batch, op: SelectPool) -> Sequence[Value]:
    x, axis = batch.node.inputs[0], image_axis(batch) if len(batch.inputs) == 1 + op.drawn else 0
    y, mapped = batch.side_by_side(op, batch.all_merged(axis), axis)
    if axis:
        channels = x.shape[-1]
        offsets = mapped // (batch.size * channels) * channels + mapped % channels
    else:
        offsets = mapped - member_numbers(mapped) * x.padded_size
    return [y, named(offsets, _OWN_OFFSETS, mapped, source=x.padded_shape)]


@batches(Unpool)
def _unpool(batch: Batch, op: Unpool) -> Sequence[Value]:
    offsets, axis = _merged_offsets(batch.mapped(1), batch.node.outputs[0])
    return batch.side_by_side(op, [merged(batch.mapped(0), axis), offsets], axis)


@batches(Pick)
def _pick(batch: Batch, op: Pick) -> Sequence[Value]:
    if not batch.is_mapped[0]:
        return batch.emit(Pick(None), batch.inputs)
    x, source = batch.inputs[0], batch.node.inputs[0]
    if op.window is None:
        return batch.emit(op, [x, _shifted(batch.mapped(1), source.padded_size)])
    offsets, axis = _merged_offsets(batch.mapped(1), source)
    return batch.side_by_side(op, [merged(x, axis), offsets], axis)


@batches(Owners)
def _owners(batch: Batch, op: Owners) -> Sequence[Value]:
    offsets = _shifted(batch.inputs[0], batch.node.outputs[0].padded_size)
    (owners,) = batch.emit(Owners((batch.size, *op.shape)), [offsets])
    return [where(owners < 0, -1, owners - member_numbers(owners) * batch.node.inputs[0].padded_size)]


def _shifted(offsets: Value, cells: int) -> Value:
    """Into all members' cells. An offset that lies outside its own member's stays outside."""
    return where((offsets >= 0) & (offsets < cells), offsets + member_numbers(offsets) * cells, -1)


def _merged_offsets(offsets: Value, source: Value) -> tuple[Value, int]:
    """A pool's offsets into all members' sources, and along which axis. The products can go by the pool's own."""
    op = offsets.node.op
    if isinstance(op, Named) and op.name == _OWN_OFFSETS and op.settings["source"] == source.padded_shape:
        (offsets,) = offsets.node.operands
        axis = merged_axis([offsets]) or 0
        return merged(offsets, axis), axis
    return merged(offsets + member_numbers(offsets) * source.padded_size), 0
