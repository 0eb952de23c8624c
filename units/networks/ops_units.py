"""An `OpsUnit` that only maps one array to another, recorded as a layer, so that a model can pass through it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from veles_lite import ops
from veles_lite.array import Array
from veles_lite.errors import BadFormatError
from veles_lite.flow.ops_unit import OpsUnit, forward_inputs
from veles_lite.flow.unit import Unit
from veles_lite.ops import Value
from veles_lite.units.layers.holdings import share_state, state_array
from veles_lite.units.layers.layer import Layer


class OpsLayer(Layer):
    """It takes the first axis for the batch, as the layers around it do."""

    def __init__(self, unit: OpsUnit, units: Sequence[Unit]) -> None:
        """An array that another of the `units` holds too may be a second input, so it is state only if declared."""
        super().__init__(name=unit.name)
        (self.input_name,) = _inputs_of(unit)
        self.function, self.input = unit.forward, getattr(unit, self.input_name)
        self.declared = {name: getattr(unit, name) for name in forward_inputs(unit) if name in unit.STATE}
        flowing = {id(self.input), id(unit.output)}
        flowing |= {id(item) for other in units if other is not unit for item in vars(other).values()}
        for name, item in vars(unit).items():
            if isinstance(item, Array) and item.allocated and (name in unit.STATE or id(item) not in flowing):
                state_array(self, f"unit.{name}", trainable=False)
                share_state(self, f"unit.{name}", item)

    def forward(self, x: Value) -> Any:
        # By an operation, since a recording holds no bare load.
        state = {name: ops.reshape(own, own.shape) for name, own in self.declared.items()}
        try:
            y = self.function(**{self.input_name: x}, **state)
        except Exception as error:  # it was written for one shape, and may refuse another in any way
            raise BadFormatError(f"it can't be recorded: {error}") from None
        if isinstance(y, Mapping) and [*y] != ["output"]:
            raise BadFormatError("it writes more than its output.")
        return y["output"] if isinstance(y, Mapping) else y


def maps_one_array(unit: Unit) -> bool:
    """Whether each firing gives `forward` of one input and nothing else. A layer couldn't repeat its random draws."""
    if not isinstance(unit, OpsUnit) or not unit.is_fusible() or unit.has_own_shapes() or "draws" in unit.state():
        return False
    arrays = [getattr(unit, name) for name in _inputs_of(unit)]
    return len(arrays) == 1 and arrays[0] is not unit.output and all(map(_is_a_batch, (*arrays, unit.output)))


def _inputs_of(unit: OpsUnit) -> list[str]:
    return [name for name in forward_inputs(unit) if name not in unit.STATE]


def _is_a_batch(array: Array) -> bool:
    return array.allocated and bool(array.shape)
