"""Dropout and random tensors. They draw the trace's bits, which aren't PyTorch's."""

from __future__ import annotations

import math
from typing import Any

from veles_lite import ops
from veles_lite.ops.dtypes import DOUBLE
from veles_lite.ops.graph import DType, Value
from veles_lite.torch.operators.elementwise import pointwise
from veles_lite.torch.operators.requirements import require
from veles_lite.torch.operators.table import computes, converted, refuse


@computes("native_dropout")
def _dropout_with_mask(x: Value, probability: float, training: bool | None) -> list[Value]:
    if training is False or not probability:
        return [x, ops.ones(x.shape, ops.bool)]
    stays = pointwise(lambda x: ops.uniform(x.shape) >= round(probability * 2**24) / 2**24, x)
    scale = 1 / (1 - probability) if probability < 1 else 0
    return [pointwise(lambda x, stays: x * ops.where(stays, scale, 0.0), x, stays), stays]


@computes("dropout")
def dropout(x: Value, probability: float, training: bool) -> Value:
    return _dropout_with_mask(x, probability, training)[0]


@computes("rand.default")
def _uniform(shape: Any, *, dtype: DType) -> Value:
    refuse(dtype.kind == "c", "of complex numbers")
    drawn = ops.astype(ops.uniform(shape), dtype)
    return drawn if dtype == DOUBLE else ops.minimum(drawn, 1 - 2.0**-24)  # a double may have rounded up to 1


@computes("randn.default")
def _normal(shape: Any, *, dtype: DType) -> Value:
    return ops.sqrt(2 * _exponential(shape, dtype)) * ops.cos(2 * math.pi * _uniform(shape, dtype=dtype))


def _exponential(shape: Any, dtype: DType) -> Value:
    return -ops.log1p(-_uniform(shape, dtype=dtype))


computes("rand_like")(lambda x, *, dtype: _uniform(x.shape, dtype=dtype))
computes("randn_like")(lambda x, *, dtype: _normal(x.shape, dtype=dtype))
computes("uniform")(lambda x, low, high: low + (high - low) * _uniform(x.shape, dtype=x.dtype))
computes("normal_functional")(lambda x, mean, std: mean + std * _normal(x.shape, dtype=x.dtype))
computes("normal.float_float")(lambda mean, std, shape, *, dtype: mean + std * _normal(shape, dtype=dtype))
computes("log_normal")(lambda x, mean, std: ops.exp(mean + std * _normal(x.shape, dtype=x.dtype)))
computes("cauchy")(lambda x, median, width: median + width * ops.tan(ops.uniform(x.shape, -math.pi / 2, math.pi / 2)))
computes("randperm.default")(lambda count: ops.argsort(_below(2**48, [count])))


@computes("exponential")
def _exponential_like(x: Value, rate: float) -> Value:
    """It is never zero, since Gumbel's trick takes its logarithm."""
    return ops.maximum(_exponential(x.shape, x.dtype), 2.0**-25) / rate


@computes("geometric")
def _geometric(x: Value, probability: float) -> Value:
    return ops.floor(ops.log1p(-ops.uniform(x.shape)) / math.log1p(-probability)) + 1


@computes("normal.Tensor_float normal.float_Tensor normal.Tensor_Tensor")
def _normal_around(mean: Any, std: Any, *, dtype: DType) -> Value:
    """As in PyTorch, no gradient flows through a draw."""
    mean, std = ops.broadcast_arrays(converted(mean, dtype), converted(std, dtype))
    require(std >= 0, "normal: a standard deviation is below 0")
    return ops.stop_gradient(mean + std * _normal(mean.shape, dtype=dtype))


@computes("bernoulli")
def _bernoulli(x: Value, probability: Value | float | None = None) -> Value:
    probability = x if probability is None else probability
    if isinstance(probability, Value):
        require((probability >= 0) & (probability <= 1), "bernoulli: a probability isn't from 0 to 1")
    return ops.uniform(x.shape) < probability


def _below(count: int, shape: Any) -> Value:
    """Whole numbers. Of 48 bits, the remainder favours none by more than count / 2**48."""
    high, low = (ops.astype(ops.uniform(shape) * 2.0**24, ops.int64) for _ in range(2))
    return (high * 2**24 + low) % count


@computes("randint.low")
def _integers(low: int, high: int, shape: Any) -> Value:
    refuse(high - low > 2**32, "of so wide a range")
    return _below(high - low, shape) + low


computes("randint.default")(lambda high, shape: _integers(0, high, shape))
computes("randint_like.default")(lambda x, high: _integers(0, high, x.shape))
computes("randint_like.low_dtype")(lambda x, low, high: _integers(low, high, x.shape))


@computes("multinomial")
def _multinomial(weights: Value, count: int, replacement: bool) -> Value:
    total = ops.sum(weights, -1, keepdims=True)
    require((weights >= 0) & (total > 0) & ops.isfinite(total), "multinomial: its weights are no probabilities")
    if not replacement:
        return ops.top_k(weights / _exponential_like(weights, 1), count)[1]
    totals = ops.cumulative_sum(weights, -1)[..., None, :]
    return ops.sum(totals <= ops.uniform((*weights.shape[:-1], count, 1)) * totals[..., -1:], -1)
