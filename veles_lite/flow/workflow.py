"""The workflow: a graph of units that is itself a unit."""

from __future__ import annotations

import gc
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import TYPE_CHECKING

from veles_lite.compiler.precision import TrainingPrecision, require_precision, warn_if_no_faster
from veles_lite.devices.device import Device
from veles_lite.errors import BadFormatError, GraphError, blame, suggest
from veles_lite.flow import graph as graphs
from veles_lite.flow.building import build
from veles_lite.flow.checks import check_demands, check_links
from veles_lite.flow.placement import Placement
from veles_lite.flow.refitting import allow_any_shape
from veles_lite.flow.schedule import Actions, Schedule, Signals
from veles_lite.flow.steady import UNLIMITED
from veles_lite.flow.unit import REWIRINGS, Unit, is_being_initialized_by_a_workflow, wiring
from veles_lite.selection import as_device, with_fallback

if TYPE_CHECKING:
    import networkx as nx


class StartPoint(Unit):
    """Where a workflow's first signal comes from."""


class EndPoint(Unit):
    """Ends the run, once the units that were signalled in the same round have fired."""


class UnknownUnitError(GraphError, KeyError):
    def __str__(self) -> str:
        return str(self.args[0])


@dataclass
class Timing:
    """What a profiled run spent in one unit, with the device synchronized after each firing."""

    firings: int = 0
    seconds: float = 0.0


