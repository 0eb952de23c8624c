"""What every reader gives, and the cutting of that into splits."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from veles_lite.array import Values
from veles_lite.errors import BadFormatError
from veles_lite.units.data.preprocessing import Preprocessing
from veles_lite.units.data.samples import Stored, subset

_UNSEEN = str.maketrans("\N{NO-BREAK SPACE}", " ", "\0\N{ZERO WIDTH SPACE}\N{BYTE ORDER MARK}")

WHOLE = "all"
"""The one part of files that come without splits."""
SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}


@dataclass(frozen=True)
class Part:
    x: Stored
    y: Stored | None = None
    names: Sequence[str] | Values | None = None
    """Where each sample is from: a file, or the number of a line."""

    def take(self, rows: Values) -> Part:
        names = None if self.names is None else np.asarray(self.names)[rows]
        return Part(subset(self.x, rows), None if self.y is None else subset(self.y, rows), names)


@dataclass(frozen=True)
class Loaded:
    parts: dict[str, Part]
    classes: Sequence[str] | None = None
    preprocessing: Preprocessing = field(default_factory=Preprocessing)


def cut_into_splits(parts: dict[str, Part], validation: float, test: float, seed: int) -> dict[str, Part]:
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


def _hold_out(part: Part, share: float, random: np.random.Generator) -> tuple[Part, Part]:
    """The rest, and a random share of each class. Every class keeps a sample in the rest."""
    count, y = len(part.x), part.y
    labelled = y is not None and y.dtype.kind != "f" and y.shape[1:] in ((), (1,))
    labels = np.asarray(y).ravel() if labelled else np.zeros(count)
    order = random.permutation(count)
    order = order[np.argsort(labels[order], kind="stable")]
    spare = order[1:][labels[order][1:] == labels[order][:-1]]
    if not len(spare):
        raise BadFormatError(f"Too few samples to hold any out: {count} in {len(set(labels))} classes. Give more.")
    # Even steps through samples that are sorted by class give each class its share.
    wanted = min(len(spare), max(1, round(count * share)))
    held = np.zeros(count, bool)
    held[spare[((np.arange(wanted) + 0.5) * len(spare) / wanted).astype(int)]] = True
    return part.take(np.flatnonzero(~held)), part.take(np.flatnonzero(held))


def tidy(text: str) -> str:
    """Without the differences that can't be seen: outer spaces, empty characters, and how accents are composed."""
    return unicodedata.normalize("NFC", text.translate(_UNSEEN).strip())


def in_natural_order(names: Iterable[str]) -> list[str]:
    """With "2" before "10"."""

    def key(name: str) -> tuple[list[str], str]:
        return [piece.zfill(20) if piece.isdecimal() else piece.casefold() for piece in re.split(r"(\d+)", name)], name

    return sorted(names, key=key)
