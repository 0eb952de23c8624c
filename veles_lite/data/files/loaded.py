"""What every reader gives."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from veles_lite.array import Values
from veles_lite.data.preprocessing import Preprocessing
from veles_lite.data.samples import Stored, subset

if TYPE_CHECKING:
    from veles_lite.data.files.masks import WholeImages

_UNSEEN = str.maketrans("\N{NO-BREAK SPACE}", " ", "\0\N{ZERO WIDTH SPACE}\N{BYTE ORDER MARK}")

WHOLE = "all"
"""The one part of files that come without splits."""
SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}


@dataclass(frozen=True)
class RawSplit:
    x: Stored
    y: Stored | None = None
    names: Sequence[str] | Values | None = None
    """Where each sample is from: a file, or the number of a line."""
    times: Values | None = None
    groups: Values | None = None
    """What it is to be split by, if not at random."""

    def take(self, rows: Values) -> RawSplit:
        lists = (None if own is None else np.asarray(own)[rows] for own in (self.names, self.times, self.groups))
        return RawSplit(subset(self.x, rows), None if self.y is None else subset(self.y, rows), *lists)


@dataclass(frozen=True)
class Loaded:
    parts: dict[str, RawSplit]
    classes: Sequence[str] | None = None
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    notes: dict[str, str] = field(default_factory=dict)
    whole_images: WholeImages | None = None
    """If the samples are crops, what they were cut from."""


def tidy(text: str) -> str:
    """Without the differences that can't be seen: outer spaces, empty characters, and how accents are composed."""
    if text.isascii():  # which is several times as quick
        return text.replace("\0", "").strip()
    return unicodedata.normalize("NFC", text.translate(_UNSEEN).strip())


def in_natural_order(names: Iterable[str]) -> list[str]:
    """With "2" before "10"."""

    def key(name: str) -> tuple[list[str], str]:
        return [piece.zfill(20) if piece.isdecimal() else piece.casefold() for piece in re.split(r"(\d+)", name)], name

    return sorted(names, key=key)
