"""The batching rules of elementwise operations, views and reductions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from veles_lite.ops import reductions
from veles_lite.ops.batching.merging import merged, merged_axis, unmerged
from veles_lite.ops.batching.replay import Batch, batched, batches
from veles_lite.ops.cumulative import Accumulate
from veles_lite.ops.elementwise import Elementwise
from veles_lite.ops.graph import Gradients, Type, Value
from veles_lite.ops.norms import SumOfSquares
from veles_lite.ops.reductions import Reduce
from veles_lite.ops.slicing import Assemble, Slice
from veles_lite.ops.subgraph import Subgraph, parameter
from veles_lite.ops.views import Broadcast, Named, Reshape, Transpose, broadcast_to, named, stretched, with_shape


@batches(Elementwise)
def _elementwise(batch: Batch, op: Elementwise) -> Sequence[Value]:
    if (axis := batch.merged_axis) is not None:
        return batch.side_by_side(op, batch.all_merged(axis), axis)
    return batch.emit(op, batch.all_mapped)


@batches(Reshape)
def _reshape(batch: Batch, op: Reshape) -> Sequence[Value]:
    return [with_shape(batch.inputs[0], (batch.size, *batch.node.outputs[0].shape))]


@batches(Transpose)
def _transpose(batch: Batch, op: Transpose) -> Sequence[Value]:
    return batch.emit(Transpose((0, *(axis + 1 for axis in op.axes))), batch.inputs)


@batches(Broadcast)
def _broadcast(batch: Batch, op: Broadcast) -> Sequence[Value]:
    (x,), (y,) = batch.node.inputs, batch.node.outputs
    lined_up = with_shape(batch.inputs[0], (batch.size, *[1] * (y.ndim - x.ndim), *x.shape))
    return [stretched(lined_up, (batch.size, *y.shape))]


@batches(Slice)
def _slice(batch: Batch, op: Slice) -> Sequence[Value]:
    return batch.emit(_of_each(op, batch.size), batch.inputs)


@batches(Assemble)
def _assemble(batch: Batch, op: Assemble) -> Sequence[Value]:
    places = tuple(_of_each(place, batch.size) for place in op.places)
    return batch.emit(Assemble((batch.size, *op.shape), places, op.fill), batch.all_mapped)


def _of_each(place: Slice, size: int) -> Slice:
    return Slice((range(size), *place.ranges))


@batches(Reduce)
def _reduce(batch: Batch, op: Reduce) -> Sequence[Value]:
    if (axis := batch.merged_axis) and axis not in op.axes:
        return batch.side_by_side(op, batch.all_merged(axis), axis)
    return batch.emit(Reduce(op.kind, tuple(axis + 1 for axis in op.axes)), batch.inputs)


@batches(Accumulate)
def _accumulate(batch: Batch, op: Accumulate) -> Sequence[Value]:
    return batch.emit(Accumulate(op.kind, op.axis + 1), batch.inputs)


@batches(SumOfSquares)
def _sum_of_squares(batch: Batch, op: SumOfSquares) -> Sequence[Value]:
    def total(*inputs: Value) -> list[Value]:
        first, *rest = (reductions.sum(with_shape(x * x, x.padded_shape)) for x in inputs)  # their padding is zero
        return [sum(rest, first)]

    return batch.through(total)


@batches(Named)
def _named(batch: Batch, op: Named) -> Sequence[Value]:
    """The name and its settings speak of one member's axes, so only the gradient's rule is kept."""
    if (member_rule := op.rule) is None:
        return batch.inputs
    pairs = zip((batch.mapped(0), *batch.operands), (*batch.node.outputs, *batch.node.operands), strict=True)
    output, *forms = (_Form.of(*pair) for pair in pairs)

    def rule(dy: Value, y: Value, *operands: Value) -> Gradients:
        all_forms = [output, output, *forms]
        inputs = [parameter(*form.member) for form in all_forms]
        found = {place: term for place, term in enumerate(member_rule(*inputs)) if term is not None}
        member = Subgraph((*inputs,), tuple(_fitted(term, inputs[2 + place]) for place, term in found.items()))
        given = [form.unpacked(x) for form, x in zip(all_forms, (dy, y, *operands), strict=True)]
        for place, term in zip(found, batched(member, given, [form.is_mapped for form in all_forms]), strict=True):
            found[place] = forms[place].packed(term) if forms[place].is_mapped else reductions.sum(term, 0)
        return [found.get(place) for place in range(len(operands))]

    operands = map(_Form.packed, forms, batch.operands)
    return [output.unpacked(named(output.packed(batch.mapped(0)), "mapped", *operands, rule=rule))]


class _Form(NamedTuple):
    """How a rule's node holds a value. One that is merged stays so."""

    member: Type
    is_mapped: bool
    axis: int | None

    @classmethod
    def of(cls, x: Value, member: Value) -> _Form:
        is_mapped = x.ndim > member.ndim
        return cls(member.type, is_mapped, merged_axis([x]) if is_mapped else None)

    def packed(self, x: Value) -> Value:
        return x if self.axis is None else merged(x, self.axis)

    def unpacked(self, x: Value) -> Value:
        return x if self.axis is None else unmerged(x, self.member[0], self.axis)


def _fitted(term: Value, operand: Value) -> Value:
    whole = term if term.padded_size == operand.padded_size else broadcast_to(term, operand.shape)
    return with_shape(whole, operand.shape)
