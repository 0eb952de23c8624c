"""Recurrence, and sequences of unequal length."""

import numpy as np
import pytest

from tests.backends import open_backend
from tests.units.training.test_training import losses
from veles_lite import BadFormatError, VelesError, Workflow, grad, jit, ops
from veles_lite import units as u
from veles_lite.testing import assert_close

RANDOM = np.random.default_rng(0)
LENGTHS = [6, 3, 9]
ITEMS = [RANDOM.standard_normal((length, 2)).astype(np.float32) - 1 for length in LENGTHS]


def pooled():
    pool = u.MaxPooling(2)
    return [pool, u.Depooling(pool)]


LAYERS = {
    "elman": lambda: u.Recurrent(3),
    "both ways": lambda: u.Concat(u.LSTM(3), u.LSTM(3, reverse=True), u.FullyConnected(2)),
    "last": lambda: u.Concat(u.GRU(3, "last"), u.GRU(3, "last", reverse=True)),
    "convolutions": lambda: [u.FullyConnected(3), u.Conv(3, padding="same"), u.Conv(2, 3, 2, 1), u.Deconv(2, 3, 2)],
    "pools": lambda: [u.MaxPooling(3, 2, 1, ceil_mode=True), u.AvgPooling(2, 1, 1), u.MinPooling(2)],
    "depooling": pooled,
    "global": lambda: [u.Sigmoid(), u.Concat(u.GlobalAvgPooling(), u.GlobalMaxPooling(), u.GlobalMinPooling())],
    "resampling": lambda: [u.Pad((1, 2)), u.LayerNorm(), u.Upsample(2), u.Crop((0, 3)), u.Softmax()],
}


@pytest.mark.parametrize("name", LAYERS)
def test_each_sequence_gives_what_it_gives_alone(name):
    network = u.Sequential(LAYERS[name]())
    y = network(u.Sequences([item.astype(float) for item in ITEMS]), "numpy")
    dx = network.backward(dy := RANDOM.standard_normal(y.shape))
    together = [tensor.gradient.read() for tensor in network.parameters()]
    for row, item in enumerate(ITEMS):
        alone = network.one(item.astype(float))
        assert_close(y[row, : len(alone)], alone, tolerance=1e-12)
        assert_close(dx[row, : len(item)], network.backward(dy[None, row, : len(alone)])[0], tolerance=1e-10)
        assert not y[row, len(alone) :].any()
        together = [rest - tensor.gradient.read() for rest, tensor in zip(together, network.parameters(), strict=True)]
    assert all(np.abs(rest).max() < 1e-10 for rest in together)


@pytest.mark.parametrize("name", ["both ways", "convolutions", "depooling"])
def test_devices_agree_on_unequal_lengths(kernel_device, name):
    network, batch = u.Sequential(LAYERS[name]()), u.Sequences(ITEMS)
    expected = network(batch, "numpy:float64")
    dx = network.backward(expected + 1)
    assert_close(network(batch, kernel_device), expected)
    assert_close(network.backward(expected + 1), dx)


def test_lengths_last_through_other_ranks(device):
    network = u.Sequential(
        u.Identity(), u.Embedding(5, 1), u.Flatten(), u.Sigmoid(), u.Reshape((-1, 1)), u.GRU(3, "last")
    )
    assert_close(network(u.Sequences([[1, 2, 3, 4], [1, 2]]), device)[1], network.one([1, 2], "numpy"))
    assert u.MeanSquaredError()(u.Sequences([[1, 1], [1]]), np.zeros((2, 2)), device) == 1


def test_memory_outlasts_a_change_of_type_but_not_of_batch_size():
    layer = u.GRU(3)
    whole = layer.one(ITEMS[0], "numpy")
    layer.one(ITEMS[0][:4])
    assert_close(layer.one(ITEMS[0][4:].tolist(), carry=True), whole[4:])
    with pytest.raises(BadFormatError, match="can't carry the memory of 1 sequences on to 2"):
        layer(np.ones((2, 2, 2)), carry=True)


