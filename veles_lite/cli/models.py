"""`predict`, `evaluate`, `generate` and `export`: the commands that use a trained model."""

from __future__ import annotations

import itertools
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from veles_lite.cli.failures import reported
from veles_lite.cli.options import DeviceSpec, Threads, Tune
from veles_lite.compiler.precision import Precision
from veles_lite.errors import VelesError

if TYPE_CHECKING:
    from veles_lite.devices.device import Device
    from veles_lite.models.ensemble import Ensemble
    from veles_lite.models.evaluation import Evaluation
    from veles_lite.models.model import Model

SnapshotFile = Annotated[
    str, typer.Argument(metavar="MODEL", help="A run's best.safetensors, an .onnx file, or a pretrained model's name.")
]
SampleShape = Annotated[
    str | None, typer.Option(metavar="3,224,224", help="A sample's sizes, if an ONNX file leaves them free.")
]
InputRange = Annotated[
    str | None, typer.Option(metavar="0,255", help="What an ONNX file wants for black and white, if not 0,1.")
]
OwnUnits = Annotated[str | None, typer.Option(metavar="FILE", help="The file that defines your own layers.")]
MissingOption = Annotated[
    Literal["error", "fill"] | None, typer.Option(help="For empty cells and unknown words. As in training by default.")
]
DecimalOption = Annotated[
    Literal[".", ","] | None, typer.Option(help="A table's decimal sign, where it can't be seen.")
]
PrecisionOption = Annotated[
    Precision | None, typer.Option(help="What the products multiply in: float32, unless it was trained in float64.")
]
DayFirst = Annotated[
    bool | None, typer.Option("--day-first/--month-first", help="The order in dates, where it can't be seen.")
]
FirstUnit = Annotated[
    str | None, typer.Option("--input", metavar="UNIT", help="Of a workflow wired by hand: where the model starts.")
]
LastUnit = Annotated[str | None, typer.Option("--output", metavar="UNIT", help="And the layer where it ends.")]
EncodingOption = Annotated[str | None, typer.Option(help="A table's encoding, if not UTF-8.")]


def predict(
    snapshot: SnapshotFile,
    inputs: Annotated[
        list[str],
        typer.Argument(metavar="[MODEL]... INPUT...", help="Images, folders, tables, arrays, or a .txt of texts."),
    ],
    out: Annotated[Path | None, typer.Option(help="A .csv, .jsonl or .npy file, or a folder for images.")] = None,
    format: Annotated[Literal["csv", "jsonl"], typer.Option(help="What to print without --out.")] = "csv",
    device: DeviceSpec = "auto",
    workflow: OwnUnits = None,
    shape: SampleShape = None,
    missing: MissingOption = None,
    decimal: DecimalOption = None,
    encoding: EncodingOption = None,
    threads: Threads = None,
    input_range: InputRange = None,
    precision: PrecisionOption = None,
    tune: Tune = True,
    day_first: DayFirst = None,
    keep: Annotated[list[str] | None, typer.Option(metavar="COLUMN", help="A table's column to carry through.")] = None,
    input: FirstUnit = None,
    output: LastUnit = None,
) -> None:
    """Print a model's predictions, or the average of several models'."""
    from veles_lite.data.tables.dialect import Dialect
    from veles_lite.data.tables.opening import is_a_table
    from veles_lite.files import require_new
    from veles_lite.selection import open_device

    with reported():
        if out is not None:
            require_new(out)
        models, inputs = _models_first([snapshot, *inputs])
        opened = open_device(device, threads=threads, tune=tune)
        model = load_models(models, opened, workflow, shape, input_range, precision, input=input, output=output)
        dialect = Dialect(missing, decimal, encoding, day_first)
        kind = None if out is None else "" if out.is_dir() else out.suffix.lower()
        paths = [Path(name).expanduser() for name in inputs]
        if kind in (None, ".csv", ".jsonl") and all(path.exists() and is_a_table(path) for path in paths):
            from veles_lite.cli.table_predictions import write_for_tables

            if write_for_tables(model, paths, dialect, keep or (), out, (kind or f".{format}") == ".jsonl"):
                return
        from veles_lite.cli import predictions  # these import the compiler, which a stored program doesn't need
        from veles_lite.models.spans import classifies_tokens

        names, values = model.named_predictions(inputs, dialect)
        kept = predictions.kept_cells(model, inputs, keep, encoding) if keep else itertools.repeat({})
        results: predictions.Results = zip(names, itertools.chain([first := next(values)], values), strict=True)
        if isinstance(first, dict) and (out.suffix.lower() if out else f".{format}") != ".jsonl":
            raise VelesError("A model with several outputs gives JSON Lines. Use --format jsonl, or --out FILE.jsonl.")
        if keep and kind in ("", ".npy"):
            raise VelesError("--keep needs rows to put its columns in: .csv or .jsonl.")
        if kind not in ("", ".npy") and classifies_tokens(model.signature, model.loss, first):
            results, kept = predictions.by_token(model, results, kept, inputs, dialect)
        if out is None:
            predictions.write_rows(model, results, kept, sys.stdout, format == "jsonl")
        elif kind not in ("", ".npy", ".csv", ".jsonl"):
            raise VelesError(f"--out takes a .csv, .jsonl or .npy file, or a folder for images, not {out}.")
        else:
            predictions.write_out(model, results, kept, names, out, kind)


