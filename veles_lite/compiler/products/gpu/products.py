"""Each product as the matrix product that ocl/gpu/tiles.cl computes."""

import math
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace

import numpy as np

from veles_lite.array import Array, Shape, Values
from veles_lite.compiler.products.geometry import Correlation
from veles_lite.compiler.products.gpu.few_rows import few_rows, teams_for
from veles_lite.compiler.products.gpu.tensor_tiling import TensorTiling, tensor_tilings
from veles_lite.compiler.products.gpu.tiling import Product, Side, Tiling, best_tiling, candidates
from veles_lite.compiler.products.operands import Epilogue, Images, Matrix, is_bfloat16, matmul_constants
from veles_lite.devices.device import Target
from veles_lite.kernels.launch import Choice, Grid, Launch, Samples, ceil_div, column_teams
from veles_lite.ops.products import MatMul
from veles_lite.ops.window import Window

_MATRIX_COST = 4
# A trial's sums are exact, so only the epilogue's rounding can differ.
_TOLERANCE = 1e-5


def matmul(target: Target, left: Matrix, right: Matrix, epilogue: Epilogue, op: MatMul) -> Iterator[Launch]:
    # Along an axis of sequences' steps, neighbours needn't be neighbours in memory.
    left_gathers, right_gathers = (
        op.ragged == ("rows" if left.transposed else "k"),
        op.ragged == "k" and right.transposed,
    )
    product = Product(
        problems=left.stack.size,
        rows=left.rows,
        columns=right.columns,
        k_size=left.columns,
        left=Side(not left.transposed, 1 if left_gathers else _aligned(left), _MATRIX_COST),
        right=Side(right.transposed, 1 if right_gathers else _aligned(right), _MATRIX_COST),
    )
    constants = matmul_constants(left, right, epilogue, op)
    if not op.ragged and (teams := teams_for(product, target)):
        return iter([few_rows(target, teams, left.values, right.values, epilogue, constants)])
    samples = _all_live(epilogue.live, product.rows if op.ragged == "rows" else product.k_size)
    operands = Images(left.values), Images(right.values)
    return _launches(target, "gpu/matmul.cl", product, *operands, epilogue, constants, samples)


