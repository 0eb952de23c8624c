"""The lengths of a batch of sequences, as they pass through a network."""

from __future__ import annotations

import numpy as np

from veles_lite.array import Array, Values
from veles_lite.errors import BadFormatError, blame


class Lengths(Array):
    """An int32 for each row. It knows what became of each length that the network may be given.

    So a length that some layer can't take is refused on the host, and no device has to be asked.
    """

    def __init__(self, batch: int, steps: int) -> None:
        super().__init__()
        self.allocate([batch], np.int32)
        self.by_origin: Values = np.arange(steps + 1)
        """For each length of the network's input, the length here."""
        self._origin, self._expected = self, np.zeros(0, int)
        self._refusals: dict[int, tuple[object, str]] = {}

    def through(self, table: Values) -> Lengths:
        lengths = Lengths(self.size, 0)
        lengths.by_origin, lengths._origin = table[self.by_origin], self._origin
        return lengths

    def expect(self, lengths: Values) -> None:
        """Whoever feeds the network says here what is to come."""
        self._expected = np.unique(lengths)
        for length in self._refusals.keys() & self._expected.tolist():
            unit, why = self._refusals[length]
            with blame(unit):
                raise BadFormatError(f"a sequence of {length} steps {why}")

    def refuse(self, unfit: Values, unit: object, why: str) -> None:
        """`unfit` is a mask like `by_origin`."""
        for length in np.flatnonzero(unfit[1:]).tolist():
            self._origin._refusals.setdefault(length + 1, (unit, why))
        self._origin.expect(self._origin._expected)
