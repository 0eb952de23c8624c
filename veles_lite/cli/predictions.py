"""What `predict` writes: rows of CSV or JSON, an array, or images."""

import codecs
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, TextIO

import numpy as np
from PIL import Image

from veles_lite.array import Values
from veles_lite.cli.spelling import as_csv_cell, kept_columns
from veles_lite.data.files import images
from veles_lite.data.files.masks import colour_of
from veles_lite.data.noting import noting_warnings
from veles_lite.data.rows import chunks
from veles_lite.data.tables.dialect import Dialect
from veles_lite.data.tables.opening import is_a_table
from veles_lite.data.tables.table import Table
from veles_lite.errors import VelesError, shape_text
from veles_lite.files import claimed, replacing
from veles_lite.models.answers import answer_of
from veles_lite.models.ensemble import Ensemble
from veles_lite.models.inputs import read_texts
from veles_lite.models.model import Model
from veles_lite.models.spans import Span, spans_of
from veles_lite.report import pictures

Results = Iterable[tuple[str, Values]]
"""Each sample's name, and what the model makes of it."""
Kept = Iterable[dict[str, str]]


def kept_cells(model: Model | Ensemble, paths: Sequence[str], names: Sequence[str], encoding: str | None) -> Kept:
    own, rows = model.signature.preprocessing, list[dict[str, str]]()
    needed = own.table.names if own.table else [own.text.column] if own.text else []
    if not needed or not all(is_a_table(Path(path).expanduser()) for path in paths):
        raise VelesError("--keep takes columns of tables, for a model that gives a prediction for each of their rows.")
    for path in paths:
        with noting_warnings(known=None):
            known = own.table.columns if own.table else ()
            sheet = Table(path, needed, Dialect(encoding=encoding), knows=known, every_row=True).sheet
        columns = {name: cells.texts() for name, cells in kept_columns(sheet, names).items()}
        rows += (dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True))
    return rows


def by_token(
    model: Model | Ensemble, results: Results, kept: Kept, paths: Sequence[str], dialect: Dialect
) -> tuple[Results, Kept]:
    """For a classifier of tokens: a row for each token, in place of one for each text."""
    texts = [text for path in paths for text in read_texts(Path(path).expanduser(), model.signature, dialect)[0]]
    names, chances = zip(*results, strict=True)
    rows = list[tuple[tuple[str, Any], dict[str, str]]]()
    for name, cells, spans in zip(names, kept, spans_of(texts, chances, model.signature), strict=False):
        if shared := cells.keys() & Span._fields:
            raise VelesError(f"The column {min(shared)!r} can't be kept, since the output has one of that name.")
        rows += (((name, span), cells) for span in spans)
    return [result for result, _ in rows], [cells for _, cells in rows]


def write_rows(
    model: Model | Ensemble, results: Results, kept: Kept, file: TextIO | codecs.StreamWriter, as_json: bool
) -> None:
    records = (
        {"input": name} | cells | _record(model, values)
        for (name, values), cells in zip(results if as_json else _of_one_shape(results), kept, strict=False)
    )
    for number, record in enumerate(records):
        if as_json:
            file.write(json.dumps(record, ensure_ascii=False) + "\n")
            continue
        if (chances := record.pop("probabilities", {})) and isinstance(record["prediction"], list):
            record["prediction"] = (model.signature.preprocessing.tags or "|").join(record["prediction"])
        cells = record | {f"p({name})": value for name, value in chances.items()}
        if number == 0:
            file.write(",".join(map(as_csv_cell, cells)) + "\n")
        file.write(",".join(as_csv_cell(own) if isinstance(own, str) else str(own) for own in cells.values()) + "\n")


def write_out(
    model: Model | Ensemble, results: Results, kept: Kept, names: Sequence[str], out: Path, kind: str
) -> None:
    """A file appears only when it is whole."""
    if not kind:
        with claimed(out):
            return _write_images(model, results, names, out)
    with replacing(out, new=True) as file:
        if kind == ".npy":
            _write_array(_of_one_shape(results), len(names), file)
        else:
            write_rows(model, results, kept, codecs.getwriter("utf-8")(file, "replace"), as_json=kind == ".jsonl")


