"""Plans ocl/cpu/depthwise_bands.cl."""

from collections.abc import Iterator
from typing import NamedTuple

from veles_lite.array import Array
from veles_lite.compiler.products.cpu.tasks import least_batch, task_launch
from veles_lite.compiler.products.cpu.tiles import L2_FLOATS, even_bands, register_tiles, registers, step_cycles
from veles_lite.compiler.products.geometry import Correlation
from veles_lite.compiler.products.operands import Epilogue, Producer
from veles_lite.compiler.products.packing import Packing
from veles_lite.devices.device import Target
from veles_lite.kernels.launch import Launch, ceil_div, round_up
from veles_lite.ops.window import Axis

_LONGEST_TILE = 14
_CONFLICTING_CHANNELS, _WAYS = 512, 8
"""Pixels that lie a multiple of so many floats apart compete for the ways of a cache set or two."""
_FEWEST_OWN_ROWS, _MOST_OWN_ROWS, _CHANNELS_PER_OWN_ROW = 6, 24, 8
"""For each row of a band's halo."""


class Expansion(NamedTuple):
    """The 1×1 convolution before a depthwise one."""

    geometry: Correlation
    weights: Array
    epilogue: Producer


def correlate(
    target: Target,
    geometry: Correlation,
    source: Array,
    weights: Array,
    epilogue: Epilogue,
    expansion: Expansion | None,
) -> Iterator[Launch]:
    """With an `expansion`, the source is that one's."""
    y, x, filters = geometry.y, geometry.x, geometry.groups
    channels = expansion.geometry.channels if expansion else 1
    tile_pixels, vectors = _tile(target, geometry, channels)
    lanes, panels = vectors * target.width, None
    if expansion:
        packing = Packing.of(expansion.geometry, "yxcf", lanes)
        panels = Array.temporary([packing.size], target.dtype)
        yield packing.pack(target, expansion.weights, panels)
    axes = (y.kernel, geometry.y_step), (x.kernel, geometry.x_step), (1, 0)
    packing = Packing((filters, geometry.group_step), lanes, axes, start=geometry.first_weight, taps=0)
    taps = Array.temporary([packing.size], target.dtype)
    yield packing.pack(target, weights, taps)

    tile_columns = even_bands(x.target, max(4, min(_LONGEST_TILE, registers(target) - 2 - x.kernel)))
    ring_columns = max(x.before + x.source, x.cells_under(ceil_div(x.target, tile_columns) * tile_columns))
    band = _band(target, geometry, channels, packing.blocks)
    for totals in epilogue.totals:
        totals.allocate([y.target * geometry.batch * filters // totals.shape[-1], totals.shape[-1]], totals.dtype)
    producer = expansion.epilogue if expansion else Producer()
    constants = geometry.constants() | epilogue.constants(geometry.target_shape) | producer.constants()
    constants |= {"EXPANDS": expansion is not None, "CHANNELS": channels, "FILTERS": filters}
    constants |= {"SOURCE_ROWS": y.source, "SOURCE_COLUMNS": x.source, "RING_ROWS": y.reach + 1}
    constants |= {"TARGET_ROWS": y.target, "TARGET_COLUMNS": x.target, "RING_COLUMNS": ring_columns}
    constants |= {"TILE_PIXELS": tile_pixels, "TILE_VECTORS": vectors, "TILE_COLUMNS": tile_columns}
    yield task_launch(
        "cpu/depthwise_bands.cl",
        target,
        tasks=geometry.batch * ceil_div(y.target, band) * packing.blocks,
        scratch=(y.reach + 1) * ring_columns * lanes,
        reads=[source, panels, taps, *producer.reads, *epilogue.reads],
        writes=epilogue.writes,
        constants=constants,
        sizes={"BATCH": geometry.batch},
        schedule={"BAND_ROWS": band},
        includes=[*dict.fromkeys([*producer.includes, *epilogue.includes])],
    )


def _tile(target: Target, geometry: Correlation, channels: int) -> tuple[int, int]:
    """The pixels and the vectors of the fastest register tile."""
    longest = _WAYS if channels % _CONFLICTING_CHANNELS == 0 else _LONGEST_TILE
    columns, options = geometry.x.source, []
    for vectors, most in register_tiles(target, geometry.groups):
        panels = ceil_div(geometry.groups, vectors * target.width)
        if geometry.y.source < 2 * _own_rows(geometry, channels):  # the cores share out panels, and may get unlike many
            panels = round_up(panels, 2)
        for pixels in range(1, min(columns, most, longest) + 1):
            options.append((panels * ceil_div(columns, pixels) * step_cycles(pixels, vectors), pixels, vectors))
    return min(options)[1:]


def _halo(y: Axis) -> int:
    """The source rows that two neighbouring bands both make."""
    return max(0, y.reach + 1 - y.stride)


def _own_rows(geometry: Correlation, channels: int) -> int:
    """The source rows that a band needs for its halo to count little."""
    for_each = min(max(_FEWEST_OWN_ROWS, channels // _CHANNELS_PER_OWN_ROW), _MOST_OWN_ROWS)
    return for_each * max(1, _halo(geometry.y))


def _band(target: Target, geometry: Correlation, channels: int, panels: int) -> int:
    """How many target rows a task takes. No sum depends on that."""
    y, samples = geometry.y, least_batch(target, geometry)
    lowest = ceil_div(_own_rows(geometry, channels), y.stride)
    # All panels read a band's source, which should stay in the second-level cache.
    highest = max(2 * lowest, L2_FLOATS // 2 // (y.stride * geometry.x.source * channels))
    fewest = ceil_div(y.target, highest)
    # Where it costs little, the cores share out the rows, as they do in the products before and after.
    bands = ceil_div(samples * fewest, target.cores) * target.cores // samples
    if y.target // bands >= lowest:
        return ceil_div(y.target, bands)

    def cost(band: int) -> int:
        tasks = samples * ceil_div(y.target, band) * panels
        return ceil_div(tasks, target.cores) * min(y.source, band * y.stride + _halo(y))

    return min(range(ceil_div(y.target, fewest), 0, -1), key=cost)
