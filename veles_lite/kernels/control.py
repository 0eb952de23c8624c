"""Loops and branches around programs. Here Python drives them. On the cpu device, script.py does without."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from veles_lite import limits
from veles_lite.array import Array
from veles_lite.devices.device import KernelDevice, Target
from veles_lite.kernels.launch import Grid, Launch, spread
from veles_lite.kernels.program import Program

# CUDA records what is submitted together as one graph.
_LAUNCHES_AT_ONCE = 256
_ENTRY_TYPES = {1: "uchar", 2: "ushort", 4: "int", 8: "ulong"}


class Step(Protocol):
    def run(self) -> None: ...


class Cursor(NamedTuple):
    """At each turn, `row` stands for the entries of `stack` from start + stride × (turn + ahead) on."""

    row: Array
    stack: Array
    start: int
    stride: int
    is_written: bool
    ahead: int = 0
    wraps: bool = False
    """Whether it goes back and forth between two rows."""


class Compound:
    """A step that is made of others."""

    @property
    def parts(self) -> Sequence[Step]:
        raise NotImplementedError

    @property
    def own_arrays(self) -> Iterable[Array]:
        """Those that it uses itself, beside its parts."""
        return ()

    def run(self) -> None:
        raise NotImplementedError


def all_steps(steps: Iterable[Step]) -> Iterator[Step]:
    """These, and their parts at any depth."""
    for step in steps:
        yield step
        if isinstance(step, Compound):
            yield from all_steps(step.parts)


@dataclass(eq=False)
class Branch(Compound):
    flag: Array
    if_true: Sequence[Step]
    if_false: Sequence[Step]

    @property
    def parts(self) -> Sequence[Step]:
        return [*self.if_true, *self.if_false]

    @property
    def own_arrays(self) -> Iterable[Array]:
        return [self.flag]

    def run(self) -> None:
        _run_each(self.if_true if self.flag.peek().item() else self.if_false)


class Loop(Compound):
    """Without a `flag` it takes so many `turns`. With one, it goes on while that is set, and raises past them."""

    def __init__(
        self,
        device: KernelDevice,
        *,
        start: Sequence[Step],
        body: Sequence[Step],
        end: Sequence[Step],
        cursors: Sequence[Cursor],
        turns: int | None,
        flag: Array | None,
        copies_rows: bool,
    ) -> None:
        self.start, self.body, self.end, self.cursors, self.turns, self.flag = start, body, end, cursors, turns, flag
        if copies_rows and cursors:
            turn, same_turn = Array.temporary([1], np.int32), Array.temporary([1], np.int32)
            read, written = ([own for own in cursors if own.is_written == writes] for writes in (False, True))
            fetch = Program(device, lambda target: _copy_rows(target, read, turn, same_turn, into_the_stacks=False))
            keep = Program(device, lambda target: _copy_rows(target, written, same_turn, turn, into_the_stacks=True))
            restart = Program(device, lambda target: [Launch("control/first_turn.cl", grid=Grid(1), writes=[turn])])
            self.start, self.body = [*start, restart], [fetch, *body, keep]

    @property
    def parts(self) -> Sequence[Step]:
        return [*self.start, *self.body, *self.end]

    @property
    def own_arrays(self) -> Iterable[Array]:
        return [cursor.stack for cursor in self.cursors]

    def run(self) -> None:
        _run_each(self.start)
        if self.flag is None:
            assert self.turns is not None
            self._repeat(self.turns)
        else:
            for turn in itertools.count():
                if not self.flag.peek():
                    break
                if turn == self.turns:
                    raise limits.too_many_turns(turn)
                _run_each(self.body)
        _run_each(self.end)

    def _repeat(self, turns: int) -> None:
        programs = [step for step in self.body if isinstance(step, Program)]
        if len(programs) < len(self.body):
            for _ in range(turns):
                _run_each(self.body)
            return
        _run_each(programs)
        together = max(1, _LAUNCHES_AT_ONCE // sum(len(program.launches) for program in programs))
        batches, rest = divmod(turns - 1, together)
        if batches:
            Program.run_repeatedly(programs * together, batches)
        if rest:
            Program.run_repeatedly(programs, rest)


def _run_each(steps: Iterable[Step]) -> None:
    for step in steps:
        step.run()


def _copy_rows(
    target: Target, cursors: Sequence[Cursor], turn: Array, next_turn: Array, *, into_the_stacks: bool
) -> Iterator[Launch]:
    most = target.argument_limit // 2 - 1
    for first in range(0, max(1, len(cursors)), most):
        some = cursors[first : first + most]
        rows, stacks = [own.row for own in some], [own.stack for own in some]
        listed = (
            f"X({_ENTRY_TYPES[own.row.device_dtype.itemsize]}, from{number}, to{number}, {own.start}, ({own.stride}), "
            f"{own.row.size})"
            for number, own in enumerate(some)
        )
        yield Launch(
            "control/copy_rows.cl",
            grid=spread(target, max((row.size for row in rows), default=1), 4096),
            reads=[turn, *(rows if into_the_stacks else stacks)],
            updates=stacks if into_the_stacks else [],
            writes=[next_turn] if into_the_stacks else [*rows, next_turn],
            constants={"ROWS(X)": " ".join(listed), "INTO_THE_STACKS": into_the_stacks},
        )