class Workflow(Unit):
    """Holds every unit that control links join to its `start_point` and `end_point`."""

    MAPPING = ("workflow",)

    placement: Placement

    def __init__(self, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.start_point = StartPoint(name="start_point")
        self.end_point = EndPoint(name="end_point")
        self.start_point.workflow = self.end_point.workflow = self
        self.seed, self.fuse = 0, True
        self.precision: TrainingPrecision = "float32"
        """Set it to "tf32" or "bfloat16" before `initialize`, and its layers' products multiply in that."""
        self.profile: dict[Unit, Timing] | None = None
        """Set it to an empty dict, and runs add each unit's time to it."""
        self.profiled_rounds: range | None = None
        """The only rounds of a run to time, if not all."""
        self.running_profile: dict[Unit, Timing] | None = None
        """The profile, while it is being added to."""
        self.first_signals: Signals | None = None
        self.between_steps: Callable[[Callable[[], Signals]], None] | None = None
        """For snapshots. See `Schedule.run`."""
        self._schedule: Schedule | None = None
        self._links: list[tuple[Unit, ...]] = []
        self._links_checked_at = -1
        self._around_runs: list[Callable[[], AbstractContextManager[object]]] = []

    @property
    def graph(self) -> nx.DiGraph[Unit]:
        """The units and their control links as they stand now."""
        return graphs.control_graph(self._survey()[0])

    @property
    def units(self) -> list[Unit]:
        """This workflow's own units, in firing order."""
        units, order = self._survey()
        return list(dict.fromkeys([*order, *units]))

    def walk(self) -> Iterator[Unit]:
        """Every unit in firing order, those of nested workflows included."""
        for unit in self.units:
            yield unit
            if isinstance(unit, Workflow):
                yield from unit.walk()

    def __getitem__(self, path: str) -> Unit:
        """The unit of this name. "encoder/conv1" looks inside a nested workflow."""
        name, _, rest = path.partition("/")
        units = {str(unit.name): unit for unit in self.units}
        if name not in units:
            raise UnknownUnitError(f"{self} has no unit named {name!r}.{suggest(name, units)}")
        unit = units[name]
        if not rest:
            return unit
        if not isinstance(unit, Workflow):
            raise UnknownUnitError(f"{unit} is not a workflow, so it holds no {rest!r}.")
        return unit[rest]

    def __iter__(self) -> Iterator[Unit]:
        return iter(self.units)

    def initialize(self, device: Device | str = "auto", *, seed: int | None = None, fuse: bool | None = None) -> None:
        """Check the graph, initialize each unit on the device, and compile the kernels.

        With `fuse=False` every unit launches its own kernels and keeps its own arrays. `seed` and `fuse` are
        remembered, as attributes.
        """
        outer = self.workflow if is_being_initialized_by_a_workflow(self) else None
        seed = outer.seed if outer else self.seed if seed is None else seed
        if not isinstance(seed, Integral) or seed < 0:
            raise BadFormatError(f"The seed must be a whole number from 0 up, not {seed!r}.")
        self.seed, self.fuse = int(seed), outer.fuse if outer else self.fuse if fuse is None else fuse
        require_precision(self.precision, training=True)
        self._wiring.ready = False
        units, order = self._survey()
        graphs.check(units, order, self.start_point, self.end_point)

        def initialize_all(device: Device) -> None:
            self._initialize_units(Placement(device), order)
            # Outer units may link to inner ones, so only the outermost workflow knows who reads what.
            self._finish([*self._initialized_units()])

        if outer:
            self._initialize_units(outer.placement if device is self.device else Placement(as_device(device)), order)
        else:
            with _without_garbage_collection():
                with_fallback(as_device(device), initialize_all)
        if outer is None or outer.precision != self.precision:
            self._warn_of_the_precision()
        self._wiring.ready = True
        self.follow_links()

    def follow_links(self) -> None:
        """Take up the control links as they stand. After `initialize`, that is safe only if units were taken out."""
        order = graphs.firing_order(self.start_point)
        self._schedule = Schedule(order, self.end_point)
        self._links, self._links_checked_at = [tuple(wiring(unit).targets) for unit in order], REWIRINGS[0]
        self._around_runs = [around for unit in order if (around := wiring(unit).around_runs)]

    def run(self) -> None:
        """Fire units from the start point until the end point is reached."""
        if self._schedule is None or not self._wiring.ready:
            raise GraphError(f"{self}: call initialize(device) before run().")
        if self._links_checked_at != REWIRINGS[0]:
            if self._links != [tuple(wiring(unit).targets) for unit in self._schedule.order]:
                raise GraphError(f"{self}: its links have changed. Call initialize(device) again before run().")
            self._links_checked_at = REWIRINGS[0]
        schedule, own = self._schedule, self._wiring
        own.only_round, actions = None, self._actions(schedule.order)
        if own.around_firings is not None:
            actions = _observed(actions, schedule.order, own.around_firings)
        if self._around_runs:
            with ExitStack() as stack:
                for around_runs in self._around_runs:
                    stack.enter_context(around_runs())
                schedule.run(actions, self.first_signals, self.between_steps)
        else:
            only_round = schedule.run(actions, self.first_signals, self.between_steps)
            own.only_round = only_round if self.profile is None else None
        if self.workflow is None:
            self._synchronize()

    def wait_for_workers(self) -> None:
        """Until no threaded unit of this workflow, or of one around it, is running."""
        if self._schedule is not None:
            self._schedule.workers.wait()
        if self.workflow is not None:
            self.workflow.wait_for_workers()

    def _synchronize(self) -> None:
        for device in self.placement.devices:
            device.synchronize()

    def _survey(self) -> tuple[list[Unit], list[Unit]]:
        """Find, adopt and name the units. Gives them all, and those that can fire in their order."""
        units = graphs.connected(self.start_point, self.end_point)
        for unit in units:
            if unit is self or (isinstance(unit, StartPoint | EndPoint) and unit.workflow is not self):
                raise GraphError(
                    f"A control link crosses the border of {unit if unit is self else unit.workflow}. Link inner "
                    "units to its start_point and end_point, and outer units to the workflow itself."
                )
        order = graphs.firing_order(self.start_point)
        for unit in units:
            vars(unit)["workflow"] = self  # layers refuse that from anybody else
        graphs.give_names(list(dict.fromkeys([*order, *units])))
        return units, order

    def _initialize_units(self, placement: Placement, order: list[Unit]) -> None:
        self.placement, devices = placement, {}
        for unit in order:
            with blame(unit):
                devices[unit] = placement.device_of(unit)
                unit.check_device(devices[unit])
        super().initialize(placement.device_of(self))
        self._wiring.initializing = True
        try:
            for unit in graphs.dependency_order(order):
                with blame(unit):
                    wiring(unit).optimized = False
                    check_demands(unit)
                    unit.device = devices[unit]
                    unit.initialize(devices[unit])
        finally:
            self._wiring.initializing = False

    def _initialized_units(self) -> Iterator[Unit]:
        """As `walk`, but without those of a workflow that initializes them later."""
        for unit in self.units:
            yield unit
            if isinstance(unit, Workflow):
                yield from unit._initialized_units()  # noqa: SLF001

    def _finish(self, units: list[Unit]) -> None:
        for unit in units:
            with blame(unit):
                check_links(unit)
        allow_any_shape(units)
        build(self, units, fuse=self.fuse, keep_all=self._keeps_all_arrays())

    def _warn_of_the_precision(self) -> None:
        warn_if_no_faster(self.precision, self.device)

    def _keeps_all_arrays(self) -> bool:
        return not self.fuse

    def _actions(self, order: list[Unit]) -> Actions:
        profile, chosen = self.profile, self.profiled_rounds
        if self.workflow is not None and self.workflow.running_profile is not None:
            profile, chosen = self.workflow.running_profile, None
        plain = [unit.run for unit in order]
        if profile is None:
            self.running_profile = None
            return lambda number: (plain, UNLIMITED)
        timed = [self._timed(unit, profile) for unit in order]

        def actions_of(number: int) -> tuple[list[Callable[[], None]], int]:
            self.running_profile = profile if chosen is None or number in chosen else None
            if self.running_profile is not None:
                self._synchronize()  # or the first unit would be charged with earlier work
                return timed, 0
            is_still_to_time = chosen is not None and number < chosen.stop
            return plain, 0 if is_still_to_time else UNLIMITED

        return actions_of

    def _timed(self, unit: Unit, profile: dict[Unit, Timing]) -> Callable[[], None]:
        timing = profile.setdefault(unit, Timing())

        def run() -> None:
            start = time.perf_counter()
            unit.run()
            if not unit.THREADED:
                self._synchronize()
            timing.seconds += time.perf_counter() - start
            timing.firings += 1

        return run


def _observed(actions_of: Actions, order: list[Unit], around: Callable[[Unit, Callable[[], None]], None]) -> Actions:
    return lambda number: ([partial(around, *pair) for pair in zip(order, actions_of(number)[0], strict=True)], 0)


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Tracing makes many objects that stay, and searching those again and again would take a tenth of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
