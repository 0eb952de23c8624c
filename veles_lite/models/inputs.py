"""Reading files for a trained model, the way its training data was read."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from veles_lite.array import Values
from veles_lite.data.files import arrays, images, texts
from veles_lite.data.files.loaded import WHOLE, RawSplit
from veles_lite.data.files.spool import spooled
from veles_lite.data.parts import keys_text
from veles_lite.data.preprocessing import Column, ImageFormat
from veles_lite.data.rows import Rows
from veles_lite.data.samples import PIXEL_RANGE, Inputs, in_order_of, is_pixels, read_inputs, read_part
from veles_lite.data.signature import Signature
from veles_lite.data.sources import PathLike, in_format, kind_of, read_files
from veles_lite.data.tables import sheet
from veles_lite.data.tables.series import read_series
from veles_lite.data.tables.table import Dialect, Table, fill_gaps
from veles_lite.errors import BadFormatError, shape_text
from veles_lite.sequences import Sequences

_LOG = logging.getLogger("veles_lite.data")


def read_unlabelled(sources: Sequence[PathLike], signature: Signature, dialect: Dialect) -> list[RawSplit]:
    """Images, folders of them, tables and arrays, in the order given. Each sample is named after its place."""
    runs: list[Path | list[Path]] = []
    for path in (Path(source).expanduser() for source in sources):
        if not path.exists():
            raise BadFormatError(f"{path} doesn't exist.")
        if path.is_file() and path.suffix.lower() in sheet.SUFFIXES + arrays.SUFFIXES:
            runs.append(path)
            continue
        if not (found := images.images_in(path) if path.is_dir() else [path]):
            raise BadFormatError(f"{path} holds no images.")
        if runs and isinstance(runs[-1], list):
            runs[-1] += found
        else:
            runs.append(found)
    return [_images(run, signature) if isinstance(run, list) else _rows(run, signature, dialect) for run in runs]


def read_labelled(
    source: Any, signature: Signature, dialect: Dialect, split: str | None, label: str | None
) -> tuple[str, RawSplit]:
    """The split of that name, or else the test set, or the validation set, or all that there is."""
    if kind_of(source) == "table":
        parts = {WHOLE: table_rows(source, signature, dialect, label=label, labelled=True)}
    else:
        loaded = read_files(
            source, partial(_image_format, signature), label or signature.preprocessing.label, signature.classes
        )
        if signature.classes and len(signature.sample) == 3 and kind_of(source) == "arrays":
            loaded = replace(
                loaded, parts={n: replace(p, y=arrays.class_numbers(p.y)) for n, p in loaded.parts.items()}
            )
        parts = {
            name: _with_our_classes(source, part, loaded.classes, signature) for name, part in loaded.parts.items()
        }
    name = split or next(name for name in ("test", "validation", "train", WHOLE) if name in parts)
    if name not in parts:
        raise BadFormatError(f"{source} has no {name} set. It has: {', '.join(parts)}.")
    return name, fitted(parts[name], signature)


def _with_our_classes(
    source: PathLike, part: RawSplit, classes: Sequence[str] | None, signature: Signature
) -> RawSplit:
    """Where only the data or only the model has names for the classes, a name that is a number is that label."""
    ours, y = signature.classes, part.y
    if (
        signature.reconstructs
        or y is None
        or y.dtype.kind == "f"
        or is_pixels(y)
        or (classes is None) == (ours is None)
    ):
        return part
    if classes is not None:
        if not all(map(str.isdecimal, classes)):
            raise BadFormatError(f"This model's classes are numbered, so {source} must name them 0, 1 and so on.")
        return replace(part, y=np.array(classes, int)[np.asarray(y)])
    if ours is None or not all(map(str.isdecimal, ours)):
        return part
    labels, places = np.unique(np.asarray(y), return_inverse=True)
    numbers = {int(name): number for number, name in enumerate(ours)}
    if unknown := set(labels.tolist()) - numbers.keys():
        raise BadFormatError(f"{source} has the label {min(unknown)}, which isn't among {', '.join(ours[:20])}.")
    return replace(part, y=np.array([numbers[label] for label in labels.tolist()])[places])


def _image_format(signature: Signature, paths: list[Path]) -> ImageFormat:
    if signature.preprocessing.images is None:
        raise BadFormatError(f"{paths[0]} can't be used: this model takes {_what_it_takes(signature)}.")
    images.survey(paths)
    return signature.preprocessing.images


def _images(paths: list[Path], signature: Signature) -> RawSplit:
    wanted = _image_format(signature, paths)
    pieces = images.decoded(paths, partial(images.read_image, wanted=wanted))
    x = spooled(pieces, (len(paths), *wanted.shape), wanted.dtype)
    return RawSplit(Rows(x), names=list(map(str, paths)))


def _rows(path: Path, signature: Signature, dialect: Dialect) -> RawSplit:
    if path.suffix.lower() in sheet.SUFFIXES:
        part = table_rows(path, signature, dialect)
        if signature.preprocessing.series:
            return part
    else:
        parts = arrays.read_arrays(path).parts
        split = "test" if "test" in parts else next(iter(parts))
        if len(parts) > 1:
            _LOG.warning("%s has several splits. These predictions are for its %s set.", path, split)
        part = fitted(replace(parts[split], y=None), signature)
    return RawSplit(part.x, names=[f"{path}:{number}" for number in np.asarray(part.names)])


def checked_samples(x: Any, signature: Signature, key: str, floats: DTypeLike = np.float32) -> Inputs:
    """An input, or the entry of this key, checked and in the type that it is kept in."""
    x = in_order_of(signature.preprocessing.feature_names, x)
    name, sample, listed = key or "x", signature.sample, x if isinstance(x, list | tuple) else [x]
    if signature.preprocessing.text and (given_texts := texts.as_texts(x)):
        return texts.tokenized(given_texts, signature.preprocessing.text)
    if listed and all(
        images.is_picture(item) or isinstance(item, bytes | bytearray | str | os.PathLike) for item in listed
    ):
        x = _pictures(listed, signature)
    elif isinstance(x, np.ndarray):
        x = fitted(RawSplit(x), signature).x
    samples = (read_part if signature.integer else read_inputs)(x, name, floats)
    if signature.integer and samples.dtype != np.int32:
        raise BadFormatError(f"{name} held integers in training, but here it holds {samples.dtype.name}.")
    fixed = 1 if signature.ragged or isinstance(samples, Sequences) else 0
    if samples.shape[1 + fixed :] != sample[fixed:] or len(samples.shape) != 1 + len(sample):
        given = np.shape(samples if len(samples.shape) > 2 else np.asarray(x))
        hint = f" For one sample, pass {name}[None]." if given == sample else ""
        raise BadFormatError(
            f"{name} is {shape_text(given)}, but the network takes samples of {shape_text(sample)}.{hint}"
        )
    return samples


def pixels_between(pixels: Values, black: float, white: float) -> Values:
    floats: Values = pixels.astype(np.float32) * np.float32(white - black) / np.float32(PIXEL_RANGE)
    return floats + np.float32(black)


def _pictures(given: Sequence[Any], signature: Signature) -> Values:
    if (wanted := signature.preprocessing.images) is None:
        raise BadFormatError(f"This model takes {_what_it_takes(signature)}, not images. Train it on images of uint8.")
    return np.stack([images.read_picture(picture, f"Image {place}", wanted) for place, picture in enumerate(given)])


def _what_it_takes(signature: Signature) -> str:
    if signature.inputs:
        return f"{keys_text(signature.inputs)}, in Python"
    if signature.preprocessing.text:
        return "texts, in a .txt file with one a line, or in a table"
    return "tables" if takes_tables(signature) else f"arrays of {shape_text(signature.sample)} samples"


def fitted(part: RawSplit, signature: Signature) -> RawSplit:
    """An array of images gets the size that files would."""
    wanted = signature.preprocessing.images
    if wanted and part.x.dtype == np.uint8 and len(part.x.shape) == 3 and part.x.shape != wanted.shape:
        part = replace(part, x=np.asarray(part.x)[..., None])
    if wanted and wanted.high_bit_depth and part.x.dtype == np.uint16:
        part = replace(part, x=np.asarray(part.x, np.float32) / (2**16 - 1))
    if len(signature.sample) == 3 and part.x.shape[1:] != signature.sample and not (wanted and wanted.channels_first):
        moved = arrays.channels_last(part.x)
        resizable = wanted and is_pixels(part.x)
        part = replace(part, x=moved) if resizable or moved.shape[1:] == signature.sample else part
    return in_format(part, wanted) if wanted and is_pixels(part.x) else part


def takes_tables(signature: Signature) -> bool:
    return bool(signature.preprocessing.table or signature.preprocessing.series)


def table_rows(
    source: Any, signature: Signature, dialect: Dialect, *, label: str | None = None, labelled: bool = False
) -> RawSplit:
    """Of a file or a frame. Of a series, that is the window at its end, whose names are the times to come."""
    source, own = Path(source).expanduser() if isinstance(source, str) else source, signature.preprocessing
    if own.text:
        return _texts(source, signature, dialect, (label or own.label or "label") if labelled else None)
    if own.series:
        series = read_series(source, own.series, dialect)
        end = len(series.values)
        if labelled and end < own.series.context + own.series.horizon:
            raise BadFormatError(f"It takes {own.series.context + own.series.horizon} steps to score a forecast.")
        future = series.names(end + np.arange(own.series.horizon))
        return series.windows(0, end) if labelled else RawSplit(series.inputs(np.array([end])), names=future)
    if (form := own.table) is None:
        raise BadFormatError(f"{source} is a table, and this model wasn't trained on one.")
    form, labelled = replace(form, label=label or form.label), labelled and not signature.reconstructs
    table = Table(
        source, [*(column.name for column in form.columns), *[form.label] * labelled], dialect, only_those=True
    )
    lenient = labelled and form.missing == "fill"
    if lenient and (skipped := table.skip_unlabelled(form.label, signature.classes is None)):
        _LOG.warning("%s: %d rows without a label are left out.", table.name, skipped)
    part = table.encode(form, signature.classes, labelled=labelled)
    assert isinstance(part.x, Rows)
    table.warn_of_gaps()
    fill_gaps(form, part.x)
    return part


def _texts(source: Any, signature: Signature, dialect: Dialect, label: str | None) -> RawSplit:
    form, labels = signature.preprocessing.text, None
    assert form is not None
    if label is None and isinstance(source, Path) and source.suffix.lower() == ".txt":
        found, lines = texts.lines_of(source, dialect)
    elif label is None or signature.classes:
        table = Table(source, [form.column, *filter(None, [label])], dialect, only_those=True)
        found, labels, lines = table.texts(form.column, Column(label, [*(signature.classes or ())]) if label else None)
    else:
        raise BadFormatError("This model has no classes to score. For its outputs, use predict.")
    return RawSplit(texts.tokenized(found, form), labels, lines)  # type: ignore[arg-type]
