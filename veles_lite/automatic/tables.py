"""The jobs for tables: a class, a number, or a text's class."""

import math
from typing import Any

import numpy as np

from veles_lite.automatic.settings import Job, Settings
from veles_lite.data.noting import noting_warnings
from veles_lite.data.sources import cutter, dataset_of
from veles_lite.data.tables import sheet
from veles_lite.data.tables.decisions import Choices
from veles_lite.data.tables.dialect import Dialect
from veles_lite.data.tables.loading import from_table
from veles_lite.data.tables.table import Table
from veles_lite.errors import BadFormatError
from veles_lite.units import AdamW, Cosine, Dataset, MeanSquaredError, SoftmaxCrossEntropy, Training, Warmup
from veles_lite.units.layers.tabular import BatchEnsemble, TableEmbedding

_MOST_NUMBERED_CLASSES, _WORDS_OF_PROSE = 10, 4
_ROWS_FOR_FOLDS, _FOLDS = 5000, 5
_MOST_PERIODIC = 400
# The defaults below were chosen on the development tables of benchmarks/tables.py.
_SAMPLES_IN_ALL, _STEPS_AN_EPOCH = 800_000, 24


def open_table(data: Any, label: str | None, settings: Settings) -> Table:
    dialect = Dialect("fill", settings.decimal, settings.encoding, settings.day_first)
    return Table(data, [label] if label else [], dialect)


def choices_of(settings: Settings) -> Choices:
    return Choices(settings.ignore, settings.categorical, settings.numeric, settings.dates, settings.texts, True)


def job_for(table: Table, label: str, settings: Settings) -> tuple[Job, str]:
    """Picks classification or regression, and says why."""
    survey = table.survey(label)
    values = survey.categories()
    if survey.is_dated:
        raise BadFormatError(f"{table.name}: the label {label!r} holds dates. Predict a duration in days instead.")
    if not survey.is_numeric or sheet.column_key(label) in map(sheet.column_key, settings.categorical):
        return "class", "its label holds names"
    few = len(values) <= 2 or (len(values) <= _MOST_NUMBERED_CLASSES and all(v.lstrip("-").isdecimal() for v in values))
    return ("class", f"its label has only {len(values)} values") if few else ("number", "its label holds many numbers")


def prose_column(table: Table, label: str, settings: Settings) -> str | None:
    """If all that it has to learn from is one column of sentences."""
    columns = table.fit(label, choices_of(settings)).columns
    if len(columns) > 1 or columns[0].kind != "text":
        return None
    cells = table.survey(columns[0].name).spellings
    return columns[0].name if np.mean([len(cell.split()) for cell in cells]) >= _WORDS_OF_PROSE else None


def table_dataset(table: Table, label: str, settings: Settings, *, regression: bool) -> Dataset:
    with noting_warnings() as warnings:
        cut = cutter(settings.validation, settings.test, seed=0)
        loaded = from_table(table, label, choices_of(settings), cut, regression, True, settings.time, settings.group)
        return dataset_of(table.name, loaded, False, warnings)


def folds_for(data: Dataset, settings: Settings) -> int:
    """A small table can't spare a validation set, and trains so fast that each row can take its turn."""
    if settings.folds is not None or settings.time:
        return 1 if settings.folds is None else settings.folds
    rows = data.train.samples + data.validation.samples
    units = len({*data.groups["train"], *data.groups["validation"]}) if data.groups else rows // 4
    return _FOLDS if rows <= _ROWS_FOR_FOLDS and units >= _FOLDS else 1


def table_training(data: Dataset, settings: Settings, folds: int) -> Training:
    form, rows = data.preprocessing.table, data.train.samples
    assert form is not None
    placed = [*zip(form.columns, form.starts, strict=False)]
    numbers = [start + place for column, start in placed for place in range(column.numbers)]
    embedded = {start: 1 + len(column.categories or ()) for column, start in placed if column.kind == "embedded"}
    width = min(8, _MOST_PERIODIC // max(1, len(numbers)))
    batch_size = int(np.clip(2 ** round(math.log2(rows / _STEPS_AN_EPOCH)), 16, 256))
    weights = data.class_weights() if settings.balance else None
    return Training(
        data,
        [
            TableEmbedding(numbers, [*embedded], [*embedded.values()], width=width).tune(weight_decay=0),
            BatchEnsemble(len(data.classes) if data.classes else 1, logits=data.classes is not None),
        ],
        SoftmaxCrossEntropy(class_weights=weights) if data.classes else MeanSquaredError(),
        AdamW(Warmup(Cosine(2e-2)), weight_decay=0.1, betas=(0.9, 0.95)),
        epochs=settings.epochs or int(np.clip(_SAMPLES_IN_ALL // (rows * folds), 10, 60)),
        batch_size=batch_size,
        monitor="validation_loss",
        ema=1 - 1 / (2 * math.ceil(rows / batch_size)),  # over about two epochs
        patience=12,
    )
