"""The device: host memory, compiled kernels, and launches for the pool."""

import ctypes
import functools
import marshal
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from veles_lite.array import MAX_ELEMENTS, Values
from veles_lite.devices import cache
from veles_lite.devices.cores import usable_cores
from veles_lite.devices.cpu import library
from veles_lite.devices.cpu.pool import MOST_THREADS, BoundLaunch, Pool
from veles_lite.devices.cpu.toolchain import POOL_FILE, Toolchain, host_toolchain
from veles_lite.devices.device import Buffer, CompileError, Kernel, KernelDevice, NeedsOpenCLError, Target
from veles_lite.errors import DeviceError
from veles_lite.locks import Lock

# Two cache lines, which some processors fetch as a pair.
_ALIGNMENT = 128
# Work-items run one after another, so any size would do. This is what CPU drivers allow.
_GROUP_LIMIT = 4096
_STARTING = Lock()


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
            argument_limit=256,  # each work-group is handed all of them, so more would cost time
        )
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

    def compile(self, source: str) -> bytes:
        try:
            return self._toolchain.build_kernel(self._toolchain.kernel_text(source))
        except CompileError as error:
            raise _in_our_words(error, source) from None

    def load(self, binary: bytes, name: str) -> Kernel:
        return Kernel(library.load(binary, "kernel.dll"), _GROUP_LIMIT, None)

    def bundle(self, kernels: Sequence[tuple[str, str]]) -> bytes:
        """The machine code for these sources and names, which `load_bundle` takes in any process with this compiler."""
        self.precompile(kernels)
        return marshal.dumps([self._binary(source) for source, _ in kernels])

    def load_bundle(self, bundle: bytes) -> list[Kernel]:
        return [self.load(binary, "") for binary in marshal.loads(bundle)]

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
    binary = cache.fetch(f"{toolchain.identity}\n{text}", lambda: toolchain.build(text))
    return Pool(library.load(binary, POOL_FILE, shared=True))


def entry_of(kernel: Kernel) -> int:
    """The address of the function that runs its work-groups."""
    return ctypes.addressof(ctypes.c_char.in_dll(kernel.handle, "veles_entry"))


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
