"""Each product as the matrix product that ocl/gpu/tiles.cl computes."""

import math
from collections.abc import Iterator

from veles_lite.array import Array
from veles_lite.devices.device import Target
from veles_lite.kernels.launch import Grid, Launch, ceil_div
from veles_lite.units.products.geometry import Correlation
from veles_lite.units.products.gpu.tiling import Product, Side, best_tiling
from veles_lite.units.products.operands import Images, Matrix, Result, matmul_constants
from veles_lite.units.products.packing import column_teams

_MATRIX_COST = 4


def matmul(target: Target, left: Matrix, right: Matrix, result: Result, depth_per_sample: int) -> Iterator[Launch]:
    product = Product(
        problems=1,
        rows=left.rows,
        columns=right.columns,
        depth=left.columns,
        left=Side(not left.transposed, max(left.steps), _MATRIX_COST),
        right=Side(right.transposed, max(right.steps), _MATRIX_COST),
    )
    constants = matmul_constants(left, right, result, depth_per_sample)
    return _launches(target, "gpu/matmul.cl", product, Images(left.values), Images(right.values), result, constants)


def correlate(
    target: Target, geometry: Correlation, source: Images, weights: Array, result: Result
) -> Iterator[Launch]:
    walks, window, pool = (geometry.y, geometry.x), result.images.window, result.images.pool
    windows = pool.narrow if pool else [ceil_div(walk.target, walk.up) for walk in walks]
    tap_steps = [walk.up // math.gcd(walk.up, walk.dilation) for walk in walks]
    taps = [ceil_div(walk.kernel, step) for walk, step in zip(walks, tap_steps, strict=True)]
    # With one filter in all, both steps are 1, and the channels are the longer run.
    along_depth = geometry.channel_step == 1
    product = Product(
        problems=geometry.groups * geometry.y.up * geometry.x.up,
        rows=geometry.batch * math.prod(windows) * math.prod(window),
        columns=geometry.filters,
        depth=math.prod(taps) * geometry.channels,
        left=Side(True, geometry.channels, _image_cost(source)),
        right=Side(along_depth, geometry.channels if along_depth else geometry.filters, 2 * _MATRIX_COST),
        window=math.prod(window),
    )
    constants = _geometry_constants(geometry, source) | result.constants(geometry.target_shape)
    constants |= {"WINDOWS_Y": windows[0], "WINDOWS_X": windows[1], "WINDOW_COLUMNS": window[1]}
    constants |= {"TAP_STEP_Y": tap_steps[0], "TAP_STEP_X": tap_steps[1], "TAPS_X": taps[1]}
    return _launches(target, "gpu/correlate.cl", product, source, Images(weights), result, constants)


def weight_gradient(
    target: Target, geometry: Correlation, source: Images, delta: Images, live: Array, gradient: Array
) -> Iterator[Launch]:
    product = Product(
        problems=geometry.groups,
        rows=geometry.taps * geometry.channels,
        columns=geometry.filters,
        depth=geometry.batch * geometry.y.target * geometry.x.target,
        left=Side(False, geometry.channels, _image_cost(source)),
        right=Side(False, geometry.filters, _image_cost(delta) if delta.pool else _MATRIX_COST),
    )
    result = Result(Images(gradient), live)
    constants = _geometry_constants(geometry, source) | result.constants((1, product.rows, product.columns))
    constants["DELTA"] = delta.layout(geometry.target_shape)
    return _launches(target, "gpu/weight_gradient.cl", product, source, delta, result, constants)


def _image_cost(images: Images) -> int:
    return 36 if images.pool else 18


def _geometry_constants(geometry: Correlation, source: Images) -> dict[str, object]:
    return geometry.constants() | {
        "SOURCE": source.layout(geometry.source_shape),
        "FIRST_WEIGHT": geometry.first_weight,
        "GROUP_STEP": geometry.group_step,
        "Y_STEP": geometry.y.weight_step,
        "X_STEP": geometry.x.weight_step,
        "CHANNEL_STEP": geometry.channel_step,
        "FILTER_STEP": geometry.filter_step,
    }


def _launches(
    target: Target,
    file: str,
    product: Product,
    left: Images,
    right: Images,
    result: Result,
    constants: dict[str, object],
) -> Iterator[Launch]:
    tiling = best_tiling(product, target.group_limit, target.local_memory)
    constants, includes = constants | tiling.constants(), result.activation.includes
    sums = product.problems * product.rows * product.columns
    parts = Array.temporary([tiling.splits, sums]) if tiling.splits > 1 else None
    yield Launch(
        file,
        "tiles",
        grid=Grid(tiling.groups, tiling.group_size),
        reads=[left.values, left.offsets, right.values, right.offsets, *result.reads],
        writes=[*(result.writes if parts is None else [None] * len(result.writes)), parts],
        constants=constants | {"FINISHING": False},
        includes=includes,
    )
    if parts is not None:
        across, team = column_teams(target, sums // product.window, tiling.splits)
        yield Launch(
            file,
            "tiles",
            grid=Grid(ceil_div(sums // product.window, across), across * team),
            reads=[parts, *result.reads],
            writes=result.writes,
            constants=constants | {"FINISHING": True, "TEAM": team},
            includes=includes,
        )
