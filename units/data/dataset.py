"""Samples and their targets, in splits for training, validation and test."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from veles_lite.array import Values
from veles_lite.errors import BadFormatError, shape_text
from veles_lite.units.batches.sequences import Sequences
from veles_lite.units.data.preprocessing import ImageFormat, Preprocessing
from veles_lite.units.data.rows import chunks
from veles_lite.units.data.samples import (
    Inputs,
    Stored,
    as_floats,
    fit_scaling,
    is_pixels,
    read_inputs,
    read_targets,
    subset,
)

Samples = ArrayLike | tuple[ArrayLike, ArrayLike | None]


class Split(NamedTuple):
    x: Inputs
    y: Stored | None
    """None where the network is to reconstruct x."""

    def take(self, rows: Values | slice) -> Split:
        return Split(self.x[rows], None if self.y is None else self.y[rows])

    def subset(self, rows: Values) -> Split:
        """Like `take`, but what is on disk stays there."""
        x = self.x[rows] if isinstance(self.x, Sequences) else subset(self.x, rows)
        return Split(x, None if self.y is None else subset(self.y, rows))


class Dataset:
    """Each split is a tuple (x, y), or x alone for reconstruction, with the samples along the first axis.

    Without `validation`, a random tenth of `train` serves, the same on every run. Images of uint8, shaped
    (samples, rows, columns, channels), stay bytes in memory and reach the network divided by 255.
    Arrays of the right type aren't copied, so leave them unchanged while they are in use. A large memory-mapped
    one stays on disk. With `normalize`, each feature or channel reaches the network with the mean 0 and the
    deviation 1 that it has in train.
    """

    def __init__(
        self,
        train: Samples,
        validation: Samples | None = None,
        test: Samples | None = None,
        *,
        classes: Sequence[str] | None = None,
        normalize: bool = False,
        preprocessing: Preprocessing | None = None,
    ) -> None:
        given = {"train": train, "validation": validation, "test": test}
        splits = {name: _read_split(name, samples) for name, samples in given.items() if samples is not None}
        if "train" not in splits:
            raise BadFormatError("A Dataset needs train=(x, y), or train=x for reconstruction.")
        splits = _with_common_length(splits)
        for name, split in splits.items():
            _check_alike(name, split, splits["train"])
        splits = _with_common_types(splits)
        if validation is None:
            splits["train"], splits["validation"] = map(splits["train"].subset, held_out(len(splits["train"].x), 0.1))
        self.train, self.validation, self.test = splits["train"], splits["validation"], splits.get("test")
        self.classes = None if classes is None else tuple(map(str, classes))
        self.preprocessing = _fitted(preprocessing or Preprocessing(), self.train.x, normalize)
        self.names: dict[str, Values] = {}
        """For samples from files, by split: each one's file, line or row."""

    @property
    def splits(self) -> dict[str, Split]:
        return {"train": self.train, "validation": self.validation} | ({"test": self.test} if self.test else {})

    def reconstruction(self) -> Dataset:
        """The same samples without their targets, for autoencoders."""
        preprocessing = replace(self.preprocessing, targets=None)
        data = Dataset(*(split.x for split in self.splits.values()), preprocessing=preprocessing)
        data.names = self.names
        return data

    def __repr__(self) -> str:
        counts = ", ".join(f"{len(split.x):,} {name}" for name, split in self.splits.items())
        return f"<Dataset of {counts} samples, each of {shape_text(self.train.x.shape[1:])} values>"


def held_out(count: int, share: float) -> tuple[Values, Values]:
    """The rows of the rest, and of a random share."""
    if count < 2:
        raise BadFormatError("One sample can't be split into train and validation. Give more, or pass validation=.")
    held = np.zeros(count, bool)
    held[np.random.default_rng(0).permutation(count)[: max(1, round(count * share))]] = True
    return np.flatnonzero(~held), np.flatnonzero(held)


