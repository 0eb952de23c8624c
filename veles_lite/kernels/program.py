"""Launches that are compiled and bound once, and then only replayed."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from veles_lite.array import Array
from veles_lite.devices.device import Kernel, KernelDevice, NeedsOpenCLError, Target
from veles_lite.errors import BadFormatError, DeviceError, GraphError
from veles_lite.kernels.launch import Grid, Launch, floor_power_of_two
from veles_lite.kernels.source import kernel_source


class Program:
    """The launches of one firing. `describe` gives them for a target."""

    def __init__(self, device: KernelDevice, describe: Callable[[Target], Iterable[Launch]]) -> None:
        self.device, self._describe = device, describe
        self._bound: tuple[object, ...] | None = None
        self._layouts: list[tuple[Array, int]] = []
        self._compiled = False
        self.sources: list[tuple[str, str]]
        """Until they are compiled, each launch's text and its kernel's name."""
        self._plan(device.target)

    def compile(self) -> None:
        """`bind` does this if it isn't done yet."""
        self.device.precompile(self.sources)
        while (limit := self._load_kernels()) is not None:
            self._plan(replace(self.target, group_limit=limit))
        self._compiled, self.sources = True, []
        self._preparations = self._take_preparations()
        self.inputs: list[Array] = []
        self.outputs: list[Array] = []
        for launch in self.launches:
            needed = (array for array in (*launch.reads, *launch.updates) if array is not None)
            self.inputs += [array for array in needed if array not in self.inputs + self.outputs]
            changed = (array for array in (*launch.updates, *launch.writes) if array is not None)
            self.outputs += [array for array in changed if array not in self.outputs]

    def bind(self) -> tuple[object, ...]:
        """Allocate what has no buffer yet, and fix the arguments."""
        if not self._compiled:
            self.compile()
        self._layouts = [(array, array._layout) for array in self.inputs + self.outputs]
        written = (array for array in self.outputs if array not in self.inputs)
        self._overwritten = [(array._reserve(self.device), array._device_bytes) for array in written]
        for launch, kernel in self._preparations:
            with self.device.lock:
                self.device.submit((self._bind(launch, kernel),))
            for array in filter(None, launch.writes):
                array._host, array._fresh = None, (self.device,)
        self._bound = tuple(map(self._bind, self.launches, self._kernels))
        return self._bound

    def run(self) -> None:
        device = self.device
        bound = self.bind() if self._bound is None else self._bound
        for array, layout in self._layouts:
            if array._layout != layout:
                raise GraphError("one of its arrays was allocated anew. Initialize the workflow again.")
        for array in self.inputs:
            if device not in array._fresh:
                array._send(device)
        if bound:
            only_here = (device,)
            with device.lock:
                device.submit(bound)
                for array in self.outputs:
                    array._fresh, array._host = only_here, None

    def poison(self) -> None:
        """For tests: fill all that the launches should overwrite with NaN, or -1 in integers."""
        for buffer, size in self._overwritten:
            self.device.upload(buffer, np.full(size, 0xFF, np.uint8))

    def _plan(self, target: Target) -> None:
        self.target, self.launches = target, list(self._describe(target))
        for launch in self.launches:
            self._check_arguments(launch)
        self.sources = [(kernel_source(launch, self.device.backend, target), launch.name) for launch in self.launches]

    def _load_kernels(self) -> int | None:
        """If some can't run in the work-groups that they ask for, the limit to plan with next."""
        kernels, limits = [], []
        for launch, source in zip(self.launches, self.sources, strict=True):
            size = launch.grid_on(self.target).group_size
            try:
                kernels.append(kernel := self.device.kernel(*source))
            except NeedsOpenCLError:
                # A unit that sizes its groups by the target's limit may do without barriers.
                if isinstance(launch.grid, Grid) and self.target.group_limit > 1:
                    return 1
                raise
            if kernel.arguments not in (None, given := launch.argument_count):
                raise DeviceError(f"kernel {launch.name!r} takes {kernel.arguments} arguments, but gets {given}.")
            # A kernel that needs many registers may not get the largest groups of its device.
            if size > kernel.group_limit:
                if kernel.group_limit >= self.target.group_limit:
                    raise DeviceError(
                        f"a launch asks for work-groups of {size}, and {kernel.group_limit} is the limit."
                    )
                limits.append(floor_power_of_two(kernel.group_limit))
        self._kernels = kernels
        return min(limits, default=None)

    def _take_preparations(self) -> list[tuple[Launch, Kernel]]:
        """A launch that makes temporary arrays of constant ones, as packing fixed weights does, needs to run once."""

        changes = Counter(array for launch in self.launches for array in (*launch.updates, *launch.writes))

        def prepares(launch: Launch) -> bool:
            reads, writes = [*filter(None, launch.reads)], [*filter(None, launch.writes)]
            constant = bool(reads) and all(array._constant for array in reads) and not launch.updates
            return constant and all(array._temporary and changes[array] == 1 for array in writes)

        pairs = list(zip(self.launches, self._kernels, strict=True))
        self.launches = [launch for launch, _ in pairs if not prepares(launch)]
        self._kernels = [kernel for launch, kernel in pairs if not prepares(launch)]
        return [pair for pair in pairs if prepares(pair[0])]

    def _bind(self, launch: Launch, kernel: Kernel) -> object:
        buffers = [None if array is None else array._reserve(self.device) for array in launch.arrays]
        if launch.scratch:
            buffers.append(self.device.scratch(4 * launch.scratch))
            self._overwritten.append((buffers[-1], 4 * launch.scratch))
        grid = launch.grid_on(self.target)
        return self.device.bind(kernel, buffers, grid.groups, grid.group_size)

    def _check_arguments(self, launch: Launch) -> None:
        for array in launch.arrays:
            if not isinstance(array, Array | None):
                raise BadFormatError(f"a kernel's arguments are Arrays, not {array!r}. Pass numbers as constants.")
            if array is not None:
                array._check_fits(self.device)
