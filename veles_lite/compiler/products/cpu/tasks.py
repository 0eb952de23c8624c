"""Launches whose work-items draw tasks from counters. See ocl/cpu/tasks.cl."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from veles_lite.array import Array
from veles_lite.compiler.products.cpu.tiles import L1_FLOATS, L2_FLOATS, best_shards, divisors
from veles_lite.compiler.products.geometry import Correlation
from veles_lite.compiler.products.operands import Epilogue, Images
from veles_lite.compiler.products.packing import Packing
from veles_lite.devices.device import Target
from veles_lite.kernels.free_sizes import is_free
from veles_lite.kernels.launch import Counter, Grid, Include, Launch, ceil_div, floor_power_of_two, round_up

_INTS_PER_COUNTER = 32


@dataclass(frozen=True, kw_only=True)
class TaskLaunch(Launch):
    tasks: int
    """The kernel counts them itself, from its sizes."""


def task_launch(
    file: str,
    target: Target,
    *,
    tasks: int,
    scratch: int,
    reads: Sequence[Array | None],
    writes: Sequence[Array | None],
    constants: dict[str, object],
    sizes: dict[str, int],
    schedule: dict[str, int],
    includes: Sequence[str | Include] = (),
) -> Launch:
    """A work-item for each core, each with `scratch` floats of its own and room for staging to run over.

    The `schedule` is chosen for the `sizes`, and comes at run time with them. Free sizes all have the same one.
    """
    workers = target.cores if target.free else min(tasks, target.cores)
    scratch = round_up(scratch + 2 * target.width, 32)
    # At one pitch in all launches, no core gets lines that another has just written.
    pitch = round_up(scratch, L2_FLOATS)
    schedule = schedule | {"SCRATCH": pitch}
    return TaskLaunch(
        file,
        grid=Grid(workers),
        reads=reads,
        updates=[Counter.zeros([workers, _INTS_PER_COUNTER], np.int32)],
        writes=writes,
        scratch=(workers - 1) * pitch + scratch,
        constants=constants | schedule if target.free else constants,
        includes=includes,
        sizes=sizes if target.free else sizes | schedule,
        tasks=tasks,
    )


def least_batch(target: Target, geometry: Correlation) -> int:
    return 1 if is_free(geometry.batch, target.free) else geometry.batch


def filter_shards(target: Target, geometry: Correlation, band: int, packing: Packing, staging: float) -> int:
    """Few bands leave cores idle, unless the filters are shared out too. Staging costs as much as so many filters."""
    bands = least_batch(target, geometry) * geometry.groups * ceil_div(geometry.y.target, band)
    return best_shards(target, bands, divisors(packing.blocks), staging / (packing.blocks * packing.lanes))


def correlation_launch(
    file: str,
    target: Target,
    geometry: Correlation,
    source: Images,
    packed: Array,
    epilogue: Epilogue,
    *,
    scratch: int,
    band: int = 0,
    pieces: int = 0,
    shards: int = 1,
    run: int = 1,
    **constants: object,
) -> Launch:
    """A task for each group, each of the filters' `shards`, and each of the batch's `pieces`, or bands of rows."""
    if band:
        constants |= {"BAND_ROWS": band, "BANDS": (bands := ceil_div(geometry.y.target, band))}
        epilogue.cut_into(pieces := geometry.batch * bands)
    constants["SOURCE"] = source.layout(geometry.source_shape)
    return task_launch(
        file,
        target,
        tasks=pieces * geometry.groups * shards,
        scratch=scratch,
        reads=[source.values, source.offsets, packed, *epilogue.reads],
        writes=epilogue.writes,
        constants=geometry.constants() | epilogue.constants(geometry.target_shape) | constants,
        sizes={"BATCH": geometry.batch},
        schedule={"MOST_SHARDS": shards, "LONGEST_RUN": run},
        includes=epilogue.includes,
    )


def gradient_parts(geometry: Correlation, bands: int, pixels_per_band: int, tasks_per_part: int) -> int:
    """Among how many partial gradients to deal the samples' bands.

    It follows from the shapes alone, never from the cores, since it decides the order of the sum. More parts can keep
    more cores busy, and each costs a pass over the weights.
    """
    pixels = geometry.batch * bands * pixels_per_band
    cached = geometry.groups * geometry.taps * geometry.channels * geometry.filters <= L1_FLOATS
    worthwhile = max(
        min(pixels // (512 if cached else 2048), 64 // tasks_per_part), min(pixels // 128, ceil_div(8, tasks_per_part))
    )
    return floor_power_of_two(min(geometry.batch * bands, worthwhile))


def gradient_launches(
    file: str,
    target: Target,
    geometry: Correlation,
    source: Images,
    delta: Images,
    gradient: Array,
    *,
    packing: Packing,
    parts: int,
    tasks_per_part: int,
    scratch: int,
    shards: int = 1,
    plain: bool = False,
    **constants: object,
) -> list[Launch]:
    """Partial weight gradients, each over a part of the batch, and then their sum. A `plain` part is the gradient."""
    sums = gradient if plain else Array.temporary([parts, packing.size], target.dtype)
    constants |= {"SOURCE": source.layout(geometry.source_shape), "TARGET": delta.layout(geometry.target_shape)}
    partial_sums = task_launch(
        file,
        target,
        tasks=parts * tasks_per_part,
        scratch=scratch,
        reads=[source.values, source.offsets, delta.values, delta.offsets],
        writes=[sums],
        constants=geometry.constants() | constants,
        sizes={"BATCH": geometry.batch},
        schedule={"PARTS": parts, "CHANNEL_SHARDS": shards},
    )
    return [partial_sums] if plain else [partial_sums, packing.sum_parts(target, sums, gradient)]
