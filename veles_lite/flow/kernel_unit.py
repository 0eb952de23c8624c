"""Units whose cpu, OpenCL and CUDA backends all come from one description of their launches."""

from collections.abc import Callable, Iterable

from zope.interface import implementer

from veles_lite.devices.device import KernelDevice, Target
from veles_lite.errors import DeviceError
from veles_lite.flow.accelerated import AcceleratedUnit, ICUDAUnit, INumpyUnit, IOpenCLUnit
from veles_lite.flow.unit import Unit, is_being_initialized_by_a_workflow, wiring
from veles_lite.kernels.launch import Launch
from veles_lite.kernels.program import Program
from veles_lite.transforms.guards import Guards


@implementer(INumpyUnit, IOpenCLUnit, ICUDAUnit)
class KernelUnit(AcceleratedUnit):
    """Subclasses supply `prepare`, `numpy_run` and `launches`."""

    def launches(self, target: Target) -> Iterable[Launch]:
        """The kernels of one firing, in order. It is asked again only when a shape or what it read has changed."""
        raise DeviceError("it has no kernels. Define launches(target), or make it with force_numpy=True.")

    def numpy_init(self) -> None:
        self._wiring.program = None

    def numpy_run(self) -> None:
        raise DeviceError("it has no numpy backend. Define numpy_run().")

    def ocl_init(self) -> None:
        self._wiring.program = None
        # A workflow compiles when it has seen all its units: many kernels at once, and some of them fused.
        if not is_being_initialized_by_a_workflow(self):
            self._build_alone()

    def ocl_run(self) -> None:
        if not self._wiring.program.guards.hold():
            self._build_alone()
        self._wiring.program.run()

    def cuda_init(self) -> None:
        self.ocl_init()

    def cuda_run(self) -> None:
        self.ocl_run()

    def _build_alone(self) -> None:
        plan_launches(self).bind()

    def _with_driver(self, run: Callable[[], None]) -> Callable[[], None]:
        # Left to the device alone, neighbouring units' launches can be replayed as one.
        inherited = getattr(run, "__func__", None) in (KernelUnit.ocl_run, KernelUnit.cuda_run)
        return run if inherited else super()._with_driver(run)

    def _only_launches(self) -> bool:
        return not overrides(self, KernelUnit, "ocl_init", "ocl_run")


def overrides(unit: Unit, base: type[Unit], *methods: str) -> bool:
    """Whether its class, or the unit itself, has replaced any of these methods of a base class."""
    return any(getattr(getattr(unit, name), "__func__", None) is not getattr(base, name) for name in methods)


class _GuardedProgram(Program):
    def __init__(self, device: KernelDevice, unit: KernelUnit) -> None:
        self.guards = Guards()

        def launches(target: Target) -> list[Launch]:
            with self.guards.recording():
                return [*unit.launches(target)]

        super().__init__(device, launches)


def plan_launches(unit: KernelUnit) -> Program:
    assert isinstance(unit.device, KernelDevice)
    program = wiring(unit).program = _GuardedProgram(unit.device, unit)
    return program


def programs_of(unit: Unit) -> list[Program]:
    """What the unit launches when it fires."""
    program = wiring(unit).program
    return [] if program is None else [program] if isinstance(program, Program) else program.programs


def launches_of(units: Iterable[Unit]) -> list[Launch]:
    return [launch for unit in units for program in programs_of(unit) for launch in program.launches]
