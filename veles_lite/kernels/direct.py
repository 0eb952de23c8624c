"""Running a program on the cpu device from numpy values to numpy values, with no work for each of its weights."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Sequence
from typing import Any, TypeGuard

import numpy as np

from veles_lite.array import Array, Values
from veles_lite.devices.cpu.device import CPUDevice
from veles_lite.devices.cpu.routine import LEAST_SHARED_BYTES, Routine, Step
from veles_lite.kernels.program import Program

LEAST_UNCOPIED_BYTES = 2**17
"""Copying less takes no longer than pointing the launches to it."""
# In `y = f(x)`, the last result is still held while the next one is computed.
_MOST_SPARES = 2
_CHANGES = Array.changes


def can_run_directly(steps: Sequence[object]) -> TypeGuard[Sequence[Program]]:
    """Whether they are one program on the cpu device."""
    only = steps[0] if len(steps) == 1 else None
    return isinstance(only, Program) and isinstance(only.device, CPUDevice) and bool(only.launches)


def is_large(array: Array) -> bool:
    return array.device_bytes >= LEAST_UNCOPIED_BYTES


class DirectRun:
    """Runs a bound program, and waits for it. Values are copied straight into its buffers, and out of them.

    The program's private arrays learn of a run only by `publish`. So do those of its `arguments` and `results`, unless
    they are `published`. Callers take turns.
    """

    def __init__(
        self, program: Program, arguments: Sequence[Array], results: Sequence[Array], *, published: bool = False
    ) -> None:
        assert isinstance(program.device, CPUDevice)
        self._program, self._device, self._pool = program, program.device, program.device.pool
        self._arguments, self._results = arguments, results
        self._inputs = [array for array in program.inputs if array not in arguments]
        self.state = [array for array in program.outputs if not (array in results or program.is_private(array))]
        """The arrays that learn of each run."""
        if published:
            self.state += [*arguments, *results]
        moved = sum(array.device_bytes for launch in program.launches for array in launch.arrays if array)
        self._is_brief = moved < LEAST_SHARED_BYTES
        self._only_here, self._seen_changes = (self._device,), -1
        self._bind()

    def run(self, values: Sequence[Any]) -> list[Values]:
        """`values` have the shapes of the arguments, and fit their types. The results are the caller's own."""
        pool = self._pool
        if self._seen_changes != _CHANGES[0]:
            self._update()
        with pool.lock:
            pool.synchronize()
            for place, view in self._numbered_views:
                view[...] = values[place]
            try:
                if self._is_brief:
                    pool.run_alone(self._packed, self._count)
                else:
                    self._device.submit(self._bound)
                    pool.synchronize()
            finally:  # an interrupted run goes on in the workers
                if self.state:
                    self._mark(self.state)
            return [view.copy() for view in self._result_views]

    def publish(self) -> None:
        """Before other programs read what the last run has left."""
        with self._pool.lock:
            self._mark({*self._arguments, *self._program.outputs}.difference(self.state))

    def _mark(self, arrays: Collection[Array]) -> None:
        """Tell these arrays that their buffers have new values."""
        for array in arrays:
            array.written_on(self._only_here)
        self._seen_changes += len(arrays)

    def _update(self) -> None:
        """Without the device's lock, since a weight may have to come from another device, under that one's."""
        now = _CHANGES[0]
        self._program.update(self._inputs, self._run_alone if self._is_brief else self._device.submit)
        if self._program.bound is not self._bound:
            self._bind()
        self._seen_changes = now

    def _bind(self) -> None:
        bound: Any = self._program.bound
        self._argument_views = [self._view(array) for array in self._arguments]
        self._numbered_views = [*enumerate(self._argument_views)]
        self._result_views = [self._view(array) for array in self._results]
        self._packed, self._count, self._bound = b"".join(bound), len(bound), bound

    def _view(self, array: Array) -> Values:
        return np.ndarray(array.shape, array.device_dtype, array.reserve(self._device))

    def _run_alone(self, launches: tuple[Any, ...]) -> None:
        self._pool.run_alone(b"".join(launches), len(launches))


