"""What a layer owes to sequences of unequal length: their new lengths, and zeros past each one's end."""

from collections.abc import Iterator

import numpy as np

from veles_lite.array import Array, Values
from veles_lite.devices.device import Target
from veles_lite.kernels.launch import Launch, spread, teams
from veles_lite.units.batches.lengths import Lengths


def steps_inside(lengths: Array, steps: int) -> Values:
    """(batch, steps): whether a step lies before its sequence's end."""
    inside: Values = np.arange(steps) < lengths.read()[:, None]
    return inside


class Ends:
    """`table` gives the output's length for each length of the input."""

    def __init__(self, source: Lengths, table: Values) -> None:
        self._source, self._table = source, Array(table.astype(np.int32))
        self.lengths = source if np.array_equal(table, np.arange(len(table))) else source.through(table)

    def numpy_measure(self) -> None:
        if self.lengths is not self._source:
            self.lengths.write(self._table.read()[self._source.read()])

    def measure_launches(self, target: Target) -> Iterator[Launch]:
        if self.lengths is not self._source:
            yield Launch(
                "sequences/measure.cl",
                grid=spread(target, self.lengths.size),
                reads=[self._source, self._table],
                writes=[self.lengths],
                constants={"BATCH": self.lengths.size},
            )

    def numpy_clear(self, array: Array) -> None:
        values = array.read().copy()
        values[~steps_inside(self.lengths, array.shape[1])] = 0
        array.write(values)

    def clear_launch(self, target: Target, array: Array) -> Launch:
        batch, steps = array.shape[:2]
        return Launch(
            "sequences/clear_ends.cl",
            grid=teams(target, batch, array.size // batch),
            reads=[self.lengths],
            updates=[array],
            constants={"STEPS": steps, "FEATURES": array.size // (batch * steps)},
        )
