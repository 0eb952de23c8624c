"""The matrix product."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from veles_lite.array import Values
from veles_lite.errors import BadFormatError, shape_text
from veles_lite.ops.elementwise import promote
from veles_lite.ops.graph import FLOAT, Gradients, Node, Operand, Operation, Value, emit
from veles_lite.ops.masks import live_of, masked
from veles_lite.ops.sizes import BatchSize, broadcast_shapes
from veles_lite.ops.views import broadcast_to, expand_dims, squeeze, with_shape


@dataclass(frozen=True)
class MatMul(Operation):
    """(..., M, K) times (K, N) or (..., K, N), with equal leading axes.

    With `k_per_sample`, K runs over the batch, and a third input, its live counts, says where to stop.
    """

    k_per_sample: int = 0

    def compute(self, node: Node, *inputs: Values) -> Values:
        a, b, *live = inputs
        if live:
            a, b = a[..., : live[0][0] * self.k_per_sample], b[..., : live[0][0] * self.k_per_sample, :]
        if b.ndim == 2 and a.size:  # as one product, which numpy wouldn't do by itself
            a = a.reshape(-1, a.shape[-1])
        return np.reshape(a @ b, node.outputs[0].shape)

    def gradient(self, node: Node, dy: Value) -> Gradients:
        a, b, *_ = node.inputs
        dy = masked(dy)
        return matmul(dy, b.mT), matmul(a.mT, dy) if b.ndim > 2 else outer_sum(a, dy)


def matmul(x1: Operand, x2: Operand) -> Value:
    """The matrix product of the last two axes. The axes before them broadcast. The result is float32."""
    a, b = promote(x1, x2, least=FLOAT)
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[max(-2, -b.ndim)]:
        raise BadFormatError(f"a {shape_text(a.shape)} value can't be multiplied by a {shape_text(b.shape)} one.")
    if a.ndim == 1:
        return squeeze(matmul(expand_dims(a, 0), b), -min(2, b.ndim))
    if b.ndim == 1:
        return squeeze(matmul(a, expand_dims(b, 1)), -1)
    (k,), stack = broadcast_shapes(a.shape[-1:], b.shape[-2:-1]), broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a = masked(broadcast_to(a, (*stack, a.shape[-2], k)))
    b = masked(broadcast_to(b, (*(stack if b.ndim > 2 else ()), k, b.shape[-1])))
    shape = (*a.shape[:-1], b.shape[-1])
    if isinstance(k, BatchSize) and k == k.samples * k.step and (live := live_of(k)) is not None:
        return emit(MatMul(k.step), [a, b, live], shape)
    if isinstance(k, BatchSize):
        a, b = masked(a, [a.ndim - 1]), masked(b, [b.ndim - 2])
    return emit(MatMul(), [a, b], shape)


def outer_sum(a: Value, b: Value) -> Value:
    """(..., M) and (..., N) give (M, N), summed over all other axes. One of them must be zero past the ends."""
    return matmul(_as_rows(a).T, _as_rows(b))


def _as_rows(x: Value) -> Value:
    """All axes but the last as one."""
    rows, batch = math.prod(map(int, x.shape[:-1])), x.shape[0]
    others = [axis for axis in range(1, x.ndim - 1) if isinstance(x.shape[axis], BatchSize)]
    if isinstance(batch, BatchSize):
        rows = batch.resized(rows, batch.step * rows // batch)
    return with_shape(masked(x, others), (rows, x.shape[-1]))
