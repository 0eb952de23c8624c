"""The calls that a `forward` makes, as plain data, and making them again.

A program is a list of steps: the name of a public operation, or "index", "parameter", "call" or "add_loss", with its
arguments. Values are numbered as they come: first the inputs, and then each step's results. A number
that goes by the size of the batch is {"batch": [slope, offset]}, and the time of sequences is the size of some value.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np

from veles_lite import limits, ops, settings
from veles_lite.array import Array, Values
from veles_lite.errors import BadFormatError, VelesError
from veles_lite.flow.registry import is_built_in
from veles_lite.ops import Value
from veles_lite.ops.cost import require_affordable
from veles_lite.ops.graph import ancestors
from veles_lite.ops.masks import time_axes
from veles_lite.ops.recording import WATCHER
from veles_lite.ops.sizes import Steps
from veles_lite.ops.views import Named, Reshape, broadcast_to, reshape, with_shape
from veles_lite.transforms.batch_size import BatchSizeError, Linear, lines_in
from veles_lite.transforms.tracing import untraced
from veles_lite.units.layers.applying import apply_layer
from veles_lite.units.layers.holdings import own_state, sub_layers
from veles_lite.units.layers.layer import Layer
from veles_lite.units.layers.opaque import has_own_backends
from veles_lite.units.layers.tracer import current_tracer

Program = dict[str, Any]
_CONTAINERS: dict[str, Any] = {"tuple": tuple, "list": list}


class UnrecordableError(VelesError):
    """It does something that only its class can."""


class _Recorder:
    def __init__(self, layers: Mapping[str, Layer], constants: list[Values]) -> None:
        self._paths, self._constants = {layer: path for path, layer in layers.items()}, constants
        self.numbers: dict[Value, int] = {}
        self.values: list[Value] = []
        self.steps: list[object] = []

    def looks_into(self, layer: object) -> bool:
        if isinstance(layer, Layer) and has_own_backends(layer):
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
            case Steps():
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
            case Layer() if item in self._paths:
                return {"layer": self._paths[item]}
            case Array():
                states = ((path, _state_of(layer).items()) for layer, path in self._paths.items())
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

    def _size(self, steps: Steps) -> object:
        """The time of sequences differs from call to call, so it is taken from some value."""
        for number, value in enumerate(self.values):
            for axis, own in enumerate(value.shape):
                if own is steps:
                    return {"size": [number, axis, 1]}
        raise UnrecordableError("it computes with the length of sequences that it wasn't given")

    def _constant(self, values: Values) -> object:
        flat = values.ravel()
        equal = (own.dtype == flat.dtype and own.tobytes() == flat.tobytes() for own in self._constants)
        if (number := next((number for number, same in enumerate(equal) if same), None)) is None:
            number = len(self._constants)
            self._constants.append(flat.copy())
        return {"constant": [number, [*values.shape]]}


def record(
    function: Callable[..., object], inputs: Sequence[object], layers: Mapping[str, Layer], constants: list[Values]
) -> Program:
    """`layers` are those that it may use, by path. Its constants are added to that list."""
    recorder = _Recorder(layers, constants)
    recorder.take(inputs)
    token = WATCHER.set(recorder)
    try:
        result = function(*inputs)
    finally:
        WATCHER.reset(token)
    _require_no_writes(layers)
    return {"result": recorder.encoded(result), "steps": recorder.steps}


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


def replay(
    program: Program,
    inputs: Sequence[object],
    layers: Mapping[str, Layer],
    constants: Sequence[Values],
    squeeze: Callable[..., Value] = ops.squeeze,
) -> Any:
    """No name from the program is looked up anywhere but in `ops` and in these layers."""
    values = [*_values_in(inputs)]
    given = set(values)
    # That of a ragged input tells masks which axis the lengths run along.
    batch = next((x for x in values if time_axes(x.shape)), values[0]).shape[0]

    def decoded(item: Any) -> Any:
        if not isinstance(item, dict):
            return item
        ((kind, content),) = item.items()
        if kind in _CONTAINERS:
            return _CONTAINERS[kind](map(decoded, content))
        decoders: dict[str, Callable[[], object]] = {
            "value": lambda: values[content],
            "size": lambda: _times(values[content[0]].shape[content[1]], content[2]),
            "batch": lambda: _by_the_batch(batch, *content),
            "constant": lambda: constants[content[0]].reshape(content[1]),
            "float": lambda: float(content),
            "slice": lambda: slice(*map(decoded, content)),
            "ellipsis": lambda: Ellipsis,
            "dict": lambda: {key: decoded(part) for key, part in content.items()},
            "dtype": lambda: np.dtype(content),
            "layer": lambda: layers[content],
            "state": lambda: _state_of(layers[content[0]])[content[1]],
        }
        return decoders[kind]()

    functions = {name: getattr(ops, name) for name in ops.__all__ if not isinstance(getattr(ops, name), type)}
    functions |= {"index": Value.__getitem__, "with_shape": _with_shape, "parameter": _parameter, "call": _call}
    functions["squeeze"] = squeeze
    functions |= {"add_loss": partial(Layer.add_loss, layers[""])} if layers else {}
    weights = (array for layer in layers.values() for array in _state_of(layer).values() if array.allocated)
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
    """The reshape and the broadcast check the shape. A recorder sees one Reshape, as where this step came from."""
    return with_shape(x, broadcast_to(reshape(x, shape), shape).shape)


def _call(
    layer: Layer, /, *inputs: Any, training: bool | None = None, carry: bool | None = None, **keywords: Any
) -> Any:
    with current_tracer().in_modes(training=training, carry=carry):
        return apply_layer(layer, *inputs, **keywords)


def _parameter(layer: Layer, name: str) -> Value:
    tracer = current_tracer()
    with nullcontext() if layer is tracer.callers[-1] else tracer.inside(layer):
        return Layer.parameter(layer, name, _state_of(layer)[name].shape, init=0)


def _state_of(layer: Layer) -> dict[str, Array]:
    with untraced():
        return own_state(layer)


def _require_no_writes(layers: Mapping[str, Layer]) -> None:
    """A program has no step for them. Built-in layers, and random draws, update their own state."""
    trace = current_tracer().trace
    for layer in layers.values():
        for name, array in _state_of(layer).items():
            if name != "draws" and not is_built_in(type(layer)) and trace.stored(array) is not None:
                raise UnrecordableError(f"it writes to its {name}")


def _by_the_batch(batch: int, slope: float, offset: float) -> float:
    if not isinstance(slope, int | float) or not isinstance(offset, int | float):
        raise TypeError("a line in the size of the batch takes two numbers")
    return batch if isinstance(slope, int) and (slope, offset) == (1, 0) else slope * int(batch) + offset


def _times(size: int, factor: int) -> int:
    return size if factor == 1 else size * settings.integer("the factor of a size", factor)


def _values_in(item: object) -> Iterator[Value]:
    if isinstance(item, Value):
        yield item
    elif isinstance(item, Mapping | list | tuple):
        for part in (item[key] for key in sorted(item)) if isinstance(item, Mapping) else item:
            yield from _values_in(part)
