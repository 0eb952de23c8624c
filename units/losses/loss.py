"""What all losses share: the mean over live samples, tallies that stay on the device, and being called alone."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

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
from veles_lite.ops.graph import FLOAT, Operand
from veles_lite.ops.interpreter import evaluate
from veles_lite.ops.leaves import constant
from veles_lite.ops.masks import masked
from veles_lite.ops.reductions import count
from veles_lite.ops.sizes import BatchSize
from veles_lite.ops.views import named, with_shape
from veles_lite.units.batches.batch_unit import BatchUnit
from veles_lite.units.batches.gradients import add_term, register_writer
from veles_lite.units.batches.tensor import Tensor, array_text, batch_type, live_of, origin_of, owner_of
from veles_lite.units.layers.reshaping import Identity, Transpose

TALLIES = ("loss", "weight", "correct", "total", "invalid")
"""What is summed for each row of a batch, in this order."""


@dataclass(frozen=True)
class Score:
    """Means over a pass."""

    loss: float
    accuracy: float | None


@dataclass(frozen=True, eq=False)
class Terms:
    """What is tallied, each shaped like `loss`. Without a `weight` or a `total`, every term counts once."""

    loss: Value
    weight: Value | None = None
    correct: Value | None = None
    total: Value | None = None
    invalid: Value | None = None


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

    def __init__(self, *, name: str | None = None, force_numpy: bool = False) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        self.demand("target")
        self.tallies, self.totals = Array(), Array()
        """(batch, TALLIES), of the last batch and of the pass."""

    def forward(self, output: Value, target: Value, /) -> Value:
        """A value for each sample, or several, from the network's output and the target."""
        raise GraphError("it must define forward(output, target).")

    def predict(self, output: Value, /) -> Value:
        """What `predict` and `export` give for the network's output: by default that itself."""
        return output

    def take_score(self) -> Score:
        """The means over all that was seen since the last call."""
        return self.score_of(self.take_totals())

    @property
    def value(self) -> float:
        """The loss of the last batch. Reading it waits for the device."""
        return self.score_of(self.tallies.read()).loss

    def __call__(self, x: ArrayLike, target: ArrayLike, device: Device | str | None = None) -> float:
        """The loss of a numpy batch. The device is the last one used, or at first "auto"."""
        with self._calls.lock, blame(self):
            if self.workflow is not None:
                raise GraphError("it belongs to a workflow. Make another one to call on your own values.")
            settings = {name: v for name, v in vars(self).items() if isinstance(v, int | float | str | tuple)}
            self._calls.fire(device, True, lambda: settings, input=x, target=target)
            return self.take_score().loss

    def backward(self) -> Values:
        """The input's gradient for the last call."""
        if not wiring(self).ready or self.input_gradient is None:
            raise GraphError(f"{self}: call the loss on a batch before backward.")
        with self._calls.lock:
            return self.input_gradient.read().copy()

    # The rest is for the built-in losses and the engine, and may change.

    def terms_of(self, output: Value, target: Value) -> Terms:
        return Terms(self.forward(output, target))

    def check_target(self) -> None:
        """Refuse a target that doesn't fit the input."""

    def predictions(self, output: Values) -> Values:
        """`predict`, on the host."""
        if not overrides(self, Loss, "predict"):
            return output
        with blame(self):
            return np.array(evaluate([ops.asarray(self.predict(constant(output)))], None, output.dtype)[0])

    def output_for(self, predictions: Values) -> Values | None:
        """The way back, if there is one: an output that means this."""
        return None if overrides(self, Loss, "predict") else predictions

    def prepare(self) -> None:
        super().prepare()
        self._require_floats()
        batch, target = self.input.shape[0], self._array("target")
        if not target.shape or target.shape[0] != batch:
            raise BadFormatError(f"{shape_text(target.shape)} targets don't fit its {array_text(self.input)}.")
        last = owner_of(self.input)
        while isinstance(last, Identity | Transpose):
            last = owner_of(last.input)
        if self.INCLUDES and isinstance(last, self.INCLUDES) and not getattr(last, "log", False):
            raise GraphError(
                f"it applies {self.INCLUDES.__name__} itself, so {last} would do it twice. End before that."
            )
        self.check_target()
        # A user's own unit between the loader and the layers may not pass the live rows on.
        self.live = live_of(target if getattr(target, "live", None) else self.input)
        for array in (self.tallies, self.totals):
            array.allocate([batch, len(TALLIES)], self.dtype)
        self.start_over()
        if self.input_gradient is None:
            self._own_input_gradient.allocate(self.input.shape, self.dtype)
        register_writer(self, [self.input])

    def trace_firing(self, trace: Trace, training: bool) -> None:
        assert self.input_gradient is not None
        (batch, *sample), _ = x_type = batch_type(self.input, self.live)
        x = named(trace.load(self.input, x_type), "source", rule=lambda dy: ())
        x.origin = origin_of(self.input)
        terms = self.terms_of(x, with_shape(trace.load(self.target), (batch, *self.target.shape[1:])))
        if not isinstance(loss := terms.loss, Value) or not loss.ndim or not isinstance(loss.shape[0], BatchSize):
            raise BadFormatError(
                f"its forward must give a value for each sample, not {loss!r}. Leave the mean to the loss."
            )
        axes = range(loss.ndim)
        weight = count(loss.shape, axes) if terms.weight is None else ops.sum(terms.weight)
        weight = with_shape(ops.astype(weight, FLOAT), ())
        seed = ops.broadcast_to(ops.where(weight > 0, 1 / weight, 0), loss.shape)
        (dx,) = gradients([(ops.astype(loss, FLOAT), masked(seed, axes))], [x])
        dx = ops.zeros((batch, *sample)) if dx is None else masked(dx, range(x.ndim))
        add_term(trace, self, self.input, self.input_gradient, dx)
        tallies = self._tallies(terms, [trace.load(array) for array in self._added_losses()], weight)
        trace.store(self.tallies, tallies)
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
        loss, weight, correct, total, invalid = tallies.sum(axis=0, dtype=float)
        if invalid:
            with blame(self):
                raise BadFormatError(f"{invalid:.0f} of its labels are not among {self._labels_text()}.")
        return Score(float(loss / (weight or 1)), float(correct / (total or 1)) if self.HAS_ACCURACY else None)

    def _added_losses(self) -> tuple[Array, ...]:
        return self.input.added_losses if isinstance(self.input, Tensor) else ()

    def _tallies(self, terms: Terms, added: list[Value], weight: Value) -> Value:
        shape = terms.loss.shape
        axes, column = range(1, len(shape)), ops.arange(len(TALLIES))
        places = ops.astype(count(shape, axes), FLOAT)
        places = with_shape(places, (shape[0], 1)) if places.ndim else places
        defaults: list[Operand] = [0.0, places, 0.0, places, 0.0]
        sums = [
            default if term is None else ops.sum(ops.astype(term, FLOAT), axes)[:, None]
            for term, default in zip(vars(terms).values(), defaults, strict=True)
        ]
        for loss in added:  # these are means over the samples, and the tally is divided by the weight
            sums[0] = sums[0] + with_shape(loss, (shape[0], 1)) * (weight / ops.maximum(shape[0], 1))
        tallies = ops.zeros((shape[0], len(TALLIES)))
        for place, values in enumerate(sums):
            tallies = ops.where(column == place, values, tallies)
        return masked(tallies, [0])

    def _labels_text(self) -> str:
        return "the values that it takes"
