"""Tracing a layer on values."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from veles_lite import limits
from veles_lite.array import Array, Shape, as_numbers
from veles_lite.data.parts import keys_text
from veles_lite.errors import BadFormatError, shape_text
from veles_lite.flow.precision import precision_of
from veles_lite.flow.unit import Unit, name_stem, wiring
from veles_lite.ops import recording
from veles_lite.ops.dtypes import DOUBLE
from veles_lite.ops.graph import Value
from veles_lite.ops.leaves import as_value
from veles_lite.ops.sizes import time_axes
from veles_lite.ops.views import named
from veles_lite.transforms.guards import Guards
from veles_lite.transforms.places import is_users
from veles_lite.transforms.tracing import Trace, current_trace, untraced
from veles_lite.trees import leaves_of, map_leaves
from veles_lite.units.layers import opaque
from veles_lite.units.layers.holdings import Init, holdings_of, is_a_layer, outermost, state_array, tensors
from veles_lite.units.layers.tracer import Tracer, current_tracer

if TYPE_CHECKING:
    from veles_lite.units.layers.layer import Layer


def apply_layer(layer: Layer, /, *arguments: Any, **keywords: Any) -> Any:
    """A dict that comes alone gives `forward` its entries by name."""
    tracer = current_tracer("calling a layer on a traced value")
    earlier_losses = len(tracer.added)
    with tracer.inside(layer), recording.call(layer, arguments, keywords | tracer.modes) as called:
        if wiring(layer).work.is_opaque():
            y = opaque.apply(layer, _only_input(arguments, keywords), tracer)
        else:
            flags = {name: item for name, item in vars(layer).items() if type(item) is bool}
            y = _forward(layer, arguments, keywords, tracer.training)
            _refuse_a_flipped_flag(layer, flags, tracer.trace)
            if not any(isinstance(leaf, Value) for leaf in leaves_of(y)):
                raise BadFormatError(f"its forward must return a traced value, or a dict of them, not {y!r}.")
            # With nodes of its own, so that a gradient can be taken at this very place.
            y = map_leaves(lambda leaf: named(leaf, "output") if isinstance(leaf, Value) else leaf, y)
        for _, outputs in tracer.added[earlier_losses:]:
            outputs.extend(leaf for leaf in leaves_of(y) if isinstance(leaf, Value))
        holdings_of(layer).was_traced, tracer.outputs[layer] = True, y
        return called(y)


def apply_as_a_unit(layer: Layer, /, *inputs: Any) -> Any:
    """Units pass on a value or a flat dict. So a tuple's entries are named output1, output2 and so on."""
    y = apply_layer(layer, *inputs)
    if not layer._GIVES_TUPLES:  # noqa: SLF001
        return y
    parts = dict(_named_leaves(y, ""))
    return parts if len(parts) > 1 else next(iter(parts.values()))


def _named_leaves(tree: Any, name: str) -> Iterator[tuple[str, Value]]:
    if isinstance(tree, dict | tuple):
        start = f"{name}_" if name else "" if isinstance(tree, dict) else "output"
        for key, item in tree.items() if isinstance(tree, dict) else enumerate(tree, 1):
            yield from _named_leaves(item, f"{start}{key}")
    elif tree is not None:
        yield name, tree


def call_in_a_trace(called: Any, apply: Callable[..., Any], arguments: Any, keywords: Any, **modes: bool | None) -> Any:
    """A layer or a network is called by a `forward`, whose mode it takes, or by a function."""
    trace = current_trace()
    assert trace is not None
    arguments = (map_leaves(_as_traced, arguments[0]), *arguments[1:]) if arguments else ()
    if isinstance(tracer := trace.reader, Tracer):
        with tracer.in_modes(**modes):
            return apply(*arguments, **keywords)
    if Tracer not in trace.notes:
        trace.notes[Tracer] = Tracer(trace, training=True)
    tracer = trace.notes[Tracer]
    if not trace.is_in_a_loss and called not in trace.modes:
        trace.modes[called] = not serves_a_workflow(called)
    tracer.training = not trace.is_in_a_loss and trace.modes[called]
    with trace.read_by(tracer), tracer.in_modes(**modes), _named_meanwhile(called, tracer):
        return apply(*arguments, **keywords)


def serves_a_workflow(called: Any) -> bool:
    """Whether a layer or a network, or a layer whose weights it shares, is part of one."""
    with untraced():
        return any(outermost(unit).workflow is not None for unit in _owners(called))


def watch_the_owners(called: Any, guards: Guards) -> None:
    """Guard the answer of `serves_a_workflow`. Other guards have to notice if it gets other weights."""
    with untraced():
        for unit in _owners(called):
            guards.watch(unit, "workflow")
            while is_a_layer(unit):
                guards.watch(holdings_of(unit), "part_of")
                if (part_of := holdings_of(unit).part_of) is None:
                    break
                guards.watch(unit := part_of[0], "workflow")


