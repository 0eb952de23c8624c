"""Going through an ONNX graph. What doesn't depend on the input's values is worked out now, and the rest is traced."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, ValueInfoProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from veles_lite.array import Shape, Values
from veles_lite.errors import BadFormatError, VelesError, shape_text, spelt
from veles_lite.flow.graph import give_names
from veles_lite.onnx.reading import arithmetic, dense, operations, recurrent, resampling, windows  # noqa: F401 (they register)
from veles_lite.onnx.reading.builder import LAYERS, OPERATIONS, Builder, Flow, Indices, Node, Reading, Value
from veles_lite.onnx.reading.tracing import Operator, traced
from veles_lite.onnx.reading.views import MixingError, View
from veles_lite.onnx.refusals import RefusalError
from veles_lite.ops.graph import FLOAT, DType
from veles_lite.ops.leaves import value_type
from veles_lite.units.layers.reshaping import Identity
from veles_lite.units.networks.description import describe_network
from veles_lite.units.networks.network import Network

# Views keep track of which axis the batch is. A second size shows whether the graph computes with the size itself.
_SOME_BATCH, _ANOTHER_BATCH = 3, 37
_OF_THE_SHAPE = ("Shape", "Size")
_SHAPE_SETTING = "shape=(...)", "--shape"


@dataclass(frozen=True)
class Imported:
    network: Network
    sample: Shape
    whole: bool
    """Whether the input is of integers."""
    batch_axes: tuple[int, int] | None
    """Of the input and of the output. None if the graph takes one sample without such an axis."""
    result: Shape
    """Of one sample."""


class UnsupportedError(BadFormatError):
    def __init__(self, reasons: Sequence[str], hint: str = "") -> None:
        self.reasons = list(dict.fromkeys(reasons))
        super().__init__(f"it uses what veles-lite doesn't have: {'; '.join(self.reasons)}.{hint}")


def read_graph(model: ModelProto, sample: Sequence[int] | None = None) -> Imported:
    """The first output as a function of the one input. `sample` gives the sizes of an input that leaves them free."""
    graph, constants = model.graph, {tensor.name for tensor in model.graph.initializer}
    inputs = [given for given in graph.input if given.name not in constants]
    nodes = _needed(graph)
    reasons = list(_foreseen(nodes, [given.name for given in inputs]))
    if len(inputs) != 1:
        raise UnsupportedError([f"{len(inputs)} inputs", *reasons])
    kind, dtype = inputs[0].type.tensor_type, _type_of(inputs[0])
    # An input that declares no shape is taken for a batch of samples.
    sizes = [axis.dim_value for axis in kind.shape.dim] if kind.HasField("shape") else [0] * (1 + len(sample or [0]))
    first: list[RefusalError] = []
    for axis, own in _ways_to_batch(sizes, sample):
        free = axis is not None and sizes[axis] < 1
        batch = _SOME_BATCH if free or axis is None else sizes[axis]
        imported, refusals = _attempt(model, nodes, inputs[0].name, own, dtype, axis, batch)
        if imported and free and any(node.op_type in (*_OF_THE_SHAPE, "Slice") for node in nodes):
            other = _attempt(model, nodes, inputs[0].name, own, dtype, axis, _ANOTHER_BATCH)[0]
            if not (other and _same(imported.network, other.network)):
                imported, refusals = None, [MixingError("results that go")]
        if imported and not reasons:
            return imported
        mixed = any(isinstance(refusal, MixingError) for refusal in refusals)
        first = refusals if not (mixed and first) else first
        if not mixed:
            break
    hint = f" If its free axis is no batch, give a sample's sizes: {spelt(*_SHAPE_SETTING)}."
    raise UnsupportedError([*reasons, *map(str, first)], hint * (mixed and sample is None and min(sizes) < 1))


def _type_of(given: ValueInfoProto) -> DType:
    if not given.type.tensor_type.elem_type:
        raise UnsupportedError(["an input that is no tensor"])
    dtype = helper.tensor_dtype_to_np_dtype(given.type.tensor_type.elem_type)
    return value_type(dtype) if dtype.kind in "iu" else FLOAT


def _ways_to_batch(sizes: list[int], given: Sequence[int] | None) -> list[tuple[int | None, Shape]]:
    """Nothing in a file says which axis is the batch. These may be, the likeliest first, each with a sample's shape."""
    free = [axis for axis, size in enumerate(sizes) if size < 1]
    leading = sorted(range(min(2, len(sizes))), key=lambda axis: bool(free) and sizes[axis] > 1)
    axes: list[int | None] = [*leading, free[0] if free else None]
    ways = {axis: tuple(size for place, size in enumerate(sizes) if place != axis) for axis in axes}
    shown = "×".join(str(size) if size > 0 else "?" for size in ways[axes[0]])
    if given is None:
        if "?" in shown:
            raise BadFormatError(f"its samples are {shown}. Give their sizes: {spelt(*_SHAPE_SETTING)}.")
        return [(axis, own) for axis, own in ways.items() if min(own, default=1) > 0]
    fits = (
        axis
        for axis, own in ways.items()
        if len(own) == len(given) and all(size < 1 or size == wanted for size, wanted in zip(own, given, strict=True))
    )
    if not (fitting := [(axis, tuple(given)) for axis in fits]):
        raise BadFormatError(f"its samples are {shown}, not {shape_text(given)}. A shape leaves out the batch.")
    return fitting


