"""Layers that hold arrays of a batch's size, in runs whose last batch is smaller."""

import pickle
from pathlib import Path

import numpy as np
import pytest

from tests.units.layers.own_layers import Gain
from tests.units.training.test_training import losses
from veles_lite import jit
from veles_lite import units as u
from veles_lite.kernels.launch import Launch
from veles_lite.testing import assert_close

X = np.random.default_rng(0).random((11, 4, 4, 2), np.float32)


class KernelGain(u.Layer):
    """What Gain computes."""

    STATE = TRAINED = ("gains",)

    def output_shape(self, shape):
        if not self.gains.allocated:
            self.gains.write(np.ones(shape[-1], self.dtype))
        return shape

    def numpy_forward(self, x):
        return x * self.gains.read()

    def numpy_backward(self, dy):
        self.gains.gradient.write((self.input.read() * dy).reshape(-1, self.gains.size).sum(axis=0))
        return dy * self.gains.read()

    def forward_launches(self, target):
        yield self.launch("apply", [self.input, self.gains], self.output)

    def backward_launches(self, target):
        yield self.launch("gather", [self.input, self.output.gradient], self.gains.gradient)
        if self.input_gradient is not None:
            yield self.launch("apply", [self.output.gradient, self.gains], self.input_gradient)

    def launch(self, kernel, reads, result):
        constants = {"ROWS": self.input.size // self.gains.size, "CHANNELS": self.gains.size}
        file = Path(__file__).with_name("gain.cl")
        return Launch(file, kernel, grid=result.size, reads=reads, writes=[result], constants=constants)


class Holder(u.Layer):
    def __init__(self, inner):
        super().__init__(name="holder")
        self.inner = inner

    def forward(self, x):
        return self.inner(x)


def fitted(layers, device, batch_size=4):
    training = u.Training(u.Dataset(X, X), layers, u.MeanSquaredError(), u.SGD(0.1), epochs=2, batch_size=batch_size)
    return losses(training.fit(device))


@pytest.mark.parametrize("wrap", [lambda layer: layer, Holder])
def test_kernels_of_its_own(device, wrap):
    assert_close(fitted([u.Conv(2, 1), wrap(KernelGain())], device), fitted([u.Conv(2, 1), Gain()], "numpy"))


@pytest.mark.parametrize("between", [u.Identity, KernelGain])
def test_depooling(device, between):
    def layers():
        return [
            pool := u.MaxPooling(2),
            u.Conv(2, 1).freeze(),
            between().freeze(),
            u.Depooling(pool),
            u.PRelu().freeze(),
        ]

    assert_close(fitted(layers(), device), fitted(layers(), "numpy", batch_size=11))


@pytest.mark.parametrize("wrap", [lambda layer: layer, Holder, u.Sequential])
def test_calls_on_kernels_of_its_own_go_back_and_forth_between_sizes(device, wrap):
    layer = wrap(gain := KernelGain())
    gain.gains.write(np.float32([2, 3]))
    for x in (X, X[:3], X, X[3:6]):
        assert_close(layer(x, device), x * [2, 3])
        assert_close(layer.backward(x), x * [2, 3])
        assert_close(gain.gains.gradient.read(), (x * x).sum((0, 1, 2)))


def test_a_jit_function_carries_a_memory_on(device):
    layer, x = u.LSTM(3), X[:, 0]
    start, go_on = jit(lambda x: layer(x), device=device), jit(lambda x: layer(x, carry=True), device=device)
    for rows in (11, 3, 11):
        steps = [start(x[:rows, :2]), go_on(x[:rows, 2:3]), go_on(x[:rows, 3:])]
        assert_close(np.concatenate(steps, axis=1), layer.twin()(x[:rows], "numpy"))


def test_a_copy_of_an_augmentation_leaves_its_workflow_behind():
    fitted([flip := u.RandomFlip(), u.Mixup(), u.Conv(2, 1)], "numpy")
    stored = pickle.dumps(flip)
    assert b"Loader" not in stored
    assert np.array_equal(pickle.loads(stored)(X, "numpy"), flip(X, "numpy", training=True))
