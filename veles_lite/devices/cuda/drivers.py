"""The seam under the CUDA device: contexts, memory and launches, by pycuda if it is installed, or by cuda-bindings."""

import atexit
import weakref
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, Protocol, Self

import numpy as np
from cuda.bindings import driver as cu

from veles_lite.array import Values
from veles_lite.devices.cuda import FORKS
from veles_lite.devices.cuda.calls import DriverError, call
from veles_lite.devices.device import Buffer


class Driver(Protocol):
    """A GPU's primary context, and one stream in it. All but `push` need the context to be current."""

    name: str
    errors: tuple[type[Exception], ...]
    context: Any
    stream: Any
    """These two are the library's own objects, for units that call it."""

    def push(self) -> None: ...

    def pop(self) -> None: ...

    def new_stream(self, flags: int) -> tuple[Any, int]:
        """A stream, and its handle."""

    def allocate(self, size: int) -> Buffer:
        """It is freed with its last reference, and `int` gives its address."""

    def upload(self, buffer: Buffer, values: Values) -> None:
        """Queues the copy. From pageable memory, the driver has taken the values when this returns."""

    def download(self, buffer: Buffer, values: Values) -> None:
        """Queues the copy."""

    def copy(self, destination: Buffer, source: Buffer, size: int) -> None:
        """Queues the copy."""

    def load(self, cubin: bytes, name: str) -> tuple[Any, int]:
        """A kernel, and the most threads that a block of it can have."""

    def allow_shared(self, kernel: Any, size: int) -> None:
        """Lets it have so many bytes of dynamic shared memory."""

    def bind(
        self, kernel: Any, pointers: Sequence[int], blocks: int, threads: int, shared: int
    ) -> Callable[[Any], object]:
        """What launches it on a stream."""


def open_driver(index: int) -> Driver:
    try:
        return PyCuda(index)
    except ImportError:
        return Bindings(index)


class PyCuda:
    name, stream = "pycuda", None

    def __init__(self, index: int) -> None:
        import pycuda.driver

        self._cuda, self.context = pycuda.driver, _pycuda_context(index)
        self.errors: tuple[type[Exception], ...] = (pycuda.driver.Error, DriverError)

    def push(self) -> None:
        self.context.push()

    def pop(self) -> None:
        self.context.pop()

    def new_stream(self, flags: int) -> tuple[Any, int]:
        stream = self._cuda.Stream(flags)
        return stream, stream.handle

    def allocate(self, size: int) -> Buffer:
        try:
            return self._cuda.mem_alloc(size)
        except self._cuda.MemoryError as error:
            raise DriverError(str(error), out_of_memory=True) from None

    def upload(self, buffer: Buffer, values: Values) -> None:
        self._cuda.memcpy_htod_async(buffer, values, self.stream)

    def download(self, buffer: Buffer, values: Values) -> None:
        self._cuda.memcpy_dtoh_async(values, buffer, self.stream)

    def copy(self, destination: Buffer, source: Buffer, size: int) -> None:
        self._cuda.memcpy_dtod_async(destination, source, size, self.stream)

    def load(self, cubin: bytes, name: str) -> tuple[Any, int]:
        kernel = self._cuda.module_from_buffer(cubin).get_function(name)
        return kernel, kernel.get_attribute(self._cuda.function_attribute.MAX_THREADS_PER_BLOCK)

    def allow_shared(self, kernel: Any, size: int) -> None:
        kernel.set_attribute(self._cuda.function_attribute.MAX_DYNAMIC_SHARED_SIZE_BYTES, size)

    def bind(
        self, kernel: Any, pointers: Sequence[int], blocks: int, threads: int, shared: int
    ) -> Callable[[Any], object]:
        launch = partial(kernel.prepare("P" * len(pointers)).prepared_async_call, (blocks, 1), (threads, 1, 1))
        return lambda stream: launch(stream, *pointers, shared_size=shared)


@cache
def _pycuda_context(index: int) -> Any:
    import pycuda.driver

    pycuda.driver.init()
    context = pycuda.driver.Device(index).retain_primary_context()
    # Left to its destructor, pycuda would release it as an ordinary context, and warn.
    atexit.register(lambda: FORKS.inherited or context.detach())
    return context


class Owned:
    """A handle that the driver's function `release` gets with the last reference, in whichever thread that goes."""

    def __init__(self, handle: Any, release: str) -> None:
        self.handle = handle
        # At exit the context may be gone already, and takes all of its handles with it.
        weakref.finalize(self, _release, call("cuCtxGetCurrent"), release, handle).atexit = False

    def __int__(self) -> int:
        return int(self.handle)


class Region(int):
    """An address inside a buffer, which it keeps alive. Both libraries take it where they take their own buffers."""

    owner: Buffer

    def __new__(cls, owner: Buffer, start: int) -> Self:
        region = super().__new__(cls, int(owner) + start)
        region.owner = owner
        return region

    @property
    def handle(self) -> int:
        return int(self)

    gpudata = handle


def _release(context: Any, release: str, handle: Any) -> None:
    if not FORKS.inherited:
        cu.cuCtxPushCurrent(context)
        getattr(cu, release)(handle)
        cu.cuCtxPopCurrent()


class Bindings:
    name, stream = "cuda-bindings", None
    errors: tuple[type[Exception], ...] = (DriverError,)

    def __init__(self, index: int) -> None:
        self.context = call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", index))

    def push(self) -> None:
        call("cuCtxPushCurrent", self.context)

    def pop(self) -> None:
        call("cuCtxPopCurrent")

    def new_stream(self, flags: int) -> tuple[Any, int]:
        stream = call("cuStreamCreate", flags)
        return stream, int(stream)

    def allocate(self, size: int) -> Buffer:
        return Owned(call("cuMemAlloc", size), "cuMemFree")

    def upload(self, buffer: Buffer, values: Values) -> None:
        call("cuMemcpyHtoDAsync", buffer.handle, values.ctypes.data, values.nbytes, self.stream)

    def download(self, buffer: Buffer, values: Values) -> None:
        call("cuMemcpyDtoHAsync", values.ctypes.data, buffer.handle, values.nbytes, self.stream)

    def copy(self, destination: Buffer, source: Buffer, size: int) -> None:
        call("cuMemcpyDtoDAsync", destination.handle, source.handle, size, self.stream)

    def load(self, cubin: bytes, name: str) -> tuple[Any, int]:
        module = Owned(call("cuModuleLoadData", cubin), "cuModuleUnload")
        function = call("cuModuleGetFunction", module.handle, name.encode())
        limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK
        return (function, module), call("cuFuncGetAttribute", limit, function)

    def allow_shared(self, kernel: Any, size: int) -> None:
        limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        call("cuFuncSetAttribute", kernel[0], limit, size)

    def bind(
        self, kernel: Any, pointers: Sequence[int], blocks: int, threads: int, shared: int
    ) -> Callable[[Any], object]:
        # The driver takes the address of each argument. Those come first, and the arguments after them.
        table = np.array([*pointers, *pointers], np.uintp)
        table[: len(pointers)] = table.ctypes.data + table.itemsize * np.arange(len(pointers), len(table))
        shape = blocks, 1, 1, threads, 1, 1
        return lambda stream: call("cuLaunchKernel", kernel[0], *shape, shared, stream, table.ctypes.data, 0)
