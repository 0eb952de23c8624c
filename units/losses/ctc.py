"""Connectionist temporal classification (Graves et al., 2006)."""

from __future__ import annotations

from typing import NoReturn

import numpy as np

from veles_lite import ops, settings
from veles_lite.errors import BadFormatError, blame, shape_text
from veles_lite.ops import Value
from veles_lite.units.batches.tensor import array_text, known_values, numbered_below, steps_of
from veles_lite.units.layers.activations import Softmax
from veles_lite.units.losses.loss import Loss
from veles_lite.units.losses.tallies import Terms

# The logarithm of no chance. With -inf, gradients would be NaN.
_NEVER = -1e30
_NEEDS = "A target needs a step for each label, and one more between two equal ones."


class CTC(Loss):
    """For labels that aren't aligned with the steps, as in speech. The input is (batch, time, classes) scores.

    The target is `Sequences` of labels, or rows that end in -1. The class `blank` stands for no label. As in PyTorch,
    each sample's negative log-likelihood is divided by its number of labels.

    Examples:
        >>> round(CTC()(np.zeros((1, 2, 2)), np.array([[1, -1]])), 3)
        0.288
    """

    MAPPING = ("ctc",)
    INCLUDES = Softmax
    ALIGNS_ITS_TARGET = True

    def __init__(self, blank: int = 0, *, name: str | None = None, force_numpy: bool = False) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        with blame(self):
            self.blank = settings.integer("blank", blank, 0)

    def forward(self, scores: Value, target: Value) -> Value:
        (log_p, inside), labels = ops.padded(ops.log_softmax(scores)), _labels(target)
        counts, repeats = ops.sum(labels >= 0, axis=1), labels == _shifted(labels, -1)
        chosen = ops.take_along_axis(log_p, ops.clip(labels, 0, scores.shape[-1] - 1)[:, None], axis=-1)

        def step(paths: tuple[Value, Value], given: tuple[Value, Value, Value]) -> tuple[tuple[Value, Value], None]:
            """The log-probabilities of having come to the blank before each label, and to that label."""
            (at_blank, at_label), (blank, label, is_a_step) = paths, given
            ready = _log_add(at_blank, _shifted(at_label, _NEVER))
            label += _log_add(at_label, ops.where(repeats, at_blank, ready))
            return (ops.where(is_a_step, ready + blank, at_blank), ops.where(is_a_step, label, at_label)), None

        places, never = ops.arange(labels.shape[1]), ops.full(labels.shape, _NEVER)
        steps = log_p[..., self.blank, None], chosen, inside[..., None]
        (at_blank, at_label), _ = ops.scan(step, (ops.where(places == 0, 0, never), never), steps, axis=1)
        ends = ops.where(places == counts[:, None], _log_add(at_blank, _shifted(at_label, _NEVER)), 0)
        return -ops.sum(ends, axis=1) / ops.maximum(counts, 1)

    def predict(self, scores: Value) -> Value:
        """The probability of each class at each step."""
        return ops.softmax(scores)

    def terms_of(self, scores: Value, target: Value) -> Terms:
        labels = _labels(target)
        given, before = labels >= 0, _shifted(labels, self.blank)
        unknown = (labels < -1) | (labels >= scores.shape[-1]) | (labels == self.blank) | (given & (before < 0))
        needed = ops.sum(given, axis=1) + ops.sum(given & (labels == before), axis=1)
        invalid = ops.any(unknown, axis=1) | (needed > ops.lengths(scores))
        return Terms(ops.where(invalid, 0, self.forward(scores, target)), invalid=invalid)

    def check_target(self) -> None:
        shape = self.input.shape
        if len(shape) != 3 or len(self.target.shape) != 2 or self.target.dtype.kind == "f" or self.blank >= shape[-1]:
            raise BadFormatError(
                f"it needs (batch, time, classes) scores with a class {self.blank}, and (batch, labels) integers, not "
                f"a {array_text(self.input)} and {shape_text(self.target.shape)} of {self.target.dtype.name}."
            )
        for split, labels in () if steps_of(self.target) else known_values(self.target).items():
            if (bad := labels[(labels == self.blank) | ~(numbered_below(labels, shape[-1]) | (labels == -1))]).size:
                raise BadFormatError(f"the {split} set has the label {bad[0]}. {self._rule()}")
            needed = np.sum(labels >= 0, axis=1) + np.sum((labels[:, 1:] == labels[:, :-1]) & (labels[:, 1:] >= 0), 1)
            if needed.max() > shape[1]:
                raise BadFormatError(
                    f"sample {needed.argmax()} of the {split} set needs {needed.max()} steps, but its "
                    f"{array_text(self.input)} has {shape[1]}. {_NEEDS}"
                )

    def refuse_labels(self, count: float) -> NoReturn:
        with blame(self):
            raise BadFormatError(f"{count:.0f} of its targets can't fit their scores. {_NEEDS} {self._rule()}")

    def _rule(self) -> str:
        return f"Labels are the classes 0 to {self.input.shape[-1] - 1} but for the blank {self.blank}, and -1 pads."


def _labels(target: Value) -> Value:
    """With at least one -1 after each sample's last."""
    labels, inside = ops.padded(ops.astype(target, ops.int32))
    return ops.concatenate([ops.where(inside, labels, -1), ops.full((len(labels), 1), -1, ops.int32)], axis=1)


def _shifted(x: Value, first: float) -> Value:
    return ops.concatenate([ops.full((len(x), 1), first, x.dtype), x[:, :-1]], axis=1)


def _log_add(a: Value, b: Value) -> Value:
    """log(exp(a) + exp(b)), whose gradient is right in a tie too."""
    larger, smaller = ops.where(a > b, a, b), ops.where(a > b, b, a)
    return larger + ops.log1p(ops.exp(smaller - larger))
