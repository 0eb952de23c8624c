"""OpenCL devices, through pyopencl."""

import os
import shutil
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import Any

import pyopencl as cl

from veles_lite.array import Values
from veles_lite.devices import pocl
from veles_lite.devices.device import (
    ALL_TYPES,
    LAUNCHES_AHEAD,
    Buffer,
    Candidate,
    CompileError,
    DriverFaultError,
    Kernel,
    KernelDevice,
    Kind,
    NoRoomError,
    StaleBinaryError,
    Target,
)
from veles_lite.devices.forks import ForkGuard
from veles_lite.devices.workarounds import workarounds
from veles_lite.errors import DeviceError

_INSTALL_A_DRIVER = (
    "Install your GPU maker's OpenCL driver or, for the CPU, PoCL "
    "(Debian and Ubuntu: apt install pocl-opencl-icd; conda-forge: pocl)."
)
_FORKS = ForkGuard("OpenCL")


def candidates() -> list[Candidate]:
    return _FORKS.listing(_find_devices)


@pocl.settings()
def _find_devices() -> list[Candidate]:
    found = []
    try:
        platforms = cl.get_platforms()
    except cl.Error:
        platforms = []
    for platform in platforms:
        try:
            devices = platform.get_devices()
        except cl.Error:  # a driver without its hardware
            continue
        for device in devices:
            name = f"{device.name.strip()} ({_driver(device)})"
            found.append(Candidate("opencl", name, _kind(device), partial(OpenCLDevice, device), _driver(device)))
    if not found:
        raise DeviceError(f"No OpenCL driver lists a device. {_INSTALL_A_DRIVER}")
    return found


def _driver(device: cl.Device) -> str:
    platform = device.platform.name.replace("Portable Computing Language", "PoCL")
    return f"{platform} {device.driver_version}".strip()


def _kind(device: cl.Device) -> Kind:
    if "oclgrind" in device.platform.name.lower() or "emulation" in device.name.lower():
        return "simulator"
    if device.type & cl.device_type.CPU:
        return "CPU"
    return "integrated GPU" if device.host_unified_memory else "discrete GPU"


def _vector_width(device: cl.Device) -> int:
    # An old PoCL takes a Zen 4 for a Zen 3, which has no AVX-512, and then aborts on functions of 16 floats.
    widest = 8 if device.version.endswith("znver3") else 16
    return min(widest, max(4, device.native_vector_width_float))


def _types(device: cl.Device) -> frozenset[str]:
    extensions = device.extensions.split()
    if device.profile != "FULL_PROFILE" and "cles_khr_int64" not in extensions:
        return ALL_TYPES - {"float64", "int64", "uint64"}
    return ALL_TYPES if "cl_khr_fp64" in extensions else ALL_TYPES - {"float64"}


def _in_our_words(error: cl.Error, failure: str) -> DeviceError:
    """A driver may find memory for a buffer only when a launch uses it."""
    return (NoRoomError if isinstance(error, cl.MemoryError) else DeviceError)(f"{failure}: {error}")


def _drain(queue: cl.CommandQueue, in_flight: dict[int, object]) -> None:
    with suppress(cl.Error, DeviceError):
        _FORKS.check()
        queue.finish()
    in_flight.clear()


