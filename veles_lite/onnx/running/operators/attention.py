"""The Attention operator."""

import math

from veles_lite import ops
from veles_lite.onnx.running import patterns
from veles_lite.onnx.running.calls import Call, computes
from veles_lite.onnx.running.operators.shapes import concatenated
from veles_lite.onnx.running.tensors import Tensor, reshaped
from veles_lite.ops.graph import BOOL, Value
from veles_lite.ops.pending import transposed


@computes("Attention", qk_matmul_output_mode=[0, 1, 2, 3], softmax_precision=[1, 11])
def _attention(call: Call) -> tuple[Tensor, ...]:
    q, k, v = (_by_head(call, place, "kv_num_heads" if place else "q_num_heads") for place in range(3))
    past = 0 if call[4] is None else int(call[4].shape[2])
    present = [x if old is None else concatenated(call, [old, x], 2) for x, old in ((k, call[4]), (v, call[5]))]
    k, v = (ops.repeat(x, q.shape[1] // x.shape[1], 1) if x.shape[1] != q.shape[1] else x for x in present)
    scale = 1 / math.sqrt(q.shape[3]) if call["scale"] is None else call["scale"]
    causal = bool(call["is_causal"]) and not past and call[6] is None
    stages: list[Value] = []
    y = None
    if not call["softcap"] and not call.wants(3):
        mask = _mask(call, q.shape[2], k.shape[2], past, causal=bool(call["is_causal"]) and not causal)
        y = patterns.fused_attention(q, k, v, mask, scale, causal)
    if y is None:
        stages = _stages(call, q @ patterns.swapped(k) * scale, past)
        y = stages[-1] @ v
    if call[0].ndim == 3:
        y = reshaped(transposed(y, [0, 2, 1, 3]), (*call[0].shape[:2], -1))
    return y, *present, stages[call["qk_matmul_output_mode"]] if stages else None


def _by_head(call: Call, place: int, heads: str) -> Value:
    x: Value = call.value(place)
    return x if x.ndim == 4 else transposed(reshaped(x, (*x.shape[:2], call[heads], -1)), [0, 2, 1, 3])


def _stages(call: Call, scores: Value, past: int) -> list[Value]:
    """The scores as they are, capped and masked, and the probabilities."""
    capped = ops.tanh(scores / call["softcap"]) * call["softcap"] if call["softcap"] else scores
    mask = _mask(call, scores.shape[2], scores.shape[3], past, causal=bool(call["is_causal"]))
    masked = capped if mask is None else capped + patterns.as_bias(mask)
    blind = ops.max(masked, -1, keepdims=True) == -math.inf
    return [scores, capped, masked, ops.where(blind, 0, ops.softmax(ops.where(blind, 0, masked)))]


def _mask(call: Call, queries: int, keys: int, past: int, causal: bool) -> Value | None:
    mask: Value | None = call.value(3)
    if mask is not None and mask.shape[-1] < keys:
        widths = [*[(0, 0)] * (mask.ndim - 1), (0, keys - mask.shape[-1])]
        mask = ops.pad(mask, widths, constant_values=0 if mask.dtype == BOOL else -math.inf)
    lengths = None if call[6] is None else call.value(6)[:, None, None, None]
    places = ops.arange(int(keys))
    ahead = places - ops.arange(int(queries))[:, None] - (past if lengths is None else lengths - int(queries))
    left, right = (-1 if call[name] is None else call[name] for name in ("left_window_size", "right_window_size"))
    rules = [ahead <= 0] * causal + [ahead >= -left] * (left >= 0) + [ahead <= right] * (right >= 0)
    for allowed in rules if lengths is None else [*rules, places < lengths]:
        mask = patterns.both_masks(mask, allowed)
    return mask
