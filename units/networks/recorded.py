"""What stands in for a user's layer or loss that comes from a snapshot, without its class."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from veles_lite import ops
from veles_lite.array import Values
from veles_lite.data.parts import as_parts, first_part, keys_text
from veles_lite.errors import BadFormatError, shape_text
from veles_lite.flow.unit import Unit
from veles_lite.ops import Value
from veles_lite.ops.assembly import pad
from veles_lite.ops.elementwise import as_float
from veles_lite.ops.recording import watching
from veles_lite.ops.sequences import padded
from veles_lite.ops.sizes import is_one, time_axes, time_of
from veles_lite.ops.steps import Steps
from veles_lite.ops.symbolic import extents
from veles_lite.ops.views import with_shape
from veles_lite.units.layers.holdings import holdings_of
from veles_lite.units.layers.layer import Layer
from veles_lite.units.layers.tracer import current_tracer
from veles_lite.units.losses.loss import Loss
from veles_lite.units.losses.tallies import Terms
from veles_lite.units.networks.programs import layers_by_path
from veles_lite.units.networks.recordings import Tracing
from veles_lite.units.networks.replaying import replay

Entry = dict[str, Any]
"""A unit as a snapshot describes it."""

_SEVERAL = 3


class Stored(NamedTuple):
    entry: Entry
    constants: Sequence[Values]


class _Input(NamedTuple):
    sample: list[int]
    ragged: bool
    any_length: bool
    any_size: bool


class Holder(Layer):
    """The weights of a user's sub-layer, whose operations are part of its parent's program."""

    def forward(self, x: Value) -> Value:
        raise BadFormatError("its class isn't defined, so it runs only as a part of the layer that holds it.")


class RecordedLayer(Layer):
    def __init__(
        self, entry: Entry, constants: Sequence[Values], parts: dict[str, Layer], *, name: str | None = None
    ) -> None:
        super().__init__(name=name)
        # All are private, since any public name may be that of one of its weights.
        self._stored, self._parts_by_path = Stored(entry, constants), parts
        self._takes = _recorded_inputs(entry["recording"])
        holdings_of(self).inputs += [f"input{number + 1}" for number in range(1, len(self._takes))]
        self.demand(*holdings_of(self).inputs)

    def forward(self, *inputs: Value, **parts: Value) -> Any:
        recording, given = self._stored.entry["recording"], inputs or [parts]
        given = [*map(_padded_as_recorded, given, self._takes), *given[len(self._takes) :]]
        _require_as_recorded(self._takes, given)
        name = "training" if current_tracer().training else "evaluation"
        if recording[name] is None:
            raise BadFormatError(f"it can be trained only with its class. {_advice(self._stored.entry)}")
        return _replayed(self, name, given, layers_by_path(self))

    def __str__(self) -> str:
        return _label(self, self._stored.entry)


class RecordedLoss(Loss):
    def __init__(self, entry: Entry, constants: Sequence[Values], *, name: str | None = None) -> None:
        super().__init__(name=name)
        self._stored = Stored(entry, constants)
        self._takes = _recorded_inputs(entry["recording"])
        vars(self)["HAS_ACCURACY"] = bool(entry["recording"]["has_accuracy"])

    def check_input(self) -> None:
        """The recording says what fits."""

    def terms_of(self, output: Any, target: Any) -> Terms:
        _require_as_recorded(self._takes, [output, target])
        return Terms(**_replayed(self, "terms", [output, target], {}))

    def predict(self, output: Any, /) -> Any:
        return _replayed(self, "predict", [output], {})

    def predicts_the_output(self) -> bool:
        return bool(self._stored.entry["recording"]["predict"] == {"result": {"value": 0}, "steps": []})

    def __str__(self) -> str:
        return _label(self, self._stored.entry)


def stored_of(unit: RecordedLayer | RecordedLoss) -> Stored:
    """What the snapshot held of the unit."""
    return unit._stored  # noqa: SLF001


def _replayed(unit: RecordedLayer | RecordedLoss, name: str, inputs: Sequence[Any], layers: Mapping[str, Layer]) -> Any:
    recording = stored_of(unit).entry["recording"]
    program, meanings = recording[name], _NARROW_INTEGERS if recording.get("narrow_integers") else {}
    if "format" in recording or len(first_part(inputs[0])) > 1 or "squeeze" not in str(program):
        return replay(program, inputs, layers, stored_of(unit).constants, **meanings)
    axes = _squeezed_axes(unit, name, len(inputs), layers)
    meanings = meanings | {"squeeze": lambda x, axis=None: ops.squeeze(x, axes.pop(0))}
    return replay(program, inputs, layers, stored_of(unit).constants, **meanings)


def _in_int32(reduce: Callable[..., Value], x: Any, *arguments: Any, **options: Any) -> Value:
    y = reduce(x, *arguments, **options)
    return ops.astype(y, ops.int32) if y.dtype.kind in "iu" else y


_NARROW_INTEGERS: dict[str, Callable[..., Value]] = {
    "sum": partial(_in_int32, ops.sum),
    "prod": partial(_in_int32, ops.prod),
    "matmul": lambda x1, x2: ops.matmul(as_float(x1), as_float(x2)),
    "scatter_add": lambda x, *arguments, **options: ops.scatter_add(as_float(x), *arguments, **options),
}


def _squeezed_axes(unit: RecordedLayer | RecordedLoss, name: str, count: int, layers: Mapping[str, Layer]) -> list[Any]:
    """In a recording without a format, `squeeze` keeps a batch of one. A larger batch shows what each one drops."""
    recording, axes = stored_of(unit).entry["recording"], []

    def noting(x: Any, axis: Any = None) -> Value:
        shape = x.shape if isinstance(x, Value) else np.shape(x)
        ones = [place for place, size in enumerate(shape) if is_one(size)]
        axes.append(ones if axis is None else axis)
        return ops.squeeze(x, axis)

    tracing = Tracing(recording["inputs"], _SEVERAL)
    try:
        with watching(None), tracing(training=name == "training") as inputs, current_tracer().inside(unit):
            replay(recording[name], inputs[:count], layers, stored_of(unit).constants, squeeze=noting)
    except (TypeError, ValueError, LookupError) as error:
        raise BadFormatError(f"its recorded inputs are damaged ({error!r}).") from None
    return axes


def _recorded_inputs(recording: Entry) -> list[dict[str, _Input]]:
    any_size = bool(recording.get("any_size"))
    return [
        {
            key: _Input([*map(int, sample)], bool(ragged), bool(ragged and recording["any_length"]), any_size)
            for key, (sample, _, ragged) in kinds.items()
        }
        for kinds in recording["inputs"]
    ]


def _padded_as_recorded(x: Any, kinds: dict[str, _Input], key: str = "") -> Any:
    """A program that takes the padding for data is right only with as much of it as it was made with."""
    if isinstance(x, dict):
        return {key: _padded_as_recorded(part, kinds, key) for key, part in x.items()}
    kind, steps = kinds.get(key), time_of(x.shape) if isinstance(x, Value) else None
    if kind is None or kind.any_length or not kind.ragged or steps is None or steps.lengths is None:
        return x
    if (room := kind.sample[0]) == steps.extent:
        return x
    steps.refuse(steps.table > room, f"is longer than the {room} that it takes without its class. Import that first.")
    plain = padded(x)[0][:, :room]
    plain = pad(plain, [(0, room - plain.shape[1] if axis == 1 else 0) for axis in range(x.ndim)])
    return with_shape(plain, (x.shape[0], Steps(room, steps.lengths, np.minimum(steps.table, room)), *x.shape[2:]))


def _require_as_recorded(takes: Sequence[dict[str, _Input]], inputs: Sequence[object]) -> None:
    """Its code may have done anything with the sizes, so a program is right only for those that it was made with."""
    if len(takes) != len(inputs):
        raise BadFormatError(f"it takes {len(takes)} inputs, not {len(inputs)}.")
    for kinds, given in zip(takes, map(as_parts, inputs), strict=True):
        if kinds.keys() != given.keys():
            raise BadFormatError(f"it takes {keys_text(kinds)}, not {keys_text(given)}.")
        for key, (sample, ragged, any_length, any_size) in kinds.items():
            shape, free = given[key].shape[1:], len(sample) - 1 if any_size else int(any_length)
            if [*extents(shape[free:])] != sample[free:] or (not ragged and time_axes(shape)):
                raise BadFormatError(
                    f"without its class it takes only samples of {shape_text(sample)}, not {shape_text(shape)}"
                    f"{'' if ragged else ' or sequences of unequal length'}. Import the file that defines it first."
                )


def _advice(entry: Entry) -> str:
    return f"Import the file that defines {entry['type']} before loading the snapshot."


def _label(unit: Unit, entry: Entry) -> str:
    return f"{unit.path} ({entry['type']})"
