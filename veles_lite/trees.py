"""Trees: tuples, lists and dicts, nested in any way. Whatever else they hold is a leaf."""

from collections.abc import Callable, Iterable, Sequence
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
    if not isinstance(tree, dict | tuple | list):
        return [tree]
    return [leaf for item in (tree.values() if isinstance(tree, dict) else tree) for leaf in leaves_of(item)]


def with_leaves(tree: Any, leaves: Iterable[Any], where: Callable[[Any], bool] = lambda leaf: True) -> Any:
    """The tree with these in the place of its leaves, or of those `where` holds."""
    rest = iter(leaves)
    return map_leaves(lambda leaf: next(rest) if where(leaf) else leaf, tree)


def builder_of(tree: Any) -> Callable[[Sequence[Any]], Any]:
    """A function that builds a tree of this form from a list. Each leaf of this one is a place in that list."""
    if isinstance(tree, dict):
        entries = [(key, builder_of(item)) for key, item in tree.items()]
        return lambda leaves: {key: build(leaves) for key, build in entries}
    if not isinstance(tree, tuple | list):
        return itemgetter(tree)
    if type(tree) is tuple and len(tree) > 1 and all(type(item) is int for item in tree):
        return itemgetter(*tree)
    kind, parts = type(tree), [*map(builder_of, tree)]
    if hasattr(tree, "_fields"):
        return lambda leaves: kind(*[build(leaves) for build in parts])
    return lambda leaves: kind([build(leaves) for build in parts])
