"""Kohonen's map, the Boltzmann machine and stochastic pooling, against references."""

import itertools

import numpy as np
import pytest
from minisom import MiniSom
from sklearn.neural_network import BernoulliRBM

from veles_lite import Array
from veles_lite import units as u
from veles_lite.testing import assert_close

RANDOM = np.random.default_rng(0)


def ready(device, layer, x, *rules):
    layer.input = u.Tensor(np.float32(x))
    for unit in (layer, *rules):
        unit.initialize(device)
    return [layer, *rules]


def fire(units):
    for unit in units:
        unit.run()


def test_with_a_batch_of_one_the_map_learns_as_minisom_does(device):
    som, x = u.KohonenMap(4, 5), RANDOM.random((12, 3))
    units = ready(device, som, x[:1], trainer := u.KohonenTrainer(som, 12, rate=(0.5, 0.1), radius=(2, 0.5)))
    theirs = MiniSom(4, 5, 3)
    theirs.get_weights()[:] = som.weights.read()
    for step, sample in enumerate(x):
        som.input.write(sample[None])
        fire(units)
        assert_close(som.output.read()[0], theirs.activate(sample) ** 2)
        assert divmod(trainer.winners.read()[0], 5) == theirs.winner(sample)
        theirs._learning_rate, theirs._sigma = 0.5 * 0.2 ** (step / 11), 2 * 0.25 ** (step / 11)
        theirs.update(sample, theirs.winner(sample), 0, 1)
    assert_close(som.weights.read(), theirs.get_weights())


def test_with_a_narrow_radius_a_batch_moves_each_prototype_to_its_samples_mean():
    som, x = u.KohonenMap(1, 2), [[0.0], [1], [9], [12]]
    som.weights.write([[[2.0], [8]]])
    fire(ready("numpy", som, x, u.KohonenTrainer(som, rate=(1, 1), radius=(0.1, 0.1))))
    assert_close(som.weights.read().ravel(), [0.5, 10.5])


def machine():
    rbm, random = u.RestrictedBoltzmann(2), np.random.default_rng(1)
    for name, shape in (("weights", (3, 2)), ("hidden_bias", 2), ("visible_bias", 3)):
        getattr(rbm, name).write(random.normal(size=shape).astype(np.float32))
    theirs = BernoulliRBM(2)
    theirs.components_, theirs.intercept_hidden_ = rbm.weights.read().T, rbm.hidden_bias.read()
    theirs.intercept_visible_ = rbm.visible_bias.read()
    return rbm, theirs


STATES = np.array([*itertools.product([0.0, 1], repeat=3)])


def test_a_long_chain_gives_the_likelihoods_own_gradient(cpu):
    (rbm, theirs), x = machine(), np.tile(STATES[[1, 6, 6, 3]], (5000, 1))
    _, gibbs, gradients = ready(cpu, rbm, x, g := u.GibbsStep(rbm, 20), u.ContrastiveDivergence(rbm, g))
    rbm.run()
    assert_close(rbm.output.read()[:4], theirs.transform(x[:4]))
    assert [gibbs.run() or bool(gibbs.done) for _ in range(20)] == [False] * 19 + [True]
    gradients.run()

    def cost():
        return theirs._free_energy(x[:4]).mean() + np.log(np.exp(-theirs._free_energy(STATES)).sum())

    chances = np.exp(-theirs._free_energy(STATES))
    drawn = np.bincount((gibbs.visible.read() @ [4, 2, 1]).astype(int)) / len(x)
    assert np.abs(drawn - chances / chances.sum()).max() < 0.01
    for ours, name in [
        (rbm.weights, "components_"),
        (rbm.hidden_bias, "intercept_hidden_"),
        (rbm.visible_bias, "intercept_visible_"),
    ]:
        centre = getattr(theirs, name).astype(float)
        for index in np.ndindex(centre.shape):
            setattr(theirs, name, moved := centre.copy())
            before, moved[index] = cost(), moved[index] + 1e-6
            assert ours.gradient.read().T[index] == pytest.approx((cost() - before) / 1e-6, abs=0.01)


def test_the_rules_follow_a_smaller_batch(device):
    def gradient(first):
        rbm, _ = machine()
        units = ready(device, rbm, first, gibbs := u.GibbsStep(rbm), u.ContrastiveDivergence(rbm, gibbs))
        fire(units)
        rbm.input.allocate((3, 3))
        rbm.input.write(STATES[2:5])
        fire(units)
        return rbm.weights.gradient.read()

    assert_close(gradient(STATES), gradient(STATES[:3]))


def test_each_chain_starts_from_the_batch():
    gibbs = u.GibbsStep(steps=2)
    # Each unit copies its partner, so a chain stays where it starts.
    gibbs.weights, gibbs.start = Array(80 * np.eye(2)), Array(np.eye(2))
    gibbs.hidden_bias = gibbs.visible_bias = Array(np.full(2, -40.0))
    gibbs.initialize("numpy")
    seen = []
    for start in (np.eye(2), 1 - np.eye(2), 1 - np.eye(2)):
        gibbs.start.write(start)
        gibbs.run()
        seen.append(gibbs.visible.read()[0, 0])
    assert seen == [1, 1, 0]


@pytest.mark.parametrize(
    ("kind", "window", "chances", "mean"),
    [
        (u.StochasticPooling, [1, 3, -5, 4], [1 / 8, 3 / 8, 0, 4 / 8], 26 / 8),
        (u.StochasticAbsPooling, [1, 3, -6, 0], [0.1, 0.3, 0.6, 0], -2.6),
        (u.StochasticPooling, [-3, -1, -2, -4], [0, 1, 0, 0], -1),
    ],
)
def test_a_stochastic_pool_draws_in_proportion_and_a_depooling_puts_back(device, kind, window, chances, mean):
    x, pool = np.tile(np.float32(window).reshape(1, 2, 2, 1), (10, 10, 10, 20)), kind(2)
    network = u.Sequential(pool, u.Depooling(pool))
    back = network(x, device, training=True)
    assert np.array_equal(back[back != 0], x[back != 0])
    assert np.abs((back != 0).reshape(10, 10, 2, 10, 2, 20).mean(axis=(0, 1, 3, 5)).ravel() - chances).max() < 0.015
    assert np.array_equal(network.backward(np.ones_like(x)) != 0, back != 0)
    likeliest = network(x, training=False)[0, :2, :2, 0].ravel()
    assert_close(likeliest, mean * (np.arange(4) == np.argmax(chances)))


def test_stochastic_pools_learn_and_export(tmp_path):
    data = u.load_dataset("digits")
    layers = [u.Conv(4), u.StochasticPooling(2), u.Conv(4, 1), u.StochasticAbsPooling(2, 1), u.FullyConnected(10)]
    training = u.Training(data, layers, u.SoftmaxCrossEntropy(), u.Adam(1e-2), epochs=4)
    assert training.fit("numpy")[-1]["validation_accuracy"] > 0.6
    training.as_model().export(tmp_path / "model.onnx")
    assert_close(u.load_model(tmp_path / "model.onnx", "numpy").predict(data.test.x), training.predict(data.test.x))


def test_a_stochastic_pool_never_draws_past_a_sequences_end(device):
    x = u.Sequences(np.ones((40, 4, 3), np.float32), [3] * 40)
    pool = u.Sequential(u.Sigmoid(), u.StochasticAbsPooling(3, 1, 1))
    assert_close(np.asarray(pool(x, device, training=True))[:, :3], np.full((40, 3, 3), 1 / (1 + np.exp(-1))))
