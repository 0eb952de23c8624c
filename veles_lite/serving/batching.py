"""Requests that wait at the same time run as one batch."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from veles_lite.array import Values
from veles_lite.units.batches.sequences import Sequences

Parts = dict[str, Any]
"""Arrays or `Sequences`, by name."""


@dataclass(frozen=True)
class Job:
    """Jobs of equal `kind` may share a batch. One without a kind runs alone."""

    run: Callable[[Parts], dict[str, Values]]
    inputs: Parts
    rows: int
    kind: Hashable | None


@dataclass
class _Waiting:
    job: Job
    answer: asyncio.Future[dict[str, Values]]


class Batcher:
    """Its thread takes whatever has gathered while it was busy, so a lone request waits for nothing."""

    def __init__(self, most_rows: int, observe: Callable[[int], None]) -> None:
        self._most_rows, self._observe = most_rows, observe
        self._queue, self._arrived = deque[_Waiting](), threading.Event()
        threading.Thread(target=self._work, name="veles-lite-batches", daemon=True).start()

    def submit(self, job: Job) -> asyncio.Future[dict[str, Values]]:
        loop = asyncio.get_running_loop()
        self._queue.append(waiting := _Waiting(job, loop.create_future()))
        if not self._arrived.is_set():
            loop.call_soon(self._arrived.set)  # after the other requests that the loop has read
        return waiting.answer

    def _work(self) -> None:
        while self._arrived.wait():
            self._arrived.clear()
            while self._queue:
                batch = self._next_batch()
                self._observe(sum(waiting.job.rows for waiting in batch))
                results = _results([waiting.job for waiting in batch])
                if not (loop := batch[0].answer.get_loop()).is_closed():
                    loop.call_soon_threadsafe(_deliver, batch, results)

    def _next_batch(self) -> list[_Waiting]:
        """The oldest, and those that fit with it."""
        batch, passed = [self._queue.popleft()], []
        first, rows = batch[0].job, batch[0].job.rows
        while first.kind is not None and self._queue and rows < self._most_rows:
            job = (waiting := self._queue.popleft()).job
            if (job.kind, job.run) == (first.kind, first.run) and rows + job.rows <= self._most_rows:
                batch.append(waiting)
                rows += job.rows
            else:
                passed.append(waiting)
        self._queue.extendleft(reversed(passed))
        return batch


def _results(jobs: Sequence[Job]) -> list[dict[str, Values] | Exception]:
    """If a batch fails, each job runs alone, so that only the one at fault gets the error."""
    try:
        if len(jobs) == 1:
            return [jobs[0].run(jobs[0].inputs)]
        outputs = jobs[0].run({name: _joined([job.inputs[name] for job in jobs]) for name in jobs[0].inputs})
        ends = np.cumsum([job.rows for job in jobs]).tolist()
        return [
            {name: values[end - job.rows : end] for name, values in outputs.items()}
            for job, end in zip(jobs, ends, strict=True)
        ]
    except Exception as error:
        return [error] if len(jobs) == 1 else [result for job in jobs for result in _results([job])]


def _joined(parts: Sequence[Any]) -> Any:
    if isinstance(parts[0], Sequences):
        return Sequences(sequence for part in parts for sequence in part)
    return np.concatenate(parts)


def _deliver(batch: Sequence[_Waiting], results: Sequence[dict[str, Values] | Exception]) -> None:
    for waiting, result in zip(batch, results, strict=True):
        if waiting.answer.cancelled():
            continue
        if isinstance(result, Exception):
            waiting.answer.set_exception(result)
        else:
            waiting.answer.set_result(result)
