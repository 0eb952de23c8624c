"""What `predict` writes for tables, as CSV or JSON Lines. Arrow spells and joins whole columns."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from veles_lite.array import Values
from veles_lite.cli.spelling import as_csv_cell, kept_columns
from veles_lite.data.tables import arrow
from veles_lite.data.tables.columns import Coded
from veles_lite.data.tables.dialect import Dialect
from veles_lite.data.tables.sheet import Sheet
from veles_lite.data.tables.table import table_for
from veles_lite.files import replacing
from veles_lite.models.table_task import TableTask

if TYPE_CHECKING:
    from veles_lite.models.ensemble import Ensemble
    from veles_lite.models.model import Model

Pieces = list[str | pa.Array]
"""Of a line: texts that all rows share, and columns."""
_CELLS_AT_ONCE, _LINE_NUMBER = 2**18, "<line>"


class _Answered(NamedTuple):
    name: str
    sheet: Sheet
    predictions: Values
    """A row of finite numbers for each of the sheet's."""


class _Columns(NamedTuple):
    """The output's, by name."""

    texts: dict[str, Coded]
    numbers: dict[str, Values]


def write_for_tables(
    model: Model | Ensemble,
    paths: Sequence[Path],
    dialect: Dialect,
    keep: Sequence[str],
    out: Path | None,
    as_json: bool,
) -> bool:
    """To `out`, or else to the terminal. False unless the model gives one row of numbers for each row."""
    if (task := model.table_task) is None:
        return False
    answered = []
    for path in paths:
        table = table_for(task.form, path, dialect)
        y = model.predict(table)
        if not (isinstance(y, np.ndarray) and y.ndim == 2 and np.isfinite(y).all()):
            return False
        answered.append(_Answered(str(path), table.sheet, y))
    lines = _lines(task, answered, keep, as_json)
    if out is None:
        sys.stdout.writelines(text.decode() for text in lines)
    else:
        with replacing(out, new=True) as file:
            file.writelines(lines)
    return True


def _lines(task: TableTask, tables: Sequence[_Answered], keep: Sequence[str], as_json: bool) -> Iterator[bytes]:
    """Many at a time."""
    spell: Callable[[str], str] = partial(json.dumps, ensure_ascii=False) if as_json else as_csv_cell
    outputs = [_columns(task, table, keep) for table in tables]
    if not as_json:
        numbers = [f"p({name})" if task.picks_a_class else name for name in outputs[0].numbers]
        yield ",".join(map(spell, ["input", *outputs[0].texts, *numbers])).encode(errors="replace") + b"\n"
    for table, output in zip(tables, outputs, strict=True):
        texts = {name: _spelt(column, spell) for name, column in output.texts.items()}
        before, _, after = spell(f"{table.name}:{_LINE_NUMBER}").rpartition(_LINE_NUMBER)
        step = 1 + _CELLS_AT_ONCE // (len(texts) + len(output.numbers))
        for rows in (slice(start, start + step) for start in range(0, len(table.sheet), step)):
            fields: dict[str, Pieces] = {"input": [before, _digits(table.sheet.lines[rows]), after]}
            fields |= {name: [column[rows]] for name, column in texts.items()}
            figures: dict[str, Pieces] = {name: [_digits(values[rows])] for name, values in output.numbers.items()}
            if not as_json:
                yield _joined(_with_commas([*fields.values(), *figures.values()], ","))
            else:
                figures = {"probabilities": _json_object(figures)} if task.picks_a_class else figures
                yield _joined(_json_object(fields | figures))


def _columns(task: TableTask, table: _Answered, keep: Sequence[str]) -> _Columns:
    texts, y = {name: cells.coded for name, cells in kept_columns(table.sheet, keep).items()}, table.predictions
    if not task.picks_a_class:
        names = [f"prediction_{place}" for place in range(y.shape[1])] if y.shape[1] > 1 else ["prediction"]
        return _Columns(texts, dict(zip(names, y.T, strict=True)))
    y = np.hstack([np.round(1 - y, 7), y]) if y.shape[1] == 1 else y
    names = task.signature.class_names(y.shape[1])
    return _Columns(texts | {"prediction": Coded(y.argmax(axis=1), names)}, dict(zip(names, y.T, strict=True)))


def _spelt(column: Coded, spell: Callable[[str], str]) -> pa.Array:
    return arrow.from_texts([*map(spell, column.spellings)]).take(arrow.from_numpy(column.codes))


def _digits(values: Values) -> pa.Array:
    """The fewest that give the same number in its type."""
    return arrow.from_numpy(values).cast(arrow.TEXT)


def _json_object(fields: dict[str, Pieces]) -> Pieces:
    entries = [[f"{json.dumps(name, ensure_ascii=False)}: ", *pieces] for name, pieces in fields.items()]
    return ["{", *_with_commas(entries, ", "), "}"]


def _with_commas(fields: Sequence[Pieces], comma: str) -> Pieces:
    return [piece for field in fields for piece in (comma, *field)][1:]


def _joined(pieces: Pieces) -> bytes:
    parts = [arrow.from_texts([own])[0] if isinstance(own, str) else own for own in (*pieces, "\n", "")]
    return arrow.content_of(pc.binary_join_element_wise(*parts)).tobytes()
