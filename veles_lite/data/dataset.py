"""Samples and their targets, in splits for training, validation and test."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from veles_lite import settings
from veles_lite.array import Values
from veles_lite.data.classes import class_counts
from veles_lite.data.files.masks import WholeImages
from veles_lite.data.lazy import SIDES, source_of
from veles_lite.data.parts import as_parts, keys_text
from veles_lite.data.preprocessing import ImageFormat, Preprocessing
from veles_lite.data.rows import Rows, chunks
from veles_lite.data.samples import (
    Inputs,
    as_floats,
    column_names,
    fit_scaling,
    in_order_of,
    is_pixels,
    read_inputs,
    read_part,
    read_targets,
    read_weights,
    unrounded,
)
from veles_lite.data.split import Key, Split
from veles_lite.data.splitting import fold_numbers
from veles_lite.data.transcripts import misalignment, with_transcripts
from veles_lite.errors import BadFormatError, shape_text
from veles_lite.sequences import Sequences

_MOST_COLUMNS = 24  # OpenCL promises 128 arguments, and the loader takes five for each
_LARGEST_SCALED_PIXEL = 8  # noise may take one past 1


class Dataset:
    """Each split is a tuple (x, y) or (x, y, weights), or x alone for reconstruction. Samples lie along the first axis.

    x and y may be dicts of arrays. A split may also be anything with `__len__` and `__getitem__` that gives samples,
    or a function that yields batches. If that never ends, `samples_per_epoch` says where to cut it.

    Without `validation`, a random tenth of `train` serves, the same on every run. Images of uint8, shaped
    (samples, rows, columns, channels), stay bytes in memory and reach the network divided by 255.
    Arrays of the right type aren't copied, so leave them unchanged while they are in use. A large memory-mapped
    one stays on disk. With `normalize`, each feature or channel reaches the network with the mean 0 and the
    deviation 1 that it has in train. Of a dict, that goes for the parts that it lists, or for all floats and images.
    Floats are kept in `dtype`, but precision "float64" gets all the digits that were given.

    Examples:
        >>> Dataset(train=(np.ones((80, 3)), np.arange(80) % 2), test=(np.ones((9, 3)), np.zeros(9, int)))
        <Dataset of 72 train, 8 validation, 9 test samples, each of 3 values>
    """

    def __init__(
        self,
        train: Any,
        validation: Any = None,
        test: Any = None,
        *,
        classes: Sequence[str] | None = None,
        normalize: bool | Sequence[str] = False,
        preprocessing: Preprocessing | None = None,
        samples_per_epoch: int | None = None,
        dtype: DTypeLike = np.float32,
    ) -> None:
        floats = np.dtype(settings.choice("dtype", np.dtype(dtype).name, ["float32", "float64"]))
        names = column_names(train[0] if isinstance(train, tuple) and train else train)
        given = {"train": train, "validation": _by_name(validation, train), "test": _by_name(test, train)}
        given, self.transcripts = with_transcripts(given)
        """The targets that came as `Sequences` of labels with lengths of their own, and where those differ from x's."""
        counts = (
            {} if samples_per_epoch is None else {"train": settings.integer("samples_per_epoch", samples_per_epoch)}
        )
        splits = {
            name: _split(name, samples, counts.get(name), floats)
            for name, samples in given.items()
            if samples is not None
        }
        if "train" not in splits:
            raise BadFormatError("A Dataset needs train=(x, y), or train=x for reconstruction.")
        if counts and not splits["train"].is_a_stream:
            raise BadFormatError("samples_per_epoch is for a function that yields batches.")
        splits = _with_common_parts(splits)
        self.target_inputs = _target_inputs(given, splits)
        """For each target that came as `Sequences`, the input with its lengths. It is held as a padded array."""
        splits = _with_common_types(_with_common_length(splits), floats)
        for name, split in splits.items():
            _check_alike(name, split, splits["train"])
            split.unrounded = _unrounded(given[name], split)
        if validation is None:
            if splits["train"].is_a_stream:
                raise BadFormatError("No samples can be held out of a stream of batches. Pass validation= too.")
            splits["train"], splits["validation"] = map(splits["train"].subset, held_out(splits["train"].samples, 0.1))
        self.train, self.validation, self.test = splits["train"], splits["validation"], splits.get("test")
        self.classes = None if classes is None else tuple(map(str, classes))
        self.preprocessing, parts = preprocessing or Preprocessing(), as_parts(self.train.x)
        self.part_preprocessing: dict[str, Preprocessing] = {}
        """For each entry of a dict of inputs."""
        if "" in parts:
            self.preprocessing = _fitted(self.preprocessing, parts[""], bool(normalize))
        else:
            chosen = _normalized(parts, normalize)
            self.part_preprocessing = {key: _fitted(Preprocessing(), x, key in chosen) for key, x in parts.items()}
        if (form := self.preprocessing.images) and form.own_scale and not _has_images_as_targets(self.train.y):
            self.preprocessing = replace(self.preprocessing, images=replace(form, own_scale=False))
        if (self.preprocessing.targets and isinstance(self.train.y, Mapping)) or (preprocessing and "" not in parts):
            raise BadFormatError("preprocessing= is for a single input and a single target, not for dicts.")
        self.whole_images: dict[str, WholeImages] = {}
        """If the samples are crops, by split: the images that they were cut from."""
        self.names: dict[str, Values] = {}
        """For samples from files, by split: each one's file, line or row."""
        self.groups: dict[str, Values] = {}
        """The same for their groups, if it was split by those."""
        self.split_by_time = self.is_from_files = False
        self.is_merged = False
        """Whether train includes validation."""
        self.notes: dict[str, str] = {}
        self.warnings: list[str] = []
        """What was decided about the files, by column or subject, and what seemed odd in them."""
        self.baselines: dict[str, Callable[[Any], Values]] = {}
        """Trivial ways to predict the targets from x, for the report."""
        if names and "" in parts:
            self.preprocessing = replace(self.preprocessing, feature_names=names)

    @property
    def splits(self) -> dict[str, Split]:
        return {"train": self.train, "validation": self.validation} | ({"test": self.test} if self.test else {})

    def preprocessing_of(self, key: str) -> Preprocessing:
        return self.part_preprocessing[key] if key else self.preprocessing

    def reconstruction(self) -> Dataset:
        """The same samples without their targets, for autoencoders."""
        data = copy.copy(self)
        data.train, data.validation, *test = (Split(split.x, None, split.weights) for split in self.splits.values())
        for new, old in zip((data.train, data.validation, *test), self.splits.values(), strict=True):
            new.unrounded = {key: rows for key, rows in old.unrounded.items() if key[0] != "y"}
        data.test, data.classes, data.target_inputs = test[0] if test else None, None, {}
        data.preprocessing = replace(self.preprocessing, targets=None)
        return data

    def merge_validation(self) -> Dataset:
        """A copy whose train set includes the validation set, for a last fit."""
        if self.train.is_a_stream or self.validation.is_a_stream:
            raise BadFormatError("A stream of batches can't be joined with other samples. Yield them all from one.")
        data = copy.copy(self)
        data.train, data.is_merged = self.train.joined(self.validation), True
        return data

    def class_weights(self) -> list[float]:
        """For a loss, so that each class counts alike in the train set."""
        if (counts := class_counts(self)) is None:
            raise BadFormatError("Only data with `classes`, and a label for each sample or pixel, can be balanced.")
        weights: list[float] = (counts.sum() / np.count_nonzero(counts) / np.maximum(counts, 1)).tolist()
        return weights

    def fold_numbers(self, count: int) -> Values:
        """The fold that holds out each sample of train, and then of validation."""
        if self.split_by_time:
            raise BadFormatError("Folds would validate on the past, which `time` is to prevent. Leave one of them out.")
        merged = self.merge_validation().train
        groups = np.concatenate([self.groups["train"], self.groups["validation"]]) if self.groups else None
        return fold_numbers(merged.y, groups, merged.samples, settings.integer("folds", count, least=2))

    def folds(self, count: int) -> list[Dataset]:
        """For cross-validation: train and validation together, with another part as the validation set in each."""
        numbers, merged = self.fold_numbers(count), self.merge_validation().train
        lists = [
            np.concatenate([own["train"], own["validation"]]) if own else None for own in (self.names, self.groups)
        ]
        folds = [copy.copy(self) for _ in range(count)]
        for number, data in enumerate(folds):
            rows = {"train": np.flatnonzero(numbers != number), "validation": np.flatnonzero(numbers == number)}
            data.train, data.validation = map(merged.subset, rows.values())
            data.whole_images = {name: own for name, own in self.whole_images.items() if name == "test"}
            data.names, data.groups = (
                {} if joined is None else own | {name: joined[chosen] for name, chosen in rows.items()}
                for own, joined in zip((self.names, self.groups), lists, strict=True)
            )
        return folds

    def __repr__(self) -> str:
        counts = ", ".join(f"{split.samples:,} {name}" for name, split in self.splits.items())
        parts = as_parts(self.train.x).items()
        shapes = " and ".join(shape_text(x.shape[1:]) + f" ({key})" * bool(key) for key, x in parts)
        return f"<Dataset of {counts} samples, each of {shapes} values>"


