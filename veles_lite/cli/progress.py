"""A run's progress: a bar on a terminal, and plain lines in a log."""

import time

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from veles_lite.flow.unit import Unit
from veles_lite.flow.workflow import Workflow
from veles_lite.units import Decision


class Reporter(Unit):
    """Follows a Decision, and prints what it finds."""

    KEEPS_BOOKS = True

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
