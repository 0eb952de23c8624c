"""Ranks that talk through mpi4py. Importing this module starts MPI."""

import atexit
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np
from mpi4py import MPI
from mpi4py.run import set_abort_status
from mpi4py.util import pkl5
from threadpoolctl import threadpool_limits

from veles_lite.array import Values
from veles_lite.devices.cores import allowed_cores, usable_cores
from veles_lite.devices.device import Device
from veles_lite.errors import DeviceError, VelesError
from veles_lite.selection import open_device
from veles_lite.units.parallel.binding import is_placed_by_default, unbind
from veles_lite.units.parallel.ranks import Item, Ranks

# Most errors hit all ranks. This is for rank 0 to report one, and end the job before the others repeat it.
_HEAD_START_SECONDS = 2


class MPIRanks(Ranks):
    def __init__(self) -> None:
        # A copy keeps a user's own messages apart from ours, and pkl5 lifts the limit of 2 GiB.
        self._world = pkl5.Intracomm(MPI.COMM_WORLD.Dup())
        self._background = MPI.COMM_WORLD.Dup()
        self.rank, self.size = self._world.rank, self._world.size
        self._stopping, self._exchanges, self._neighbours_exchanges = False, 0, np.zeros(1, np.int64)
        self._farewell = self._world.Irecv(self._neighbours_exchanges, (self.rank - 1) % self.size)
        atexit.register(self._leave)
        machine = self._world.Split_type(MPI.COMM_TYPE_SHARED, key=self.rank)
        assert isinstance(machine, MPI.Intracomm)
        if any(self._world.allgather(is_placed_by_default())):
            unbind()
        # The launcher may have bound each rank to cores of its own, or not.
        own = allowed_cores()
        sharing = sum(bool(own & theirs) for theirs in machine.allgather(own))
        self._local_rank, self._cores = machine.rank, usable_cores(sharing, machine.size)
        threadpool_limits(self._cores)
        for name in ("POCL_MAX_PTHREAD_COUNT", "POCL_CPU_MAX_CU_COUNT"):  # before and since PoCL 4
            os.environ.setdefault(name, str(self._cores))

    def open_device(self, spec: str, *, replay: bool = True, threads: int | None = None, tune: bool = True) -> Device:
        threads = self._cores if threads is None else threads
        device = open_device(spec, replay=replay, local_rank=self._local_rank, threads=threads, tune=tune)
        kinds = self.gathered(f"{device.backend} on a {device.kind}")
        for rank, kind in enumerate(kinds):
            if kind != kinds[0]:
                raise DeviceError(
                    f"Rank 0 has found {kinds[0]}, but rank {rank} {kind}. Name a device that all ranks have."
                )
        return device

    def gathered(self, value: Item) -> list[Item]:
        self._wait(self._world.Ibarrier(), _doze)
        return self._world.allgather(value)

    def from_leader(self, make: Callable[[], Item]) -> Item:
        made = make() if self.leads else None
        self._wait(self._world.Ibarrier(), _doze)
        value: Item = self._world.bcast(made)
        return value

    def largest(self, numbers: Sequence[int]) -> list[int]:
        values = np.array(numbers, np.int64)
        self._wait(self._world.Iallreduce(MPI.IN_PLACE, values, MPI.MAX), _give_way)
        return list(map(int, values))

    def start_sum(self, values: Values, *, in_background: bool = False) -> Callable[[], None]:
        world = self._background if in_background else self._world
        return partial(self._wait, world.Iallreduce(MPI.IN_PLACE, values, MPI.SUM), _give_way)

    @contextmanager
    def together(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if not self._stopping:
                self._abort_at_exit()
                if not self.leads:
                    error.add_note(f"This happened on rank {self.rank}, on {MPI.Get_processor_name()}.")
                    time.sleep(_HEAD_START_SECONDS)
                if isinstance(error, SystemExit):
                    print(f"Rank {self.rank} has exited before the others.", file=sys.stderr)
            raise

    def stop_together(self) -> None:
        self._wait(self._world.Ibarrier(), _doze)
        self._stopping = True

    def _wait(self, request: MPI.Request, pause: Callable[[], None]) -> None:
        """MPI's own wait would keep the core from other ranks, and go on for ever if one of them has left."""
        while not request.Test():
            if self._farewell.Test() and self._neighbours_exchanges[0] <= self._exchanges:
                self._abort_at_exit()
                raise VelesError(f"Rank {(self.rank - 1) % self.size} has ended, while the others still need it.")
            pause()
        self._exchanges += 1

    def _abort_at_exit(self) -> None:
        set_abort_status(1)
        atexit.unregister(self._leave)

    def _leave(self) -> None:
        """Tell the next rank how far this one has come. If that one is waiting for more, it ends the job."""
        if not MPI.Is_finalized():
            count = np.array([self._exchanges], np.int64)
            requests = [self._farewell, self._world.Isend(count, (self.rank + 1) % self.size)]
            while not MPI.Request.Testall(requests):
                _doze()


def _doze() -> None:
    time.sleep(1e-4)


def _give_way() -> None:
    """A sum moves on only while MPI is being called, so it can't sleep."""
    os.sched_yield() if hasattr(os, "sched_yield") else time.sleep(0)
