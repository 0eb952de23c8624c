"""A stand-in for NVIDIA's driver, which interprets NVRTC's PTX under pycuda or cuda-bindings. For tests only.

    cuda_stand_in.load()
    import pycuda.driver
    ...
    module = pycuda.driver.module_from_buffer(cuda_stand_in.compile_ptx(source))

Work waits until a synchronizing call, so a missing one shows as stale data. That call raises an error for an
out-of-bounds or misaligned access, a data race, a missing wait for cp.async, a divergent barrier or shuffle, or a
read of uninitialised memory. The error then sticks, as on a GPU. Bad launches and a missing context fail at once.
An instruction that it lacks fails by name when its module is loaded. A graph runs in the order that is furthest from
the one that its nodes were added in.

It says nothing about time, registers, ptxas or ordering between streams.

    toolchain.py                  building and caching
    driver/*_api.cpp              the driver's entry points
    driver/queue.cpp, memory.cpp  waiting work, and allocations
    ptx/parser.cpp, opcode.cpp    from text to instructions, each with its handler
    ptx/scheduler.cpp             blocks, warps, divergence and barriers
    ptx/checker.h                 the rules for each access to memory
    ptx/traffic.cpp               counts of transactions and bank conflicts
    the rest of ptx/              a family of instructions each
"""

import ctypes
import functools
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from .build_pycuda import find_cuda_headers
from .toolchain import SONAME, build_driver, pycuda_extension

_ALL_INSTRUCTIONS = 2**64 - 1


class Counts(NamedTuple):
    """Totals for this process. Kernels that a graph replays don't count as direct launches."""

    kernel_launches: int
    graph_instantiations: int
    graph_launches: int
    live_allocations: int
    unfinished: int
    """Launches, copies and events that are queued."""


class Requests(NamedTuple):
    """What one instruction asked of memory in one launch. A request is that of a whole warp."""

    kind: str
    """A transaction of a "load" or "store" is a 32-byte sector of global memory, and of "shared" a turn of the banks.
    Each launch also has "instructions", whose transactions are all their lanes, and whose fewest the active ones."""
    place: str
    requests: int
    transactions: int
    fewest: int
    """The transactions that could have moved each request's bytes, had they lain side by side."""


def missing() -> str | None:
    """Why the stand-in can't be used in this process, or None if it can."""
    if sys.platform != "linux":
        return "the CUDA stand-in runs only on Linux"
    if not shutil.which("g++"):
        return "g++ is not on the PATH"
    if not find_cuda_headers(["cuda.h"]):
        return "cuda.h was not found: set CUDA_ROOT, or install nvidia-cuda-runtime with pip"
    if not pycuda_extension():
        return "pycuda is not installed: tests/cuda_stand_in/build_pycuda.py builds a wheel"
    if _another_driver_is_loaded():
        return f"another {SONAME} is already loaded in this process"
    return None


def load() -> None:
    """Makes the stand-in this process's driver, for good. Call it before importing `pycuda.driver`."""
    _library()


def compile_ptx(source: str) -> bytes:
    """An image for `module_from_buffer`, optimised as for an H100. Its line numbers appear in faults and counts."""
    from veles_lite.devices.cuda import nvrtc

    return nvrtc.compile_ptx(source, 90, "--minimal", "--generate-line-info").encode() + b"\0"


def clear_fault() -> None:
    """Forgets a sticky error, along with any queued work."""
    _library().stand_in_clear_fault()


@contextmanager
def counted_traffic(instructions: int = _ALL_INSTRUCTIONS) -> Iterator[list[list[Requests]]]:
    """Yields a list, which at the end gets the requests of each launch that has finished meanwhile.

    With a limit on `instructions`, a launch runs only blocks from all over its grid until it has used them up, and its
    counts are scaled. Its results are then incomplete, so new memory holds zeros, and races go unchecked.
    """
    count, launches = _library().stand_in_count_traffic, []
    count.argtypes, count.restype = [ctypes.c_size_t], ctypes.c_char_p
    count(instructions)
    try:
        yield launches
    finally:
        for line in count(0).decode().splitlines():
            kind, place, *numbers = line.split("\t")
            if kind == "instructions":
                launches.append([])
            launches[-1].append(Requests(kind, place, *map(int, numbers)))


def bank_conflicts(launches: list[list[Requests]]) -> list[Requests]:
    shared = [requests for launch in launches for requests in launch if requests.kind == "shared"]
    assert shared, "no launch has used shared memory"
    return [requests for requests in shared if requests.transactions > requests.fewest]


def counts() -> Counts:
    numbers = (ctypes.c_size_t * len(Counts._fields))()
    _library().stand_in_counts(numbers)
    return Counts(*numbers)


@functools.cache
def _library() -> ctypes.CDLL:
    if reason := missing():
        raise RuntimeError(f"Can't load the CUDA stand-in: {reason}.")
    # From now on the loader answers every request for this soname with this library.
    return ctypes.CDLL(str(build_driver()))


def _another_driver_is_loaded() -> bool:
    try:
        return not hasattr(ctypes.CDLL(SONAME, mode=os.RTLD_NOLOAD), "stand_in_counts")
    except OSError:
        return False
