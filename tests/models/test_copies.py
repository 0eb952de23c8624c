"""Layers and models can be copied and pickled, also after they have run."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest

from tests.backends import open_backend
from tests.units.training.test_wired_models import Gain
from veles_lite import ops
from veles_lite import units as u

X = np.random.default_rng(0).normal(size=(6, 4, 4, 1)).astype(np.float32)
DUPLICATES = pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda item: pickle.loads(pickle.dumps(item))], ids=["copy", "pickle"]
)


class Sorted(u.Layer):
    """No built-in layer does this, so its ONNX file runs as a whole graph."""

    def forward(self, x):
        return ops.sort(x, axis=-1)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, own in {"plain": [], "own": [Gain(), Sorted()]}.items():
        layers = [u.Conv(2), u.BatchNorm(), u.FullyConnected(3), *own]
        training = u.Training(u.Dataset((X, np.arange(6) % 3)), layers, u.SoftmaxCrossEntropy(), epochs=1)
        training.fit(device="numpy")
        training.save(folder / f"{name}.safetensors")
        training.as_model().export(folder / f"{name}.onnx")
    layers = [u.Conv(2, padding=1), u.MaxPooling(2), Gain(), u.Upsample(2), u.Conv(1, kernel=1)]
    training = u.Training(u.Dataset((X, X), (X, X)), layers, u.MeanSquaredError(), epochs=1)
    training.fit(device="numpy")
    training.save(folder / "images.safetensors")
    training.as_model().export(folder / "images.onnx")
    return folder


@DUPLICATES
@pytest.mark.parametrize("label", ["numpy", "cpu"])
@pytest.mark.parametrize("name", ["plain.safetensors", "own.safetensors", "plain.onnx", "own.onnx"])
def test_a_copy_predicts_alike_with_weights_of_its_own(files, name, label, duplicate):
    model = u.load_model(files / name, open_backend(label))
    unused = duplicate(model)
    expected = [model.predict(X) for _ in range(3)][-1]
    if name.endswith(".onnx"):
        inputs = {next(iter(model.session.file.inputs)): X}
        outputs = [model.run(inputs) for _ in range(2)][-1]
    used = duplicate(model)
    for weights in (own for layer in model.layers for own in layer.parameters()):
        weights.write(np.zeros(weights.shape))
    assert not np.array_equal(model.predict(X), expected)
    for other in (unused, used):
        assert other.device.backend == label
        np.testing.assert_array_equal(other.predict(X), expected)
        if name.endswith(".onnx"):
            np.testing.assert_equal(other.run(inputs), outputs)


@DUPLICATES
def test_an_ensemble_and_a_trainings_own_model_are_copied(files, duplicate):
    training = u.Training(u.Dataset((X, np.arange(6) % 3)), [u.FullyConnected(3)], u.SoftmaxCrossEntropy(), epochs=1)
    training.fit(device="numpy")
    for model in training.as_model(), u.load_model([files / "plain.safetensors", files / "own.safetensors"], "numpy"):
        np.testing.assert_array_equal(model.predict(X), duplicate(model).predict(X))


@DUPLICATES
def test_a_layer_that_takes_shortcuts_is_copied(device, duplicate):
    layer = u.FullyConnected(2)
    expected = [layer(X, device) for _ in range(20)][-1]
    other = duplicate(layer)
    layer.weights.write(np.zeros(layer.weights.shape))
    np.testing.assert_array_equal(other(X, device), expected)


def test_another_process_opens_its_own_device(files, cpu):
    model = u.load_model(files / "plain.safetensors", cpu)
    code = "import pickle, sys; model, x = pickle.load(sys.stdin.buffer); sys.stdout.buffer.write(model.predict(x))"
    result = subprocess.run([sys.executable, "-c", code], input=pickle.dumps((model, X)), capture_output=True)
    assert result.stdout == model.predict(X).tobytes(), result.stderr


@DUPLICATES
@pytest.mark.parametrize("label", ["numpy", "cpu"])
@pytest.mark.parametrize("suffix", ["safetensors", "onnx"])
def test_it_is_copied_after_images_of_other_sizes(files, suffix, label, duplicate):
    model, other = u.load_model(files / f"images.{suffix}", open_backend(label)), np.tile(X, (1, 2, 3, 1))[:, 1:]
    expected = [model.predict(x) for x in (X, other, X, other)][2:]
    twin = duplicate(model)
    for x, y in zip((X, other), expected, strict=True):
        np.testing.assert_array_equal(twin.predict(x), y)
        np.testing.assert_array_equal(duplicate(twin).predict(x), y)
