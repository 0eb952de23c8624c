"""What layers and losses share: a batch as input, its gradient, and being called outside a workflow."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from veles_lite.array import Array, Values, as_numbers
from veles_lite.devices.device import Device
from veles_lite.devices.selection import as_device
from veles_lite.errors import BadFormatError, GraphError
from veles_lite.kernels.kernel_unit import KernelUnit
from veles_lite.units.tensor import Tensor, input_text


class BatchUnit(KernelUnit):
    input: Array
    live: Array
    dtype: np.dtype[Any]
    """What it computes in: float32, or on numpy float64 if the input is."""

    def __init__(self, *, name: str | None = None, force_numpy: bool = False) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        self.demand("input")
        self._own_input_gradient = Array()
        self._devices: dict[str, Device] = {}
        self._lone_arrays: dict[str, Array] = {}
        self._lone_setup: object = None

    @property
    def input_gradient(self) -> Array | None:
        """Where the input's gradient goes, or None if nothing needs it."""
        if isinstance(self.input, Tensor) and self.input.gradient.allocated:
            return self.input.gradient
        return self._own_input_gradient if self._own_input_gradient.allocated else None

    @property
    def runs_plainly(self) -> bool:
        """Whether it launches its kernels whenever it is signalled, and does nothing else with its arrays."""
        replaced = "run" in vars(self) or any(
            not getattr(type(self), method).__module__.startswith("veles_lite.")
            for method in ("run", "ocl_init", "ocl_run", "cuda_init", "cuda_run")
        )
        return self.device.backend != "numpy" and not self._gated() and not replaced

    def claim_gradient(self, array: Array) -> None:
        """Refuse to overwrite a gradient that another unit of the workflow writes."""
        if self.workflow is not None and isinstance(array, Tensor) and array.gradient.allocated:
            other = array.gradient_writer
            if other is not None and other is not self and other.workflow is self.workflow:
                shared = input_text(array) if array is self.input else "shared weights"
                raise GraphError(
                    f"{other} and {self} both write the gradient of their {shared}. "
                    "An array can feed only one backward pass."
                )
            array.gradient_writer = self

    def values(self, array: Array) -> Values:
        """An array's values, in the type that the unit computes in."""
        return array.read().astype(self.dtype, copy=False)

    def array(self, name: str) -> Array:
        """A demanded attribute as an Array with a shape. Plain numpy values are wrapped."""
        value = getattr(self, name)
        if isinstance(value, np.ndarray):
            setattr(self, name, value := Array(value))
        if not isinstance(value, Array):
            raise BadFormatError(f"{name!r} must be an Array, not {value!r}.")
        if not value.allocated:
            raise BadFormatError(f"{name!r} has no shape yet. The unit that makes it must be initialized first.")
        return value

    def prepare(self) -> None:
        batch = self.array("input")
        if batch.dtype.kind != "f":
            raise BadFormatError(f"it computes on floats, but its {input_text(batch)} holds {batch.dtype.name}.")
        if not batch.shape or not batch.size:
            raise BadFormatError(f"its {input_text(batch)} holds no samples.")
        self._own_input_gradient = Array()
        wide = self.device.backend == "numpy" and batch.dtype == np.float64
        self.dtype = np.dtype(np.float64 if wide else np.float32)

    def _run_alone(self, device: Device | str | None, **inputs: ArrayLike) -> None:
        """Fire once on numpy values, initializing again only if a shape or the device has changed."""
        if device is None:
            device = getattr(self, "device", "auto")
        if isinstance(device, str):
            if device not in self._devices:
                self._devices[device] = as_device(device)
            device = self._devices[device]
        for name, given in inputs.items():
            values = as_numbers(given, f"The {name}")
            whole = name != "input" and values.dtype.kind != "f"
            wide = np.float64 in (values.dtype, device.dtype)
            array = self._lone_arrays.setdefault(name, Array())
            array.allocate(values.shape, np.int32 if whole else np.float64 if wide else np.float32)
            array.write(values)
            setattr(self, name, array)
        self._check_demands()
        arrays = [self.array(name) for name in self._demands if isinstance(getattr(self, name), Array | np.ndarray)]
        setup = (device, [(array, array._layout) for array in arrays])
        if setup != self._lone_setup or self._backend_run is None:
            self._lone_setup = None
            self.initialize(device)
            self._lone_setup = setup
        self.run()
