"""Recording users' layers and losses for a snapshot, and comparing them with what a snapshot recorded."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from veles_lite.array import Array, Values
from veles_lite.compiler.constants import Constants
from veles_lite.compiler.options import Options
from veles_lite.data.parts import from_parts
from veles_lite.data.signature import Signature
from veles_lite.devices.device import NumpyDevice
from veles_lite.errors import VelesError
from veles_lite.ops.dtypes import traced_type, value_type
from veles_lite.ops.graph import FLOAT, DType, emit
from veles_lite.ops.leaves import Load
from veles_lite.ops.sizes import Samples
from veles_lite.ops.steps import Lengths, Steps
from veles_lite.transforms.batch_size import (
    FIRST_SIZE,
    SECOND_SIZE,
    BatchSizeError,
    fitted,
    holds_at,
    traced_at,
    traced_large,
)
from veles_lite.transforms.guards import Guards
from veles_lite.transforms.tracing import Trace
from veles_lite.units.batches.tensor import parts_of, steps_of
from veles_lite.units.layers.applying import apply_layer
from veles_lite.units.layers.holdings import input_arrays
from veles_lite.units.layers.layer import Layer
from veles_lite.units.layers.tracer import Tracer, current_tracer
from veles_lite.units.losses.loss import Loss
from veles_lite.units.networks.programs import (
    Program,
    UnrecordableError,
    layers_by_path,
    record,
    stored_form,
    takes_the_padding,
)
from veles_lite.units.networks.replaying import replay

SampleSpecs = Sequence[Mapping[str, Any]]
"""For each input, by key: the shape of a sample, its type, and whether it is a sequence of any length."""

FORMAT = 3
"""Before 3, a recording doesn't say which sub-layer draws random values.

