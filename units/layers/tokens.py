"""The layers at the two ends of a transformer."""

from __future__ import annotations

from veles_lite import ops, settings
from veles_lite.errors import blame
from veles_lite.ops import Value
from veles_lite.units.batches.tensor import Tensor
from veles_lite.units.layers.holdings import normal
from veles_lite.units.layers.layer import Layer
from veles_lite.units.layers.positions import require_sequences


class ClassToken(Layer):
    """Puts a step of trained `weights` before each sequence.

    Examples:
        >>> ClassToken()(np.ones((2, 5, 8))).shape
        (2, 6, 8)
    """

    MAPPING = ("class_token",)
    STATE = TRAINED = ("weights",)

    weights: Tensor

    def forward(self, x: Value) -> Value:
        longer = ops.pad(require_sequences(x), ((0, 0), (1, 0), (0, 0)))
        is_first = (ops.arange(longer.shape[1]) == 0)[:, None]
        return ops.where(is_first, self.parameter("weights", x.shape[2], init=normal(0.02)), longer)


class FirstStep(Layer):
    """The first step of (batch, time, features), where a class token sums a sequence up.

    Examples:
        >>> FirstStep()(np.ones((2, 5, 8))).shape
        (2, 8)
    """

    MAPPING = ("first_step",)

    def forward(self, x: Value) -> Value:
        return require_sequences(x)[:, 0]


class Unembedding(Layer):
    """x @ weights.T, a score for each of so many `tokens`. Its weights can be those of an `Embedding`."""

    MAPPING = ("unembedding",)
    STATE = TRAINED = ("weights",)

    weights: Tensor

    def __init__(self, tokens: int, *, name: str | None = None, force_numpy: bool = False) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        with blame(self):
            self.tokens = settings.integer("tokens", tokens)

    def forward(self, x: Value) -> Value:
        return x @ self.parameter("weights", (self.tokens, x.shape[-1]), init=normal(0.02)).T
