"""Python's side of calls.c and shortcuts.c, which read these tuples as their structs."""

import ctypes
import enum
import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from veles_lite.array import TRACE, Array, Values
from veles_lite.devices.cpu.pool import Pool
from veles_lite.errors import DeviceError

_NUMPY_ABI = 0x02000000
_SPARES = 2
"""In `y = f(x)`, the last result is still held while the next one is computed."""
# numpy has a quick allocator for smaller ones.
_LEAST_SPARE_BYTES = 1024


class Port(NamedTuple):
    """Where an argument goes into a program, or a result comes out."""

    own: Values
    """The program's own buffer."""
    cells: Values
    """The addresses of the launches' pointers that are set to the caller's memory."""
    is_copied: bool
    """Whether the values pass through `own` instead."""
    spares: list[Values | None] | None
    """The memory of the last arrays that were made here, which serves again once they are dropped."""
    size: int

    @classmethod
    def of(cls, own: Values, cells: Values, *, is_copied: bool) -> "Port":
        spares: list[Values | None] | None = [None] * _SPARES if own.nbytes >= _LEAST_SPARE_BYTES else None
        return cls(own, cells[:0] if is_copied else cells, is_copied, spares, own.nbytes)


class Plan(NamedTuple):
    arguments: tuple[Port, ...]
    results: tuple[Port, ...]
    launches: Values
    """Packed, as bytes."""
    is_brief: bool
    """Whether the caller's thread runs the launches alone."""
    is_self_contained: bool
    """Whether it is brief, and touches no memory that anything else writes. The GIL is then all the lock it needs."""
    needs_python: bool
    """Whether it must go through its owner's `run_shared` unless it is brief. Long runs do so anyway."""
    has_state: bool
    pool: Pool
    acquire: Callable[[], bool]
    release: Callable[[], None]
    routine: Any
    """It keeps alive what the launches point to."""


class Form(NamedTuple):
    """What a positional argument must be."""

    kind: type
    example: object
    """An array of its shape and type, or the setting that it must equal."""
    is_data: bool


class Way(enum.IntEnum):
    """How a guard reads its holder."""

    CALL = 0
    ATTRIBUTE = 1
    ITEM = 2
    CELL = 3
    CODE = 4
    DEFAULTS = 5
    KEYWORD_DEFAULTS = 6


class Guard(NamedTuple):
    way: Way
    holder: object
    key: object
    expected: object
    may_be_equal: bool
    """Otherwise it must be the same object."""


class Shortcut(NamedTuple):
    """All that a call of one program has to check and to do."""

    forms: tuple[Form, ...]
    guards: tuple[Guard, ...]
    run: object
    """A DirectRun."""
    lasting_plan: Plan | None
    """The run's plan, if no change to any array can outdate it."""
    result_type: type
    build: Callable[[tuple[Any, ...]], Any]
    """Makes the function's tree of the results."""
    was_used: Values
    """One bool, which each call sets."""


class NativeCalls(NamedTuple):
    run: Callable[[Any, Plan, tuple[Any, ...]], tuple[Values, ...]]
    """Runs a DirectRun's plan on a new tuple, with one value for each argument."""
    call_operator_for: Callable[[type], Any]
    """Gives a `__call__` for a class with `_shortcuts`, and with a `_call` for all other calls."""
    array_method_for: Callable[[type], Any]
    """Gives an `__array__` for a class whose objects may have `_values`, and with a `_to_numpy` for all other cases."""


@functools.cache
def native_calls(pool: Pool) -> NativeCalls:
    address, size, python_object = ctypes.c_void_p, ctypes.c_int64, ctypes.py_object

    def find(name: bytes) -> int | None:
        return ctypes.cast(ctypes.pythonapi[name.decode()], address).value

    prototype = ctypes.PYFUNCTYPE(python_object, address, address, size, size, python_object)
    connect = prototype(("connect_calls", pool.library))
    known = np.ndarray, np.dtype(np.uint8), True, None, ..., AttributeError, sys.getrefcount, TRACE, Array.changes
    finder = ctypes.PYFUNCTYPE(address, ctypes.c_char_p)(find)
    run = connect(finder, _numpy_functions(), object.__basicsize__, tuple.__basicsize__, known)
    maker = ctypes.PYFUNCTYPE(python_object, python_object)
    return NativeCalls(run, maker(("call_operator_for", pool.library)), maker(("array_method_for", pool.library)))


def _numpy_functions() -> int:
    """The address of the table that numpy has for extensions."""
    capsule = importlib.import_module("numpy._core._multiarray_umath")._ARRAY_API  # noqa: SLF001
    unpack = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    table: int = unpack(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, None)
    if ctypes.PYFUNCTYPE(ctypes.c_uint).from_address(table)() != _NUMPY_ABI:
        raise DeviceError(f"The cpu device needs the binary interface of numpy 2, and this is numpy {np.__version__}.")
    return table
