"""Type names for unit classes. A user's class may take a built-in one's, since snapshots say which they mean."""

import pkgutil
from collections.abc import Iterator
from importlib import import_module
from typing import Any

from veles_lite.errors import GraphError

_TYPES: dict[tuple[bool, str], type[Any]] = {}
"""By whether the class is built in, and by its type name. A class with no MAPPING goes by its own name."""
_PACKAGES = ("layers", "losses", "networks", "optimizers", "loading", "unsupervised")
_MODULES = ("flow.workflow", "units.training.decision", "units.training.recorder", "onnx.layer", "torch.modules.layer")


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
    """Every built-in class with a MAPPING, and each user's that is defined so far, which hides a built-in one."""
    for module in _built_in_modules():
        import_module(module)
    built_in_first = sorted(_TYPES, key=lambda key: not key[0])
    return {name: cls for built_in, name in built_in_first if type_names(cls := _TYPES[built_in, name])}


def find_type(name: str, built_in: bool) -> type[Any] | None:
    """A built-in class is imported if it hasn't been yet."""
    if built_in and (True, name) not in _TYPES:
        for module in _built_in_modules():
            import_module(module)
            if (True, name) in _TYPES:
                break
    return _TYPES.get((built_in, name))


def _built_in_modules() -> Iterator[str]:
    """Those that may define a type name."""
    for package in (import_module(f"veles_lite.units.{name}") for name in _PACKAGES):
        yield from (module.name for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."))
    yield from (f"veles_lite.{name}" for name in _MODULES)
