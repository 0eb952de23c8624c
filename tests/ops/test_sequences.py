"""The time of sequences of unequal length, and the operations that go by each one's own end."""

import copy
import itertools
import math
import re

import numpy as np
import onnxruntime
import pytest

from tests.models.test_travel import without_classes
from tests.ops.sequence_programs import ALL, FEATURES, IDIOMS, TABLE, TRANSFORMS
from tests.units.layers.test_own_layers import layer_of
from veles_lite import BadFormatError, grad, jit, ops
from veles_lite import units as u
from veles_lite.testing import assert_close
from veles_lite.units import Sequences
from veles_lite.units.losses.predictions import predicted

LENGTHS = [5, 7, 3, 4]
X = Sequences([np.random.default_rng(n).standard_normal((n, 2)).astype(np.float32) for n in LENGTHS])
WIDE = Sequences([np.random.default_rng(n).standard_normal((n, FEATURES)).astype(np.float32) for n in LENGTHS])
OTHERS = [np.random.default_rng(n).standard_normal((n, FEATURES)).astype(np.float32) for n in (2, 6, 12)]


def test_lengths_and_padded(device):
    lengths, (plain, mask) = jit(lambda x: (ops.lengths(x[:, 1:]), ops.padded(x + 1)), device=device)(X)
    inside = np.arange(7) < X.lengths[:, None]
    assert np.asarray(lengths).tolist() == [4, 6, 2, 3]
    assert np.array_equal(mask, inside)
    assert_close(plain, (X.padded + 1) * inside[..., None])


def test_a_plain_array_is_all_steps():
    lengths, (plain, mask) = jit(lambda x: (ops.lengths(x), ops.padded(x)), device="numpy")(X.padded)
    assert np.asarray(lengths).tolist() == [7] * 4
    assert np.asarray(mask).all()
    assert_close(plain, X.padded)


def test_computed_lengths(device):
    mean = jit(lambda x, n: ops.with_lengths(x, n - 1).mean(1), device=device)
    assert_close(mean(X.padded, X.lengths), [x[:-1].mean(0) for x in X])


def test_the_way_back_gives_the_same_time():
    doubled = jit(lambda x: x + ops.with_lengths(ops.padded(x)[0], ops.lengths(x)), device="numpy")(X)
    assert doubled.lengths.tolist() == LENGTHS
    assert_close(doubled.padded, 2 * X.padded)


@pytest.mark.parametrize("lengths", [[1, 2, 3], [1.0, 2.0, 3.0, 4.0], [1, 2, 3, 8], [0, 1, 2, 3]])
def test_bad_lengths_are_refused(lengths):
    with pytest.raises(BadFormatError, match="with_lengths needs"):
        jit(lambda x: ops.with_lengths(x, np.array(lengths)), device="numpy")(X.padded)


def everything(idioms):
    """A layer that gives a few numbers of each idiom, which tell its steps apart."""

    class Everything(u.Layer):
        def forward(self, x):
            table = self.parameter("table", TABLE[:40].shape, init=TABLE[:40])
            results = (idiom(x, table) for idiom in idioms.values())
            return ops.stack([ops.sin(y + ops.arange(y.shape[1])[:, None]).sum(1) for y in results], axis=1)

    return Everything()


def assert_each_is_close(actual, expected, idioms):
    for place, name in enumerate(idioms):
        assert_close(actual[:, place], expected[:, place], name)


def alone(idioms, items):
    return np.concatenate([everything(idioms)(x[None], "numpy") for x in items])


def assert_as_alone(idioms, device):
    def results(x, on):
        layer = everything(idioms)
        y = layer(x, on)
        return y, np.asarray(layer.backward(np.ones_like(y))), layer.table.gradient.read()

    y, dx, dw = results(WIDE, device)
    ys, dxs, dws = zip(*(results(x[None], "numpy") for x in WIDE), strict=True)
    assert_each_is_close(y, np.concatenate(ys), idioms)
    assert_close(dx, Sequences([own[0] for own in dxs]).padded)
    assert_close(dw, sum(dws))


@pytest.mark.parametrize("name", ALL)
def test_each_sequence_gives_what_it_gives_alone(name):
    assert_as_alone({name: ALL[name]}, "numpy")


def test_so_it_does_in_kernels(kernel_device):
    names = "over its root", "the last step", "a flip", "itself, twice", "edges", "computed lengths"
    assert_as_alone({name: ALL[name] for name in names}, kernel_device)


