"""Values that live on the host and on devices, and move only when a copy is stale."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from veles_lite import dlpack
from veles_lite.arithmetic import Arithmetic
from veles_lite.errors import BadFormatError, DeviceError, VelesError, shape_text

if TYPE_CHECKING:
    from veles_lite.devices.device import Buffer, Device, KernelDevice

Values = NDArray[Any]
Shape = tuple[int, ...]
Layout = tuple[Shape | None, np.dtype[Any]]

# Kernels index with 32-bit integers.
MAX_ELEMENTS = 2**31 - 1
_FLOAT32 = np.dtype(np.float32)
_CHANGES = [0]


class Tracing(Protocol):
    """What arrays tell the trace that is under way, so that it misses nothing that a function does with them."""

    def operand(self, array: Array) -> Any: ...

    def note_new(self, array: Array) -> None: ...

    def note_read(self, array: Array) -> None: ...

    def takes_write(self, array: Array, values: Any) -> bool:
        """Whether the write has become a part of each run."""


TRACE: ContextVar[Tracing | None] = ContextVar("trace", default=None)


def as_numbers(values: ArrayLike, what: str, *, complex_too: bool = False) -> Values:
    if not hasattr(values, "__array__") and hasattr(values, "__dlpack__"):
        values = np.from_dlpack(values)  # type: ignore[arg-type]
    refuse_masked(values, what)
    try:
        array = np.asarray(values)
    except ValueError:
        raise BadFormatError(
            f"{what} must be rectangular, but its rows differ in length. If they are sequences, pass Sequences(...)."
        ) from None
    if array.dtype.kind not in "biuf" and not (complex_too and array.dtype.kind == "c"):
        real = "real " if array.dtype.kind == "c" else ""
        raise BadFormatError(f"{what} must hold {real}numbers, not {array.dtype.name}.")
    return array


def refuse_masked(values: object, what: str) -> None:
    """numpy drops a masked array's mask without a word."""
    if isinstance(values, np.ndarray) and hasattr(values, "filled") and np.ma.is_masked(values):
        raise BadFormatError(f"{what} has masked entries, which would count as data. Replace them with its filled().")


