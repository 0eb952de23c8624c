"""Choosing a device by a short text such as "auto" or "opencl:gpu"."""

import itertools
import logging
import typing
from collections import deque
from collections.abc import Iterator
from importlib import import_module

import numpy as np

from veles_lite.array import Array
from veles_lite.devices.device import Backend, Candidate, Device, KernelDevice, Kind, NumpyDevice
from veles_lite.errors import DeviceError, suggest
from veles_lite.kernels.launch import Launch
from veles_lite.kernels.program import Program

BACKENDS: tuple[Backend, ...] = ("cuda", "opencl", "numpy")
"""In the order that "auto" tries them."""
_TITLES = {"cuda": "CUDA", "opencl": "OpenCL"}
_INSTALL = {
    "cuda": "It needs NVIDIA's driver, and the extra `cuda`: pip install '.[cuda]' in a checkout. That compiles "
    "pycuda, with g++ and the CUDA toolkit's headers; conda-forge has it built. "
    "NVIDIA's OpenCL driver needs no compiler.",
    "opencl": "Install it with: pip install pyopencl",
}

log = logging.getLogger("veles_lite")


def open_device(spec: str = "auto", *, replay: bool = True, local_rank: int = 0) -> Device:
    """Open the first device that matches and really works.

    `spec` is "auto", "numpy", "opencl" or "cuda", optionally followed by a colon and an index, "gpu", "cpu" or
    part of a name. "numpy:float64" computes in double precision. The result's `reason` says why it was chosen.
    With `replay=False`, CUDA launches each kernel by itself instead of replaying graphs. Processes on one machine
    that each pass their own `local_rank` take the matching devices of one kind in turn.
    """
    backend, _, choice = str(spec).strip().lower().partition(":")
    if backend not in ("auto", *BACKENDS):
        names = ", ".join(["auto", *BACKENDS])
        raise DeviceError(f"There is no device {spec!r}. Choose from {names}.{suggest(backend, ['auto', *BACKENDS])}")
    if (backend, choice) == ("numpy", "float64"):
        return NumpyDevice(np.float64)
    passed_over: list[str] = []
    broken: list[str] = []
    for candidate in _in_turn(_matching(backend, choice, passed_over), local_rank):
        try:
            device = open_working(candidate)
        except DeviceError as error:
            passed_over.append(f"{candidate.name}: {error}")
            broken += passed_over[-1:] if candidate.kind != "CPU" else []
            continue
        if isinstance(device, KernelDevice):
            device.replay = replay
        notes = passed_over if backend == "auto" and device.backend == "numpy" else broken
        device.reason = " ".join([_reason(candidate, spec, backend), *notes])
        log.log(logging.WARNING if backend == "auto" and device.backend == "numpy" else logging.INFO,
                "Using %s. %s", device, device.reason)  # fmt: skip
        return device
    raise DeviceError("\n".join([f"No working device matches {spec!r}.", *(f"  {why}" for why in passed_over)]))


def as_device(device: Device | str) -> Device:
    return device if isinstance(device, Device) else open_device(device)


def list_candidates(backend: Backend) -> list[Candidate]:
    """What a backend's drivers list, in the order that indices count. Raises if that is nothing."""
    if backend == "numpy":
        return [Candidate("numpy", "the host", "CPU", NumpyDevice)]
    try:
        module = import_module(f"veles_lite.devices.{backend}")
    except (ImportError, OSError) as error:
        raise DeviceError(f"{_TITLES[backend]} can't be loaded ({error}). {_INSTALL[backend]}") from None
    found: list[Candidate] = module.candidates()
    return sorted(found, key=lambda candidate: typing.get_args(Kind).index(candidate.kind))


def open_working(candidate: Candidate) -> Device:
    """Open a device and run a kernel on it, since drivers also list devices that they can't compile for."""
    device = candidate.open()
    device.kind = candidate.kind
    if isinstance(device, KernelDevice):
        squares = Array.zeros([5], np.int32)
        Program(device, lambda _: [Launch("probe.cl", grid=5, writes=[squares], constants={"COUNT": 5})]).run()
        if squares.read().tolist() != [0, 1, 4, 9, 16]:
            raise DeviceError("It gave a wrong result for a test kernel. Update its driver.")
    return device


def _matching(backend: str, choice: str, passed_over: list[str]) -> Iterator[Candidate]:
    index = -1
    for name in BACKENDS:
        if backend not in ("auto", name):
            continue
        try:
            listed = list_candidates(name)
        except DeviceError as error:
            passed_over.append(str(error))
            continue
        for number, candidate in enumerate(listed):
            index += 1
            if choice.isdecimal():
                matches = index == int(choice)
            elif choice in ("gpu", "cpu"):
                matches = candidate.kind.lower().endswith(choice)
            else:
                matches = choice in candidate.name.lower()
            if candidate.kind == "simulator" and (backend == "auto" or not choice):
                continue
            if matches:
                yield candidate
            else:
                passed_over.append(f"{name}:{number} is {candidate.name}, a {candidate.kind}.")


def _in_turn(candidates: Iterator[Candidate], local_rank: int) -> Iterator[Candidate]:
    if not local_rank:  # looking ahead would load drivers that aren't needed
        yield from candidates
    for _, group in itertools.groupby(candidates, lambda one: (one.backend, one.kind, one.platform)):
        alike = deque(group)
        alike.rotate(-local_rank)
        yield from alike


def _reason(chosen: Candidate, spec: str, backend: str) -> str:
    if backend != "auto" or ":" in spec:
        return f"It is the first working device that matches {spec!r}."
    if chosen.backend == "numpy":
        return "No faster device works."
    if chosen.kind == "CPU":
        return "No GPU works, and this is the first CPU device that does."
    return f"It is the first {_TITLES[chosen.backend]} GPU that works."
