"""Figures that are computed on the host, from the predictions of a whole pass. They follow scikit-learn."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from veles_lite.array import Values
from veles_lite.data.parts import as_parts, keys_text
from veles_lite.errors import BadFormatError, suggest
from veles_lite.sequences import Sequences

Metric: TypeAlias = str | Callable[[Values, Values], float]
Metrics: TypeAlias = Metric | Sequence[Metric] | Mapping[str, Metric | Sequence[Metric]]
_FROM_COUNTS: dict[str, Callable[[Values, Values, Values], tuple[Values, Values]]] = {
    "precision": lambda correct, true, predicted: (correct, predicted),
    "recall": lambda correct, true, predicted: (correct, true),
    "f1": lambda correct, true, predicted: (2 * correct, true + predicted),
    "iou": lambda correct, true, predicted: (correct, true + predicted - correct),
}
_NAMES = ("accuracy", *_FROM_COUNTS, "roc_auc", "r2", "top_5")
_TOP = re.compile(r"top_([1-9]\d*)")


def by_output(metrics: Metrics | None) -> dict[str, dict[str, Metric]]:
    """For each output, its metrics under the names that a history gives them."""
    found: dict[str, dict[str, Metric]] = {}
    for key, listed in as_parts(metrics or []).items():
        for metric in [listed] if isinstance(listed, str) or callable(listed) else listed:
            if not callable(metric) and metric not in _NAMES and not _TOP.fullmatch(str(metric)):
                raise BadFormatError(
                    f"There is no metric {metric!r}.{suggest(str(metric), _NAMES)} Choose from {', '.join(_NAMES)}, "
                    "or give a function of targets and predictions."
                )
            name = metric if isinstance(metric, str) else getattr(metric, "__name__", "<")
            if not name.isidentifier() or name == "loss" or f"{key}_{name}".lstrip("_") in found.get(key, ()):
                raise BadFormatError(f"The metric {name!r} needs a name of its own. Define it with def.")
            found.setdefault(key, {})[f"{key}_{name}" if key else name] = metric
    return found


class Collector:
    """Keeps what the metrics need of each batch."""

    def __init__(self, metrics: Metrics | None) -> None:
        self.metrics = by_output(metrics)
        self.batches: list[tuple[int, dict[str, tuple[Values, ...]]]] = []

    def add(
        self, start: int, predictions: Any, targets: Any, weights: Values | None, ignored: Mapping[str, Any]
    ) -> None:
        """`start` orders the batches, and `ignored` has each output's label that counts for nothing."""
        outputs, truths, kept = as_parts(predictions), as_parts(targets), {}
        for key, metrics in self.metrics.items():
            if key not in outputs or (key not in truths and "" not in truths):
                raise BadFormatError(
                    f"The output is {keys_text(outputs)} and the target is {keys_text(truths)}, so metrics= must be "
                    f"{'a list' if '' in outputs else 'a dict with those keys'}."
                )
            given = outputs[key], np.asarray(truths.get(key, truths.get(""))), weights, ignored.get(key)
            kept[key] = _rows(*given, whole=any(map(callable, metrics.values())), labels_only=_counts(metrics))
        self.batches.append((start, kept))

    def take(self) -> dict[str, float | None]:
        batches, self.batches = [kept for _, kept in sorted(self.batches, key=lambda batch: batch[0])], []
        figures: dict[str, float | None] = {}
        for key, metrics in self.metrics.items():
            columns = [np.concatenate(column) for column in zip(*(batch[key] for batch in batches), strict=True)]
            figures |= {name: _computed(metric, *columns) for name, metric in metrics.items()}
        return figures


def _counts(metrics: Mapping[str, Metric]) -> bool:
    return all(metric == "accuracy" or metric in _FROM_COUNTS for metric in metrics.values())


