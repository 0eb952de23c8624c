"""Softmax and the norms."""

import math

import numpy as np

from veles_lite import ops
from veles_lite.onnx.refusals import RefusalError
from veles_lite.onnx.running import patterns
from veles_lite.onnx.running.calls import Call, computes
from veles_lite.onnx.running.tensors import Tensor, along, reshaped, spread
from veles_lite.ops.graph import Value
from veles_lite.ops.normalization import running_batch_norm
from veles_lite.ops.pending import channels_first, channels_last, under_transpose


@computes("Softmax LogSoftmax Hardmax")
def _softmax(call: Call) -> Tensor:
    def hardmax(x: Value, axis: int) -> Value:
        places = spread(ops.arange(int(x.shape[axis])), axis, x.ndim)
        return ops.astype(ops.argmax(x, axis, keepdims=True) == places, x.dtype)

    if not call[0].size:
        return call[0]
    x, axis = call.value(0), call.axis()
    function = {"Softmax": ops.softmax, "LogSoftmax": patterns.log_softmax, "Hardmax": hardmax}[call.kind]
    if call.node.opset < 13 and axis < x.ndim - 1:  # it took all axes from that one on
        return reshaped(function(reshaped(x, (*x.shape[:axis], -1)), axis), x.shape)
    return under_transpose(function, [x], [axis])


@computes("LayerNormalization")
def _layer_norm(call: Call) -> tuple[Tensor, ...]:
    x, axis, weights, bias = call.value(0), call.axis(), call.value(1), call.value(2, ops.asarray(0.0))
    rows, own, axes = reshaped(x, (*x.shape[:axis], -1)), x.shape[axis:], range(axis, x.ndim)
    if max(weights.ndim, bias.ndim) <= len(own):
        weights, bias = (reshaped(ops.broadcast_to(given, own), rows.shape[-1:]) for given in (weights, bias))
        y = reshaped(ops.layer_norm(rows, weights, bias, epsilon=call["epsilon"]), x.shape)
    else:
        y = reshaped(ops.layer_norm(rows, epsilon=call["epsilon"]), x.shape) * weights + bias
    if not any(call.wanted[1:]):
        return (y,)
    return y, ops.mean(x, axes, keepdims=True), 1 / ops.sqrt(ops.var(x, axes, keepdims=True) + call["epsilon"])


@computes("BatchNormalization")
def _batch_norm(call: Call) -> tuple[Tensor, ...]:
    if (learning := call.walk.learning) and call.node in learning.norms and not any(call.wanted[1:]):
        return (_learning_norm(call, learning.moved),)
    x, (weights, bias, mean, variance) = call.value(0), map(call.value, range(1, 5))
    running: tuple[Value, ...] = ()
    if call["training_mode"]:
        axes, keep = [0, *range(2, x.ndim)], call["momentum"]
        own = ops.mean(x, axes), ops.var(x, axes)
        running = mean * keep + own[0] * (1 - keep), variance * keep + own[1] * (1 - keep)
        mean, variance = own
    elif any(call.wanted[1:]):
        raise RefusalError("in training mode, before operator set 14")
    terms = mean, weights / ops.sqrt(variance + call["epsilon"]), bias
    lined_up = [spread(term, 1, x.ndim) if term.ndim == 1 and x.ndim > 1 else term for term in terms]
    return under_transpose(lambda x, mean, scale, bias: (x - mean) * scale + bias, [x, *lined_up]), *running


def _learning_norm(call: Call, moved: dict[str, Value]) -> Value:
    """As our own layer and PyTorch's, whose running variance is unbiased."""
    names, momentum = call.node.inputs[3:], 1 - call["momentum"]
    running = [moved.get(name, call.value(place)) for place, name in enumerate(names, start=3)]
    x, weights, bias = map(call.value, range(3))
    if x.ndim < 2 or any(given.shape != x.shape[1:2] for given in (weights, bias, *running)):
        raise ValueError("it needs one weight, bias, mean and variance for each channel")
    y, _, _, running = running_batch_norm(channels_last(x), weights, bias, call["epsilon"], running, momentum)
    moved.update(zip(names, running, strict=True))
    return channels_first(y)


@computes("InstanceNormalization GroupNormalization")
def _group_norm(call: Call) -> Tensor:
    x = call.value(0)
    groups = call["num_groups"] or x.shape[1]
    standard = reshaped(ops.layer_norm(reshaped(x, (x.shape[0], groups, -1)), epsilon=call["epsilon"]), x.shape)
    # Before operator set 21, there is a scale for each group.
    weights, bias = (ops.repeat(call.value(place), x.shape[1] // call[place].size, 0) for place in (1, 2))
    return standard * spread(weights, 1, x.ndim) + spread(bias, 1, x.ndim)


@computes("LpNormalization", p=[1, 2])
def _lp_norm(call: Call) -> Tensor:
    def normalized(x: Value, axis: int) -> Tensor:
        total = ops.sum(abs(x) if call["p"] == 1 else x * x, axis, keepdims=True)
        return x / ops.where(total == 0, 1, total) ** (1 / call["p"])

    return under_transpose(normalized, [call.value(0)], [call.axis()])


@computes("LRN")
def _local_response(call: Call) -> Tensor:
    def normalized(x: Value, axis: int) -> Tensor:
        size, channels = call["size"], int(x.shape[axis])
        before, after = (min(channels - 1, reach) for reach in ((size - 1) // 2, math.ceil((size - 1) / 2)))
        squares = ops.pad(x * x, np.outer(np.arange(x.ndim) == axis, [before, after]))
        total = sum(squares[along(axis, slice(start, start + channels))] for start in range(before + after + 1))
        return x * (call["bias"] + call["alpha"] / size * ops.asarray(total)) ** -float(call["beta"])

    return under_transpose(normalized, [call.value(0)], [1])
