"""Plans ocl/cpu/matmul.cl."""

from collections.abc import Iterator

from veles_lite.compiler.products.cpu.tasks import task_launch
from veles_lite.compiler.products.cpu.tiles import CACHE_FLOATS, even_bands, register_tiles, step_cycles
from veles_lite.compiler.products.operands import Epilogue, Matrix, matmul_constants
from veles_lite.devices.device import Target
from veles_lite.kernels.launch import Launch, ceil_div


def matmul(target: Target, left: Matrix, right: Matrix, epilogue: Epilogue, k_per_sample: int) -> Iterator[Launch]:
    rows, depth, columns = left.rows, left.columns, right.columns
    _, tile_rows, vectors = min(
        (
            ceil_div(columns, vectors * target.width) * ceil_div(rows, tall) * step_cycles(tall, vectors),
            tall,
            vectors,
        )
        for vectors, most in register_tiles(target, columns)
        # Rows that lie a power of two apart compete for one cache set, which holds 8 lines or more.
        for tall in range(1, min(rows, most, 8 if not left.transposed else most) + 1)
    )
    lanes = vectors * target.width
    panels = ceil_div(columns, lanes)
    piece = even_bands(depth, 3 * CACHE_FLOATS // 4 // lanes, target.width)
    # Each band stages the panels anew, so bands are as tall as keeping the cores busy allows.
    band = even_bands(rows, min(256, ceil_div(rows, ceil_div(target.cores, panels * left.stack.size))), tile_rows)
    tiling = {"TILE_ROWS": tile_rows, "TILE_VECTORS": vectors, "BAND_ROWS": band, "SLICE": piece}
    yield task_launch(
        "cpu/matmul.cl",
        target,
        tasks=left.stack.size * ceil_div(rows, band) * panels,
        scratch=(piece + band) * lanes,
        reads=[left.values, right.values, *epilogue.reads],
        writes=epilogue.writes,
        constants=matmul_constants(left, right, epilogue, k_per_sample) | tiling,
        includes=epilogue.includes,
    )