def test_in_a_workflow_a_short_batch_carries_on_the_first_sequences(device):
    flow, layer, x = Workflow(), u.LSTM(3, carry=True), np.random.default_rng(0).random((3, 6, 2), np.float32)
    flow.end_point.link_from(layer.link_from(flow.start_point))
    layer.input = u.Tensor(x[:, :2])
    flow.initialize(device)
    for batch in (x[:, :2], x[:2, 2:4], np.concatenate([x[:2, 4:], x[2:, 2:4]])):
        layer.input.allocate(batch.shape)
        layer.input.write(batch)
        flow.run()
    whole = layer.twin()(x, "numpy", carry=False)
    assert_close(layer.output.read(), np.concatenate([whole[:2, 4:], whole[2:, 2:4]]))


def test_a_sequence_that_is_too_short_is_refused_before_a_run_and_in_prediction():
    def training(lengths):
        data = u.Dataset((u.Sequences(np.ones((3, 5, 1)), lengths), [0, 1, 0]))
        return u.Training(data, [u.Conv(2, 3), u.GlobalMaxPooling()], u.SoftmaxCrossEntropy())

    with pytest.raises(BadFormatError, match=r"conv1 .*a sequence of 2 steps is too short"):
        training([5, 2, 3]).initialize("numpy")
    (fine := training([5, 4, 3])).initialize("numpy")
    with pytest.raises(BadFormatError, match=r"conv1 .*a sequence of 1 steps is too short"):
        fine.predict(u.Sequences(np.ones((2, 3, 1)), [3, 1]))


def test_lengths_of_three_and_one_whatever_the_padding_holds(device):
    layer, padded = u.LSTM(2, "last"), np.stack([ITEMS[1], np.vstack([ITEMS[0][:1], np.full((2, 2), np.nan)])])
    together = layer(u.Sequences(padded, lengths=[3, 1]), device)
    assert_close(together, [layer.one(ITEMS[1], "numpy"), layer.one(ITEMS[0][:1])])


@pytest.mark.parametrize("wrap", [lambda layer: layer, u.Sequential])
def test_memory_is_carried_between_calls_on_request(device, wrap):
    layer, x = wrap(u.LSTM(3)), ITEMS[0]
    whole = layer.one(x, "numpy")
    for _ in range(2):
        assert_close(np.vstack([layer.one(x[:3], device), layer.one(x[3:], carry=True)]), whole)


def counting(count, seed):
    """At each step: has token 0 come yet?"""
    random = np.random.default_rng(seed)
    tokens = [random.integers(3, size=random.integers(1, 6 + seed)) for _ in range(count)]
    return u.Sequences(tokens), u.Sequences([np.cumsum(item == 0) > 0 for item in tokens])


def tagger(loss=u.SoftmaxCrossEntropy, outputs=2):
    layers = [u.Embedding(3, 4), u.GRU(8), u.FullyConnected(outputs)]
    return u.Training(
        u.Dataset(counting(100, 0), counting(21, 1)), layers, loss(), u.Adam(0.05), epochs=4, batch_size=16
    )


@pytest.mark.parametrize(("loss", "outputs"), [(u.SoftmaxCrossEntropy, 2), (u.BinaryCrossEntropy, 1)])
def test_a_tagger_learns_and_is_scored_up_to_each_end(device, loss, outputs):
    training = tagger(loss, outputs)
    history = training.fit(device)
    assert_close(losses(history)[:2], losses(tagger(loss, outputs).fit("numpy:float64"))[:2])
    assert training.decision.best["validation_accuracy"] == 1
    x, y = training.data.validation
    yes, inside = training.predict(x)[..., -1], np.arange(x.shape[1]) < x.lengths[:, None]
    assert -np.log(np.where(y, yes, 1 - yes))[inside].mean() == pytest.approx(
        training.decision.best["validation_loss"], 1e-3
    )


def test_prediction_takes_sequences_of_any_length():
    training = tagger()
    training.fit("numpy")
    long = [0, 1, 0, 2, 2, 0, 1, 1, 2]
    assert_close(training.predict(u.Sequences([long[:2]]))[0], training.predict([long])[0, :2])