def _attempt(
    model: ModelProto, nodes: list[NodeProto], name: str, sample: Shape, dtype: DType, axis: int | None, batch: int
) -> tuple[Imported | None, list[RefusalError]]:
    builder, graph = Builder(sample or (1,)), model.graph
    values: dict[str, Value] = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    shape = sample if axis is None else (*sample[:axis], batch, *sample[axis:])
    values[name] = Flow(None, View.plain(shape, axis), dtype)
    refusals = list(_interpret(builder, nodes, values, model))
    if refusals or graph.output[0].name not in values:
        return None, refusals
    try:
        return _finished(builder, values[graph.output[0].name], sample, dtype != FLOAT, axis), []
    except RefusalError as refusal:
        return None, [refusal]


def _same(first: Network, second: Network) -> bool:
    (ours, our_state), (theirs, their_state) = describe_network(first), describe_network(second)
    if ours != theirs:
        return False
    pairs = [(array.read(), their_state[key].read()) for key, array in our_state.items()]
    pairs += zip(_constants(first), _constants(second), strict=True)
    return all(np.array_equal(*pair, equal_nan=True) for pair in pairs)


def _constants(network: Network) -> list[Values]:
    operators = (layer for layer in network.layers if isinstance(layer, Operator))
    return [operand for layer in operators for operand in layer.operands if not isinstance(operand, tuple)]


def _needed(graph: GraphProto) -> list[NodeProto]:
    names, nodes = {graph.output[0].name}, []
    for node in reversed(graph.node):
        if names.intersection(node.output):
            nodes.append(node)
            names.update(filter(None, node.input))
    return nodes[::-1]


def _foreseen(nodes: list[NodeProto], inputs: list[str]) -> Iterator[str]:
    """The operators and attributes that are missing, which shows without any shape."""
    changing = set(inputs)
    for node in nodes:
        nested = any(attribute.type == AttributeProto.GRAPH for attribute in node.attribute)
        fickle = nested or node.op_type.startswith(("Random", "Bernoulli", "Multinomial"))
        if fickle or (node.op_type not in _OF_THE_SHAPE and changing.intersection(node.input)):
            changing.update(node.output)
            yield from _missing(node)


def _missing(node: NodeProto) -> list[str]:
    unknown = [[*_unknown_attributes(node, reading)] for reading in _readings(node)]
    return min(unknown, key=len, default=[f"{node.domain}.{node.op_type}" if node.domain else node.op_type])


def _readings(node: NodeProto) -> list[Reading]:
    tables = (LAYERS, OPERATIONS) if node.domain in ("", "ai.onnx") else ()
    return [table[node.op_type] for table in tables if node.op_type in table]