def _fitted(given: Preprocessing, x: Inputs, normalize: bool) -> Preprocessing:
    if given.images is None and is_pixels(x) and x.shape[3] in (1, 3):
        given = replace(given, images=ImageFormat(x.shape[1], x.shape[2], x.shape[3]))
    if normalize and isinstance(x, Sequences):
        raise BadFormatError("normalize=True doesn't take Sequences. Start the network with a BatchNorm instead.")
    return replace(given, inputs=fit_scaling(as_floats(x[rows]) for rows in chunks(x.shape))) if normalize else given


def _read_split(name: str, samples: Samples) -> Split:
    if isinstance(samples, list) and len(samples) == 2 and all(isinstance(item, np.ndarray) for item in samples):
        raise BadFormatError(f"{name}= is a list of two arrays. For x and y pass a tuple; for two samples, one array.")
    if not isinstance(samples, tuple):
        return Split(read_inputs(samples, f"The {name} set"), None)
    if len(samples) != 2:
        raise BadFormatError(f"{name}= must be a pair (x, y) or an array, not a tuple of {len(samples)}.")
    x = read_inputs(samples[0], f"The {name} set's x")
    if samples[1] is None:
        return Split(x, None)
    y = read_targets(samples[1], f"The {name} set's y")
    if len(x) != len(y):
        raise BadFormatError(f"The {name} set has {len(x):,} samples in x, but {len(y):,} in y.")
    if isinstance(samples[1], Sequences):
        _check_same_lengths(name, x, samples[1])
    return Split(x, y)


def _check_alike(name: str, split: Split, train: Split) -> None:
    for field, ours, theirs in zip(Split._fields, split, train, strict=True):
        if ours is None or theirs is None:
            if ours is not theirs:
                raise BadFormatError(f"Either both train and {name} have targets, as (x, y), or neither has.")
        elif ours.shape[1:] != theirs.shape[1:]:
            raise BadFormatError(
                f"A sample of {field} is {shape_text(ours.shape[1:])} in the {name} set, but "
                f"{shape_text(theirs.shape[1:])} in the train set."
            )


def _check_same_lengths(name: str, x: Inputs, y: Sequences) -> None:
    lengths = x.lengths if isinstance(x, Sequences) else np.full(len(x), x.shape[1])
    if (other := np.flatnonzero(lengths != y.lengths)).size:
        raise BadFormatError(
            f"Sequence {other[0]} of the {name} set has {lengths[other[0]]} steps in x, but {y.lengths[other[0]]} in y."
        )


def _with_common_length(splits: dict[str, Split]) -> dict[str, Split]:
    """Pad sequences to the longest of all splits, and their targets with them if those go step by step."""
    if not any(isinstance(x, Sequences) for x, _ in splits.values()):
        return splits
    longest = max(x.shape[1] for x, _ in splits.values())
    stepwise = all(y is not None and y.shape[1:2] == x.shape[1:2] for x, y in splits.values())

    def padded(values: Inputs) -> Values:
        return np.pad(values, [(0, 0), (0, longest - values.shape[1])] + [(0, 0)] * (len(values.shape) - 2))

    return {
        name: Split(
            Sequences(padded(x), x.lengths if isinstance(x, Sequences) else [x.shape[1]] * len(x)),
            padded(y) if stepwise and y is not None else y,
        )
        for name, (x, y) in splits.items()
    }


def _with_common_types(splits: dict[str, Split]) -> dict[str, Split]:
    """One kernel reads all splits. Where their types differ, all become floats."""
    mixed_x = len({is_pixels(split.x) for split in splits.values()}) > 1
    mixed_y = len({split.y.dtype for split in splits.values() if split.y is not None}) > 1
    return {
        name: Split(as_floats(x) if mixed_x else x, as_floats(y) if mixed_y and y is not None else y)
        for name, (x, y) in splits.items()
    }
