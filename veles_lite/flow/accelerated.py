"""Units with a backend for each kind of device."""

from __future__ import annotations

from collections.abc import Callable

from zope.interface import Interface, Invalid
from zope.interface.verify import verifyObject

from veles_lite.array import Array
from veles_lite.devices.device import Device, NeedsOpenCLError, NumpyDevice
from veles_lite.errors import DeviceError, GraphError, blame
from veles_lite.flow.checks import check_demands
from veles_lite.flow.links import data_links
from veles_lite.flow.refitting import note_preparation, refit
from veles_lite.flow.unit import Unit, is_being_initialized_by_a_workflow, wiring
from veles_lite.selection import as_device, with_fallback
from veles_lite.transforms.results import plain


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

    def prepare(self) -> None:
        """Check the inputs' shapes and allocate the outputs. It comes before the backend's own init.

        Both come again when an input's shape changes.
        """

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
        wiring(self).backend_run, wiring(self).ready = None, False
        with blame(self):
            prefix = self._verify_backend()
            check_demands(self)
            for name, value in [*vars(self).items()]:
                if isinstance(value, Array):
                    vars(self)[name] = plain(value)
            self._prepare_with_backend()
            self._note_preparation()
        wiring(self).backend_run = self._with_driver(getattr(self, f"{prefix}_run"))
        wiring(self).ready = True

    def _note_preparation(self) -> None:
        note_preparation(self)

    def _prepare_with_backend(self) -> None:
        self.prepare()
        watch_inputs(self)
        with self.device.active():
            getattr(self, f"{_BACKENDS[self.device.backend][1]}_init")()

    def _follow_inputs(self) -> Callable[[], None]:
        """The backend's run method, bound anew if an array that it demands, links or keeps is another now."""
        for name, array, layout in self._wiring.inputs:
            if getattr(self, name) is not array or (array.layout is not layout and array.layout != layout):
                self._rebind()
                break
        if self._wiring.backend_run is None:
            raise GraphError(f"{self}: call initialize(device) before run().")
        return self._wiring.backend_run

    def _rebind(self) -> None:
        replaced = replaced_inputs(self)
        if not all(alike(getattr(self, name), old) for name, old in replaced.items()):
            self.initialize(self.device)
        elif reshaped_inputs(self):
            refit(self, self._prepare_with_backend)
        else:
            watch_inputs(self)
            with self.device.active():
                if self.device.backend != "numpy":
                    getattr(self, f"{self._verify_backend()}_init")()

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


def watch_inputs(unit: Unit) -> None:
    names = [
        *wiring(unit).demands,
        *dict(data_links(unit)),
        *(name for name in type(unit).state(unit) if "/" not in name),
    ]
    arrays = {name: array for name in names if isinstance(array := getattr(unit, name, None), Array)}
    wiring(unit).inputs = [(name, array, array.layout) for name, array in arrays.items()]


def replaced_inputs(unit: Unit) -> dict[str, Array]:
    """The old arrays, by name."""
    return {name: array for name, array, _ in wiring(unit).inputs if getattr(unit, name) is not array}


def reshaped_inputs(unit: Unit) -> bool:
    return any(array.layout != layout for _, array, layout in wiring(unit).inputs)
