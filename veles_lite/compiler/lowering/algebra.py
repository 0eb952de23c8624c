"""What the plans of the kernels in ocl/algebra/ share."""

from __future__ import annotations

from dataclasses import replace

from veles_lite.devices.device import Target
from veles_lite.kernels.launch import Grid, Launch, ceil_div

# Fewer operations on vectors than this aren't worth another core.
_WORK_PER_STRETCH = 2**12


def on_lanes(target: Target, launch: Launch, count: int, vectors: int) -> Launch:
    """For algebra/lanes.cl: `count` problems, each of which works on so many numbers."""
    launch = replace(launch, constants={**launch.constants, "WORK_SIZE": vectors}, sizes={"COUNT": count})
    if target.shapes == "gpu":
        return replace(launch, grid=count)
    steps = ceil_div(count, target.width)
    groups = 2 * target.cores
    if not target.free:
        groups = max(1, min(groups, steps, 8 * steps * vectors // _WORK_PER_STRETCH))
    return replace(launch, grid=Grid(groups), scratch=groups * vectors * target.width)
