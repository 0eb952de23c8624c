"""`train`: one call from a user's data to a model."""

import contextlib
import json
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rich.console import Console

from veles_lite.automatic import jobs
from veles_lite.automatic.settings import Job, Settings
from veles_lite.automatic.table_ensemble import TableEnsemble
from veles_lite.devices.device import Device
from veles_lite.files import replace_file
from veles_lite.models.model import Model
from veles_lite.notebooks import in_a_notebook
from veles_lite.report import page
from veles_lite.report.scores import MOST_SAMPLES, Figure, figures_of, figures_of_outputs, scored_figures, some_of
from veles_lite.units import Dataset, Training
from veles_lite.units.parallel.launcher import world
from veles_lite.units.training import display
from veles_lite.units.training.reporter import reporters
from veles_lite.units.training.run_folder import BEST, ENSEMBLE, MEMBERS, REPORT, SUMMARY, claimed_for_a_run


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
    run = Run(device, seed, folder, resume, console, {"job": plan.job, **settings})
    if isinstance(plan.learner, TableEnsemble):
        figures = _train_ensemble(plan.learner, run)
        model = plan.learner.model(device)
    else:
        final = run.fit(plan.learner, folder)
        model, figures = final.as_model(), scored_figures(final, ["test", "validation"])
    _print_figures(console, figures)
    if folder is not None:
        console.print(f"\nThe model is {BEST}, and the report is {REPORT}, in {folder}")
    return Trained(model, plan.job, plan.data, {figure.name: figure.value for figure in figures})


@dataclass(frozen=True)
class Run:
    device: Device
    seed: int
    folder: Path | None
    resume: bool
    console: Console
    settings: dict[str, object]

    def fit(self, training: Training, folder: Path | None) -> Training:
        training.settings, training.recorder.out, training.recorder.resume = self.settings, folder, self.resume
        with contextlib.nullcontext() if self.console.quiet else reporters(self.console, training) as bar:
            training.initialize(self.device, seed=self.seed)
            with bar or contextlib.nullcontext():
                training.run()
        return training


def _train_ensemble(ensemble: TableEnsemble, run: Run) -> list[Figure]:
    """Its perceptrons train in a folder of their own, inside that of the results."""
    folder = run.folder if world().leads else None
    with claimed_for_a_run(folder, run.resume, ENSEMBLE) if folder else contextlib.nullcontext():
        members, data = run.fit(ensemble.training, run.folder and run.folder / MEMBERS), ensemble.data
        scorer = ensemble.scorer()
        figures, test = [], None
        if data.test:
            test = scorer.evaluate(samples := some_of(data.test, MOST_SAMPLES)[1])
            figures += figures_of("test", test, samples, data)
        held_out = "cross-validation" if ensemble.fold_count > 1 else "validation"
        figures += figures_of_outputs(held_out, scorer, data, *ensemble.held_out())
        if ensemble.dates:
            which = f"the latest by {ensemble.dates!r}, learning from the earlier ones"
            latest = figures_of_outputs("latest", scorer, data, *ensemble.latest())
            figures += [replace(figure, which=which) for figure in latest]
        if folder:
            (final := ensemble.blended()).save(folder / BEST)
            first_fold = data.folds(ensemble.fold_count)[0] if ensemble.fold_count > 1 else data
            blend = page.Blend(folder, data, final.layers, figures, ensemble.scorer(first_fold_only=True), first_fold)
            replace_file(folder / REPORT, page.render(members, blend))
            summary = members.recorder.summary() | {"folds": ensemble.fold_count}
            summary |= {"test_loss": test and test.loss, "test_accuracy": test and test.accuracy}
            summary |= {figure.name.replace(" ", "_").lower(): figure.value for figure in figures}
            replace_file(folder / SUMMARY, f"{json.dumps(summary, indent=2)}\n".encode())
    return figures


def _print_figures(console: Console, figures: list[Figure]) -> None:
    console.print()
    for figure in figures:
        console.print(f"{figure.name} {figure.text}, {figure.remark}")
