"""Type names for unit classes."""

from typing import Any

from veles_lite.errors import GraphError

_TYPES: dict[str, type[Any]] = {}
_UNMAPPED: dict[str, type[Any]] = {}
_BUILT_IN: dict[str, type[Any]] = {}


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
        if _yields(cls) and taken is not cls:
            _BUILT_IN[name] = cls
            continue
        # A workflow file that is loaded twice defines its classes twice.
        if not _yields(taken) and (taken.__module__, taken.__qualname__) != (cls.__module__, cls.__qualname__):
            raise GraphError(
                f"{cls.__name__}: the type name {name!r} belongs to {taken.__module__}.{taken.__name__}. "
                "Choose another MAPPING."
            )
        _TYPES[name] = cls


def _yields(cls: type[Any]) -> bool:
    """Built-in types since the first release leave their names to users' classes, which may have had them first."""
    return bool(vars(cls).get("MAPPING_OVERRIDABLE"))


def mark_built_in(*classes: type[Any]) -> None:
    """To be called once all the package's own units are defined, or with those that it defines later."""
    own = classes or [cls for cls in _TYPES.values() if cls.__module__.startswith("veles_lite.")]
    _BUILT_IN.update({name: cls for cls in own for name in type_names(cls)})


def is_built_in(cls: type[Any]) -> bool:
    return any(_BUILT_IN.get(name) is cls for name in type_names(cls))


def unit_types() -> dict[str, type[Any]]:
    """Every unit class imported so far, by type name."""
    return dict(_TYPES)


def find_type(name: str, built_in: bool = False) -> type[Any] | None:
    """By its type name, or else the latest class that has this name and no MAPPING.

    A type that yields its name is found only as a `built_in` one.
    """
    found = _BUILT_IN.get(name) if built_in else _TYPES.get(name) or _UNMAPPED.get(name)
    return None if found is None or (_yields(found) and not built_in) else found
