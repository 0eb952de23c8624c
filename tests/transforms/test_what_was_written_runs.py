"""What a user wrote is what runs: no setting, argument, override or sample is dropped on the way through a trace."""

import sys

import numpy as np
import onnxruntime
import pytest

from veles_lite import Array, OpsUnit, Unit, VelesError, Workflow, ops
from veles_lite.testing import assert_close
from veles_lite.transforms.cache import Cache
from veles_lite.units import (
    SGD,
    Dataset,
    Dropout,
    FullyConnected,
    Layer,
    Loader,
    MeanSquaredError,
    Relu,
    Sequential,
    Training,
    load_model,
)

X = np.random.default_rng(0).standard_normal((5, 4), np.float32)
Y = X[:, :2]


@pytest.fixture(params=["numpy", "cpu"])
def host(request):
    return request.getfixturevalue("cpu") if request.param == "cpu" else "numpy"


def regression(*layers, y=Y, optimizer=None, epochs=1):
    """An epoch is one step, on a batch that the samples don't fill."""
    data, optimizer = Dataset((X, y), (X, y)), optimizer or SGD(0.1)
    return Training(data, [*layers], MeanSquaredError(), optimizer, epochs=epochs, batch_size=8, monitor="epoch")


def dense():
    layer = FullyConnected(2, bias=False)
    layer.weights.write(np.ones((4, 2), np.float32))
    return layer


def dense_gradient():
    """Of the squared error, at the weights of `dense`."""
    return X.T @ (X @ np.ones((4, 2)) - Y) * 2 / Y.size


