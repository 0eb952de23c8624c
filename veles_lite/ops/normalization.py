"""Softmax and the norms."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from veles_lite import limits
from veles_lite.array import Values
from veles_lite.ops import reductions
from veles_lite.ops.assembly import concatenate, pad, repeat
from veles_lite.ops.collectives import SHARING, AllReduce, all_reduced_moments, all_reduced_sums
from veles_lite.ops.elementwise import as_float, astype, maximum, promote, sqrt, where
from veles_lite.ops.graph import FLOAT, Gradients, Node, Operand, Operation, Value, emit
from veles_lite.ops.masks import masked, refuse_across_sequences, refuse_padded
from veles_lite.ops.sizes import axis_of, time_axes
from veles_lite.ops.slicing import sliced
from veles_lite.ops.views import broadcast_to, moveaxis, named, with_shape


class _Formula(Operation):
    """Its reference uses only what arrays and values have in common, and so is its composed definition too."""

    def composed(self, node: Node, *inputs: Any) -> Sequence[Value]:
        outputs = self.compute(node, *inputs)
        return outputs if isinstance(outputs, tuple) else [outputs]


@dataclass(frozen=True)
class Softmax(_Formula):
    """Along the last axis."""

    log: bool

    def compute(self, node: Node, *inputs: Values) -> Values:
        shifted = inputs[0] - inputs[0].max(axis=-1, keepdims=True)
        total = np.exp(shifted).sum(axis=-1, keepdims=True)
        y: Values = shifted - np.log(total) if self.log else np.exp(shifted) / total
        return y

    def gradient(self, node: Node, dy: Value) -> Gradients:
        return [emit(SoftmaxGradient(self.log), [*node.outputs, masked(dy, [dy.ndim - 1])], dy.shape)]


@dataclass(frozen=True)
class SoftmaxGradient(_Formula):
    log: bool

    def compute(self, node: Node, *inputs: Values) -> Values:
        y, dy = inputs
        total = (dy if self.log else y * dy).sum(axis=-1, keepdims=True)
        dx: Values = dy - np.exp(y) * total if self.log else y * (dy - total)
        return dx


@dataclass(frozen=True)
class LayerNorm(Operation):
    """Its second output has three numbers a row: the mean in two terms, and 1 / the standard deviation."""

    epsilon: float

    def compute(self, node: Node, *inputs: Values) -> tuple[Values, Values]:
        x, weights, bias = inputs
        mean, variance = x.mean(-1, float, keepdims=True), x.var(-1, float, keepdims=True)
        centre, scale = mean.astype(x.dtype), 1 / np.sqrt(variance + self.epsilon)
        return (x - mean) * scale * weights + bias, np.concatenate([centre, mean - centre, scale], axis=-1)

    def composed(self, node: Node, *inputs: Value) -> Sequence[Value]:
        x, weights, bias = inputs
        centre = x.mean(-1, keepdims=True)
        rest = (x - centre).mean(-1, keepdims=True)
        deviations = x - centre - rest
        scale = 1 / sqrt((deviations * deviations).mean(-1, keepdims=True) + self.epsilon)
        return deviations * scale * weights + bias, concatenate([centre, rest, scale], axis=-1)

    def gradient(self, node: Node, dy: Value) -> Gradients:
        (x, weights, _), statistics, rows = node.inputs, node.outputs[1], range(dy.ndim - 1)
        standard = (x - statistics[..., :1] - statistics[..., 1:2]) * statistics[..., 2:]
        dx = emit(LayerNormGradient(), [x, statistics, weights, dy], x.shape)
        return dx, reductions.sum(dy * standard, rows), reductions.sum(dy, rows)


@dataclass(frozen=True)
class LayerNormGradient(_Formula):
    def compute(self, node: Node, *inputs: Values) -> Values:
        x, statistics, weights, dy = inputs
        centre, rest, scale = statistics[..., :1], statistics[..., 1:2], statistics[..., 2:]
        standard, scaled = (x - centre - rest) * scale, dy * weights
        along = (scaled * standard).mean(axis=-1, keepdims=True)
        dx: Values = (scaled - scaled.mean(axis=-1, keepdims=True) - standard * along) * scale
        return dx


@dataclass(frozen=True)
class LocalResponse(_Formula):
    """x / bases ** beta, and those bases: k + alpha × the mean square of `size` neighbouring channels."""

    size: int
    alpha: float
    beta: float
    k: float

    @property
    def reach(self) -> tuple[int, int]:
        return self.size // 2, (self.size - 1) // 2

    def means(self, values: Any, reach: tuple[int, int]) -> Any:
        channels = values.shape[-1]
        before, after = (min(cells, channels - 1) for cells in reach)
        widths = [(0, 0)] * (values.ndim - 1) + [(before, after)]
        padded = pad(values, widths) if isinstance(values, Value) else np.pad(values, widths)
        return sum(padded[..., first : first + channels] for first in range(before + 1 + after)) / self.size

    def compute(self, node: Node, *inputs: Values) -> tuple[Values, Values]:
        bases = self.k + self.alpha * self.means(np.square(inputs[0]), self.reach)
        return inputs[0] * bases**-self.beta, bases

    def gradient(self, node: Node, dy: Value) -> Gradients:
        return [emit(LocalResponseGradient(self), [*node.inputs, *node.outputs, dy], dy.shape)]


@dataclass(frozen=True)
class LocalResponseGradient(_Formula):
    norm: LocalResponse

    def compute(self, node: Node, *inputs: Values) -> Values:
        (x, y, bases, dy), norm = inputs, self.norm
        pulls = norm.means(dy * y / bases, norm.reach[::-1])
        dx: Values = dy * bases**-norm.beta - 2 * norm.alpha * norm.beta * x * pulls
        return dx


def softmax(x: Operand, axis: int = -1) -> Value:
    """Probabilities along an axis. Padding gets none."""
    return _softmax(as_float(x), axis, log=False)


def log_softmax(x: Operand, axis: int = -1) -> Value:
    """The logarithm of `softmax`, without its underflow."""
    return _softmax(as_float(x), axis, log=True)


def layer_norm(x: Operand, weights: Operand = 1.0, bias: Operand = 0.0, *, epsilon: float = 1e-5) -> Value:
    """The last axis, standardized to mean 0 and variance 1, and then times `weights`, plus `bias`."""
    x, weights, bias = promote(x, weights, bias, least=FLOAT)
    if axis_of(-1, x.ndim) in time_axes(x.shape):
        deviations = x - reductions.mean(x, -1, keepdims=True)
        return deviations / sqrt(reductions.var(x, -1, keepdims=True) + epsilon) * weights + bias
    inputs = [x, *(broadcast_to(given, x.shape[-1:]) for given in (weights, bias))]
    return Node(LayerNorm(float(epsilon)), inputs, [x.type, ((*x.shape[:-1], 3), x.dtype)]).outputs[0]


def local_response_norm(x: Value, size: int, alpha: float, beta: float, k: float) -> Value:
    refuse_padded(x.shape[-1], "normalize")
    limits.require_values(x.padded_size // x.shape[-1] * size, "a padded input")
    return Node(LocalResponse(size, alpha, beta, k), [x], [x.type, x.type]).outputs[0]


def group_norm(x: Value, groups: int, weights: Operand, bias: Operand, epsilon: float) -> Value:
    """Each sample, standardized in so many groups of neighbouring channels."""

    def group_means(values: Value) -> Value:
        # Over the pixels first, which goes along whole rows of channels.
        means = reductions.mean(values, range(1, x.ndim - 1), keepdims=True)
        means = reductions.mean(means.reshape(*means.shape[:-1], groups, -1), axis=-1)
        return repeat(means, x.shape[-1] // groups, axis=-1)

    deviations = x - group_means(x)
    return deviations * (weights / sqrt(group_means(deviations**2) + epsilon)) + bias


def batch_norm(
    x: Value,
    weights: Value,
    bias: Value,
    epsilon: float,
    all_reduce: AllReduce | None = None,
    counts: Value | None = None,
) -> tuple[Value, Value, Value, Value | int]:
    """Each channel, standardized by the batch's own statistics. Also their mean, their variance, and their count.

    With `all_reduce`, x is one slice of the batch. Where `counts` is false, that slice stands for no samples.
    """
    x, weights, bias = promote(x, weights, bias)
    axes = range(x.ndim - 1)
    entries = reductions.count(x.shape, axes)
    entries = with_shape(entries, ()) if isinstance(entries, Value) else entries
    per_entry = 1 / maximum(entries, 1)
    # Sums are taken around a rough mean, since the squares of values far from zero would swallow their variance.
    sizes = {axis: size for axis, size in enumerate(x.shape[1:-1], 1) if axis not in time_axes(x.shape)}
    few = {axis: slice(size // 4, None, (size + 1) // 2) for axis, size in sizes.items()}
    centre = reductions.mean(sliced(x, few), axes)
    deviations = x - centre
    rest, squares = (reductions.sum(terms, axes) * per_entry for terms in (deviations, deviations * deviations))
    unclipped = squares - rest * rest  # below zero by rounding alone, so the bound has no part in derivatives
    variance = named(maximum(unclipped, 0), "variance", unclipped, rule=lambda dy, y, x: [dy])
    if counts is not None:
        entries = where(counts, entries, 0)
    if all_reduce is not None:
        entries, rest, variance = all_reduced_moments(all_reduce, astype(entries, x.dtype), centre, rest, variance)
        per_entry = 1 / maximum(entries, 1)
    scale = 1 / sqrt(variance + epsilon)
    standard = (deviations - rest) * scale

    def rule(dy: Value, y: Value, *operands: Value) -> Gradients:
        _, weights, _, standard, scale, per_entry, *counts = operands
        of_weights, of_bias = reductions.sum(dy * standard, axes), reductions.sum(dy, axes)
        along, level = (
            (of_weights, of_bias) if all_reduce is None else all_reduced_sums(all_reduce, of_weights, of_bias)
        )
        dx = (dy - (standard * along + level) * per_entry) * (weights * scale)
        return masked(where(counts[0], dx, 0) if counts else dx, axes), of_weights, of_bias

    kept = [standard, scale, per_entry, *([] if counts is None else [counts])]
    y = named(standard * weights + bias, "batch_statistics", x, weights, bias, *kept, rule=rule)
    return y, centre + rest, variance, entries


def running_batch_norm(
    x: Value, weights: Value, bias: Value, epsilon: float, running: Sequence[Value], momentum: float
) -> tuple[Value, Value, Value, list[Value]]:
    """`batch_norm` as ranks share it. In place of the count come the `running` mean and variance, moved on."""
    y, mean, variance, count = batch_norm(x, weights, bias, epsilon, *SHARING.get())
    news = mean, variance * (count / maximum(count - 1, 1))
    # A single value says nothing of a variance.
    moved = [where(count > 1, old + momentum * (new - old), old) for old, new in zip(running, news, strict=False)]
    return y, mean, variance, moved


def _softmax(x: Value, axis: int, *, log: bool) -> Value:
    refuse_across_sequences(x.shape, axis_of(axis, x.ndim), "take a softmax")
    rows = moveaxis(masked(x, [axis_of(axis, x.ndim)], -math.inf), axis, -1)
    return named(moveaxis(emit(Softmax(log), [rows], rows.shape), -1, axis), "softmax", x, axis=axis % x.ndim, log=log)
