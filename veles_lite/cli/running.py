"""The `run` command."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from veles_lite.cli.failures import reported
from veles_lite.cli.options import DeviceSpec, Replay, Settings, Threads, WorkflowName
from veles_lite.cli.workflow_file import load_workflow
from veles_lite.compiler.precision import TrainingPrecision
from veles_lite.errors import VelesError
from veles_lite.flow.workflow import Workflow
from veles_lite.units import Recorder, Training
from veles_lite.units.optimizers.optimizer import Optimizer
from veles_lite.units.parallel.launcher import world
from veles_lite.units.parallel.ranks import Ranks
from veles_lite.units.training import display
from veles_lite.units.training.gradient_sum import GradientSum
from veles_lite.units.training.reporter import reporters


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
    threads: Threads = None,
    show_kernels: Annotated[bool, typer.Option("--show-kernels", help="List launches and generated code.")] = False,
    precision: Annotated[TrainingPrecision | None, typer.Option(help="What the products multiply in.")] = None,
) -> None:
    """Run a workflow. Under mpiexec, the ranks share each batch."""
    with reported(), (ranks := world()).together(), _only_the_leader_prints(ranks):
        console, file = display.make_console(), load_workflow(workflow)
        opened = ranks.open_device(device, replay=replay, threads=threads)
        flow = file.build(settings or [])
        trainings = _trainings(flow, ranks)
        if (resume or tensorboard) and not trainings:
            raise VelesError("--resume and --tensorboard need a workflow that is a Training, or holds one.")
        if out is not None:
            _record_into(flow, out)
        for training in trainings:
            training.recorder.resume, training.recorder.tensorboard = resume, tensorboard
            training.snapshotter.seconds = snapshot_seconds
        console.print(f"Device {display.describe_device(opened)}. {opened.reason}\n")
        flow.seed, flow.fuse = seed, fuse and flow.fuse
        for unit in (flow, *flow.walk()):
            if precision and isinstance(unit, Workflow):
                unit.precision = precision
        with reporters(console, flow) as progress:
            with console.status("Compiling kernels"):
                flow.initialize(opened)
            display.print_units(console, flow)
            for unit in (unit for unit in flow.walk() if isinstance(unit, GradientSum)):
                console.print(f"\n{ranks.size} ranks share each batch, and sum {unit.bytes_per_step:,} bytes a step.")
            if show_kernels:
                display.print_kernels(console, flow)
            console.print()
            flow.profile = {} if profile else None
            with progress:
                flow.run()
        for training in trainings if ranks.leads else ():
            if training.data.preprocessing.targets and training.data.test and not training.why_not_alone():
                result = training.evaluate(training.data.test)
                console.print(f"in the label's own units, the test RMSE is {result.rmse:,.6g}")
        if out is not None and trainings:
            console.print(f"\nThe model is best.safetensors, and the report is report.html, in {out}")
        if profile:
            console.print()
            display.print_profile(console, flow)


def _trainings(flow: Workflow, ranks: Ranks) -> list[Training]:
    units = [flow, *flow.walk()]
    trainings = [unit for unit in units if isinstance(unit, Training)]
    by_hand = {unit for unit in units if isinstance(unit, Optimizer)} - {training.optimizer for training in trainings}
    if ranks.size > 1 and (by_hand or not trainings):
        raise VelesError("Ranks can share only a Training, and each would run its own copy of this workflow.")
    return trainings


def _record_into(flow: Workflow, out: Path) -> None:
    recorders = [unit for unit in flow.walk() if isinstance(unit, Recorder)]
    if not recorders:
        raise VelesError("--out needs a workflow with a Recorder unit, as every Training has.")
    for recorder in recorders:
        recorder.out = out if len(recorders) == 1 else out / recorder.path


@contextmanager
def _only_the_leader_prints(ranks: Ranks) -> Iterator[None]:
    """Errors still get through."""
    if ranks.leads:
        yield
        return
    logging.getLogger("veles_lite").setLevel(logging.ERROR)
    with open(os.devnull, "w", encoding="utf-8") as nowhere, redirect_stdout(nowhere):
        yield
