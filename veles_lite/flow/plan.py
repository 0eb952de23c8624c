"""An unbroken run of traced units as one compiled function, of which each unit runs its share when it fires."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from veles_lite.array import Array
from veles_lite.compiler.memory import Arena
from veles_lite.compiler.options import Options
from veles_lite.devices.device import Device
from veles_lite.errors import GraphError, blame
from veles_lite.flow.accelerated import replaced_inputs
from veles_lite.flow.gates import ALWAYS, Bool
from veles_lite.flow.precision import precision_of
from veles_lite.flow.shortcuts import Shortcut, checks_of, shortcut, stays
from veles_lite.flow.stand_ins import StandIns, is_plain
from veles_lite.flow.unit import Unit, wiring
from veles_lite.kernels.program import Program
from veles_lite.selection import with_fallback
from veles_lite.transforms.cache import Cache, Compiled
from veles_lite.transforms.conjunction import Check
from veles_lite.transforms.guards import unguarded
from veles_lite.transforms.tracing import Trace

if TYPE_CHECKING:
    from veles_lite.flow.traced import Work
    from veles_lite.kernels.control import Step


class _Recorded(NamedTuple):
    loaded: Collection[Array]
    stored: Collection[Array]
    elisions: dict[Array, str | Array | None]
    """For `Array.elided`."""


class Firing:
    """One unit's share of a plan."""

    def __init__(self, plan: Plan, work: Work, position: int, region_number: int, region: Sequence[Work]) -> None:
        self.plan, self.work, self.position, self.region_number = plan, work, position, region_number
        self.region, self.opens_a_region = [member.unit for member in region], region[0] is work
        self.steps: list[Step] | None = None

    @property
    def programs(self) -> list[Program]:
        return self.plan.current.executable.programs([self.position])

    def run(self) -> None:
        if self.steps is None:
            self.steps = self.plan.current.executable.steps(self.position)
        for step in self.steps:
            step.run()
        if self.plan.stand_ins.active and self.work.unit is self.region[-1]:
            self.plan.stand_ins.write_back()
        if self.work.after_firing is not None:
            self.work.after_firing()

    def shortcut(self) -> Shortcut:
        """For firings that are like the one that has just ended."""
        plan, own, compiled = self.plan, wiring(self.work.unit), self.plan.current
        checks = [stays(own, "program"), stays(own, "backend_run"), stays(plan, "current"), stays(self, "steps")]
        opens_the_plan = self.opens_a_region and not self.region_number
        checks += plan.checks() if opens_the_plan else [stays(plan.stand_ins, "active")]
        run = self.run
        if self.steps is not None and len(self.steps) < 2 and not (self.work.after_firing or plan.stand_ins.active):
            run = self.steps[0].run if self.steps else lambda: None

        def run_after_hooks() -> None:
            compiled.before(self.region_number)
            run()

        has_hooks = self.opens_a_region and self.region_number in compiled.hooks
        return shortcut(checks, run_after_hooks if has_hooks else run, plan.stand_ins.replaced())

    def is_repeatable(self) -> bool:
        """Whether the next firing would only run the same programs, provided that the guards hold."""
        if self.steps is None or self.work.after_firing is not None or self.plan.stand_ins.active:
            return False
        return self.plan.is_in_its_mode() and all(isinstance(step, Program) for step in self.steps)


