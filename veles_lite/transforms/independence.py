"""Whether a graph keeps the samples of a batch apart. They are followed from its inputs through each node."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from veles_lite import limits
from veles_lite.array import Shape
from veles_lite.errors import VelesError
from veles_lite.ops.attending import Attention, AttentionGradient
from veles_lite.ops.control.branches import Cond
from veles_lite.ops.control.repeating import While
from veles_lite.ops.control.scanning import Scan
from veles_lite.ops.convolution import Conv
from veles_lite.ops.cumulative import Accumulate
from veles_lite.ops.elementwise import Elementwise
from veles_lite.ops.elimination import Elimination
from veles_lite.ops.fourier import Fourier, RealFourier
from veles_lite.ops.gathering import Gather, Scatter
from veles_lite.ops.graph import Node, Value, ancestors
from veles_lite.ops.leaves import Constant, Load
from veles_lite.ops.normalization import (
    LayerNorm,
    LayerNormGradient,
    LocalResponse,
    LocalResponseGradient,
    Softmax,
    SoftmaxGradient,
)
from veles_lite.ops.pooling import Average, Owners, Pick, SelectPool, Unpool
from veles_lite.ops.products import LiveRows, MatMul
from veles_lite.ops.recurrence import Recur, RecurGradient
from veles_lite.ops.reductions import Reduce
from veles_lite.ops.resampling import Resample
from veles_lite.ops.slicing import Assemble, Slice
from veles_lite.ops.sorting import Search, Sort
from veles_lite.ops.steps import Lengths
from veles_lite.ops.subgraph import Subgraph
from veles_lite.ops.views import Broadcast, Named, Reshape, Transpose
from veles_lite.transforms.batch_size import FIRST_SIZE, lines_in, traced_at
from veles_lite.transforms.free_batch import FreeGraph, TraceAt

# For each operation that takes flat indices into a whole batch, which of its inputs those are.
_INDEX_INPUT = {Unpool: 1, Pick: 1, Owners: 0, MatMul: 2}
_ALONG_THE_LAST = (
    Softmax,
    SoftmaxGradient,
    LayerNorm,
    LayerNormGradient,
    LocalResponse,
    LocalResponseGradient,
    RealFourier,
    Sort,
)


def rows_are_independent(trace_at: TraceAt, *, also_alone: bool = True) -> bool:
    """Whether the graph shows that each sample's result is its own, and the same in a batch of any size.

    `trace_at(n)` gives the inputs and the outputs for n samples, which lie along the first axis of each. Without
    `also_alone`, a batch of one may be treated in another way.
    """
    return independent_graph(trace_at, also_alone=also_alone) is not None


def independent_graph(trace_at: TraceAt, *, also_alone: bool = True) -> FreeGraph | None:
    """The graph that shows it, if `rows_are_independent`."""
    try:
        graph = FreeGraph(trace_at)
        if not _is_the_same_for_each_sample(graph):
            return None
        graph.confirm_large()
        if also_alone:
            graph.confirm_single(traced_at(1, trace_at))
    except VelesError:
        return None
    return graph


def where_samples_meet(inputs: Sequence[Value], outputs: Sequence[Value]) -> Node | None:
    """In a single trace of several samples: the first node that may mix or misplace them, or None if there is none."""
    samples = _Samples(inputs, inputs[0].shape[0])
    return samples.first_failure(ancestors((y.node for y in outputs), set(inputs).__contains__), outputs)


def each_sample_is_apart(inputs: Sequence[Value], outputs: Sequence[Value], marker: int) -> bool:
    """In a trace of `marker` samples, a prime that divides no other size."""

    def batch_axes(y: Value) -> list[int]:
        if isinstance(y.node.op, LiveRows):
            return [0]
        return [axis for axis, size in enumerate(y.padded_shape) if size % marker == 0]

    nodes = ancestors(y.node for y in outputs)
    if any(y.padded_size % marker**2 == 0 for node in nodes if not isinstance(node.op, LiveRows) for y in node.outputs):
        return False
    return _Samples(inputs, marker, batch_axes).first_failure(nodes, outputs) is None


def _is_the_same_for_each_sample(graph: FreeGraph) -> bool:
    if not all(_grows_by_samples_alone(graph, node) for node in graph.nodes):
        return False
    samples = _Samples(graph.inputs, FIRST_SIZE, graph.free_axes)
    return samples.first_failure(ancestors(y.node for y in graph.outputs), graph.outputs) is None


def _grows_by_samples_alone(graph: FreeGraph, node: Node) -> bool:
    """Whether the size of the batch shows only in one axis of each output, and in the bounds of slices of it."""
    if isinstance(node.op, LiveRows):
        return True
    may_have_bounds = isinstance(node.op, Slice | Assemble | Named)
    if graph.has_free_settings(node) and not may_have_bounds:
        return False
    lines = lines_in([graph.settings[node], *(graph.shapes[y] for y in node.outputs)])
    return all(line.offset == 0 for line in lines) and all(len(graph.free_axes(y)) < 2 for y in node.outputs)


class _Place(NamedTuple):
    """Entry i along the axis belongs to sample i // step % samples. A reshape may merge the batch with other axes."""

    axis: int
    step: int


