"""A data set's classes: their counts, and warnings about those unlikely to be meant."""

from __future__ import annotations

import logging
import re
from typing import TYPE_CHECKING

import numpy as np

from veles_lite.array import Values
from veles_lite.data.parts import as_parts
from veles_lite.data.rows import Rows, chunks
from veles_lite.sequences import Sequences

if TYPE_CHECKING:
    from veles_lite.data.dataset import Dataset

_LOG = logging.getLogger("veles_lite.data")
_FEW_SAMPLES, _RARE_SHARE = 5, 0.02
_NO_CLASS = re.compile(r"\?|na|n/a|nan|null|unlabell?ed|unsorted|images|masks|labels|annotations|train|test|val(id)?")


def class_counts(data: Dataset, split: str = "train") -> Values | None:
    """Of samples, pixels, or the steps that are no padding."""
    y = data.splits[split].y
    if not isinstance(y, np.ndarray | Rows) or y.dtype != np.int32 or data.splits[split].source:
        return None
    count = len(data.classes or ())
    if not count:
        return None
    parts = as_parts(data.splits[split].x)
    inputs = [parts[data.target_inputs[""]]] if data.target_inputs else parts.values()
    for x in (x for x in inputs if isinstance(x, Sequences) and x.shape[:2] == y.shape[:2]):
        y = np.where((np.arange(x.shape[1]) < x.lengths[:, None]).T, np.asarray(y).T, -1).T
    pieces = (np.bincount(y[rows].clip(-1, count).ravel() + 1, minlength=count + 2) for rows in chunks(y.shape))
    counts: Values = np.sum([*pieces], axis=0)
    return counts[1:-1]


def warn_of_odd_classes(where: object, data: Dataset) -> None:
    names, counts = data.classes or (), class_counts(data)
    alike: dict[str, str] = {}
    for name in names:
        # Signs and comparisons tell classes apart, and so does the case of a short code.
        key = re.sub(r"[\s_'\"]|(?<=[^\W\d])-(?=\w)|[.,;:!]+$", "", name)
        key = key.casefold().removesuffix("s") if len(key) > 3 else key.casefold() if len(key) == 3 else key
        if alike.setdefault(key, name) != name:
            _LOG.warning("%s: %r and %r are two classes. If they mean one, spell them alike.", where, alike[key], name)
        if _NO_CLASS.fullmatch(name.casefold()):
            _LOG.warning("%s: %r is taken for a class. If it isn't one, remove its samples.", where, name)
    if counts is None:
        return
    rare = [
        f"{name!r} ({count:,})"
        for name, count in zip(names, counts.tolist(), strict=True)
        if count < _RARE_SHARE * counts.max() or count < min(_FEW_SAMPLES, counts.max() / 2)
    ]
    if rare:
        listed = ", ".join(rare[:8]) + f", and {len(rare) - 8} more" * (len(rare) > 8)
        _LOG.warning("%s: some classes are rare in train: %s. With `balance`, each counts alike.", where, listed)
    held = sum(split.samples for name, split in data.splits.items() if name != "train")
    if held > 4 * data.train.samples:
        _LOG.warning(
            "%s: train has %d samples, but %d are held out. Are they swapped?", where, data.train.samples, held
        )
