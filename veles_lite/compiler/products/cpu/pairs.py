"""Turns bfloat16 operands into words of two neighbours along K. See ocl/cpu/words.cl and pairs.cl."""

import math
from collections.abc import Generator
from dataclasses import replace

from veles_lite.array import Array
from veles_lite.compiler.layouts import Dim
from veles_lite.compiler.products.operands import Images, Matrix, Words, is_bfloat16
from veles_lite.devices.device import Target
from veles_lite.kernels.free_sizes import require_fixed
from veles_lite.kernels.launch import Launch, ceil_div, spread
from veles_lite.ops.products import MatMul


def paired(target: Target, matrix: Matrix, live: Array | None, op: MatMul) -> Generator[Launch, None, Matrix]:
    """Its columns are K. Where its pairs lie side by side already, it takes no launch."""
    if is_bfloat16(matrix.values) and op.ragged != "k" and (words := matrix.in_words(Words.BFLOAT16)):
        return words
    lines, half, across = matrix.rows, ceil_div(matrix.columns, 2), matrix.transposed
    require_fixed(target.free, matrix.columns, half, matrix.down.stride, matrix.across.stride, *matrix.stack.starts)
    values = Array.temporary([half, lines] if across else [lines, half])
    constants = {"K_SIZE": matrix.columns, "START": matrix.stack.offset, "ACROSS_LINES": across}
    constants |= {"LINE_STEP": matrix.down.stride, "K_STEP": matrix.across.stride}
    constants |= {"NARROW": is_bfloat16(matrix.values), "RAGGED_K": op.ragged == "k"}
    yield Launch(
        "cpu/pairs.cl",
        grid=spread(target, values.shape[0], ceil_div(2048, values.shape[1])),
        reads=[matrix.values, live],
        writes=[values],
        constants=constants,
        sizes={"LINES": lines},
    )
    dims = (Dim(lines, 1), Dim(half, lines)) if across else (Dim(lines, half), Dim(half, 1))
    return Matrix(values, *dims, words=Words.BFLOAT16)


def paired_samples(
    target: Target, images: Images, batch: int, shape: tuple[int, ...]
) -> Generator[Launch, None, Images]:
    """For a weight gradient, whose K runs over the batch."""
    size = math.prod(shape)
    words = yield from paired(target, Matrix(images.values, Dim(size, 1), Dim(batch, size)), None, MatMul())
    return replace(images, values=words.values, words=Words.BFLOAT16)
