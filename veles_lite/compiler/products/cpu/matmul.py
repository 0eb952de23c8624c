"""Plans ocl/cpu/matmul.cl and matmul_parts.cl."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from veles_lite.array import Array
from veles_lite.compiler.layouts import Dim, Layout
from veles_lite.compiler.products.cpu import amx
from veles_lite.compiler.products.cpu.pairs import paired
from veles_lite.compiler.products.cpu.tasks import task_launch
from veles_lite.compiler.products.cpu.thin_product import is_thin, thin_product
from veles_lite.compiler.products.cpu.tiles import L1_FLOATS, L2_FLOATS, even_bands, register_tiles, step_cycles
from veles_lite.compiler.products.operands import Epilogue, Matrix, Words, matmul_constants
from veles_lite.compiler.products.packing import Packing
from veles_lite.devices.device import Target
from veles_lite.kernels.free_sizes import is_free, require_fixed
from veles_lite.kernels.launch import Launch, ceil_div, floor_power_of_two, round_up, spread
from veles_lite.ops.products import MatMul

_MANY_ROWS, _HIGHEST_BAND = 840, 256
_FEW_ROWS = 64
_TALLEST = 8
"""Rows that lie a power of two apart compete for one cache set, which holds 8 lines or more."""
_CORES_FOR_TOTALS, _ROWS_FOR_TOTALS = 32, 64
"""Bands decide the order of an epilogue's totals, so then they are cut alike for any number of cores."""
_RUN, _RUN_IN_PLACE = 16, 64
"""How many slices' sums are added in a row, where there are many."""
_STREAMS = 8
"""Rows that a CPU prefetches well side by side."""
_WARM_FLOATS = 10 * L1_FLOATS
"""What a task may keep warm: most of 512 KiB."""
_FEWEST_OWN_ROWS = 32
"""With fewer, a core would wait for the weights."""
_BEYOND_THE_CACHE = 8 * L2_FLOATS
_SMALL_RESULT, _SHORTEST_PART, _MOST_PARTS = 128 * 128, 256, 32


