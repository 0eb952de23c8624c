"""One item on its way through a pipeline."""

import time
from collections.abc import Callable
from threading import Lock
from typing import Any

import numpy as np

from veles_lite.trees import leaves_of

MOST_WAITING, MOST_BYTES = 16, 2**26
"""How many items may wait to be computed, or to be written, and how large they may be together."""
MOST_QUICK, _QUICK_SECONDS = 128, 250e-6


class Job:
    """Its locks are held until its reading, and its writing, has ended."""

    values: Any = None
    """As they were read."""
    results: Any = None
    """For the sink."""
    line: bytes | None = None
    error: BaseException | None = None
    """What reading or writing raised."""
    size = 0
    """The bytes of its values."""
    draws: int | None = None
    """What its random values follow from."""
    is_taken = is_for_the_sink = False
    _key: str | None = None

    def __init__(self, item: Any, key_of: Callable[[Any], object]) -> None:
        self.item, self._key_of = item, key_of
        self.reading, self.writing = Lock(), Lock()
        self.reading.acquire()

    @property
    def key(self) -> str:
        """It is made only if needed, since an array's text takes long."""
        if self._key is None:
            self._key = str(self._key_of(self.item))
        return self._key


def size_of(values: Any) -> int:
    if type(values) is np.ndarray:
        return values.nbytes
    return sum(getattr(leaf, "nbytes", 0) for leaf in leaves_of(values))


class Room:
    """How many items may wait. Quick ones go in larger groups, since waking a thread takes longer than one does."""

    def __init__(self) -> None:
        self._most, self._finished, self._since = MOST_WAITING, 0, time.monotonic()

    def for_items(self, size: int, threads: int) -> int:
        """Each thread has one, and one more keeps it from idling."""
        if size * self._most <= MOST_BYTES and threads < self._most:
            return self._most
        return max(threads + 1, min(self._most, MOST_BYTES // (size or 1)))

    def note_finished(self, count: int, now: float) -> None:
        self._finished += count
        is_quick = now - self._since < _QUICK_SECONDS * max(self._finished, self._most)
        if self._finished >= self._most or not is_quick:
            self._most, self._finished, self._since = MOST_QUICK if is_quick else MOST_WAITING, 0, now
