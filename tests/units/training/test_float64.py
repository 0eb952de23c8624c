"""Training and prediction with precision="float64"."""

import json
from collections import UserList
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from tests.backends import open_backend
from veles_lite import Workflow
from veles_lite import units as u
from veles_lite.cli.app import app
from veles_lite.data import rows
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
    loaded = u.load_model("run/last.safetensors", kernel_device)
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
    model = u.load_model("double/last.safetensors", "numpy", precision="float32")
    assert stored_types("double") == {"float64"}
    assert model.predict(X).dtype == np.float32
    assert_close(model.predict(X), run.predict(X))


FLAT = X.reshape(20, -1)


def from_a_table():
    np.savetxt("table.csv", np.c_[FLAT, Y[:, 0]], delimiter=",", header=",".join("abcdefghijkly"), comments="")
    return u.load_dataset("table.csv", label="y", regression=True, normalize=False)


def from_a_file():
    np.savez("arrays.npz", x=FLAT, y=Y)
    return u.load_dataset("arrays.npz")


def from_disk():
    np.save("x.npy", FLAT)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rows, "IN_MEMORY_BYTES", 0)
        return u.Dataset((np.load("x.npy", "r"), Y), (FLAT, Y)).merge_validation()


SOURCES = {
    "arrays": lambda: u.Dataset((FLAT, Y)),
    "a fold": lambda: u.Dataset((FLAT, Y)).folds(3)[1],
    "no targets": lambda: u.Dataset((FLAT, Y)).reconstruction(),
    "sequences": lambda: u.Dataset((u.Sequences(X, [6] * 20), Y), (u.Sequences(X[:, :4], [4] * 20), Y)),
    "items": lambda: u.Dataset(UserList(zip(FLAT, Y, strict=True))).merge_validation(),
    "a stream": lambda: u.Dataset(lambda: [(FLAT[:9], Y[:9]), (FLAT[9:], Y[9:])], (FLAT, Y)),
    "a table": from_a_table,
    "a file": from_a_file,
    "on disk": from_disk,
}


@pytest.mark.parametrize("label", ["numpy", "cpu"])
@pytest.mark.parametrize("source", SOURCES)
def test_data_of_any_source_keeps_its_digits(label, source):
    data = SOURCES[source]()
    assert data.train.x.dtype == np.float32
    flow = Workflow()
    flow.precision = "float64"
    (loader := u.Loader(data, 64)).link_from(flow.start_point)
    flow.end_point.link_from(loader)
    flow.initialize(open_backend(label))
    for _ in ("train", "validation"):
        loader.run()
        for batch in (loader.output, loader.target):
            assert np.isin(batch.read(), [0, *X.flat, *Y.flat]).all()


def test_a_change_to_the_data_holds():
    given = FLAT.copy()
    data = u.Dataset((given, Y), (FLAT, Y))
    data.train.x[0], given[1] = 7, 9
    expected = [np.full(12, 7), FLAT[1].astype(np.float32), *FLAT[2:]]
    assert np.array_equal(data.train.in_doubles().x, expected)


def test_a_table_is_predicted_with_all_its_digits():
    run = u.Training(from_a_table(), [u.FullyConnected(1)], u.MeanSquaredError(), epochs=1)
    run.fit("numpy", precision="float64", out="run")
    answers = CliRunner().invoke(
        app, ["predict", "run/last.safetensors", "table.csv", "--format=jsonl", "--device", "numpy"]
    )
    assert_close(
        [json.loads(line)["prediction"] for line in answers.stdout.splitlines()],
        run.predict(FLAT)[:, 0],
        tolerance=1e-14,
    )


def test_first_values_keep_their_digits():
    class Scaled(u.Layer):
        def forward(self, x):
            return x * self.parameter("scale", (1,), init=0.1, trainable=False)

    run = training(u.Flatten(), layer := Scaled(), u.FullyConnected(3))
    run.fit("numpy", precision="float64")
    assert layer.scale.read().item() == 0.1
