"""Matrix products and attention."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from veles_lite import limits, ops
from veles_lite.ops.graph import Value
from veles_lite.ops.pending import memory_order, under_transpose
from veles_lite.torch.operators.elementwise import pointwise
from veles_lite.torch.operators.shapes import swapped
from veles_lite.torch.operators.table import computes, refuse


@computes("matmul mm.default bmm.default mv dot")
def _matmul(x: Value, y: Value) -> Value:
    """A matrix acts on the rows in whatever order they lie."""
    if y.ndim == 2 and x.ndim > 2 and memory_order(x)[-1] == x.ndim - 1:
        product: Value = under_transpose(lambda x: x @ y, [x])
        return product
    return x @ y


@computes("linear")
def linear(x: Value, weights: Value, bias: Value | None = None) -> Value:
    y = _matmul(x, swapped(weights, 0, -1))
    return y if bias is None else pointwise(ops.add, y, bias)


@computes("addmm.default baddbmm.default addmv")
def _added_product(start: Value, x: Value, y: Value, *, beta: Any = 1, alpha: Any = 1) -> Value:
    """With a beta of 0, even NaN in the start counts for nothing."""
    if x.dtype.kind in "iu":
        beta, alpha = int(beta), int(alpha)
    product = x @ y if alpha == 1 else x @ y * alpha
    return product if beta == 0 else product + (start if beta == 1 else start * beta)


@computes("addbmm")
def _added_products(start: Value, x: Value, y: Value, **factors: Any) -> Value:
    rows, columns = ops.reshape(ops.swapaxes(x, 0, 1), (x.shape[1], -1)), ops.reshape(y, (-1, y.shape[2]))
    return _added_product(start, rows, columns, **factors)


@computes("_cdist_forward")
def _distances(x: Value, y: Value, order: float, way: int | None) -> Value:
    """PyTorch comes here where it takes the differences themselves, and no product."""
    return ops.linalg.vector_norm(x[..., None, :] - y[..., None, :, :], axis=-1, ord=order)


@computes("_pdist_forward")
def _pairwise_distances(x: Value, order: float) -> Value:
    limits.require_axis(len(x) ** 2)
    first, second = np.triu_indices(len(x), 1)
    return ops.linalg.vector_norm(x[first] - x[second], axis=-1, ord=order)


@computes("einsum")
def _einsum(equation: str, operands: list[Value], *, path: list[int] | None = None) -> Value:
    """The path is only an order in which to multiply."""
    return ops.einsum(equation.replace(" ", ""), *operands)


@computes("bilinear")
def _bilinear(x: Value, y: Value, weights: Value, bias: Value | None) -> Value:
    product = ops.einsum("...i,oij,...j->...o", x, weights, y)
    return product if bias is None else product + bias


@computes("scaled_dot_product_attention")
def _attention(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    dropout: float,
    causal: bool,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Value:
    refuse(not k.padded_size or not q.padded_size, "of an empty tensor")
    if enable_gqa:
        k, v = (ops.repeat(x, q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    stack = ops.broadcast_shapes(*(x.shape[:-2] for x in (q, k, v)))

    def with_four_axes(x: Value) -> Value:
        if len(stack) <= 2:
            return ops.expand_dims(x, range(4 - x.ndim))
        rows = x.shape[-2:] if x.ndim > 1 else (1, *x.shape)
        return ops.reshape(ops.broadcast_to(x, (*stack, *rows)), (math.prod(stack[:-1]), stack[-1], *rows))

    mask = mask if mask is None or len(stack) <= 2 else with_four_axes(mask)
    y = ops.attention(*map(with_four_axes, (q, k, v)), causal=causal, mask=mask, scale=scale, dropout=dropout)
    return ops.reshape(y, (*stack, *y.shape[2:]))
