"""Whole runs."""

import json

import numpy as np
import pytest

from veles_lite import BadFormatError, GraphError, Repeater, Unit, VelesError, Workflow, open_device
from veles_lite.compiler import planned
from veles_lite.testing import assert_close
from veles_lite.units import (
    SGD,
    Adam,
    Backward,
    Conv,
    Cosine,
    Dataset,
    Decision,
    Depooling,
    FullyConnected,
    Loader,
    MaxPooling,
    MeanSquaredError,
    Relu,
    Schedule,
    SoftmaxCrossEntropy,
    Training,
    load_dataset,
)

X, Y = load_dataset("digits").train.take(np.arange(70))
DATA = Dataset((X[:42], Y[:42]), (X[42:56], Y[42:56]), (X[56:], Y[56:]))


def small_cnn(data=DATA, optimizer=None, **options):
    layers = [Conv(4, padding=1), Relu(), MaxPooling(2), FullyConnected(10)]
    options = {"epochs": 3, "batch_size": 8} | options
    return Training(data, layers, SoftmaxCrossEntropy(), optimizer or Adam(Cosine(0.02)), **options)


def losses(history):
    return [(epoch["train_loss"], epoch["validation_loss"]) for epoch in history]


class Call(Unit):
    def __init__(self, action):
        super().__init__()
        self.run = action


def test_one_seed_gives_the_same_bits_and_another_does_not(device):
    first, again, other = (losses(small_cnn().fit(device, seed)) for seed in (1, 1, 2))
    assert first == again
    assert first != other
    assert first[-1][0] < first[0][0]


def test_every_backend_follows_the_float64_curve(device):
    assert_close(losses(small_cnn().fit(device)), losses(small_cnn().fit("numpy:float64")))


def test_rates_are_planned_again_before_they_run_out(kernel_device, monkeypatch):
    expected = losses(small_cnn().fit(kernel_device))
    monkeypatch.setattr(planned, "_PLANNED_STEPS", 4)
    assert losses(small_cnn().fit(kernel_device)) == expected


def test_each_epoch_sees_each_sample_once_in_an_order_that_all_backends_share(device):
    def orders(device):
        training, seen = small_cnn(epochs=2), []
        spy = Call(lambda: seen.extend(training.loader.indices.read().tolist())).link_from(training.loader)
        spy.gate_block = ~training.loader.training
        training.fit(device)
        return seen[:42], seen[42:]

    first, second = orders(device)
    assert sorted(first) == sorted(second) == list(range(42))
    assert first != second
    assert (first, second) == orders("numpy")


def test_the_last_batch_has_its_true_size(device):
    training, sizes = small_cnn(epochs=2), []
    arrays = training.loader.output, training.loader.target, training.layers[-1].output
    spy = Call(lambda: sizes.append({array.shape[0] for array in arrays})).link_from(training.decision)
    spy.gate_block = ~training.loader.training
    training.fit(device)
    assert sizes == ([{8}] * 5 + [{2}]) * 2


def test_accuracy_counts_each_sample_once(device):
    x, labels = np.eye(2, dtype=np.float32)[[0, 1, 0, 1, 0]], np.array([0, 1, 0, 1, 1])
    layer = FullyConnected(2, bias=False)
    layer.weights.write(np.eye(2))
    training = Training(
        Dataset((x, labels), (x, labels)), [layer], SoftmaxCrossEntropy(), SGD(0), epochs=1, batch_size=4
    )
    (epoch,) = training.fit(device)
    assert epoch["validation_accuracy"] == 0.8
    assert epoch["validation_loss"] == pytest.approx(np.log(1 + np.e) - 0.8)


class Spike(Schedule):
    """Learns for two epochs, and then jumps to `rate`."""

    def at(self, step, steps_per_epoch, epochs):
        return 0.1 if step < 2 * steps_per_epoch else self.rate


def test_patience_stops_the_run_and_the_best_weights_return(device):
    training = small_cnn(optimizer=SGD(Spike(30.0)), epochs=20, patience=2, monitor="validation_loss")
    history = training.fit(device)
    best = min(history, key=lambda epoch: epoch["validation_loss"])
    assert training.decision.best == best
    assert len(history) == best["epoch"] + 2 < 20
    for (x, y), loss in [
        (DATA.validation, best["validation_loss"]),
        (DATA.test, training.decision.test.loss),
    ]:
        assert -np.log(training.predict(x)[range(len(y)), y]).mean() == pytest.approx(loss, rel=1e-5)


