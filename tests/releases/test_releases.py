"""Programs and snapshots of earlier releases. Their folders were written by those releases. Never write them again."""

import json
import shutil
from pathlib import Path

import pytest
from released import curve, losses_of, runs

from veles_lite import selection
from veles_lite.testing import assert_close
from veles_lite.units import load_model

RECORDS = {file.parent: json.loads(file.read_text()) for file in Path(__file__).parent.glob("*/figures.json")}


def recorded(kind):
    entries = ((folder, *entry) for folder, record in RECORDS.items() for entry in record[kind].items())
    return [pytest.param(*entry, id=f"{entry[0].name}-{entry[1]}") for entry in entries]


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(cpu, tmp_path, monkeypatch):
    monkeypatch.setattr(selection, "BACKENDS", ("cpu", "opencl", "numpy"))  # keeps "auto" off the slow stand-in
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(("folder", "page", "expected"), recorded("examples"))
def test_a_documented_example_gives_the_same_losses(folder, page, expected):
    for ours, theirs in zip(losses_of(folder / f"{page}.md"), expected, strict=True):
        assert_close(ours, theirs)


@pytest.mark.parametrize("label", ["numpy", "cpu"])
@pytest.mark.parametrize(("folder", "name", "expected"), recorded("snapshots"))
def test_a_snapshot_predicts_and_resumes(folder, name, expected, label):
    training, file = runs(folder)[name](), shutil.copy(folder / f"{name}.safetensors", "last.safetensors")
    assert_close(load_model(file, label).predict(training.data.validation.x), expected["predictions"])
    assert_close(curve(training.fit(label, seed=1, out=".", resume=True)), expected["losses"])
