"""The pass that rewrites sums whose shapes suit no kernel, and the matrix products that are such sums.

A sum of a few terms is written out, so that its results lie on the vector lanes. A long inner axis is cut into parts,
which keeps the total from outgrowing its terms. All of it follows from shapes alone.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Sequence

from veles_lite.compiler.graph import Graph
from veles_lite.compiler.inlining import LEAST_REPEATED
from veles_lite.compiler.layouts import Layout, path_to
from veles_lite.devices.device import Target
from veles_lite.kernels.free_sizes import is_free
from veles_lite.ops.elementwise import Elementwise, add, maximum, minimum, multiply
from veles_lite.ops.graph import Node, Value, current_scope, emit
from veles_lite.ops.products import MatMul
from veles_lite.ops.reductions import Reduce
from veles_lite.ops.slicing import sliced
from veles_lite.ops.views import Broadcast, broadcast_to, expand_dims, swapaxes, with_shape

_FEW_TERMS, _FEW_COLUMNS, _MANY_RESULTS = 4, 7, 256
_ROWS_ABREAST, _MANY_ROWS = 16, 1024
_LONG_DOT, _DEEPEST_TERM = 256, 4
# A CPU's kernel already sums its slices of K apart.
_LONG_PRODUCT, _PART = {"cpu": 2**15, "gpu": 2**13}, 2048
_COMBINATIONS = {"sum": add, "prod": multiply, "max": maximum, "min": minimum}


def reshape_sums(graph: Graph, target: Target) -> Graph:
    def rule(node: Node, inputs: Sequence[Value]) -> Sequence[Value] | None:
        if node.scope.on_host:
            return None
        if isinstance(node.op, Reduce) and not target.free:
            result = _reduction(node.op, *inputs)
        else:
            result = _product(inputs[0], inputs[1], target) if node.op == MatMul() else None
        return None if result is None else [with_shape(result, node.outputs[0].shape)]

    return graph.rewritten(rule) if any(rule(node, node.inputs) for node in graph.nodes) else graph


def _reduction(op: Reduce, x: Value) -> Value | None:
    first, last = op.axes[0], op.axes[-1]
    terms, columns = math.prod(x.shape[first : last + 1]), math.prod(x.shape[last + 1 :])
    sizes = [x.shape[axis] for axis in op.axes]
    are_neighbours, count = terms == math.prod(sizes), math.prod(sizes)
    if columns > _FEW_COLUMNS:
        return None
    # Axes that lie apart are mostly the sides of an image's bins.
    are_few = count <= _FEW_TERMS if are_neighbours else max(sizes) <= _FEW_TERMS and count <= _FEW_TERMS**2
    if are_few and x.size // count >= _MANY_RESULTS:
        places = itertools.product(*([slice(at, at + 1) for at in range(x.shape[axis])] for axis in op.axes))
        return _combined(op, (_term(x, dict(zip(op.axes, place, strict=True))) for place in places))
    if are_neighbours and terms >= _MANY_ROWS and 1 < columns <= _FEW_TERMS:
        return _in_wider_rows(op, with_shape(x, (x.size // (terms * columns), terms, columns)))
    return None


def _term(x: Value, place: dict[int, slice]) -> Value:
    """A slice. In pairwise distances and the like, it is taken of the small operands, which can then get memory."""
    if x.size < LEAST_REPEATED or not _is_of_broadcasts(x, _DEEPEST_TERM):
        return sliced(x, place)
    shape = tuple(1 if axis in place else size for axis, size in enumerate(x.shape))

    @functools.cache
    def part(whole: Value) -> Value:
        if isinstance(whole.node.op, Elementwise):
            return emit(whole.node.op, [*map(part, whole.node.inputs)], shape, whole.dtype)
        (source,) = whole.node.inputs
        source = with_shape(source, (1,) * (x.ndim - source.ndim) + source.shape)
        return broadcast_to(sliced(source, {axis: own for axis, own in place.items() if source.shape[axis] > 1}), shape)

    return part(x)


def _is_of_broadcasts(x: Value, depth: int) -> bool:
    if isinstance(x.node.op, Elementwise) and depth and x.node.scope is current_scope():
        return all(_is_of_broadcasts(operand, depth - 1) for operand in x.node.inputs)
    return isinstance(x.node.op, Broadcast)


def _in_wider_rows(op: Reduce, x: Value) -> Value:
    """Down the rows of (outer, rows, columns), several of which fill whole vectors."""
    outer, rows, columns = x.shape
    count, along_rows = rows // _ROWS_ABREAST, Reduce(op.kind, (1,))

    def reduced(x: Value) -> Value:
        return x if x.shape[1] == 1 else emit(along_rows, [x], (outer, 1, x.shape[2]), x.dtype)

    wide = with_shape(_part(x, 1, 0, count * _ROWS_ABREAST), (outer, count, _ROWS_ABREAST * columns))
    totals = [reduced(with_shape(reduced(wide), (outer, _ROWS_ABREAST, columns)))]
    if rows % _ROWS_ABREAST:
        totals.append(reduced(_part(x, 1, count * _ROWS_ABREAST, rows)))
    return _combined(op, totals)


def _product(a: Value, b: Value, target: Target) -> Value | None:
    inner, columns = b.shape[-2:]
    rows = a.shape[-2] if b.ndim > 2 else a.size // inner
    if target.free and (is_free(inner, target.free) or inner <= _LONG_PRODUCT[target.shapes]):
        return None  # no choice may go by a free size, and shorter products keep their packed weights
    if inner <= _FEW_TERMS and columns <= _FEW_TERMS and a.size // inner * columns >= _MANY_RESULTS:
        return functools.reduce(add, (_part(a, -1, k, k + 1) * _part(b, -2, k, k + 1) for k in range(inner)))
    if inner >= _LONG_DOT and columns == 1 and _is_transposed(a):
        terms = swapaxes(a, -1, -2) * b
        return emit(Reduce("sum", (a.ndim - 2,)), [terms], (*a.shape[:-2], 1, a.shape[-2]), a.dtype)
    if inner >= _LONG_DOT and columns == 1:
        terms = a * with_shape(b, (*b.shape[:-2], 1, inner))
        return emit(Reduce("sum", (a.ndim - 1,)), [terms], (*a.shape[:-1], 1), a.dtype)
    # The parts' results take no more memory than an operand.
    length = _PART if target.free else max(_PART, min(rows, columns))
    if inner > max(_LONG_PRODUCT[target.shapes], 2 * length) and a.dtype.kind == "f":
        return _in_parts(with_shape(a, (*b.shape[:-2], rows, inner)), b, length)
    return None


def _is_transposed(matrix: Value) -> bool:
    """Whether its columns lie along memory, and its rows don't."""
    base, path = path_to(matrix)
    layout = Layout.of(base.size, path).split(matrix.shape)
    return matrix.ndim > 1 and layout.below is None and layout.dims[-2].stride == 1 < layout.dims[-1].stride


def _in_parts(a: Value, b: Value, length: int) -> Value:
    """A stack of products with this inner length, and one of what is left over."""
    *stack, rows, inner = a.shape
    count, columns = inner // length, b.shape[-1]
    lefts = swapaxes(with_shape(_part(a, -1, 0, count * length), (*stack, rows, count, length)), -2, -3)
    rights = with_shape(_part(b, -2, 0, count * length), (*stack, count, length, columns))
    parts = emit(MatMul(), [lefts, rights], (*stack, count, rows, columns), a.dtype)
    total = emit(Reduce("sum", (len(stack),)), [parts], (*stack, 1, rows, columns), a.dtype)
    if inner % length == 0:
        return total
    rest = [_part(a, -1, count * length, inner), _part(b, -2, count * length, inner)]
    return total + expand_dims(emit(MatMul(), rest, (*stack, rows, columns), a.dtype), -3)


def _part(x: Value, axis: int, start: int, stop: int) -> Value:
    return x if stop - start == x.shape[axis] else sliced(x, {axis % x.ndim: slice(start, stop)})


def _combined(op: Reduce, terms: Iterable[Value]) -> Value:
    return functools.reduce(_COMBINATIONS[op.kind], terms)
