"""An exported network trains as its source does, or says why it can't."""

import copy
import warnings

import numpy as np
import pytest
import torch
from torch import nn

from tests.backends import open_backend
from tests.onnx.graphs import by_onnxruntime, model_from, normal
from veles_lite import units as u
from veles_lite.testing import assert_close

X, Y = normal(12, 3, 6, 6) + 1, np.arange(12) % 3
LEGACY = {"dynamo": False, "training": torch.onnx.TrainingMode.TRAINING, "do_constant_folding": False}
FOR_TRAINING = {
    "legacy": LEGACY,
    "operator set 12": LEGACY | {"opset_version": 12},
    "dynamo": {"dynamo": True, "optimize": False},
}
EXPORTERS = [pytest.param(name, marks=[pytest.mark.slow] * (name == "dynamo")) for name in FOR_TRAINING]


def exported(net, folder, x, **options):
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            copy.deepcopy(net), (torch.tensor(x),), folder / "a.onnx", input_names=["x"], verbose=False, **options
        )
    return u.load_model(folder / "a.onnx", "numpy")


def normed():
    torch.manual_seed(0)
    first = nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4, momentum=0.3), nn.Tanh()
    return nn.Sequential(*first, nn.Flatten(), nn.Linear(64, 5), nn.BatchNorm1d(5), nn.Linear(5, 3))


def training_of(network, x=X, **options):
    options = {"epochs": 1, "batch_size": 4, "shuffle": False} | options
    data = u.Dataset((x, Y), (x, Y))
    return u.Training(data, network, u.SoftmaxCrossEntropy(), u.SGD(0.1, momentum=0), **options)


@pytest.mark.parametrize("label", ["numpy", "cpu"])
@pytest.mark.parametrize("exporter", EXPORTERS)
def test_batch_norms_learn_as_pytorchs_do(exporter, label, tmp_path, caplog):
    net = normed()
    model = exported(net, tmp_path, X[:2], **FOR_TRAINING[exporter])
    for name, array in model.layers[0].weights().items():
        if "running" in name:  # the legacy exporter's own run has moved them
            net.state_dict()[name].copy_(torch.tensor(array.read()))
    assert_close(model.predict(X), net.eval()(torch.tensor(X)).detach())
    (training := training_of(model.network())).fit(open_backend(label), out=tmp_path)
    assert "a.onnx" not in caplog.text
    optimizer = torch.optim.SGD(net.train().parameters(), 0.1)
    for x, y in zip(torch.tensor(X).split(4), torch.tensor(Y).split(4), strict=True):
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(x), y).backward()
        optimizer.step()
    for name in ("1.running_mean", "1.running_var", "5.running_var", "5.bias", "4.weight"):
        assert_close(training.layers[0].state()[name].read(), net.state_dict()[name], name)
    expected, saved = net.eval()(torch.tensor(X)).detach(), u.load_model(tmp_path / "last.safetensors", "numpy")
    assert_close(model.predict(X), expected)
    assert_close(saved.predict(X), expected.softmax(1))
    assert_close(by_onnxruntime(saved.as_onnx(), {"input": X})["output"], expected.softmax(1))


def test_run_computes_a_training_export_as_it_is_written(tmp_path):
    model = exported(normed(), tmp_path, X[:4], **LEGACY)
    assert_close(*model.run({"x": X[:4]}).values(), *by_onnxruntime(tmp_path / "a.onnx", {"x": X[:4]}).values())


def test_what_is_frozen_keeps_its_statistics(tmp_path):
    model = exported(normed(), tmp_path, X[:2], **LEGACY)
    before = {name: array.read() for name, array in model.layers[0].weights().items()}
    training_of([model.network().freeze(), u.FullyConnected(3)]).fit("numpy")
    (network := model.network()).layers[0].freeze_until("tanh1")
    training_of(network).fit("numpy")
    changed = {name for name, array in model.layers[0].weights().items() if (array.read() != before[name]).any()}
    assert changed == {name for name in before if name[0] in "456"}


@pytest.mark.parametrize(
    ("exporter", "dropout", "axes"),
    [("legacy", nn.Dropout, ()), pytest.param("dynamo", nn.Dropout2d, (2, 3), marks=pytest.mark.slow)],
)
def test_dropout_drops_only_in_training(exporter, dropout, axes, tmp_path, caplog):
    x = np.ones((200, 10, 2, 2), np.float32)
    model = exported(nn.Sequential(dropout(0.25), nn.ReLU()), tmp_path, x[:1], **FOR_TRAINING[exporter])
    caplog.clear()
    network = model.network()
    first, second = (network(x, "numpy", training=True) for _ in range(2))
    assert_close(np.unique(first), [0, 4 / 3])
    assert abs(np.mean(first == 0) - 0.25) < 0.04
    assert np.array_equal(first.min(axes), first.max(axes))
    assert (first != second).any()
    assert (first[0] != first[1:]).any()
    for y in (network(x, "numpy", training=False), model.predict(x)):
        assert np.array_equal(y, x)
    assert not caplog.text


def test_a_run_with_norms_and_dropout_resumes(tmp_path):
    def run(epochs, out):
        training = training_of(u.load_model(tmp_path / "a.onnx", "numpy").network(), epochs=epochs, ema=0.5)
        return training.fit("numpy", out=tmp_path / out, resume=out == "b")[-1]["validation_loss"]

    exported(normed().insert(3, nn.Dropout()), tmp_path, X[:2], **LEGACY)
    run(1, "b")
    assert run(3, "b") == run(3, "a")


def test_an_export_for_prediction_says_what_it_lacks_once_it_learns(tmp_path, caplog):
    model = exported(normed()[:5].eval(), tmp_path, X[:2], dynamo=False)
    training_of([model.network(until=-2).freeze(), u.FullyConnected(3)]).fit("numpy")
    assert not caplog.text
    training_of(model.network()).fit("numpy")
    assert caplog.text.count("a.onnx has no batch norm and no dropout") == 1
    assert "net.train(), ..., optimize=False" in caplog.text


@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_layers_that_arrive_tied_are_not_trained_in_silence(dynamo, tmp_path, caplog):
    layer, x = nn.TransformerEncoderLayer(4, 2, 6, batch_first=True), normal(12, 5, 4)
    net = nn.Sequential(nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), nn.Flatten(), nn.Linear(20, 3))
    training_of(exported(net.eval(), tmp_path, x[:4], dynamo=dynamo).network(), x).fit("numpy")
    assert "of its weights in several layers" in caplog.text
    assert "If they were separate in PyTorch, use from_torch" in caplog.text


def test_a_graph_that_takes_one_batch_size_says_that_its_norms_dont_learn(caplog):
    text = """net (float[1, 3] x) => (float[1, 3] y) {
        a = BatchNormalization (x, gain, shift, mean, variance)  b = ReduceSum <axes = [0]> (a)  y = Tanh (b) }"""
    model = model_from(text, 12, **{name: abs(normal(3)) for name in ("gain", "shift", "mean", "variance")})
    assert_close(model.network()(x := normal(4, 3), "numpy", training=True), model.predict(x))
    assert "takes only batches of 1, so its batch norms learn from no others" in caplog.text
