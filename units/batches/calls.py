"""Firing a unit on numpy values, outside a workflow."""

from collections.abc import Callable
from typing import Any

import numpy as np

from veles_lite.array import Array, as_numbers
from veles_lite.devices.device import Device
from veles_lite.errors import BadFormatError, shape_text
from veles_lite.flow.checks import check_demands
from veles_lite.flow.gates import Bool
from veles_lite.flow.unit import Unit, wiring
from veles_lite.locks import Lock
from veles_lite.selection import as_device
from veles_lite.units.batches.feed import Batch, Feed, input_specs
from veles_lite.units.batches.parts import as_parts, from_parts, keys_text
from veles_lite.units.batches.tensor import Live, Tensor, gradient_of, parts_of


class Calls:
    """Feeds one unit, and initializes it again only when a shape, a setting or the device has changed."""

    def __init__(self, unit: Unit) -> None:
        self._unit = unit
        self.lock = Lock()
        """A caller holds it until it has read its results."""
        self._devices: dict[str, Device] = {}
        self._feeds: dict[str, Feed] = {}
        self._live = Live(training=Bool())
        self._setup: object = None

    def fire(
        self, device: Device | str | None, training: bool, settings: Callable[[], object], **inputs: Batch
    ) -> None:
        unit, opened = self._unit, self.open(device)
        feeds = {name: self._feeds.setdefault(name, Feed(self._live)) for name in inputs}
        for name, given in inputs.items():
            values = {key: as_numbers(part, f"The {key or name}") for key, part in as_parts(given).items()}
            wide = np.float64 in (*(part.dtype for part in values.values()), opened.dtype)
            kinds = input_specs(given, values, np.float64 if wide else np.float32, floats=name == "input")
            feeds[name].arrange(kinds)
            feeds[name].write(given)
            setattr(unit, name, feeds[name].batch)
        batch, demands = feeds["input"].batch, wiring(unit).demands
        self._live.set(batch.shape[0] if batch.shape else 0, bool(training))
        check_demands(unit)
        for name in demands:
            if isinstance(value := getattr(unit, name), np.ndarray):
                setattr(unit, name, Array(value))
        arrays = [value for name in demands if isinstance(value := getattr(unit, name), Array)]
        kinds_given = {name: feed.kinds for name, feed in feeds.items()}
        setup = opened, kinds_given, [(array, array.generation) for array in arrays]
        if (setup, settings()) != self._setup:
            self._setup = None
            for feed in feeds.values():
                feed.forget_refusals()
            unit.initialize(opened)
            self._setup = setup, settings()
        for feed in reversed(feeds.values()):  # the input's lengths are compared with the target's
            feed.check_lengths()
        unit.run()

    def open(self, device: Device | str | None) -> Device:
        """By default the unit's own, or at first "auto"."""
        chosen = getattr(self._unit, "device", "auto") if device is None else device
        if isinstance(chosen, str) and chosen not in self._devices:
            self._devices[chosen] = as_device(chosen)
        return self._devices[chosen] if isinstance(chosen, str) else chosen


def write_gradient(output: Tensor, dy: Batch) -> None:
    """Writes dy into the output's gradient. Keys that it lacks get zeros."""
    given, parts = as_parts(dy), output.parts or {"": output}
    if given.keys() - parts.keys():
        raise BadFormatError(f"its output is {keys_text(parts)}, but the gradient is {keys_text(given)}.")
    for key, part in parts.items():
        values = as_numbers(given[key], "The output's gradient") if key in given else np.zeros(part.shape)
        if values.shape != part.shape:
            raise BadFormatError(
                f"a {shape_text(values.shape)} gradient doesn't fit its {shape_text(part.shape)} output."
            )
        part.gradient.allocate(part.shape, output.dtype if output.dtype.kind == "f" else np.float32)
        part.gradient.write(values)


def read_batch(batch: Array, *, gradient: bool = False) -> Any:
    """A copy of its values, or of their gradient. Parts of integers have none."""
    arrays = {key: gradient_of(part) if gradient else part for key, part in parts_of(batch).items()}
    return from_parts({key: array.read().copy() for key, array in arrays.items() if array is not None})
