"""A device that stands in front of another, and checks each launch."""

import pickle
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from veles_lite.array import Array, Values
from veles_lite.devices.device import Binary, Buffer, Device, Kernel, KernelDevice
from veles_lite.errors import MismatchError, shape_text
from veles_lite.kernels.launch import Grid, Launch
from veles_lite.kernels.pointers import parameter_names
from veles_lite.kernels.source import has_only_built_in_files, is_built_in
from veles_lite.sanitizer.bands import UNWRITTEN, BandedBuffer, marker, stray_write
from veles_lite.sanitizer.isolation import run_isolated
from veles_lite.sanitizer.job import Argument, Job, Role, Runner
from veles_lite.sanitizer.locations import location
from veles_lite.sanitizer.variables import unset_variables
from veles_lite.sanitizer.worker import run_job

# Later turns of a long loop would only repeat what these have shown.
_LAUNCHES_WITH_TRIALS, _LAUNCHES_ON_COPIES = 4, 16


class Sanitizer:
    """Gives devices that check what runs on them. With `isolate_all`, built-in kernels run in another process too."""

    def __init__(self, timeout: float, *, isolate_all: bool = False) -> None:
        self.timeout, self.isolate_all = timeout, isolate_all
        self.met_users_kernels = False
        self._devices: dict[Device, Device] = {}

    def around(self, device: Device) -> Device:
        # A simulator checks each access itself, and bands would hide some from it.
        if not isinstance(device, KernelDevice) or device.kind == "simulator":
            return device
        if device not in self._devices:
            self._devices[device] = SanitizingDevice(device, self)
        return self._devices[device]


@dataclass(eq=False)
class _Bound:
    kernel: Kernel
    source: str
    launch: Launch
    buffers: Sequence[Buffer | None]
    grid: Grid
    is_private: Callable[[Array], bool]
    is_users: bool
    plain: object
    """As the device itself binds it."""
    count: int = 0


