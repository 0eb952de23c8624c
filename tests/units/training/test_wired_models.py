"""Models from the snapshots of workflows that were wired by hand."""

import itertools
import json

import numpy as np
import pytest

from tests.cli.test_commands import invoke
from tests.flow.test_control_flow import Countdown
from tests.flow.test_shapes import Centre, Twice, wired
from veles_lite import Array, BadFormatError, OpsUnit, Repeater, Unit, VelesError, Workflow, ops
from veles_lite import units as u
from veles_lite.testing import assert_close

X = np.random.default_rng(0).normal(5, 3, (12, 4, 4, 3)).astype(np.float32)


class Gain(u.Layer):
    def forward(self, x):
        return x * self.parameter("gains", x.shape[-1:], init=0.5)


def trained(folder, data, parts, loss, target="target"):
    flow, loop, count = Workflow(), Repeater(), Countdown(4)
    last = loader = u.Loader(data, 4).link_from(loop)
    for unit in [*parts, loss]:
        last = unit.link_from(last).link_attrs(last, ("input", "output"))
    loss.link_attrs(loader, ("target", target))
    learning = [part for part in parts if not isinstance(part, OpsUnit)]
    for unit in [*map(u.Backward, reversed(learning)), optimizer := u.Adam(0.1), count]:
        last = unit.link_from(last)
    optimizer.parameters = learning
    loop.link_from(flow.start_point, count)
    flow.end_point.link_from(count)
    loop.gate_block, flow.end_point.gate_block = count.done, ~count.done
    flow.initialize("numpy")
    u.run_with_snapshots(flow, folder)
    return folder / "final.safetensors"


@pytest.fixture(scope="module")
def autoencoder(tmp_path_factory):
    data = u.Dataset((X, np.arange(12) % 2), normalize=True).reconstruction()
    encoder = u.Sequential(u.FullyConnected(5), Gain(), name="encoder")
    decoder = u.Sequential(u.Tanh(), u.FullyConnected(48), name="decoder")
    path = trained(tmp_path_factory.mktemp("run"), data, [encoder, decoder], u.MeanSquaredError())
    codes = encoder(data.preprocessing.inputs.apply(X), "numpy")
    return path, codes, data.preprocessing.inputs.undo(decoder(codes, "numpy").reshape(X.shape))


def test_it_predicts_from_a_named_input_to_a_named_output(autoencoder, device):
    path, codes, pictures = autoencoder
    assert_close(u.load_model(path, device).predict(X), pictures)
    for first, last in itertools.product([None, "loader1", "encoder"], ["encoder", "encoder/gain1"]):
        assert_close(u.load_model(path, device, input=first, output=last).predict(X), codes)
    assert_close(u.load_model(path, device, input="decoder").predict(codes), pictures.reshape(12, -1))


def test_the_commands_take_the_names(autoencoder, tmp_path):
    path, codes, _ = autoencoder
    np.save(tmp_path / "x.npy", X)
    options = "--input", "loader1", "--output", "encoder"
    invoke("predict", path, tmp_path / "x.npy", "--out", tmp_path / "codes.npy", "--device", "numpy", *options)
    assert_close(np.load(tmp_path / "codes.npy"), codes)
    invoke("export", path, tmp_path / "encoder.onnx", *options)
    assert_close(u.load_model(tmp_path / "encoder.onnx", "numpy").predict(X), codes)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ({"output": "encodr"}, "no layer 'encodr'. Did you mean 'encoder'"),
        ({"input": "decoder", "output": "encoder"}, "must start before"),
        ({"input": "decoder", "output": "encoder/dense1"}, "needs loader1"),
    ],
)
def test_names_that_give_no_model_are_refused(autoencoder, names, message):
    with pytest.raises(VelesError, match=message):
        u.load_model(autoencoder[0], "numpy", **names)


def test_a_pool_keeps_its_offsets_for_its_depooling(tmp_path):
    layers = [u.Conv(2, padding=1), pool := u.MaxPooling(2), u.Tanh(), u.Depooling(pool), u.Conv(3, padding=1)]
    path = trained(tmp_path, u.Dataset((X, np.arange(12) % 2)), layers, u.MeanSquaredError(), "output")
    model = u.load_model(path, "numpy")
    assert model.classes is None
    assert_close(model.predict(X), u.Sequential(*layers)(X, "numpy"))
    with pytest.raises(VelesError, match="needs more of pool1"):
        u.load_model(path, "numpy", input="tanh1")


class Scale(OpsUnit):
    def __init__(self):
        super().__init__()
        self.factors, self.power = Array(np.float32([1, 2, 3])), 2

    def forward(self, input):
        return {"output": input**self.power * self.factors}


