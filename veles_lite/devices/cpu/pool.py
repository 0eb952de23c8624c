"""The threads that run kernels. pool.c shares out the work, and this module lets the threads sleep and wakes them."""

import ctypes
import functools
import itertools
import os
import struct
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import SimpleQueue
from time import perf_counter

from veles_lite.array import Values
from veles_lite.devices.cpu.instructions import Instructions
from veles_lite.devices.cpu.sharing import FEWEST_STEPS, Sharing
from veles_lite.locks import Lock

MOST_THREADS = 1024
# Two such batches fit pool.c's queue.
_LONGEST_BATCH = 2048


class BoundLaunch(bytes):
    """A Launch of pool.c, which keeps alive what it points to."""

    referents: tuple[Values, object]
    time: ctypes.c_int64
    """The nanoseconds that it last took. Set it to 0 if new sizes may make it take much longer."""

    @functools.cached_property
    def sharings(self) -> dict[bytes, Sharing]:
        """Of the repeated steps that end with this launch."""
        return {}

    def argument_address(self, place: int) -> int:
        return self.referents[0].ctypes.data + 8 * place

    @classmethod
    def of(cls, entry: int, arguments: Values, groups: int, threads: int, owners: object) -> "BoundLaunch":
        """`arguments` are its pointers and then its sizes, as int64. They may be changed while no launch is due."""
        time = ctypes.c_int64()
        launch = cls(struct.pack("PPiiP", entry, arguments.ctypes.data, groups, threads, ctypes.addressof(time)))
        launch.referents, launch.time = (arguments, owners), time
        return launch


_Held = dict[BoundLaunch, Sequence[BoundLaunch]]
"""What each call has submitted, by its first launch."""


class Pool:
    """One for the process, so that all its devices together stay within the cores. Callers hold `lock`.

    Launches are held back until one of them comes round again, so a training step goes over in one call. The caller
    then helps to finish the step before, and returns to Python while the workers begin the new one. A few brief
    launches it runs by itself. calls.c reads `_held`, `_in_flight`, `_started` and `_asleep`.
    """

    def __init__(self, library: ctypes.CDLL) -> None:
        self.lock, self.library = Lock(), library
        library.start()
        # These two keep the GIL, so that no worker falls asleep between a push and the waking.
        self._unfinished = ctypes.PYFUNCTYPE(ctypes.c_int)(("unfinished", library))
        self._push = ctypes.PYFUNCTYPE(None)(("push", library))
        self._run_alone = ctypes.PYFUNCTYPE(None)(("run_alone", library))
        self._suit_one_thread = ctypes.PYFUNCTYPE(ctypes.c_int)(("suit_one_thread", library))
        self._run_if_brief = ctypes.PYFUNCTYPE(ctypes.c_int)(("run_if_brief", library))
        self.pieces_entry = ctypes.addressof(ctypes.c_char.in_dll(library, "run_pieces"))
        self._held: _Held = {}
        self._in_flight: deque[tuple[int, Sequence[BoundLaunch]]] = deque()
        """Each batch, after the number of launches that were pushed up to its end."""
        self._threads, self._pushed = 1, 0
        self._forget_workers()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(before=self._quiesce, after_in_parent=self.lock.release, after_in_child=self._restart)

    def submit(self, launches: Sequence[BoundLaunch], threads: int) -> None:
        if launches[0] in self._held:
            self.flush()
        self._threads = max(self._threads, threads) if self._held else threads
        self._held[launches[0]] = launches

    def submit_repeatedly(self, launches: Sequence[BoundLaunch], times: int, threads: int) -> None:
        """Returns while the last of those times may still be running."""
        if len(launches) > _LONGEST_BATCH:
            for _ in range(times):
                self.submit(launches, threads)
            return
        self.synchronize()
        packed, self._threads = b"".join(launches), threads
        if self._suit_one_thread(packed, len(launches), times):
            self.library.run_alone(packed, len(launches), times)
            return
        if packed not in (sharings := launches[-1].sharings):
            sharings[packed] = Sharing(1e-9 * sum(launch.time.value for launch in launches))
        while times:
            (alone, part), start = sharings[packed].next_part(times), perf_counter()
            times -= part
            if alone:
                self.library.run_alone(packed, len(launches), part)
            else:
                most = _LONGEST_BATCH // len(launches)
                for done in range(0, part, most):
                    self._hand_over(launches, min(most, part - done), {})
                # The last of a few long steps is left to the workers, while Python prepares the next.
                self._help(leave=0 if times or part >= FEWEST_STEPS else len(launches))
            sharings[packed].note(alone, part, perf_counter() - start)

    def flush(self) -> None:
        """Hand the held launches to the workers."""
        while self._held:
            held = [*itertools.chain(*self._held.values())]
            batch, rest = held[:_LONGEST_BATCH], held[_LONGEST_BATCH:]
            self._hand_over(batch, 1, {rest[0]: rest} if rest else {})
            self._help(leave=len(batch))

    def synchronize(self) -> None:
        if self._held or self._in_flight:
            self.flush()
            self._help(leave=0)

    def run_alone(self, packed: bytes, count: int) -> None:
        """Run these launches on the caller's thread, after all that was submitted."""
        if self._held or self._in_flight:
            self.synchronize()
        self._run_alone(packed, count, 1)

    def is_busy(self) -> bool:
        return bool(self._held or self._in_flight)

    def brief_runner(self, launches: Sequence[BoundLaunch]) -> Callable[[], int]:
        """For a pool that isn't busy: runs these on the caller's thread if they last were brief, and tells whether."""
        return functools.partial(self._run_if_brief, b"".join(launches), len(launches))

    def run_in_team(self, packed: bytes, count: int, team: bytes, threads: int) -> None:
        """As `run_alone`, on an OpenMP runtime's threads, and not to be interrupted. `team` is a Team of pool.c."""
        if self._held or self._in_flight:
            self.synchronize()
        self.library.run_in_team(packed, count, team, threads)

    def run_script(self, script: Instructions, threads: int) -> int | None:
        """After all that was submitted, and to its end. Gives the limit on turns that stopped it, if one did."""
        self.synchronize()
        self._threads, script.next.value = threads, 0
        try:
            while not self.library.run_script(script.address, ctypes.byref(script.next), threads):
                self._wake()
                if self._started < threads and self._unfinished():
                    self._start_workers()
        except BaseException:
            self._in_flight += [(self._pushed, script.launches)]  # one of them may be in the queue
            raise
        return script.exceeded

    def _hand_over(self, batch: Sequence[BoundLaunch], times: int, still_held: _Held) -> None:
        packed, count = b"".join(batch), len(batch)
        if self._in_flight:
            self._help(leave=_LONGEST_BATCH)
        # Python handles a signal only after a call, so an interrupt can't come between these and lose launches.
        if self._suit_one_thread(packed, count, times):
            self._held = still_held
            self.library.run_alone(packed, count, times)
            return
        self._pushed += count * times
        self._in_flight += [(self._pushed, batch)]
        self._held = still_held
        self._push(packed, count, times)
        self._wake()
        if self._started < self._threads:
            self._start_workers()

    def _help(self, leave: int) -> None:
        """It returns to Python every so often, where signals are handled."""
        while self._in_flight:
            unfinished = self.library.help(leave)
            while self._in_flight and self._in_flight[0][0] <= self._pushed - unfinished:
                self._in_flight.popleft()
            if unfinished <= leave:
                return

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
            ran_dry = self.library.serve(thread)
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