def test_a_loss_that_turns_nan_stops_the_run_with_the_best_weights(device, tmp_path):
    training = small_cnn(optimizer=SGD(Spike(1e38)), epochs=5)
    with pytest.raises(VelesError, match=r"loss turned (NaN|infinite) in epoch 3.*weights of epoch 2"):
        training.fit(device, out=tmp_path)
    assert np.isfinite(training.predict(X)).all()
    assert len((tmp_path / "metrics.jsonl").read_text().splitlines()) == 2


def test_a_label_outside_the_classes_is_refused_before_the_run(device):
    with pytest.raises(
        BadFormatError, match=r"the test set has the label 10, but .* from dense1 scores the classes 0 to 9"
    ):
        small_cnn(Dataset((X, Y), test=(X[:2], [3, 10]))).initialize(device)


def test_a_shape_that_does_not_fit_names_both_units():
    training = Training(DATA, [MaxPooling(2), Conv(4, 5)], SoftmaxCrossEntropy())
    with pytest.raises(BadFormatError, match=r"conv1 \(Conv\): a 5×5 kernel doesn't fit its 4×4 input from pool1"):
        training.initialize("numpy")


def test_the_output_folder(tmp_path):
    training = small_cnn()
    history = training.fit("numpy", out=tmp_path / "new" / "run")
    lines = (tmp_path / "new/run/metrics.jsonl").read_text().splitlines()
    assert [json.loads(line) for line in lines] == history
    assert list(history[0]) == [
        "epoch",
        "train_loss",
        "train_seconds",
        "validation_loss",
        "validation_accuracy",
    ]
    assert all(epoch["train_seconds"] > 0 for epoch in history)
    summary = json.loads((tmp_path / "new/run/summary.json").read_text())
    assert summary["device"].startswith("numpy")
    assert summary["test_accuracy"] == (training.predict(DATA.test.x).argmax(axis=1) == DATA.test.y).mean()
    with pytest.raises(VelesError, match="holds another run's"):
        small_cnn().fit("numpy", out=tmp_path / "new" / "run")
    assert (tmp_path / "new/run/metrics.jsonl").read_text().splitlines() == lines


def autoencoder():
    layers = [
        {"type": "conv", "filters": 3, "padding": 1},
        {"type": "max_pooling"},
        {"type": "depooling", "pool": "pool1"},
        {"type": "deconv", "filters": 1, "padding": 1},
    ]
    return Training(DATA.reconstruction(), layers, MeanSquaredError(), Adam(0.02), epochs=2, batch_size=8)


def test_a_described_autoencoder_learns_to_reconstruct(device):
    training = autoencoder()
    history = training.fit(device)
    assert history[1]["validation_loss"] < history[0]["validation_loss"]
    assert history[1]["validation_accuracy"] is None
    assert ((training.predict(DATA.test.x) - DATA.test.x) ** 2).mean() == pytest.approx(
        training.decision.test.loss, 1e-4
    )


def test_layers_are_rebuilt_from_their_descriptions():
    descriptions = [layer.describe() for layer in autoencoder().layers]
    rebuilt = Training(DATA.reconstruction(), descriptions, MeanSquaredError(), Adam(0.02), epochs=2, batch_size=8)
    assert losses(rebuilt.fit("numpy")) == losses(autoencoder().fit("numpy"))


def test_a_trained_layer_can_be_called_without_disturbing_its_workflow(device):
    training = autoencoder()
    training.fit(device)
    y = X[:3]
    for layer in training.layers:
        y = layer(y)
    assert_close(y, training.predict(X[:3]))
    training.run()
    assert len(training.decision.history) == 2


def test_initializing_again_keeps_the_weights(device):
    training = small_cnn()
    training.fit(device)
    expected = training.predict(X)
    training.batch_size = 5
    training.initialize(open_device("numpy"))
    assert training.loader.output.shape[0] == 5
    assert_close(training.predict(X), expected)


