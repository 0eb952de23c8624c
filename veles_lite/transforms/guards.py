"""Guards: what a trace has read of Python's state, and the check that none of it has changed."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from itertools import repeat
from operator import call
from types import FunctionType, MethodType
from typing import Any, Literal

import numpy as np

from veles_lite.locks import Lock
from veles_lite.ops.numbers import Varying
from veles_lite.transforms.conjunction import Check, conjunction
from veles_lite.transforms.places import Place, Reach, is_ours

Reader = Callable[[], Any]
VaryingPlaces = Mapping[tuple[int, Any], Place]
"""Those whose numbers have changed before, by their identities."""

_RECORDING: ContextVar[Guards | None] = ContextVar("recording", default=None)
_RECORDERS: list[None] = []
_HOOKING = Lock()
_ENGINES_OWN = frozenset({"_wiring", "_slots", "workflow", "__dict__", "__class__"})


class Watched:
    """The base of objects whose attributes are guarded as they are read."""


def _get_and_note(holder: Watched, name: str) -> Any:
    guards = _RECORDING.get()
    if guards is None or name in _ENGINES_OWN or (name[0] == "_" and is_ours(type(holder).__module__)):
        return object.__getattribute__(holder, name)
    return guards.read_attribute(holder, name)


@contextmanager
def _recording_into(guards: Guards | None) -> Iterator[None]:
    token = _RECORDING.set(guards)
    try:
        yield
    finally:
        _RECORDING.reset(token)


def unguarded() -> AbstractContextManager[None]:
    """A context for the engine's own reads."""
    return _recording_into(None)


@contextmanager
def _watching_attributes() -> Iterator[None]:
    """The hook makes every attribute ten times slower to read, so it is there only while something is traced."""
    with _HOOKING:
        if not _RECORDERS:
            Watched.__getattribute__ = _get_and_note  # type: ignore[method-assign,assignment]
        _RECORDERS.append(None)
    try:
        yield
    finally:
        with _HOOKING:
            _RECORDERS.pop()
            if not _RECORDERS:
                del Watched.__getattribute__


class _Checks:
    """Readers, and what each is expected to give."""

    def __init__(self) -> None:
        self.readers: list[Reader] = []
        self.expected: list[Any] = []
        self.sources: list[Any] = []

    def add(self, reader: Reader, expected: object, source: object) -> None:
        self.readers.append(reader)
        self.expected.append(expected)
        self.sources.append(source)

    def now(self) -> list[Any]:
        return list(map(call, self.readers))

    def by(self, relation: Literal["is", "=="]) -> Iterator[Check]:
        return map(Check, self.readers, repeat(relation), self.expected)


