"""Requests that wait at the same time run as one batch."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from veles_lite.array import Values
from veles_lite.sequences import Sequences

Parts = dict[str, Any]
"""Arrays or `Sequences`, by name."""
# A shorter batch runs on the event loop, since a thread would spend longer on waiting for the GIL.
_QUICK_SECONDS, _MOST_QUICK_SHAPES = 0.01, 64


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
    """It takes whatever has gathered while it was busy, so a lone request waits for nothing."""

    def __init__(self, most_rows: int, observe: Callable[[int], None]) -> None:
        self._most_rows, self._observe = most_rows, observe
        self._queue, self._quick = deque[_Waiting](), deque[Hashable](maxlen=_MOST_QUICK_SHAPES)
        self._thread = ThreadPoolExecutor(1, "veles-lite-batches")
        self._working: asyncio.Task[None] | None = None

    def submit(self, job: Job) -> asyncio.Future[dict[str, Values]]:
        loop = asyncio.get_running_loop()
        self._queue.append(waiting := _Waiting(job, loop.create_future()))
        if self._working is None or self._working.done():
            self._working = loop.create_task(self._work())
        return waiting.answer

    async def _work(self) -> None:
        while self._queue:
            await self._gather()
            batch = self._next_batch()
            _deliver(batch, await self._run([waiting.job for waiting in batch]))

    async def _gather(self) -> None:
        """Let in the requests that have reached the sockets. Each takes two turns of the loop to get here."""
        count = 0
        while count < min(len(self._queue), self._most_rows):
            count = len(self._queue)
            await asyncio.sleep(0)
            await asyncio.sleep(0)

    async def _run(self, jobs: Sequence[Job]) -> list[dict[str, Values] | Exception]:
        """A new shape may have to be compiled, so it goes to the thread until it has proved quick."""
        self._observe(rows := sum(job.rows for job in jobs))
        shape = jobs[0].run, jobs[0].kind, (rows - 1).bit_length()
        if shape in self._quick:
            self._quick.remove(shape)
            results, seconds = _timed(jobs)
        else:
            results, seconds = await asyncio.get_running_loop().run_in_executor(self._thread, _timed, jobs)
        if seconds < _QUICK_SECONDS and jobs[0].kind is not None:
            self._quick.append(shape)
        return results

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


def _timed(jobs: Sequence[Job]) -> tuple[list[dict[str, Values] | Exception], float]:
    start = time.perf_counter()
    return _results(jobs), time.perf_counter() - start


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
