"""Running a program on the cpu device from numpy values to numpy values, with no work for each of its weights."""

from __future__ import annotations

import sys
from collections.abc import Collection, Sequence
from typing import Any, TypeGuard

import numpy as np

from veles_lite.array import Array, Values
from veles_lite.devices.cpu.calls import Plan, Port, native_calls
from veles_lite.devices.cpu.device import CPUDevice
from veles_lite.devices.cpu.routine import LEAST_SHARED_BYTES, Routine, Step
from veles_lite.kernels.program import Program

_CHANGES = Array.changes
_HAS_A_GIL = getattr(sys, "_is_gil_enabled", lambda: True)()


def can_run_directly(steps: Sequence[object]) -> TypeGuard[Sequence[Program]]:
    """Whether they are one program on the cpu device."""
    only = steps[0] if len(steps) == 1 else None
    return isinstance(only, Program) and isinstance(only.device, CPUDevice) and bool(only.launches)


def state_of(program: Program, results: Collection[Array]) -> list[Array]:
    """What else the program writes that others can see."""
    return [array for array in program.outputs if not (array in results or program.is_private(array))]


class DirectRun:
    """Runs a bound program by devices/cpu/calls.c, and waits for it. Callers take turns.

    The launches read the arguments where they lie, and write into the memory that the caller gets. Only the `kept`
    arguments and results also reach their own arrays. Those and the program's private arrays learn of a run by
    `publish`. With `published`, all arguments and results are kept, and learn of each run.
    """

    def __init__(
        self,
        program: Program,
        arguments: Sequence[Array],
        results: Sequence[Array],
        kept: Collection[Array] = (),
        *,
        published: bool = False,
    ) -> None:
        assert isinstance(program.device, CPUDevice)
        self._program, self._device, self._pool = program, program.device, program.device.pool
        self._arguments, self._results = arguments, results
        self._inputs = [array for array in program.inputs if array not in arguments]
        self._state = state_of(program, results)
        moved = sum(array.device_bytes for launch in program.launches for array in launch.arrays if array)
        self._is_brief = moved < LEAST_SHARED_BYTES
        self._kept = {*arguments, *results} if published else {*kept}
        self._copied = self._kept & {*results}
        if self._is_brief:
            self._copied |= self._kept
        elif self._state:  # an interrupted run goes on while the caller changes the arguments
            self._copied |= {*arguments}
        if published:
            self._state += [*arguments, *results]
        self._copied_meanwhile = [place for place, own in enumerate(arguments) if own in self._kept - self._copied]
        self._only_here, self.seen_changes = (self._device,), -1
        self.native = native_calls(self._pool)
        is_pure = not (self._kept or self._state) and all(array.is_constant for array in self._inputs)
        self._is_self_contained = self._is_brief and is_pure and _HAS_A_GIL
        self._bind()
        if self._is_self_contained:
            self._update()
            self._device.synchronize()  # its constants may be being packed

    def run(self, values: Sequence[Any]) -> tuple[Values, ...]:
        """`values` have the shapes of the arguments, and fit their types. The results are the caller's own."""
        if not self._is_self_contained and self.seen_changes != _CHANGES[0]:
            self._update()
        assert len(values) == len(self._arguments)
        return self.native.run(self, self.plan, (*values,))

    def publish(self) -> None:
        """Before other programs read what the last run has left."""
        with self._pool.lock:
            self._mark({*self._arguments, *self._program.outputs}.difference(self._state))

    def run_shared(self, plan: Plan, values: Sequence[Any], results: Sequence[Values]) -> None:
        """calls.c has pointed the launches at these, and holds the pool's lock."""
        routine: Routine = plan.routine
        routine.borrowed[:] = values, results
        try:
            routine.start()
            for place in self._copied_meanwhile:
                plan.arguments[place].own[...] = values[place]
            routine.finish()
        finally:  # an interrupted run goes on in the workers
            self._mark(self._state)
        routine.borrowed.clear()

    def mark_state(self) -> None:
        self._mark(self._state)

    def _mark(self, arrays: Collection[Array]) -> None:
        """Tell these arrays that their buffers have new values."""
        if arrays:
            Array.all_written_on(arrays, self._only_here)
            self.seen_changes += 1

    def _update(self) -> None:
        """Without the device's lock, since a weight may have to come from another device, under that one's."""
        now = _CHANGES[0]
        self._program.update(self._inputs, self._run_alone if self._is_brief else self._device.submit)
        if self._program.bound is not self._bound:
            self._bind()
        self.seen_changes = now

    def _bind(self) -> None:
        program, device = self._program, self._device
        used = (array for launch in program.launches for array in launch.arrays if array)
        slots = {array: slot for slot, array in enumerate(dict.fromkeys([*self._arguments, *self._results, *used]))}
        scratch, steps = len(slots), []
        for launch, kernel in program.launches_with_kernels():
            own = [None if array is None else slots[array] for array in launch.arrays]
            groups = launch.grid_on(program.target).groups
            steps.append(Step(kernel, [*own, scratch] if launch.scratch else own, [*launch.sizes.values()], groups))
        routine = Routine(device, steps)
        scratch_bytes = max(launch.scratch_bytes for launch in program.launches)
        routine.point(scratch, (device.allocate if self._is_self_contained else device.scratch)(scratch_bytes))
        for array, slot in slots.items():
            routine.point(slot, array.reserve(device))

        def port(array: Array) -> Port:
            own = np.ndarray(array.shape, array.device_dtype, array.reserve(device))
            return Port.of(own, routine.cells_of(slots[array]), is_copied=array in self._copied)

        self.plan = Plan(
            arguments=tuple(map(port, self._arguments)),
            results=tuple(map(port, self._results)),
            launches=routine.packed,
            is_brief=self._is_brief,
            is_self_contained=self._is_self_contained,
            needs_python=bool(self._copied_meanwhile),
            has_state=bool(self._state),
            pool=self._pool,
            acquire=self._pool.lock.acquire,
            release=self._pool.lock.release,
            routine=routine,
        )
        self._bound = program.bound

    def _run_alone(self, launches: tuple[Any, ...]) -> None:
        self._pool.run_alone(b"".join(launches), len(launches))
