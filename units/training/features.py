"""Computing a frozen backbone's features once, so that epochs run only the layers after it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from veles_lite.array import Values
from veles_lite.data.dataset import Dataset
from veles_lite.data.files.spool import spooled, with_progress
from veles_lite.data.preprocessing import Preprocessing
from veles_lite.data.rows import Rows
from veles_lite.data.split import Split
from veles_lite.errors import GraphError
from veles_lite.flow.links import data_links
from veles_lite.flow.registry import is_built_in
from veles_lite.kernels.launch import ceil_div
from veles_lite.sequences import Sequences
from veles_lite.units.layers.augmentation import RandomFlip
from veles_lite.units.layers.holdings import holdings_of, tensors, whole_state
from veles_lite.units.layers.layer import Layer
from veles_lite.units.networks.network import Network
from veles_lite.units.networks.recorded import RecordedLayer

_SAMPLES_AT_ONCE, _FEWEST_STEPS = 256, 200


class FeatureCache:
    """The `backbone` is a leading RandomFlip and the frozen layers after it. The `head` is the rest."""

    def __init__(self, network: Network) -> None:
        layers = network.layers
        self._flip = layers[0] if type(layers[0]) is RandomFlip else None
        frozen = len([*itertools.takewhile(lambda layer: layer is self._flip or _is_fixed(layer), layers[:-1])])
        cuts = [cut for cut in range(1 + bool(self._flip), frozen + 1) if _separates(network, cut)]
        if not cuts:
            raise GraphError(
                "cache_features needs frozen, built-in layers at the start, and a layer to train after them. "
                "Of augmentations, only a RandomFlip can come before them."
            )
        self.unflipped: dict[str, Any] = {}
        """By split, features that are known already. They serve the next `dataset` alone."""
        last = layers[cuts[-1] - 1]
        self.backbone, self.head = network.leading_to(last), Network()
        for layer in layers[cuts[-1] :]:
            self.head.sources[layer] = [None if source is last else source for source in network.sources[layer]]

    def dataset(self, data: Dataset, predict: Callable[[Any], Any], batch_size: int) -> Dataset:
        """The train set comes in each of its flips. A small one is repeated, since its epochs cost next to nothing."""
        if any(split.is_a_stream or isinstance(split.x, dict) or split.y is None for split in data.splits.values()):
            raise GraphError("cache_features needs one input and its targets, and no stream of batches.")
        if not all(array.allocated for layer in self.backbone.layers for array in whole_state(layer).values()):
            raise GraphError("cache_features needs frozen layers that have their weights, such as a loaded model's.")
        flippable = [axis for axis, flips in enumerate(self._flip.flips if self._flip else (), start=1) if flips]
        views = [axes for count in range(len(flippable) + 1) for axes in itertools.combinations(flippable, count)]
        splits = {
            name: _featured(split, predict, views if name == "train" else [()], self.unflipped.pop(name, None))
            for name, split in data.splits.items()
        }
        samples = splits["train"].samples
        repeats = ceil_div(_FEWEST_STEPS * batch_size, samples)
        splits["train"] = splits["train"].subset(np.tile(np.arange(samples), repeats))
        targets = Preprocessing(targets=data.preprocessing.targets)
        return Dataset(
            splits["train"], splits["validation"], splits.get("test"), classes=data.classes, preprocessing=targets
        )


def _featured(split: Split, predict: Callable[[Any], Any], views: list[tuple[int, ...]], unflipped: Any) -> Split:
    starts = range(0, split.samples, _SAMPLES_AT_ONCE)

    def computed() -> Iterator[Values]:
        for axes, start in itertools.product(views, starts):
            rows = slice(start, min(start + _SAMPLES_AT_ONCE, split.samples))
            if unflipped is not None and not axes:
                yield unflipped[rows]
                continue
            x = split.take(rows).x
            features = predict(np.flip(x, axes) if axes else x)
            if isinstance(features, dict) or (isinstance(x, Sequences) and features.ndim > 2):
                raise GraphError("cache_features needs features of one shape. End the frozen layers with a pool.")
            yield features

    pieces = iter(with_progress(computed(), "Computing features", len(views) * len(starts)))
    first = next(pieces)
    x = spooled(itertools.chain([first], pieces), (len(views) * split.samples, *first.shape[1:]), first.dtype)
    rest = split.subset(np.tile(np.arange(split.samples), len(views)))
    return Split(Rows(x), rest.y, rest.weights)


def _is_fixed(layer: Layer) -> bool:
    """A user's layer is recorded as it runs in the workflow, so it has to stay there."""
    is_frozen = holdings_of(layer).tuning.frozen and not tensors(layer, trained=True)
    return is_frozen and (is_built_in(type(layer)) or isinstance(layer, RecordedLayer))


def _separates(network: Network, cut: int) -> bool:
    """Whether the layers from this place on need nothing from those before but the last one's output."""
    *earlier, _ = before = network.layers[:cut]
    later = network.layers[cut:]
    sources = {source for layer in later for source in network.sources[layer]}
    linked = {slot.unit for layer in later for _, slot in data_links(layer)}
    return sources.isdisjoint([None, *earlier]) and linked.isdisjoint(before)