def _device_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Devices hold float16 as float32."""
    return _FLOAT32 if dtype.char == "e" else dtype


@functools.lru_cache(1024)  # each pass of a training goes through the same few shapes
def _device_bytes(shape: Shape, dtype: np.dtype[Any]) -> int:
    count = math.prod(shape)
    most = MAX_ELEMENTS // 2 if dtype.kind == "c" else MAX_ELEMENTS  # kernels count both parts
    if count > most:
        raise BadFormatError(
            f"a {shape_text(shape)} array has {count:,} elements, and the limit is "
            f"{most:,}. Use a smaller batch or a smaller layer."
        )
    return count * _device_type(dtype).itemsize


class Array(Arithmetic):
    """`read()` gives the current values and `write(values)` sets them, wherever they were computed.

    An Array made without values takes its shape from `allocate` or from its first `write`.
    In a `forward` or a `jit` function, operators, `ops` and `write` act at each run. Elsewhere, operators give numpy
    arrays.

    Examples:
        >>> array = Array(np.zeros(3, np.float32))
        >>> array.write([1, 2, 3])
        >>> array.read().tolist()
        [1.0, 2.0, 3.0]
    """

    reshapings: ClassVar[list[int]] = [0]
    """It goes up whenever any array changes its shape or its buffer, so that one comparison tells that none has."""

    changes: ClassVar[list[int]] = _CHANGES
    """It goes up whenever a copy that a device has of any array is written, outdated or moved."""

    # Every call of a function makes arrays, so their first state lies in the class.
    dtype: np.dtype[Any] = _FLOAT32
    kept = False
    _shape: Shape | None = None
    layout: Layout = None, _FLOAT32
    _capacity = 0  # the bytes of each buffer
    _host: Values | None = None  # None while it is stale, or while nothing was written
    _lent: Values | None = None  # the host's memory, if another library may write to it
    _lent_buffers: tuple[Buffer, ...] = ()  # those that another library has the address of
    _is_borrowing = False
    fresh_on: tuple[KernelDevice, ...] = ()
    """The devices whose copy is current."""
    host_writes = 0
    version = 0
    """It goes up whenever anything writes the array."""
    expand: Callable[[], Values] | None = None
    """What makes its values for each read, after `compact`."""
    generation = 0
    """It goes up whenever the array drops its buffers, so that the launches that are bound to those check it."""
    is_constant = is_temporary = False
    takes_any_shape = False
    """Whether a write may change its shape."""
    elided: str | Array | None = None
    """If it was optimized away: why, or the array that has the same values."""

    def __init__(self, values: ArrayLike | None = None) -> None:
        if values is not None:
            self.write(values)

    @classmethod
    def constant(cls, values: Values) -> Self:
        """Wrap large values without copying them. They must not change while the Array is in use."""
        array = cls()
        array.allocate(values.shape, values.dtype)
        array.hold(np.require(values, requirements="C").view())
        array.is_constant = True
        return array

    @classmethod
    def computed(cls, compute: Callable[[], Values], shape: Sequence[int], dtype: DTypeLike) -> Self:
        """A constant that the host doesn't keep, but computes for each read."""
        array = cls.zeros(shape, dtype)
        array.compact(lambda: np.require(compute(), dtype, requirements="C"))
        array.is_constant = True
        return array

    @classmethod
    def zeros(cls, shape: Sequence[int], dtype: DTypeLike = np.float32) -> Self:
        array = cls()
        array.allocate(shape, dtype)
        return array

    @classmethod
    def temporary(cls, shape: Sequence[int], dtype: DTypeLike = np.float32) -> Self:
        """An array that only the launches of one program see. Its memory may serve others between its uses."""
        array = cls.zeros(shape, dtype)
        array.is_temporary = True
        return array

    @property
    def allocated(self) -> bool:
        return self._shape is not None

    @property
    def shape(self) -> Shape:
        if self._shape is None:
            raise BadFormatError("an array has no shape yet. Initialize the unit that makes it first.")
        return self._shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def allocate(self, shape: Sequence[int], dtype: DTypeLike = np.float32) -> None:
        """Give the array a shape and type. It then reads as zeros, unless it had both already."""
        if type(shape) is tuple and (shape, dtype) == self.layout:
            return
        shape = tuple(map(int, shape))
        if (shape, dtype := np.dtype(dtype)) != self.layout:
            self._lay_out(shape, dtype)
            if (trace := TRACE.get()) is not None:
                trace.note_new(self)

    def read(self) -> Values:
        """The current values. They are read-only, and later runs and writes leave them as they are."""
        if (trace := TRACE.get()) is not None:
            trace.note_read(self)
        values = (self.lend() if self._is_lent else self.peek()).copy()  # PyTorch writes even to what is read-only
        values.flags.writeable = False
        return values

    def write(self, values: ArrayLike) -> None:
        """Set all values from a copy of these."""
        if (trace := TRACE.get()) is not None and trace.takes_write(self, values):
            return
        values = as_numbers(values, "An Array", complex_too=True)
        if self._shape is None:
            self.allocate(values.shape, values.dtype.newbyteorder("="))
        elif self.takes_any_shape:
            self.allocate(values.shape, self.dtype)
        if values.shape != self._shape:
            raise BadFormatError(f"{shape_text(values.shape)} values don't fit a {shape_text(self.shape)} array.")
        if self.is_constant:
            raise BadFormatError("this array is constant, so it can't be written.")
        self._require_values()
        self.require_kind(values.dtype)
        own = values.astype(self.dtype, order="C")
        if self.dtype.kind in "biu" and values.dtype != self.dtype and np.count_nonzero(own != values):
            raise BadFormatError(f"some of the values are out of the range of {self.dtype.name}.")
        self.hold(own)
        self.host_writes += 1

    def keep(self) -> Self:
        """Keep the values readable: call it before `initialize`, which may otherwise optimize them away."""
        self.kept = True
        return self

    def buffer(self, device: KernelDevice, *, write: bool = False) -> Buffer:
        """The device's buffer with the current values, for code that calls the driver itself.

        Ask again for each launch, with `write=True` if the launch changes the values.
        """
        self._require_values()
        self.send(device)
        if write:
            self.written_on((device,))
        return self._buffers[device]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Values:
        """One copy, since PyTorch writes even to what is read-only. With `copy=False` it shares, as DLPack does."""
        if TRACE.get() is not None:
            return np.array(self.as_operand(), dtype, copy=copy or None)
        if copy is False:
            if self.is_constant or self.elided is not None:
                raise ValueError("this array's memory can't be shared.")
            return np.asarray(self.lend(), dtype, copy=False)
        values = np.asarray(self.lend().copy() if self._is_lent else self.copy_out(), dtype)
        values.flags.writeable = bool(copy)
        return values

    def __dlpack__(self, *, copy: bool | None = None, **options: Any) -> Any:
        """Of its buffer on a CUDA device, or else of the host's memory.

        The array sees what is written there until a function or a unit next uses it.
        """
        place = self.__dlpack_device__()
        if place[0] == dlpack.CUDA and options.get("dl_device") in (None, place):
            source = self._copy_on(self._cuda_device) if copy else self
            interface = source.__cuda_array_interface__  # it waits for the device, so any stream may go on
            return dlpack.cuda_capsule(interface, source._lent_buffers, place[1], options.get("max_version"))  # noqa: SLF001
        if copy or self.is_constant or self.elided is not None or TRACE.get() is not None:
            if copy is False:
                raise BufferError("this array's memory can't be shared.")
            return np.array(self).__dlpack__(**options)
        return self.lend().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return (dlpack.HOST, 0) if self._cuda_device is None else (dlpack.CUDA, self._cuda_device.index)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        """Of its buffer, if it lies on a CUDA device. Ask again for each use that writes to it."""
        if (device := self._cuda_device) is None:
            raise AttributeError("only an array that lies on a CUDA device has __cuda_array_interface__")
        if self._is_borrowing:
            self._host = None  # or it would leave the device
            self.give_back()
        buffer = self.buffer(device, write=True)
        if not any(buffer is own for own in self._lent_buffers):
            self._lent_buffers += (buffer,)
        device.synchronize()
        return {"version": 3, "shape": self.shape, "typestr": self.device_dtype.str, "data": (int(buffer), False)}

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the values, and nothing on a device."""
        has_values = self.allocated and not isinstance(self.elided, str)
        state = {"_host": self.peek() if has_values else None, "expand": None, "fresh_on": (), "elided": None}
        return vars(self) | state | {"_buffers": None, "_lent": None, "_lent_buffers": (), "_is_borrowing": False}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _buffers=WeakKeyDictionary())

    def __repr__(self) -> str:
        return f"Array({shape_text(self.shape)}, {self.dtype.name})" if self.allocated else "Array()"

    # The rest is for the engine, and may change.

    @property
    def device_dtype(self) -> np.dtype[Any]:
        return _device_type(self.dtype)

    @property
    def device_bytes(self) -> int:
        return self.size * self.device_dtype.itemsize

    @property
    def on_host(self) -> bool:
        """Whether reading it needs no device."""
        return self._host is not None

    @property
    def traced_shape(self) -> Shape:
        return self.shape

    def require_kind(self, dtype: np.dtype[Any]) -> None:
        """Refuses values that would lose their fractions or their imaginary parts."""
        if dtype.kind in "fc" and self.dtype.kind not in (dtype.kind, "c"):
            raise BadFormatError(f"{dtype.name} values don't fit an array of {self.dtype.name}.")

    def as_operand(self) -> Any:
        trace = TRACE.get()
        return self.read() if trace is None else trace.operand(self)

    def lend(self) -> Values:
        """Host memory that another library may write to. It is the only copy, until the engine takes its own."""
        if not self._is_lent:
            memory = self.copy_out()
            self.hold(memory.view())
            self._lent = memory
        assert self._lent is not None
        return self._lent

    def peek(self) -> Values:
        """As `read`, without a copy."""
        if self._lent is not None:
            self._take_back()
        if isinstance(self.elided, Array):
            return self.elided.peek().reshape(self.shape)
        self._require_values()
        if self.expand is not None:
            return self.expand()
        if self._lent_buffers and self._host is None and self.fresh_on:
            return self.copy_out()  # which another library could outdate at any time
        while (host := self._host) is None:
            self._download()
        return host

    def sample(self) -> Values:
        """Values that a kernel can be tried on, even before any were written, or if an earlier program keeps none."""
        return self.peek() if self.elided is None else np.zeros(self.shape, self.dtype)

    def copy_out(self) -> Values:
        """The values, in a numpy array that is the caller's own. From a device they come with one copy."""
        fresh_on = self.fresh_on
        if self._host is not None or not fresh_on or self.elided is not None:
            return np.array(self.peek())
        values = np.empty(self.shape, self.device_dtype)
        with fresh_on[0].lock:
            fresh_on[0].download(self._buffers[fresh_on[0]], values)
        return values.astype(self.dtype, copy=False)

    def resize(self, shape: Shape, dtype: np.dtype[Any] | None = None) -> None:
        """A quicker `allocate`, for sizes that are plain ints. An array that has no shape stays without one."""
        layout = shape, self.dtype if dtype is None else dtype
        if self._shape is not None and layout != self.layout:
            self._lay_out(*layout)

    def truncate(self, rows: int) -> None:
        """Keep only the first rows, where they lie."""
        self._shape, _ = self.layout = (rows, *self.shape[1:]), self.dtype
        self._host = None if self._host is None else self._host[:rows]
        Array.reshapings[0] += 1
        _CHANGES[0] += 1

    def take_from(self, other: Array, device: Device) -> None:
        """Take the values of an array of the same layout. If only this device has them, they stay there."""
        if other.on_host or other.elided is not None or device not in other.fresh_on:
            self.hold(other.peek().astype(self.dtype, copy=False))
            return
        (home,) = other.fresh_on
        with home.lock:
            home.copy(self.reserve(home), other.reserve(home), self.device_bytes)
            self.written_on((home,))

    def borrow_from(self, other: Array) -> None:
        """Take another array's values and its buffer. `give_back` must come before that one is written again."""
        self._shape, self.dtype = self.layout = other.layout
        self._host, self.fresh_on, self._is_borrowing = other._host, other.fresh_on, True
        for device in self.fresh_on:
            self._buffers[device] = other._buffers[device]

    def follow(self, other: Array) -> None:
        """Read another array's buffers in place of its own, which go. Call it again whenever that one has changed."""
        if any(self._buffers.get(device) is not other._buffers[device] for device in other.fresh_on):
            self.generation += 1
            Array.reshapings[0] += 1
        self._host, self.fresh_on = other._host, other.fresh_on
        self._buffers.update(other._buffers)
        self.version += 1
        _CHANGES[0] += 1

    def give_back(self) -> None:
        if not self._is_borrowing:
            return
        # Another thread may be reading it.
        with self.fresh_on[0].lock if self.fresh_on else nullcontext():
            borrowed, self._buffers, self._is_borrowing = self._buffers, WeakKeyDictionary(), False
            self.generation += 1
            Array.reshapings[0] += 1
            _CHANGES[0] += 1
            if self._host is not None:
                self.fresh_on = ()
            for device in self.fresh_on:
                device.copy(self.reserve(device), borrowed[device], self.device_bytes)

    def hold(self, values: Values) -> None:
        """Take these values without a copy or a check. Nothing may change them afterwards."""
        values.setflags(write=False)
        self._host, self.expand, self.fresh_on = values, None, ()
        self.version += 1
        _CHANGES[0] += 1

    def frozen(self) -> Self:
        """A constant one with the values that it has now."""
        other = copy.copy(self)
        other.is_constant, other.elided = True, self.elided if isinstance(self.elided, str) else None
        return other

    def compact(self, expand: Callable[[], Values]) -> None:
        """Let go of the values. Until the next write, `expand` makes them for each read."""
        was_on_a_device = bool(self.fresh_on)
        self._host, self.expand, self.fresh_on = None, expand, ()
        _CHANGES[0] += was_on_a_device

    @property
    def is_compact(self) -> bool:
        """Whether neither the host nor a device holds its values."""
        return self.expand is not None and not self.fresh_on

    def written_on(self, device: tuple[KernelDevice]) -> None:
        Array.all_written_on((self,), device)

    @staticmethod
    def all_written_on(arrays: Iterable[Array], device: tuple[KernelDevice], times: int = 1) -> None:
        for array in arrays:
            array._host, array.expand, array.fresh_on = None, None, device  # noqa: SLF001
            array.version += times
        _CHANGES[0] += 1

    def release(self) -> None:
        """Go back to having no shape."""
        if self._shape is not None:
            self._lay_out(None, self.dtype)

    def check_fits(self, device: KernelDevice) -> None:
        if self.device_bytes > device.target.largest_buffer:
            raise DeviceError(
                f"a {shape_text(self.shape)} array takes {self.device_bytes:,} bytes, and {device.name} allows "
                f"{device.target.largest_buffer:,} in one buffer. Use a smaller batch, layer or data set."
            )

    def reserve(self, device: KernelDevice) -> Buffer:
        """The device's buffer, whatever it holds."""
        if (buffer := self._buffers.get(device)) is None:
            self.check_fits(device)
            if self.is_constant:
                values = self.peek().astype(self.device_dtype, copy=False)
                buffer = self._buffers[device] = device.constant_buffer(values)
                self.fresh_on += (device,)
            else:
                buffer = self._buffers[device] = device.allocate(max(self._capacity, self.device_bytes))
        return buffer

    def send(self, device: KernelDevice) -> None:
        buffer = self.reserve(device)
        if device not in self.fresh_on:
            device.upload(buffer, self.peek().astype(self.device_dtype, order="C", copy=False))
            self.fresh_on += (device,)

    @functools.cached_property
    def _buffers(self) -> WeakKeyDictionary[KernelDevice, Buffer]:
        # Two threads may come here at once.
        buffers: WeakKeyDictionary[KernelDevice, Buffer] = vars(self).setdefault("_buffers", WeakKeyDictionary())
        return buffers

    @property
    def _cuda_device(self) -> Any:
        """The one whose buffer another library may have, if there is one."""
        if self.is_constant or self.elided is not None:
            return None
        return next((device for device in self.fresh_on if device.backend == "cuda"), None)

    def _copy_on(self, device: KernelDevice) -> Array:
        other = Array.zeros(self.shape, self.dtype)
        other.take_from(self, device)
        other.send(device)
        return other

    @property
    def _is_lent(self) -> bool:
        return self._lent is not None and self._host is not None and self._host.base is self._lent

    def _take_back(self) -> None:
        lent, self._lent = self._lent if self._is_lent else None, None
        if lent is not None:
            self.hold(lent.copy())

    def _download(self) -> None:
        fresh_on = self.fresh_on
        # Under the lock, no other thread's launch comes between the copy and remembering it.
        with fresh_on[0].lock if fresh_on else nullcontext():
            version, values = self.version, np.zeros(self.shape, self.device_dtype)
            if fresh_on:
                fresh_on[0].download(self._buffers[fresh_on[0]], values)
            host = values.astype(self.dtype, copy=False)
            host.flags.writeable = False
            if self._host is None and self.version == version and self.fresh_on == fresh_on:  # a write takes no lock
                self._host = host

    def _require_values(self) -> None:
        if self.elided is not None:
            why = self.elided if isinstance(self.elided, str) else "it is a view of another array"
            advice = " Call its keep() before initialize, or link a unit to it." * ("`parts`" not in why)
            raise VelesError(f"This array's values aren't kept: {why}.{advice}")

    def _lay_out(self, shape: Shape | None, dtype: np.dtype[Any]) -> None:
        """The values go. Buffers stay while they are large enough, so that a smaller batch takes no more memory."""
        size = 0 if shape is None else _device_bytes(shape, dtype)
        Array.reshapings[0] += self._shape is not None
        self._shape, self.dtype = self.layout = shape, dtype
        if shape is None or self.is_constant or size > self._capacity:
            self._buffers.clear()
            self._capacity = size
            self.generation += 1
        self._host, self.expand, self.fresh_on = None, None, ()
        self.version += 1
        _CHANGES[0] += 1
