"""What stands in for a user's layer or loss that comes from a snapshot, without its class."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from veles_lite.array import Values
from veles_lite.errors import BadFormatError, shape_text
from veles_lite.flow.unit import Unit
from veles_lite.ops import Value
from veles_lite.ops.sizes import Steps
from veles_lite.units.batches.parts import as_parts, keys_text
from veles_lite.units.layers.layer import Layer
from veles_lite.units.layers.stateful import Stateful
from veles_lite.units.losses.loss import Loss
from veles_lite.units.losses.tallies import Terms
from veles_lite.units.networks.programs import replay

Entry = dict[str, Any]
"""A unit as a snapshot describes it."""


class _Input(NamedTuple):
    sample: list[int]
    ragged: bool
    any_length: bool


class Holder(Layer):
    """The weights of a user's sub-layer, whose operations are part of its parent's program."""

    def forward(self, x: Value) -> Value:
        raise BadFormatError("its class isn't defined, so it runs only as a part of the layer that holds it.")


class RecordedLayer(Layer):
    def __init__(
        self, entry: Entry, constants: Sequence[Values], parts: dict[str, Layer], *, name: str | None = None
    ) -> None:
        super().__init__(name=name)
        self.entry, self.constants, self.parts = entry, constants, parts
        self._takes = _recorded_inputs(entry["recording"])
        self.input_names += [f"input{number + 1}" for number in range(1, len(entry["recording"]["inputs"]))]
        self.demand(*self.input_names)

    def sub_layers(self) -> dict[str, Stateful]:
        for path, part in self.parts.items():
            part.part_of = self, path
        return dict(self.parts)

    def forward(self, *inputs: Value, **parts: Value) -> Any:
        recording, given = self.entry["recording"], inputs or [parts]
        _require_as_recorded(self._takes, given)
        if (program := recording["training" if self.training else "evaluation"]) is None:
            raise BadFormatError(f"it can be trained only with its class. {_advice(self.entry)}")
        return replay(program, given, {"": self, **self.parts}, self.constants)

    def __str__(self) -> str:
        return _label(self, self.entry)


class RecordedLoss(Loss):
    def __init__(self, entry: Entry, constants: Sequence[Values], *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.entry, self.constants = entry, constants
        self._takes = _recorded_inputs(entry["recording"])
        vars(self)["HAS_ACCURACY"] = bool(entry["recording"]["has_accuracy"])

    def check_input(self) -> None:
        """The recording says what fits."""

    def terms_of(self, output: Any, target: Any) -> Terms:
        _require_as_recorded(self._takes, [output, target])
        return Terms(**replay(self.entry["recording"]["terms"], [output, target], {}, self.constants))

    def predict(self, output: Any, /) -> Any:
        return replay(self.entry["recording"]["predict"], [output], {}, self.constants)

    def predicts_the_output(self) -> bool:
        return bool(self.entry["recording"]["predict"] == {"result": {"value": 0}, "steps": []})

    def __str__(self) -> str:
        return _label(self, self.entry)


def _recorded_inputs(recording: Entry) -> list[dict[str, _Input]]:
    return [
        {
            key: _Input([*map(int, sample)], bool(ragged), bool(ragged and recording["any_length"]))
            for key, (sample, _, ragged) in kinds.items()
        }
        for kinds in recording["inputs"]
    ]


def _require_as_recorded(takes: Sequence[dict[str, _Input]], inputs: Sequence[object]) -> None:
    """Its code may have done anything with the sizes, so a program is right only for those that it was made with."""
    if len(takes) != len(inputs):
        raise BadFormatError(f"it takes {len(takes)} inputs, not {len(inputs)}.")
    for kinds, given in zip(takes, map(as_parts, inputs), strict=True):
        if kinds.keys() != given.keys():
            raise BadFormatError(f"it takes {keys_text(kinds)}, not {keys_text(given)}.")
        for key, (sample, ragged, any_length) in kinds.items():
            shape, free = given[key].shape[1:], int(any_length)
            if [*shape[free:]] != sample[free:] or (not ragged and any(isinstance(size, Steps) for size in shape)):
                raise BadFormatError(
                    f"without its class it takes only samples of {shape_text(sample)}, not {shape_text(shape)}"
                    f"{'' if ragged else ' or sequences of unequal length'}. Import the file that defines it first."
                )


def _advice(entry: Entry) -> str:
    return f"Import the file that defines {entry['type']} before loading the snapshot."


def _label(unit: Unit, entry: Entry) -> str:
    return f"{unit.path} ({entry['type']})"
