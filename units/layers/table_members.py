"""The members of the ensemble that `train` fits to a table: small perceptrons, and additive models.

The perceptrons lie side by side, as (folds, kinds), and share no weights. So all folds of a cross-validation train in
one pass. Inside the layers the batch is the last axis, which fills the vectors whatever the widths are.
"""

import math
from collections.abc import Sequence

import numpy as np

from veles_lite import ops, settings
from veles_lite.array import Shape, Values
from veles_lite.errors import BadFormatError, blame
from veles_lite.ops import Value
from veles_lite.ops.graph import input_text
from veles_lite.units.layers.holdings import uniform
from veles_lite.units.layers.layer import Layer
from veles_lite.units.layers.tabular import TableLayer, clipped_smoothly

_FREQUENCIES, _CATEGORY_WIDTH = 12, 8


class MemberEmbedding(TableLayer):
    """Embeds a table's features for each member, as (batch, folds, kinds, values).

    It takes (batch, features), or with a row for each fold (batch, folds, features). Numbers get periodic embeddings
    of this `width`, after RealMLP (Holzmüller et al., 2024). There is a kind for each of the `frequency_scales`: low
    frequencies make a smooth function of a number, and high ones can follow its steps.
    """

    MAPPING = ("member_embedding",)
    NAME = "embedding"

    def __init__(
        self,
        numbers: Sequence[int],
        categories: Sequence[int],
        cardinalities: Sequence[int],
        folds: int,
        frequency_scales: Sequence[float],
        width: int,
        *,
        name: str | None = None,
        force_numpy: bool = False,
    ) -> None:
        super().__init__(numbers, categories, cardinalities, name=name, force_numpy=force_numpy)
        with blame(self):
            self.folds, self.width = settings.integer("folds", folds), settings.integer("width", width, least=0)
            self.frequency_scales = settings.numbers("frequency_scales", frequency_scales)

    def scale_features(self, scales: Values) -> None:
        """Sets the first values of the learned scales, from one for each of (folds, kinds, features)."""
        sources = [*self.flags(scales.shape[-1]), *self.numbers]
        sources += [*np.repeat(self.numbers, self.width), *np.repeat(self.categories, _CATEGORY_WIDTH)]
        self.scales = scales[:, :, np.array(sources, int), None].astype(np.float32)

    def forward(self, x: Value) -> Value:
        self._require_features(x, 2, 3)
        rows = x if x.ndim == 3 else x[:, None]
        if rows.shape[1] not in (1, self.folds):
            raise BadFormatError(f"its {self.folds} folds don't fit its {input_text(x)}.")
        members, batch = (self.folds, len(self.frequency_scales)), x.shape[0]
        features, flags = rows.transpose(1, 2, 0)[:, None], self.flags(x.shape[-1])
        parts = [ops.take(features, np.array(flags), axis=2)] if flags else []
        if self.numbers:
            numbers = clipped_smoothly(ops.take(features, np.array(self.numbers), axis=2))
            parts += [numbers, self._periodic(numbers).reshape(*members, -1, batch)] if self.width else [numbers]
        if self.categories:
            parts.append(self._vectors(rows).reshape(*members, -1, batch))
        values = ops.concatenate([ops.broadcast_to(part, (*members, *part.shape[2:])) for part in parts], axis=2)
        return (values * self.parameter("scales", (*values.shape[:3], 1), init=1)).transpose(3, 0, 1, 2)

    def _periodic(self, numbers: Value) -> Value:
        each = self.folds, len(self.frequency_scales), len(self.numbers)
        frequencies = self.parameter("frequencies", (*each, _FREQUENCIES, 1), init=self._first_frequencies)
        phases = self.parameter("phases", (*each, _FREQUENCIES, 1), init=uniform(math.pi))
        weights = self.parameter("weights", (*each, self.width, _FREQUENCIES), init=uniform(0.3 / _FREQUENCIES**0.5))
        return weights @ ops.cos(2 * math.pi * frequencies * numbers[:, :, :, None] + phases)

    def _first_frequencies(self, random: np.random.Generator, shape: Shape) -> Values:
        return random.normal(0, np.reshape(self.frequency_scales, (-1, 1, 1, 1)), shape)

    def _vectors(self, rows: Value) -> Value:
        count, kinds = sum(self.cardinalities), len(self.frequency_scales)
        # From zero, a category that training never meets stays neutral.
        vectors = self.parameter("vectors", (self.folds, count, kinds, _CATEGORY_WIDTH), init=0)
        places = self._category_rows(rows) + (count * np.arange(self.folds, dtype=np.int32))[:, None]
        return ops.take(vectors.reshape(-1, kinds, _CATEGORY_WIDTH), places, axis=0).transpose(1, 3, 2, 4, 0)


