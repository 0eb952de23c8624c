"""One launch as plain data, which another process can run, and running it between guard bands."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from veles_lite.array import Shape, Values
from veles_lite.devices.device import Buffer, Kernel, KernelDevice
from veles_lite.errors import MismatchError, shape_text
from veles_lite.kernels.launch import Grid
from veles_lite.sanitizer.bands import UNWRITTEN, BandedBuffer, marker, stray_write
from veles_lite.sanitizer.locations import location

Role = Literal["reads", "updates", "writes"]


@dataclass(eq=False)
class Argument:
    name: str
    shape: Shape
    dtype: np.dtype[Any]
    role: Role
    is_private: bool
    """Whether only kernels see it, so that parts of it may hold anything."""
    contents: Values
    """Its bytes before the launch."""

    def differences(self, first: Values, second: Values | int) -> Values:
        """Which elements differ between two versions of its bytes."""
        different: Values = (first != second).reshape(*self.shape, self.dtype.itemsize).any(axis=-1)
        return different

    def __str__(self) -> str:
        return f"{self.name} ({shape_text(self.shape)})"


Outputs = dict[Argument, Values]
"""The bytes of the arguments that a launch updates or writes."""


@dataclass
class Job:
    source: str
    name: str
    file: str
    grid: Grid
    sizes: Sequence[int]
    parameters: Sequence[Argument | None]
    """An array that the kernel gets twice is one Argument."""

    @property
    def arguments(self) -> list[Argument]:
        return [*dict.fromkeys(filter(None, self.parameters))]

    @property
    def title(self) -> str:
        return f"kernel {self.name!r} in {self.file}"

    def failure(self, deed: str) -> MismatchError:
        return MismatchError(f"{self.title} {deed}")


class Runner:
    """Runs a job again and again from the same contents. A write that the kernel may not make raises."""

    def __init__(self, device: KernelDevice, job: Job) -> None:
        self.device, self.job = device, job
        self.buffers = {argument: self._allocate(argument) for argument in job.arguments}

    def run(
        self,
        kernel: Kernel,
        bands: Mapping[Argument, int] = {},
        unwritten: Mapping[Argument, int] = {},
        extra: Sequence[Buffer] = (),
    ) -> Outputs:
        """`bands` and `unwritten` give other bytes than usual, to go around an argument and into a written one."""
        for number, (argument, banded) in enumerate(self.buffers.items()):
            pattern = np.full(8, bands[argument], np.uint8) if argument in bands else marker(argument.dtype, number)
            banded.fill(unwritten.get(argument, UNWRITTEN) if argument.role == "writes" else argument.contents, pattern)
        buffers = [None if argument is None else self.buffers[argument].buffer for argument in self.job.parameters]
        grid = self.job.grid
        self._launch(self.device.bind(kernel, [*buffers, *extra], grid.groups, grid.group_size, self.job.sizes))
        contents = {argument: self._checked_contents(argument) for argument in self.buffers}
        return {argument: own for argument, own in contents.items() if argument.role != "reads"}

    def _allocate(self, argument: Argument, allocate: Callable[[int], Buffer] | None = None) -> BandedBuffer:
        return BandedBuffer(self.device, len(argument.contents), allocate)

    def _launch(self, bound: object) -> None:
        with self.device.lock:
            self.device.submit((bound,))
        self.device.synchronize()

    def _checked_contents(self, argument: Argument) -> Values:
        contents, strays = self.buffers[argument].read()
        if strays.size:
            deed = stray_write(strays, argument.dtype.itemsize, str(argument))
            raise self.job.failure(f"{deed}. Check its bounds and its strides.")
        if argument.role == "reads" and not np.array_equal(contents, argument.contents):
            where = location(argument.differences(contents, argument.contents))
            raise self.job.failure(
                f"changed its input {argument}, {where}. If it is meant to, list that array under `updates`."
            )
        return contents
