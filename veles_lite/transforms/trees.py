"""Trees: tuples, lists and dicts, nested in any way. Whatever else they hold is a leaf."""

from collections.abc import Callable, Sequence
from operator import itemgetter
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


def builder_of(tree: Any, places: dict[int, int]) -> Callable[[Sequence[Any]], Any]:
    """A function that builds the tree anew from a list. `places` tells, by id, which leaves give way to which items."""
    if isinstance(tree, dict):
        entries = [(key, builder_of(item, places)) for key, item in tree.items()]
        return lambda items: {key: build(items) for key, build in entries}
    if not isinstance(tree, tuple | list):
        return itemgetter(places[id(tree)]) if id(tree) in places else lambda _: tree
    kind, parts = type(tree), [builder_of(item, places) for item in tree]
    if hasattr(tree, "_fields"):
        return lambda items: kind(*[build(items) for build in parts])
    return lambda items: kind([build(items) for build in parts])
