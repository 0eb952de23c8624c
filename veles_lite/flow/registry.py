"""Type names for unit classes."""

from typing import Any

from veles_lite.errors import GraphError

_TYPES: dict[str, type[Any]] = {}
_UNMAPPED: dict[str, type[Any]] = {}


def type_names(cls: type[Any]) -> tuple[str, ...]:
    """The class's own MAPPING. A subclass is another type, so it inherits none."""
    names = vars(cls).get("MAPPING", ())
    if isinstance(names, str):
        return (names,)
    return tuple(sorted(names) if isinstance(names, set | frozenset) else names)


def register(cls: type[Any]) -> None:
    if not type_names(cls):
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


def unit_types() -> dict[str, type[Any]]:
    """Every unit class imported so far, by type name."""
    return dict(_TYPES)


def find_type(name: str) -> type[Any] | None:
    """By its type name, or else the latest class that has this name and no MAPPING."""
    return _TYPES.get(name) or _UNMAPPED.get(name)
