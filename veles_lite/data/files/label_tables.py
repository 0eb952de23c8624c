"""A folder of images whose classes stand in a table beside them."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from veles_lite.data.files import images, tags
from veles_lite.data.files.loaded import SPLIT_NAMES, WHOLE, tidy
from veles_lite.data.preprocessing import Column
from veles_lite.data.tables import sheet
from veles_lite.data.tables.dialect import Dialect
from veles_lite.data.tables.opening import open_sheet
from veles_lite.data.tables.table import Table
from veles_lite.errors import BadFormatError

_LOG = logging.getLogger("veles_lite.data")


class Tables(NamedTuple):
    listings: dict[str, dict[Path, str | frozenset[str]]]
    """Each split's images, with their classes or their tags."""
    separator: str | None
    """What stands between tags, if the labels are such."""


def tables_in(folder: Path) -> list[Path]:
    return [path for path in images.entries(folder) if path.suffix.lower() in {*sheet.SUFFIXES} - {".txt"}]


def listed_in_tables(folder: Path, label: str, separator: str | None, *, decides: bool) -> Tables:
    """Several tables must be named for their splits, as train.csv is.

    If it `decides`, the labels show whether they are tags. Otherwise a model has settled that, with this `separator`.
    """
    paths = [path for path in tables_in(folder) if sheet.column_key(label) in _columns(path, label)]
    splits = {SPLIT_NAMES.get(path.stem.casefold(), WHOLE): path for path in paths}
    if not paths:
        raise BadFormatError(f"{folder} has no table with the column {label!r}. For a folder a class, give no label.")
    if paths[1:] and (len(splits) < len(paths) or WHOLE in splits or "train" not in splits):
        raise BadFormatError(
            f"{' and '.join(map(str, paths))} have the column {label!r}. Keep one, or name them for their splits."
        )
    found, names = images.images_in(folder), defaultdict[str, set[Path]](set)
    for path in found:
        parts = path.relative_to(folder).parts
        for name in ("/".join(parts[start:]) for start in range(len(parts))):
            names[_key(name)].add(path)
            names[_key(name.removesuffix(path.suffix))].add(path)
    order = ["train", "validation", "test"]
    tables = {split: splits[split] for split in order if split in splits} if paths[1:] else {WHOLE: paths[0]}
    read = {split: Table(path, [label], Dialect(missing="fill")) for split, path in tables.items()}
    cells = {cell for table in read.values() for cell in table.texts(label, None)[0]}
    if decides and (separator := tags.separator_of(cells)) in (" ", ","):
        example = min(cell for cell in cells if len(tags.tags_of(cell, separator)) > 1)
        _LOG.warning(
            "%s: labels such as %r are learnt as several tags. If each is one class, join its words with _.",
            folder, example,
        )  # fmt: skip
    meanings = None if separator is None else _tags_by_cell(cells, separator)
    listings = {split: _listing(tables[split], table, label, names, meanings) for split, table in read.items()}
    if unlisted := len(found) - len({path for listing in listings.values() for path in listing}):
        _LOG.warning("%s: %d of its %d images have no row, and are left out.", folder, unlisted, len(found))
    return Tables(listings, separator)


def _columns(path: Path, label: str) -> list[str]:
    try:
        return [*open_sheet(path, [label], None).places]
    except sheet.MissingColumnError:
        return []


def _key(name: str) -> str:
    return tidy(name).replace("\\", "/").removeprefix("./").casefold()


def _tags_by_cell(cells: set[str], separator: str) -> dict[str, frozenset[str]]:
    """Tags that differ only in their case get one spelling."""
    parts = {cell: tags.tags_of(cell, separator) for cell in cells}
    spellings = {tag.casefold(): tag for tag in sorted({tag for own in parts.values() for tag in own})}
    return {cell: frozenset(spellings[tag.casefold()] for tag in own) for cell, own in parts.items()}


def _listing(
    path: Path, table: Table, label: str, names: dict[str, set[Path]], tags_by_cell: dict[str, frozenset[str]] | None
) -> dict[Path, str | frozenset[str]]:
    others = [survey for survey in table.surveys.values() if survey is not table.survey(label)]
    matches = {survey.name: sum(_key(cell) in names for cell in survey.spellings) for survey in others}
    if not any(matches.values()):
        raise BadFormatError(f"{path} has no column that names images in {path.parent}.")
    files, _, lines = table.texts(max(matches, key=matches.__getitem__), None)
    labels: Sequence[str | frozenset[str]]
    labels = _classes(table, label) if tags_by_cell is None else [tags_by_cell[c] for c in table.texts(label, None)[0]]
    listing: dict[Path, str | frozenset[str]] = {}
    for file, given, line in zip(files, labels, lines, strict=True):
        if len(own := sorted(names.get(_key(file), ()))) != 1:
            problem = f"may be {own[0]} or {own[1]}" if own else f"is no image in {path.parent}"
            raise BadFormatError(f"{table.sheet.at(line)}: {file!r} {problem}.")
        if listing.setdefault(own[0], given) != given:
            raise BadFormatError(
                f"{table.sheet.at(line)}: {file!r} has a second class. Give each image one row, and put a | between "
                "several tags."
            )
    return listing


def _classes(table: Table, label: str) -> list[str]:
    """Each row's."""
    classes = table.classes(label)
    _, numbers, _ = table.texts(label, Column(label, classes))
    assert numbers is not None
    return [classes[number] for number in numbers]
