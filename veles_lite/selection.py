"""Choosing a device by a short text such as "auto" or "opencl:gpu"."""

import ctypes
import itertools
import logging
import sys
import typing
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib import import_module
from numbers import Integral
from weakref import WeakValueDictionary

import numpy as np

from veles_lite.devices.device import (
    Backend,
    Candidate,
    CompileError,
    Device,
    KernelDevice,
    Kind,
    MissingTypeError,
    NeedsOpenCLError,
    NumpyDevice,
    Tuning,
)
from veles_lite.devices.opencl_drivers import may_have_a_gpu
from veles_lite.errors import DeviceError, suggest
from veles_lite.locks import Lock

BACKENDS: tuple[Backend, ...] = ("cuda", "opencl", "cpu", "numpy")
"""In the order that "auto" tries them, except that OpenCL's CPUs come after "cpu"."""
_TITLES = {"cuda": "CUDA", "opencl": "OpenCL", "cpu": "The cpu device"}
_INSTALL = {
    "cuda": "Install it with: pip install '.[cuda13]' in a checkout, or '.[cuda12]' if nvidia-smi shows CUDA 12.",
    "opencl": "Install it with: pip install pyopencl",
    "cpu": "Install its compiler with: pip install 'ziglang<0.18'",
}

log = logging.getLogger("veles_lite")
_SHARED: WeakValueDictionary[str, Device] = WeakValueDictionary()
_OPENING = Lock()


class _UnusedGpuError(DeviceError):
    """NVIDIA's driver is installed, so the user expects its GPU to be used."""


@dataclass(frozen=True)
class _Request:
    spec: str
    backends: tuple[Backend, ...]
    choice: str
    automatic: bool
    replay: bool
    local_rank: int
    threads: int | None
    tune: bool


def open_device(
    spec: str = "auto", *, replay: bool = True, local_rank: int = 0, threads: int | None = None, tune: bool = True
) -> Device:
    """Open the first device that matches and really works.

    `spec` is "auto", "cpu", "numpy", "opencl" or "cuda", optionally followed by a colon and an index, "gpu", "cpu" or
    part of a name. "numpy:float64" computes in double precision. The result's `reason` says why it was chosen.
    With `replay=False`, launches go to the device unit by unit instead of a step at a time. Processes on one machine
    that each pass their own `local_rank` take the matching devices of one kind in turn. `threads` is how many the
    cpu device runs on, by default one for each core that the process may use. With `tune=False`, a GPU takes no
    time to find its fastest kernels, and ignores those that it has found. The results are the same to the bit.

    Examples:
        >>> open_device("numpy:float64").dtype.name
        'float64'
    """
    backend, _, choice = str(spec).strip().lower().partition(":")
    if backend not in ("auto", *BACKENDS):
        names = ", ".join(["auto", *BACKENDS])
        raise DeviceError(f"There is no device {spec!r}. Choose from {names}.{suggest(backend, ['auto', *BACKENDS])}")
    if threads is not None and (not isinstance(threads, Integral) or threads < 1):
        raise DeviceError(f"threads must be a whole number from 1 up, not {threads!r}.")
    if (backend, choice) == ("numpy", "float64"):
        return NumpyDevice(np.float64)
    backends = tuple(name for name in BACKENDS if backend in ("auto", name))
    return _open_first(_Request(spec, backends, choice, backend == "auto", replay, local_rank, threads, tune))


def as_device(device: Device | str) -> Device:
    return device if isinstance(device, Device) else open_device(device)


def shared_device(device: Device | str) -> Device:
    """Functions and layers that name the same device get the same one, so that arrays needn't cross between them."""
    if isinstance(device, Device):
        return device
    with _OPENING:
        opened = _SHARED[device] = _SHARED.get(device) or open_device(device)
    return opened


def with_fallback(device: Device, initialize: Callable[[Device], None]) -> None:
    """Initialize units on the device. If "auto" chose it and it can't run them, do so on what "auto" has next."""
    try:
        initialize(device)
        return
    except (NeedsOpenCLError, CompileError, MissingTypeError) as error:
        if device.fallback is None:
            raise
        other = device.fallback()
        if isinstance(error, CompileError) and other.backend == "numpy":
            raise  # numpy would hide a faulty kernel
        cause = f"{error.where}: {error.args[0]}"
    initialize(other)
    log = logging.getLogger("veles_lite.run")
    log.warning("Using %s, not the %s device, because of %s", other, device.backend, cause)


def list_candidates(backend: Backend) -> list[Candidate]:
    """What a backend's drivers list, in the order that indices count. Raises if that is nothing."""
    if backend == "numpy":
        return [Candidate("numpy", "the host", "CPU", NumpyDevice)]
    if backend == "cuda" and not _has_nvidias_driver():
        raise DeviceError("NVIDIA's driver isn't installed.")
    failure = _UnusedGpuError if backend == "cuda" else DeviceError
    try:
        found: list[Candidate] = import_module(f"veles_lite.devices.{backend}").candidates()
    except (ImportError, OSError) as error:
        raise failure(f"{_TITLES[backend]} can't be loaded ({error}). {_INSTALL[backend]}") from None
    except DeviceError as error:
        raise failure(str(error)) from None
    return sorted(found, key=lambda candidate: typing.get_args(Kind).index(candidate.kind))


