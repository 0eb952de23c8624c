"""The commands."""

import io
import logging
import signal
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

import veles_lite
from veles_lite.cli import checks, display, models
from veles_lite.cli.failures import reported
from veles_lite.cli.options import DeviceSpec
from veles_lite.cli.settings import settings_of
from veles_lite.cli.workflow_file import bundled, load_workflow
from veles_lite.devices.selection import BACKENDS, list_candidates, open_device, open_working
from veles_lite.errors import DeviceError, VelesError
from veles_lite.flow.drawing import to_dot, to_mermaid
from veles_lite.units import Recorder, Training

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

WorkflowName = Annotated[str, typer.Argument(metavar="WORKFLOW", help="A Python file, or a bundled workflow's name.")]
Settings = Annotated[
    list[str] | None, typer.Argument(metavar="[NAME=VALUE]...", help="Parameters of the workflow function.")
]
Replay = Annotated[bool, typer.Option(help="On CUDA, replay each step as a graph.")]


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
    """Train and run neural networks as dataflow workflows, on numpy, OpenCL or CUDA."""


@app.command()
def run(
    workflow: WorkflowName,
    settings: Settings = None,
    device: DeviceSpec = "auto",
    seed: Annotated[int, typer.Option(min=0, help="Decides the initial weights and the shuffling.")] = 0,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Write figures, snapshots and a report here.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with the run in --out.")] = False,
    snapshot_seconds: Annotated[float, typer.Option(min=0, help="The longest time between snapshots.")] = 300,
    tensorboard: Annotated[bool, typer.Option("--tensorboard", help="Also write TensorBoard's event files.")] = False,
    fuse: Annotated[bool, typer.Option(help="Fuse neighbouring layers, and let arrays share memory.")] = True,
    replay: Replay = True,
    profile: Annotated[bool, typer.Option("--profile", help="Time each unit. This slows the run.")] = False,
) -> None:
    """Run a workflow."""
    console = display.make_console()
    with reported():
        file = load_workflow(workflow)
        opened = open_device(device, replay=replay)
        flow = file.build(settings or [])
        if out is not None:
            recorders = [unit for unit in flow.walk() if isinstance(unit, Recorder)]
            if not recorders:
                raise VelesError("--out needs a workflow with a Recorder unit, as every Training has.")
            for recorder in recorders:
                recorder.folder = out if len(recorders) == 1 else out / recorder.path
        trainings = [unit for unit in [flow, *flow.walk()] if isinstance(unit, Training)]
        if (resume or tensorboard) and not trainings:
            raise VelesError("--resume and --tensorboard need a workflow that is a Training, or holds one.")
        for training in trainings:
            training.recorder.resume, training.recorder.tensorboard = resume, tensorboard
            training.snapshotter.seconds = snapshot_seconds
        console.print(f"Device {opened}. {opened.reason}\n")
        flow.seed, flow.fuse = seed, fuse and flow.fuse
        progress = display.attach_progress(console, flow)
        with console.status("Compiling kernels"):
            flow.initialize(opened)
        display.print_units(console, flow)
        console.print()
        flow.profile = {} if profile else None
        with progress:
            flow.run()
        for training in trainings:
            if training.data.preprocessing.targets and training.data.test and not training._obstacle():
                result = training.evaluate(training.data.test)
                console.print(f"in the label's own units, the test RMSE is {result.rmse:,.6g}")
        if out is not None and trainings:
            console.print(f"\nThe model is best.safetensors, and the report is report.html, in {out}")
        if profile:
            console.print()
            display.print_profile(console, flow)


app.command()(models.predict)
app.command()(models.evaluate)
app.command()(models.export)


@app.command("list")
def list_workflows() -> None:
    """List the bundled workflows and their settings."""
    for name, path in bundled().items():
        file = load_workflow(str(path))
        settings = settings_of(file.function).values()
        defaults = (f"{s.name}={s.name.upper() if s.default is s.empty else s.default}" for s in settings)
        print(f"{name}\n  {file.summary}\n  {' '.join(defaults)}")


@app.command()
def devices() -> None:
    """Try every device, and say how to mend those that don't work."""
    for backend in BACKENDS:
        try:
            candidates = list_candidates(backend)
        except DeviceError as error:
            print(f"{backend:9} missing  {error}")
            continue
        for index, candidate in enumerate(candidates):
            label, about = f"{backend}:{index}", f"{candidate.name}, {candidate.kind}"
            try:
                open_working(candidate)
                print(f"{label:9} works    {about}")
            except DeviceError as error:
                print(f"{label:9} broken   {about}\n{'':18} {error}")
    chosen = open_device()
    print(f"\nauto takes {chosen}. {chosen.reason}")


@app.command()
def selftest(
    units: Annotated[list[str] | None, typer.Argument(metavar="[UNIT]...", help="Only these, such as Conv.")] = None,
    device: DeviceSpec = "auto",
) -> None:
    """Check every unit on a device, forward and backward, against float64 numpy."""
    with reported():
        if not checks.selftest(display.make_console(), open_device(device), units or []):
            raise typer.Exit(1)


@app.command()
def bench(
    nets: Annotated[list[str] | None, typer.Argument(metavar="[NET]...", help="Only these, such as cnn.")] = None,
    device: DeviceSpec = "auto",
    replay: Replay = True,
) -> None:
    """Time a training step of each benchmark net on a device."""
    with reported():
        checks.bench(display.make_console(), open_device(device, replay=replay), nets or [])


@app.command()
def graph(
    workflow: WorkflowName,
    settings: Settings = None,
    format: Annotated[GraphFormat, typer.Option(help="For Graphviz, or for Markdown.")] = GraphFormat.dot,
) -> None:
    """Print a workflow's graph. Control links are solid, and data links dashed."""
    with reported():
        flow = load_workflow(workflow).build(settings or [])
        print(to_dot(flow) if format is GraphFormat.dot else to_mermaid(flow))


def main() -> None:
    logging.getLogger("veles_lite").addHandler(logging.NullHandler())  # the commands print the device themselves
    for name in ("veles_lite.data", "veles_lite.run"):
        logging.getLogger(name).addHandler(logging.StreamHandler())
    # Dying of the signal itself would leave the terminal without its cursor.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    app(prog_name="veles-lite")
