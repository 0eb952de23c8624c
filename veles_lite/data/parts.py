"""Several inputs or outputs are a dict. Inside, a single one is too, with the key ""."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from veles_lite.errors import BadFormatError

Item = TypeVar("Item")


def as_parts(given: object) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        return {"": given}
    if not given or not all(isinstance(key, str) and key for key in given):
        raise BadFormatError(f"a dict of inputs or outputs needs names as its keys, not {[*given]}.")
    return dict(given)


def from_parts(parts: Mapping[str, Item]) -> Any:
    return parts[""] if "" in parts else dict(parts)


def each_part(function: Callable[[Any], object], given: object) -> Any:
    return from_parts({key: function(part) for key, part in as_parts(given).items()})


def first_part(given: object) -> Any:
    return next(iter(as_parts(given).values()))


def keys_text(parts: Mapping[str, object]) -> str:
    return "a single array" if "" in parts else f"a dict of {', '.join(map(repr, parts))}"
