"""Numbers that change at each step, but that the host knows ahead, so that a step needs no upload."""

import itertools
from collections.abc import Callable, Hashable

import numpy as np
from numpy.typing import DTypeLike

from veles_lite.array import Array, Values

Row = tuple[float, ...]
_PLANNED_STEPS = 512
_LONGEST_STRIDE = 16
# The rows that are planned past a stretch, for the ordinary steps before the next one.
_SPARE_STEPS = 3
_SHORT_STRETCH = 32


class _Clock(Array):
    def sample(self) -> Values:
        """A trial reads the table's first row."""
        return np.zeros(self.shape, self.dtype)


class PlannedArray(Array):
    """Holds `row_at(step)` for the step that it was last moved to. A graph loads it like any array.

    A merged launch reads `table` instead, at the row that its clock gives, and advances that clock. Each step's row is
    checked against the table, so `row_at` may change its mind at any time.
    """

    def __init__(self, row_at: Callable[[int], Row], columns: int, dtype: DTypeLike) -> None:
        super().__init__()
        self.allocate([columns], dtype)
        self.table = Array.zeros([_PLANNED_STEPS, columns], self.device_dtype)
        self._row_at = row_at
        self._row: Row = ()
        self._step = 0
        self._plan: list[Row] = []
        self._position = 0
        self._next_rows = _PLANNED_STEPS
        self._clocks: dict[Hashable, Array] = {}
        self._first_versions: list[tuple[Array, int]] = []

    @property
    def longest_stretch(self) -> int:
        return self.table.shape[0] - _SPARE_STEPS

    def move_through(self, first: int, rows: list[Row]) -> None:
        """After a step, call this before several more in a row, of launches that all read the table."""
        count, start = len(rows), self._position + 1
        if self._plan[start : start + count] != rows:
            # A plan that has served to its end is followed by a longer one, where an upload costs more than rows do.
            has_served = count <= _SHORT_STRETCH and self._plan[start:] == rows[: len(self._plan) - start]
            spare = min(2 * len(self._plan), _PLANNED_STEPS - count) if has_served else 0
            self._set_plan([*rows, *map(self._row_at, range(first + count, first + count + max(spare, _SPARE_STEPS)))])
            self._next_rows, start = _SPARE_STEPS, 0
        self._position, self._step, self._row = start + count - 1, first + count - 1, rows[-1]
        self.version += count

    def move_to(self, step: int) -> None:
        """Call this before each run of the launches that read the array."""
        self._row = self._row_at(step)
        self.compact(self._current_values)
        self.version += 1
        previous, self._step = self._step, step
        if not self._clocks:
            return
        self._position += 1
        if not self._plan or step <= previous:  # a run begins, or begins again
            self._plan_ahead(_PLANNED_STEPS, 1)
        elif self._position == len(self._plan):
            # A program that takes two steps at each run has two arrays, and each sees every other step.
            stride = step - previous if 0 < step - previous <= _LONGEST_STRIDE else 1
            self._plan_ahead(self._next_rows, stride)
        elif self._plan[self._position] != self._row or not self._clocks_are_right():
            self._plan_ahead(1, 1)

    def clock(self, launch: Hashable, groups: int) -> Array:
        """A cell for each of a launch's work-groups. A launch that is planned again keeps its clock."""
        if launch not in self._clocks:
            self._clocks[launch] = _Clock.zeros([groups], np.int32)
            if self._row:
                self._plan_ahead(1, 1)
        return self._clocks[launch]

    def _current_values(self) -> Values:
        return np.array(self._row, self.dtype)

    def _clocks_are_right(self) -> bool:
        """Each run raises a clock's version by one. An interrupted step may have left some launches out."""
        for clock, first in self._first_versions:  # noqa: SIM110 (a generator would double the time)
            if clock.version - first != self._position:
                return False
        return True

    def _plan_ahead(self, rows: int, stride: int) -> None:
        self._set_plan([self._row, *map(self._row_at, range(self._step + stride, self._step + rows * stride, stride))])

    def _set_plan(self, plan: list[Row]) -> None:
        table = np.zeros(self.table.shape, self.table.dtype)
        table.ravel()[: len(plan) * self.size] = np.fromiter(itertools.chain.from_iterable(plan), float)
        self.table.hold(table)
        for clock in self._clocks.values():
            clock.hold(np.zeros(clock.shape, np.int32))
        self._first_versions = [(clock, clock.version) for clock in self._clocks.values()]
        self._plan, self._position, self._next_rows = plan, 0, min(2 * len(plan), _PLANNED_STEPS)
