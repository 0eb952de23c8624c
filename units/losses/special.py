"""Losses for rare classes, for masks, and for pairs."""

from dataclasses import replace

from veles_lite import ops, settings
from veles_lite.errors import BadFormatError, blame, shape_text
from veles_lite.ops import Value
from veles_lite.ops.graph import input_text
from veles_lite.ops.views import with_shape
from veles_lite.units.batches.tensor import known_values
from veles_lite.units.losses.cross_entropy import SoftmaxCrossEntropy, at_labels
from veles_lite.units.losses.loss import Loss
from veles_lite.units.losses.tallies import Terms


class Focal(SoftmaxCrossEntropy):
    """The cross-entropy times (1 - p) ** gamma, where p is the label's probability. So easy samples count less.

    `class_weights` and `ignore` are as for `SoftmaxCrossEntropy`.

    Examples:
        >>> round(Focal(gamma=2)(np.zeros((1, 2)), np.array([1])), 3)
        0.173
    """

    MAPPING = ("focal",)

    def __init__(
        self,
        gamma: float = 2.0,
        *,
        class_weights: list[float] | None = None,
        ignore: int | None = None,
        name: str | None = None,
        force_numpy: bool = False,
    ) -> None:
        super().__init__(class_weights=class_weights, ignore=ignore, name=name, force_numpy=force_numpy)
        with blame(self):
            self.gamma = settings.number("gamma", gamma)

    def forward(self, scores: Value, target: Value) -> Value:
        labels, counted, _ = self._labels(scores, target)
        log_p = at_labels(ops.log_softmax(scores), labels)
        doubt = ops.maximum(-ops.expm1(log_p), 1e-12)  # below 1, a power has no slope at zero
        return ops.where(counted, -self._weight_of(labels) * doubt**self.gamma * log_p, 0)


class Dice(SoftmaxCrossEntropy):
    """For masks: 1 minus the Dice coefficient of the probabilities, averaged over each image's classes.

    `smooth` is added above and below the line, so a class that is rightly absent scores 1. Pixels with the label
    `ignore` count for nothing.

    Examples:
        >>> round(Dice()(np.zeros((1, 2, 2, 2)), np.array([[[0, 0], [1, 1]]])), 3)
        0.4
    """

    MAPPING = ("dice",)

    def __init__(
        self, smooth: float = 1.0, *, ignore: int | None = None, name: str | None = None, force_numpy: bool = False
    ) -> None:
        super().__init__(ignore=ignore, name=name, force_numpy=force_numpy)
        with blame(self):
            self.smooth = settings.number("smooth", smooth, least=1e-12)

    def forward(self, scores: Value, target: Value) -> Value:
        if scores.ndim < 3 or scores.shape[-1] < 2:
            raise BadFormatError(f"it needs scores of two or more classes for each pixel, not a {input_text(scores)}.")
        (labels, counted, _), pixels = self._labels(scores, target), range(1, scores.ndim - 1)
        truth = ops.astype((labels[..., None] == ops.arange(scores.shape[-1])) & counted[..., None], ops.float32)
        guess = ops.where(counted[..., None], ops.softmax(scores), 0)
        overlap, sizes = ops.sum(truth * guess, pixels), ops.sum(truth + guess, pixels)
        return 1 - ops.mean((2 * overlap + self.smooth) / (sizes + self.smooth), axis=-1)

    def terms_of(self, scores: Value, target: Value) -> Terms:
        by_pixel, counted = super().terms_of(scores, target), self._labels(scores, target)[1]
        assert by_pixel.correct is not None and by_pixel.invalid is not None
        sums = (ops.sum(term, range(1, counted.ndim)) for term in (by_pixel.correct, counted, by_pixel.invalid))
        return Terms(by_pixel.loss, None, *sums)


class Contrastive(Loss):
    """For pairs of embeddings, (batch, 2, features), whose target is 1 if they are alike and otherwise 0.

    An alike pair costs distance², and an unlike pair max(margin - distance, 0)². It predicts the similarity
    margin / (margin + 2 × distance), so a pair counts as alike above 0.5, which is below half the margin.

    Examples:
        >>> round(Contrastive(margin=1)(np.array([[[0.0], [0.25]]]), np.array([0])), 2)
        0.56
    """

    MAPPING = ("contrastive",)
    HAS_ACCURACY = True

    def __init__(self, margin: float = 1.0, *, name: str | None = None, force_numpy: bool = False) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        with blame(self):
            self.margin = settings.number("margin", margin, least=1e-30)

    def check_target(self) -> None:
        shape = self.input.shape
        if len(shape) != 3 or shape[1] != 2 or self.target.size != shape[0]:
            raise BadFormatError(
                f"it needs (batch, 2, features) and a target for each pair, not {shape_text(shape)} and "
                f"{shape_text(self.target.shape)}. End with ops.stack([first, second], axis=1)."
            )
        for split, values in known_values(self.target).items():
            if (bad := values[(values != 0) & (values != 1)]).size:
                raise BadFormatError(f"the {split} set has the target {bad[0]:g}, but targets must be 0 or 1.")

    def forward(self, pairs: Value, alike: Value) -> Value:
        distance = _distance(pairs)
        return ops.where(alike, distance, ops.maximum(self.margin - distance, 0)) ** 2

    def predict(self, pairs: Value) -> Value:
        return self.margin / (self.margin + 2 * _distance(pairs)[:, None])

    def terms_of(self, pairs: Value, target: Value) -> Terms:
        alike = with_shape(target, pairs.shape[:1])
        correct = (_distance(pairs) < self.margin / 2) == (alike == 1)
        return replace(super().terms_of(pairs, alike), correct=correct, invalid=(alike != 0) & (alike != 1))

    def _labels_text(self) -> str:
        return "0 and 1"


def _distance(pairs: Value) -> Value:
    return ops.sqrt(ops.sum((pairs[:, 0] - pairs[:, 1]) ** 2, axis=-1) + 1e-12)
