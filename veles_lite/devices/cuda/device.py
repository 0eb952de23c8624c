"""The CUDA device."""

import ctypes
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from cuda.bindings import driver as cu
from numpy.typing import DTypeLike

from veles_lite.array import Array, Values
from veles_lite.devices.cuda import FORKS, nvrtc
from veles_lite.devices.cuda.calls import DriverError, attribute, call, device_name
from veles_lite.devices.cuda.drivers import Driver, Owned, Region, open_driver
from veles_lite.devices.cuda.graph import graph_of
from veles_lite.devices.cuda.launches import BoundLaunch, allow_shared_memory, load_kernel
from veles_lite.devices.device import (
    LAUNCHES_AHEAD,
    Buffer,
    Candidate,
    Kernel,
    KernelDevice,
    Kind,
    NoRoomError,
    StaleBinaryError,
    Target,
)
from veles_lite.errors import DeviceError

if TYPE_CHECKING:
    from veles_lite.kernels.launch import Launch

# Gates can make ever new sequences. Past this many that start with one launch, the others aren't recorded.
_MOST_SEQUENCES = 32
_FIRST_WITH_TF32 = 80
_DYNAMIC_BYTES = re.compile(r"#define LOCAL_BYTES (\d+)\n")


def find_devices() -> list[Candidate]:
    try:
        call("cuInit", 0)
        indices = range(call("cuDeviceGetCount"))
    except (DriverError, RuntimeError) as error:
        raise DeviceError(f"NVIDIA's driver doesn't start ({error}). See whether nvidia-smi works.") from None
    if not indices:
        raise DeviceError("NVIDIA's driver lists no GPU. See nvidia-smi and CUDA_VISIBLE_DEVICES.")
    return [Candidate("cuda", device_name(index), _kind(index), partial(CUDADevice, index)) for index in indices]


def _kind(index: int) -> Kind:
    return "integrated GPU" if attribute(index, "INTEGRATED") else "discrete GPU"


