"""Units whose cpu, OpenCL and CUDA backends all come from one description of their launches."""

from collections.abc import Callable, Iterable, Sequence

from zope.interface import implementer

from veles_lite.devices.device import KernelDevice, Target
from veles_lite.errors import DeviceError, blame
from veles_lite.flow.accelerated import AcceleratedUnit, ICUDAUnit, INumpyUnit, IOpenCLUnit
from veles_lite.flow.reuse import share_buffers
from veles_lite.flow.unit import Unit
from veles_lite.kernels.launch import Launch
from veles_lite.kernels.program import Program


@implementer(INumpyUnit, IOpenCLUnit, ICUDAUnit)
class KernelUnit(AcceleratedUnit):
    """Subclasses supply `prepare`, `numpy_run` and `launches`."""

    _program: Program | None = None
    """The compiled launches, once the unit is initialized on any device but numpy."""

    def launches(self, target: Target) -> Iterable[Launch]:
        """The kernels of one firing, in order. It is asked at initialization, not at each firing."""
        raise DeviceError("it has no kernels. Define launches(target), or make it with force_numpy=True.")

    def numpy_init(self) -> None:
        self._program = None

    def numpy_run(self) -> None:
        raise DeviceError("it has no numpy backend. Define numpy_run().")

    def ocl_init(self) -> None:
        self._program = None
        # A workflow compiles when it has seen all its units, since some may fuse.
        if not (self.workflow and self.workflow._initializing):
            self._plan_launches().bind()

    def ocl_run(self) -> None:
        assert self._program is not None
        self._program.run()

    def cuda_init(self) -> None:
        self.ocl_init()

    def cuda_run(self) -> None:
        self.ocl_run()

    def _with_driver(self, run: Callable[[], None]) -> Callable[[], None]:
        # Left to the device alone, neighbouring units' launches can be replayed as one.
        inherited = getattr(run, "__func__", None) in (KernelUnit.ocl_run, KernelUnit.cuda_run)
        return run if inherited else super()._with_driver(run)

    def _only_launches(self) -> bool:
        methods = [getattr(method, "__func__", None) for method in (self.ocl_init, self.ocl_run)]
        return methods == [KernelUnit.ocl_init, KernelUnit.ocl_run]

    def _plan_launches(self) -> Program:
        assert isinstance(self.device, KernelDevice)
        self._program = Program(self.device, self.launches)
        return self._program


def build_kernels(units: Sequence[Unit], reuse: bool) -> None:
    """Compile and bind the launches of a whole workflow, whose units are given in firing order."""
    programs: dict[Unit, Program] = {}
    for unit in units:
        if isinstance(unit, KernelUnit) and isinstance(unit.device, KernelDevice):
            with blame(unit):
                programs[unit] = unit._plan_launches()
    for device in {program.device for program in programs.values()}:
        device.precompile(source for own in programs.values() if own.device is device for source in own.sources)
    for unit, program in programs.items():
        with blame(unit):
            program.compile()
    if reuse and programs:
        share_buffers(programs)
    for unit, program in programs.items():
        with blame(unit):
            program.bind()
