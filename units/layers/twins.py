"""Twins: layers with the same settings, which share their weights."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from types import MethodType
from typing import TYPE_CHECKING, Any, TypeVar

from veles_lite.array import Array
from veles_lite.flow.links import data_links
from veles_lite.flow.unit import Unit, constructor_arguments, wiring
from veles_lite.units.batches.tensor import Tensor
from veles_lite.units.layers.holdings import held_units, input_names, is_a_layer, output_of, own_state

if TYPE_CHECKING:
    from veles_lite.units.layers.layer import Layer

Kind = TypeVar("Kind", bound="Layer")


def twin_of(layer: Kind, twins: Mapping[Unit, Unit]) -> Kind:
    """A twin of the same name. Where the layer refers to other units, it takes their `twins`."""
    twin, made = copy.copy(layer), dict(twins)
    shared = {*own_state(layer).values(), output_of(twin)}
    shared |= {value for value in constructor_arguments(layer).values() if isinstance(value, Array)}
    is_opaque = wiring(layer).work.is_opaque()
    for name, value in [*vars(twin).items()]:
        if isinstance(value, MethodType) and value.__self__ is layer:
            vars(twin)[name] = MethodType(value.__func__, twin)
        elif isinstance(value, Array) and value not in shared:
            if is_opaque or (isinstance(value, Tensor) and value.owner is layer):  # what its firings write
                vars(twin)[name] = own = copy.copy(value)
                vars(own).update({"owner": twin} if isinstance(own, Tensor) else {})
        elif name in layer.UNIT_ARGUMENTS:
            vars(twin)[name] = twins.get(value, value)
        elif not is_opaque:
            vars(twin)[name] = _with_twins(value, made)
    arguments, keywords = wiring(layer).arguments
    wiring(twin).arguments = _with_twins(arguments, made, only_known=True), _with_twins(keywords, made, only_known=True)
    borrowed: dict[str, tuple[Unit, str]] = {name: (layer, name) for name in wiring(layer).demands}
    borrowed |= {name: (twins.get(slot.unit, slot.unit), slot.name) for name, slot in data_links(layer)}
    for name in borrowed.keys() - input_names(layer):
        twin.link_attrs(borrowed[name][0], (name, borrowed[name][1]))
    return twin


def _with_twins(value: Any, twins: dict[Unit, Unit], only_known: bool = False) -> Any:
    if not any(held_units("", value)):
        return value
    if isinstance(value, dict):
        return {key: _with_twins(item, twins, only_known) for key, item in value.items()}
    if not isinstance(value, Unit):
        return type(value)(_with_twins(item, twins, only_known) for item in value)
    if value not in twins and not only_known and hasattr(type(value), "twin"):
        twins[value] = twin_of(value, twins) if is_a_layer(value) else value.twin()  # type: ignore[attr-defined,type-var]
    return twins.get(value, value)
