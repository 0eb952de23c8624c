"""`Optimizer.minimize` in a `jit` function."""

import numpy as np
import pytest

from tests.backends import EVERY_BACKEND, open_backend
from veles_lite import Array, BadFormatError, GraphError, jit, ops
from veles_lite import units as u
from veles_lite.testing import assert_close

X, Y = np.random.default_rng(0).standard_normal((20, 5), np.float32), np.arange(20) % 3


class Sparse(u.Layer):
    def __init__(self):
        super().__init__()
        self.dense = u.FullyConnected(4).tune(rate_factor=0.5)

    def forward(self, x):
        y = ops.tanh(self.dense(x)) * self.parameter("gains", 4, init=1.0)
        self.add_loss("activity", 0.3 * y * y)
        return y


def make_layers():
    return [
        u.FullyConnected(6).freeze(),
        Sparse().tune(rate_factor=3, weight_decay=0.2),
        u.BatchNorm(),
        u.FullyConnected(3).tune(weight_decay=0),
    ]


def on_numpy(function):
    return jit(function, device="numpy")


@pytest.mark.parametrize(
    ("label", "make_optimizer"),
    [
        *((label, lambda: u.AdamW(u.Cosine(0.05), epsilon=1e-3, clip_norm=0.5)) for label in EVERY_BACKEND),
        ("numpy", lambda: u.SGD(u.Warmup(0.1), 0.9, weight_decay=0.1)),
        ("numpy", lambda: u.RMSprop(0.01, epsilon=1e-3)),
    ],
)
def test_a_loop_of_ones_own_gives_what_training_does(label, make_optimizer):
    data, loss = u.Dataset((X, Y), (X, Y)), u.SoftmaxCrossEntropy()
    training = u.Training(
        data, make_layers(), u.SoftmaxCrossEntropy(), make_optimizer(), epochs=1, batch_size=8, shuffle=False
    )
    training.initialize("numpy")
    net, optimizer = u.Sequential(*make_layers()), make_optimizer()
    optimizer.steps_per_epoch, optimizer.epochs = 3, 1
    net(X, "numpy", training=False)
    pairs = [
        (array, theirs.state()[name])
        for ours, theirs in zip(net.layers, training.layers, strict=True)
        for name, array in ours.state().items()
    ]
    for ours, theirs in pairs:
        ours.write(theirs.read())
    training.run()
    step = jit(lambda x, y: optimizer.minimize(loss(net(x), y), net), device=open_backend(label))
    losses = [step(X[start : start + 8], Y[start : start + 8]) for start in (0, 8, 16)]
    for ours, theirs in pairs:
        assert_close(ours.read(), theirs.read())
    assert_close(np.average(np.array(losses), weights=[8, 8, 4]), training.decision.history[0]["train_loss"])


def test_plain_arrays_are_parameters_and_every_use_counts():
    class Shift(u.Layer):
        def forward(self, x):
            return x + offset

    offset, unused, layer, optimizer = Array(np.float32([1])), Array(np.float32([1])), Shift(), u.SGD(0.1)
    step = on_numpy(lambda x: optimizer.minimize(ops.sum(layer(x) + 2 * offset), {"a": offset, "b": [unused, offset]}))
    step(np.zeros((1, 1), np.float32))
    optimizer.rate = 1.0
    step(np.zeros((1, 1), np.float32))
    assert_close(np.array([offset.read(), unused.read()]), np.array([[1 - 0.3 - 3], [1]]))
    assert len(step.programs) == 1 and optimizer.step == 2


def test_added_losses_count_only_from_the_calls_that_the_loss_comes_from():
    layer, optimizer = Sparse(), u.SGD(0)

    @on_numpy
    def step(x):
        target, y = ops.stop_gradient(layer(3 * x)), layer(x)
        return optimizer.minimize(loss := ops.mean((y - target) ** 2), layer) - loss, y

    added, y = step(X)
    assert_close(float(added), 0.3 * np.mean(np.asarray(y) ** 2))


def test_each_of_two_optimizers_trains_its_own_and_sees_the_others_step():
    a, b, first, second = Array(np.float32(1)), Array(np.float32(2)), u.SGD(0.1), u.SGD(0.5)
    on_numpy(lambda: (first.minimize(a * b, a), second.minimize(a * b, b)))()
    assert_close(np.array([a.read(), b.read()]), np.array([0.8, 1.6]))


def test_freezing_and_tuning_take_effect_at_the_next_call():
    net, optimizer = u.Sequential(u.FullyConnected(2), u.FullyConnected(1)), u.SGD(0.01)
    step = on_numpy(lambda x: optimizer.minimize(ops.mean(net(x) ** 2), net))

    def moving():
        before = [layer.weights.read() for layer in net.layers]
        step(X)
        return [bool((layer.weights.read() != old).any()) for layer, old in zip(net.layers, before, strict=True)]

    step(X)
    net[0].freeze()
    assert moving() == [False, True]
    net[0].freeze(False)
    net[1].tune(rate_factor=0)
    assert moving() == [True, False]
    assert len(step.programs) == 3


def test_parameters_that_were_listed_before_they_existed_are_trained():
    layer, optimizer = Sparse(), u.SGD(0.1)
    listed = layer.parameters()
    on_numpy(lambda x: optimizer.minimize(ops.mean(layer(x)), listed))(X)
    assert (layer.gains.read() != 1).all()


def test_progress_can_be_saved_and_resumed():
    weights, optimizer = Array(X[0]), u.Adam(0.1)
    step = on_numpy(lambda: optimizer.minimize(ops.sum(weights**2), weights))
    step()
    progress, saved = optimizer.saved_progress(), weights.read()
    expected = [float(step()) for _ in range(3)]
    optimizer.resume_from(**progress)
    weights.write(saved)
    assert [float(step()) for _ in range(3)] == expected


def test_misuse_is_refused():
    w, other, sgd, scheduled = Array(X[0]), Array(X[1]), u.SGD(), u.SGD(u.Cosine(0.1))
    cases = {
        "Take a sum or a mean": lambda x: sgd.minimize(w * x, w),
        "depends on none": lambda x: sgd.minimize(ops.sum(w * x), other),
        "can't be arguments": lambda x: sgd.minimize(ops.sum(w * x), x),
        "Arrays of floats": lambda x: sgd.minimize(ops.sum(w * x), X),
        "steps_per_epoch and epochs": lambda x: scheduled.minimize(ops.sum(w * x), w),
        "outside the function": lambda x: u.Adam().minimize(ops.sum(w * x), w),
    }
    for message, function in cases.items():
        with pytest.raises((BadFormatError, GraphError), match=message):
            on_numpy(function)(X[2])
    with pytest.raises(GraphError, match="only in a jit function"):
        sgd.minimize(1.0, w)
    assert np.array_equal(w.read(), X[0])
