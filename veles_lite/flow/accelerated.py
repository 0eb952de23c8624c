"""Units with a backend for each kind of device."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from zope.interface import Interface, Invalid
from zope.interface.verify import verifyObject

from veles_lite.array import Array
from veles_lite.devices.device import Device, NeedsOpenCLError, NumpyDevice
from veles_lite.errors import DeviceError, GraphError, blame
from veles_lite.flow.checks import check_demands
from veles_lite.flow.links import data_links
from veles_lite.flow.unit import Unit, is_being_initialized_by_a_workflow, wiring
from veles_lite.selection import as_device, with_fallback


class INumpyUnit(Interface):
    """A unit's backend on the host."""

    def numpy_init() -> None:
        """Get ready to compute on the host."""

    def numpy_run() -> None:
        """Compute on the host."""


class IOpenCLUnit(Interface):
    """A unit's OpenCL backend."""

    def ocl_init() -> None:
        """Compile and bind OpenCL kernels."""

    def ocl_run() -> None:
        """Launch them."""


class ICUDAUnit(Interface):
    """A unit's CUDA backend."""

    def cuda_init() -> None:
        """Compile and bind CUDA kernels."""

    def cuda_run() -> None:
        """Launch them."""


_BACKENDS = {
    "numpy": (INumpyUnit, "numpy"),
    "cpu": (IOpenCLUnit, "ocl"),  # it runs the same launches
    "opencl": (IOpenCLUnit, "ocl"),
    "cuda": (ICUDAUnit, "cuda"),
}


class AcceleratedUnit(Unit):
    """Subclasses declare their backends with `@implementer(INumpyUnit, ...)`, and `initialize` binds one.

    With `force_numpy=True` the unit computes on the host, whatever the device.
    """

    def __init__(self, *, name: str | None = None, force_numpy: bool = False) -> None:
        super().__init__(name=name)
        self.force_numpy = bool(force_numpy)
        self._backend_run: Callable[[], None] | None = None
        self._inputs: list[tuple[str, Array]] = []

    def prepare(self) -> None:
        """Check the inputs' shapes and allocate the outputs. It comes before the backend's own init."""

    def initialize(self, device: Device | str) -> None:
        if is_being_initialized_by_a_workflow(self):
            self._initialize_on(as_device(device))
        else:
            with_fallback(as_device(device), self._initialize_on)

    def run(self) -> None:
        self._follow_inputs()()

    def _initialize_on(self, device: Device) -> None:
        if self.force_numpy and device.backend != "numpy":
            device = NumpyDevice()
        super().initialize(device)
        self._backend_run, wiring(self).ready = None, False
        with blame(self):
            prefix = self._verify_backend()
            check_demands(self)
            self.prepare()
            self._watch_inputs()
            with device.active():
                getattr(self, f"{prefix}_init")()
        self._backend_run = self._with_driver(getattr(self, f"{prefix}_run"))
        wiring(self).ready = True

    def _state_names(self) -> Iterable[str]:
        return self.STATE

    def _watch_inputs(self) -> None:
        names = [*wiring(self).demands, *dict(data_links(self)), *self._state_names()]
        inputs = {name: getattr(self, name, None) for name in names}
        self._inputs = [(name, value) for name, value in inputs.items() if isinstance(value, Array)]

    def _rebind(self) -> None:
        """Take up arrays that were replaced. If their shapes and types are the same, the unit's state stays."""
        if not all(alike(getattr(self, name), old) for name, old in self._inputs):
            self.initialize(self.device)
            return
        self._watch_inputs()
        with self.device.active():
            if self.device.backend != "numpy":
                getattr(self, f"{self._verify_backend()}_init")()

    def _follow_inputs(self) -> Callable[[], None]:
        """The backend's run method, bound anew if an array that it demands, links or keeps was replaced."""
        for name, array in self._inputs:
            if getattr(self, name) is not array:
                if wiring(self).optimized:
                    raise GraphError(f"{name!r} is another array now. Initialize the workflow again.")
                self._rebind()
                break
        if self._backend_run is None:
            raise GraphError(f"{self}: call initialize(device) before run().")
        return self._backend_run

    def _with_driver(self, run: Callable[[], None]) -> Callable[[], None]:
        """A backend that is written by hand may call the driver itself."""

        def run_active() -> None:
            with self.device.active():
                run()

        return run_active

    def _only_launches(self) -> bool:
        """Whether its OpenCL backend is no more than a list of launches, which needs no driver."""
        return False

    def check_device(self, device: Device) -> None:
        if device.backend == "cpu" and not self.force_numpy and not self._only_launches():
            raise NeedsOpenCLError("its backends are written by hand.")

    def _verify_backend(self) -> str:
        self.check_device(self.device)
        interface, prefix = _BACKENDS[self.device.backend]
        advice = "" if prefix == "numpy" else " Or make it with force_numpy=True, to compute on the host."
        if not interface.providedBy(self):
            raise DeviceError(
                f"it has no {self.device.backend} backend. Declare @implementer({interface.__name__}), with "
                f"{prefix}_init and {prefix}_run.{advice}"
            )
        try:
            verifyObject(interface, self)
        except Invalid as error:
            raise DeviceError(f"its {self.device.backend} backend is incomplete. {error}") from None
        return prefix


def alike(new: object, old: Array) -> bool:
    """Whether it is an array of the same shape and type."""
    return (
        isinstance(new, Array) and new.allocated and old.allocated and (new.shape, new.dtype) == (old.shape, old.dtype)
    )
