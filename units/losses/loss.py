"""What all losses share: the mean over the samples, tallies that stay on the device, and being called alone."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from functools import partial, reduce
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from veles_lite import ops
from veles_lite.array import Array, Values
from veles_lite.data.parts import each_part, from_parts, keys_text
from veles_lite.devices.device import Device
from veles_lite.errors import BadFormatError, GraphError, blame, shape_text
from veles_lite.flow.accelerated import watch_inputs
from veles_lite.flow.gates import Bool
from veles_lite.flow.kernel_unit import overrides
from veles_lite.flow.traced import TracedUnit
from veles_lite.flow.unit import wiring
from veles_lite.ops import Value
from veles_lite.ops.differentiation import gradients
from veles_lite.ops.elementwise import as_float
from veles_lite.ops.masks import masked
from veles_lite.ops.views import named, with_shape
from veles_lite.transforms.tracing import Trace, current_trace, untraced
from veles_lite.units.batches.calls import Calls, read_batch
from veles_lite.units.batches.copying import portable_state, restore_state
from veles_lite.units.batches.feed import Batch
from veles_lite.units.batches.gradients import add_term, register_writer
from veles_lite.units.batches.tensor import (
    Live,
    Targets,
    Tensor,
    array_text,
    demanded_array,
    float_type,
    gradient_of,
    live_of,
    load_batch,
    origin_of,
    owner_of,
    parts_of,
    require_floats,
)
from veles_lite.units.layers.reshaping import Identity, Transpose
from veles_lite.units.losses.predictions import predicted
from veles_lite.units.losses.tallies import Score, TallyColumns, Terms, tallied
from veles_lite.units.losses.traced import head_terms, traced_loss

_NOT_COPIED = (
    "input",
    "target",
    "weights",
    "live",
    "layout",
    "tallies",
    "totals",
    "denominators",
    "_calls",
    "_own_gradient",
)


class Loss(TracedUnit):
    """Compares `input` with `target`. A subclass defines `forward`, and may define `predict`:

        class Absolute(Loss):
            def forward(self, output, target):
                return ops.abs(output - target)

    The loss of a batch is the mean of those values over its samples, up to each sequence's end. Sums over a pass stay
    on the device until `take_score` fetches them.
    """

    NAME = "loss"
    HAS_ACCURACY: ClassVar[bool] = False
    INCLUDES: ClassVar[type | None] = None
    """A layer whose work the loss does itself."""
    ALIGNS_ITS_TARGET: ClassVar[bool] = False
    """Whether a target may be `Sequences` of labels with other lengths than the input's. It may come padded with -1."""

    input: Array
    target: Array
    live: Live
    dtype: np.dtype[Any]
    """What it computes in: float32, or float64 if its input or its precision is."""
    weights: Array | None = None
    """One for each sample. The means are divided by their sum."""

    def __init__(self, *, name: str | None = None, force_numpy: bool = False) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        self.demand("input", "target")
        self._make_arrays()

    def _make_arrays(self) -> None:
        self._calls, self._own_gradient = Calls(self), Array()
        self._checked: object = None
        self.tallies, self.totals = Array(), Array()
        """(largest batch, columns), of the last batch and of the pass. See tallies.py."""
        self.denominators: Array | None = None
        """Among ranks: what each of its means is divided by, in the whole batch."""

    def forward(self, output: Any, target: Any, /) -> Value:
        """A value for each sample, or several, or one for the batch, from the network's output and the target."""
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
    ) -> Any:
        """The loss of a numpy batch, as a float. The device is the last one used, or at first "auto".

        In a `forward` or a `jit` function, it takes and gives traced values.
        """
        if (trace := current_trace()) is not None:
            with blame(self):
                return traced_loss(trace, self, x, target, weights)
        with self._calls.lock, blame(self):
            if self.workflow is not None:
                raise GraphError("it belongs to a workflow. Make another one to call on your own values.")
            self.weights, weighed = None, {} if weights is None else {"weights": np.asarray(weights, float)}
            self._calls.fire(device, True, input=x, target=target, **weighed)
            return self.take_score().loss

    def backward(self) -> Any:
        """The input's gradient for the last call."""
        if not wiring(self).ready or self.input_gradient is None:
            raise GraphError(f"{self}: call the loss on a batch before backward.")
        with self._calls.lock:
            if "" in parts_of(self.input):
                return np.array(self.input_gradient)
            return read_batch(self.input, gradient=True)

    @property
    def input_gradient(self) -> Array | None:
        """Where the input's gradient goes, or None if nothing needs it."""
        return gradient_of(self.input) or (self._own_gradient if self._own_gradient.allocated else None)

    def __getstate__(self) -> dict[str, Any]:
        return portable_state(self, _NOT_COPIED, Loss)

    def __setstate__(self, state: dict[str, Any]) -> None:
        restore_state(self, state)
        self._make_arrays()

    # The rest is for the built-in losses and the engine, and may change.

    def terms_of(self, output: Any, target: Any) -> Terms:
        trace = current_trace() or Trace()
        earlier, trace.is_in_a_loss = trace.is_in_a_loss, True
        try:
            return Terms(self.forward(output, target))
        finally:
            trace.is_in_a_loss = earlier

    def check_target(self) -> None:
        """Refuse a target that doesn't fit the input."""

    def heads(self) -> dict[str, tuple[Loss, float]]:
        """The loss of each output, and its weight."""
        return {"": (self, 1.0)}

    def fresh(self) -> Loss:
        """Another like it, which belongs to no workflow."""
        return copy.copy(self)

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
        self.dtype = float_type(demanded_array(self, "input"), self)
        batch, self._own_gradient = self.input.shape[0], Array()
        self._check_new_shapes(with_rows=True)
        # A user's own unit between the loader and the layers may not pass `live` on.
        self.live = live_of(self.target, self.input) or Live(batch)
        self.layout = TallyColumns(self.heads(), [*dict.fromkeys(self._added_losses().values())])
        for array in (self.tallies, self.totals):
            array.allocate([batch, self.layout.columns], self.dtype)
        self.start_over()
        if self.input_gradient is None:
            self._own_gradient.allocate(self.input.shape, self.dtype)
        register_writer(self, [*self._scored_arrays(), *self._added_losses()])

    def check_input(self) -> None:
        for name, array in (("input", self.input), ("target", self.target)):
            if "" not in (parts := parts_of(array)) and overrides(self, Loss, "terms_of"):
                raise BadFormatError(f"its {name} is {keys_text(parts)}. Give a loss for each output: loss={{...}}.")
        require_floats(self.input)
        if not self.target.shape or self.target.shape[0] != self.input.shape[0]:
            raise BadFormatError(f"{shape_text(self.target.shape)} targets don't fit its {array_text(self.input)}.")
        last = owner_of(self.input)
        while isinstance(last, Identity | Transpose):
            last = owner_of(last.input)
        ending = getattr(last, "_FINAL_ACTIVATION", None) or type(last)
        if self.INCLUDES and issubclass(ending, self.INCLUDES) and not getattr(last, "log", False):
            raise GraphError(
                f"it applies {self.INCLUDES.__name__} itself, so {last} would do it twice. End before that."
            )
        self.check_target()

    def follow_replacement(self, replaced: dict[str, Array]) -> None:
        """The sums of the pass stay, unless it computes in another type now."""
        if float_type(demanded_array(self, "input"), self) != self.dtype:
            self.prepare()
        self._check_new_shapes(with_rows=False)
        watch_inputs(self)

    def training_flag(self) -> Bool:
        return self.live.training

    def host_dtype(self) -> DTypeLike:
        return self.dtype

    def traced_terms(self, trace: Trace, sources: dict[Array, Value]) -> list[Terms]:
        """Those of each head, and then of each added loss. What they are made from goes into `sources`."""
        mixed = getattr(self.input, "targets", Targets())
        with untraced():
            self._check_new_shapes(with_rows=self.workflow is None)

        def output(array: Array) -> Value:
            if array not in sources:
                sources[array] = named(load_batch(trace, array), "source", rule=lambda dy, y: ())
                sources[array].origin = origin_of(array)
            return sources[array]

        def target(array: Array, version: int = 0) -> Value:
            moved = mixed.versions[array][version] if array in mixed.versions else array
            value, rows = with_shape(load_batch(trace, moved), array.traced_shape), self.input.shape[0]
            if len(value) < rows:
                raise BadFormatError(f"{shape_text(array.shape)} targets don't fit its {array_text(self.input)}.")
            return value if len(value) == rows else value[:rows]  # a user's unit may fill a whole batch's array

        found, is_weighted = [], self.weights is not None or mixed.fractions is not None
        for head, _ in self.heads().values():
            with blame(head if head is self else f"{self}, for {head.name!r}"):
                x = each_part(output, from_parts(parts_of(head.input)))
                targets = from_parts(parts_of(head.target))
                terms = head_terms(head, x, each_part(target, targets), is_weighted=is_weighted)
                if mixed.fractions is not None:
                    partners = head.terms_of(x, each_part(partial(target, version=1), targets))
                    terms = terms.mixed(partners, target(mixed.fractions))
                found.append(terms)
        for name in self.layout.added:
            values = [output(array) for array, own in self._added_losses().items() if own == name]
            found.append(Terms(reduce(ops.add, values)))
        measures = [terms.measure() for terms in found]
        self.layout.are_in_proportion = all(measure == measures[0] for measure in measures)
        return found if self.weights is None else [terms.weighted(target(self.weights)) for terms in found]

    def unless_idle(self, trace: Trace, value: Value) -> Value:
        """Zero on a rank that has no sample of this batch."""
        return ops.where(trace.load(self.live)[0] > 0, value, 0) if self.live.is_shared else value

    def trace_firing(self, trace: Trace, training: bool) -> None:
        sources: dict[Array, Value] = {}
        found, seeds = self.traced_terms(trace, sources), []
        factors = [factor for _, factor in self.heads().values()] + [1.0] * len(self.layout.added)
        for place, (terms, factor) in enumerate(zip(found, factors, strict=True)):
            weight = terms.denominator() if self.denominators is None else trace.load(self.denominators)[place]
            seed = self.unless_idle(trace, ops.where(weight > 0, factor / weight, 0))
            seeds.append((as_float(terms.loss), masked(ops.broadcast_to(seed, terms.loss.shape))))
        for (array, x), dx in zip(sources.items(), gradients(seeds, [*sources.values()]), strict=True):
            if gradient := self.input_gradient if array is self.input else gradient_of(array):
                add_term(trace, self, array, gradient, ops.zeros(x.shape) if dx is None else masked(dx))
        with untraced():
            self._make_room(self.input.shape[0])
        tallies = self.unless_idle(trace, tallied(found, self.totals.shape[0]))
        trace.store(self.tallies, tallies)
        trace.store(self.totals, trace.load(self.totals) + tallies)

    def touched_arrays(self) -> Iterable[Array]:
        return [*filter(None, [self.input_gradient]), *self._added_losses()]

    def start_over(self) -> None:
        self.totals.hold(np.zeros(self.totals.shape, self.totals.dtype))

    def take_totals(self) -> Values:
        totals = self.totals.copy_out()
        self.start_over()
        return totals

    def score_of(self, tallies: Values) -> Score:
        self.layout.weigh(self.heads())
        return self.layout.score_of(tallies)

    def refuse_labels(self, count: float) -> None:
        with blame(self):
            raise BadFormatError(f"{count:.0f} of its labels are not among {self._labels_text()}.")

    def _check_new_shapes(self, *, with_rows: bool) -> None:
        """Checking all labels takes a while, so a smaller batch in a workflow is no reason to."""
        names = ("input", "target") if self.weights is None else ("input", "target", "weights")
        parts = [part for name in names for part in parts_of(demanded_array(self, name)).values()]
        shapes = [part.shape[1:] for part in parts]
        if shapes == self._checked and not with_rows:
            return
        if self.weights is not None and self.weights.shape != self.input.shape[:1]:
            raise BadFormatError(
                f"{shape_text(self.weights.shape)} weights don't fit its {self.input.shape[0]} samples."
            )
        self.check_input()
        self._checked = shapes

    def _make_room(self, rows: int) -> None:
        if (missing := rows - self.totals.shape[0]) > 0:
            totals = np.pad(self.totals.peek(), [(0, missing), (0, 0)])
            for array in (self.tallies, self.totals):
                array.allocate(totals.shape, self.dtype)
            self.totals.write(totals)

    def _scored_arrays(self) -> list[Array]:
        return [part for head, _ in self.heads().values() for part in parts_of(head.input).values()]

    def _added_losses(self) -> Mapping[Tensor, str]:
        return self.input.added_losses if isinstance(self.input, Tensor) else {}

    def _labels_text(self) -> str:
        return "the values that it takes"

    def saved_progress(self) -> dict[str, Any]:
        """The sums of the pass so far, for `resume_from`."""
        return {"totals": self.totals.read()}

    def resume_from(self, totals: Values) -> None:
        self.totals.write(totals)
