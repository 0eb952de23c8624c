"""Programs on stand-ins for their arrays, so that they can run, here or in a child process, and change nothing."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from veles_lite.array import Array, Shape, Values
from veles_lite.devices.device import KernelDevice, NoRoomError, Target
from veles_lite.errors import DeviceError
from veles_lite.kernels.launch import Launch
from veles_lite.kernels.program import Program
from veles_lite.kernels.source import has_only_built_in_files
from veles_lite.sanitizer.worker import Watch

_FEW = 2**12


class StandIn(Array):
    """`start` gives its first values, which repeat if they are too few. Without it, a launch writes them."""

    def __init__(self, shape: Shape, dtype: np.dtype[Any], start: Callable[[], Values] | None) -> None:
        super().__init__()
        self.allocate(shape, dtype)
        self._start = start
        if start is not None:
            self.compact(partial(_filled, start, shape, dtype))

    def __reduce__(self) -> tuple[Any, ...]:
        """A child only looks for crashes. Wide integers may be places in an array, but for the rest a few will do."""
        if self._start is None:
            return StandIn, (self.shape, self.dtype, None)
        are_places = self.dtype.kind in "iu" and self.dtype.itemsize >= 4
        values = self._start().reshape(-1)[: None if are_places else _FEW]
        return StandIn, (self.shape, self.dtype, partial(np.array, values))


def _filled(start: Callable[[], Values], shape: Shape, dtype: np.dtype[Any]) -> Values:
    values = start().astype(dtype, copy=False)
    return values if values.shape == shape else np.resize(values, shape)


def on_stand_ins(programs: Iterable[Program]) -> list[tuple[list[Launch], dict[Array, Array]]]:
    """The launches of each program, and the stand-ins that they use. Users' kernels may need their true inputs, and so
    are left out.
    """
    known: dict[Array, Array] = {}
    rehearsals = []
    for program in programs:
        launches = [launch for launch in program.launches if has_only_built_in_files(launch, program.device.backend)]
        own = {}
        for launch in launches:
            read = {*launch.reads, *launch.updates}
            for array in filter(None, launch.arrays):
                if array not in known:
                    known[array] = StandIn(array.shape, array.device_dtype, array.sample if array in read else None)
                own[array] = known[array]
        rehearsals.append(([_plain(launch, program.target).redirected(own) for launch in launches], own))
    return rehearsals


def _plain(launch: Launch, target: Target) -> Launch:
    plain = Launch(**{field.name: getattr(launch, field.name) for field in fields(Launch)})
    return replace(plain, grid=launch.grid_on(target))


def program_of(device: KernelDevice, launches: Sequence[Launch]) -> Program:
    return Program(device, lambda _: launches)


def compile_all(sources: Sequence[tuple[str, str]], device: KernelDevice, watch: Watch) -> None:
    """A child's task. The parent then finds the kernels in the cache."""
    with watch.running("the compiler"):
        device.precompile(sources)
    for source, name in sources:
        with watch.running(f"the compiler of kernel {name!r}"):
            device.kernel(source, name)


def run_all(launches: list[Launch], target: Target, device: KernelDevice, watch: Watch) -> None:
    """A child's task. An array's memory goes with the last launch that uses it."""
    device.target = target
    while launches:
        launch = launches.pop(0)
        with watch.running(f"kernel {launch.name!r} in {Path(launch.file).name}"):
            program = program_of(device, [launch])
            program.bind()
            try:
                program.run()
                device.synchronize()
            except NoRoomError:
                raise
            except DeviceError as error:
                watch.end(f"failed ({error}).")  # a GPU's context is of no more use