def test_predict_checks_its_input():
    training = small_cnn()
    with pytest.raises(GraphError, match="call fit"):
        training.predict(X)
    training.initialize("numpy")
    with pytest.raises(BadFormatError, match=r"takes samples of 8×8×1. For one sample, pass x\[None\]"):
        training.predict(X[0])


def test_a_users_unit_sees_each_epoch_end(device):
    training, seen = small_cnn(), []
    spy = Call(lambda: seen.append(training.decision.history[-1]["epoch"])).link_from(training.decision)
    spy.gate_block = ~training.decision.epoch_ended
    training.fit(device)
    assert seen == [1, 2, 3]


def test_the_same_graph_can_be_wired_by_hand(device):
    flow, repeater, loader = Workflow(), Repeater(), Loader(DATA, 8, name="loader")
    layers = [Conv(4, padding=1), Relu(), MaxPooling(2), FullyConnected(10)]
    loss, optimizer = SoftmaxCrossEntropy().link_attrs(loader, "target"), Adam(Cosine(0.02))
    decision = Decision(loader, loss, layers, epochs=3)
    last = loader.link_from(repeater)
    for unit in [*layers, loss]:
        last = unit.link_from(last).link_attrs(last, ("input", "output"))
    flow.end_point.link_from(last := decision.link_from(last))
    for unit in [*map(Backward, reversed(layers)), optimizer]:
        last = unit.link_from(last)
        unit.gate_skip = ~loader.training
    repeater.link_from(flow.start_point, optimizer)
    repeater.gate_block, flow.end_point.gate_block = decision.complete, ~decision.complete
    optimizer.parameters = [tensor for layer in layers for tensor in layer.parameters()]
    optimizer.link_attrs(loader, "steps_per_epoch").link_attrs(decision, "epochs")
    flow.initialize(device)
    flow.run()
    assert_close(losses(decision.history), losses(small_cnn().fit(device)))


def test_a_host_layer_trains_among_device_layers(kernel_device):
    def curve(force_numpy):
        layers = [FullyConnected(9), Relu(force_numpy=force_numpy), FullyConnected(10)]
        return losses(Training(DATA, layers, SoftmaxCrossEntropy(), epochs=2, batch_size=8).fit(kernel_device))

    assert_close(curve(True), curve(False))


def test_the_host_reads_back_only_at_the_end_of_a_pass(kernel_device, monkeypatch):
    monkeypatch.setattr("veles_lite.kernels.program._RUNS_BEFORE_BRIEF", 0)  # a brief run's copies wouldn't be counted

    def copies(batch_size):
        training, count = small_cnn(epochs=1, batch_size=batch_size), []
        training.fit(kernel_device)  # the first validation compiles its kernels
        with monkeypatch.context() as patch:
            for name in ("upload", "download", "bind", "compile_together"):
                real = getattr(kernel_device, name)
                patch.setattr(kernel_device, name, lambda *args, real=real: (count.append(1), real(*args))[1])
            training.run()
        return len(count)

    assert copies(8) == copies(2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"layers": []}, "at least one layer"),
        ({"layers": [Relu]}, r"layers\[0\] is the class Relu. Call it"),
        ({"layers": [Relu()] * 2}, "needs a layer of its own"),
        (
            {"layers": [Depooling(MaxPooling()), FullyConnected(10)]},
            "depool1 .Depooling.: .*is not part of the workflow",
        ),
        ({"layers": [Conv(10)]}, "End the network with FullyConnected"),
        ({"loss": "cross_entropy"}, "loss must be a Loss"),
        ({"data": (X, Y)}, "data must be a Dataset"),
        ({"data": Dataset((X, np.eye(10)[Y]))}, "one-hot"),
        ({"data": Dataset(X)}, "one class number for each sample"),
        ({"loss": MeanSquaredError()}, "targets don't fit"),
        ({"epochs": 0}, "epochs must be"),
        ({"batch_size": 2.0}, "batch_size must be"),
        ({"monitor": "loss"}, "Did you mean 'validation_loss'"),
    ],
)
def test_mistakes_in_a_training_are_explained(arguments, message):
    with pytest.raises(VelesError, match=message):
        Training(
            **{"data": DATA, "layers": [FullyConnected(10)], "loss": SoftmaxCrossEntropy(), **arguments}
        ).initialize("numpy")
