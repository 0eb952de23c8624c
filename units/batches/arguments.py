"""A unit's settings, as its constructor got them and as they stand now."""

import inspect
from typing import Any

from veles_lite.flow.registry import is_built_in
from veles_lite.flow.unit import Unit, constructor_arguments


def plain_settings(unit: Unit) -> dict[str, object]:
    """Its public numbers and texts, and its tuples and lists of those."""
    return {name: value for name, value in vars(unit).items() if name[0] != "_" and name != "name" and _is_plain(value)}


def first_arguments(unit: Unit) -> dict[str, Any]:
    """Those that its constructor got, with the defaults spelt out."""
    parameters = inspect.signature(type(unit).__init__).parameters.values()
    return {p.name: p.default for p in parameters if p.default is not p.empty} | constructor_arguments(unit)


def current_arguments(unit: Unit) -> dict[str, Any]:
    """A built-in unit keeps each argument in the attribute of its name, which users may assign."""
    arguments = first_arguments(unit)
    if not is_built_in(type(unit)):
        return arguments
    assigned = {name: value for name, value in vars(unit).items() if name in arguments and name != "name"}
    arguments |= {name: value for name, value in assigned.items() if value is None or _is_plain(value)}
    return arguments | ({"bias": assigned["bias"] is not None} if "bias" in assigned else {})


def _is_plain(value: object) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, list | tuple) else isinstance(value, int | float | str)
