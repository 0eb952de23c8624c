"""Calling layers and networks on numpy values, and asking for the gradients of the last call."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from types import NoneType
from typing import TYPE_CHECKING, Any

import numpy as np

from veles_lite.array import Array, as_numbers
from veles_lite.compiler.precision import Precision, default_float, require_precision
from veles_lite.data.parts import as_parts, each_part, from_parts
from veles_lite.devices.device import Device
from veles_lite.errors import BadFormatError, GraphError, NoGradientError
from veles_lite.ops.creation import ones, zeros_like
from veles_lite.ops.differentiation import gradients
from veles_lite.ops.dtypes import DOUBLE
from veles_lite.ops.graph import FLOAT, DType, Value
from veles_lite.ops.reductions import mean
from veles_lite.selection import shared_device
from veles_lite.sequences import padded_sequences
from veles_lite.transforms.function import Function
from veles_lite.transforms.tracing import Trace, current_trace
from veles_lite.trees import map_leaves
from veles_lite.units.batches.calls import write_gradient
from veles_lite.units.batches.feed import Batch, call_type, input_specs
from veles_lite.units.batches.tensor import Offsets, Tensor
from veles_lite.units.layers.applying import serves_a_workflow, watch_the_owners
from veles_lite.units.layers.backward import seed_of
from veles_lite.units.layers.tracer import Tracer

if TYPE_CHECKING:
    from veles_lite.flow.unit import Unit


@dataclass
class _Gradients:
    """The arrays of a call's backward pass."""

    output: Tensor
    inputs: dict[str, Array]
    weights: list[Tensor]
    refusal: str = ""
    """Why there is no backward pass, which only matters once one is asked for."""


class FunctionCalls:
    """Calls through a `jit` function with a backward pass. They leave the layers' own arrays as they are."""

    def __init__(self, called: Unit, apply: Callable[..., Any]) -> None:
        self._called, self._apply = called, apply
        self.device: Device | None = None
        """The last one used."""
        self._floats: np.dtype[Any] | None = None
        self.was_last = False
        """Whether the last call came here, and didn't fire the layer as a unit."""
        self._functions: dict[tuple[Device, Precision], Function] = {}
        self._stand_ins: dict[Array, Array] = {}
        self._function: Function | None = None
        self._gradients: _Gradients | None = None

    def forward(
        self,
        arguments: Any,
        keywords: Any,
        device: Device | str,
        training: bool | None,
        carry: bool | None,
        precision: Precision,
    ) -> Any:
        """If `training` is None, the call is one of training unless the weights serve a workflow."""
        function = self._function
        if function is None or device is not self.device or precision is not function.precision:
            function = self._function = self._function_for(device, precision)
        self._gradients = None
        x = arguments[0] if len(arguments) == 1 and not keywords else None
        if not (type(x) is np.ndarray and x.dtype is FLOAT is self._floats and x.ndim and x.size):
            assert self.device is not None
            arguments, keywords, dtype = _as_layers_take_them(arguments, keywords, self.device, precision)
            if dtype != self._floats and precision == "float32":
                function = self._function = self._function_for(self.device, "float64")
        y, self._gradients = function.call((training, carry, *arguments), keywords)
        return y

    def backward(self, dy: Batch) -> Any:
        function, arrays = self._function, self._gradients
        if function is None or arrays is None:
            raise GraphError("call it on a batch before backward.")
        if arrays.refusal:
            raise NoGradientError(arrays.refusal)
        if not arrays.output.allocated:
            raise GraphError("backward needs a call that gave one array, or a dict of them.")
        write_gradient(arrays.output, dy)
        for tensor in arrays.weights:
            tensor.gradient.allocate(tensor.shape, tensor.dtype)
        function.run_later_position(1)
        return from_parts({key: array.copy_out() for key, array in arrays.inputs.items()})

    def _function_for(self, device: Device | str, precision: Precision) -> Function:
        opened = shared_device(device)
        if (function := self._functions.get((opened, precision))) is None:
            require_precision(precision, training=True)
            function = self._functions[opened, precision] = Function(
                self._traced, opened, precision, shares_memory=False, gives_numpy=True, name=self._called
            )
        self.device, self._floats = opened, default_float(precision, opened)
        return function

    def _traced(
        self, training: bool | None, carry: bool | None, /, *arguments: Any, **keywords: Any
    ) -> tuple[Any, _Gradients]:
        trace = current_trace()
        assert trace is not None
        if training is None:
            training = not serves_a_workflow(self._called)
            watch_the_owners(self._called, trace.guards)
        tracer = Tracer(trace, training, carry=carry, substitutes=self._stand_ins)
        with trace.read_by(tracer):
            y = self._apply(*arguments, **keywords)
        _keep_offsets(tracer)
        arrays = _Gradients(Tensor(), {}, [array for array in tracer.sources if isinstance(array, Tensor)])
        if all(isinstance(part, Value) for part in as_parts(y).values()):
            try:
                with trace.at(position=1, region=1):
                    _trace_backward(trace, tracer, as_parts(arguments[0]) if arguments else {}, as_parts(y), arrays)
            except NoGradientError as error:
                arrays.refusal = error.args[0]
        return y, arrays


