"""What layers and losses share: a batch as input, its gradient, and being called outside a workflow."""

from typing import Any, ClassVar

import numpy as np

from veles_lite.array import Array, Values
from veles_lite.errors import BadFormatError
from veles_lite.flow.kernel_unit import KernelUnit
from veles_lite.units.batches.calls import Calls
from veles_lite.units.batches.tensor import gradient_of, input_text


class BatchUnit(KernelUnit):
    TAKES_INTEGERS: ClassVar[bool] = False

    input: Array
    live: Array
    dtype: np.dtype[Any]
    """What it computes in: float32, or on numpy float64 if the input is."""

    def __init__(self, *, name: str | None = None, force_numpy: bool = False) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        self.demand("input")
        self._own_input_gradient = Array()
        self._calls = Calls(self)

    @property
    def input_gradient(self) -> Array | None:
        """Where the input's gradient goes, or None if nothing needs it."""
        return gradient_of(self.input) or (self._own_input_gradient if self._own_input_gradient.allocated else None)

    @property
    def _runs_plainly(self) -> bool:
        """Whether it launches its kernels whenever it is signalled, and does nothing else with its arrays."""
        replaced = "run" in vars(self) or any(
            not getattr(type(self), method).__module__.startswith("veles_lite.")
            for method in ("run", "ocl_init", "ocl_run", "cuda_init", "cuda_run")
        )
        return self.device.backend != "numpy" and not self._gated() and not replaced

    def _values(self, array: Array) -> Values:
        """An array's values, in the type that the unit computes in."""
        return array.read().astype(self.dtype, copy=False)

    def _array(self, name: str) -> Array:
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
        batch = self._array("input")
        if batch.dtype.kind != "f" and not self.TAKES_INTEGERS:
            raise BadFormatError(f"it computes on floats, but its {input_text(batch)} holds {batch.dtype.name}.")
        if not batch.shape or not batch.size:
            raise BadFormatError(f"its {input_text(batch)} holds no samples.")
        self._own_input_gradient = Array()
        wide = (
            self.device.backend == "numpy" and (batch if batch.dtype.kind == "f" else self.device).dtype == np.float64
        )
        self.dtype = np.dtype(np.float64 if wide else np.float32)
