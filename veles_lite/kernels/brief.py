"""Running a program of a few microseconds on the cpu device, on the caller's thread and past the queue."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from veles_lite.array import Array, Values
from veles_lite.devices.cpu.device import CPUDevice

_MOST_COPIED_BYTES = 2**14
_LONGEST_NANOSECONDS = 4000


class BriefRun:
    """Bound launches, with views of their arrays' buffers.

    Small outputs that the host has read since the last run are copied out at once, which costs less than a download.
    """

    def __init__(
        self, device: CPUDevice, bound: Sequence[Any], inputs: Sequence[Array], outputs: Sequence[Array]
    ) -> None:
        self._device, self._here, self._pool, self._launches = device, (device,), device.pool, bound
        self._run_if_brief = device.pool.brief_runner(bound)
        self._inputs, self._outputs = [(array, self._view(array)) for array in inputs], outputs
        read = (array for array in outputs if array.on_host and array.device_bytes <= _MOST_COPIED_BYTES)
        self._read = [(array, self._view(array)) for array in read if array.dtype == array.device_dtype]

    def run(self) -> bool:
        """Whether it has run. It hasn't if other work is under way, or if the launches last took too long."""
        device, here, pool = self._device, self._here, self._pool
        with pool.lock:
            if pool.is_busy():
                return False
            for array, view in self._inputs:
                if device not in array.fresh_on:
                    if not array.on_host:  # another device would have to be asked, under its own lock
                        return False
                    view[...] = array.peek()
                    array.fresh_on += here
            try:
                if not self._run_if_brief():
                    return False
            except BaseException:  # an interrupt comes only once the launches have run
                Array.all_written_on(self._outputs, here)
                raise
            Array.all_written_on(self._outputs, here)
            for array, view in self._read:
                array.hold(view.copy())
                array.fresh_on = here
        return True

    def empty_the_queue(self) -> None:
        """While nobody reads a result, each run finds the last one still queued, and so is queued itself."""
        if sum(launch.time.value for launch in self._launches) < _LONGEST_NANOSECONDS:
            self._device.synchronize()

    def _view(self, array: Array) -> Values:
        return np.ndarray(array.shape, array.device_dtype, array.reserve(self._device))
