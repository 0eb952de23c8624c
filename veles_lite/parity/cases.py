"""The cases on which every built-in unit's backends are compared. A unit without one fails the test suite.

Shapes are small and ragged: they end inside a vector and inside a tile, whatever the device.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from veles_lite.array import Array, Values
from veles_lite.flow.unit import Unit
from veles_lite.parity.case import Case
from veles_lite.parity.derivatives import DERIVATIVE_CASES
from veles_lite.parity.fused import FusedLayers
from veles_lite.parity.number_types import TYPE_CASES
from veles_lite.parity.operations import OPERATION_CASES
from veles_lite.parity.precisions import PRECISION_CASES
from veles_lite.testing.inputs import Input
from veles_lite.units import (
    CTC, GRU, LSTM, SGD, Adam, AdamW, AvgPooling, BatchNorm, BinaryCrossEntropy, ColorJitter, Concat, Contrastive, Conv,
    Cosine, Crop, Dataset, Deconv, Depooling, Dice, Dropout, Elu, Embedding, Flatten, Focal, FullyConnected, Gelu,
    GlobalAvgPooling, GlobalMaxPooling, GlobalMinPooling, GroupNorm, Huber, Identity, Layer, LayerNorm, LeakyRelu,
    Loader, LocalResponseNorm, MaxAbsPooling, MaxPooling, MeanAbsoluteError, MeanSquaredError, Merge, MinPooling, Mish,
    Mixup, OneCycle, Pad, PRelu, RandomFlip, RandomResizedCrop, RandomRotation, RandomShift, Recurrent, Relu, Reshape,
    Residual, RMSNorm, RMSprop, Sequences, Sequential, Sigmoid, Silu, Sinusoid, Softmax, SoftmaxCrossEntropy, Softplus,
    Step, StochasticAbsPooling, StochasticPooling, Tanh, Tensor, Upsample,
)  # fmt: skip
from veles_lite.units.layers.activations import Clip, Erf
from veles_lite.units.layers.attention import CrossAttention, MultiHeadAttention, TransformerBlock
from veles_lite.units.layers.embedding import PairEmbedding
from veles_lite.units.layers.table_members import Additive, MemberEmbedding, MemberPerceptrons, MemberSum
from veles_lite.units.layers.tabular import BatchEnsemble, TableEmbedding
from veles_lite.units.layers.normalization import Affine, L2Norm
from veles_lite.units.layers.positions import LearnedPositions, RotaryPositions, SinusoidalPositions, UnpaddedPositions
from veles_lite.units.layers.resampling import Remap
from veles_lite.units.layers.reshaping import Transpose
from veles_lite.units.layers.tokens import ClassToken, FirstStep, Unembedding
from veles_lite.units.losses.members import MemberLoss
from veles_lite.units.losses.several import Losses
from veles_lite.units.networks.network import LayerLike
from veles_lite.units.optimizers.optimizer import Optimizer
from veles_lite.units.unsupervised.boltzmann import ContrastiveDivergence, GibbsStep, RestrictedBoltzmann
from veles_lite.units.unsupervised.kohonen import KohonenMap, KohonenTrainer


def layer(title: str, batch: Input, kind: Callable[..., Unit], *args: Any, **settings: Any) -> Case:
    return Case(title, partial(kind, *args, **settings), {"input": batch})


def integers(shape: tuple[int, ...], high: int, dtype: type = np.float32) -> Values:
    """Few distinct values, so that ties abound."""
    return np.random.default_rng(0).integers(high, size=shape).astype(dtype)


def hazards(shape: tuple[int, ...]) -> Values:
    """Ties, infinities and NaN."""
    return np.array([0, 1, 1, -1, -1, 2, -np.inf, np.inf, np.nan], np.float32)[integers(shape, 9, np.int32)]


def depooling_after(shape: tuple[int, ...], *settings: Any) -> Depooling:
    pool = MaxPooling(*settings)
    pool(integers(shape, 100), device="numpy")
    return Depooling(pool)


def optimizer(title: str, sizes: list[int], kind: Callable[..., Optimizer], *args: Any, **settings: Any) -> Case:
    def make() -> Optimizer:
        rng, unit = np.random.default_rng(0), kind(*args, **settings)
        unit.steps_per_epoch, unit.epochs = 2, 3
        unit.parameters = tensors = [Tensor(rng.standard_normal(size, np.float32)) for size in sizes]
        for tensor in tensors:
            tensor.gradient = Array(rng.standard_normal(tensor.shape, np.float32))
        return unit

    return Case(title, make, firings=5)


def loader(title: str, x: object, y: Values | None, batch_size: int) -> Case:
    return Case(title, lambda: Loader(Dataset(x if y is None else (x, y)), batch_size), firings=9)


def fused(title: str, shape: tuple[int, ...], layers: Callable[[MaxPooling], list[Layer]], *window: Any) -> Case:
    return Case(title, lambda: FusedLayers(layers(MaxPooling(*window))), {"input": integers(shape, 3) - 1})


def twice(title: str, batch: Input, kind: Callable[..., Unit], *args: Any, **settings: Any) -> Case:
    """For a layer whose state moves on."""
    return replace(layer(title, batch, kind, *args, **settings), firings=2)


def network(title: str, shape: tuple[int, ...], layers: Callable[[], list[LayerLike]], *lengths: int) -> Case:
    inputs: dict[str, Input] = {"lengths": np.array(lengths, np.int32)} if lengths else {}
    return Case(title, lambda: FusedLayers(layers(), whole_weights=False), {"input": shape, **inputs})


def loss(title: str, batch: Input, target: Input, kind: Callable[..., Unit], **settings: Any) -> Case:
    return Case(title, partial(kind, **settings), {"input": batch, "target": target})


def affine(shape: tuple[int, ...]) -> Affine:
    unit = Affine()
    unit.factors.write(integers(shape, 7) - 3)
    unit.offsets.write(integers(shape, 4))
    return unit


def shared_weights() -> Sequential:
    dense = FullyConnected(5)
    return Sequential(dense, Sequential(dense.twin().freeze(), dense.twin()))


def two_losses() -> Losses:
    return Losses({"a": SoftmaxCrossEntropy(), "b": Huber()}, {"b": 0.3})


MACHINE: dict[str, Input] = {"weights": (7, 19), "hidden_bias": (19,), "visible_bias": (7,)}
COLLIDING = integers((3, 8), 15, np.int32)

CASES = [
    layer("3×3", (3, 7, 9, 5), Conv, 19, 3, padding=1),
    layer("a volume", (2, 5, 4, 6, 3), Conv, 5, (3, 2, 3), (2, 1, 1), "same"),
    layer("one channel, no bias", (2, 9, 8, 1), Conv, 16, 5, bias=False),
    layer("one filter", (2, 6, 7, 18), Conv, 1, 3, padding="same"),
    layer("strided and dilated", (2, 9, 11, 3), Conv, 5, (2, 3), (2, 3), ((0, 2), (3, 1)), (2, 1)),
    layer("groups", (2, 5, 6, 6), Conv, 9, 3, 2, "same", groups=3),
    layer("depthwise", (2, 5, 4, 4), Conv, 4, 3, padding=1, groups=4),
    layer("depthwise, strided", (2, 7, 13, 19), Conv, 19, (3, 2), (2, 3), (1, 2), (1, 2), groups=19),
    layer("small groups", (2, 5, 9, 20), Conv, 20, 3, padding=1, groups=10),
    layer("sequences", (2, 11, 3), Conv, 5, 3, 2, (2, 0)),
    layer("1×1, many filters", (2, 3, 3, 17), Conv, 70, 1),
    layer("padding beyond the kernel", (1, 4, 2, 2), Conv, 3, 3, 3, 4),
    layer("3×3, many channels", (4, 7, 6, 21), Conv, 34, 3, padding=(0, 2)),
    layer("many pixels", (5, 33, 30, 1), Conv, 2, 2),
    layer("3×3", (2, 5, 6, 17), Deconv, 5, 3, padding=1),
    layer("stride 2, output padding", (2, 4, 3, 3), Deconv, 18, 3, 2, 1, output_padding=1),
    layer("gaps, dilation, groups", (2, 3, 4, 4), Deconv, 6, (1, 3), (3, 2), (0, 1), (1, 2), 2, bias=False),
    layer("ragged", (7, 37), FullyConnected, 21),
    layer("images, one output, no bias", (3, 2, 3, 5), FullyConnected, 1, bias=False),
    layer("sequences", (3, 5, 4), FullyConnected, 70),
    layer("deep", (2, 1100), FullyConnected, 3),
    layer("deep, more than a few rows", (9, 1100), FullyConnected, 3),
    layer("many rows", (1031, 21), FullyConnected, 19),
    layer("many rows, one output", (1031, 3), FullyConnected, 1),
    *(
        case
        for kind in (Relu, partial(LeakyRelu, 0.2), partial(Elu, 1.5), Sigmoid, Tanh, Softplus, Gelu, Sinusoid)
        for case in (layer("ragged", (3, 5, 7), kind), layer("NaN and infinities", hazards((3, 5, 7)), kind))
    ),
    *(
        case
        for kind in (MaxPooling, MinPooling, MaxAbsPooling, AvgPooling)
        for case in (
            layer("2×2", (2, 5, 7, 19), kind, 2),
            layer("overlapping, ties", integers((2, 7, 6, 3), 3), kind, 3, 2, 1, ceil_mode=True),
            layer("dilated, NaN", hazards((2, 6, 9, 2)), kind, (2, 3), (1, 2), ((0, 1), (2, 1)), 2),
        )
    ),
    *(
        case
        for kind in (StochasticPooling, StochasticAbsPooling)
        for case in (
            twice("overlapping", (2, 7, 6, 19), kind, 3, 2, 1, ceil_mode=True),
            layer("ties, NaN", hazards((2, 6, 9, 2)), kind, 2),
        )
    ),
    layer("images", (5, 3, 2, 3), KohonenMap, 3, 7),
    Case("3×7", lambda: KohonenTrainer(steps=3), {"input": (5, 9), "distances": (5, 3, 7), "weights": (3, 7, 9)}, 4),
    layer("images", (5, 3, 2, 3), RestrictedBoltzmann, 19),
    Case("two chains", partial(GibbsStep, steps=2), {"start": integers((5, 19), 9) / 8, **MACHINE}, 3),
    Case("ragged", ContrastiveDivergence, {"input": (5, 2, 3), "start": (5, 19), "visible": (5, 6), "hidden": (5, 19)}),
    layer("sequences", (2, 9, 5), MaxPooling, 3, 2, 1),
    layer("images", (2, 17, 16, 3), GlobalAvgPooling),
    layer("ties, NaN", hazards((3, 2, 2, 19)), GlobalMaxPooling),
    layer("sequences", (2, 5, 7), GlobalMinPooling),
    layer("padding not counted", (2, 5, 6, 4), AvgPooling, 3, 2, "same", count_padding=False),
    layer("after 2×2", (2, 2, 3, 19), depooling_after, (2, 5, 7, 19), 2),
    layer("after overlapping windows", (2, 4, 5, 3), depooling_after, (2, 6, 7, 3), 3, 1),
    Case("own offsets", Depooling, {"input": (3, 8), "output_offset": COLLIDING, "output_shape_source": (3, 5)}),
    fused("conv, ReLU, pool", (2, 7, 9, 1), lambda pool: [Conv(19, 3, padding=1), Relu(), pool], 2),
    fused("by offsets", (2, 9, 8, 15), lambda pool: [Conv(38, (2, 3), padding=1), Relu(), pool], 3, 3, 0, 1, True),
    fused("depool, deconv", (2, 6, 7, 35), lambda pool: [pool, Depooling(pool), Deconv(14, 2), Relu()], 2),
    fused("depool, conv, pool", (2, 5, 8, 6), lambda pool: [pool, Depooling(pool), Conv(2, 2), MinPooling(2)], (1, 2)),
    fused("3×3, many squares", (3, 8, 8, 15), lambda pool: [Conv(13, 3, padding=(0, 2))]),
    fused("3×3, large squares", (2, 12, 15, 15), lambda pool: [Conv(14, 3, padding=1), Relu()]),
    Case("small groups", lambda: FusedLayers([Conv(18, 3, groups=9)]), {"input": (2, 5, 6, 18)}),
    fused("5×5, pool", (2, 8, 10, 15), lambda pool: [Conv(13, 5, padding=2), pool], 2),
    fused("dense, ReLU", (5, 300), lambda pool: [FullyConnected(19), Relu(), FullyConnected(3)]),
    layer("ragged", (3, 5, 7), Identity),
    layer("images", (3, 5, 1, 7), Flatten),
    layer("to images", (3, 35), Reshape, (5, -1, 1)),
    layer("a value", (2, 3, 4, 19), Pad, ((0, 2), (3, 1)), value=1.5),
    layer("reflected sequences", (2, 5, 3), Pad, (3, 1), "reflect"),
    layer("uneven", (2, 5, 6, 3), Crop, ((1, 0), (2, 3))),
    layer("nearest", (2, 3, 2, 19), Upsample, (2, 3)),
    layer("bilinear", (2, 3, 4, 3), Upsample, 2, "bilinear"),
    layer("ragged", (3, 2, 37), Softmax),
    layer("logarithms", (3, 5), Softmax, log=True),
    layer("channels to the back", (2, 3, 4, 5), Transpose, (1, 2, 0)),
    layer("blended, with a gap", (2, 1, 4, 3), Remap, [[[0]], [[1]]], [[[3, 0], [-1, -1]], [[0.3, 2], [0, 0]]], 1.5),
    layer("two axes", (3, 2, 19), affine, (2, 19)),
    layer("NaN and infinities", hazards((3, 5, 7)), Clip, -0.5, 1),
    *(layer("ragged", (3, 5, 7), kind) for kind in (Erf, Silu, Mish, PRelu, RMSNorm)),
    layer("images", (2, 3, 4, 18), GroupNorm, 3),
    twice("colour", (3, 5, 6, 3), RandomRotation, 40),
    twice("grey", (3, 6, 5, 1), RandomResizedCrop),
    twice("wide, with many channels", (2, 3, 19, 18), RandomRotation, 40),
    twice("with hue", (3, 4, 5, 3), ColorJitter, hue=0.3),
    twice("rows", (5, 19), Mixup, 1.0),
    *OPERATION_CASES,
    *DERIVATIVE_CASES,
    *PRECISION_CASES,
    *TYPE_CASES,
    twice("ragged", (3, 5, 7), Dropout, 0.3),
    twice("both ways", (9, 3, 4, 2), RandomFlip, vertical=True),
    twice("uneven", (9, 5, 6, 3), RandomShift, (1, 3)),
    twice("images", (3, 15, 12, 3), BatchNorm),
    layer("far from zero", 20000 + integers((5, 70), 9), BatchNorm),
    layer("sequences", (3, 4, 37), LayerNorm),
    layer("even size", (2, 3, 2, 37), LocalResponseNorm, 4, 0.5, 0.6, 2.0),
    layer("sequences", integers((3, 5), 7), Embedding, 9, 19),
    layer("numbers, flags and categories", integers((5, 4), 3), TableEmbedding, (0, 3), (1,), (3,), frequency_count=5),
    twice("logits", (5, 7), BatchEnsemble, 3, (9, 6), 4, logits=True),
    layer("with pads", integers((3, 5), 4), UnpaddedPositions, 6, 19, [1]),
    layer("a row for each fold", integers((5, 2, 4), 3), MemberEmbedding, (0, 3), (1,), (3,), 2, (0.1, 0.4), 3),
    layer("three kinds", (5, 2, 3, 7), MemberPerceptrons, 3, (9, 6)),
    layer("three kinds", (5, 2, 3, 7), MemberSum),
    layer("logarithmic", integers((5, 4), 3) - 0.3, Additive, (0, 3), (1,), (3,), 2, 3, 9.0),
    layer("two texts", integers((3, 5), 14), PairEmbedding, 7, 19),
    layer("last step, reversed", (3, 4, 5), Recurrent, 7, "last", reverse=True),
    twice("carried memory", (19, 3, 2), LSTM, 19, carry=True),
    layer("two steps", (2, 2, 3), Recurrent, 5),
    layer("all steps", (3, 4, 5), GRU, 6),
    twice("rotary, causal, dropout", (2, 19, 12), MultiHeadAttention, 2, causal=True, rotary=True, dropout=0.2),
    layer("other lengths", {"x": (2, 3, 6), "context": (2, 21, 5)}, CrossAttention, 3),
    layer("norm first", (2, 5, 6), TransformerBlock, 2, 7),
    layer("fewer steps", (2, 5, 19), LearnedPositions, 7),
    layer("scores", (2, 3, 5), Unembedding, 19),
    *(layer("ragged", (3, 5, 6), kind) for kind in (SinusoidalPositions, RotaryPositions)),
    *(layer("ragged", (3, 5, 6), kind) for kind in (ClassToken, FirstStep, L2Norm)),
    network("a transformer, unequal lengths", (3, 19, 4), lambda: [TransformerBlock(2, 5, norm="post")], 4, 19, 1),
    layer("three branches", (2, 3, 19), lambda: Concat([], FullyConnected(3), [])),
    layer("product", (3, 7), lambda: Merge(Tanh(), Sinusoid(), Identity(), mode="product")),
    layer("shortcut", (3, 5), lambda: Residual(FullyConnected(5), shortcut=Tanh())),
    layer("shared weights", (3, 5), shared_weights),
    Case("large step", lambda: FusedLayers([FullyConnected(229)], optimizer=SGD(0.5, 0.5)), {"input": (9, 291)}),
    network("a convolution and its norm", (2, 23, 21, 2), lambda: [Conv(17, 3, padding=1, bias=False), BatchNorm()]),
    network("norm, sum, activations", (3, 19), lambda: [Residual(BatchNorm(), Gelu(), BatchNorm().freeze()), Gelu()]),
    network("unequal lengths", (3, 7, 2), lambda: [MaxPooling(2, 2, 1), BatchNorm(), GRU(3, reverse=True)], 4, 7, 1),
    network("ends", (3, 4, 2), lambda: [Concat(LSTM(3, "last"), GlobalAvgPooling(), GlobalMaxPooling())], 4, 1, 2),
    Case("ties", SoftmaxCrossEntropy, {"input": integers((9, 3), 2), "target": integers((9,), 3, np.int32)}, 2),
    Case("many classes", SoftmaxCrossEntropy, {"input": (3, 300), "target": integers((3, 1), 300)}),
    Case("images", MeanSquaredError, {"input": (3, 9, 11, 3), "target": (3, 9, 11, 3)}, 2),
    Case("whole-number targets", MeanSquaredError, {"input": (5, 1), "target": integers((5,), 9, np.int32)}),
    loss(
        "pixels, weighted, smoothed", (2, 3, 4, 3), integers((2, 3, 4), 4, np.int32) - 1,
        SoftmaxCrossEntropy, class_weights=[1, 0.5, 3], smoothing=0.1, ignore=-1,
    ),
    loss("steps, many classes", (2, 3, 37), integers((2, 3), 37, np.int32), SoftmaxCrossEntropy, smoothing=0.2),
    loss("ties", integers((3, 21), 3), integers((21, 3), 3).T, MeanAbsoluteError),
    loss("sequences", (3, 5, 7), (3, 5, 7), Huber, delta=0.8),
    loss("extreme scores", 50 * integers((3, 21), 5) - 99, integers((21, 3), 5).T / 4, BinaryCrossEntropy),
    loss("weighted", (5, 3), integers((5,), 3, np.int32), Focal, gamma=1.5, class_weights=[1, 0.5, 3]),
    loss("pixels", (2, 3, 4, 3), integers((2, 3, 4), 4, np.int32) - 1, Dice, ignore=-1),
    loss("pairs", (5, 2, 3), integers((5,), 2, np.int32), Contrastive, margin=3.0),
    loss("repeats, padding", (3, 7, 4), np.array([[1, 1, 2], [3, -1, -1], [2, 3, -1]], np.int32), CTC),
    loss("classes", (5, 2, 3, 4), integers((5, 2, 2), 4), MemberLoss),
    loss("two outputs", {"a": (3, 4), "b": (3, 2)}, {"a": integers((3,), 4, np.int32), "b": (3, 2)}, two_losses),
    optimizer("plain", [5, 4200], SGD, 0.5),
    optimizer("momentum, steps", [19], SGD, Step(0.5, every=1), 0.9),
    optimizer("Nesterov, decay", [3, 16], SGD, 0.5, 0.8, nesterov=True, weight_decay=0.1),
    optimizer("cosine, decay", [7, 1100], Adam, Cosine(0.5), weight_decay=0.1),
    optimizer("many parameters", [*range(1, 44)], Adam, 0.5, betas=(0.5, 0.9), epsilon=0.1),
    optimizer("one cycle, clipped", [7, 4200], AdamW, OneCycle(0.5), weight_decay=0.3, epsilon=0.01, clip_norm=2),
    optimizer("many parameters, clipped", [1, 1100, *range(1, 140)], SGD, 0.5, 0.5, clip_norm=9),
    optimizer("momentum, clipping unused", [19], RMSprop, 0.1, 0.5, weight_decay=0.1, clip_norm=99),
    loader("unequal lengths", Sequences(integers((9, 4, 3), 99), 1 + integers((9,), 4, np.int32)), None, 5),
    loader("bytes and labels", integers((13, 3, 5, 2), 256, np.uint8), integers((13,), 7, np.int32), 5),
    loader("floats", integers((9, 300), 999) / 7, integers((9, 2), 99) / 3, 3),
    loader("dicts", {"a": integers((7, 2, 2, 3), 256, np.uint8), "b": integers((7,), 9, np.int32)}, None, 4),
    loader("reconstruction", integers((4, 3), 99), None, 8),
]  # fmt: skip


def case_named(name: str) -> Case:
    """As in "Conv, depthwise"."""
    return next(case for case in CASES if name.endswith(case.title) and str(case) == name)
