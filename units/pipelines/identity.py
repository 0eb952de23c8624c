"""What decides a pipeline's results, apart from its items, so that a resumed run doesn't mix two kinds."""

from __future__ import annotations

import dataclasses
import dis
import inspect
import json
import logging
import sys
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from enum import Enum
from functools import partial
from pathlib import Path, PurePath
from types import CellType, CodeType, FunctionType
from typing import TYPE_CHECKING, Any

import numpy as np

from veles_lite.array import Array
from veles_lite.errors import BadFormatError
from veles_lite.files import replace_file
from veles_lite.flow.registry import is_built_in
from veles_lite.flow.unit import Unit, constructor_arguments, transient_names
from veles_lite.snapshot import understanding
from veles_lite.transforms.function import Function
from veles_lite.transforms.places import is_a_library
from veles_lite.units.pipelines.models import ModelStage
from veles_lite.units.pipelines.stages import OnHost, Stage

if TYPE_CHECKING:
    from veles_lite.units.pipelines.pipeline import Pipeline

Entries = Iterator[tuple[str, str]]
Facts = dict[str, dict[str, str]]
_LOG = logging.getLogger("veles_lite.run")
_LONGEST_SHOWN = 80


class Identity:
    """Settings by name, as text.

    `read` and `write` are what users mend after a failure, and may hold what differs in each run, such as a start time.
    So what they have in closures counts only if the workflow's settings have changed too.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._facts: Facts = {}
        self._after_the_last_run: Facts = {}

    @contextmanager
    def around_a_run(self) -> Iterator[None]:
        """What a run changes is state. Only what the user changes between two runs is another setting."""
        facts: Facts = {}
        for kind, entries in self._surveyed().items():
            left, first = self._after_the_last_run.get(kind, {}), self._facts.get(kind, {})
            facts[kind] = first | {name: text for name, text in entries.items() if left.get(name) != text}
        self._facts = facts
        try:
            yield
        finally:
            self._after_the_last_run = self._surveyed()

    def _surveyed(self) -> Facts:
        pipeline = self._pipeline
        stages = {"the list of stages": ", ".join(unit.path for unit in pipeline.stages)}
        stages |= {"the seed": str(pipeline.seed), "the precision": pipeline.precision}
        for unit in pipeline.stages:
            stages.update(_Survey().of_a_stage(unit))
        ends: dict[str, str] = {}
        for name, function in ("read", pipeline.source.read), ("write", pipeline.sink.write):
            if isinstance(function, partial):
                stages.update(_Survey(is_an_end=True).entries(name, dict(enumerate(function.args)) | function.keywords))
            ends.update(_Survey(is_an_end=True).entries(name, function))
        settings = {name: str(value) for name, value in pipeline.settings.items()}
        return {"settings": settings, "stages": stages, "ends": ends}

    def write(self, path: Path) -> None:
        replace_file(path, json.dumps(self._facts, indent=1).encode() + b"\n")

    def require_as_in(self, path: Path) -> None:
        with understanding(path):
            earlier = json.loads(path.read_bytes())
            changes = {kind: _first_change(earlier[kind], own) for kind, own in self._facts.items()}
        if change := changes["stages"] or (changes["settings"] and changes["ends"]):
            raise BadFormatError(
                f"{path.parent} can't be resumed, since {change}. Change that back, or choose another folder. "
                f"To keep the earlier results beside the new ones, delete its {path.name}."
            )
        if changes["ends"]:
            _LOG.warning("The run in %s goes on, though %s.", path.parent, changes["ends"])


class _Survey:
    """Follows users' functions and objects to the numbers, texts and arrays in them.

    For `read` and `write`, code and globals don't count, nor do lists and arrays, which mostly hold the items.
    """

    def __init__(self, *, is_an_end: bool = False) -> None:
        self._is_an_end = is_an_end
        self._seen: dict[int, object] = {}

    def of_a_stage(self, unit: Unit) -> Entries:
        if isinstance(unit, ModelStage):
            models = getattr(unit.model, "models", [unit.model])
            layers = [layer for model in models for layer in getattr(model, "layers", ())]
            weights = [_digest(array) for layer in layers for array in type(layer).state(layer).values()]
            return self.entries(unit.path, {"weights": weights, "precision": getattr(unit.model, "precision", None)})
        return self.entries(unit.path, unit.function if isinstance(unit, Stage | OnHost) else unit)

    def entries(self, label: str, value: Any) -> Entries:
        if self._is_an_end and isinstance(value, list | np.ndarray):
            return
        if (text := _as_text(value)) is not None:
            yield label, text if len(text) <= _LONGEST_SHOWN else f"checksum {_checksum(text)}"
        elif id(value) not in self._seen:
            self._seen[id(value)] = value
            for name, part in self._parts(value):
                yield from self.entries(f"{label}.{name}" if name != "" else label, part)

    def _parts(self, value: Any) -> Iterator[tuple[object, Any]]:
        if isinstance(value, Mapping):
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
            yield from constructor_arguments(value).items()
            yield from type(value).state(value).items()
            if not is_built_in(type(value)):
                left_out = {*vars(Unit()), "device", "output", *transient_names(type(value))}
                yield from (entry for entry in vars(value).items() if entry[0] not in left_out)
                yield from self._methods(value)
        elif callable(value) and hasattr(value, "__name__"):
            yield "name", value.__name__
        elif dataclasses.is_dataclass(value) or not is_a_library(type(value).__module__):
            yield from [*getattr(value, "__dict__", {}).items(), *self._methods(value)]

    def _methods(self, holder: object) -> Iterator[tuple[str, Any]]:
        for name in ("forward", "__call__", "launches"):
            if isinstance(method := getattr(type(holder), name, None), FunctionType):
                yield name, method

    def _parts_of_a_function(self, function: FunctionType) -> Iterator[tuple[str, Any]]:
        """Variables that it assigns are no settings."""
        instructions = [*_instructions(function.__code__)]
        assigned = {one.argval for one in instructions if one.opname in ("STORE_DEREF", "STORE_GLOBAL")}
        parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
        yield from ((one.name, one.default) for one in parameters if one.default is not one.empty)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if name not in assigned and cell != CellType():
                yield name, cell.cell_contents
        if not self._is_an_end:
            for name in dict.fromkeys(one.argval for one in instructions if one.opname == "LOAD_GLOBAL"):
                if name not in assigned and name in function.__globals__:
                    yield name, function.__globals__[name]
            steps = [(one.opname, _as_text(one.argval)) for one in instructions]
            yield f"code for {sys.implementation.cache_tag}", f"checksum {_checksum(repr(steps))}"


def _as_text(value: Any) -> str | None:
    """None for what has parts that need names of their own."""
    if value is None or isinstance(value, bool | int | float | complex | str | np.generic | PurePath | Enum | np.dtype):
        return str(value)
    if isinstance(value, Array | np.ndarray):
        return _digest(value)
    if isinstance(value, list | tuple) and value and None not in (texts := [*map(_as_text, value)]):
        return ", ".join(map(str, texts))
    return None


def _digest(array: Any) -> str | None:
    if isinstance(array, Array) and (not array.allocated or array.elided is not None):
        return None
    values = array.peek() if isinstance(array, Array) else array
    if values.dtype.hasobject or isinstance(values, np.memmap):
        return None
    return f"checksum {zlib.crc32(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data):08x}"


def _checksum(text: str) -> str:
    return f"{zlib.crc32(ascii(text).encode()):08x}"


def _module_of(function: FunctionType) -> str:
    """Bundled workflows are users' code."""
    name = str(function.__globals__.get("__name__"))
    return "" if name.startswith(("_workflow_", "veles_lite.workflows.")) else name


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _first_change(earlier: Mapping[str, str], now: Mapping[str, str]) -> str | None:
    """What only one side has doesn't count: weights may be made late, and bytecode belongs to one Python."""
    for name, text in now.items():
        if (before := earlier.get(name, text)) != text:
            return f"{name} has changed" if text.startswith("checksum ") else f"{name} was {before}, and is now {text}"
    return None
