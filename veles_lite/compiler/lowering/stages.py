"""On a CPU, generated kernels too small to share among cores run as the stages of one. It spares compiling each."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import cast

from veles_lite.array import Array
from veles_lite.compiler.expressions import Expression
from veles_lite.compiler.lowering.generated import GeneratedLaunch, launch_of
from veles_lite.devices.device import Target
from veles_lite.kernels.launch import Grid, Include, Launch
from veles_lite.ops.graph import Value

_MOST_VECTORS, _MOST_ARRAYS = 512, 100


def staged(launches: Iterable[Launch], target: Target) -> Iterator[Launch]:
    for _, run in itertools.groupby(launches, _is_small):
        stages = [*run]
        if len(stages) > 1 and can_be_staged(stages, target):
            yield _joined(cast(list[GeneratedLaunch], stages), target)
        else:
            yield from stages


def can_be_staged(launches: Sequence[Launch], target: Target) -> bool:
    few = sum(len(launch.arrays) for launch in launches) < _MOST_ARRAYS
    return target.shapes == "cpu" and few and all(map(_is_small, launches))


def _is_small(launch: Launch) -> bool:
    return isinstance(launch, GeneratedLaunch) and launch.vectors <= _MOST_VECTORS and launch.is_built_in


def _joined(stages: list[GeneratedLaunch], target: Target) -> Launch:
    code = Expression(target, (), dict[Value, Array]().__getitem__, 1)
    files = dict.fromkeys(str(file) for stage in stages for file in stage.includes)
    code.includes = [*map(Include, files)]
    for number, stage in enumerate(stages):
        pointers = {}
        for array in filter(None, [*stage.reads, *stage.updates]):
            pointers[array] = code.pointer(array, stage.types[array], writes=array in code.writes)
        for array in filter(None, [*stage.updates, *stage.writes]):
            pointers[array] = code.pointer(array, stage.types[array], writes=True)
        code.add(f"stage{number}({', '.join(pointers[array] for array in filter(None, stage.arrays))});")
        constants = {**stage.sizes, **stage.constants, "STAGE": f"stage{number}"}
        code.includes.append(Include(stage.file, (*constants.items(),)))
    return launch_of("stages", code, Grid(1), sum(stage.vectors for stage in stages), {})