class Shift(OpsUnit):
    STATE = ("offset",)

    def __init__(self):
        super().__init__()
        self.offset = Array(np.float32([5]))

    def forward(self, input, offset):
        return input + offset


class Summing(OpsUnit):
    def forward(self, input):
        return {"output": input, "total": ops.sum(input)}


class Noisy(OpsUnit):
    def forward(self, input):
        return input + ops.random.normal(input.shape)


class FewRows(OpsUnit):
    def forward(self, input):
        assert len(input) <= 4
        return input


def test_a_model_passes_through_ops_units(tmp_path):
    data = u.Dataset((X, np.arange(12) % 2))
    path = trained(tmp_path, data, [Scale(), Centre(), dense := u.FullyConnected(2)], u.SoftmaxCrossEntropy())
    scaled = X**2 * np.float32([1, 2, 3])
    expected = u.Softmax()(dense(scaled - scaled.mean(axis=1, keepdims=True), "numpy"), "numpy")
    model = u.load_model(path, "numpy")
    assert_close(model.predict(X), expected)
    assert_close(u.load_model(path, "numpy", output="scale1").predict(X[:1]), scaled[:1])
    assert_close(u.load_model(path, "numpy", input="centre1").predict(scaled), expected)
    model.export(tmp_path / "model.onnx")
    assert_close(u.load_model(tmp_path / "model.onnx", "numpy").predict(X), expected)


def test_an_ops_unit_between_layers_has_its_latest_settings(tmp_path):
    class Raising(Unit):
        def run(self):
            scale.power = 3
            scale.factors.write(np.float32([3, 2, 1]))

    source = Unit(name="source")
    source.output = Array(X)
    flow = wired(source, u.Tanh(), scale := Scale(), u.Relu(), Shift())
    flow.end_point.link_from(Raising().link_from(scale))
    flow.initialize("numpy")
    u.run_with_snapshots(flow, tmp_path)
    expected = 5 + np.maximum(0, np.tanh(X) ** 3 * [3, 2, 1])
    assert_close(u.load_model(tmp_path / "final.safetensors", "numpy").predict(X), expected)


def test_evaluate_takes_the_names(tmp_path):
    labels = np.arange(12) % 2
    parts = [Twice(), dense := u.FullyConnected(2)]
    path = trained(tmp_path, u.Dataset((X, labels)), parts, u.SoftmaxCrossEntropy())
    np.savez(tmp_path / "data.npz", x=X, y=labels)
    for first, x in {"loader1": 2 * X, "dense1": X}.items():
        options = "--input", first, "--output", "dense1", "--format", "json", "--device", "numpy"
        figures = json.loads(invoke("evaluate", path, tmp_path / "data.npz", *options).stdout)
        scores = dense(x, "numpy").astype(float)
        losses = np.logaddexp(*scores.T) - scores[np.arange(12), labels]
        assert figures["loss"] == pytest.approx(losses.mean(), rel=1e-4, abs=1e-6)


@pytest.mark.parametrize("kind", [Summing, Noisy, FewRows])
def test_a_unit_that_is_no_layer_is_never_left_out_in_silence(tmp_path, kind):
    data = u.Dataset((X, np.arange(12) % 2), classes=["cat", "dog"])
    path = trained(tmp_path, data, [kind(name="own"), dense := u.FullyConnected(2)], u.SoftmaxCrossEntropy())
    with pytest.raises(VelesError, match=r"from own, which is no layer.*input='own'"):
        u.load_model(path, "numpy")
    model = u.load_model(path, "numpy", input="own")
    assert model.classes == ("cat", "dog")
    assert_close(model.predict(X), u.Softmax()(dense(X), "numpy"))


def test_of_several_outputs_one_must_be_named(tmp_path):
    source = Unit(name="source")
    source.output = Array(X)
    flow = wired(source, first := u.FullyConnected(2))
    flow.end_point.link_from(u.Tanh().link_from(first).link_attrs(source, ("input", "output")))
    flow.initialize("numpy")
    u.run_with_snapshots(flow, tmp_path)
    with pytest.raises(VelesError, match="output='dense1' or output='tanh1'"):
        u.load_model(tmp_path / "final.safetensors", "numpy")
    assert_close(u.load_model(tmp_path / "final.safetensors", "numpy", output="tanh1").predict(X), np.tanh(X))


def test_other_models_take_no_names(tmp_path):
    u.Training(u.Dataset((X, np.arange(12) % 2)), [u.FullyConnected(2)], u.SoftmaxCrossEntropy(), epochs=1).fit(
        device="numpy", out=tmp_path
    )
    with pytest.raises(BadFormatError, match="has its own input and output"):
        u.load_model(tmp_path / "last.safetensors", "numpy", output="dense1")
