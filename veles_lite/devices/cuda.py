"""CUDA devices, through pycuda's driver layer and NVRTC."""

import atexit
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import pycuda.driver as driver

from veles_lite.array import Values
from veles_lite.devices import nvrtc
from veles_lite.devices.cuda_graph import Graph
from veles_lite.devices.device import Buffer, Candidate, Kernel, KernelDevice, Kind, StaleBinaryError, Target
from veles_lite.devices.forks import ForkGuard
from veles_lite.errors import DeviceError

# Gates can make ever new sequences. Past this many that start with one launch, the others aren't recorded.
_MOST_SEQUENCES = 32
_FORKS = ForkGuard("CUDA")


def candidates() -> list[Candidate]:
    return _FORKS.listing(_find_devices)


def _find_devices() -> list[Candidate]:
    try:
        driver.init()
        devices = [driver.Device(index) for index in range(driver.Device.count())]
    except driver.Error as error:
        raise DeviceError(f"NVIDIA's driver doesn't start ({error}). See whether nvidia-smi works.") from None
    if not devices:
        raise DeviceError("NVIDIA's driver lists no GPU. See nvidia-smi and CUDA_VISIBLE_DEVICES.")
    return [Candidate("cuda", gpu.name(), _kind(gpu), partial(CUDADevice, index)) for index, gpu in enumerate(devices)]


@cache
def _primary_context(index: int) -> Any:
    context = driver.Device(index).retain_primary_context()
    # Left to its destructor, pycuda would release it as an ordinary context, and warn.
    atexit.register(lambda: _FORKS.inherited or context.detach())
    return context


def _kind(device: Any) -> Kind:
    return "integrated GPU" if device.get_attribute(driver.device_attribute.INTEGRATED) else "discrete GPU"


class _Launch:
    def __init__(self, serial: int, kernel: Kernel, buffers: Sequence[Buffer | None], groups: int, size: int) -> None:
        self.serial, self.function, self.buffers = serial, kernel.handle, buffers
        self.grid, self.block = (groups, 1), (size, 1, 1)
        self.pointers = [0 if buffer is None else int(buffer) for buffer in buffers]
        self.function.prepare("P" * len(buffers))
        self.graphs: dict[tuple[int, ...], Graph | None] = {}
        """The sequences that have begun with this launch. Kept here, they go when their workflow goes."""


class CUDADevice(KernelDevice):
    """Uses the primary context, and one stream.

    Submitted launches are held back until the host needs the device, or until one of them comes round again.
    When the same sequence is held a second time it is recorded as a graph, and from then on replayed. So a
    training step becomes one graph, and a gate that toggles makes another.

    The context is current only during calls, so any thread may make them and none is left pushed at exit.
    """

    backend = "cuda"

    def __init__(self, index: int) -> None:
        _FORKS.check()
        super().__init__()
        device = driver.Device(index)
        major, minor = divmod(driver.get_driver_version() // 10, 100)
        self.name, self.driver = device.name(), f"CUDA {major}.{minor}, NVRTC {nvrtc.version()}"
        major, minor = device.compute_capability()
        self.architecture = 10 * major + minor
        attributes = driver.device_attribute
        self.target = Target(
            shapes="gpu",
            width=1,
            cores=device.get_attribute(attributes.MULTIPROCESSOR_COUNT),
            group_limit=device.get_attribute(attributes.MAX_THREADS_PER_BLOCK),
            local_memory=device.get_attribute(attributes.MAX_SHARED_MEMORY_PER_BLOCK),
            largest_buffer=device.total_memory(),
        )
        self._serials = itertools.count()
        self._held: dict[_Launch, None] = {}
        try:
            self.context = _primary_context(index)
        except driver.Error as error:
            raise DeviceError(f"{self.name} can't be opened: {error}") from None
        with self.active():
            self.stream = driver.Stream()

    @property
    def compiler(self) -> str:
        return f"sm_{self.architecture}"

    @contextmanager
    def active(self) -> Iterator[None]:
        _FORKS.check()
        try:
            with self.lock:
                self.context.push()
                try:
                    self._release()
                    yield
                finally:
                    self.context.pop()
        except driver.Error as error:
            raise DeviceError(f"{self.name} failed: {error}") from None

    def allocate(self, size: int) -> Buffer:
        with self.active():
            try:
                return driver.mem_alloc(max(size, 1))
            except driver.MemoryError:
                raise DeviceError(
                    f"{self.name} has no room for {size:,} more bytes. Use a smaller batch, layer or data set."
                ) from None

    def upload(self, buffer: Buffer, values: Values) -> None:
        if values.size:
            with self.active():
                # From pageable memory, the driver has taken the values when this returns.
                driver.memcpy_htod_async(buffer, values.reshape(-1), self.stream)

    def download(self, buffer: Buffer, values: Values) -> None:
        if values.size:
            with self.active():
                driver.memcpy_dtoh_async(values.reshape(-1), buffer, self.stream)
                self.stream.synchronize()

    def compile(self, source: str) -> bytes:
        return nvrtc.compile_cubin(source, self.architecture)[0]

    def load(self, binary: bytes, name: str) -> Kernel:
        with self.active():
            try:
                module = driver.module_from_buffer(binary)
            except driver.Error as error:
                raise StaleBinaryError(
                    f"The driver refuses a kernel ({error}). It may be older than NVRTC ({self.driver}). "
                    f"Update it, or for CUDA 12: {nvrtc.INSTALL_NVRTC_12}"
                ) from None
            function = module.get_function(name)
            return Kernel(function, function.get_attribute(driver.function_attribute.MAX_THREADS_PER_BLOCK), None)

    def bind(self, kernel: Kernel, buffers: Sequence[Buffer | None], groups: int, group_size: int) -> object:
        return _Launch(next(self._serials), kernel, buffers, groups, group_size)

    def submit(self, launches: tuple[Any, ...]) -> None:
        _FORKS.check()
        if launches and launches[0] in self._held:
            self._flush()
        self._held.update(dict.fromkeys(launches))
        if not self.replay:
            self._flush()

    def synchronize(self) -> None:
        with self.active():
            self.stream.synchronize()

    def _flush(self) -> None:
        with self.active():
            pass

    def _release(self) -> None:
        if not self._held:
            return
        launches, self._held = list(self._held), {}
        graphs, sequence = launches[0].graphs, tuple(launch.serial for launch in launches)
        if not self.replay or sequence not in graphs:
            if self.replay and len(graphs) < _MOST_SEQUENCES and len(launches) > 1:
                graphs[sequence] = None
            self._launch_each(launches)
            return
        graph = graphs[sequence] = graphs[sequence] or Graph(self.stream.handle, partial(self._launch_each, launches))
        graph.launch()

    def _launch_each(self, launches: list[_Launch]) -> None:
        for launch in launches:
            launch.function.prepared_async_call(launch.grid, launch.block, self.stream, *launch.pointers)
