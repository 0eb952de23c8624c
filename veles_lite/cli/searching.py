"""The `search` command."""

from __future__ import annotations

import os
import re
import shlex
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from veles_lite.cli.failures import reported
from veles_lite.cli.options import DeviceSpec, Threads, Tune, WorkflowName
from veles_lite.errors import BadFormatError, VelesError, blame

if TYPE_CHECKING:
    from veles_lite.units import Range, Trial

_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"


def search(
    workflow: WorkflowName,
    settings: Annotated[
        list[str], typer.Argument(metavar="NAME=VALUES...", help="A range 1e-4..1e-1:log, choices 32,64, or one value.")
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The study. The same command goes on with it, or joins it.")],
    trials: Annotated[int, typer.Option(min=1, help="How many the study is to have in all.")] = 30,
    sampler: Annotated[Literal["tpe", "genetic"], typer.Option(help="Optuna's TPE, or its NSGA-II.")] = "tpe",
    prune: Annotated[bool, typer.Option(help="End trials that lag behind the median.")] = True,
    keep: Annotated[int, typer.Option(min=1, help="How many leading trials to list, and keep the snapshots of.")] = 5,
    device: DeviceSpec = "auto",
    seed: Annotated[int, typer.Option(min=0, help="For the sampler, and for each trial.")] = 0,
    threads: Threads = None,
    tune: Tune = True,
) -> None:
    """Search for a workflow's best settings, by the validation score."""
    import subprocess

    from veles_lite.cli.settings import as_text
    from veles_lite.cli.workflow_file import load_workflow
    from veles_lite.units import Range
    from veles_lite.units import search as run_search
    from veles_lite.units.parallel.launcher import world
    from veles_lite.units.training import display

    console = display.make_console()
    with reported(), (ranks := world()).together():
        function = load_workflow(workflow).function
        space = parse_space(function, settings)
        varied = [name for name, ways in space.items() if isinstance(ways, Range) or len(ways) > 1]
        if ranks.leads:
            ways = ((name, space[name]) for name in varied)
            console.print(f"Searching {'; '.join(f'{name} in {_ways(each)}' for name, each in ways)}\n" * bool(varied))

        def announce(trial: Trial) -> None:
            shown = " ".join(f"{name}={_short(trial.settings[name])}" for name in varied)
            console.print(f"trial {trial.number}  {shown}  {trial.outcome}  {trial.cause or _score(trial)}")

        opened = ranks.open_device(device, threads=threads, tune=tune)
        standings = run_search(
            function, space, out, trials=trials, device=opened, seed=seed, sampler=sampler, prune=prune, keep=keep,
            on_trial=announce,
        )  # fmt: skip
        if not ranks.leads:
            return
        counts = Counter(trial.outcome for trial in standings)
        console.print(f"\n{len(standings)} trials: {', '.join(f'{count} {kind}' for kind, count in counts.items())}")
        if len(standings) < trials:
            console.print("No settings are left to try, or other processes are still training theirs.")
        leading = [trial for trial in standings[:keep] if trial.outcome == "finished"]
        if not leading:
            raise VelesError("No trial has finished so far.")
        rows = [
            [str(t.number), *(_short(t.settings[name]) for name in varied), _score(t), str(t.snapshot or "")]
            for t in leading
        ]
        display.print_table(console, ["trial", *varied, "best", "snapshot"], rows)
        words = [workflow, *(f"{name}={as_text(value)}" for name, value in leading[0].settings.items())]
        words += ["--seed", str(seed)] * bool(seed) + ["--device", device] * (device != "auto")
        console.print(f"\nveles-lite run {subprocess.list2cmdline(words) if os.name == 'nt' else shlex.join(words)}")


def parse_space(function: Callable[..., object], arguments: Sequence[str]) -> dict[str, Range | list[object]]:
    from veles_lite.cli.settings import converted, named_texts
    from veles_lite.units import Range

    space: dict[str, Range | list[object]] = {}
    for name, text in named_texts(function, arguments):
        if found := re.fullmatch(rf"({_NUMBER})\.\.({_NUMBER})(:.*)?", text):
            low, high = (converted(function, name, end) for end in found.groups()[:2])
            if not (type(low) in (int, float) and type(high) in (int, float)) or found[3] not in (None, ":log"):
                raise BadFormatError(f"{name}={text}: a range is LOW..HIGH or LOW..HIGH:log, for a single number.")
            with blame(name):
                space[name] = Range(low, high, log=bool(found[3]))
        else:
            space[name] = [converted(function, name, choice) for choice in _choices(function, name, text)]
    return space


def _choices(function: Callable[..., object], name: str, text: str) -> list[str]:
    """Where a setting takes several values, each choice is one number or is in brackets: [64,64],[128]."""
    from veles_lite.cli.settings import takes_several

    if takes_several(function, name) and not re.fullmatch(rf"{_NUMBER}(,{_NUMBER})*", text):
        return re.split(r"(?<=[\])]),", text)
    return [text] if text == "," or Path(text).expanduser().exists() else [part.strip() for part in text.split(",")]


def _ways(ways: Range | list[object]) -> str:
    from veles_lite.cli.settings import as_text
    from veles_lite.units import Range

    return str(ways) if isinstance(ways, Range) else " or ".join(map(as_text, ways))


def _short(value: object) -> str:
    from veles_lite.cli.settings import as_text

    return f"{value:.4g}" if isinstance(value, float) else as_text(value)


def _score(trial: Trial) -> str:
    from veles_lite.units.training.reporter import metrics_text

    assert trial.best is not None
    score = metrics_text(
        {key.removeprefix("validation_"): value for key, value in trial.best.items() if key.startswith("validation_")}
    )
    return f"epoch {trial.best['epoch']}  validation {score}"