Those without a format also take the batch from a value's size, and their `squeeze` keeps a batch of one.
"""


@dataclass(frozen=True)
class Recording:
    facts: dict[str, Any]
    constants: list[Values]


def unit_specs(unit: Layer | Loss) -> SampleSpecs:
    """What an initialized layer or loss takes."""
    return sample_specs(input_arrays(unit) if isinstance(unit, Layer) else [unit.input, unit.target])


def sample_specs(arrays: Sequence[Array]) -> SampleSpecs:
    def kind(part: Array) -> list[object]:
        return [[*part.shape[1:]], value_type(part.dtype).name, steps_of(part) is not None]

    return [{key: kind(part) for key, part in parts_of(array).items()} for array in arrays]


def signature_specs(signature: Signature) -> SampleSpecs:
    parts = signature.parts.items()
    return [{key: [[*part.sample], "int32" if part.integer else "float32", part.ragged] for key, part in parts}]


@dataclass(frozen=True)
class Tracing:
    """Gives placeholders for a batch, on which layers can be traced apart from any workflow or device."""

    kinds: SampleSpecs
    batch: int
    unequal: bool = True
    """Whether the sequences of a batch may differ in length."""
    weights: Collection[Array] = ()
    """The arrays that are taken as constants, which `constants` then holds."""
    constants: Constants = field(default_factory=Constants)
    guards: Guards | None = None
    floats: DType = FLOAT

    @property
    def steps(self) -> list[int]:
        """Of each input that is a sequence of any length."""
        return [sample[0] for parts in self.kinds for sample, _, ragged in parts.values() if ragged]

    @contextmanager
    def __call__(self, training: bool) -> Iterator[list[Any]]:
        trace = Trace(Options(NumpyDevice(), dtype=self.floats, constants=self.constants), self.guards)
        trace.is_for_any_size = True
        trace.frozen, trace.shows_prints, samples = self.weights, False, Samples(self.batch)
        times: dict[int, int] = {}

        def value(sample: list[int], dtype: str, ragged: bool, is_a_target: bool) -> object:
            shape = (self.batch, *sample)
            if ragged:
                shape = (samples, Steps(sample[0], Lengths(self.batch) if self.unequal else None), *sample[1:])
                times.setdefault(sample[0], shape[1])
            elif is_a_target and sample[:1] and sample[0] in times:
                shape = (samples, times[sample[0]], *sample[1:])
            return emit(Load(Array()), (), shape, traced_type(dtype))

        with trace.at(), trace.read_by(Tracer(trace, training, carry=False, substitutes={})):
            yield [
                from_parts({key: value(*kind, is_a_target=place > 0) for key, kind in parts.items()})  # type: ignore[misc]
                for place, parts in enumerate(self.kinds)
            ]


@dataclass(frozen=True)
class _Method:
    """One of the things that a unit does, each of which is a program in its recording."""

    function: Callable[..., object]
    layers: Mapping[str, Any]
    training: bool = False
    input_count: int | None = None
    names_drawers: bool = True

    def recorded(self, tracing: Tracing, constants: list[Values]) -> Program:
        with tracing(self.training) as inputs:
            given = inputs[: self.input_count]
            return record(self.function, given, self.layers, constants, names_drawers=self.names_drawers)


def _methods(unit: Layer | Loss) -> dict[str, _Method]:
    if isinstance(unit, Layer):
        apply, layers = partial(apply_layer, unit), layers_by_path(unit)
        return {"evaluation": _Method(apply, layers), "training": _Method(apply, layers, training=True)}
    terms = _Method(lambda *both: vars(unit.terms_of(*both)), {})
    return {"terms": terms, "predict": _Method(unit.predict, {}, input_count=1)}


def record_unit(unit: Layer | Loss, kinds: SampleSpecs, guards: Guards | None = None) -> Recording:
    """The `guards` are told which arrays the recording depends on."""
    usual, constants = Tracing(kinds, FIRST_SIZE, guards=guards), list[Values]()
    facts: dict[str, Any] = {"format": FORMAT, "inputs": kinds, "any_length": min(usual.steps, default=0) > 1}
    for name, method in _methods(unit).items():
        try:
            program, constants = _for_any_batch(method, usual, constants)
        except (UnrecordableError, BatchSizeError):
            if not method.training:
                raise
            facts[name] = None  # it can still predict without its class
            continue
        facts[name] = stored_form(program)
        facts["any_length"] = facts["any_length"] and not takes_the_padding(program)
    if isinstance(unit, Layer) and _is_the_same_for_any_size(_methods(unit)["evaluation"], usual):
        facts["any_size"] = True
    if isinstance(unit, Loss):
        facts["has_accuracy"] = unit.HAS_ACCURACY
    return Recording(facts, constants)


def _is_the_same_for_any_size(method: _Method, usual: Tracing) -> bool:
    """Whether a layer makes the same calls for images and volumes of other sizes, as far as it takes those."""
    parts = [kind for parts in usual.kinds for kind in parts.values()]
    if any(len(sample) < 3 or ragged for sample, _, ragged in parts):
        return False
    constants: list[Values] = []  # equal arrays get equal numbers

    def program_for(resize: Callable[[int, int], int]) -> Program | None:
        def resized(sample: list[int], *rest: object) -> list[object]:
            return [[*map(resize, itertools.count(), sample[:-1]), sample[-1]], *rest]

        kinds = [{key: resized(*kind) for key, kind in own.items()} for own in usual.kinds]
        with suppress(Exception):  # users' code may refuse a size in any way
            return method.recorded(replace(usual, kinds=kinds), constants)
        return None

    own, larger = program_for(lambda _, size: size), program_for(lambda axis, size: size * (2 + axis))
    if own is None or larger is None or not holds_at(FIRST_SIZE, own, larger):
        return False
    others = (lambda _, size: size * 16, lambda _, size: size + 1, lambda _, size: 2 * size - 1, lambda _, size: 1)
    return all(other is None or holds_at(FIRST_SIZE, own, other) for other in map(program_for, others))


def _for_any_batch(method: _Method, usual: Tracing, earlier: list[Values]) -> tuple[Program, list[Values]]:
    """The program, with a `Linear` for each number that goes by the batch, and the constants with its own added."""
    constants = [*earlier]

    def program_at(size: int) -> Program:
        return method.recorded(replace(usual, batch=size), constants if size == FIRST_SIZE else [*constants])

    program: Program = fitted(traced_at(FIRST_SIZE, program_at), traced_at(SECOND_SIZE, program_at))
    stored_form(program)  # refuses arrays that grow with the batch, before a large one makes them
    others = [traced_large(program_at)]
    # A forward that fails on one sample, as x[1:] does, has no result there for the program to differ from.
    with suppress(VelesError):
        others.append((1, traced_at(1, program_at)))
    if not all(holds_at(size, program, other) for size, other in others):
        raise BatchSizeError("its operations depend on the size of the batch, other than as a * len(x) + b")
    return program, constants


def changed_program(unit: Layer | Loss, stored: Recording) -> str | None:
    """The name of the first program of a recording that the unit no longer follows, or None.

    Versions write the same calls in different ways, so the stored program is replayed and recorded anew.
    """
    usual = Tracing(stored.facts["inputs"], FIRST_SIZE)
    for name, current in _methods(unit).items():
        if stored.facts[name] is None:
            continue
        method = replace(current, names_drawers=stored.facts.get("format", 0) >= 3)
        replayed = replace(method, function=partial(_replayed, unit, stored.facts[name], stored.constants))
        if not _do_the_same(method, replayed, usual, stored.facts):
            return name
    return None


def _replayed(unit: Layer | Loss, program: Program, constants: Sequence[Values], *inputs: object) -> object:
    if isinstance(unit, Loss):
        return replay(program, inputs, {}, constants)
    with current_tracer().inside(unit):
        return replay(program, inputs, layers_by_path(unit), constants)


def _do_the_same(method: _Method, replayed: _Method, usual: Tracing, facts: Mapping[str, Any]) -> bool:
    constants: list[Values] = []  # equal arrays get equal numbers

    def both(size: int) -> tuple[Program, Program]:
        tracing = replace(usual, batch=size)
        return method.recorded(tracing, constants), replayed.recorded(tracing, constants)

    try:
        ours, theirs = zip(traced_at(FIRST_SIZE, both), traced_at(SECOND_SIZE, both), strict=True)
        program = fitted(*ours)
        if not (holds_at(FIRST_SIZE, program, theirs[0]) and holds_at(SECOND_SIZE, program, theirs[1])):
            return False
        if "format" in facts:  # earlier ones promise nothing about other sizes
            _for_any_batch(method, usual, constants)
    except VelesError:
        return False
    return True
