"""Layers that disturb a batch in training, and otherwise pass it on."""

import numpy as np

from veles_lite import ops, settings
from veles_lite.array import Array
from veles_lite.errors import blame
from veles_lite.ops import Value
from veles_lite.units.layers.layer import Layer


class RandomLayer(Layer):
    STATE = ("draws",)

    def __init__(self, *, name: str | None = None, force_numpy: bool = False) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        self.draws = Array.zeros([1], np.int32)
        """How many training batches it has seen."""


class Dropout(RandomLayer):
    """Zeroes each value with this `probability`, and scales the others up to keep the mean.

    Examples:
        >>> np.unique(Dropout(0.5)(np.ones((1, 99)), training=True)).tolist()
        [0.0, 2.0]
    """

    MAPPING = ("dropout",)

    def __init__(self, probability: float = 0.5, *, name: str | None = None, force_numpy: bool = False) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        with blame(self):
            self.probability = settings.number("probability", probability, below=1)

    def forward(self, x: Value) -> Value:
        return dropped(x, self.probability) if self.training else x


def dropped(x: Value, probability: float) -> Value:
    stays = ops.uniform(x.shape) >= round(probability * 2**24) / 2**24
    return ops.where(stays, x * (1 / (1 - probability)), 0)
