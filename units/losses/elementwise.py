"""Losses that compare each value with its own target."""

from dataclasses import replace

import numpy as np

from veles_lite import ops, settings
from veles_lite.array import Values
from veles_lite.errors import BadFormatError, blame, shape_text
from veles_lite.ops import Value
from veles_lite.ops.elementwise import as_float
from veles_lite.ops.views import with_shape
from veles_lite.units.batches.tensor import array_text, known_values
from veles_lite.units.layers.activations import Sigmoid
from veles_lite.units.losses.loss import Loss
from veles_lite.units.losses.tallies import Terms


class ElementwiseLoss(Loss):
    def terms_of(self, output: Value, target: Value) -> Terms:
        return super().terms_of(output, with_shape(as_float(target), output.shape))

    def check_target(self) -> None:
        ours, theirs = ([size for size in array.shape[1:] if size != 1] for array in (self.input, self.target))
        # Either side may be flat, as a dense layer's reconstruction of an image is.
        if ours != theirs and (self.input.size != self.target.size or min(len(ours), len(theirs)) > 1):
            raise BadFormatError(
                f"{shape_text(self.target.shape)} targets don't fit its {array_text(self.input)}. "
                "The network needs one output for each target value."
            )


class MeanSquaredError(ElementwiseLoss):
    """The mean over all values of the squared difference between input and target.

    Examples:
        >>> MeanSquaredError()(np.array([[1.0, 3]]), np.zeros((1, 2)))
        5.0
    """

    MAPPING = ("mean_squared_error",)

    def forward(self, output: Value, target: Value) -> Value:
        return (output - target) ** 2


class MeanAbsoluteError(ElementwiseLoss):
    """The mean over all values of the distance between input and target.

    Examples:
        >>> MeanAbsoluteError()(np.array([[1.0, -3]]), np.zeros((1, 2)))
        2.0
    """

    MAPPING = ("mean_absolute_error",)

    def forward(self, output: Value, target: Value) -> Value:
        return ops.abs(output - target)


class Huber(ElementwiseLoss):
    """Half the squared difference up to `delta`, and from there a straight line, so that outliers pull less.

    Examples:
        >>> Huber(delta=1)(np.array([[1.0, -3]]), np.zeros((1, 2)))
        1.5
    """

    MAPPING = ("huber",)

    def __init__(self, delta: float = 1.0, *, name: str | None = None, force_numpy: bool = False) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        with blame(self):
            self.delta = settings.number("delta", delta, least=1e-30)

    def forward(self, output: Value, target: Value) -> Value:
        pull = ops.clip(output - target, -self.delta, self.delta)
        return pull * (output - target - pull / 2)


class BinaryCrossEntropy(ElementwiseLoss):
    """For answers of yes or no. The input holds scores, to which it applies the sigmoid; targets are from 0 to 1.

    Examples:
        >>> round(BinaryCrossEntropy()(np.zeros((1, 1)), np.ones((1, 1))), 3)
        0.693
    """

    MAPPING = ("binary_cross_entropy",)
    HAS_ACCURACY = True
    INCLUDES = Sigmoid

    def check_target(self) -> None:
        super().check_target()
        for split, values in known_values(self.target).items():
            if (bad := values[(values < 0) | (values > 1)]).size:
                raise BadFormatError(f"the {split} set has the target {bad[0]:g}, but targets must be from 0 to 1.")

    def forward(self, scores: Value, target: Value) -> Value:
        # Each side is a sum of terms that aren't negative, so large scores lose no digits.
        return (1 - target) * ops.softplus(scores) + target * ops.softplus(-scores)

    def predict(self, scores: Value) -> Value:
        """The probability of yes."""
        return ops.sigmoid(scores)

    def terms_of(self, scores: Value, target: Value) -> Terms:
        yes = with_shape(target, scores.shape)
        return replace(
            super().terms_of(scores, target), correct=(scores > 0) == (yes > 0.5), invalid=(yes < 0) | (yes > 1)
        )

    def output_for(self, predictions: Values) -> Values:
        yes, no = np.log(np.maximum([predictions, 1 - predictions], np.finfo(np.float32).tiny))
        odds: Values = yes - no
        return odds

    def _labels_text(self) -> str:
        return "the numbers from 0 to 1. To reconstruct images with it, load them with normalize=False"
