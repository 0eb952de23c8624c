"""What every device offers."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import DTypeLike

from veles_lite.array import Array, Values
from veles_lite.devices import cache
from veles_lite.devices.cores import usable_cores
from veles_lite.errors import DeviceError
from veles_lite.locks import Lock

if TYPE_CHECKING:
    from veles_lite.kernels.launch import Launch
    from veles_lite.trust.trials import Trials

Buffer = Any
Binary = Any
"""A compiled kernel. A driver's is bytes."""
Backend = Literal["numpy", "cpu", "opencl", "cuda"]
Kind = Literal["discrete GPU", "integrated GPU", "CPU", "simulator"]
# A long search compiles ever new shapes. Launches hold their own kernels, so the device needn't hold them all.
_KERNELS_KEPT = 2048
_FEWEST_LANES = 4
_FLOAT32 = np.dtype(np.float32)
ALL_TYPES = frozenset(
    ["bool", "float32", "float64", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))]
)
LAUNCHES_AHEAD = 256
"""The host stays at most two such stretches ahead of a GPU, so that progress is true and Ctrl-C is prompt."""


@dataclass(frozen=True)
class Target:
    """What kernels are shaped for. Replace a device's `target` to try other shapes on it."""

    shapes: Literal["cpu", "gpu"]
    width: int
    """Floats in a vector: 4, 8 or 16 for CPU shapes, and 1 for GPU shapes."""
    cores: int
    group_limit: int
    local_memory: int
    largest_buffer: int
    dot_types: frozenset[str] = frozenset()
    """The types that it has dot-product instructions for: "tf32", "bfloat16", "int8", or "uint8" times int8."""
    sums_pairs: bool = False
    """Whether the best that it has for bytes is AVX2's sum of two products, which can saturate."""
    has_amx: bool = False
    """Whether words of bfloat16 and of bytes are multiplied on Intel's AMX."""
    has_neon: bool = False
    """Whether its vectors are those of 64-bit Arm."""
    precision: str = "float32"
    """What the products at hand are to multiply in."""
    argument_limit: int = 128
    """How many arrays a kernel can take. OpenCL promises 1024 bytes of arguments."""
    free: tuple[int, ...] = ()
    """The markers of the sizes that the program at hand leaves free. See kernels/free_sizes.py."""
    types: frozenset[str] = field(default_factory=lambda: ALL_TYPES)
    """The names of the types that its kernels can compute in."""
    dtype: np.dtype[Any] = _FLOAT32
    """What the kernel at hand has in the place of floats."""
    dynamic_local_memory: int = 0
    """On CUDA: the most local memory that a launch can ask for."""

    def for_type(self, dtype: DTypeLike) -> Target:
        """For a kernel that has this type in the place of floats. Half as many numbers of 64 bits fit anywhere."""
        dtype = np.dtype(dtype)
        if dtype == self.dtype:
            return self
        other = replace(self, dtype=dtype, precision="float32")
        if dtype.itemsize < 8:
            return other
        width = self.width // 2 if self.width > _FEWEST_LANES else self.width
        return replace(other, width=width, local_memory=self.local_memory // 2)

    @property
    def has_tensor_cores(self) -> bool:
        """Whether it is a GPU with tensor cores for `precision`."""
        return self.shapes == "gpu" and self.precision in self.dot_types


@dataclass(frozen=True)
class Kernel:
    handle: Any
    group_limit: int
    """The largest work-group that this compiled kernel can run in."""
    arguments: int | None
    """How many arguments it takes, if the driver tells."""
    dynamic_local_bytes: int = 0


@dataclass
class Tuning:
    """How hard to look for the fastest variant of each kernel. See kernels/tuning.py."""

    variants: int = 4
    seconds: float = 3.0
    """In any minute. What is left over has its turn in a later run."""
    spent: float = 0.0
    since: float = -math.inf
    gains: list[tuple[float, float]] = field(default_factory=list)
    """For each kernel that this process has tuned, the seconds of the model's choice and of the fastest."""


class Device:
    """Where units compute."""

    backend: ClassVar[Backend]
    name: str
    driver: str
    kind: Kind = "CPU"
    reason = ""
    """Why `open_device` chose this one."""
    dtype: np.dtype[Any] = np.dtype(np.float32)
    fallback: Callable[[], Device] | None = None
    """If "auto" chose this one: opens what it would have taken next, for units that this one can't run."""

    def flush(self) -> None:
        """Start what was submitted, without waiting for it."""

    def synchronize(self) -> None:
        """Wait until all launched work is done."""

    def active(self) -> AbstractContextManager[None]:
        """While this lasts, code may call the device's driver itself, after all that was submitted."""
        return nullcontext()

    def __str__(self) -> str:
        return f"{self.backend}: {self.name} ({self.driver})"

    def __repr__(self) -> str:
        return f"<{self}>"


class NumpyDevice(Device):
    """The host. With `dtype=float64` it serves as the reference for the others."""

    backend = "numpy"

    def __init__(self, dtype: DTypeLike = np.float32) -> None:
        self.dtype = np.dtype(dtype)
        self.name, self.driver = f"CPU, {self.dtype.name}", f"numpy {np.__version__}"


class KernelDevice(Device, ABC):
    """A device with its own memory, which runs compiled kernels in the order they were submitted."""

    target: Target
    replay = True
    """Whether a sequence of launches that recurs may be recorded, and then launched as one."""
    compiles_in_parallel: ClassVar[bool] = False
    serial = ""
    """Tells it from other devices of the same name, if the driver can."""
    number = 0
    """Its index among its backend's devices."""
    trials: Trials | None = None
    """With it, each program is tried before its first run."""
    may_use_amx = False
    """Whether it has Intel's AMX, and the system permits that. The target says so once it has passed a trial."""
    pending_trial: Callable[[KernelDevice], None] | None = None
    """Of instructions for words. If they pass, it adds them to the target."""
    reopen: Callable[[], Device] | None = None
    """Opens the same kind of device in any process."""
    tuning: Tuning | None = None
    """Without it, kernels get the tiles that a model predicts to be fastest."""

    def __init__(self) -> None:
        self.lock = Lock()
        """Threads that share the device take turns at it."""
        self._kernels: dict[tuple[str, str], Kernel] = {}
        self._binaries: dict[str, Binary] = {}
        self._scratch: tuple[int, Buffer] = (-1, None)

    def try_word_instructions(self) -> None:
        """Before a product in bfloat16 or of bytes is planned."""
        if (trial := self.pending_trial) is not None:
            trial(self)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds only what was asked for, such as "auto", and opens that where it is loaded."""
        if self.reopen is None:
            raise DeviceError(f"{self} can't be pickled, since it doesn't come from open_device.")
        return self.reopen, ()

    @abstractmethod
    def allocate(self, size: int) -> Buffer:
        """A buffer of so many bytes."""

    @abstractmethod
    def region(self, buffer: Buffer, start: int, size: int) -> Buffer:
        """So many bytes of a buffer, from a multiple of 4096 on."""

    def host_buffer(self, memory: Values) -> Buffer:
        """On a CPU: a buffer that is these bytes of the host's."""
        raise DeviceError(f"{self.name} can't compute in the host's memory.")

    @abstractmethod
    def upload(self, buffer: Buffer, values: Values) -> None: ...

    @abstractmethod
    def download(self, buffer: Buffer, values: Values) -> None: ...

    @abstractmethod
    def copy(self, destination: Buffer, source: Buffer, size: int) -> None:
        """Copies so many bytes, after all that was submitted."""

    @abstractmethod
    def compile(self, source: str) -> Binary: ...

    def compile_together(self, sources: Sequence[str]) -> list[Binary]:
        return [*map(self.compile, sources)]

    @abstractmethod
    def load(self, binary: Binary, name: str) -> Kernel: ...

    @abstractmethod
    def bind(
        self, kernel: Kernel, buffers: Sequence[Buffer | None], groups: int, group_size: int, sizes: Sequence[int] = ()
    ) -> object:
        """Fix a launch's arguments once, for `submit`. Only cpu needs `sizes`, which others are compiled with."""

    def annotate(self, bound: object, launch: Launch, is_private: Callable[[Array], bool]) -> object:
        """What `bind` gave, for a device that checks or reorders launches, and so must know their buffers' uses."""
        return bound

    @abstractmethod
    def submit(self, launches: tuple[Any, ...]) -> None:
        """Queue bound launches, without waiting for them. The caller holds `lock`."""

    def submit_repeatedly(self, launches: tuple[Any, ...], times: int) -> None:
        for _ in range(times):
            self.submit(launches)

    def use_threads(self, count: int) -> None:
        """On a CPU, cut the work for so many threads. Call it before any unit is initialized."""
        if self.kind == "CPU":
            self.target = replace(self.target, cores=min(self.target.cores, count))

    def constant_buffer(self, values: Values) -> Buffer:
        """A buffer with values that never change. A device that can see host memory needs no copy."""
        buffer = self.allocate(values.nbytes)
        self.upload(buffer, values)
        return buffer

    def staging(self, count: int, dtype: DTypeLike = np.float32) -> Values:
        """So many numbers of host memory, which copies reach fastest. An upload from there may still be under way."""
        return np.empty(count, dtype)

    def start_download(self, buffer: Buffer, values: Values) -> Callable[[], None]:
        """Queue a copy into staging memory. Calling the result waits for it, and not for what was queued after it."""
        self.download(buffer, values)
        return lambda: None

    def scratch(self, size: int) -> Buffer:
        """Working memory that lasts for one launch. Launches share it, which keeps it in the caches."""
        with self.lock:
            if size > self._scratch[0]:
                self._scratch = (size, self.allocate(size))
            return self._scratch[1]

    def kernel(self, source: str, name: str) -> Kernel:
        """Compile a kernel, or find it in memory or on disk."""
        with self.lock:
            if (source, name) not in self._kernels:
                binary = self._binaries.pop(source, None) or self._find(source) or self._build([source])[0]
                try:
                    kernel = self.load(binary, name)
                except StaleBinaryError:
                    kernel = self.load(self._build([source])[0], name)
                self._kernels[source, name] = kernel
                if len(self._kernels) > _KERNELS_KEPT:
                    del self._kernels[next(iter(self._kernels))]
            return self._kernels[source, name]

    def precompile(self, kernels: Iterable[tuple[str, str]]) -> None:
        """Get ready for `kernel` calls with these sources and names, on all cores. Those calls report the errors."""
        if not self.compiles_in_parallel:
            return
        missing: dict[str, None] = {}
        for source, name in kernels:
            if (source, name) not in self._kernels and source not in self._binaries and source not in missing:
                if binary := self._find(source):
                    self._binaries[source] = binary
                else:
                    missing[source] = None
        if missing:
            from concurrent.futures import ThreadPoolExecutor  # a warm start needs none

            count = min(self.target.cores, usable_cores())
            with ThreadPoolExecutor(count, "veles-lite-compile") as threads:
                batches = self._batches([*missing], count)
                list(threads.map(self._prepare, batches))
                # One faulty kernel fails its whole batch.
                failed = [batch for batch in batches if len(batch) > 1 and batch[0] not in self._binaries]
                list(threads.map(self._prepare, [[source] for batch in failed for source in batch]))

    def _batches(self, sources: list[str], threads: int) -> list[list[str]]:
        """The sources that are to be compiled together."""
        return [[source] for source in sources]

    def _prepare(self, sources: list[str]) -> None:
        with suppress(DeviceError):
            self._binaries.update(zip(sources, self._build(sources), strict=True))

    def _build(self, sources: Sequence[str]) -> list[Binary]:
        binaries = self.compile_together(sources)
        for source, binary in zip(sources, binaries, strict=True):
            cache.store(self._key(source), self._to_entry(binary))
        return binaries

    def _find(self, source: str) -> Binary | None:
        entry = cache.find(self._key(source))
        return self._from_entry(entry) if entry else None

    def _key(self, source: str) -> str:
        return f"{self}\n{self.compiler}\n{source}"

    def _to_entry(self, binary: Binary) -> bytes:
        """What the cache keeps for a kernel."""
        return bytes(binary)

    def _from_entry(self, entry: bytes) -> Binary | None:
        return entry

    @property
    @abstractmethod
    def compiler(self) -> str:
        """All that a compiled kernel depends on, besides its source."""


class CompileError(DeviceError):
    """A compiler refuses a kernel. Either may be faulty, or the kernel may use more than that device has."""


class DriverFaultError(DeviceError):
    """The driver can't compile at all, or in a trial one of our kernels has crashed, hung or given wrong results."""


class NoRoomError(DeviceError):
    """The device's memory is full."""


class NeedsOpenCLError(DeviceError):
    """A sound unit that the cpu device can't run."""

    def __str__(self) -> str:
        return f"{super().__str__()} The cpu device can't run that. Use the device auto or opencl."


class MissingTypeError(DeviceError):
    """A kernel needs a type that isn't among its target's `types`."""


class StaleBinaryError(DeviceError):
    """The driver refuses a binary, as it may after an update that kept its version number."""


@dataclass(frozen=True)
class Candidate:
    """A device that a driver lists. Only opening it shows whether it works."""

    backend: Backend
    name: str
    kind: Kind
    open: Callable[[], Device]
    platform: str = ""
    """Two drivers may list the same hardware."""
    number: int = 0
    """Its index among its backend's."""
