"""A folder of images whose classes stand in a table beside them."""

import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from veles_lite.data.files import images
from veles_lite.data.files.loaded import SPLIT_NAMES, WHOLE, tidy
from veles_lite.data.preprocessing import Column
from veles_lite.data.tables import sheet
from veles_lite.data.tables.dialect import Dialect
from veles_lite.data.tables.opening import open_sheet
from veles_lite.data.tables.table import Table
from veles_lite.errors import BadFormatError

_LOG = logging.getLogger("veles_lite.data")


def tables_in(folder: Path) -> list[Path]:
    return [path for path in images.entries(folder) if path.suffix.lower() in {*sheet.SUFFIXES} - {".txt"}]


def listed_in_tables(folder: Path, label: str) -> dict[str, dict[Path, str]]:
    """Each split's images and their classes. Several tables must be named for their splits, as train.csv is."""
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
    listings = {split: _listing(path, label, names) for split, path in tables.items()}
    if unlisted := len(found) - len({path for listing in listings.values() for path in listing}):
        _LOG.warning("%s: %d of its %d images have no row, and are left out.", folder, unlisted, len(found))
    return listings


def _columns(path: Path, label: str) -> list[str]:
    try:
        return [*open_sheet(path, [label], None).places]
    except sheet.MissingColumnError:
        return []


def _key(name: str) -> str:
    return tidy(name).replace("\\", "/").removeprefix("./").casefold()


def _warn_of_tags(path: Path, classes: Sequence[str]) -> None:
    words = {name: re.split(r"[\s,;|]+", name) for name in classes}
    if joined := [name for name, own in words.items() if own[1:] and all(word in words for word in own)]:
        _LOG.warning(
            "%s: %d labels, such as %r, look like several tags. Each is learnt as a class of its own.",
            path, len(joined), joined[0],
        )  # fmt: skip


def _listing(path: Path, label: str, names: dict[str, set[Path]]) -> dict[Path, str]:
    table = Table(path, [label], Dialect())
    others = [survey for survey in table.surveys.values() if survey is not table.survey(label)]
    matches = {survey.name: sum(_key(cell) in names for cell in survey.spellings) for survey in others}
    if not any(matches.values()):
        raise BadFormatError(f"{path} has no column that names images in {path.parent}.")
    classes = table.classes(label)
    _warn_of_tags(path, classes)
    files, labels, lines = table.texts(max(matches, key=matches.__getitem__), Column(label, classes))
    assert labels is not None
    listing: dict[Path, str] = {}
    for file, number, line in zip(files, labels, lines, strict=True):
        if len(own := sorted(names.get(_key(file), ()))) != 1:
            problem = f"may be {own[0]} or {own[1]}" if own else f"is no image in {path.parent}"
            raise BadFormatError(f"{table.sheet.at(line)}: {file!r} {problem}.")
        if listing.setdefault(own[0], classes[number]) != classes[number]:
            raise BadFormatError(f"{table.sheet.at(line)}: {file!r} has a second class. Each image can have one.")
    return listing
