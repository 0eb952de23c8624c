"""A network as one compiled function, whose weights are constants."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from veles_lite import limits
from veles_lite.array import Array, Values
from veles_lite.data.parts import as_parts, from_parts
from veles_lite.data.samples import Inputs
from veles_lite.devices.device import Device
from veles_lite.locks import Lock
from veles_lite.models.queries import Query
from veles_lite.ops.graph import Value
from veles_lite.ops.leaves import as_value, value_type
from veles_lite.ops.sizes import Lengths, Steps, time_of
from veles_lite.sequences import Sequences, padded_sequences
from veles_lite.transforms.batch_size import FIRST_SIZE
from veles_lite.transforms.free_batch import Ends
from veles_lite.transforms.function import Function
from veles_lite.transforms.guards import Guards
from veles_lite.transforms.independence import rows_are_independent
from veles_lite.transforms.tracing import current_trace, untraced
from veles_lite.units.layers.holdings import whole_state
from veles_lite.units.layers.tracer import Tracer
from veles_lite.units.networks.network import Network
from veles_lite.units.networks.recordings import SampleSpecs, Tracing

Parts = Mapping[str, Inputs]


@dataclass(frozen=True)
class _Time:
    """An output has `table[n]` steps where the input of the key `source` has n."""

    source: str
    table: Values


class Predictor:
    """Threads take turns at it."""

    def __init__(self, network: Network, device: Device, fuse: bool) -> None:
        self._network, self.lock = network, Lock()
        self.function = Function(self._traced, device, fuse=fuse, name="The model")
        self.from_a_file = False
        """Whether the limits on files apply."""
        self._proofs: dict[Hashable, Guards | None] = {}
        """What each proof that rows are independent has relied on, or None where there is no proof."""

    def run(self, batch: Parts, query: Query, *, rows: int = 0, steps: Mapping[str, int] | None = None) -> Any:
        """The query's results, which are read-only.

        So that a few programs serve all batches, sequences are padded to their `steps`, and the batch to so many
        `rows` if no layer can tell.
        """
        count, given = len(next(iter(batch.values()))), batch
        if steps:
            batch = with_steps(batch, steps)
        if rows > count and self.rows_are_independent(batch, query):
            taken = np.minimum(np.arange(rows), count - 1)  # zeros might be no valid sample
            batch = {key: part[taken] for key, part in batch.items()}
        with self.lock, self._within_limits(sum(math.prod(part.shape) for part in batch.values())):
            results, times = self.function(batch, query)
            for key, y in results.items():
                if isinstance(y, Sequences):
                    longest = times[key].table[given[times[key].source].shape[1]]
                    results[key] = padded_sequences(y.padded[:count, :longest], y.lengths[:count])
                else:
                    results[key] = y.peek()[:count]
        return from_parts(results)

    def rows_are_independent(self, batch: Parts, query: Query) -> bool:
        """Whether the graph shows that the result of each such sample is its own, in a batch of any size."""
        key = query, *((name, part.shape[1:], part.dtype, type(part)) for name, part in batch.items())
        with self.lock:
            if key not in self._proofs:
                self._proofs[key] = self._prove(batch, query)
            proof = self._proofs[key]
            return proof is not None and proof.hold()

    def _prove(self, batch: Parts, query: Query) -> Guards | None:
        specs = {
            key: [[*part.shape[1:]], value_type(part.dtype).name, isinstance(part, Sequences)]
            for key, part in batch.items()
        }
        guards, per_sample = Guards(), sum(math.prod(part.shape[1:]) for part in batch.values())
        with self._within_limits(FIRST_SIZE * per_sample), guards.recording():
            is_proved = rows_are_independent(partial(self._traced_at, [specs], query))
        return guards if is_proved else None

    def _traced_at(self, specs: SampleSpecs, query: Query, size: int) -> Ends:
        with Tracing(specs, size)(training=False) as (x,):
            return [*as_parts(x).values()], [*map(as_value, as_parts(query.apply(self._network, x)).values())]

    def _traced(self, batch: dict[str, Value], query: Query) -> tuple[dict[str, Value], dict[str, _Time]]:
        trace = current_trace()
        assert trace is not None
        with untraced():
            trace.frozen = self._weights()
        tracer = Tracer(trace, training=False, carry=False, substitutes={})
        tracer.rows = len(next(iter(batch.values())))
        with trace.read_by(tracer):
            results = {key: as_value(y) for key, y in as_parts(query.apply(self._network, from_parts(batch))).items()}
        sources = {_lengths_of(x): key for key, x in batch.items()}
        timed = {key: y.shape[1] for key, y in results.items() if _lengths_of(y) is not None}
        return results, {
            key: _Time(sources[own.lengths], own.table) for key, own in timed.items() if isinstance(own, Steps)
        }

    def _weights(self) -> set[Array]:
        return {array for layer in self._network.layers for array in whole_state(layer).values()}

    @cached_property
    def _weight_count(self) -> int:
        return sum(array.size for array in self._weights() if array.allocated)

    def _within_limits(self, input_count: int) -> AbstractContextManager[None]:
        return limits.bounded(input_count + self._weight_count if self.from_a_file else None)


def _lengths_of(x: Value) -> Lengths | None:
    steps = time_of(x.shape)
    return None if steps is None else steps.lengths


def with_steps(batch: Parts, steps: Mapping[str, int]) -> Parts:
    """The parts that `steps` names become `Sequences`, with room for so many."""
    parts = dict(batch)
    for key, room in steps.items():
        part = batch[key]
        padded = np.zeros((len(part), room, *part.shape[2:]), part.dtype)
        padded[:, : part.shape[1]] = np.asarray(part)
        lengths = part.lengths if isinstance(part, Sequences) else np.full(len(part), part.shape[1], np.int32)
        parts[key] = padded_sequences(padded, lengths)
    return parts
