"""From a table to features and labels. Training decides what each column means, and prediction only applies that."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from veles_lite.array import Values
from veles_lite.data.files.loaded import RawSplit
from veles_lite.data.preprocessing import Column, TableFormat
from veles_lite.data.rows import Rows
from veles_lite.data.samples import Stored
from veles_lite.data.tables import decisions, notation
from veles_lite.data.tables.cells import category_key
from veles_lite.data.tables.decisions import MOST_CATEGORIES, Choices
from veles_lite.data.tables.dialect import Dialect
from veles_lite.data.tables.encoding import Encoder
from veles_lite.data.tables.features import all_features, bare_features
from veles_lite.data.tables.margins import without_margins
from veles_lite.data.tables.opening import is_a_table, open_sheet
from veles_lite.data.tables.sheet import column_key, has_named_columns
from veles_lite.data.tables.survey import Survey
from veles_lite.errors import BadFormatError

MOST_FEATURES = 100_000
_LOG = logging.getLogger("veles_lite.data")


class Table:
    """A file or a frame that has the `expected` columns.

    A model gives the columns that it `knows`. With `every_row`, all of a frame's rows are data, since each is to get
    an answer. Otherwise units, totals and notes are left out, as they always are of a file.
    """

    def __init__(
        self,
        source: Any,
        expected: Sequence[str],
        dialect: Dialect,
        *,
        knows: Sequence[Column] = (),
        every_row: bool = False,
    ) -> None:
        self.sheet, self.dialect = open_sheet(source, expected, dialect.encoding), dialect
        self.name = self.sheet.name
        self.notes: dict[str, str] = {}
        """What `fit` has decided, by column."""
        if not (every_row and self.sheet.line == "row"):
            self.sheet = without_margins(self.sheet, partial(_is_known, knows))
        if not self.count:
            raise BadFormatError(f"{self.name} has a header, but no rows below it.")

    @property
    def count(self) -> int:
        return len(self.sheet)

    @cached_property
    def surveys(self) -> dict[int, Survey]:
        """Of all its rows, by the column's place."""
        sheet = self.sheet
        return {place: Survey(sheet.header[place], partial(sheet.column, place)) for place in sheet.places.values()}

    def survey(self, name: str) -> Survey:
        return self.surveys[self.sheet.only_place(name)]

    def fit(self, label: str | None, choices: Choices) -> TableFormat:
        """Decide what each column is. What fills a missing number is left for when the train set is known."""
        if label is None:
            raise BadFormatError(f"{self.name} needs a `label`, one of: {', '.join(filter(None, self.sheet.header))}.")
        target, columns = self.survey(label), []
        named = ((kind, getattr(choices, kind)) for kind in ("texts", "dates", "numeric", "categorical", "ignore"))
        forced = {self.surveys[self.sheet.place(name)]: kind for kind, names in named for name in names}  # last wins
        for place, name in enumerate(self.sheet.header[: max(self.surveys)]):
            if not name:
                _LOG.warning("%s: column %d has no name, and is left out.", self.name, place + 1)
        for survey in (survey for survey in self.surveys.values() if survey is not target):
            if forced.get(survey) == "ignore":
                self.notes[survey.name] = "left out, as asked"
                continue
            how = self.survey(survey.name), forced.get(survey), choices.automatic, self.dialect.day_first
            if isinstance(column := decisions.decide(self.sheet, *how), Column):
                columns.append(column)
                self.notes[survey.name] = decisions.description(column, survey)
                continue
            self.notes[survey.name] = f"left out: {column}"
            if not choices.automatic:
                _LOG.warning("%s: column %r is left out: %s.", self.name, survey.name, column)
        if not 0 < (features := sum(column.width for column in columns)) <= MOST_FEATURES:
            why = "".join(f" {name!r} is {note}." for name, note in [*self.notes.items()][:5] if not columns)
            raise BadFormatError(
                f"{self.name} gives {features:,} features besides {target.name!r}. "
                f"It needs 1 to {MOST_FEATURES:,}.{why}"
            )
        return TableFormat(columns, target.name, self.dialect.missing or "error", label_unit=target.unit)

    def with_notation(self, form: TableFormat, *, regression: bool) -> TableFormat:
        """With the decimal sign that its numbers show, and where they have thousands."""
        label = [Column(form.label, unit=form.label_unit)] if regression else []
        decimal = self.decimal_sign([*(column for column in form.columns if column.is_a_number), *label])
        columns = [
            replace(column, thousands=True) if decimal == "." and self._has_thousands(column) else column
            for column in form.columns
        ]
        return replace(form, columns=columns, decimal=decimal)

    def decimal_sign(self, columns: Sequence[Column], usual: str = ".") -> str:
        return self.dialect.decimal or notation.decimal_sign(self.sheet, columns, usual)

    def skip_unlabelled(self, label: str, is_a_number: bool) -> int:
        """From now on, it passes over rows without a label. Gives their count."""
        cells = self.sheet.cells(label)
        blank = cells.blank if is_a_number else cells.each(lambda cell: not category_key(cell), bool)
        if blank.all():
            raise BadFormatError(f"{self.name}: the label {label!r} is empty in every row.")
        if blank.any():
            self.sheet = self.sheet.take(np.flatnonzero(~blank))
        return int(blank.sum())

    def classes(self, label: str) -> list[str]:
        survey = self.survey(label)
        if (count := len(survey.counts)) > MOST_CATEGORIES or (count > 20 and 3 * count > self.count):
            advice = " To predict a number, use regress_table, or regression=True." if survey.is_numeric else ""
            raise BadFormatError(
                f"{self.name}: the label {survey.name!r} has too many different values to be classes, "
                f"{count:,} or more in {self.count:,} rows.{advice}"
            )
        if len(names := survey.categories()) < 2:
            raise BadFormatError(f"{self.name}: the label {survey.name!r} needs at least two classes, not {names}.")
        return names

    def encode(self, form: TableFormat, classes: Sequence[str] | None) -> RawSplit:
        """For training, where missing numbers stay NaN. Without `classes`, the label is a number."""
        self._encoder = Encoder(self.sheet, form.decimal, form.missing == "fill")
        y = self._encoder.values(self._label(form, classes), is_label=True)
        x = all_features(self._encoder, form, dict(enumerate(form.columns)), np.float64, None, fill=False)
        return RawSplit(Rows(x, dtype=np.float32), y, self.sheet.lines)

    def encode_for_a_model(
        self, form: TableFormat, classes: Sequence[str] | None, dtype: DTypeLike, *, labelled: bool
    ) -> RawSplit:
        """Each row gets the features that it would get alone."""
        x, y, places = None, None, [*range(len(form.columns))]
        if self.dialect.decimal != "," and (bare := bare_features(self.sheet, form, dtype)):
            x, places = bare
        columns = {place: self._as_told(form.columns[place]) for place in places}
        label = [self._label(form, classes)] if labelled else []
        if x is None or columns or label:
            numbers = [column for column in (*columns.values(), *label) if column.is_a_number]
            if self.sheet.line == "line" and not all(self._is_plain(column) for column in numbers):
                numbers = [column for column in (*form.columns, *label) if column.is_a_number]  # all are clues
            decimal = self.dialect.decimal or notation.decimal_sign_for_a_model(self.sheet, numbers, form.decimal)
            self._encoder = Encoder(self.sheet, decimal, (self.dialect.missing or form.missing) == "fill")
            y = self._encoder.values(*label, is_label=True) if label else None
            x = all_features(self._encoder, form, columns, dtype, x, fill=True)
            self.warn_of_gaps()
        return RawSplit(Rows(x) if isinstance(x, np.memmap) else x, y, self.sheet.lines)

    def warn_of_gaps(self) -> None:
        """Those that the last encoding met."""
        for counts, what in ((self._encoder.gaps, "filled in"), (self._encoder.unseen, "no known category")):
            for name, count in counts.items():
                if count:
                    _LOG.warning(
                        "%s: %d of the %d cells of column %r are %s.", self.name, count, self.count, name, what
                    )

    def values(self, column: Column) -> Values:
        """Of a column that may have no gaps, as `Encoder.values` gives them."""
        decimal = self.decimal_sign([column] if column.is_a_number else [])
        return Encoder(self.sheet, decimal, lenient=False).values(column, is_label=True)

    def texts(self, column: str, label: Column | None) -> tuple[list[str], Values | None, Values]:
        """Each row's text, its class and its line."""
        texts = [cell.replace("\r\n", "\n").strip() for cell in self.sheet.cells(column).texts()]
        lines, labels = self.sheet.lines, None if label is None else self.values(label)
        if "" in texts and self.dialect.missing != "fill":
            where = f"{self.sheet.at(lines[texts.index('')])}, column {column!r}"
            raise BadFormatError(f"{where}: the cell is empty. Fix it, or set `missing` to fill.")
        return texts, labels, lines

    def _label(self, form: TableFormat, classes: Sequence[str] | None) -> Column:
        if classes is None and not self.survey(form.label).is_numeric:
            raise BadFormatError(
                f"{self.name}: the label {form.label!r} holds no numbers. For classes, use classify_table, or "
                "regression=False."
            )
        return Column(form.label, None if classes is None else list(classes), unit=form.label_unit)

    def _is_plain(self, column: Column) -> bool:
        """Whether it holds only bare numbers without commas."""
        plain = self.sheet.cells(column.name).plain
        return plain is not None and plain.decimal != ","

    def _has_thousands(self, column: Column) -> bool:
        cells = self.sheet.cells(column.name)
        if not column.is_a_number or self._is_plain(column):
            return False
        return "," in cells.text(int(np.nan_to_num(np.abs(cells.own_numbers)).argmax()))

    def _as_told(self, column: Column) -> Column:
        if column.kind != "date":
            return column
        if self.dialect.day_first is None:
            notation.require_the_models_order(self.sheet, column)
            return column
        return replace(column, day_first=self.dialect.day_first)


def table_for(form: TableFormat, source: Any, dialect: Dialect) -> Table:
    """The rows that a model is to answer."""
    if isinstance(source, Table):
        return source
    return Table(source, form.names, dialect, knows=form.columns, every_row=True)


def features_of(x: Any, form: TableFormat, dialect: Dialect, dtype: DTypeLike) -> Stored | None:
    """None unless x is a table: in memory, in a file, or opened already."""
    if not isinstance(x, Table):
        path = Path(x).expanduser() if isinstance(x, str | os.PathLike) else None
        if not (has_named_columns(x) if path is None else path.exists() and is_a_table(path)):
            return None
    features: Stored = table_for(form, x, dialect).encode_for_a_model(form, None, dtype, labelled=False).x
    return features


def _is_known(columns: Sequence[Column], name: str, cell: str) -> bool:
    key, worded = category_key(cell), (column for column in columns if column.categories or column.words)
    return any(key in column.places and column_key(column.name) == column_key(name) for column in worded)
