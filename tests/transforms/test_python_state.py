"""Python's state around compiled code: flags, containers, modes and copies."""

import collections
import copy

import numpy as np
import pytest

from veles_lite import Array, BadFormatError, jit
from veles_lite import units as u
from veles_lite.testing import assert_close

X = np.random.default_rng(0).standard_normal((8, 4), np.float32)


def test_saving_a_net_leaves_its_step_in_training():
    net, optimizer = u.Sequential(u.FullyConnected(4), u.BatchNorm()), u.SGD(0.01)
    step = jit(lambda x: optimizer.minimize(((net(x) - x) ** 2).mean(), net), device="numpy")
    step(X)
    u.Training(u.Dataset((X, X)), net, u.MeanSquaredError()).initialize("numpy")
    before = net[1].running_mean.read()
    step(X[:7])
    assert not np.array_equal(net[1].running_mean.read(), before)


def test_a_network_in_a_loss_acts_as_in_evaluation():
    teacher, student = u.Sequential(u.BatchNorm(), u.Dropout(0.5)), u.FullyConnected(4)
    taught = teacher(X + 9, "numpy", training=False)

    class Distilling(u.Loss):
        def forward(self, output, target):
            return (output - teacher(target)) ** 2

    history = u.Training(u.Dataset((X, X), (X + 9, X + 9)), student, Distilling(), u.SGD(0), epochs=2).fit("numpy")
    assert_close([epoch["validation_loss"] for epoch in history], [np.mean((student(X + 9) - taught) ** 2)] * 2)


@pytest.mark.parametrize(
    "batch", [np.ones((2, 3), np.float32), u.Sequences([np.ones(3, np.float32), np.ones(1, np.float32)])]
)
def test_a_flag_of_the_first_call_serves_that_call(batch):
    state, mean = {"first": True}, Array.zeros([])

    @jit(device="numpy")
    def average(x, factor):
        mean.write(factor * x.max() if state["first"] else 0.9 * mean + 0.1 * factor * x.max())
        state["first"] = False
        return mean

    assert_close([float(average(batch, factor)) for factor in (1.0, 2.0, 3.0)], [1, 1.1, 1.29])


def test_state_that_the_first_call_makes_is_set_only_then():
    state = {"total": None}

    @jit(device="numpy")
    def add(x):
        if state["total"] is None:
            state["total"] = Array.zeros([])
            state["total"].write(x)
        else:
            state["total"].write(state["total"] + x)
        return state["total"]

    assert [float(add(x)) for x in (1.0, 2.0, 3.0)] == [1, 3, 6]


def test_a_layer_may_not_write_an_array_under_such_a_flag():
    class Centring(u.Layer):
        def __init__(self):
            super().__init__()
            self.centre, self.is_ready = Array.zeros([4]), False

        def forward(self, x):
            if not self.is_ready:
                self.centre.write(x.mean(0))
                self.is_ready = True
            return x - self.centre

    with pytest.raises(BadFormatError, match="flips is_ready"):
        Centring()(X, "numpy")


def test_a_number_derived_from_an_annealed_one_is_a_plain_number(tmp_path):
    class Annealed(u.Layer):
        beta = 1.0

        def forward(self, x):
            self.scale = 2 * self.beta
            return x * self.scale

    layer = Annealed()
    training = u.Training(u.Dataset((X, X)), [u.FullyConnected(4), layer], u.MeanSquaredError(), epochs=4)
    training.fit("numpy", out=tmp_path, callback=lambda epoch: setattr(layer, "beta", epoch["epoch"] / 7))
    assert type(layer.scale) is float
    assert_close(layer(X), X * 8 / 7)


@pytest.mark.parametrize("kind", [collections.UserDict, collections.ChainMap, collections.OrderedDict])
def test_the_items_of_other_mappings_are_guarded(kind):
    settings = kind({"gain": 1.0})
    scaled = jit(lambda x: x * settings["gain"], device="numpy")
    scaled(1.0)
    settings["gain"] = 2.0
    assert float(scaled(1.0)) == 2


def test_the_attributes_of_a_dict_are_guarded():
    settings = type("Settings", (dict,), {})()
    settings.gain = 1.0
    scaled = jit(lambda x: x * settings.gain, device="numpy")
    scaled(1.0)
    settings.gain = 2.0
    assert float(scaled(1.0)) == 2


def test_loss_weights_may_change_during_a_run():
    class Twice(u.Layer):
        def forward(self, x):
            return {"a": x, "b": x}

    losses = {"a": u.MeanSquaredError(), "b": u.MeanSquaredError()}
    training = u.Training(u.Dataset((X, X), (X, X)), [u.FullyConnected(4), Twice()], losses, u.SGD(0), epochs=2)
    gradients = []

    def reweigh(epoch):
        gradients.append(training.layers[0].weights.gradient.read())
        training.loss.loss_weights["b"] = 5.0

    first, second = training.fit("numpy", callback=reweigh)
    assert_close(second["validation_loss"], 3 * first["validation_loss"])
    assert_close(gradients[1], 3 * gradients[0])


class Agent:
    def __init__(self, device):
        self.net, self.optimizer = u.FullyConnected(2), u.SGD(0.1)
        self.step = jit(self.learn, device=device)

    def learn(self, x):
        return self.optimizer.minimize((self.net(x) ** 2).mean(), self.net)


def test_a_copy_of_a_function_trains_its_own_weights(cpu):
    agent = Agent(cpu)
    agent.step(X)
    other, before = copy.deepcopy(agent), agent.net.weights.read()
    other.step(X)
    assert np.array_equal(agent.net.weights.read(), before)
    agent.step(X)
    assert np.array_equal(agent.net.weights.read(), other.net.weights.read())
