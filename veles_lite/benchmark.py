"""The networks that speed is measured on, and the timing of their training steps."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from veles_lite.array import Shape
from veles_lite.units import (
    LSTM, Adam, AdamW, BatchNorm, Concat, Conv, Deconv, Depooling, FullyConnected, GlobalAvgPooling, Loss, MaxPooling,
    MeanSquaredError, Relu, Residual, SoftmaxCrossEntropy, Training,
)  # fmt: skip
from veles_lite.data.dataset import Dataset
from veles_lite.data.samples import as_floats
from veles_lite.data.split import Split
from veles_lite.units.networks.network import LayerLike
from veles_lite.workflows import char_gpt, fashion_vae


@dataclass(frozen=True)
class Net:
    batch_size: int
    sample: Shape
    layers: Callable[[], list[LayerLike]]
    steps: int
    """In one timed epoch."""
    reconstruction_loss: Callable[[], Loss] | None = None
    tokens: int = 0
    """A language model's vocabulary."""
    per_pixel: bool = False

    def training(self, pictures: Split, steps: int | None = None) -> Training:
        """One epoch on real pictures, stretched to the net's input. Noise would kill its ReLUs and flatter it."""
        rows = np.arange((steps or self.steps) * self.batch_size) % len(pictures.x)
        train = (self._texts if self.tokens else self._pictures)(pictures.take(rows))
        loss, optimizer = (self.reconstruction_loss or SoftmaxCrossEntropy)(), (AdamW if self.tokens else Adam)(1e-3)
        data = Dataset(train, train.take(np.arange(self.batch_size)))
        return Training(data, self.layers(), loss, optimizer, epochs=1, batch_size=self.batch_size)

    def _pictures(self, pictures: Split) -> Split:
        x, y = pictures
        height, width, channels = (*self.sample, 1)[:3] if len(self.sample) > 1 else (28, self.sample[0] // 28, 1)
        x = as_floats(x)[:, np.arange(height) * x.shape[1] // height][:, :, np.arange(width) * x.shape[2] // width]
        x = np.concatenate([np.roll(x, shift, axis=2) for shift in range(channels)], axis=3)
        x = x.reshape(len(x), *self.sample)
        if x.ndim == 3:  # a picture's rows are the steps, and each is to foresee where the next is brightest
            y = np.roll(x, -1, axis=1).argmax(axis=2)
        if self.per_pixel:  # 0 is the background
            y = np.where(x[..., 0] > 0, 1 + np.reshape(np.asarray(y), (-1, 1, 1)), 0).astype(np.int32)
        return Split(x, None if self.reconstruction_loss else y)

    def _texts(self, pictures: Split) -> Split:
        """A picture's grey levels are the tokens, and each is to foresee the next."""
        pixels, length = as_floats(pictures.x).reshape(len(pictures.x), -1), self.sample[0] + 1
        tokens = np.rint(pixels[:, np.arange(length) * pixels.shape[1] // length] * (self.tokens - 1)).astype(np.int32)
        return Split(tokens[:, :-1], tokens[:, 1:])


def step_seconds(training: Training) -> float:
    """Train an initialized workflow for its epoch. A step fetches a batch, and runs forward, backward and Adam."""
    training.run()
    return float(training.decision.history[-1]["train_seconds"]) / training.loader.steps_per_epoch


def _classifier(first: int, second: int, kernel: int, padding: int, hidden: int) -> list[LayerLike]:
    return [
        Conv(first, kernel, padding=padding), Relu(), MaxPooling(2),
        Conv(second, kernel, padding=padding), Relu(), MaxPooling(2),
        FullyConnected(hidden), Relu(), FullyConnected(10),
    ]  # fmt: skip


def _perceptron(*widths: int) -> list[LayerLike]:
    return [*(layer for width in widths for layer in (FullyConnected(width), Relu())), FullyConnected(10)]


def _autoencoder(first: int, second: int, kernel: int, channels: int) -> list[LayerLike]:
    outer, inner, padding = MaxPooling(2), MaxPooling(2), kernel // 2
    return [
        Conv(first, kernel, padding=padding), Relu(), outer,
        Conv(second, kernel, padding=padding), Relu(), inner,
        Depooling(inner), Deconv(first, kernel, padding=padding), Relu(),
        Depooling(outer), Deconv(channels, kernel, padding=padding),
    ]  # fmt: skip


def _normalized(filters: int, stride: int = 1, kernel: int = 3) -> LayerLike:
    return [Conv(filters, kernel, stride, padding=kernel // 2, bias=False), BatchNorm()]


def _resnet(*widths: int) -> list[LayerLike]:
    stages: list[LayerLike] = [
        [_normalized(width, 2 if stage else 1), Relu(), _basic_block(width)] for stage, width in enumerate(widths)
    ]
    return [*stages, GlobalAvgPooling(), FullyConnected(10)]


def _basic_block(width: int, stride: int = 1) -> LayerLike:
    shortcut = _normalized(width, stride, kernel=1) if stride > 1 else None
    return [Residual(_normalized(width, stride), Relu(), _normalized(width), shortcut=shortcut), Relu()]


def _resnet18() -> list[LayerLike]:
    stages = ([_basic_block(64 << stage, 2 if stage else 1), _basic_block(64 << stage)] for stage in range(4))
    return [_normalized(64, 2, 7), Relu(), MaxPooling(3, 2, 1), *stages, GlobalAvgPooling(), FullyConnected(1000)]


def _unet(width: int, levels: int) -> list[LayerLike]:
    def twice() -> list[LayerLike]:
        return [_normalized(width), Relu(), _normalized(width), Relu()]

    if levels == 1:
        return twice()
    return [*twice(), Concat([], [MaxPooling(2), *_unet(2 * width, levels - 1), Deconv(width, 2, 2)]), *twice()]


def _separable(first: int, *widths: int) -> list[LayerLike]:
    blocks: list[LayerLike] = [
        [Conv(channels, 3, 1 + (filters > channels), 1, groups=channels), Relu(), Conv(filters, 1), Relu()]
        for channels, filters in itertools.pairwise([first, *widths])
    ]
    return [Conv(first, 3, padding=1), Relu(), *blocks, GlobalAvgPooling(), FullyConnected(10)]


NETS = {
    "cnn": Net(128, (28, 28, 1), lambda: _classifier(32, 64, 3, 1, 128), steps=20),
    "lenet": Net(64, (28, 28, 1), lambda: _classifier(10, 16, 5, 0, 80), steps=100),
    "mlp": Net(32, (784,), lambda: _perceptron(512, 128, 32), steps=400),
    "autoencoder": Net(128, (28, 28, 1), lambda: _autoencoder(16, 32, 3, 1), 20, MeanSquaredError),
    "resnet": Net(64, (32, 32, 3), lambda: _resnet(32, 64, 128), steps=4),
    "lstm": Net(64, (50, 40), lambda: [LSTM(80), LSTM(40), FullyConnected(40)], steps=40),
    "separable": Net(64, (32, 32, 3), lambda: _separable(32, 64, 64, 128, 128), steps=10),
    "vae": Net(128, (784,), lambda: [*fashion_vae.layers()], 100, fashion_vae.Bernoulli),
    "gpt": Net(16, (128,), lambda: [*char_gpt.layers(65, 128, width=128, blocks=4, heads=4)], steps=5, tokens=65),
}

# Nets of the same kinds in awkward sizes, which show whether speed depends on round ones.
ODD_NETS = {
    "odd-cnn": Net(50, (30, 22, 3), lambda: _classifier(24, 40, 5, 2, 100), steps=30),
    "odd-lenet": Net(50, (34, 26, 1), lambda: _classifier(6, 24, 5, 0, 50), steps=100),
    "odd-mlp": Net(50, (588,), lambda: _perceptron(300, 100, 40), steps=400),
    "odd-autoencoder": Net(50, (22, 30, 3), lambda: _autoencoder(24, 40, 5, 3), 20, MeanSquaredError),
    "odd-resnet": Net(50, (30, 22, 3), lambda: _resnet(24, 40, 100), steps=6),
    "odd-lstm": Net(50, (37, 22), lambda: [LSTM(100), LSTM(50), FullyConnected(22)], steps=40),
    "odd-gpt": Net(11, (150,), lambda: [*char_gpt.layers(83, 150, width=100, blocks=3, heads=5)], steps=8, tokens=83),
}

LARGE_NETS = {
    "resnet18": Net(16, (224, 224, 3), _resnet18, steps=2),
    "unet": Net(4, (256, 256, 3), lambda: [*_unet(32, levels=5), Conv(11, 1)], steps=2, per_pixel=True),
    "lstm-512": Net(64, (50, 40), lambda: [LSTM(512), FullyConnected(40)], steps=4),
}
ALL_NETS = NETS | ODD_NETS | LARGE_NETS
