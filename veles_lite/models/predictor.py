"""A network as one compiled function, whose weights are constants."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from veles_lite import limits, ops
from veles_lite.array import Array, Shape
from veles_lite.data.parts import as_parts, from_parts
from veles_lite.data.samples import PIXEL_RANGE
from veles_lite.data.signature import Signature
from veles_lite.devices.device import Device
from veles_lite.errors import VelesError
from veles_lite.locks import Lock
from veles_lite.models.batches import Parts, forms_of, with_room, with_steps
from veles_lite.models.queries import OUTPUT, Predictions, Query
from veles_lite.ops.control.nesting import checks_indices
from veles_lite.ops.dtypes import value_type
from veles_lite.ops.elementwise import astype
from veles_lite.ops.graph import FLOAT, Value, ancestors
from veles_lite.ops.leaves import as_value
from veles_lite.ops.masks import masked
from veles_lite.ops.sizes import is_ragged, time_of
from veles_lite.ops.steps import Lengths, Steps
from veles_lite.ops.views import with_shape
from veles_lite.sequences import Sequences, padded_sequences
from veles_lite.transforms.batch_size import FIRST_SIZE
from veles_lite.transforms.free_batch import Ends
from veles_lite.transforms.free_function import Form, FreeFunction, FreeFunctions, Results
from veles_lite.transforms.function import Function
from veles_lite.transforms.guards import Guards
from veles_lite.transforms.independence import independent_graph
from veles_lite.transforms.places import is_users
from veles_lite.transforms.tracing import current_trace, untraced
from veles_lite.units.layers.holdings import sub_layers, whole_state
from veles_lite.units.layers.tracer import Tracer
from veles_lite.units.networks.network import Network
from veles_lite.units.networks.recordings import SampleSpecs, Tracing
from veles_lite.units.networks.scalings import scaled, unscaled

_LONG_SEQUENCE, _MOST_CHANGES = 4096, 2
_GOOD_ENTRIES = 2**22
"""Of a batch's largest value: enough to fill a GPU."""


@dataclass(frozen=True)
class _Time:
    """The time of an output, and the key of the input that each array of lengths belongs to."""

    steps: Steps
    sources: Mapping[Lengths, str]

    def room_for(self, batch: Parts) -> int:
        """The most steps that it can have for inputs that are padded as these are."""
        if self.steps.is_computed:
            return self.steps.extent
        rooms = {lengths: batch[key].shape[1] for lengths, key in self.sources.items()}
        counts = np.arange(max(rooms.values()) + 1)
        return int(self.steps.on_the_host(lambda lengths: np.minimum(counts, rooms[lengths])).max())


@dataclass(frozen=True)
class _Proof:
    guards: Guards
    largest: int
    """How many entries a sample's largest value has."""
    holds_for: Callable[[int], bool]


