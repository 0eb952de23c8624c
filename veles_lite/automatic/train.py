"""`train`: one call from a user's data to a model."""

import contextlib
import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console

from veles_lite.automatic import jobs
from veles_lite.automatic.settings import Job, Settings
from veles_lite.devices.device import Device
from veles_lite.files import replace_file
from veles_lite.models.model import Model
from veles_lite.notebooks import in_a_notebook
from veles_lite.report import page
from veles_lite.report.scores import Figure, fold_figures, scored_figures
from veles_lite.units import Dataset, Merge, Training
from veles_lite.units.layers.normalization import Affine
from veles_lite.units.parallel.launcher import world
from veles_lite.units.training import display
from veles_lite.units.training.reporter import reporters
from veles_lite.units.training.run_folder import BEST, FOLDS, REPORT, SUMMARY, claimed_for_a_run, fold_name


@dataclass(frozen=True)
class Trained:
    """What `train` gives. `scores` has keys such as "test accuracy" and "validation RMSE"."""

    model: Model
    job: Job
    data: Dataset
    scores: dict[str, float]


def train(
    data: Any,
    label: str | None = None,
    *,
    out: str | Path | None = None,
    device: Device | str = "auto",
    seed: int = 0,
    resume: bool = False,
    progress: bool | None = None,
    **settings: Any,
) -> Trained:
    """Look at the data, pick the job and a network for it, and train that.

    Args:
        data: A folder of images, a table's file, a pandas or polars frame, a list of dicts, or an .npz of images.
        label: The column to learn.
        out: A folder for `best.safetensors` and `report.html`.
        resume: Go on with the run in `out`.
        progress: Print what it found and how it does. By default on a terminal or in a notebook.
        settings: They override its decisions, such as `ignore=["id"]`, `time="date"` or `job="number"`.

    Examples:
        >>> rows = [{"width": n % 7, "kind": "ab"[n % 7 > 3]} for n in range(60)]
        >>> train(rows, "kind", device="numpy", epochs=2).job
        'class'
    """
    ranks, console = world(), display.make_console()
    console.quiet = not (ranks.leads and (sys.stdout.isatty() or in_a_notebook() if progress is None else progress))
    plan = jobs.plan(data, label, Settings.of(settings))
    display.print_data(console, plan.data)
    device, folder = ranks.as_device(device), None if out is None else Path(out).expanduser()
    console.print(f"Device {display.describe_device(device)}. {device.reason}\n")
    for training in plan.trainings:
        training.settings = {"job": plan.job, **settings}
    folds = plan.trainings if plan.trainings[1:] else []
    own_folder = folder if folds and ranks.leads else None  # a single training claims the folder itself
    with claimed_for_a_run(own_folder, resume, FOLDS) if own_folder else contextlib.nullcontext():
        final = fitted(plan, device, seed, folder, resume, console)
        figures = scored_figures(final, ["test"] if folds else ["test", "validation"]) + fold_figures(folds)
        if own_folder:
            final.save(own_folder / BEST)
            replace_file(own_folder / REPORT, page.render(folds[0], figures, plan.data, own_folder.resolve().name))
            scores = {figure.name.replace(" ", "_").lower(): figure.value for figure in figures}
            summary = json.dumps({"folds": len(folds), "seed": seed, **scores}, indent=2)
            replace_file(own_folder / SUMMARY, f"{summary}\n".encode())
    _print_figures(console, figures)
    if folder is not None:
        console.print(f"\nThe model is {BEST}, and the report is {REPORT}, in {folder}")
    return Trained(final.as_model(), plan.job, plan.data, {figure.name: figure.value for figure in figures})


def fitted(
    plan: jobs.TrainingPlan,
    device: Device,
    seed: int,
    folder: Path | None = None,
    resume: bool = False,
    console: Console | None = None,
) -> Training:
    """The one training, or the folds' average."""
    first, *others = plan.trainings
    if not others:
        first.recorder.out, first.recorder.resume = folder, resume
        with reporters(console, first) if console and not console.quiet else contextlib.nullcontext() as bar:
            first.initialize(device, seed=seed)
            with bar or contextlib.nullcontext():
                first.run()
        return first
    for number, training in enumerate(plan.trainings, start=1):
        own = folder and folder / fold_name(number)
        training.fit(device, seed * len(plan.trainings) + number, own, resume, progress=False)
        if console and (best := training.decision.best):
            which = f"fold {number}/{len(plan.trainings)}"
            console.print(f"{which}  best epoch {best['epoch']}  validation loss {best['validation_loss']:#.4g}")
    mean, outputs = Affine(name="mean"), first.layers[-1].output.shape[-1]
    mean.factors.write(np.full(outputs, 1 / len(plan.trainings), np.float32))
    branches = [[layer.twin() for layer in training.layers] for training in plan.trainings]
    average = Training(plan.data, [Merge(*branches), mean], first.loss.fresh(), batch_size=256)
    for layer in average.layers:
        layer.freeze()
    average.initialize(device, seed=seed)
    return average


def _print_figures(console: Console, figures: list[Figure]) -> None:
    console.print()
    for figure in figures:
        console.print(f"{figure.name} {figure.text}, {figure.remark}")