class CUDADevice(KernelDevice):
    """Uses the primary context, and runs all work on one stream.

    Submitted launches are held back until the host needs the device, or until one of them comes round again.
    When the same sequence is held a second time it is recorded as a graph, and from then on replayed. So a
    training step becomes one graph, and a gate that toggles makes another.

    The context is current only during calls, so any thread may make them and none is left pushed at exit.
    """

    backend = "cuda"
    compiles_in_parallel = True

    def __init__(self, index: int, driver: Callable[[int], Driver] = open_driver) -> None:
        FORKS.check()
        super().__init__()
        major, minor = divmod(call("cuDriverGetVersion") // 10, 100)
        self.index = index
        self.name, self.driver = device_name(index), f"CUDA {major}.{minor}, NVRTC {nvrtc.version()}"
        self.architecture = sum(
            factor * attribute(index, f"COMPUTE_CAPABILITY_{part}") for factor, part in ((10, "MAJOR"), (1, "MINOR"))
        )
        self.serial = bytes(call("cuDeviceGetUuid", call("cuDeviceGet", index)).bytes).hex()
        self.target = Target(
            shapes="gpu",
            width=1,
            cores=attribute(index, "MULTIPROCESSOR_COUNT"),
            group_limit=attribute(index, "MAX_THREADS_PER_BLOCK"),
            local_memory=attribute(index, "MAX_SHARED_MEMORY_PER_BLOCK"),
            largest_buffer=call("cuDeviceTotalMem", call("cuDeviceGet", index)),
            dot_types=frozenset(["tf32", "bfloat16"] if self.architecture >= _FIRST_WITH_TF32 else []),
            argument_limit=512,  # 4096 bytes
            dynamic_local_memory=attribute(index, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        )
        self._held: dict[BoundLaunch, None] = {}
        self._queued = 0
        self._milestone: Owned | None = None
        try:
            self._driver = driver(index)
        except Exception as error:  # each library has its own
            raise DeviceError(f"{self.name} can't be opened: {error}") from None
        self.context = self._driver.context
        with self.active():
            # Users' units may count on the default stream to wait for this one.
            self.stream, self._handle = self._driver.new_stream()
            self._driver.stream = self.stream

    @property
    def compiler(self) -> str:
        return f"sm_{self.architecture}"

    @contextmanager
    def active(self) -> Iterator[None]:
        FORKS.check()
        try:
            with self.lock:
                self._driver.push()
                try:
                    self._release()
                    yield
                finally:
                    self._driver.pop()
        except self._driver.errors as error:
            raise DeviceError(f"{self.name} failed: {error}") from None

    def allocate(self, size: int) -> Buffer:
        with self.active():
            try:
                return self._driver.allocate(max(size, 1))
            except DriverError as error:
                if not error.out_of_memory:
                    raise
                raise NoRoomError(
                    f"{self.name} has no room for {size:,} more bytes. Use a smaller batch, layer or data set."
                ) from None

    def region(self, buffer: Buffer, start: int, size: int) -> Buffer:
        return Region(buffer, start)

    def staging(self, count: int, dtype: DTypeLike = np.float32) -> Values:
        size = count * np.dtype(dtype).itemsize
        with self.active():
            pinned = Owned(call("cuMemAllocHost", size), "cuMemFreeHost")
        memory: Any = (ctypes.c_char * size).from_address(int(pinned))
        memory.owner = pinned
        return np.frombuffer(memory, dtype)

    def upload(self, buffer: Buffer, values: Values) -> None:
        if values.size:
            with self.active():
                self._driver.upload(buffer, np.ascontiguousarray(values).reshape(-1))

    def download(self, buffer: Buffer, values: Values) -> None:
        if values.size:
            with self.active():
                self._driver.download(buffer, values.reshape(-1))
                call("cuStreamSynchronize", self._handle)

    def copy(self, destination: Buffer, source: Buffer, size: int) -> None:
        with self.active():
            self._driver.copy(destination, source, size)

    def copy_from_address(self, destination: Buffer, address: int, size: int) -> None:
        """From another library's memory, after all its work. That may change as soon as this returns."""
        with self.active():
            call("cuCtxSynchronize")
            call("cuMemcpyDtoDAsync", int(destination), address, size, self._handle)
            call("cuStreamSynchronize", self._handle)

    def start_download(self, buffer: Buffer, values: Values) -> Callable[[], None]:
        with self.active():
            self._driver.download(buffer, values)
            return partial(self._wait_for, self._mark())

    def compile(self, source: str) -> bytes:
        return nvrtc.compile_cubin(source, self.architecture)[0]

    def load(self, binary: bytes, name: str) -> Kernel:
        with self.active():
            try:
                return load_kernel(binary, name)
            except DriverError as error:
                raise StaleBinaryError(
                    f"The driver refuses a kernel ({error}). It may be older than NVRTC ({self.driver}). "
                    f"Update it, or for CUDA 12: {nvrtc.install(12)}"
                ) from None

    def kernel(self, source: str, name: str) -> Kernel:
        """The source says how much dynamic shared memory it needs, so that whoever binds it needn't know."""
        kernel, wanted = super().kernel(source, name), _DYNAMIC_BYTES.search(source)
        return replace(kernel, dynamic_local_bytes=int(wanted[1])) if wanted else kernel

    def bind(
        self, kernel: Kernel, buffers: Sequence[Buffer | None], groups: int, group_size: int, sizes: Sequence[int] = ()
    ) -> object:
        if kernel.dynamic_local_bytes:
            with self.active():
                allow_shared_memory(kernel)
        return BoundLaunch(kernel, buffers, groups, group_size)

    def annotate(self, bound: Any, launch: "Launch", is_private: Callable[[Array], bool]) -> object:
        bound.read_only = len(launch.reads)
        return bound

    def submit(self, launches: tuple[Any, ...]) -> None:
        FORKS.check()
        if launches and launches[0] in self._held:
            self.flush()
        self._held.update(dict.fromkeys(launches))
        if not self.replay:
            self.flush()

    def submit_repeatedly(self, launches: tuple[Any, ...], times: int) -> None:
        with self.active():
            sequence = _serials_of(launches)
            for _ in range(times):
                self._start(launches, sequence)

    def synchronize(self) -> None:
        with self.active():
            call("cuStreamSynchronize", self._handle)

    def flush(self) -> None:
        with self.active():
            pass

    def _mark(self) -> Owned:
        """An event after all that is queued."""
        event = Owned(call("cuEventCreate", cu.CUevent_flags.CU_EVENT_DISABLE_TIMING), "cuEventDestroy")
        call("cuEventRecord", event.handle, self._handle)
        return event

    def _wait_for(self, event: Owned) -> None:
        with self.active():
            call("cuEventSynchronize", event.handle)

    def _release(self) -> None:
        if self._held:
            launches, self._held = list(self._held), {}
            self._start(launches, _serials_of(launches))

    def _start(self, launches: Sequence[BoundLaunch], sequence: tuple[int, ...]) -> None:
        graphs = launches[0].graphs
        if self.replay and sequence in graphs:
            graph = graphs[sequence] = graphs[sequence] or graph_of(launches)
            call("cuGraphLaunch", graph.handle, self._handle)
        else:
            if self.replay and len(graphs) < _MOST_SEQUENCES and len(launches) > 1:
                graphs[sequence] = None
            for launch in launches:
                launch.start(self._handle)
        self._queued += len(launches)
        if self._queued >= LAUNCHES_AHEAD:
            earlier, self._milestone, self._queued = self._milestone, self._mark(), 0
            if earlier is not None:
                call("cuEventSynchronize", earlier.handle)


def _serials_of(launches: Sequence[BoundLaunch]) -> tuple[int, ...]:
    return tuple(launch.serial for launch in launches)
