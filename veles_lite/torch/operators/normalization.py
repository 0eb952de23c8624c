"""Softmax and the norms."""

from veles_lite import ops
from veles_lite.ops.graph import Value
from veles_lite.torch.operators.table import computes, converted, refuse

computes("softmax")(lambda x, dim, *, dtype: ops.softmax(converted(x, dtype), dim))
computes("log_softmax")(lambda x, dim, *, dtype: ops.log_softmax(converted(x, dtype), dim))


@computes("layer_norm")
def _layer_norm(x: Value, shape: list[int], weights: Value | None, bias: Value | None, eps: float, _: bool) -> Value:
    refuse(len(shape) > 1, "over several axes")
    return ops.layer_norm(x, 1.0 if weights is None else weights, 0.0 if bias is None else bias, epsilon=eps)
