"""From a CSV or TSV file to features and labels, in two passes: one to understand the columns, one to encode them."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

import numpy as np

from veles_lite import settings
from veles_lite.array import Values
from veles_lite.errors import BadFormatError, suggest
from veles_lite.units.data.files.columns import MOST_CATEGORIES, Survey, category_key, decimal_sign, is_blank, numbers
from veles_lite.units.data.files.loaded import Part
from veles_lite.units.data.files.sheet import Sheet
from veles_lite.units.data.files.spool import spooled, with_progress
from veles_lite.units.data.preprocessing import Column, TableFormat
from veles_lite.units.data.rows import Rows, chunks

MOST_FEATURES = 100_000
_TOTALS = ("total", "totals", "sum", "grand total", "average", "mean")
_LOG = logging.getLogger("veles_lite.data")


@dataclass(frozen=True)
class Dialect:
    """How a table is written, where that can't be seen."""

    missing: str | None = None
    decimal: str | None = None
    encoding: str | None = None

    def __post_init__(self) -> None:
        settings.choice("missing", self.missing or "error", ("error", "fill"))
        settings.choice("decimal", self.decimal or ".", (".", ","))


class Table:
    """With a column of `text`, only that and the `expected` ones matter."""

    def __init__(self, path: Path, expected: Sequence[str], dialect: Dialect, text: str | None = None) -> None:
        self._sheet = Sheet(path, [*expected, *filter(None, [text])], dialect.encoding or "utf-8-sig", bool(text))
        self.path, self._count, self._dialect = path, 0, dialect
        places = map(self._sheet.place, expected) if text else self._sheet.places.values()
        self._surveys = {place: Survey(self._sheet.header[place]) for place in places}
        for lines, columns in self._sheet.blocks():
            self._count += len(lines)
            for place, survey in self._surveys.items():
                survey.add(lines, columns[place], self._sheet.delimiter)
        if not self._count:
            raise BadFormatError(f"{path} has a header, but no rows below it.")
        self._refuse_totals(lines[-1], columns)

    def fit(self, label: str | None, ignore: Sequence[str], categorical: Sequence[str]) -> TableFormat:
        """Decide what each column is. What fills a missing number is left for when the train set is known."""
        if label is None:
            raise BadFormatError(f"{self.path} needs a `label`, one of: {', '.join(filter(None, self._sheet.header))}.")
        target, ignored, forced = self._survey(label), [*map(self._survey, ignore)], [*map(self._survey, categorical)]
        used = [survey for survey in self._surveys.values() if survey not in [target, *ignored]]
        for place in range(max(self._surveys)):
            if place not in self._surveys:
                _LOG.warning("%s: column %d has no name, and is left out.", self.path, place + 1)
        worded = [survey for survey in used if not survey.is_numeric or survey in forced]
        if doubts := {s.name: doubt for s in worded if (doubt := s.doubt(sure=s in forced))}:
            raise BadFormatError(
                f"{self.path}: {'; '.join(f'column {name!r} {doubt}' for name, doubt in doubts.items())}. Name such "
                "columns in the setting `ignore`, or if they do hold categories, in `categorical`."
            )
        columns = [Column(survey.name, survey.categories() if survey in worded else None) for survey in used]
        if not 0 < (features := sum(column.width for column in columns)) <= MOST_FEATURES:
            raise BadFormatError(
                f"{self.path} gives {features:,} features besides {target.name!r}. It needs 1 to {MOST_FEATURES:,}."
            )
        return TableFormat(columns, target.name, self._dialect.missing or "error")

    def classes(self, label: str) -> list[str]:
        survey = self._survey(label)
        names = survey.categories()
        if len(names) > MOST_CATEGORIES or (len(names) > 20 and 3 * len(names) > self._count):
            advice = " To predict a number, use regress_table, or regression=True." if survey.is_numeric else ""
            raise BadFormatError(
                f"{self.path}: the label {survey.name!r} has too many different values to be classes, "
                f"{len(names):,} or more in {self._count:,} rows.{advice}"
            )
        if len(names) < 2:
            raise BadFormatError(f"{self.path}: the label {survey.name!r} needs at least two classes, not {names}.")
        return names

    def encode(self, form: TableFormat, classes: Sequence[str] | None, *, labelled: bool) -> Part:
        """Missing numbers, where they are allowed, are NaN. Without `classes`, the label is a number."""
        label = Column(form.label, None if classes is None else list(classes))
        numeric = (self._survey(c.name) for c in [*form.columns, *[label] * labelled] if c.categories is None)
        usual = form.decimal if self._sheet.delimiter != "," else "."
        decimal = self.decimal = self._dialect.decimal or decimal_sign(self.path, numeric, usual)
        self._gaps: Counter[str] = Counter()
        lenient = (self._dialect.missing or form.missing) == "fill"
        all_lines: list[int] = []
        labels: list[Values] = []

        def pieces() -> Iterator[Values]:
            for lines, cells in self._sheet.blocks():
                all_lines.extend(lines)
                if labelled:
                    labels.append(self._values(label, lines, cells, decimal, lenient=False, is_label=True))
                values = [self._values(column, lines, cells, decimal, lenient) for column in form.columns]
                for rows in chunks((len(lines), sum(column.width for column in form.columns))):
                    yield np.hstack([_spread(column, v[rows]) for column, v in zip(form.columns, values, strict=True)])

        shape = self._count, sum(column.width for column in form.columns)
        x = spooled(with_progress(pieces(), "Reading the table", None), shape, np.float32)
        for name, count in self._gaps.items():
            _LOG.warning("%s: %d of the %d cells of column %r are filled in.", self.path, count, self._count, name)
        return Part(Rows(x), np.concatenate(labels) if labelled else None, np.array(all_lines))

    def texts(self, column: str, label: Column | None) -> tuple[list[str], Values | None, Values]:
        """Each row's text, its class and its line."""
        texts, labels, all_lines, self._gaps = list[str](), [], list[int](), Counter()
        for lines, cells in self._sheet.blocks():
            texts += (cell.replace("\r\n", "\n").strip() for cell in cells[self._sheet.place(column)])
            labels += [self._values(label, lines, cells, ".", lenient=False, is_label=True)] if label else []
            all_lines += lines
        if "" in texts and self._dialect.missing != "fill":
            self._refuse(Column(column), all_lines[texts.index("")], "", is_label=False)
        return texts, np.concatenate(labels) if labels else None, np.array(all_lines)

    def _survey(self, name: str) -> Survey:
        return self._surveys[self._sheet.place(name)]

    def _refuse_totals(self, line: int, cells: Sequence[Sequence[str]]) -> None:
        for place, survey in self._surveys.items():
            last = cells[place][-1]
            if category_key(last).rstrip(":") in _TOTALS and survey.spellings[last] <= 1 and self._count > 1:
                raise BadFormatError(f"{self.path}, line {line}: {last!r} looks like a row of totals. Remove it.")

    def _values(
        self,
        column: Column,
        lines: list[int],
        block: list[Sequence[str]],
        decimal: str,
        lenient: bool,
        is_label: bool = False,
    ) -> Values:
        """Numbers, or the numbers of categories, with -1 for none."""
        cells = block[self._sheet.place(column.name)]
        if column.categories is None:
            values = numbers(cells, decimal)
            bad = np.isnan(values)
        else:
            known = {category_key(name): number for number, name in enumerate(column.categories)}
            found = {cell: known.get(category_key(cell), -1) for cell in set(cells)}
            values = np.array([found[cell] for cell in cells], np.int32)
            bad = values < 0
        rows = np.flatnonzero(bad).tolist()
        for row in () if lenient else rows:
            self._refuse(column, lines[row], cells[row].strip(), is_label)
        words = [row for row in rows if not is_blank(cells[row])]
        if column.categories is None and len(words) > 1 and 2 * len(words) >= len(cells):
            raise BadFormatError(
                f"{self.path}, line {lines[words[0]]}, column {column.name!r}: {cells[words[0]][:40]!r} is not a "
                f"number with the decimal sign {decimal!r}, and nor are many others. That is too many to fill."
            )
        self._gaps += Counter({column.name: len(rows)})
        return values

    def _refuse(self, column: Column, line: int, cell: str, is_label: bool) -> NoReturn:
        problem, advice = "the cell is empty.", "Mend it, or set `missing` to fill."
        if cell and column.categories is None:
            problem = f"{cell[:40]!r} is not a number."
            advice += " If the column holds categories, name it in `categorical`."
        elif cell and column.categories is not None:
            problem = f"{cell[:40]!r} didn't occur in training.{suggest(cell, column.categories)}"
        if is_label and not self._survey(column.name).is_numeric and column.categories is None:
            advice = "For classes, use classify_table, or regression=False."
        elif is_label:
            advice = "Mend or remove the row: the `missing` setting fills no labels."
        raise BadFormatError(f"{self.path}, line {line}, column {column.name!r}: {problem} {advice}")


def with_fills(form: TableFormat, train: Rows) -> TableFormat:
    """A missing number is filled with its column's mean in the train set."""
    sums = np.zeros((2, train.shape[1]))
    for rows in chunks(train.shape):
        sums += np.nansum(part := train[rows], axis=0, dtype=float), np.isfinite(part).sum(axis=0)
    means = (sums[0] / np.maximum(1, sums[1]))[np.cumsum([column.width for column in form.columns]) - 1]
    fills = zip(form.columns, means.tolist(), strict=True)
    return replace(form, columns=[c if c.categories else replace(c, fill=mean) for c, mean in fills])


def fill_gaps(form: TableFormat, x: Rows) -> None:
    fills = np.repeat([column.fill for column in form.columns], [column.width for column in form.columns])
    for rows in chunks(x.stored.shape):
        np.copyto(x.stored[rows], fills, "unsafe", np.isnan(x.stored[rows]))


def _spread(column: Column, values: Values) -> Values:
    return values[:, None] if column.categories is None else values[:, None] == np.arange(column.width)
