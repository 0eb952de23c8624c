"""Users' layers and losses in a snapshot, where their classes aren't defined."""

import subprocess
import sys

import numpy as np
import onnxruntime
import pytest

from tests.releases import second_release
from veles_lite import BadFormatError, ops
from veles_lite import units as u
from veles_lite.flow import registry
from veles_lite.flow.registry import find_type
from veles_lite.snapshot import read_snapshot
from veles_lite.testing import assert_close
from veles_lite.units.networks.recorded import RecordedLayer, RecordedLoss
from veles_lite.units.networks.saving import recording_difference
from veles_lite.workflows import fashion_vae

RNG = np.random.default_rng(0)
X, Y = RNG.random((20, 4, 6), np.float32), np.arange(20) % 3


def saved(path, layers, loss=None, x=X, y=Y):
    training = u.Training(u.Dataset((x, y)), layers, loss or u.SoftmaxCrossEntropy(), epochs=1, batch_size=8)
    training.fit("numpy")
    training.save(path)
    return training


def stranger(forward, **members):
    return type("Stranger", (u.Layer,), {"forward": forward, **members})()


def without_classes(monkeypatch):
    monkeypatch.setattr("veles_lite.units.networks.description.find_type", built_in_only)


def built_in_only(name, built_in):
    return find_type(name, built_in=True) if built_in else None


