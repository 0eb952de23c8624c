"""From a table to features and labels, in two passes: one to survey the columns, and one to encode them."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from veles_lite import settings
from veles_lite.array import Values
from veles_lite.data.files.loaded import RawSplit
from veles_lite.data.files.spool import spooled, with_progress
from veles_lite.data.preprocessing import Column, TableFormat
from veles_lite.data.rows import Rows, chunks
from veles_lite.data.tables import decisions
from veles_lite.data.tables.cells import category_key, is_blank
from veles_lite.data.tables.decisions import MOST_CATEGORIES, Choices
from veles_lite.data.tables.encoding import Encoder
from veles_lite.data.tables.sheet import Block, open_sheet
from veles_lite.data.tables.survey import Survey, decimal_sign
from veles_lite.errors import BadFormatError

MOST_FEATURES = 100_000
_TOTALS = ("total", "totals", "sum", "grand total", "average", "mean")
_LOG = logging.getLogger("veles_lite.data")


@dataclass(frozen=True)
class Dialect:
    """How a table is written, where that can't be seen."""

    missing: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    day_first: bool | None = None

    def __post_init__(self) -> None:
        settings.choice("missing", self.missing or "error", ("error", "fill"))
        settings.choice("decimal", self.decimal or ".", (".", ","))


