"""Launches that are compiled and bound once, and then only replayed."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from veles_lite.array import Array
from veles_lite.devices.device import Kernel, KernelDevice, Target
from veles_lite.errors import BadFormatError, DeviceError, GraphError
from veles_lite.kernels.launch import Launch, floor_power_of_two
from veles_lite.kernels.source import kernel_source


class Program:
    """The launches of one firing. `describe` gives them for a target."""

    def __init__(self, device: KernelDevice, describe: Callable[[Target], Iterable[Launch]]) -> None:
        self.device, self.target = device, device.target
        self._bound: tuple[object, ...] | None = None
        self._layouts: list[tuple[Array, int]] = []
        while True:
            self.launches = list(describe(self.target))
            self._kernels = [self._compile(launch) for launch in self.launches]
            sizes = [launch.grid_on(self.target).group_size for launch in self.launches]
            limits = [k.group_limit for k, size in zip(self._kernels, sizes, strict=True) if size > k.group_limit]
            if not limits:
                break
            if min(limits) >= self.target.group_limit:
                raise DeviceError(f"a launch asks for work-groups of {max(sizes)}, and {min(limits)} is the limit.")
            # A kernel that needs many registers may not get the largest groups of its device.
            self.target = replace(self.target, group_limit=floor_power_of_two(min(limits)))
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

    def _compile(self, launch: Launch) -> Kernel:
        for array in launch.arrays:
            if not isinstance(array, Array | None):
                raise BadFormatError(f"a kernel's arguments are Arrays, not {array!r}. Pass numbers as constants.")
            if array is not None:
                array._check_fits(self.device)
        kernel = self.device.kernel(kernel_source(launch, self.device.backend, self.target), launch.name)
        given = launch.argument_count
        if kernel.arguments not in (None, given):
            raise DeviceError(f"kernel {launch.name!r} takes {kernel.arguments} arguments, but gets {given}.")
        return kernel
