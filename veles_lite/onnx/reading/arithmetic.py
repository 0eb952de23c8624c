"""Operators that go value by value, and those that join branches."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike
from onnx import TensorProto

from veles_lite.array import Values
from veles_lite.onnx.reading.builder import Builder, Flow, Indices, Node, Value, reads
from veles_lite.onnx.reading.resampling import picked
from veles_lite.onnx.reading.views import MixingError, View, require_one_batch
from veles_lite.onnx.refusals import RefusalError
from veles_lite.ops.graph import FLOAT, INT
from veles_lite.units.layers import activations
from veles_lite.units.layers.fully_connected import FullyConnected
from veles_lite.units.layers.joins import ConcatJoin, MergeJoin
from veles_lite.units.layers.layer import Layer
from veles_lite.units.layers.normalization import Affine
from veles_lite.units.layers.randomness import Dropout

_PLAIN: dict[str, Callable[[], Layer]] = {
    "Relu": activations.Relu,
    "Sigmoid": activations.Sigmoid,
    "Tanh": activations.Tanh,
    "Softplus": activations.Softplus,
    "Sin": activations.Sinusoid,
    "Erf": activations.Erf,
}


def affine(builder: Builder, flow: Flow, factors: ArrayLike = 1, offsets: ArrayLike = 0) -> Flow:
    flow = _broadcast(builder, flow, np.broadcast_shapes(flow.shape, np.shape(factors), np.shape(offsets)))
    stored = builder.stored(flow.source)
    constants = np.zeros((2, math.prod(stored)))
    constants[:, flow.view.places()] = [_in_one_sample(flow.view, values) for values in (factors, offsets)]
    constants = constants.reshape(2, *stored)
    while constants.ndim > 2 and (constants == constants[:, :1]).all():
        constants = constants[:, 0]
    source = flow.source
    # MatMul and Add are how exporters write a dense layer on sequences.
    if isinstance(source, FullyConnected) and source.bias is None and constants.ndim == 2 and (constants[0] == 1).all():
        inputs, dense = builder.network.sources[source], FullyConnected(source.outputs)
        return Flow(builder.add(dense, *inputs, weights=source.weights, bias=constants[1]), flow.view)
    return Flow(builder.add(Affine(), source, factors=constants[0], offsets=constants[1]), flow.view)


@reads(" ".join(_PLAIN))
def _activation(builder: Builder, node: Node) -> Flow:
    return builder.apply(_PLAIN[node.kind](), node.flow())


@reads("Gelu", approximate=["none", "tanh"])
def _gelu(builder: Builder, node: Node) -> Flow:
    x = node.flow()
    if node.attributes.get("approximate", "none") == "none":
        return builder.apply(activations.Gelu(), x)
    gain = 2 * math.sqrt(2 / math.pi)  # (1 + tanh(z)) / 2 is the sigmoid of 2z
    inner = _merge(builder, [x, affine(builder, _merge(builder, [x, x], "product"), gain * 0.044715, gain)], "product")
    return _merge(builder, [x, builder.apply(activations.Sigmoid(), inner)], "product")


@reads("LeakyRelu Elu", "alpha")
def _with_a_slope(builder: Builder, node: Node) -> Flow:
    kind, default = (activations.Elu, 1.0) if node.kind == "Elu" else (activations.LeakyRelu, 0.01)
    return builder.apply(kind(node.attributes.get("alpha", default)), node.flow())


@reads("Selu", "alpha gamma")
def _selu(builder: Builder, node: Node) -> Flow:
    bent = builder.apply(activations.Elu(node.attributes.get("alpha", 1.6732632)), node.flow())
    return affine(builder, bent, node.attributes.get("gamma", 1.050701))


@reads("PRelu")
def _prelu(builder: Builder, node: Node) -> Flow:
    x = node.flow()
    if node.opset < 7:
        raise RefusalError("whose slopes go along the channels")
    below = affine(builder, builder.apply(activations.Clip(high=0), x), node.given(1, "a slope"))
    return _merge(builder, [builder.apply(activations.Relu(), x), below], "sum")


@reads("Clip", "min max")
def _clip(builder: Builder, node: Node) -> Flow:
    low, high = (np.asarray(bound).item() for bound in (node.given(1, "min", -np.inf), node.given(2, "max", np.inf)))
    return builder.apply(activations.Clip(min(low, high), high), node.flow())


@reads("HardSigmoid HardSwish", "alpha beta")
def _hard(builder: Builder, node: Node) -> Flow:
    x, slope = node.flow(), node.attributes.get("alpha", 0.2 if node.kind == "HardSigmoid" else 1 / 6)
    gate = builder.apply(activations.Clip(0, 1), affine(builder, x, slope, node.attributes.get("beta", 0.5)))
    return gate if node.kind == "HardSigmoid" else _merge(builder, [x, gate], "product")


@reads("Identity")
def _identity(builder: Builder, node: Node) -> Value:
    return node.inputs[0]


@reads("Cast", "saturate round_mode", to=[TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.INT32, TensorProto.INT64])
def _cast(builder: Builder, node: Node) -> Flow:
    flow, integer = node.flow(integer=True), node.attributes["to"] in (TensorProto.INT32, TensorProto.INT64)
    if flow.uncut and not integer:
        raise RefusalError("to integers and back")
    if flow.source and flow.source.output.dtype.kind != "f":
        raise RefusalError("on integers")
    return replace(flow, dtype=INT if integer else FLOAT, uncut=flow.uncut or (integer and flow.dtype == FLOAT))


@reads("Dropout", "seed ratio is_test")
def _dropout(builder: Builder, node: Node) -> tuple[Flow, RefusalError]:
    share = float(node.given(1, "ratio", 0.5))
    if node.given(2, "training_mode", False) and share:
        raise RefusalError("in training mode")
    return builder.apply(Dropout(share), node.flow()), RefusalError("with its mask as an output")


@reads("Neg")
def _negative(builder: Builder, node: Node) -> Flow:
    return affine(builder, node.flow(), -1)


@reads("Add Sub Mul Div Sum")
def _arithmetic(builder: Builder, node: Node) -> Value:
    first = node.inputs[0]
    if isinstance(first, Indices) and node.kind in ("Add", "Sub"):
        return replace(first, shift=first.shift + (1 if node.kind == "Add" else -1) * node.given(1, "a shift"))
    terms = [value if isinstance(value, np.ndarray) else node.flow(place) for place, value in enumerate(node.inputs)]
    if node.kind == "Sub":
        terms[1] = affine(builder, terms[1], -1) if isinstance(terms[1], Flow) else -terms[1]
    elif node.kind == "Div":
        with np.errstate(divide="ignore"):
            terms[1] = 1 / node.given(1, "a divisor").astype(float)
    mode = "product" if node.kind in ("Mul", "Div") else "sum"
    merged = _merge(builder, [term for term in terms if isinstance(term, Flow)], mode)
    for constant in (term for term in terms if not isinstance(term, Flow)):
        merged = affine(builder, merged, constant) if mode == "product" else affine(builder, merged, offsets=constant)
    return merged


@reads("Expand")
def _expand(builder: Builder, node: Node) -> Flow:
    flow = node.flow(integer=True)
    return _broadcast(builder, flow, np.broadcast_shapes(flow.shape, node.given(1, "a shape").tolist()))


@reads("Concat", "axis")
def _concat(builder: Builder, node: Node) -> Flow:
    parts = [value if isinstance(value, np.ndarray) else node.flow(place) for place, value in enumerate(node.inputs)]
    like = next(part for part in parts if isinstance(part, Flow))
    (axis,) = like.view.within_samples(node.attributes["axis"])

    def as_flow(constant: Values) -> Flow:
        nothing = picked(builder, like, axis, np.full(constant.shape[axis], -1))
        return affine(builder, nothing, offsets=constant)

    flows = [part if isinstance(part, Flow) else as_flow(part) for part in parts if part.shape[axis]]
    require_one_batch([flow.view for flow in flows])
    source, order = builder.with_last(like, [axis])
    rows, sizes = builder.stored(source)[:-1], like.view.sizes
    sources = [builder.lay(flow, order, (*rows, flow.shape[axis])) for flow in flows]
    sizes[axis] = sum(flow.shape[axis] for flow in flows)
    return Flow(
        builder.add(ConcatJoin(len(flows)), *sources) if flows[1:] else source, like.view.laid_out(order, sizes)
    )


def _merge(builder: Builder, flows: Sequence[Flow], mode: str) -> Flow:
    if len(flows) == 1:
        return flows[0]
    shape = np.broadcast_shapes(*(flow.shape for flow in flows))
    like = next((flow for flow in flows if flow.shape == shape), None)
    flows = [_broadcast(builder, flow, shape, like) for flow in flows]
    like = like or flows[0]
    require_one_batch([flow.view for flow in flows])
    order, stored = like.view.memory_order, builder.stored(like.source)
    join = MergeJoin(len(flows), "sum" if mode == "sum" else "product")
    return Flow(builder.add(join, *(builder.lay(flow, order, stored) for flow in flows)), like.view.laid_out(order))


def _broadcast(builder: Builder, flow: Flow, shape: Sequence[int], like: Flow | None = None) -> Flow:
    flow = replace(flow, view=View(((),) * (len(shape) - len(flow.shape)) + flow.view.axes))
    builder.fits([size for axis, size in enumerate(shape) if axis != flow.view.batch_axis or size != flow.shape[axis]])
    # From the fastest axis on, so that each new one lands where `like` has it.
    order = like.view.memory_order if like else None
    for axis in reversed(order or range(len(shape))):
        if flow.shape[axis] != shape[axis]:
            flow = picked(builder, flow, axis, np.zeros(shape[axis], int), order)
    return flow


def _in_one_sample(view: View, constant: ArrayLike) -> Values:
    runs = [run for axis in view.axes for run in axis]
    values = np.broadcast_to(constant, view.shape).reshape([run.size for run in runs])
    first = values[tuple(slice(None if run.stride else 1) for run in runs)]
    if not np.array_equal(values, np.broadcast_to(first, values.shape), equal_nan=True):
        raise MixingError
    return first.ravel()
