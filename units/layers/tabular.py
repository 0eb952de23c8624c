"""The two halves of a network for tables: an embedding of each column, and several perceptrons trained as one.

After RealMLP (Holzmüller et al., 2024), and TabM (Gorishniy et al., 2025). Stored models are made of them.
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


class TableLayer(Layer):
    """Takes a table's features, and knows which are `numbers` and which are the codes of `categories`."""

    _MAKES_WEIGHTS_LATE = True

    def __init__(
        self,
        numbers: Sequence[int],
        categories: Sequence[int],
        cardinalities: Sequence[int],
        *,
        name: str | None = None,
        force_numpy: bool = False,
    ) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        with blame(self):
            self.numbers, self.categories, self.cardinalities = (
                tuple(settings.integer("each index and cardinality", number, least=0) for number in given)
                for given in (numbers, categories, cardinalities)
            )

    def flags(self, features: int) -> list[int]:
        """The indices of all other features."""
        return sorted({*range(features)} - {*self.numbers, *self.categories})

    def _require_features(self, x: Value, *dimensions: int) -> None:
        if x.ndim not in dimensions or max((*self.numbers, *self.categories, -1)) >= x.padded_shape[-1]:
            raise BadFormatError(f"its feature indices don't fit its {input_text(x)}.")

    def _category_rows(self, x: Value) -> Value:
        """The categories' rows in one table that holds them all."""
        codes = ops.clip(ops.take(x, np.array(self.categories), axis=-1), 0, np.array(self.cardinalities) - 1.0)
        return ops.astype(codes + np.cumsum([0, *self.cardinalities[:-1]]), ops.int32)


def clipped_smoothly(numbers: Value) -> Value:
    """To within 3 of zero."""
    finite = ops.clip(numbers, -1e6, 1e6)
    return finite / ops.sqrt(1 + (finite / 3) ** 2)


class TableEmbedding(TableLayer):
    """Embeds a table's features, which are (batch, features). Those that it isn't told of pass unchanged.

    Args:
        numbers: The indices of numeric features. Each is clipped smoothly, and gets a periodic embedding.
        categories: The indices of features that hold category codes. Each gets a learned vector.
        cardinalities: The number of codes of each of those.
        frequency_count: The learned frequencies of each periodic embedding.
        frequency_scale: Their standard deviation at first.
        width: The size of each periodic embedding, or 0 for none.
    """

    MAPPING = ("table_embedding",)
    NAME = "embedding"

    def __init__(
        self,
        numbers: Sequence[int] = (),
        categories: Sequence[int] = (),
        cardinalities: Sequence[int] = (),
        *,
        frequency_count: int = 24,
        frequency_scale: float = 0.8,
        width: int = 8,
        name: str | None = None,
        force_numpy: bool = False,
    ) -> None:
        super().__init__(numbers, categories, cardinalities, name=name, force_numpy=force_numpy)
        with blame(self):
            self.frequency_count, self.width = (
                settings.integer("frequency_count", frequency_count),
                settings.integer("width", width, least=0),
            )
            self.frequency_scale = settings.number("frequency_scale", frequency_scale)

    def forward(self, x: Value) -> Value:
        self._require_features(x, 2)
        flags = self.flags(x.shape[1])
        parts = [ops.take(x, np.array(flags), axis=1)] if flags else []
        if self.numbers:
            clipped = clipped_smoothly(ops.take(x, np.array(self.numbers), axis=1))
            parts += [clipped, self._periodic(clipped)] if self.width else [clipped]
        if self.categories:
            # From zero, a category that training never meets stays neutral.
            vectors = self.parameter("vectors", (sum(self.cardinalities), 8), init=0)
            found = ops.take(vectors, self._category_rows(x), axis=0)
            parts.append(found.reshape(x.shape[0], -1))
        return ops.concatenate(parts, axis=1)

    def _periodic(self, numbers: Value) -> Value:
        shape = len(self.numbers), self.frequency_count
        frequencies = self.parameter(
            "frequencies", shape, init=lambda rng, size: rng.normal(0, self.frequency_scale, size)
        )
        phases = self.parameter("phases", shape, init=uniform(math.pi))
        weights = self.parameter("weights", (*shape, self.width), init=uniform(1 / math.sqrt(self.frequency_count)))
        waves = ops.cos(2 * math.pi * frequencies[:, None] * numbers.T[..., None] + phases[:, None])
        return (waves @ weights).swapaxes(0, 1).reshape(numbers.shape[0], -1)


class BatchEnsemble(Layer):
    """Perceptrons that share their `hidden` layers, each with its own scales and head. It gives their mean.

    Each member is to learn by itself. The members' mean loss is that of their mean plus their disagreement, which
    this layer adds in training: for `logits` a cross-entropy's, and otherwise a squared error's.
    """

    MAPPING = ("batch_ensemble",)
    NAME = "members"
    _MAKES_WEIGHTS_LATE = True

    def __init__(
        self,
        outputs: int,
        hidden: Sequence[int] = (256, 256),
        members: int = 8,
        *,
        logits: bool = False,
        dropout: float = 0.1,
        name: str | None = None,
        force_numpy: bool = False,
    ) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        with blame(self):
            self.outputs, self.members = settings.integer("outputs", outputs), settings.integer("members", members)
            self.hidden = tuple(settings.integer("each of hidden", width) for width in hidden)
            self.logits, self.dropout = bool(logits), settings.number("dropout", dropout, below=1)

    def forward(self, x: Value) -> Value:
        x = x[:, None] * self.parameter("input_scales", (self.members, x.shape[-1]), init=_signs)
        for number, width in enumerate(self.hidden):
            init = uniform(1 / math.sqrt(x.shape[-1]))
            x = x @ self.parameter(f"weights{number}", (x.shape[-1], width), init=init)
            x = ops.maximum(x + self.parameter(f"bias{number}", (self.members, width), init=init), 0)
            if self.training and self.dropout:
                x = ops.where(ops.uniform(x.shape) >= self.dropout, x / (1 - self.dropout), 0)
        heads = self.parameter("heads", (self.members, x.shape[-1], self.outputs), init=uniform(x.shape[-1] ** -0.5))
        each = (x.swapaxes(0, 1) @ heads).swapaxes(0, 1) + self.parameter("bias", self.outputs, init=0)
        mean = ops.mean(each, axis=1)
        if self.training:
            spread = ops.logsumexp(each, -1) - ops.logsumexp(mean, -1)[:, None] if self.logits else None
            self.add_loss("disagreement", (each - mean[:, None]) ** 2 if spread is None else spread)
        return mean


def _signs(random: np.random.Generator, shape: Shape) -> Values:
    return random.choice([-1.0, 1.0], shape)
