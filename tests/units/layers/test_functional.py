"""`functional_call` and `weights_of`: each sample's gradient, and ensembles."""

import numpy as np
import pytest

from tests.backends import open_backend
from veles_lite import BadFormatError, GraphError, grad, jit, ops, vmap
from veles_lite import units as u
from veles_lite.testing import assert_close
from veles_lite.units import functional_call, weights_of

RNG = np.random.default_rng(0)
IMAGES, STEPS = RNG.standard_normal((4, 6, 6, 2), np.float32), RNG.standard_normal((4, 5, 4), np.float32)
TOKENS = u.Sequences([RNG.integers(9, size=length) for length in (3, 5, 1, 4)])
NETS = {
    "images": (lambda: [u.Conv(4, padding=1), u.Relu(), u.MaxPooling(2), u.GroupNorm(2), u.FullyConnected(3)], IMAGES),
    "autoencoder": (lambda: [u.Conv(3), pool := u.MaxPooling(2), u.Depooling(pool), u.Deconv(2)], IMAGES),
    "steps": (lambda: [u.GRU(4), u.Residual(u.LSTM(4, reverse=True)), u.TransformerBlock(2), u.Tanh()], STEPS),
    "pooled": (lambda: [u.Embedding(9, 4), u.Conv(3, 1), u.BatchNorm(), u.MaxPooling(2, ceil_mode=True)], TOKENS),
    "tokens": (lambda: [u.Embedding(9, 4), u.Conv(4, padding=1), u.TransformerBlock(2), u.GRU(3, "last")], TOKENS),
}


def energy(y):
    return ops.sum(ops.sin(y))


def flat(arrays):
    return np.concatenate([np.ravel(array) for array in arrays])


def on(*labels):
    return pytest.mark.parametrize("label", ["numpy", *(pytest.param(own, marks=pytest.mark.slow) for own in labels)])


@on("cpu")
@pytest.mark.parametrize("name", ["images", "autoencoder", "steps"])
def test_each_samples_gradient_is_what_backward_gives_for_it_alone(name, label):
    layers, x = NETS[name]
    net = u.Sequential(*layers())
    slopes = vmap(grad(lambda weights, x: energy(functional_call(net, weights, x[None]))), (None, 0))
    found = jit(slopes, device=open_backend(label))(weights := weights_of(net, x), x)
    for place, sample in enumerate(x):
        net.backward(np.cos(net(sample[None], "numpy")))
        expected = flat(array.gradient for array in weights.values())
        assert_close(flat(np.asarray(found[path])[place] for path in weights), expected)


@on("cpu")
@pytest.mark.parametrize("name", [*NETS, "statistics"])
def test_an_ensemble_trains_as_its_members_do_alone(name, label):
    normed = lambda: [u.Conv(3).freeze(), u.BatchNorm(), u.Tanh(), u.FullyConnected(2)]  # noqa: E731
    layers, x = NETS.get(name, (normed, IMAGES))
    nets = [u.Sequential(*layers()) for _ in range(3)]
    weights, optimizer = weights_of(nets, x), u.SGD(0.02, weight_decay=0.5)
    members = vmap(lambda weights, x: functional_call(nets[0], weights, x), (0, None))
    learn = jit(lambda x: optimizer.minimize(energy(members(weights, x)), weights), device=open_backend(label))
    before = flat(weights_of(nets[0]).values())
    learn(x), learn(x)
    assert np.array_equal(flat(weights_of(nets[0]).values()), before)
    for net in nets:
        own = u.SGD(0.02, weight_decay=0.5)
        alone = jit(lambda x, net=net, own=own: own.minimize(energy(net(x)), net), device="numpy")
        alone(x), alone(x)
    assert_close(flat(weights.values()), flat(weights_of(nets).values()))


def test_members_get_first_weights_of_their_own():
    stacked = weights_of([u.Sequential(u.FullyConnected(3)) for _ in range(4)], IMAGES)["0/weights"].read()
    assert len(np.unique(stacked, axis=0)) == 4


def test_weights_that_are_not_given_are_the_layers_own_and_shared_ones_come_once():
    net, x = u.Sequential(dense := u.FullyConnected(4), dense.twin()), STEPS[0]
    assert [*weights_of(net, x)] == ["0/weights", "0/bias"]
    y = jit(lambda: functional_call(net, {"0/weights": np.eye(4)}, x), device="numpy")()
    assert_close(np.asarray(y), x + 2 * dense.bias.read())


def test_what_layers_add_to_the_loss_counts_for_each_member():
    class Penalized(u.Layer):
        def forward(self, x):
            gain = self.parameter("gain", 1, init=lambda random, shape: random.uniform(1, 2, shape))
            self.add_loss("size", gain[0] ** 2)
            return gain * x

    layers, x = [Penalized(), Penalized()], np.ones((1, 1), np.float32)
    weights, optimizer = weights_of(layers, x), u.SGD(0.1)
    gains = weights["gain"].read()
    members = vmap(lambda weights: functional_call(layers[0], weights, x))
    total = jit(lambda: optimizer.minimize(members(weights).mean(), weights), device="numpy")()
    assert_close(float(total), (gains + gains**2).mean())
    assert_close(weights["gain"].read(), gains - 0.1 * (1 + 2 * gains) / 2)


def test_mistakes_are_named():
    class Own(u.Layer):
        STATE = TRAINED = ("gain",)

        def numpy_forward(self, x):
            return self.gain.read() * x

    def call(network, weights):
        return jit(lambda weights: functional_call(network, weights, STEPS), device="numpy")(weights)

    dense, norm, own = u.FullyConnected(3), u.BatchNorm(), Own()
    own.gain.write(np.float32([2]))
    cases = {
        "has no weights yet": lambda: weights_of(dense),
        "takes a layer or a network, not 3": lambda: weights_of([dense, 3]),
        "must be alike": lambda: weights_of([dense, u.FullyConnected(2)], STEPS),
        r"keys among \['weights', 'bias'\], not \['gain'\]": lambda: call(dense, {"gain": 1.0}),
        "Stacked weights need vmap": lambda: call(dense, weights_of([dense, dense])),
        "updates its running_mean": lambda: call(norm, weights_of(norm, STEPS)),
        "backends of its own": lambda: call(own, weights_of(own)),
    }
    for message, mistake in cases.items():
        with pytest.raises(BadFormatError, match=message):
            mistake()
    with pytest.raises(GraphError, match="under jit, grad or vmap"):
        functional_call(dense, weights_of(dense), STEPS)
