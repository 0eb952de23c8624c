"""Losses that compare each value with its own target. Each supplies its function and its derivative."""

from collections.abc import Iterator
from typing import ClassVar

import numpy as np

from veles_lite import settings
from veles_lite.array import Values
from veles_lite.devices.device import Target
from veles_lite.errors import BadFormatError, blame, shape_text
from veles_lite.kernels.launch import Launch, teams
from veles_lite.units.batches.tensor import input_text, kernel_type, known_values
from veles_lite.units.layers.activations import Sigmoid, sigmoid
from veles_lite.units.losses.loss import Loss


class ElementwiseLoss(Loss):
    FILE: ClassVar[str]
    """Defines `vec loss_of(vec x, vec target)` and `vec slope(vec x, vec target)`."""

    def function(self, x: Values, target: Values) -> Values:
        raise NotImplementedError

    def derivative(self, x: Values, target: Values) -> Values:
        raise NotImplementedError

    def verdicts(self, x: Values, target: Values) -> dict[str, Values]:
        """With HAS_ACCURACY: which values are "right", and which targets are "bad"."""
        return {}

    def constants(self) -> dict[str, object]:
        return {}

    def check_target(self) -> None:
        ours, theirs = ([size for size in array.shape[1:] if size != 1] for array in (self.input, self.target))
        # Either side may be flat, as a dense layer's reconstruction of an image is.
        if ours != theirs and (self.input.size != self.target.size or min(len(ours), len(theirs)) > 1):
            raise BadFormatError(
                f"{shape_text(self.target.shape)} targets don't fit its {input_text(self.input)}. "
                "The network needs one output for each target value."
            )

    def numpy_loss(self, x: Values, target: Values, inside: Values) -> tuple[dict[str, Values], Values]:
        x = x.reshape(*inside.shape, -1)
        target, ones = target.reshape(x.shape).astype(x.dtype), np.ones(x.shape, bool)
        terms = {"loss": self.function(x, target), "weight": ones, "scored": ones, **self.verdicts(x, target)}
        tallies = {name: np.where(inside[..., None], values, 0) for name, values in terms.items()}
        return tallies, np.where(inside[..., None], self.derivative(x, target), 0)

    def loss_launches(self, target: Target) -> Iterator[Launch]:
        batch = self.input.shape[0]
        yield Launch(
            "losses/compare.cl",
            grid=teams(target, batch, self.input.size // batch),
            reads=[self.input, self.target, self.live, self._lengths],
            updates=[self.totals],
            writes=[self.tallies, self.input_gradient],
            constants={
                "FEATURES": self.input.size // batch,
                "PER_STEP": 0 if self._lengths is None else self.input.size // batch // self.input.shape[1],
                "TARGET_TYPE": kernel_type(self.target),
                "HAS_ACCURACY": self.HAS_ACCURACY,
                **self.constants(),
            },
            includes=["vectors.cl", self.FILE],
        )


class MeanSquaredError(ElementwiseLoss):
    """The mean over all values of the squared difference between input and target."""

    MAPPING = ("mean_squared_error",)
    FILE = "losses/squared_error.cl"

    def function(self, x: Values, target: Values) -> Values:
        loss: Values = np.square(x - target)
        return loss

    def derivative(self, x: Values, target: Values) -> Values:
        slope: Values = 2 * (x - target)
        return slope


class MeanAbsoluteError(ElementwiseLoss):
    """The mean over all values of the distance between input and target."""

    MAPPING = ("mean_absolute_error",)
    FILE = "losses/absolute_error.cl"

    def function(self, x: Values, target: Values) -> Values:
        loss: Values = np.abs(x - target)
        return loss

    def derivative(self, x: Values, target: Values) -> Values:
        slope: Values = np.sign(x - target)
        return slope


class Huber(ElementwiseLoss):
    """Half the squared difference up to `delta`, and from there a straight line, so that outliers pull less."""

    MAPPING = ("huber",)
    FILE = "losses/huber.cl"

    def __init__(self, delta: float = 1.0, *, name: str | None = None, force_numpy: bool = False) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        with blame(self):
            self.delta = settings.number("delta", delta, least=1e-30)

    def function(self, x: Values, target: Values) -> Values:
        pull = self.derivative(x, target)
        loss: Values = pull * (x - target - pull / 2)
        return loss

    def derivative(self, x: Values, target: Values) -> Values:
        pull: Values = np.clip(x - target, -self.delta, self.delta)
        return pull

    def constants(self) -> dict[str, object]:
        return {"DELTA": float(self.delta)}


class BinaryCrossEntropy(ElementwiseLoss):
    """For answers of yes or no. The input holds scores, to which it applies the sigmoid; targets are from 0 to 1."""

    MAPPING = ("binary_cross_entropy",)
    FILE = "losses/binary_cross_entropy.cl"
    HAS_ACCURACY = True
    INCLUDES = Sigmoid

    def check_target(self) -> None:
        super().check_target()
        for split, values in known_values(self.target).items():
            if (bad := values[(values < 0) | (values > 1)]).size:
                raise BadFormatError(f"the {split} set has the target {bad[0]:g}, but targets must be from 0 to 1.")

    def function(self, x: Values, target: Values) -> Values:
        loss: Values = np.maximum(x, 0) - x * target + np.log1p(np.exp(-np.abs(x)))
        return loss

    def derivative(self, x: Values, target: Values) -> Values:
        slope: Values = sigmoid(x) - target
        return slope

    def verdicts(self, x: Values, target: Values) -> dict[str, Values]:
        return {"right": (x > 0) == (target > 0.5), "bad": (target < 0) | (target > 1)}

    def predictions(self, output: Values) -> Values:
        """The probability of yes."""
        return sigmoid(output)

    def _output_for(self, predictions: Values) -> Values:
        yes, no = np.log(np.maximum([predictions, 1 - predictions], np.finfo(np.float32).tiny))
        odds: Values = yes - no
        return odds

    def _labels_text(self) -> str:
        return "the numbers from 0 to 1. To reconstruct images with it, load them with normalize=False"
