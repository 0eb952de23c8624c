"""A run's progress: a bar on a terminal or in a notebook, and plain lines in a log."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from veles_lite.flow.steady import UNLIMITED, Steady
from veles_lite.flow.unit import Unit
from veles_lite.flow.workflow import Workflow
from veles_lite.notebooks import in_a_notebook
from veles_lite.units.losses.tallies import MAIN
from veles_lite.units.training.decision import Decision

_TEXT_WIDTH = 56


class Reporter(Unit, Steady):
    """Follows a Decision, and prints what it finds."""

    IS_BOOKKEEPING = ONLY_WATCHES = True
    ONLY_PRINTS = True
    """So a run may be resumed with or without it."""

    def __init__(self, decision: Decision, progress: Progress, bar_as_text: bool) -> None:
        super().__init__()
        self.decision, self.progress, self._bar_as_text = decision, progress, bar_as_text
        self._task = progress.add_task("", visible=False)
        self._next_refresh = 0.0

    def run(self) -> None:
        decision, loader = self.decision, self.decision.loader
        if decision.epoch_ended:
            epoch = decision.history[-1]
            figures = {key.removeprefix("validation_"): v for key, v in epoch.items() if key.startswith("validation_")}
            self._print(
                f"epoch {epoch['epoch']}/{decision.epochs}  train loss {epoch['train_loss']:#.4g}  "
                f"validation {metrics_text(figures)}  {epoch['train_seconds']:.2f} s"
            )
        if decision.complete and decision.best:
            test = f"  test {metrics_text(decision.test.figures())}" if decision.test else ""
            self._print(f"best epoch {decision.best['epoch']}{test}")
        elif (self._bar_as_text or not self.progress.disable) and time.monotonic() >= self._next_refresh:
            self._next_refresh = time.monotonic() + 0.1
            self._show(
                f"epoch {loader.epoch}/{decision.epochs} {loader.split:10}", loader.position / (loader.samples or 1)
            )

    def steady_firings(self) -> int:
        return 0 if self.decision.epoch_ended or self.decision.complete else UNLIMITED

    def _print(self, line: str) -> None:
        self.progress.console.file.write("\r" * self._bar_as_text)
        self.progress.console.print(line.ljust(_TEXT_WIDTH * self._bar_as_text))

    def _show(self, where: str, share: float) -> None:
        loader, file = self.decision.loader, self.progress.console.file
        if self._bar_as_text:
            print(
                f"\r{where} {'━' * round(20 * share):20} {share:4.0%}".ljust(_TEXT_WIDTH), end="", file=file, flush=True
            )
        else:
            done, total = loader.epoch - 1 + (share if loader.training else 1), self.decision.epochs
            self.progress.update(self._task, description=where, completed=done, total=total, visible=True, refresh=True)


def worth_showing(figures: Mapping[str, float | None]) -> dict[str, float]:
    """Without the terms of a loss, if those that layers add in training alone leave only one."""
    known = {name: value for name, value in figures.items() if value is not None}
    terms = [name for name in known if name.endswith("_loss")]
    idle = f"{MAIN}_loss" in known and not any(known[name] for name in terms if name != f"{MAIN}_loss")
    return {name: value for name, value in known.items() if not (idle and name in terms)}


def metrics_text(figures: Mapping[str, float | None]) -> str:
    known = worth_showing(figures).items()
    return "  ".join(f"{name} {value:{'.2%' if name.endswith('accuracy') else '#.4g'}}" for name, value in known)


@contextmanager
def reporters(console: Console, flow: Workflow) -> Iterator[Progress]:
    """While it lasts, a Reporter follows each Decision. Initialize the workflow inside, and run it in the result."""
    columns = TextColumn("{task.description}"), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    progress = Progress(*columns, console=console, auto_refresh=False, transient=True, disable=not console.is_terminal)
    decisions = [unit for unit in flow.walk() if isinstance(unit, Decision)]
    units = [Reporter(decision, progress, in_a_notebook()).link_from(decision) for decision in decisions]
    try:
        yield progress
    finally:
        for unit in units:
            unit.unlink_from(unit.decision)
            unit.decision.workflow.follow_links()
