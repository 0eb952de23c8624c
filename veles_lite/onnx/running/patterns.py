"""Attention, layer norm, GELU and log-softmax, where exporters have taken them apart.

They are recognised in the traced operations, when their last one arrives. So it doesn't matter how a file spells its
constants and shapes. The parts that nothing else uses are never computed.
"""

import math
from collections.abc import Iterator

import numpy as np

from veles_lite import ops
from veles_lite.onnx.running.tensors import Tensor, reshaped
from veles_lite.ops.attending import LARGEST_HEAD
from veles_lite.ops.elementwise import Elementwise
from veles_lite.ops.graph import BOOL, Value
from veles_lite.ops.leaves import number_of
from veles_lite.ops.normalization import LayerNorm
from veles_lite.ops.pending import transposed
from veles_lite.ops.products import MatMul
from veles_lite.ops.reductions import Reduce
from veles_lite.ops.views import Broadcast, Named, Reshape, Transpose, unviewed
from veles_lite.units.layers.activations import gelu

# A score that is replaced by this or less has the same effect as one that it is added to.
_MASKED = -1e9


def recognised(y: Value) -> Value:
    """The result of an elementwise operator, or the same from a coarser operation."""
    for find in (_layer_norm, _with_its_weights, _gelu, _log_softmax) if y.dtype.kind == "f" else ():
        if (found := find(y)) is not None and found.shape == y.shape:
            return found
    return y


def attention_of(probabilities: Value, v: Value) -> Value | None:
    """Their product, if the first is a softmax of scaled and masked products."""
    inner = _unshaped(probabilities)
    if (parts := _parts(inner, "where")) and number_of(parts[1]) == 0 and _is_nan(parts[0], parts[2]):
        inner = _unshaped(parts[2])
    softmax = inner.node.op
    if not (isinstance(softmax, Named) and softmax.name == "softmax") or softmax.settings["log"]:
        return None
    if softmax.settings["axis"] != inner.ndim - 1 or inner.ndim < 2:
        return None
    found = _scores(inner.node.operands[0], inner.shape)
    if found is None or probabilities.shape[-2:] != inner.shape[-2:] or v.ndim < 2:
        return None
    product, scale, mask = found
    (q, of_q), (k, of_k) = map(_unscaled, product.node.inputs)
    stack = probabilities.shape[:-2]
    if k.ndim != q.ndim or np.broadcast_shapes(stack, v.shape[:-2]) != stack:
        return None
    heads = (math.prod(map(int, inner.shape[:-3])), (1, *inner.shape)[-3])
    operands = q, swapped(k), ops.broadcast_to(v, (*stack, *v.shape[-2:]))
    if mask is not None and inner.ndim > 4:
        mask = reshaped(ops.broadcast_to(mask, inner.shape), (*heads, *inner.shape[-2:]))
    q, k, v = (reshaped(x, (*heads, *x.shape[-2:])) for x in operands)
    y = fused_attention(q, k, v, mask, scale * of_q * of_k)
    return None if y is None else reshaped(y, (*probabilities.shape[:-1], v.shape[-1]))


def fused_attention(
    q: Value, k: Value, v: Value, mask: Value | None, scale: float, causal: bool = False
) -> Value | None:
    """None if `ops.attention` doesn't take these sizes."""
    if max(q.shape[3], v.shape[3]) > LARGEST_HEAD:
        return None
    return ops.attention(q, k, v, causal=causal, mask=mask, scale=scale)


def log_softmax(x: Value, axis: int) -> Value:
    """The largest term stays out of the sum, so that a logarithm near 0 keeps its digits."""
    shifted = x - ops.stop_gradient(ops.max(x, axis, keepdims=True))
    others = ops.sum(ops.where(shifted == 0, ops.expm1(shifted), ops.exp(shifted)), axis, keepdims=True)
    return shifted - ops.log1p(others + (ops.sum(shifted == 0, axis, keepdims=True) - 1))


def as_bias(mask: Value) -> Value:
    return ops.where(mask, 0.0, -math.inf) if mask.dtype == BOOL else mask


