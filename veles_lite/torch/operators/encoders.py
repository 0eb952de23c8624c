"""The fused operators that `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` take for prediction."""

from __future__ import annotations

import math
from typing import Any

from veles_lite import ops
from veles_lite.ops.graph import Value
from veles_lite.torch.operators.products import linear
from veles_lite.torch.operators.table import computes
from veles_lite.units.layers.activations import gelu

_PADDING = 1
"""The type of a mask with a row for each sample. Others have a row for each query."""


@computes("_native_multi_head_attention")
def _multi_head_attention(
    query: Value,
    key: Value,
    value: Value,
    width: int,
    heads: int,
    weights: Value,
    bias: Value,
    output_weights: Value,
    output_bias: Value,
    mask: Value | None,
    gives_weights: bool,
    averages: bool,
    mask_type: int | None,
) -> list[Any]:
    """A mask hides wherever it isn't zero, also one of floats."""
    parts = zip((query, key, value), ops.split(weights, 3), ops.split(bias, 3), strict=True)
    q, k, v = (
        ops.swapaxes(ops.reshape(linear(*part), (len(query), -1, heads, width // heads)), 1, 2) for part in parts
    )
    if mask is not None:
        mask = (mask[:, None, None] if mask_type == _PADDING else mask) == 0
    joined = ops.reshape(ops.swapaxes(ops.attention(q, k, v, mask=mask), 1, 2), query.shape)
    y = linear(joined, output_weights, output_bias)
    if not gives_weights:
        return [y, None]
    scores = q @ ops.swapaxes(k, 2, 3) / math.sqrt(width // heads)
    shares = ops.softmax(scores if mask is None else ops.where(mask, scores, -math.inf))
    return [y, ops.mean(shares, 1) if averages else shares]


@computes("_transformer_encoder_layer_fwd")
def _encoder_layer(
    x: Value,
    width: int,
    heads: int,
    weights: Value,
    bias: Value,
    output_weights: Value,
    output_bias: Value,
    uses_gelu: bool,
    norm_first: bool,
    epsilon: float,
    first_scale: Value,
    first_shift: Value,
    second_scale: Value,
    second_shift: Value,
    up_weights: Value,
    up_bias: Value,
    down_weights: Value,
    down_bias: Value,
    mask: Value | None,
    mask_type: int | None,
) -> Value:
    def attend(x: Value) -> Any:
        projections = weights, bias, output_weights, output_bias
        return _multi_head_attention(x, x, x, width, heads, *projections, mask, False, False, mask_type)[0]

    def feed_forward(x: Value) -> Any:
        hidden = linear(x, up_weights, up_bias)
        return linear(gelu(hidden) if uses_gelu else ops.maximum(hidden, 0), down_weights, down_bias)

    for block, scale, shift in (attend, first_scale, first_shift), (feed_forward, second_scale, second_shift):
        if norm_first:
            x = x + block(ops.layer_norm(x, scale, shift, epsilon=epsilon))
        else:
            x = ops.layer_norm(x + block(x), scale, shift, epsilon=epsilon)
    return x
