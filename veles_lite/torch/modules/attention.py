"""`nn.MultiheadAttention` with the batch first throughout.

PyTorch puts the time first, and merges it with the batch. That loses where each sequence ends.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def is_usual(args: Any, settings: dict[str, Any]) -> bool:
    """Of the arguments that `multi_head_attention_forward` hands to a mode."""
    query, *_, key_bias, _, adds_zeros, _, _, _ = args
    has_more = adds_zeros or any(x is not None for x in (key_bias, settings["static_k"], settings["static_v"]))
    return query.ndim == 3 and not (has_more or settings["need_weights"] or settings["use_separate_proj_weight"])


def attended(args: Any, settings: dict[str, Any]) -> tuple[Tensor, None]:
    """The inputs and the result are (time, batch, features)."""
    *inputs, width, heads, weights, bias, _, _, _, dropout, output_weights, output_bias = args
    if all(x is inputs[0] for x in inputs):
        projected = functional.linear(inputs[0].transpose(0, 1), weights, bias).chunk(3, 2)
    else:
        parts = zip(inputs, weights.chunk(3), [None] * 3 if bias is None else bias.chunk(3), strict=True)
        projected = tuple(functional.linear(x.transpose(0, 1), *own) for x, *own in parts)
    q, k, v = (torch.unflatten(x, 2, (heads, width // heads)).transpose(1, 2) for x in projected)
    mask, padding = settings["attn_mask"], settings["key_padding_mask"]
    is_causal = settings["is_causal"] and padding is None  # which PyTorch takes for a hint about the mask
    terms = []
    if mask is not None and not is_causal:
        terms.append(_as_a_term(mask.unflatten(0, (-1, heads)) if mask.ndim == 3 else mask, q))
    if padding is not None:
        terms.append(_as_a_term(padding[:, None, None], q))
    total = sum(terms[1:], terms[0]) if terms else None
    y = functional.scaled_dot_product_attention(q, k, v, total, dropout * settings["training"], is_causal)
    return functional.linear(y.transpose(1, 2).flatten(2), output_weights, output_bias).transpose(0, 1), None


def _as_a_term(mask: Tensor, like: Tensor) -> Tensor:
    return mask if mask.is_floating_point() else torch.zeros_like(mask, dtype=like.dtype).masked_fill(mask, -math.inf)