class Predictor:
    """It scales the inputs itself. Threads take turns at it."""

    def __init__(self, network: Network, signature: Signature, device: Device, fuse: bool) -> None:
        self._network, self.signature, self.lock = network, signature, Lock()
        self.function = Function(self._traced, device, fuse=fuse, name="The model")
        self.free_functions = FreeFunctions(self.function)
        self.from_a_file = False
        """Whether the limits on files apply."""
        self._proofs: dict[Hashable, _Proof | None] = {}
        """None where nothing shows that rows are independent."""
        self._changes = 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_proofs": {}}

    def free(self, forms: Mapping[str, Form], query: Query) -> FreeFunction | None:
        """What serves batches of any size for `run_free`, and sequences of any length, if one program can."""
        timed = [self.signature.parts[key] for key, form in forms.items() if form.has_lengths]
        if timed[1:] or query.gradient_of is not None:
            return None
        longest = [steps for own in timed for steps in _lengths_to_try(own)]
        with self.lock:
            traced, count = partial(self._traced_freely, [*forms], query), self._weight_count
            return self.free_functions.get(
                (query, *forms), traced, [*forms.values()], longest, count if self.from_a_file else None
            )

    def run_free(self, free: FreeFunction | None, batch: Parts, query: Query, room: Mapping[str, int]) -> Any:
        """As `run`, or None where no such program serves, and for inputs that `run` will refuse.

        Where the time isn't free, sequences are padded to their `room`, and only the batch is.
        """
        count, steps = len(next(iter(batch.values()))), max((batch[key].shape[1] for key in room), default=0)
        needed = max((max(2, int(x.lengths.max())) for x in batch.values() if isinstance(x, Sequences)), default=0)
        if room and not (free and free.program.serves(count, needed)):
            batch = with_steps(batch, room)
            free = self.free(forms_of(batch), query)
        elif needed != steps:
            batch = with_steps(batch, dict.fromkeys(room, needed))
        if free is None or not free.program.serves(count, needed):
            return None
        lengths = [part.lengths for part in batch.values() if isinstance(part, Sequences)]
        outputs, results = free.program(*map(np.asarray, batch.values()), *lengths), {}
        if any(outputs[len(free.notes) :]):
            return None
        for (key, has_time), y in zip(free.notes, outputs, strict=False):
            results[key] = padded_sequences(with_room(y, steps), lengths[0]) if has_time else y
        return from_parts(results)

    def run(self, batch: Parts, query: Query, *, rows: int = 0, steps: Mapping[str, int] | None = None) -> Any:
        """The query's results, which are read-only.

        So that a few programs serve all batches, sequences are padded to their `steps`, and the batch to so many
        `rows` if no layer can tell.
        """
        count, given = len(next(iter(batch.values()))), batch
        if steps:
            batch = with_steps(batch, steps)
        if rows > count and self.rows_are_independent(forms_of(batch), query):
            taken = np.minimum(np.arange(rows), count - 1)  # zeros might be no valid sample
            batch = {key: part[taken] for key, part in batch.items()}
        with self.lock, self._within_limits(sum(math.prod(part.shape) for part in batch.values())):
            results, times = self.function(batch, query)
            for key, y in results.items():
                if isinstance(y, Sequences):
                    longest = times[key].room_for(given)
                    results[key] = padded_sequences(y.padded[:count, :longest], y.lengths[:count])
                else:
                    results[key] = y.peek()[:count]
        return from_parts(results)

    def rows_are_independent(self, forms: Mapping[str, Form], query: Query) -> bool:
        """Whether the graph shows that the result of each such sample is its own, in a batch of any size."""
        return self._proof(forms, query) is not None

    def good_rows(self, forms: Mapping[str, Form], query: Query) -> int:
        """How many such samples `run` had best take at once, or 0 if they may affect each other."""
        proof = self._proof(forms, query)
        return 0 if proof is None else _GOOD_ENTRIES // proof.largest

    def treats_alike(self, forms: Mapping[str, Form], query: Query, sizes: Iterable[int]) -> bool:
        """False if users' code may do something else for a batch of one of these sizes, as with `len(x) == 4`."""
        if not self.runs_users_code(query):
            return True
        if query.gradient_of is not None:
            return False
        usual = {key: self.signature.parts[key].sample[:1] for key in forms}
        forms = {k: f._replace(shape=usual[k] + f.shape[1:]) if f.has_lengths else f for k, f in forms.items()}
        with self.lock:
            return (proof := self._proof(forms, query)) is not None and all(map(proof.holds_for, sizes))

    def runs_users_code(self, query: Query) -> bool:
        return self._has_users_layers or (isinstance(query, Predictions) and is_users(query.loss.predict))

    @cached_property
    def _has_users_layers(self) -> bool:
        layers = (own for layer in self._network.layers for own in (layer, *sub_layers(layer).values()))
        return any(is_users(type(layer)) or layer._BRANCHES_ON_THE_BATCH for layer in layers)  # noqa: SLF001

    def traced_image(self, query: Query, dtype: np.dtype[Any], sample: Shape) -> Ends:
        """For a batch of one such sample. Nothing is compiled."""
        specs = {"": [[*sample], value_type(dtype).name, False]}
        with self.lock, self._within_limits(math.prod(sample)), Tracing([specs], 1)(training=False) as (x,):
            return [x], [*self._applied({"": x}, query).values()]

    def _proof(self, forms: Mapping[str, Form], query: Query) -> _Proof | None:
        with self.lock:
            known = self._proofs.get(key := (query, *forms.items()))
            if key not in self._proofs or (known is not None and not known.guards.hold() and self._may_prove_again()):
                known = self._proofs[key] = self._prove(forms, query)
            return known if known is not None and known.guards.hold() else None

    def _may_prove_again(self) -> bool:
        """A setting that keeps changing isn't worth it."""
        self._changes += 1
        return self._changes <= _MOST_CHANGES

    def _prove(self, forms: Mapping[str, Form], query: Query) -> _Proof | None:
        specs: dict[str, Any] = {
            key: [[*form.shape], value_type(form.dtype).name, form.has_lengths] for key, form in forms.items()
        }
        guards, per_sample = Guards(), sum(math.prod(shape) for shape, _, _ in specs.values())
        with self._within_limits(FIRST_SIZE * per_sample), guards.recording():
            if (graph := independent_graph(partial(self._traced_at, [specs], query))) is None:
                return None
        largest = max(
            y.padded_size for node in graph.nodes for y in node.outputs if y.padded_shape[:1] == (FIRST_SIZE,)
        )
        return _Proof(guards, largest // FIRST_SIZE, cache(graph.holds_for))

    def _traced_at(self, specs: SampleSpecs, query: Query, size: int) -> Ends:
        with Tracing(specs, size)(training=False) as (x,):
            trace = current_trace()
            assert trace is not None
            trace.conditions = []  # a run checks them, and a padding sample fails only where its original does
            results = self._applied(as_parts(x), query)
            if trace.has_prints:
                raise VelesError("its prints would show the padding of a batch.")
            if any(map(checks_indices, ancestors(y.node for y in results.values()))):
                raise VelesError("the padding of a batch could give it an index that is out of range.")
            return [*as_parts(x).values()], [*results.values()]

    def _applied(self, batch: Mapping[str, Value], query: Query) -> dict[str, Value]:
        given = {key: self._prepared(key, x) for key, x in batch.items()}
        results = {key: as_value(y) for key, y in as_parts(query.apply(self._network, from_parts(given))).items()}
        if isinstance(query, Predictions):
            return {key: unscaled(y, key, self.signature) for key, y in results.items()}
        return results

    def _prepared(self, key: str, x: Value) -> Value:
        signature = self.signature.parts.get("" if key == OUTPUT else key)
        if signature is None or signature.integer:
            return x
        if x.dtype == np.uint8:
            x = astype(x, FLOAT) / PIXEL_RANGE
        return masked(scaled(x, signature)) if signature.preprocessing.inputs else x

    def _traced_freely(self, keys: Sequence[str], query: Query, inputs: list[Value]) -> Results:
        trace = current_trace()
        assert trace is not None
        trace.conditions = []
        results, times = self._traced(dict(zip(keys, inputs, strict=True)), query)
        failures = [ops.sum(~with_shape(holds, (holds.padded_size,))) for holds in trace.conditions]
        return Results([*results.values()], failures, [[key, key in times] for key in results])

    def _traced(self, batch: dict[str, Value], query: Query) -> tuple[dict[str, Value], dict[str, _Time]]:
        trace = current_trace()
        assert trace is not None
        with untraced():
            trace.frozen = self._weights()
        tracer = Tracer(trace, training=False, carry=False, substitutes={})
        tracer.rows = len(next(iter(batch.values())))
        with trace.read_by(tracer):
            results = self._applied(batch, query)
        sources = {array: key for key, x in batch.items() if (own := time_of(x.shape)) for array in own.inputs}
        times = {key: time_of(y.shape) for key, y in results.items()}
        return results, {key: _Time(own, sources) for key, own in times.items() if own and is_ragged(own)}

    def _weights(self) -> set[Array]:
        return {array for layer in self._network.layers for array in whole_state(layer).values()}

    @cached_property
    def _weight_count(self) -> int:
        return sum(array.size for array in self._weights() if array.allocated)

    def _within_limits(self, input_count: int) -> AbstractContextManager[None]:
        return limits.bounded(input_count + self._weight_count if self.from_a_file else None)


def _lengths_to_try(signature: Signature) -> list[int]:
    usual = signature.sample[0]
    return [usual] if signature.preprocessing.text or usual >= _LONG_SEQUENCE else [_LONG_SEQUENCE, usual]
