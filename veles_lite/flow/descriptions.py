"""Units built from descriptions, as `Unit.describe` gives them."""

import inspect
from collections.abc import Mapping
from typing import Any

from veles_lite.errors import GraphError, suggest
from veles_lite.flow.registry import unit_types
from veles_lite.flow.unit import Unit


def build_unit(description: Mapping[str, Any], units: Mapping[str, Unit] | None = None) -> Unit:
    """Make a unit from a description such as {"type": "depooling", "pool": "pool1"}.

    `units` holds the units that the description may refer to by name.

    Examples:
        >>> build_unit({"type": "conv", "filters": 8}).filters
        8
    """
    return build_among(description, dict(units or {}), unit_types())


def build_among(description: Mapping[str, Any], known: dict[str, Unit], types: Mapping[str, type[Unit]]) -> Unit:
    arguments = dict(description)
    kind = arguments.pop("type", None)
    if not isinstance(kind, str):
        raise GraphError(f'{dict(description)!r} needs a "type", one of: {", ".join(sorted(types))}.')
    if kind not in types:
        raise GraphError(f"There is no unit type {kind!r}.{suggest(kind, types)}")
    cls = types[kind]

    def find(name: object) -> object:
        if isinstance(name, Mapping):
            part = build_among(name, known, types)
            known.update({part.name: part} if part.name else {})
            return part
        if isinstance(name, list):
            return [find(item) for item in name]
        if isinstance(name, str) and name not in known:
            raise GraphError(f"{kind!r} refers to {name!r}, but no earlier unit has that name.{suggest(name, known)}")
        return known[name] if isinstance(name, str) else name

    arguments |= {name: find(arguments[name]) for name in cls.UNIT_ARGUMENTS if name in arguments}
    signature = inspect.signature(cls.__init__)
    variadic = [name for name, parameter in signature.parameters.items() if parameter.kind is parameter.VAR_POSITIONAL]
    listed = [arguments.pop(name) for name in variadic if name in arguments]
    positional = listed[0] if listed and isinstance(listed[0], list) else listed
    try:
        signature.bind_partial(None, *positional, **arguments)
        signature.bind(None, *positional, **arguments)
    except TypeError as error:
        hints = "".join(suggest(name, signature.parameters) for name in arguments.keys() - signature.parameters)
        raise GraphError(f"{kind!r}: {error}.{hints}") from None
    return cls(*positional, **arguments)