def _of_one_shape(results: Results) -> Results:
    """An array's rows and a CSV file's lines must all be alike."""
    first = None
    for name, values in results:
        shape = shape_text(np.shape(values))
        if shape != (first := first or shape):
            raise VelesError(
                f"{name} gives {shape} values, but those before it gave {first}. Predict each size by itself."
            )
        yield name, values


def _write_array(results: Results, count: int, file: BinaryIO) -> None:
    for number, (_, values) in enumerate(results):
        if number == 0:
            header = {"descr": "<f4", "fortran_order": False, "shape": (count, *values.shape)}
            np.lib.format.write_array_header_1_0(file, header)
        file.write(np.ascontiguousarray(values, "<f4").data)


def _write_images(model: Model | Ensemble, results: Results, names: Sequence[str], folder: Path) -> None:
    """A PNG for each sample, in subfolders like those of the inputs."""
    for (name, values), path in zip(results, list(_image_paths(names, folder)), strict=True):
        if model.loss.HAS_ACCURACY and values.ndim == 3:
            image = _mask(model, values if values.shape[2] > 1 else np.dstack([1 - values, values]))
        elif pictures.is_picture(values.shape):
            image = pictures.as_image(values)
        else:
            raise VelesError(
                f"The model gives {shape_text(values.shape)} values, which are no image. Use --out FILE.npy."
            )
        form = model.signature.preprocessing.images
        # A mask is of most use laid over its image.
        if model.loss.HAS_ACCURACY and form and form.resize == "stretch" and Path(name).is_file():
            (header,) = images.survey([Path(name)])
            image = image.resize((header.columns, header.rows), Image.Resampling.NEAREST)
        with replacing(path, new=True) as file:
            image.save(file, "PNG")


def _record(model: Model | Ensemble, values: Values | dict[str, Values] | Span) -> dict[str, Any]:
    if isinstance(values, Span):
        return values._asdict()
    if not isinstance(values, dict) and values.ndim > 1 and values.size != values.shape[-1]:
        raise VelesError(
            f"The model gives {shape_text(values.shape)} values for each sample. Add --out FILE.npy, or for images "
            "--out FOLDER."
        )
    record = answer_of(model, values if isinstance(values, dict) else values.ravel())
    if "probabilities" in record or not isinstance(numbers := record["prediction"], list):
        return record
    return {f"prediction_{place}": number for place, number in enumerate(numbers)}


def _mask(model: Model | Ensemble, chances: Values) -> Image.Image:
    """In the colours of the masks that it was trained on, if it was."""
    own = [colour_of(name) for name in model.classes or ()]
    colours = pictures.class_colours(chances.shape[2])
    if len(own) == len(colours) and None not in own:
        colours = np.array(own) / 255
    palette = np.rint(255 * colours).astype(np.uint8)
    return Image.fromarray(np.concatenate([palette[chances[rows].argmax(axis=2)] for rows in chunks(chances.shape)]))


def _image_paths(names: Sequence[str], folder: Path) -> Iterator[Path]:
    sources = [Path(name).absolute() for name in names]
    shared = len(set(sources[0].parents).intersection(*(source.parents for source in sources)))
    taken: set[str] = set()  # many file systems ignore case
    for source in sources:
        parts = source.parts[shared:] if shared else (re.sub(r"\W", "", source.drive), *source.parts[1:])
        path = folder.joinpath(*parts).with_name(f"{source.name.replace(':', '_')}.png")
        if source.is_file() and str(short := path.with_name(f"{source.stem}.png")).casefold() not in taken:
            path = short
        if path.exists():
            raise VelesError(f"{path} exists already. Choose another folder for --out.")
        taken.add(str(path).casefold())
        yield path
