"""Layers that a Training would run without a word, but wrongly."""

import math
from collections.abc import Sequence

from veles_lite.data.dataset import Dataset
from veles_lite.errors import BadFormatError, GraphError
from veles_lite.units.batches.tensor import Targets, parts_of
from veles_lite.units.layers.augmentation import Geometric, Mixup
from veles_lite.units.layers.holdings import sub_layers
from veles_lite.units.layers.layer import Layer
from veles_lite.units.layers.recurrent import Recurrence
from veles_lite.units.losses.loss import Loss


def require_suitable(layers: Sequence[Layer], loss: Loss) -> None:
    """Raises if an initialized layer or loss would train wrongly in a Training."""
    for layer in layers:
        for part in (layer, *sub_layers(layer).values()):
            if problem := _problem(part, layer, loss):
                raise GraphError(f"{part}: {problem}")


def require_aligned_targets(data: Dataset, loss: Loss) -> None:
    for key, (head, _) in loss.heads().items():
        if (reason := data.transcripts.get(key) or data.transcripts.get("")) and not head.ALIGNS_ITS_TARGET:
            raise BadFormatError(f"{reason} For labels that don't go step by step, use the loss CTC.")


def _problem(part: Layer, unit: Layer, loss: Loss) -> str | None:
    arrived: Targets = getattr(loss.input, "targets", Targets())
    if isinstance(part, Recurrence) and part.carry:
        return "a Training's batches don't continue each other. Pass carry=True to calls instead."
    if isinstance(part, Mixup) and (part is not unit or arrived.fractions is None):
        return "the loss can't learn how it mixed the samples. Put it in the Training's own list of layers."
    if isinstance(part, Mixup) and loss.weights is not None:
        return "it can't mix samples that have weights."
    for head, _ in loss.heads().values() if isinstance(part, Geometric) else ():
        by_pixel = any(len(x.shape) == 4 and math.prod(x.shape[1:3]) > 1 for x in parts_of(head.input).values())
        for target in parts_of(head.target).values():
            moved = part is unit and arrived.versions.get(target, [target])[0] is not target
            is_an_image = len(target.shape) > 2 and math.prod(target.shape[1:3]) > 1
            if not moved and is_an_image and (by_pixel or part is not unit):
                return (
                    "it moves each image, but can't move its target, which goes pixel by pixel. For that it must be in "
                    "the Training's own list of layers, where the images have the target's size."
                )
    return None
