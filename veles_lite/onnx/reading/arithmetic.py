"""Operators that go value by value, and those that join branches."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike
from onnx import TensorProto

from veles_lite.array import Values
from veles_lite.onnx.reading.builder import Builder, DataTensor, Indices, Node, Value, reads
from veles_lite.onnx.reading.resampling import picked
from veles_lite.onnx.reading.views import BatchAxisError, View, require_one_batch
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


def affine(builder: Builder, tensor: DataTensor, factors: ArrayLike = 1, offsets: ArrayLike = 0) -> DataTensor:
    tensor = _broadcast(builder, tensor, np.broadcast_shapes(tensor.shape, np.shape(factors), np.shape(offsets)))
    stored = builder.stored(tensor.source)
    constants = np.zeros((2, math.prod(stored)))
    constants[:, tensor.view.places()] = [_in_one_sample(tensor.view, values) for values in (factors, offsets)]
    constants = constants.reshape(2, *stored)
    while constants.ndim > 2 and (constants == constants[:, :1]).all():
        constants = constants[:, 0]
    source = tensor.source
    # MatMul and Add are how exporters write a dense layer on sequences.
    if isinstance(source, FullyConnected) and source.bias is None and constants.ndim == 2 and (constants[0] == 1).all():
        inputs, dense = builder.network.sources[source], FullyConnected(source.outputs)
        return DataTensor(builder.add(dense, *inputs, weights=source.weights, bias=constants[1]), tensor.view)
    return DataTensor(builder.add(Affine(), source, factors=constants[0], offsets=constants[1]), tensor.view)


@reads(" ".join(_PLAIN))
def _activation(builder: Builder, node: Node) -> DataTensor:
    return builder.apply(_PLAIN[node.kind](), node.tensor())


@reads("Gelu", approximate=["none", "tanh"])
def _gelu(builder: Builder, node: Node) -> DataTensor:
    x = node.tensor()
    if node.attributes.get("approximate", "none") == "none":
        return builder.apply(activations.Gelu(), x)
    gain = 2 * math.sqrt(2 / math.pi)  # (1 + tanh(z)) / 2 is the sigmoid of 2z
    inner = _merge(builder, [x, affine(builder, _merge(builder, [x, x], "product"), gain * 0.044715, gain)], "product")
    return _merge(builder, [x, builder.apply(activations.Sigmoid(), inner)], "product")


@reads("LeakyRelu Elu", "alpha")
def _with_a_slope(builder: Builder, node: Node) -> DataTensor:
    kind, default = (activations.Elu, 1.0) if node.kind == "Elu" else (activations.LeakyRelu, 0.01)
    return builder.apply(kind(node.attributes.get("alpha", default)), node.tensor())


@reads("Selu", "alpha gamma")
def _selu(builder: Builder, node: Node) -> DataTensor:
    bent = builder.apply(activations.Elu(node.attributes.get("alpha", 1.6732632)), node.tensor())
    return affine(builder, bent, node.attributes.get("gamma", 1.050701))


@reads("PRelu")
def _prelu(builder: Builder, node: Node) -> DataTensor:
    x = node.tensor()
    if node.opset < 7:
        raise RefusalError("whose slopes go along the channels")
    below = affine(builder, builder.apply(activations.Clip(high=0), x), node.given(1, "a slope"))
    return _merge(builder, [builder.apply(activations.Relu(), x), below], "sum")


@reads("Clip", "min max")
def _clip(builder: Builder, node: Node) -> DataTensor:
    low, high = (np.asarray(bound).item() for bound in (node.given(1, "min", -np.inf), node.given(2, "max", np.inf)))
    return builder.apply(activations.Clip(min(low, high), high), node.tensor())


@reads("HardSigmoid HardSwish", "alpha beta")
def _hard(builder: Builder, node: Node) -> DataTensor:
    x, slope = node.tensor(), node.attributes.get("alpha", 0.2 if node.kind == "HardSigmoid" else 1 / 6)
    gate = builder.apply(activations.Clip(0, 1), affine(builder, x, slope, node.attributes.get("beta", 0.5)))
    return gate if node.kind == "HardSigmoid" else _merge(builder, [x, gate], "product")


@reads("Identity")
def _identity(builder: Builder, node: Node) -> Value:
    return node.inputs[0]


@reads("Cast", "saturate round_mode", to=[TensorProto.FLOAT, TensorProto.INT32, TensorProto.INT64])
def _cast(builder: Builder, node: Node) -> DataTensor:
    tensor, integer = node.tensor(integer=True), node.attributes["to"] in (TensorProto.INT32, TensorProto.INT64)
    if tensor.needs_truncation and not integer:
        raise RefusalError("to integers and back")
    if tensor.source and tensor.source.output.dtype.kind != "f":
        raise RefusalError("on integers")
    return replace(
        tensor,
        dtype=INT if integer else FLOAT,
        needs_truncation=tensor.needs_truncation or (integer and tensor.dtype == FLOAT),
    )


@reads("Dropout", "seed ratio is_test")
def _dropout(builder: Builder, node: Node) -> tuple[DataTensor, RefusalError]:
    share = float(node.given(1, "ratio", 0.5))
    if node.given(2, "training_mode", False) and share:
        raise RefusalError("in training mode")
    return builder.apply(Dropout(share), node.tensor()), RefusalError("with its mask as an output")


@reads("Neg")
def _negative(builder: Builder, node: Node) -> DataTensor:
    return affine(builder, node.tensor(), -1)


@reads("Add Sub Mul Div Sum")
def _arithmetic(builder: Builder, node: Node) -> Value:
    first = node.inputs[0]
    if isinstance(first, Indices) and node.kind in ("Add", "Sub"):
        return replace(first, shift=first.shift + (1 if node.kind == "Add" else -1) * node.given(1, "a shift"))
    terms = [value if isinstance(value, np.ndarray) else node.tensor(place) for place, value in enumerate(node.inputs)]
    if node.kind == "Sub":
        terms[1] = affine(builder, terms[1], -1) if isinstance(terms[1], DataTensor) else -terms[1]
    elif node.kind == "Div":
        with np.errstate(divide="ignore"):
            terms[1] = 1 / node.given(1, "a divisor").astype(float)
    mode = "product" if node.kind in ("Mul", "Div") else "sum"
    merged = _merge(builder, [term for term in terms if isinstance(term, DataTensor)], mode)
    for constant in (term for term in terms if not isinstance(term, DataTensor)):
        merged = affine(builder, merged, constant) if mode == "product" else affine(builder, merged, offsets=constant)
    return merged


@reads("Expand")
def _expand(builder: Builder, node: Node) -> DataTensor:
    tensor = node.tensor(integer=True)
    return _broadcast(builder, tensor, np.broadcast_shapes(tensor.shape, node.given(1, "a shape").tolist()))


@reads("Concat", "axis")
def _concat(builder: Builder, node: Node) -> DataTensor:
    parts = [value if isinstance(value, np.ndarray) else node.tensor(place) for place, value in enumerate(node.inputs)]
    like = next(part for part in parts if isinstance(part, DataTensor))
    (axis,) = like.view.within_samples(node.attributes["axis"])

    def as_flow(constant: Values) -> DataTensor:
        nothing = picked(builder, like, axis, np.full(constant.shape[axis], -1))
        return affine(builder, nothing, offsets=constant)

    tensors = [part if isinstance(part, DataTensor) else as_flow(part) for part in parts if part.shape[axis]]
    require_one_batch([tensor.view for tensor in tensors])
    source, order = builder.with_last(like, [axis])
    rows, sizes = builder.stored(source)[:-1], like.view.sizes
    sources = [builder.materialize(tensor, order, (*rows, tensor.shape[axis])) for tensor in tensors]
    sizes[axis] = sum(tensor.shape[axis] for tensor in tensors)
    return DataTensor(
        builder.add(ConcatJoin(len(tensors)), *sources) if tensors[1:] else source, like.view.laid_out(order, sizes)
    )


def _merge(builder: Builder, tensors: Sequence[DataTensor], mode: str) -> DataTensor:
    if len(tensors) == 1:
        return tensors[0]
    shape = np.broadcast_shapes(*(tensor.shape for tensor in tensors))
    like = next((tensor for tensor in tensors if tensor.shape == shape), None)
    tensors = [_broadcast(builder, tensor, shape, like) for tensor in tensors]
    like = like or tensors[0]
    require_one_batch([tensor.view for tensor in tensors])
    order, stored = like.view.memory_order, builder.stored(like.source)
    join = MergeJoin(len(tensors), "sum" if mode == "sum" else "product")
    return DataTensor(
        builder.add(join, *(builder.materialize(tensor, order, stored) for tensor in tensors)),
        like.view.laid_out(order),
    )


def _broadcast(
    builder: Builder, tensor: DataTensor, shape: Sequence[int], like: DataTensor | None = None
) -> DataTensor:
    tensor = replace(tensor, view=View(((),) * (len(shape) - len(tensor.shape)) + tensor.view.axes))
    builder.fits(
        [size for axis, size in enumerate(shape) if axis != tensor.view.batch_axis or size != tensor.shape[axis]]
    )
    # From the fastest axis on, so that each new one lands where `like` has it.
    order = like.view.memory_order if like else None
    for axis in reversed(order or range(len(shape))):
        if tensor.shape[axis] != shape[axis]:
            tensor = picked(builder, tensor, axis, np.zeros(shape[axis], int), order)
    return tensor


def _in_one_sample(view: View, constant: ArrayLike) -> Values:
    dims = [dim for axis in view.axes for dim in axis]
    values = np.broadcast_to(constant, view.shape).reshape([dim.size for dim in dims])
    first = values[tuple(slice(None if dim.stride else 1) for dim in dims)]
    if not np.array_equal(values, np.broadcast_to(first, values.shape), equal_nan=True):
        raise BatchAxisError
    return first.ravel()
