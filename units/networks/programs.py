"""The calls that a `forward` makes, as plain data.

A program is a list of steps: the name of a public operation or transform, or "index", "parameter", "call", "draw" or
"add_loss", with its arguments. Values are numbered as they come: first the inputs, and then each step's results. A
number that goes by the size of the batch is {"batch": [slope, offset]}, and the time of sequences is the size of some
value.

A function that a step takes, such as a loop's body, is a program with a name. Its values are [name, number].
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np

from veles_lite.array import Array, Values
from veles_lite.errors import VelesError
from veles_lite.flow.registry import is_built_in
from veles_lite.ops import Value
from veles_lite.ops.recording import watching
from veles_lite.ops.steps import Steps
from veles_lite.ops.symbolic import Formula
from veles_lite.ops.views import Named, Reshape
from veles_lite.transforms.batch_size import BatchSizeError, Linear, lines_in
from veles_lite.transforms.tracing import untraced
from veles_lite.units.layers.holdings import own_state, sub_layers
from veles_lite.units.layers.layer import Layer
from veles_lite.units.layers.opaque import has_own_backends
from veles_lite.units.layers.tracer import current_tracer

Program = dict[str, Any]


class UnrecordableError(VelesError):
    """It does something that only its class can."""


@dataclass
class _Scope:
    """A program in the making. The outermost one has no name."""

    name: str = ""
    steps: list[object] = field(default_factory=list)
    values: list[Value] = field(default_factory=list)
    numbers: dict[Value, int] = field(default_factory=dict)
    functions: int = 0

    def take(self, result: object) -> None:
        for value in values_in(result):
            self.numbers[value] = len(self.values)
            self.values.append(value)

    def reference(self, number: int) -> object:
        return [self.name, number] if self.name else number


class _Followed:
    """A function that records its calls. A loop may trace its body again, and then the last trace counts."""

    def __init__(self, recorder: _Recorder, function: Callable[..., Any], name: str) -> None:
        self._recorder, self._function, self._name = recorder, function, name
        self._program: Program | None = None

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        result, self._program = self._recorder.run(self._function, arguments, keywords, self._name)
        return result

    def encoded(self, within: str) -> object:
        """Only the step that took it holds its program. Those inside it, as in a stated gradient, name it."""
        if self._program is None or self._name.rpartition("/")[0] != within:
            return {"named": self._name}
        return {"function": {"name": self._name} | self._program}


class _Recorder:
    def __init__(self, layers: Mapping[str, Layer], constants: list[Values], names_drawers: bool) -> None:
        self._names_drawers = names_drawers
        self._paths, self._constants = {layer: path for path, layer in layers.items()}, constants
        self._open: list[_Scope] = []
        self._closed: dict[str, _Scope] = {}
        """What a function under `grad` has computed may be used after it."""

    def run(
        self, function: Callable[..., Any], arguments: Sequence[object], keywords: Mapping[str, object], name: str
    ) -> tuple[Any, Program]:
        self._open.append(scope := _Scope(name))
        scope.take((arguments, keywords))
        try:
            with watching(self):
                result = function(*arguments, **keywords)
            return result, {"result": self.encoded(result), "steps": scope.steps}
        finally:
            self._closed[name] = self._open.pop()

    def following(self, function: Callable[..., Any]) -> Callable[..., Any]:
        scope = self._open[-1]
        scope.functions += 1
        return _Followed(self, function, f"{scope.name}/{scope.functions}")

    def looks_into(self, layer: object) -> bool:
        if isinstance(layer, Layer) and has_own_backends(layer):
            raise UnrecordableError(f"{type(layer).__name__} has backends of its own")
        return not is_built_in(type(layer)) or layer not in self._paths

    def saw(self, name: str, arguments: Sequence[object], options: dict[str, object], result: object) -> None:
        scope = self._open[-1]
        draws = name in ("uniform", "normal") or (name == "attention" and options.get("dropout"))
        # Random values follow from the name of the layer that draws them.
        if draws and self._names_drawers and self._paths and self._paths.get(drawer := current_tracer().callers[-1]):
            name, arguments = "draw", [drawer, name, *arguments]
        scope.steps.append([name, [*map(self.encoded, arguments)], {k: self.encoded(v) for k, v in options.items()}])
        scope.take(result)

    def encoded(self, item: object) -> object:
        match item:
            case Value():
                return {"value": self._reference(item)}
            case Formula():
                return {"formula": [item.function, *map(self.encoded, item.operands)]}
            case Steps():
                return self._size(item)
            case None | bool() | str():
                return item
            case int() | np.integer():
                return int(item)
            case complex() | np.ndarray() | np.generic() if np.iscomplexobj(item):
                return {"complex": [*map(self.encoded, (item.real, item.imag))]}
            case np.ndarray() | np.generic():
                return self._constant(np.asarray(item))
            case float():
                return item if math.isfinite(item) else {"float": str(item)}
            case tuple() | list() | range():
                return {"tuple" if isinstance(item, tuple) else "list": [*map(self.encoded, item)]}
            case slice():
                return {"slice": [*map(self.encoded, (item.start, item.stop, item.step))]}
            case Mapping() if all(isinstance(key, str) for key in item):
                return {"dict": {key: self.encoded(part) for key, part in item.items()}}
            case Mapping():  # JSON would turn its keys into text
                return {"items": [*map(self.encoded, item.items())]}
            case _Followed():
                return item.encoded(self._open[-1].name)
            case type() | np.dtype():
                return {"dtype": np.dtype(item).name}
            case Layer() if item in self._paths:
                return {"layer": self._paths[item]}
            case Array():
                states = ((path, state_by_name(layer).items()) for layer, path in self._paths.items())
                for path, name in ((path, name) for path, state in states for name, array in state if array is item):
                    return {"state": [path, name]}
        if item is Ellipsis:
            return {"ellipsis": None}
        raise UnrecordableError(f"it computes with {item!r}, which is neither a constant nor its state")

    def _reference(self, value: Value) -> object:
        for scope in chain(reversed(self._open), self._closed.values()):
            if value in scope.numbers:
                return scope.reference(scope.numbers[value])
        if isinstance(value.node.op, Named):
            return self._reference(*value.node.inputs)
        if isinstance(value.node.op, Reshape):
            self.saw("with_shape", [*value.node.inputs, value.shape], {}, value)
            return self._reference(value)
        raise UnrecordableError("it uses kernels of its own, or operations that aren't in veles_lite.ops")

    def _size(self, steps: Steps) -> object:
        """The time of sequences differs from call to call, so it is taken from some value."""
        for scope in self._open:
            for number, value in enumerate(scope.values):
                for axis, own in enumerate(value.shape):
                    if own is steps:
                        return {"size": [scope.reference(number), axis, 1]}
        raise UnrecordableError("it computes with the length of sequences that it wasn't given")

    def _constant(self, values: Values) -> object:
        flat = values.ravel()
        equal = (own.dtype == flat.dtype and own.tobytes() == flat.tobytes() for own in self._constants)
        if (number := next((number for number, same in enumerate(equal) if same), None)) is None:
            number = len(self._constants)
            self._constants.append(flat.copy())
        return {"constant": [number, [*values.shape]]}


def record(
    function: Callable[..., object],
    inputs: Sequence[object],
    layers: Mapping[str, Layer],
    constants: list[Values],
    *,
    names_drawers: bool = True,
) -> Program:
    """`layers` are those that it may use, by path. Its constants are added to that list."""
    _, program = _Recorder(layers, constants, names_drawers).run(function, inputs, {}, "")
    _require_no_writes(layers)
    return program


def takes_the_padding(program: Program) -> bool:
    """Whether it may hold the padded time of sequences as a plain number, which only `ops.padded` gives."""
    return '["padded", ' in json.dumps(program["steps"], default=str)


def layers_by_path(layer: Layer) -> dict[str, Layer]:
    """Those that the layer's programs may name."""
    with untraced():
        return {"": layer, **sub_layers(layer)}


