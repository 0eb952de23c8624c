"""Tables in memory: frames of pandas, polars and Arrow, lists of dicts, and dicts of columns."""

import itertools
import math
import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from veles_lite.array import Values
from veles_lite.data.tables.columns import NUMBER_TYPES, cells_of
from veles_lite.data.tables.sheet import Sheet
from veles_lite.errors import BadFormatError

# Up to so many cells, turning them all into Python's objects is quicker than asking a frame for its columns.
_FEW_CELLS, _FEW_ROWS = 512, 1000


def frame_sheet(frame: Any, expected: Sequence[str] = (), name: str = "The table") -> Sheet:
    """The named levels of pandas' index are columns too."""
    if hasattr(frame, "iloc"):
        return _of_pandas(name, frame.reset_index(allow_duplicates=True) if any(frame.index.names) else frame)
    if hasattr(frame, "to_pydict"):
        return _of_columns(name, *_arrow_columns(frame, expected))
    if isinstance(frame, list | tuple):
        keys = dict.fromkeys(itertools.chain(*frame))
        return _of_columns(name, [*keys], [[row.get(key) for row in frame] for key in keys])
    if hasattr(frame, "to_dicts") and math.prod(frame.shape) <= _FEW_CELLS:
        frame = frame.to_dict(as_series=False)
    names = [*(frame if hasattr(frame, "items") else frame.columns)]
    return _of_columns(name, names, [frame[key] for key in names])


def columns_of(frame: Any) -> list[Any]:
    """Those of pandas, polars or Arrow, each in its own type."""
    if hasattr(frame, "to_pydict"):
        return [*frame.columns]
    return [column for _, column in frame.items()] if hasattr(frame, "items") else [frame[n] for n in frame.columns]


def _of_columns(name: str, header: Sequence[Any], columns: Sequence[Any]) -> Sheet:
    if (
        len(lengths := {len(column) if hasattr(column, "__len__") else None for column in columns}) != 1
        or None in lengths
    ):
        raise BadFormatError(f"{name} needs columns that are equally long.")
    sheet = Sheet(name, map(str, header), np.arange(len(columns[0])), lambda place: cells_of(columns[place]), "row")
    sheet.numbers = partial(_side_by_side, columns)
    return sheet


def _side_by_side(columns: Sequence[Any], places: Sequence[int]) -> Values | None:
    """If they are lists. One that holds anything but numbers becomes NaN."""
    chosen = [columns[place] for place in places]
    if {*map(type, chosen)} != {list}:
        return None
    if not {*map(type, itertools.chain(*chosen))} <= NUMBER_TYPES:
        chosen = [own if {*map(type, own)} <= NUMBER_TYPES else [math.nan] * len(own) for own in chosen]
    values = np.array(chosen)
    return values.T if values.dtype.kind in "fiu" else None


def _of_pandas(name: str, frame: Any) -> Sheet:
    header = frame.columns.tolist()
    if len(frame) * len(header) <= _FEW_CELLS:
        return _of_columns(name, header, frame.to_numpy(object).T.tolist())

    def numbers(places: Sequence[int]) -> Values | None:
        is_a_run = places == [*range(places[0], places[-1] + 1)]  # a slice copies nothing
        chosen = frame.iloc[:, slice(places[0], places[-1] + 1) if is_a_run else places]
        # Of mixed types, pandas makes an object of each cell. A large frame's first row shows that sooner.
        if len(frame) > _FEW_ROWS and chosen.iloc[:1].to_numpy().dtype.kind not in "fiu":
            return None
        values: Values = chosen.to_numpy()
        return values if values.dtype.kind in "fiu" else None

    sheet = Sheet(name, map(str, header), np.arange(len(frame)), lambda place: cells_of(frame.iloc[:, place]), "row")
    sheet.numbers = numbers
    return sheet


def _arrow_columns(table: Any, expected: Sequence[str]) -> tuple[list[str], list[Any]]:
    """As the pandas frame that it may have been made from: an index is a column only if it has a name."""
    indexes = (table.schema.pandas_metadata or {}).get("index_columns", ())
    ranges = [own for own in indexes if isinstance(own, dict) and own["name"] and own["name"] not in table.column_names]
    named = [(own["name"], np.arange(own["start"], own["stop"], own["step"])) for own in ranges]
    named = [(name, values) for name, values in named if len(values) == table.num_rows]
    own = [
        (name, column)
        for name, column in zip(table.column_names, table.columns, strict=True)
        if name in expected or not re.fullmatch(r"__index_level_\d+__", name)
    ]
    named += sorted(own, key=lambda pair: pair[0] not in indexes)
    return [name for name, _ in named], [column for _, column in named]