class Formula(Layer):
    """Computes `function(self, x)`, and holds the other keywords as attributes."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.function(self, x)


def gained(layer, x):
    return x * layer.parameter("gains", x.shape[-1:], init=1.0)


# Settings that change


def test_a_linked_number_is_read_at_each_firing(host):
    class Source(Unit):
        def run(self):
            self.gain += 2

    class Scale(OpsUnit):
        def forward(self, frame):
            return frame * self.gain

    flow, source = Workflow(), Source()
    source.gain, source.frame = 1.0, Array(X)
    scale = Scale().link_from(source.link_from(flow.start_point)).link_attrs(source, "frame", "gain")
    flow.end_point.link_from(scale)
    flow.initialize(host)
    for gain in (3, 5, 7):
        flow.run()
        assert_close(scale.output.read(), gain * X)


def test_a_setting_that_a_callback_changes_takes_effect(host):
    scaled = Formula(lambda self, x: x * self.factor, factor=1.0)
    training = regression(dense(), scaled, optimizer=SGD(0), epochs=3)
    history = training.fit(host, callback=lambda epoch: setattr(scaled, "factor", epoch["epoch"] + 1.0))
    losses = [np.mean((factor * X @ np.ones((4, 2)) - Y) ** 2) for factor in (1, 2, 3, 4)]
    assert [epoch["validation_loss"] for epoch in history] == pytest.approx(losses[:3], rel=1e-5)
    assert training.evaluate((X, Y)).loss == pytest.approx(losses[3], rel=1e-5)


# Arguments of calls


@pytest.mark.parametrize("call", [lambda self, x: self.inner(x, x > 0), lambda self, x: self.inner(x, mask=x > 0)])
def test_a_second_argument_reaches_a_sub_layer(host, call):
    class Masked(Layer):
        def forward(self, x, mask=None):
            return x if mask is None else x * mask

    assert_close(Formula(call, inner=Masked())(X, host), np.maximum(X, 0))


def test_an_input_that_is_given_by_keyword_has_a_gradient(host):
    layer = dense()
    assert_close(layer(x=X, device=host), X @ np.ones((4, 2)))
    assert_close(layer.backward(Y), Y @ np.ones((2, 4)))


def test_a_sub_layer_takes_the_mode_of_its_call(host):
    teacher = Formula(lambda self, x: self.drop(x, training=False), drop=Dropout(0.5))
    sampler = Formula(lambda self, x: self.drop(x, training=True), drop=Dropout(0.5))
    assert_close(teacher(X, host, training=True), X)
    assert {*(sampler(X, host, training=False) / X).flat} == {0, 2}


# The size of the batch


@pytest.mark.parametrize(
    "formula",
    [
        lambda xp, x: x + xp.flip(x, 0),
        lambda xp, x: x * xp.roll(x, -1, 0),
        lambda xp, x: x @ (x.T @ x / (x.shape[0] - 1)),
    ],
    ids=["flip", "roll", "covariance"],
)
def test_numpy_idioms_over_a_short_batch_are_right(host, formula):
    training = regression(Formula(lambda _, x: formula(ops, x)), y=formula(np, X))
    training.initialize(host)
    assert_close(training.predict(X), formula(np, X))


def test_len_counts_the_samples_of_a_short_batch_when_wired_by_hand(host):
    flow, centre = Workflow(), Formula(lambda _, x: x - x.sum(0) / len(x))
    loader = Loader(Dataset((X, Y), (X, Y)), batch_size=3, shuffle=False).link_from(flow.start_point)
    flow.end_point.link_from(centre.link_from(loader).link_attrs(loader, ("input", "output")))
    flow.initialize(host)
    for batch in (X[:3], X[3:], X[:3]):
        flow.run()
        assert_close(centre.output.read(), batch - batch.mean(0))


def test_len_in_a_shape_exports_for_any_batch(tmp_path):
    training = regression(Formula(lambda self, x: ops.ones((len(x), 2)) + self.inner(x), inner=dense()))
    training.initialize("numpy")
    training.as_model().export(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for x in (X[:1], X):
        assert_close(session.run(None, {"input": x})[0], 1 + x @ np.ones((4, 2)))


# What trains


@pytest.mark.parametrize("name", ["input", "output", "state", "frozen"])
def test_a_sub_layer_trains_under_a_name_that_layers_have_too(host, name):
    inner = dense()
    regression(Formula(lambda self, x: getattr(self, name)(x), **{name: inner})).fit(host)
    assert_close(inner.weights.read(), 1 - 0.1 * dense_gradient())


def test_a_part_of_a_frozen_layer_can_be_unfrozen(host):
    first, last = Formula(gained), dense()
    backbone = Formula(lambda self, x: self.last(self.first(x)), first=first, last=last).freeze()
    last.freeze(False)
    regression(backbone).fit(host)
    assert (first.gains.read() == 1).all()
    assert_close(last.weights.read(), 1 - 0.1 * dense_gradient())


def test_shared_weights_that_are_declared_untrainable_stay(host):
    base = dense()
    adapter = Formula(lambda self, x: gained(self, x @ self.parameter("base", (4, 2), init=0, trainable=False)))
    adapter.base = base.weights
    regression(adapter).fit(host)
    assert (base.weights.read() == 1).all()
    assert_close(adapter.gains.read(), 1 - 0.1 * dense_gradient().sum(0))


def test_parameters_that_are_listed_before_the_first_call_train(host):
    network, optimizer = Sequential(dense(), gain := Formula(gained)), SGD(0.1)
    optimizer.parameters = network.parameters()
    network.backward(np.ones_like(y := network(X, host)))
    optimizer.initialize(host)
    optimizer.run()
    assert_close(gain.gains.read(), 1 - 0.1 * y.sum(0))


def test_an_optimizers_own_direction_is_followed(host):
    class Sign(SGD):
        def direction(self, gradient, moments, corrections):
            return ops.sign(gradient)

    regression(layer := dense(), optimizer=Sign(0.1)).fit(host)
    assert_close(layer.weights.read(), 1 - 0.1 * np.sign(dense_gradient()))


def test_first_weights_follow_from_a_networks_name():
    first, second, again = (Sequential(FullyConnected(2), name=name)(X, "numpy") for name in ("a", "b", "a"))
    assert (first != second).all()
    assert (first == again).all()


# Snapshots


def test_resuming_refuses_a_changed_forward(tmp_path):
    def fit(function, epochs):
        class Gate(Layer):
            def forward(self, x):
                return function(x)

        return regression(dense(), Gate(), epochs=epochs).fit("numpy", out=tmp_path, resume=True)

    fit(ops.tanh, 1)
    with pytest.raises(VelesError, match="gate1"):
        fit(ops.cos, 2)
    assert len(fit(ops.tanh, 2)) == 2


def test_a_layer_whose_constructor_takes_a_layer_loads(tmp_path):
    class Doubled(Layer):
        def __init__(self, base):
            super().__init__()
            self.base = base

        def forward(self, x):
            return 2 * self.base(x)

    training = regression(Doubled(base := dense()))
    training.fit("numpy")
    training.save(tmp_path / "model.safetensors")
    assert_close(load_model(tmp_path / "model.safetensors", "numpy").predict(X), 2 * X @ base.weights.read())


# What tracing costs, counted so that no clock is needed


def test_calls_of_two_shapes_in_turn_compile_once_each(host, monkeypatch):
    network, compiled, real = Sequential(FullyConnected(3), Relu(), FullyConnected(2)), [], Cache.compile
    monkeypatch.setattr(Cache, "compile", lambda *arguments: compiled.append(1) or real(*arguments))
    for _ in range(3):
        network.backward(y := network(X, host))
        assert_close(network.one(X[0]), y[0])
    assert len(compiled) == 2


def test_the_work_of_initializing_is_linear_in_the_sub_layers():
    def deep(layer, x):
        for step in layer.steps:
            x = x + step(x)
        return x

    def python_calls(count):
        training, events = regression(Formula(deep, steps=[FullyConnected(4) for _ in range(count)]), y=X), []
        sys.setprofile(lambda frame, event, argument: events.append(event))
        try:
            training.initialize("numpy")
        finally:
            sys.setprofile(None)
        return events.count("call")

    python_calls(1)  # imports and caches
    assert python_calls(64) < 10 * python_calls(8)
