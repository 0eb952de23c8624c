"""Targets that are sequences of labels with lengths of their own, as for CTC. They are held as rows that end in -1."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from veles_lite.array import Values
from veles_lite.data.parts import as_parts, from_parts
from veles_lite.sequences import Sequences


def misalignment(name: str, inputs: Collection[Any], y: Sequences) -> str | None:
    """In words, if the target ends where none of the inputs of unequal lengths does."""
    ragged = [x for x in inputs if isinstance(x, Sequences)]
    if any(np.array_equal(x.lengths, y.lengths) for x in ragged):
        return None
    x = next(iter(ragged or inputs))
    lengths = x.lengths if isinstance(x, Sequences) else np.full(len(x), np.shape(x)[1:2] or 1)
    if len(lengths) != len(y) or not (other := np.flatnonzero(lengths != y.lengths)).size:
        return None
    return f"Sequence {other[0]} of the {name} set has {lengths[other[0]]} steps in x, but {y.lengths[other[0]]} in y."


def is_labels(y: object) -> bool:
    return isinstance(y, Sequences) and y.dtype.kind in "iu" and len(y.shape) == 2


def as_rows(y: Sequences, width: int) -> Values:
    rows = np.full((len(y), width), -1, np.int64)
    rows[np.arange(width) < y.lengths[:, None]] = np.concatenate([*y])
    return rows


def with_transcripts(given: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """The splits with such targets as rows. Also, by the key of each, where its lengths differ from the input's."""
    pairs = {name: pair for name, pair in given.items() if type(pair) is tuple and len(pair) > 1}
    targets, found = {name: dict(as_parts(pair[1])) for name, pair in pairs.items()}, {}
    for key in [key for key in targets.get("train", ()) if all(is_labels(own.get(key)) for own in targets.values())]:
        reasons = (misalignment(name, as_parts(pairs[name][0]).values(), own[key]) for name, own in targets.items())
        if reason := next(filter(None, reasons), None):
            found[key], width = reason, max(own[key].shape[1] for own in targets.values())
            for own in targets.values():
                own[key] = as_rows(own[key], width)
    changed = {name: (pair[0], from_parts(targets[name]), *pair[2:]) for name, pair in pairs.items() if found}
    return {**given, **changed}, found
