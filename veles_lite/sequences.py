"""Sequences of unequal length, as users hand them over."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from veles_lite.array import Shape, Values, as_numbers
from veles_lite.errors import BadFormatError, shape_text


class Sequences:
    """A list of sequences, each (time, features) or (time,), or else a padded array and its `lengths`.

    It serves wherever an array of samples does. Each sequence then gives what it would give alone.

    Examples:
        >>> Sequences([np.ones((5, 2)), np.ones((3, 2))]).lengths.tolist()
        [5, 3]
    """

    def __init__(self, sequences: Iterable[ArrayLike], lengths: ArrayLike | None = None) -> None:
        items = [as_numbers(item, f"Sequence {index}") for index, item in enumerate(sequences)]
        if not items:
            raise BadFormatError("Sequences needs at least one sequence.")
        for index, item in enumerate(items):
            if item.ndim not in (1, 2):
                raise BadFormatError(f"Sequence {index} is {shape_text(item.shape)}, not (time, features) or (time,).")
            if item.shape[1:] != items[0].shape[1:]:
                raise BadFormatError(
                    f"Sequence {index} is {shape_text(item.shape)}, and sequence 0 is {shape_text(items[0].shape)}. "
                    "Only their lengths may differ."
                )
        self.lengths = _checked_lengths(lengths, [len(item) for item in items])
        dtype = np.result_type(*{item.dtype for item in items})
        self.padded: Values = np.zeros((len(items), max(map(len, items)), *items[0].shape[1:]), dtype)
        """(samples, time, ...), zero past each sequence's end."""
        for row, item, length in zip(self.padded, items, self.lengths, strict=True):
            row[:length] = item[:length]

    @property
    def shape(self) -> Shape:
        return self.padded.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.padded.dtype

    def __len__(self) -> int:
        return len(self.lengths)

    @overload
    def __getitem__(self, rows: int) -> Values: ...

    @overload
    def __getitem__(self, rows: slice | Values) -> Sequences: ...

    def __getitem__(self, rows: int | slice | Values) -> Values | Sequences:
        if isinstance(rows, int | np.integer):
            return self.padded[rows, : self.lengths[rows]]
        return padded_sequences(self.padded[rows], self.lengths[rows])  # a rank's slice of a batch may hold none

    def __iter__(self) -> Iterator[Values]:
        return (row[:length] for row, length in zip(self.padded, self.lengths, strict=True))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Values:
        return np.array(self.padded, dtype, copy=copy)

    def __repr__(self) -> str:
        return f"<{len(self):,} Sequences of {self.lengths.min()} to {self.lengths.max()} steps>"


def padded_sequences(padded: Values, lengths: Values) -> Sequences:
    """Unchecked, for the engine's own: they are zero past their ends already, and a step may have any shape."""
    sequences = Sequences.__new__(Sequences)
    sequences.padded, sequences.lengths = padded, lengths
    return sequences


def _checked_lengths(given: ArrayLike | None, room: list[int]) -> Values:
    lengths = np.array(room) if given is None else as_numbers(given, "lengths")
    if lengths.shape != (len(room),) or lengths.dtype.kind == "f":
        raise BadFormatError(f"lengths must hold a whole number for each of the {len(room):,} sequences.")
    if (bad := np.flatnonzero((lengths < 1) | (lengths > room))).size:
        limit = f", and at most the {room[bad[0]]} that are given" if lengths[bad[0]] > 0 else ""
        raise BadFormatError(f"Sequence {bad[0]} has {lengths[bad[0]]} steps. It needs at least 1{limit}.")
    return lengths.astype(np.int32)