def held_out(count: int, share: float) -> tuple[Values, Values]:
    """The rows of the rest, and of a random share."""
    if count < 2:
        raise BadFormatError("One sample can't be split into train and validation. Give more, or pass validation=.")
    held = np.zeros(count, bool)
    held[np.random.default_rng(0).permutation(count)[: max(1, round(count * share))]] = True
    return np.flatnonzero(~held), np.flatnonzero(held)


def _by_name(samples: Any, train: Any) -> Any:
    """With the columns of its frames in the order that train's have. A single target may go by any name."""
    if not (isinstance(samples, tuple) and isinstance(train, tuple) and any(map(column_names, samples))):
        return in_order_of(column_names(train), samples)
    x_names, y_names, *_ = *map(column_names, train), None, None
    orders = x_names, y_names if len(y_names or ()) > 1 else None
    return *(in_order_of(names, side) for names, side in zip(orders, samples, strict=False)), *samples[2:]


def _fitted(given: Preprocessing, x: Inputs, normalize: bool) -> Preprocessing:
    if given.images is None and is_pixels(x) and x.shape[3] in (1, 3):
        given = replace(given, images=ImageFormat(x.shape[1], x.shape[2], x.shape[3], own_scale=True))
    if normalize and isinstance(x, Sequences):
        raise BadFormatError("normalize=True doesn't take Sequences. Start the network with a BatchNorm instead.")
    floats = x.dtype if x.dtype == np.float64 else np.float32
    return (
        replace(given, inputs=fit_scaling(as_floats(x[rows], floats) for rows in chunks(x.shape)))
        if normalize
        else given
    )


