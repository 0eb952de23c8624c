"""Which attribute names a layer's author may take: all but those that the engine can't do without."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from veles_lite.array import Array
from veles_lite.devices.device import Device
from veles_lite.errors import GraphError
from veles_lite.flow.links import data_links
from veles_lite.flow.unit import engine_name, wiring
from veles_lite.units.batches.tensor import Tensor
from veles_lite.units.layers.holdings import held_units

if TYPE_CHECKING:
    from veles_lite.units.layers.layer import Layer

# The engine reaches these through the class, or not at all.
_FREE = """
    backward describe dtype freeze frozen input_gradient live one output_shape parameters random state
    training tune twin
"""
_TYPES: dict[str, type | tuple[type, ...]] = {
    "name": (str, type(None)),
    "workflow": type(None),
    "device": Device,
    "force_numpy": bool,
    "path": (),
    "_wiring": (),
    "_slots": (),
}
_PORTS: dict[str, type | tuple[type, ...]] = {"input": (Array, np.ndarray, type(None)), "output": Tensor}


def attribute_for(layer: Layer, base: type, name: str, value: object) -> str:
    """Where an assignment goes. It raises if the value would take the place of something that the engine needs."""
    if name in _PORTS:
        if isinstance(value, _PORTS[name]):
            return engine_name(layer, name)
        _move_port(layer, name)
    elif name in _TYPES or (hasattr(base, name) and name not in _FREE.split()):
        is_a_method = callable(getattr(base, name, None))
        fits = isinstance(value, _TYPES[name]) if name in _TYPES else callable(value) or not is_a_method
        if not fits or any(held_units(name, value)):
            raise GraphError(
                f"{type(layer).__name__}: every unit has its own {name!r}, so that can't be set to {value!r:.60}. "
                "Choose another attribute name."
            )
    return name


def _move_port(layer: Layer, name: str) -> None:
    """The engine's `input` or `output` makes way. Links by that name still find it."""
    own, hidden = wiring(layer), f"_{name}_array"
    if name in own.renamed:
        return
    if name in dict(data_links(layer)) or own.targets or own.ready:
        raise GraphError(f"{layer}: its {name!r} is in use. To give that name to something else, do so in __init__.")
    own.renamed[name], own.demands = hidden, [hidden if demand == name else demand for demand in own.demands]
    if name in vars(layer):
        vars(layer)[hidden] = vars(layer).pop(name)
