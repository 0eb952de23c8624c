"""Sub-layers: the layers that a layer holds in its attributes, lists and dicts."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

from veles_lite.flow.unit import Unit

# These attributes refer to units that are no part of the layer.
_REFERENCES = ("workflow", "fused_into", "backward_unit", "part_of")
_HOLDERS = (Unit, dict, list, tuple)


def units_in(holder: Unit) -> Iterator[tuple[str, Any]]:
    """The units in its attributes, each with a path such as "blocks/0"."""
    for name, value in vars(holder).items():
        if isinstance(value, _HOLDERS) and name not in _REFERENCES and name not in holder.UNIT_ARGUMENTS:
            yield from _found(name, value)


def with_units_replaced(value: Any, replace: Callable[[Any], Any]) -> Any:
    """A copy of an attribute's value, if it holds units."""
    if isinstance(value, Unit):
        return replace(value)
    if not any(_found("", value)):
        return value
    if isinstance(value, dict):
        return {key: with_units_replaced(item, replace) for key, item in value.items()}
    return type(value)(with_units_replaced(item, replace) for item in value)


def _found(path: str, value: object) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Unit):
        yield path, value
    elif type(value) in (dict, OrderedDict, list, tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):  # type: ignore[arg-type]
            yield from _found(f"{path}/{key}", item)
