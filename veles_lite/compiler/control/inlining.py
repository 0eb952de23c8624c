"""On a CPU, a scan or a branch of small generated kernels becomes one kernel, with the loop in its code."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from veles_lite.compiler.lowering.stages import StagedLaunch, Stages, is_small
from veles_lite.devices.device import Target
from veles_lite.kernels.control import Branch, Loop, Step
from veles_lite.kernels.launch import Launch
from veles_lite.kernels.program import Program
from veles_lite.kernels.script import Script
from veles_lite.ops.dtypes import value_type

# Nothing interrupts a kernel, so it should end within about a second.
_MOST_VECTORS = 2**28


@dataclass(frozen=True, kw_only=True)
class _InlinedLaunch(Launch):
    whole: Loop | Branch


def inlined(step: Step, target: Target) -> Launch | None:
    if not isinstance(step, Script) or (vectors := _vectors([step.whole])) is None or vectors > _MOST_VECTORS:
        return None
    stages = Stages(target)
    _write(stages, [step.whole])
    launch = stages.launch()
    fields = {name: getattr(launch, name) for name in Launch.__dataclass_fields__ if name != "_"}
    return _InlinedLaunch(**fields, whole=step.whole) if launch.argument_count <= target.argument_limit else None


def _pieces(steps: Iterable[object]) -> Iterable[object]:
    """Single launches, loops and branches, and any other step as it is."""
    for step in steps:
        if isinstance(step, Program):
            yield from _pieces(step.launches)
        elif isinstance(step, StagedLaunch):
            yield from step.stages
        else:
            yield step.whole if isinstance(step, _InlinedLaunch) else step


def _vectors(steps: Iterable[object]) -> int | None:
    """How many it goes over at most, or None if it can't be inlined."""
    total = 0
    for piece in _pieces(steps):
        if is_small(piece):
            total += piece.vectors
        elif isinstance(piece, Branch) and (own := _vectors(piece.parts)) is not None:
            total += own
        elif isinstance(piece, Loop) and piece.flag is None and (own := _vectors(piece.parts)) is not None:
            total += own * (piece.turns or 0)
        else:
            return None
    return total


def _write(stages: Stages, steps: Iterable[object], depth: int = 0) -> None:
    for piece in _pieces(steps):
        if isinstance(piece, Loop):
            _write_loop(stages, piece, depth)
        elif isinstance(piece, Branch):
            stages.add(f"if (*({stages.pointer(piece.flag, value_type(piece.flag.dtype))})) {{")
            _write(stages, piece.if_true, depth)
            stages.add("} else {")
            _write(stages, piece.if_false, depth)
            stages.add("}")
        else:
            assert is_small(piece)
            stages.call(piece)


def _write_loop(stages: Stages, loop: Loop, depth: int) -> None:
    def point_at(turn: object) -> None:
        for row, stack, start, stride, is_written, ahead, wraps in loop.cursors:
            first = stages.pointer(stack, value_type(row.dtype), writes=is_written)
            stages.rows[row] = f"{first} + ({start} + (({turn} + {ahead}){' & 1' if wraps else ''}) * {stride})"

    turn = f"turn{depth}"
    point_at(0)
    _write(stages, loop.start, depth)
    # With two turns side by side, the compiler sees which copy of a carry each one reads.
    stages.add(f'_Pragma("unroll 2") for (int {turn} = 0; {turn} < {loop.turns}; {turn}++) {{')
    point_at(turn)
    _write(stages, loop.body, depth + 1)
    stages.add("}")
    point_at(loop.turns)
    _write(stages, loop.end, depth)