def both_masks(first: Value | None, second: Value) -> Value:
    if first is None:
        return second
    return first & second if first.dtype == second.dtype == BOOL else as_bias(first) + as_bias(second)


def swapped(x: Tensor) -> Tensor:
    """With its last two axes exchanged."""
    return transposed(x, [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2])


def _scores(y: Value, shape: tuple[int, ...], depth: int = 8) -> tuple[Value, float, Value | None] | None:
    """The matrix product under the scores, its scale, and the mask that follows. They are to have this shape."""
    y = _unshaped(y)
    if y.shape[-2:] != shape[-2:] or y.size != math.prod(map(int, shape)) or not depth:
        return None
    if isinstance(y.node.op, MatMul):
        return (y, 1.0, None) if len(y.node.inputs) == 2 else None
    for inner, factor, mask in _steps_before(y):
        if found := _scores(inner, shape, depth - 1):
            product, scale, earlier = found
            if mask is None:
                return (product, scale * factor, None) if earlier is None else None
            mask = unviewed(mask, Broadcast) if y.shape == shape else reshaped(mask, shape)
            return product, scale, both_masks(earlier, mask)
    return None


def _steps_before(y: Value) -> Iterator[tuple[Value, float, Value | None]]:
    """The ways to read y as scores times a factor, or with a mask."""
    if (unscaled := _unscaled(y))[0] is not y:
        yield *unscaled, None
    for scores, mask in _either_way(y, "add"):
        yield scores, 1.0, mask
    if parts := _parts(y, "where"):
        condition = unviewed(parts[0], Broadcast)
        for scores, fill, kept in ((parts[1], parts[2], condition), (parts[2], parts[1], ~condition)):
            if (number := number_of(fill)) is not None and number <= _MASKED:
                mask = kept if number == -math.inf else ops.where(kept, 0.0, number)
                yield scores, 1.0, ops.broadcast_to(mask, y.shape)


def _layer_norm(y: Value) -> Value | None:
    """deviations / sqrt(variance + epsilon), or deviations times the reciprocal, which Keras multiplies by weights."""
    candidates: list[tuple[Value, Value, Value | float]] = []
    if parts := _parts(y, "divide"):
        candidates.append((parts[0], parts[1], 1.0))
    for deviations, factor in _either_way(y, "multiply"):
        for reciprocal, *weights in [(factor,), *_either_way(factor, "multiply")]:
            vector = _vector(weights[0]) if weights else 1.0
            if (parts := _parts(reciprocal, "divide")) and number_of(parts[0]) == 1 and vector is not None:
                candidates.append((deviations, parts[1], vector))
    for deviations, root, scale in candidates:
        (x, mean), (radicand,) = _parts(deviations, "subtract") or (y, y), _parts(root, "sqrt") or (y,)
        for variance, epsilon in _either_way(radicand, "add") if _averaged(mean) is x else ():
            if (number := number_of(epsilon)) is not None and number > 0 and _is_variance(variance, deviations):
                return ops.layer_norm(x, scale, epsilon=number)
    return None


def _is_variance(variance: Value, deviations: Value) -> bool:
    if (parts := _parts(variance, "maximum")) and number_of(parts[1]) == 0:
        variance = parts[0]
    # Keras takes off the square of the deviations' own mean, which is zero but for rounding.
    if (parts := _parts(variance, "subtract")) and (rest := _squared(parts[1])) is not None:
        variance = parts[0] if _are_alike(_averaged(rest), deviations) else variance
    squares = _averaged(variance)
    return squares is not None and _are_alike(_squared(squares), deviations)


def _with_its_weights(y: Value) -> Value | None:
    """A layer norm takes in the product and the sum that follow it."""
    for name in ("multiply", "add"):
        for normalized, operand in _either_way(y, name):
            if isinstance(norm := normalized.node.op, LayerNorm) and (vector := _vector(operand)) is not None:
                x, weights, bias = normalized.node.inputs
                if number_of(bias) == 0 and (name == "add" or number_of(weights) == 1):
                    terms = (weights, vector) if name == "add" else (vector, bias)
                    return ops.layer_norm(x, *terms, epsilon=norm.epsilon)
    return None


