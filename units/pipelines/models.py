"""A loaded model as a stage."""

from typing import Any

import numpy as np

from veles_lite.array import Values
from veles_lite.errors import BadFormatError
from veles_lite.trees import map_leaves
from veles_lite.units.pipelines.outlets import HostUnit, owned

# Filters overshoot a little, but nothing that is meant to lie between 0 and 1 gets this far.
_BEYOND_WHITE = 2


class ModelStage(HostUnit):
    """Gives what `predict` does for an item as one sample, so the model's preprocessing applies."""

    TRANSIENT = ("model",)

    input: Any
    read: Any
    """The item's values as the source gave them."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self._is_in_counts: bool | None = None

    def run(self) -> None:
        values, signature = owned(self.input), self.model.signature
        if isinstance(values, np.ndarray) and (images := signature.preprocessing.images):
            if values.ndim == 2:
                values = values[None] if images.channels_first else values[..., None]
            values = self._as_an_image(values)
        batch = [values] if isinstance(values, str) else map_leaves(lambda x: np.asarray(x)[None], values)
        self.give(map_leaves(lambda y: y[0], self.model.predict(batch)))

    def _as_an_image(self, pixels: Values) -> Values:
        """A model takes floats with 1 as white, but a filter leaves an integer frame's counts as they are.

        The first item shows which it is, so that a dark frame is scaled as the others are.
        """
        if pixels.dtype == np.uint16:
            return pixels.astype(np.float32) / np.iinfo(np.uint16).max
        read_as = getattr(self.read, "dtype", None)
        if pixels.dtype.kind != "f" or read_as not in (np.uint8, np.uint16):
            return pixels
        white, peak = np.iinfo(read_as).max, pixels.max()
        if self._is_in_counts is None:
            self._is_in_counts = bool(peak > _BEYOND_WHITE)
        if peak > _BEYOND_WHITE and not self._is_in_counts:
            raise BadFormatError(
                f"it takes floats from 0 to 1, as the first item had, but this one has {peak:g}. "
                f"Divide by {white} in a stage before it."
            )
        return pixels / white if self._is_in_counts else pixels
