"""The layers in which branches meet. Concat, Merge and Residual put them at the end of theirs."""

import functools
from collections.abc import Sequence
from typing import Literal

from veles_lite import limits, ops, settings
from veles_lite.errors import BadFormatError, blame
from veles_lite.ops import Value
from veles_lite.ops.graph import input_text
from veles_lite.units.layers.holdings import holdings_of
from veles_lite.units.layers.layer import Layer


class Join(Layer):
    """Takes `input`, `input2` and so on, up to `count`."""

    def __init__(self, count: int = 2, *, name: str | None = None, force_numpy: bool = False) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        with blame(self):
            limits.require_inputs(count := settings.integer("count", count, 2))
        others = [f"input{number + 1}" for number in range(1, count)]
        holdings_of(self).inputs += others
        self.demand(*others)


class ConcatJoin(Join):
    """Its inputs side by side, along the last axis."""

    MAPPING = ("concat_join",)
    NAME = "concat"

    def forward(self, *inputs: Value) -> Value:
        _require_alike(inputs, slice(-1), "Only the last axis may differ.")
        if inputs[0].ndim < 2:
            raise BadFormatError(f"it needs (batch, features), not a {input_text(inputs[0])}.")
        return ops.concatenate(inputs, axis=-1)


class MergeJoin(Join):
    """The sum or the product of its inputs."""

    MAPPING = ("merge_join",)
    NAME = "merge"

    def __init__(
        self,
        count: int = 2,
        mode: Literal["sum", "product"] = "sum",
        *,
        name: str | None = None,
        force_numpy: bool = False,
    ) -> None:
        super().__init__(count, name=name, force_numpy=force_numpy)
        with blame(self):
            self.mode = settings.choice("mode", mode, ("sum", "product"))

    def forward(self, *inputs: Value) -> Value:
        _require_alike(
            inputs, slice(None), "Branches must end in the same shape; a Residual takes a shortcut= for that."
        )
        return functools.reduce(ops.add if self.mode == "sum" else ops.multiply, inputs)


def _require_alike(inputs: Sequence[Value], compared: slice, advice: str) -> None:
    for other in inputs[1:]:
        if other.padded_shape[compared] != inputs[0].padded_shape[compared]:
            raise BadFormatError(f"its {input_text(inputs[0])} doesn't fit its {input_text(other)}. {advice}")