def correlate(
    target: Target, geometry: Correlation, source: Images, weights: Array, epilogue: Epilogue
) -> Iterator[Launch]:
    source = yield from _expanded(target, geometry, source)
    axes, window, pool = (geometry.y, geometry.x), epilogue.window, epilogue.pool
    windows = pool.target if pool else [ceil_div(axis.target, axis.up) for axis in axes]
    tap_steps = [axis.up // math.gcd(axis.up, axis.dilation) for axis in axes]
    taps = [ceil_div(axis.kernel, step) for axis, step in zip(axes, tap_steps, strict=True)]
    # With one filter in all, both steps are 1, and the channels are the longer run.
    along_k = geometry.channel_step == 1
    product = Product(
        problems=geometry.groups * geometry.y.up * geometry.x.up,
        rows=geometry.batch * math.prod(windows) * math.prod(window),
        columns=geometry.filters,
        k_size=math.prod(taps) * geometry.channels,
        left=Side(True, geometry.channels, _image_cost(source), overlaps=_taps_overlap(geometry)),
        right=Side(along_k, geometry.channels if along_k else geometry.filters, 2 * _MATRIX_COST),
        window=math.prod(window),
    )
    constants = _geometry_constants(geometry, source) | epilogue.constants(geometry.target_shape)
    constants |= {"WINDOWS_Y": windows[0], "WINDOWS_X": windows[1], "WINDOW_COLUMNS": window[1]}
    constants |= {"TAP_STEP_Y": tap_steps[0], "TAP_STEP_X": tap_steps[1], "TAPS_X": taps[1]}
    samples = _corners(source.offsets, source.pool, geometry.source_shape)
    samples |= _corners(epilogue.picks, pool, geometry.target_shape)
    yield from _launches(target, "gpu/correlate.cl", product, source, Images(weights), epilogue, constants, samples)


def weight_gradient(
    target: Target, geometry: Correlation, source: Images, delta: Images, gradient: Array
) -> Iterator[Launch]:
    source = yield from _expanded(target, geometry, source)
    product = Product(
        problems=geometry.groups,
        rows=geometry.taps * geometry.channels,
        columns=geometry.filters,
        k_size=geometry.batch * geometry.y.target * geometry.x.target,
        left=Side(False, geometry.channels, _image_cost(source), overlaps=_taps_overlap(geometry)),
        right=Side(False, geometry.filters, _image_cost(delta) if delta.pool else _MATRIX_COST),
    )
    epilogue = Epilogue(output=gradient)
    constants = _geometry_constants(geometry, source) | epilogue.constants((1, product.rows, product.columns))
    constants |= {"BATCH": geometry.batch, "DELTA": delta.layout(geometry.target_shape)}
    samples = _corners(source.offsets, source.pool, geometry.source_shape)
    samples |= _corners(delta.offsets, delta.pool, geometry.target_shape)
    yield from _launches(target, "gpu/weight_gradient.cl", product, source, delta, epilogue, constants, samples)


def _expanded(target: Target, geometry: Correlation, source: Images) -> Generator[Launch, None, Images]:
    """Tensor cores would wait while each tap gathers a pooled source anew, so it is written out for cp.async."""
    if not (target.has_tensor_cores and source.pool and _taps_overlap(geometry) and geometry.channels % 8 == 0):
        return source
    image = Array.temporary([geometry.batch, *geometry.source_shape], source.values.dtype)
    yield Launch(
        "gpu/expand.cl",
        grid=image.size // 4,
        reads=[source.values, source.offsets],
        writes=[image],
        constants={
            "NUMBER": "short" if is_bfloat16(image) else "float",
            "SOURCE": source.layout(geometry.source_shape),
            "QUADS": image.size // 4,
        },
    )
    return Images(image)


def _all_live(live: Array | None, count: int) -> dict[Array, Callable[[], Values]]:
    """For trials: see ocl/products/live.cl."""
    return {live: lambda: np.append(count, np.arange(live.size - 1))} if live else {}


def _corners(offsets: Array | None, pool: Window | None, shape: Shape) -> dict[Array, Callable[[], Values]]:
    """For trials: offsets that name the first cell of each window."""
    if offsets is None or pool is None:
        return {}
    (rows, columns), (down, across) = pool.target, pool.kernel

    def make() -> Values:
        batch = offsets.size // (rows * columns * shape[-1])
        cells = np.arange(batch * math.prod(shape), dtype=np.int32).reshape(batch, *shape)
        return cells[:, : rows * down : down, : columns * across : across]

    return {offsets: make}


def _aligned(matrix: Matrix) -> int:
    """How many entries lie side by side, from addresses that are multiples of as many."""
    side_by_side = matrix.rows if matrix.transposed else matrix.columns
    strides = [dim.stride for dim in (*matrix.stack.dims, matrix.across if matrix.transposed else matrix.down)]
    return math.gcd(side_by_side, matrix.stack.offset, *strides)


def _taps_overlap(geometry: Correlation) -> bool:
    return any(axis.kernel > axis.stride * axis.up for axis in (geometry.y, geometry.x))


def _image_cost(images: Images) -> int:
    return 36 if images.pool else 18


def _geometry_constants(geometry: Correlation, source: Images) -> dict[str, object]:
    return geometry.constants() | {
        "SOURCE": source.layout(geometry.source_shape),
        "FIRST_WEIGHT": geometry.first_weight,
        "GROUP_STEP": geometry.group_step,
        "Y_STEP": geometry.y_step,
        "X_STEP": geometry.x_step,
        "CHANNEL_STEP": geometry.channel_step,
        "FILTER_STEP": geometry.filter_step,
    }


def _tensor_tilings(target: Target, product: Product) -> list[TensorTiling]:
    if not target.has_tensor_cores:
        return []
    pack = 2 if target.precision == "bfloat16" else 1
    return tensor_tilings(product, pack, target.group_limit, target.dynamic_local_memory)


def _launches(
    target: Target,
    file: str,
    product: Product,
    left: Images,
    right: Images,
    epilogue: Epilogue,
    constants: dict[str, object],
    samples: Samples,
) -> Iterator[Launch]:
    sides = (
        replace(side, narrow=is_bfloat16(operand.values), pooled=operand.pool is not None)
        for side, operand in ((product.left, left), (product.right, right))
    )
    product = replace(product, left=next(sides), right=next(sides), registers_each=target.dtype.itemsize // 4)
    limits = target.group_limit, target.local_memory
    plain, on_tensor_cores = best_tiling(product, *limits), _tensor_tilings(target, product)
    tiling = on_tensor_cores[0] if on_tensor_cores else plain
    constants = constants | {"IN_TF32": target.precision == "tf32", "IN_BFLOAT16": target.precision == "bfloat16"}
    includes = epilogue.includes
    sums = product.problems * product.rows * product.columns
    parts = Array.temporary([tiling.splits, sums], target.dtype) if tiling.splits > 1 else None

    def launch(own: Tiling | TensorTiling) -> Launch:
        is_plain = isinstance(own, Tiling)
        return Launch(
            file,
            "tiles",
            grid=Grid(own.groups, own.group_size),
            reads=[left.values, left.offsets, right.values, right.offsets, *epilogue.reads],
            writes=[*(epilogue.writes if parts is None else [None] * len(epilogue.writes)), parts],
            dynamic_local_bytes=0 if is_plain else own.local_bytes,
            constants=constants | own.constants() | {"FINISHING": False},
            includes=[*includes, "gpu/register_tiles.cl" if is_plain else "gpu/tensor_tiles.cl"],
        )

    if on_tensor_cores:
        fallback = launch(replace(plain, split_k=tiling.split_k))
        yield Choice.of(fallback, [*map(launch, on_tensor_cores)], tiling.cycles(), samples, _TOLERANCE)
    else:
        variants = [*map(launch, dict.fromkeys([plain, *candidates(plain, *limits)]))]
        yield Choice.of(variants[0], variants, plain.cycles(), samples)
    if parts is not None:
        across, team = column_teams(target, sums // product.window, tiling.splits)
        yield Launch(
            file,
            "tiles",
            grid=Grid(ceil_div(sums // product.window, across), across * team),
            reads=[parts, *epilogue.reads],
            writes=epilogue.writes,
            constants=constants | tiling.constants() | {"FINISHING": True, "TEAM": team},
            includes=includes,
        )
