"""The figures of a model on labelled samples."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from veles_lite.array import Values
from veles_lite.data.known_samples import ORIGINS
from veles_lite.data.parts import as_parts, first_part, from_parts, keys_text
from veles_lite.data.preprocessing import Scaling
from veles_lite.data.signature import Signature
from veles_lite.errors import BadFormatError
from veles_lite.models.queries import LOSS, OUTPUT
from veles_lite.sequences import Sequences
from veles_lite.units.losses.cross_entropy import SoftmaxCrossEntropy
from veles_lite.units.losses.elementwise import BinaryCrossEntropy
from veles_lite.units.losses.loss import Loss
from veles_lite.units.losses.tallies import TALLIES, TallyColumns
from veles_lite.units.training.metrics import Collector, Metrics


@dataclass(frozen=True)
class Evaluation:
    """A figure that has no meaning for the model is None. Errors are in the targets' own units."""

    split: str
    samples: int
    loss: float
    accuracy: float | None
    mean_iou: float | None
    rmse: float | None
    mae: float | None
    confusion: Values | None
    """How often each true class, by row, was taken for each class, by column."""
    losses: Values
    """Each sample's."""
    others: dict[str, float | None] = field(default_factory=dict)
    """By their names in a history: each of several losses, their accuracies, and the metrics."""
    outputs: dict[str, "Evaluation"] = field(default_factory=dict)
    """Of each output that has a loss of its own."""
    apart: dict[str, "Evaluation"] = field(default_factory=dict)
    """If the data is what the model was trained on: those of its "train" and "validation" samples."""

    def figures(self) -> dict[str, float]:
        values = {name: getattr(self, name) for name in ("samples", "loss", "accuracy", "mean_iou", "rmse", "mae")}
        return {name: value for name, value in (values | self.others).items() if value is not None}

    def __repr__(self) -> str:
        figures = ", ".join(f"{name} {value:.4g}" for name, value in self.figures().items() if name != "samples")
        return f"<Evaluation of {self.samples:,} samples{f' ({self.split})' * (self.split != 'all')}: {figures}>"


def scored_apart(split: str, places: Values | None, score: Callable[[str, Values | None], Evaluation]) -> Evaluation:
    """The samples that a model knows least, with the others apart. `places` are their origins, if it knows any.

    `score` takes a name and rows, or None for all.
    """
    if places is None:
        return score(split, None)
    *others, least_known = (score(ORIGINS[place], np.flatnonzero(places == place)) for place in np.unique(places))
    return replace(least_known, apart={own.split: own for own in others})


class Scorer:
    """Adds up batch after batch, on the host."""

    def __init__(self, loss: Loss, signature: Signature, metrics: Metrics | None) -> None:
        self._loss, self._signature, self._collector = loss, signature, Collector(metrics)
        scalings = {key: signature.scaling_of(key) for key in loss.heads()}
        self._heads = {key: _HeadScorer(head, scalings[key]) for key, (head, _) in loss.heads().items()}
        self._added: dict[str, list[Values]] = {}
        self._weights: list[Values] = []

    def add(self, results: Any, targets: Any, weights: Values | None) -> None:
        parts, truths = as_parts(results), as_parts(targets)
        for key in [key for key in parts if key.startswith(LOSS)]:
            self._added.setdefault(key.removeprefix(LOSS), []).append(parts.pop(key))
        outputs = parts[OUTPUT] if OUTPUT in parts else from_parts(parts)
        for key, head in self._heads.items():
            if key and key not in truths and "" not in truths:
                raise BadFormatError(f"y is {keys_text(truths)}, but there is a loss for {key!r}.")
            head.add(outputs[key] if key else outputs, truths[key] if key and key in truths else targets, weights)
        self._weights.append(np.ones(len(first_part(outputs))) if weights is None else weights)
        if self._collector.metrics:
            both = map(self._signature.unscaled, (self._loss.predictions(outputs), targets))
            self._collector.add(len(self._weights), *both, weights, self._loss.ignored_labels())  # type: ignore[call-arg]

    def result(self, split: str) -> Evaluation:
        heads, weights = {key: head.result(split) for key, head in self._heads.items()}, np.concatenate(self._weights)
        added = {name: np.concatenate(batches) for name, batches in self._added.items()}
        layout, tallies = TallyColumns(self._loss.heads(), [*added]), [head.tallies for head in self._heads.values()]
        tallies += [
            np.pad(np.stack([weights * own, weights], 1), [(0, 0), (0, len(TALLIES) - 2)]) for own in added.values()
        ]
        score = layout.score_of(np.hstack(tallies)).with_metrics(self._collector.take())
        terms = zip(layout.factors, [*(head.losses for head in heads.values()), *added.values()], strict=True)
        losses = np.sum([factor * own for factor, own in terms], axis=0)
        plain = heads.get("", Evaluation(split, len(weights), 0, None, None, None, None, None, losses, outputs=heads))
        return replace(plain, loss=score.loss, accuracy=score.accuracy, losses=losses, others=dict(score.others))


