"""The calls that a `forward` makes, as plain data, and making them again.

A program is a list of steps: the name of a public operation, or "index", "parameter", "call" or "add_loss", with its
arguments. Values are numbered as they come: first the inputs, and then each step's results.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from veles_lite import limits, ops, settings
from veles_lite.array import Array, Values
from veles_lite.errors import BadFormatError, VelesError
from veles_lite.flow.registry import is_built_in
from veles_lite.ops import Value
from veles_lite.ops.cost import require_affordable
from veles_lite.ops.graph import ancestors
from veles_lite.ops.indexing import index
from veles_lite.ops.recording import WATCHER
from veles_lite.ops.sizes import BatchSize, Padded
from veles_lite.ops.views import Named, Reshape
from veles_lite.units.layers.layer import Layer
from veles_lite.units.layers.stateful import Stateful
from veles_lite.units.layers.tracer import current_tracer

Program = dict[str, Any]
_CONTAINERS: dict[str, Any] = {"tuple": tuple, "list": list}


class UnrecordableError(VelesError):
    """It does something that only its class can."""


class _Recorder:
    def __init__(self, layers: Mapping[str, Stateful], constants: list[Values]) -> None:
        self._paths, self._constants = {layer: path for path, layer in layers.items()}, constants
        self.numbers: dict[Value, int] = {}
        self.values: list[Value] = []
        self.steps: list[object] = []

    def looks_into(self, layer: object) -> bool:
        if isinstance(layer, Layer) and layer.is_opaque():
            raise UnrecordableError(f"{type(layer).__name__} has backends of its own")
        return not is_built_in(type(layer)) or layer not in self._paths

    def saw(self, name: str, arguments: Sequence[object], options: dict[str, object], result: object) -> None:
        self.steps.append([name, [*map(self.encoded, arguments)], {k: self.encoded(v) for k, v in options.items()}])
        self.take(result)

    def take(self, result: object) -> None:
        for value in _values_in(result):
            self.numbers[value] = len(self.values)
            self.values.append(value)

    def encoded(self, item: object) -> object:
        match item:
            case Value():
                return {"value": self._number(item)}
            case Padded():
                return self._size(item)
            case None | bool() | str():
                return item
            case int() | np.integer():
                return int(item)
            case np.ndarray() | np.generic():
                return self._constant(np.asarray(item))
            case float():
                return item if math.isfinite(item) else {"float": str(item)}
            case tuple() | list() | range():
                return {"tuple" if isinstance(item, tuple) else "list": [*map(self.encoded, item)]}
            case slice():
                return {"slice": [*map(self.encoded, (item.start, item.stop, item.step))]}
            case Mapping():
                return {"dict": {key: self.encoded(part) for key, part in item.items()}}
            case type() | np.dtype():
                return {"dtype": np.dtype(item).name}
            case Stateful() if item in self._paths:
                return {"layer": self._paths[item]}
            case Array():
                states = ((path, layer.own_state().items()) for layer, path in self._paths.items())
                for path, name in ((path, name) for path, state in states for name, array in state if array is item):
                    return {"state": [path, name]}
        if item is Ellipsis:
            return {"ellipsis": None}
        raise UnrecordableError(f"it computes with {item!r}, which is neither a constant nor its state")

    def _number(self, value: Value) -> int:
        while value not in self.numbers and isinstance(value.node.op, Named):
            (value,) = value.node.inputs
        if value not in self.numbers and isinstance(value.node.op, Reshape):
            self.saw("with_shape", [*value.node.inputs, value.shape], {}, value)
        if value not in self.numbers:
            raise UnrecordableError("it uses kernels of its own, or operations that aren't in veles_lite.ops")
        return self.numbers[value]

    def _size(self, size: Padded) -> object:
        """The batch and the time of sequences differ from call to call, so they are taken from some value."""
        axes = [(number, axis, own) for number, value in enumerate(self.values) for axis, own in enumerate(value.shape)]
        for number, axis, own in axes:
            if own is size:
                return {"size": [number, axis, 1]}
        if isinstance(size, BatchSize) and size == size.samples * size.step:
            return {"size": [0, 0, size.step]}
        raise UnrecordableError("it computes with the size of the batch")

    def _constant(self, values: Values) -> object:
        flat = values.ravel()
        equal = (own.dtype == flat.dtype and own.tobytes() == flat.tobytes() for own in self._constants)
        if (number := next((number for number, same in enumerate(equal) if same), None)) is None:
            number = len(self._constants)
            self._constants.append(flat.copy())
        return {"constant": [number, [*values.shape]]}


def record(
    function: Callable[..., object], inputs: Sequence[object], layers: Mapping[str, Stateful], constants: list[Values]
) -> Program:
    """`layers` are those that it may use, by path. Its constants are added to that list."""
    recorder = _Recorder(layers, constants)
    recorder.take(inputs)
    token = WATCHER.set(recorder)
    try:
        result = function(*inputs)
    finally:
        WATCHER.reset(token)
    return {"result": recorder.encoded(result), "steps": recorder.steps}


def replay(program: Program, inputs: Sequence[object], layers: Mapping[str, Layer], constants: Sequence[Values]) -> Any:
    """No name from the program is looked up anywhere but in `ops` and in these layers."""
    values = [*_values_in(inputs)]
    given = set(values)

    def decoded(item: Any) -> Any:
        if not isinstance(item, dict):
            return item
        ((kind, content),) = item.items()
        if kind in _CONTAINERS:
            return _CONTAINERS[kind](map(decoded, content))
        decoders: dict[str, Callable[[], object]] = {
            "value": lambda: values[content],
            "size": lambda: _times(values[content[0]].shape[content[1]], content[2]),
            "constant": lambda: constants[content[0]].reshape(content[1]),
            "float": lambda: float(content),
            "slice": lambda: slice(*map(decoded, content)),
            "ellipsis": lambda: Ellipsis,
            "dict": lambda: {key: decoded(part) for key, part in content.items()},
            "dtype": lambda: np.dtype(content),
            "layer": lambda: layers[content],
            "state": lambda: layers[content[0]].own_state()[content[1]],
        }
        return decoders[kind]()

    functions = {name: getattr(ops, name) for name in ops.__all__ if not isinstance(getattr(ops, name), type)}
    functions |= {"index": index, "with_shape": _with_shape, "parameter": _parameter, "call": _call}
    functions |= {"add_loss": layers[""].add_loss} if layers else {}
    weights = (array for layer in layers.values() for array in layer.own_state().values() if array.allocated)
    stored: list[Any] = [*given, *constants, *weights]
    try:
        with limits.bounded(sum(item.size for item in stored)):
            for name, arguments, options in program["steps"]:
                keywords = {key: decoded(item) for key, item in options.items()}
                values += _values_in(functions[name](*map(decoded, arguments), **keywords))
            require_affordable(ancestors((value.node for value in values if value not in given), given.__contains__))
        return decoded(program["result"])
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError) as error:
        raise BadFormatError(f"its recorded operations are damaged ({error!r}).") from None


def _with_shape(x: Value, shape: Sequence[int]) -> Value:
    """The reshape checks the sizes. The broadcast then only marks the batch and the time."""
    return ops.broadcast_to(ops.reshape(x, shape), shape)


def _call(layer: Layer, *inputs: Any) -> Any:
    return Layer.apply(layer, *inputs)


def _parameter(layer: Layer, name: str) -> Value:
    with current_tracer().inside(layer):
        return layer.parameter(name, layer.own_state()[name].shape, init=0)


def _times(size: int, factor: int) -> int:
    return size if factor == 1 else size * settings.integer("the factor of a size", factor)


def _values_in(item: object) -> Iterator[Value]:
    if isinstance(item, Value):
        yield item
    elif isinstance(item, Mapping | list | tuple):
        for part in (item[key] for key in sorted(item)) if isinstance(item, Mapping) else item:
            yield from _values_in(part)
