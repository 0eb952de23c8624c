"""The pass that finds products of bytes, as quantized ONNX files have them, and multiplies the bytes themselves.

Each operand is (bytes - zero) × scale, in int32 or float32. The zero points and the scales move behind the product,
whose sums are exact. Only CPUs have a kernel for bytes, and other devices multiply the widened numbers.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from veles_lite.compiler.constants import Constants
from veles_lite.compiler.graph import Graph, copied, unshaped
from veles_lite.compiler.patterns import is_depthwise
from veles_lite.compiler.unfolding import in_words, integer_convolution
from veles_lite.devices.device import Target
from veles_lite.kernels.free_sizes import Markers, is_free
from veles_lite.ops.convolution import Conv
from veles_lite.ops.elementwise import Elementwise, cast
from veles_lite.ops.graph import FLOAT, INT, DType, Node, Value, ancestors, emit
from veles_lite.ops.interpreter import evaluate
from veles_lite.ops.leaves import Constant, Scalar, number_of, scalar
from veles_lite.ops.narrow import IntegerMatMul, LargestBytes
from veles_lite.ops.pending import transposed
from veles_lite.ops.pooling import SelectPool
from veles_lite.ops.products import MatMul
from veles_lite.ops.reductions import Reduce
from veles_lite.ops.views import Broadcast, Named, Reshape, Transpose, View, broadcast_to, unviewed, with_shape

_INT8, _UINT8 = np.dtype(np.int8), np.dtype(np.uint8)
# Shorter sums gain nothing, and in longer ones 255 × 255 × K could pass the largest int32.
_FEWEST_TERMS, _MOST_TERMS = 16, 2**15


class _Bytes(NamedTuple):
    """(levels - zero) × scale. All three have one rank, and the last two have the size 1 where they only repeat."""

    levels: Value
    zero: Value
    scale: Value

    def varies_along(self, axes: slice) -> bool:
        return any(size > 1 for size in self.zero.shape[axes] + self.scale.shape[axes])


def multiply_bytes(graph: Graph, constants: Constants, target: Target | None, free: Markers = ()) -> Graph:
    """The graph must not be simplified yet, since that widens constant bytes."""
    products = {node for node in graph.nodes if type(node.op) in (MatMul, Conv) and all(map(_as_bytes, node.inputs))}
    if not products:
        return graph
    known, has_kernel = _known_values(graph, free), target is None or target.shapes == "cpu"
    dtype = _INT8 if target and "int8" in target.dot_types else _UINT8

    def rule(node: Node, inputs: Sequence[Value]) -> Sequence[Value] | None:
        if node not in products:
            return None
        ahead = constants.evaluated if node.inputs[1] in known else _at_each_run
        x, weights = map(_as_bytes, inputs)
        if has_kernel and x and weights and _fits_the_kernel(node, x, weights, free):
            return [_product(node, _retyped(x, dtype), weights, constants, ahead)]
        if node.outputs[0].dtype == INT and _is_exact_in_floats(node):
            operands = cast(inputs[0], FLOAT), ahead(cast(inputs[1], FLOAT))
            return [cast(emit(node.op, operands, node.outputs[0].shape), INT)]
        return copied(node, [inputs[0], ahead(inputs[1])])

    return graph.rewritten(rule)


def pool_bytes(graph: Graph) -> Graph:
    """Takes a window's largest byte before its scale, so that the floats under a max pool need no memory."""
    pools = {node for node in graph.nodes if _is_a_plain_max_pool(graph, node) and _as_bytes(node.inputs[0])}

    def rule(node: Node, inputs: Sequence[Value]) -> Sequence[Value] | None:
        x = _as_bytes(inputs[0]) if node in pools else None
        if x is None or x.varies_along(slice(1, -1)) or not _is_always_positive(x.scale):
            return None
        assert isinstance(node.op, SelectPool)
        largest = emit(LargestBytes(node.op.window), [x.levels], node.outputs[0].shape, x.levels.dtype)
        return [cast(cast(largest, INT) - x.zero, FLOAT) * x.scale, copied(node, inputs)[1]]

    return graph.rewritten(rule) if pools else graph


def _is_a_plain_max_pool(graph: Graph, node: Node) -> bool:
    if not (isinstance(node.op, SelectPool) and node.op.rank == "max" and len(node.inputs) == 1):
        return False
    y, offsets = node.outputs
    return y.dtype == FLOAT and y.shape[-1] % 4 == 0 and not graph.users[offsets]


def _is_always_positive(scale: Value) -> bool:
    is_known = all(isinstance(node.op, Constant | Scalar | Elementwise | View) for node in ancestors([scale.node]))
    return is_known and all(0 < number < math.inf for number in evaluate([scale])[0].flat)


def _fits_the_kernel(node: Node, x: _Bytes, weights: _Bytes, free: Markers) -> bool:
    match node.op:
        case MatMul() if weights.levels.ndim == 2:
            summed = slice(-1, None)
        case Conv(groups=1, transposed=False):
            summed = slice(1, None)
        case _:
            return False
    terms = weights.levels.size // weights.levels.shape[-1]
    if x.varies_along(summed) or weights.varies_along(slice(-1)) or is_free(weights.levels.size, free):
        return False
    return _FEWEST_TERMS <= terms <= _MOST_TERMS


def _is_exact_in_floats(node: Node) -> bool:
    """A depthwise convolution adds its few taps one by one, and floats multiply faster than ints."""
    weights = node.inputs[1]
    is_short = weights.size // weights.shape[-1] * 255**2 <= 2**24
    return isinstance(node.op, Conv) and is_depthwise(node.op.groups, weights) and is_short


