"""Matrix products."""

import numpy as np

from veles_lite import ops
from veles_lite.onnx.running import patterns
from veles_lite.onnx.running.calls import Call, computes
from veles_lite.onnx.running.tensors import Tensor
from veles_lite.ops.graph import Value
from veles_lite.ops.pending import is_pending, memory_order, transposed
from veles_lite.ops.views import Reshape, unviewed
from veles_lite.transforms.tracing import current_trace


@computes("MatMul")
def _matmul(call: Call) -> Tensor:
    return _product(call, call[0], call[1])


@computes("Gemm")
def _gemm(call: Call) -> Tensor:
    a, b = (
        patterns.swapped(x) if call[name] and x.ndim > 1 else x
        for x, name in ((call[0], "transA"), (call[1], "transB"))
    )
    product = _product(call, a, b)
    if not product.size:
        return product
    y = call.walk.as_traced(product) if call["alpha"] == 1 else call.walk.as_traced(product) * call["alpha"]
    if call[2] is not None and call["beta"]:
        y = y + (call.value(2) if call["beta"] == 1 else call.value(2) * call["beta"])
    return y.astype(product.dtype)


def _product(call: Call, a: Tensor, b: Tensor) -> Tensor:
    if not (a.size and b.size):
        call.fits([max(1, size) for size in (*a.shape[:-1], *b.shape[-1:])])
        return np.matmul(
            np.broadcast_to(np.zeros((), a.dtype), a.shape), np.broadcast_to(np.zeros((), a.dtype), b.shape)
        )
    a, b = call.walk.as_traced(a), call.walk.as_traced(b)
    a, b = _in_memory_order(a, b)
    attention = patterns.attention_of(a, b) if a.dtype.kind == "f" else None
    return a @ b if attention is None else attention


def _in_memory_order(a: Value, b: Value) -> tuple[Value, Value]:
    """If `a` is flattened images whose channels lie last, the rows of constant weights are moved instead."""
    images, trace = unviewed(a, Reshape), current_trace()
    if not (trace and is_pending(images) and a.ndim == b.ndim == 2 and a.shape[1] == b.shape[0]):
        return a, b
    order, constants = memory_order(images), trace.options.constants
    is_one_pixel = a.shape[1] in images.shape[1:]
    if order[0] or is_one_pixel or images.shape[0] != a.shape[0] or not constants.is_frozen(b):
        return a, b
    rows = ops.transpose(b.reshape((*images.shape[1:], -1)), [*(axis - 1 for axis in order[1:]), images.ndim - 1])
    return transposed(images, order).reshape(a.shape), constants.evaluated(rows.reshape(b.shape))


@computes("Einsum")
def _einsum(call: Call) -> Tensor:
    return ops.einsum(call["equation"], *map(call.value, range(len(call.inputs)))).astype(call[0].dtype)