def _has_nvidias_driver() -> bool:
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return True


def open_working(candidate: Candidate, threads: int | None = None) -> Device:
    device = candidate.open()
    device.kind = candidate.kind
    if isinstance(device, KernelDevice):
        if threads is not None:
            device.use_threads(int(threads))
        if device.backend != "cpu":  # which has just built and started its pool of threads
            _probe(device)
    return device


def _probe(device: KernelDevice) -> None:
    """Drivers also list devices that they can't compile for."""
    from veles_lite.array import Array
    from veles_lite.kernels.launch import Launch
    from veles_lite.kernels.program import Program

    squares = Array.zeros([5], np.int32)
    Program(device, lambda _: [Launch("probe.cl", grid=5, writes=[squares], constants={"COUNT": 5})]).run()
    if squares.read().tolist() != [0, 1, 4, 9, 16]:
        raise DeviceError("It gave a wrong result for a test kernel. Update its driver.")


def _open_first(request: _Request) -> Device:
    passed_over: list[str] = []
    broken: list[str] = []
    for candidate in _in_turn(_matching(request, passed_over, broken), request.local_rank):
        try:
            device = open_working(candidate, request.threads)
        except DeviceError as error:
            passed_over.append(f"{candidate.name}: {error}")
            broken += passed_over[-1:] if candidate.kind != "CPU" or candidate.backend == "cpu" else []
            continue
        if isinstance(device, KernelDevice):
            device.replay, device.reopen = request.replay, partial(shared_device, request.spec)
            device.tuning = Tuning() if request.tune and device.kind.endswith("GPU") else None
        if request.automatic and candidate.backend != "numpy":
            others = ("opencl", "numpy") if candidate.backend == "cpu" else ("cpu", "numpy")
            rest = tuple(name for name in request.backends if name in others)
            device.fallback = cache(partial(_open_first, replace(request, backends=rest, choice="")))
        slowest = request.automatic and candidate.backend == "numpy"
        device.reason = " ".join([_reason(candidate, request), *(passed_over if slowest else broken)])
        log.log(logging.WARNING if slowest or broken else logging.INFO, "Using %s. %s", device, device.reason)
        return device
    reasons = (f"  {why}" for why in passed_over)
    raise DeviceError("\n".join([f"No working device matches {request.spec!r}.", *reasons]))


def _listed(
    backends: tuple[Backend, ...], passed_over: list[str], broken: list[str]
) -> Iterator[tuple[int, Candidate]]:
    """In the order of preference, each with its index in its backend. A backend is loaded only when it is reached."""
    if "cpu" in backends and "opencl" in backends and not may_have_a_gpu():
        backends = tuple(sorted(backends, key=lambda name: name in ("opencl", "numpy")))
    later: list[tuple[int, Candidate]] = []
    for name in backends:
        if name == "numpy":
            yield from later
            later = []
        try:
            listed = list_candidates(name)
        except DeviceError as error:
            passed_over.append(str(error))
            broken += [str(error)] * isinstance(error, _UnusedGpuError)
            continue
        for number, candidate in enumerate(listed):
            if name == "opencl" and not candidate.kind.endswith("GPU"):
                later.append((number, candidate))
            else:
                yield number, candidate
    yield from later


def _matching(request: _Request, passed_over: list[str], broken: list[str]) -> Iterator[Candidate]:
    choice = request.choice
    for index, (number, candidate) in enumerate(_listed(request.backends, passed_over, broken)):
        if choice.isdecimal():
            matches = index == int(choice)
        elif choice in ("gpu", "cpu"):
            matches = candidate.kind.lower().endswith(choice)
        else:
            matches = choice in candidate.name.lower()
        if candidate.kind == "simulator" and (request.automatic or not choice):
            continue
        if matches:
            yield candidate
        else:
            passed_over.append(f"{candidate.backend}:{number} is {candidate.name}, a {candidate.kind}.")


def _in_turn(candidates: Iterator[Candidate], local_rank: int) -> Iterator[Candidate]:
    if not local_rank:  # looking ahead would load drivers that aren't needed
        yield from candidates
    for _, group in itertools.groupby(candidates, lambda one: (one.backend, one.kind, one.platform)):
        alike = deque(group)
        alike.rotate(-local_rank)
        yield from alike


def _reason(chosen: Candidate, request: _Request) -> str:
    if not request.automatic or request.choice:
        return f"It is the first working device that matches {request.spec!r}."
    if chosen.backend == "numpy":
        return "No faster device works."
    if chosen.backend == "cpu":
        return "No GPU works."
    if chosen.kind == "CPU":
        return "No GPU works, and this is the first CPU device that does."
    return f"It is the first {_TITLES[chosen.backend]} GPU that works."
