"""Stand-ins for attributes that get another array between firings, so that one program serves all those arrays."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from veles_lite.array import Array
from veles_lite.devices.device import Device
from veles_lite.flow.links import origin_of
from veles_lite.flow.shortcuts import passes, stays
from veles_lite.flow.unit import Unit
from veles_lite.transforms.conjunction import Check
from veles_lite.transforms.guards import Guards
from veles_lite.transforms.results import Result

STEADY_FIRINGS = 1000
"""After so many firings with the same arrays, a program for those very arrays is worth its trace."""


@dataclass(eq=False)
class _StandIn:
    attributes: dict[str, Any]
    """Those of the unit that holds the array."""
    name: str
    array: Array = field(default_factory=Array)
    actual: Array | None = None
    versions: tuple[int, int] = (-1, -1)
    """Of the actual array and of this one, when they last had the same values."""
    is_refused: bool = False


class StandIns:
    """Those of one unit or region. Within `with`, the attributes hold them, for guards and traces to see.

    Values are copied in as that begins, and `write_back` returns those that the programs have changed.
    """

    def __init__(self, device: Device) -> None:
        self._device, self._known = device, dict[tuple[int, str], _StandIn]()
        self.active: tuple[_StandIn, ...] = ()
        self._steady_firings = 0

    def __enter__(self) -> None:
        self._steady_firings += 1
        try:
            for stand_in in self.active:
                self._put_in_place(stand_in)
        except BaseException:
            self.__exit__()
            raise
        if self._steady_firings > STEADY_FIRINGS:
            self.__exit__()
            self.active, self._steady_firings = (), 0

    def __exit__(self, *_: object) -> None:
        for stand_in in self.active:
            if stand_in.attributes.get(stand_in.name) is stand_in.array:
                stand_in.attributes[stand_in.name] = stand_in.actual

    def adopt(self, guards: Guards) -> None:
        """Within `with`: stand in for each plain array that has taken the place of one that these guards expect."""
        for place, old, new in [*guards.changed_places()]:
            if not (isinstance(place.holder, Unit) and is_plain(old) and is_plain(new)):
                continue
            unit, name = origin_of(place.holder, place.key)
            if vars(unit).get(name) is not new:  # a property, or an attribute that two units link
                continue
            stand_in = self._known.setdefault((id(unit), name), _StandIn(vars(unit), name))
            if not (stand_in.is_refused or stand_in in self.active or new is stand_in.actual):
                self.active += (stand_in,)
                self._put_in_place(stand_in)

    def refuse_aliases(self, read: Collection[Array], written: Collection[Array]) -> bool:
        """Within `with`: give up those whose array the programs would change under one name and see under another."""
        refused = [own for own in self.active if self._is_an_alias(own, read, written)]
        for own in refused:
            own.is_refused = True
            if own.attributes.get(own.name) is own.array:
                own.attributes[own.name] = own.actual
        if refused:
            self.active = tuple(own for own in self.active if not own.is_refused)
        return bool(refused)

    def write_back(self) -> None:
        for own in self.active:
            if own.array.version != own.versions[1] and own.actual is not None and own.array.elided is None:
                own.actual.allocate(own.array.shape, own.array.dtype)
                own.actual.take_from(own.array, self._device)
                own.versions = own.actual.version, own.array.version

    def replaced(self) -> set[tuple[int, str]]:
        """The attributes that have stand-ins, each after the id of its unit."""
        return {key for key, own in self._known.items() if own in self.active}

    def checks(self, read: Collection[Array], written: Collection[Array]) -> list[Check]:
        """For a shortcut to programs that read and write these arrays. The checks also copy the values in."""

        def refresh() -> bool:
            self._steady_firings += 1
            for own in self.active:
                if not self._copy_in(own) or self._is_an_alias(own, read, written):
                    return False
            return self._steady_firings < STEADY_FIRINGS

        return [stays(self, "active"), passes(refresh)] if self.active else [stays(self, "active")]

    def _is_an_alias(self, own: _StandIn, read: Collection[Array], written: Collection[Array]) -> bool:
        if own.array not in written:
            return own.actual in written
        twins = (other for other in self.active if other is not own and other.actual is own.actual)
        return own.actual in written or own.actual in read or any(twins)

    def _put_in_place(self, own: _StandIn) -> None:
        if self._copy_in(own):
            own.attributes[own.name] = own.array

    def _copy_in(self, own: _StandIn) -> bool:
        """Whether the attribute still holds a plain array."""
        actual: Any = own.attributes.get(own.name)
        array = own.array
        if actual is not own.actual:
            if not is_plain(actual):
                own.actual = None
                return False
            own.actual, self._steady_firings = actual, 0
        elif actual is None:
            return False
        elif (actual.version, array.version) == own.versions and actual.elided is None:
            return True
        if array.layout != actual.layout:
            array.allocate(actual.shape, actual.dtype)
        array.take_from(actual, self._device)
        own.versions = actual.version, array.version
        return True


def is_plain(array: object) -> bool:
    """Whether it is an array that is no more than its values, as a layer's `Tensor` is."""
    return type(array) in (Array, Result) and array.allocated  # type: ignore[attr-defined]