class Table:
    """A file or a frame that has the `expected` columns. With `only_those`, nothing in the others matters."""

    def __init__(self, source: Any, expected: Sequence[str], dialect: Dialect, *, only_those: bool = False) -> None:
        self.sheet, self.count, self.dialect = open_sheet(source, expected, dialect.encoding), 0, dialect
        sheet, self.name = self.sheet, self.sheet.name
        places = map(sheet.place, expected) if only_those else sheet.places.values()
        self.surveys = {place: Survey(sheet.header[place]) for place in places}
        self.notes: dict[str, str] = {}
        """What `fit` has decided, by column."""
        self._skips: tuple[int, frozenset[str]] | None = None
        for lines, columns in sheet.blocks():
            self.count += len(lines)
            for place, survey in self.surveys.items():
                survey.add(lines, columns[place], sheet.delimiter, sheet.line)
        if not self.count:
            raise BadFormatError(f"{self.name} has a header, but no rows below it.")
        self._refuse_totals(lines[-1], columns)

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
            if isinstance(column := decisions.decide(self.name, *how), Column):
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

    def skip_unlabelled(self, label: str, is_a_number: bool) -> int:
        """From now on, it passes over rows without a label. Gives their count."""
        place, cells = self.sheet.place(label), [cell for block in self.cells(label) for cell in block]
        blanks = frozenset(cell for cell in set(cells) if (is_blank(cell) if is_a_number else not category_key(cell)))
        skipped = sum(cell in blanks for cell in cells)
        self._skips, self.count = (place, blanks), self.count - skipped
        if not self.count:
            raise BadFormatError(f"{self.name}: the label {label!r} is empty in every row.")
        return skipped

    def classes(self, label: str) -> list[str]:
        survey = self.survey(label)
        names = survey.categories()
        if len(names) > MOST_CATEGORIES or (len(names) > 20 and 3 * len(names) > self.count):
            advice = " To predict a number, use regress_table, or regression=True." if survey.is_numeric else ""
            raise BadFormatError(
                f"{self.name}: the label {survey.name!r} has too many different values to be classes, "
                f"{len(names):,} or more in {self.count:,} rows.{advice}"
            )
        if len(names) < 2:
            raise BadFormatError(f"{self.name}: the label {survey.name!r} needs at least two classes, not {names}.")
        return names

    def encode(self, form: TableFormat, classes: Sequence[str] | None, *, labelled: bool) -> RawSplit:
        """Missing numbers, where they are allowed, are NaN. Without `classes`, the label is a number."""
        label = Column(form.label, None if classes is None else list(classes), unit=form.label_unit)
        if labelled and classes is None and not self.survey(form.label).is_numeric:
            raise BadFormatError(
                f"{self.name}: the label {form.label!r} holds no numbers. For classes, use classify_table, or "
                "regression=False."
            )
        columns = [*map(self._as_written, form.columns)]
        encoder = self.encoder([*columns, *[label] * labelled], form.decimal, form.missing)
        all_lines, labels = list[int](), list[Values]()

        def pieces() -> Iterator[Values]:
            for lines, block in self._blocks():
                all_lines.extend(lines)
                if labelled:
                    labels.append(encoder.values(label, lines, block[self.sheet.place(label.name)], is_label=True))
                cells = [block[self.sheet.place(column.name)] for column in columns]
                read = [
                    (column, None if column.kind == "text" else encoder.values(column, lines, own), own)
                    for column, own in zip(columns, cells, strict=True)
                ]
                for rows in chunks((len(lines), form.starts[-1])):
                    yield np.hstack([encoder.features(c, v if v is None else v[rows], own[rows]) for c, v, own in read])

        x = spooled(with_progress(pieces(), "Reading the table", None), (self.count, form.starts[-1]), np.float64)
        self.gaps, self.unseen = encoder.gaps, encoder.unseen
        return RawSplit(Rows(x, dtype=np.float32), np.concatenate(labels) if labelled else None, np.array(all_lines))

    def warn_of_gaps(self) -> None:
        """Those of the last `encode`."""
        for counts, what in ((self.gaps, "filled in"), (self.unseen, "no known category")):
            for name, count in counts.items():
                _LOG.warning("%s: %d of the %d cells of column %r are %s.", self.name, count, self.count, name, what)

    def encoder(self, columns: Sequence[Column], usual_decimal: str = ".", usual_missing: str = "error") -> Encoder:
        numeric = (self.survey(c.name) for c in columns if c.categories is None and c.kind == "plain")
        usual = usual_decimal if self.sheet.delimiter != "," else "."
        self.decimal = self.dialect.decimal or decimal_sign(self.name, numeric, usual)
        return Encoder(self.sheet, self.decimal, (self.dialect.missing or usual_missing) == "fill")

    def values(self, column: Column, encoder: Encoder, *, is_label: bool = False) -> Values:
        """Of one column, as `Encoder.values` gives them."""
        column, place = self._as_written(column), self.sheet.place(column.name)
        return np.concatenate(
            [encoder.values(column, at, block[place], is_label=is_label) for at, block in self._blocks()]
        )

    def lines(self) -> Values:
        return np.concatenate([lines for lines, _ in self._blocks()])

    def cells(self, name: str) -> Iterator[Sequence[str]]:
        place = self.sheet.only_place(name)
        return (block[place] for _, block in self._blocks())

    def texts(self, column: str, label: Column | None) -> tuple[list[str], Values | None, Values]:
        """Each row's text, its class and its line."""
        texts = [cell.replace("\r\n", "\n").strip() for block in self.cells(column) for cell in block]
        lines, labels = self.lines(), None if label is None else self.values(label, self.encoder([]), is_label=True)
        if "" in texts and self.dialect.missing != "fill":
            where = f"{self.sheet.at(lines[texts.index('')])}, column {column!r}"
            raise BadFormatError(f"{where}: the cell is empty. Fix it, or set `missing` to fill.")
        return texts, labels, lines

    def _as_written(self, column: Column) -> Column:
        """This table's dates may be in another order than those that a model was trained on."""
        survey, told = self.survey(column.name), self.dialect.day_first
        if column.kind != "date":
            return column
        return replace(column, day_first=survey.day_first(self.name, column.day_first if told is None else told))

    def _blocks(self) -> Iterator[Block]:
        for lines, block in self.sheet.blocks():
            if self._skips is None:
                yield lines, block
            elif any(kept := [cell not in self._skips[1] for cell in block[self._skips[0]]]):
                yield [*itertools.compress(lines, kept)], [[*itertools.compress(cells, kept)] for cells in block]

    def _refuse_totals(self, line: int, cells: Sequence[Sequence[str]]) -> None:
        for place, survey in self.surveys.items():
            last = cells[place][-1]
            if category_key(last).rstrip(":") in _TOTALS and survey.spellings[last] <= 1 and self.count > 2:
                raise BadFormatError(f"{self.sheet.at(line)}: {last!r} looks like a row of totals. Remove it.")


def fill_gaps(form: TableFormat, x: Rows) -> None:
    fills = np.repeat([column.fill for column in form.columns], [column.width for column in form.columns])
    for rows in chunks(x.stored.shape):
        np.copyto(x.stored[rows], fills, "unsafe", np.isnan(x.stored[rows]))