def _gelu(y: Value) -> Value | None:
    """x, 0.5 and 1 + erf(x / √2), multiplied in any order."""
    for pair, third in _either_way(y, "multiply"):
        for first, second in _either_way(pair, "multiply"):
            for x, half, gate in ((first, second, third), (first, third, second), (third, first, second)):
                for erf, one in _either_way(gate, "add") if number_of(half) == 0.5 else ():
                    if number_of(one) == 1 and (parts := _parts(erf, "erf")):
                        inner, scale = _unscaled(parts[0])
                        if inner is x and math.isclose(scale, math.sqrt(0.5), rel_tol=1e-6):
                            return gelu(x)
    return None


def _log_softmax(y: Value) -> Value | None:
    """shifted - log(sum(exp(shifted))), where shifted is x - max(x)."""
    shifted, logarithm = _parts(y, "subtract") or (y, y)
    (x, top), (total,) = _parts(shifted, "subtract") or (y, y), _parts(logarithm, "log") or (y,)
    largest, summed = unviewed(top, Broadcast).node, total.node
    if not (isinstance(largest.op, Reduce) and largest.op.kind == "max" and len(largest.op.axes) == 1):
        return None
    if summed.op != Reduce("sum", largest.op.axes) or largest.inputs[0] is not x:
        return None
    parts = _parts(summed.inputs[0], "exp")
    return log_softmax(x, largest.op.axes[0]) if parts and parts[0] is shifted and x.shape == y.shape else None


def _parts(y: Value, name: str) -> tuple[Value, ...]:
    """The operands, if this elementwise operation made it."""
    node = unviewed(y, Broadcast).node
    return node.inputs if isinstance(node.op, Elementwise) and node.op.name == name else ()


def _either_way(y: Value, name: str) -> list[tuple[Value, ...]]:
    return [parts, parts[::-1]] if (parts := _parts(y, name)) else []


def _unshaped(y: Value) -> Value:
    while isinstance(y.node.op, Reshape | Broadcast) and y.node.inputs[0].size == y.size:
        (y,) = y.node.inputs
    return y


def _unscaled(y: Value) -> tuple[Value, float]:
    """As a value times a number."""
    if isinstance(y.node.op, Transpose):
        inner, scale = _unscaled(y.node.inputs[0])
        return (y, 1.0) if inner is y.node.inputs[0] else (transposed(inner, y.node.op.axes), scale)
    for x, factor in _either_way(y, "multiply"):
        if (number := number_of(factor)) and x.shape == y.shape:
            return x, number
    if (parts := _parts(y, "divide")) and (number := number_of(parts[1])) and parts[0].shape == y.shape:
        return parts[0], 1 / number
    return y, 1.0


def _averaged(y: Value) -> Value | None:
    """What it is the mean of, along the last axis."""
    node = unviewed(y, Broadcast).node
    op = node.op
    along_rows = isinstance(op, Named) and op.name == "mean" and op.settings["axes"] == (node.operands[0].ndim - 1,)
    return node.operands[0] if along_rows else None


def _squared(y: Value) -> Value | None:
    parts = _parts(y, "multiply")
    return parts[0] if parts and parts[0] is parts[1] else None


def _are_alike(first: Value | None, second: Value) -> bool:
    """Some exporters subtract the mean twice."""
    ours, theirs = _parts(second, "subtract"), () if first is None else _parts(first, "subtract")
    return bool(theirs) and ours[0] is theirs[0] and _averaged(theirs[1]) is ours[0]


def _is_nan(condition: Value, x: Value) -> bool:
    parts = _parts(condition, "not_equal")
    return bool(parts) and parts[0] is parts[1] is x


def _vector(y: Value) -> Value | None:
    """If it varies along the last axis alone."""
    small = unviewed(y, Broadcast)
    return reshaped(small, [small.size]) if small.size == (1, *small.shape)[-1] else None