def stored_form(item: Any) -> Any:
    """A program in which `fitted` has found lines, as plain data again. Only arguments may go by the batch size."""
    if isinstance(item, Linear):
        return {"batch": [item.slope, item.offset]}
    if isinstance(item, list):
        return [*map(stored_form, item)]
    if not isinstance(item, dict):
        return item
    if item.keys() in ({"value"}, {"size"}, {"constant"}) and any(lines_in(item)):
        raise BatchSizeError("its operations depend on the size of the batch, or differ from call to call")
    return {key: stored_form(part) for key, part in item.items()}


def state_by_name(layer: Layer) -> dict[str, Array]:
    with untraced():
        return own_state(layer)


def _require_no_writes(layers: Mapping[str, Layer]) -> None:
    """A program has no step for them. Built-in layers, and random draws, update their own state."""
    trace = current_tracer().trace
    for layer in layers.values():
        for name, array in state_by_name(layer).items():
            if name != "draws" and not is_built_in(type(layer)) and trace.stored(array) is not None:
                raise UnrecordableError(f"it writes to its {name}")


def values_in(item: object) -> Iterator[Value]:
    if isinstance(item, Value):
        yield item
    elif isinstance(item, Mapping | list | tuple):
        for part in (item[key] for key in sorted(item)) if isinstance(item, Mapping) else item:
            yield from values_in(part)
