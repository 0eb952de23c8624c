"""A model's headline scores, each with its sample count and a trivial baseline."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from veles_lite.array import Values
from veles_lite.data.dataset import Dataset
from veles_lite.data.samples import as_floats
from veles_lite.data.split import Split
from veles_lite.models.evaluation import Evaluation

if TYPE_CHECKING:
    from veles_lite.models.model import Model
    from veles_lite.units.training.training import Training

MOST_SAMPLES, _MOST_VALUES = 20_000, 2**24
_MOST_SIZES = 16
"""Each size of image compiles a program. With more, their crops are scored."""
_Z = 1.96


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    samples: int
    baselines: dict[str, float]
    independent: bool = True
    """Whether each sample is one trial, which pixels and steps are not."""
    which: str = ""
    """What the samples are, if the name doesn't tell."""

    @property
    def text(self) -> str:
        return self._shown(self.value)

    @property
    def remark(self) -> str:
        remarks = [f"of {self.samples:,} samples"]
        if self.name.endswith("accuracy") and self.independent:
            remarks[0] += " (95% interval {:.1%} to {:.1%})".format(*wilson_interval(self.value, self.samples))
        if self.which:
            remarks[0] += f", {self.which}"
        return "; ".join(remarks + [f"{name}: {self._shown(value)}" for name, value in self.baselines.items()])

    def _shown(self, value: float) -> str:
        return f"{value:.2%}" if self.name.endswith("accuracy") else f"{value:,.0f}" if value >= 1e4 else f"{value:.4g}"


def wilson_interval(share: float, count: int) -> tuple[float, float]:
    centre, scale = share + _Z**2 / (2 * count), 1 + _Z**2 / count
    reach = _Z * math.sqrt(share * (1 - share) / count + _Z**2 / (4 * count**2))
    return (centre - reach) / scale, (centre + reach) / scale


def some_of(split: Split, most: int) -> tuple[Values, Split]:
    """Even steps through it, and their rows."""
    rows = np.unique(np.linspace(0, split.samples - 1, min(split.samples, most)).astype(int))
    return rows, split.take(rows) if split.source else split.subset(rows)


def scored_figures(training: Training, splits: Sequence[str]) -> list[Figure]:
    data, figures = training.data, []
    for name in (name for name in splits if name in data.splits):
        samples = some_of(data.splits[name], MOST_SAMPLES)[1]
        whole = data.whole_images.get(name)
        scored = whole if whole and len(whole.sizes()) <= _MOST_SIZES else samples
        figures += figures_of(name, training.evaluate(scored, metrics=None), samples, data)
    return figures


def figures_of_outputs(split: str, model: Model, data: Dataset, samples: Split, outputs: Values) -> list[Figure]:
    """As if the model had given these outputs."""
    result = model.score_outputs(split, [(samples, [(slice(None), outputs)])], None)
    return figures_of(split, result, samples, data)


def figures_of(split: str, result: Evaluation, samples: Split, data: Dataset) -> list[Figure]:
    figures, count = [], result.samples
    if result.accuracy is not None:
        truths = None if result.confusion is None else result.confusion.sum(axis=1)
        baselines = {} if truths is None else {"the commonest class": float(truths.max() / max(1, truths.sum()))}
        independent = truths is not None and truths.sum() == count
        figures.append(Figure(f"{split} accuracy", result.accuracy, count, baselines, bool(independent)))
        if result.mean_iou is not None and truths is not None:
            constant = {"the commonest class": baselines["the commonest class"] / int(np.count_nonzero(truths))}
            figures.append(Figure(f"{split} mean IoU", result.mean_iou, count, constant))
    if result.rmse is not None:
        figures.append(Figure(f"{split} RMSE", result.rmse, count, _trivial_errors(samples, data)))
    return figures


def _trivial_errors(samples: Split, data: Dataset) -> dict[str, float]:
    side = 0 if samples.y is None else 1
    if isinstance(y := samples[side], dict) or hasattr(samples.x, "lengths") or math.prod(y.shape) > _MOST_VALUES:
        return {}
    truth, trained = as_floats(y), some_of(data.train, max(1, _MOST_VALUES // math.prod(y.shape[1:])))[1]
    guesses = {name: guess(np.asarray(samples.x)) for name, guess in data.baselines.items()}
    guesses = guesses or {"train's mean": as_floats(trained[side]).mean(axis=0, dtype=float)}
    return {name: float(np.sqrt(np.mean((truth - guess) ** 2))) for name, guess in guesses.items()}
