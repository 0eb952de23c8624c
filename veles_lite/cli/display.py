"""What `run` prints: tables, and progress as a bar on a terminal or as plain lines in a log."""

import time
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from veles_lite.array import Array
from veles_lite.errors import shape_text
from veles_lite.flow.unit import Unit
from veles_lite.flow.workflow import EndPoint, StartPoint, Workflow
from veles_lite.units import Backward, Decision, Layer, Loader


def make_console() -> Console:
    """Users' names are never read as markup, and lines in a log are never wrapped."""
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    if not console.is_terminal:
        console.width = 1000
    return console


def print_table(
    console: Console, headers: Sequence[str], rows: Iterable[Sequence[str]], right: Sequence[str] = ()
) -> None:
    table = Table(box=None, pad_edge=False)
    for header in headers:
        table.add_column(header, justify="right" if header in right else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))
    for line in console.render_lines(table, pad=False):
        text = Text.assemble(*((segment.text, segment.style or "") for segment in line))
        text.rstrip()
        console.print(text)


def print_units(console: Console, flow: Workflow) -> None:
    """For a network, the units that make a batch. For any other workflow, all of them."""
    for loader in (unit for unit in flow.walk() if isinstance(unit, Loader)):
        _print_data(console, loader)
    units = [unit for unit in flow.walk() if not isinstance(unit, StartPoint | EndPoint)]
    outputs = {unit: output for unit in units if isinstance(output := getattr(unit, "output", None), Array)}
    counts: dict[Unit, int] = {
        unit: sum(tensor.size for tensor in unit.tensors()) for unit in units if isinstance(unit, Layer)
    }
    rows = [
        [
            unit.path,
            type(unit).__name__,
            shape_text(outputs[unit].shape) if unit in outputs and outputs[unit].allocated else "",
            f"{counts[unit]:,}" if counts.get(unit) else "",
        ]
        for unit in (outputs if counts else units)
    ]
    tensors = {tensor for unit in units if isinstance(unit, Layer) for tensor in unit.tensors()}
    total = [["total", "", "", f"{sum(tensor.size for tensor in tensors):,}"]] if counts else []
    print_table(console, ["unit", "type", "output", "parameters"], rows + total, right=["parameters"])


def _print_data(console: Console, loader: Loader) -> None:
    """So that a file that was misread shows before the run."""
    data, table = loader.data, loader.data.preprocessing.table
    console.print(repr(data).strip("<>") + (", streamed" if loader.streamed else ""))
    lists: dict[str, Sequence[str]] = {"Classes": data.classes or []}
    if table:
        lists["Numbers"] = [column.name for column in table.columns if not column.categories]
        lists["Categories"] = [f"{column.name} ({column.width})" for column in table.columns if column.categories]
    for title, names in lists.items():
        if names:
            console.print(f"{title}: {', '.join(names[:20])}{f', and {len(names) - 20:,} more' if names[20:] else ''}")
    console.print()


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
    if isinstance(unit, Backward) and unit.layer.fused_into and unit.layer.fused_into.backward_unit:
        return unit.layer.fused_into.backward_unit.path
    return unit.fused_into.path if isinstance(unit, Layer) and unit.fused_into else ""


class Reporter(Unit):
    """Follows a Decision, and prints what it finds."""

    def __init__(self, decision: Decision, progress: Progress) -> None:
        super().__init__()
        self.decision, self.progress = decision, progress
        self._task = progress.add_task("", visible=False)
        self._next_refresh = 0.0

    def run(self) -> None:
        decision, loader, console = self.decision, self.decision.loader, self.progress.console
        if decision.epoch_ended:
            epoch = decision.history[-1]
            console.print(
                f"epoch {epoch['epoch']}/{decision.epochs}  train loss {epoch['train_loss']:#.4g}  "
                f"validation {score_text(epoch['validation_loss'], epoch['validation_accuracy'])}  "
                f"{epoch['train_seconds']:.2f} s"
            )
        if decision.complete and decision.best:
            test = f"  test {score_text(decision.test.loss, decision.test.accuracy)}" if decision.test else ""
            console.print(f"best epoch {decision.best['epoch']}{test}")
        if not self.progress.disable and time.monotonic() >= self._next_refresh:
            self._next_refresh = time.monotonic() + 0.1
            self.progress.update(
                self._task,
                description=f"epoch {loader.epoch}/{decision.epochs} {loader.split:10}",
                completed=loader.epoch - 1 + (loader.position / loader.samples if loader.training else 1),
                total=decision.epochs,
                visible=True,
                refresh=True,
            )


def score_text(loss: float, accuracy: float | None) -> str:
    return f"loss {loss:#.4g}" + ("" if accuracy is None else f"  accuracy {accuracy:.2%}")


def attach_progress(console: Console, flow: Workflow) -> Progress:
    """Link a Reporter to each Decision of a workflow that isn't initialized yet."""
    columns = TextColumn("{task.description}"), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    progress = Progress(*columns, console=console, auto_refresh=False, transient=True, disable=not console.is_terminal)
    for decision in [unit for unit in flow.walk() if isinstance(unit, Decision)]:
        Reporter(decision, progress).link_from(decision)
    return progress
