"""A nest of loops and branches on the cpu device, as instructions for devices/cpu/script.c.

Nothing is copied between turns: the launches' pointers move along the stacks.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from veles_lite import limits
from veles_lite.array import Array
from veles_lite.devices.cpu.device import CPUDevice
from veles_lite.devices.cpu.instructions import Instructions
from veles_lite.devices.cpu.pool import BoundLaunch
from veles_lite.devices.device import KernelDevice
from veles_lite.kernels.control import Branch, Compound, Loop, Step, all_steps
from veles_lite.kernels.program import Program


class Script(Compound):
    """The caller waits for it, so that an endless loop can be interrupted."""

    def __init__(self, device: KernelDevice, whole: Loop | Branch) -> None:
        assert isinstance(device, CPUDevice)
        self.whole, self._device = whole, device
        self._instructions: Instructions | None = None
        self._owners: list[object] = []
        """The bound launches and the buffers that the instructions point to."""

    @property
    def parts(self) -> Sequence[Step]:
        return [self.whole]

    def run(self) -> None:
        device = self._device
        if self._instructions is None:
            self._find_the_arrays()
        for program, inputs in self._inputs.items():
            program.update(inputs, device.submit)
        for array in self._read_here:
            array.send(device)
        if self._instructions is None or self._checked_at != Array.reshapings[0]:
            self._follow_the_buffers()
        assert self._instructions is not None
        with device.lock:
            try:
                exceeded = device.pool.run_script(self._instructions, device.target.cores)
            finally:
                Array.all_written_on(self._written, (device,))
        if exceeded is not None:
            raise limits.too_many_turns(exceeded)

    def _find_the_arrays(self) -> None:
        steps = [*all_steps([self.whole])]
        programs = [step for step in steps if isinstance(step, Program)]
        cursors = [cursor for step in steps if isinstance(step, Loop) for cursor in step.cursors]
        for program in programs:
            if program.bound is None:
                program.bind()
        rows = {cursor.row for cursor in cursors}
        written = {array for program in programs for array in program.outputs}
        self._written = (written | {cursor.stack for cursor in cursors if cursor.is_written}) - rows
        self._inputs = {own: [array for array in own.inputs if array not in rows] for own in programs}
        self._used = {array for step in steps if isinstance(step, Compound) for array in step.own_arrays} - rows
        self._read_here = self._used - self._written

    def _follow_the_buffers(self) -> None:
        self._checked_at = Array.reshapings[0]
        owners = [*(own.bound for own in self._inputs), *(array.reserve(self._device) for array in self._used)]
        if self._instructions is None or any(new is not old for new, old in zip(owners, self._owners, strict=True)):
            self._owners, self._instructions = owners, _Assembler(self._device).assembled(self.whole)


class _Assembler:
    def __init__(self, device: CPUDevice) -> None:
        self._device, self._code = device, Instructions()
        self._pointers: dict[Array, int] = {}
        """For each array, the address of the cell that points to it."""

    def assembled(self, whole: Step) -> Instructions:
        self._add([whole])
        self._code.finish()
        return self._code

    def _add(self, steps: Iterable[Step]) -> None:
        for step in steps:
            if isinstance(step, Program):
                for launch in _bound_launches(step):
                    self._code.launch(launch)
            elif isinstance(step, Script):
                self._add([step.whole])
            elif isinstance(step, Branch):
                self._branch(step)
            else:
                assert isinstance(step, Loop)
                self._loop(step)

    def _branch(self, branch: Branch) -> None:
        code = self._code
        to_the_second = code.jump_unless(self._pointer(branch.flag))
        self._add(branch.if_true)
        to_the_end = code.jump()
        code.land(to_the_second)
        self._add(branch.if_false)
        code.land(to_the_end)

    def _loop(self, loop: Loop) -> None:
        code, turn = self._code, self._code.cell(0)
        self._pointers |= {cursor.row: code.cell(0) for cursor in loop.cursors}
        code.count(turn, restart=True)
        self._move(loop, turn)
        self._add(loop.start)
        top = code.place
        if loop.flag is None:
            assert loop.turns is not None
            leave = code.jump_at(turn, loop.turns)
        else:
            leave = code.jump_unless(self._pointer(loop.flag))
            if loop.turns is not None:
                code.fail_at(turn, loop.turns)
        self._add(loop.body)
        code.count(turn)
        self._move(loop, turn)
        code.land(code.jump(), top)
        code.land(leave)
        self._add(loop.end)

    def _move(self, loop: Loop, turn: int) -> None:
        """Point all arguments that are the loop's rows at those of this turn."""
        arguments: dict[Array | None, list[int]] = {}
        for program in (step for step in all_steps(loop.parts) if isinstance(step, Program)):
            for launch, bound in zip(program.launches, _bound_launches(program), strict=True):
                for place, array in enumerate(launch.arrays):
                    arguments.setdefault(array, []).append(bound.argument_address(place))
        for row, stack, start, stride, _, ahead, wraps in loop.cursors:
            size = row.device_dtype.itemsize
            for cell in (self._pointers[row], *arguments.get(row, ())):
                self._code.move(cell, self._pointer(stack), size * start, size * stride, turn, ahead, wraps=wraps)

    def _pointer(self, array: Array) -> int:
        if array not in self._pointers:
            self._pointers[array] = self._code.cell(array.reserve(self._device).ctypes.data)
        return self._pointers[array]


def _bound_launches(program: Program) -> list[BoundLaunch]:
    return [launch for launch in program.bound or () if isinstance(launch, BoundLaunch)]
