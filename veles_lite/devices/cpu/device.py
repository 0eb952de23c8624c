"""The device: host memory, compiled kernels, and launches for the pool."""

import functools
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn
from weakref import WeakValueDictionary

import numpy as np

from veles_lite.array import MAX_ELEMENTS, Values
from veles_lite.devices import cache
from veles_lite.devices.cores import usable_cores
from veles_lite.devices.cpu import amx
from veles_lite.devices.cpu.library import Library
from veles_lite.devices.cpu.pool import MOST_THREADS, BoundLaunch, Pool
from veles_lite.devices.cpu.toolchain import POOL_FILE, Toolchain, entry_name, host_toolchain
from veles_lite.devices.device import (
    Buffer,
    CompileError,
    Kernel,
    KernelDevice,
    NeedsOpenCLError,
    StaleBinaryError,
    Target,
)
from veles_lite.errors import DeviceError
from veles_lite.locks import Lock

# Two cache lines, which some processors fetch as a pair.
_ALIGNMENT = 128
# Work-items run one after another, so any size would do. This is what CPU drivers allow.
_GROUP_LIMIT = 4096
# The compiler frees little between one kernel and the next.
_LARGEST_BATCH = 32
_STARTING = Lock()


class Function(NamedTuple):
    """A compiled kernel, which shares its library with those that it was compiled with."""

    library: Library
    symbol: str


class CPUDevice(KernelDevice):
    """Runs on `target.cores` threads, the caller's among them."""

    backend = "cpu"
    compiles_in_parallel = True

    def __init__(self, toolchain: Toolchain) -> None:
        super().__init__()
        self._toolchain, self.name, self.driver = toolchain, toolchain.processor, toolchain.version
        self.target = Target(
            shapes="cpu",
            width=toolchain.width,
            cores=min(usable_cores(), MOST_THREADS),
            group_limit=_GROUP_LIMIT,
            local_memory=2**19,
            largest_buffer=4 * MAX_ELEMENTS,
            dot_types=toolchain.dot_types,
            sums_pairs=toolchain.sums_pairs,
            has_neon=toolchain.architecture == "aarch64",
            argument_limit=256,  # each work-group is handed all of them, so more would cost time
        )
        self.may_use_amx = toolchain.has_amx and amx.request_permission()
        self._libraries: WeakValueDictionary[str, Library] = WeakValueDictionary()
        with _STARTING:
            self.pool = _process_pool()
        self.lock = self.pool.lock

    @property
    def compiler(self) -> str:
        return f"{self._toolchain.identity} {self._toolchain.header_digest}"

    @property
    def queue(self) -> NoReturn:
        raise _NotOpenCLError("it uses an OpenCL device's queue or context.")

    context = queue

    def use_threads(self, count: int) -> None:
        if count > MOST_THREADS:
            raise DeviceError(f"threads can be at most {MOST_THREADS}, not {count}.")
        self.target = replace(self.target, cores=count)

    def allocate(self, size: int) -> Buffer:
        try:
            memory = np.empty(size + _ALIGNMENT, np.uint8)
        except MemoryError:
            raise DeviceError(
                f"the host has no room for {size:,} more bytes. Use a smaller batch, layer or data set."
            ) from None
        return memory[-memory.ctypes.data % _ALIGNMENT :][:size]

    def region(self, buffer: Buffer, start: int, size: int) -> Buffer:
        return buffer[start : start + size]

    def host_buffer(self, memory: Values) -> Buffer:
        return memory

    def constant_buffer(self, values: Values) -> Buffer:
        return _as_bytes(np.require(values, requirements=["CONTIGUOUS", "ALIGNED"]))

    def upload(self, buffer: Buffer, values: Values) -> None:
        with self.lock:
            self.pool.synchronize()
            buffer[: values.nbytes] = _as_bytes(values)

    def download(self, buffer: Buffer, values: Values) -> None:
        with self.lock:
            self.pool.synchronize()
            _as_bytes(values)[:] = buffer[: values.nbytes]

    def copy(self, destination: Buffer, source: Buffer, size: int) -> None:
        self.upload(destination, source[:size])

    def compile(self, source: str) -> Function:
        return self.compile_together([source])[0]

    def compile_together(self, sources: Sequence[str]) -> list[Function]:
        try:
            library = Library(self._toolchain.build_kernels(sources))
        except CompileError as error:
            raise _in_our_words(error, sources[0]) from None
        library.store()
        return [Function(library, entry_name(place)) for place in range(len(sources))]

    def load(self, binary: Function, name: str) -> Kernel:
        binary.library.address(binary.symbol)  # a library that can't be loaded fails here, and not in `bind`
        return Kernel(binary, _GROUP_LIMIT, None)

    def bundle(self, kernels: Sequence[tuple[str, str]]) -> bytes:
        """Where in the cache these sources and names are compiled. It serves any process with the same `compiler`."""
        self.precompile(kernels)
        return b"\n".join(self._to_entry(self.kernel(*kernel).handle) for kernel in kernels)

    def load_bundle(self, bundle: bytes) -> list[Kernel]:
        """Raises StaleBinaryError if the cache has lost one of them."""
        kernels = []
        for entry in bundle.splitlines():
            if not (function := self._from_entry(entry)):
                raise StaleBinaryError("a kernel is no longer in the cache.")
            with self.lock:
                kernels.append(self.load(function, ""))
        return kernels

    def _batches(self, sources: list[str], threads: int) -> list[list[str]]:
        """Starting the compiler and the linker costs as much as a kernel. Sources of like length take a like time."""
        count = threads * math.ceil(len(sources) / (threads * _LARGEST_BATCH))
        batches: list[list[str]] = [[] for _ in range(min(count, len(sources)))]
        for source in sorted(sources, key=len, reverse=True):
            min(batches, key=lambda batch: sum(map(len, batch))).append(source)
        return batches

    def _to_entry(self, binary: Function) -> bytes:
        return f"{binary.library.digest} {binary.symbol}".encode()

    def _from_entry(self, entry: bytes) -> Function | None:
        digest, symbol = entry.decode().split()
        if not (library := self._libraries.get(digest) or Library.find(digest)):
            return None
        self._libraries[digest] = library
        return Function(library, symbol)

    def bind(
        self, kernel: Kernel, buffers: Sequence[Buffer | None], groups: int, group_size: int, sizes: Sequence[int] = ()
    ) -> object:
        pointers = [0 if buffer is None else buffer.ctypes.data for buffer in buffers]
        arguments = np.array([*pointers, *sizes], np.int64)
        return BoundLaunch.of(entry_of(kernel), arguments, groups, self.target.cores, owners=(kernel, buffers))

    def submit(self, launches: tuple[Any, ...]) -> None:
        self.pool.submit(launches, self.target.cores)
        if not self.replay:
            self.pool.flush()

    def submit_repeatedly(self, launches: tuple[Any, ...], times: int) -> None:
        self.pool.submit_repeatedly(launches, times, self.target.cores)

    def flush(self) -> None:
        with self.lock:
            self.pool.flush()

    def synchronize(self) -> None:
        with self.lock:
            self.pool.synchronize()


