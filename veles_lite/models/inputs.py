"""Reading files for a trained model, the way its training data was read."""

import itertools
import logging
import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from veles_lite.array import Shape, Values
from veles_lite.data.files import arrays, images, pixels, texts
from veles_lite.data.files.decoding import read_planes
from veles_lite.data.files.image_folders import listings_of
from veles_lite.data.files.loaded import WHOLE, RawSplit
from veles_lite.data.files.masks import WholeImages
from veles_lite.data.files.spool import spooled
from veles_lite.data.parts import keys_text
from veles_lite.data.preprocessing import Column, ImageFormat
from veles_lite.data.rows import Rows
from veles_lite.data.samples import PIXEL_RANGE, SHADES, Inputs, in_order_of, is_pixels, read_inputs, read_part
from veles_lite.data.signature import Signature
from veles_lite.data.sources import PathLike, in_format, kind_of, read_files
from veles_lite.data.tables.dialect import Dialect
from veles_lite.data.tables.opening import is_a_table
from veles_lite.data.tables.series import read_series
from veles_lite.data.tables.table import Table, table_for
from veles_lite.errors import BadFormatError, shape_text
from veles_lite.sequences import Sequences

_LOG = logging.getLogger("veles_lite.data")
_VALUES_AT_ONCE = 2**24


class Unread(NamedTuple):
    """Samples of one shape. Large images are decoded only when it is their turn."""

    names: list[str]
    read: Callable[[], Any]


def read_unlabelled(sources: Sequence[PathLike], signature: Signature, dialect: Dialect) -> list[Unread]:
    """Images, folders of them, tables and arrays, in the order given. Each sample is named after its place."""
    runs: list[Path | list[Path]] = []
    for path in (Path(source).expanduser() for source in sources):
        if not path.exists():
            raise BadFormatError(f"{path} doesn't exist.")
        if is_a_table(path) or (path.is_file() and path.suffix.lower() in arrays.SUFFIXES):
            runs.append(path)
            continue
        if not (found := images.images_in(path) if path.is_dir() else [path]):
            raise BadFormatError(f"{path} holds no images.")
        if runs and isinstance(runs[-1], list):
            runs[-1] += found
        else:
            runs.append(found)
    parts: list[Unread] = []
    for run in runs:
        if isinstance(run, list):
            parts += _images(run, signature)
        else:
            rows = _rows(run, signature, dialect)
            parts.append(Unread([*map(str, () if rows.names is None else rows.names)], partial(getattr, rows, "x")))
    return parts


def whole_images(source: Any, signature: Signature, split: str | None) -> tuple[str, WholeImages] | None:
    """As `read_labelled`, for a folder whose images keep their sizes."""
    wanted = signature.preprocessing.images
    if wanted is None or wanted.resize != "none" or kind_of(source) != "images":
        return None
    listings = listings_of(Path(source).expanduser())
    name = _split_to_score(source, [*listings], split)
    files = {path: mask if isinstance(mask, Path) else None for path, mask in listings[name].items()}
    images.survey([*files, *filter(None, files.values())])
    return name, WholeImages(files, wanted, signature.classes)


def read_labelled(
    source: Any, signature: Signature, dialect: Dialect, split: str | None, label: str | None
) -> tuple[str, RawSplit]:
    """The split of that name, or else the test set, or the validation set, or all that there is."""
    if kind_of(source) == "table":
        parts = {WHOLE: table_rows(source, signature, dialect, label=label, labelled=True)}
    else:
        own, choose_format = signature.preprocessing, partial(_image_format, signature)
        loaded = read_files(source, choose_format, label or own.label, signature.classes, own.tags)
        if signature.classes and len(signature.sample) == 3 and kind_of(source) == "arrays":
            loaded = replace(
                loaded, parts={n: replace(p, y=arrays.class_numbers(p.y)) for n, p in loaded.parts.items()}
            )
        parts = {
            name: _with_our_classes(source, part, loaded.classes, signature) for name, part in loaded.parts.items()
        }
    name = _split_to_score(source, [*parts], split)
    return name, fitted(parts[name], signature)


def _split_to_score(source: object, names: list[str], split: str | None) -> str:
    name = split or next(name for name in ("test", "validation", "train", WHOLE) if name in names)
    if name not in names:
        raise BadFormatError(f"{source} has no {name} set. It has: {', '.join(names)}.")
    return name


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


