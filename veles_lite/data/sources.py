"""Data sets by name or by path."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np

from veles_lite import settings
from veles_lite.data.classes import warn_of_odd_classes
from veles_lite.data.dataset import Dataset
from veles_lite.data.files import arrays, images, pixels
from veles_lite.data.files.idx import holds_idx, read_idx_folder
from veles_lite.data.files.image_folders import ChooseFormat, read_image_folder, whole_images_by_split
from veles_lite.data.files.loaded import WHOLE, Loaded, RawSplit
from veles_lite.data.files.spool import spooled
from veles_lite.data.files.texts import tokenized
from veles_lite.data.named import NAMES, read_named
from veles_lite.data.noting import noting_warnings
from veles_lite.data.preprocessing import Column, ImageFormat, Preprocessing
from veles_lite.data.rows import Rows, chunks
from veles_lite.data.samples import SHADES
from veles_lite.data.splitting import cut_into_splits
from veles_lite.data.tables import series, sheet
from veles_lite.data.tables.decisions import Choices
from veles_lite.data.tables.dialect import Dialect
from veles_lite.data.tables.loading import Cut, from_table
from veles_lite.data.tables.opening import is_a_table
from veles_lite.data.tables.table import Table
from veles_lite.errors import BadFormatError, shape_text, suggest

PathLike = str | os.PathLike[str]


def load_dataset(
    source: Any,
    *,
    label: str | None = None,
    regression: bool = False,
    ignore: str | Sequence[str] = (),
    categorical: str | Sequence[str] = (),
    numeric: str | Sequence[str] = (),
    missing: Literal["error", "fill"] = "error",
    decimal: Literal[".", ","] | None = None,
    encoding: str | None = None,
    size: settings.Size | None = None,
    channels: Literal[1, 3] | None = None,
    resize: Literal["stretch", "crop"] = "stretch",
    normalize: bool | None = None,
    preprocessing: Preprocessing | None = None,
    validation: float = 0.1,
    test: float = 0.1,
    seed: int = 0,
    text: str | None = None,
    day_first: bool | None = None,
    time: str | None = None,
    group: str | None = None,
    as_images: bool = False,
    horizon: int | None = None,
    context: int | None = None,
) -> Dataset:
    """Load a folder of images, a table or a frame, numpy or IDX files, or "digits", "fashion-mnist" or "mnist".

    A name wins over a folder like it. The manual's page Data describes the files and the settings.

    Examples:
        >>> load_dataset("digits").test.x.shape
        (359, 8, 8, 1)
    """
    cut = cutter(validation, test, seed)
    if channels not in (None, 1, 3):
        raise BadFormatError(f"channels must be 1 or 3, not {channels!r}.")
    kind, sides = kind_of(source), None if size is None else settings.pair("size", size)
    misplaced: dict[str, object] = (
        {"size": size, "channels": channels, "preprocessing": preprocessing} if kind == "table" else {"text": text}
    )
    if kind != "table" or text:
        misplaced |= {"ignore": ignore, "categorical": categorical, "regression": regression, "decimal": decimal}
        misplaced |= {"day_first": day_first is not None, "time": time, "group": group, "horizon": horizon}
        misplaced["numeric"] = numeric
    if horizon is None:
        misplaced["context"] = context
    else:
        misplaced |= {"ignore": ignore, "categorical": categorical, "group": group, "normalize": normalize is False}
        misplaced["numeric"] = numeric
    if kind == "table" and text:
        misplaced |= {"preprocessing": None, "normalize": normalize}
    if kind != "table":
        misplaced |= {"label": kind in ("named", "idx") and label, "missing": missing != "error", "encoding": encoding}
    misplaced["test"] = kind in ("named", "idx") and test != 0.1
    settings.choice("resize", resize, ("stretch", "crop"))
    where = "a table" if sheet.is_a_frame(source) else source
    for name in filter(misplaced.get, misplaced):
        raise BadFormatError(f"The setting {name!r} has no meaning for {where}.")

    normalize = kind in ("table", "images") if normalize is None else normalize
    dialect, fitting = Dialect(missing, decimal, encoding, day_first), partial(images.fitting_format, resize=resize)
    with noting_warnings() as warnings:
        if text:
            loaded = _from_texts(source, text, label, dialect, preprocessing, cut)
        elif horizon is not None:
            loaded = series.from_series(source, dialect, time, label, horizon, context, (validation, test))
        elif kind == "table":
            table = Table(source, [label] if label else [], dialect)
            choices = Choices(listed(ignore), listed(categorical), listed(numeric))
            loaded = from_table(table, label, choices, cut, regression, normalize, time, group)
        elif preprocessing is not None:
            if kind != "images" or (wanted := preprocessing.images) is None or sides or channels:
                raise BadFormatError("preprocessing= takes that of a model of images, a folder of images, and no size.")
            loaded, inputs = read_files(source, partial(_surveyed, wanted), label), preprocessing.inputs
            own = Preprocessing(wanted, inputs=inputs, label=label, tags=loaded.preprocessing.tags)
            loaded = replace(loaded, parts=cut(loaded.parts), preprocessing=own)
        else:
            loaded = read_files(source, partial(fitting, size=sides, channels=channels), label)
            loaded = arrays.as_images(source, loaded) if as_images and kind != "images" else loaded
            if kind != "images" and (sides or channels):
                loaded = _resized(loaded, sides, channels, resize)
            # The well-known sets keep the validation set that arrays get, so that their figures stay comparable.
            if kind not in ("named", "idx") or (validation, seed) != (0.1, 0):
                loaded = replace(loaded, parts=cut(loaded.parts))
        # Tables are scaled as they are read, and a model's own preprocessing has its scaling.
        return dataset_of(source, loaded, normalize and kind != "table" and preprocessing is None, warnings)


def cutter(validation: float, test: float, seed: int) -> Cut:
    settings.number("validation", validation, least=1e-9, below=1 - settings.number("test", test, below=1))
    return partial(cut_into_splits, validation=validation, test=test, seed=settings.integer("seed", seed, least=0))


def dataset_of(source: object, loaded: Loaded, normalize: bool, warnings: list[str]) -> Dataset:
    splits: dict[str, Any] = {name: (part.x, part.y) for name, part in loaded.parts.items()}
    data = Dataset(**splits, classes=loaded.classes, normalize=normalize, preprocessing=loaded.preprocessing)
    parts = {name: loaded.parts[name] for name in data.splits if name in loaded.parts}
    data.names = {name: np.asarray(part.names) for name, part in parts.items() if part.names is not None}
    data.groups = {name: part.groups for name, part in parts.items() if part.groups is not None}
    data.groups = data.groups if {"train", "validation"} <= data.groups.keys() else {}
    data.split_by_time = bool(loaded.preprocessing.series) or any(part.times is not None for part in parts.values())
    data.baselines = series.baselines(form) if (form := loaded.preprocessing.series) else {}
    if loaded.whole_images:
        data.whole_images = whole_images_by_split(Path(str(source)).expanduser(), loaded)
    data.notes, data.warnings = loaded.notes, warnings
    data.is_from_files = not (isinstance(source, str) and source in NAMES)
    warn_of_odd_classes("The table" if sheet.is_a_frame(source) else source, data)
    return data


def kind_of(source: Any) -> Literal["named", "idx", "images", "table", "arrays"]:
    if sheet.is_a_frame(source):
        return "table"
    if not isinstance(source, str | os.PathLike):
        raise BadFormatError(f"The data must be a path, a name, a frame or a list of dicts, not {source!r:.60}.")
    if isinstance(source, str) and source in NAMES:
        return "named"
    path = Path(source).expanduser()
    if path.is_dir():
        return "idx" if holds_idx(path) else "table" if is_a_table(path) else "images"
    if path.is_file() and path.suffix.lower() in sheet.SUFFIXES + arrays.SUFFIXES:
        return "table" if path.suffix.lower() in sheet.SUFFIXES else "arrays"
    problem = "is of no kind that can be read" if path.exists() else "doesn't exist"
    raise BadFormatError(
        f"{str(source)!r} {problem}. Give a folder of images or IDX files, a .csv, .tsv, .xlsx, .parquet, "
        f".npy or .npz file, or one of: {', '.join(NAMES)}.{suggest(str(source).lower(), NAMES)}"
    )


def read_files(
    source: PathLike,
    choose_format: ChooseFormat,
    label: str | None,
    classes: Sequence[str] | None = None,
    tags: str | None = None,
) -> Loaded:
    """Anything but a table."""
    path = Path(source).expanduser()
    match kind_of(source):
        case "named":
            return read_named(str(source))
        case "idx":
            return read_idx_folder(path)
        case "images":
            return read_image_folder(path, choose_format, classes, label, tags)
    return arrays.read_arrays(path, label, classes)


def in_format(part: RawSplit, wanted: ImageFormat) -> RawSplit:
    """Images that came as an array of 8 or 16 bits, as if they had come as files."""
    x, (rows, columns) = part.x, (*part.x.shape[1 + wanted.channels_first :], 0, 0)[:2]
    fits = x.shape[1:] == wanted.shape_for(rows, columns)
    if fits and x.dtype not in (np.uint16, np.int16):
        return part
    shape = x.shape if fits else (len(x), *wanted.shape_for(*(*x.shape[1:], 0, 0)[:2]))
    has_masks = part.y is not None and len(part.y.shape) > 2
    if not fits and (x.dtype not in SHADES or x.shape[3:] not in ((1,), (3,), (wanted.channels,)) or has_masks):
        raise BadFormatError(
            f"{shape_text(x.shape)} {x.dtype.name} values can't be resized to {shape_text(shape[1:])}. That takes "
            "images of uint8 or uint16 with 1 or 3 channels, and no masks."
        )
    pictures = (picture for some in chunks(x.shape) for picture in x[some])
    if fits and wanted.channels_first:
        pictures = (np.moveaxis(picture, 0, 2) for picture in pictures)
    pieces = (pixels.in_its_format(picture, "An image", wanted) for picture in pictures)
    return replace(part, x=next(pieces)[None] if len(x) == 1 else Rows(spooled(pieces, shape, wanted.dtype)))


def _surveyed(wanted: ImageFormat, paths: list[Path], masks: list[Path]) -> ImageFormat:
    images.survey(paths)
    return wanted


def _resized(loaded: Loaded, size: settings.Pair | None, channels: int | None, resize: str) -> Loaded:
    own = (*next(iter(loaded.parts.values())).x.shape[1:], 1, 1, 1)
    rows, columns = size or own[:2]
    deep = next(iter(loaded.parts.values())).x.dtype in (np.uint16, np.int16)
    wanted = ImageFormat(rows, columns, channels or own[2], resize, high_bit_depth=deep, deep_colours=deep)
    parts = {name: in_format(part, wanted) for name, part in loaded.parts.items()}
    return Loaded(parts, loaded.classes, replace(loaded.preprocessing, images=wanted))


def _from_texts(
    source: Any, text: str, label: str | None, dialect: Dialect, preprocessing: Preprocessing | None, cut: Cut
) -> Loaded:
    if preprocessing is None or preprocessing.text is None or label is None:
        raise BadFormatError("text= needs a `label`, and the `preprocessing` of a model of texts, for its tokenizer.")
    if sheet.column_key(text) == sheet.column_key(label):
        raise BadFormatError(f"The text and the label are both {label!r}. Name two columns.")
    table = Table(source, [label, text], dialect)
    classes, form = table.classes(label), replace(preprocessing.text, column=text)
    texts, labels, lines = table.texts(text, Column(label, classes))
    tokens, parts = tokenized(texts, form), cut({WHOLE: RawSplit(np.arange(len(texts)), labels, lines)})
    parts = {name: replace(part, x=tokens[np.asarray(part.x)]) for name, part in parts.items()}  # type: ignore[arg-type]
    return Loaded(parts, classes, Preprocessing(label=label, text=form))


def listed(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)