_ROWS = _Place(0, 1)
_Places = set[_Place] | None
"""None for a value that no sample reaches."""
_BatchAxes = Callable[[Value], list[int]]


class _Samples:
    """Where the samples lie in each value that has them.

    With `batch_axes`, all else that grows with the batch must only repeat itself.
    """

    def __init__(self, inputs: Iterable[Value], count: int, batch_axes: _BatchAxes | None = None) -> None:
        self._count, self._batch_axes = int(count), batch_axes
        self.places = {x: {_ROWS} for x in inputs}
        """A value that is the same for all samples fits several places. One that mixes them has none."""
        self._indexed: dict[Value, int] = {}
        """Flat indices, such as a pool's offsets, with the size that they index. They shift with a sample's row."""

    def first_failure(self, nodes: Sequence[Node], outputs: Sequence[Value]) -> Node | None:
        mixing = next((node for node in nodes if not self._follow(node)), None)
        return mixing or next((y.node for y in outputs if not self._are_the_rows_of(y)), None)

    def _are_the_rows_of(self, y: Value) -> bool:
        return y.padded_shape[:1] == (self._count,) and _ROWS in self.places.get(y, ()) and y not in self._indexed

    def _repeat_along(self, value: Value, axis: int) -> None:
        """The value is the same all along this axis, which grows with the batch."""
        each = value.padded_shape[axis] // self._count
        divisors = [step for step in range(1, math.isqrt(each) + 1) if each % step == 0]
        self.places[value] = {_Place(axis, step) for low in divisors for step in (low, each // low)}

    def _follow(self, node: Node) -> bool:
        """Notes the places in the node's outputs. False if it may mix samples."""
        if isinstance(node.op, Scan | While | Cond):
            # Some of its outputs may mix them, as a total does, and that counts only once they are used.
            found = zip(node.outputs, self._through_control(node.op, [*map(self._passed, node.inputs)]), strict=True)
            self.places |= {y: places or set() for y, places in found if places is not None or self._grows(y)}
            return True
        if not self._follow_the_inputs(node):
            return False
        if self._batch_axes is None:
            return True
        axes = self._batch_axes(y := node.outputs[0])
        if axes and y not in self.places and isinstance(node.op, Broadcast | Constant):
            self._repeat_along(y, axes[0])
        return bool(axes) == (y in self.places)

    def _grows(self, value: Value) -> bool:
        return self._batch_axes is not None and bool(self._batch_axes(value))

    def _passed(self, value: Value) -> _Places:
        """Into or out of a body. Flat indices aren't followed there."""
        return set() if value in self._indexed else self.places.get(value)

    def _through_control(self, op: Scan | While | Cond, given: Sequence[_Places]) -> list[_Places]:
        match op:
            case Scan():
                firsts, xs, captured = op.split(given)
                entries = [_shifted(places, -1) for places in xs]
                results = self._through_a_loop(op.body, firsts, [*entries, *captured])
                return [*results[: op.carries], *(_shifted(places, 1) for places in results[op.carries :])]
            case While():
                results = self._through_a_loop(op.body, given[: op.carries], given[op.carries :])
                (deciding,) = self._through(op.test, [*results, *given[op.carries :]])
            case Cond():
                deciding = given[0]
                results = [*map(_common, *(self._through(branch, given[1:]) for branch in op.subgraphs))]
        return results if deciding is None else [set() for _ in results]

    def _through_a_loop(self, body: Subgraph, carries: Sequence[_Places], others: Sequence[_Places]) -> list[_Places]:
        """The places that the carries keep in any turn, and then those of the other results."""
        while True:
            results = self._through(body, [*carries, *others])
            kept = [*map(_common, carries, results)]
            if kept == [*carries]:
                return [*kept, *results[len(kept) :]]
            carries = kept

    def _through(self, body: Subgraph, given: Sequence[_Places]) -> list[_Places]:
        inner = _Samples((), self._count, self._batch_axes)
        inner.places = {x: places for x, places in zip(body.inputs, given, strict=True) if places is not None}
        is_given = {*body.inputs}.__contains__
        for node in ancestors((y.node for y in body.results if not is_given(y)), is_given):
            limits.count_operation()  # loops within loops are gone through many times
            if not inner._follow(node):
                inner.places |= {y: set() for y in node.outputs}
        return [*map(inner._passed, body.results)]

    def _follow_the_inputs(self, node: Node) -> bool:
        op, y = node.op, node.outputs[0]
        if isinstance(op, Load) and isinstance(op.array, Lengths):
            self.places[y] = {_ROWS}
        given = [(number, x) for number, x in enumerate(node.inputs) if x in self.places]
        if y in self.places or not given:
            return True
        if not self._takes_indices_rightly(node):
            return False
        options = [{self._moved(node, number, place) for place in self.places[x]} for number, x in given]
        places = {place for place in set.intersection(*options) if place is not None}
        self.places.update(dict.fromkeys(node.outputs, places))
        if isinstance(op, Recur):
            self.places[node.outputs[1]] = {place._replace(axis=1) for place in places}
        self._note_indices(node)
        return bool(places)

    def _note_indices(self, node: Node) -> None:
        x, y = node.inputs[0], node.outputs[-1]
        if isinstance(node.op, SelectPool | Owners | LiveRows):
            self._indexed[y] = x.padded_size if self._outermost(x) in self.places.get(x, ()) else 0
        elif isinstance(node.op, Reshape | Named) and x in self._indexed:
            self._indexed[y] = self._indexed[x]

    def _takes_indices_rightly(self, node: Node) -> bool:
        """Flat indices may only be reshaped, or index a value of the size that they were made for."""
        op = node.op
        numbers = [number for number, x in enumerate(node.inputs) if x in self._indexed]
        if isinstance(op, Reshape | Named):
            return True
        if (wanted := _INDEX_INPUT.get(type(op), len(node.inputs))) >= len(node.inputs):
            return not numbers
        if numbers != [wanted]:
            return False
        if isinstance(op, MatMul):
            return op.ragged == "rows"
        size = self._indexed[node.inputs[wanted]]
        if isinstance(op, Pick):
            return node.inputs[0] in self.places and node.inputs[0].padded_size == size
        return node.outputs[0].padded_size == size

    def _outermost(self, value: Value) -> _Place | None:
        """The place of samples that follow each other in memory."""
        step, rest = divmod(value.padded_shape[0], self._count) if value.ndim else (0, 1)
        return None if rest else _Place(0, step)

    def _moved(self, node: Node, number: int, place: _Place) -> _Place | None:
        """Where samples that lie at this place of input `number` are in the first output."""
        x, y = node.inputs[number], node.outputs[0]
        match node.op:
            case Reshape():
                return self._reshaped(x.padded_shape, y.padded_shape, place)
            case Slice(ranges):
                return place if self._is_whole_batches(ranges[place.axis], place) else None
            case Assemble(places=parts):
                fits = self._is_whole_batches(parts[number].ranges[place.axis], place)
                return place if fits and self._is_whole_batches(range(y.padded_shape[place.axis]), place) else None
            case Unpool() | Owners() | Pick():
                return self._outermost(y) if place == self._outermost(x) else None
        axis = moved_axis(node, number, place.axis)
        return None if axis is None else place._replace(axis=axis)

    def _is_whole_batches(self, taken: range, place: _Place) -> bool:
        period = self._count * place.step
        return taken.step == 1 and taken.start % period == 0 and len(taken) % period == 0

    def _reshaped(self, old: Shape, new: Shape, place: _Place) -> _Place | None:
        stride = place.step * math.prod(map(int, old[place.axis + 1 :]))
        for axis, size in enumerate(new):
            inner = math.prod(map(int, new[axis + 1 :]))
            if stride % inner == 0 and inner * int(size) % (stride * self._count) == 0:
                return _Place(axis, stride // inner)
        return None


def _common(first: _Places, second: _Places) -> _Places:
    return second if first is None else first if second is None else first & second


def _shifted(places: _Places, by: int) -> _Places:
    """With an axis more or fewer in front. A scan along the samples mixes them."""
    return places and {place._replace(axis=place.axis + by) for place in places if place.axis + by >= 0}


def moved_axis(node: Node, number: int, axis: int) -> int | None:
    """The axis of the first output that an axis of input `number` becomes. None if the operation works along it."""
    x, y = node.inputs[number], node.outputs[0]
    is_last = axis == x.ndim - 1
    match node.op:
        case Elementwise() | Named() | LiveRows():
            return axis
        case Transpose(axes):
            return axes.index(axis)
        case Broadcast():
            return axis + y.ndim - x.ndim
        case Reduce(axes=axes):
            return None if axis in axes else axis
        case Search() if number == 1:
            return axis
        case Accumulate() as op:
            return None if axis == op.axis else axis
        case op if isinstance(op, _ALONG_THE_LAST):
            return None if is_last else axis
        case Fourier() as op:
            return None if axis == x.ndim + op.axis else axis
        case Elimination():
            return axis if axis < x.ndim - 2 else None
        case MatMul() if number == 1:
            return None if axis == x.ndim - 2 else axis + y.ndim - x.ndim
        case MatMul():
            return None if number == 0 and is_last else axis
        case Conv():
            return 0 if (number, axis) == (0, 0) else None
        case Average() | Resample():
            return axis if axis == 0 or is_last else None
        case Attention(options=() | ("mask",)) if axis == 1 and x.padded_shape[1] == node.inputs[0].padded_shape[1]:
            return 2  # as heads
        case SelectPool() | Attention() | AttentionGradient():
            return 0 if axis == 0 else None
        case Recur():  # the sequences, the first memory and the lengths
            return 0 if (number, axis) in ((0, 0), (3, 1), (4, 0)) else None
        case RecurGradient():  # all but the weights
            return 0 if number != 1 and axis == 0 else None
        case Gather(along=False) as op if number == 1:
            return op.axis + axis
        case Gather() if number == 1:
            return axis
        case Gather() as op if axis != op.axis:
            return axis if axis < op.axis else axis + y.ndim - x.ndim
        case Scatter() as op if (op.along and axis != op.axis) or (number == 0 and axis < op.axis):
            return axis
    return None
