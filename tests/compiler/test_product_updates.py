"""An optimizer's step on a large matrix is the epilogue of its gradient's product, and gives the same results."""

from dataclasses import replace

import numpy as np
import pytest

from tests.backends import CPU_SHAPES, open_backend
from tests.compiler.test_row_updates import Adagrad, groups_of
from veles_lite import Array, Unit, jit, ops
from veles_lite import units as u
from veles_lite.compiler import product_updates
from veles_lite.compiler.sealing import is_sealed
from veles_lite.testing import assert_close

RANDOM = np.random.default_rng(0)
FIRST, SECOND = (RANDOM.standard_normal(shape, np.float32) / 16 for shape in [(259, 275), (275, 256)])
X, Y = RANDOM.standard_normal((3, 11, 259), np.float32), RANDOM.standard_normal((3, 11, 256), np.float32)


class Lars(u.Optimizer):
    """It needs all of a direction before its first entry."""

    moment_count = 1

    def direction(self, gradient, moments, corrections):
        moments[0] = 0.5 * moments[0] + gradient
        return moments[0] / ops.sqrt(ops.sum(moments[0] ** 2))


def trained(optimizer, device, dtype=np.float32, steps_a_call=1):
    first, second = Array(FIRST.astype(dtype)), Array(SECOND.astype(dtype))

    def learn(x, y):
        for _ in range(steps_a_call):
            optimizer.minimize(((ops.tanh(x @ first) @ second - y) ** 2).mean(), [first, second])
        return second.sum(axis=0)

    step = jit(learn, device=device)
    sums = [np.asarray(step(x.astype(dtype), y.astype(dtype))) for x, y in zip(X, Y, strict=True)]
    return step, [first.read(), second.read(), *sums, *optimizer.read_moments()]


def fused_products(function):
    return sum(group.takes_an_epilogue and is_sealed(group.scope) for group in groups_of(function))


def check(make, device, products, **options):
    step, results = trained(make(), device, **options)
    for actual, expected in zip(results, trained(make(), "numpy", **options)[1], strict=True):
        assert_close(actual, expected)
    assert fused_products(step) == products
    return step


@pytest.mark.parametrize(
    ("make", "products"),
    [
        (lambda: u.SGD(1.0), 2),
        (lambda: u.AdamW(0.01, epsilon=1e-3), 2),
        (lambda: Lars(1.0), 2),
        (lambda: Adagrad(0.01, weight_decay=1, clip_norm=0.1), 0),
    ],
    ids=["sgd", "adamw", "lars", "clipped"],
)
def test_a_step_gives_numpys_result(make, products, cpu):
    check(make, cpu, products)


def test_the_weights_and_the_moments_are_updated_in_place(cpu):
    step = check(lambda: u.SGD(1.0, 0.9), cpu, 2)
    assert sum(any(value.size >= SECOND.size for value in group.results) for group in groups_of(step)) == 2


@pytest.mark.slow
@pytest.mark.parametrize("label", CPU_SHAPES)
def test_every_width_of_vectors(label):
    check(lambda: u.SGD(1.0, 0.9), open_backend(label), 2)


def test_doubles(cpu):
    check(lambda: u.SGD(1.0, 0.9), cpu, 2, dtype=np.float64)


def test_a_second_step_in_one_call_reads_the_new_weights(cpu):
    check(lambda: u.SGD(1.0, 0.9), cpu, 4, steps_a_call=2)


def test_the_bits_are_the_same_on_any_number_of_cores(cpu, monkeypatch):
    _, expected = trained(u.Adam(0.01), cpu)
    for cores in 1, 7:
        monkeypatch.setattr(cpu, "target", replace(cpu.target, cores=cores))
        np.testing.assert_equal(trained(u.Adam(0.01), cpu)[1], expected)


def training(optimizer=None, **options):
    x, y = X.reshape(33, -1), Y.reshape(33, -1)
    layers = [u.FullyConnected(275), u.Tanh(), u.FullyConnected(256)]
    optimizer = optimizer or u.SGD(u.Cosine(3.0), 0.9)
    return u.Training(
        u.Dataset((x, y), (x[:5], y[:5])), layers, u.MeanSquaredError(), optimizer, epochs=4, batch_size=11, **options
    )


def check_training(make, *, in_parts):
    ours, reference = make(), make()
    ours.fit("cpu")
    reference.fit("numpy")
    for place in 0, 2:
        actual, expected = ours.layers[place].weights, reference.layers[place].weights
        assert (actual.gradient.expand is not None) == in_parts
        assert_close(actual.read(), expected.read())
        assert_close(actual.gradient.read(), expected.gradient.read())
    return ours, reference


@pytest.mark.parametrize("batch_size", [11, 13])
def test_a_workflow_hands_the_factors_to_its_optimizer(batch_size):
    def make():
        flow = training()
        flow.batch_size = batch_size
        return flow

    check_training(make, in_parts=True)


def test_clipping_takes_the_factors_too():
    check_training(lambda: training(u.SGD(3.0, clip_norm=0.01)), in_parts=True)


def test_accumulated_gradients_stay_whole():
    check_training(lambda: training(accumulate=2), in_parts=False)


class Reader(Unit):
    def __init__(self, layer):
        super().__init__()
        self.read, self.seen = lambda: layer.weights.gradient.read(), []

    def run(self):
        self.seen.append(self.read())


def test_a_gradient_outlasts_the_next_forward_pass():
    def make():
        flow = training()
        flow.reader = Reader(flow.layers[2]).link_from(flow.loss)
        flow.decision.link_from(flow.reader)
        return flow

    ours, reference = check_training(make, in_parts=True)
    assert_close(np.array(ours.reader.seen), np.array(reference.reader.seen))


def test_small_weights_keep_their_gradient(monkeypatch):
    monkeypatch.setattr(product_updates, "LEAST_MATRIX", 2**17)
    check_training(training, in_parts=False)
