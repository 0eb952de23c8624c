"""On a CPU, generated kernels too small to share among cores run as the stages of one. It spares compiling each."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeGuard

from veles_lite.array import Array
from veles_lite.compiler.expressions import Expression
from veles_lite.compiler.lowering.generated import GeneratedLaunch, launch_of
from veles_lite.devices.device import Target
from veles_lite.kernels.launch import Grid, Include, Launch
from veles_lite.ops.graph import DType, Value

_MOST_VECTORS, _MOST_ARRAYS = 512, 100


@dataclass(frozen=True, kw_only=True)
class StagedLaunch(GeneratedLaunch):
    stages: Sequence[GeneratedLaunch]


def staged(launches: Iterable[Launch], target: Target) -> Iterator[Launch]:
    for _, run in itertools.groupby(launches, is_small):
        parts = [*run]
        if len(parts) > 1 and can_be_staged(parts, target):
            stages = Stages(target)
            for part in filter(is_small, parts):
                stages.call(part)
            yield stages.launch()
        else:
            yield from parts


def can_be_staged(launches: Sequence[Launch], target: Target) -> bool:
    few = sum(len(launch.arrays) for launch in launches) < _MOST_ARRAYS
    return target.shapes == "cpu" and few and all(map(is_small, launches))


def is_small(launch: object) -> TypeGuard[GeneratedLaunch]:
    return isinstance(launch, GeneratedLaunch) and launch.vectors <= _MOST_VECTORS and launch.is_built_in


class Stages:
    """The code of a kernel that calls generated ones as functions."""

    def __init__(self, target: Target) -> None:
        self._code = Expression(target, (), dict[Value, Array]().__getitem__, 1)
        self._stages: list[GeneratedLaunch] = []
        self.add = self._code.add
        self.rows: dict[Array, str] = {}
        """Arrays that are no arguments, with the code that points to them."""

    def pointer(self, array: Array, dtype: DType, *, writes: bool = False) -> str:
        """What is read only after it was written is no input."""
        if array in self.rows:
            return self.rows[array]
        return self._code.pointer(array, dtype, writes=writes or array in self._code.writes)

    def call(self, stage: GeneratedLaunch) -> None:
        pointers = {array: self.pointer(array, stage.types[array]) for array in (*stage.reads, *stage.updates) if array}
        for array in filter(None, [*stage.updates, *stage.writes]):
            pointers[array] = self.pointer(array, stage.types[array], writes=True)
        self.add(f"stage{len(self._stages)}({', '.join(pointers[array] for array in filter(None, stage.arrays))});")
        self._stages.append(stage)

    def launch(self) -> StagedLaunch:
        code, stages = self._code, self._stages
        files = dict.fromkeys(map(str, itertools.chain(*(stage.includes for stage in stages), code.includes)))
        code.includes = [*map(Include, ["generated/alone.cl", *files])]
        for number, stage in enumerate(stages):
            constants = {**stage.sizes, **stage.constants, "STAGE": f"stage{number}"}
            code.includes.append(Include(stage.file, (*constants.items(),)))
        whole = launch_of("stages", code, Grid(1), sum(stage.vectors for stage in stages), {})
        return StagedLaunch(**vars(whole), stages=stages)