@pytest.mark.slow
def test_all_of_them_do_on_the_cpu():
    assert_as_alone(ALL, "cpu")


def trained(layers, device="numpy"):
    data = WIDE, np.ones((len(WIDE), 1), np.float32)
    training = u.Training(u.Dataset(data, data), layers, u.MeanSquaredError(), u.SGD(0), epochs=1, batch_size=3)
    return training, training.fit(device)[0]["validation_loss"]


def predicting(idioms, out=None, device="numpy"):
    """With a loss that takes the output as it is."""
    data = WIDE, np.zeros((len(WIDE), len(idioms), FEATURES), np.float32)
    training = u.Training(u.Dataset(data, data), [everything(idioms)], u.MeanSquaredError(), u.SGD(0), epochs=1)
    training.fit(device, out=out)
    return training


@pytest.mark.parametrize("name", IDIOMS)
def test_an_exported_file_takes_any_length(name):
    idioms = {name: IDIOMS[name]}
    session = onnxruntime.InferenceSession(predicting(idioms).as_model().as_onnx().SerializeToString())
    for x in OTHERS:
        assert_close(session.run(None, {"input": np.stack([x, -x])})[0], alone(idioms, [x, -x]))


@pytest.mark.parametrize(
    "last",
    [
        u.Sigmoid,
        lambda: u.Sequential(u.FullyConnected(3), u.GlobalAvgPooling()),
        lambda: u.GRU(3, reverse=True),
        lambda: u.MultiHeadAttention(2),
        lambda: everything({name: ALL[name] for name in ("a flip by indices", "edges", "a softmax over the time")}),
    ],
)
def test_lengths_that_are_computed_of_plain_arrays_are_exported(last):
    layers = [u.PRelu(), layer_of(until_negative), last()]
    data = WIDE.padded, np.asarray(u.Sequential(*copy.deepcopy(layers))(WIDE.padded, "numpy"))
    training = u.Training(u.Dataset(data, data), layers, u.MeanSquaredError(), u.SGD(0), epochs=1)
    training.fit("numpy")
    session = onnxruntime.InferenceSession(training.as_model().as_onnx().SerializeToString())
    assert_close(session.run(None, {"input": WIDE.padded})[0], training.predict(WIDE.padded))


@pytest.mark.parametrize("name", ["computed lengths", "an uneven mean"])
def test_what_a_free_time_can_not_do_is_not_exported(name):
    with pytest.raises(BadFormatError, match="exported graph"):
        predicting({name: ALL[name]}).as_model().as_onnx()


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("lengths", ["given", "computed"])
def test_the_gradients_of_loops_have_gradients(name, lengths):
    def slope(x, table):
        x = ALL["computed lengths"](x, table) if lengths == "computed" else x
        return grad(lambda x: ops.sin(ALL[name](x, table)).sum())(x)

    assert_as_alone({name: slope}, "numpy")


def test_a_snapshot_takes_any_length_without_the_class(tmp_path, monkeypatch):
    idioms = {name: idiom for name, idiom in ALL.items() if name != "by hand"}
    expected = alone(idioms, OTHERS)
    predicting(idioms, tmp_path)
    without_classes(monkeypatch)
    model = u.load_model(tmp_path / "best.safetensors", "numpy")
    assert type(model.layers[0]).__name__ == "RecordedLayer"
    assert_each_is_close(np.asarray(model.predict(Sequences(OTHERS))), expected, idioms)


@pytest.mark.parametrize("on", ["numpy", "cpu"])
def test_a_snapshot_that_takes_the_padding_keeps_its_length(tmp_path, monkeypatch, on):
    idioms = {"by hand": ALL["by hand"]}
    expected = alone(idioms, WIDE[2:])
    predicting(idioms, tmp_path)
    without_classes(monkeypatch)
    model = u.load_model(tmp_path / "best.safetensors", on)
    assert_close(model.predict(Sequences([*WIDE[2:]])), expected)
    assert_close(model.predict(Sequences([WIDE[3]])), expected[1:])
    with pytest.raises(BadFormatError, match="longer than the 7 that it takes without its class"):
        model.predict(Sequences(OTHERS))


@pytest.mark.parametrize("name", ["the last step", "a flip", "over its root", "a roll"])
def test_one_prediction_program_serves_all_lengths(name):
    idioms = {name: IDIOMS[name]}
    model = predicting(idioms, device="cpu").as_model()
    for items in (OTHERS, OTHERS[:2], [*WIDE]):
        assert_close(model.predict(Sequences(items)), alone(idioms, items))
    assert len(model.predictor.function.programs) == 0


