"""Opening a table: a frame, a CSV file, a workbook, a Parquet file or a folder of those."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from veles_lite.data.files.loaded import SPLIT_NAMES
from veles_lite.data.tables.cells import as_text
from veles_lite.data.tables.columns import Cells, cells_of
from veles_lite.data.tables.frames import frame_sheet
from veles_lite.data.tables.sheet import (
    HEADER_WITHIN,
    PARQUET,
    SUFFIXES,
    WORKBOOKS,
    Row,
    Sheet,
    column_key,
    merit_as_header,
    refuse_a_second_header,
)  # fmt: skip
from veles_lite.errors import BadFormatError, VelesError, extra

MOST_BYTES = 16 * 2**30
_LOG = logging.getLogger("veles_lite.data")


def is_a_table(path: Path) -> bool:
    return bool(_parquet_files(path)) if path.is_dir() else path.suffix.lower() in SUFFIXES


def open_sheet(source: Any, expected: Sequence[str], encoding: str | None) -> Sheet:
    """It has the `expected` columns."""
    if isinstance(source, str | os.PathLike):
        sheet = _of_path(Path(source).expanduser(), expected, encoding)
    else:
        sheet = frame_sheet(source, expected)
    sheet.only_places((*expected,))
    if sheet.line == "line":
        refuse_a_second_header(sheet)
    return sheet


def _of_path(path: Path, expected: Sequence[str], encoding: str | None) -> Sheet:
    files = _parquet_files(path) if path.is_dir() else [path]
    if sum(file.stat().st_size for file in files) > MOST_BYTES:
        raise BadFormatError(f"{path} is too large. A table may have {MOST_BYTES:,} bytes.")
    if path.suffix.lower() in WORKBOOKS:
        return _of_workbook(path, expected)
    extra("pyarrow", "tables")
    if path.is_dir() or path.suffix.lower() in PARQUET:
        with _by_a_library(path):
            return frame_sheet(_read_parquet(path, files), expected, str(path))
    from veles_lite.data.tables.delimited import delimited_sheet  # pyarrow is slow to import

    return delimited_sheet(path, expected, encoding)


def _parquet_files(folder: Path) -> list[Path]:
    """None if the folder holds an image. Spark and its kin start the names of their own files with . or _."""
    from veles_lite.data.files import images  # slow to import

    found = []
    for home, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith((".", "_"))]
        if any(name.lower().endswith(images.SUFFIXES) for name in names):
            return []
        found += [Path(home, name) for name in names if name.lower().endswith(PARQUET) and name[0] not in "._"]
    return sorted(found)


def _read_parquet(path: Path, files: Sequence[Path]) -> Any:
    import pyarrow.parquet

    if not path.is_dir():
        with pyarrow.parquet.ParquetFile(path) as file:
            return file.read()
    import pyarrow.dataset

    words = {word for file in files for word in re.split(r"[\W_]", str(file.relative_to(path)).casefold())}
    if len(splits := {SPLIT_NAMES[word] for word in words & SPLIT_NAMES.keys()}) > 1:
        raise BadFormatError(f"{path} holds the splits {' and '.join(sorted(splits))}. Name the files of one.")
    schemas = [*map(pyarrow.parquet.read_schema, files)]
    for file, schema in zip(files, schemas, strict=True):
        if odd := {name for name in {*schema.names} ^ {*schemas[0].names} if not name.startswith("__index_level_")}:
            raise BadFormatError(f"{files[0]} and {file} aren't one table: only one has the column {min(odd)!r}.")
    where = {"source": [*map(str, files)], "partitioning": "hive", "partition_base_dir": str(path)}
    partitions = [field for field in pyarrow.dataset.dataset(**where).schema if field.name not in schemas[0].names]
    schema = pyarrow.unify_schemas([*schemas, pyarrow.schema(partitions)], promote_options="permissive")
    return pyarrow.dataset.dataset(schema=schema, **where).to_table()


def _of_workbook(path: Path, expected: Sequence[str]) -> Sheet:
    """The first visible sheet that has the `expected` columns."""
    calamine = extra("python_calamine", "tables")
    with _by_a_library(path):
        book = calamine.CalamineWorkbook.from_path(path)
        names = [own.name for own in book.sheets_metadata if own.visible == calamine.SheetVisibleEnum.Visible]
        visible = (book.get_sheet_by_name(name, load_merged_cells=False) for name in names)
        grids = {own.name: own.to_python(skip_empty_area=False) for own in visible}
    wanted = {*map(column_key, expected)}
    sheets = [own for name, grid in grids.items() if (own := _of_grid(f"{path} ({name})", grid, wanted)) is not None]
    fitting = [sheet for sheet in sheets if wanted <= sheet.places.keys()] or sheets[:1]
    if not fitting:
        raise BadFormatError(f"{path} is empty.")
    if fitting[1:]:
        _LOG.warning("Only %s is read, and not %s.", fitting[0].name, ", ".join(sheet.name for sheet in fitting[1:]))
    return fitting[0]


def _of_grid(name: str, grid: Sequence[Sequence[Any]], wanted: set[str]) -> Sheet | None:
    """None if it is empty."""
    lines = [line for line, row in enumerate(grid, 1) if any(as_text(cell).strip() for cell in row)]
    if not lines:
        return None
    first_rows = (Row(line, [*map(as_text, grid[line - 1])]) for line in lines[:HEADER_WITHIN])
    header = max(first_rows, key=lambda row: merit_as_header(row, wanted))
    lines = lines[lines.index(header.line) + 1 :]
    rows = [grid[line - 1] for line in lines]

    def read(place: int) -> Cells:
        return cells_of([None if row[place] == "" else row[place] for row in rows])

    return Sheet(name, header.cells, np.array(lines, int), read)


@contextmanager
def _by_a_library(path: Path) -> Iterator[None]:
    try:
        yield
    except VelesError:
        raise
    except Exception as error:  # each has classes of its own
        raise BadFormatError(f"{path} can't be read: {error}") from None
