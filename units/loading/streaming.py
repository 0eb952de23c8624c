"""Serving a data set that isn't on the device: a thread gathers the next window of samples while one is in use."""

import math
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

from veles_lite.data.split import Split

_WINDOW_BYTES = 32 * 2**20
# Users' code is slow, and the first step waits for a whole window.
_MADE_BATCHES = 8

Place = TypeVar("Place", bound=Hashable)


def window_rows(split: Split, batch_size: int, room: float) -> int:
    """A whole number of batches."""
    sample_bytes = 4 * sum(math.prod(values.shape[1:]) for values in split.columns.values())
    batches = min(int(min(_WINDOW_BYTES, room)) // (sample_bytes * batch_size), split.samples // batch_size)
    return batch_size * max(1, min(batches, _MADE_BATCHES) if split.source else batches)


class Prefetcher(Generic[Place]):
    def __init__(self, gather: Callable[[Place], Split]) -> None:
        self._gather, self._thread = gather, ThreadPoolExecutor(1, "veles-lite-prefetch")
        self._ahead: dict[Place, Future[Split]] = {}

    def take(self, place: Place, following: Place) -> Split:
        """The window at `place`. It starts on the one that is likely to follow."""
        ready = self._ahead.get(place) or self._thread.submit(self._gather, place)
        self._ahead = {following: self._thread.submit(self._gather, following)}
        return ready.result()
