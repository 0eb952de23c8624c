"""Recording users' layers and losses for a snapshot."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from veles_lite.array import Array, Values
from veles_lite.compiler.tracing import Trace
from veles_lite.devices.device import NumpyDevice
from veles_lite.errors import VelesError
from veles_lite.ops.graph import FLOAT, Scope, emit
from veles_lite.ops.leaves import Load, value_type
from veles_lite.ops.sizes import BatchSize, Lengths, Steps
from veles_lite.units.batches.parts import from_parts
from veles_lite.units.batches.tensor import Live, parts_of, steps_of
from veles_lite.units.layers.layer import Layer
from veles_lite.units.layers.tracer import Tracer
from veles_lite.units.losses.loss import Loss
from veles_lite.units.networks.programs import Program, UnrecordableError, record

SampleSpecs = Sequence[Mapping[str, Any]]
"""For each input, by key: the shape of a sample, its type, and whether it is a sequence of any length."""

# A program that is the same for both doesn't depend on the size of the batch.
BATCHES = 3, 7


@dataclass(frozen=True)
class Recording:
    facts: dict[str, Any]
    constants: list[Values]


def sample_specs(arrays: Sequence[Array]) -> SampleSpecs:
    def kind(part: Array) -> list[object]:
        return [[*part.shape[1:]], value_type(part.dtype).name, steps_of(part) is not None]

    return [{key: kind(part) for key, part in parts_of(array).items()} for array in arrays]


def record_layer(layer: Layer, kinds: SampleSpecs) -> Recording:
    def programs(trace: Tracing, constants: list[Values]) -> dict[str, Program | None]:
        layers = {"": layer, **layer.sub_layers()}
        with trace(False) as inputs:
            found: dict[str, Program | None] = {"evaluation": record(layer.apply, inputs, layers, constants)}
        try:
            with trace(True) as inputs:
                return found | {"training": record(layer.apply, inputs, layers, constants)}
        except UnrecordableError:
            return found | {"training": None}

    return _recording(programs, kinds)


def record_loss(loss: Loss, kinds: SampleSpecs) -> Recording:
    def programs(trace: Tracing, constants: list[Values]) -> dict[str, Any]:
        with trace(False) as inputs:
            terms = record(lambda *both: vars(loss.terms_of(*both)), inputs, {}, constants)
            predict = record(loss.predict, inputs[:1], {}, constants)
        return {"terms": terms, "predict": predict, "has_accuracy": loss.HAS_ACCURACY}

    return _recording(programs, kinds)


@dataclass(frozen=True)
class Tracing:
    kinds: SampleSpecs
    batch: int
    shorter: int = 0

    @property
    def steps(self) -> list[int]:
        """Of each input that is a sequence of any length."""
        return [sample[0] for parts in self.kinds for sample, _, ragged in parts.values() if ragged]

    @contextmanager
    def __call__(self, training: bool) -> Iterator[list[Any]]:
        trace, batch = Trace(), BatchSize(self.batch, Live(self.batch))
        sizes = {size: Steps(size - self.shorter, Lengths(self.batch)) for size in self.steps}

        def value(sample: list[int], dtype: str, ragged: bool, is_a_target: bool) -> object:
            timed = ragged or (is_a_target and sample[:1] and sample[0] in sizes)
            shape = (batch, *([sizes[sample[0]], *sample[1:]] if timed else sample))
            return emit(Load(Array()), (), shape, np.dtype(dtype))

        with trace.at(Scope(on_host=True)), Tracer(trace, NumpyDevice(), FLOAT, training, carry=False).active():
            yield [
                from_parts({key: value(*kind, is_a_target=place > 0) for key, kind in parts.items()})  # type: ignore[misc]
                for place, parts in enumerate(self.kinds)
            ]


def _recording(programs: Callable[[Tracing, list[Values]], dict[str, Any]], kinds: SampleSpecs) -> Recording:
    constants: list[Values] = []
    found = programs(usual := Tracing(kinds, BATCHES[0]), constants)

    def is_the_same(tracing: Tracing) -> bool:
        try:
            return programs(tracing, [*constants]) == found
        except VelesError:
            return False

    if not is_the_same(Tracing(kinds, BATCHES[1])):
        raise UnrecordableError("its operations depend on the size of the batch, or differ from call to call")
    any_length = min(usual.steps, default=0) > 1 and is_the_same(Tracing(kinds, BATCHES[0], shorter=1))
    return Recording({"inputs": kinds, "any_length": any_length, **found}, constants)
