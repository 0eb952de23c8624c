"""Making the calls of a stored program again. See programs.py for its form.

No name from a program is looked up anywhere but in `ops`, in the table here, and in the layers that it is given.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NoReturn

import numpy as np

from veles_lite import limits, ops, settings
from veles_lite.array import Values
from veles_lite.errors import distrusting
from veles_lite.ops import Value
from veles_lite.ops.cost import require_affordable
from veles_lite.ops.dtypes import complex_type
from veles_lite.ops.graph import ancestors
from veles_lite.ops.sizes import time_axes
from veles_lite.ops.symbolic import Formula
from veles_lite.ops.views import broadcast_to, reshape, with_shape
from veles_lite.transforms.custom_vjp import custom_vjp
from veles_lite.transforms.grad import value_and_grad
from veles_lite.transforms.vmap import vmap
from veles_lite.units.layers.applying import apply_layer
from veles_lite.units.layers.functional import call_with_weights
from veles_lite.units.layers.layer import Layer
from veles_lite.units.layers.tracer import current_tracer
from veles_lite.units.networks.programs import Program, state_by_name, values_in

_CONTAINERS: dict[str, Any] = {"tuple": tuple, "list": list, "items": dict}
_TRANSFORMS = value_and_grad, vmap


def replay(
    program: Program,
    inputs: Sequence[object],
    layers: Mapping[str, Layer],
    constants: Sequence[Values],
    **meanings: Callable[..., Value],
) -> Any:
    """`meanings` are those that some operations had when the program was stored."""
    return _Player([*values_in(inputs)], layers, constants, meanings).play(program)


class _Player:
    def __init__(
        self,
        inputs: Sequence[Value],
        layers: Mapping[str, Layer],
        constants: Sequence[Values],
        meanings: Mapping[str, Callable[..., Value]],
    ) -> None:
        self._inputs, self._layers, self._constants = inputs, layers, constants
        self._operations = _operations(layers) | {**meanings}
        # That of a ragged input tells masks which axis the lengths run along.
        self._batch = next((x for x in inputs if time_axes(x.shape)), inputs[0]).shape[0]
        self._values: dict[str, list[Value]] = {}
        """By the name of their function."""
        self._functions: dict[str, Callable[..., Any]] = {}
        self._depth = 0
        weights = (array for layer in layers.values() for array in state_by_name(layer).values() if array.allocated)
        stored: list[Any] = [*inputs, *constants, *weights]
        self._stored_count = sum(item.padded_size if isinstance(item, Value) else item.size for item in stored)

    def play(self, program: Program) -> Any:
        return self._run(program, "", self._inputs)

    def _run(self, program: Program, name: str, inputs: object) -> Any:
        """A stated gradient's function may be called after the whole program, and is then held to the limits anew."""
        self._depth += 1
        try:
            with distrusting("its recorded operations are damaged"), limits.bounded(self._stored_count):
                limits.require_depth(self._depth - 1)
                result = self._steps(program, name, inputs)
                if self._depth == 1:
                    self._require_affordable()
                return result
        finally:
            self._depth -= 1

    def _steps(self, program: Program, name: str, inputs: object) -> Any:
        values = self._values[name] = [*values_in(inputs)]
        for operation, arguments, options in program["steps"]:
            if name:  # a function may run many times, and a step needn't make a node
                limits.count_operation()
            keywords = {key: self._decoded(item) for key, item in options.items()}
            values += values_in(self._operations[operation](*map(self._decoded, arguments), **keywords))
        return self._decoded(program["result"])

    def _require_affordable(self) -> None:
        given = {*self._inputs}
        made = (value.node for values in self._values.values() for value in values if value not in given)
        require_affordable(ancestors(made, given.__contains__))

    def _function(self, program: Program) -> Callable[..., Any]:
        name = program["name"] or "/"
        self._functions[name] = lambda *arguments, **keywords: self._run(program, name, (arguments, keywords))
        return self._functions[name]

    def _value(self, reference: Any) -> Value:
        name, number = reference if isinstance(reference, list) else ("", reference)
        value: Value = self._values[name][number]
        return value

    def _decoded(self, item: Any) -> Any:
        if not isinstance(item, dict):
            return item
        ((kind, content),) = item.items()
        if kind in _CONTAINERS:
            return _CONTAINERS[kind](map(self._decoded, content))
        decoders: dict[str, Callable[[], object]] = {
            "value": lambda: self._value(content),
            "size": lambda: _times(self._value(content[0]).shape[content[1]], content[2]),
            "batch": lambda: _by_the_batch(self._batch, *content),
            "formula": lambda: Formula(content[0], *map(self._decoded, content[1:])),
            "constant": lambda: self._constants[content[0]].reshape(content[1]),
            "float": lambda: float(content),
            "complex": lambda: _complex(*map(self._decoded, content)),
            "slice": lambda: slice(*map(self._decoded, content)),
            "ellipsis": lambda: Ellipsis,
            "dict": lambda: {key: self._decoded(part) for key, part in content.items()},
            "dtype": lambda: np.dtype(content),
            "layer": lambda: self._layers[content],
            "state": lambda: state_by_name(self._layers[content[0]])[content[1]],
            "function": lambda: self._function(content),
            "named": lambda: self._functions.get(content, _never_called),
        }
        return decoders[kind]()


