"""Layers and networks as functions of their weights, for `grad` and `vmap`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from veles_lite.array import Array
from veles_lite.errors import BadFormatError, GraphError, shape_text
from veles_lite.ops import recording
from veles_lite.ops.elementwise import as_float
from veles_lite.ops.graph import Operand, Value
from veles_lite.transforms.arguments import Input, is_run_time
from veles_lite.transforms.tracing import Trace, current_trace, untraced
from veles_lite.transforms.vmap import OwnPart
from veles_lite.trees import map_leaves
from veles_lite.units.layers.holdings import Untrained, is_a_layer, sub_layers, tensors
from veles_lite.units.layers.opaque import has_own_backends


def weights_of(network: Any, x: Any = None) -> dict[str, Array]:
    """The weights and running statistics of a layer or a network, by path, for `functional_call`.

    A list of networks of one form gives copies of theirs, stacked along a new first axis. With a batch `x`, those that
    have no weights yet get their first ones, each its own.

    Examples:
        >>> nets = [FullyConnected(3) for _ in range(8)]
        >>> weights_of(nets, np.ones((1, 5), np.float32))["weights"].shape
        (8, 5, 3)
    """
    is_one = not isinstance(network, list | tuple)
    members = [network] if is_one else [*network]
    with untraced():
        for member in members or [network]:
            _require_a_network(member, "weights_of")
        if x is not None:
            _draw_first_weights(members, x)
        states = [*map(_own_weights, members)]
        return states[0] if is_one else _stacked(states, _trained(members[0]))


def functional_call(network: Any, weights: Mapping[str, Operand], /, *arguments: Any, **keywords: Any) -> Any:
    """Call a layer or a network with these weights in the place of its own, in a function that is traced.

    `weights` has some or all of the keys of `weights_of(network)`. Frozen layers' weights get no gradient.

    Examples:
        >>> from veles_lite import grad
        >>> net, x = FullyConnected(1), np.float32([[2, 3]])
        >>> slopes = grad(lambda weights: functional_call(net, weights, x).sum())(weights_of(net, x))
        >>> slopes["weights"].read().tolist()
        [[2.0], [3.0]]
    """
    if current_trace() is None:
        raise GraphError("functional_call works only in a forward, or in a function under jit, grad or vmap.")
    with untraced():
        _require_a_network(network, "functional_call")
        given = [(array, path, weights[path]) for array, path in _paths(network, weights).items()]
    return call_with_weights(lambda: network(*arguments, **keywords), given)


@partial(recording.watched, "functional_call")
def call_with_weights(function: Callable[[], Any], weights: Sequence[tuple[Array, str, Operand]]) -> Any:
    """Each of the `weights` is a layer's array, its path, and what stands for it meanwhile."""
    trace = current_trace()
    assert trace is not None
    homes, paths = {array: _home_of(given) for array, _, given in weights}, {array: path for array, path, _ in weights}
    with trace.replacing({array: _given(trace, given, path, array) for array, path, given in weights}) as written:
        y = function()
    for array, value in written.items():
        if (home := homes.get(array, array)) is None:
            raise BadFormatError(
                f"functional_call's network updates its {paths[array]}, so that must be an Array that the function "
                "reaches by name, or that vmap maps. Otherwise call it with training=False."
            )
        trace.store(home, value)
    return y


def _require_a_network(network: object, name: str) -> None:
    if not (is_a_layer(network) or hasattr(type(network), "lay_out")):
        raise BadFormatError(f"{name} takes a layer or a network, not {network!r}.")


def _layers(network: Any) -> list[Any]:
    return [network] if is_a_layer(network) else [*network.layers]


def _trained(network: Any) -> set[Array]:
    return {tensor for layer in _layers(network) for tensor in tensors(layer, trained=True)}


def _draw_first_weights(networks: Sequence[Any], x: Any) -> None:
    """They follow from names, and within one trace unnamed networks are numbered. Nothing is compiled."""
    with (trace := Trace()).at():
        batch = map_leaves(lambda leaf: Input(trace, leaf).value if is_run_time(leaf) else leaf, x)
        for network in networks:
            network(batch, training=False)


def _own_weights(network: Any) -> dict[str, Array]:
    """An array that several layers share comes once."""
    paths: dict[Array, str] = {}
    for path, array in network.state().items():
        if array.allocated and array.dtype.kind == "f":
            paths.setdefault(array, path)
    if not paths:
        raise BadFormatError(f"{network} has no weights yet. Give weights_of a batch as well, or call it on one first.")
    return {path: array for array, path in paths.items()}


def _stacked(states: Sequence[Mapping[str, Array]], trained: set[Array]) -> dict[str, Array]:
    forms = [{path: shape_text(array.shape) for path, array in state.items()} for state in states]
    for number, form in enumerate(forms):
        if form != forms[0]:
            raise BadFormatError(f"networks must be alike to be stacked, but 0 has {forms[0]} and {number} has {form}.")
    kinds = {path: Array if array in trained else Untrained for path, array in states[0].items()}
    return {path: kind(np.stack([state[path].peek() for state in states])) for path, kind in kinds.items()}


def _paths(network: Any, weights: object) -> dict[Array, str]:
    """The network's arrays that these weights stand for."""
    own = _own_weights(network)
    if not isinstance(weights, Mapping) or not weights.keys() <= own.keys():
        given = [*weights] if isinstance(weights, Mapping) else weights
        raise BadFormatError(f"functional_call needs a dict with keys among {[*own]}, not {given!r}.")
    paths = {own[path]: path for path in weights}
    for layer in (part for outer in _layers(network) for part in (outer, *sub_layers(outer).values())):
        if has_own_backends(layer) and not paths.keys().isdisjoint(layer.state().values()):
            raise BadFormatError(
                f"{layer} has backends of its own, which read its own weights. Write its forward in ops."
            )
    return paths


def _home_of(given: Operand) -> Array | None:
    """Where the network's updates of it go."""
    if isinstance(given, Value):
        return given.node.op.array if isinstance(given.node.op, OwnPart) else None
    return given if isinstance(given, Array) else None


def _given(trace: Trace, given: Operand, path: str, own: Array) -> Value:
    home = _home_of(given)
    value = as_float(trace.load(home) if isinstance(given, Value) and home is not None else given)
    if value.shape != own.shape:
        raise BadFormatError(
            f"{path} is {shape_text(own.shape)}, but functional_call is given {shape_text(value.shape)} for it. "
            "Stacked weights need vmap."
        )
    return value