def evaluate(
    snapshot: SnapshotFile,
    data: Annotated[list[str], typer.Argument(metavar="[MODEL]... DATA", help="Labelled data, as `run` takes it.")],
    split: Annotated[str | None, typer.Option(help="train, validation, test or all. By default the last.")] = None,
    label: Annotated[str | None, typer.Option(help="The labels' column or array, if not as in training.")] = None,
    format: Annotated[Literal["text", "json"], typer.Option()] = "text",
    device: DeviceSpec = "auto",
    workflow: OwnUnits = None,
    shape: SampleShape = None,
    missing: MissingOption = None,
    decimal: DecimalOption = None,
    encoding: EncodingOption = None,
    threads: Threads = None,
    input_range: InputRange = None,
    precision: PrecisionOption = None,
    tune: Tune = True,
    day_first: DayFirst = None,
    input: FirstUnit = None,
    output: LastUnit = None,
) -> None:
    """Score a model on labelled data, or the average of several models."""
    import json

    from veles_lite.selection import open_device

    with reported():
        models, data = _models_first([snapshot, *data])
        if len(data) > 1:
            raise VelesError(f"evaluate takes one set of data after its models, not {' and '.join(data)}.")
        opened = open_device(device, threads=threads, tune=tune)
        model = load_models(models, opened, workflow, shape, input_range, precision, input=input, output=output)
        result = model.evaluate(
            data[0], split=split, label=label, missing=missing, decimal=decimal, encoding=encoding, day_first=day_first
        )
        names = [] if result.confusion is None else model.signature.class_names(len(result.confusion))
        if format == "text":
            _print_scores(result, names)
        else:
            confusion = {} if result.confusion is None else {"classes": names, "confusion": result.confusion.tolist()}
            apart = {"apart": {name: own.figures() for name, own in result.apart.items()}} if result.apart else {}
            print(json.dumps({"split": result.split, **result.figures(), **confusion, **apart}))


def generate(
    snapshot: SnapshotFile,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="The text to continue.")],
    tokens: Annotated[int | None, typer.Option(help="The most to write. By default the model's own, or 100.")] = None,
    temperature: Annotated[float | None, typer.Option(help="0 takes the likeliest token. More draws one.")] = None,
    top_k: Annotated[int | None, typer.Option(help="Draw among so many of the likeliest tokens.")] = None,
    seed: int = 0,
    device: DeviceSpec = "auto",
    workflow: OwnUnits = None,
    threads: Threads = None,
    precision: PrecisionOption = None,
    tune: Tune = True,
    top_p: Annotated[float | None, typer.Option(help="Draw among the likeliest that add up to so much.")] = None,
) -> None:
    """Print a prompt, and then what a language model writes after it."""
    from veles_lite.cli.workflow_file import run_file
    from veles_lite.selection import open_device
    from veles_lite.units import load_model

    with reported():
        if workflow is not None:
            run_file(workflow)
        model = load_model(snapshot, open_device(device, threads=threads, tune=tune), precision=precision)
        pieces = model.generate(prompt, tokens=tokens, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed)
        for piece in itertools.chain([prompt], pieces, "\n"):
            print(piece, end="", flush=True)


