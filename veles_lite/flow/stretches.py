"""Stretches: rounds that repeat the one before and need no host code, handed to the device in one call.

A stretch launches exactly what its rounds would have, so results don't depend on where it ends. An ordinary round
follows each, in which snapshots, signals and progress get their turn.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import NamedTuple

from veles_lite.array import Array
from veles_lite.devices.device import KernelDevice
from veles_lite.flow.accelerated import AcceleratedUnit, replaced_inputs, reshaped_inputs
from veles_lite.flow.kernel_unit import KernelUnit, overrides
from veles_lite.flow.links import origin_of
from veles_lite.flow.plan import Firing
from veles_lite.flow.steady import UNLIMITED, Steady
from veles_lite.flow.traced import CompiledUnit
from veles_lite.flow.unit import Unit, wiring
from veles_lite.kernels.program import Program
from veles_lite.transforms.guards import Guards
from veles_lite.transforms.places import is_ours

SECONDS = 0.02
"""About the longest that a stretch takes."""


class Round(NamedTuple):
    """What became of the units that were signalled in one round, in firing order."""

    fired: tuple[Unit, ...]
    skipped: tuple[Unit, ...]
    blocked: tuple[Unit, ...]


class Launched(NamedTuple):
    """The programs of one round, the guards that chose them, and the hooks that came before them."""

    programs: list[Program]
    guards: list[Guards]
    hooks: list[object]


class Stretches:
    """Those of one schedule."""

    def __init__(self) -> None:
        self._lengths: dict[Round, int] = {}
        self.start_over()

    def start_over(self) -> None:
        self._bodies: dict[Round, Body | None] = {}
        self._last: Round | None = None
        self.is_timing = False
        """Whether the last round was one that a stretch could repeat, so that the next `follow` learns its time."""
        self._count, self._start, self._is_next_steady = 0, 0.0, False

    def follow(self, ended: Round, most: int) -> int:
        """Repeat a round that has left the signals as it found them, at `most` so often. Returns how often it did."""
        last, now, was_steady = self._last, perf_counter(), self._is_next_steady
        if last is not None and (self._count or not self._lengths.get(last)):
            # Lengths grow by degrees, since a device shows its pace only once its queue is full.
            affordable = int(SECONDS * (self._count + 1) / max(now - self._start, 1e-9)) - 1
            self._lengths[last] = max(0, min(affordable, max(self._lengths.get(last, 0), 2 * self._count + 1)))
        try:
            body = self._bodies[ended]
        except KeyError:
            body = self._bodies[ended] = Body.of(ended)
        self._last, self.is_timing = None if body is None else ended, body is not None
        self._count, self._start, self._is_next_steady = 0, now, False
        if body is not None and most and (ahead := body.steady_rounds()):
            if count := min(most, ahead, self._lengths.get(ended, 0)):
                self._count = body.repeat(count, is_settled=was_steady and ended == last)
            self._is_next_steady = self._count < ahead
        return self._count


@dataclass
class Body:
    """The units of a round, none of which runs code of the user's."""

    rounds: list[Round]
    """The round itself, and those of the nested workflows in it."""
    nested: dict[Unit, Round] = field(default_factory=dict)
    steady: list[Steady] = field(default_factory=list)
    launching: list[Unit] = field(default_factory=list)
    checked: list[object] = field(default_factory=list)
    """The last programs and guards that were found fit to repeat."""

    @classmethod
    def of(cls, ended: Round) -> Body | None:
        body = cls([ended])
        return body if all(map(body._add, ended.fired)) else None

    def steady_rounds(self) -> int:
        rounds = UNLIMITED
        for unit in self.steady:
            rounds = min(rounds, unit.steady_firings())
            if not rounds:
                break
        return rounds

    def repeat(self, count: int, *, is_settled: bool) -> int:
        """Up to so many times. `is_settled` tells that the last round was itself a steady repeat of the one before."""
        if not self._takes_the_same_path() or (launched := self.launched()) is None:
            return 0
        programs, all_guards, hooks = launched
        steady = [hook for hook in hooks if isinstance(hook, Steady)]
        count = min([count, *(hook.steady_firings() for hook in steady)])
        if count <= 0 or (len(steady) < len(hooks) and not is_settled) or not all(map(Guards.hold, all_guards)):
            return 0
        steady += self.steady
        if self.checked != [*programs, *all_guards]:
            if not can_run_unattended(programs, all_guards, steady):
                return 0
            self.checked = [*programs, *all_guards]
        for member in steady:
            member.skip_firings(count)
        Program.run_repeatedly(programs, count)
        return count

    def launched(self) -> Launched | None:
        """What the round that has just ended ran, unless that took more than hooks and programs."""
        programs: list[Program] = []
        all_guards: dict[Guards, None] = {}
        hooks: list[object] = []
        for unit in self.launching:
            own = wiring(unit).program
            if isinstance(own, Firing):
                if not own.is_repeatable():
                    return None
                programs += own.steps  # type: ignore[arg-type]
                if own.opens_a_region:
                    all_guards[own.plan.current.guards] = None
                    hooks += (hook for _, hook in own.plan.current.hooks.get(own.region_number, ()))
            elif replaced_inputs(unit) or reshaped_inputs(unit):
                return None
            else:
                programs.append(own)
                all_guards[own.guards] = None
        return Launched(programs, [*all_guards], hooks)

    def _add(self, unit: Unit) -> bool:
        """Whether the unit can be part of a stretch."""
        run = getattr(unit.run, "__func__", None)
        if run is Unit.run:
            return True
        if run is None or unit.THREADED or not is_ours(run.__module__):
            return False
        if (inner := wiring(unit).only_round) is not None:
            self.nested[unit] = inner
            self.rounds.append(inner)
            return all(map(self._add, inner.fired))
        if isinstance(unit, Steady):
            self.steady.append(unit)
        elif run is not AcceleratedUnit.run:
            return False
        if isinstance(unit, AcceleratedUnit):
            self.launching.append(unit)
            return _only_launches(unit)
        return True

    def _takes_the_same_path(self) -> bool:
        """A gate may have changed since its unit's turn."""
        if any(wiring(flow).only_round != inner for flow, inner in self.nested.items()):
            return False
        for fired, skipped, blocked in self.rounds:
            for units, expected in (fired, (False, False)), (skipped, (False, True)), (blocked, (True,)):
                for own in map(wiring, units):
                    if own.gated:
                        for gate, value in zip((own.gate_block, own.gate_skip), expected, strict=False):
                            if (gate is not None and not gate.is_plain()) or bool(gate) != value:
                                return False
        return True


