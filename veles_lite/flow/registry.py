"""Type names for unit classes, and units built from descriptions."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from veles_lite.errors import GraphError, suggest

if TYPE_CHECKING:
    from veles_lite.flow.unit import Unit

_TYPES: dict[str, type[Unit]] = {}
_UNMAPPED: dict[str, type[Unit]] = {}


def type_names(cls: type[Unit]) -> tuple[str, ...]:
    """The class's own MAPPING. A subclass is another type, so it inherits none."""
    names = vars(cls).get("MAPPING", ())
    if isinstance(names, str):
        return (names,)
    return tuple(sorted(names) if isinstance(names, set | frozenset) else names)


def register(cls: type[Unit]) -> None:
    if not type_names(cls) and not cls.__module__.startswith("veles_lite."):
        _UNMAPPED[cls.__name__] = cls
    for name in type_names(cls):
        taken = _TYPES.get(name, cls)
        # A workflow file that is loaded twice defines its classes twice.
        if (taken.__module__, taken.__qualname__) != (cls.__module__, cls.__qualname__):
            raise GraphError(
                f"{cls.__name__}: the type name {name!r} belongs to {taken.__module__}.{taken.__name__}. "
                "Choose another MAPPING."
            )
        _TYPES[name] = cls


def unit_types() -> dict[str, type[Unit]]:
    """Every unit class imported so far, by type name."""
    return dict(_TYPES)


def find_type(name: str) -> type[Unit] | None:
    """By its type name, or else the latest class of a user's that has this name and no MAPPING."""
    return _TYPES.get(name) or _UNMAPPED.get(name)


def describe(unit: Unit) -> dict[str, Any]:
    names = type_names(type(unit))
    if not names:
        raise GraphError(f"{unit}: its class needs a MAPPING of type names to be described.")
    if "type" in unit._constructor_arguments():
        raise GraphError(f"{unit}: an argument named type would hide its type name. Rename the argument.")
    description = {"type": names[0], **unit._constructor_arguments()}

    def refer(other: Any) -> object:
        if isinstance(other, list | tuple):
            return [refer(item) for item in other]
        return other and (other.describe() if unit.NESTS else _name_of(other))

    description |= {name: refer(description[name]) for name in unit.UNIT_ARGUMENTS if name in description}
    return description | ({"name": unit.name} if unit.name else {})


def _name_of(unit: Unit) -> str:
    if unit.name is None:
        raise GraphError(f"{unit} has no name yet. Give it one, or put it in a workflow.")
    return unit.name


def build_unit(description: Mapping[str, Any], units: Mapping[str, Unit] | None = None) -> Unit:
    """Make a unit from a description such as {"type": "depooling", "pool": "pool1"}.

    `units` holds the units that the description may refer to by name.
    """
    return build_among(description, dict(units or {}), _TYPES)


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
