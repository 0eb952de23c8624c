"""A user's operations must leave padding out, or be refused."""

from functools import partial

import numpy as np
import onnxruntime
import pytest

from tests.models.test_travel import without_classes
from tests.units.layers.test_own_layers import layer_of
from veles_lite import BadFormatError, ops
from veles_lite import units as u
from veles_lite.testing import assert_close, check_gradients, check_parity

ITEMS = [[[1.0]], [[10.0], [20], [30]]]

UNEQUAL = [np.random.default_rng(steps).uniform(0.5, 1.5, (steps, 2)) for steps in (3, 8, 5)]


class Pooled(u.Layer):
    """A function of x and a table of weights, averaged over time."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        table = self.parameter("table", (16, 2), init=np.linspace(0.5, 2, 32).reshape(16, 2))
        return (self.function(x, table) ** 2).mean(1) * table[0]


def assert_as_alone(function, device):
    def results(x, on):
        layer = Pooled(function)
        y = layer(x, on)
        return y, np.asarray(layer.backward(np.ones_like(y))), layer.table.gradient.read()

    y, dx, dw = results(u.Sequences(UNEQUAL), device)
    ys, dxs, dws = zip(*(results(x[None], "numpy") for x in UNEQUAL), strict=True)
    assert_close(y, np.concatenate(ys))
    assert_close(u.Sequences(dx, [*map(len, UNEQUAL)]).padded, u.Sequences([own[0] for own in dxs]).padded)
    assert_close(dw, sum(dws))


@pytest.mark.parametrize("on", ["numpy", "cpu"])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, _: x[:, :-1] / x[:, 1:],
        lambda x, _: ops.sqrt(x[:, 2:] * x[:, :-2]),
        lambda x, _: ops.pad(x, [(0, 0), (1, 0), (0, 0)])[:, :-1] / x,
    ],
)
def test_nan_in_the_padding_of_a_slice_reaches_no_gradient(function, on):
    assert_as_alone(function, on)


class Pair(u.Layer):
    def forward(self, left, right):
        return self.parameter("gain", (1,), init=1.0) * ops.concatenate([left, right], -1).sum(1)


def test_two_inputs_combine_step_by_step_only_if_their_lengths_agree():
    layer, equal = Pair(), {"left": u.Sequences(ITEMS), "right": u.Sequences(ITEMS)}
    unequal = equal | {"right": u.Sequences(ITEMS[::-1])}
    assert layer(equal, "numpy").tolist() == [[1, 1], [60, 60]]
    training = u.Training(u.Dataset(*[(equal, np.ones((2, 2)))] * 2), [Pair()], u.MeanSquaredError(), epochs=1)
    training.fit("numpy")
    wrong = u.Training(u.Dataset(*[(unequal, np.ones((2, 2)))] * 2), [Pair()], u.MeanSquaredError())
    for attempt in (lambda: layer(unequal), lambda: training.predict(unequal), lambda: wrong.fit("numpy")):
        with pytest.raises(BadFormatError, match=r"has . steps in one and . in the other"):
            attempt()
    assert layer(equal).tolist() == [[1, 1], [60, 60]]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: (x[:, None, :, None, 0] * x[None, :, None, :, 0]).max(3).sum((1, 2)), "two axes of their batch"),
        (lambda x: x[(ops.arange(x.shape[0]) + 1) % x.shape[0]].sum(1), "can't gather across a batch"),
        (lambda x: ops.softmax(x, axis=0).sum(1), "can't take a softmax across a batch"),
    ],
)
def test_what_would_give_a_sequence_anothers_length_is_refused(function, message):
    with pytest.raises(BadFormatError, match=message):
        layer_of(function)(u.Sequences(ITEMS), "numpy")


def test_a_negative_index_counts_from_the_last_real_sample(device):
    layers = [layer_of(lambda x: x[ops.arange(x.shape[0]) - 1]), u.PRelu()]
    training = u.Training(u.Dataset(np.ones((9, 1))), layers, u.MeanSquaredError(), batch_size=4)
    training.initialize(device)
    assert_close(training.predict(np.array([[1.0], [2], [3]])), [[3], [1], [2]])


@pytest.mark.parametrize("layer", [u.LayerNorm, u.BatchNorm, u.PRelu, lambda: u.LearnedPositions(4)])
def test_the_loss_may_be_the_first_to_need_the_lengths(layer):
    x = u.Sequences([np.arange(3.0 * steps).reshape(steps, 3) for steps in (2, 4, 3)])
    fits = [u.Training(u.Dataset(x, x), [layer()], u.MeanSquaredError(), epochs=1).fit(on) for on in ("cpu", "numpy")]
    assert_close(*(history[0]["validation_loss"] for history in fits))


def steps(x):
    return ops.arange(x.shape[1])


def earlier(x):
    return steps(x)[:, None] >= steps(x)


BY_STEP = {
    "a ramp": lambda x, _: x * (ops.arange(0, x.shape[1]) + 1.0)[:, None],
    "a running sum": lambda x, _: ops.astype(earlier(x), ops.float32) @ x,
    "every step gathered": lambda x, _: x[:, steps(x)],
    "every step twice": lambda x, _: x[:, steps(x) // 2] / x,
    "looked-up positions": lambda x, table: x + table[steps(x)],
    "sliced positions": lambda x, table: x + table[: x.shape[1]],
    "projected positions": lambda x, table: x + ops.layer_norm(table[: x.shape[1]] @ table[:2]),
    "learned frequencies": lambda x, table: x + ops.sin(steps(x)[:, None] * table[0]),
    "a product with positions": lambda x, table: x.mT @ table[: x.shape[1]],
    "trimmed padding": lambda x, _: ops.pad(x, [(0, 0), (2, 0), (0, 0)])[:, : x.shape[1]],
    "trimmed at both ends": lambda x, _: ops.pad(x, [(0, 0), (2, 0), (0, 0)])[:, 1 : x.shape[1]],
    "the first steps": lambda x, _: x[:, :9],
    "an unbiased variance": lambda x, _: x * ops.var(x, axis=1, ddof=1, keepdims=True),
    "the largest step": lambda x, _: x * (1 + ops.argmax(x, axis=1, keepdims=True)),
    "a causal mask": lambda x, _: ops.attention(*[x[:, None]] * 3, mask=earlier(x))[:, 0],
    "relative positions": lambda x, table: (
        ops.softmax(x @ x.mT + table[:, 0][ops.abs(steps(x)[:, None] - steps(x))]) @ x
    ),
}


@pytest.mark.parametrize("on", ["numpy", "cpu"])
@pytest.mark.parametrize("name", BY_STEP)
def test_what_counts_steps_ends_with_each_sequence(name, on):
    assert_as_alone(BY_STEP[name], on)


@pytest.mark.parametrize("name", BY_STEP)
def test_it_is_exported_for_any_length(name):
    data = u.Sequences(UNEQUAL), np.ones((3, 2))
    training = u.Training(u.Dataset(data, data), [Pooled(BY_STEP[name])], u.MeanSquaredError(), epochs=1)
    training.fit("numpy")
    session = onnxruntime.InferenceSession(training.as_model().as_onnx().SerializeToString())
    for x in (own[None].astype(np.float32) for own in [*UNEQUAL, np.vstack(UNEQUAL[:2])]):
        assert_close(session.run(None, {"input": x})[0], training.predict(x))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, _: x / ops.sum(steps(x)), "apart from their batch"),
        (lambda x, table: x * ops.softmax(table[: x.shape[1]], axis=0), "apart from their batch"),
        (lambda x, table: x @ (table[: x.shape[1]].T @ table[: x.shape[1]]), "apart from their batch"),
        (lambda x, table: x + ops.conv(table[None, : x.shape[1]], np.ones((3, 2, 2)), padding=1), "apart from their"),
        (lambda x, table: x + ops.avg_pool(table[None, : x.shape[1]], 3, 1, 1), "apart from their batch"),
        (lambda x, table: x + ops.max_pool(table[None, : x.shape[1]], 3, 1, 1)[0], "apart from their batch"),
        (lambda x, _: x * ops.flip(steps(x))[:, None], "Broadcast it to x first"),
        (lambda x, table: x + table[x.shape[1] :].sum(0), "Broadcast it to x first"),
        (lambda x, _: ops.split(x, 2, axis=1)[0], "3 steps can't be split into 2 equal parts"),
    ],
)
def test_what_would_count_the_padded_steps_is_refused(function, message):
    with pytest.raises(BadFormatError, match=message):
        Pooled(function)(u.Sequences(UNEQUAL), "numpy")


def test_the_advice_to_broadcast_works():
    assert_as_alone(lambda x, table: x * ops.softmax(ops.broadcast_to(table[: x.shape[1]], x.shape), axis=1), "numpy")


def test_built_in_layers_take_positions():
    class Positions(u.Layer):
        def __init__(self):
            super().__init__()
            self.inner = u.Sequential(u.Embedding(8, 3), u.FullyConnected(2), u.LayerNorm())

        def forward(self, x):
            return (x + self.inner(steps(x))).mean(1)

    layer = Positions()
    together = layer(u.Sequences(UNEQUAL), "numpy")
    layer.backward(np.ones((3, 2)))
    assert_close(together, [layer.one(x) for x in UNEQUAL])


class Standardized(u.Loss):
    def forward(self, output, target):
        return ((output - target) ** 2).mean(1) / ops.var(target, axis=1) + ops.log(target).sum(1)


def test_a_target_ends_where_its_output_does(tmp_path, monkeypatch):
    targets = [x**2 for x in UNEQUAL]
    data = u.Sequences(UNEQUAL), u.Sequences(targets)
    expected = np.mean([Standardized()(x[None], y[None], "numpy") for x, y in zip(UNEQUAL, targets, strict=True)])
    assert_close([Standardized()(*data, on) for on in ("numpy", "cpu")], [expected] * 2)
    training = u.Training(u.Dataset(data, data), [u.PRelu()], Standardized(), epochs=1)
    assert_close(training.fit("cpu", out=tmp_path)[0]["validation_loss"], expected)
    without_classes(monkeypatch)
    model = u.load_model(tmp_path / "best.safetensors", "numpy")
    assert type(model.loss) is not Standardized
    assert_close(model.evaluate(training.data.validation).loss, expected)
    short = UNEQUAL[0][None], targets[0][None]
    assert_close(model.evaluate(tuple(map(u.Sequences, short))).loss, Standardized()(*short, "numpy"))


def loss_of(forward, **more):
    return type("OwnLoss", (u.Loss,), {"forward": lambda self, *both: forward(*both), **more})()


def fitted(x, y, layers, loss):
    training = u.Training(u.Dataset(*[x if y is None else (x, y)] * 2), layers, loss, u.SGD(1e-12), epochs=1)
    return training, training.fit("numpy")[0]["validation_loss"]


def test_a_target_of_other_lengths_is_refused():
    x, other = u.Sequences(UNEQUAL), u.Sequences(UNEQUAL[::-1])
    with pytest.raises(BadFormatError, match=r"has . steps in one and . in the other"):
        Standardized()(x, other, "numpy")
    with pytest.raises(BadFormatError, match=r"has . steps in one and . in the other"):
        u.MeanSquaredError()(x, other, "numpy")
    last = loss_of(lambda y, target: y.mean(1) - target[:, -1])(x, x, "numpy")
    assert_close(last, np.mean([own.mean(0) - own[-1] for own in UNEQUAL]))
    model = fitted(x, x, [u.PRelu()], u.MeanSquaredError())[0].as_model()
    with pytest.raises(BadFormatError, match="has 3 steps in x, but 5 in y"):
        model.evaluate((x, other))
    assert model.evaluate((x[::2], u.Sequences(UNEQUAL[::2]))).loss == 0


@pytest.mark.parametrize("reconstructs", [False, True])
@pytest.mark.parametrize(
    ("layer", "forward"),
    [
        (lambda x: x.mean(1), lambda y, target: y - target.min(1)),
        (lambda x: x[:, ::2], lambda y, target: (y * target[:, ::2]).mean(1) - target.min(1)),
    ],
)
def test_a_target_keeps_its_lengths_beside_any_output(layer, forward, reconstructs):
    x = u.Sequences(UNEQUAL)
    training, loss = fitted(x, None if reconstructs else x, [u.PRelu(), layer_of(layer)], loss_of(forward))
    expected = np.mean([forward(layer(own[None]), own[None]) for own in UNEQUAL])
    assert_close([loss, training.as_model().evaluate(training.data.validation).loss], [expected] * 2)


def test_a_plain_target_has_no_lengths_whatever_its_width():
    items = [UNEQUAL[0][:1], UNEQUAL[1][:2]]
    x, y = u.Sequences(items), np.array([[1.0, 2], [3, 4]])
    training, loss = fitted(x, y, [u.PRelu()], loss_of(lambda output, target: (output.mean(1) - target) ** 2))
    expected = np.mean(([own.mean(0) for own in items] - y) ** 2)
    assert_close([loss, training.as_model().evaluate((x, y)).loss], [expected] * 2)


def test_a_step_of_the_output_may_have_any_shape():
    x, layers = u.Sequences(UNEQUAL), [u.PRelu(), layer_of(lambda x: ops.stack([x, -x], axis=2))]
    training, loss = fitted(x, x, layers, loss_of(lambda y, target: (y - target[:, :, None]) ** 2))
    assert_close(training.predict(x), np.stack([x.padded, -x.padded], axis=2))
    assert_close(training.as_model().evaluate((x, x)).loss, loss)


@pytest.mark.parametrize(
    "predict", [lambda y: y.mean(1), lambda y: ops.softmax(y, axis=1), lambda y: y[:, 1:] - y[:, :-1], ops.sigmoid]
)
def test_a_losss_predict_leaves_the_padding_out(predict):
    x, loss = u.Sequences(UNEQUAL), loss_of(lambda y, target: (y - target) ** 2, predict=staticmethod(predict))
    training = u.Training(u.Dataset(x, x), [u.PRelu()], loss, epochs=1)
    training.fit("numpy")
    alone = [np.asarray(predict(ops.asarray(own[None])))[0] for own in UNEQUAL]
    assert_close(training.predict(x), u.Sequences(alone).padded)


def test_the_checkers_know_the_lengths():
    x = u.Sequences(UNEQUAL)
    directions = partial(layer_of, lambda x: x / ops.sqrt((x**2).sum(-1, keepdims=True)) - x.mean(1, keepdims=True))
    assert check_gradients(directions, input=x) < 1e-6
    assert check_gradients(Standardized, input=x, target=u.Sequences([own**2 for own in UNEQUAL])) < 1e-6
    assert check_parity(directions, "cpu", input=x) < 1e-4
    with pytest.raises(BadFormatError, match="for a Python number"):
        check_parity(partial(layer_of, lambda x: x / int(x.shape[1])), "cpu", input=x)
