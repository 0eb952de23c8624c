"""Host units on worker threads.

Units still start in firing order. A threaded one gets copies of what it links, and whichever unit could see its own
attributes waits for it. So the results are those of a run without threads.
"""

import contextvars
import copy
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np

from veles_lite.array import Array
from veles_lite.errors import GraphError, VelesError, blame
from veles_lite.flow import links
from veles_lite.flow.accelerated import AcceleratedUnit
from veles_lite.flow.gates import Bool
from veles_lite.flow.unit import Unit, wiring

_MUTABLE = (Array, Bool, Unit, np.ndarray, list, dict, set)


class Workers:
    """Those of one workflow. Units go by their places in its firing order."""

    def __init__(self, order: Sequence[Unit]) -> None:
        self._order, self.threaded = order, {place for place, unit in enumerate(order) if unit.THREADED}
        for unit in (order[place] for place in self.threaded):
            with blame(unit):
                _require_threadable(unit)
        self._awaited = _awaited(order, self.threaded) if self.threaded else []
        self._running: dict[int, Future[None]] = {}

    @contextmanager
    def working(self) -> Iterator[None]:
        with ThreadPoolExecutor(len(self.threaded) or 1, "veles-lite-worker") as self._threads:
            try:
                yield
                self.wait()
            finally:
                self._running.clear()

    def before(self, place: int) -> None:
        """Wait for those that this unit depends on. Any that has failed raises here."""
        for other, job in [*self._running.items()]:
            if other in self._awaited[place] or job.done():
                self._running.pop(other).result()

    def start(self, place: int, action: Callable[[], None]) -> None:
        unit, context = self._order[place], contextvars.copy_context()
        linked = {links.slots(unit)[name]: _frozen(getattr(unit, name)) for name, _ in links.data_links(unit)}
        context.run(links.AS_FIRED.set, linked)
        self._running[place] = self._threads.submit(context.run, _run_as, unit, action)

    def wait(self) -> None:
        while self._running:
            self._running.pop(min(self._running)).result()


def _run_as(unit: Unit, action: Callable[[], None]) -> None:
    try:
        with blame(unit):
            action()
    except Exception as error:
        if not isinstance(error, VelesError):
            error.add_note(f"It happened in {unit}, on its worker thread.")
        raise


def _require_threadable(unit: Unit) -> None:
    if isinstance(unit, AcceleratedUnit) or hasattr(unit, "walk"):
        raise GraphError("only a plain Unit can be THREADED, and not one with backends or a workflow.")
    for name, value in links.attributes(unit).items():
        for other in (item for item in _within(value) if isinstance(item, Unit) and name != "workflow"):
            raise GraphError(
                f"it is THREADED, but its {name!r} holds {other}, which would change under it. Link the attributes "
                "that it needs instead."
            )


def _awaited(order: Sequence[Unit], threaded: set[int]) -> list[set[int]]:
    """For each unit, the threaded ones that must have ended before it fires."""
    owned = {place: {id(order[place]), *_identities(vars(order[place]))} for place in threaded}
    awaited = [{place for place in threaded if owned[place] & seen} for seen in map(_seen_by, order)]
    # A fused run of units does its work at the firing of any of them.
    places = {unit: place for place, unit in enumerate(order)}
    for unit, own in zip(order, awaited, strict=True):
        for first in getattr(wiring(unit).program, "region", ())[:1]:
            awaited[places[first]] |= own
    return awaited


def _seen_by(unit: Unit) -> set[int]:
    """Itself, its sources, its gates' flags, its attributes, and those of the units that it holds or contains."""
    own, attributes = wiring(unit), links.attributes(unit)
    flags = (flag for gate in (own.gate_block, own.gate_skip) if gate is not None for flag in gate.flags())
    held = [item for name, value in attributes.items() if name != "workflow" for item in _within(value)]
    units = [unit, *(item for item in held if isinstance(item, Unit))]
    origins = (slot.origin().unit for member in units for _, slot in links.data_links(member))
    seen = {*map(id, (*units, *own.sources, *flags, *origins))}
    inner = map(_seen_by, getattr(unit, "units", ()) if hasattr(unit, "walk") else ())
    return seen.union(*(_identities(links.attributes(member)) for member in units), *inner)


def _identities(attributes: dict[str, Any]) -> set[int]:
    values = (value for name, value in attributes.items() if name not in ("workflow", "_slots"))
    return {id(item) for value in values for item in _within(value) if isinstance(item, _MUTABLE)}


def _within(value: Any) -> list[Any]:
    """The value, and what it holds or follows."""
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return [value, *(value.flags() if isinstance(value, Bool) else items)]


def _frozen(value: Any) -> Any:
    if isinstance(value, Array):
        return value.frozen()
    if isinstance(value, Bool):
        return Bool(value)
    if type(value) is tuple:
        return tuple(map(_frozen, value))
    other: Any = copy.copy(value) if isinstance(value, _MUTABLE) else value
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        other[key] = _frozen(value[key])
    return other
