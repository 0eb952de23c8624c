"""Writing the instructions that script.c runs. A cell is an int64, known by its address."""

from __future__ import annotations

import ctypes
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from veles_lite.devices.cpu.pool import BoundLaunch

_LAUNCH, _MOVE, _COUNT, _JUMP, _JUMP_AT, _JUMP_UNLESS, _FAIL_AT, _END = range(8)
_FIELDS = ["kind", "target", "turn", "cell", "source", "start", "stride", "ahead", "mask"]


class Instructions:
    def __init__(self) -> None:
        self._rows: list[dict[str, int]] = []
        self._cells: list[ctypes.c_int64] = []
        self.launches: list[BoundLaunch] = []
        self.next = ctypes.c_int64()
        """The place of the instruction that a run goes on with."""

    @property
    def place(self) -> int:
        """Of the instruction that is added next."""
        return len(self._rows)

    def cell(self, value: int) -> int:
        self._cells.append(cell := ctypes.c_int64(value))
        return ctypes.addressof(cell)

    def launch(self, launch: BoundLaunch) -> None:
        self.launches.append(launch)
        self._add(_LAUNCH, source=np.frombuffer(launch, np.uint8).ctypes.data)

    def move(self, cell: int, source: int, start: int, stride: int, turn: int, ahead: int, *, wraps: bool) -> None:
        """cell = source + start + stride × (turn + ahead). If it wraps, only the last bit of that factor counts."""
        mask = 1 if wraps else -1
        self._add(_MOVE, cell=cell, source=source, start=start, stride=stride, turn=turn, ahead=ahead, mask=mask)

    def count(self, turn: int, *, restart: bool = False) -> None:
        self._add(_COUNT, turn=turn, mask=0 if restart else -1)

    def jump(self) -> int:
        """Like the other jumps, it gives its own place, for `land`."""
        return self._add(_JUMP)

    def jump_at(self, turn: int, count: int) -> int:
        return self._add(_JUMP_AT, turn=turn, start=count)

    def jump_unless(self, pointer: int) -> int:
        """The cell points to a bool."""
        return self._add(_JUMP_UNLESS, source=pointer)

    def fail_at(self, turn: int, count: int) -> None:
        self._add(_FAIL_AT, turn=turn, start=count)

    def land(self, jump: int, place: int | None = None) -> None:
        """Have a jump go to this place, by default to what is added next."""
        self._rows[jump]["target"] = self.place if place is None else place

    def finish(self) -> None:
        self._add(_END)
        self._table = np.array([[row.get(field, 0) for field in _FIELDS] for row in self._rows], np.int64)
        self.address = ctypes.c_void_p(self._table.ctypes.data)

    @property
    def exceeded(self) -> int | None:
        """If the last run stopped at a `fail_at`, its count."""
        row = self._rows[self.next.value]
        return row["start"] if row["kind"] == _FAIL_AT else None

    def _add(self, kind: int, **fields: int) -> int:
        self._rows.append({"kind": kind, **fields})
        return self.place - 1