NO_NUMBERS = [
    lambda x: x / int(x.shape[1]),
    lambda x: x / math.sqrt(x.shape[1]),
    lambda x: x / float(x.size),
    lambda x: x / np.prod(x.shape[1:]),
    lambda x: x * round(x.shape[1] / 2),
    lambda x: x * math.ceil(x.shape[1] / 2),
    lambda x: x * sum(x[:, step] for step in range(x.shape[1]))[:, None],
    lambda x: x * sum(step for step in x.swapaxes(0, 1))[:, None],
    lambda x: x / len(x.swapaxes(0, 1)),
    lambda x: x + np.arange(x.shape[1])[:, None],
    lambda x: x + np.linspace(0, 1, x.shape[1])[:, None],
    lambda x: x + np.zeros(x.shape),
    lambda x: x + np.zeros(x.shape[1])[:, None],
    lambda x: x + TABLE[: x.shape[1]],
    lambda x: np.tri(x.shape[1]) @ x,
    lambda x: x + np.array([1.0] * x.shape[1])[:, None],
    lambda x: x if x.shape[1] > 4 else -x,
    lambda x: x if x.shape[1] == 7 else -x,
    lambda x: x if x.shape[1] % 2 else -x,
    lambda x: x / min(x.shape[1], 4),
]


@pytest.mark.parametrize("function", NO_NUMBERS)
def test_the_time_is_no_python_number(function):
    assert jit(function, device="numpy")(WIDE.padded).shape == WIDE.shape
    place = re.escape(f"{__file__}, line {function.__code__.co_firstlineno})")
    with pytest.raises(BadFormatError, match=rf"ops\.lengths.*ops\.padded.*{place}"):
        jit(function, device="numpy")(WIDE)


def test_nor_is_it_in_calls_training_prediction_and_export():
    def own():
        return layer_of(lambda x: x.sum(1) / math.sqrt(x.shape[1]))

    class Scaled(u.Loss):
        def forward(self, output, target):
            return ((output - target) ** 2).sum(1) / math.sqrt(output.shape[1])

    plain = WIDE.padded, np.ones((len(WIDE), 1), np.float32)
    training = u.Training(u.Dataset(plain, plain), [own(), u.FullyConnected(1)], u.MeanSquaredError(), epochs=1)
    training.fit("numpy")
    edited = trained([layer := layer_of(lambda x: x.sum(1)), u.FullyConnected(1)])[0].as_model()
    type(layer).forward = type(own()).forward
    for call in (
        lambda: own()(WIDE, "numpy"),
        lambda: u.Sequential(own())(WIDE, "numpy"),
        lambda: jit(lambda x: own()(x), device="numpy")(WIDE),
        lambda: trained([own(), u.FullyConnected(1)]),
        lambda: u.Training(u.Dataset((WIDE, WIDE), (WIDE, WIDE)), u.PRelu(), Scaled()).initialize("numpy"),
        lambda: training.predict(WIDE),
        edited.as_onnx,
    ):
        with pytest.raises(BadFormatError, match=r"ops\.scan.*test_sequences\.py, line"):
            call()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x[:, -4], "a sequence of 3 steps is too short"),
        (lambda x: x[:, [0, 3]], "a sequence of 3 steps is too short"),
        (lambda x: x[:, -4:] * TABLE[:4], "a sequence of 3 steps is too short"),
        (lambda x: x[:, -4:].reshape(len(x), -1), "a sequence of 3 steps is too short"),
        (lambda x: ops.zeros((x.shape[0], x.shape[1] - 3)), "a sequence of 3 steps is too short"),
        (lambda x: x[:, 1:].reshape(len(x), x.shape[1] // 2, -1), "a sequence of 4 steps doesn't fill"),
        (lambda x: ops.zeros((len(x), x.shape[1] / 2)), "Divide the time of sequences with //"),
        (lambda x: x[:, : x.shape[1] / 2], "Divide the time of sequences with //"),
        (lambda x: ops.arange(0, x.shape[1], 0.5), "a whole step"),
        (lambda x: ops.sum(x) / x.size, "has no axis for their batch"),
        (lambda x: x.shape[1], "has no axis for their batch"),
        (lambda x: x + ops.asarray(TABLE)[x.shape[1] - 1], "has no axis for their batch"),
        (lambda x: x + ops.with_lengths(x, ops.lengths(x) - 1), "computed lengths may differ"),
    ],
)
def test_what_can_not_be_right_is_refused(function, message):
    with pytest.raises(BadFormatError, match=message):
        jit(function, device="numpy")(WIDE)


