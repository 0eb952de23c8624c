"""Shortcuts for a unit that keeps firing alike: all that the engine would check is one generated expression."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from typing import NamedTuple

from veles_lite.flow.links import is_linkable, slots
from veles_lite.flow.unit import Unit
from veles_lite.transforms.conjunction import Check, conjunction
from veles_lite.transforms.guards import Guards

FIRST_WAIT, LONGEST_WAIT = 8, 2048
"""The firings without a shortcut before one is made. The wait doubles, since making one takes as long as a hundred."""
_MOST_CHECKS = 100
_Key = tuple[int, str]
"""A unit's id, and the name of its attribute."""


class Shortcut(NamedTuple):
    applies: Callable[[], bool]
    """It raises AttributeError if an attribute that it checks is gone."""
    fire: Callable[[], None]

    def __deepcopy__(self, memo: object) -> None:
        """A copy of the unit gets none, since this one checks the original."""


def shortcut(checks: Iterable[Check], fire: Callable[[], None], replaced: Collection[_Key] = ()) -> Shortcut:
    """The `replaced` attributes have stand-ins, so they may hold any array."""
    return Shortcut(conjunction(direct for check in checks for direct in _past_links(check, replaced)), fire)


def all_pass(checks: Iterable[Check]) -> Callable[[], bool]:
    """For checks from many traces, which mostly read the same attributes."""
    distinct: dict[object, Check] = {}
    for check in checks:
        reader = check.reader
        if isinstance(reader, partial) and reader.func is getattr:
            distinct.setdefault((id(reader.args[0]), reader.args[1]), check)
        else:
            distinct.setdefault(reader, check)
    test = conjunction(distinct.values())

    def do_all_pass() -> bool:
        try:
            return test()
        except AttributeError:
            return False

    return do_all_pass


def stays(holder: object, name: str) -> Check:
    """That an attribute is the object that it is now."""
    return Check(partial(getattr, holder, name), "is", getattr(holder, name))


def passes(test: Callable[[], bool]) -> Check:
    return Check(test, "is", expected=True)


def checks_of(guards: Guards) -> list[Check]:
    """A large network's guards are compiled already, and its firing is long anyway."""
    checks = guards.checks()
    return checks if len(checks) <= _MOST_CHECKS else [passes(guards.hold)]


def _past_links(check: Check, replaced: Collection[_Key]) -> Iterator[Check]:
    """Reading a linked attribute runs Python. Checking the link, and the value at its origin, runs none."""
    reader = check.reader
    if not (isinstance(reader, partial) and reader.func is getattr and isinstance(reader.args[0], Unit)):
        yield check
        return
    unit, name = reader.args[:2]
    if (slot := slots(unit).get(name)) is not None and slot.source is not None:
        origin = slot.origin()
        yield stays(slot, "known_origin")
        unit, name = origin.unit, origin.name
    if (id(unit), name) in replaced:
        return
    if is_linkable(type(unit), name) and name in vars(unit):
        yield check._replace(reader=partial(vars(unit).get, name, ...))
    else:
        yield check._replace(reader=partial(getattr, unit, name, *reader.args[2:]))
