"""A generator and a critic, each with its own optimizer, wired by hand. It writes a sheet of invented clothes."""

import itertools
from pathlib import Path

import numpy as np

from veles_lite import Array, Bool, Repeater, Unit, Workflow
from veles_lite.units import (
    Adam, Backward, BatchNorm, BinaryCrossEntropy, Conv, Deconv, FullyConnected, Identity, LeakyRelu, Loader, Relu,
    Reshape, Sequential, Sigmoid, load_dataset,
)  # fmt: skip
from veles_lite.units.unsupervised.image_grid import write_image_grid

BATCH, SEEDS = 64, 64


class Noise(Unit):
    def __init__(self) -> None:
        super().__init__()
        self.output, self.step = Array.zeros([BATCH, SEEDS]), 0

    def run(self) -> None:
        self.step += 1
        self.output.write(self.random(self.step).standard_normal(self.output.shape))


class Sheet(Unit):
    """Draws what the generator makes of the same noise after each epoch, and says when the run is done."""

    def __init__(self, generator: Sequential, loader: Loader, epochs: int, file: Path) -> None:
        super().__init__()
        self.generator, self.loader, self.epochs, self.file, self.done = generator, loader, epochs, file, Bool()

    def run(self) -> None:
        pictures = self.generator(self.random().standard_normal((8 * 12, SEEDS)))
        write_image_grid(self.file, pictures.reshape(8, 12, 28, 28, 1))
        print(f"epoch {self.loader.epoch}/{self.epochs}  wrote {self.file}")
        self.done.set(self.loader.epoch >= self.epochs)


def chain(*units: Unit) -> Unit:
    for first, second in itertools.pairwise(units):
        second.link_from(first)
    return units[-1]


def verdict(critic: Sequential, source: Unit, is_real: bool) -> list[Unit]:
    """The units that show the critic a batch, and send back the gradient of its answer."""
    loss = BinaryCrossEntropy().link_attrs(critic.link_attrs(source, ("input", "output")), ("input", "output"))
    loss.target = Array(np.full((BATCH, 1), is_real, np.float32))
    return [critic, loss, Backward(critic)]


def workflow(sheet: Path = Path("fashion_gan.png"), epochs: int = 6, rate: float = 5e-4) -> Workflow:
    generator = Sequential(
        FullyConnected(7 * 7 * 64), Reshape((7, 7, 64)), BatchNorm(), Relu(),
        Deconv(32, 4, stride=2, padding=1), BatchNorm(), Relu(),
        Deconv(1, 4, stride=2, padding=1), Sigmoid(), name="generator",
    )  # fmt: skip
    critic = Sequential(
        Conv(32, 4, stride=2, padding=1), LeakyRelu(0.2), Conv(64, 4, stride=2, padding=1), LeakyRelu(0.2),
        FullyConnected(1), name="critic",
    )  # fmt: skip
    flow, repeater, noise = Workflow(), Repeater(), Noise()
    loader = Loader(load_dataset("fashion-mnist").reconstruction(), BATCH)
    generator.link_attrs(noise, ("input", "output"))
    fakes = Identity(name="fakes").link_attrs(generator, ("input", "output"))  # no gradient goes back through it
    train_critic, train_generator = (Adam(rate, betas=(0.5, 0.999)) for _ in range(2))
    train_critic.parameters, train_generator.parameters = critic.parameters(), generator.parameters()

    # Twins share the critic's weights: the gradients of the first two add up, and the frozen one leaves them alone.
    chain(
        repeater, loader, noise, generator, fakes,
        *verdict(critic, loader, True), *verdict(critic.twin(), fakes, False), train_critic,
        *verdict(critic.twin().freeze(), generator, True), Backward(generator), train_generator,
    )  # fmt: skip
    drawing = Sheet(generator, loader, epochs, sheet).link_from(loader)
    noise.gate_block, drawing.gate_block = ~loader.training, loader.training
    drawing.gate_skip = ~loader.pass_ended
    repeater.link_from(flow.start_point, train_generator, drawing)
    flow.end_point.link_from(drawing)
    repeater.gate_block, flow.end_point.gate_block = drawing.done, ~drawing.done
    return flow
