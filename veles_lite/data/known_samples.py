"""Checksums of a model's samples, by which `evaluate` tells those that it has learnt from apart from the others."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

import numpy as np

from veles_lite.array import Values
from veles_lite.data.files.masks import WholeImages
from veles_lite.data.rows import chunks
from veles_lite.data.split import Split
from veles_lite.sequences import Sequences

if TYPE_CHECKING:
    from veles_lite.data.dataset import Dataset

Known = Mapping[str, Values]
"""By split, the sorted checksums of its samples."""
TENSORS = "/samples/"
"""How their keys in a snapshot begin."""
ORIGINS = "train", "validation", "held-out"

_LEAST_SHARE_KNOWN = 0.2
_KNOWN: WeakKeyDictionary[Dataset, Known] = WeakKeyDictionary()


def known_samples(data: Dataset) -> Known:
    """Only samples from users' files can come to `evaluate` without their splits."""
    if data not in _KNOWN:
        splits = {name: data.whole_images.get(name, split) for name, split in data.splits.items() if data.is_from_files}
        if data.is_merged and splits:
            validation = splits.pop("validation")
            if isinstance(train := splits["train"], WholeImages) and isinstance(validation, WholeImages):
                splits["train"] = WholeImages({**train.files, **validation.files}, train.wanted, train.classes)
        _KNOWN[data] = {name: np.sort(checksums(samples)) for name, samples in splits.items()}
    return _KNOWN[data]


def checksums(samples: Split | WholeImages) -> Values:
    if isinstance(samples, WholeImages):
        return np.array([zlib.crc32(path.read_bytes()) for path in samples.files], np.uint32)
    x, sums = samples.x, list[int]()
    for rows in chunks(x.shape):
        values, lengths = x[rows], x.lengths[rows] if isinstance(x, Sequences) else None
        values = np.ascontiguousarray(values, np.uint8 if values.dtype == np.uint8 else np.float32)
        inputs = values if lengths is None else (own[:length] for own, length in zip(values, lengths, strict=True))
        # Without targets, a model is scored on its inputs.
        has_targets = samples.y is not None and samples.y is not x
        targets = np.asarray(samples.y[rows] if has_targets else values[:, :0], np.float32).reshape(len(values), -1)
        sums += map(zlib.crc32, inputs, map(zlib.crc32, np.ascontiguousarray(targets)))
    return np.array(sums, np.uint32)


def origins(known: Known, samples: Split | WholeImages) -> Values | None:
    """Each sample's place in `ORIGINS`, or None if these aren't the samples that a model was trained on.

    They may have been sorted, cut or extended since. But where samples repeat by themselves, as the rows of a few
    categories do, new ones would match too. The more repeat, the more must match.
    """
    if not known:
        return None
    given, (train, validation) = checksums(samples), (known.get(name, np.zeros(0, np.uint32)) for name in ORIGINS[:2])
    stored = np.sort(np.concatenate([*known.values()]))
    repeating = np.mean(_counts(stored, stored) > 1)
    if np.isin(given, stored).mean() < _LEAST_SHARE_KNOWN + 2 * repeating and not np.array_equal(
        np.sort(given), stored
    ):
        return None
    # Of equal samples, train has as many as it had, and validation the next.
    order = np.argsort(given, kind="stable")
    turn = np.empty(len(given), int)
    turn[order] = np.arange(len(given)) - np.searchsorted(given[order], given[order])
    trained = _counts(train, given)
    places: Values = np.select([turn < trained, turn < trained + _counts(validation, given)], [0, 1], 2)
    return places if places.min() < 2 else None


def _counts(ordered: Values, wanted: Values) -> Values:
    counts: Values = np.searchsorted(ordered, wanted, "right") - np.searchsorted(ordered, wanted)
    return counts
