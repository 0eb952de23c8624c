"""The batching rules of operations that treat each row or sample by itself, so that members are just more of those."""

from __future__ import annotations

from collections.abc import Container, Sequence

from veles_lite.ops.attending import Attention, AttentionGradient
from veles_lite.ops.batching.merging import merged
from veles_lite.ops.batching.replay import Batch, batches
from veles_lite.ops.creation import ones_like, zeros_like
from veles_lite.ops.elimination import Elimination
from veles_lite.ops.fourier import Fourier, RealFourier
from veles_lite.ops.graph import Node, Operation, Value, emit
from veles_lite.ops.normalization import (
    LayerNorm,
    LayerNormGradient,
    LocalResponse,
    LocalResponseGradient,
    Softmax,
    SoftmaxGradient,
)
from veles_lite.ops.pooling import Average
from veles_lite.ops.random import RandomFlipShift
from veles_lite.ops.resampling import Resample
from veles_lite.ops.sorting import Sort
from veles_lite.ops.warping import Warp


@batches(Attention, AttentionGradient, RandomFlipShift, Warp)
def in_one_batch(batch: Batch, op: Operation, shared: Container[int] = ()) -> Sequence[Value]:
    """For an operation with the samples first in all its outputs, and in all but its `shared` inputs."""
    inputs = [x if place in shared else merged(batch.mapped(place)) for place, x in enumerate(batch.inputs)]
    return batch.side_by_side(op, inputs, 0)


@batches(Average, Resample)
def _each_channel_alike(batch: Batch, op: Operation) -> Sequence[Value]:
    axis = image_axis(batch)
    return batch.side_by_side(op, batch.all_merged(axis), axis)


def image_axis(batch: Batch) -> int:
    """For an operation on images that can take the members as more samples, or as more channels."""
    last = batch.node.outputs[0].ndim - 1
    return last if batch.merged_axis == last == batch.node.inputs[0].ndim - 1 else 0


@batches(Softmax, SoftmaxGradient, LocalResponse, LocalResponseGradient, Fourier, RealFourier, Elimination, Sort)
def _along_the_last_axes(batch: Batch, op: Operation) -> Sequence[Value]:
    return batch.emit(op, batch.all_mapped)


@batches(LayerNorm)
def _layer_norm(batch: Batch, op: LayerNorm) -> Sequence[Value]:
    if not any(batch.is_mapped[1:]):
        return batch.emit(op, batch.inputs)

    def scaled_afterwards(x: Value, weights: Value, bias: Value) -> list[Value]:
        types = [y.type for y in batch.node.outputs]
        standard, statistics = Node(op, [x, ones_like(weights), zeros_like(bias)], types).outputs
        return [standard * weights + bias, statistics]

    return batch.through(scaled_afterwards)


@batches(LayerNormGradient)
def _layer_norm_gradient(batch: Batch, op: LayerNormGradient) -> Sequence[Value]:
    if not batch.is_mapped[2]:
        return batch.emit(op, [batch.mapped(0), batch.mapped(1), batch.inputs[2], batch.mapped(3)])

    def scaled_before(x: Value, statistics: Value, weights: Value, dy: Value) -> list[Value]:
        return [emit(op, [x, statistics, ones_like(weights), dy * weights], x.shape)]

    return batch.through(scaled_before)
