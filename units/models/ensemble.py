"""Several models that answer as one."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from veles_lite.array import Values
from veles_lite.errors import BadFormatError, shape_text
from veles_lite.units.batches.sequences import Sequences
from veles_lite.units.data.files.tables import Dialect
from veles_lite.units.data.sources import Source
from veles_lite.units.models.evaluation import Evaluation
from veles_lite.units.models.model import Model


class Ensemble:
    """Averages its models' predictions. Each reads the inputs with its own preprocessing."""

    def __init__(self, named: Sequence[tuple[str, Model]]) -> None:
        (name, first), *others = named
        self.models = [model for _, model in named]
        self.loss, self.signature, self.classes = first.loss, first.signature, first.classes
        for other, model in others:
            model.batch_size = first.batch_size
            for what, ours in _purpose(first).items():
                if (theirs := _purpose(model)[what]) != ours:
                    raise BadFormatError(f"The models' {what} differ: {name} has {ours}, but {other} has {theirs}.")

    def predict(self, x: Any, **options: Any) -> Values:
        """As `Model.predict`."""
        return _mean([model.predict(x, **options) for model in self.models])

    def evaluate(self, data: Any, *, split: str | None = None, label: str | None = None, **options: Any) -> Evaluation:
        """As `Model.evaluate`. The loss is the first model's, of the averaged predictions."""
        names, inputs, targets = zip(
            *(model._labelled(data, split, label, Dialect(**options)) for model in self.models), strict=True
        )
        streams = (model._outputs(x) for model, x in zip(self.models, inputs, strict=True))
        return self.models[0]._scored(names[0], targets[0], map(self._joined, zip(*streams, strict=True)))

    def _named_predictions(self, paths: Sequence[Source], dialect: Dialect) -> tuple[list[str], Iterator[Values]]:
        names, streams = zip(*(model._named_predictions(paths, dialect) for model in self.models), strict=True)
        return names[0], map(_mean, zip(*streams, strict=True))

    def _joined(self, batches: Sequence[tuple[slice, Values | Sequences]]) -> tuple[slice, Values | Sequences]:
        """The outputs from which the first model would have made the average prediction."""
        mean = _mean([model._meaning(outputs) for model, (_, outputs) in zip(self.models, batches, strict=True)])
        (rows, like), scaling = batches[0], self.signature.output_scaling
        outputs = self.loss._output_for(scaling.apply(mean) if scaling else mean).reshape(like.shape)
        return rows, Sequences(outputs, like.lengths) if isinstance(like, Sequences) else outputs


def _purpose(model: Model) -> dict[str, str]:
    table, classes, ending = model.preprocessing.table, model.classes, model.loss.INCLUDES
    return {
        "outputs": f"probabilities from a {ending.__name__}" if ending else "plain values",
        "classes": ", ".join(map(repr, classes)) if classes else "no names for them",
        "labels": repr(table.label) if table and not classes else "none",
    }


def _mean(predictions: Sequence[Values]) -> Values:
    if len(shapes := {shape_text(values.shape) for values in predictions}) > 1:
        raise BadFormatError(f"The models' predictions can't be averaged: they are {' and '.join(sorted(shapes))}.")
    mean: Values = np.mean(predictions, axis=0)
    return mean
