"""Counting what each loss will be divided by in a group of batches, before the first of them is learned from."""

import numpy as np

from veles_lite import ops
from veles_lite.array import Array, Values
from veles_lite.data.parts import each_part, from_parts
from veles_lite.devices.device import Device
from veles_lite.errors import GraphError
from veles_lite.flow.unit import Unit
from veles_lite.ops import Value
from veles_lite.ops.interpreter import evaluate
from veles_lite.ops.leaves import constant
from veles_lite.ops.printing import muted
from veles_lite.ops.sequences import as_sequences
from veles_lite.ops.steps import Lengths
from veles_lite.units.batches.tensor import Targets, parts_of, steps_of
from veles_lite.units.loading.loader import Loader
from veles_lite.units.losses.loss import Loss
from veles_lite.units.losses.tallies import Terms
from veles_lite.units.losses.traced import head_terms


class LookAhead(Unit):
    """Fires after the loader, where the gradients of so many `batches` are accumulated.

    If one loss counts samples and another labels or steps, no one weight for a batch suits both. Each is then divided
    by its count in the whole group, which follows from the targets, and the gradients are only added.
    """

    IS_BOOKKEEPING = True
    TRANSIENT = ("_counted",)

    def __init__(self, loader: Loader, loss: Loss, batches: int, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.loader, self.loss, self.batches = loader, loss, batches
        self._counted: tuple[int, int] | None = None

    def initialize(self, device: Device) -> None:
        super().initialize(device)
        self._counted, self.loss.denominators = None, None

    def run(self) -> None:
        loader, loss, size = self.loader, self.loss, self.loader.batch_size
        if loss.layout.are_in_proportion or not loader.training:
            return
        start = (loader.position - 1) // (size * self.batches) * size * self.batches
        if self._counted == (loader.epoch, start):
            return
        self._require_known_targets()
        total = np.zeros(len(loss.layout.names))
        for position in range(start, min(loader.samples, start + size * self.batches), size):
            if batch := loader.batch_at(position):
                with muted():
                    total += _denominators(loss, batch)
        loss.denominators = loss.denominators or Array.zeros(total.shape, loss.dtype)
        loss.denominators.write(loader.ranks.all_reduce(total))
        self._counted, loss.layout.are_counted_ahead = (loader.epoch, start), True

    def _require_known_targets(self) -> None:
        loader, mixed = self.loader, getattr(self.loss.input, "targets", Targets())
        loaded = self.loss.target is loader.target and self.loss.weights is loader.weights
        moved = any([*versions] != [target] for target, versions in mixed.versions.items())
        if moved or not loaded or loader.data.train.is_a_stream:
            raise GraphError(
                f"{self.loss}: its losses count different things, so accumulate must know the targets ahead, which a "
                "stream, mixup and moved targets rule out. Use a larger batch_size in its place."
            )


def _denominators(loss: Loss, batch: dict[Array, Values]) -> Values:
    """The outputs are zeros, on which no count depends."""
    rows = len(next(iter(batch.values())))

    def traced(array: Array) -> Value:
        shape, steps = (rows, *array.shape[1:]), steps_of(array)
        value = constant(batch[array]) if array in batch else ops.zeros(shape)
        if steps is None or steps.lengths is None:
            return value
        if steps.is_computed:
            raise GraphError(
                f"{loss}: its losses count different things, so accumulate must know the lengths ahead, but a layer "
                "computes them. Use a larger batch_size in its place."
            )
        return as_sequences(value, Lengths.of(steps.on_the_host(batch.__getitem__)))

    found = []
    for head, _ in loss.heads().values():
        output, target = (each_part(traced, from_parts(parts_of(array))) for array in (head.input, head.target))
        found.append(head_terms(head, output, target, is_weighted=False))
    found += [Terms(ops.zeros(rows)) for _ in loss.layout.added]
    if loss.weights is not None:
        found = [terms.weighted(traced(loss.weights)) for terms in found]
    return np.array(evaluate([terms.denominator() for terms in found], None, loss.dtype))
