"""The commands `run` and `tune`."""

from __future__ import annotations

import logging
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from veles_lite.cli.failures import reported
from veles_lite.cli.options import DeviceSpec, Replay, Settings, Threads, Tune, WorkflowName
from veles_lite.compiler.precision import TrainingPrecision
from veles_lite.errors import VelesError

if TYPE_CHECKING:
    from veles_lite.flow.workflow import Workflow
    from veles_lite.units import Training
    from veles_lite.units.parallel.ranks import Ranks

PrecisionOption = Annotated[TrainingPrecision | None, typer.Option(help="What the products multiply in.")]


def run(
    workflow: WorkflowName,
    settings: Settings = None,
    device: DeviceSpec = "auto",
    seed: Annotated[
        int | None, typer.Option(min=0, help="Decides the first weights and the shuffling. By default the workflow's.")
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Write figures, snapshots and a report here.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with the run in --out.")] = False,
    snapshot_seconds: Annotated[float, typer.Option(min=0, help="The longest time between snapshots.")] = 300,
    tensorboard: Annotated[bool, typer.Option("--tensorboard", help="Also write TensorBoard's event files.")] = False,
    fuse: Annotated[bool, typer.Option(help="Fuse neighbouring layers, and let arrays share memory.")] = True,
    replay: Replay = True,
    profile: Annotated[bool, typer.Option("--profile", help="Time each unit. This slows the run.")] = False,
    threads: Threads = None,
    show_kernels: Annotated[bool, typer.Option("--show-kernels", help="List launches and generated code.")] = False,
    precision: PrecisionOption = None,
    tune: Tune = True,
    sync_batch_norm: Annotated[
        bool, typer.Option("--sync-batch-norm", help="Among ranks, standardize by the whole batch.")
    ] = False,
) -> None:
    """Run a workflow. Under mpiexec, the ranks share each batch, or a pipeline's items."""
    from veles_lite import Pipeline
    from veles_lite.cli.workflow_file import load_workflow
    from veles_lite.report.scores import scored_figures
    from veles_lite.units import run_with_snapshots
    from veles_lite.units.parallel.launcher import world
    from veles_lite.units.training import display
    from veles_lite.units.training.gradient_sum import GradientSum
    from veles_lite.units.training.reporter import reporters

    with reported(), (ranks := world()).together(), _only_the_leader_prints(ranks):
        console, file = display.make_console(), load_workflow(workflow)
        opened = ranks.open_device(device, replay=replay, threads=threads, tune=tune)
        flow = file.build(settings or [])
        trainings = _trainings(flow, ranks)
        if resume and out is None and not trainings:
            raise VelesError("--resume needs a folder: --out DIR.")
        _record_into(flow, out, resume, tensorboard)
        pipelines = [unit for unit in (flow, *flow.walk()) if isinstance(unit, Pipeline)]
        for pipeline in pipelines:
            pipeline.console, pipeline.snapshot_seconds = console, snapshot_seconds
            if out is not None:
                pipeline.out, pipeline.resume = out if pipeline is flow else out / pipeline.path, resume
        for training in trainings:
            training.snapshotter.seconds = snapshot_seconds
            training.sync_batch_norm |= sync_batch_norm
        console.print(f"Device {display.describe_device(opened)}. {opened.reason}\n")
        flow.seed, flow.fuse = flow.seed if seed is None else seed, fuse and flow.fuse
        _set_precision(flow, precision)
        with reporters(console, flow) as progress:
            with console.status("Compiling kernels"):
                flow.initialize(opened)
            display.print_units(console, flow)
            for unit in (unit for unit in flow.walk() if isinstance(unit, GradientSum)):
                console.print(f"\n{ranks.size} ranks share each batch, and sum {unit.bytes_per_step:,} bytes a step.")
            if show_kernels and not pipelines:
                display.print_kernels(console, flow)
            console.print()
            flow.profile = {} if profile else None
            with nullcontext() if pipelines else progress:
                if out is None or trainings or flow in pipelines:
                    flow.run()
                else:
                    run_with_snapshots(flow, out, resume=resume, snapshot_seconds=snapshot_seconds)
        if show_kernels and pipelines:  # its items have shown the shapes
            display.print_kernels(console, flow)
        for training in trainings if ranks.leads else ():
            if training.data.preprocessing.targets and training.data.test and not training.why_not_alone():
                for figure in scored_figures(training, ["test"]):
                    console.print(f"in the label's own units, the test RMSE is {figure.text}, {figure.remark}")
        if out is not None and trainings:
            console.print(f"\nThe model is best.safetensors, and the report is report.html, in {out}")
        elif out is not None and flow in pipelines:
            console.print(f"\nEach item's line is in {out / 'results.jsonl'}")
        elif out is not None:
            console.print(f"\nThe units' state is final.safetensors, in {out}")
        if profile:
            console.print()
            display.print_profile(console, flow)


def tune(
    workflow: WorkflowName,
    settings: Settings = None,
    device: DeviceSpec = "auto",
    precision: PrecisionOption = None,
    variants: Annotated[int, typer.Option(min=2, help="The most to time of each kernel.")] = 18,
) -> None:
    """Time many variants of a workflow's kernels on a GPU. Later runs use the fastest, with the same results."""
    from veles_lite import Pipeline
    from veles_lite.cli.workflow_file import load_workflow
    from veles_lite.devices.device import KernelDevice, Tuning
    from veles_lite.units.parallel.launcher import world
    from veles_lite.units.training import display

    with reported(), (ranks := world()).together(), _only_the_leader_prints(ranks):
        console, flow = display.make_console(), load_workflow(workflow).build(settings or [])
        opened = ranks.open_device(device)
        if not isinstance(opened, KernelDevice) or opened.tuning is None:
            console.print(f"Only a GPU's kernels are tuned, and the device is {opened}. {opened.reason}")
            return
        tuning = opened.tuning = Tuning(variants, seconds=math.inf)
        _set_precision(flow, precision)
        with console.status("Timing kernels"):
            flow.initialize(opened)
            if isinstance(flow, Pipeline):  # its kernels are planned for an item, which isn't written
                flow.source.items, flow.sink.write = [*islice(flow.source.items, 1)], lambda item, values: None
                flow.run()
        before, after = (1e3 * sum(times[side] for times in tuning.gains) for side in (0, 1))
        gain = f"{len(tuning.gains)} kernels take {after:.3f} ms in all, where untuned they take {before:.3f} ms"
        console.print(
            f"On {opened}, {gain if tuning.gains else 'its kernels are tuned already, or too short to gain'}."
        )


def _set_precision(flow: Workflow, precision: TrainingPrecision | None) -> None:
    from veles_lite.flow.workflow import Workflow

    for unit in (flow, *flow.walk()):
        if precision and isinstance(unit, Workflow):
            unit.precision = precision


def _trainings(flow: Workflow, ranks: Ranks) -> list[Training]:
    from veles_lite import Pipeline
    from veles_lite.units import Training
    from veles_lite.units.optimizers.optimizer import Optimizer

    units = [flow, *flow.walk()]
    trainings = [unit for unit in units if isinstance(unit, Training)]
    by_hand = {unit for unit in units if isinstance(unit, Optimizer)} - {training.optimizer for training in trainings}
    if ranks.size > 1 and (by_hand or not (trainings or isinstance(flow, Pipeline))):
        raise VelesError("Ranks can share only a Training or a Pipeline, and each would run its own copy of this one.")
    return trainings


def _record_into(flow: Workflow, out: Path | None, resume: bool, tensorboard: bool) -> None:
    from veles_lite.units import Recorder

    recorders = [unit for unit in flow.walk() if isinstance(unit, Recorder)]
    if tensorboard and not recorders:
        raise VelesError("--tensorboard needs a workflow with a Recorder unit, as every Training has.")
    for recorder in recorders:
        recorder.resume, recorder.tensorboard = resume, tensorboard
        if out is not None:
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
