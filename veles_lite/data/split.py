"""The samples of one split."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple, Self

import numpy as np

from veles_lite.array import Values
from veles_lite.data.lazy import SIDES, Batches, LazyArray, reading
from veles_lite.data.parts import as_parts, first_part, from_parts
from veles_lite.data.rows import Joined, Rows, in_doubles
from veles_lite.data.samples import Inputs, Stored, subset
from veles_lite.sequences import Sequences

Key = tuple[str, str]
"""A side ("x", "y" or "weights"), and the name of a part of it, or ""."""


class _Pair(NamedTuple):
    x: Any
    """An array, `Sequences`, or a dict of them."""
    y: Any
    """An array or a dict of them. None where the network is to reconstruct x."""


class Split(_Pair):
    """It unpacks as (x, y), with or without `weights`."""

    weights: Stored | None = None
    unrounded: Mapping[Key, Rows] = MappingProxyType({})
    """The values that were given, of the columns that lost digits to float32."""

    def __new__(cls, x: Any, y: Any, weights: Stored | None = None) -> Self:
        self = super().__new__(cls, x, y)
        self.weights = weights
        return self

    @classmethod
    def of(cls, columns: Mapping[Key, Inputs]) -> Split:
        sides = ({key: values for (own, key), values in columns.items() if own == side} for side in SIDES)
        return cls(*(from_parts(parts) if parts else None for parts in sides))

    @property
    def columns(self) -> dict[Key, Inputs]:
        sides = ((side, given) for side, given in zip(SIDES, (*self, self.weights), strict=True) if given is not None)
        return {(side, key): values for side, given in sides for key, values in as_parts(given).items()}

    @property
    def samples(self) -> int:
        return len(first_part(self.x))

    @property
    def source(self) -> object:
        """What makes its samples, if users' code does."""
        values = first_part(self.x)
        stored = values.stored if isinstance(values, Rows) else None
        return stored.source if isinstance(stored, LazyArray) else stored if isinstance(stored, Joined) else None

    @property
    def is_a_stream(self) -> bool:
        return isinstance(self.source, Batches)

    def take(self, rows: Values | slice, epoch: int = 1) -> Split:
        with reading(epoch):
            return self._each(lambda values: values[rows])

    def subset(self, rows: Values) -> Split:
        """Like `take`, but what isn't in memory stays where it is."""
        split = self._each(lambda values: values[rows] if isinstance(values, Sequences) else subset(values, rows))
        split.unrounded = {key: values.subset(rows) for key, values in self.unrounded.items()}
        return split

    def joined(self, other: Split) -> Split:
        ours, theirs = self.columns, other.columns
        columns, unrounded = {key: _joined(values, theirs[key]) for key, values in ours.items()}, {}
        for key in {*self.unrounded, *other.unrounded}:
            first, second = self.unrounded.get(key), other.unrounded.get(key)
            if isinstance(columns[key], Rows):
                whole = Joined(_restored(ours[key], first), _restored(theirs[key], second))
                columns[key] = Rows(whole, dtype=np.float32)
            else:
                unrounded[key] = Rows(Joined(first or np.asarray(ours[key]), second or np.asarray(theirs[key])))
        split = Split.of(columns)
        split.unrounded = unrounded
        return split

    def in_doubles(self) -> Split:
        """With all the digits that it was given, for precision "float64"."""
        columns = self.columns.items()
        return Split.of({key: _restored(values, self.unrounded.get(key)) for key, values in columns})

    def _each(self, function: Callable[[Inputs], Inputs]) -> Split:
        return Split.of({key: function(values) for key, values in self.columns.items()})


def _restored(kept: Inputs, given: Rows | None) -> Inputs:
    if given is None or isinstance(kept, Rows):
        values: Inputs = in_doubles(kept)
        return values
    whole, rounded = np.asarray(given), np.asarray(kept)
    whole = np.where(whole.astype(np.float32) == rounded, whole, rounded)  # either may have been changed since
    return Sequences(whole, kept.lengths) if isinstance(kept, Sequences) else whole


def _joined(first: Inputs, second: Inputs) -> Inputs:
    if isinstance(first, Sequences) and isinstance(second, Sequences):
        return Sequences(np.concatenate([first.padded, second.padded]), np.concatenate([first.lengths, second.lengths]))
    if isinstance(first, Rows) and isinstance(second, Rows) and first.stored is second.stored:
        return Rows(first.stored, np.concatenate([first.order, second.order]), first.dtype)
    lazy = isinstance(first, Rows) or isinstance(second, Rows)
    return Rows(Joined(first, second)) if lazy else np.concatenate([first, second])
