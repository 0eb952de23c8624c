"""The loss for choosing one of several classes."""

from collections.abc import Sequence

import numpy as np

from veles_lite import ops, settings
from veles_lite.array import Values
from veles_lite.errors import BadFormatError, blame, shape_text
from veles_lite.ops import Value
from veles_lite.ops.gathering import as_int32
from veles_lite.ops.views import with_shape
from veles_lite.units.batches.tensor import Tensor, array_text, known_values, numbered_below, steps_of
from veles_lite.units.layers.activations import Softmax
from veles_lite.units.losses.loss import Loss
from veles_lite.units.losses.tallies import Terms


class SoftmaxCrossEntropy(Loss):
    """The input's last axis holds a score for each class. The target has a label for each sample, step or pixel.

    `class_weights` weigh the mean, `smoothing` spreads that fraction of each label over all classes, and the label
    `ignore` counts for nothing.

    Examples:
        >>> round(SoftmaxCrossEntropy()(np.zeros((1, 2)), np.array([1])), 3)
        0.693
    """

    MAPPING = ("softmax_cross_entropy",)
    HAS_ACCURACY = True
    INCLUDES = Softmax

    def __init__(
        self,
        *,
        class_weights: Sequence[float] | None = None,
        smoothing: float = 0.0,
        ignore: int | None = None,
        name: str | None = None,
        force_numpy: bool = False,
    ) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        with blame(self):
            self.class_weights = None if class_weights is None else settings.numbers("class_weights", class_weights)
            if self.class_weights is not None and not any(self.class_weights):
                raise BadFormatError("at least one of class_weights must be above 0.")
            self.smoothing = settings.fraction("smoothing", smoothing)
            self.ignore = None if ignore is None else settings.integer("ignore", ignore, -(2**24), 2**24)

    @property
    def classes(self) -> int:
        return self.input.shape[-1]

    def check_target(self) -> None:
        shape, labels = self.input.shape, self.target.shape
        places, given = ([size for size in sizes if size != 1] for sizes in (shape[1:-1], labels[1:]))
        if steps_of(self.input) and len(shape) != 3:
            raise BadFormatError(
                f"on sequences it needs (batch, time, classes) scores, not a {array_text(self.input)}."
            )
        if len(shape) < 2 or (places and not given):
            images = " If the samples are grey images, add an axis: x[..., None]." if len(shape) == 3 else ""
            ending = 'a last recurrent layer with steps="last", or ' if len(shape) == 3 else ""
            raise BadFormatError(
                f"with a label for each sample it needs (batch, classes) scores, not a {array_text(self.input)}. "
                f"End the network with FullyConnected(classes), after {ending}a global pool if need be.{images}"
            )
        if places != given:
            kind = {2: "sample", 3: "step"}.get(len(shape), "pixel")
            raise BadFormatError(
                f"it needs one class number for each {kind} of its {array_text(self.input)}, not "
                f"{shape_text(labels[1:])} values a sample. For one-hot labels, pass y.argmax(axis=-1)."
            )
        if isinstance(self.target, Tensor) and self.target.from_bytes:
            raise BadFormatError("its labels are images of uint8, which are divided by 255. Pass y[..., 0] instead.")
        if self.class_weights is not None and len(self.class_weights) != self.classes:
            raise BadFormatError(
                f"it has {len(self.class_weights)} class_weights, but its {array_text(self.input)} scores "
                f"{self.classes} classes."
            )
        for split, values in known_values(self.target).items():
            if (bad := values[~(numbered_below(values, self.classes) | (values == self.ignore))]).size:
                raise BadFormatError(
                    f"the {split} set has the label {bad[0]:g}, but its {array_text(self.input)} scores "
                    f"the classes 0 to {self.classes - 1}. Number the classes from 0, with an output for each."
                )

    def forward(self, scores: Value, target: Value) -> Value:
        labels, counted, _ = self._labels(scores, target)
        classes, weights = scores.shape[-1], self._weights()
        gaps = _shifted_logits(scores)
        own = (1 - self.smoothing) * self._weight_of(labels)
        everyone = own + self.smoothing * float(np.mean(weights))
        # Subtracting first keeps the logarithm from vanishing beside large scores.
        loss = everyone * ops.log(ops.sum(ops.exp(gaps), -1)) - own * at_labels(gaps, labels)
        if self.smoothing:
            loss -= ops.sum(gaps * (weights * (self.smoothing / classes)), -1)
        return ops.where(counted, loss, 0)

    def predict(self, scores: Value) -> Value:
        """The probability of each class."""
        return ops.softmax(scores)

    def terms_of(self, scores: Value, target: Value) -> Terms:
        (labels, counted, invalid), gaps = self._labels(scores, target), _shifted_logits(scores)
        earlier_ties = ops.sum(
            ops.where((ops.arange(scores.shape[-1]) < labels[..., None]) & (gaps == 0), 1.0, 0.0), -1
        )
        correct = counted & (at_labels(gaps, labels) == 0) & (earlier_ties == 0)
        if self.class_weights is None and self.ignore is None:
            return Terms(self.forward(scores, target), None, correct, None, invalid)
        return Terms(self.forward(scores, target), counted * self._weight_of(labels), correct, counted, invalid)

    def output_for(self, predictions: Values) -> Values:
        return log_of(predictions)

    def _labels(self, scores: Value, target: Value) -> tuple[Value, Value, Value]:
        """As integers, and which of them count, and which are invalid."""
        given = with_shape(target, scores.shape[:-1])
        given = given if given.dtype.kind == "f" else as_int32(given)
        valid = (given >= 0) & (given < scores.shape[-1])
        valid = valid & (given == ops.floor(given)) if given.dtype.kind == "f" else valid
        labels = ops.astype(ops.where(valid, given, 0), ops.int32)
        if self.ignore is None:
            return labels, valid, ~valid
        return labels, valid & (given != self.ignore), ~valid & (given != self.ignore)

    def _weights(self) -> Values | float:
        return 1.0 if self.class_weights is None else np.array(self.class_weights)

    def _weight_of(self, labels: Value) -> Value | float:
        return 1.0 if self.class_weights is None else ops.take(self.class_weights, labels, axis=0)

    def _labels_text(self) -> str:
        return f"its classes, 0 to {self.classes - 1}"


def _shifted_logits(scores: Value) -> Value:
    """Each score minus the largest of its row."""
    return scores - ops.stop_gradient(ops.max(scores, -1, keepdims=True))


def at_labels(values: Value, labels: Value) -> Value:
    """As a sum, which shares a kernel with the others along the row."""
    return ops.sum(ops.where(ops.arange(values.shape[-1]) == labels[..., None], values, 0), -1)


def log_of(probabilities: Values) -> Values:
    """It stays finite at zero."""
    logarithms: Values = np.log(np.maximum(probabilities, np.finfo(np.float32).tiny))
    return logarithms
