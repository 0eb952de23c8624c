"""The threads that run kernels. pool.c shares out the work, and this module lets the threads sleep and wakes them."""

import ctypes
import os
import struct
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from queue import SimpleQueue

from veles_lite.array import Values
from veles_lite.locks import Lock

MOST_THREADS = 1024
# Two such batches fit pool.c's queue.
_LONGEST_BATCH = 2048


class BoundLaunch(bytes):
    """A Launch of pool.c, which keeps alive what it points to."""

    referents: object

    @classmethod
    def of(cls, entry: int, arguments: Values, groups: int, threads: int, owners: object) -> "BoundLaunch":
        """`arguments` are its pointers and then its sizes, as int64. They may be changed while no launch is due."""
        launch = cls(struct.pack("PPii", entry, arguments.ctypes.data, groups, threads))
        launch.referents = arguments, owners
        return launch


class Pool:
    """One for the process, so that all its devices together stay within the cores. Callers hold `lock`.

    Launches are held back until one of them comes round again, so a training step goes over in one call. The caller
    then helps to finish the step before, and returns to Python while the workers begin the new one.
    """

    def __init__(self, library: ctypes.CDLL) -> None:
        self.lock, self._library = Lock(), library
        library.start()
        # These two keep the GIL, so that no worker falls asleep between a push and the waking.
        self._unfinished = ctypes.PYFUNCTYPE(ctypes.c_int)(("unfinished", library))
        self._push = ctypes.PYFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int)(("push", library))
        self._run_alone = ctypes.PYFUNCTYPE(None)(("run_alone", library))
        self._held: dict[BoundLaunch, None] = {}
        self._in_flight: deque[BoundLaunch] = deque()
        self._threads = 1
        self._forget_workers()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(before=self._quiesce, after_in_parent=self.lock.release, after_in_child=self._restart)

    def submit(self, launches: Sequence[BoundLaunch], threads: int) -> None:
        if launches[0] in self._held:
            self.flush()
        self._threads = max(self._threads, threads) if self._held else threads
        self._held.update(dict.fromkeys(launches))

    def flush(self) -> None:
        """Hand the held launches to the workers."""
        while self._held:
            batch = [*self._held][:_LONGEST_BATCH]
            self._help(leave=_LONGEST_BATCH)
            self._hand_over(batch)
            self._help(leave=len(batch))

    def synchronize(self) -> None:
        if self._held or self._in_flight:
            self.flush()
            self._help(leave=0)

    def run_alone(self, packed: bytes, count: int) -> None:
        """Run these launches on the caller's thread, after all that was submitted."""
        if self._held or self._in_flight:
            self.synchronize()
        self._run_alone(packed, count)

    def _hand_over(self, batch: list[BoundLaunch]) -> None:
        packed, count, rest = b"".join(batch), len(batch), dict.fromkeys([*self._held][len(batch) :])
        # Python handles a signal only after a call, so an interrupt can't come between these and lose launches.
        self._in_flight += batch
        self._held = rest
        self._push(packed, count)
        self._wake()
        if self._started < self._threads:
            self._start_workers()

    def _help(self, leave: int) -> None:
        """It returns to Python every so often, where signals are handled."""
        while len(self._in_flight) > leave:
            unfinished = self._library.help(leave)
            for _ in range(len(self._in_flight) - unfinished):
                self._in_flight.popleft()

    def _wake(self) -> None:
        """Two workers, each of which wakes two more. So a short job doesn't pay for waking them all."""
        for thread in sorted(self._asleep)[:2] if self._asleep and self._unfinished() else ():
            if thread < self._threads:
                with suppress(KeyError):  # another thread was quicker
                    self._asleep.pop(thread).put(None)

    def _forget_workers(self) -> None:
        self._asleep: dict[int, SimpleQueue[None]] = {}
        self._started = 1

    def _start_workers(self) -> None:
        with suppress(RuntimeError):  # at a limit on threads, those that there are do all the work
            for thread in range(self._started, self._threads):
                self._started += 1
                threading.Thread(target=self._serve, args=[thread], name=f"veles-lite-{thread}", daemon=True).start()

    def _serve(self, thread: int) -> None:
        alarm: SimpleQueue[None] = SimpleQueue()
        while True:
            ran_dry = self._library.serve(thread)
            self._asleep[thread] = alarm
            if ran_dry:
                self._wake()
            alarm.get()
            self._wake()

    def _quiesce(self) -> None:
        """A child has no workers to finish the pieces that they had begun."""
        self.lock.acquire()
        self._help(leave=0)

    def _restart(self) -> None:
        self._forget_workers()
        self.lock.release()
