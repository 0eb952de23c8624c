"""The commands."""

import atexit
import gc
import io
import signal
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

import veles_lite
from veles_lite.cli import models, running, searching, servers, training
from veles_lite.cli.failures import reported, show_warnings
from veles_lite.cli.options import DeviceSpec, Replay, Settings, Threads, Tune, WorkflowName
from veles_lite.errors import DeviceError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


class GraphFormat(StrEnum):
    dot = "dot"
    mermaid = "mermaid"


def _print_version(asked: bool) -> None:
    if asked:
        print(f"veles-lite {veles_lite.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Train and run neural networks as dataflow workflows, on a CPU, OpenCL or CUDA."""


app.command()(training.train)
app.command()(running.run)
app.command()(running.tune)
app.command()(searching.search)
app.command()(models.predict)
app.command()(models.evaluate)
app.command()(models.generate)
app.command()(models.export)
app.command()(servers.serve)
app.command()(servers.watch)


@app.command("list")
def list_workflows() -> None:
    """List the bundled workflows and their settings."""
    from veles_lite.cli.settings import settings_of
    from veles_lite.cli.workflow_file import bundled, load_workflow

    for name, path in bundled().items():
        file = load_workflow(str(path))
        settings = settings_of(file.function).values()
        defaults = (f"{s.name}={s.name.upper() if s.default is s.empty else s.default}" for s in settings)
        print(f"{name}\n  {file.summary}\n  {' '.join(defaults)}")


@app.command()
def devices() -> None:
    """Try every device, and say how to fix those that don't work."""
    from veles_lite.selection import BACKENDS, list_candidates, open_candidate, open_device, vet

    for backend in BACKENDS:
        try:
            candidates = list_candidates(backend)
        except DeviceError as error:
            print(f"{backend:9} missing  {error}")
            continue
        for index, candidate in enumerate(candidates):
            label, about = f"{backend}:{index}", f"{candidate.name}, {candidate.kind}"
            try:
                vet(open_candidate(candidate), retry=True)
                print(f"{label:9} works    {about}")
            except DeviceError as error:
                print(f"{label:9} broken   {about}\n{'':18} {error}")
    chosen = open_device()
    print(f"\nauto takes {chosen}. {chosen.reason}")


@app.command()
def selftest(
    units: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[UNIT]... | FILE [NAME=VALUE]...",
            help="Only these built-in units, such as Conv. Or a workflow of yours, with its settings.",
        ),
    ] = None,
    device: DeviceSpec = "auto",
    threads: Threads = None,
) -> None:
    """Check every built-in unit, or each unit of your workflow, on a device against float64 numpy."""
    from veles_lite.checks import selftest_workflow
    from veles_lite.cli.workflow_file import bundled, load_workflow
    from veles_lite.selection import open_to_test

    with reported():
        opened, (first, *settings) = open_to_test(device, threads), units or [""]
        if first.endswith(".py") or first in bundled() or Path(first).is_file():
            # The file runs anew each time, so that what its globals hold starts afresh too.
            passed = selftest_workflow(lambda: load_workflow(first).build(settings), opened)
        else:
            passed = veles_lite.selftest(opened, units or [])
        if not passed:
            raise typer.Exit(1)


@app.command()
def bench(
    nets: Annotated[list[str] | None, typer.Argument(metavar="[NET]...", help="Only these, such as cnn.")] = None,
    device: DeviceSpec = "auto",
    replay: Replay = True,
    threads: Threads = None,
    tune: Tune = True,
) -> None:
    """Time a training step of each benchmark net on a device."""
    from veles_lite.selection import open_device

    with reported():
        veles_lite.bench(open_device(device, replay=replay, threads=threads, tune=tune), nets or [])


@app.command()
def graph(
    workflow: WorkflowName,
    settings: Settings = None,
    format: Annotated[GraphFormat, typer.Option(help="For Graphviz, or for Markdown.")] = GraphFormat.dot,
) -> None:
    """Print a workflow's graph. Control links are solid, and data links dashed."""
    from veles_lite.cli.workflow_file import load_workflow

    with reported():
        flow = load_workflow(workflow).build(settings or [])
        print(veles_lite.graph(flow, format.value))


def main() -> None:
    atexit.register(gc.freeze)  # spares the last collection a search of all that was imported
    if sys.argv[1:2] == ["predict"]:  # it is mostly imports, whose objects all stay
        gc.set_threshold(100_000)
    show_warnings()
    # Dying of the signal itself would leave the terminal without its cursor.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    if isinstance(sys.stdout, io.TextIOWrapper):
        # On Windows, a file would otherwise get a code page that lacks most scripts.
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="replace")
    app(prog_name="veles-lite")
