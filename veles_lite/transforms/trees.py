"""Trees: tuples, lists and dicts, nested in any way. Whatever else they hold is a leaf."""

from collections.abc import Callable, Hashable
from typing import Any


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: map_leaves(function, item) for key, item in tree.items()}
    if not isinstance(tree, tuple | list):
        return function(tree)
    items = [map_leaves(function, item) for item in tree]
    return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)


def leaves_of(tree: Any) -> list[Any]:
    leaves: list[Any] = []
    map_leaves(leaves.append, tree)
    return leaves


def structure_of(tree: Any, describe: Callable[[Any], Hashable]) -> Hashable:
    """Equal for trees of the same form whose leaves are described alike. The leaves come in `map_leaves`'s order."""
    if isinstance(tree, (tuple, list)):
        return type(tree), *[structure_of(item, describe) for item in tree]
    if isinstance(tree, dict):
        return dict, *[(key, structure_of(item, describe)) for key, item in tree.items()]
    return describe(tree)
