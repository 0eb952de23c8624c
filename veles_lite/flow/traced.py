"""Units that say what they compute in operations."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import cast

from numpy.typing import DTypeLike

from veles_lite.array import Array
from veles_lite.errors import GraphError
from veles_lite.flow.accelerated import watch_inputs
from veles_lite.flow.gates import ALWAYS, Bool
from veles_lite.flow.kernel_unit import KernelUnit, overrides
from veles_lite.flow.plan import Firing, Plan
from veles_lite.flow.precision import floats_of
from veles_lite.flow.shortcuts import Shortcut
from veles_lite.flow.unit import Unit, is_being_initialized_by_a_workflow, wiring
from veles_lite.transforms.tracing import Trace


class CompiledUnit(KernelUnit):
    """All its backends come from its `Work`."""

    def numpy_init(self) -> None:
        self._wiring.program = None
        if not is_being_initialized_by_a_workflow(self):
            self._build_alone()

    def numpy_run(self) -> None:
        self._wiring.program.run()

    ocl_init, ocl_run = numpy_init, numpy_run

    def _note_preparation(self) -> None:
        """It is traced for each shape, so it needn't keep its first weights to compare."""

    def _build_alone(self) -> None:
        work = work_of(self)
        if (leader := work.traced_with()) is None:
            Plan([work], [[follower] for follower in work.standby_followers()], lazy=True).bind()
        else:
            wiring(leader).program.plan.joined_by([work]).bind()

    def _follow_inputs(self) -> Callable[[], None]:
        own = self._wiring
        if own.backend_run is None:
            raise GraphError(f"{self}: call initialize(device) before run().")
        if own.program.opens_a_region:
            own.program.plan.begin(own.program)
        return own.backend_run

    def _shortcut(self) -> Shortcut | None:
        own = self._wiring
        run = getattr(own.backend_run, "__func__", None)
        is_plain = run is CompiledUnit.ocl_run or (run is KernelUnit.cuda_run and self._only_launches())
        firing: Firing = own.program
        return firing.shortcut() if is_plain else None

    def _with_driver(self, run: Callable[[], None]) -> Callable[[], None]:
        return run if getattr(run, "__func__", None) is CompiledUnit.ocl_run else super()._with_driver(run)

    def _only_launches(self) -> bool:
        return not overrides(self, CompiledUnit, "ocl_init", "ocl_run")


class Work:
    """What the engine asks of a compiled unit. A layer's is a separate object, to leave its names free."""

    after_firing: Callable[[], None] | None = None
    """For the engine's own units: unlike a unit linked after this one, it doesn't end the region."""

    @property
    def unit(self) -> CompiledUnit:
        raise NotImplementedError

    def trace_firing(self, trace: Trace, training: bool) -> None:
        """Load the arrays that a firing reads, and store those that it writes."""
        raise NotImplementedError

    def traced_with(self) -> Unit | None:
        """The earlier unit whose graph it continues, as a backward pass does."""
        return None

    def standby_followers(self) -> Sequence[Work]:
        """Outside a workflow: what may be asked to continue its graph after any firing."""
        return ()

    def training_flag(self) -> Bool:
        """It is traced once for each value that this takes."""
        return ALWAYS

    def tuning(self) -> object | None:
        """Settings that lie outside the unit's attributes, for checkpoints to keep."""
        return None

    def state_array(self, name: str) -> Array | None:
        """State that the unit would make only as it is first traced, for a checkpoint to fill."""
        return None

    def host_dtype(self) -> DTypeLike:
        return floats_of(self.unit)

    def touched_arrays(self) -> Iterable[Array]:
        """What it loads or stores, besides the arrays in its attributes."""
        return ()

    def intermediate_arrays(self, holders: Callable[[Array], Collection[Unit]]) -> Iterable[Array]:
        """Its arrays that needn't exist. `holders` gives those of an array if all are in one region, and else none."""
        return ()

    def has_own_shapes(self) -> bool:
        """Whether something must follow the inputs' shapes outside of any trace. It then opens a region."""
        return False

    def follow_shapes(self) -> None:
        """This comes before another trace takes over a region that it opens."""

    def follow_replacement(self, replaced: dict[str, Array]) -> None:
        """Take up the arrays that have replaced these. The next trace follows their shapes."""
        watch_inputs(self.unit)

    def is_fusible(self) -> bool:
        """Whether it does its traced work whenever it is signalled, and nothing else."""
        backends = ("ocl_init", "ocl_run", "cuda_init", "cuda_run")
        return not (wiring(self.unit).gated or overrides(self.unit, CompiledUnit, "run", *backends))


class TracedUnit(CompiledUnit, Work):
    """A unit that is its own work. It defines `trace_firing`."""

    @property
    def unit(self) -> CompiledUnit:
        return self


def work_of(unit: Unit) -> Work:
    return cast(Work, wiring(unit).work or unit)
