"""Networks written twice, in PyTorch and in our layers, and the kernels that a step of each launches."""

import numpy as np
import torch
from torch import nn

from veles_lite import jit, ops, units


class Residual(nn.Sequential):
    def forward(self, x):
        return torch.relu(super().forward(x) + x)


class OurResidual(units.Layer):
    def __init__(self, *layers):
        super().__init__()
        self.inner = units.Sequential(*layers)

    def forward(self, x):
        return ops.maximum(self.inner(x) + x, 0)


class Skip(nn.Sequential):
    def forward(self, x):
        return torch.cat([x, super().forward(x)], 1)


class OurSkip(OurResidual):
    def forward(self, x):
        return ops.concatenate([x, self.inner(x)], -1)


def cnn(width):
    theirs = [nn.Conv2d(3, width, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(width, 2 * width, 3, padding=1)]
    theirs += [nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Dropout(), nn.LazyLinear(10)]
    ours = [units.Conv(width, padding=1), units.Relu(), units.MaxPooling(2), units.Conv(2 * width, padding=1)]
    return theirs, [*ours, units.Relu(), units.MaxPooling(2), units.Dropout(), units.FullyConnected(10)]


def resnet(width):
    def normed(kernel, stride=1):
        return nn.LazyConv2d(width, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(width)

    def our_normed(kernel, stride=1):
        return units.Conv(width, kernel, stride, kernel // 2, bias=False), units.BatchNorm()

    theirs = [*normed(3, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1), Residual(*normed(3), nn.ReLU(True), *normed(1))]
    theirs += [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.LazyLinear(10)]
    ours = [*our_normed(3, 2), units.Relu(), units.MaxPooling(3, 2, 1)]
    ours += [OurResidual(*our_normed(3), units.Relu(), *our_normed(1)), units.GlobalAvgPooling()]
    return theirs, [*ours, units.FullyConnected(10)]


def separable(width):
    theirs = [
        nn.Conv2d(3, width, 1),
        nn.ReLU6(),
        nn.ZeroPad2d((0, 1, 0, 1)),
        nn.Conv2d(width, width, 3, 2, groups=width),
    ]
    ours = [units.Conv(width, 1), units.Clip(0, 6), units.Conv(width, 3, 2, ((0, 1), (0, 1)), groups=width)]
    theirs += [nn.GroupNorm(4, width), nn.SiLU(), nn.AvgPool2d(2)]
    return theirs, [*ours, units.GroupNorm(4), units.Silu(), units.AvgPooling(2)]


def unet(width):
    theirs = [nn.MaxPool2d(2), nn.Conv2d(width, width, 3, padding=1), nn.LeakyReLU(), nn.Upsample(scale_factor=2)]
    ours = [units.MaxPooling(2), units.Conv(width, padding=1), units.LeakyRelu(), units.Upsample(2)]
    theirs = [nn.Conv2d(3, width, 3, padding=1), Skip(*theirs), nn.ConvTranspose2d(2 * width, width, 2, 2)]
    return theirs, [units.Conv(width, padding=1), OurSkip(*ours), units.Deconv(width, 2, 2)]


TWINS = {make.__name__: make for make in (cnn, resnet, separable, unet)}


def steps(name, device, width=16, shape=(4, 16, 16, 3)):
    """A training step of each twin, and a batch. Both take images with their channels last."""
    theirs, ours = TWINS[name](width)
    module, x = nn.Sequential(*theirs), np.random.default_rng(0).standard_normal(shape, np.float32)
    module(images := torch.from_numpy(x).permute(0, 3, 1, 2))

    def step_of(net, order):
        optimizer = units.SGD(1e-6)

        def step(x):
            y = net(x.transpose(order), training=True)
            optimizer.minimize(ops.sum((y.transpose(np.argsort(order)) if y.ndim == 4 else y) ** 2), net)

        return jit(step, device=device)

    return step_of(units.from_torch(module, images), (0, 3, 1, 2)), step_of(units.Sequential(*ours), (0, 1, 2, 3)), x


def launches(function, *arguments):
    function(*arguments)
    (program,) = function.programs
    return [launch for step in program.executable.programs([0]) for launch in step.launches]
