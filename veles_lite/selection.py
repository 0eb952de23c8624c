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
    DriverFaultError,
    KernelDevice,
    Kind,
    MissingTypeError,
    NeedsOpenCLError,
    NumpyDevice,
    StaleBinaryError,
    Tuning,
)
from veles_lite.devices.opencl_drivers import may_have_a_discrete_gpu
from veles_lite.errors import DeviceError, suggest
from veles_lite.locks import Lock

BACKENDS: tuple[Backend, ...] = ("cuda", "opencl", "cpu", "numpy")
"""In the order that "auto" tries them, except that only OpenCL's discrete GPUs come before "cpu"."""
_TITLES = {"cuda": "CUDA", "opencl": "OpenCL", "cpu": "The cpu device"}
_INSTALL = {
    "cuda": "Install it with: pip install '.[cuda13]' in a checkout, or '.[cuda12]' if nvidia-smi shows CUDA 12.",
    "opencl": "Install it with: pip install pyopencl",
    "cpu": "Install its compiler with: pip install 'ziglang<0.18'",
}

log = logging.getLogger("veles_lite")
_SHARED: WeakValueDictionary[str, Device] = WeakValueDictionary()
_OPENING = Lock()

Result = typing.TypeVar("Result")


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
    vets: bool = True
    left: frozenset[str] = frozenset()
    """The names of the devices that "auto" has moved on from."""


def open_device(
    spec: str = "auto", *, replay: bool = True, local_rank: int = 0, threads: int | None = None, tune: bool = True
) -> Device:
    """Open the first device that matches and works. A driver must pass a short selftest before its first use.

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
    return _open(spec, replay=replay, local_rank=local_rank, threads=threads, tune=tune, vets=True)


def open_to_test(spec: str, threads: int | None = None) -> Device:
    """For the whole selftest. A device that is named opens even if it would fail the short one."""
    is_automatic = str(spec).strip().lower().startswith("auto")
    return _open(spec, replay=True, local_rank=0, threads=threads, tune=True, vets=is_automatic)


def _open(spec: str, *, replay: bool, local_rank: int, threads: int | None, tune: bool, vets: bool) -> Device:
    backend, _, choice = str(spec).strip().lower().partition(":")
    if backend not in ("auto", *BACKENDS):
        names = ", ".join(["auto", *BACKENDS])
        raise DeviceError(f"There is no device {spec!r}. Choose from {names}.{suggest(backend, ['auto', *BACKENDS])}")
    if threads is not None and (not isinstance(threads, Integral) or threads < 1):
        raise DeviceError(f"threads must be a whole number from 1 up, not {threads!r}.")
    if (backend, choice) == ("numpy", "float64"):
        return NumpyDevice(np.float64)
    backends = tuple(name for name in BACKENDS if backend in ("auto", name))
    return _open_first(_Request(spec, backends, choice, backend == "auto", replay, local_rank, threads, tune, vets))


def as_device(device: Device | str) -> Device:
    return device if isinstance(device, Device) else open_device(device)


def shared_device(device: Device | str) -> Device:
    """Functions and layers that name the same device get the same one, so that arrays needn't cross between them."""
    if isinstance(device, Device):
        return device
    with _OPENING:
        opened = _SHARED[device] = _SHARED.get(device) or open_device(device)
    return opened


def with_fallback(device: Device, initialize: Callable[[Device], Result]) -> Result:
    """Initialize units on the device. If "auto" chose it and it can't run them, do so on what "auto" has next."""
    first, causes, refusals = device, [], []
    while True:
        try:
            result = initialize(device)
            break
        except (NeedsOpenCLError, CompileError, StaleBinaryError, MissingTypeError, DriverFaultError) as error:
            if device.fallback is None:
                raise
            device = device.fallback()
            refusals += [error] if isinstance(error, CompileError) else []
            if refusals and device.backend == "numpy":
                raise refusals[-1] from None  # numpy would hide a faulty kernel
            cause = " ".join(error.args[0].splitlines()[:2])  # of a compiler's errors, the first
            causes.append(f"{error.where}: {cause}" if error.where else cause)
    if causes:
        log = logging.getLogger("veles_lite.run")
        log.warning("Using %s, not the %s device, because of %s", device, first.backend, causes[0])
    return result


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
    found = sorted(found, key=lambda candidate: typing.get_args(Kind).index(candidate.kind))
    return [replace(candidate, number=number) for number, candidate in enumerate(found)]


