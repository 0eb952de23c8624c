"""The seam under the CUDA device: a context, a stream and memory, by pycuda if installed, or by cuda-bindings."""

import atexit
import weakref
from functools import cache
from typing import Any, Protocol, Self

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

    def new_stream(self) -> tuple[Any, int]:
        """A blocking stream, and its handle."""

    def allocate(self, size: int) -> Buffer:
        """It is freed with its last reference, and `int` gives its address."""

    def upload(self, buffer: Buffer, values: Values) -> None:
        """Queues the copy. From pageable memory, the driver has taken the values when this returns."""

    def download(self, buffer: Buffer, values: Values) -> None:
        """Queues the copy."""

    def copy(self, destination: Buffer, source: Buffer, size: int) -> None:
        """Queues the copy."""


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

    def new_stream(self) -> tuple[Any, int]:
        stream = self._cuda.Stream()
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

    def new_stream(self) -> tuple[Any, int]:
        stream = call("cuStreamCreate", 0)
        return stream, int(stream)

    def allocate(self, size: int) -> Buffer:
        return Owned(call("cuMemAlloc", size), "cuMemFree")

    def upload(self, buffer: Buffer, values: Values) -> None:
        call("cuMemcpyHtoDAsync", buffer.handle, values.ctypes.data, values.nbytes, self.stream)

    def download(self, buffer: Buffer, values: Values) -> None:
        call("cuMemcpyDtoHAsync", values.ctypes.data, buffer.handle, values.nbytes, self.stream)

    def copy(self, destination: Buffer, source: Buffer, size: int) -> None:
        call("cuMemcpyDtoDAsync", destination.handle, source.handle, size, self.stream)
