"""Arithmetic on the padded time of sequences of unequal length is refused."""

import math

import numpy as np
import pytest

from veles_lite import GraphError, jit, ops
from veles_lite import units as u
from veles_lite.testing import assert_close
from veles_lite.units import SGD, FullyConnected, Layer, Sequences, Sequential

EQUAL = np.ones((9, 4, 2))
UNEQUAL = u.Sequences(EQUAL, [4, 2, 3] * 3)


def layer_of(function):
    return type("Own", (u.Layer,), {"forward": lambda self, x: function(x)})()


def fitted(function, x):
    layers = [layer_of(function), u.GlobalAvgPooling(), u.FullyConnected(1)]
    training = u.Training(u.Dataset((x, np.ones((9, 1)))), layers, u.MeanSquaredError(), epochs=1, batch_size=5)
    return training.fit("numpy")


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: x / math.sqrt(x.shape[1]), UNEQUAL),
        (lambda x: x / x.size, UNEQUAL),
        (lambda x: x * (ops.arange(x.shape[1]) < x.shape[1] - 1)[:, None], UNEQUAL),
        (lambda x: x[:, : x.shape[1] - 1], UNEQUAL),
        (lambda x: x[:, x.shape[1] // 4 :], UNEQUAL),
        (lambda x: x[:, : x.shape[1] // 2], u.Sequences(np.ones((9, 5, 2)), [5, 2, 3] * 3)),
        (lambda x: x / ops.sum(ops.arange(1, x.shape[1] + 1)), UNEQUAL),
        (lambda x: x * np.linspace(0, 1, x.shape[1])[:, None], UNEQUAL),
        (lambda x: ops.asarray(np.tri(x.shape[1])) @ x, UNEQUAL),
    ],
)
def test_arithmetic_on_the_padded_time_is_refused(function, x):
    with pytest.raises(GraphError, match="computes with a size that counts padding"):
        fitted(function, x)


def test_a_loss_may_not_compute_with_it_either():
    class Scaled(u.Loss):
        def forward(self, output, target):
            return ops.sum((output - target) ** 2, axis=1) / math.sqrt(output.shape[1])

    with pytest.raises(GraphError, match="computes with a size that counts padding"):
        u.Training(u.Dataset((UNEQUAL, UNEQUAL)), u.Tanh(), Scaled()).initialize("numpy")


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: x.reshape(len(x), 2, -1) / math.sqrt(x.shape[1]), EQUAL),
        (lambda x: x / len(x), UNEQUAL),
        (lambda x: x * np.random.default_rng().random(), UNEQUAL),
        (lambda x: x + np.sin(np.arange(x.shape[1]))[:, None] / x.shape[2], UNEQUAL),
        (lambda x: ops.where(np.tri(x.shape[1], dtype=bool), x @ x.mT, 0) @ x[:, : x.shape[1], :1], UNEQUAL),
        (lambda x: x * (ops.arange(len(x)) >= 0)[:, None, None], UNEQUAL),
    ],
)
def test_other_uses_of_sizes_are_not(function, x):
    assert len(fitted(function, x)) == 1


def test_the_steps_of_each_sequence_can_be_counted():
    counts = layer_of(lambda x: ops.sum(ops.ones_like(x), axis=1))(UNEQUAL, "numpy")
    assert_close(counts[:, 0], UNEQUAL.lengths)


class OverTheRoot(Layer):
    def forward(self, x):
        return ops.sum(x, axis=1) / math.sqrt(x.shape[1])


@pytest.mark.parametrize(
    "call",
    [
        lambda x: OverTheRoot()(x, "numpy"),
        lambda x: Sequential(OverTheRoot())(x, "numpy"),
        lambda x: jit(lambda x: OverTheRoot()(x), device="numpy")(x),
        lambda x: jit(lambda x: x.sum(1) / float(x.shape[1]), device="numpy")(x),
    ],
    ids=["a layer", "a network", "a layer in a function", "a function"],
)
def test_calls_refuse_it_too(call):
    x = np.ones((2, 4, 3), np.float32)
    assert np.asarray(call(x)).shape == (2, 3)
    with pytest.raises(GraphError, match="counts padding"):
        call(Sequences([x[0], x[1, :2]]))


def test_checking_a_step_on_sequences_trains_nothing(device):
    x, net, optimizer = (
        Sequences([np.ones((4, 1), np.float32), np.ones((2, 1), np.float32)]),
        FullyConnected(1),
        SGD(0.5),
    )
    net.weights.write([[3.0]])
    net.bias.write([0.0])
    step = jit(lambda x: optimizer.minimize(ops.mean(net(ops.mean(x, axis=1))), net), device=device)
    assert [float(step(x)) for _ in range(2)] == [3.0, 2.0]