class OpenCLDevice(KernelDevice):
    backend = "opencl"

    def __init__(self, device: cl.Device) -> None:
        _FORKS.check()
        super().__init__()
        self.name, self.driver, self._device = device.name.strip(), _driver(device), device
        self._is_cpu = _kind(device) == "CPU"
        if self.driver.startswith("PoCL") and self._is_cpu and shutil.which("ld") is None:
            # PoCL would abort the whole process.
            raise DeviceError("PoCL needs the linker `ld`, which isn't on the PATH. Install binutils.")
        with self._reporting("can't be opened"):
            self.context = cl.Context([device])
            self.queue = cl.CommandQueue(self.context)
        self.target = Target(
            shapes="cpu" if self._is_cpu else "gpu",
            width=_vector_width(device) if self._is_cpu else 1,
            cores=device.max_compute_units,
            group_limit=min(device.max_work_group_size, device.max_work_item_sizes[0]),
            local_memory=device.local_mem_size,
            largest_buffer=device.max_mem_alloc_size,
            argument_limit=min(device.max_parameter_size // 8, 512),
            types=_types(device),
        )
        self._workarounds = workarounds(self.driver)
        for name, value in self._workarounds.variables.items():
            os.environ.setdefault(name, value)
        self._last_built: tuple[bytes, cl.Program] | None = None
        self._queued = 0
        self._milestone: cl.Event | None = None
        # A shared buffer is the host's own memory, which must outlive the launches that read it, at exit too.
        self._in_flight: dict[int, object] = {}
        weakref.finalize(self, _drain, self.queue, self._in_flight)

    @property
    def compiler(self) -> str:
        return f"{self._device.platform.version} {self._device.version}{self._workarounds}"

    def allocate(self, size: int) -> Buffer:
        with self._reporting(f"can't allocate {size:,} bytes"):
            return cl.Buffer(self.context, cl.mem_flags.READ_WRITE, max(size, 1))

    def region(self, buffer: Buffer, start: int, size: int) -> Buffer:
        with self._reporting("can't make a sub-buffer"):
            return buffer.get_sub_region(start, size)

    def host_buffer(self, memory: Values) -> Buffer:
        with self._reporting("can't share the host's memory"):
            return cl.Buffer(self.context, cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR, hostbuf=memory)

    def constant_buffer(self, values: Values) -> Buffer:
        if not self._is_cpu or not values.size:
            return super().constant_buffer(values)
        with self._reporting("can't share the host's memory"):
            return cl.Buffer(self.context, cl.mem_flags.READ_ONLY | cl.mem_flags.USE_HOST_PTR, hostbuf=values)

    def upload(self, buffer: Buffer, values: Values) -> None:
        if values.size:
            with self._reporting("failed in a copy"):
                cl.enqueue_copy(self.queue, buffer, values)

    def download(self, buffer: Buffer, values: Values) -> None:
        if values.size:
            with self._reporting("failed in a copy"):
                cl.enqueue_copy(self.queue, values, buffer)
                self._in_flight.clear()  # the copy waited for them

    def copy(self, destination: Buffer, source: Buffer, size: int) -> None:
        with self._reporting("failed in a copy"):
            cl.enqueue_copy(self.queue, destination, source, byte_count=size)

    def start_download(self, buffer: Buffer, values: Values) -> Callable[[], None]:
        with self._reporting("failed in a copy"):
            event = cl.enqueue_copy(self.queue, values, buffer, is_blocking=False)
            self.queue.flush()

        def wait() -> None:
            with self._reporting("failed in a copy"):
                event.wait()

        return wait

    def active(self) -> AbstractContextManager[None]:
        _FORKS.check()
        return super().active()

    def compile(self, source: str) -> bytes:
        _FORKS.check()
        try:
            with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
                program = cl.Program(self.context, source)
                options = ["-cl-std=CL1.2", "-w", *self._workarounds.options]
                # False turns off pyopencl's own cache, which would only double ours.
                program.build(options, cache_dir=False)  # type: ignore[arg-type]
        except cl.Error as error:
            if "unknown target CPU" in str(error):
                cause = "This PoCL is older than the CPU, and can't compile."
                raise DriverFaultError(f"{cause} {_INSTALL_A_DRIVER}") from None
            log = [line for line in str(error).splitlines() if "error" in line.lower()]
            raise CompileError("a kernel doesn't compile:\n" + "\n".join(log or [str(error)])) from None
        self._last_built = bytes(program.binaries[0]), program
        return self._last_built[0]

    def load(self, binary: bytes, name: str) -> Kernel:
        _FORKS.check()
        try:
            with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
                program = cl.Program(self.context, [self._device], [binary]).build()
        except cl.Error as error:
            # Apple's CPU driver refuses even a fresh binary.
            if self._last_built is None or self._last_built[0] != binary:
                raise StaleBinaryError(f"{self.name} refuses a kernel that it compiled: {error}") from None
            program = self._last_built[1]
        try:
            kernel = cl.Kernel(program, name)
            limit = kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, self._device)
            arguments = kernel.num_args
        except cl.Error as error:
            if error.code == cl.status_code.INVALID_KERNEL_NAME:
                raise DeviceError(f"there is no kernel named {name!r} in the file.") from None
            raise DeviceError(f"{self.name} can't set up the kernel {name!r}: {error}") from None
        if arguments > (most := 8 * self._device.max_parameter_size // self._device.address_bits):
            raise DeviceError(f"kernel {name!r} takes {arguments} arrays, and {self.name} allows {most}.")
        return Kernel((program, name), limit, arguments)

    def bind(
        self, kernel: Kernel, buffers: Sequence[Buffer | None], groups: int, group_size: int, sizes: Sequence[int] = ()
    ) -> object:
        # Arguments stick to a kernel object, so each launch has its own.
        bound = cl.Kernel(*kernel.handle)
        with self._reporting("refuses a kernel's arguments, which must all be pointers"):
            for index, buffer in enumerate(buffers):
                bound.set_arg(index, buffer)
        return bound, (groups * group_size,), (group_size,), buffers

    def submit(self, launches: tuple[Any, ...]) -> None:
        _FORKS.check()
        self._in_flight[id(launches)] = launches
        try:
            for kernel, items, group, _ in launches:
                event = cl.enqueue_nd_range_kernel(self.queue, kernel, items, group)
            self._queued += len(launches)
            if self._queued >= LAUNCHES_AHEAD:
                self.queue.flush()
                if self._milestone is not None:
                    self._milestone.wait()
                self._milestone, self._queued = event, 0
        except cl.Error as error:
            raise _in_our_words(error, f"{self.name} failed in a launch") from None

    def synchronize(self) -> None:
        with self._reporting("failed in a launch"):
            self.queue.finish()
            self._milestone, self._queued = None, 0
            self._in_flight.clear()

    @contextmanager
    def _reporting(self, failure: str) -> Iterator[None]:
        _FORKS.check()
        try:
            with self.lock:
                yield
        except cl.Error as error:
            raise _in_our_words(error, f"{self.name} {failure}") from None
