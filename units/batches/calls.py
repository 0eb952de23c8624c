"""Firing a unit on numpy values, outside a workflow."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from veles_lite.array import Array, Shape, Values, as_numbers
from veles_lite.devices.device import Device
from veles_lite.errors import BadFormatError, shape_text
from veles_lite.flow.checks import check_demands
from veles_lite.flow.gates import Bool
from veles_lite.flow.unit import Unit, wiring
from veles_lite.locks import Lock
from veles_lite.ops.sizes import Lengths, Steps
from veles_lite.selection import as_device
from veles_lite.units.batches.sequences import Sequences
from veles_lite.units.batches.tensor import Live, Tensor


class Calls:
    """Feeds one unit, and initializes it again only when a shape, a setting or the device has changed."""

    def __init__(self, unit: Unit) -> None:
        self._unit = unit
        self.lock = Lock()
        """A caller holds it until it has read its results."""
        self._devices: dict[str, Device] = {}
        self._inputs: dict[str, Tensor] = {}
        self._live = Live(training=Bool())
        self._setup: object = None

    def fire(
        self, device: Device | str | None, training: bool, settings: Callable[[], object], **inputs: ArrayLike
    ) -> None:
        unit, opened = self._unit, self.open(device)
        for name, given in inputs.items():
            values = as_numbers(given, f"The {name}")
            whole = name != "input" and values.dtype.kind != "f"
            wide = np.float64 in (values.dtype, opened.dtype)
            tensor = self._inputs.setdefault(name, Tensor())
            tensor.allocate(values.shape, np.int32 if whole else np.float64 if wide else np.float32)
            tensor.write(values)
            setattr(unit, name, tensor)
        batch, given, demands = self._inputs["input"], inputs["input"], wiring(unit).demands
        batch.live = self._live
        self._live.set(batch.shape[0] if batch.shape else 0, bool(training))
        check_demands(unit)
        for name in demands:
            if isinstance(value := getattr(unit, name), np.ndarray):
                setattr(unit, name, Array(value))
        arrays = [value for name in demands if isinstance(value := getattr(unit, name), Array)]
        setup = (opened, isinstance(given, Sequences), [(array, array.generation) for array in arrays])
        if (setup, settings()) != self._setup:
            self._setup = None
            batch.steps = Steps(batch.shape[1], Lengths(batch.shape[0])) if isinstance(given, Sequences) else None
            unit.initialize(opened)
            self._setup = setup, settings()
        if isinstance(given, Sequences) and batch.steps is not None and batch.steps.lengths is not None:
            batch.steps.lengths.expect(given.lengths)
            batch.steps.lengths.write(given.lengths)
        unit.run()

    def open(self, device: Device | str | None) -> Device:
        """By default the unit's own, or at first "auto"."""
        chosen = getattr(self._unit, "device", "auto") if device is None else device
        if isinstance(chosen, str) and chosen not in self._devices:
            self._devices[chosen] = as_device(chosen)
        return self._devices[chosen] if isinstance(chosen, str) else chosen


def fitting_gradient(dy: ArrayLike, shape: Shape) -> Values:
    values = as_numbers(dy, "The output's gradient")
    if values.shape != shape:
        raise BadFormatError(f"a {shape_text(values.shape)} gradient doesn't fit its {shape_text(shape)} output.")
    return values
