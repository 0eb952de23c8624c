"""Layers, losses, optimizers, data and training."""

from veles_lite.units.data.dataset import Dataset
from veles_lite.units.data.loader import Loader
from veles_lite.units.data.sources import load_dataset
from veles_lite.units.layers.activations import Elu, Gelu, LeakyRelu, Relu, Sigmoid, Sinusoid, Softplus, Tanh
from veles_lite.units.layers.conv import Conv, Deconv
from veles_lite.units.layers.depooling import Depooling
from veles_lite.units.layers.elementwise import Activation
from veles_lite.units.layers.fully_connected import FullyConnected
from veles_lite.units.layers.layer import Backward, Layer
from veles_lite.units.layers.pooling import AvgPooling, MaxAbsPooling, MaxPooling, MinPooling
from veles_lite.units.losses import MeanSquaredError, SoftmaxCrossEntropy
from veles_lite.units.optimizers import SGD, Adam
from veles_lite.units.schedules import Cosine, Schedule, Step
from veles_lite.units.tensor import Tensor
from veles_lite.units.training.decision import Decision
from veles_lite.units.training.recorder import Recorder
from veles_lite.units.training.training import Training

__all__ = [
    "SGD",
    "Activation",
    "Adam",
    "AvgPooling",
    "Backward",
    "Conv",
    "Cosine",
    "Dataset",
    "Decision",
    "Deconv",
    "Depooling",
    "Elu",
    "FullyConnected",
    "Gelu",
    "Layer",
    "LeakyRelu",
    "Loader",
    "MaxAbsPooling",
    "MaxPooling",
    "MeanSquaredError",
    "MinPooling",
    "Recorder",
    "Relu",
    "Schedule",
    "Sigmoid",
    "Sinusoid",
    "SoftmaxCrossEntropy",
    "Softplus",
    "Step",
    "Tanh",
    "Tensor",
    "Training",
    "load_dataset",
]
