"""Texts among the predictions: a table's columns that are carried through, and cells that stay text."""

import re
from collections.abc import Sequence

from veles_lite.data.tables.columns import Cells
from veles_lite.data.tables.sheet import Sheet, column_key
from veles_lite.errors import VelesError

_FORMULA, _SIGNED = re.compile(r"\s*[-+=@]|[\t\r]"), re.compile(r"[-+](\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
_NEEDS_QUOTES = re.compile('[",\r\n]')


def kept_columns(sheet: Sheet, names: Sequence[str]) -> dict[str, Cells]:
    """A name may list several columns, with commas between them."""
    listed = [part for name in names for part in ([name] if column_key(name) in sheet.places else name.split(","))]
    for name in listed:
        if re.fullmatch(r"input|probabilities|prediction(_\d+)?|p\(.*\)", name):
            raise VelesError(f"The column {name!r} can't be kept, since the output has one of that name.")
    return {name: sheet.cells(name) for name in listed}


def as_csv_cell(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula. A signed number is none."""
    text = f"'{text}" if _FORMULA.match(text) and not _SIGNED.fullmatch(text) else text
    return '"{}"'.format(text.replace('"', '""')) if _NEEDS_QUOTES.search(text) else text