class SanitizingDevice(KernelDevice):
    """Each launch runs on copies of its arrays that have their exact sizes, and its results are copied back.

    Its own buffers have bands too, for backends that are written by hand and call the driver themselves.
    """

    def __init__(self, inner: KernelDevice, sanitizer: Sanitizer) -> None:
        super().__init__()
        self._inner, self._sanitizer = inner, sanitizer
        for name in ("backend", "name", "driver", "kind", "serial", "dtype", "target", "lock", "precompile"):
            setattr(self, name, getattr(inner, name))
        if fallback := inner.fallback:
            self.fallback = cache(lambda: sanitizer.around(fallback()))
        self._banded: dict[int, BandedBuffer] = {}
        self._launched = Counter[object]()

    def __getattr__(self, name: str) -> Any:
        """Such as `queue` and `stream`."""
        return getattr(self._inner, name)

    def check_buffers(self, arrays: dict[str, Array]) -> None:
        """After a unit has called the driver itself. The `arrays` give the buffers their names."""
        self._sanitizer.met_users_kernels = True
        named = {id(array.reserve(self)): (name, array) for name, array in arrays.items() if self in array.fresh_on}
        for key, banded in self._banded.items():
            contents, strays = banded.read()
            name, array = named.get(key, ("an array", None))
            title = name if array is None else f"{name} ({shape_text(array.shape)})"
            if strays.size:
                itemsize = 1 if array is None else array.device_dtype.itemsize
                raise MismatchError(f"its backend {stray_write(strays, itemsize, title)}.")
            if array is not None and array.on_host:
                own = np.ascontiguousarray(array.peek(), array.device_dtype).reshape(-1).view(np.uint8)
                changed = (contents[: len(own)] != own).reshape(*array.shape, array.device_dtype.itemsize).any(axis=-1)
                if changed.any():
                    raise MismatchError(
                        f"its backend changed {title}, {location(changed)}, without buffer(device, write=True)."
                    )

    def allocate(self, size: int) -> Buffer:
        banded = BandedBuffer(self._inner, size)
        banded.fill(UNWRITTEN, marker(self.dtype, len(self._banded)))
        self._banded[id(banded.buffer)] = banded
        return banded.buffer

    def region(self, buffer: Buffer, start: int, size: int) -> Buffer:
        return self._inner.region(buffer, start, size)

    def upload(self, buffer: Buffer, values: Values) -> None:
        self._inner.upload(buffer, values)

    def download(self, buffer: Buffer, values: Values) -> None:
        self._inner.download(buffer, values)

    def copy(self, destination: Buffer, source: Buffer, size: int) -> None:
        self._inner.copy(destination, source, size)

    def active(self) -> AbstractContextManager[None]:
        return self._inner.active()

    def synchronize(self) -> None:
        self._inner.synchronize()

    @property
    def compiler(self) -> str:
        return self._inner.compiler

    def compile(self, source: str) -> Binary:
        return self._inner.compile(source)

    def load(self, binary: Binary, name: str) -> Kernel:
        return self._inner.load(binary, name)

    def kernel(self, source: str, name: str) -> Kernel:
        kernel = self._inner.kernel(source, name)
        return Kernel((kernel, source), kernel.group_limit, kernel.arguments)

    def bind(
        self, kernel: Kernel, buffers: Sequence[Buffer | None], groups: int, group_size: int, sizes: Sequence[int] = ()
    ) -> object:
        plain = self._inner.bind(kernel.handle[0], buffers, groups, group_size, sizes)
        return kernel.handle, buffers, Grid(groups, group_size), plain

    def annotate(self, bound: Any, launch: Launch, is_private: Callable[[Array], bool]) -> object:
        (kernel, source), buffers, grid, plain = bound
        return _Bound(
            kernel, source, launch, buffers, grid, is_private, not has_only_built_in_files(launch, self.backend), plain
        )

    def submit(self, launches: tuple[Any, ...]) -> None:
        for bound in launches:
            bound.count += 1
            if bound.is_users or bound.count <= _LAUNCHES_ON_COPIES:
                self._run_on_copies(bound)
            else:
                self._inner.submit((bound.plain,))

    def _run_on_copies(self, bound: _Bound) -> None:
        job, sanitizer = self._job_of(bound), self._sanitizer
        sanitizer.met_users_kernels |= bound.is_users
        if bound.is_users or sanitizer.isolate_all:
            self._launched[key := (job.source, job.grid, *job.sizes)] += 1
            if bound.is_users and self._launched[key] == 1 and (unset := unset_variables(bound.launch, self.target)):
                file, line, variable = unset[0]
                raise job.failure(f"reads the variable {variable!r} at {file}:{line} without a first value.")
            with_trials = (
                bound.is_users and not is_built_in(bound.launch) and self._launched[key] <= _LAUNCHES_WITH_TRIALS
            )
            task = pickle.dumps(partial(run_job, job, with_trials))
            outputs = run_isolated(self._inner, task, job.title, sanitizer.timeout)
        else:
            outputs = [*Runner(self._inner, job).run(bound.kernel).values()]
        buffers = dict(zip(job.parameters, bound.buffers, strict=True))
        written = (argument for argument in job.arguments if argument.role != "reads")
        for argument, contents in zip(written, outputs, strict=True):
            self.upload(buffers[argument], contents)

    def _job_of(self, bound: _Bound) -> Job:
        launch = bound.launch
        names = parameter_names(launch, bound.source)
        arguments: dict[Array | None, Argument] = {}
        for array, buffer, name in zip(launch.arrays, bound.buffers, names, strict=False):
            if array is not None and array not in arguments:
                role, contents = _role(array, launch), np.empty(array.device_bytes, np.uint8)
                if role != "writes":
                    self.download(buffer, contents)
                is_private = bound.is_private(array)
                arguments[array] = Argument(name, array.shape, array.device_dtype, role, is_private, contents)
        parameters = [*map(arguments.get, launch.arrays)]
        if launch.scratch:
            contents = np.empty(launch.scratch_bytes, np.uint8)
            parameters.append(Argument(names[-1], (launch.scratch,), launch.number_type, "writes", True, contents))
        return Job(bound.source, launch.name, Path(launch.file).name, bound.grid, [*launch.sizes.values()], parameters)


def _role(array: Array, launch: Launch) -> Role:
    if array in launch.updates or (array in launch.reads and array in launch.writes):
        return "updates"
    return "reads" if array in launch.reads else "writes"
