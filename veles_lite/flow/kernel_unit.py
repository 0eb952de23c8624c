"""Units whose cpu, OpenCL and CUDA backends all come from one description of their launches."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from typing import TYPE_CHECKING, cast

from zope.interface import implementer

from veles_lite.array import Array
from veles_lite.devices.device import KernelDevice, Target
from veles_lite.errors import DeviceError
from veles_lite.flow.accelerated import AcceleratedUnit, ICUDAUnit, INumpyUnit, IOpenCLUnit
from veles_lite.flow.links import attributes
from veles_lite.flow.shortcuts import Shortcut, checks_of, shortcut, stays
from veles_lite.flow.stand_ins import StandIns
from veles_lite.flow.unit import Unit, is_being_initialized_by_a_workflow, wiring
from veles_lite.kernels.launch import Launch
from veles_lite.kernels.program import Program
from veles_lite.transforms.cache import Shelf
from veles_lite.transforms.guards import Guards

if TYPE_CHECKING:
    from veles_lite.trust.trials import Reference


@implementer(INumpyUnit, IOpenCLUnit, ICUDAUnit)
class KernelUnit(AcceleratedUnit):
    """Subclasses supply `prepare`, `numpy_run` and `launches`."""

    def launches(self, target: Target) -> Iterable[Launch]:
        """The kernels of one firing, in order. It is asked for each new shape, and when what it read has changed."""
        raise DeviceError("it has no kernels. Define launches(target), or make it with force_numpy=True.")

    def numpy_init(self) -> None:
        self._wiring.program = None

    def numpy_run(self) -> None:
        raise DeviceError("it has no numpy backend. Define numpy_run().")

    def ocl_init(self) -> None:
        self._wiring.program = None
        # A workflow compiles when it has seen all its units: many kernels at once, and some of them fused.
        # After a change of shape, the firing looks for its program.
        if not (self._wiring.ready or is_being_initialized_by_a_workflow(self)):
            self._build_alone()

    def ocl_run(self) -> None:
        own = self._wiring
        if own.program is not None and not own.programs.stand_ins.active and own.program.guards.hold():
            own.program.run()
        else:
            own.programs.find_and_run()

    def cuda_init(self) -> None:
        self.ocl_init()

    def cuda_run(self) -> None:
        self.ocl_run()

    def _build_alone(self) -> None:
        try_and_bind(self, plan_launches(self))

    def _trial_reference(self) -> Reference | None:
        """With one, its kernels are tried on a driver before their first use there."""
        return None

    def _with_driver(self, run: Callable[[], None]) -> Callable[[], None]:
        # Left to the device alone, neighbouring units' launches can be replayed as one.
        inherited = getattr(run, "__func__", None) in (KernelUnit.ocl_run, KernelUnit.cuda_run)
        return run if inherited else super()._with_driver(run)

    def _shortcut(self) -> Shortcut | None:
        own = self._wiring
        if self.device.backend == "numpy" or overrides(self, KernelUnit, "ocl_run", "cuda_run"):
            return super()._shortcut()
        program, stand_ins = own.program, own.programs.stand_ins
        checks = [stays(own, "program"), *stand_ins.checks({*program.inputs}, {*program.outputs})]
        checks += self._input_checks({entry.actual: entry.array for entry in stand_ins.active})

        def run_and_write_back() -> None:
            program.run()
            stand_ins.write_back()

        fire = run_and_write_back if stand_ins.active else program.run
        return shortcut([*checks, *checks_of(program.guards)], fire, stand_ins.replaced())

    def _overwritten_arrays(self) -> Collection[Array]:
        program = self._wiring.program
        if program is None or program.bound is None:
            return ()
        written = {*program.outputs}.difference(program.inputs)
        return written | {own.actual for own in self._wiring.programs.stand_ins.active if own.array in written}

    def _only_launches(self) -> bool:
        return not overrides(self, KernelUnit, "ocl_init", "ocl_run")


def overrides(unit: Unit, base: type[Unit], *methods: str) -> bool:
    """Whether its class, or the unit itself, has replaced any of these methods of a base class."""
    return any(getattr(getattr(unit, name), "__func__", None) is not getattr(base, name) for name in methods)


class _GuardedProgram(Program):
    def __init__(self, device: KernelDevice, unit: KernelUnit) -> None:
        self.guards, self.key, self.size = Guards(), _layouts(unit), 0

        def launches(target: Target) -> list[Launch]:
            with self.guards.recording():
                return [*unit.launches(target)]

        super().__init__(device, launches)


class _Programs:
    """A unit's programs, for all the shapes and settings that it has met."""

    def __init__(self, unit: KernelUnit, device: KernelDevice) -> None:
        self._unit, self._device = unit, device
        self._shelf, self.stand_ins = Shelf[_GuardedProgram](), StandIns(device)

    def plan(self) -> _GuardedProgram:
        program = _GuardedProgram(self._device, self._unit)
        arrays = {array for launch in program.launches for array in launch.arrays if array}
        own = arrays.difference(item for item in attributes(self._unit).values() if isinstance(item, Array))
        self._shelf.put(program, sum(array.device_bytes for array in own), len(program.launches))
        for other in self._shelf:
            other.release_outgrown_buffers()
        return program

    def find_and_run(self) -> None:
        with self.stand_ins:
            program = self._find()
            while self.stand_ins.refuse_aliases(program.inputs, program.outputs):
                program = self._find()
            wiring(self._unit).program = program
            program.run()
        self.stand_ins.write_back()

    def _find(self) -> _GuardedProgram:
        key = _layouts(self._unit)
        if (program := self._shelf.find(key)) is None:
            self.stand_ins.adopt(next(iter(self._shelf)).guards)
            program = self._shelf.find(key)
        if program is None or not program.fits_its_arrays():
            program = self.plan()
        if program.bound is None:
            program.bind()
        return program


def _layouts(unit: Unit) -> list[object]:
    return [layout for _, _, layout in wiring(unit).inputs]


def plan_launches(unit: KernelUnit) -> Program:
    assert isinstance(unit.device, KernelDevice)
    own = wiring(unit)
    own.programs = _Programs(unit, unit.device)
    program = own.program = own.programs.plan()
    return cast(Program, program)


def try_and_bind(unit: KernelUnit, program: Program) -> None:
    if (trials := program.device.trials) is not None and (reference := unit._trial_reference()):  # noqa: SLF001
        trials.require([program], {program: reference})
    program.bind()


def programs_of(unit: Unit) -> list[Program]:
    """What the unit launches when it fires."""
    program = wiring(unit).program
    return [] if program is None else [program] if isinstance(program, Program) else program.programs


def launches_of(units: Iterable[Unit]) -> list[Launch]:
    return [launch for unit in units for program in programs_of(unit) for launch in program.launches]
