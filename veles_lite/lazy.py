"""Packages that import each public name at its first use, so that a job pays only for what it needs."""

import functools
import sys
import time
from importlib import import_module

IMPORTED_AT = time.time()
"""No other module of ours was read before this."""


def load_name(package: str, name: str) -> object:
    """For a package's `__getattr__`: a name that it imports under TYPE_CHECKING, or one of its modules."""
    if home := _homes(package).get(name):
        setattr(sys.modules[package], name, found := getattr(import_module(home), name))
        return found
    try:
        if name.isidentifier() and not name.startswith("_"):
            return import_module(f"{package}.{name}")
    except ModuleNotFoundError as error:
        if error.name != f"{package}.{name}":
            raise
    raise AttributeError(f"module {package!r} has no attribute {name!r}", name=name, obj=sys.modules[package])


@functools.cache
def _homes(package: str) -> dict[str, str]:
    """The module of each name. Reading the lines that type checkers read spares a second list."""
    import ast

    with open(str(sys.modules[package].__file__), "rb") as file:
        blocks = [node for node in ast.parse(file.read()).body if isinstance(node, ast.If)]
    imports = [node for block in blocks for node in block.body if isinstance(node, ast.ImportFrom)]
    return {alias.name: str(node.module) for node in imports for alias in node.names}