def test_shapes_can_be_asserted():
    def doubled(x, y):
        assert x.shape == y.shape == (len(x), x[:, 1:].shape[1] + 1, FEATURES)
        return x + y

    assert_close(jit(doubled, device="numpy")(WIDE, WIDE), 2 * WIDE.padded)


def test_each_call_is_checked_for_short_sequences(device):
    third_last = jit(lambda x: x[:, -3], device=device)
    assert_close(third_last(WIDE), [x[-3] for x in WIDE])
    with pytest.raises(BadFormatError, match="a sequence of 2 steps is too short"):
        third_last(Sequences(WIDE.padded, [7, 2, 3, 4]))


def test_two_inputs_are_joined_end_to_end(device):
    joined = jit(lambda x, y: ops.concatenate([x, y], 1) + ops.concatenate([y, x], 1), device=device)
    for x, y in [(WIDE, WIDE[::-1]), (WIDE[::-1], WIDE[::-1])]:
        expected = Sequences([np.vstack([a, b]) + np.vstack([b, a]) for a, b in zip(x, y, strict=True)])
        result = joined(x, y)
        assert result.lengths.tolist() == expected.lengths.tolist()
        assert_close(result.padded[:, : expected.shape[1]], expected.padded)


def until_negative(x):
    plain, mask = ops.padded(x)
    return ops.with_lengths(plain, 1 + ops.sum(mask & (plain[..., 0] > 0), axis=1) // 2)


@pytest.mark.parametrize("on", ["numpy", "cpu"])
@pytest.mark.parametrize("force_numpy", [False, True])
def test_computed_lengths_go_from_layer_to_layer(on, force_numpy):
    cut = Sequences([x[: 1 + (x[:, 0] > 0).sum() // 2] for x in WIDE])
    head = [u.Conv(3, padding=1, force_numpy=force_numpy), u.GRU(1, steps="last")]
    training, loss = trained([u.PRelu(slope=1), layer_of(until_negative), *head], device=on)
    expected = u.Sequential(*map(copy.deepcopy, head))(cut, "numpy")
    assert_close(loss, np.mean((expected - 1) ** 2))
    assert_close(training.predict(WIDE), expected)
    assert jit(until_negative, device=on)(WIDE).lengths.tolist() == cut.lengths.tolist()


def test_a_function_of_sequences_is_traced_once():
    calls = []
    jit(lambda x: calls.append(x) or x.mean(1), device="numpy")(WIDE)
    assert len(calls) == 1


def test_every_slice_cuts_as_python_does():
    items = [np.arange(1.0, 1 + n, dtype=np.float32) for n in (3, 5, 4)]
    bounds = [lambda n, k=k: k for k in (None, 0, 2, 9, -1, -4, -9)] + [lambda n: n, lambda n: n - 4, lambda n: n // 2]
    for start, stop, step in itertools.product(bounds, bounds, (None, 2, -1, -2)):
        expected = [x[start(len(x)) : stop(len(x)) : step] for x in items]

        def cut(x, start=start, stop=stop, step=step):
            return x[:, start(x.shape[1]) : stop(x.shape[1]) : step]

        if all(map(len, expected)):
            assert [*map(list, predicted(cut, Sequences(items)))] == [*map(list, expected)]
        else:
            with pytest.raises(BadFormatError, match="too short"):
                predicted(cut, Sequences(items))


def test_one_input_is_cut_to_the_lengths_of_another():
    cut = jit(lambda x, y: x[:, : y.shape[1]], device="numpy")(WIDE, WIDE[::-1])
    assert cut.lengths.tolist() == [4, 3, 3, 4]
    assert_close(cut[1], WIDE[1][:3])


@pytest.mark.parametrize("shift", [-7, 7, 2**32])
def test_computed_lengths_that_are_out_of_range_raise(device, shift):
    mean = jit(lambda x, n: ops.with_lengths(x, n + shift).mean(1), device=device)
    with pytest.raises(BadFormatError, match="with_lengths needs lengths from 0 to"):
        mean(X.padded, X.lengths.astype(np.int64)).read()
