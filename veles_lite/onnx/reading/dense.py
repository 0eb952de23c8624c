"""Matrix products, and what normalizes along an axis."""

from dataclasses import replace

import numpy as np

from veles_lite.array import Values
from veles_lite.onnx.reading.arithmetic import affine
from veles_lite.onnx.reading.builder import Builder, DataTensor, Node, reads
from veles_lite.onnx.refusals import RefusalError
from veles_lite.units.layers.activations import Softmax
from veles_lite.units.layers.fully_connected import FullyConnected
from veles_lite.units.layers.normalization import BatchNorm, LayerNorm


@reads("MatMul")
def _matmul(builder: Builder, node: Node) -> DataTensor:
    return _product(builder, node.tensor(), node.given(1, "a second matrix"))


@reads("Gemm", "alpha beta transA transB")
def _gemm(builder: Builder, node: Node) -> DataTensor:
    x, weights, bias = node.tensor(), node.given(1, "a second matrix"), node.given(2, "a bias")
    settings, axes = {"alpha": 1, "beta": 1} | node.attributes, [*range(len(x.shape))]
    if settings.get("transA"):
        x = replace(x, view=x.view.transposed(axes[:-2] + axes[-2:][::-1]))
    y = _product(builder, x, settings["alpha"] * (weights.T if settings.get("transB") else weights))
    return y if bias is None or not settings["beta"] else affine(builder, y, offsets=settings["beta"] * bias)


@reads("Softmax LogSoftmax", "axis")
def _softmax(builder: Builder, node: Node) -> DataTensor:
    x, axis = node.tensor(), node.attributes.get("axis", -1 if node.opset >= 13 else 1)
    axes = x.view.within_samples(*([axis] if node.opset >= 13 else range(len(x.shape))[axis:]))
    source, order = builder.with_last(x, axes)
    return DataTensor(builder.add(Softmax(log=node.kind == "LogSoftmax"), source), x.view.laid_out(order))


@reads("BatchNormalization", "epsilon momentum", training_mode=[0], spatial=[1])
def _batch_norm(builder: Builder, node: Node) -> DataTensor:
    x, settings = node.tensor(), node.attributes
    source, order = builder.with_last(x, x.view.within_samples(1))
    names = ("weights", "bias", "running_mean", "running_variance")
    layer = BatchNorm(round(1 - settings.get("momentum", 0.9), 6), max(1e-30, settings.get("epsilon", 1e-5)))
    builder.add(layer, source, **{name: node.given(place, name) for place, name in enumerate(names, start=1)})
    return DataTensor(layer, x.view.laid_out(order))


@reads("LayerNormalization", "axis epsilon stash_type")
def _layer_norm(builder: Builder, node: Node) -> tuple[DataTensor | RefusalError, ...]:
    x, statistics = node.tensor(), RefusalError("with its statistics as outputs")
    axes = x.view.within_samples(*range(len(x.shape))[node.attributes.get("axis", -1) :])
    source, order = builder.with_last(x, axes)
    layer = LayerNorm(epsilon=max(1e-30, node.attributes.get("epsilon", 1e-5)))
    weights, bias = (
        np.broadcast_to(v, x.shape[axes[0] :]).ravel() for v in (node.given(1, "a scale"), node.given(2, "a bias", 0))
    )
    return (
        DataTensor(builder.add(layer, source, weights=weights, bias=bias), x.view.laid_out(order)),
        statistics,
        statistics,
    )


@reads("InstanceNormalization", "epsilon")
def _instance_norm(builder: Builder, node: Node) -> DataTensor:
    x = node.tensor()
    source, order = builder.with_last(x, x.view.within_samples(*range(2, len(x.shape))))
    layer = LayerNorm(epsilon=max(1e-30, node.attributes.get("epsilon", 1e-5))).freeze()
    scale, bias = (node.given(place, "a scale").reshape(-1, *[1] * (len(x.shape) - 2)) for place in (1, 2))
    return affine(builder, DataTensor(builder.add(layer, source), x.view.laid_out(order)), scale, bias)


def _product(builder: Builder, x: DataTensor, weights: Values) -> DataTensor:
    if weights.ndim != 2:
        raise RefusalError("by anything but a matrix")
    axes, sizes = x.view.within_samples(-1), x.view.sizes
    if np.prod(sizes[:-1]) == 1:
        # The weights' rows follow the order in memory, so a flattened image needn't be transposed.
        order, weights = x.view.memory_order, weights[np.argsort(x.view.places())]
        stored = DataTensor(x.source, x.view.laid_out(order))
        source = builder.materialize(stored, order, lambda shape: len(shape) != 2, (sizes[-1],))
    else:
        source, order = builder.with_last(x, axes, ranks=(2,))
    layer = builder.add(FullyConnected(weights.shape[1], bias=False), source, weights=weights)
    return DataTensor(layer, x.view.laid_out(order, [*sizes[:-1], weights.shape[1]]))
