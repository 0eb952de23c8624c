"""A loaded model as a stage."""

from typing import Any

import numpy as np

from veles_lite.array import Values
from veles_lite.data.preprocessing import ImageFormat
from veles_lite.errors import BadFormatError
from veles_lite.trees import map_leaves
from veles_lite.units.pipelines.outlets import HostUnit, owned

# Filters overshoot a little, but nothing that is meant to lie between 0 and 1 gets this far.
_BEYOND_WHITE = 2
_WHITE = 2**16 - 1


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
        values, images = owned(self.input), self.model.signature.preprocessing.images
        is_a_stack = False
        if isinstance(values, np.ndarray) and images:
            is_a_stack = _is_a_stack(values, images)
            batch: Any = self._as_images(values if is_a_stack else values[None], images)
        else:
            batch = [values] if isinstance(values, str) else map_leaves(lambda x: np.asarray(x)[None], values)
        predictions = self.model.predict(batch)
        self.give(predictions if is_a_stack else map_leaves(lambda y: y[0], predictions))

    def _as_images(self, batch: Values, images: ImageFormat) -> Values:
        """`predict` takes integers as it takes files. Floats that were filtered from such should fare alike."""
        if batch.dtype.kind != "f":
            return batch
        read_as = getattr(self.read, "dtype", None)
        if read_as in (np.uint8, np.uint16):
            batch = self._up_to_one(batch, np.iinfo(read_as).max)
        laid_out = batch if batch.ndim != 3 else batch[:, None] if images.channels_first else batch[..., None]
        keeps_its_size = laid_out.shape[1:] == images.shape or getattr(self.model, "keeps_sizes", False)
        if keeps_its_size or read_as not in (np.uint8, np.uint16) or not np.isfinite(batch).all():
            return laid_out
        return np.asarray(np.rint(np.clip(batch, 0, 1) * _WHITE), np.uint16)  # only integers are resized

    def _up_to_one(self, pixels: Values, white: int) -> Values:
        """A model takes floats with 1 as white, but a filter leaves an integer frame's counts as they are.

        The first item shows which it is, so that a dark frame is scaled as the others are.
        """
        peak = pixels.max()
        if self._is_in_counts is None:
            self._is_in_counts = bool(peak > _BEYOND_WHITE)
        if peak > _BEYOND_WHITE and not self._is_in_counts:
            raise BadFormatError(
                f"it takes floats from 0 to 1, as the first item had, but this one has {peak:g}. "
                f"Divide by {white} in a stage before it."
            )
        return pixels / white if self._is_in_counts else pixels


def _is_a_stack(values: Values, images: ImageFormat) -> bool:
    """Whether its first axis has planes, each of which is a sample."""
    if images.planes > 1 or values.ndim != 3:
        return images.planes == 1 and values.ndim == 4
    return values.shape[-1] not in (1, 3, 4, images.channels) and values.shape[0] != images.channels