def _owners(called: Any) -> list[Unit]:
    layers = called.layers if hasattr(type(called), "lay_out") else [called]
    owners = (unit for layer in layers for unit in (layer, *(tensor.owner for tensor in tensors(layer))))
    return [unit for unit in dict.fromkeys(owners) if unit is not None]


def weights_for(layer: Layer, name: str, sizes: Shape, init: Init, trainable: bool, trace: Trace) -> Array:
    """The layer's array of this name, with its first values if it has none yet."""
    if time_axes(sizes):
        raise BadFormatError(
            "it takes sequences of unequal length as (batch, time, features), since its weights can't depend on "
            "their length. Put an Embedding or a Reshape before it."
        )
    array, dtype = state_array(layer, name, trainable), np.dtype(trace.options.dtype)
    if not array.allocated:
        if limits.ALLOWANCE.get():
            raise BadFormatError(f"its file has no values for its {name}.")
        Array().allocate(sizes)  # refuses too large a shape before any values are drawn
        given = init(Unit.random(layer, *name.encode()), sizes) if callable(init) else init
        values = as_numbers(given, f"The init of {name}")
        if values.shape != sizes[len(sizes) - values.ndim :]:
            raise BadFormatError(f"its {name} is {shape_text(sizes)}, but init gives {shape_text(values.shape)}.")
        array.allocate(sizes, dtype)
        if callable(init) or "float64" not in (trace.options.precision, precision_of(outermost(layer))):
            values = values.astype(np.float32)  # so that a float64 reference starts from the same values
        array.write(np.broadcast_to(values, sizes))
    elif array.shape != sizes:
        raise BadFormatError(
            f"its {name} array is {shape_text(array.shape)}, but this input needs {shape_text(sizes)}."
        )
    elif array.dtype != dtype and _takes_the_traces_type(array, layer, trace):
        values = array.peek()
        array.allocate(sizes, dtype)
        array.write(values)
    return array


def _takes_the_traces_type(weights: Array, layer: Layer, trace: Trace) -> bool:
    """First values are float32 in a float32 network, however they were given. Training in float64 widens them."""
    if weights.dtype.kind != "f":
        return True
    if weights in trace.frozen or trace.is_for_any_size:
        return False
    if weights.dtype == DOUBLE:
        return not trace.has_doubles and not holdings_of(layer).was_traced
    return precision_of(outermost(layer)) == "float64"


@contextmanager
def _named_meanwhile(unit: Unit, tracer: Tracer) -> Iterator[None]:
    """First weights and random draws follow from names, so two unnamed layers of one function need two."""
    with untraced():
        is_unnamed = unit.name is None and outermost(unit) is unit
    if is_unnamed and unit not in tracer.names:
        stem = name_stem(type(unit))
        tracer.names[unit] = f"{stem}{1 + sum(name_stem(type(other)) == stem for other in tracer.names)}"
    if is_unnamed:
        unit.name = tracer.names[unit]
    try:
        yield
    finally:
        if is_unnamed:
            unit.name = None


def _forward(layer: Layer, arguments: tuple[Any, ...], keywords: dict[str, Any], training: bool) -> Any:
    forward = layer.forward
    if is_users(forward) and "training" in inspect.signature(forward).parameters:
        keywords = keywords | {"training": training}
    if len(arguments) != 1 or not isinstance(parts := arguments[0], Mapping):
        return forward(*arguments, **keywords)
    try:
        inspect.signature(forward).bind(**parts, **keywords)
    except TypeError:
        raise BadFormatError(
            f"its input is {keys_text(parts)}, so it needs forward(self, {', '.join(parts)}). "
            "Begin with a layer of your own, which may hold other layers."
        ) from None
    return forward(**parts, **keywords)


def _refuse_a_flipped_flag(layer: Layer, flags: dict[str, bool], trace: Trace) -> None:
    own = vars(layer)
    flipped = [name for name, flag in flags.items() if own.get(name) is not flag]
    if flipped and any(isinstance(item, Array) and trace.stored(item) is not None for item in own.values()):
        raise BadFormatError(
            f"its forward writes an array and flips {flipped[0]}, but Python's part of it runs only while it is "
            "traced. Keep the flag in an Array, and choose with ops.where."
        )


def _only_input(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Value:
    if len(arguments) != 1 or keywords:
        raise BadFormatError("it has backends of its own, which take one input and nothing else.")
    if isinstance(arguments[0], Mapping):
        raise BadFormatError(
            f"its input is {keys_text(arguments[0])}, which only a layer that defines forward can take."
        )
    return as_value(arguments[0])


def _as_traced(leaf: Any) -> Any:
    return recording.watched("asarray", as_value)(leaf) if isinstance(leaf, Array | np.ndarray) else leaf
