"""The pass that writes stencils in disguise as slices and `Assemble`s, which generated kernels read through.

Those are a small convolution of one channel, and lookups whose fixed indices mostly count up, as a wrapped, reflected
or repeated border's do.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence

import numpy as np

from veles_lite.compiler.graph import Graph
from veles_lite.compiler.inlining import MOST_PARTS
from veles_lite.compiler.regions import SHORTEST_LINE
from veles_lite.ops.convolution import Conv
from veles_lite.ops.gathering import Gather, Lookup, ScatterAdd
from veles_lite.ops.graph import Node, Value, emit
from veles_lite.ops.leaves import Constant
from veles_lite.ops.slicing import Assemble, Slice
from veles_lite.ops.views import with_shape
from veles_lite.ops.window import Axis

_MOST_TAPS = 25

Move = tuple[range, range]
"""Along one axis: the entries that are taken, and those that they go to."""


def expose_stencils(graph: Graph) -> Graph:
    def rule(node: Node, inputs: Sequence[Value]) -> Sequence[Value] | None:
        if not _is_stencil(node):
            return None
        result = _convolved(node, *inputs) if isinstance(node.op, Conv) else _looked_up(node, inputs[0])
        return [with_shape(result, node.outputs[0].shape)]

    return graph.rewritten(rule) if any(map(_is_stencil, graph.nodes)) else graph


def _is_stencil(node: Node) -> bool:
    if node.scope.on_host:
        return False
    if type(node.op) is Conv:
        window, taps = node.op.window, math.prod(node.op.window.kernel)
        dense = window.y.stride == window.x.stride == 1
        roomy = all(min(axis.source, axis.target) > axis.reach for axis in (window.y, window.x))
        wide = min(window.x.source, window.x.target) >= SHORTEST_LINE
        return dense and roomy and wide and node.inputs[1].size == taps <= _MOST_TAPS
    return isinstance(node.op, Gather | ScatterAdd) and bool(_runs(node))


def _convolved(node: Node, x: Value, weights: Value) -> Value:
    assert isinstance(node.op, Conv)
    rows, columns = node.op.window.y, node.op.window.x
    images, taps = int(x.shape[0]), with_shape(weights, node.op.window.kernel)
    if node.op.transposed:
        rows, columns = rows.reversed(), columns.reversed()
        taps = _taken(taps, [range(size)[::-1] for size in taps.shape])
    x, shape = with_shape(x, (images, rows.source, columns.source)), (images, rows.target, columns.target)
    terms = []
    for row, column in np.ndindex(taps.shape):
        moves = [(range(images), range(images)), _under_tap(rows, row), _under_tap(columns, column)]
        if all(taken for taken, _ in moves):
            terms.append(_moved(x, shape, [moves]) * _taken(taps, [range(row, row + 1), range(column, column + 1)]))
    return functools.reduce(operator.add, terms)


def _under_tap(axis: Axis, tap: int) -> Move:
    shift = tap * axis.dilation - axis.before
    targets = range(max(0, -shift), min(axis.target, axis.source - shift))
    return range(targets.start + shift, targets.stop + shift), targets


def _runs(node: Node) -> list[Move]:
    """From a lookup's table to its entries, if a few runs do that and one of them is most of it."""
    op, indices = node.op, node.inputs[1].node.op
    assert isinstance(op, Lookup)
    if op.along or not isinstance(indices, Constant) or indices.values.ndim != 1:
        return []
    size = int(op.shape[op.axis] if isinstance(op, ScatterAdd) else node.inputs[0].shape[op.axis])
    if indices.values.min() < -size or indices.values.max() >= size:
        return []
    rows = indices.values.astype(int) % size
    starts = np.flatnonzero(np.diff(rows, prepend=rows[0]) != 1)
    counts = np.diff(starts, append=len(rows))
    if len(starts) > MOST_PARTS or counts.max() < max(SHORTEST_LINE, len(rows) / 2):
        return []
    runs = zip(rows[starts].tolist(), starts.tolist(), counts.tolist(), strict=True)
    return [(range(row, row + count), range(start, start + count)) for row, start, count in runs]


def _looked_up(node: Node, x: Value) -> Value:
    assert isinstance(node.op, Lookup)
    axis, shape = node.op.axis, tuple(map(int, node.outputs[0].shape))

    def along_the_axis(move: Move) -> list[Move]:
        return [move if place == axis else (range(size), range(size)) for place, size in enumerate(shape)]

    if isinstance(node.op, Gather):
        return _moved(x, shape, [*map(along_the_axis, _runs(node))])
    terms = (_moved(x, shape, [along_the_axis((entries, rows))]) for rows, entries in _runs(node))
    return functools.reduce(operator.add, terms)


def _moved(x: Value, shape: tuple[int, ...], blocks: Sequence[Sequence[Move]]) -> Value:
    """Blocks of x in their new places, and zeros elsewhere."""
    parts = [_taken(x, [taken for taken, _ in block]) for block in blocks]
    if parts[0].shape == shape:
        return parts[0]
    places = tuple(Slice(tuple(place for _, place in block)) for block in blocks)
    return emit(Assemble(shape, places), parts, shape, x.dtype)


def _taken(x: Value, ranges: Sequence[range]) -> Value:
    if all(own == range(size) for own, size in zip(ranges, x.shape, strict=True)):
        return x
    return emit(Slice(tuple(ranges)), [x], tuple(map(len, ranges)), x.dtype)
