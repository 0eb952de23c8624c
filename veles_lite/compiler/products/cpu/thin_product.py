"""Plans ocl/cpu/thin_product.cl."""

from veles_lite.compiler.products.cpu.tasks import task_launch
from veles_lite.compiler.products.cpu.tiles import L2_FLOATS, even_bands, registers
from veles_lite.compiler.products.operands import Epilogue, Matrix, matmul_constants
from veles_lite.devices.device import Target
from veles_lite.kernels.launch import Launch, ceil_div
from veles_lite.ops.products import MatMul

_TILE_VECTORS = 2
_BLOCK_FLOATS = L2_FLOATS // 2
_TASKS_PER_CORE = 4


def is_thin(left: Matrix, right: Matrix, epilogue: Epilogue) -> bool:
    """Whether it is a weight gradient of few samples, whose epilogue updates the weights. See product_updates.py."""
    updates = epilogue.code is not None and bool(epilogue.code.updates) and not epilogue.totals
    return updates and left.steps[0] == 1 and right.steps[1] == 1


def thin_product(target: Target, left: Matrix, right: Matrix, epilogue: Epilogue) -> Launch:
    rows, k_size, lanes = left.rows, left.columns, _TILE_VECTORS * target.width
    tile_rows = registers(target) // (2 * _TILE_VECTORS)  # the other half is the epilogue's
    panels = ceil_div(right.columns, lanes)
    block = even_bands(panels, _BLOCK_FLOATS // (lanes * k_size))
    blocks = ceil_div(panels, block)
    band = even_bands(rows, ceil_div(rows, ceil_div(_TASKS_PER_CORE * target.cores, blocks)), tile_rows)
    constants = matmul_constants(left, right, epilogue, MatMul()) | {
        "TILE_ROWS": tile_rows,
        "TILE_VECTORS": _TILE_VECTORS,
    }
    del constants["K_SIZE"]
    return task_launch(
        "cpu/thin_product.cl",
        target,
        tasks=blocks * ceil_div(rows, band),
        scratch=block * lanes * (k_size + 2 * tile_rows) + tile_rows * k_size,
        reads=[left.values, right.values, *epilogue.reads],
        writes=epilogue.writes,
        constants=constants,
        sizes={"K_SIZE": k_size},
        schedule={"BAND_ROWS": band, "BLOCK": block},
        includes=epilogue.includes,
    )