class Guards:
    """Those of one trace. The numbers in the `varying` places reach it as stand-ins, and may go on changing."""

    def __init__(self, varying: VaryingPlaces | None = None) -> None:
        self._varying = dict(varying or {})
        self._layouts, self._summaries, self._places, self._assumptions = _Checks(), _Checks(), _Checks(), _Checks()
        self._read: dict[tuple[int, Any], Place] = {}
        self._roots: list[tuple[object, str]] = []
        self._known: set[object] = set()
        self._flags: list[tuple[Place, bool | None]] = []
        self._is_spent = self.has_forgiven = False
        self._all_checks: Callable[[], bool] | None = None
        """As one function. Whatever changes the checks drops it."""

    @contextmanager
    def recording(self, trace: object = None, *, as_numbers: bool = False) -> Iterator[None]:
        """Guard what is read meanwhile, with the values that it has at the end.

        Stand-ins are run-time numbers only within `trace`. With `as_numbers`, there are none.
        """
        if as_numbers:
            self._known -= self._varying.keys()
            self._varying = {}
        substitutes = [
            (place, self._stand_in(place, trace)) for place in self._varying.values() if _is_substituted(place)
        ]
        try:
            for place, stand_in in substitutes:
                place.assign(stand_in)
            with _watching_attributes(), _recording_into(self):
                yield
        finally:
            for place, _ in substitutes:
                if type(left := place.reader()()) is Varying:
                    place.assign(left.value)
                else:  # it was assigned meanwhile, so the trace may hold that number
                    self._known.discard(place.identity)
        with unguarded():
            self._add_places()

    def __getstate__(self) -> dict[str, Any]:
        """A copy's generated function would still look at the original's objects."""
        return vars(self) | {"_all_checks": None}

    def follow(self, function: object) -> None:
        """Guard all that it can reach."""
        self._roots.append((function, getattr(function, "__name__", "an argument")))

    def watch_flags(self) -> None:
        """A trace that flips one, as in `if first: first = False`, or fills in a None, serves only one call."""
        with unguarded():
            values = ((place, place.reader()()) for place in Reach(self._roots, _is_watched).places)
            self._flags = [(place, value) for place, value in values if value is None or type(value) is bool]

    def expect(self, holder: object, name: str) -> None:
        """Guard an attribute of the engine's own, such as an array's layout, with the value that it has now."""
        if (id(holder), name) not in self._known:
            self._known.add((id(holder), name))
            self._layouts.add(functools.partial(getattr, holder, name), getattr(holder, name), f"an array's {name}")
            self._all_checks = None

    def watch(self, holder: object, name: str) -> None:
        """Guard an attribute of the engine's own, which must stay the object that it is now."""
        self._add_place(Place(getattr, holder, name, f"{type(holder).__name__}.{name}"))

    def read_attribute(self, holder: Watched, name: str) -> Any:
        kind = type(holder)
        place = self._read.get((id(holder), name)) or Place(getattr, holder, name, f"{kind.__name__}.{name}")
        descriptor = getattr(kind, name, None)
        if hasattr(descriptor, "__get__") and not isinstance(descriptor, FunctionType | MethodType):
            # A property's value may be new each time, so what it reads is guarded in its place.
            self._roots.append((descriptor, place.label))
            if not isinstance(descriptor, property):  # an attribute may come to hide it
                self._read[id(vars(holder)), name] = Place(dict.get, vars(holder), name, place.label)
            return object.__getattribute__(holder, name)
        self._read[place.identity] = place
        with unguarded():  # a link reads the attribute that it follows
            value = object.__getattribute__(holder, name)
            return self._stand_in(place) if place.identity in self._varying else value

    def hold(self) -> bool:
        if self._is_spent or not (self._are_untouched() or self._are_equivalent()):
            return False
        assumptions = self._assumptions
        return not assumptions.readers or all(map(_same, map(call, assumptions.readers), assumptions.expected))

    def checks(self) -> list[Check]:
        """If they all pass, in their order, the guards hold."""
        if self._is_spent or self._assumptions.readers:
            return [Check(self.hold, "is", expected=True)]
        return self._quick_checks()

    def checks_as_things_stand(self) -> list[Check] | None:
        """That all which the trace has read stays as it is now, whether or not the guards hold.

        There are none if a list that it has read has another length.
        """
        if self._is_spent or self._summaries.now() != self._summaries.expected:
            return None
        varying = [Check(place.reader(), "is", None) for place in self._varying.values()]
        return [check._replace(expected=check.reader()) for check in (*self._quick_checks(), *varying)]

    def changed_places(self) -> Iterator[tuple[Place, object, object]]:
        """Each with its old and its new value. There are none to tell if a list has another length."""
        if self._summaries.now() == self._summaries.expected:
            places = self._places
            for place, old, new in zip(places.sources, places.expected, places.now(), strict=True):
                if old is not new and not _same(old, new):
                    yield place, old, new

    def watches(self, holder: object, name: str) -> bool:
        """Whether the trace has read this attribute."""
        return (id(holder), name) in self._known or (id(vars(holder)), name) in self._known

    def places(self) -> list[Place]:
        return [*self._places.sources, *self._varying.values()]

    def fit_the_arrays(self) -> bool:
        return self._layouts.now() == self._layouts.expected

    def cause(self) -> str:
        """What has changed, for a message."""
        summaries = zip(self._summaries.sources, self._summaries.expected, self._summaries.now(), strict=True)
        labels = [label for label, old, new in summaries if old != new]
        labels += [place.label for place, _, _ in self.changed_places()]
        return labels[0] if labels else "a number that Python computes with, as in math.exp or int,"

    @contextmanager
    def forgiving(self) -> Iterator[None]:
        """Goes around another trace of the function. What that trace changes, such as a count, breaks no guard."""
        untouched = self._are_untouched()
        usable = untouched or self._summaries.now() == self._summaries.expected
        before = [*self._places.expected] if untouched else self._places.now() if usable else []
        yield
        if usable and not (untouched and self._are_untouched()):
            if (summaries := self._summaries.now()) != self._summaries.expected:
                self._summaries.expected, self._all_checks, self.has_forgiven = summaries, None, True
            for index, old in enumerate(before):
                with suppress(IndexError):
                    if (new := self._places.readers[index]()) is not old and old is self._places.expected[index]:
                        self._places.expected[index], self._all_checks, self.has_forgiven = new, None, True

    def _quick_checks(self) -> list[Check]:
        return [*self._layouts.by("=="), *self._summaries.by("=="), *self._places.by("is")]

    def _are_untouched(self) -> bool:
        """The quick test that usually settles `hold`."""
        if (test := self._all_checks) is None:
            test = self._all_checks = conjunction(self._quick_checks())
        try:
            return test()
        except AttributeError:
            return False

    def _are_equivalent(self) -> bool:
        """Whether all is as expected, if perhaps in other objects."""
        summaries = self._summaries
        return self.fit_the_arrays() and summaries.now() == summaries.expected and not any(self.changed_places())

    def _stand_in(self, place: Place, trace: object = None) -> Any:
        read = place.reader()
        if not is_a_number(value := read()):
            return value
        if ("type", place.identity) not in self._known:
            self._known |= {("type", place.identity), place.identity}
            self._assume(lambda: type(read()), type(value))
        return Varying(value, read, self._assume, trace)

    def _assume(self, reader: Reader, expected: object) -> None:
        self._assumptions.add(reader, expected, None)

    def _flipped_flags(self) -> Iterator[tuple[Place, bool | None]]:
        for place, first in self._flags:
            with suppress(IndexError):
                if place.reader()() is not first:
                    yield place, first

    def _add_places(self) -> None:
        read, self._read = [*self._read.values()], {}
        roots, self._roots = self._roots + [(place.reader()(), place.label) for place in read], []
        reach = Reach(roots, _is_watched)
        self._is_spent = any(self._flipped_flags())
        # A stand-in that the trace has stored in an attribute mustn't outlive it.
        for holder in {id(place.holder): place.holder for place in read if _is_watched(place.holder)}.values():
            vars(holder).update({name: item.value for name, item in vars(holder).items() if type(item) is Varying})
        for reader, label in reach.summaries:
            self._summaries.add(reader, reader(), label)
        for place in (*read, *reach.places):
            self._add_place(place)
        self._all_checks = None

    def _add_place(self, place: Place) -> None:
        if place.identity not in self._known:
            self._known.add(place.identity)
            reader = place.reader()
            if isinstance(value := reader(), MethodType):  # each reading makes another, which is only equal
                self._summaries.add(reader, value, place.label)
            else:
                self._places.add(reader, value, place)
            self._all_checks = None


def is_a_number(value: object) -> bool:
    return type(value) is not Varying and isinstance(value, int | float | np.number) and not isinstance(value, bool)


def _is_watched(item: object) -> bool:
    return issubclass(item, Watched) if isinstance(item, type) else isinstance(item, Watched)


def _is_substituted(place: Place) -> bool:
    """A watched object hands its stand-ins out as they are read. Any other place holds one while the trace lasts."""
    if isinstance(place.holder, Watched):
        return False
    is_gone = isinstance(place.holder, list | deque) and place.key >= len(place.holder)
    return not is_gone and is_a_number(place.reader()())


def _same(first: Any, second: Any) -> bool:
    """Whether a trace can't tell them apart, though they may be two objects."""
    if first is second:
        return True
    if type(first) is not type(second):
        return False
    if type(first) in (tuple, list):
        return len(first) == len(second) and all(map(_same, first, second))
    if isinstance(first, float | np.floating | np.ndarray):
        ours, theirs = np.asarray(first), np.asarray(second)
        return (ours.shape, ours.dtype, ours.tobytes()) == (theirs.shape, theirs.dtype, theirs.tobytes())
    return (type(first) in (int, str, bytes, range) or isinstance(first, np.generic)) and bool(first == second)
