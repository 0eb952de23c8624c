"""A scan over sequences of unequal length gives each what it gives alone."""

import numpy as np
import pytest

from tests.ops.control.unrolled import assert_same_trees, floats
from veles_lite import BadFormatError, grad, jit, ops
from veles_lite import units as u

ROWS = [np.abs(floats(length, 3)) + 0.1 for length in (7, 2, 4)]
W = floats(3, 3)


def cell(w, x, **options):
    """The logarithm would make NaN of the padding."""

    def step(carry, x):
        h, before = carry
        return (ops.tanh(h @ w + ops.log(x)) + before, h), h * x

    return ops.scan(step, (ops.zeros((len(x), 3)), ops.ones((len(x), 3))), x, axis=1, **options)


@pytest.mark.parametrize("options", [{}, {"reverse": True}, {"recompute": True, "reverse": True}], ids=str)
def test_values_and_gradients(device, options):
    def everything(w, x):
        def loss(w, x):
            (last, before), ys = cell(w, x, **options)
            return ops.sum(last * before) + ops.sum(ops.sqrt(ys**2 + 1)), (last, ys)

        return grad(loss, (0, 1), has_aux=True)(w, x)

    (of_w, of_x), (last, ys) = jit(everything, device=device)(W, u.Sequences(ROWS))
    alone = [jit(everything, device="numpy")(W, row[None]) for row in ROWS]
    assert_same_trees(of_w, sum(own[0][0].read() for own in alone))
    for place, ((_, own_x), (own_last, own_ys)) in enumerate(alone):
        assert_same_trees([of_x[place], last[place], ys[place]], [own_x[0], own_last[0], own_ys[0]])


def test_what_the_turns_past_an_end_compute_spoils_no_gradient(device):
    def loss(w, bias, x):
        def step(carry, entry):
            h, before, count = carry
            left = ops.astype(ops.lengths(x), ops.float32)[:, None] - count
            slope = ops.tanh(1 / (entry - before) + h / left) * ops.mean(x, 1)
            return (ops.layer_norm((slope / left) @ w + bias, bias), entry, count + 1), None

        first = ops.zeros((len(x), 3))
        return ops.sum(ops.scan(step, (first, first - 1, 0.0), x, axis=1)[0][0] ** 3)

    of_w, of_bias, of_x = jit(grad(loss, (0, 1, 2)), device=device)(W, W[0], u.Sequences(ROWS))
    alone = [jit(grad(loss, (0, 1, 2)), device="numpy")(W, W[0], row[None]) for row in ROWS]
    assert_same_trees([of_w, of_bias], [sum(own[place].read() for own in alone) for place in (0, 1)])
    assert_same_trees([*of_x], [own[2][0] for own in alone])


def test_a_shared_counter_serves_each_step_but_has_no_last_value():
    def numbered(x):
        return ops.scan(lambda count, x: (count + 1, x * count), 0, x, axis=1)

    ys = jit(lambda x: numbered(x)[1], device="numpy")(u.Sequences(ROWS))
    assert_same_trees(ys[2], ROWS[2] * np.arange(4)[:, None])
    with pytest.raises(BadFormatError, match=r"x.shape\[0\].*test_ragged.py, line"):
        jit(numbered, device="numpy")(u.Sequences(ROWS))


def test_the_time_may_be_the_length():
    def counted(x):
        return ops.scan(lambda count, _: (count + 1, None), ops.zeros((x.shape[0], 1)), length=x.shape[1] - 1)[0]

    assert np.ravel(jit(counted, device="numpy")(u.Sequences(ROWS))).tolist() == [6, 1, 3]


def test_a_carry_may_be_sequences(device):
    def smoothed(w, x):
        return ops.sum(ops.scan(lambda x, _: (ops.tanh(x @ w) + ops.mean(x, 1, keepdims=True), None), x, length=3)[0])

    alone = sum(jit(grad(smoothed), device="numpy")(W, row[None]).read() for row in ROWS)
    assert_same_trees(jit(grad(smoothed), device=device)(W, u.Sequences(ROWS)), alone)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: ops.scan(lambda c, x: (c + 1, x * c), 0, x, axis=1, reverse=True)[1], "no axis for the samples"),
        (lambda x: ops.scan(lambda c, x: (c, x - ops.mean(x, 0)), None, x, axis=1)[1], "reduces over the batch"),
        (lambda x: ops.scan(lambda c, x: (c, ops.sum(x)), None, x)[1], "scan across a batch"),
    ],
)
def test_what_cannot_be_right_is_refused_at_its_line(function, message):
    with pytest.raises(BadFormatError, match=f"{message}.*test_ragged.py, line"):
        jit(function, device="numpy")(u.Sequences(ROWS))


def test_a_cell_of_ones_own_trains_on_sequences(device):
    class Cell(u.Layer):
        def __init__(self):
            super().__init__(name="cell")
            self.dense = u.FullyConnected(4)

        def forward(self, x):
            step = lambda h, x: (ops.tanh(self.dense(ops.concatenate([h, x], 1))), None)  # noqa: E731
            return ops.scan(step, ops.zeros((len(x), 4)), x, axis=1)[0]

    x, y = u.Sequences(ROWS), np.float32([1, -1, 0])
    layers = [Cell(), u.FullyConnected(1)]
    training = u.Training(u.Dataset((x, y), (x, y)), layers, u.MeanSquaredError(), u.Adam(0.05), epochs=30)
    history = training.fit(device)
    assert history[-1]["validation_loss"] < history[0]["validation_loss"] / 10
    alone = [training.predict(u.Sequences([row]))[0] for row in ROWS]
    assert_same_trees(training.predict(x), np.array(alone))