class MemberPerceptrons(Layer):
    """A perceptron for each member: from (batch, folds, kinds, values) to (batch, folds, kinds, outputs)."""

    MAPPING = ("member_perceptrons",)
    NAME = "perceptrons"
    _MAKES_WEIGHTS_LATE = True

    def __init__(
        self, outputs: int, hidden: Sequence[int], *, name: str | None = None, force_numpy: bool = False
    ) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        with blame(self):
            self.outputs = settings.integer("outputs", outputs)
            self.hidden = tuple(settings.integer("each of hidden", width) for width in hidden)

    def forward(self, x: Value) -> Value:
        _require_members(x)
        members, x = x.shape[1:3], x.transpose(1, 2, 3, 0)
        for number, width in enumerate([*self.hidden, self.outputs]):
            x, init = ops.maximum(x, 0) if number else x, uniform(x.shape[2] ** -0.5)
            weights = self.parameter(f"weights{number}", (*members, width, x.shape[2]), init=init)
            x = weights @ x + self.parameter(f"bias{number}", (*members, width, 1), init=init)
        return x.transpose(3, 0, 1, 2)


class MemberSum(Layer):
    """The sum of (batch, folds, kinds, outputs) over the members, each times its entry of `shares`."""

    MAPPING = ("member_sum",)
    NAME = "sum"
    _MAKES_WEIGHTS_LATE = True

    def forward(self, x: Value) -> Value:
        _require_members(x)
        shares = self.parameter("shares", x.shape[1:3], init=1 / math.prod(x.shape[1:3]))
        return ops.sum(x * shares[:, :, None], axis=(1, 2))


class Additive(TableLayer):
    """Adds up a function of each feature of (batch, features): for a number, it has so many linear `pieces`.

    With a `ceiling`, the sum is a logarithm. It is cut off there, and the layer gives its exponential.
    """

    MAPPING = ("additive",)
    NAME = "additive"

    def __init__(
        self,
        numbers: Sequence[int],
        categories: Sequence[int],
        cardinalities: Sequence[int],
        outputs: int,
        pieces: int,
        ceiling: float | None = None,
        *,
        name: str | None = None,
        force_numpy: bool = False,
    ) -> None:
        super().__init__(numbers, categories, cardinalities, name=name, force_numpy=force_numpy)
        with blame(self):
            self.outputs, self.pieces = settings.integer("outputs", outputs), settings.integer("pieces", pieces)
            self.ceiling = None if ceiling is None else settings.number("ceiling", ceiling)

    def terms(self, x: Value, knots: Value) -> tuple[Value, Value | None]:
        """What it is linear in, and the categories' rows. `knots` are (numbers, pieces + 1), from least to most.

        The terms are a 1, the flags, the numbers, those clipped smoothly, and each number's ramps from knot to knot.
        """
        flags = self.flags(x.shape[1])
        parts = [ops.ones_like(x[:, :1]), *([ops.take(x, np.array(flags), axis=1)] if flags else [])]
        if self.numbers:
            numbers, least, most = ops.take(x, np.array(self.numbers), axis=1), knots[:, 0], knots[:, -1]
            # A trend goes on beyond what training saw, but a stray -999 mustn't take it along.
            parts += [ops.clip(numbers, 2 * least - most, 2 * most - least), clipped_smoothly(numbers)]
            starts, ends = clipped_smoothly(knots[:, :-1]), clipped_smoothly(knots[:, 1:])
            slopes = ops.where(ends - starts > 1e-4, 1 / ops.maximum(ends - starts, 1e-4), 0)
            parts.append(ops.clip((parts[-1][:, :, None] - starts) * slopes, 0, 1).reshape(x.shape[0], -1))
        return ops.concatenate(parts, axis=1), self._category_rows(x) if self.categories else None

    def forward(self, x: Value) -> Value:
        self._require_features(x, 2)
        shape = max(1, len(self.numbers)), self.pieces + 1
        knots = self.parameter("knots", shape, init=np.linspace(-2, 2, shape[1]) + np.zeros(shape), trainable=False)
        terms, rows = self.terms(x, knots)
        y = terms @ self.parameter("weights", (terms.shape[1], self.outputs), init=uniform(terms.shape[1] ** -0.5))
        if rows is not None:
            effects = self.parameter("effects", (sum(self.cardinalities), self.outputs), init=0)
            y = y + ops.sum(ops.take(effects, rows, axis=0), axis=1)
        return y if self.ceiling is None else ops.exp(ops.minimum(y, self.ceiling))


def _require_members(x: Value) -> None:
    if x.ndim != 4:
        raise BadFormatError(f"it needs (batch, folds, kinds, values), not a {input_text(x)}.")
