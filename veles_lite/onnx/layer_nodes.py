"""For each built-in layer but the pools, the ONNX nodes that do what it does in evaluation. It is initialized."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import TensorProto

from veles_lite.array import Values
from veles_lite.onnx.drafting import Draft, Term
from veles_lite.onnx.gates import CELLS
from veles_lite.units.layers.activations import Clip, Elu, Erf, Gelu, LeakyRelu, Relu, Sigmoid, Sinusoid, Softplus, Tanh
from veles_lite.units.layers.affine import Affine
from veles_lite.units.layers.conv import Conv, Deconv
from veles_lite.units.layers.embedding import Embedding
from veles_lite.units.layers.fully_connected import FullyConnected
from veles_lite.units.layers.joins import ConcatJoin, MergeJoin
from veles_lite.units.layers.normalization.local_response import LocalResponseNorm
from veles_lite.units.layers.normalization.standardizing import BatchNorm, LayerNorm
from veles_lite.units.layers.randomness import Dropout, RandomFlip, RandomShift
from veles_lite.units.layers.resampling import Crop, Pad, Remap, Upsample
from veles_lite.units.layers.reshaping import Flatten, Identity, Reshape, Transpose
from veles_lite.units.layers.softmax import Softmax
from veles_lite.units.window import sides_of

Writer = Callable[..., Term]
WRITERS: dict[type, Writer] = {}

_PLAIN = {Relu: "Relu", Sigmoid: "Sigmoid", Tanh: "Tanh", Softplus: "Softplus"}
_PLAIN |= {Gelu: "Gelu", Sinusoid: "Sin", Erf: "Erf"}
_END = 2**62


def writes(*kinds: type) -> Callable[[Writer], Writer]:
    def register(write: Writer) -> Writer:
        WRITERS.update(dict.fromkeys(kinds, write))
        return write

    return register


@writes(*_PLAIN)
def _activation(draft: Draft, layer: Any, x: Term) -> Term:
    return draft.then(x, _PLAIN[type(layer)])


@writes(LeakyRelu, Elu)
def _with_a_slope(draft: Draft, layer: Any, x: Term) -> Term:
    return draft.then(x, type(layer).__name__, alpha=layer.alpha if isinstance(layer, Elu) else layer.leak)


@writes(Clip)
def _clip(draft: Draft, layer: Clip, x: Term) -> Term:
    return draft.then(x, "Clip", layer.low, layer.high)


@writes(Identity, Dropout, RandomFlip, RandomShift)
def _nothing(draft: Draft, layer: Any, x: Term) -> Term:
    return x


@writes(Softmax)
def _softmax(draft: Draft, layer: Softmax, x: Term) -> Term:
    return draft.then(x, "LogSoftmax" if layer.log else "Softmax", axis=1 if x.channels_first else -1)


@writes(Affine)
def _affine(draft: Draft, layer: Affine, x: Term) -> Term:
    return Term(draft.node("Add", draft.node("Mul", draft.last(x), layer.factors.read()), layer.offsets.read()), x.rank)


@writes(Flatten, Reshape)
def _reshape(draft: Draft, layer: Any, x: Term) -> Term:
    shape = [0, *layer.output.shape[1:]]
    shape[1] = shape[1] if layer.output.lengths is None else 0  # as many steps as there are
    return Term(draft.node("Reshape", draft.last(x), np.array(shape)), len(shape))


@writes(Transpose)
def _transpose(draft: Draft, layer: Transpose, x: Term) -> Term:
    return Term(draft.node("Transpose", draft.last(x), perm=[0, *(1 + axis for axis in layer.order)]), x.rank)


@writes(ConcatJoin, MergeJoin)
def _join(draft: Draft, layer: Any, *terms: Term) -> Term:
    first = any(term.channels_first for term in terms)
    names = [draft.first(term) if first else draft.last(term) for term in terms]
    if isinstance(layer, ConcatJoin):
        return Term(draft.node("Concat", *names, axis=1 if first else -1), terms[0].rank, first)
    merge = functools.partial(draft.node, "Add" if layer.mode == "sum" else "Mul")
    return Term(functools.reduce(merge, names), terms[0].rank, first)


@writes(FullyConnected)
def _dense(draft: Draft, layer: FullyConnected, x: Term) -> Term:
    weights, bias = layer.weights.read(), [] if layer.bias is None else [layer.bias.read()]
    if x.rank == 3:
        product = draft.node("MatMul", draft.last(x), weights)
        return Term(draft.node("Add", product, *bias) if bias else product, 3)
    if x.channels_first:
        weights = np.moveaxis(weights.reshape(*layer.input.shape[1:], -1), -2, 0).reshape(weights.shape)
    return Term(draft.node("Gemm", draft.node("Flatten", x.name) if x.rank > 2 else x.name, weights, *bias), 2)


@writes(Embedding)
def _embedding(draft: Draft, layer: Embedding, x: Term) -> Term:
    return Term(
        draft.node("Gather", layer.weights.read(), draft.node("Cast", draft.last(x), to=TensorProto.INT64)), x.rank + 1
    )


@writes(Conv, Deconv)
def _convolution(draft: Draft, layer: Any, x: Term) -> Term:
    weights, window = layer.weights.read(), window_of(layer)
    arrays = [weights.transpose(-1, -2, *range(x.rank - 2)), *([] if layer.bias is None else [layer.bias.read()])]
    if isinstance(layer, Conv):
        return Term(draft.node("Conv", draft.first(x), *arrays, group=layer.groups, **window), x.rank, True)
    extra = np.array([a.wide - ((a.narrow - 1) * a.stride + a.span - a.before - a.after) for a in axes_of(layer)])
    # ONNX allows less output padding than we do. The rest is zeros in the input, and more to crop.
    name, zeros, pads = draft.first(x), extra // window["strides"], np.reshape(window.pop("pads"), (2, -1))
    if zeros.any():
        name = draft.node("Pad", name, np.array([0] * (x.rank + 2) + zeros.tolist()))
    window |= {"pads": pads.ravel().tolist(), "output_padding": (extra % window["strides"]).tolist()}
    return Term(draft.node("ConvTranspose", name, *arrays, group=layer.groups, **window), x.rank, True)


@writes(Pad)
def _pad(draft: Draft, layer: Pad, x: Term) -> Term:
    pads = pads_of(sides_of(layer.input, "", layer.padding)[4 - x.rank :], x.channels_first)
    return draft.then(x, "Pad", pads, *[layer.value] * (layer.mode == "constant"), mode=layer.mode)


@writes(Crop)
def _crop(draft: Draft, layer: Crop, x: Term) -> Term:
    before, after = np.array(sides_of(layer.input, "", layer.margin))[4 - x.rank :].T
    return draft.then(x, "Slice", before, np.where(after, -after, _END), _spatial(x))


@writes(Upsample)
def _upsample(draft: Draft, layer: Upsample, x: Term) -> Term:
    settings = {"mode": "nearest", "coordinate_transformation_mode": "half_pixel"}
    if layer.mode != "nearest":
        settings = {
            "mode": "linear",
            "coordinate_transformation_mode": "align_corners" if layer.align_corners else "half_pixel",
        }
    return Term(draft.node("Resize", draft.first(x), "", [1, 1, *layer.factor[4 - x.rank :]], **settings), x.rank, True)


@writes(Remap)
def _remap(draft: Draft, layer: Remap, x: Term) -> Term:
    rows, columns = (taps.matrix() for taps in layer._taps)
    name = draft.node("MatMul", draft.first(x), columns.T)
    if x.rank == 4:
        name = draft.node("MatMul", draft.node("Transpose", name, perm=[0, 1, 3, 2]), rows.T)
        name = draft.node("Transpose", name, perm=[0, 1, 3, 2])
    if layer.value:
        empty = np.logical_or.outer(*(taps.cells[:, 0] < 0 for taps in layer._taps))
        name = draft.node("Add", name, np.where(empty, layer.value, 0.0))
    return Term(name, x.rank, True)


@writes(BatchNorm)
def _batch_norm(draft: Draft, layer: BatchNorm, x: Term) -> Term:
    state, settings = (array.read() for array in layer.state().values()), {"momentum": 1.0 - layer.momentum}
    name = draft.node("BatchNormalization", draft.first(x), *state, epsilon=layer.epsilon, **settings)
    return Term(name, x.rank, x.rank > 2)


@writes(LayerNorm)
def _layer_norm(draft: Draft, layer: LayerNorm, x: Term) -> Term:
    state = layer.weights.read(), layer.bias.read()
    return Term(draft.node("LayerNormalization", draft.last(x), *state, epsilon=layer.epsilon), x.rank)


@writes(LocalResponseNorm)
def _local_response(draft: Draft, layer: LocalResponseNorm, x: Term) -> Term:
    if x.rank == 4 and layer.size % 2 and layer.alpha and layer.beta:  # all that runtimes take
        settings = {"size": layer.size, "alpha": layer.alpha, "beta": layer.beta, "bias": layer.k}
        return Term(draft.node("LRN", draft.first(x), **settings), 4, True)
    name, channels = draft.last(x), np.arange(layer.input.shape[-1])
    distances = np.subtract.outer(channels, channels)
    shares = ((distances >= -(layer.size // 2)) & (distances <= (layer.size - 1) // 2)) * layer.alpha / layer.size
    bases = draft.node("Add", draft.node("MatMul", draft.node("Mul", name, name), shares), layer.k)
    return Term(draft.node("Mul", name, draft.node("Pow", bases, -layer.beta)), x.rank)


@writes(*(kind for kind, _, _ in CELLS.values()))
def _recurrent(draft: Draft, layer: Any, x: Term) -> Term:
    kind, gates = next((kind, gates) for kind, (ours, gates, _) in CELLS.items() if type(layer) is ours)

    def theirs(values: Values) -> Values:
        return values.T.reshape(len(gates), -1)[gates].reshape(1, *values.T.shape)

    weights, recurrent, bias, *second = (theirs(tensor.read()) for tensor in layer._tensors())
    settings = {"hidden_size": layer.outputs, "direction": "reverse" if layer.reverse else "forward"}
    settings |= {"linear_before_reset": 1} if second else {}
    steps = draft.node("Transpose", x.name, perm=[2, 0, 1] if x.channels_first else [1, 0, 2])
    every, last = draft.node_with(
        2, kind, steps, weights, recurrent, np.hstack([bias, *(second or [0 * bias])]), **settings
    )
    if layer.steps == "last":
        return Term(draft.node("Squeeze", last, np.array([0])), 2)
    return Term(draft.node("Transpose", draft.node("Squeeze", every, np.array([1])), perm=[1, 0, 2]), 3)


def axes_of(layer: Any) -> list[Any]:
    return [layer.window.y, layer.window.x][4 - len(layer.input.shape) :]


def window_of(layer: Any) -> dict[str, Any]:
    axes, names = axes_of(layer), {"kernel_shape": "kernel", "strides": "stride", "dilations": "dilation"}
    window = {theirs: [getattr(axis, ours) for axis in axes] for theirs, ours in names.items()}
    return window | {"pads": [axis.before for axis in axes] + [axis.after for axis in axes]}


def pads_of(sides: Sequence[tuple[int, int]], channels_first: bool) -> Values:
    """For every axis, since onnxruntime fails on a Pad with `axes` that follows a Transpose."""
    return np.pad(sides, [(2, 0) if channels_first else (1, 1), (0, 0)]).T.ravel()


def _spatial(x: Term) -> Values:
    return np.arange(1, x.rank - 1) + x.channels_first