def test_another_process_predicts_evaluates_and_exports(tmp_path):
    x = X.reshape(20, -1)
    training = u.Training(u.Dataset(x), fashion_vae.layers(7, 3, 24), fashion_vae.Bernoulli(), epochs=1)
    training.fit("numpy", out=tmp_path)
    np.save(tmp_path / "x.npy", x)
    code = """if True:
        import sys
        import numpy as np
        from veles_lite.units import load_model
        model, x = load_model("best.safetensors", "numpy"), np.load("x.npy")
        np.savez("results", y=model.predict(x), loss=model.evaluate((x, None)).loss)
        model.export("model.onnx")
        assert not any("fashion_vae" in name for name in sys.modules)"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    results = np.load(tmp_path / "results.npz")
    assert np.array_equal(results["y"], training.predict(x))
    assert_close(results["loss"], training.evaluate((x, None)).loss)
    assert_close(onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"input": x})[0], results["y"])


class Inner(u.Layer):
    def forward(self, x):
        return x * self.parameter("gains", x.shape[-1:], init=lambda rng, shape: rng.random(shape))


def nested(self, x):
    for part in self.parts:
        x = x + part(x)
    return x


def with_parts(self):
    u.Layer.__init__(self)
    self.parts = [Inner(), u.Sequential(u.FullyConnected(6), u.BatchNorm(), Inner(), u.Dropout()), u.Residual(u.Tanh())]


FORWARDS = {
    "indexing": (lambda self, x: x[:, ::-1, 1:5:2] + x[..., [0, 5]] * x[:, :1, None, 0], {}),
    "constants": (lambda self, x: ops.where(x > np.float32(0.5), x @ np.eye(6)[::-1], -np.inf).clip(-2, None), {}),
    "the batch": (lambda self, x: ops.tanh(x.reshape(x.shape[0] * 4, 6)).reshape(x.shape[0], 2, -1), {}),
    "len": (lambda self, x: x.reshape(len(x), -1) + ops.zeros((len(x) * 2, 12)).reshape(-1, 24), {}),
    "types": (lambda self, x: ops.astype((x * 9).astype(np.int32) % 4, float) + ops.arange(6), {}),
    "sub-layers": (nested, {"__init__": with_parts}),
}


@pytest.mark.parametrize("name", FORWARDS)
def test_what_a_forward_may_do(device, tmp_path, monkeypatch, name):
    forward, members = FORWARDS[name]
    training = saved(tmp_path / "model", [stranger(forward, **members), u.Flatten(), u.FullyConnected(3)])
    without_classes(monkeypatch)
    model = u.load_model(tmp_path / "model", device)
    assert isinstance(model.layers[0], RecordedLayer)
    for count in (1, 20):
        assert_close(model.predict(X[:count]), training.predict(X[:count]))


def test_it_trains_on_and_is_saved_again(tmp_path, monkeypatch):
    first = saved(tmp_path / "first", [stranger(nested, __init__=with_parts), u.Flatten(), u.FullyConnected(3)])
    without_classes(monkeypatch)
    again = saved(tmp_path / "second", [u.load_model(tmp_path / "first", "numpy").network()])
    expected = saved(tmp_path / "third", [first.as_model().network()])
    assert_close(again.predict(X), expected.predict(X))
    assert_close(u.load_model(tmp_path / "second", "numpy").predict(X), expected.predict(X))


def test_sequences_of_any_length(cpu, tmp_path, monkeypatch):
    x = u.Sequences(X, 1 + np.arange(20) % 4)
    attend = stranger(lambda self, x: ops.mean(ops.softmax(x @ x.mT) @ x, axis=1))
    training = saved(tmp_path / "model", [attend, u.FullyConnected(3)], x=x)
    without_classes(monkeypatch)
    longer = u.Sequences(RNG.random((3, 11, 6)), [11, 2, 7])
    assert_close(u.load_model(tmp_path / "model", cpu).predict(longer), training.predict(longer))


def test_a_class_that_has_changed_since_is_not_used(tmp_path):
    class Scale(u.Layer):
        FACTOR = 2

        def forward(self, x):
            return x * self.FACTOR

    class Shifted(u.Loss):
        def forward(self, output, target):
            return (output - target[:, None] - Scale.FACTOR) ** 2

    training = saved(tmp_path / "model", [Scale(), u.Flatten(), u.FullyConnected(1)], Shifted())
    expected = training.evaluate((X, Y)).loss
    assert isinstance(u.load_model(tmp_path / "model", "numpy").layers[0], Scale)
    Scale.FACTOR = 3
    model = u.load_model(tmp_path / "model", "numpy")
    assert isinstance(model.loss, RecordedLoss)
    assert_close(model.evaluate((X, Y)).loss, expected)
    assert "veles_lite_regression" in [entry.key for entry in model.as_onnx().metadata_props]


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: x * (len(x) // 2),
        lambda self, x: x / min(len(x), 100),
        lambda self, x: x / max(len(x) - 1, 1),
        lambda self, x: x + np.arange(len(x))[:, None, None],
    ],
)
def test_what_cannot_be_recorded_needs_its_class(tmp_path, monkeypatch, forward):
    saved(tmp_path / "model", [stranger(forward), u.Flatten(), u.FullyConnected(3)])
    without_classes(monkeypatch)
    with pytest.raises(BadFormatError, match=r"'Stranger'.*depend on the size of the batch.*Import the file"):
        u.load_model(tmp_path / "model", "numpy")


def test_numbers_that_are_linear_in_the_size_of_the_batch_are_stored(tmp_path, monkeypatch):
    def forward(self, x):
        return x * (len(x) - 1) + len(x) / 3 + x.size

    saved(tmp_path / "model", [layer := stranger(forward), u.Flatten(), u.FullyConnected(3)])
    snapshot = read_snapshot(tmp_path / "model")
    assert recording_difference(snapshot.facts["layers"][0], snapshot.tensors, layer) is None
    without_classes(monkeypatch)
    recorded = u.load_model(tmp_path / "model", "numpy").layers[0]
    for count in (1, 2, 20):
        assert_close(recorded(X[:count], "numpy", training=False), forward(None, X[:count]))


def test_a_difference_from_the_recording_is_named(tmp_path):
    def forward(self, x):
        return x * self.factors[self.training](len(x))

    layer = stranger(forward, factors=(np.ones_like, int))
    saved(tmp_path / "model", [layer, u.Flatten(), u.FullyConnected(3)])
    snapshot = read_snapshot(tmp_path / "model")

    def difference(*factors):
        layer.factors = factors
        return recording_difference(snapshot.facts["layers"][0], snapshot.tensors, layer)

    assert difference(np.ones_like, int) is None
    assert difference(np.zeros_like, int).startswith("its forward calls other operations")
    for changed in (lambda size: size + 1, lambda size: min(size, 100)):
        assert difference(np.ones_like, changed).startswith("in training, its forward")


@pytest.mark.parametrize("name", ["timed", "changes", "batched"])
def test_a_releases_recording_is_matched_to_its_class(name):
    model = u.load_model(second_release.FOLDER / f"{name}.safetensors", "numpy")
    assert type(model.layers[0]) is getattr(second_release, name.title())
    assert not isinstance(model.loss, RecordedLoss)


def test_a_releases_squeeze_keeps_a_batch_of_one(tmp_path, monkeypatch):
    layer = stranger(lambda self, x: ops.max(ops.squeeze(x[:, :1]), axis=1, keepdims=True))
    expected = saved(tmp_path / "model", [layer, u.FullyConnected(3)]).predict(X)
    snapshot = read_snapshot(tmp_path / "model")
    del snapshot.facts["layers"][0]["recording"]["format"]
    snapshot.write(tmp_path / "model")
    assert recording_difference(snapshot.facts["layers"][0], snapshot.tensors, layer) is None
    without_classes(monkeypatch)
    model = u.load_model(tmp_path / "model", "numpy")
    assert_close(model.predict(X[:1]), expected[:1])
    assert_close(
        onnxruntime.InferenceSession(model.as_onnx().SerializeToString()).run(None, {"input": X[:1]})[0], expected[:1]
    )


@pytest.mark.parametrize("step", [["__import__", ["os"], {}], ["Value", [], {}], ["exp", [{"value": 99}], {}], 7])
def test_a_file_can_name_only_operations(tmp_path, monkeypatch, step):
    saved(tmp_path / "model", [stranger(lambda self, x: ops.exp(x)), u.Flatten(), u.FullyConnected(3)])
    snapshot = read_snapshot(tmp_path / "model")
    snapshot.facts["layers"][0]["recording"]["evaluation"]["steps"][0] = step
    snapshot.write(tmp_path / "model")
    without_classes(monkeypatch)
    with pytest.raises(BadFormatError, match="recorded operations are damaged"):
        u.load_model(tmp_path / "model", "numpy").predict(X)


def test_a_users_type_may_have_the_name_of_a_built_in_one(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_TYPES", dict(registry._TYPES))  # so that later tests get the name back

    class Swish(u.Layer):
        MAPPING = ("silu",)

        def numpy_forward(self, x):
            return 2 * x

        def numpy_backward(self, dy):
            return 2 * dy

    training = saved(tmp_path / "model", [{"type": "silu"}, u.Silu(), u.Flatten(), u.FullyConnected(3)])
    for model in training, u.load_model(tmp_path / "model", "numpy"):
        assert [type(layer) for layer in model.layers[:2]] == [Swish, u.Silu]
