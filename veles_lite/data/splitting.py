"""Holding samples out: at random within each class, by time or by group, and in folds."""

from __future__ import annotations

from typing import Any

import numpy as np

from veles_lite.array import Values
from veles_lite.data.files.loaded import WHOLE, RawSplit
from veles_lite.errors import BadFormatError


def cut_into_splits(parts: dict[str, RawSplit], validation: float, test: float, seed: int) -> dict[str, RawSplit]:
    """Hold out what is missing. Files that come with splits of their own get no test set from their train set."""
    random, splits = np.random.default_rng(seed), dict(parts)
    if WHOLE in splits:
        splits["train"] = splits.pop(WHOLE)
        if test and len(splits["train"].x) > 2:
            splits["train"], splits["test"] = _hold_out(splits["train"], test, random)
            validation /= 1 - test
    if "validation" not in splits:
        splits["train"], splits["validation"] = _hold_out(splits["train"], validation, random)
    return splits


def fold_numbers(y: Any, groups: Values | None, count: int, folds: int) -> Values:
    """Each sample's fold. They have even fractions of each class, or else whole groups."""
    random = np.random.default_rng(0)
    if groups is None:
        if count < folds:
            raise BadFormatError(f"{count} samples can't make {folds} folds.")
        return np.argsort(_by_class(_labels(y, count), random)) % folds
    _, members, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    if len(sizes) < folds:
        raise BadFormatError(f"{len(sizes)} groups can't make {folds} folds.")
    filled, own = np.zeros(folds), np.zeros(len(sizes), int)
    for group in np.lexsort([random.random(len(sizes)), -sizes]):
        own[group] = filled.argmin()
        filled[own[group]] += sizes[group]
    return own[members]


def _hold_out(part: RawSplit, fraction: float, random: np.random.Generator) -> tuple[RawSplit, RawSplit]:
    """The rest, and the fraction."""
    if part.times is not None:
        held = last_of(part.times, fraction, "times")
    elif part.groups is not None:
        held = last_of(random.permutation(part.groups.max() + 1)[part.groups], fraction, "groups")
    else:
        held = _of_each_class(_labels(part.y, len(part.x)), fraction, random)
    return part.take(np.flatnonzero(~held)), part.take(np.flatnonzero(held))


def last_of(keys: Values, fraction: float, what: str) -> Values:
    """Those with the largest keys. Equal keys stay together."""
    distinct, counts = np.unique(keys, return_counts=True)
    if len(distinct) < 2:
        raise BadFormatError(f"There are too few different {what} to hold any out. It takes at least three.")
    held: Values = keys > distinct[np.abs(np.cumsum(counts)[:-1] - (1 - fraction) * len(keys)).argmin()]
    return held


def _of_each_class(labels: Values, fraction: float, random: np.random.Generator) -> Values:
    """Every class keeps a sample in the rest."""
    count, order = len(labels), _by_class(labels, random)
    spare = order[1:][labels[order][1:] == labels[order][:-1]]
    if not len(spare):
        raise BadFormatError(f"Too few samples to hold any out: {count} in {len(set(labels))} classes. Give more.")
    # Even steps through samples that are sorted by class give each class its fraction.
    wanted = min(len(spare), max(1, round(count * fraction)))
    held = np.zeros(count, bool)
    held[spare[((np.arange(wanted) + 0.5) * len(spare) / wanted).astype(int)]] = True
    return held


def _labels(y: Any, count: int) -> Values:
    """Each sample's class, or zeros if the targets are no classes."""
    if not (hasattr(y, "dtype") and y.dtype.kind != "f" and y.shape[1:] in ((), (1,))):
        return np.zeros(count)
    labels = np.asarray(y).ravel()
    values, counts = np.unique(labels, return_counts=True)
    # Class numbers leave few gaps. Of amounts such as prices, only the common ones would ever be held out.
    sparse = len(values) > 20 and int(values[-1]) - int(values[0]) > 2 * len(values)
    amounts = sparse and np.mean(counts == 1) > 0.1
    return np.zeros(count) if amounts else labels


def _by_class(labels: Values, random: np.random.Generator) -> Values:
    order = random.permutation(len(labels))
    return order[np.argsort(labels[order], kind="stable")]