def _only_launches(unit: AcceleratedUnit) -> bool:
    base = CompiledUnit if isinstance(unit, CompiledUnit) else KernelUnit
    if not isinstance(unit, KernelUnit) or not isinstance(unit.device, KernelDevice):
        return False
    return not overrides(unit, base, "ocl_init", "ocl_run", "cuda_init", "cuda_run")


def can_run_unattended(programs: Sequence[Program], all_guards: Sequence[Guards], steady: Sequence[Steady]) -> bool:
    """Whether nothing has to cross to a device between two rounds, and no trace has read what changes in each."""
    counters = [_origin(holder, name) for member in steady for holder, name in member.counters()]
    uploaded = {holder for holder, _ in counters if isinstance(holder, Array)}
    if len({program.device for program in programs}) != 1 or any(uploaded & {*program.inputs} for program in programs):
        return False
    counters += [(array, "version") for program in programs for array in program.outputs]
    identities = {(id(holder), name) for holder, name in counters}
    for guards in all_guards:
        if any(guards.watches(holder, name) for holder, name in counters):
            return False
        for place in guards.places():
            holder, name = _origin(place.holder, place.key)
            if holder is not place.holder and ((id(holder), name) in identities or _is_computed(holder, name)):
                return False
    return True


def _origin(holder: object, name: str) -> tuple[object, str]:
    """Where a linked attribute has its value."""
    return origin_of(holder, name) if isinstance(holder, Unit) else (holder, name)


def _is_computed(unit: object, name: str) -> bool:
    """A guard on a link to a property doesn't tell what the property reads."""
    return name not in vars(unit) and hasattr(getattr(type(unit), name, None), "__get__")
