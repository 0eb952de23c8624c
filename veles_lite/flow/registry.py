"""Type names for unit classes. A user's class may take a built-in one's, since snapshots say which they mean."""

from typing import Any

from veles_lite.errors import GraphError

_TYPES: dict[tuple[bool, str], type[Any]] = {}
"""By whether the class is built in, and by its type name. A class with no MAPPING goes by its own name."""


def type_names(cls: type[Any]) -> tuple[str, ...]:
    """The class's own MAPPING. A subclass is another type, so it inherits none."""
    names = vars(cls).get("MAPPING", ())
    if isinstance(names, str):
        return (names,)
    return tuple(sorted(names) if isinstance(names, set | frozenset) else names)


def is_built_in(cls: type[Any]) -> bool:
    ours = cls.__module__.startswith("veles_lite.") and not cls.__module__.startswith("veles_lite.workflows.")
    return ours and bool(type_names(cls))


def register(cls: type[Any]) -> None:
    for name in type_names(cls) or [cls.__name__]:
        taken = _TYPES.get((is_built_in(cls), name), cls)
        # A workflow file that is loaded twice defines its classes twice.
        if type_names(taken) and (taken.__module__, taken.__qualname__) != (cls.__module__, cls.__qualname__):
            raise GraphError(
                f"{cls.__name__}: the type name {name!r} belongs to {taken.__module__}.{taken.__name__}. "
                "Choose another MAPPING."
            )
        _TYPES[is_built_in(cls), name] = cls


def unit_types() -> dict[str, type[Any]]:
    """Every class with a MAPPING that was imported so far, by type name. A user's hides a built-in one."""
    built_in_first = sorted(_TYPES, key=lambda key: not key[0])
    return {name: cls for built_in, name in built_in_first if type_names(cls := _TYPES[built_in, name])}


def find_type(name: str, built_in: bool) -> type[Any] | None:
    return _TYPES.get((built_in, name))
