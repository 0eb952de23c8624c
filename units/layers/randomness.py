"""Dropout and augmentation: layers that disturb a batch in training, and otherwise pass it on."""

import numpy as np

from veles_lite import ops, settings
from veles_lite.array import Array
from veles_lite.errors import BadFormatError, blame
from veles_lite.ops import Value
from veles_lite.ops.graph import input_text
from veles_lite.ops.random import move
from veles_lite.settings import Pair, Size
from veles_lite.units.layers.layer import Layer


class Disturbing(Layer):
    STATE = ("draws",)

    def __init__(self, *, name: str | None = None, force_numpy: bool = False) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        self.draws = Array.zeros([1], np.int32)
        """How many training batches it has seen."""


class Dropout(Disturbing):
    """Zeroes each value with this `probability`, and scales the others up to keep the mean."""

    MAPPING = ("dropout",)

    def __init__(self, probability: float = 0.5, *, name: str | None = None, force_numpy: bool = False) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        with blame(self):
            self.probability = settings.number("probability", probability, below=1)

    def forward(self, x: Value) -> Value:
        if not self.training:
            return x
        stays = ops.uniform(x.shape) >= round(self.probability * 2**24) / 2**24
        return ops.where(stays, x * (1 / (1 - self.probability)), 0)


class Augmentation(Disturbing):
    """Mirrors or shifts each image by its own draw."""

    flips: tuple[bool, bool] = False, False
    shifts: Pair = 0, 0

    def forward(self, x: Value) -> Value:
        if x.ndim != 4:
            raise BadFormatError(f"it needs (batch, rows, columns, channels), not a {input_text(x)}.")
        return move(ops.astype(x, ops.float32), self.flips, self.shifts) if self.training else x


class RandomFlip(Augmentation):
    """Mirrors half of the images left to right, and with `vertical` half of them top to bottom."""

    MAPPING = ("random_flip",)
    NAME = "flip"

    def __init__(
        self, *, horizontal: bool = True, vertical: bool = False, name: str | None = None, force_numpy: bool = False
    ) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        self.flips = bool(vertical), bool(horizontal)


class RandomShift(Augmentation):
    """Moves each image by up to so many `pixels` either way, an int or (rows, columns). Zeros come in."""

    MAPPING = ("random_shift",)
    NAME = "shift"

    def __init__(self, pixels: Size = 2, *, name: str | None = None, force_numpy: bool = False) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        with blame(self):
            self.shifts = settings.pair("pixels", pixels, least=0)
