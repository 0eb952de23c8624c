"""Training and prediction with precision="float64"."""

from pathlib import Path

import numpy as np
import pytest

from veles_lite import units as u
from veles_lite.snapshot import read_snapshot
from veles_lite.testing import assert_close

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.standard_normal((20, 6, 2)), RANDOM.standard_normal((20, 3))


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def many_kinds():
    return u.Conv(4), u.BatchNorm(), u.MaxPooling(2), u.GRU(4, "last"), u.Dropout(0.1), u.FullyConnected(3)


def stored_types(folder):
    return {values.dtype.name for values in read_snapshot(Path(folder, "last.safetensors")).tensors.values()}


def training(*layers, **options):
    data = u.Dataset(train=(X, Y), validation=(X, Y), dtype=np.float64, **options)
    return u.Training(data, [*layers], u.MeanSquaredError(), optimizer=u.SGD(0.1), epochs=2, batch_size=10)


def test_every_backend_trains_as_the_reference_does(kernel_device):
    ours, reference = (training(*many_kinds(), normalize=True) for _ in range(2))
    ours.fit(kernel_device, precision="float64", out="run")
    reference.fit("numpy:float64")
    assert_close(ours.predict(X), reference.predict(X), tolerance=1e-12)
    loaded = u.load_model("run/last.safetensors", kernel_device, precision="float64")
    assert_close(loaded.predict(X), reference.predict(X), tolerance=1e-12)
    assert "float32" not in stored_types("run")


def test_no_digit_of_the_data_is_lost(device):
    layer = u.FullyConnected(3)
    run = training(u.Flatten(), layer)
    run.optimizer.learning_rate = 0.0
    history = run.fit(device, precision="float64")
    expected = X.reshape(20, -1) @ layer.weights.read() + layer.bias.read()
    assert_close(run.predict(X), expected, tolerance=1e-14)
    loss = pytest.approx(np.square(expected - Y).mean(), rel=1e-13)
    assert history[-1]["validation_loss"] == loss
    assert run.evaluate((X, Y)).loss == loss


def test_networks_stay_float32_by_default(device):
    layer = u.FullyConnected(3)
    layer.weights.write(RANDOM.standard_normal((12, 3)))
    run = training(u.Flatten(), layer)
    run.fit(device)
    assert {layer.weights.dtype, layer.output.dtype, run.predict(X).dtype} == {np.dtype(np.float32)}


def test_weights_move_between_the_precisions():
    training(u.Flatten(), u.FullyConnected(3)).fit("numpy", out="single")
    run = training(u.load_model("single/last.safetensors", "numpy").network())
    run.fit("numpy", precision="float64", out="double")
    model = u.load_model("double/last.safetensors", "numpy")
    assert stored_types("double") == {"float64"}
    assert model.predict(X).dtype == np.float32
    assert_close(model.predict(X), run.predict(X))
