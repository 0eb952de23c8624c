"""A layer's or a loss's settings as they stand now. Users may assign them after construction."""

import inspect
from contextlib import suppress
from typing import Any

from veles_lite.errors import VelesError
from veles_lite.flow.unit import Unit, constructor_arguments


def plain_settings(unit: Unit) -> dict[str, object]:
    """Its public numbers, texts, tuples and lists. Later changes to a list don't reach this copy."""
    public = ((name, value) for name, value in vars(unit).items() if name[0] != "_")
    return {name: _frozen(value) for name, value in public if isinstance(value, tuple) or _is_plain(value)}


def first_arguments(unit: Unit) -> dict[str, Any]:
    """Those that its constructor got, with the defaults spelt out."""
    parameters = inspect.signature(type(unit).__init__).parameters.values()
    return {p.name: p.default for p in parameters if p.default is not p.empty} | constructor_arguments(unit)


def current_arguments(unit: Unit) -> dict[str, Any]:
    """What makes another unit like it: its constructor's arguments, with those that were assigned since."""
    arguments, given, now = first_arguments(unit), constructor_arguments(unit), plain_settings(unit)
    now |= {name: None for name in arguments if vars(unit).get(name, ...) is None}
    listed = dict.fromkeys([*inspect.signature(type(unit).__init__).parameters, *given])
    names = [
        name
        for name in listed
        if name != "name" and name in arguments.keys() & now and (now[name] is None or _is_plain(now[name]))
    ]
    if all(_is_as_given(now[name], arguments[name]) for name in names):
        return arguments
    # A constructor may store an argument in another form, derive it from an earlier one, or store something else.
    fresh = plain_settings(type(unit)(**given))
    for name in names:
        if now[name] != fresh.get(name):
            with suppress(VelesError, TypeError, ValueError):
                changed = arguments | {name: getattr(unit, name)}
                if (other := plain_settings(type(unit)(**changed))).get(name) == now[name]:
                    arguments, fresh = changed, other
    return arguments


def _is_as_given(setting: object, argument: object) -> bool:
    return (argument is None or _is_plain(argument)) and setting == _frozen(argument)


def _is_plain(value: object) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, list | tuple) else isinstance(value, int | float | str)


def _frozen(value: object) -> object:
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value
