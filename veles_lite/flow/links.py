"""Data links: an attribute of one unit that is another unit's attribute."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from veles_lite.errors import GraphError

if TYPE_CHECKING:
    from veles_lite.flow.unit import Unit

_NOTHING = object()


class Slot:
    """One attribute of one unit that takes part in a link."""

    def __init__(self, unit: Unit, name: str) -> None:
        self.unit, self.name = unit, name
        self.source: Slot | None = None
        self.followers: list[Slot] = []
        # The end of the chain is remembered, so that a link to a link costs no more than a link.
        self._origin: Slot | None = None

    def follow(self, source: Slot) -> None:
        if self.source is not None:
            self.source.followers.remove(self)
        self.source = source
        source.followers.append(self)
        stale = [self]
        while stale:
            slot = stale.pop()
            slot._origin = None
            stale += [follower for follower in slot.followers if follower._origin is not None]

    def origin(self) -> Slot:
        """The slot that holds the value."""
        if self._origin is not None:
            return self._origin
        path, slot = set(), self
        while slot._origin is None and slot.source is not None:
            if slot in path:
                raise GraphError(f"{self.unit}.{self.name} is linked in a circle, so no unit holds its value.")
            path.add(slot)
            slot = slot.source
        origin = slot._origin or slot
        for step in path:
            step._origin = origin
        return origin

    def downstream(self) -> Iterator[Slot]:
        """Every slot that gets its value through this one."""
        waiting = list(self.followers)
        while waiting:
            slot = waiting.pop()
            yield slot
            waiting += slot.followers


class _Linkable:
    """Stands on a class for an attribute that is linked on some of its instances."""

    def __init__(self, name: str, default: object) -> None:
        self.name, self.default = name, default

    def __get__(self, unit: Unit | None, owner: type) -> Any:
        value = self.default
        if unit is not None:
            slot = unit._slots.get(self.name)
            if slot is not None and slot.source is not None:
                origin = slot.origin()
                return getattr(origin.unit, origin.name)
            value = unit.__dict__.get(self.name, value)
        if value is _NOTHING:
            raise AttributeError(f"{owner.__name__!r} object has no attribute {self.name!r}")
        return value

    def __set__(self, unit: Unit, value: object) -> None:
        slot = unit._slots.get(self.name)
        if slot is not None and slot.source is not None:
            origin = slot.origin()
            setattr(origin.unit, origin.name, value)
        else:
            unit.__dict__[self.name] = value


def link(unit: Unit, mine: str, other: Unit, theirs: str) -> None:
    """Make `unit.mine` another name for `other.theirs`."""
    present = inspect.getattr_static(type(unit), mine, _NOTHING)
    if not isinstance(present, _Linkable):
        if hasattr(present, "__get__"):
            raise GraphError(f"{mine!r} is a method or property, so it can't be linked. Link under another name.")
        setattr(type(unit), mine, _Linkable(mine, present))
    unit.__dict__.pop(mine, None)
    _slot(unit, mine).follow(_slot(other, theirs))


def _slot(unit: Unit, name: str) -> Slot:
    return unit._slots.setdefault(name, Slot(unit, name))
