"""What all losses share: the mean over live samples, tallies that stay on the device, and being called alone."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import partial, reduce
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from veles_lite import ops
from veles_lite.array import Array, Values
from veles_lite.compiler.gradients import gradients
from veles_lite.compiler.tracing import Trace
from veles_lite.devices.device import Device
from veles_lite.errors import BadFormatError, GraphError, blame, shape_text
from veles_lite.flow.kernel_unit import overrides
from veles_lite.flow.unit import wiring
from veles_lite.ops import Value
from veles_lite.ops.graph import FLOAT
from veles_lite.ops.masks import masked
from veles_lite.ops.views import named, with_shape
from veles_lite.units.batches.arguments import current_arguments, plain_settings
from veles_lite.units.batches.batch_unit import BatchUnit
from veles_lite.units.batches.calls import read_batch
from veles_lite.units.batches.feed import Batch
from veles_lite.units.batches.gradients import add_term, register_writer
from veles_lite.units.batches.parts import each_part, from_parts, keys_text
from veles_lite.units.batches.tensor import (
    Targets,
    Tensor,
    array_text,
    batch_type,
    gradient_of,
    live_of,
    origin_of,
    owner_of,
    parts_of,
)
from veles_lite.units.layers.reshaping import Identity, Transpose
from veles_lite.units.losses.predictions import predicted
from veles_lite.units.losses.tallies import Score, TallyColumns, Terms, tallied


class Loss(BatchUnit):
    """Compares `input` with `target`. A subclass defines `forward`, and may define `predict`:

        class Absolute(Loss):
            def forward(self, output, target):
                return ops.abs(output - target)

    The loss of a batch is the mean of those values over its live rows, up to each sequence's end. Sums over a pass stay
    on the device until `take_score` fetches them.
    """

    NAME = "loss"
    HAS_ACCURACY: ClassVar[bool] = False
    INCLUDES: ClassVar[type | None] = None
    """A layer whose work the loss does itself."""

    target: Array
    weights: Array | None = None
    """One for each sample. The means are divided by their sum."""

    def __init__(self, *, name: str | None = None, force_numpy: bool = False) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        self.demand("target")
        self.tallies, self.totals = Array(), Array()
        """(batch, columns), of the last batch and of the pass. See tallies.py."""
        self.denominators: Array | None = None
        """Among ranks: what each of its means is divided by, in the whole batch."""

    def forward(self, output: Any, target: Any, /) -> Value:
        """A value for each sample, or several, from the network's output and the target."""
        raise GraphError("it must define forward(output, target).")

    def predict(self, output: Any, /) -> Any:
        """What `predict` and `export` give for the network's output: by default that itself."""
        return output

    def take_score(self) -> Score:
        """The means over all that was seen since the last call."""
        return self.score_of(self.take_totals())

    @property
    def value(self) -> float:
        """The loss of the last batch. Reading it waits for the device."""
        return self.score_of(self.tallies.read()).loss

    def __call__(
        self, x: Batch, target: Batch, device: Device | str | None = None, *, weights: ArrayLike | None = None
    ) -> float:
        """The loss of a numpy batch. The device is the last one used, or at first "auto"."""
        with self._calls.lock, blame(self):
            if self.workflow is not None:
                raise GraphError("it belongs to a workflow. Make another one to call on your own values.")
            settings = plain_settings(self)
            self.weights, weighed = None, {} if weights is None else {"weights": np.asarray(weights, float)}
            self._calls.fire(device, True, lambda: settings, input=x, target=target, **weighed)
            return self.take_score().loss

    def backward(self) -> Any:
        """The input's gradient for the last call."""
        if not wiring(self).ready or self.input_gradient is None:
            raise GraphError(f"{self}: call the loss on a batch before backward.")
        with self._calls.lock:
            return (
                self.input_gradient.read().copy()
                if "" in parts_of(self.input)
                else read_batch(self.input, gradient=True)
            )

    # The rest is for the built-in losses and the engine, and may change.

    def terms_of(self, output: Any, target: Any) -> Terms:
        return Terms(self.forward(output, target))

    def check_target(self) -> None:
        """Refuse a target that doesn't fit the input."""

    def heads(self) -> dict[str, tuple[Loss, float]]:
        """The loss of each output, and its weight."""
        return {"": (self, 1.0)}

    def fresh(self) -> Loss:
        """Another like it, which belongs to no workflow."""
        return type(self)(**current_arguments(self))

    def ignored_labels(self) -> dict[str, int | None]:
        return {key: getattr(head, "ignore", None) for key, (head, _) in self.heads().items()}

    def predicts_the_output(self) -> bool:
        """Whether `predict` leaves the network's output as it is."""
        return not overrides(self, Loss, "predict")

    def predictions(self, output: Any) -> Any:
        """`predict`, on the host."""
        if self.predicts_the_output():
            return output
        with blame(self):
            return predicted(self.predict, output)

    def output_for(self, predictions: Values) -> Values | None:
        """The inverse of `predict`, or None if it has none."""
        return predictions if self.predicts_the_output() else None

    def prepare(self) -> None:
        super().prepare()
        batch, target = self.input.shape[0], self._array("target")
        if self.weights is not None and self._array("weights").shape != (batch,):
            raise BadFormatError(f"{shape_text(self.weights.shape)} weights don't fit its {batch} samples.")
        self.check_input()
        # A user's own unit between the loader and the layers may not pass the live rows on.
        self.live = live_of(target if getattr(target, "live", None) else self.input)
        self.layout = TallyColumns(self.heads(), [*dict.fromkeys(self._added_losses().values())])
        for array in (self.tallies, self.totals):
            array.allocate([batch, self.layout.columns], self.dtype)
        self.start_over()
        if self.input_gradient is None:
            self._own_input_gradient.allocate(self.input.shape, self.dtype)
        register_writer(self, [*self._scored_arrays(), *self._added_losses()])

    def check_input(self) -> None:
        for name, array in (("input", self.input), ("target", self.target)):
            if "" not in (parts := parts_of(array)) and overrides(self, Loss, "terms_of"):
                raise BadFormatError(f"its {name} is {keys_text(parts)}. Give a loss for each output: loss={{...}}.")
        self._require_floats()
        if not self.target.shape or self.target.shape[0] != self.input.shape[0]:
            raise BadFormatError(f"{shape_text(self.target.shape)} targets don't fit its {array_text(self.input)}.")
        last = owner_of(self.input)
        while isinstance(last, Identity | Transpose):
            last = owner_of(last.input)
        if self.INCLUDES and isinstance(last, self.INCLUDES) and not getattr(last, "log", False):
            raise GraphError(
                f"it applies {self.INCLUDES.__name__} itself, so {last} would do it twice. End before that."
            )
        self.check_target()

    def traced_terms(self, trace: Trace, sources: dict[Array, Value]) -> list[Terms]:
        """Those of each head, and then of each added loss. What they are made from goes into `sources`."""
        batch, mixed = batch_type(self.input, self.live)[0][0], getattr(self.input, "targets", Targets())

        def output(array: Array) -> Value:
            if array not in sources:
                sources[array] = named(trace.load(array, batch_type(array, self.live)), "source", rule=lambda dy: ())
                sources[array].origin = origin_of(array)
            return sources[array]

        def target(array: Array, version: int = 0) -> Value:
            moved = mixed.versions[array][version] if array in mixed.versions else array
            return with_shape(trace.load(moved), (batch, *batch_type(array, None)[0][1:]))

        found = []
        for head, _ in self.heads().values():
            with blame(head if head is self else f"{self}, for {head.name!r}"):
                x, targets = (from_parts(parts_of(array)) for array in (head.input, head.target))
                terms = head.terms_of(each_part(output, x), each_part(target, targets)).checked()
                if mixed.fractions is not None:
                    partners = head.terms_of(each_part(output, x), each_part(partial(target, version=1), targets))
                    terms = terms.mixed(partners, target(mixed.fractions))
                found.append(terms)
        for name in self.layout.added:
            values = [output(array) for array, own in self._added_losses().items() if own == name]
            found.append(Terms(reduce(ops.add, values)))
        return found if self.weights is None else [terms.weighted(target(self.weights)) for terms in found]

    def trace_firing(self, trace: Trace, training: bool) -> None:
        sources: dict[Array, Value] = {}
        found, seeds = self.traced_terms(trace, sources), []
        for place, (terms, factor) in enumerate(zip(found, self.layout.factors, strict=True)):
            weight = terms.denominator() if self.denominators is None else trace.load(self.denominators)[place]
            seed = ops.broadcast_to(ops.where(weight > 0, factor / weight, 0), terms.loss.shape)
            seeds.append((ops.astype(terms.loss, FLOAT), masked(seed, range(terms.loss.ndim))))
        for (array, x), dx in zip(sources.items(), gradients(seeds, [*sources.values()]), strict=True):
            if gradient := self.input_gradient if array is self.input else gradient_of(array):
                add_term(trace, self, array, gradient, ops.zeros(x.shape) if dx is None else masked(dx, range(x.ndim)))
        trace.store(self.tallies, tallies := tallied(found))
        trace.store(self.totals, trace.load(self.totals) + tallies)

    def touched_arrays(self) -> Iterable[Array]:
        return [*filter(None, [self.input_gradient]), *self._added_losses()]

    def start_over(self) -> None:
        self.totals.write(np.zeros(self.totals.shape))

    def take_totals(self) -> Values:
        totals = self.totals.read()
        self.start_over()
        return totals

    def score_of(self, tallies: Values) -> Score:
        return self.layout.score_of(tallies)

    def refuse_labels(self, count: float) -> None:
        with blame(self):
            raise BadFormatError(f"{count:.0f} of its labels are not among {self._labels_text()}.")

    def _scored_arrays(self) -> list[Array]:
        return [part for head, _ in self.heads().values() for part in parts_of(head.input).values()]

    def _added_losses(self) -> Mapping[Tensor, str]:
        return self.input.added_losses if isinstance(self.input, Tensor) else {}

    def _labels_text(self) -> str:
        return "the values that it takes"