def _product(node: Node, x: _Bytes, weights: _Bytes, constants: Constants, ahead: Callable[[Value], Value]) -> Value:
    """Σ (x - a)(w - b) = Σ (x - a) w - b Σ (x - a), where the last sum is a product with a filter of ones."""
    (result,), rank = node.outputs, weights.levels.ndim
    filters = _retyped(_Bytes(*(transposed(part, [rank - 1, *range(rank - 1)]) for part in weights)), _INT8)
    x = x if isinstance(node.op, Conv) else x._replace(levels=in_words(x.levels))
    sums = _sums(node, x, filters.levels, ahead)
    zero = ahead(with_shape(filters.zero, filters.zero.shape[:1]))
    if not _is_zero(zero):
        ones = broadcast_to(scalar(1, _INT8), (1, *filters.levels.shape[1:]))
        sums = sums - zero * _sums(node, x, ones, constants.evaluated)
    if result.dtype == INT:
        return sums
    return cast(sums, FLOAT) * (x.scale * ahead(with_shape(filters.scale, filters.scale.shape[:1])))


def _sums(node: Node, x: _Bytes, filters: Value, ahead: Callable[[Value], Value]) -> Value:
    """Σ (x - zero) × filter, for each filter."""
    count = filters.shape[0]
    shape = (*node.outputs[0].shape[:-1], count)
    if isinstance(node.op, Conv):
        padding = broadcast_to(with_shape(x.zero, x.zero.shape[:1]), shape[:1])
        padding = with_shape(padding, (shape[0], *[1] * (len(shape) - 1)))
        sums = integer_convolution(node.op.window, x.levels, filters, padding, ahead)
    else:
        sums = emit(IntegerMatMul(), [x.levels, ahead(in_words(filters)).T], shape, INT)
    if _is_zero(x.zero):
        return sums
    totals = emit(Reduce("sum", tuple(range(1, filters.ndim))), [cast(filters, INT)], (count,), INT)
    return sums - x.zero * ahead(totals)


def _retyped(operand: _Bytes, dtype: DType) -> _Bytes:
    """The same numbers from signed or unsigned bytes, which lie in memory in the order of their axes."""
    levels, zero, scale = operand
    shift = scalar(int(np.iinfo(dtype).min - np.iinfo(levels.dtype).min), INT)
    if levels.dtype != dtype or isinstance(unshaped(levels).node.op, View):
        levels = cast(cast(levels, INT) + shift, dtype)
    return _Bytes(levels, zero + shift if number_of(shift) else zero, scale)


def _as_bytes(value: Value, depth: int = 16) -> _Bytes | None:
    if value.dtype not in (FLOAT, INT) or not depth:
        return None
    match value.node.op, value.node.inputs:
        case Elementwise("to_float32" | "to_int32"), [x] if x.dtype in (_INT8, _UINT8):
            return _Bytes(x, _compact(scalar(0, INT), x.ndim), _compact(scalar(1, FLOAT), x.ndim))
        case Named() | Elementwise("to_float32"), [x]:
            return _as_bytes(x, depth - 1)
        case Elementwise("subtract"), [x, zero] if inner := _as_bytes(x, depth - 1):
            if number_of(inner.zero) == 0 and number_of(inner.scale) == 1 and _is_a_level(zero, inner.levels.dtype):
                return inner._replace(zero=cast(_compact(zero, value.ndim), INT))
        case Elementwise("multiply"), factors if value.dtype == FLOAT:
            for x, scale in (factors, factors[::-1]):
                if isinstance(unviewed(scale, Named).node.op, Broadcast) and (inner := _as_bytes(x, depth - 1)):
                    return inner._replace(scale=inner.scale * _compact(scale, value.ndim))
        case Transpose(axes), [x] if inner := _as_bytes(x, depth - 1):
            return _Bytes(*(transposed(part, axes) for part in inner))
        case Reshape(), [x] if inner := _as_bytes(x, depth - 1):
            return _reshaped(inner, value.shape)
    return None


def _reshaped(operand: _Bytes, shape: tuple[int, ...]) -> _Bytes | None:
    """If its zero points and scales are single numbers, or go by the last axis, which stays."""
    levels, *others = operand
    stays = levels.shape[-1:] == shape[-1:]
    if operand.varies_along(slice(-1) if stays else slice(None)) or not shape:
        return None
    ones = (1,) * (len(shape) - 1)
    return _Bytes(with_shape(levels, shape), *(with_shape(part, (*ones, part.size)) for part in others))


def _compact(value: Value, rank: int) -> Value:
    small = unviewed(value, (Broadcast, Named))
    return with_shape(small, (1,) * (rank - small.ndim) + small.shape)


def _is_a_level(value: Value, dtype: DType) -> bool:
    """Whether such bytes hold it exactly."""
    if (number := number_of(value)) is not None:
        return np.iinfo(dtype).min <= number <= np.iinfo(dtype).max and number == int(number)
    node = unviewed(value).node
    is_cast = isinstance(node.op, Elementwise) and node.op.name in ("to_float32", "to_int32")
    return is_cast and (node.inputs[0].dtype == dtype or _is_a_level(node.inputs[0], dtype))


def _is_zero(value: Value) -> bool:
    op = unviewed(value).node.op
    return not op.values.any() if isinstance(op, Constant) else number_of(value) == 0


def _known_values(graph: Graph, free: Markers) -> set[Value]:
    """The values that follow from constants, entry by entry."""
    known = set[Value]()
    for node in graph.nodes:
        if isinstance(node.op, Constant | Scalar | Elementwise | View) and node.op.PURE and known >= {*node.inputs}:
            known.update(y for y in node.outputs if not is_free(y.size, free))
    return known


def _at_each_run(value: Value) -> Value:
    return value
