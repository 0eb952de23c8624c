"""Data links: an attribute of one unit that is another unit's attribute."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

from veles_lite.errors import GraphError

_NOTHING = object()
AS_FIRED: ContextVar[Mapping[Slot, object] | None] = ContextVar("as fired", default=None)
"""On a worker thread: the values that its unit's linked attributes had when it fired."""


class Slot:
    """One attribute of one unit that takes part in a link."""

    def __init__(self, unit: Any, name: str) -> None:
        self.unit, self.name = unit, name
        self.source: Slot | None = None
        self.followers: list[Slot] = []
        # The end of the chain is remembered, so that a link to a link costs no more than a link.
        self.known_origin: Slot | None = None

    def follow(self, source: Slot) -> None:
        if self.source is not None:
            self.source.followers.remove(self)
        self.source = source
        source.followers.append(self)
        stale = [self]
        while stale:
            slot = stale.pop()
            slot.known_origin = None
            stale += [follower for follower in slot.followers if follower.known_origin is not None]

    def origin(self) -> Slot:
        """The slot that holds the value."""
        if self.known_origin is not None:
            return self.known_origin
        path, slot = set(), self
        while slot.known_origin is None and slot.source is not None:
            if slot in path:
                raise GraphError(f"{self.unit}.{self.name} is linked in a circle, so no unit holds its value.")
            path.add(slot)
            slot = slot.source
        origin = slot.known_origin or slot
        for step in path:
            step.known_origin = origin
        return origin

    def downstream(self) -> Iterator[Slot]:
        """Every slot that gets its value through this one."""
        waiting = list(self.followers)
        while waiting:
            slot = waiting.pop()
            yield slot
            waiting += slot.followers


class Default:
    """A computed attribute that a subclass is still free to assign or link, as it can't a property."""

    def __init__(self, compute: Callable[[Any], Any]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, unit: object, owner: type) -> Any:
        return self if unit is None else self._compute(unit)


class _Linkable:
    """Stands on a class for an attribute that is linked on some of its instances."""

    def __init__(self, name: str, default: object) -> None:
        self.name, self.default = name, default

    def __get__(self, unit: object, owner: type) -> Any:
        value = self.default
        if unit is not None:
            slot = unit.__dict__["_slots"].get(self.name)
            if slot is not None and slot.source is not None:
                if (as_fired := AS_FIRED.get()) and slot in as_fired:
                    return as_fired[slot]
                origin = slot.known_origin or slot.origin()
                return getattr(origin.unit, origin.name)
            value = unit.__dict__.get(self.name, value)
            if isinstance(value, Default):
                return value.__get__(unit, owner)
        if value is _NOTHING:
            raise AttributeError(f"{owner.__name__!r} object has no attribute {self.name!r}")
        return value

    def __set__(self, unit: Any, value: object) -> None:
        slot = slots(unit).get(self.name)
        if slot is not None and slot.source is not None:
            if AS_FIRED.get() is not None:
                raise GraphError(f"a threaded unit can set only its own attributes, and {self.name!r} is linked.")
            origin = slot.origin()
            setattr(origin.unit, origin.name, value)
        else:
            unit.__dict__[self.name] = value


def link(unit: Any, mine: str, other: Any, theirs: str) -> None:
    """Make `unit.mine` another name for `other.theirs`."""
    present = inspect.getattr_static(type(unit), mine, _NOTHING)
    if not isinstance(present, _Linkable):
        if hasattr(present, "__get__") and not isinstance(present, Default):
            raise GraphError(f"{mine!r} is a method or property, so it can't be linked. Link under another name.")
        setattr(type(unit), mine, _Linkable(mine, present))
    unit.__dict__.pop(mine, None)
    _slot(unit, mine).follow(_slot(other, theirs))


def is_linkable(kind: type, name: str) -> bool:
    """Whether the attribute is linked on any unit of this class."""
    return isinstance(inspect.getattr_static(kind, name, None), _Linkable)


def slots(unit: object) -> dict[str, Slot]:
    """Those of the unit's attributes that take part in links."""
    found: dict[str, Slot] = unit.__dict__["_slots"]
    return found


def data_links(unit: object) -> Iterator[tuple[str, Slot]]:
    """Each linked attribute, and the one that it follows."""
    return ((name, slot.source) for name, slot in slots(unit).items() if slot.source is not None)


def origin_of(unit: object, name: str) -> tuple[Any, str]:
    """The unit that holds the value of an attribute, which may be linked, and its name there."""
    slot = slots(unit).get(name)
    return (unit, name) if slot is None else (slot.origin().unit, slot.origin().name)


def attributes(unit: object) -> dict[str, Any]:
    """Own and linked attributes together."""
    return {**vars(unit), **{name: getattr(unit, name, None) for name, _ in data_links(unit)}}


def _slot(unit: Any, name: str) -> Slot:
    return slots(unit).setdefault(name, Slot(unit, name))
