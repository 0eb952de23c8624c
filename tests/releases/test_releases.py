"""Programs and snapshots of earlier releases. Their folders were written by those releases. Never write them again."""

import json
import runpy
import shutil
from pathlib import Path

import format_2
import pytest
from released import curve, losses_of, runs

from veles_lite import selection
from veles_lite.testing import assert_close
from veles_lite.units import Range, load_model, run_with_snapshots, search

RECORDS = {file.parent: json.loads(file.read_text()) for file in Path(__file__).parent.glob("*/figures.json")}
FORMAT_2 = json.loads((format_2.FOLDER / "expected.json").read_text())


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


def test_a_study_that_was_killed_in_its_third_trial_goes_on():
    shutil.unpack_archive(Path(__file__).parent / "fdb918b/study.zip")
    workflow = runpy.run_path("tunable.py")["workflow"]
    trials = search(workflow, {"rate": Range(1e-3, 0.3, log=True)}, "study", trials=4, device="numpy")
    standings = [[trial.number, trial.settings["rate"], trial.best["validation_loss"]] for trial in trials]
    assert_close(standings, json.loads(Path("standings.json").read_text()))
    assert load_model([trial.snapshot for trial in trials[:3]], "numpy").predict([[1, 1, 1]]).shape == (1, 1)


@pytest.mark.parametrize("name", format_2.QUESTIONS)
def test_format_2_predicts(name):
    for ours, theirs in zip(format_2.answers(name), FORMAT_2["answers"][name], strict=True):
        assert_close(ours, theirs)


@pytest.mark.parametrize("name", format_2.TRAININGS)
def test_format_2_resumes(name):
    shutil.copy(format_2.FOLDER / f"{name}.safetensors", "last.safetensors")
    history = format_2.TRAININGS[name][0]().fit("numpy", seed=1, out=".", resume=True)
    assert_close(curve(history), FORMAT_2["losses"][name])


def test_format_2_resumes_a_workflow_wired_by_hand():
    shutil.copy(format_2.FOLDER / "by-hand.safetensors", "last.safetensors")
    (flow := format_2.by_hand())["map"].weights.write(0 * flow["map"].weights.read())  # only the file has them
    run_with_snapshots(flow, ".", resume=True)
    assert_close(flow["map"].weights.read(), FORMAT_2["prototypes"])
