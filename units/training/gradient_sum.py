"""The unit that turns the gradients of each rank's slice into those of the whole batch."""

import itertools
from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import DTypeLike

from veles_lite import ops
from veles_lite.array import Array
from veles_lite.compiler.row_updates import LEAST_TABLE
from veles_lite.devices.device import Device
from veles_lite.flow.gates import Bool
from veles_lite.flow.kernel_unit import programs_of
from veles_lite.flow.traced import TracedUnit
from veles_lite.flow.unit import Unit, wiring
from veles_lite.transforms.tracing import Trace
from veles_lite.units.batches.gradient_parts import PassesRows, read_rows, write_rows
from veles_lite.units.batches.tensor import Tensor
from veles_lite.units.layers.backward import Backward
from veles_lite.units.layers.embedding import Embedding
from veles_lite.units.layers.holdings import running_arrays
from veles_lite.units.layers.layer import Layer
from veles_lite.units.losses.loss import Loss
from veles_lite.units.parallel.ranks import Ranks
from veles_lite.units.training.buckets import Bucket, Weighting, in_buckets, weight_of


class Denominators(TracedUnit):
    """Tells the loss what each of its means is divided by in the whole batch.

    That is needed where it has several, or where batch norms mix the ranks' gradients.
    """

    def __init__(self, ranks: Ranks, loss: Loss, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.ranks, self.loss, self._own = ranks, loss, Array()

    def training_flag(self) -> Bool:
        return self.loss.training_flag()

    def host_dtype(self) -> DTypeLike:
        return self.loss.host_dtype()

    def trace_firing(self, trace: Trace, training: bool) -> None:
        count = len(self.loss.layout.names)
        if count == 1 and self.loss.live.all_reduce is None:
            self.loss.denominators = None
        elif training:
            self.loss.denominators = self.loss.denominators or Array()
            for array in (self._own, self.loss.denominators):
                array.allocate([count], self.loss.dtype)
            trace.shows_prints = False  # the loss itself shows them
            own = ops.stack([terms.denominator() for terms in self.loss.traced_terms(trace, {})])
            trace.shows_prints = True
            trace.store(self._own, self.loss.unless_idle(trace, own))

    def run(self) -> None:
        super().run()
        if self.loss.denominators is not None and self.loss.training_flag() and not self.loss.layout.are_counted_ahead:
            self.loss.denominators.write(self.ranks.all_reduce(self._own.read()))


class GradientSum(Unit, PassesRows):
    """Fires between the backward units and the optimizer. It also averages the layers' running statistics.

    A rank's gradients are of the mean over its own slice, so they count by what that mean was divided by. With
    `Denominators` they are terms of the whole batch's means already, and are only added.
    A bucket of gradients sets out as soon as the backward pass has written it, while that goes on.
    Of a large embedding, the ranks exchange only the rows that they have read, if those are few on all.
    """

    tables: dict[Tensor, None]

    def __init__(self, ranks: Ranks, loss: Loss, layers: Sequence[Layer], *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.ranks, self.loss, self.layers = ranks, loss, layers
        self._watched: list[Backward] = []

    def initialize(self, device: Device) -> None:
        super().initialize(device)
        tensors = dict.fromkeys(tensor for layer in reversed(self.layers) for tensor in Layer.parameters(layer))
        trained = [tensor for tensor in tensors if tensor.gradient.allocated]
        self.tables = {own: None for own in trained if isinstance(own.owner, Embedding) and own.size >= LEAST_TABLE}
        self._owners = {tensor.gradient: tensor for tensor in trained if tensor not in self.tables}
        self._whole_tables: dict[Array, Bucket] = {}
        self._running = [*dict.fromkeys(array for layer in self.layers for array in running_arrays(layer))]
        self._buckets: list[Bucket] = []
        self._packed, self._is_planned = 0, False
        while self._watched:
            self._watched.pop().after_firing = None

    @property
    def bytes_per_step(self) -> int:
        """What each rank puts into the sums, at most."""
        buckets: list[Sequence[Array]] = [self._running, *in_buckets([*self._owners])]
        buckets += ([table] for table in self.tables)
        return sum(own[0].dtype.itemsize * (1 + sum(array.size for array in own)) for own in buckets if own)

    def run(self) -> None:
        if not self._is_planned:
            self._plan()
        self._send(len(self._buckets))
        self._packed = 0
        for bucket in self._buckets:
            bucket.start(self.ranks)
            bucket.finish()
        for table in self.tables:
            self._sum_table(table.gradient)

    def _sum_table(self, gradient: Array) -> None:
        rows = read_rows(gradient)
        (is_whole_somewhere,) = self.ranks.largest([rows is None])
        if rows is None or is_whole_somewhere:
            if gradient not in self._whole_tables:
                self._whole_tables[gradient] = Bucket(self.device, [gradient], self.loss, self._weighting())
            (bucket := self._whole_tables[gradient]).pack()
            bucket.start(self.ranks)
            bucket.finish()
            return
        weights, entries, indices = zip(
            *self.ranks.gathered((weight_of(self.loss, self._weighting()), *rows)), strict=True
        )
        total = 1 if self._weighting() == "none" else sum(weights) or 1
        with np.errstate(all="ignore"):  # the decision finds what isn't finite
            terms = [
                own * (weight / total) if weight else np.zeros_like(own)
                for weight, own in zip(weights, entries, strict=True)
            ]
        write_rows(gradient, np.concatenate(terms), np.concatenate(indices))

    def _weighting(self) -> Weighting:
        return "denominator" if self.loss.denominators is None else "none"

    def _send(self, count: int) -> None:
        for bucket in self._buckets[self._packed : count]:
            bucket.pack()
            if self.device.kind == "CPU":  # waiting for a GPU's copy would keep the rest of its pass from being queued
                bucket.start(self.ranks)
        self._packed = count

    def _plan(self) -> None:
        """It needs the compiled backward pass, since fusion may move a gradient into a later unit's kernel."""
        weighting, self._is_planned = self._weighting(), True
        self._buckets = [Bucket(self.device, self._running, self.loss, "samples")] if self._running else []
        self._buckets += [Bucket(self.device, arrays, self.loss, weighting) for arrays in in_buckets([*self._owners])]
        self._watched, unwritten = self._unbroken_pass(), set[Array]()
        for unit in reversed(self._watched):
            ready = itertools.takewhile(lambda bucket: unwritten.isdisjoint(bucket.places), self._buckets)
            unit.after_firing = partial(self._send, len([*ready]))
            unwritten.update(array for program in programs_of(unit) for array in program.outputs)
            unwritten.update(array for array, tensor in self._owners.items() if unit in tensor.gradient_writers)

    def _unbroken_pass(self) -> list[Backward]:
        """The backward units that always fire right before this one, so that nothing else can touch a gradient."""
        assert self.workflow is not None
        order, units = self.workflow.units, list[Backward]()
        for unit in () if wiring(self).gated else reversed(order[: order.index(self)]):
            follower = units[0] if units else self
            if not (isinstance(unit, Backward) and unit.is_fusible() and [*wiring(follower).sources] == [unit]):
                break
            units.insert(0, unit)
        return units
