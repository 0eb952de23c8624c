"""Units with a backend for each kind of device."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from functools import partial

from zope.interface import Interface, Invalid
from zope.interface.verify import verifyObject

from veles_lite.array import Array
from veles_lite.devices.device import Device, NeedsOpenCLError, NumpyDevice
from veles_lite.errors import DeviceError, GraphError, blame
from veles_lite.flow.checks import check_demands
from veles_lite.flow.links import data_links
from veles_lite.flow.refitting import Refit, note_preparation
from veles_lite.flow.shortcuts import FIRST_WAIT, LONGEST_WAIT, Shortcut, shortcut, stays
from veles_lite.flow.unit import Unit, engine_name, is_being_initialized_by_a_workflow, wiring
from veles_lite.selection import as_device, with_fallback
from veles_lite.transforms.conjunction import Check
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

        Both come again when an input's shape or type changes.
        """

    def initialize(self, device: Device | str) -> None:
        if is_being_initialized_by_a_workflow(self):
            self._initialize_on(as_device(device))
        else:
            with_fallback(as_device(device), self._initialize_on)

    def run(self) -> None:
        own = self._wiring
        if own.shortcut is not None:
            applies, fire = own.shortcut
            try:
                is_alike = applies()
            except AttributeError:
                is_alike = False
            if is_alike:
                fire()
                return
        self._follow_inputs()()
        own.slow_firings = count = own.slow_firings + 1
        if count >= FIRST_WAIT and (count.bit_count() == 1 or not count % LONGEST_WAIT):
            own.shortcut = self._shortcut()

    def _shortcut(self) -> Shortcut | None:
        """For firings that are like the one that has just ended."""
        assert self._wiring.backend_run is not None
        return shortcut(self._input_checks(), self._wiring.backend_run)

    def _input_checks(self, stand_ins: Mapping[Array | None, Array] = {}) -> list[Check]:
        checks = [stays(self._wiring, "backend_run")]
        for name, array, layout in self._wiring.inputs:
            checks.append(Check(partial(getattr, self, name), "is", array))
            checks.append(Check(partial(getattr, stand_ins.get(array, array), "layout"), "==", layout))
        return checks

    def _initialize_on(self, device: Device) -> None:
        if self.force_numpy and device.backend != "numpy":
            device = NumpyDevice()
        super().initialize(device)
        wiring(self).backend_run, wiring(self).programs, wiring(self).ready = None, None, False
        wiring(self).shortcut, wiring(self).slow_firings = None, 0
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
        self._bind_backend()

    def _bind_backend(self) -> None:
        with self.device.active():
            getattr(self, f"{_BACKENDS[self.device.backend][1]}_init")()

    def _follow_inputs(self) -> Callable[[], None]:
        """What runs the backend, which is bound anew if an array that it demands, links or keeps has changed."""
        own = self._wiring
        if own.backend_run is None:
            raise GraphError(f"{self}: call initialize(device) before run().")
        for name, array, layout in own.inputs:
            if getattr(self, name) is not array or (array.layout is not layout and array.layout != layout):
                return self._rebind_and_run
        return own.backend_run

    def _rebind_and_run(self) -> None:
        own = self._wiring
        assert own.backend_run is not None
        own.shortcut = None  # even if the old arrays come back, the unit is no longer prepared for them
        with blame(self):
            if not all(isinstance(getattr(self, name), Array) for name, _, _ in own.inputs):
                self.initialize(self.device)
            elif reshaped_inputs(self):
                refit = Refit(self, self._prepare_with_backend, results=self._overwritten_arrays())
                # A driver's buffer doesn't tell whether it is read or only written.
                if self.device.backend == "numpy" or self._only_launches():
                    with refit.watching_for_reads():
                        own.backend_run()
                    return
            else:
                own.inputs = [(name, getattr(self, name), layout) for name, _, layout in own.inputs]
                if self.device.backend != "numpy" and not self._only_launches():
                    self._bind_backend()
        own.backend_run()

    def _overwritten_arrays(self) -> Collection[Array]:
        """Those that a firing is known to write without reading them."""
        return ()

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


def watch_inputs(unit: Unit) -> None:
    names = [
        *wiring(unit).demands,
        *dict(data_links(unit)),
        engine_name(unit, "input"),
        *(name for name in type(unit).state(unit) if "/" not in name),
    ]
    arrays = {name: array for name in names if isinstance(array := getattr(unit, name, None), Array)}
    wiring(unit).inputs = [(name, array, array.layout) for name, array in arrays.items()]


def replaced_inputs(unit: Unit) -> dict[str, Array]:
    """The old arrays, by name."""
    return {name: array for name, array, _ in wiring(unit).inputs if getattr(unit, name) is not array}


def reshaped_inputs(unit: Unit) -> bool:
    """Whether any of them, or an array that has replaced it, has another shape or type than it was prepared for."""
    return any(getattr(getattr(unit, name), "layout", layout) != layout for name, _, layout in wiring(unit).inputs)
