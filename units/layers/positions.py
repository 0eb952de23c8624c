"""Layers that tell each step where in its sequence it stands."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from veles_lite import ops, settings
from veles_lite.errors import BadFormatError, blame
from veles_lite.ops import Value
from veles_lite.ops.graph import input_text
from veles_lite.ops.sizes import time_of
from veles_lite.units.batches.tensor import Tensor
from veles_lite.units.layers.holdings import normal
from veles_lite.units.layers.layer import Layer


class LearnedPositions(Layer):
    """Adds a row of `weights`, which are (max_length, features), to each step of (batch, time, features).

    Examples:
        >>> LearnedPositions(max_length=64)(np.ones((2, 5, 8))).shape
        (2, 5, 8)
    """

    MAPPING = ("learned_positions",)
    NAME = "positions"
    STATE = TRAINED = ("weights",)

    weights: Tensor

    def __init__(self, max_length: int, *, name: str | None = None, force_numpy: bool = False) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        with blame(self):
            self.max_length = settings.integer("max_length", max_length)

    def forward(self, x: Value) -> Value:
        _require_room(require_sequences(x), self.max_length)
        weights = self.parameter("weights", (self.max_length, x.shape[2]), init=normal(0.02))
        places = ops.arange(x.shape[1])
        if time_of(x.shape) is not None:
            places = ops.broadcast_to(places, x.shape[:2])  # so that the gradient knows each sample's padding
        # Only padding can lie past the table's end.
        padded = x.padded_shape[1] > self.max_length
        return x + ops.take(weights, ops.minimum(places, self.max_length - 1) if padded else places, axis=0)


class UnpaddedPositions(Layer):
    """RoBERTa's: a row of `weights` for each of (batch, time) tokens, by how many up to it aren't among the `pads`.

    A pad within a text gets the first row.
    """

    MAPPING = ("unpadded_positions",)
    NAME = "positions"
    STATE = TRAINED = ("weights",)

    weights: Tensor

    def __init__(
        self, max_length: int, features: int, pads: Sequence[int], *, name: str | None = None, force_numpy: bool = False
    ) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        with blame(self):
            self.max_length = settings.integer("max_length", max_length)
            self.features = settings.integer("features", features)
            self.pads = tuple(settings.integer("each of pads", pad, least=0) for pad in pads)

    def forward(self, x: Value) -> Value:
        if x.ndim != 2:
            raise BadFormatError(f"it needs (batch, time) tokens, not a {input_text(x)}.")
        _require_room(x, self.max_length)
        weights = self.parameter("weights", (1 + self.max_length, self.features), init=normal(0.02))
        counted = ops.ones_like(x)
        for pad in self.pads:
            counted = ops.where(x == pad, 0, counted)
        places = ops.cumulative_sum(counted, axis=1) * counted
        return ops.take(weights, ops.astype(ops.clip(places, 0, self.max_length), ops.int32), axis=0)


def _require_room(x: Value, max_length: int) -> None:
    steps, too_long = time_of(x.shape), f"is longer than its {max_length:,} positions."
    if steps is not None:
        steps.refuse(steps.table > max_length, too_long)
    elif x.shape[1] > max_length:
        raise BadFormatError(f"its {input_text(x)} {too_long}")


class PeriodicPositions(Layer):
    """Its wavelengths run from 2π to 2π × base."""

    NAME = "positions"

    def __init__(self, base: float = 10000.0, *, name: str | None = None, force_numpy: bool = False) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        with blame(self):
            self.base = settings.number("base", base, least=1)


class SinusoidalPositions(PeriodicPositions):
    """Adds sin(t / base ** (2i / features)) to feature 2i of step t, and the cosine to feature 2i + 1.

    Examples:
        >>> SinusoidalPositions()(np.zeros((1, 2, 2))).round(2).tolist()
        [[[0.0, 1.0], [0.84, 0.54]]]
    """

    MAPPING = ("sinusoidal_positions",)

    def forward(self, x: Value) -> Value:
        features = np.arange(require_sequences(x).shape[2])
        angles = ops.arange(x.shape[1])[:, None] * self.base ** -(features // 2 * 2 / len(features))
        return x + ops.where(features % 2 == 0, ops.sin(angles), ops.cos(angles))


class RotaryPositions(PeriodicPositions):
    """Turns features i and i + head_dim / 2 of step t, as a pair, by the angle t / base ** (2i / head_dim).

    It is for queries and keys, as (batch, heads, time, head_dim) or (batch, time, head_dim).

    Examples:
        >>> RotaryPositions()(np.array([[[1.0, 0], [1, 0]]])).round(2).tolist()
        [[[1.0, 0.0], [0.54, 0.84]]]
    """

    MAPPING = ("rotary_positions",)

    def forward(self, x: Value) -> Value:
        return rotated(x if x.ndim == 4 else require_sequences(x), self.base)


def rotated(x: Value, base: float) -> Value:
    if x.shape[-1] % 2:
        raise BadFormatError(f"rotary positions need an even head_dim, not {x.shape[-1]}.")
    first, second = ops.split(x, 2, axis=-1)
    angles = ops.arange(x.shape[-2])[:, None] * base ** -(np.arange(first.shape[-1]) / first.shape[-1])
    cosines, sines = ops.cos(angles), ops.sin(angles)
    return ops.concatenate([first * cosines - second * sines, second * cosines + first * sines], axis=-1)


def require_sequences(x: Value) -> Value:
    if x.ndim != 3:
        hint = " For tokens, put an Embedding before it." if x.ndim == 2 else ""
        raise BadFormatError(f"it needs (batch, time, features), not a {input_text(x)}.{hint}")
    return x
