"""A graph on batches of samples, which may be of another size than the file declares."""

import math
from collections.abc import Callable, Mapping
from enum import Enum, auto
from functools import partial
from typing import NamedTuple

from veles_lite import limits, ops
from veles_lite.array import Array, Shape
from veles_lite.errors import BadFormatError, VelesError, shape_text
from veles_lite.kernels.free_sizes import NotFreeError
from veles_lite.limits import LimitError
from veles_lite.onnx.file import File, Port
from veles_lite.onnx.refusals import UnsupportedError
from veles_lite.onnx.running.calls import Learning
from veles_lite.onnx.running.decisions import HostStep, require_steady
from veles_lite.onnx.running.tensors import Labels, Maps, Tensor, as_traced, reshaped
from veles_lite.onnx.running.walk import Folded, GraphWalk
from veles_lite.onnx.running.weights import as_in_the_file
from veles_lite.ops.dtypes import value_type
from veles_lite.ops.elementwise import Elementwise
from veles_lite.ops.gathering import Lookup
from veles_lite.ops.graph import FLOAT, Value, emit
from veles_lite.ops.leaves import Load
from veles_lite.ops.pooling import Owners, Pick
from veles_lite.ops.sizes import time_axes
from veles_lite.transforms.batch_size import FIRST_SIZE
from veles_lite.transforms.free_batch import Ends
from veles_lite.transforms.independence import rows_are_independent, where_samples_meet
from veles_lite.units.networks.recordings import Tracing

# Whether these keep samples apart can depend on the values of indices, which a graph doesn't show.
_INDEXING = Lookup | Owners | Pick | Elementwise


class Batching(Enum):
    FREE = auto()
    """Each sample's result is its own, in a batch of any size."""
    DECLARED = auto()
    """That holds for the size that the file declares, or else for a batch of one."""
    WHOLE = auto()
    """It takes a batch of any size, but doesn't show that the samples stay apart, so a batch is never split."""
    MIXED = auto()
    """Samples affect each other, or the first axis is no batch."""


def declared_batch(file: File) -> int | None:
    return next((port.shape[0] for port in file.inputs.values() if port.shape and port.shape[0]), None)


def batching_of(file: File, samples: Mapping[str, Shape], result: str) -> Batching:
    steps: list[HostStep] = []
    trace_at = partial(traced_batch, file, samples, result, Folded(), steps)
    # A graph may squeeze a batch of one away, which `with_its_batch` undoes.
    if rows_are_independent(trace_at, also_alone=False) and _is_steady(steps):
        return Batching.FREE
    declared = declared_batch(file)
    if declared == 1:
        return Batching.DECLARED
    try:
        meeting = where_samples_meet(*trace_at(declared or FIRST_SIZE))
    except VelesError:
        return Batching.MIXED if declared else Batching.DECLARED
    if declared:
        return Batching.MIXED if meeting else Batching.DECLARED
    return Batching.WHOLE if meeting is None or isinstance(meeting.op, _INDEXING) else Batching.MIXED


class Applied(NamedTuple):
    y: Value
    at_once: int | None
    """How many samples the graph takes at once, unless that is any number."""
    probes: list[Value]
    """For each such piece of the batch, the tensor that was asked for."""