def _trace_backward(trace: Trace, tracer: Tracer, x: dict[str, Any], y: dict[str, Value], arrays: _Gradients) -> None:
    dtype = DOUBLE if any(part.dtype == DOUBLE for part in y.values()) else FLOAT
    seeds = [(mean(loss), ones(())) for loss in tracer.losses.values()]
    for tensor, part in zip(arrays.output.arrange(y, 1, dtype).values(), y.values(), strict=True):
        tensor.allocate(part.padded_shape, dtype)
        if part.dtype.kind == "f":
            seeds.append(seed_of(trace, part, tensor.gradient))
    floats = {key: part for key, part in x.items() if part.dtype.kind == "f"}
    arrays.inputs = {key: Array.zeros(part.padded_shape, part.dtype) for key, part in floats.items()}
    sources = [*floats.values(), *(tracer.sources[tensor] for tensor in arrays.weights)]
    homes = [*arrays.inputs.values(), *(tensor.gradient for tensor in arrays.weights)]
    for source, home, term in zip(sources, homes, gradients(seeds, sources), strict=True):
        trace.store(home, zeros_like(source) if term is None else term)


def _as_layers_take_them(arguments: Any, keywords: Any, device: Device, precision: Precision) -> tuple[Any, Any, DType]:
    """Floats take the call's type, and a single input of integers becomes floats."""
    first = as_parts(arguments[0]) if arguments else {}
    values = {key: as_numbers(part, f"The {key or 'input'}") for key, part in first.items()}
    if not all(part.shape and part.size for part in values.values()):
        raise BadFormatError("its input holds no samples.")
    dtype = call_type(values, device, precision)

    def converted(leaf: Any) -> Any:
        return leaf.astype(dtype, copy=False) if isinstance(leaf, np.ndarray) and leaf.dtype.kind == "f" else leaf

    rest, keywords = map_leaves(converted, (arguments[1:], keywords))
    if not arguments:
        return (), keywords, dtype
    for key, kind in input_specs(arguments[0], values, dtype, floats=True).items():
        part = values[key].astype(dtype, copy=False) if kind.dtype == dtype else values[key]
        first[key] = padded_sequences(part, first[key].lengths) if kind.ragged else part
    return (from_parts(first), *rest), keywords, dtype


def _keep_offsets(tracer: Tracer) -> None:
    """A pool that is called by itself may be followed by a call of its Depooling."""
    for array, value in tracer.published.items():
        if isinstance(array, Offsets) and len(tracer.published) == 1:
            array.last_call = array.last_call or Offsets(owner=array.owner)
            array.last_call.put(tracer.trace, value)


def split_off_the_device(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[tuple[Any, ...], Any]:
    """A call names its device as its second argument, or by keyword. A single input may come as `x=`."""
    if len(arguments) == 2 and isinstance(arguments[1], (Device, str, NoneType)) and "device" not in keywords:
        return arguments[:1], arguments[1]
    if not keywords:
        return arguments, None
    device = keywords.pop("device", None)
    if not arguments and keywords.keys() == {"x"}:
        return (keywords.pop("x"),), device
    return arguments, device


def on_one_sample(called: Callable[..., Any], x: Batch, device: Device | str | None, modes: dict[str, Any]) -> Any:
    batch = each_part(lambda part: as_numbers(part, "The input")[None], x)
    return each_part(lambda part: part[0], called(batch, device, **{"training": False} | modes))