class _NotOpenCLError(NeedsOpenCLError, AttributeError):
    """Code that asks with `hasattr` gets its answer."""


@functools.cache
def _process_pool() -> Pool:
    toolchain = host_toolchain()
    text = toolchain.pool_text()
    key = f"library\n{toolchain.identity}\n{text}"
    if not ((digest := cache.find(key)) and (library := Library.find(digest.decode()))):
        library = Library(toolchain.build(text))
        library.store()
        cache.store(key, library.digest.encode())
    return Pool(library.share(POOL_FILE))


def entry_of(kernel: Kernel) -> int:
    """The address of the function that runs its work-groups."""
    function: Function = kernel.handle
    return function.library.address(function.symbol)


def _as_bytes(values: Values) -> Values:
    return values.reshape(-1).view(np.uint8)


def _in_our_words(error: CompileError, source: str) -> CompileError:
    """The compiler finds a wrong name or count in the call that ENTRY makes, which is no line of the user's."""
    name, count = re.findall(r"^ENTRY\((\w+), (\d+)", source, re.MULTILINE)[-1]
    if f"undeclared identifier '{name}'" in str(error):
        return CompileError(f"there is no kernel named {name!r} in the file.")
    if taken := re.search(r":1:\d+: error: too \w+ arguments to function call, expected (\d+)", str(error)):
        return CompileError(f"kernel {name!r} takes {taken[1]} arguments, but gets {count}.")
    return error
