"""The losses that a decomposition would make slower, or give another gradient."""

from __future__ import annotations

import math

from veles_lite import ops
from veles_lite.ops.graph import Gradients, Value
from veles_lite.ops.pending import channels_last
from veles_lite.torch.operators.elementwise import pointwise, promoted, with_gradient
from veles_lite.torch.operators.requirements import in_range, require
from veles_lite.torch.operators.table import computes

_NONE, _MEAN = 0, 1


def _reduced(losses: Value, reduction: int, total_weight: Value | None = None) -> Value:
    if reduction == _NONE:
        return losses
    total = pointwise(lambda losses: ops.sum(losses, keepdims=True), losses).reshape(())
    return total / (losses.size if total_weight is None else total_weight) if reduction == _MEAN else total


def _classes_last(scores: Value) -> Value:
    return channels_last(scores) if scores.ndim > 2 else scores


def _at_labels(values: Value, labels: Value) -> Value:
    """As a sum, which shares a kernel with the others along the row."""
    return ops.sum(ops.where(ops.arange(values.shape[-1]) == labels[..., None], values, 0), -1)


def _labels(target: Value, rows: Value, weights: Value | None, ignored: int) -> tuple[Value, Value, Value]:
    """The labels, which of them count, and their weights. One that is out of range weighs NaN."""
    target, classes = ops.reshape(target, rows.shape[:-1]), rows.shape[-1]
    counts = target != ignored
    labels = in_range(ops.where(counts, target, 0), classes, "a loss", shows_as_nan=True)
    own = (
        ops.where(labels < classes, 1.0, math.nan) if weights is None else ops.take(ops.stop_gradient(weights), labels)
    )
    return labels, counts, ops.where(counts, ops.astype(own, rows.dtype), 0)


@computes("nll_loss_forward nll_loss2d_forward")
def _likelihood_loss(logs: Value, target: Value, weights: Value | None, reduction: int, ignored: int) -> list[Value]:
    rows = _classes_last(logs)
    labels, counts, own = _labels(target, rows, weights, ignored)
    loss = _reduced(ops.where(counts, -_at_labels(rows, labels) * own, 0), reduction, ops.sum(own))
    return [loss, ops.sum(own) * (reduction != _NONE or logs.ndim == 1)]


computes("nll_loss nll_loss2d nll_loss_nd")(lambda *args: _likelihood_loss(*args)[0])


@computes("cross_entropy_loss")
def _cross_entropy(
    scores: Value, target: Value, weights: Value | None, reduction: int, ignored: int, smoothing: float
) -> Value:
    rows = _classes_last(scores)
    gaps, classes = rows - ops.stop_gradient(ops.max(rows, -1, keepdims=True)), rows.shape[-1]
    log_total = ops.log(ops.sum(ops.exp(gaps), -1))
    surprise = log_total[..., None] - gaps
    surprise = surprise if weights is None else surprise * weights
    if target.dtype.kind == "f":
        shares = _classes_last(target) * (1 - smoothing) + smoothing / classes
        return _reduced(ops.sum(surprise * shares, -1), reduction)
    labels, counts, own = _labels(target, rows, weights, ignored)
    losses = (log_total - _at_labels(gaps, labels)) * own
    if smoothing:
        losses = losses * (1 - smoothing) + ops.sum(surprise, -1) * (smoothing / classes)
    return _reduced(ops.where(counts, losses, 0), reduction, ops.sum(own))


@computes("mse_loss")
def _squared_error(y: Value, target: Value, reduction: int) -> Value:
    return _reduced(pointwise(lambda y, target: ops.square(y - target), *promoted(y, target)), reduction)


@computes("binary_cross_entropy")
def _binary_cross_entropy(chances: Value, target: Value, weights: Value | None, reduction: int) -> Value:
    def rule(dy: Value, _: Value, chances: Value, target: Value) -> Gradients:
        of_chances = dy * (chances - target) / ops.maximum((1 - chances) * chances, 1e-12)
        return of_chances, dy * (ops.log1p(-chances) - ops.log(chances))

    def losses(chances: Value, target: Value) -> Value:
        logs = ops.maximum(ops.log(chances), -100), ops.maximum(ops.log1p(-chances), -100)
        return with_gradient((target - 1) * logs[1] - target * logs[0], rule, chances, target)

    for given in (chances, target):
        require((given >= 0) & (given <= 1), "binary_cross_entropy: a value isn't from 0 to 1")
    y = pointwise(losses, chances, target)
    return _reduced(y if weights is None else y * weights, reduction)