def test_batch_norm_counts_only_steps_inside(device):
    layer = u.BatchNorm()
    y = layer(u.Sequences(ITEMS), device)
    assert_close(
        np.vstack([row[:length] for row, length in zip(y, LENGTHS, strict=True)]), layer(np.vstack(ITEMS), "numpy")
    )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: u.Sequences([]), "at least one"),
        (lambda: u.Sequences([[1], []]), "Sequence 1 has 0 steps"),
        (lambda: u.Sequences([np.ones((2, 3)), np.ones((2, 4))]), "Only their lengths may differ"),
        (lambda: u.Sequences(np.ones((2, 3)), [1, 4]), "Sequence 1 has 4 steps.*at most the 3"),
        (lambda: u.Sequences(np.ones((2, 3)), [1]), "a whole number for each of the 2"),
        (lambda: u.LSTM(2)(ITEMS), r"pass Sequences\(...\)"),
        (
            lambda: u.Training(u.Dataset((counting(9, 0)[0], counting(9, 1)[1])), [u.GRU(2)], u.SoftmaxCrossEntropy()),
            "steps in x, but . in y",
        ),
        (lambda: u.MaxPooling(3, 2, "same")(u.Sequences(ITEMS), "numpy"), "would depend on each sequence's length"),
        (lambda: u.Flatten()(u.Sequences(ITEMS), "numpy"), "padding of shorter sequences for data"),
        (lambda: u.FullyConnected(2)(u.Sequences([[1, 2], [3]]), "numpy"), "Put an Embedding or a Reshape"),
        (
            lambda: u.Merge(u.Conv(2, 1, 2), u.Conv(2, 2, 2, (0, 0)))(u.Sequences([ITEMS[0], ITEMS[1]]), "numpy"),
            "3 steps comes out",
        ),
    ],
)
def test_mistakes_are_explained(make, message):
    with pytest.raises(BadFormatError, match=message):
        make()


@pytest.mark.parametrize("token", [3, -1, 0.5])
def test_a_number_that_is_no_token_is_refused(device, token):
    with pytest.raises(VelesError, match=f"holds {token}, but its tokens are the whole numbers 0 to 2"):
        u.Embedding(3, 4)([[0, token]], device)


def test_padding_is_no_class():
    lengths = [2] * 9 + [50]
    x, y = (u.Sequences([np.arange(length) % 2 for length in lengths]) for _ in range(2))
    assert u.Dataset((x, y), (x, y), classes=["even", "odd"]).class_weights() == [1, 1]


@pytest.mark.parametrize("label", ["cpu", "cuda"])
def test_what_a_recurrent_layer_keeps_fits_the_stacks_of_a_scan(label):
    layer, xs = u.GRU(3), np.random.default_rng(0).standard_normal((4, 2, 5, 3), np.float32)
    slope = grad(lambda xs: ops.scan(lambda total, x: (total + ops.sum(layer(x) ** 2), None), 0.0, xs)[0])
    assert_close(np.asarray(jit(slope, device=open_backend(label))(xs)), np.asarray(jit(slope, device="numpy")(xs)))


def test_a_target_may_go_by_any_of_the_inputs(tmp_path):
    class Translator(u.Layer):
        def forward(self, source, target):
            return (target + source[:, -1:]) * self.parameter("gain", 2, init=1.0)

    random = np.random.default_rng(0)
    source, target = (u.Sequences([random.random((n, 2)) for n in own]) for own in ((3, 5, 4), (6, 2, 4)))
    data = {"source": source, "target": target}, target
    training = u.Training(u.Dataset(data, data), [Translator()], u.MeanSquaredError(), u.SGD(0), epochs=1)
    expected = np.average([np.mean(x[-1] ** 2) for x in source], weights=target.lengths)
    assert_close(training.fit("numpy", out=tmp_path)[0]["validation_loss"], expected)
    model = u.load_model(tmp_path / "best.safetensors", "numpy")
    assert_close(model.evaluate(data).loss, expected)
    with pytest.raises(BadFormatError, match="has 6 steps in x, but 3 in y"):
        model.evaluate((data[0], source))


@pytest.mark.parametrize("pool", [lambda: u.MaxPooling(2), lambda: u.MaxPooling(3, 2, 1)])
def test_depooling_trains_on_sequences(pool):
    def loss_on(device):
        data = u.Sequences([np.random.default_rng(n).random((4 + 2 * n, 2)) for n in range(4)]), np.arange(4) % 2
        layers = [u.Conv(3, padding=1), own := pool(), u.Depooling(own), u.GlobalAvgPooling(), u.FullyConnected(2)]
        training = u.Training(u.Dataset(data, data), layers, u.SoftmaxCrossEntropy(), epochs=1)
        return training.fit(device)[0]["validation_loss"]

    assert_close(loss_on("numpy"), loss_on("cpu"))
