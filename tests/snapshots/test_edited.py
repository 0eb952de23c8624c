"""Snapshots whose facts were edited, with a checksum to match."""

import json

import numpy as np
import pytest
import safetensors.numpy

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
