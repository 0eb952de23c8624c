"""numpy's .npy and .npz files."""

import math
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from veles_lite.array import Values
from veles_lite.data import rows
from veles_lite.data.files.loaded import SPLIT_NAMES, WHOLE, Loaded, RawSplit, in_natural_order, tidy
from veles_lite.data.files.spool import cached
from veles_lite.data.preprocessing import Preprocessing
from veles_lite.data.rows import Rows
from veles_lite.data.samples import Stored
from veles_lite.errors import BadFormatError, shape_text, suggest

SUFFIXES = (".npy", ".npz")
_ROLES = {
    **dict.fromkeys(["x", "images", "inputs", "features", "data", "arr_0"], "x"),
    **dict.fromkeys(["y", "labels", "label", "targets", "target", "masks", "arr_1"], "y"),
}
_PIECE_BYTES, _MOST_CLASSES = 2**24, 100_000


def read_arrays(path: Path, label: str | None = None, classes: Sequence[str] | None = None) -> Loaded:
    """`label` names an .npz's targets, or the .npy file that holds those of another."""
    if path.suffix.lower() == ".npy":
        found = {(WHOLE, "x"): _read_npy(path)} | ({(WHOLE, "y"): _read_npy(Path(label))} if label else {})
    else:
        found = _read_npz(path, label)
    splits = [split for split in (WHOLE, "train", "validation", "test") if (split, "x") in found]
    targets = {split: found.get((split, "y")) for split in splits}
    if (first := targets[splits[0]]) is not None and first.dtype.kind in "US":
        classes = classes or in_natural_order(set(map(tidy, first.astype(str).ravel())))
        targets = {split: None if y is None else _numbered(path, y, classes) for split, y in targets.items()}
    parts = {}
    for split, y in targets.items():
        x = found[split, "x"]
        if y is not None and len(y) != len(x):
            raise BadFormatError(f"{path} has {len(x):,} samples, but {len(y):,} targets for them.")
        x = x[..., None] if x.dtype == np.uint8 and x.ndim == 3 else x  # grey images
        parts[split] = RawSplit(Rows(x), None if y is None else Rows(y), np.arange(len(x)))
    named = classes if first is not None and first.dtype.kind in "US" else None
    return Loaded(parts, named, Preprocessing(label=label if path.suffix.lower() == ".npz" else None))


def as_images(source: object, loaded: Loaded) -> Loaded:
    """In the layouts that PyTorch and Keras users save: channels first or none, and labels in a column or one-hot."""
    parts = {
        name: replace(part, x=channels_last(part.x), y=class_numbers(part.y)) for name, part in loaded.parts.items()
    }
    first = next(iter(parts.values()))
    if len(first.x.shape) != 4:
        raise BadFormatError(f"{source} holds samples of {shape_text(first.x.shape[1:])} values, which are no images.")
    classes, labels = loaded.classes, [part.y for part in parts.values() if part.y is not None]
    if classes is None and labels and all(y.dtype.kind != "f" for y in labels):
        if (least := min(int(y[:].min()) for y in labels)) < 0:
            raise BadFormatError(f"{source} has the label {least}. Number the classes from 0.")
        classes = [*map(str, range(1 + min(_MOST_CLASSES, max(int(y[:].max()) for y in labels))))]
    return replace(loaded, parts=parts, classes=classes)


def channels_last(x: Stored) -> Stored:
    first = len(x.shape) == 4 and x.shape[1] <= 4 < x.shape[3]
    if not first and len(x.shape) != 3:
        return x
    stored = x.stored if isinstance(x, Rows) else x
    moved = np.moveaxis(stored, 1, -1) if first else stored[..., None]
    return Rows(moved, x.order, x.dtype) if isinstance(x, Rows) else moved


