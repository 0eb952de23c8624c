"""Where a pipeline's items come from."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextvars import copy_context
from queue import Empty, SimpleQueue
from threading import Lock, Thread
from typing import Any

from veles_lite import settings
from veles_lite.errors import BadFormatError
from veles_lite.units.pipelines.jobs import Job, Room, size_of
from veles_lite.units.pipelines.outlets import HostUnit, owned

_POLL_SECONDS = 0.005


class Source(HostUnit):
    """The start of a `Pipeline`. It reads a few items ahead, on a thread of its own.

    Args:
        items: A list, or any iterable, which may be endless. Units can link the current one as `item`.
        read: Gives an item's values: an array, or a tuple or a dict of them. Without it, the items are the values.
        key: Gives the text by which an item is known in `results.jsonl`, and on resuming.
        threads: How many items are read at once. They are still computed in order.
    """

    TRANSIENT = ("items", "item", "read", "key")

    def __init__(
        self,
        items: Iterable[Any],
        read: Callable[[Any], Any] | None = None,
        *,
        key: Callable[[Any], object] = str,
        threads: int = 1,
        name: str | None = "source",
    ) -> None:
        super().__init__(name=name)
        if isinstance(items, str | bytes | os.PathLike) or not (isinstance(items, Iterable) or _is_indexed(items)):
            raise BadFormatError(
                f'Source takes a list or an iterable of items, such as sorted(folder.glob("*")), not {items!r:.60}.'
            )
        if not callable(key) or not (read is None or callable(read)):
            raise BadFormatError("Source takes functions for read and key.")
        self.items, self.read, self.key, self.threads = items, read, key, settings.integer("threads", threads)
        self.item: Any = None
        self.take: Callable[[], Job]

    def run(self) -> None:
        job = self.take()
        self.item = job.item
        self.give(job.values)


class Readers:
    """A source's threads. They are daemons, since a generator may wait for ever."""

    def __init__(self, source: Source, jobs: Iterator[Job], room: Room) -> None:
        self._read, self._threads, self._jobs, self._room = source.read, source.threads, jobs, room
        self._begun: SimpleQueue[Job | BaseException] = SimpleQueue()
        self._tickets: SimpleQueue[None] = SimpleQueue()
        self._turn, self._is_closed, self._ahead = Lock(), False, 0
        self._allow(self._threads + 1)
        for _ in range(self._threads):
            Thread(target=copy_context().run, args=[self._work], name="veles-lite-source", daemon=True).start()

    def next_job(self, seconds: float) -> Job | BaseException | None:
        """One whose reading has begun, or what the iterator raised, or None if that takes longer."""
        try:
            return self._begun.get(timeout=seconds)
        except Empty:
            return None

    def make_room(self, taken: Job) -> None:
        self._ahead -= 1
        room = self._room.for_items(taken.size, self._threads)
        if self._ahead <= max(self._threads, room // 2):  # waking a thread for each small item would take longest
            self._allow(room)

    def close(self) -> None:
        self._is_closed = True
        self._allow(self._ahead + self._threads)

    def _allow(self, count: int) -> None:
        while self._ahead < count:
            self._ahead += 1
            self._tickets.put(None)

    def _work(self) -> None:
        while (job := self._begin()) is not None:
            try:
                if job.error is None:
                    # A copy, since a camera's driver or a generator may use its buffer again.
                    job.values = owned(job.item if self._read is None else self._read(job.item))
                    job.size = size_of(job.values)
                    if job.values is None:
                        raise BadFormatError("reading it gives None.")
            except BaseException as error:
                job.error = error
            job.reading.release()
            self._wait_for_room(job.size)

    def _wait_for_room(self, size: int) -> None:
        """The tickets may have been meant for smaller items."""
        room = self._room.for_items(size, self._threads)
        while self._begun.qsize() > room and not self._is_closed:
            time.sleep(_POLL_SECONDS)

    def _begin(self) -> Job | None:
        self._tickets.get()
        with self._turn:
            if self._is_closed:
                return None
            try:
                self._begun.put(job := next(self._jobs))
            except BaseException as error:
                self._begun.put(error)
                return None
            return job


def _is_indexed(items: object) -> bool:
    """As a data set of PyTorch's is."""
    return hasattr(items, "__len__") and hasattr(items, "__getitem__")
