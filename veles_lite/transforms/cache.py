"""The one way from a function to what runs it: trace, guard, compile, and keep a program for each shape."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

from veles_lite.compiler.constants import Constants
from veles_lite.compiler.options import Options
from veles_lite.errors import VelesError
from veles_lite.transforms.guards import Guards, VaryingPlaces, is_a_number
from veles_lite.transforms.places import Place
from veles_lite.transforms.tracing import Trace, untraced

if TYPE_CHECKING:
    from veles_lite.transforms.nans.inspector import Inspector

INSPECTOR: ContextVar[Inspector | None] = ContextVar("inspector", default=None)
"""Set while a NaN is looked for."""
MOST_PROGRAMS = 16
"""So many programs are kept whatever their size, and no more than that for one shape."""
SPARE_BYTES = 2**28
"""What all older programs may hold together."""

_LOG = logging.getLogger("veles_lite.run")
_RETRACES_BEFORE_A_WARNING = 20
_MOST_DROPPED = 240
# A rough bound on what a program holds for each of its kernels, in graph, plan and machine code.
_BYTES_PER_GROUP = 2**16

Recorded = TypeVar("Recorded")


class Compiled(Generic[Recorded]):
    """One trace, ready to bind. `recorded` is what the function that was traced gave."""

    def __init__(self, key: Any, trace: Trace, recorded: Recorded) -> None:
        from veles_lite.compiler.executable import Executable  # a warm start may compile nothing

        self.key, self.recorded = key, recorded
        graph = trace.finish()
        with untraced():
            self.executable = Executable(graph, trace.options)
        self.guards, self.hooks, self.elided, self.numbers = trace.guards, trace.hooks, trace.elided, trace.numbers
        self.entry_hooks, self.checked_on_the_host = trace.entry_hooks, trace.checked_on_the_host
        self.size = 0
        """Roughly the bytes that would be freed with it."""

    def enter(self) -> None:
        """Give the arrays that it writes their shapes."""
        for hook in self.entry_hooks:
            hook()

    def before(self, region: int) -> None:
        for owner, hook in self.hooks.get(region, ()):
            try:
                hook()
            except VelesError as error:
                error.where = error.where or (None if owner is None else str(owner))
                raise


class Guarded(Protocol):
    """A program that serves calls with an equal key while its guards hold."""

    key: Any
    guards: Guards
    size: int


Kept = TypeVar("Kept", bound=Guarded)


class Shelf(Generic[Kept]):
    """Programs in bounded memory. The last one used comes first."""

    def __init__(self) -> None:
        self._programs: list[Kept] = []
        self._retraces = self._dropped = 0

    def __len__(self) -> int:
        return len(self._programs)

    def __iter__(self) -> Iterator[Kept]:
        return iter(self._programs)

    def find(self, key: object) -> Kept | None:
        for program in self._programs:
            if program.key == key and program.guards.hold():
                self.note_use(program)
                return program
        return None

    def note_use(self, program: Kept) -> None:
        programs, self._retraces = self._programs, 0
        if program is not programs[0]:
            programs.insert(0, programs.pop(programs.index(program)))

    def put(self, program: Kept, private_bytes: int, kernels: int) -> None:
        earlier = self._programs
        program.size += private_bytes + _BYTES_PER_GROUP * (1 + kernels)
        surplus = [*self._of_the_same_shape(program.key)][MOST_PROGRAMS - 1 :]
        programs = [program, *(old for old in earlier if old not in surplus)]
        totals = itertools.accumulate(old.size for old in programs[MOST_PROGRAMS:])
        self._programs = programs[: MOST_PROGRAMS + sum(total <= SPARE_BYTES for total in totals)]
        self._dropped += len(earlier) + 1 - len(self._programs)

    def _of_the_same_shape(self, key: object) -> Iterator[Kept]:
        return (old for old in self._programs if old.key == key and old.guards.fit_the_arrays())


class Cache(Shelf[Compiled[Recorded]]):
    """The programs of one function, which share its constants."""

    def __init__(self, owner: object) -> None:
        super().__init__()
        self._owner = owner
        self._varying: dict[tuple[int, object], Place] = {}
        self.clear()

    def clear(self) -> None:
        self._programs, self.constants, self._dropped = [], Constants(), 0

    def compile(self, key: object, options: Options, record: Callable[[Trace], Recorded]) -> Compiled[Recorded]:
        """Traces `record`. Call `keep` once the result is bound."""
        # The constants of programs that are gone would pile up.
        if self.constants.is_stale() or self._dropped >= _MOST_DROPPED:
            self.clear()
        outdated = next(self._of_the_same_shape(key), None)
        if outdated is not None:
            self._learn_from(outdated.guards)
        options = replace(options, constants=self.constants)

        def traced_once(varying: VaryingPlaces | None, *, has_doubles: bool) -> tuple[Trace, Recorded]:
            trace = Trace(options, guards := Guards(varying))
            trace.has_doubles |= has_doubles
            trace.earlier_numbers = outdated.numbers if outdated is not None and self._retraces > 1 else None
            with ExitStack() as stack:
                # Traces that have changed nothing for the latest programs spare the search through all others.
                latest = self._programs[:MOST_PROGRAMS]
                for program in self._programs if any(old.guards.has_forgiven for old in latest) else latest:
                    stack.enter_context(program.guards.forgiving())
                with guards.recording(trace):
                    inspector = INSPECTOR.get()
                    recorded = record(trace) if inspector is None else inspector.record(record, trace)
            return trace, recorded

        def traced(varying: VaryingPlaces | None) -> Compiled[Recorded]:
            trace, recorded = traced_once(varying, has_doubles=False)
            if trace.has_doubles and trace.has_weak_singles:
                trace, recorded = traced_once(varying, has_doubles=True)
            return Compiled(key, trace, recorded)

        try:
            return traced(self._varying)
        except (TypeError, ValueError, VelesError):
            if not self._varying:
                raise
        return traced(None)  # the code may need a real number, as a C library does

    def keep(self, program: Compiled[Recorded]) -> None:
        self.put(program, program.executable.private_bytes, len(program.executable.groups))

    def _learn_from(self, guards: Guards) -> None:
        for place, old, new in guards.changed_places():
            if is_a_number(old) and is_a_number(new):
                self._varying[place.identity] = place
        self._retraces += 1
        if self._retraces == _RETRACES_BEFORE_A_WARNING:
            _LOG.warning(
                "%s is traced anew at each call, since %s keeps changing. That is slow. Pass it as an argument, or "
                "keep it in an Array.",
                self._owner,
                guards.cause(),
            )
