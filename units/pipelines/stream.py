"""One run of a pipeline: taking items in turn, and recording each as it is finished."""

from __future__ import annotations

import logging
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from threading import Lock
from typing import Any

from veles_lite.errors import VelesError
from veles_lite.flow.unit import Unit
from veles_lite.snapshot import Snapshot
from veles_lite.units.pipelines.folder import Folder
from veles_lite.units.pipelines.jobs import MOST_BYTES, Job, Room, size_of
from veles_lite.units.pipelines.journal import Journal
from veles_lite.units.pipelines.sink import Sink, Writers
from veles_lite.units.pipelines.source import Readers, Source
from veles_lite.units.pipelines.state import State

_LOG = logging.getLogger("veles_lite.run")
_POLL_SECONDS = 0.02
_WORK_PER_CHECKPOINT = 20
"""Items take at least this many times as long as the checkpoints between them."""
_SECONDS_BETWEEN_LINES = 0.002
"""Lines of quick items go out together. Each write to a file lets the other threads in, which takes longer than it."""
_MOST_NAMED = 10


class StoppedError(Exception):
    """Leaves the workflow's rounds without firing its end point."""


@dataclass
class _Checkpoint:
    """The state after the items before it. One that isn't saved only lets go of their values."""

    go_back: Callable[[], None]
    is_saved: bool = True
    snapshot: Snapshot | None = None


@dataclass(frozen=True)
class Rules:
    skips: bool
    """Whether the run goes on after an item has failed."""
    snapshot_seconds: float
    is_shared: bool
    is_signalled: Callable[[], bool]


