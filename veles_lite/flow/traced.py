"""Units that say what they compute in operations, and the plan that compiles an unbroken run of them as one graph."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
from numpy.typing import DTypeLike

from veles_lite.array import Array
from veles_lite.compiler.executable import Executable, Options, Step
from veles_lite.compiler.memory import Arena
from veles_lite.compiler.precision import Precision
from veles_lite.compiler.tracing import Trace
from veles_lite.devices.device import Device
from veles_lite.errors import GraphError, blame
from veles_lite.flow.accelerated import alike
from veles_lite.flow.gates import Bool
from veles_lite.flow.kernel_unit import KernelUnit, overrides
from veles_lite.flow.unit import Unit, wiring
from veles_lite.kernels.program import Program
from veles_lite.ops.elementwise import mix_bits
from veles_lite.ops.graph import Scope, Value
from veles_lite.ops.leaves import constant

ALWAYS = Bool(True)


class TracedUnit(KernelUnit):
    """All its backends come from `trace_firing`."""

    fused_into: Unit | None = None
    """The unit whose kernels do this one's work, if it has none left."""
    after_firing: Callable[[], None] | None = None
    """For the engine's own units: unlike a unit linked after this one, it doesn't end the region."""

    def trace_firing(self, trace: Trace, training: bool) -> None:
        """Load the arrays that a firing reads, and store those that it writes."""
        raise NotImplementedError

    def traced_with(self) -> TracedUnit | None:
        """The earlier unit whose graph it continues, as a backward pass does."""
        return None

    def training_flag(self) -> Bool:
        """It is traced once for each value that this takes."""
        return ALWAYS

    def host_dtype(self) -> DTypeLike:
        return self.device.dtype

    def touched_arrays(self) -> Iterable[Array]:
        """What it loads or stores, besides the arrays in its attributes."""
        return ()

    def intermediate_arrays(self, holders: Callable[[Array], Collection[Unit]]) -> Iterable[Array]:
        """Its arrays that needn't exist. `holders` gives those of an array if all are in one region, and else none."""
        return ()

    def replaced_inputs(self) -> dict[str, Array]:
        """Of the arrays that it demands, links or keeps, those that are another now."""
        return {name: array for name, array in self._inputs if getattr(self, name) is not array}

    def follow_replacement(self, replaced: dict[str, Array]) -> None:
        """If the new arrays have the same shapes and types, the unit's state stays."""
        if not all(alike(getattr(self, name), old) for name, old in replaced.items()):
            self.prepare()
        self._watch_inputs()

    def is_fusible(self) -> bool:
        """Whether it does its traced work whenever it is signalled, and nothing else."""
        backends = ("ocl_init", "ocl_run", "cuda_init", "cuda_run")
        return not (self._wiring.gated or overrides(self, TracedUnit, "run", *backends))

    def numpy_init(self) -> None:
        KernelUnit.ocl_init(self)

    def numpy_run(self) -> None:
        self._wiring.program.run()

    def _build_alone(self) -> None:
        leader = self.traced_with()
        if leader is None:
            Plan([self], [[unit] for unit in self._standby_followers()], lazy=True).bind()
        else:
            wiring(leader).program.plan.joined_by([self]).bind()

    def _standby_followers(self) -> Sequence[TracedUnit]:
        """Outside a workflow: the units that may be asked to continue its graph after any firing."""
        return ()

    def _follow_inputs(self) -> Callable[[], None]:
        if self._backend_run is None:
            raise GraphError(f"{self}: call initialize(device) before run().")
        if (firing := self._wiring.program).opens_a_region:
            firing.plan.begin(firing)
        return self._backend_run


def key_drawer(unit: Unit, trace: Trace, draws: Callable[[], Array]) -> Callable[[], Value]:
    """For `Trace.draw_key`. `draws` gives the array that counts the unit's firings that drew."""
    streams, steps = itertools.count(), list[Value]()

    def draw() -> Value:
        if not steps:
            steps.append(trace.load(counter := draws()))
            trace.store(counter, steps[0] + 1)
        stream = next(streams)
        # As an array, so that other seeds need no other kernels.
        seed = constant((unit.random(stream) if stream else unit.random()).integers(2**31, size=1).astype(np.int32))
        return mix_bits(seed, steps[0])

    return draw


def _precision_of(unit: Unit) -> Precision:
    """That of the innermost workflow around it that asks for a lower one."""
    if (flow := unit.workflow) is None:
        return "float32"
    return _precision_of(flow) if flow.precision == "float32" else flow.precision


class Firing:
    """One unit's share of a plan."""

    def __init__(self, plan: Plan, scope: Scope, region: Sequence[TracedUnit]) -> None:
        self.plan, self.scope, self.region, self.opens_a_region = plan, scope, region, region[0] is scope.unit
        self.steps: list[Step] | None = None
        self._unit = cast(TracedUnit, scope.unit)

    @property
    def programs(self) -> list[Program]:
        return self.plan.current.executable.programs([self.scope.position])

    def run(self) -> None:
        if self.steps is None:
            self.steps = self.plan.current.executable.steps(self.scope.position)
        for step in self.steps:
            step.run()
        if self._unit.after_firing is not None:
            self._unit.after_firing()


@dataclass
class _Variant:
    executable: Executable
    elided: set[Array]
    hooks: dict[int, list[tuple[object, Callable[[], None]]]]
    elisions: dict[Array, str | Array | None]
    """For `Array.elided`."""


