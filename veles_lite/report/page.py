"""Filling in the template. It escapes all text, and the page loads nothing and runs no script."""

from __future__ import annotations

import platform
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

import veles_lite
from veles_lite.data.classes import class_counts
from veles_lite.data.dataset import Dataset
from veles_lite.flow.drawing import outline
from veles_lite.flow.unit import Unit, constructor_arguments
from veles_lite.report import drawings, findings
from veles_lite.report.importance import important_columns
from veles_lite.report.scores import Figure, scored_figures
from veles_lite.report.templates import template
from veles_lite.units.layers.holdings import tensors
from veles_lite.units.training.display import shapes_text
from veles_lite.units.training.reporter import worth_showing
from veles_lite.units.training.status import unit_seconds, working_units

if TYPE_CHECKING:
    from veles_lite.models.model import Model
    from veles_lite.units.layers.layer import Layer
    from veles_lite.units.training.training import Training

_LIBRARIES = ("numpy", "ziglang", "pyopencl", "cuda-bindings", "pycuda", "pillow", "safetensors")


class Blend(NamedTuple):
    """What was made of a training's members."""

    folder: Path
    data: Dataset
    layers: list[Layer]
    figures: list[Figure]
    first_members: Model
    first_fold: Dataset
    """Those members haven't learnt from its validation set."""


def render(training: Training, blend: Blend | None = None) -> bytes:
    """Renders report.html."""
    decision, obstacle, data = training.decision, training.why_not_alone(), (blend or training).data
    figures = blend.figures if blend else [] if obstacle else scored_figures(training, ["test", "validation"])
    trained = training.data.train.samples * len(decision.history)
    best = {
        key.removeprefix("validation_"): v for key, v in (decision.best or {}).items() if key.startswith("validation_")
    }
    shown = worth_showing(best)
    charts = [
        drawings.chart(
            name.capitalize() if "_" not in name else name, curves, ".1%" if name.endswith("accuracy") else "g"
        )
        for name, curves in decision.history.curves().items()
        if name in shown or not name.endswith("_loss")
    ]
    found, columns = None, []
    if not obstacle:
        examined = (blend.first_members, blend.first_fold) if blend else (training.as_model(), data)
        found, columns = findings.examine(*examined), important_columns(*examined, trained)
    page = template(Path(__file__).with_name("report.html.jinja")).render(
        title=(blend.folder if blend else training.recorder.path_of("")).resolve().name,
        figures=figures,
        of_folds=blend is not None,
        data=data,
        counts=[] if (counts := class_counts(data)) is None else [*zip(data.classes or (), counts, strict=True)],
        columns=columns,
        decision=decision,
        seconds=sum(epoch["train_seconds"] for epoch in decision.history),
        charts=charts,
        others=[] if blend else _others(training, shown, with_accuracy=bool(obstacle)),
        obstacle=obstacle,
        found=found,
        confusions=_worst_confusions(found),
        filters=findings.first_filters(training.layers),
        layers=[
            (layer, shapes_text(layer.output, 1), sum(t.size for t in tensors(layer)))
            for layer in (blend or training).layers
        ],
        times=_milliseconds(training),
        graph=drawings.graph(*outline(training)),
        settings=_settings(training, data),
        versions=_versions(training),
    )
    return page.encode(errors="replace")  # a file's name needn't be text


def _others(training: Training, validation: dict[str, float], *, with_accuracy: bool) -> list[Figure]:
    """The losses, and the metrics."""
    test, splits = training.decision.test, training.data.splits
    scores = {"test": worth_showing(test.figures()) if test else {}, "validation": validation}
    return [
        Figure(f"{split} {name}", value, splits[split].samples, {}, independent=False)
        for split, own in scores.items()
        for name, value in own.items()
        if with_accuracy or name != "accuracy"
    ]


def _worst_confusions(found: findings.Findings | None) -> list[tuple[str, str, int]]:
    if found is None or found.evaluation.confusion is None:
        return []
    wrong = found.evaluation.confusion * ~np.eye(len(found.classes), dtype=bool)
    places = zip(*np.unravel_index(np.argsort(-wrong, axis=None)[:20], wrong.shape), strict=True)
    return [
        (found.classes[row], found.classes[column], wrong[row, column]) for row, column in places if wrong[row, column]
    ]


def _milliseconds(training: Training) -> list[tuple[Unit, float, float]]:
    """Each unit that takes time, with its time per firing and its share."""
    spent = unit_seconds(training, working_units(training))
    return [(unit, 1e3 * seconds, seconds / sum(spent.values())) for unit, seconds in spent.items()]


def _settings(training: Training, data: Dataset) -> dict[str, object]:
    def call(unit: Unit) -> str:
        return f"{type(unit).__name__}({', '.join(f'{k}={v!r}' for k, v in constructor_arguments(unit).items())})"

    return {
        **training.settings,
        "samples": repr(data).strip("<>").removeprefix("Dataset of "),
        **{
            f"loss {key}".strip(): f"{factor:g} × " * (factor != 1) + call(head)
            for key, (head, factor) in training.loss.heads().items()
        },
        "optimizer": call(training.optimizer),
        "epochs": training.epochs,
        "batch size": training.batch_size,
        "ranks": training.ranks.size,
        "monitor": training.decision.monitor,
        "seed": training.seed,
        "precision": training.precision,
    }


def _versions(training: Training) -> dict[str, object]:
    versions: dict[str, object] = {"veles-lite": veles_lite.__version__, "device": training.device}
    versions |= {"Python": platform.python_version(), "system": platform.platform()}
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions
