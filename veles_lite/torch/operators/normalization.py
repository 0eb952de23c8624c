"""Softmax and the norms."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from veles_lite import ops
from veles_lite.ops.graph import DType, Value
from veles_lite.ops.normalization import group_norm, running_batch_norm
from veles_lite.ops.pending import channels_first, channels_last, memory_order, under_transpose
from veles_lite.torch.operators.reductions import along_a_line, reduced
from veles_lite.torch.operators.shapes import along_channels
from veles_lite.torch.operators.table import UnsupportedError, computes, converted, refuse

Given = Value | None


@computes("softmax _softmax")
def _softmax(x: Value, dim: int, half_to_float: bool = False, *, dtype: DType) -> Value:
    return along_a_line(ops.softmax, converted(x, dtype), dim)


@computes("log_softmax _log_softmax")
def _log_softmax(x: Value, dim: int, half_to_float: bool = False, *, dtype: DType) -> Value:
    return along_a_line(ops.log_softmax, converted(x, dtype), dim)


@computes("_safe_softmax")
def _safe_softmax(x: Value, dim: int, *, dtype: DType) -> Value:
    """A line that is masked throughout gives zeros."""
    blind = reduced(ops.all, x == -math.inf, dim, True)
    return ops.where(blind, 0, _softmax(ops.where(blind, 0, x), dim, dtype=dtype))


def _or(given: Given, default: float) -> Any:
    return default if given is None else given


@computes("layer_norm")
def _layer_norm(x: Value, shape: list[int], weights: Given, bias: Given, epsilon: float, cudnn: bool = False) -> Value:
    terms = [ops.reshape(_or(given, default), -1) for given, default in ((weights, 1.0), (bias, 0.0))]
    if len(shape) == 1 and memory_order(x)[-1] == x.ndim - 1:
        y: Value = under_transpose(lambda x: ops.layer_norm(x, *terms, epsilon=epsilon), [x])
        return y
    return ops.reshape(ops.layer_norm(ops.reshape(x, (*x.shape[: -len(shape)], -1)), *terms, epsilon=epsilon), x.shape)


@computes("native_layer_norm")
def _layer_norm_with_moments(x: Value, shape: list[int], weights: Given, bias: Given, epsilon: float) -> list[Value]:
    return [
        _layer_norm(x, shape, weights, bias, epsilon),
        *_moments(ops.stop_gradient(x), range(-len(shape), 0), epsilon),
    ]


def _moments(x: Value, axes: range, epsilon: float) -> list[Value]:
    """The mean and 1 / the deviation, which PyTorch keeps for its own backward pass."""
    return [ops.mean(x, axes, keepdims=True), 1 / ops.sqrt(ops.var(x, axes, keepdims=True) + epsilon)]


@computes("rms_norm")
def _rms_norm(x: Value, shape: list[int], weights: Given, epsilon: float | None) -> Value:
    epsilon = float(np.finfo(x.dtype).eps) if epsilon is None else epsilon
    y: Value = x * (1 / ops.sqrt(ops.mean(x * x, range(-len(shape), 0), keepdims=True) + epsilon))
    return y if weights is None else y * weights


@computes("group_norm")
def _group_norm(x: Value, groups: int, weights: Given, bias: Given, epsilon: float, cudnn: bool = False) -> Value:
    if x.ndim > 2 and memory_order(x)[-1] == 1:
        return channels_first(group_norm(channels_last(x), groups, _or(weights, 1.0), _or(bias, 0.0), epsilon))
    y = ops.reshape(ops.layer_norm(ops.reshape(x, (len(x), groups, -1)), epsilon=epsilon), x.shape)
    y = y if weights is None else y * along_channels(weights, x)
    return y if bias is None else y + along_channels(bias, x)


@computes("native_group_norm")
def _group_norm_with_moments(
    x: Value, weights: Given, bias: Given, batch: int, channels: int, pixels: int, groups: int, epsilon: float
) -> list[Value]:
    moments = _moments(ops.reshape(x, (batch, groups, -1)), range(2, 3), epsilon)
    return [_group_norm(x, groups, weights, bias, epsilon), *(moment[..., 0] for moment in moments)]


@computes("instance_norm")
def _instance_norm(
    x: Value,
    weights: Given,
    bias: Given,
    mean: Given,
    variance: Given,
    own: bool,
    _: float,
    epsilon: float,
    cudnn: bool,
) -> Value:
    if not own:
        return _pure_batch_norm(x, weights, bias, mean, variance, False, 0, epsilon)[0]
    refuse(mean is not None, "that updates running statistics")
    return _group_norm(x, x.shape[1], weights, bias, epsilon)


@computes("_native_batch_norm_legit_functional")
def _batch_norm(
    x: Value, weights: Given, bias: Given, mean: Given, variance: Given, training: bool, momentum: float, epsilon: float
) -> list[Any]:
    """The result, the batch's mean and 1 / its deviation, and the new running statistics, which have no gradient."""
    rows = channels_last(x)
    weights, bias = (ops.broadcast_to(converted(_or(*pair), x.dtype), x.shape[1]) for pair in ((weights, 1), (bias, 0)))
    if not training:
        if mean is None or variance is None:
            raise UnsupportedError("in evaluation without statistics")
        y = (rows - ops.stop_gradient(mean)) * (weights / ops.sqrt(ops.stop_gradient(variance) + epsilon)) + bias
        return [channels_first(y), ops.zeros(0), ops.zeros(0), mean, variance]
    running = [] if mean is None or variance is None else [mean, variance]
    y, *moments, moved = running_batch_norm(rows, weights, bias, epsilon, running, momentum)
    own_mean, own_variance, *moved = map(ops.stop_gradient, (*moments, *moved))
    first, second = moved or (None, None)
    return [channels_first(y), own_mean, 1 / ops.sqrt(own_variance + epsilon), first, second]


@computes("native_batch_norm")
def _pure_batch_norm(
    x: Value, weights: Given, bias: Given, mean: Given, variance: Given, training: bool, momentum: float, epsilon: float
) -> list[Value]:
    """Its schema doesn't say that it updates the running statistics, but it does."""
    refuse(training and (mean is not None or variance is not None), "in place")
    return _batch_norm(x, weights, bias, mean, variance, training, momentum, epsilon)[:3]


computes("batch_norm")(lambda *args: _pure_batch_norm(*args[:-1])[0])


@computes("_native_batch_norm_legit_no_training")
def _batch_norm_in_evaluation(
    x: Value, weights: Given, bias: Given, mean: Value, variance: Value, *rates: float
) -> Any:
    return _pure_batch_norm(x, weights, bias, mean, variance, False, *rates)


@computes("_native_batch_norm_legit.no_stats")
def _batch_norm_without_statistics(x: Value, weights: Given, bias: Given, training: bool, *rates: float) -> Any:
    return _pure_batch_norm(x, weights, bias, None, None, training, *rates)