class Plan:
    """`units` fire one after another, in region 0. Each list of `followers` is a later region, which continues them.

    The `private` arrays are seen by nobody outside their region. Unless the plan is `lazy`, which compiles followers
    at their first firing, large arrays share memory. With `in_order`, each region fires at most once after the first.
    """

    def __init__(
        self,
        units: Sequence[TracedUnit],
        followers: Sequence[Sequence[TracedUnit]] = (),
        private: Collection[Array] = (),
        *,
        fuse: bool = True,
        lazy: bool = False,
        in_order: bool = False,
    ) -> None:
        self._regions, self._private, self._lazy, self._in_order = [units, *followers], private, lazy, in_order
        self._options = Options(units[0].device, fuse, units[0].host_dtype(), precision=_precision_of(units[0]))
        self._flag, self._arena = units[0].training_flag(), Arena() if fuse and not lazy else None
        self._variants: dict[bool, _Variant] = {}
        self._firings: list[Firing] = []
        for number, region in enumerate(self._regions):
            for unit in region:
                scope = Scope(unit, len(self._firings), number, self.device.backend == "numpy")
                self._firings.append(Firing(self, scope, region))
        self._training = bool(self._flag) if lazy else True
        self.current = self._variant(self._training)
        if not lazy and self._flag is not ALWAYS:
            self._traced(False)  # so that its mistakes don't wait for the first validation

    @property
    def device(self) -> Device:
        return self._options.device

    @property
    def programs(self) -> Iterator[Program]:
        """Those that `bind` compiles. Each is planned when its turn comes."""
        for position in itertools.chain(*self._eager()):
            yield from self.current.executable.programs([position])

    def bind(self) -> None:
        """Compile, and let the units run by this plan."""
        self._bind(self.current)
        for firing, unit in zip(self._firings, itertools.chain(*self._regions), strict=True):
            wiring(unit).program = firing
            wiring(unit).optimized = len(firing.region) > 1 or bool(self._in_order and self.current.executable.shared)
            unit.fused_into = self._fused_into(unit)
        self._mark_elided(self.current)

    def joined_by(self, units: Sequence[TracedUnit]) -> Plan:
        """With followers that are initialized later, or in another workflow. They replace any that they repeat."""
        leaders = {unit.traced_with() for unit in units}
        rest = [region for region in self._regions[1:] if leaders.isdisjoint(unit.traced_with() for unit in region)]
        regions = [*rest, *([unit] for unit in units)]
        return Plan(self._regions[0], regions, self._private, fuse=self._options.fuse, lazy=True)

    def begin(self, firing: Firing) -> None:
        """Before the first unit of a region fires."""
        if not firing.scope.region:
            for unit in firing.region:
                if unit.replaced_inputs():
                    self._replanned().begin(wiring(firing.region[0]).program)
                    return
            if (training := bool(self._flag)) != self._training:
                self._switch(training)
        for owner, hook in self.current.hooks.get(firing.scope.region, ()):
            with blame(owner):
                hook()

    def _replanned(self) -> Plan:
        units = self._regions[0]
        for unit in units:
            with blame(unit):
                for name, old in (replaced := unit.replaced_inputs()).items():
                    if len(units) > 1 and (old in self._private or not alike(getattr(unit, name), old)):
                        raise GraphError(f"{name!r} is another array now. Initialize the workflow again.")
                if replaced:
                    unit.follow_replacement(replaced)
        settings = {"fuse": self._options.fuse, "lazy": self._lazy, "in_order": self._in_order}
        plan = Plan(units, self._regions[1:], self._private, **settings)
        plan.bind()
        return plan

    def _switch(self, training: bool) -> None:
        if training not in self._variants:
            self._bind(self._variant(training))
        self._training, self.current = training, self._variants[training]
        for firing in self._firings:
            firing.steps = None
        self._mark_elided(self.current)

    def _traced(self, training: bool) -> Trace:
        trace = Trace(self._private)
        for firing, unit in zip(self._firings, itertools.chain(*self._regions), strict=True):
            with blame(unit), trace.at(firing.scope):
                unit.trace_firing(trace, training)
        return trace

    def _variant(self, training: bool) -> _Variant:
        executable = Executable((trace := self._traced(training)).finish(), self._options)
        self._variants[training] = _Variant(executable, trace.elided, trace.hooks, {})
        return self._variants[training]

    def _eager(self) -> list[list[int]]:
        regions = itertools.groupby((firing.scope for firing in self._firings), lambda scope: scope.region)
        return [[scope.position for scope in scopes] for _, scopes in regions][: 1 if self._lazy else None]

    def _bind(self, variant: _Variant) -> None:
        executable = variant.executable
        executable.bind(self._eager(), self._arena, lasting=not self._in_order)
        placement, shared = executable.placement, "its memory serves other arrays too"
        for array in variant.elided:
            home = placement.mirrors.get(array, array if array in placement.labelled else None)
            elision = "it is fused into its neighbours' kernels" if home is None else None if home is array else home
            variant.elisions[array] = shared if home in executable.shared else elision

    def _mark_elided(self, variant: _Variant) -> None:
        for array, elision in variant.elisions.items():
            array.elided = elision

    def _fused_into(self, unit: TracedUnit) -> Unit | None:
        groups = self.current.executable.groups
        if any(group.scope.unit is unit for group in groups):
            return None
        hosts = (group.scope.unit for group in groups if any(node.scope.unit is unit for node in group.nodes))
        return host if isinstance(host := next(hosts, None), Unit) else None