def paired_matmul(target: Target, left: Matrix, right: Matrix, epilogue: Epilogue, op: MatMul) -> Iterator[Launch]:
    """Of values that are rounded to bfloat16."""
    left = yield from paired(target, left, epilogue.live, op)
    if _is_packed(right, op) and right.rows % 2 == 0:
        right = replace(right, down=Dim(right.rows // 2, 2 * right.down.stride))
    else:
        right = (yield from paired(target, right.T, epilogue.live, op)).T
    yield from matmul(target, left, right, epilogue, MatMul("pairs") if op.ragged == "k" else op)


def matmul(target: Target, left: Matrix, right: Matrix, epilogue: Epilogue, op: MatMul) -> Iterator[Launch]:
    if is_thin(left, right, epilogue):
        return iter([thin_product(target, left, right, epilogue)])
    parts = _parts(left, right) if op == MatMul() and not (target.free or epilogue.totals) else 1
    if parts > 1:
        return _in_parts(target, left, right, epilogue, parts)
    return _in_tiles(target, left, right, epilogue, op)


def _parts(left: Matrix, right: Matrix) -> int:
    """Into how many to cut the K of a small layer's weight gradient, whose results alone would give few tasks.

    Each core then also reads only the samples that it has just made. The parts decide the order of the sum, so they
    follow from the shapes alone.
    """
    has_few_sums = left.stack.size == 1 and _TALLEST < left.rows <= min(left.columns // 8, right.columns // 4)
    if has_few_sums and _streams_its_weights(left, right):
        return 2  # so that the cores read those rows of the weights that they have updated
    is_small = left.rows * right.columns <= _SMALL_RESULT and left.stack.size == 1
    if not (is_small and left.transposed) or left.words or right.values.is_constant:
        return 1
    least = max(_SHORTEST_PART, 4 * min(left.rows, right.columns))
    return floor_power_of_two(min(_MOST_PARTS, left.columns // least))


def _streams_its_weights(left: Matrix, right: Matrix) -> bool:
    """Whether few samples meet large weights that aren't packed, as in a training step."""
    is_plain = not (left.transposed or right.transposed or left.words or right.values.is_constant)
    return is_plain and left.rows <= _FEW_ROWS and 2 * right.rows * right.columns >= L2_FLOATS


def _in_parts(target: Target, left: Matrix, right: Matrix, epilogue: Epilogue, parts: int) -> Iterator[Launch]:
    rows, columns, length = left.rows, right.columns, ceil_div(left.columns, parts)
    sums = Array.temporary([parts, rows, columns], target.dtype)
    lefts = replace(left, across=Dim(length, left.across.stride), stack=Layout((Dim(parts, 0),)))
    rights = replace(right, down=Dim(length, right.down.stride), stack=lefts.stack)
    (launch,) = _in_tiles(target, lefts, rights, Epilogue.storing(target, sums, columns), MatMul())
    starts = {
        f"{name}_START": f"({side.stack.offset} + problem * K_SIZE * {name}_K_STEP)"
        for name, side in (("LEFT", left), ("RIGHT", right))
    }
    constants, sizes = {**launch.constants, **starts, "IN_PARTS": True}, {**launch.sizes, "WHOLE_K": left.columns}
    yield replace(launch, constants=constants, sizes=sizes)
    yield Launch(
        "cpu/matmul_parts.cl",
        grid=spread(target, rows * ceil_div(columns, target.width)),
        reads=[sums, *epilogue.reads],
        writes=epilogue.writes,
        constants=epilogue.constants((1, rows, columns)) | {"ROWS": rows, "FILTERS": columns},
        sizes={"PARTS": parts},
        includes=epilogue.includes,
    )


def _in_tiles(target: Target, left: Matrix, right: Matrix, epilogue: Epilogue, op: MatMul) -> Iterator[Launch]:
    words, packed, free = left.words, _is_packed(right, op), target.free
    rows, k_size, columns, problems = (
        _MANY_ROWS if is_free(size, free) else size
        for size in (left.rows, left.columns, right.columns, left.stack.size)
    )
    # Rows are samples, and one kernel serves any number of them, unless this is the gradient of weights.
    any_rows = rows > 1 and (not left.transposed or op.ragged == "rows" or is_free(left.rows, free))
    # Packed weights serve programs of all batch sizes, so their lanes mustn't depend on the rows.
    only = _tile(target, words, _MANY_ROWS, columns, _TALLEST)[1] if packed else None
    tile_rows, vectors = _tile(
        target, words, _MANY_ROWS if any_rows else rows, columns, _TALLEST if any_rows else rows, only
    )
    if on_amx := amx.multiplies(target, words) and (packed or rows >= amx.FEWEST_ROWS):
        any_rows, tile_rows, vectors = True, 2 * amx.SIDE, amx.vectors(target)
    lanes = vectors * target.width
    panels, itemsize = ceil_div(columns, lanes), target.dtype.itemsize
    if packed:
        require_fixed(free, right.rows, right.columns, *right.stack.starts)
        packing = Packing(right.across, lanes, ((1, 0), (1, 0), right.down), start=right.stack.offset)
        weights, right = right.values, replace(right, values=Array.temporary([packing.size], target.dtype))
        yield packing.pack(target, weights, right.values, pairs=words != right.words)
    in_place = rows <= tile_rows and not (packed or right.transposed or op.ragged == "k" or on_amx)
    piece = _STREAMS if in_place else even_bands(k_size, 3 * L1_FLOATS // (itemsize * lanes), target.width)
    # Each band stages the panels anew, so bands are as tall as keeping the cores busy allows.
    cores, least = (_CORES_FOR_TOTALS, _ROWS_FOR_TOTALS) if epilogue.totals else (target.cores, 1)
    per_core = ceil_div(rows, ceil_div(cores, panels * problems))
    band = even_bands(rows, min(_HIGHEST_BAND, max(least, per_core)), tile_rows)
    epilogue.cut_into(ceil_div(rows, band))
    is_sliced = k_size > piece or is_free(left.columns, free)
    bands, floats = problems * ceil_div(rows, band), (piece + (band if is_sliced else tile_rows)) * lanes
    floats = band * lanes if packed else floats  # it stages nothing
    block = 1 if packed else _block(target, bands, panels, 4 * _WARM_FLOATS // (itemsize * floats))
    constants = matmul_constants(left, right, epilogue, op, free) | {"TARGET": (1, 1, "FILTERS"), "SLICE": piece}
    constants["WHOLE_PANELS"] = not is_free(right.columns, free) and columns % lanes == 0
    constants |= {"TILE_ROWS": tile_rows, "TILE_VECTORS": vectors, "ANY_ROWS": any_rows}
    constants |= {"WORDS": int(words), "PACKED": packed, "IN_PLACE": in_place, "TRANSPOSED": right.steps[1] != 1}
    constants |= {"RAGGED_PAIRS": op.ragged == "pairs", "CLEARS": op.ragged == "rows" and not epilogue.masks}
    constants |= amx.constants() if on_amx else {}
    if op == MatMul() and not (packed or in_place or free) and _streams_its_weights(left, right):
        constants["BY_PANELS"] = True
    is_a_gradient = op == MatMul() and left.transposed and not (right.transposed or packed or in_place or free)
    if is_a_gradient and k_size * columns >= _BEYOND_THE_CACHE:
        constants["STREAMS_RIGHT"] = True
    run = _RUN_IN_PLACE if in_place else _RUN
    is_long = k_size > 2 * run * piece or is_free(left.columns, free)
    constants["RUN"] = run if is_long else 0
    sizes, schedule = {}, {"BAND_ROWS": band}
    if any_rows:
        sizes["ROWS"] = left.rows
    elif left.transposed:
        sizes["K_SIZE"], schedule["SLICE"] = left.columns, piece
    if problems > 1:
        sizes["PROBLEMS"] = left.stack.size
    if packed:
        constants["BLOCK"] = 1
    else:
        schedule["BLOCK"] = block
    if packed and any_rows:
        _share_among_layers(target, constants, sizes)
    if packed and any_rows and not epilogue.totals:
        sizes["ROWS_TO_SHARE"] = _rows_to_share(target, k_size * columns, panels)
        bands = max(bands, min(target.cores, rows // sizes["ROWS_TO_SHARE"]))
    scratch = round_up(block * (floats + 16), 16)
    if is_long:
        schedule["HALF_SCRATCH"] = scratch
    yield task_launch(
        "cpu/matmul.cl",
        target,
        tasks=bands * ceil_div(panels, block),
        scratch=scratch * (2 if is_long else 1),
        reads=[left.values, right.values, *epilogue.reads],
        writes=epilogue.writes,
        constants={name: value for name, value in constants.items() if name not in sizes | schedule},
        sizes=sizes,
        schedule=schedule,
        includes=epilogue.includes,
    )


def _rows_to_share(target: Target, weights: int, panels: int) -> int:
    """From so many rows for each, the cores share out the rows. With fewer, they share out the panels."""
    if 8 * (-panels % target.cores) > panels:  # which would leave cores idle
        return _TALLEST
    return _FEWEST_OWN_ROWS if weights <= L2_FLOATS else _HIGHEST_BAND


def _share_among_layers(target: Target, constants: dict[str, Any], sizes: dict[str, int]) -> None:
    """Turn the weights' lengths into sizes, so that a network's products compile to a few kernels.

    Each must be a multiple of what the kernel does at once, and the mask tells the compiler that nothing is left over.
    """
    # The weights' own layout matters only to the packing.
    constants |= dict.fromkeys(("RIGHT_K_STEP", "RIGHT_COLUMN_STEP", "RIGHT_START", "TRANSPOSED"), 0)
    for name, multiple in {"K_SIZE": 4, "SLICE": 4, "LEFT_ROW_STEP": 4, "FILTERS": target.width}.items():
        length = constants[name]
        if isinstance(length, int) and length % multiple == 0 and not is_free(length, target.free):
            sizes[f"GIVEN_{name}"], constants[name] = length, f"(GIVEN_{name} & -{multiple})"


def _is_packed(right: Matrix, op: MatMul) -> bool:
    return right.values.is_constant and right.stack.size == 1 and op.ragged != "k"


def _block(target: Target, bands: int, panels: int, most: int) -> int:
    """How many panels a task takes. Each task reads its rows anew, and cores that differ in speed wait for the last."""

    def cost(block: int) -> float:
        return (ceil_div(bands * ceil_div(panels, block), target.cores) + 0.1) * (block + 0.3)

    return min(range(1, min(panels, max(1, most)) + 1), key=cost)


def _tile(
    target: Target, words: Words, rows: int, columns: int, tallest: int, only: int | None = None
) -> tuple[int, int]:
    """The rows and the vectors of the fastest register tile, or of that with `only` so many vectors."""
    _, tall, vectors = min(
        (ceil_div(columns, vectors * target.width) * ceil_div(rows, tall) * step_cycles(tall, vectors), tall, vectors)
        for vectors, most in register_tiles(target, columns, words)
        for tall in range(1, min(rows, most, tallest) + 1)
        if only in (None, vectors)
    )
    return tall, vectors
