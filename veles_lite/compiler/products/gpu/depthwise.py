"""Plans ocl/gpu/depthwise.cl. Its operands are never pooled."""

from collections.abc import Iterator

from veles_lite.array import Array
from veles_lite.compiler.products.geometry import Correlation
from veles_lite.compiler.products.operands import Epilogue, Images
from veles_lite.compiler.products.packing import Packing
from veles_lite.devices.device import Target
from veles_lite.kernels.launch import Grid, Launch, ceil_div, column_teams, floor_power_of_two, round_up, spread

_LONGEST_STRETCH, _MOST_TAPS_IN_REGISTERS = 4, 12
_STRETCHES_PER_PART, _MOST_PARTS = 4, 256


def correlate(
    target: Target, geometry: Correlation, source: Images, weights: Array, epilogue: Epilogue
) -> Iterator[Launch]:
    stretches, constants = _stretches(geometry)
    first, y_step, x_step = geometry.first_weight, geometry.y_step, geometry.x_step
    if geometry.group_step != 1:  # the kernel needs the channels side by side
        packing, plain = _packing(target, geometry), weights
        weights = Array.temporary([packing.size], target.dtype)
        first, y_step, x_step = 0, geometry.x.kernel * packing.lanes, packing.lanes
        yield packing.pack(target, plain, weights)
    constants |= {"FIRST_WEIGHT": first, "Y_STEP": y_step}
    vectors = ceil_div(geometry.groups, target.width)
    yield Launch(
        "gpu/depthwise.cl",
        grid=spread(target, stretches * vectors, 64),
        reads=[source.values, weights, *epilogue.reads],
        writes=epilogue.writes,
        constants=constants | {"X_STEP": x_step, "TEAM": 1} | epilogue.constants(geometry.target_shape),
        includes=epilogue.includes,
        sizes={"BATCH": geometry.batch},
    )


def weight_gradient(
    target: Target, geometry: Correlation, source: Images, delta: Images, gradient: Array
) -> Iterator[Launch]:
    y, vectors = geometry.y, ceil_div(geometry.groups, target.width)
    stretches, constants = _stretches(geometry)
    across, team = column_teams(target, vectors, stretches)
    worthwhile = stretches // (team * _STRETCHES_PER_PART)
    count = floor_power_of_two(min(_MOST_PARTS, worthwhile))
    packing = _packing(target, geometry)
    parts = Array.temporary([count, packing.size], target.dtype)
    tile_y = y.kernel if geometry.taps <= _MOST_TAPS_IN_REGISTERS else 1
    teams = Grid(count * y.kernel // tile_y * ceil_div(vectors, across), across * team)
    constants |= Epilogue().constants(geometry.target_shape)
    yield Launch(
        "gpu/depthwise.cl",
        grid=teams,
        reads=[source.values, delta.values],
        writes=[parts],
        constants=constants | {"TEAM": team, "TILE_Y": tile_y},
        sizes={"BATCH": geometry.batch, "PARTS": count},
    )
    yield packing.sum_parts(target, parts, gradient)


def _packing(target: Target, geometry: Correlation) -> Packing:
    taps = (geometry.y.kernel, geometry.y_step), (geometry.x.kernel, geometry.x_step), (1, 0)
    channels, lanes = (geometry.groups, geometry.group_step), round_up(geometry.groups, target.width)
    return Packing(channels, lanes, taps, start=geometry.first_weight, taps=0)


def _stretches(geometry: Correlation) -> tuple[int, dict[str, object]]:
    y, x = geometry.y, geometry.x
    columns = round_up(ceil_div(x.target, ceil_div(x.target, _LONGEST_STRETCH)), x.up)
    constants = geometry.constants() | {"FILTERS": geometry.groups, "TILE_COLUMNS": columns}
    constants |= {"SOURCE_ROWS": y.source, "SOURCE_COLUMNS": x.source, "TARGET_ROWS": y.target}
    return geometry.batch * y.target * ceil_div(x.target, columns), constants | {"TARGET_COLUMNS": x.target}