def _has_images_as_targets(y: Any) -> bool:
    return y is None or all(len(part.shape) > 2 for part in as_parts(y).values())


def _normalized(parts: Mapping[str, Inputs], normalize: bool | Sequence[str]) -> Sequence[str]:
    plain = [key for key, x in parts.items() if not isinstance(x, Sequences) and x.dtype != np.int32]
    chosen = (
        plain * bool(normalize)
        if isinstance(normalize, bool)
        else [normalize]
        if isinstance(normalize, str)
        else normalize
    )
    for key in {*chosen} - {*plain}:
        raise BadFormatError(f"normalize names {key!r}, but the inputs of floats or images are {plain}.")
    return chosen


def _split(name: str, samples: object, count: int | None, floats: DTypeLike) -> Split:
    if isinstance(samples, Split) and samples.source is not None:
        return samples
    if source := source_of(samples, f"the {name} set", count):
        split = Split(*source.sides())
        return split.in_doubles() if floats == np.float64 else split
    return read_split(name, samples, floats)


def _unrounded(samples: Any, split: Split) -> Mapping[Key, Rows]:
    if isinstance(samples, Split) and samples.unrounded:
        return {key: rows for key, rows in samples.unrounded.items() if rows.shape == split.columns[key].shape}
    if split.source is not None:
        return {}
    sides = zip(SIDES, samples if isinstance(samples, tuple) else [samples], strict=False)
    parts = {(side, key): part for side, own in sides if own is not None for key, part in as_parts(own).items()}
    return {key: rows for key, part in parts.items() if (rows := unrounded(part, split.columns[key])) is not None}


def read_split(name: str, samples: Any, floats: DTypeLike = np.float32) -> Split:
    """Check a tuple of arrays, and give them the types that they are kept in."""
    if isinstance(samples, list) and len(samples) == 2 and all(isinstance(item, np.ndarray) for item in samples):
        raise BadFormatError(f"{name}= is a list of two arrays. For x and y pass a tuple; for two samples, one array.")
    if isinstance(samples, tuple) and len(samples) not in (2, 3):
        raise BadFormatError(
            f"{name}= must be a pair (x, y), a triple with weights, or an array, not a tuple of {len(samples)}."
        )
    x, y, weights, *_ = (
        (*samples, getattr(samples, "weights", None)) if isinstance(samples, tuple) else (samples, None, None)
    )
    the, inputs, targets = f"The {name} set", as_parts(x), {} if y is None else as_parts(y)
    alone = the if not isinstance(samples, tuple) else f"{the}'s x"
    columns = {
        ("x", key): read_part(v, f"{the}'s {key}", floats) if key else read_inputs(v, alone, floats)
        for key, v in inputs.items()
    }
    columns |= {("y", key): read_targets(v, f"{the}'s {key or 'y'}", floats) for key, v in targets.items()}
    columns |= {} if weights is None else {("weights", ""): read_weights(weights, f"{the}'s weights", floats)}
    ((_, key), first), *others = columns.items()
    for (side, other), values in others:
        if len(values) != len(first):
            raise BadFormatError(
                f"{the} has {len(first):,} samples in {key or 'x'}, but {len(values):,} in {other or side}."
            )
    if len(columns) + sum(isinstance(values, Sequences) for values in columns.values()) > _MOST_COLUMNS:
        raise BadFormatError(f"{the} has more than {_MOST_COLUMNS} arrays. Stack some of them into one.")
    return Split.of(columns)


