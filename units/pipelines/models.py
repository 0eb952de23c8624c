"""A loaded model as a stage."""

from typing import Any

import numpy as np

from veles_lite.array import Values
from veles_lite.data.preprocessing import ImageFormat
from veles_lite.errors import BadFormatError
from veles_lite.trees import leaves_of, map_leaves
from veles_lite.units.pipelines.outlets import HostUnit, owned

# Filters overshoot a little, but nothing that is meant to lie between 0 and 1 gets this far.
_BEYOND_WHITE = 2
_WHITE = 2**16 - 1
_REMEDY = "Let the source's `read` give floats with 1 as white, which reach the model unscaled."


class ModelStage(HostUnit):
    """Gives what `predict` does for an item as one sample, so the model's preprocessing applies."""

    TRANSIENT = ("model",)

    input: Any
    read: Any
    """The item's values as the source gave them."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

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
            _require_counts(batch, self.read)
            batch = batch / np.iinfo(read_as).max
        elif batch.max() > _BEYOND_WHITE and any(map(_is_in_counts, leaves_of(self.read))):
            raise BadFormatError(f"it gets floats up to {batch.max():g}, and can't tell which is white. {_REMEDY}")
        laid_out = batch if batch.ndim != 3 else batch[:, None] if images.channels_first else batch[..., None]
        keeps_its_size = laid_out.shape[1:] == images.shape or getattr(self.model, "keeps_sizes", False)
        if keeps_its_size or read_as not in (np.uint8, np.uint16) or not np.isfinite(batch).all():
            return laid_out
        return np.asarray(np.rint(np.clip(batch, 0, 1) * _WHITE), np.uint16)  # only integers are resized


def _is_in_counts(values: object) -> bool:
    return isinstance(values, np.ndarray) and values.ndim > 1 and values.dtype in (np.uint8, np.uint16)


def _require_counts(floats: Values, frame: Values) -> None:
    """A dark frame stays as bright as it was under a filter. One that a stage has divided doesn't."""
    if 0 < floats.max() <= _BEYOND_WHITE and np.abs(floats).mean() < frame.mean() / 2:
        raise BadFormatError(
            f"it takes floats from a {frame.dtype} source as counts, with {np.iinfo(frame.dtype).max} as white, but "
            f"these end at {floats.max():.3g}, so a stage may have scaled them. {_REMEDY}"
        )


def _is_a_stack(values: Values, images: ImageFormat) -> bool:
    """Whether its first axis has planes, each of which is a sample."""
    if images.planes > 1 or values.ndim != 3:
        return images.planes == 1 and values.ndim == 4
    return values.shape[-1] not in (1, 3, 4, images.channels) and values.shape[0] != images.channels
