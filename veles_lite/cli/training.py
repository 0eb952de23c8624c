"""The `train` command."""

import inspect
from pathlib import Path
from typing import Annotated

import typer

from veles_lite.automatic.settings import Settings as TrainSettings
from veles_lite.cli.failures import reported
from veles_lite.cli.options import DeviceSpec, Threads, Tune

_NAMES = ", ".join(inspect.signature(TrainSettings).parameters)


def train(
    data: Annotated[str, typer.Argument(help="A folder of images, a table, or an .npz of images.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="For the model and its report.")],
    settings: Annotated[list[str] | None, typer.Argument(metavar="[NAME=VALUE]...", help=f"Of: {_NAMES}.")] = None,
    label: Annotated[str | None, typer.Option(metavar="COLUMN", help="What to learn.")] = None,
    device: DeviceSpec = "auto",
    seed: Annotated[int, typer.Option(min=0, help="Decides the initial weights and the shuffling.")] = 0,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with the run in --out.")] = False,
    threads: Threads = None,
    tune: Tune = True,
) -> None:
    """Look at your data, pick a job and a network for it, and train that."""
    from veles_lite.cli.settings import parse_settings
    from veles_lite.units import train as run
    from veles_lite.units.parallel.launcher import world

    with reported(), (ranks := world()).together():
        chosen = parse_settings(TrainSettings, settings or [])
        opened = ranks.open_device(device, threads=threads, tune=tune)
        run(data, label, out=out, device=opened, seed=seed, resume=resume, progress=True, **chosen)
