"""Ranks that talk through mpi4py. Importing this module starts MPI."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
from mpi4py import MPI
from mpi4py.run import set_abort_status
from threadpoolctl import threadpool_limits

from veles_lite.array import Values
from veles_lite.devices.device import Device, KernelDevice
from veles_lite.errors import DeviceError
from veles_lite.selection import open_device
from veles_lite.units.parallel.ranks import Ranks, Value

_SPINNING_SECONDS = 1e-3
# Most errors hit all ranks. This is for rank 0 to report one, and end the job before the others repeat it.
_HEAD_START_SECONDS = 2


class MPIRanks(Ranks):
    def __init__(self) -> None:
        self._world = MPI.COMM_WORLD.Dup()  # a user's own messages can't mix with ours
        self.rank, self.size = self._world.rank, self._world.size
        self._stopping = False
        machine = self._world.Split_type(MPI.COMM_TYPE_SHARED, key=self.rank)
        assert isinstance(machine, MPI.Intracomm)
        # The launcher may have bound each rank to cores of its own, or not.
        own = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))
        sharing = sum(bool(own & theirs) for theirs in machine.allgather(own))
        self._local_rank, self._cores = machine.rank, max(1, len(own) // sharing)
        threadpool_limits(self._cores)
        for name in ("POCL_MAX_PTHREAD_COUNT", "POCL_CPU_MAX_CU_COUNT"):  # before and since PoCL 4
            os.environ.setdefault(name, str(self._cores))

    def open_device(self, spec: str, *, replay: bool = True) -> Device:
        device = open_device(spec, replay=replay, local_rank=self._local_rank)
        if isinstance(device, KernelDevice) and device.kind == "CPU":
            device.target = replace(device.target, cores=min(device.target.cores, self._cores))
        kinds = self.gathered(f"{device.backend} on a {device.kind}")
        for rank, kind in enumerate(kinds):
            if kind != kinds[0]:
                raise DeviceError(
                    f"Rank 0 has found {kinds[0]}, but rank {rank} {kind}. Name a device that all ranks have."
                )
        return device

    def gathered(self, value: Value) -> list[Value]:
        _wait(self._world.Ibarrier())
        return self._world.allgather(value)

    def from_leader(self, make: Callable[[], Value]) -> Value:
        made = make() if self.leads else None
        _wait(self._world.Ibarrier())
        value: Value = self._world.bcast(made)
        return value

    def largest(self, numbers: Sequence[int]) -> list[int]:
        values = np.array(numbers, np.int64)
        _wait(self._world.Iallreduce(MPI.IN_PLACE, values, MPI.MAX))
        return list(map(int, values))

    def start_sum(self, values: Values) -> Callable[[], None]:
        return partial(_wait, self._world.Iallreduce(MPI.IN_PLACE, values, MPI.SUM))

    @contextmanager
    def together(self) -> Iterator[None]:
        self._stopping = False
        try:
            yield
        except BaseException as error:
            if not self._stopping:
                self._stopping = True
                set_abort_status(1)  # at exit, MPI then aborts the job instead of waiting for it
                if not self.leads:
                    error.add_note(f"This happened on rank {self.rank}, on {MPI.Get_processor_name()}.")
                    time.sleep(_HEAD_START_SECONDS)
            raise
        set_abort_status(0)  # an earlier error may have been dealt with

    def stop_together(self) -> None:
        _wait(self._world.Ibarrier())
        self._stopping = True


def _wait(request: MPI.Request) -> None:
    """MPI's own wait would keep the core from the rank that it waits for, and signals from Python."""
    patience = time.perf_counter() + _SPINNING_SECONDS
    while not request.Test():
        if time.perf_counter() > patience:
            time.sleep(1e-5)