class Stream:
    """Threads only read and write. All that decides is here, on the workflow's own thread.

    The units' state is always that of exactly the items with a line. So lines wait for the next checkpoint, and
    after a failure the state goes back to the last one, and the good items since then are computed again.
    """

    def __init__(self, source: Source, jobs: Iterator[Job], sink: Sink, folder: Folder | None, rules: Rules) -> None:
        self._sink, self._folder, self._rules = sink, folder, rules
        self.journal, self.state = folder.journal if folder else Journal(), State(folder.saved if folder else None)
        if folder is not None or rules.is_shared:
            self.state.add_ends(source, sink, is_resumed=bool(folder and folder.done))
        self._room = Room()
        self._readers, self._writers = Readers(source, jobs, self._room), Writers(sink, self.journal.line_of)
        self.job: Job | None = None
        """The one that is being computed."""
        self.failures: list[str] = []
        self.failure_count = 0
        self.error: BaseException | None = None
        """What ends the run."""
        self._in_flight: deque[Job | _Checkpoint] = deque()
        self._written: list[Job] = []
        """Since the last checkpoint."""
        self._lines: list[bytes] = []
        """Those that wait for a checkpoint that is saved, or without state for others to go with."""
        self._again: deque[Job] = deque()
        self._writes: deque[Lock] = deque()
        self._go_back = self._go_back_to_the_lines = self.state.mark()
        self.has_ended = self.is_exhausted = False
        """Whether it takes no more items, and whether the source has none."""
        self.started_at: float | None = None
        """When the first item was computed, which takes longest."""
        self._is_unsaved, self._held_bytes, self._due, self._snapshot_cost = False, 0, 0.0, 0.0

    def advance(self) -> bool:
        """Has the current item written, and takes the next, if there is one."""
        if (job := self.job) is not None:
            self.job, self.started_at = None, self.started_at or time.monotonic()
            self._start_writing(job)
        while True:
            self._settle()
            if self._again:
                self.job = self._again.popleft()
                return True
            if self.has_ended or self.error is not None or self._rules.is_signalled():
                if self._finish():
                    return False
            elif isinstance(taken := self._readers.next_job(_POLL_SECONDS), Job):
                self.job = taken
                return True
            elif isinstance(taken, StopIteration):
                self.has_ended = self.is_exhausted = True
            elif taken is not None:
                self.error = taken

    def take(self) -> Job:
        """The current item, once it is read."""
        job = self.job
        assert job is not None
        while not _is_free(job.reading, _POLL_SECONDS):
            with self._blaming_no_item():
                self._add_checkpoint_if_due()
                self._record_written()
            if self._rules.is_signalled():
                raise StoppedError
        if not job.is_taken:
            job.is_taken = True
            self._readers.make_room(job)
        if job.error is not None:
            raise job.error
        return job

    def put(self, results: Any) -> None:
        """Takes the current item's results, and waits until few enough others are still to be written."""
        job = self.job
        assert job is not None
        job.results, job.is_for_the_sink = results, True
        room = self._room.for_items(size_of(results) + (job.size if self.state.exists else 0), self._sink.threads)
        while len(self._writes) >= room:
            _is_free(self._writes.popleft(), -1)

    def fail(self, error: Exception, where: object) -> None:
        """The current item has failed, in a stage or in being read."""
        job, self.job = self.job, None
        assert job is not None
        if not isinstance(error, StoppedError):
            if self.state.exists and error is not job.error:
                self._rewind()
            self._note_failure(job, error, where)

    def abort(self, error: Exception) -> None:
        """Ends the run for a cause that is no item's. Those before the current one are still recorded."""
        self.job = None
        if self.state.exists:
            self._rewind()
        self.error = error

    def close(self) -> None:
        self._readers.close()
        self._writers.close()
        if self.job is not None or self._in_flight or self._lines or self._is_unsaved:
            self._go_back_to_the_lines()

    def keep_state_of(self, units: Sequence[Unit]) -> None:
        if self._folder is not None or self._rules.skips or self._rules.is_shared:
            with self._blaming_no_item():
                while not (self.state.exists or self._finish()):  # these can't be computed again
                    self._settle()
            self.state.add(units)

    @property
    def is_signalled(self) -> bool:
        return self._rules.is_signalled()

    @property
    def has_unique_keys(self) -> bool:
        return self._folder is not None

    def _start_writing(self, job: Job) -> None:
        if self.state.exists:
            self._is_unsaved, self._held_bytes = True, self._held_bytes + job.size
        else:
            job.values = None
        self._writers.halts_on_errors = self.state.exists or not self._rules.skips
        if job.line is not None:  # it was only computed again
            job.results = None
        elif job.is_for_the_sink:
            self._writers.start(job)
            self._writes.append(job.writing)
        else:
            job.line = self.journal.line_of(job, None)
        self._in_flight.append(job)

    def _settle(self) -> None:
        self._add_checkpoint_if_due()
        self._record_written()
        if self._in_flight and isinstance(job := self._in_flight[0], Job) and job.error is not None:
            if self.state.exists:
                self._rewind()
            else:
                self._in_flight.popleft()
                self._note_failure(job, job.error, self._sink)

    def _record_written(self) -> None:
        """As far as the first item that is still being written, or has failed."""
        in_flight, waiting = self._in_flight, len(self._in_flight)
        while in_flight:
            first = in_flight[0]
            if isinstance(first, _Checkpoint):
                self._pass(first)
            elif first.writing.locked() or first.error is not None:
                break
            elif first.line is not None and self.state.exists:
                self._written.append(first)
            elif first.line is not None:
                self._lines.append(first.line)
            in_flight.popleft()
        now = time.monotonic()
        if len(in_flight) < waiting:
            self._room.note_finished(waiting - len(in_flight), now)
        if self._lines and now >= self._due and not self.state.exists:
            self._pass(_Checkpoint(self._go_back))
            self._due = now + _SECONDS_BETWEEN_LINES

    def _finish(self) -> bool:
        """Whether all is recorded. If not, it has waited for the next step."""
        if self._is_unsaved:
            self._add_checkpoint()
        elif not self._in_flight:
            if self._lines and not self.state.exists:
                self._pass(_Checkpoint(self._go_back))
            return True
        if isinstance(first := self._in_flight[0], Job):
            _is_free(first.writing, -1)
        return False

    def _add_checkpoint_if_due(self) -> None:
        if self._is_unsaved and time.monotonic() >= self._due:
            self._add_checkpoint()
        elif self._held_bytes > MOST_BYTES and self._is_at_rest():
            self._in_flight.append(_Checkpoint(self.state.mark(), is_saved=False))
            self._held_bytes = 0

    def _add_checkpoint(self) -> None:
        start, waiting = time.monotonic(), len(self._in_flight)
        if not self._is_at_rest():
            return
        start = (now := time.monotonic()) - (now - start) / max(1, waiting)  # only the last write overlaps nothing
        if self._rules.is_shared and (changed := self.state.changed()):
            raise VelesError(
                f"{changed} changes from item to item, so ranks can't share the items. Use one process. If no later "
                "item depends on it, name it in its unit's TRANSIENT."
            )
        snapshot = None if self._folder is None or self._rules.is_shared else self.state.capture()
        self._in_flight.append(_Checkpoint(self.state.mark(), snapshot=snapshot))
        self.state.watch_outputs()
        now, self._held_bytes, self._is_unsaved = time.monotonic(), 0, False
        self._due = now + min(self._rules.snapshot_seconds, _WORK_PER_CHECKPOINT * (now - start + self._snapshot_cost))

    def _is_at_rest(self) -> bool:
        """Whether the state is that after the items so far. If `write` has some, it waits until they are written."""
        return self.state.of_write is None or all(job.error is None for job in self._written_jobs())

    def _written_jobs(self) -> list[Job]:
        """Waits for those in flight."""
        jobs = [entry for entry in self._in_flight if isinstance(entry, Job)]
        for job in jobs:
            _is_free(job.writing, -1)
        return jobs

    def _pass(self, checkpoint: _Checkpoint) -> None:
        """All items before it are written."""
        self._lines += [job.line or b"" for job in self._written]
        self._written, self._go_back = [], checkpoint.go_back
        if not checkpoint.is_saved:
            return
        if checkpoint.snapshot is None or self._folder is None:
            self.journal.append(self._lines)
        else:
            start = time.monotonic()
            self._folder.commit(checkpoint.snapshot, self._lines)
            self._snapshot_cost = time.monotonic() - start
        self._lines, self._go_back_to_the_lines = [], checkpoint.go_back

    @contextmanager
    def _blaming_no_item(self) -> Iterator[None]:
        """For recording earlier items while one is under way: a full disk ends the run."""
        job, self.job = self.job, None
        yield
        self.job = job

    def _rewind(self) -> None:
        """Goes back to the last checkpoint that no failed item is in."""
        self._written_jobs()
        self._record_written()
        jobs = [*self._written, *self._written_jobs(), *self._again]
        self._written, self._held_bytes, self._is_unsaved = [], 0, bool(self._lines)
        self._writers.is_halted = False
        self._in_flight.clear()
        self._again.clear()
        writes_again = self.state.of_write is not None and self.state.of_write.changed() is not None
        for job in jobs:
            if job.error is not None:
                writes_again = True  # another thread may have written those after it
                self._note_failure(job, job.error, self._sink)
            elif self.error is None:
                job.line = None if writes_again else job.line
                self._again.append(job)
        self._go_back()

    def _note_failure(self, job: Job, error: BaseException, where: object) -> None:
        if not isinstance(error, Exception):
            self.error = error
            return
        cause = f"{error.args[0]}" if isinstance(error, VelesError) else f"{type(error).__name__}: {error}"
        message = f"{job.key:.200} failed in {getattr(error, 'where', None) or where}: {cause}"
        self.failure_count += 1
        if len(self.failures) < _MOST_NAMED:
            self.failures.append(message)
        if self._rules.skips:
            _LOG.error("%s", message)
        elif self.error is None:
            self.error = VelesError(message).with_traceback(error.__traceback__)
            self.error.__cause__ = error


def _is_free(lock: Lock, seconds: float) -> bool:
    """Waits so long for it, or with -1 for as long as it takes."""
    if lock.locked():
        if not lock.acquire(timeout=seconds):
            return False
        lock.release()
    return True
