"""Layers, losses, optimizers, data and training."""

from typing import TYPE_CHECKING

from veles_lite.lazy import load_name

if TYPE_CHECKING:
    from veles_lite.automatic.train import train
    from veles_lite.data.dataset import Dataset
    from veles_lite.data.sources import load_dataset
    from veles_lite.models.evaluation import Evaluation
    from veles_lite.models.loading import load_model
    from veles_lite.models.model import Model
    from veles_lite.search.search import search
    from veles_lite.search.space import Range, Trial
    from veles_lite.sequences import Sequences
    from veles_lite.torch.modules.layer import from_torch
    from veles_lite.units.batches.tensor import Tensor
    from veles_lite.units.layers.activation import Activation
    from veles_lite.units.layers.activations import (
        Clip,
        Elu,
        Gelu,
        LeakyRelu,
        Mish,
        PRelu,
        Relu,
        Sigmoid,
        Silu,
        Sinusoid,
        Softmax,
        Softplus,
        Tanh,
    )
    from veles_lite.units.layers.attention import CrossAttention, MultiHeadAttention, TransformerBlock
    from veles_lite.units.layers.augmentation import (
        ColorJitter,
        Mixup,
        RandomFlip,
        RandomResizedCrop,
        RandomRotation,
        RandomShift,
    )
    from veles_lite.units.layers.backward import Backward
    from veles_lite.units.layers.conv import Conv, Deconv
    from veles_lite.units.layers.depooling import Depooling
    from veles_lite.units.layers.embedding import Embedding
    from veles_lite.units.layers.fully_connected import FullyConnected
    from veles_lite.units.layers.functional import functional_call, weights_of
    from veles_lite.units.layers.layer import Layer
    from veles_lite.units.layers.normalization import BatchNorm, GroupNorm, LayerNorm, LocalResponseNorm, RMSNorm
    from veles_lite.units.layers.pooling import (
        AvgPooling,
        GlobalAvgPooling,
        GlobalMaxPooling,
        GlobalMinPooling,
        MaxAbsPooling,
        MaxPooling,
        MinPooling,
        StochasticAbsPooling,
        StochasticPooling,
    )
    from veles_lite.units.layers.positions import LearnedPositions, RotaryPositions, SinusoidalPositions
    from veles_lite.units.layers.randomness import Dropout
    from veles_lite.units.layers.recurrent import GRU, LSTM, Recurrent
    from veles_lite.units.layers.resampling import Crop, Pad, Upsample
    from veles_lite.units.layers.reshaping import Flatten, Identity, Reshape, Transpose
    from veles_lite.units.layers.tokens import ClassToken, FirstStep
    from veles_lite.units.loading.loader import Loader
    from veles_lite.units.losses.cross_entropy import SoftmaxCrossEntropy
    from veles_lite.units.losses.ctc import CTC
    from veles_lite.units.losses.elementwise import BinaryCrossEntropy, Huber, MeanAbsoluteError, MeanSquaredError
    from veles_lite.units.losses.loss import Loss
    from veles_lite.units.losses.special import Contrastive, Dice, Focal
    from veles_lite.units.networks.blocks import Concat, Merge, Residual, Sequential
    from veles_lite.units.optimizers.optimizer import Optimizer
    from veles_lite.units.optimizers.rules import SGD, Adam, AdamW, RMSprop
    from veles_lite.units.optimizers.schedules import Cosine, OneCycle, OnPlateau, Schedule, Step, Warmup
    from veles_lite.units.training.by_hand import load_state, run_with_snapshots
    from veles_lite.units.training.decision import Decision
    from veles_lite.units.training.recorder import Recorder
    from veles_lite.units.training.training import Training
    from veles_lite.units.unsupervised.boltzmann import ContrastiveDivergence, GibbsStep, RestrictedBoltzmann
    from veles_lite.units.unsupervised.kohonen import KohonenMap, KohonenTrainer


__all__ = [
    "CTC",
    "GRU",
    "LSTM",
    "SGD",
    "Activation",
    "Adam",
    "AdamW",
    "AvgPooling",
    "Backward",
    "BatchNorm",
    "BinaryCrossEntropy",
    "ClassToken",
    "Clip",
    "ColorJitter",
    "Concat",
    "Contrastive",
    "ContrastiveDivergence",
    "Conv",
    "Cosine",
    "Crop",
    "CrossAttention",
    "Dataset",
    "Decision",
    "Deconv",
    "Depooling",
    "Dice",
    "Dropout",
    "Elu",
    "Embedding",
    "Evaluation",
    "FirstStep",
    "Flatten",
    "Focal",
    "FullyConnected",
    "Gelu",
    "GibbsStep",
    "GlobalAvgPooling",
    "GlobalMaxPooling",
    "GlobalMinPooling",
    "GroupNorm",
    "Huber",
    "Identity",
    "KohonenMap",
    "KohonenTrainer",
    "Layer",
    "LayerNorm",
    "LeakyRelu",
    "LearnedPositions",
    "Loader",
    "LocalResponseNorm",
    "Loss",
    "MaxAbsPooling",
    "MaxPooling",
    "MeanAbsoluteError",
    "MeanSquaredError",
    "Merge",
    "MinPooling",
    "Mish",
    "Mixup",
    "Model",
    "MultiHeadAttention",
    "OnPlateau",
    "OneCycle",
    "Optimizer",
    "PRelu",
    "Pad",
    "RMSNorm",
    "RMSprop",
    "RandomFlip",
    "RandomResizedCrop",
    "RandomRotation",
    "RandomShift",
    "Range",
    "Recorder",
    "Recurrent",
    "Relu",
    "Reshape",
    "Residual",
    "RestrictedBoltzmann",
    "RotaryPositions",
    "Schedule",
    "Sequences",
    "Sequential",
    "Sigmoid",
    "Silu",
    "Sinusoid",
    "SinusoidalPositions",
    "Softmax",
    "SoftmaxCrossEntropy",
    "Softplus",
    "Step",
    "StochasticAbsPooling",
    "StochasticPooling",
    "Tanh",
    "Tensor",
    "Training",
    "TransformerBlock",
    "Transpose",
    "Trial",
    "Upsample",
    "Warmup",
    "from_torch",
    "functional_call",
    "load_dataset",
    "load_model",
    "load_state",
    "run_with_snapshots",
    "search",
    "train",
    "weights_of",
]


def __getattr__(name: str) -> object:
    return load_name(__name__, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
