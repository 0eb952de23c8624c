"""Layers and a loss as users write them. It also serves as a workflow file."""

import math

import numpy as np

from veles_lite import ops
from veles_lite.units import SGD, Dataset, FullyConnected, Layer, Loss, Relu, Sequential, Training, load_dataset


class Gain(Layer):
    def forward(self, x):
        return x * self.parameter("gains", x.shape[-1:], init=1.0)


class Variational(Layer):
    def __init__(self, latent: int = 8, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.encode = Sequential(FullyConnected(64), Relu(), FullyConnected(2 * latent))

    def forward(self, x):
        mean, log_variance = ops.split(self.encode(x), 2, axis=-1)
        self.add_loss("kl", 0.5 * ops.sum(mean**2 + ops.exp(log_variance) - 1 - log_variance, axis=-1))
        return mean + ops.exp(log_variance / 2) * ops.normal(mean.shape) if self.training else mean


class Focal(Loss):
    def forward(self, scores, labels):
        log_p = ops.take_along_axis(ops.log_softmax(scores, axis=-1), labels[:, None], axis=-1)[:, 0]
        return -((1 - ops.exp(log_p)) ** 2) * log_p

    def predict(self, scores):
        return ops.softmax(scores, axis=-1)


class OwnGelu(Layer):
    def forward(self, x):
        return 0.5 * x * (1 + ops.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def variational_classifier(epochs: int = 2) -> Training:
    data = Dataset(tuple(load_dataset("digits").train.take(np.arange(50))))
    layers = [Variational(), Gain(), FullyConnected(10)]
    return Training(data, layers, Focal(), SGD(0.1, 0.5), epochs=epochs, batch_size=8)


workflow = variational_classifier
