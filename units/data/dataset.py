"""Samples and their targets, in splits for training, validation and test."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from veles_lite.array import Values, as_numbers
from veles_lite.errors import BadFormatError, shape_text
from veles_lite.units.data.sequences import Sequences

Samples = ArrayLike | tuple[ArrayLike, ArrayLike | None]
Inputs = Values | Sequences
PIXEL_RANGE = 255


class Split(NamedTuple):
    x: Inputs
    y: Values | None
    """None where the network is to reconstruct x."""

    def take(self, rows: Values | slice) -> Split:
        return Split(self.x[rows], None if self.y is None else self.y[rows])


class Dataset:
    """Each split is a tuple (x, y), or x alone for reconstruction, with the samples along the first axis.

    Without `validation`, a random tenth of `train` serves, the same on every run. Images of uint8, shaped
    (samples, rows, columns, channels), stay bytes in memory and reach the network divided by 255.
    Arrays of the right type aren't copied, so leave them unchanged while they are in use.
    """

    def __init__(
        self,
        train: Samples,
        validation: Samples | None = None,
        test: Samples | None = None,
        *,
        classes: Sequence[str] | None = None,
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
            splits["train"], splits["validation"] = hold_out(splits["train"], 0.1)
        self.train, self.validation, self.test = splits["train"], splits["validation"], splits.get("test")
        self.classes = None if classes is None else tuple(classes)

    @property
    def splits(self) -> dict[str, Split]:
        return {"train": self.train, "validation": self.validation} | ({"test": self.test} if self.test else {})

    def reconstruction(self) -> Dataset:
        """The same samples without their targets, for autoencoders."""
        return Dataset(*(split.x for split in self.splits.values()))

    def __repr__(self) -> str:
        counts = ", ".join(f"{len(split.x):,} {name}" for name, split in self.splits.items())
        return f"<Dataset of {shape_text(self.train.x.shape[1:])} samples: {counts}>"


def hold_out(split: Split, share: float) -> tuple[Split, Split]:
    """The rest, and a random share. Each keeps its order."""
    count = len(split.x)
    if count < 2:
        raise BadFormatError("One sample can't be split into train and validation. Give more, or pass validation=.")
    held = np.zeros(count, bool)
    held[np.random.default_rng(0).permutation(count)[: max(1, round(count * share))]] = True
    return split.take(np.flatnonzero(~held)), split.take(np.flatnonzero(held))


def is_pixels(values: Inputs) -> bool:
    return isinstance(values, np.ndarray) and values.dtype == np.uint8 and values.ndim == 4


def as_floats(values: Inputs) -> Values:
    """Values as the network gets them."""
    floats = np.asarray(values, np.float32)
    return floats / np.float32(PIXEL_RANGE) if is_pixels(values) else floats


def read_inputs(x: ArrayLike, what: str) -> Inputs:
    if isinstance(x, Sequences):
        return Sequences(_finite(x.padded, what), x.lengths)
    values = _read_values(x, what)
    values = values[:, None] if values.ndim == 1 else values
    return values if is_pixels(values) else _finite(values, what)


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
    what = f"The {name} set's y"
    y = _read_values(samples[1], what)
    if len(x) != len(y):
        raise BadFormatError(f"The {name} set has {len(x):,} samples in x, but {len(y):,} in y.")
    if isinstance(samples[1], Sequences):
        _check_same_lengths(name, x, samples[1])
    if is_pixels(y):
        return Split(x, y)
    whole = y.dtype.kind != "f" and np.array_equal(y, y.astype(np.int32))
    return Split(x, y.astype(np.int32, copy=False) if whole else _finite(y, what))


def _read_values(given: ArrayLike, what: str) -> Values:
    values = as_numbers(given, what)
    if not values.ndim or not values.size:
        raise BadFormatError(f"{what} holds no samples: its shape is {values.shape}.")
    return np.ascontiguousarray(values)


def _finite(values: Values, what: str) -> Values:
    with np.errstate(over="ignore"):
        floats = values.astype(np.float32, copy=False)
    # The extremes show NaN and infinity, and need no second array as large as the data.
    if not np.isfinite([floats.min(), floats.max()]).all():
        place = tuple(np.argwhere(~np.isfinite(floats))[0])
        raise BadFormatError(f"{what} holds {values[place]} in sample {place[0]}. Values must be finite in float32.")
    return floats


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
