"""What all losses share: tallies that stay on the device, and being called alone."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

from veles_lite.array import Array, Values
from veles_lite.devices.device import Device, Target
from veles_lite.errors import BadFormatError, GraphError, blame, shape_text
from veles_lite.kernels.launch import Launch
from veles_lite.units.batches.batch_unit import BatchUnit
from veles_lite.units.batches.gradients import GradientShares
from veles_lite.units.batches.tensor import input_text, lengths_of, live_of, owner_of
from veles_lite.units.layers.ends import steps_inside
from veles_lite.units.layers.reshaping import Identity, Transpose

TALLIES = ("loss", "weight", "right", "scored", "bad")
"""What is summed for each row of a batch, in this order. See ocl/losses/tally.cl."""


@dataclass(frozen=True)
class Score:
    """Means over a pass."""

    loss: float
    accuracy: float | None


class Loss(BatchUnit):
    """Compares `input` with `target`. The loss of a batch is a mean over its live rows, up to each sequence's end.

    Sums over a pass stay on the device until `take_score` fetches them.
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
        self._shares = GradientShares(self, ())

    def check_target(self) -> None:
        """Refuse a target that doesn't fit the input."""

    def numpy_loss(self, x: Values, target: Values, inside: Values) -> tuple[dict[str, Values], Values]:
        """Tallies for each place, and the gradient of their summed loss. `inside` is (batch, steps)."""
        raise NotImplementedError

    def loss_launches(self, target: Target) -> Iterable[Launch]:
        raise NotImplementedError

    def predictions(self, output: Values) -> Values:
        """What the network's output means."""
        return output

    def _output_for(self, predictions: Values) -> Values:
        """The way back: an output that means this."""
        return predictions

    def prepare(self) -> None:
        super().prepare()
        batch, target = self.input.shape[0], self._array("target")
        if not target.shape or target.shape[0] != batch:
            raise BadFormatError(f"{shape_text(target.shape)} targets don't fit its {input_text(self.input)}.")
        last = owner_of(self.input)
        while isinstance(last, Identity | Transpose):
            last = owner_of(last.input)
        if self.INCLUDES and isinstance(last, self.INCLUDES) and not getattr(last, "log", False):
            raise GraphError(
                f"it applies {self.INCLUDES.__name__} itself, so {last} would do it twice. End before that."
            )
        self.check_target()
        # A user's own unit between the loader and the layers may not pass the live rows on.
        self.live = live_of(target, self.input)
        self._lengths = lengths_of(self.input)
        for array in (self.tallies, self.totals):
            array.allocate([batch, len(TALLIES)], self.dtype)
        self._restart()
        if self.input_gradient is None:
            self._own_input_gradient.allocate(self.input.shape, self.dtype)
        self._shares = GradientShares(self, [self.input])

    def _restart(self) -> None:
        self.totals.write(np.zeros(self.totals.shape))

    def take_score(self) -> Score:
        """The means over all that was seen since the last call."""
        return self._score(self._take_totals())

    def _take_totals(self) -> Values:
        totals = self.totals.read()
        self._restart()
        return totals

    @property
    def value(self) -> float:
        """The loss of the last batch. Reading it waits for the device."""
        return self._score(self.tallies.read()).loss

    def run(self) -> None:
        self._shares.begin()
        super().run()

    def numpy_run(self) -> None:
        assert self.input_gradient is not None
        batch, live = self.input.shape[0], self.live.read()[0]
        inside = (
            np.ones((batch, 1), bool) if self._lengths is None else steps_inside(self._lengths, self.input.shape[1])
        )
        inside[live:] = False
        with self._shares.on_numpy():
            terms, gradient = self.numpy_loss(self._values(self.input), self.target.read(), inside)
            sums = {name: values.reshape(batch, -1).sum(axis=1, dtype=float) for name, values in terms.items()}
            self.tallies.write(np.stack([sums.get(name, np.zeros(batch)) for name in TALLIES], axis=1))
            self.totals.write(self.totals.read() + self.tallies.read())
            self.input_gradient.write(gradient.reshape(self.input.shape) / (sums["weight"].sum() or 1))

    def launches(self, target: Target) -> Iterator[Launch]:
        return self._shares.on_device(target, self.loss_launches(target))

    def __call__(self, x: ArrayLike, target: ArrayLike, device: Device | str | None = None) -> float:
        """The loss of a numpy batch. The device is the last one used, or at first "auto"."""
        with self._calls.lock, blame(self):
            if self.workflow is not None:
                raise GraphError("it belongs to a workflow. Make another one to call on your own values.")
            self._calls.fire(device, True, input=x, target=target)
            return self.take_score().loss

    def backward(self) -> Values:
        """The input's gradient for the last call."""
        if self._backend_run is None or self.input_gradient is None:
            raise GraphError(f"{self}: call the loss on a batch before backward.")
        with self._calls.lock:
            return self.input_gradient.read().copy()

    def _score(self, tallies: Values) -> Score:
        loss, weight, right, scored, bad = tallies.sum(axis=0, dtype=float)
        if bad:
            with blame(self):
                raise BadFormatError(f"{bad:.0f} of its labels are not among {self._labels_text()}.")
        return Score(float(loss / (weight or 1)), float(right / (scored or 1)) if self.HAS_ACCURACY else None)

    def _labels_text(self) -> str:
        return "the values that it takes"
