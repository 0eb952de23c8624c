"""Whether a graph that was traced with markers is also the graph for other sizes. See kernels/free_sizes.py."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from veles_lite.array import Shape
from veles_lite.compiler.graph import Graph
from veles_lite.kernels.free_sizes import Markers, NotFreeError, factors, is_free, size_at
from veles_lite.ops.attending import Attention
from veles_lite.ops.convolution import Conv
from veles_lite.ops.cumulative import Accumulate
from veles_lite.ops.elementwise import Elementwise, astype
from veles_lite.ops.elimination import Elimination
from veles_lite.ops.fourier import Fourier, RealFourier
from veles_lite.ops.gathering import Gather, Scatter
from veles_lite.ops.graph import INT, Node, Value, emit
from veles_lite.ops.leaves import Constant, Iota, Load, Scalar, scalar
from veles_lite.ops.normalization import LayerNorm, LocalResponse, Softmax
from veles_lite.ops.pooling import Average, Owners, Pick, SelectPool, Unpool
from veles_lite.ops.products import LiveRows, MatMul
from veles_lite.ops.recurrence import Recur
from veles_lite.ops.reductions import Reduce
from veles_lite.ops.resampling import Resample
from veles_lite.ops.slicing import Assemble, Slice
from veles_lite.ops.sorting import Search, Sort
from veles_lite.ops.views import Broadcast, Named, Reshape, Transpose, View, broadcast_to
from veles_lite.transforms.batch_size import are_equal
from veles_lite.transforms.free_batch import plain_data

_WINDOWS = Conv | SelectPool | Unpool | Average | Resample | LocalResponse
"""Only the first size of these can be free."""
_FREE = (
    *(Constant, Scalar, Iota, Load, View, Assemble, Elementwise, Reduce, Softmax, LayerNorm),
    *(MatMul, LiveRows, Attention, Recur, Gather, Pick, Owners, _WINDOWS),
    *(Accumulate, Sort, Search, Scatter, Elimination, Fourier, RealFourier),
)
_LARGEST_COUNT = 2**24  # that float32 holds exactly


def require_free_operations(nodes: Iterable[Node]) -> None:
    for node in nodes:
        if not isinstance(node.op, _FREE):
            raise NotFreeError(f"the kernel of {type(node.op).__name__} needs the size of the batch as a constant.")


class MarkedGraph:
    """The trace with the markers. Its `inputs` are all that it loads."""

    def __init__(self, inputs: Sequence[Value], outputs: Sequence[Value], markers: Markers) -> None:
        self._inputs, self._outputs, self.markers = inputs, outputs, markers
        self._longest: dict[Node, Constant] = {}
        """For each constant that goes by the time, the longest of its kind. The others are its first entries."""
        self._powers: dict[Node, int] = {}
        """For each number: 1 if it is a multiple of the time, -1 for the reciprocal of one, as in a mean, or else 0."""

    def confirm(self, inputs: Sequence[Value], outputs: Sequence[Value], sizes: Sequence[int]) -> None:
        """Raises unless these are the ends of the same graph, for these sizes."""
        if len(outputs) != len(self._outputs):
            raise NotFreeError("its outputs depend on a size.")
        given, longest = dict(zip(self._inputs, inputs, strict=True)), dict(self._longest)
        waiting, seen = [*zip(self._outputs, outputs, strict=True)], set[tuple[Value, Value]]()
        while waiting:
            ours, theirs = waiting.pop()
            if self._shape_at(ours, sizes) != theirs.padded_shape or ours.dtype != theirs.dtype:
                raise _dependence(ours.node)
            pair = ours, theirs = self._source(ours, sizes), self._source(theirs, None)
            if pair in seen or given.get(ours) is theirs:
                continue
            seen.add(pair)
            if _place_of(ours) != _place_of(theirs) or not self._do_the_same(ours.node, theirs.node, sizes, longest):
                raise _dependence(ours.node)
            waiting += zip(ours.node.inputs, theirs.node.inputs, strict=True)
        self._longest = longest

    def freed(self, graph: Graph) -> Graph:
        """With operations in the place of the constants and numbers that go by the time."""

        def rule(node: Node, inputs: Sequence[Value]) -> Sequence[Value] | None:
            y = node.outputs[0]
            if node in self._longest:
                whole = emit(op := self._longest[node], (), op.values.shape, y.dtype)
                return [emit(Slice(tuple(map(range, y.padded_shape))), [whole], y.padded_shape, y.dtype)]
            if power := self._powers.get(node):
                assert isinstance(node.op, Scalar)
                steps = broadcast_to(scalar(1, INT), self.markers[1:]).sum(dtype=INT)
                count = astype(steps * (round(node.op.number**power) // self.markers[1]), y.dtype)
                return [count if power > 0 else 1 / count]
            return None

        return graph.rewritten(rule) if self._longest or any(self._powers.values()) else graph

    def _shape_at(self, value: Value, sizes: Sequence[int] | None) -> Shape:
        """Without sizes, the value is another trace's."""
        if sizes is None:
            return value.padded_shape
        if isinstance(op := value.node.op, LiveRows):
            return (1 + size_at(value.node.inputs[0].padded_size * op.steps, self.markers, sizes),)
        return tuple(size_at(size, self.markers, sizes) for size in value.padded_shape)

    def _source(self, value: Value, sizes: Sequence[int] | None) -> Value:
        """What lies under the operations that move nothing at these sizes. A trace for those sizes may lack them."""
        while isinstance(op := value.node.op, View | Reduce):
            (below,) = value.node.inputs
            if not isinstance(op, Reshape | Named):
                old, new = self._shape_at(below, sizes), self._shape_at(value, sizes)
                order = [axis for axis in op.axes if old[axis] > 1] if isinstance(op, Transpose) else []
                flips = isinstance(op, Slice) and any(own.step < 0 for own in op.ranges)
                if np.prod(old, dtype=float) != np.prod(new, dtype=float) or order != sorted(order) or flips:
                    break
            value = below
        return value

    def _do_the_same(self, ours: Node, theirs: Node, sizes: Sequence[int], longest: dict[Node, Constant]) -> bool:
        op, other, y = ours.op, theirs.op, ours.outputs[0]
        if type(op) is not type(other) or len(ours.inputs) != len(theirs.inputs):
            return False
        if self._shape_at(y, sizes) != theirs.outputs[0].padded_shape:
            return False
        if isinstance(op, _WINDOWS) and any(is_free(size, self.markers) for size in ours.inputs[0].padded_shape[1:]):
            return False
        match op, other:
            case Load(), _:
                return False
            case Broadcast() | Iota() | LiveRows() | Owners(), _:  # their shapes say all
                return True
            case Reduce(), Reduce():
                return op.kind == other.kind
            case Scatter(), Scatter():
                return replace(op, shape=other.shape) == other
            case Slice(), Slice():
                return self._cut_alike(op, other, sizes)
            case Assemble(), Assemble():
                places = zip(op.places, other.places, strict=True)
                return are_equal(op.fill, other.fill) and all(self._cut_alike(*pair, sizes) for pair in places)
            case Scalar(), Scalar():
                return self._are_the_same_number(ours, op, other, sizes)
            case Constant(), Constant() if is_free(y.padded_size, self.markers):
                return y.padded_size % self.markers[0] != 0 and _note_the_longer(ours, op, other, longest)
            case Constant(), Constant():
                return op is other or are_equal(op.values, other.values)
            case Resample(), Resample():
                return are_equal(plain_data(op), plain_data(other))
        return op == other

    def _cut_alike(self, ours: Slice, theirs: Slice, sizes: Sequence[int]) -> bool:
        return all(
            (size_at(own.start, self.markers, sizes), size_at(own.step, self.markers, sizes))
            == (other.start, other.step)
            for own, other in zip(ours.ranges, theirs.ranges, strict=True)
        )

    def _are_the_same_number(self, node: Node, ours: Scalar, theirs: Scalar, sizes: Sequence[int]) -> bool:
        if are_equal(plain_data(ours), plain_data(theirs)):
            return self._powers.setdefault(node, 0) == 0
        if not 1 / _LARGEST_COUNT < ours.number < _LARGEST_COUNT:
            return False
        power = 1 if ours.number > 1 else -1
        count = round(ours.number**power)
        actual = size_at(count, self.markers, sizes)
        if factors(count, self.markers)[1:] != (0, 1) or actual > _LARGEST_COUNT:
            return False
        numbers = (count, actual) if power > 0 else (1 / count, 1 / actual)
        return numbers == (ours.number, theirs.number) and self._powers.setdefault(node, power) == power


def _note_the_longer(node: Node, ours: Constant, theirs: Constant, longest: dict[Node, Constant]) -> bool:
    """Whether the shorter one is the first entries of the other, as with positions and causal masks."""
    short, long = sorted([longest.get(node, ours), theirs], key=lambda op: op.values.size)
    if long is not ours:
        longest[node] = long
    return are_equal(short.values, long.values[tuple(map(slice, short.values.shape))])


def _place_of(value: Value) -> int:
    return next(place for place, y in enumerate(value.node.outputs) if y is value)


def _dependence(node: Node) -> NotFreeError:
    return NotFreeError(f"its {type(node.op).__name__} in {node.scope.owner or 'the graph'} depends on a size.")
