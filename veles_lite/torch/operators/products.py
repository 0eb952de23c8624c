"""Matrix products and attention."""

from veles_lite import ops
from veles_lite.ops.graph import Value
from veles_lite.torch.operators.table import computes

computes("matmul mm.default bmm.default")(ops.matmul)


@computes("linear")
def linear(x: Value, weights: Value, bias: Value | None = None) -> Value:
    return x @ weights.T if bias is None else x @ weights.T + bias


@computes("scaled_dot_product_attention")
def _attention(
    q: Value, k: Value, v: Value, mask: Value | None, dropout: float, causal: bool, *, scale: float | None = None
) -> Value:
    return ops.attention(q, k, v, causal=causal, mask=mask, scale=scale, dropout=dropout)
