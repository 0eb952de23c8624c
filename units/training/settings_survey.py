"""A program's settings as text, wherever it keeps them, so that a resumed run can tell what has changed."""

import dataclasses
import inspect
import sys
import zlib
from collections.abc import Iterator, Mapping
from enum import Enum
from functools import lru_cache, partial
from pathlib import PurePath
from types import CellType, CodeType, FunctionType
from typing import Any

import numpy as np

from veles_lite.array import Array
from veles_lite.flow.library_values import place_of
from veles_lite.flow.registry import is_built_in
from veles_lite.flow.unit import Unit, constructor_arguments, transient_names
from veles_lite.transforms.function import Function
from veles_lite.transforms.places import cells_of, defaults_of, instructions_of, is_a_library, names_in

Entries = Iterator[tuple[str, str]]
_LONGEST_SHOWN, _DEEPEST = 80, 40
_PLAIN = bool, int, float, complex, str, range, np.generic, PurePath, Enum, np.dtype


class SettingsSurvey:
    """Follows users' functions and objects to the numbers, texts and arrays in them.

    For `read` and `write`, code and globals don't count, nor do lists and arrays, which mostly hold the items.
    """

    def __init__(self, *, is_an_end: bool = False) -> None:
        self._is_an_end = is_an_end
        self._seen: dict[int, object] = {}
        self.lists: dict[str, list[str]] = {}
        """By label, the lists of paths or texts that it has met."""

    def entries(self, label: str, value: Any) -> Entries:
        if self._is_an_end and isinstance(value, list | np.ndarray):
            return
        if (place := place_of(value)) is not None:
            value = place[0]
        if isinstance(value, list | tuple) and value and all(isinstance(item, str | PurePath) for item in value):
            self.lists[label] = [*map(str, value)]
        if (text := _as_text(value)) is not None:
            yield label, text if len(text) <= _LONGEST_SHOWN else f"checksum {checksum(text)}"
        elif id(value) not in self._seen and label.count(".") < _DEEPEST:
            self._seen[id(value)] = value
            for name, part in self._parts(value):
                yield from self.entries(f"{label}.{name}" if name != "" else label, part)

    def _parts(self, value: Any) -> Iterator[tuple[object, Any]]:
        if isinstance(value, dict):  # another mapping may read a file for each entry
            yield from [*value.items()]
        elif isinstance(value, list | tuple):
            yield from enumerate(value)
        elif isinstance(value, partial):
            yield from [("", value.func), *enumerate(value.args), *value.keywords.items()]
        elif isinstance(value, Function):
            yield "", value.function
        elif inspect.ismethod(value):
            yield from [("", value.__func__), ("self", value.__self__)]
        elif isinstance(value, FunctionType) and not is_a_library(_module_of(value)):
            yield from self._parts_of_a_function(value)
        elif isinstance(value, Unit):
            yield from self._parts_of_a_unit(value)
        elif callable(value) and hasattr(value, "__name__"):
            yield "name", value.__name__
        elif dataclasses.is_dataclass(value) or not is_a_library(type(value).__module__):
            yield from [*getattr(value, "__dict__", {}).items(), *self._methods(value)]

    def _parts_of_a_unit(self, unit: Unit) -> Iterator[tuple[str, Any]]:
        left_out = {*vars(Unit()), "device", "output", *transient_names(type(unit))}
        arguments = constructor_arguments(unit)
        for name, value in (arguments | vars(unit)).items():
            is_a_setting = name in arguments or (name[0] != "_" and isinstance(value, _PLAIN))
            if name not in left_out and (is_a_setting or not is_built_in(type(unit))):
                yield name, value
        yield from type(unit).state(unit).items()
        yield from self._methods(unit)

    def _methods(self, holder: object) -> Iterator[tuple[str, Any]]:
        for name in ("forward", "__call__", "launches", "run"):
            if isinstance(method := getattr(type(holder), name, None), FunctionType):
                yield name, method

    def _parts_of_a_function(self, function: FunctionType) -> Iterator[tuple[str, Any]]:
        """Variables that it assigns are no settings."""
        names = names_in(function.__code__)
        assigned = names.assigned_cells | names.assigned_globals
        yield from ((place.label, place.reader()()) for place in defaults_of(function))
        for place in cells_of(function):
            if place.label not in assigned and place.holder != CellType():
                yield place.label, place.reader()()
        if not self._is_an_end:
            for name in names.read_globals:
                if name not in assigned and name in function.__globals__:
                    yield name, function.__globals__[name]
            yield f"code for {sys.implementation.cache_tag}", f"checksum {_checksum_of_code(function.__code__)}"


def _as_text(value: Any) -> str | None:
    """None for what has parts that need names of their own."""
    if value is None or isinstance(value, _PLAIN):
        return str(value)
    if isinstance(value, Array | np.ndarray):
        return digest(value)
    if isinstance(value, list | tuple) and value and all(item is None or isinstance(item, _PLAIN) for item in value):
        return ", ".join(map(str, value))
    return None


def digest(array: Any) -> str | None:
    if isinstance(array, Array) and (not array.allocated or array.elided is not None):
        return None
    values = array.peek() if isinstance(array, Array) else array
    if values.dtype.hasobject or isinstance(values, np.memmap):
        return None
    return f"checksum {zlib.crc32(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data):08x}"


def checksum(text: str) -> str:
    return f"{zlib.crc32(ascii(text).encode()):08x}"


@lru_cache(256)
def _checksum_of_code(code: CodeType) -> str:
    return checksum(repr([(one.opname, _as_text(one.argval)) for one in instructions_of(code)]))


def _module_of(function: FunctionType) -> str:
    """Bundled workflows are users' code."""
    name = str(function.__globals__.get("__name__"))
    return "" if name.startswith(("_workflow_", "veles_lite.workflows.")) else name


def first_change(earlier: Mapping[str, str], now: Mapping[str, str]) -> str | None:
    """What only one side has doesn't count: weights may be made late, and bytecode belongs to one Python."""
    for name, text in now.items():
        if (before := earlier.get(name, text)) != text:
            return f"{name} has changed" if text.startswith("checksum ") else f"{name} was {before}, and is now {text}"
    return None
