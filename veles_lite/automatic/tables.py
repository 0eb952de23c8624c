"""The jobs for tables: a class, a number, or a text's class."""

from collections.abc import Sequence
from dataclasses import replace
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
from veles_lite.units import Dataset

_MOST_NUMBERED_CLASSES, _WORDS_OF_PROSE = 10, 4
_FEW_FOLDS, _MOST_ROWS_FOR_FOLDS, _MOST_VALUES_FOR_FOLDS = 5, 50_000, 2**24
_MANY_FOLDS, _MOST_ROWS_FOR_MANY_FOLDS = 8, 10_000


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


def table_dataset(
    table: Table, label: str, settings: Settings, *, regression: bool, classes: Sequence[str] = ()
) -> Dataset:
    """`classes` name those of a label that holds their numbers."""
    with noting_warnings() as warnings:
        cut = cutter(settings.validation, settings.test, seed=0)
        loaded = from_table(table, label, choices_of(settings), cut, regression, True, settings.time, settings.group)
        return dataset_of(table.name, replace(loaded, classes=classes or loaded.classes), False, warnings)


def folds_for(data: Dataset, settings: Settings) -> int:
    """Only a large table can spare a validation set."""
    if settings.folds is not None or settings.time:
        return 1 if settings.folds is None else settings.folds
    rows = data.train.samples + data.validation.samples
    units = len({*data.groups["train"], *data.groups["validation"]}) if data.groups else rows // 4
    if rows > _MOST_ROWS_FOR_FOLDS or rows * data.train.x.shape[1] > _MOST_VALUES_FOR_FOLDS or units < _FEW_FOLDS:
        return 1
    return min(units, _MANY_FOLDS) if rows <= _MOST_ROWS_FOR_MANY_FOLDS else _FEW_FOLDS