def _has_nvidias_driver() -> bool:
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return True


def open_candidate(candidate: Candidate, threads: int | None = None) -> Device:
    device = candidate.open()
    device.kind = candidate.kind
    if isinstance(device, KernelDevice):
        device.number = candidate.number
        if threads is not None:
            device.use_threads(int(threads))
    return device


def vet(device: Device, *, retry: bool = False) -> None:
    """A driver must pass its selftest, and then gets each program tried. Of cpu, only the AMX is tried."""
    if isinstance(device, KernelDevice) and device.backend != "cpu" and device.kind != "simulator":
        from veles_lite.trust.selftest import require_selftest
        from veles_lite.trust.trials import Trials

        require_selftest(device, retry=retry)
        device.trials = Trials()
    elif isinstance(device, KernelDevice) and device.may_use_amx:
        from veles_lite.trust.amx import offer_amx

        offer_amx(device)


def _open_first(request: _Request) -> Device:
    passed_over: list[str] = []
    broken: list[str] = []
    for candidate in _in_turn(_matching(request, passed_over, broken), request.local_rank):
        try:
            device = open_candidate(candidate, request.threads)
            if request.vets or candidate.backend == "cpu":  # which can only lose its AMX
                vet(device)
        except DeviceError as error:
            passed_over.append(f"{candidate.name}: {error}")
            broken += passed_over[-1:] if candidate.kind != "CPU" or candidate.backend == "cpu" else []
            continue
        if isinstance(device, KernelDevice):
            device.replay, device.reopen = request.replay, partial(shared_device, request.spec)
            device.tuning = Tuning() if request.tune and device.kind.endswith("GPU") else None
        if request.automatic and candidate.backend != "numpy":
            # What cpu can't run needs OpenCL. Another card of the same name would fail as this one has.
            others = ("opencl", "numpy") if candidate.backend == "cpu" else request.backends
            rest = tuple(name for name in request.backends if name in others)
            later = replace(request, backends=rest, choice="", left=request.left | {candidate.name})
            device.fallback = cache(partial(_open_first, later))
        slowest = request.automatic and candidate.backend == "numpy"
        device.reason = " ".join([_reason(candidate, request), *(passed_over if slowest else broken)])
        log.log(logging.WARNING if slowest or broken else logging.INFO, "Using %s. %s", device, device.reason)
        return device
    reasons = (f"  {why}" for why in passed_over)
    raise DeviceError("\n".join([f"No working device matches {request.spec!r}.", *reasons]))


def _listed(backends: tuple[Backend, ...], passed_over: list[str], broken: list[str]) -> Iterator[Candidate]:
    """In the order of preference. A backend is loaded only when it is reached."""
    waiting, later = deque(backends), list[Candidate]()
    while waiting:
        name = waiting.popleft()
        if name == "opencl" and "cpu" in waiting and not may_have_a_discrete_gpu():
            name, waiting[0] = "cpu", "opencl"
        if name == "numpy":
            yield from later
            later = []
        try:
            listed = list_candidates(name)
        except DeviceError as error:
            passed_over.append(str(error))
            broken += [str(error)] * isinstance(error, _UnusedGpuError)
            continue
        for candidate in listed:
            if name == "opencl" and candidate.kind != "discrete GPU":
                later.append(candidate)
            else:
                yield candidate
    yield from later


def _matching(request: _Request, passed_over: list[str], broken: list[str]) -> Iterator[Candidate]:
    choice = request.choice
    for index, candidate in enumerate(_listed(request.backends, passed_over, broken)):
        if choice.isdecimal():
            matches = index == int(choice)
        elif choice in ("gpu", "cpu"):
            matches = candidate.kind.lower().endswith(choice)
        else:
            matches = choice in candidate.name.lower()
        if candidate.name in request.left or (candidate.kind == "simulator" and (request.automatic or not choice)):
            continue
        if matches:
            yield candidate
        else:
            passed_over.append(f"{candidate.backend}:{candidate.number} is {candidate.name}, a {candidate.kind}.")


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
        return "No discrete GPU works."
    if chosen.kind == "CPU":
        return "No GPU works, and this is the first CPU device that does."
    if chosen.backend == "opencl" and chosen.kind == "integrated GPU":
        return "It is the first device that works, after discrete GPUs and cpu."
    return f"It is the first {_TITLES[chosen.backend]} GPU that works."
