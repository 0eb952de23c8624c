"""What layers and losses share: a batch as input, and its gradient."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from veles_lite.array import Array
from veles_lite.errors import BadFormatError
from veles_lite.flow.gates import Bool
from veles_lite.flow.traced import TracedUnit
from veles_lite.units.batches.calls import Calls
from veles_lite.units.batches.tensor import Live, array_text, gradient_of


class BatchUnit(TracedUnit):
    input: Array
    live: Live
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

    def prepare(self) -> None:
        batch = self._array("input")
        if not batch.shape or not batch.size:
            raise BadFormatError(f"its {array_text(batch)} holds no samples.")
        self._own_input_gradient = Array()
        given = (batch if batch.dtype.kind == "f" else self.device).dtype
        self.dtype = np.dtype(np.float64 if self.device.backend == "numpy" and given == np.float64 else np.float32)

    def training_flag(self) -> Bool:
        return self.live.training

    def host_dtype(self) -> DTypeLike:
        return self.dtype

    def _require_floats(self) -> None:
        if self.input.dtype.kind != "f":
            raise BadFormatError(
                f"it computes on floats, but its {array_text(self.input)} holds {self.input.dtype.name}."
            )

    def _array(self, name: str) -> Array:
        """A demanded attribute as an Array with a shape. Plain numpy values are wrapped."""
        value = getattr(self, name, None)  # a loaded model's links have met no workflow's checks
        if isinstance(value, np.ndarray):
            setattr(self, name, value := Array(value))
        if not isinstance(value, Array):
            raise BadFormatError(f"{name!r} must be an Array, not {value!r}.")
        if not value.allocated:
            raise BadFormatError(f"{name!r} has no shape yet. The unit that makes it must be initialized first.")
        return value
