"""What a loss adds up for each row of a batch, and the means that come of it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from veles_lite import ops
from veles_lite.array import Values
from veles_lite.errors import BadFormatError
from veles_lite.ops import Value
from veles_lite.ops.elementwise import as_float
from veles_lite.ops.graph import Operand
from veles_lite.ops.reductions import count
from veles_lite.ops.steps import Steps
from veles_lite.ops.views import with_shape

if TYPE_CHECKING:
    from veles_lite.units.losses.loss import Loss

TALLIES = ("loss", "weight", "correct", "total", "invalid")
"""The columns of each output's loss, and then of each added loss."""
WEIGHT = TALLIES.index("weight")
MAIN = "output"
"""What the only output is called, beside added losses."""


@dataclass(frozen=True)
class Score:
    """Means over a pass."""

    loss: float
    accuracy: float | None
    others: Mapping[str, float | None] = field(default_factory=dict)
    """By name: each of several losses, their accuracies, and metrics."""

    def figures(self) -> dict[str, float | None]:
        return {"loss": self.loss, "accuracy": self.accuracy, **self.others}

    def with_metrics(self, metrics: Mapping[str, float | None]) -> Score:
        others = {**self.others, **metrics}
        return Score(self.loss, others.pop("accuracy", self.accuracy), others)


@dataclass(frozen=True, eq=False)
class Terms:
    """What is tallied, each shaped like `loss`. Without a `weight` or a `total`, every term counts once."""

    loss: Value
    weight: Value | None = None
    correct: Value | None = None
    total: Value | None = None
    invalid: Value | None = None

    def by_sample(self, rows: int, *, is_weighted: bool) -> Terms:
        """One number for the whole batch counts as that of each of its samples."""
        loss = self.loss
        if not isinstance(loss, Value) or loss.padded_shape[:1] not in ((), (rows,)):
            raise BadFormatError(f"its forward must give one number, or a value for each sample, not {loss!r}.")
        if loss.ndim:
            return self
        if is_weighted:
            raise BadFormatError("with sample weights or mixup, its forward must give a value for each sample.")
        return Terms(ops.broadcast_to(loss, (rows,)))

    def measure(self) -> object:
        """Terms of the same measure have denominators that are in proportion, whatever the batch."""
        if self.weight is not None:
            return object()
        return [size.key for size in self.loss.shape if isinstance(size, Steps)]

    def weighted(self, weights: Value) -> Terms:
        """By a weight for each sample."""
        each = self._spread(weights)
        weight, total = (each if term is None else each * term for term in (self.weight, self.total))
        return Terms(
            each * self.loss, weight, None if self.correct is None else each * self.correct, total, self.invalid
        )

    def mixed(self, partners: Terms, fractions: Value) -> Terms:
        """Mixup's: each sample counts for its fraction by its own target, and for the rest by its partner's."""
        own = self._spread(fractions)
        ours, theirs = self.weight, partners.weight
        weight = None if ours is None or theirs is None else own * ours + (1 - own) * theirs
        return replace(self, loss=own * self.loss + (1 - own) * partners.loss, weight=weight)

    def denominator(self) -> Value:
        weight = count(self.loss.shape, range(self.loss.ndim)) if self.weight is None else ops.sum(self.weight)
        return with_shape(as_float(weight), ())

    def row_sums(self) -> list[Operand]:
        shape, axes = self.loss.shape, range(1, self.loss.ndim)
        places = as_float(count(shape, axes))
        places = with_shape(places, (shape[0], 1)) if places.ndim else places
        defaults: list[Operand] = [0.0, places, 0.0, places, 0.0]
        return [
            default if term is None else ops.sum(as_float(term), axes)[:, None]
            for term, default in zip(vars(self).values(), defaults, strict=True)
        ]

    def _spread(self, values: Value) -> Value:
        return ops.broadcast_to(ops.expand_dims(values, range(1, self.loss.ndim)), self.loss.shape)


def tallied(found: Sequence[Terms], rows: int) -> Value:
    """So many rows, of which those past the batch are zero."""
    sums = [column for terms in found for column in terms.row_sums()]
    tallies, column = ops.zeros((found[0].loss.shape[0], len(sums))), ops.arange(len(sums))
    for place, values in enumerate(sums):
        tallies = ops.where(column == place, values, tallies)
    tallies = with_shape(tallies, (len(tallies), len(sums)))
    return tallies if len(tallies) == rows else ops.pad(tallies, [(0, rows - len(tallies)), (0, 0)])


class TallyColumns:
    """Which losses the columns belong to."""

    def __init__(self, heads: Mapping[str, tuple[Loss, float]], added: Sequence[str]) -> None:
        self._losses, self.added = [loss for loss, _ in heads.values()], added
        self.names = [*(key or MAIN for key in heads), *added]
        self.weigh(heads)
        self.columns, self._plain = len(TALLIES) * len(self.names), "" in heads
        self.are_in_proportion = True
        """Whether the losses' denominators are, from batch to batch."""
        self.are_counted_ahead = False
        for name in {*added} & {key or MAIN for key in heads}:
            raise BadFormatError(f"a layer adds a loss named {name!r}, as an output is. Give it another name.")

    def weigh(self, heads: Mapping[str, tuple[Loss, float]]) -> None:
        self.factors = [factor for _, factor in heads.values()] + [1.0] * len(self.added)

    def score_of(self, tallies: Values) -> Score:
        sums = tallies.sum(axis=0, dtype=float).reshape(len(self.names), -1).tolist()
        means = [loss / (weight or 1) for loss, weight, *_ in sums]
        others: dict[str, float | None] = {f"{name}_loss": mean for name, mean in zip(self.names, means, strict=True)}
        for name, loss, (_, _, correct, total, invalid) in zip(self.names, self._losses, sums, strict=False):
            if invalid:
                loss.refuse_labels(invalid)
            if loss.HAS_ACCURACY:
                others[f"{name}_accuracy"] = correct / (total or 1)
        whole = sum(factor * mean for factor, mean in zip(self.factors, means, strict=True))
        accuracy = others.pop(f"{MAIN}_accuracy", None) if self._plain else None
        return Score(whole, accuracy, {} if self._plain and not self.added else others)