class Plan:
    """`works` fire one after another, in region 0. Each list of `followers` is a later region, which continues them.

    The `private` arrays are seen by nobody outside their region. Unless the plan is `lazy`, which compiles followers
    at their first firing, large arrays share memory. With `in_order`, each region fires at most once after the first.
    """

    def __init__(
        self,
        works: Sequence[Work],
        followers: Sequence[Sequence[Work]] = (),
        private: Collection[Array] = (),
        *,
        fuse: bool = True,
        lazy: bool = False,
        in_order: bool = False,
    ) -> None:
        self._regions, self._private, self._lazy, self._in_order = [works, *followers], private, lazy, in_order
        first = works[0]
        self._options = Options(first.unit.device, fuse, first.host_dtype(), precision=precision_of(first.unit))
        self._flag, self._arena = first.training_flag(), Arena() if fuse and not lazy else None
        self._firings: list[Firing] = []
        for number, region in enumerate(self._regions):
            for work in region:
                self._firings.append(Firing(self, work, len(self._firings), number, region))
        self.stand_ins = StandIns(first.unit.device)
        # A lazy follower with launches of its own would name the actual arrays in them.
        self._takes_stand_ins = not (lazy and followers and first.has_own_shapes())
        self._mode: bool | None = None
        self._cache = Cache[_Recorded](first.unit)
        if not lazy and self._flag is not ALWAYS:
            self._record(False, Trace(self._options))  # so that its mistakes don't wait for the first validation
        self.current = self._compile(bool(self._flag) if lazy else True)

    @property
    def programs(self) -> Iterator[Program]:
        """Those that `bind` compiles. Each is planned when its turn comes."""
        for position in itertools.chain(*self._eager()):
            yield from self.current.executable.programs([position])

    def bind(self) -> None:
        """Compile, and let the units run by this plan."""
        self._bind(self.current)
        for firing in self._firings:
            own = wiring(firing.work.unit)
            own.program, own.fused_into = firing, self._fused_into(firing.work.unit)
            own.optimized = len(firing.region) > 1 or bool(self._in_order and self.current.executable.shared)
        self._enter(self.current)

    def joined_by(self, works: Sequence[Work]) -> Plan:
        """With followers that are initialized later, or in another workflow. They replace any that they repeat."""
        leaders = {work.traced_with() for work in works}
        rest = [region for region in self._regions[1:] if leaders.isdisjoint(work.traced_with() for work in region)]
        regions = [*rest, *([work] for work in works)]
        return Plan(self._regions[0], regions, self._private, fuse=self._options.fuse, lazy=True)

    def forget_programs(self) -> None:
        """The next firing traces anew."""
        self._cache.clear()
        self._mode = None

    def is_in_its_mode(self) -> bool:
        return self._mode is bool(self._flag)

    def checks(self) -> list[Check]:
        """While these pass, `begin` would only call the current program's hooks."""
        flag, (loaded, stored, _) = self._flag, self.current.recorded
        mode = partial(getattr, flag, "value") if type(flag) is Bool else flag.__bool__
        checks = [stays(self, "_mode"), Check(mode, "is", self._mode), *self.stand_ins.checks(loaded, stored)]
        is_entered = Check(partial(getattr, self, "_entered_at"), "==", Array.reshapings)
        return [*checks, is_entered, *checks_of(self.current.guards)]

    def _is_entered(self) -> bool:
        """Something else, such as a checkpoint, may have reshaped the current program's outputs."""
        return self._entered_at == Array.reshapings

    def begin(self, firing: Firing) -> None:
        """Before the first unit of a region fires."""
        if firing.region_number:
            self.current.before(firing.region_number)
        elif self.stand_ins.active or not (self.is_in_its_mode() and self.current.guards.hold()):
            self._follow_changes()
        else:
            if not self._is_entered():
                self._enter(self.current)
            self.current.before(0)

    def _follow_changes(self) -> None:
        """Find or trace the program for the mode, the arrays and the settings as they are now."""
        first = self._regions[0][0]
        with blame(first.unit):
            mode, self._mode = self._mode, None  # so that the next firing comes here again after an error
            first.follow_shapes()
        with self.stand_ins:
            plan = self if mode is bool(self._flag) and self._resume() else self._switch()
            while self.stand_ins.refuse_aliases(plan.current.recorded.loaded, plan.current.recorded.stored):
                plan = plan._switch()  # noqa: SLF001
            plan.current.before(0)

    def _resume(self) -> bool:
        """Whether the current program still serves."""
        if not self.current.guards.hold():
            return False
        if not self._is_entered():
            self._enter(self.current)
        self._mode = bool(self._flag)
        return True

    def _switch(self) -> Plan:
        # A program's guards hold only for the arrays that it was traced with.
        known = self._cache.find(self._key(bool(self._flag)))
        if known is None:
            if self._takes_stand_ins:
                self.stand_ins.adopt(self.current.guards)
            if not self._follow_replacements():
                return self._replanned()
            known = self._cache.find(self._key(bool(self._flag)))
        self._enter(known or with_fallback(self._options.device, self._bind_on))
        return self

    def _bind_on(self, device: Device) -> Compiled[_Recorded]:
        """In the middle of a run, only this plan's new programs move to another device. Arrays follow by themselves."""
        self._options = replace(self._options, device=device)
        return self._bind(self._compile(bool(self._flag)))

    def _follow_replacements(self) -> bool:
        """Whether the plan's programs remain of use."""
        are_plain = True
        for work in self._regions[0]:
            with blame(work.unit):
                replaced = replaced_inputs(work.unit)
                if gone := [name for name, old in replaced.items() if old in self._private]:
                    raise GraphError(f"{gone[0]!r} is another array now. Initialize the workflow again.")
                if replaced:
                    work.follow_replacement(replaced)
                    are_plain &= all(is_plain(old) and is_plain(getattr(work.unit, at)) for at, old in replaced.items())
        return are_plain and self._regions[0][0].training_flag() is self._flag

    def _replanned(self) -> Plan:
        settings = {"fuse": self._options.fuse, "lazy": self._lazy, "in_order": self._in_order}
        plan = Plan(self._regions[0], self._regions[1:], self._private, **settings)
        plan.stand_ins = self.stand_ins
        plan.bind()
        return plan if plan.is_in_its_mode() else plan._switch()

    def _key(self, training: bool) -> tuple[bool, object]:
        """The guards decide. The first input's layout only makes the search among many programs quick."""
        unit = self._regions[0][0].unit
        inputs = (getattr(unit, name, None) for name in wiring(unit).demands)
        return training, next((array.layout for array in inputs if isinstance(array, Array)), None)

    def _compile(self, training: bool) -> Compiled[_Recorded]:
        options = replace(self._options, dtype=self._regions[0][0].host_dtype())
        return self._cache.compile(self._key(training), options, partial(self._record, training))

    def _record(self, training: bool, trace: Trace) -> _Recorded:
        trace.private = self._private
        for firing in self._firings:
            unit = firing.work.unit
            with blame(unit), trace.at(unit, firing.position, firing.region_number):
                for name, _, _ in wiring(unit).inputs:
                    getattr(unit, name)  # so that it is guarded
                with unguarded():  # no user replaces it, and each guard takes time at each firing
                    trace_firing = firing.work.trace_firing
                trace_firing(trace, training)
        return _Recorded(*trace.footprint, {})

    def _eager(self) -> list[list[int]]:
        regions = itertools.groupby(self._firings, lambda firing: firing.region_number)
        return [[firing.position for firing in firings] for _, firings in regions][: 1 if self._lazy else None]

    def _bind(self, compiled: Compiled[_Recorded]) -> Compiled[_Recorded]:
        executable = compiled.executable
        executable.bind(self._eager(), self._arena, lasting=not self._in_order)
        placement, elisions = executable.placement, compiled.recorded.elisions
        for array in compiled.elided:
            home = placement.mirrors.get(array, array if array in placement.labelled else None)
            if home in executable.shared:
                elisions[array] = "its memory serves other arrays too"
            elif home is None:
                elisions[array] = "it is fused into its neighbours' kernels"
            else:
                elisions[array] = None if home is array else home
        for earlier in self._cache:
            earlier.executable.release_outgrown_buffers()
        self._cache.keep(compiled)
        return compiled

    def _enter(self, compiled: Compiled[_Recorded]) -> None:
        self.current, self._mode = compiled, compiled.key[0]
        compiled.enter()
        self._entered_at = [*Array.reshapings]
        for firing in self._firings:
            firing.steps = None
        for array, elision in compiled.recorded.elisions.items():
            array.elided = elision

    def _fused_into(self, unit: Unit) -> Unit | None:
        groups = self.current.executable.groups
        if any(group.scope.owner is unit for group in groups):
            return None
        hosts = (group.scope.owner for group in groups if any(node.scope.owner is unit for node in group.nodes))
        host = next(hosts, None)
        return host if isinstance(host, Unit) else None
