"""Reading and hashing on the cores that a start leaves idle."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from threading import Thread
from typing import Any, TypeVar

from veles_lite.devices.cores import usable_cores

_PIECE_BYTES, _MOST_THREADS = 2**22, 7
Result = TypeVar("Result")


def pieces(size: int) -> list[slice]:
    """Of so many bytes. They are the same on any machine, so digests may depend on them."""
    return [slice(start, start + _PIECE_BYTES) for start in range(0, size, _PIECE_BYTES)]


@contextmanager
def meanwhile(jobs: Sequence[Callable[[], Result]]) -> Iterator[list[Result]]:
    """Threads work through the jobs during the block, and the caller joins in after it. The list then has the results.

    No thread outlives the block, so the process may fork afterwards.
    """
    waiting, failures = deque(enumerate(jobs)), list[Exception]()
    results: list[Any] = [None] * len(jobs)

    def work() -> None:
        for place, job in _taken_from(waiting):
            try:
                results[place] = job()
            except Exception as error:
                failures.append(error)
                waiting.clear()

    threads: list[Thread] = []
    try:
        with suppress(RuntimeError):  # the process may start no more threads
            for _ in range(min(len(jobs), max(1, usable_cores() - 1), _MOST_THREADS)):
                (thread := Thread(target=work, name="veles-lite loading")).start()
                threads.append(thread)
        yield results
        work()
    finally:
        waiting.clear()
        for thread in threads:
            thread.join()
    if failures:
        raise failures[0]


def in_parallel(jobs: Sequence[Callable[[], Result]]) -> list[Result]:
    with meanwhile(jobs) as results:
        return results


def _taken_from(queue: deque[Result]) -> Iterator[Result]:
    with suppress(IndexError):
        while True:
            yield queue.popleft()