class _HeadScorer:
    def __init__(self, loss: Loss, scaling: Scaling | None) -> None:
        self._loss, self._deviation = loss.fresh(), np.array(scaling.deviation) if scaling else 1.0
        self._tallies: list[Values] = []
        self._confusion: Values | None = None
        self._errors, self._by_pixel = np.zeros(3), False

    @property
    def tallies(self) -> Values:
        return np.concatenate(self._tallies)

    def add(self, outputs: Any, targets: Any, weights: Values | None) -> None:
        loss = self._loss
        loss(outputs, targets, "numpy", weights=weights)
        self._tallies.append(loss.tallies.read()[: loss.input.shape[0]])
        if isinstance(outputs, dict) or isinstance(targets, dict):
            return
        scores, targets = np.asarray(outputs), np.asarray(targets)
        self._by_pixel = not isinstance(outputs, Sequences) and scores.ndim == 4 and math.prod(scores.shape[1:3]) > 1
        inside = np.ones(len(scores), bool)
        if isinstance(outputs, Sequences):
            inside = np.arange(scores.shape[1]) < outputs.lengths[:, None]
        if isinstance(loss, SoftmaxCrossEntropy):
            truth, guess = targets.reshape(scores.shape[:-1])[inside].astype(int), scores[inside].argmax(axis=-1)
            self._count(truth[truth != loss.ignore], guess[truth != loss.ignore], loss.classes)
        elif not loss.HAS_ACCURACY and scores.size == targets.size:
            errors = (scores.reshape(targets.shape) - targets).astype(float) * self._deviation
            each = np.broadcast_to(1.0 if weights is None else weights, errors.T.shape).T[inside]
            self._errors += np.sum(each * errors[inside] ** 2), np.sum(each * np.abs(errors[inside])), each.sum()
        elif isinstance(loss, BinaryCrossEntropy) and scores.shape[-1] == 1:
            self._count(targets.reshape(scores.shape)[inside] > 0.5, scores[inside] > 0, 2)

    def result(self, split: str) -> Evaluation:
        tallies, confusion, iou = self.tallies, self._confusion, None
        score, (squares, distances, _) = self._loss.score_of(tallies), self._errors / (self._errors[2] or 1)
        if confusion is not None and self._by_pixel:
            either = confusion.sum(axis=0) + confusion.sum(axis=1) - confusion.diagonal()
            iou = float((confusion.diagonal()[either > 0] / either[either > 0]).mean())
        rmse, mae = (math.sqrt(squares), float(distances)) if self._errors[2] else (None, None)
        losses = tallies[:, 0] / np.maximum(tallies[:, 1], 1e-30)
        return Evaluation(split, len(tallies), score.loss, score.accuracy, iou, rmse, mae, confusion, losses)

    def _count(self, truth: Values, guess: Values, classes: int) -> None:
        # A language model's would outgrow the memory.
        if classes <= 2000:
            self._confusion = np.zeros((classes, classes), int) if self._confusion is None else self._confusion
            np.add.at(self._confusion.reshape(-1), truth.astype(int).ravel() * classes + guess.ravel(), 1)
