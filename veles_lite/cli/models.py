"""`predict`, `evaluate` and `export`: the commands that use a trained model."""

import itertools
import json
import re
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from veles_lite.cli import display, predictions
from veles_lite.cli.failures import reported
from veles_lite.cli.options import DeviceSpec
from veles_lite.cli.workflow_file import run_file
from veles_lite.errors import VelesError
from veles_lite.units import load_model
from veles_lite.units.data.files.tables import Dialect
from veles_lite.units.models.evaluation import Evaluation
from veles_lite.units.models.inputs import read_unlabelled
from veles_lite.units.models.model import Model

SnapshotFile = Annotated[
    str, typer.Argument(metavar="MODEL", help="A run's best.safetensors, an .onnx file, or a pretrained model's name.")
]
SampleShape = Annotated[
    str | None, typer.Option(metavar="3,224,224", help="A sample's sizes, if an ONNX file leaves them free.")
]
OwnUnits = Annotated[str | None, typer.Option(metavar="FILE", help="The file that defines your own layers.")]
MissingOption = Annotated[
    Literal["error", "fill"] | None, typer.Option(help="For empty cells and unknown words. As in training by default.")
]
DecimalOption = Annotated[
    Literal[".", ","] | None, typer.Option(help="A table's decimal sign, where it can't be seen.")
]
EncodingOption = Annotated[str | None, typer.Option(help="A table's encoding, if not UTF-8.")]


def predict(
    snapshot: SnapshotFile,
    inputs: Annotated[list[Path], typer.Argument(metavar="INPUT...", help="Images, folders, tables or arrays.")],
    out: Annotated[Path | None, typer.Option(help="A .csv, .jsonl or .npy file, or a folder for images.")] = None,
    format: Annotated[Literal["csv", "jsonl"], typer.Option(help="What to print without --out.")] = "csv",
    device: DeviceSpec = "auto",
    workflow: OwnUnits = None,
    shape: SampleShape = None,
    missing: MissingOption = None,
    decimal: DecimalOption = None,
    encoding: EncodingOption = None,
) -> None:
    """Print a model's predictions."""
    with reported():
        if out is not None and out.is_file():
            raise VelesError(f"{out} exists already. Remove it, or choose another name for --out.")
        model = _load(snapshot, device, workflow, shape)
        parts = read_unlabelled(inputs, model.signature, Dialect(missing, decimal, encoding))
        names = [str(name) for part in parts for name in ([] if part.names is None else part.names)]
        values = (sample for part in parts for batch in model.batches(part.x) for sample in batch)
        results = zip(names, itertools.chain([next(values)], values), strict=True)
        kind = None if out is None else "" if out.is_dir() else out.suffix.lower()
        if out is None:
            predictions.write_rows(model, results, sys.stdout, format == "jsonl")
        elif kind not in ("", ".npy", ".csv", ".jsonl"):
            raise VelesError(f"--out takes a .csv, .jsonl or .npy file, or a folder for images, not {out}.")
        else:
            predictions.write_out(model, results, names, out, kind)


def evaluate(
    snapshot: SnapshotFile,
    data: Annotated[str, typer.Argument(metavar="DATA", help="Labelled data, as a workflow takes it.")],
    split: Annotated[str | None, typer.Option(help="train, validation or test. By default the last there is.")] = None,
    label: Annotated[str | None, typer.Option(help="The labels' column or array, if not as in training.")] = None,
    format: Annotated[Literal["text", "json"], typer.Option()] = "text",
    device: DeviceSpec = "auto",
    workflow: OwnUnits = None,
    shape: SampleShape = None,
    missing: MissingOption = None,
    decimal: DecimalOption = None,
    encoding: EncodingOption = None,
) -> None:
    """Score a model on labelled data."""
    with reported():
        model = _load(snapshot, device, workflow, shape)
        result = model.evaluate(data, split=split, label=label, missing=missing, decimal=decimal, encoding=encoding)
        names = [] if result.confusion is None else model.signature.class_names(len(result.confusion))
        if format == "text":
            _print_scores(result, names)
        else:
            confusion = {} if result.confusion is None else {"classes": names, "confusion": result.confusion.tolist()}
            print(json.dumps({"split": result.split, **result.figures(), **confusion}))


def export(
    snapshot: SnapshotFile,
    file: Annotated[Path, typer.Argument(metavar="FILE.onnx")],
    workflow: OwnUnits = None,
) -> None:
    """Write a model as an ONNX file."""
    with reported():
        if file.suffix.lower() != ".onnx" or file.resolve() == Path(snapshot).resolve():
            raise VelesError(f"The file to write must end in .onnx and be another than the model, unlike {file}.")
        _load(snapshot, "numpy", workflow, None).export(file)


def _load(snapshot: str, device: str, workflow: str | None, shape: str | None) -> Model:
    if workflow is not None:
        run_file(workflow)
    if shape is not None and not re.fullmatch(r"\d+([,x×]\d+)*", shape):
        raise VelesError(f"--shape takes sizes with commas between them, not {shape!r}.")
    return load_model(snapshot, device, shape=None if shape is None else [*map(int, re.findall(r"\d+", shape))])


def _print_scores(result: Evaluation, names: list[str]) -> None:
    console, figures = display.make_console(), result.figures()
    count = f"{figures.pop('samples'):,}"
    console.print(f"All {count} samples" if result.split == "all" else f"The {result.split} set, {count} samples")
    for name, value in figures.items():
        console.print(f"{name:10}{value:{'.2%' if name == 'accuracy' else '#.4g'}}")
    if result.confusion is not None:
        counts = zip(names, result.confusion.diagonal(), result.confusion.sum(1), result.confusion.sum(0), strict=True)
        rows = [
            [name, f"{true:,}", *(f"{right / total:.1%}" if total else "" for total in (true, guessed))]
            for name, right, true, guessed in counts
            if true or guessed
        ]
        console.print()
        display.print_table(console, ["class", "count", "recall", "precision"], rows, ["count", "recall", "precision"])
