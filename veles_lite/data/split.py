"""The samples of one split."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from veles_lite.array import Values
from veles_lite.data.lazy import SIDES, Batches, LazyArray, reading
from veles_lite.data.parts import as_parts, first_part, from_parts
from veles_lite.data.rows import Joined, Rows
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
        return self._each(lambda values: values[rows] if isinstance(values, Sequences) else subset(values, rows))

    def joined(self, other: Split) -> Split:
        theirs = other.columns
        return Split.of({key: _joined(values, theirs[key]) for key, values in self.columns.items()})

    def _each(self, function: Callable[[Inputs], Inputs]) -> Split:
        return Split.of({key: function(values) for key, values in self.columns.items()})


def _joined(first: Inputs, second: Inputs) -> Inputs:
    if isinstance(first, Sequences) and isinstance(second, Sequences):
        return Sequences(np.concatenate([first.padded, second.padded]), np.concatenate([first.lengths, second.lengths]))
    if isinstance(first, Rows) and isinstance(second, Rows) and first.stored is second.stored:
        return Rows(first.stored, np.concatenate([first.order, second.order]), first.dtype)
    lazy = isinstance(first, Rows) or isinstance(second, Rows)
    return Rows(Joined(first, second)) if lazy else np.concatenate([first, second])