def _operations(layers: Mapping[str, Layer]) -> dict[str, Callable[..., Any]]:
    operations = {**ops.RECORDED}
    operations |= {"index": Value.__getitem__, "with_shape": _with_shape, "parameter": _parameter, "call": _call}
    operations |= {transform.__name__: partial(_transformed, transform) for transform in _TRANSFORMS}
    operations |= {"draw": _draw, "custom_vjp": _custom_vjp, "functional_call": call_with_weights}
    if layers:
        operations["add_loss"] = partial(Layer.add_loss, layers[""])
    return operations


def _transformed(transform: Callable[..., Any], function: Any, arguments: Any, keywords: Any, /, **options: Any) -> Any:
    return transform(function, **options)(*arguments, **keywords)


def _with_shape(x: Value, shape: Sequence[int]) -> Value:
    """The reshape and the broadcast check the shape. A recorder sees one Reshape, as where this step came from."""
    return with_shape(x, broadcast_to(reshape(x, shape), shape).shape)


def _call(
    layer: Layer, /, *inputs: Any, training: bool | None = None, carry: bool | None = None, **keywords: Any
) -> Any:
    with current_tracer().in_modes(training=training, carry=carry):
        return apply_layer(layer, *inputs, **keywords)


def _custom_vjp(function: Any, fwd: Any, bwd: Any, arguments: Any, nondiff_argnums: Any, /) -> Any:
    custom = custom_vjp(function, nondiff_argnums)
    custom.defvjp(fwd, bwd)
    return custom(*arguments)


def _complex(real: float | Values, imaginary: float | Values) -> complex | Values:
    numbers = np.stack([real, imaginary], -1)
    numbers = numbers.view(complex_type(numbers.dtype))[..., 0]
    return numbers.item() if isinstance(real, float) else numbers


def _never_called(*arguments: object, **keywords: object) -> NoReturn:
    raise LookupError("a function has no steps")


def _draw(layer: Layer, name: str, /, *arguments: Any, **options: Any) -> Any:
    operations: dict[str, Any] = {"uniform": ops.uniform, "normal": ops.normal, "attention": ops.attention}
    with current_tracer().inside(layer):
        return operations[name](*arguments, **options)


def _parameter(layer: Layer, name: str) -> Value:
    tracer = current_tracer()
    with nullcontext() if layer is tracer.callers[-1] else tracer.inside(layer):
        return Layer.parameter(layer, name, state_by_name(layer)[name].shape, init=0)


def _by_the_batch(batch: int, slope: float, offset: float) -> float:
    if not isinstance(slope, int | float) or not isinstance(offset, int | float):
        raise TypeError("a line in the size of the batch takes two numbers")
    return batch if isinstance(slope, int) and (slope, offset) == (1, 0) else slope * int(batch) + offset


def _times(size: int, factor: int) -> int:
    return size if factor == 1 else size * settings.integer("the factor of a size", factor)
