"""Firing one unit, forward and backward, and collecting its public arrays."""

from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

import numpy as np

from veles_lite.array import Array
from veles_lite.data.parts import as_parts, each_part, from_parts
from veles_lite.errors import BadFormatError, DeviceError, MismatchError, blame
from veles_lite.flow.links import attributes
from veles_lite.flow.unit import Unit
from veles_lite.sanitizer.device import SanitizingDevice
from veles_lite.testing.inputs import feed
from veles_lite.testing.own_backends import calling_the_driver, watched
from veles_lite.testing.subject import Label, Run, Subject
from veles_lite.units.batches.tensor import parts_of


@runtime_checkable
class Scoring(Protocol):
    input: Array
    target: Array

    def take_score(self) -> Any: ...

    def backward(self) -> Any: ...


@runtime_checkable
class Differentiable(Protocol):
    input: Array
    output: Array

    def backward(self, dy: Any) -> Any: ...

    def parameters(self) -> list[Any]: ...


class OneUnit(Subject):
    def __init__(self, make: Callable[[], Unit], firings: int, seed: int) -> None:
        self._make, self._firings, self._seed = make, firings, seed

    def observe(self, run: Run) -> None:
        unit, rng = feed(self._make(), run.device, run.inputs), np.random.default_rng([self._seed, 1])
        unit.initialize(run.device)
        self.name = str(unit)
        for firing in range(self._firings):
            gradients = {}
            with blame(f"{unit} on {unit.device.backend}"):
                fire(unit, unit.run)
                if isinstance(unit, Differentiable):
                    dy = each_part(lambda part: part.astype(np.float32), random_gradient(unit.output, rng))
                    gradients = as_parts(unit.backward(dy))
                elif isinstance(unit, Scoring):
                    gradients = as_parts(unit.backward())
            results = {name: array.peek() for name, array in public_arrays(unit).items()}
            results |= {f"the {key or 'input'}'s gradient": np.asarray(part) for key, part in gradients.items()}
            if results.keys() <= run.inputs.keys() and not _changes(unit, run):
                raise BadFormatError(f"{unit} has no public Array besides its inputs, so there is nothing to compare.")
            run.results |= {Label(self.name, firing, name): values for name, values in results.items()}


def _changes(unit: Unit, run: Run) -> bool:
    """Whether it works in place."""
    return any(not np.array_equal(getattr(unit, name).peek(), given) for name, given in run.inputs.items())


def fire(unit: Unit, action: Callable[[], None]) -> None:
    """Backends that call the driver make no launch that could be checked, so the buffers' own bands must tell."""
    if not (by_hand := calling_the_driver(unit)):
        action()
        return
    with watched(unit):
        action()
        try:
            unit.device.synchronize()
        except DeviceError as error:
            raise MismatchError(f"its backend failed: {error}") from None
    for member in by_hand:
        if isinstance(member.device, SanitizingDevice):
            member.device.check_buffers(public_arrays(member))


def public_arrays(unit: Unit) -> dict[str, Array]:
    """By name, with their gradients, their parts, and those in lists and dicts."""
    found: dict[str, object] = {}
    for name, value in (attributes(unit) | unit.state()).items():
        if not name.startswith("_"):
            for label, item in _items(name, value).items():
                found |= {label: item, f"{label}.gradient": isinstance(item, Array) and getattr(item, "gradient", None)}
    return {label: item for label, item in found.items() if isinstance(item, Array) and item.allocated}


def _items(name: str, value: object) -> dict[str, object]:
    if isinstance(value, Array) and "" not in parts_of(value):
        value = parts_of(value)
    if isinstance(value, list | tuple):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        return {f"{name}[{key!r}]": item for key, item in value.items() if isinstance(item, Array)}
    return {name: value}


def random_gradient(output: Array, rng: np.random.Generator) -> Any:
    parts = parts_of(output).items()
    return from_parts(
        {key: rng.standard_normal(part.shape) for key, part in parts if part.dtype.kind == "f" or not key}
    )
