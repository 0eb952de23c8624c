"""Several models that answer as one."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from veles_lite.array import Values
from veles_lite.data.parts import as_parts, keys_text
from veles_lite.data.samples import Stored
from veles_lite.data.sources import PathLike
from veles_lite.data.split import Split
from veles_lite.data.tables.dialect import Dialect
from veles_lite.errors import BadFormatError, shape_text
from veles_lite.models.evaluation import Evaluation, scored_apart
from veles_lite.models.model import Model, as_logits
from veles_lite.sequences import Sequences, padded_sequences
from veles_lite.units.training.metrics import Metrics

Batch = tuple[slice, Any]


class Ensemble:
    """Averages its models' predictions. Each reads the inputs with its own preprocessing."""

    def __init__(self, named: Sequence[tuple[str, Model]]) -> None:
        (name, first), *others = named
        self.models = [model for _, model in named]
        self.loss, self.signature, self.classes = first.loss, first.signature, first.classes
        self.table_task = first.table_task
        for model in self.models:  # their batches go side by side
            model.batch_size, model.picks_batch_size = first.batch_size, False
        for other, model in others:
            for what, ours in _purpose(first).items():
                if (theirs := _purpose(model)[what]) != ours:
                    raise BadFormatError(f"The models' {what} differ: {name} has {ours}, but {other} has {theirs}.")

    def predict(self, x: Any, **options: Any) -> Any:
        """As `Model.predict`."""
        self._require_readable(x)
        return _mean([model.predict(x, **options) for model in self.models])

    def evaluate(
        self,
        data: Any,
        *,
        split: str | None = None,
        label: str | None = None,
        metrics: Metrics | None = None,
        **options: Any,
    ) -> Evaluation:
        """As `Model.evaluate`. The loss is the first model's, of the averaged predictions."""
        self._require_readable(data)
        labelled = {model: model.labelled(data, split, label, Dialect(**options)) for model in self.models}

        def score(name: str, rows: Values | None) -> Evaluation:
            parts = [model.parts_of(name, labelled[model][1], rows) for model in self.models]
            scored = ((splits[0], self._outputs(splits)) for splits in zip(*parts, strict=True))
            return self.models[0].score_outputs(name, scored, metrics)

        # A sample is held out only if all of them have held it out.
        each = () if split else (model.origins_of(data, *own) for model, own in labelled.items())
        known = [places for places in each if places is not None]
        return scored_apart(labelled[self.models[0]][0], np.min(known, axis=0) if known else None, score)

    def named_predictions(self, paths: Sequence[PathLike], dialect: Dialect) -> tuple[list[str], Iterator[Values]]:
        names, streams = zip(*(model.named_predictions(paths, dialect) for model in self.models), strict=True)
        return names[0], map(_mean, zip(*streams, strict=True))

    def _outputs(self, splits: Sequence[Split]) -> Iterator[Batch]:
        streams = (model.outputs(split.x) for model, split in zip(self.models, splits, strict=True))
        return (self._joined(batches, splits[0].y) for batches in zip(*streams, strict=True))

    def _joined(self, batches: Sequence[Batch], y: Stored) -> Batch:
        """The outputs from which the first model would have made the average prediction."""
        if isinstance(batches[0][1], dict):
            raise BadFormatError("Averages of several outputs can't be scored. Evaluate each model alone.")
        (rows, like), scaling, loss = batches[0], self.signature.output_scaling, self.models[0].loss_for(y)
        predictions = [model.postprocess(outputs) for model, (_, outputs) in zip(self.models, batches, strict=True)]
        # Only the labels show that an imported model's plain values are scores of classes.
        mean = _mean(predictions if loss is self.loss else [loss.predictions(as_logits(own)) for own in predictions])
        outputs = loss.output_for(scaling.apply(mean) if scaling else mean)
        if outputs is None:
            raise BadFormatError(f"{type(loss).__name__} can't score averaged predictions. Evaluate each model alone.")
        outputs = outputs.reshape(like.shape)
        return rows, padded_sequences(outputs, like.lengths) if isinstance(like, Sequences) else outputs

    def _require_readable(self, data: object) -> None:
        tables = [model.preprocessing.table for model in self.models]
        layouts = {str([(c.name, c.categories, c.width) for c in table.columns]) for table in tables if table}
        if len(layouts) > 1 and not (self.models[0].paths_in(data) or self.models[0].is_a_table(data)):
            raise BadFormatError("The models lay out a table's columns in different ways. Give a file, not an array.")


def _purpose(model: Model) -> dict[str, str]:
    table, classes, ending = model.preprocessing.table, model.classes, model.loss.INCLUDES
    return {
        "outputs": f"probabilities from a {ending.__name__}" if ending else "plain values",
        "classes": ", ".join(map(repr, classes)) if classes else "no names for them",
        "labels": repr(table.label) if table else "none",
    }


def _mean(predictions: Sequence[Any]) -> Any:
    if len(keys := {keys_text(as_parts(one)) for one in predictions}) > 1:
        raise BadFormatError(f"The models' predictions can't be averaged: they are {' and '.join(sorted(keys))}.")
    if all(isinstance(one, list) for one in predictions):
        return [*map(_mean, zip(*predictions, strict=True))]
    if isinstance(predictions[0], dict):
        return {key: _mean([one[key] for one in predictions]) for key in predictions[0]}
    if (
        len(shapes := {"a list" if isinstance(values, list) else shape_text(values.shape) for values in predictions})
        > 1
    ):
        raise BadFormatError(f"The models' predictions can't be averaged: they are {' and '.join(sorted(shapes))}.")
    mean: Values = np.mean(predictions, axis=0)
    return mean
