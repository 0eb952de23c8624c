"""Going through an ONNX graph. What doesn't depend on the input's values is worked out now, and the rest is layers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from veles_lite.array import Shape
from veles_lite.errors import BadFormatError, shape_text
from veles_lite.flow.graph import give_names
from veles_lite.onnx import file as files
from veles_lite.onnx.file import File
from veles_lite.onnx.reading import arithmetic, dense, recurrent, resampling, windows  # noqa: F401 (they register)
from veles_lite.onnx.reading.builder import READERS, Builder, DataTensor, Indices, Node, Value
from veles_lite.onnx.reading.sharing import Sharing
from veles_lite.onnx.reading.views import BatchAxisError, View
from veles_lite.onnx.refusals import RefusalError
from veles_lite.onnx.running.support import SHAPE_OPS
from veles_lite.onnx.running.walk import MISFITS, Folded, GraphWalk
from veles_lite.ops.dtypes import value_type
from veles_lite.ops.graph import FLOAT, DType
from veles_lite.units.layers.reshaping import Identity
from veles_lite.units.networks.description import describe_network
from veles_lite.units.networks.network import Network

# Views keep track of which axis the batch is. A second size shows whether the graph computes with the size itself.
_SOME_BATCH, _ANOTHER_BATCH = 3, 37


@dataclass(frozen=True)
class Imported:
    network: Network
    sample: Shape
    integer: bool
    """Whether the input is of integers."""
    batch_axes: tuple[int, int] | None
    """Of the input and of the output. None if the graph takes one sample without such an axis."""
    result: Shape
    """Of one sample."""


def read_layers(file: File, sample: Sequence[int] | None = None) -> Imported | None:
    """The first output as layers on the one input, if it is that. `sample` gives the sizes that are left free."""
    nodes = file.graph.needed(file.graph.outputs[:1])[0]
    if len(file.inputs) != 1 or not _are_layers(nodes, {*file.inputs}):
        return None
    (port,) = file.inputs.values()
    if port.dtype is None or port.dtype.kind not in "iuf":
        return None
    dtype = value_type(port.dtype)
    # An input that declares no shape is taken for a batch of samples.
    sizes = [0] * (1 + len(sample or [0])) if port.shape is None else [size or 0 for size in port.shape]
    for axis, own in _ways_to_batch(sizes, sample):
        free = axis is not None and sizes[axis] < 1
        try:
            imported = _attempt(file, nodes, own, dtype, axis, _SOME_BATCH if free or axis is None else sizes[axis])
            if free and _may_use_the_batch_size(nodes, {*file.inputs}):
                other = _attempt(file, nodes, own, dtype, axis, _ANOTHER_BATCH)
                return imported if _same(imported.network, other.network) else None
            return imported
        except BatchAxisError:
            continue
        except (RefusalError, *MISFITS):
            break  # tracing the graph either works, or says what is wrong with it
    return None


def _are_layers(nodes: list[files.Node], changing: set[str]) -> bool:
    for node in nodes:
        if node.kind not in SHAPE_OPS and changing.intersection(node.reads):
            changing.update(node.outputs)
            if node.kind not in READERS or node.body:
                return False
            known = READERS[node.kind].attributes
            if not all(name in known and value in (known[name] or [value]) for name, value in _stated(node).items()):
                return False
    return True


def _may_use_the_batch_size(nodes: list[files.Node], changing: set[str]) -> bool:
    for node in (node for node in nodes if changing.intersection(node.reads)):
        if node.kind in (*SHAPE_OPS, "Slice"):
            return True
        changing.update(node.outputs)
    return False


def _stated(node: files.Node) -> dict[str, Any]:
    return {attribute.name: node.attributes[attribute.name] for attribute in node.proto.attribute}


def _ways_to_batch(sizes: list[int], given: Sequence[int] | None) -> list[tuple[int | None, Shape]]:
    """Nothing in a file says which axis is the batch. These may be, the likeliest first, each with a sample's shape."""
    free = [axis for axis, size in enumerate(sizes) if size < 1]
    leading = sorted(range(min(2, len(sizes))), key=lambda axis: bool(free) and sizes[axis] > 1)
    axes: list[int | None] = [*leading, free[0] if free else None]
    ways = {axis: tuple(size for place, size in enumerate(sizes) if place != axis) for axis in axes}
    if given is None:
        complete = [(axis, own) for axis, own in ways.items() if min(own, default=1) > 0]
        return complete if min(ways[axes[0]], default=1) > 0 else []
    fits = (
        axis
        for axis, own in ways.items()
        if len(own) == len(given) and all(size < 1 or size == wanted for size, wanted in zip(own, given, strict=True))
    )
    if not (fitting := [(axis, tuple(given)) for axis in fits]):
        shown = "×".join(str(size) if size > 0 else "?" for size in ways[axes[0]])
        raise BadFormatError(f"its samples are {shown}, not {shape_text(given)}. A shape leaves out the batch.")
    return fitting


def _attempt(
    file: File, nodes: list[files.Node], sample: Shape, dtype: DType, axis: int | None, batch: int
) -> Imported:
    shape, (name,) = sample if axis is None else (*sample[:axis], batch, *sample[axis:]), file.inputs
    walk = GraphWalk(file, {name: np.broadcast_to(0, sample)}, {}, Folded())
    builder, sharing = Builder(sample or (1,), walk.room // 8), Sharing(file.graph.constants)
    values: dict[str, Any] = {**file.graph.constants, name: DataTensor(None, View.plain(shape, axis), dtype)}
    for node in nodes:
        given = {name: values[name] for name in node.reads}
        for refusal in (value for value in given.values() if isinstance(value, RefusalError)):
            raise refusal
        tensors = {name: value for name, value in given.items() if isinstance(value, DataTensor | Indices)}
        if node.kind in SHAPE_OPS or not tensors:
            substitutes = {name: np.broadcast_to(np.float32(0), value.shape) for name, value in tensors.items()}
            values |= zip(filter(None, node.outputs), walk.constants_of(node, given | substitutes), strict=True)
            sharing.pass_on(node)
            continue
        parsed = Node(node.kind, [*map(given.get, node.inputs)], _stated(node), node.opset, len(node.outputs))
        known = len(builder.network.sources)
        results = READERS[node.kind].read(builder, parsed)
        values |= zip(node.outputs, results if isinstance(results, tuple) else [results], strict=False)
        sharing.note(node, builder.network.layers[known:])
    imported = _finished(builder, values[file.graph.outputs[0]], sample, dtype != FLOAT, axis)
    sharing.tie(imported.network)
    return imported


def _same(first: Network, second: Network) -> bool:
    (ours, our_state), (theirs, their_state) = describe_network(first), describe_network(second)
    pairs = ((array.peek(), their_state[key].peek()) for key, array in our_state.items())
    return ours == theirs and all(np.array_equal(*pair, equal_nan=True) for pair in pairs)


def _finished(builder: Builder, output: Value, sample: Shape, integer: bool, input_axis: int | None) -> Imported:
    if not isinstance(output, DataTensor) or output.needs_truncation:
        raise RefusalError("an output that no layer gives")
    axis, sizes = output.view.batch_axis, output.view.sizes
    if axis is not None and sizes.pop(axis) > 1:
        raise BatchAxisError
    last = builder.materialize(output, range(len(output.shape)), tuple(sizes) or (1,)) or builder.add(Identity(), None)
    network = builder.network.leading_to(last)
    give_names(network.layers)
    batch_axes = None if input_axis is None or axis is None else (input_axis, axis)
    return Imported(network, sample, integer, batch_axes, tuple(sizes))
