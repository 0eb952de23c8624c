"""The pass for int8 prediction.

Constant weights get a scale for each output channel. Activations get a scale and a zero point as they come: for each
row of a matrix product, and for each sample of a convolution. So no sample's result depends on the rest of its batch.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from veles_lite.compiler.constants import Constants
from veles_lite.compiler.graph import Graph
from veles_lite.compiler.unfolding import integer_convolution
from veles_lite.devices.device import Target
from veles_lite.ops import elementwise
from veles_lite.ops.convolution import Conv
from veles_lite.ops.elementwise import astype, maximum, minimum, where
from veles_lite.ops.gathering import Gather
from veles_lite.ops.graph import FLOAT, INT, Node, Value, emit
from veles_lite.ops.leaves import Constant
from veles_lite.ops.narrow import IntegerMatMul
from veles_lite.ops.products import MatMul
from veles_lite.ops.reductions import Reduce
from veles_lite.ops.views import Transpose, moveaxis, unviewed, with_shape

# Products with fewer inputs stay in float32. They hold few weights, and their rounding errors don't average out: in
# an image network, the first convolutions would cause most of the wrong answers.
_FEWEST_INPUTS, _FEWEST_CHANNELS = 16, 65
# Beyond this, 255 × 127 × K could pass the largest int32.
_MOST_INPUTS = 2**16
_LEAST_SCALE = 1e-30


class _Quantized(NamedTuple):
    """x ≈ (levels - zero) × scale"""

    levels: Value
    zero: Value
    scale: Value


def quantize(graph: Graph, constants: Constants, target: Target | None) -> Graph:
    """The graph is simplified, and must not be again: that would fold the bytes back into floats."""
    lowest = -128 if target and "int8" in target.dot_types else 0
    rounded = partial(constants.quantized, small_pairs=target is not None and target.sums_pairs)
    known: dict[tuple[Value, int], _Quantized] = {}

    def rule(node: Node, inputs: Sequence[Value]) -> Sequence[Value] | None:
        match node.op, inputs:
            case Gather(axis=0, along=False), [table, indices] if _is_a_table(table, constants):
                return [_rows(node, rounded(table.T), indices)]
            case MatMul(ragged=None | "rows"), [x, weights, *_] if weights.ndim == 2:
                first, gains = x.ndim - 1, weights.shape[0] >= _FEWEST_INPUTS
            case Conv(groups=1, transposed=False), [x, weights]:
                first, gains = 1, weights.shape[-2] >= _FEWEST_CHANNELS
            case _:
                return None
        if not _is_constant(weights) or _is_constant(x) or not gains:
            return None
        if any(user.outputs and user.outputs[0].dtype == INT for user in graph.users[node.outputs[0]]):
            return None  # whole numbers are meant exactly
        if (x, first) not in known:
            known[x, first] = _levels(x, tuple(range(first, x.ndim)), lowest)
        fills_words = isinstance(node.op, Conv) or weights.shape[-2] % 4 == 0
        in_words = fills_words and weights.size // weights.shape[-1] <= _MOST_INPUTS
        in_words &= node.scope.on_host or (target is not None and target.shapes == "cpu")
        return [_product(node, constants, known[x, first], rounded(weights), inputs[2:], in_words)]

    return graph.rewritten(rule)


def _levels(x: Value, axes: tuple[int, ...], lowest: int) -> _Quantized:
    """Zero is one of the 256, so padding and a ReLU's zeros stay exact. NaN passes on through the scale."""
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    # The order within a sample doesn't matter to its range, which is quickest to find where the values lie.
    is_turned = isinstance(x.node.op, Transpose) and x.node.op.axes[: axes[0]] == tuple(range(axes[0]))
    low, high = (emit(Reduce(kind, axes), x.node.inputs if is_turned else [x], shape) for kind in ("min", "max"))
    low, high = minimum(low, 0), maximum(high, 0)
    scale = maximum(high / 255 - low / 255, _LEAST_SCALE)
    inverse = 1 / scale

    def level(unrounded: Value, zero: Value | int) -> Value:
        whole = elementwise.round(unrounded) + zero
        return where(whole >= lowest, where(whole < lowest + 255, whole, lowest + 255), lowest)

    zero = level(-low * inverse, lowest)
    return _Quantized(astype(level(x * inverse, zero), np.int8 if lowest else np.uint8), zero, scale)


def _product(
    node: Node, constants: Constants, x: _Quantized, weights: Sequence[Value], live: Sequence[Value], in_words: bool
) -> Value:
    """Without a kernel for words of four bytes, the same whole numbers are multiplied as floats."""
    (levels, scales, totals), op, result = weights, node.op, node.outputs[0].type
    if not in_words:
        operands = [astype(x.levels, FLOAT) - x.zero, astype(moveaxis(levels, 0, -1), FLOAT)]
        return emit(op, [*operands, *live], *result) * x.scale * scales
    if isinstance(op, Conv):
        sums = integer_convolution(op.window, x.levels, levels, astype(x.zero, INT), constants.evaluated)
    else:
        assert isinstance(op, MatMul)
        sums = emit(IntegerMatMul(ragged=op.ragged), [x.levels, levels.T, *live], result[0], INT)
    return (astype(sums, FLOAT) - x.zero * totals) * x.scale * scales


def _rows(node: Node, table: Sequence[Value], indices: Value) -> Value:
    """An embedding has a scale for each row, as a product with its transpose does, which then shares its bytes."""
    (levels, scales, _), shape = table, node.outputs[0].shape
    own = emit(node.op, [with_shape(scales, (scales.size, 1)), indices], (*shape[:-1], 1))
    return astype(emit(node.op, [levels, indices], shape, levels.dtype), FLOAT) * own


def _is_a_table(value: Value, constants: Constants) -> bool:
    """Of a layer's weights. Others may be masks or rotations, which rounding would spoil."""
    wide = value.ndim == 2 and value.shape[1] >= _FEWEST_INPUTS and value.shape[1] % 4 == 0
    return wide and _is_constant(value) and constants.is_frozen(value)


def _is_constant(value: Value) -> bool:
    return value.dtype == FLOAT and isinstance(unviewed(value).node.op, Constant)