def _image_format(signature: Signature, paths: list[Path], masks: Sequence[Path] = ()) -> ImageFormat:
    if signature.preprocessing.images is None:
        raise BadFormatError(f"{paths[0]} can't be used: this model takes {_what_it_takes(signature)}.")
    images.survey([*paths, *masks])
    return signature.preprocessing.images


def _images(paths: list[Path], signature: Signature) -> Iterator[Unread]:
    """Neighbours of one size go together."""
    if (wanted := signature.preprocessing.images) is None:
        if len(signature.sample) < 3 or any(path.suffix.lower() not in images.TIFF_SUFFIXES for path in paths):
            raise BadFormatError(f"{paths[0]} can't be used: this model takes {_what_it_takes(signature)}.")
        yield from (_as_an_array(path, signature) for path in paths)
        return
    headers = dict(zip(paths, images.survey(paths), strict=True))
    counts = {path: pixels.sample_count(header, path, wanted) for path, header in headers.items()}
    for shape, group in itertools.groupby(
        paths, lambda path: wanted.shape_for(headers[path].rows, headers[path].columns)
    ):
        alike = [*group]
        largest = max(counts[path] for path in alike) * math.prod(shape)
        step = max(1, _VALUES_AT_ONCE // largest) if wanted.resize == "none" else len(alike)
        for some in (alike[start : start + step] for start in range(0, len(alike), step)):
            names = [name for path in some for name in _names(path, counts[path])]
            yield Unread(names, partial(_decoded, some, wanted, (len(names), *shape), largest))


def _decoded(paths: list[Path], wanted: ImageFormat, shape: Shape, largest: int) -> Values | Rows:
    if len(paths) == 1:
        return pixels.read_samples(paths[0], wanted)
    pieces = images.decoded(paths, partial(pixels.read_samples, wanted=wanted), largest)
    return Rows(spooled(pieces, shape, wanted.dtype))


def _as_an_array(path: Path, signature: Signature) -> Unread:
    """A model that was trained on arrays of numbers gets a TIFF's own: as a volume, or plane by plane."""
    (header,) = images.survey([path])
    is_volume = len(signature.sample) > 3
    names = _names(path, 1 if is_volume else header.planes)
    return Unread(names, lambda: read_planes(path)[None] if is_volume else read_planes(path))


def _names(path: Path, count: int) -> list[str]:
    return [str(path)] if count == 1 else [f"{path}:{number + 1}" for number in range(count)]


def _rows(path: Path, signature: Signature, dialect: Dialect) -> RawSplit:
    if is_a_table(path):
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


def checked_samples(
    x: Any, signature: Signature, key: str, floats: DTypeLike = np.float32, takes: Callable[[Shape], bool] | None = None
) -> Inputs:
    """An input, or the entry of this key, checked and in the type that it is kept in.

    `takes` says whether samples of another shape than the signature's are welcome.
    """
    x = in_order_of(signature.preprocessing.feature_names, x)
    name, sample, listed = key or "x", signature.sample, x if isinstance(x, list | tuple) else [x]
    if signature.preprocessing.text and (given_texts := texts.as_texts(x)):
        return texts.tokenized(given_texts, signature.preprocessing.text)
    if listed and all(
        pixels.is_picture(item) or isinstance(item, bytes | bytearray | str | os.PathLike) for item in listed
    ):
        x = _pictures(listed, signature)
    elif isinstance(x, np.ndarray):
        x = fitted(RawSplit(x), signature).x
    samples = (read_part if signature.integer else read_inputs)(x, name, floats)
    if signature.integer and samples.dtype != np.int32:
        raise BadFormatError(f"{name} held integers in training, but here it holds {samples.dtype.name}.")
    fixed = 1 if signature.ragged or isinstance(samples, Sequences) else 0
    if samples.shape[1 + fixed :] != sample[fixed:] or len(samples.shape) != 1 + len(sample):
        if takes is not None and not fixed and takes(samples.shape[1:]):
            return samples
        given = np.shape(samples if len(samples.shape) > 2 else np.asarray(x))
        hint = f" For one sample, pass {name}[None]." if given == sample else ""
        raise BadFormatError(
            f"{name} is {shape_text(given)}, but the network takes samples of {shape_text(sample)}.{hint}"
        )
    return samples


def pixels_between(values: Values, black: float, white: float) -> Values:
    floats: Values = values.astype(np.float32) * np.float32(white - black) / np.float32(PIXEL_RANGE)
    return floats + np.float32(black)


def _pictures(given: Sequence[Any], signature: Signature) -> Values:
    if (wanted := signature.preprocessing.images) is None:
        raise BadFormatError(f"This model takes {_what_it_takes(signature)}, not images. Train it on images of uint8.")
    read = [pixels.read_picture(picture, f"Image {place}", wanted) for place, picture in enumerate(given)]
    for place, image in enumerate(read):
        if image.shape != read[0].shape:
            raise BadFormatError(
                f"Image {place} is {shape_text(image.shape)}, but image 0 is {shape_text(read[0].shape)}. This model "
                "keeps their sizes, so give it each size by itself."
            )
    return np.stack(read)


def _what_it_takes(signature: Signature) -> str:
    if signature.inputs:
        return f"{keys_text(signature.inputs)}, in Python"
    if signature.preprocessing.text:
        return "texts, in a .txt file with one a line, or in a table"
    return "tables" if takes_tables(signature) else f"arrays of {shape_text(signature.sample)} samples"


def fitted(part: RawSplit, signature: Signature) -> RawSplit:
    """An array of images gets the size that files would."""
    wanted = signature.preprocessing.images
    are_shades = wanted is not None and part.x.dtype in SHADES
    if wanted and are_shades and len(part.x.shape) == 3 and part.x.shape != wanted.shape:
        is_one_image = wanted.resize == "none" and part.x.shape[2] == wanted.channels
        part = part if is_one_image else replace(part, x=np.asarray(part.x)[..., None])
    are_images = are_shades and len(part.x.shape) == 4
    if len(signature.sample) == 3 and part.x.shape[1:] != signature.sample and not (wanted and wanted.channels_first):
        moved = arrays.channels_last(part.x)
        part = replace(part, x=moved) if are_images or moved.shape[1:] == signature.sample else part
    return in_format(part, wanted) if wanted and are_images else part


def takes_tables(signature: Signature) -> bool:
    return bool(signature.preprocessing.table or signature.preprocessing.series)


def table_rows(
    source: Any, signature: Signature, dialect: Dialect, *, label: str | None = None, labelled: bool = False
) -> RawSplit:
    """Of a file or a frame. Of a series, that is the window at its end, whose names are the times to come."""
    source, own = Path(source).expanduser() if isinstance(source, str) else source, signature.preprocessing
    if own.text:
        column = (label or own.label or "label") if labelled else None
        found, labels, lines = read_texts(source, signature, dialect, column)
        return RawSplit(texts.tokenized(found, own.text), labels, lines)  # type: ignore[arg-type]
    if own.series:
        series = read_series(source, own.series, dialect)
        end = len(series.values)
        if labelled and end < own.series.context + own.series.horizon:
            raise BadFormatError(f"It takes {own.series.context + own.series.horizon} steps to score a forecast.")
        future = series.names(end + np.arange(own.series.horizon))
        return series.windows(0, end) if labelled else RawSplit(series.inputs(np.array([end])), names=future)
    if (form := own.table) is None:
        raise BadFormatError(f"{source} is a table, and this model wasn't trained on one.")
    if labelled and not signature.reconstructs:
        form = replace(form, label=label or form.label)
        known = [*form.columns, Column(form.label, [*(signature.classes or ())])]
        table = Table(source, [*form.names, form.label], dialect, knows=known)
        if form.missing == "fill" and (skipped := table.skip_unlabelled(form.label, signature.classes is None)):
            _LOG.warning("%s: %d rows without a label are left out.", table.name, skipped)
        part = table.encode_for_a_model(form, signature.classes, float, labelled=True)
    else:
        part = table_for(form, source, dialect).encode_for_a_model(form, None, float, labelled=False)
    return replace(part, x=part.x.astype(np.float32) if isinstance(part.x, Rows) else Rows(part.x, dtype=np.float32))


def read_texts(
    source: Any, signature: Signature, dialect: Dialect, label: str | None = None
) -> tuple[list[str], Values | None, Values]:
    """Those of a file or a frame, their classes and their lines."""
    form, labels = signature.preprocessing.text, None
    assert form is not None
    if label is None and isinstance(source, Path) and source.suffix.lower() == ".txt":
        found, lines = texts.lines_of(source, dialect)
    elif label is None or signature.classes:
        table = Table(source, [form.column, *filter(None, [label])], dialect, every_row=label is None)
        found, labels, lines = table.texts(form.column, Column(label, [*(signature.classes or ())]) if label else None)
    else:
        raise BadFormatError("This model has no classes to score. For its outputs, use predict.")
    return found, labels, lines
