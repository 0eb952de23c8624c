"""The loss for choosing one of several classes."""

from collections.abc import Iterator, Sequence

import numpy as np

from veles_lite import settings
from veles_lite.array import Array, Values
from veles_lite.devices.device import Target
from veles_lite.errors import BadFormatError, blame, shape_text
from veles_lite.kernels.launch import Launch, teams
from veles_lite.units.batches.tensor import Tensor, input_text, kernel_type, known_values, lengths_of, numbered_below
from veles_lite.units.layers.softmax import Softmax, softmax
from veles_lite.units.losses.loss import Loss


class SoftmaxCrossEntropy(Loss):
    """The input's last axis holds a score for each class. The target has a label for each sample, step or pixel.

    `class_weights` weigh the mean, `smoothing` spreads that share of each label over all classes, and the label
    `ignore` counts for nothing.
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
            self.smoothing = settings.share("smoothing", smoothing)
            self.ignore = None if ignore is None else settings.whole("ignore", ignore, -(2**24), 2**24)

    @property
    def classes(self) -> int:
        return self.input.shape[-1]

    def check_target(self) -> None:
        shape, labels = self.input.shape, self.target.shape
        places, given = ([size for size in sizes if size != 1] for sizes in (shape[1:-1], labels[1:]))
        if lengths_of(self.input) and len(shape) != 3:
            raise BadFormatError(
                f"on sequences it needs (batch, time, classes) scores, not a {input_text(self.input)}."
            )
        if len(shape) < 2 or (places and not given):
            images = " If the samples are grey images, add an axis: x[..., None]." if len(shape) == 3 else ""
            ending = 'a last recurrent layer with steps="last", or ' if len(shape) == 3 else ""
            raise BadFormatError(
                f"with a label for each sample it needs (batch, classes) scores, not a {input_text(self.input)}. "
                f"End the network with FullyConnected(classes), after {ending}a global pool if need be.{images}"
            )
        if places != given:
            kind = {2: "sample", 3: "step"}.get(len(shape), "pixel")
            raise BadFormatError(
                f"it needs one class number for each {kind} of its {input_text(self.input)}, not "
                f"{shape_text(labels[1:])} values a sample. For one-hot labels, pass y.argmax(axis=-1)."
            )
        if isinstance(self.target, Tensor) and self.target._pixels:
            raise BadFormatError("its labels are images of uint8, which are divided by 255. Pass y[..., 0] instead.")
        if self.class_weights is not None and len(self.class_weights) != self.classes:
            raise BadFormatError(
                f"it has {len(self.class_weights)} class_weights, but its {input_text(self.input)} scores "
                f"{self.classes} classes."
            )
        for split, values in known_values(self.target).items():
            if (bad := values[~(numbered_below(values, self.classes) | (values == self.ignore))]).size:
                raise BadFormatError(
                    f"the {split} set has the label {bad[0]:g}, but its {input_text(self.input)} scores "
                    f"the classes 0 to {self.classes - 1}. Number the classes from 0, with an output for each."
                )

    def numpy_loss(self, x: Values, target: Values, inside: Values) -> tuple[dict[str, Values], Values]:
        x, target = x.reshape(len(x), -1, self.classes), target.reshape(len(x), -1)
        asked, valid = inside & (target != self.ignore), numbered_below(target, self.classes)
        scored, labels = asked & valid, np.where(valid, target, 0).astype(int)
        weights = np.asarray(self.class_weights or np.ones(self.classes), x.dtype)
        hot = labels[..., None] == np.arange(self.classes)
        wanted = weights * (hot * (1 - self.smoothing) + self.smoothing / self.classes).astype(x.dtype)
        shifted = x - x.max(axis=-1, keepdims=True)
        surprises = np.log(np.exp(shifted).sum(axis=-1, keepdims=True)) - shifted
        losses = (wanted * np.where(hot | bool(self.smoothing), surprises, 0)).sum(axis=-1)
        tallies = {
            "loss": np.where(scored, losses, 0),
            "weight": scored * weights[labels],
            "right": scored & (x.argmax(axis=-1) == labels),
            "scored": scored,
            "bad": asked & ~valid,
        }
        return tallies, np.where(scored[..., None], softmax(x) * wanted.sum(axis=-1, keepdims=True) - wanted, 0)

    def loss_launches(self, target: Target) -> Iterator[Launch]:
        batch = self.input.shape[0]
        places = self.target.size // batch
        weights = None if self.class_weights is None else Array(np.array(self.class_weights, np.float32))
        # Unless every label weighs the same, the mean's divisor has to be found first.
        uneven = weights or self._lengths or self.ignore is not None
        row_weights = Array.temporary([batch]) if uneven else None
        labelling, alone = [self.target, self.live, self._lengths, weights], 4 * places >= self.classes
        constants = {
            "PLACES": places,
            "CLASSES": self.classes,
            "TARGET_TYPE": kernel_type(self.target),
            "RAGGED": self._lengths is not None,
            "WEIGHTED": weights is not None,
            "TOTAL_CLASS_WEIGHT": float(sum(self.class_weights or [self.classes])),
            "IGNORED(label)": "false" if self.ignore is None else f"((label) == {self.ignore})",
            "SMOOTHING": self.smoothing,
            "UNEVEN": row_weights is not None,
            "ONE_ITEM_A_PLACE": alone,
        }
        file = "losses/cross_entropy.cl"
        if row_weights is not None:
            grid = teams(target, batch, places)
            yield Launch(file, "weigh", grid=grid, reads=labelling, writes=[row_weights], constants=constants)
        yield Launch(
            file,
            grid=teams(target, batch, places if alone else self.classes),
            reads=[*labelling, row_weights, self.input],
            updates=[self.totals],
            writes=[self.tallies, self.input_gradient],
            constants=constants,
        )

    def predictions(self, output: Values) -> Values:
        """The probability of each class."""
        return softmax(output)

    def _output_for(self, predictions: Values) -> Values:
        logarithms: Values = np.log(np.maximum(predictions, np.finfo(np.float32).tiny))
        return logarithms

    def _labels_text(self) -> str:
        return f"its classes, 0 to {self.classes - 1}"