def on_a_batch(
    file: File,
    inputs: Mapping[str, Value],
    weights: Mapping[str, Value],
    result: str,
    learning: Learning | None = None,
    probed: str | None = None,
) -> Applied:
    """The result is computed from the `probed` tensor, so that a gradient can be taken there."""
    if absent := [name for name in file.inputs if name not in inputs] or inputs.keys() - file.inputs.keys():
        raise BadFormatError(f"it takes a dict of {', '.join(map(repr, file.inputs))}. Look at {[*absent]}.")
    batch = next(iter(inputs.values())).shape[0]
    given = {name: _fitted(name, file.inputs[name], x) for name, x in inputs.items()}
    batching = batching_of(file, {name: x.shape[1:] for name, x in given.items()}, result)
    if batching is Batching.MIXED:
        raise BadFormatError(
            "its graph mixes the samples of a batch, or has no batch on its first axis. Only run and predict work."
        )
    at_once = (declared_batch(file) or 1) if batching is Batching.DECLARED else None
    size = at_once or batch
    if learning and size != batch:  # the statistics of a piece aren't the batch's
        learning.norms = ()
    folded, weights, pieces, probes = Folded(), as_in_the_file(file, weights), [], list[Value]()
    for start in range(0, batch, size):
        rows = {name: _filled(x[start : start + size], size) for name, x in given.items()}
        walk = GraphWalk(file, rows, weights, folded, differentiated=True, learning=learning)
        walk.probes = {} if probed is None else {probed: rows.get(probed)}
        y = numbers_of(walk.outputs([result])[0])
        pieces.append(with_its_batch(as_traced(y), size)[: batch - start])
        probes += [probe for probe in walk.probes.values() if probe is not None]
    y = ops.concatenate(pieces)
    return Applied(y[:, None] if y.ndim == 1 else y, at_once, probes)


def traced_image(file: File, weights: Mapping[str, Array], result: str, folded: Folded, sample: Shape) -> Ends:
    """The graph of one input, for a batch of one such sample. Nothing is compiled."""
    ((name, port),) = file.inputs.items()
    specs = {name: [[*sample], value_type(port.dtype or FLOAT).name, False]}
    with limits.bounded(file.elements + math.prod(sample)), Tracing([specs], 1)(training=False) as (inputs,):
        loaded = as_in_the_file(file, {key: emit(Load(own), (), own.shape, FLOAT) for key, own in weights.items()})
        (y,) = GraphWalk(file, inputs, loaded, folded).outputs([result])
        if not isinstance(y, Value):
            raise BadFormatError("its output is no traced tensor.")
    return [*inputs.values()], [y]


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


def _is_steady(steps: list[HostStep]) -> bool:
    try:
        require_steady(steps, (FIRST_SIZE,), (FIRST_SIZE,))
    except NotFreeError:
        return False
    return True


def _fitted(name: str, port: Port, x: Value) -> Value:
    if time_axes(x.shape):
        raise BadFormatError("it can't take sequences of unequal length. Pad them, and give the graph its mask.")
    if port.shape is not None:
        x = reshaped(x, x.shape[:1]) if len(port.shape) == 1 and x.shape[1:] == (1,) else x
        pairs = zip(port.shape[1:], x.shape[1:], strict=False)
        if len(port.shape) != x.ndim or any(size not in (None, own) for size, own in pairs):
            raise BadFormatError(f"its input {name!r} is {port}, not {shape_text(x.shape)}.")
    return x.astype(port.dtype)


def _filled(rows: Value, size: int) -> Value:
    lacking = size - rows.shape[0]
    return ops.concatenate([rows, ops.repeat(rows[:1], lacking, 0)]) if lacking else rows


def traced_batch(
    file: File,
    samples: Mapping[str, Shape],
    result: str,
    folded: Folded,
    steps: list[HostStep],
    size: int,
    walk_of: Callable[..., GraphWalk] = GraphWalk,
) -> Ends:
    """Nothing is compiled. `steps` gets those of the first trace."""
    specs = {
        name: [[*samples[name]], value_type(port.dtype or FLOAT).name, False] for name, port in file.inputs.items()
    }
    with Tracing([specs], size)(training=False) as (inputs,):
        weights = {name: emit(Load(Array()), (), shape, FLOAT) for name, shape in file.held.items()}
        try:
            walk = walk_of(file, inputs, weights, folded)
            walk.host_steps = None if steps else steps
            (y,) = walk.outputs([result])
        except UnsupportedError as error:
            if size <= FIRST_SIZE:
                raise
            # The graph has been traced for fewer samples, so all that it lacks is room.
            raise LimitError(str(error)) from None
    y = y.places if isinstance(y, Labels) else y.rows if isinstance(y, Maps) else y
    if not isinstance(y, Value):
        raise BadFormatError("its output is a constant or a sequence.")
    return [*inputs.values()], [y]
