"""The figures of a model on labelled samples."""

import math
from dataclasses import dataclass

import numpy as np

from veles_lite.array import Values
from veles_lite.flow.unit import constructor_arguments
from veles_lite.units.batches.sequences import Sequences
from veles_lite.units.losses.cross_entropy import SoftmaxCrossEntropy
from veles_lite.units.losses.loss import Loss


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

    def figures(self) -> dict[str, float]:
        values = {name: getattr(self, name) for name in ("samples", "loss", "accuracy", "mean_iou", "rmse", "mae")}
        return {name: value for name, value in values.items() if value is not None}


class Scorer:
    """Adds up batch after batch, with a loss of its own on the host."""

    def __init__(self, loss: Loss, deviation: Values | float) -> None:
        self._loss, self._deviation = type(loss)(**constructor_arguments(loss)), deviation
        self._tallies: list[Values] = []
        self._confusion: Values | None = None
        self._errors, self._has_errors, self._by_pixel = np.zeros(2), False, False

    def add(self, outputs: Values | Sequences, targets: Values) -> None:
        loss = self._loss
        loss(outputs, targets, "numpy")
        self._tallies.append(loss.tallies.read())
        scores = np.asarray(outputs)
        self._by_pixel = scores.ndim == 4 and math.prod(scores.shape[1:3]) > 1
        inside = np.ones(len(scores), bool)
        if isinstance(outputs, Sequences):
            inside = np.arange(scores.shape[1]) < outputs.lengths[:, None]
        if isinstance(loss, SoftmaxCrossEntropy):
            truth, guess = targets.reshape(scores.shape[:-1])[inside].astype(int), scores[inside].argmax(axis=-1)
            self._count(truth[truth != loss.ignore], guess[truth != loss.ignore], loss.classes)
        elif not loss.HAS_ACCURACY and scores.size == targets.size:
            self._has_errors = True
            errors = (scores.reshape(targets.shape) - targets)[inside].astype(float) * self._deviation
            self._errors += np.square(errors).sum(), np.abs(errors).sum()
        elif loss.HAS_ACCURACY and scores.shape[-1] == 1:
            self._count(targets.reshape(scores.shape)[inside] > 0.5, scores[inside] > 0, 2)

    def result(self, split: str) -> Evaluation:
        tallies, confusion, iou = np.concatenate(self._tallies), self._confusion, None
        score, (squares, distances) = (
            self._loss.score_of(tallies),
            self._errors / max(1, tallies[:, 1].sum(dtype=float)),
        )
        if confusion is not None and self._by_pixel:
            either = confusion.sum(axis=0) + confusion.sum(axis=1) - confusion.diagonal()
            iou = float((confusion.diagonal()[either > 0] / either[either > 0]).mean())
        rmse, mae = (math.sqrt(squares), float(distances)) if self._has_errors else (None, None)
        losses = tallies[:, 0] / np.maximum(tallies[:, 1], 1e-30)
        return Evaluation(split, len(tallies), score.loss, score.accuracy, iou, rmse, mae, confusion, losses)

    def _count(self, truth: Values, guess: Values, classes: int) -> None:
        # A language model's would outgrow the memory.
        if classes <= 2000:
            self._confusion = np.zeros((classes, classes), int) if self._confusion is None else self._confusion
            np.add.at(self._confusion, (truth.astype(int).ravel(), guess.astype(int).ravel()), 1)
