"""Losses: each scores a batch, and starts the backward pass by writing its input's gradient."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

from veles_lite.array import Array, Values
from veles_lite.devices.device import Device, Target
from veles_lite.errors import BadFormatError, GraphError, blame, shape_text
from veles_lite.kernels.launch import Launch, teams
from veles_lite.units.batch_unit import BatchUnit
from veles_lite.units.tensor import input_text, kernel_type, live_of


@dataclass(frozen=True)
class Score:
    """Means over the samples of a pass."""

    loss: float
    accuracy: float | None


class Loss(BatchUnit):
    """Compares `input` with `target`. The loss of a batch is the mean over its live rows.

    Sums over a pass stay on the device until `take_score` fetches them.
    """

    NAME = "loss"
    FILE: ClassVar[str]
    HAS_ACCURACY: ClassVar[bool] = False

    target: Array

    def __init__(self, *, name: str | None = None, force_numpy: bool = False) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        self.demand("target")
        self.losses = Array()
        """The loss of each row of the last batch."""
        self.totals = Array()
        self.known_targets: Mapping[str, Values] = {}
        """All the targets to come, by split, so that a bad one is refused before the run."""

    def check_target(self) -> None:
        """Refuse a target that doesn't fit the input."""

    def numpy_loss(self, x: Values, target: Values) -> tuple[Values, Values]:
        """For rows (samples, features): the (samples, 3) terms of `totals`, and the gradient of their mean loss."""
        raise NotImplementedError

    def predictions(self, output: Values) -> Values:
        """What the network's output means."""
        return output

    def prepare(self) -> None:
        super().prepare()
        batch, target = self.input.shape[0], self.array("target")
        if not target.shape or target.shape[0] != batch:
            raise BadFormatError(f"{shape_text(target.shape)} targets don't fit its {input_text(self.input)}.")
        self.check_target()
        # A user's own unit between the loader and the layers may not pass the live rows on.
        self.live = live_of(target, self.input)
        self.losses.allocate([batch], self.dtype)
        self.totals.allocate([batch, 3], self.dtype)
        self.restart()
        if self.input_gradient is None:
            self._own_input_gradient.allocate(self.input.shape, self.dtype)
        self.claim_gradient(self.input)

    def restart(self) -> None:
        self.totals.write(np.zeros(self.totals.shape))

    def take_score(self, samples: int) -> Score:
        """The means over the samples that were seen since the last call."""
        loss, right, bad = self.totals.read().sum(axis=0, dtype=float)
        self.restart()
        if bad:
            with blame(self):
                raise BadFormatError(f"{bad:.0f} of its labels are not among its classes, 0 to {self.features - 1}.")
        return Score(float(loss / samples), float(right / samples) if self.HAS_ACCURACY else None)

    @property
    def features(self) -> int:
        return self.input.size // self.input.shape[0]

    @property
    def value(self) -> float:
        """The loss of the last batch. Reading it waits for the device."""
        return float(self.losses.read()[: self.live.read()[0]].mean(dtype=float))

    def numpy_run(self) -> None:
        assert self.input_gradient is not None
        batch, live = self.input.shape[0], self.live.read()[0]
        terms, gradient = np.zeros((batch, 3)), np.zeros((batch, self.features), self.dtype)
        with np.errstate(all="ignore"):
            terms[:live], gradient[:live] = self.numpy_loss(
                self.values(self.input)[:live].reshape(live, -1), self.target.read()[:live].reshape(live, -1)
            )
            self.losses.write(terms[:, 0])
            self.totals.write(self.totals.read() + terms)
        self.input_gradient.write(gradient.reshape(self.input.shape))

    def launches(self, target: Target) -> Iterator[Launch]:
        yield Launch(
            self.FILE,
            grid=teams(target, self.input.shape[0], self.features),
            reads=[self.input, self.target, self.live],
            updates=[self.totals],
            writes=[self.losses, self.input_gradient],
            constants={"FEATURES": self.features, "TARGET_TYPE": kernel_type(self.target)},
        )

    def __call__(self, x: ArrayLike, target: ArrayLike, device: Device | str | None = None) -> float:
        """The loss of a numpy batch. The device is the last one used, or at first "auto"."""
        with blame(self):
            if self.workflow is not None:
                raise GraphError("it belongs to a workflow. Make another one to call on your own values.")
            self._run_alone(device, input=x, target=target)
        return self.take_score(self.input.shape[0]).loss

    def backward(self) -> Values:
        """The input's gradient for the last call."""
        if self._backend_run is None or self.input_gradient is None:
            raise GraphError(f"{self}: call the loss on a batch before backward.")
        return self.input_gradient.read().copy()


class SoftmaxCrossEntropy(Loss):
    """For classification. The input holds a score for each class, and the target a class number for each row."""

    MAPPING = ("softmax_cross_entropy",)
    FILE = "training/cross_entropy.cl"
    HAS_ACCURACY = True

    def check_target(self) -> None:
        shape = self.input.shape
        if len(shape) < 2 or self.features != shape[-1]:
            raise BadFormatError(
                f"it needs (batch, classes) scores, not a {input_text(self.input)}. "
                "End the network with FullyConnected(classes)."
            )
        if self.target.size != shape[0]:
            raise BadFormatError(
                f"it needs one class number for each sample, not {shape_text(self.target.shape[1:])} values. "
                "For one-hot labels, pass y.argmax(axis=1)."
            )
        for split, labels in self.known_targets.items():
            if (bad := np.flatnonzero(~self._valid(labels))).size:
                raise BadFormatError(
                    f"the {split} set has the label {labels.flat[bad[0]]:g}, but its {input_text(self.input)} scores "
                    f"the classes 0 to {self.features - 1}. Number the classes from 0, with an output for each."
                )

    def numpy_loss(self, x: Values, target: Values) -> tuple[Values, Values]:
        valid = self._valid(target[:, 0])
        rows, labels = np.arange(len(x)), np.where(valid, target[:, 0], 0).astype(int)
        shifted = x - x.max(axis=1, keepdims=True)
        losses = np.log(np.exp(shifted).sum(axis=1)) - shifted[rows, labels]
        gradient = self.predictions(x)
        gradient[rows, labels] -= 1
        terms = np.stack([np.where(valid, losses, 0), valid & (x.argmax(axis=1) == labels), ~valid], axis=1)
        return terms, np.where(valid[:, None], gradient / len(x), 0)

    def predictions(self, output: Values) -> Values:
        """The probability of each class."""
        powers = np.exp(output - output.max(axis=-1, keepdims=True))
        probabilities: Values = powers / powers.sum(axis=-1, keepdims=True)
        return probabilities

    def _valid(self, labels: Values) -> Values:
        valid: Values = (labels >= 0) & (labels < self.features) & (labels == np.floor(labels))
        return valid


class MeanSquaredError(Loss):
    """The mean over all values of the squared difference between input and target."""

    MAPPING = ("mean_squared_error",)
    FILE = "training/squared_error.cl"

    def check_target(self) -> None:
        ours, theirs = ([size for size in array.shape[1:] if size != 1] for array in (self.input, self.target))
        # Either side may be flat, as a dense layer's reconstruction of an image is.
        if ours != theirs and (self.input.size != self.target.size or min(len(ours), len(theirs)) > 1):
            raise BadFormatError(f"{shape_text(self.target.shape)} targets don't fit its {input_text(self.input)}.")

    def numpy_loss(self, x: Values, target: Values) -> tuple[Values, Values]:
        error = x - target.astype(x.dtype)
        return np.pad((error**2).mean(axis=1, keepdims=True), [(0, 0), (0, 2)]), 2 * error / error.size