def class_numbers(y: Stored | None) -> Stored | None:
    """From a column, from one-hot rows, from masks with a channel, or from whole numbers in floats."""
    if y is None:
        return None
    values = np.asarray(y)
    if values.ndim == 2 and values.shape[1] > 1 and np.isin(values, (0, 1)).all() and (values.sum(axis=1) == 1).all():
        return np.asarray(values.argmax(axis=1))
    values = np.asarray(channels_last(values)) if values.ndim == 4 else values
    values = values[..., 0] if values.ndim in (2, 4) and values.shape[-1] == 1 else values
    whole = values.ndim in (1, 3) and np.isfinite(values).all() and np.array_equal(values, values.astype(np.int32))
    return values.astype(np.int32) if whole else y


def _read_npy(path: Path) -> Values:
    with _reading(path):
        values: Values = np.lib.format.open_memmap(path.expanduser(), "r")
    return _with_samples(path, values)


def _read_npz(path: Path, label: str | None) -> dict[tuple[str, str], Values]:
    with _reading(path), zipfile.ZipFile(path) as archive:
        members = {name.removesuffix(".npy"): name for name in archive.namelist()}
        places: dict[tuple[str, str], str] = {}
        for name in members:
            if (place := _place(name, label, len(members))) and places.setdefault(place, name) != name:
                raise BadFormatError(f"{path} has both {places[place]} and {name}. Keep one of them.")
        if label and label not in members:
            raise BadFormatError(f"{path} has no array {label!r}.{suggest(label, members)}")
        splits = {split for split, _ in places}
        if not (splits == {WHOLE} or ("train" in splits and WHOLE not in splits)) or any(
            (split, "x") not in places for split in splits
        ):
            raise BadFormatError(
                f"{path} holds {', '.join(members) or 'no arrays'}. Name them x and y, or x_train, y_train, x_test "
                "and so on."
            )
        return {place: _with_samples(path, _member(path, archive, members[name])) for place, name in places.items()}


def _place(name: str, label: str | None, count: int) -> tuple[str, str] | None:
    """An array's split and role, from a name such as "x", "X_train" or "test_labels"."""
    if name == label or count == 1:
        return WHOLE, "y" if name == label else "x"
    words = [name] if name in _ROLES else re.split(r"[-_ .]", name.casefold())
    splits, roles = [SPLIT_NAMES[w] for w in words if w in SPLIT_NAMES], [_ROLES[w] for w in words if w in _ROLES]
    if len(roles) != 1 or len(splits) + 1 != len(words) or (label and roles == ["y"]):
        return None
    return splits[0] if splits else WHOLE, roles[0]


def _member(path: Path, archive: zipfile.ZipFile, name: str) -> Values:
    """An archive can't be mapped, so a large member is unpacked into the cache."""
    with archive.open(name) as file:
        if archive.getinfo(name).file_size <= rows.IN_MEMORY_BYTES:
            return np.lib.format.read_array(file)
        old = np.lib.format.read_magic(file) == (1, 0)
        shape, fortran, dtype = (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(
            file
        )
        if dtype.hasobject:
            raise ValueError("it holds Python objects")
        pieces = (np.frombuffer(piece, np.uint8) for piece in iter(lambda: file.read(_PIECE_BYTES), b""))
        raw = cached(f"{path.resolve()} {name}", [path], pieces, (math.prod(shape) * dtype.itemsize,), np.uint8)
        return raw.view(dtype).reshape(shape, order="F" if fortran else "C")


def _with_samples(path: Path, values: Values) -> Values:
    if not values.ndim or not values.size:
        raise BadFormatError(f"{path} holds an array without samples: its shape is {values.shape}.")
    return values


def _numbered(path: Path, labels: Values, classes: Sequence[str]) -> Values:
    names, places = np.unique(labels.astype(str), return_inverse=True)
    for name in map(tidy, names):
        if name not in classes:
            raise BadFormatError(f"{path} has the class {name!r}, which isn't trained.{suggest(name, classes)}")
    return np.array([classes.index(tidy(name)) for name in names], np.int32)[places]


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        cause = getattr(error, "strerror", None) or str(error).rstrip(".")
        if "object" in cause.lower():
            cause = "it holds Python objects, and reading those could run code. Save numbers, or text as dtype=str"
        raise BadFormatError(f"{path} can't be read: {cause}.") from None
