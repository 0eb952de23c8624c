"""What a report shows of the trained network: where it errs, and what its first layer looks for."""

from dataclasses import dataclass, field

import numpy as np

from veles_lite.array import Values
from veles_lite.data.dataset import Dataset
from veles_lite.data.samples import as_floats
from veles_lite.models.evaluation import Evaluation
from veles_lite.models.model import Model
from veles_lite.report import pictures
from veles_lite.report.scores import some_of
from veles_lite.units.layers.conv import Conv
from veles_lite.units.layers.fully_connected import FullyConnected
from veles_lite.units.layers.holdings import tensors
from veles_lite.units.layers.layer import Layer

_MOST_SAMPLES, _MOST_SHOWN, _MOST_FILTERS = 5000, 16, 64


@dataclass(frozen=True)
class Example:
    name: str
    pictures: list[str]
    caption: str = ""


@dataclass
class Findings:
    """They come from the validation set, so that looking at them doesn't wear out the test set."""

    evaluation: Evaluation
    classes: list[str]
    title: str = "Worst mistakes"
    examples: list[Example] = field(default_factory=list)


def examine(model: Model, data: Dataset) -> Findings:
    rows, samples = some_of(data.validation, _MOST_SAMPLES)
    (x, y), evaluation = samples, model.evaluate(samples)
    classes = [] if evaluation.confusion is None else model.signature.class_names(len(evaluation.confusion))
    findings = Findings(evaluation, classes, "Worst mistakes" if y is not None else "Reconstructions, worst to best")
    order = np.argsort(-evaluation.losses, kind="stable")
    shown = order[:_MOST_SHOWN] if y is not None else order[np.unique(np.linspace(0, len(order) - 1, 8).astype(int))]
    # Twice over, so that a single sample needs no kernels of its own.
    results = model.predict(samples.take(np.tile(shown, 2)).x)
    if any(isinstance(side, dict) for side in (x, y, results)):
        return findings
    inputs = as_floats(x[shown])
    targets = inputs if y is None else as_floats(y[shown])
    for row, given, result, target in zip(rows[shown], inputs, results, targets, strict=False):
        name = data.names["validation"][row] if "validation" in data.names else f"validation sample {row}"
        if data.preprocessing.table or data.preprocessing.text:
            name = f"line {name}"
        if example := _example(str(name), given, result, target, classes):
            findings.examples.append(example)
    return findings


def first_filters(layers: list[Layer]) -> list[str]:
    layer = next((layer for layer in layers if tensors(layer)), None)
    if not isinstance(layer, Conv | FullyConnected):
        return []
    weights = np.moveaxis(layer.weights.read(), -1, 0)[:_MOST_FILTERS]
    if isinstance(layer, FullyConnected) and layer.workflow and pictures.is_picture(layer.input.shape[1:]):
        weights = weights.reshape(-1, *layer.input.shape[1:])
    if weights.ndim != 4:
        return []
    weights = weights if pictures.is_picture(weights.shape[1:]) else weights.mean(axis=-1, keepdims=True)
    return [pictures.data_address(0.5 + one / (2 * np.abs(one).max() or 1)) for one in weights]


def _example(name: str, given: Values, result: Values, target: Values, classes: list[str]) -> Example | None:
    def drawn(*images: Values) -> list[str]:
        if not pictures.is_picture(images[0].shape):
            return []
        by = np.array([min(0, images[0].min()), 1 if 0.1 < images[0].max() < 1 else images[0].max() or 1])
        return [pictures.data_address(pictures.stretched(image, by)) for image in images]

    if classes and result.shape[-1] == 1:
        result = np.concatenate([1 - result, result], axis=-1)
    if classes and result.size == len(classes):
        truth, guess = round(target.item()), int(result.argmax())
        if truth == guess or truth not in range(len(classes)):
            return None
        return Example(name, drawn(given), f"{classes[truth]}, taken for {classes[guess]} ({result.max():.0%})")
    if classes and result.ndim == 3:
        colours = pictures.class_colours(len(classes))
        truth = np.clip(target.reshape(result.shape[:2]).round().astype(int), 0, len(classes) - 1)
        return Example(name, drawn(given) + drawn(colours[truth], colours[result.argmax(axis=-1)]), "truth, then ours")
    if pictures.is_picture(result.shape) and result.size == target.size:
        pair = drawn(target.reshape(result.shape), result)
        return Example(name, pair if np.array_equal(given, target) else drawn(given) + pair)
    if classes:
        return None
    truth_text, guess_text = (", ".join(f"{value:.4g}" for value in values.ravel()[:6]) for values in (target, result))
    return Example(name, drawn(given), f"{truth_text}, taken for {guess_text}")
