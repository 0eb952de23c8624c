"""The inputs of a check: drawing them, and giving them to a unit."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from veles_lite.array import Array, Values, as_numbers
from veles_lite.data.parts import as_parts, first_part
from veles_lite.devices.device import Device
from veles_lite.flow.unit import Unit
from veles_lite.sequences import Sequences, padded_sequences
from veles_lite.trees import leaves_of, map_leaves
from veles_lite.units.batches.feed import Feed, InputSpec
from veles_lite.units.batches.tensor import Live, Tensor
from veles_lite.units.optimizers.optimizer import Optimizer

Input: TypeAlias = "tuple[int, ...] | Values | Sequences | float | Mapping[str, Input]"
"""Values, the shape of random float32 ones, or a dict of those."""
Inputs = Mapping[str, Any]


def draw(inputs: Mapping[str, Input], rng: np.random.Generator) -> dict[str, Any]:
    """Arrays keep their types. Lists, which have none, become float32 or int32."""

    def drawn(name: str, given: Any) -> Any:
        if isinstance(given, Mapping):
            return {key: drawn(name, part) for key, part in given.items()}
        if isinstance(given, tuple):
            return rng.standard_normal(given).astype(np.float32)
        if isinstance(given, list):
            return _weakly_typed(name, given)
        if hasattr(given, "__array__") and not isinstance(given, Sequences | np.generic):
            return as_numbers(given, f"The input {name!r}", complex_too=True)
        return given

    return {name: drawn(name, given) for name, given in inputs.items()}


def _weakly_typed(name: str, given: Any) -> Values:
    values = as_numbers(given, f"The input {name!r}", complex_too=True)
    return values.astype({"f": np.float32, "i": np.int32, "c": np.complex64}.get(values.dtype.kind, values.dtype))


def map_arrays(function: Callable[[Values], Values], inputs: Any) -> Any:
    def mapped(leaf: Any) -> Any:
        if isinstance(leaf, Sequences):
            return padded_sequences(function(leaf.padded), leaf.lengths)
        return function(leaf) if isinstance(leaf, np.ndarray) else leaf

    return map_leaves(mapped, inputs)


def arrays_of(inputs: Inputs) -> list[Values]:
    leaves = (leaf.padded if isinstance(leaf, Sequences) else leaf for leaf in leaves_of(inputs))
    return [leaf for leaf in leaves if isinstance(leaf, np.ndarray)]


def in_precision_of(device: Device, inputs: Any) -> Any:
    """A device that computes in float64 gets the same numbers as doubles."""

    def widened(values: Values) -> Values:
        return values.astype(np.result_type(values, np.float64)) if values.dtype.kind in "fc" else values

    return map_arrays(widened, inputs) if device.dtype == np.float64 else inputs


def feed(unit: Unit, device: Device, inputs: Inputs) -> Unit:
    """Make each input an Array attribute of the unit."""
    for name, given in inputs.items():
        if isinstance(given, dict | Sequences):
            given = in_precision_of(device, given)
            batches = Feed(Live(len(first_part(given))))
            parts = as_parts(given).items()
            batches.arrange({key: InputSpec(part.shape, part.dtype, type(part) is Sequences) for key, part in parts})
            batches.write(given)
            setattr(unit, name, batches.batch)
        else:
            values = np.asarray(given) if hasattr(given, "dtype") else _weakly_typed(name, given)
            setattr(unit, name, Array(in_precision_of(device, values)))
    if isinstance(unit, Optimizer):  # its parameters are its inputs
        for tensor in filter(lambda item: isinstance(item, Tensor), leaves_of(unit.parameters)):
            for array in (array for array in (tensor, tensor.gradient) if array.allocated):
                values = array.peek()
                array.allocate(values.shape, device.dtype)
                array.write(values)
    return unit


def ready(make: Callable[[], Unit], device: Device, inputs: Inputs) -> Unit:
    unit = feed(make(), device, inputs)
    unit.initialize(device)
    return unit
