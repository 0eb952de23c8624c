"""Snapshots whose facts were edited, with a checksum to match."""

import json

import numpy as np
import pytest
import safetensors.numpy

from tests.units.layers.own_layers import Gain
from tests.units.training import runs
from veles_lite import BadFormatError, VelesError
from veles_lite.snapshot import _checksum, read_snapshot
from veles_lite.testing import assert_close
from veles_lite.units import Dataset, FullyConnected, SoftmaxCrossEntropy, Training, load_model

X = np.random.default_rng(0).normal(size=(40, 16))
EDITS = {
    "deep": lambda facts: facts.update(deep="@@"),
    "negative batch": lambda facts: facts["run"].update(batch_size=-1),
    "fractional batch": lambda facts: facts["run"].update(batch_size=1.5),
    "no layers": lambda facts: facts.update(layers=[]),
    "its own input": lambda facts: facts["layers"][0].update(inputs=["dense1"]),
    "scaling": lambda facts: facts["signature"]["preprocessing"].update(inputs={"mean": [1, 2], "deviation": [1, 1]}),
    "sample": lambda facts: facts["signature"].update(sample=[-16]),
    "ragged": lambda facts: facts["signature"].update(ragged=[1]),
    "a category": lambda facts: with_column(facts, categories=[7]),
    "no list of categories": lambda facts: with_column(facts, categories=0, flagged=True),
    "an origin": lambda facts: with_column(facts, origin="x"),
    "a date's part": lambda facts: with_column(facts, kind="date", words=["era"]),
}


def with_column(facts, **fields):
    columns = [{"name": f"c{n}", **fields} for n in range(16)]
    facts["signature"]["preprocessing"]["table"] = {"columns": columns, "label": "y", "missing": "error"}


@pytest.fixture(scope="module")
def trained():
    training = Training(Dataset((X, np.arange(40) % 3)), [FullyConnected(3)], SoftmaxCrossEntropy(), epochs=1)
    training.fit("numpy")
    return training


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_gets_one_line(trained, tmp_path, name):
    trained.save(path := tmp_path / "model.safetensors")
    snapshot = read_snapshot(path)
    EDITS[name](snapshot.facts)
    text = json.dumps(snapshot.facts).replace('"@@"', "[" * 100_000 + "]" * 100_000)
    metadata = {"veles_lite": text, "veles_lite_crc32": _checksum(text, snapshot.tensors)}
    safetensors.numpy.save_file(snapshot.tensors, path, metadata)
    with pytest.raises(VelesError, match=r"^[^\n]*model.safetensors[^\n]*$"):
        load_model(path, "numpy")


def test_a_prediction_that_overflows_names_its_sample(trained):
    with pytest.raises(BadFormatError, match="Sample 1: its prediction is NaN"):
        trained.predict([X[0], 3e38 * np.sign(trained.layers[0].weights.read()[:, 0])])


def test_a_flag_counts_by_its_truth(cpu, trained, tmp_path):
    trained.save(path := tmp_path / "model.safetensors")
    snapshot = read_snapshot(path)
    snapshot.facts["layers"][0]["settings"]["force_numpy"] = []
    snapshot.write(path)
    assert_close(load_model(path, cpu).predict(X), trained.predict(X))


@pytest.mark.parametrize("inputs", [[{"": 7}], [{"": [2, "float32", False]}], [{"": [["x"], "float32", False]}]])
def test_a_recorded_layers_inputs_are_checked_as_it_loads(tmp_path, inputs):
    training = Training(Dataset((X, np.arange(40) % 3)), [Gain()], SoftmaxCrossEntropy(), epochs=1)
    training.initialize("numpy")
    training.save(path := tmp_path / "model.safetensors")
    snapshot = read_snapshot(path)
    snapshot.facts["layers"][0]["type"] = "Unknown"
    snapshot.write(path)
    assert load_model(path, "numpy").predict(X).shape == X.shape
    snapshot.facts["layers"][0]["recording"]["inputs"] = inputs
    snapshot.write(path)
    with pytest.raises(BadFormatError, match="is damaged"):
        load_model(path, "numpy")


def test_a_scaling_that_does_not_fit_the_outputs(trained, tmp_path):
    trained.save(path := tmp_path / "model.safetensors")
    snapshot = read_snapshot(path)
    snapshot.facts["signature"]["preprocessing"]["targets"] = {"mean": [1, 2], "deviation": [1, 1]}
    snapshot.write(path)
    with pytest.raises(BadFormatError, match="3 outputs don't fit the scaling of the 2 targets"):
        load_model(path, "numpy").predict(X)


@pytest.mark.parametrize("link", ["output_offset", "output_shape_source"])
def test_a_link_to_nothing(tmp_path, link):
    (training := runs.build()).initialize("numpy")
    training.save(path := tmp_path / "model.safetensors")
    snapshot = read_snapshot(path)
    next(layer for layer in snapshot.facts["layers"] if layer["links"])["links"][link][1] = "gone"
    snapshot.write(path)
    with pytest.raises(VelesError, match=f"'{link}' must be an Array"):
        load_model(path, "numpy").predict(runs.X)
