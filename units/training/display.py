"""The tables that a run prints."""

from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from veles_lite.array import Array
from veles_lite.data.classes import class_counts
from veles_lite.data.dataset import Dataset
from veles_lite.devices.device import Device, KernelDevice
from veles_lite.errors import shape_text
from veles_lite.flow.kernel_unit import launches_of
from veles_lite.flow.unit import Unit, wiring
from veles_lite.flow.workflow import EndPoint, StartPoint, Workflow
from veles_lite.kernels.launch import Include
from veles_lite.notebooks import in_a_notebook
from veles_lite.units.batches.tensor import parts_of
from veles_lite.units.layers.holdings import tensors
from veles_lite.units.layers.layer import Layer
from veles_lite.units.loading.loader import Loader
from veles_lite.units.training.reporter import Reporter

_MOST_LISTED = 20


def make_console() -> Console:
    """Users' names are never read as markup, and lines in a log are never wrapped."""
    plain = False if in_a_notebook() else None  # there, each line would become an output of its own
    console = Console(
        markup=False, highlight=False, emoji=False, soft_wrap=True, force_jupyter=False, force_terminal=plain
    )
    if not console.is_terminal:
        console.width = 1000
    return console


def describe_device(device: Device) -> str:
    if not isinstance(device, KernelDevice) or device.backend != "cpu":
        return str(device)
    return f"{device}, on {device.target.cores} thread{'s' * (device.target.cores > 1)}"


def print_table(
    console: Console,
    headers: Sequence[str],
    rows: Iterable[Sequence[str]],
    right: Sequence[str] = (),
    *,
    headed: bool = True,
) -> None:
    table = Table(box=None, pad_edge=False, show_header=headed)
    for header in headers:
        table.add_column(header, justify="right" if header in right else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))
    for line in console.render_lines(table, pad=False):
        text = Text.assemble(*((segment.text, segment.style or "") for segment in line))
        text.rstrip()
        console.print(text)


def shapes_text(batch: Array, first_axis: int = 0) -> str:
    parts = parts_of(batch).items() if batch.allocated else ()
    return ", ".join(f"{key} {shape_text(part.shape[first_axis:])}".lstrip() for key, part in parts)


def print_units(console: Console, flow: Workflow) -> None:
    """For a network, the units that make a batch. For any other workflow, all of them."""
    for loader in (unit for unit in flow.walk() if isinstance(unit, Loader)):
        given = getattr(loader.workflow, "data", None)
        print_data(console, data := given if isinstance(given, Dataset) else loader.data, loader.streamed)
        if data is not loader.data:
            console.print(
                f"The frozen layers' features are computed once. An epoch has {loader.data.train.samples:,}.\n"
            )
    units = [unit for unit in flow.walk() if not isinstance(unit, StartPoint | EndPoint)]
    outputs = {unit: output for unit in units if isinstance(output := getattr(unit, "output", None), Array)}
    counts: dict[Unit, int] = {
        unit: sum(tensor.size for tensor in tensors(unit)) for unit in units if isinstance(unit, Layer)
    }
    rows = [
        [
            unit.path,
            type(unit).__name__,
            shapes_text(outputs[unit]) if unit in outputs else "",
            f"{counts[unit]:,}" if counts.get(unit) else "",
        ]
        for unit in (outputs if counts else units)
    ]
    weights = {tensor for unit in units if isinstance(unit, Layer) for tensor in tensors(unit)}
    total = [["total", "", "", f"{sum(tensor.size for tensor in weights):,}"]] if counts else []
    print_table(console, ["unit", "type", "output", "parameters"], rows + total, right=["parameters"])


def print_data(console: Console, data: Dataset, streamed: bool = False) -> None:
    """So that a file that was misread shows before the run."""
    console.print(repr(data).strip("<>") + (", streamed" if streamed else ""))
    if names := [*(data.classes or ())][:_MOST_LISTED]:
        counts = class_counts(data)
        listed = (
            names if counts is None else (f"{name} ({count:,})" for name, count in zip(names, counts, strict=False))
        )
        console.print(f"Classes{' in train' * (counts is not None)}: {', '.join(listed)}{_more(data.classes or ())}")
    # What is out of the ordinary shows, however many columns there are.
    plain = [name for name, note in data.notes.items() if note == "number"][_MOST_LISTED:]
    if notes := [(name, note) for name, note in data.notes.items() if name not in {*plain}]:
        console.print()
        print_table(console, ["", ""], [*notes, *[(f"and {len(plain):,} more", "number")] * bool(plain)], headed=False)
    console.print()


def _more(names: Sequence[str]) -> str:
    return f", and {len(names) - _MOST_LISTED:,} more" if names[_MOST_LISTED:] else ""


def print_profile(console: Console, flow: Workflow) -> None:
    timings = {unit: timing for unit, timing in (flow.profile or {}).items() if timing.firings}
    total = sum(timing.seconds for unit, timing in timings.items() if unit.workflow is flow)
    rows = [
        [
            unit.path,
            f"{timing.firings:,}",
            f"{timing.seconds:.3f}",
            f"{1e3 * timing.seconds / timing.firings:.3f}",
            f"{timing.seconds / total:.1%}",
            _fused_into(unit),
        ]
        for unit, timing in timings.items()
        if not isinstance(unit, StartPoint | EndPoint | Reporter)
    ]
    headers = ["unit", "firings", "seconds", "ms each", "share", "counted in"]
    print_table(console, headers, rows, right=headers[1:-1])


def _fused_into(unit: Unit) -> str:
    host = wiring(unit).fused_into
    return host.path if host else ""


def print_kernels(console: Console, flow: Workflow) -> None:
    """Each unit's launches, with the statements that the compiler put into their files."""
    for unit in flow.walk():
        for launch in launches_of([unit]):
            console.out(f"\n// {unit.path}: {launch.name}, in {launch.file}", highlight=False)
            stages = [dict(file.constants) for file in launch.includes if isinstance(file, Include)]
            for constants in [*stages, launch.constants]:
                code = f"{constants.get('PROLOGUE', '')}{constants.get('STATEMENTS', '')}".replace(" \\\n", "\n")
                console.out(f"{constants.get('STAGE', '')}{code}", end="\n" * bool(code), highlight=False)