def _unknown_attributes(node: NodeProto, reading: Reading) -> Iterator[str]:
    known = reading.attributes
    for name, value in _attributes(node).items():
        if value not in (known[name] or [value] if name in known else []):
            yield f"{node.op_type} with {name}={value}"


def _interpret(
    builder: Builder, nodes: list[NodeProto], values: dict[str, Value], model: ModelProto
) -> Iterator[RefusalError]:
    """A node whose inputs are lacking is passed over, so that one refusal causes no others."""
    opsets = {opset.domain.removeprefix("ai.onnx"): opset.version for opset in model.opset_import}
    used = {model.graph.output[0].name, *(name for node in nodes for name in node.input)}
    for node in nodes:
        if not all(name in values for name in node.input if name):
            continue
        inputs = [values[name] if name else None for name in node.input]
        results: Any
        try:
            if node.op_type in _OF_THE_SHAPE or not any(isinstance(value, Flow | Indices) for value in inputs):
                results = _computed(node, inputs, opsets)
            elif any(_missing(node)):
                continue
            else:
                results = _read(builder, node, inputs, opsets[""])
        except RefusalError as refusal:
            results = (refusal,) * len(node.output)
        except VelesError as error:
            results = (RefusalError(f"where {error.args[0].rstrip('.')}"),) * len(node.output)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            results = (RefusalError(f"whose inputs don't fit it ({error})"),) * len(node.output)
        for name, result in zip(node.output, results if isinstance(results, tuple) else [results], strict=False):
            if not isinstance(result, RefusalError):
                values[name] = result
            elif name in used and name:
                result.args = (f"{node.op_type} {result.args[0].removeprefix(f'{node.op_type} ')}",)
                yield result


def _read(builder: Builder, node: NodeProto, inputs: list[Value], opset: int) -> object:
    parsed = Node(node.op_type, inputs, _attributes(node), opset, len(node.output))
    *first, last = (reading for reading in _readings(node) if not any(_unknown_attributes(node, reading)))
    for reading in first:
        with suppress(RefusalError):
            return reading.read(builder, parsed)
    return last.read(builder, parsed)


def _computed(node: NodeProto, inputs: list[Value], opsets: dict[str, int]) -> tuple[Any, ...]:
    feeds = {
        name: np.broadcast_to(np.float32(0), value.shape) if isinstance(value, Flow | Indices) else value
        for name, value in zip(node.input, inputs, strict=True)
        if name and value is not None
    }
    # Given a bare node, the evaluator would take the operator's newest version.
    fed, made = ([helper.make_empty_tensor_value_info(name) for name in names] for names in (feeds, node.output))
    graph = helper.make_graph([node], "constants", fed, made)
    try:
        return tuple(map(np.asarray, ReferenceEvaluator(graph, opsets=opsets).run(None, feeds)))
    except Exception as error:  # it raises every kind
        raise RefusalError(f"on constants ({type(error).__name__})") from None


def _attributes(node: NodeProto) -> dict[str, Any]:
    def decoded(value: Any) -> Any:
        if isinstance(value, list):
            return [decoded(item) for item in value]
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    return {attribute.name: decoded(helper.get_attribute_value(attribute)) for attribute in node.attribute}


def _finished(builder: Builder, output: Value, sample: Shape, whole: bool, input_axis: int | None) -> Imported:
    if not isinstance(output, Flow):
        raise RefusalError("a pool's indices as the output" if isinstance(output, Indices) else "a constant output")
    if output.uncut:
        output = traced(builder, lambda x: x, [output])
    axis, sizes = output.view.batch_axis, output.view.sizes
    if axis is not None and sizes.pop(axis) > 1:
        raise MixingError("an output whose rows go")
    last = builder.lay(output, range(len(output.shape)), tuple(sizes) or (1,)) or builder.add(Identity(), None)
    network = builder.network.leading_to(last)
    give_names(network.layers)
    batch_axes = None if input_axis is None or axis is None else (input_axis, axis)
    return Imported(network, sample, whole, batch_axes, tuple(sizes))
