"""Firing a unit on numpy values, outside a workflow."""

from typing import Any

import numpy as np

from veles_lite.array import Array, as_numbers
from veles_lite.data.parts import as_parts, from_parts, keys_text
from veles_lite.devices.device import Device
from veles_lite.errors import BadFormatError, shape_text
from veles_lite.flow.checks import check_demands
from veles_lite.flow.gates import Bool
from veles_lite.flow.precision import precision_of
from veles_lite.flow.unit import Unit
from veles_lite.locks import Lock
from veles_lite.selection import shared_device
from veles_lite.units.batches.feed import Batch, Feed, call_type, input_specs
from veles_lite.units.batches.tensor import Live, Tensor, gradient_of, parts_of, require_samples


class Calls:
    """Feeds one unit, and initializes it again only for another device, or for inputs of another type."""

    def __init__(self, unit: Unit) -> None:
        self._unit = unit
        self.lock = Lock()
        """A caller holds it until it has read its results."""
        self._feeds: dict[str, Feed] = {}
        self._live = Live(training=Bool())
        self._setup: object = None
        self._initialized_on: Device | None = None

    def fire(self, device: Device | str | None, training: bool, **inputs: Batch) -> None:
        unit = self._unit
        opened = shared_device(device or getattr(unit, "device", None) or "auto")
        feeds = {name: self._feeds.setdefault(name, Feed(self._live)) for name in inputs}
        for name, given in inputs.items():
            values = {key: as_numbers(part, f"The {key or name}") for key, part in as_parts(given).items()}
            kinds = input_specs(given, values, call_type(values, opened, precision_of(unit)), floats=name == "input")
            feeds[name].arrange(kinds)
            feeds[name].write(given)
            setattr(unit, name, feeds[name].batch)
        batch = feeds["input"].batch
        require_samples(batch)
        self._live.set(batch.shape[0], bool(training))
        check_demands(unit)
        types = {name: {key: kind[1:] for key, kind in feed.kinds.items()} for name, feed in feeds.items()}
        if (opened, types) != self._setup or getattr(unit, "device", None) is not self._initialized_on:
            self._setup = None
            unit.initialize(opened)
            self._setup, self._initialized_on = (opened, types), unit.device
        unit.run()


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
    return from_parts({key: array.copy_out() for key, array in arrays.items() if array is not None})