def export(
    snapshot: SnapshotFile,
    file: Annotated[Path, typer.Argument(metavar="FILE.onnx")],
    workflow: OwnUnits = None,
    precision: Annotated[
        Literal["float32", "float64"] | None,
        typer.Option(help="Of its floats: float32, unless it was trained in float64."),
    ] = None,
    input: FirstUnit = None,
    output: LastUnit = None,
) -> None:
    """Write a model as an ONNX file."""
    from veles_lite.cli.workflow_file import run_file
    from veles_lite.files import replace_file, require_new
    from veles_lite.units import load_model

    with reported():
        if file.suffix.lower() != ".onnx":
            raise VelesError(f"The file to write must end in .onnx, unlike {file}.")
        require_new(file)
        if workflow is not None:
            run_file(workflow)
        model = load_model(snapshot, "numpy", precision=precision, input=input, output=output)
        replace_file(file, model.as_onnx().SerializeToString(), new=True)


def _models_first(arguments: list[str]) -> tuple[list[str], list[str]]:
    """After the first, a model is known by its suffix."""
    more = itertools.takewhile(lambda name: name.lower().endswith((".safetensors", ".onnx")), arguments[1:])
    if (count := 1 + len([*more])) == len(arguments):
        raise VelesError("These are all models. Name the data after them.")
    return arguments[:count], arguments[count:]


def load_models(
    models: list[str],
    device: Device,
    workflow: str | None,
    shape: str | None,
    input_range: str | None,
    precision: Precision | None,
    batch_size: int | None = None,
    **names: str | None,
) -> Model | Ensemble:
    from veles_lite.units import load_model

    if workflow is not None:
        from veles_lite.cli.workflow_file import run_file  # a stored model needs nothing of the engine

        run_file(workflow)
    if shape is not None and not re.fullmatch(r"\d+([,x×]\d+)*", shape):
        raise VelesError(f"--shape takes sizes with commas between them, not {shape!r}.")
    sizes = None if shape is None else [*map(int, re.findall(r"\d+", shape))]
    if input_range is not None and not re.fullmatch(r"-?\d+(\.\d+)?,-?\d+(\.\d+)?", input_range):
        raise VelesError(f"--input-range takes two numbers with a comma between them, not {input_range!r}.")
    ends = None if input_range is None else [*map(float, input_range.split(","))]
    source = models if models[1:] else models[0]
    return load_model(
        source, device, batch_size=batch_size, shape=sizes, input_range=ends, precision=precision, **names
    )


def _print_scores(result: Evaluation, names: list[str]) -> None:
    from veles_lite.units.training import display
    from veles_lite.units.training.reporter import metrics_text

    console, figures = display.make_console(), result.figures()
    count = f"{figures.pop('samples'):,}"
    console.print(f"All {count} samples" if result.split == "all" else f"The {result.split} set, {count} samples")
    for name, value in figures.items():
        console.print(f"{name:9} {value:{'.2%' if name.endswith('accuracy') else '#.4g'}}")
    for name, own in result.apart.items():
        scores = metrics_text({key: value for key, value in own.figures().items() if key != "samples"})
        console.print(f"Apart from them, the {own.samples:,} {name} samples of its run:  {scores}")
    if result.confusion is not None:
        counts = zip(names, result.confusion.diagonal(), result.confusion.sum(1), result.confusion.sum(0), strict=True)
        rows = [
            [name, f"{true:,}", *(f"{right / total:.1%}" if total else "" for total in (true, guessed))]
            for name, right, true, guessed in counts
            if true or guessed
        ]
        console.print()
        display.print_table(console, ["class", "count", "recall", "precision"], rows, ["count", "recall", "precision"])