def _rows(
    predictions: Values | Sequences,
    truth: Values,
    weights: Values | None,
    ignore: int | None,
    *,
    whole: bool,
    labels_only: bool,
) -> tuple[Values, ...]:
    """Targets, predictions and weights with a row for each sample, step or pixel. Then the first two as they are."""
    guess = np.asarray(predictions)
    guess = guess[..., None] if guess.ndim == 1 + isinstance(predictions, Sequences) else guess
    places, columns = guess.shape[:-1], guess.shape[-1]
    if truth.size not in (guess.size, guess.size // columns):
        raise BadFormatError(f"Metrics can't compare targets of {truth.shape} with predictions of {guess.shape}.")
    inside, as_given = np.ones(places, bool), (truth, np.asarray(predictions))
    if isinstance(predictions, Sequences):
        if truth.shape[:2] != places[:2]:
            raise BadFormatError(f"Metrics need a target for each step of {guess.shape}, unlike {truth.shape}.")
        steps = np.arange(places[1]) < predictions.lengths[:, None]
        inside[~steps] = False
        as_given = as_given[0][steps], as_given[1][steps]
    labels = truth.reshape(*places, -1)
    inside &= labels[..., 0] != ignore
    each = np.broadcast_to(np.reshape(1.0 if weights is None else weights, (-1, *[1] * (len(places) - 1))), places)
    rows = guess[inside]
    if labels_only and columns > max(2, labels.shape[-1]):  # a segmentation's probabilities would fill the memory
        rows = rows.argmax(axis=-1).astype(np.int32)
    as_given = as_given if whole else (truth[:0], guess[:0])
    return labels[inside], rows, each[inside].astype(np.float32), *as_given


def _computed(metric: Metric, truth: Values, guess: Values, weights: Values, *as_given: Values) -> float | None:
    weights = weights.astype(float)
    if callable(metric):
        value = float(metric(*as_given))
    elif metric == "r2":
        value = _r2(truth.astype(float), guess, weights)
    elif (truth != np.floor(truth)).any() or truth.min(initial=0) < 0:
        raise BadFormatError(f"{metric} needs targets that are class numbers, or 0 and 1.")
    elif metric == "roc_auc":
        value = _roc_auc(truth, guess, weights)
    elif top := _TOP.fullmatch(metric):
        if truth.shape[1] > 1 or guess.shape[1] < 2:
            raise BadFormatError(f"{metric} needs a label for each sample, and a prediction for each class.")
        best = np.argsort(guess, axis=1, kind="stable")[:, -int(top[1]) :]
        value = weights @ (best == truth).any(axis=1) / (weights.sum() or np.nan)
    else:
        value = _from_labels(metric, truth.astype(int), guess, weights)
    return float(value) if np.isfinite(value) else None


def _from_labels(metric: str, truth: Values, guess: Values, weights: Values) -> float:
    """Of two classes the second counts. Of more, or of several yes-or-no answers, it is the plain mean."""
    if guess.ndim == 2 and guess.shape == truth.shape:
        yes = guess > 0.5
        hits, counts = (yes == truth).mean(axis=1), [weights @ part for part in (yes * truth, truth, yes)]
    else:
        labels, truth = guess if guess.ndim == 1 else guess.argmax(axis=1), truth[:, 0]
        hits, classes = labels == truth, 1 + max(labels.max(initial=1), truth.max(initial=1))
        pairs = (truth, weights * hits), (truth, weights), (labels, weights)
        counts = [np.bincount(numbers, amounts, classes) for numbers, amounts in pairs]
        counted = [1] if guess.shape[1:] == (2,) else np.union1d(truth, labels)
        counts = [part[counted] for part in counts]
    if metric == "accuracy":
        return float(weights @ hits / (weights.sum() or np.nan))
    above, below = _FROM_COUNTS[metric](*counts)
    return float(np.mean(above / np.where(below > 0, below, 1)))


def _roc_auc(truth: Values, scores: Values, weights: Values) -> float:
    """Each class against the rest. One that has no sample, or every one, is left out."""
    yes = truth > 0 if truth.shape == scores.shape else truth == np.arange(scores.shape[1])
    areas = []
    for column in [1] if (truth.shape[1], scores.shape[1]) == (1, 2) else range(scores.shape[1]):
        levels = np.unique(scores[:, column], return_inverse=True)[1]
        positive, negative = (np.bincount(levels, weights * side) for side in (yes[:, column], ~yes[:, column]))
        if pairs := positive.sum() * negative.sum():
            areas.append(positive @ (np.cumsum(negative) - negative / 2) / pairs)
    return float(np.mean(areas)) if areas else np.nan


def _r2(truth: Values, guess: Values, weights: Values) -> float:
    if truth.shape != guess.shape:
        raise BadFormatError("r2 needs a prediction for each target value.")
    errors = weights @ (truth - guess) ** 2
    spread = weights @ (truth - weights @ truth / (weights.sum() or np.nan)) ** 2
    return float(np.mean(np.where(spread > 0, 1 - errors / np.where(spread > 0, spread, 1), errors == 0)))
