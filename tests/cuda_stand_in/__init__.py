"""A stand-in for NVIDIA's driver, which runs CUDA kernels on the CPU under pycuda or cuda-bindings. For tests only.

    cuda_stand_in.load()
    import pycuda.driver
    ...
    module = pycuda.driver.module_from_buffer(cuda_stand_in.compile_for_host(source))

Work waits until a synchronizing call, so a missing one shows as stale data. That call raises a pycuda error
for an out-of-bounds or misaligned access, a data race, a divergent barrier or a read of uninitialised memory.
The error then sticks, as on a GPU. Bad launches, a missing context and calls that stream capture forbids
fail at once.

It says nothing about speed, registers, NVIDIA's code generation or ordering between streams.

    language.h, linkage.h, translate.py   CUDA's kernel language, for g++
    tensor_cores.h                        the mma instructions
    toolchain.py                          building and caching
    driver/scheduler.cpp                  a block's threads, barriers and shuffles
    driver/memory.cpp, checker.h          allocations, and the rules for each access to them
    driver/banks.h                        bank conflicts
    driver/hooks.cpp                      the calls that g++ plants in checked kernels
    driver/*_api.cpp                      the driver's entry points
"""

import ctypes
import functools
import os
import shutil
import sys
from typing import NamedTuple

from .build_pycuda import find_cuda_headers
from .toolchain import SONAME, CompileError, build_driver, build_module, pycuda_extension

__all__ = ["CompileError", "Counts", "clear_fault", "compile_for_host", "count_banks", "counts", "load", "missing"]


class Counts(NamedTuple):
    """Totals for this process. Kernels that are captured or replayed don't count as direct launches."""

    kernel_launches: int
    graph_instantiations: int
    graph_launches: int
    live_allocations: int
    unfinished: int
    """Launches, copies and events that are queued."""
    worst_bank_conflict: int
    """Since the last call, while `count_banks` was on. 1 means none."""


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


def compile_for_host(source: str, checks: bool = True) -> bytes:
    """An image for `module_from_buffer`. It names a file in the stand-in's cache, so don't store it.

    Without `checks` kernels run 2 to 5 times faster, and a stray access may crash the process.
    """
    load()
    return b"stand-in:" + os.fsencode(build_module(source, checks)) + b"\0"


def clear_fault() -> None:
    """Forgets a sticky error, along with any queued work and unfinished capture."""
    _library().stand_in_clear_fault()


def count_banks(on: bool) -> None:
    _library().stand_in_count_banks(on)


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
