"""A graph on batches of samples, which may be partial, and of another size than the file declares."""

from collections.abc import Mapping
from enum import Enum, auto

from veles_lite import ops
from veles_lite.array import Array, Shape
from veles_lite.compiler.tracing import Trace
from veles_lite.errors import BadFormatError, VelesError, shape_text
from veles_lite.onnx.file import File, Port
from veles_lite.onnx.running.tensors import Labels, Maps, Tensor, as_traced, reshaped
from veles_lite.onnx.running.walk import Folded, GraphWalk
from veles_lite.onnx.running.weights import as_in_the_file
from veles_lite.ops.graph import FLOAT, Scope, Value, ancestors, emit
from veles_lite.ops.leaves import Constant, Iota, Load, Scalar, value_type
from veles_lite.ops.masks import time_axes, valid
from veles_lite.ops.sizes import BatchSize
from veles_lite.ops.views import with_shape
from veles_lite.units.batches.tensor import Live

# A graph that is traced alike for both doesn't compute with the size of its batch.
_PROBES = 3, 7


class Batching(Enum):
    FREE = auto()
    """Each sample's result is its own, in a batch of any size."""
    DECLARED = auto()
    """That holds for the size that the file declares, or else for a batch of one."""
    MIXED = auto()
    """Samples affect each other, or the first axis is no batch."""


def declared_batch(file: File) -> int | None:
    return next((port.shape[0] for port in file.inputs.values() if port.shape and port.shape[0]), None)


def batching_of(file: File, samples: Mapping[str, Shape], result: str) -> Batching:
    """Found by tracing with a marked batch axis, which shows every operation that works along it."""
    first, second = (_probe(file, samples, result, size) for size in _PROBES)
    if isinstance(first, list) and first == second:
        return Batching.FREE
    if (declared := declared_batch(file)) is None:
        return Batching.MIXED if first is Batching.MIXED else Batching.DECLARED
    alone = declared == 1 or isinstance(_probe(file, samples, result, declared), list)
    return Batching.DECLARED if alone else Batching.MIXED


def on_a_batch(
    file: File, inputs: Mapping[str, Value], weights: Mapping[str, Value], result: str
) -> tuple[Value, int | None]:
    """The result, and how many samples the graph takes at once, unless that is any number."""
    if absent := [name for name in file.inputs if name not in inputs] or inputs.keys() - file.inputs.keys():
        raise BadFormatError(f"it takes a dict of {', '.join(map(repr, file.inputs))}. Look at {[*absent]}.")
    batch = next(iter(inputs.values())).shape[0]
    given = {name: _fitted(name, file.inputs[name], x) for name, x in inputs.items()}
    batching = batching_of(file, {name: x.shape[1:] for name, x in given.items()}, result)
    if batching is Batching.MIXED:
        raise BadFormatError(
            "its graph mixes the samples of a batch, or has no batch on its first axis. Only run and predict work."
        )
    size = int(batch) if batching is Batching.FREE else declared_batch(file) or 1
    folded, weights, pieces = Folded(), as_in_the_file(file, weights), []
    for start in range(0, batch, size):
        rows = {name: _filled(x[start : start + size], size) for name, x in given.items()}
        y = numbers_of(GraphWalk(file, rows, weights, folded, differentiated=True).outputs([result])[0])
        pieces.append(with_its_batch(as_traced(y), size)[: batch - start])
    y = ops.concatenate(pieces)
    y = with_shape(y, (batch, *(y.shape[1:] or [1])))
    # Inside, nothing knows of the padding, so its gradient must be zero.
    real = valid(y.shape, [0])
    return y if real is None or y.dtype != FLOAT else ops.where(real, y, 0), None if batching is Batching.FREE else size


def numbers_of(y: Tensor) -> Tensor:
    if isinstance(y, Labels | list):
        raise BadFormatError("its output is strings or a sequence, which only run and predict give.")
    return y.rows if isinstance(y, Maps) else y


def with_its_batch(y: Tensor, size: int) -> Tensor:
    """A graph may squeeze a batch of one away."""
    if y.shape[:1] != (size,) and size > 1:
        raise BadFormatError(
            f"it gives {shape_text(y.shape)} for {size} samples, so its output has no batch axis first."
        )
    return y if y.shape[:1] == (size,) else y[None]


def _fitted(name: str, port: Port, x: Value) -> Value:
    """With a plain batch axis. Its padding repeats the first sample, so that it stays finite."""
    if time_axes(x.shape):
        raise BadFormatError("it can't take sequences of unequal length. Pad them, and give the graph its mask.")
    rows = with_shape(x, (*map(int, x.shape),))
    if (real := valid(x.shape, [0])) is not None:
        rows = ops.where(with_shape(real, (*map(int, real.shape),)), rows, rows[:1])
    if port.shape is not None:
        rows = reshaped(rows, rows.shape[:1]) if len(port.shape) == 1 and rows.shape[1:] == (1,) else rows
        pairs = zip(port.shape[1:], rows.shape[1:], strict=False)
        if len(port.shape) != rows.ndim or any(size not in (None, own) for size, own in pairs):
            raise BadFormatError(f"its input {name!r} is {port}, not {shape_text(rows.shape)}.")
    return rows.astype(port.dtype)


def _filled(rows: Value, size: int) -> Value:
    lacking = size - rows.shape[0]
    return ops.concatenate([rows, ops.repeat(rows[:1], lacking, 0)]) if lacking else rows


def _probe(file: File, samples: Mapping[str, Shape], result: str, size: int) -> list[object] | Batching | None:
    """The constants of the trace if it keeps the samples apart, MIXED if it doesn't, and None if that can't be told."""
    batch = BatchSize(size, live := Live(size))
    with Trace().at(Scope(on_host=True)):
        inputs = {
            name: emit(Load(Array()), (), (batch, *samples[name]), value_type(port.dtype or FLOAT))
            for name, port in file.inputs.items()
        }
        weights = {name: emit(Load(Array()), (), shape) for name, shape in file.held.items()}
        try:
            (y,) = GraphWalk(file, inputs, weights, Folded()).outputs([result])
        except VelesError:
            return None
    y = y.places if isinstance(y, Labels) else y.rows if isinstance(y, Maps) else y
    if not isinstance(y, Value):
        return None
    nodes = ancestors([y.node])
    if any(isinstance(node.op, Load) and node.op.array is live for node in nodes):
        return Batching.MIXED
    for node in nodes:
        marks = [sum(isinstance(own, BatchSize) for own in x.shape) for x in (node.outputs[0], *node.inputs)]
        if max(marks) > min(1, marks[0]):
            return Batching.MIXED
    if not (y.ndim and isinstance(y.shape[0], BatchSize) and y.shape[0] == size):
        return Batching.MIXED
    leaves = (node.op for node in nodes if isinstance(node.op, Scalar | Constant | Iota))
    return [y.shape[1:], *(hash(op.values.tobytes()) if isinstance(op, Constant) else repr(op) for op in leaves)]
