"""Where a pipeline's results go."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import copy_context
from queue import SimpleQueue
from threading import Thread
from typing import Any

from veles_lite import settings
from veles_lite.errors import BadFormatError
from veles_lite.flow.unit import Unit
from veles_lite.units.pipelines.jobs import Job
from veles_lite.units.pipelines.outlets import owned


class Sink(Unit):
    """The end of a `Pipeline`. It writes on a thread of its own, while later items are computed.

    Args:
        write: Called as `write(item, values)`, with numpy arrays that are its own. A dict that it returns becomes the
            item's line in `results.jsonl`. Without it, the values themselves do.
        threads: How many items are written at once. With one, they are written in order.
    """

    TRANSIENT = ("write",)

    input: Any

    def __init__(
        self, write: Callable[[Any, Any], object] | None = None, *, threads: int = 1, name: str | None = "sink"
    ) -> None:
        super().__init__(name=name)
        if not (write is None or callable(write)):
            raise BadFormatError(f"Sink takes a function write(item, values), not {write!r:.60}.")
        self.write, self.threads = write, settings.integer("threads", threads)
        self.put: Callable[[Any], None]

    def run(self) -> None:
        self.put(owned(self.input))


class Writers:
    """A sink's threads. `line_of` makes a job's line from what was returned for it."""

    def __init__(self, sink: Sink, line_of: Callable[[Job, object], bytes]) -> None:
        self._write, self._line_of, self._count = sink.write, line_of, sink.threads
        self._jobs: SimpleQueue[Job | None] = SimpleQueue()
        self.is_halted = False
        """While true, jobs are passed over, and get no line."""
        self.halts_on_errors = False
        for _ in range(self._count):
            Thread(target=copy_context().run, args=[self._work], name="veles-lite-sink", daemon=True).start()

    def start(self, job: Job) -> None:
        job.writing.acquire()
        self._jobs.put(job)

    def close(self) -> None:
        self.is_halted = True
        for _ in range(self._count):
            self._jobs.put(None)

    def _work(self) -> None:
        while (job := self._jobs.get()) is not None:
            try:
                if not self.is_halted:
                    returned = job.results if self._write is None else self._write(job.item, job.results)
                    job.line = self._line_of(job, returned)
            except BaseException as error:
                job.error = error
                self.is_halted |= self.halts_on_errors
            job.results = None
            job.writing.release()
