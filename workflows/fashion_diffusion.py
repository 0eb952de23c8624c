"""A small diffusion model of Fashion-MNIST (Ho et al., 2020). It writes a sheet of invented clothes."""

import math
from pathlib import Path

import numpy as np

from veles_lite import Device, Unit, jit, ops
from veles_lite.units import (
    Adam, Conv, Cosine, Deconv, FullyConnected, GroupNorm, Layer, Loss, Sequential, Silu, Training, load_dataset,
)  # fmt: skip
from veles_lite.units.unsupervised.image_grid import write_image_grid

ROWS, COLUMNS = 6, 10


class Block(Layer):
    """Two convolutions beside a shortcut. The time shifts each channel between them."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = (Sequential(GroupNorm(4), Silu(), Conv(width, 3, padding=1)) for _ in range(2))
        self.shift = FullyConnected(width)

    def forward(self, x: ops.Value, time: ops.Value) -> ops.Value:
        return ops.add(x, self.second(self.first(x) + self.shift(time)[:, None, None]))


class UNet(Layer):
    """At an angle from 0 to π/2, a noisy picture is cos × picture + sin × noise. This guesses its derivative."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.embedding = Sequential(FullyConnected(4 * width), Silu())
        self.start, self.end = Conv(width, 3, padding=1), Sequential(GroupNorm(4), Silu(), Conv(1, 3, padding=1))
        self.downs = [Conv(factor * width, 4, stride=2, padding=1) for factor in (2, 4)]
        self.ups = [Deconv(factor * width, 4, stride=2, padding=1) for factor in (2, 1)]
        self.blocks = [Block(factor * width) for factor in (2, 4, 2, 1)]

    def forward(self, noisy: ops.Value, angle: ops.Value) -> ops.Value:
        phases = angle[:, None] * np.geomspace(1, 100, 8)
        time = self.embedding(ops.concatenate([ops.sin(phases), ops.cos(phases)], axis=1))
        x, skips = self.start(noisy), []
        for down, block in zip(self.downs, self.blocks[:2], strict=True):
            skips.append(x)
            x = block(down(x), time)
        for up, block in zip(self.ups, self.blocks[2:], strict=True):
            x = block(up(x) + skips.pop(), time)
        guess: ops.Value = self.end(x)
        return guess


class Diffusion(Layer):
    """Adds noise to each picture, and gives the error of the network's guess."""

    def __init__(self, network: UNet) -> None:
        super().__init__()
        self.network = network

    def forward(self, pictures: ops.Value) -> ops.Value:
        clean, noise, angle = 2 * pictures - 1, ops.normal(pictures.shape), ops.uniform(len(pictures), 0, math.pi / 2)
        cos, sin = ops.cos(angle)[:, None, None, None], ops.sin(angle)[:, None, None, None]
        return ops.subtract(self.network(cos * clean + sin * noise, angle), cos * noise - sin * clean)


class SquaredOutput(Loss):
    def forward(self, error: ops.Value, picture: ops.Value) -> ops.Value:
        return error**2


def sample(network: UNet, noise: ops.Value, steps: int) -> ops.Value:
    """Turns noise into pictures by equal steps of the angle, as DDIM does."""
    turn = math.pi / 2 / steps

    def step(noisy: ops.Value, angle: ops.Value) -> tuple[ops.Value, None]:
        return math.cos(turn) * noisy - math.sin(turn) * network(noisy, ops.broadcast_to(angle, len(noisy))), None

    pictures, _ = ops.scan(step, noise, turn * np.arange(steps, 0, -1))
    return ops.clip((pictures + 1) / 2, 0, 1)


class Sheet(Unit):
    """Draws what the network makes of the same noise after each epoch."""

    def __init__(self, network: UNet, steps: int, shape: tuple[int, ...], file: Path) -> None:
        super().__init__()
        self.network, self.steps, self.shape, self.file = network, steps, shape, file

    def initialize(self, device: Device) -> None:
        super().initialize(device)
        self.sample = jit(sample, device=device)

    def run(self) -> None:
        noise = self.random().standard_normal((ROWS * COLUMNS, *self.shape), np.float32)
        pictures = self.sample(self.network, noise, self.steps).read()
        write_image_grid(self.file, pictures.reshape(ROWS, COLUMNS, *self.shape))


def workflow(
    data: str = "fashion-mnist",
    sheet: Path = Path("fashion_diffusion.png"),
    epochs: int = 3,
    width: int = 16,
    steps: int = 50,
    rate: float = 3e-3,
) -> Training:
    pictures, network = load_dataset(data).reconstruction(), UNet(width)
    training = Training(pictures, [Diffusion(network)], SquaredOutput(), Adam(Cosine(rate)), epochs=epochs)
    drawing = Sheet(network, steps, pictures.train.x.shape[1:], sheet).link_from(training.decision)
    drawing.gate_skip = ~training.decision.epoch_ended
    return training
