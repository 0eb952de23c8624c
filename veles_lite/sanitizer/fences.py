"""Host memory with nothing else in reach of an index: a stray access faults, and its address names the array."""

import ctypes
import mmap
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from veles_lite.array import Values

REACH = 2**35
"""The bytes that an unsigned index spans in an array of doubles."""
_SIGSEGV, _SIGBUS = 11, 10 if sys.platform == "darwin" else 7
_Handler = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)


def fenced(size: int) -> Values:
    """So many bytes, between two stretches of addresses that take no memory. Raises OSError if those can't be had."""
    start, owner = _reserve_on_windows(size) if sys.platform == "win32" else _reserve(size)
    memory: Any = (ctypes.c_uint8 * size).from_address(start)
    memory.owner = owner
    return np.frombuffer(memory, np.uint8)


def _reserve(size: int) -> tuple[int, object]:
    whole = mmap.mmap(-1, size + 2 * REACH, flags=mmap.MAP_PRIVATE, prot=0)
    start = np.frombuffer(whole, np.uint8).ctypes.data + REACH
    if ctypes.CDLL(None).mprotect(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.PROT_READ | mmap.PROT_WRITE):
        raise OSError("mprotect failed")
    return start, whole


class _Reservation:
    """Of addresses on Windows."""

    RESERVE, COMMIT, RELEASE, NO_ACCESS, READ_WRITE = 0x2000, 0x1000, 0x8000, 1, 4

    def __init__(self, size: int) -> None:
        self._system = getattr(ctypes, "WinDLL")("kernel32")  # noqa: B009
        self._system.VirtualAlloc.restype = ctypes.c_void_p
        self.start = None
        self.start = self.allocate(None, size, self.RESERVE, self.NO_ACCESS)

    def allocate(self, address: int | None, size: int, kind: int, access: int) -> int:
        if not (start := self._system.VirtualAlloc(ctypes.c_void_p(address), ctypes.c_size_t(size), kind, access)):
            raise OSError("VirtualAlloc failed")
        return int(start)

    def __del__(self) -> None:
        self._system.VirtualFree(ctypes.c_void_p(self.start), ctypes.c_size_t(0), self.RELEASE)


def _reserve_on_windows(size: int) -> tuple[int, object]:
    whole = _Reservation(size + 2 * REACH)
    return whole.allocate((whole.start or 0) + REACH, size, whole.COMMIT, whole.READ_WRITE), whole


class FaultHandler:
    """Calls `report` with the address of a bad access, on Linux and macOS. `report` must end the process."""

    def __init__(self, report: Callable[[int], None]) -> None:
        place = 24 if sys.platform == "darwin" else 16  # of si_addr in a siginfo_t
        self._handler = _Handler(lambda _, info, __: report(ctypes.c_size_t.from_address(info + place).value))

    def install(self) -> None:
        """Before each launch, since a driver's compiler installs handlers of its own."""
        if sys.platform in ("linux", "darwin"):
            mask, with_info = (ctypes.c_uint32, 0x40) if sys.platform == "darwin" else (ctypes.c_uint64 * 16, 4)
            fields = [("handler", _Handler), ("mask", mask), ("flags", ctypes.c_int), ("restorer", ctypes.c_void_p)]
            action = type("Action", (ctypes.Structure,), {"_fields_": fields})(handler=self._handler, flags=with_info)
            for number in (_SIGSEGV, _SIGBUS):
                ctypes.CDLL(None).sigaction(number, ctypes.byref(action), None)
