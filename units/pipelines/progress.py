"""How far a pipeline has come: a bar on a terminal, and a line now and then in a log."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console

    from veles_lite.units.pipelines.stream import Stream

_BAR_SECONDS, _LOG_SECONDS = 0.2, 30.0


class Tally:
    """Any thread may read it. Each line that this process sees stands for so many `ranks`' items."""

    def __init__(self, stream: Stream | None = None, remaining: int | None = None, ranks: int = 1) -> None:
        self._stream, self._remaining, self._ranks = stream, remaining, ranks
        self.earlier = stream.journal.count if stream else 0
        """The items that earlier runs have done."""
        self.total = None if remaining is None else self.earlier + remaining

    @property
    def done(self) -> int:
        count = self._stream.journal.count * self._ranks if self._stream else 0
        return count if self.total is None else min(count, self.total)

    def __str__(self) -> str:
        done, failed = self.done, self._stream.failure_count if self._stream else 0
        start = self._stream and self._stream.started_at
        rate = max(0, done - self.earlier - 1) / max(time.monotonic() - start, 1e-9) if start else 0
        parts = [f"{done:,} items" if self.total is None else f"{done:,} of {self.total:,} items"]
        if failed:
            parts.append(f"{failed:,} failed")
        if rate:
            parts.append(f"{rate:,.1f} a second" if rate >= 1 else f"{1 / rate:,.1f} s each")
        if rate and self.total is not None and done + failed < self.total:
            parts.append(f"{timedelta(seconds=round((self.total - done - failed) / rate))} left")
        return ", ".join(parts)


@contextmanager
def shown(tally: Tally, console: Console | None) -> Iterator[None]:
    if console is None:
        yield
        return
    from rich.progress import BarColumn, Progress, TextColumn

    columns, ended = (BarColumn(), TextColumn("{task.description}")), threading.Event()
    bar = Progress(*columns, console=console, auto_refresh=False, transient=True, disable=not console.is_terminal)
    task = bar.add_task(str(tally), total=tally.total, completed=tally.done)

    def refresh() -> None:
        while not ended.wait(_LOG_SECONDS if bar.disable else _BAR_SECONDS):
            if bar.disable:
                console.print(str(tally))
            else:
                bar.update(task, description=str(tally), completed=tally.done, refresh=True)

    bar.start()
    (thread := threading.Thread(target=refresh, name="veles-lite-progress", daemon=True)).start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
        bar.stop()
        console.print(f"{tally}." + (f" Earlier runs did {tally.earlier:,} of them." if tally.earlier else ""))
