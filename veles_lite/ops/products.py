"""The matrix product."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from veles_lite.array import Values
from veles_lite.errors import BadFormatError, shape_text
from veles_lite.ops.creation import zeros
from veles_lite.ops.dtypes import LONG
from veles_lite.ops.elementwise import cast, promote, widened
from veles_lite.ops.graph import INT, Gradients, Node, Operand, Operation, Value, emit
from veles_lite.ops.leaves import lengths_of
from veles_lite.ops.masks import masked, require_batch
from veles_lite.ops.sizes import Marked, Samples, batch_axes, broadcast_shapes, time_axes
from veles_lite.ops.steps import Steps
from veles_lite.ops.views import Transpose, broadcast_to, expand_dims, named, squeeze, with_shape
from veles_lite.ops.weak_integers import needs_64_bits, span_after


@dataclass(frozen=True)
class MatMul(Operation):
    """(..., M, K) times (K, N) or (..., K, N), with equal leading axes.

    With `ragged`, the rows or K run over the steps of sequences of unequal length, and a third input is their
    `LiveRows`. Rows of padding give zeros.
    """

    ragged: Literal["rows", "k", "pairs"] | None = None
    """Only kernels know "pairs": the live steps along K lie at the front, two in a word."""

    TAKES_COMPLEX = True

    def compute(self, node: Node, *inputs: Values) -> Values:
        a, b, *live = inputs
        if b.ndim == 2 and a.size:  # as one product, which numpy wouldn't do by itself
            a = a.reshape(-1, a.shape[-1])
        if not live:
            return np.reshape(a @ b, node.outputs[0].shape)
        chosen = live[0][1 : 1 + live[0][0]]
        if self.ragged != "rows":
            return np.reshape(a[..., chosen] @ b[..., chosen, :], node.outputs[0].shape)
        product = np.zeros((len(a), b.shape[1]), a.dtype)
        product[chosen] = a[chosen] @ b
        return product

    def gradient(self, node: Node, dy: Value) -> Gradients:
        a, b, *_ = node.inputs
        dy = dy if self.ragged else masked(dy)
        if b.ndim > 2:
            return matmul(dy, b.mT), matmul(a.mT, dy)
        # A product can read a transposed operand, but not write one. So each gradient is laid out as its operand is.
        of_a = matmul(b, dy.T).T if _is_transposed(a) else matmul(dy, b.T)
        return of_a, gradient_of_weights(b, a, dy)


@dataclass(frozen=True)
class LiveRows(Operation):
    """From the lengths of a batch: how many of its steps are no padding, their flat places, and then all others."""

    steps: int

    def compute(self, node: Node, *inputs: Values) -> Values:
        padding = (np.arange(self.steps) >= inputs[0][:, None]).ravel()
        return np.append(np.count_nonzero(~padding), np.argsort(padding, kind="stable"))


def matmul(x1: Operand, x2: Operand) -> Value:
    """The matrix product of the last two axes. The axes before them broadcast."""
    a, b = promote(x1, x2)
    if a.dtype == INT and a.ndim and (span := span_after("multiply", (a, b))):
        terms = a.padded_shape[-1]
        a, b = promote(a, b, least=LONG if needs_64_bits((span[0] * terms, span[1] * terms)) else INT)
    if a.dtype.itemsize < 4:
        return cast(matmul(widened(a), widened(b)), a.dtype)
    if not a.ndim or not b.ndim or a.padded_shape[-1] != b.padded_shape[max(-2, -b.ndim)]:
        raise BadFormatError(f"a {shape_text(a.shape)} value can't be multiplied by a {shape_text(b.shape)} one.")
    if not a.padded_shape[-1]:
        return zeros((*broadcast_shapes(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *b.shape[1:][-1:]), a.dtype)
    if a.ndim == 1:
        return squeeze(matmul(expand_dims(a, 0), b), -min(2, b.ndim))
    if b.ndim == 1:
        return squeeze(matmul(a, expand_dims(b, 1)), -1)
    (k,), stack = broadcast_shapes(a.shape[-1:], b.shape[-2:-1]), broadcast_shapes(a.shape[:-2], b.shape[:-2])
    if b.ndim == 2 and not time_axes(b.shape) and (rows := _live_rows(a)) is not None:
        return emit(MatMul(ragged="rows"), [a, b, rows], (*a.shape[:-1], b.shape[-1]))
    require_batch((*a.shape, *b.shape), k)
    a, b = broadcast_to(a, (*stack, a.shape[-2], k)), broadcast_to(b, (*(stack if b.ndim > 2 else ()), k, b.shape[-1]))
    a, b = (masked(x) if batch_axes(x.shape) else x for x in (a, b))
    return emit(MatMul(), [a, b], (*a.shape[:-1], b.shape[-1]))


def outer_sum(a: Value, b: Value) -> Value:
    """(..., M) and (..., N) give (M, N), summed over all other axes. One of them must be zero past the ends."""
    if (rows := _live_rows(a)) is not None and not isinstance(b.shape[-1], Steps):
        total = emit(MatMul(ragged="k"), [_as_rows(a).T, _as_rows(b), rows], (a.shape[-1], b.shape[-1]))
        return named(total, "outer_sum", a, b, rule=lambda dy, y, a, b: (matmul(b, dy.T), matmul(a, dy)))
    return matmul(_as_rows(a).T, _as_rows(b))


def gradient_of_weights(weights: Value, x: Value, dy: Value) -> Value:
    """For x @ weights, laid out as they are."""
    return outer_sum(dy, x).T if _is_transposed(weights) else outer_sum(x, dy)


def _is_transposed(x: Value) -> bool:
    """Whether it is a plain matrix, seen through a transposition."""
    if x.ndim != 2 or any(isinstance(size, Marked) for size in x.shape):
        return False
    return isinstance(x.node.op, Transpose) and not _is_transposed(x.node.inputs[0])


def _live_rows(x: Value) -> Value | None:
    """If x is (batch, time, features), of sequences of unequal length."""
    match x.shape:
        case (Samples() as batch, Steps() as steps, last) if batch == batch.count and not isinstance(last, Steps):
            lengths = lengths_of(steps)
            return (
                None if lengths is None else emit(LiveRows(steps.extent), [lengths], (1 + batch * steps.extent,), INT)
            )
    return None


def _as_rows(x: Value) -> Value:
    """All axes but the last as one."""
    return with_shape(x, (math.prod(x.padded_shape[:-1]), x.shape[-1]))