class InPlaceRun(DirectRun):
    """Its launches read the arguments where they lie, and write into the memory that the caller gets.

    The `kept` arrays are needed after the run, so their values are still copied. So are the arguments of a program that
    writes state, since an interrupted run goes on while the caller changes them.
    """

    def __init__(
        self, program: Program, arguments: Sequence[Array], results: Sequence[Array], kept: Collection[Array]
    ) -> None:
        self._kept, self._memories = kept, [_ResultMemory(array) for array in results]
        super().__init__(program, arguments, results)

    def run(self, values: Sequence[Any]) -> list[Values]:
        if self._seen_changes != _CHANGES[0]:
            self._update()
        with self._pool.lock:
            self._pool.synchronize()
            routine, slots, in_place = self._routine, self._slots, self._in_place
            arguments = [*zip(self._arguments, self._argument_views, values, strict=True)]
            for array, view, given in arguments:
                if array in in_place:
                    routine.point(slots[array], np.require(given, array.dtype, ["CONTIGUOUS", "ALIGNED"]))
                else:
                    view[...] = given
            results = [memory.take(self._device) for memory in self._memories]
            for array, result in zip(self._results, results, strict=True):
                if array in in_place:
                    routine.point(slots[array], result)
            try:
                routine.start()
                for array, view, given in arguments:
                    if array in in_place and array in self._kept:  # while the workers begin
                        view[...] = given
                routine.finish()
            finally:
                self._mark(self.state)
            for array, view, result in zip(self._results, self._result_views, results, strict=True):
                if array not in in_place:
                    result[...] = view
            for array in in_place:
                routine.point(slots[array], array.reserve(self._device))  # lets go of the caller's memory
            return results

    def _bind(self) -> None:
        ends = *self._arguments, *self._results
        results = [array for array in self._results if array not in self._kept]
        self._in_place = {*filter(is_large, results if self.state else [*self._arguments, *results])}
        launches = self._program.launches
        arrays = dict.fromkeys([*ends, *(array for launch in launches for array in launch.arrays if array)])
        self._slots, scratch = {array: slot for slot, array in enumerate(arrays)}, len(arrays)
        steps = []
        for launch, kernel in self._program.launches_with_kernels():
            slots = [None if array is None else self._slots[array] for array in launch.arrays]
            groups = launch.grid_on(self._program.target).groups
            steps.append(Step(kernel, [*slots, scratch] if launch.scratch else slots, [*launch.sizes.values()], groups))
        self._routine = Routine(self._device, steps)
        self._routine.point(scratch, self._device.scratch(max(launch.scratch_bytes for launch in launches)))
        for array, slot in self._slots.items():
            self._routine.point(slot, array.reserve(self._device))
        super()._bind()


class _ResultMemory:
    """Memory for one result of each run. That of a dropped result serves again, since fresh pages are slow to get."""

    def __init__(self, array: Array) -> None:
        self._shape, self._dtype, self._size = array.shape, array.dtype, array.device_bytes
        self._lent: list[tuple[Values, weakref.ref[Values]]] = []

    def take(self, device: CPUDevice) -> Values:
        if self._size < LEAST_UNCOPIED_BYTES:
            return np.empty(self._shape, self._dtype)
        spare = next((memory for memory, lease in self._lent if lease() is None), None)
        memory = device.allocate(self._size) if spare is None else spare
        # Its base is a memoryview and no array, so numpy makes all views of it refer to it.
        lease = np.frombuffer(memory.data, self._dtype)
        others = [entry for entry in self._lent if entry[0] is not memory]
        self._lent = [(memory, weakref.ref(lease)), *others][:_MOST_SPARES]
        return lease.reshape(self._shape)
