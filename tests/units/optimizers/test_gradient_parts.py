"""In a workflow, a large embedding's gradient reaches the optimizer as rows, and stays right for everybody else."""

import numpy as np
import pytest

from veles_lite import Array, Unit
from veles_lite import units as u
from veles_lite.flow.traced import TracedUnit
from veles_lite.testing import assert_close

TOKENS = 9000
RANDOM = np.random.default_rng(0)
X, Y = RANDOM.integers(40, size=(75, 5)).astype(np.int32) * 200, RANDOM.integers(2, size=75).astype(np.int32)


class Twice(u.Layer):
    def __init__(self):
        super().__init__()
        self.table = u.Embedding(TOKENS, 8)

    def forward(self, x):
        return self.table(x) * self.table(x[:, ::-1])


def training_of(x=X, first=None, **options):
    layers = [first or u.Embedding(TOKENS, 8), u.GlobalAvgPooling(), u.FullyConnected(2)]
    data = u.Dataset((x, Y), (x[:8], Y[:8]))
    return u.Training(
        data, layers, u.SoftmaxCrossEntropy(), u.SGD(0.5, clip_norm=0.3), epochs=2, batch_size=8, **options
    )


def table_of(training):
    return training.layers[0].parameters()[0]


def check(make, *, by_rows):
    ours, reference = make(), make()
    ours.fit("cpu")
    reference.fit("numpy")
    assert (table_of(ours).gradient.expand is not None) == by_rows
    assert_close(table_of(ours).read(), table_of(reference).read())
    assert_close(table_of(ours).gradient.read(), table_of(reference).gradient.read())
    return ours, reference


def test_the_weights_and_the_last_gradient_are_the_dense_ones():
    ours, _ = check(training_of, by_rows=True)
    assert table_of(ours).gradient.read().any()


def test_the_padding_of_sequences_moves_no_row():
    check(lambda: training_of(u.Sequences(X, np.arange(75) % 5 + 1)), by_rows=True)


def test_two_lookups_give_one_list_of_rows():
    check(lambda: training_of(first=Twice()), by_rows=True)


def test_twins_add_their_rows():
    def make():
        table = u.Embedding(TOKENS, 8)
        return training_of(first=u.Concat([table, u.Tanh()], table.twin()))

    check(make, by_rows=True)


def test_a_run_that_ends_on_its_best_epoch_leaves_the_table_on_the_device():
    training = training_of()
    training.epochs = 1
    training.fit("cpu")
    assert table_of(training).fresh_on == (training.device,)


def test_accumulated_gradients_stay_whole():
    check(lambda: training_of(accumulate=2), by_rows=False)


class Total(TracedUnit):
    """Watches on the device, in rounds that could otherwise go by without the host."""

    def __init__(self, training):
        super().__init__()
        self.table, self.total = lambda: table_of(training), Array.zeros([TOKENS, 8])

    def trace_firing(self, trace, training):
        trace.store(self.total, trace.load(self.total) + trace.load(self.table().gradient))


def test_a_unit_after_the_optimizer_sees_each_gradient():
    def make():
        training = training_of()
        training.watcher = Total(training).link_from(training.optimizer)
        return training

    ours, reference = check(make, by_rows=True)
    assert_close(ours.watcher.total.read(), reference.watcher.total.read())


class Negate(Unit):
    def __init__(self, training):
        super().__init__()
        self.table = lambda: table_of(training)

    def run(self):
        self.table().gradient.write(-self.table().gradient.read())


@pytest.mark.parametrize("is_between", [True, False], ids=["between", "in a hook"])
def test_the_optimizer_takes_a_gradient_that_was_changed(is_between):
    def make():
        training = training_of()
        (last,), negate, step = training.optimizer._wiring.sources, Negate(training), training.optimizer.run
        if is_between:
            training.optimizer.unlink_from(last)
            training.optimizer.link_from(negate.link_from(last))
        else:
            training.optimizer.run = lambda: (negate.run(), step())
        return training

    check(make, by_rows=False)
