"""Firing a unit on numpy values, outside a workflow."""

import numpy as np
from numpy.typing import ArrayLike

from veles_lite.array import Array, Values, as_numbers
from veles_lite.devices.device import Device
from veles_lite.errors import BadFormatError, shape_text
from veles_lite.flow.unit import Unit
from veles_lite.locks import Lock
from veles_lite.selection import as_device
from veles_lite.units.batches.lengths import Lengths
from veles_lite.units.batches.sequences import Sequences
from veles_lite.units.batches.tensor import Tensor


class Calls:
    """Feeds one unit, and initializes it again only when a shape or the device has changed."""

    def __init__(self, unit: Unit) -> None:
        self._unit = unit
        self.lock = Lock()
        """A caller holds it until it has read its results."""
        self._devices: dict[str, Device] = {}
        self._inputs: dict[str, Tensor] = {}
        self._live = Array.zeros([3], np.int32)
        self._setup: object = None

    def fire(self, device: Device | str | None, training: bool, **inputs: ArrayLike) -> None:
        unit, opened = self._unit, self._open(device)
        for name, given in inputs.items():
            values = as_numbers(given, f"The {name}")
            whole = name != "input" and values.dtype.kind != "f"
            wide = np.float64 in (values.dtype, opened.dtype)
            tensor = self._inputs.setdefault(name, Tensor())
            tensor.allocate(values.shape, np.int32 if whole else np.float64 if wide else np.float32)
            tensor.write(values)
            setattr(unit, name, tensor)
        batch, given = self._inputs["input"], inputs["input"]
        batch.live = self._live
        self._live.write([batch.shape[0] if batch.shape else 0, bool(training), 0])
        unit._check_demands()
        for name in unit._demands:
            if isinstance(value := getattr(unit, name), np.ndarray):
                setattr(unit, name, Array(value))
        arrays = [value for name in unit._demands if isinstance(value := getattr(unit, name), Array)]
        setup = (opened, isinstance(given, Sequences), [(array, array._layout) for array in arrays])
        if setup != self._setup:
            self._setup, batch.lengths = None, Lengths(*batch.shape[:2]) if isinstance(given, Sequences) else None
            unit.initialize(opened)
            self._setup = setup
        if isinstance(given, Sequences) and batch.lengths is not None:
            batch.lengths.expect(given.lengths)
            batch.lengths.write(given.lengths)
        unit.run()

    def _open(self, device: Device | str | None) -> Device:
        chosen = getattr(self._unit, "device", "auto") if device is None else device
        if isinstance(chosen, str) and chosen not in self._devices:
            self._devices[chosen] = as_device(chosen)
        return self._devices[chosen] if isinstance(chosen, str) else chosen


def fitting_gradient(dy: ArrayLike, output: Array) -> Values:
    values = as_numbers(dy, "The output's gradient")
    if values.shape != output.shape:
        raise BadFormatError(
            f"a {shape_text(values.shape)} gradient doesn't fit its {shape_text(output.shape)} output."
        )
    return values