def _with_common_parts(splits: dict[str, Split]) -> dict[str, Split]:
    """If any split has weights, the samples of the others weigh 1."""
    train, weighted = splits["train"], any(split.weights is not None for split in splits.values())
    for name, split in splits.items():
        if (split.y is None) != (train.y is None):
            raise BadFormatError(f"Either both train and {name} have targets, as (x, y), or neither has.")
        for side, ours, theirs in zip("xy", map(as_parts, split), map(as_parts, train), strict=True):
            if ours.keys() != theirs.keys():
                raise BadFormatError(
                    f"{side} is {keys_text(ours)} in the {name} set, but {keys_text(theirs)} in train."
                )
        if weighted and split.weights is None:
            splits[name] = Split(split.x, split.y, np.ones(split.samples, np.float32))
    return splits


def _check_alike(name: str, split: Split, train: Split) -> None:
    for (side, key), ours in split.columns.items():
        if ours.shape[1:] != (theirs := train.columns[side, key]).shape[1:]:
            raise BadFormatError(
                f"A sample of {key or side} is {shape_text(ours.shape[1:])} in the {name} set, but "
                f"{shape_text(theirs.shape[1:])} in the train set."
            )


def check_same_lengths(name: str, x: Inputs, y: Sequences) -> None:
    if reason := misalignment(name, [x], y):
        raise BadFormatError(reason)


def _target_inputs(given: Mapping[str, Any], splits: Mapping[str, Split]) -> dict[str, str]:
    """The first input that has a target's lengths in all splits. A plain one counts only if there is no other."""
    pairs = {name: as_parts(pair[1]) for name, pair in given.items() if isinstance(pair, tuple) and name in splits}
    targets = [(key, name, y) for name, parts in pairs.items() for key, y in parts.items() if isinstance(y, Sequences)]
    inputs = {name: as_parts(split.x) for name, split in splits.items()} if targets else {}
    keys = [key for parts in inputs.values() for key, x in parts.items() if isinstance(x, Sequences)]
    found = {}
    for target in sorted({key for key, _, _ in targets}):
        own, candidates = [(name, y) for key, name, y in targets if key == target], keys or [*inputs["train"]][:1]
        fitting = (key for key in candidates if not any(misalignment(name, [inputs[name][key]], y) for name, y in own))
        found[target] = next(fitting, candidates[0])
        for name, y in own:
            check_same_lengths(name, inputs[name][found[target]], y)
    return found


def _with_common_length(splits: dict[str, Split]) -> dict[str, Split]:
    """Pad sequences to the longest of all splits, and their targets with them if those go step by step."""
    tables = [split.columns for split in splits.values()]
    for key in [key for key in tables[0] if any(isinstance(table[key], Sequences) for table in tables)]:
        steps = [table[key].shape[1] for table in tables]
        targets = (other for other in tables[0] if other[0] == "y")
        stepwise = [other for other in targets if [table[other].shape[1:2] for table in tables] == [*zip(steps)]]
        for table, own in zip(tables, steps, strict=True):
            x = table[key]
            for other in (key, *stepwise):
                sides = [(0, 0), (0, max(steps) - own)] + [(0, 0)] * (len(table[other].shape) - 2)
                table[other] = np.pad(table[other], sides)
            table[key] = Sequences(np.asarray(table[key]), x.lengths if isinstance(x, Sequences) else [own] * len(x))
    return dict(zip(splits, map(Split.of, tables), strict=True))


def _with_common_types(splits: dict[str, Split], floats: DTypeLike) -> dict[str, Split]:
    """One kernel reads all splits. Where their types differ, all become floats."""
    tables = [split.columns for split in splits.values()]
    for key in [key for key in tables[0] if len({table[key].dtype for table in tables}) > 1]:
        has_bytes = any(is_pixels(table[key]) for table in tables)
        for name, table in zip(splits, tables, strict=True):
            values = table[key]
            if has_bytes and not is_pixels(values) and (top := np.max(values)) > _LARGEST_SCALED_PIXEL:
                raise BadFormatError(
                    f"The {name} set's {key[1] or key[0]} goes up to {top:g}, but another split's is of uint8, which "
                    "is divided by 255. Give all splits the same type."
                )
            converted = as_floats(values, floats)
            table[key] = Sequences(converted, values.lengths) if isinstance(values, Sequences) else converted
    return dict(zip(splits, map(Split.of, tables), strict=True))
