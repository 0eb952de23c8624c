"""The numbers and texts in a layer's or a loss's attributes, which may have been assigned since its construction."""

import dis
import functools
import math
from collections.abc import Mapping
from types import FunctionType
from typing import Any

import numpy as np

from veles_lite.flow.registry import is_built_in
from veles_lite.flow.unit import Unit
from veles_lite.units.batches.arguments import first_arguments

_OF_THE_ENGINE = ("name", "workflow", "force_numpy")
_SETTING_UP = ("forward", "output_shape", "initialize", "prepare", "forward_launches", "backward_launches")


def describe_attributes(unit: Unit) -> dict[str, Any]:
    """As JSON. Those of a built-in class count only if they are arguments, and differ from what it was given."""
    kind: type = type(unit)
    derived = _derived_names(kind)
    found = {
        name: _encoded(item) for name, item in vars(unit).items() if name not in derived and _may_be_stored(name, item)
    }
    if not is_built_in(type(unit)):
        return found
    given = first_arguments(unit)
    return {name: found[name] for name in given if name in found and vars(unit)[name] is not given[name]}


def restore_attributes(unit: Unit, attributes: Mapping[str, Any]) -> None:
    """A file can't replace a method, an array or any other object."""
    for name, encoded in attributes.items():
        if _may_be_stored(name, current := getattr(unit, name, None)) and _encoded(current) != encoded:
            setattr(unit, name, _decoded(encoded))


@functools.lru_cache
def _derived_names(kind: type) -> set[str]:
    """What a unit assigns as it is set up, such as a size or a flag that it is ready. A loaded one must do so anew."""
    methods = (vars(base).get(name) for base in kind.__mro__ for name in _SETTING_UP)
    steps = (step for method in methods if isinstance(method, FunctionType) for step in dis.get_instructions(method))
    return {step.argval for step in steps if step.opname == "STORE_ATTR"}


def _may_be_stored(name: str, value: object) -> bool:
    return not name.startswith("_") and name not in _OF_THE_ENGINE and _is_plain(value)


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    return value is None or type(value) in (bool, int, float, str) or isinstance(value, np.integer | np.floating)


def _encoded(value: Any) -> Any:
    if isinstance(value, list | tuple):
        items = [*map(_encoded, value)]
        return {"tuple": items} if isinstance(value, tuple) else items
    value = value.item() if isinstance(value, np.generic) else value
    return {"float": str(value)} if isinstance(value, float) and not math.isfinite(value) else value


def _decoded(encoded: Any) -> Any:
    if isinstance(encoded, dict):
        return float(encoded["float"]) if "float" in encoded else tuple(map(_decoded, encoded["tuple"]))
    return [*map(_decoded, encoded)] if isinstance(encoded, list) else encoded
