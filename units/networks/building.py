"""From layers, blocks and descriptions to a network, with a clear word for each mistake."""

from collections.abc import Mapping, Sequence
from typing import Any

from veles_lite.errors import GraphError
from veles_lite.flow.descriptions import build_unit
from veles_lite.flow.graph import give_names
from veles_lite.flow.unit import Unit
from veles_lite.units.networks.composite import Composite
from veles_lite.units.networks.network import LayerLike, Network


def build_network(given: "LayerLike | Sequence[LayerLike | Mapping[str, Any]]") -> Network:
    items = given if isinstance(given, list | tuple) else [given]
    network = Network()
    chosen = [name for item in items for name in _given_names(item)]
    for index, item in enumerate(items):
        part: Any = item
        if isinstance(item, Mapping):
            part = build_unit(item, {str(layer.name): layer for layer in network.layers})
        network.add(part, next(reversed(network.sources), None), f"layers[{index}]")
        give_names(network.layers, reserved=chosen)
    if not network.layers:
        raise GraphError(f"layers must be a list of at least one layer, not {given!r}.")
    return network


def _given_names(item: object) -> list[str]:
    """The names in a layer, a block, a description or a list, which default names must leave free."""
    if isinstance(item, Mapping):
        return [*filter(None, [item.get("name")]), *_given_names(list(item.values()))]
    if isinstance(item, list | tuple | Composite):
        return [name for part in (item.layers if isinstance(item, Composite) else item) for name in _given_names(part)]
    return [item.name] if isinstance(item, Unit) and item.name else []
