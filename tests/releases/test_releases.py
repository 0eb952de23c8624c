"""Programs and snapshots of earlier releases. Their folders were written by those releases. Never write them again."""

import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.backends import require_the_hub
from tests.releases import awkward_tables, format_2, second_release
from tests.releases.released import RELEASES, curve, losses_of, runs
from veles_lite import BadFormatError, VelesError, selection
from veles_lite import units as u
from veles_lite.automatic import jobs
from veles_lite.automatic.settings import Settings
from veles_lite.snapshot import read_snapshot
from veles_lite.testing import TOLERANCE, assert_close
from veles_lite.units import FullyConnected, Range, load_model, run_with_snapshots, search

RECORDS = {folder: json.loads((folder / "figures.json").read_text()) for folder in RELEASES}
SECOND = RECORDS[second_release.FOLDER]
FORMAT_2 = json.loads((format_2.FOLDER / "expected.json").read_text())


def recorded(kind):
    entries = ((folder, *entry) for folder, record in RECORDS.items() for entry in record.get(kind, {}).items())
    return [pytest.param(*entry, id=f"{entry[0].name}-{entry[1]}") for entry in entries]


# Releases may have a page in common.
EXAMPLES = {(case.values[0] / f"{case.values[1]}.md").read_bytes(): case for case in recorded("examples")}


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(cpu, tmp_path, monkeypatch):
    monkeypatch.setattr(selection, "BACKENDS", ("cpu", "opencl", "numpy"))  # keeps "auto" off the slow stand-in
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(("folder", "page", "expected"), EXAMPLES.values())
def test_a_documented_example_gives_the_same_losses(folder, page, expected, monkeypatch):
    if page == "pretrained":
        require_the_hub()
    if page == "train":
        # The model that `train` picks is ours to improve. The page asserts how good it must be.
        assert [*map(len, losses_of(folder / f"{page}.md"))] == [*map(len, expected)]
        return
    if page == "training":
        # In the fourth epoch two cells of a pool's window are 9e-8 apart, and the order of earlier sums picks one.
        # Only numpy keeps that order from release to release.
        assert_close(losses_of(folder / f"{page}.md")[0][:3], expected[0][:3], tolerance=TOLERANCE)
        monkeypatch.setattr(selection, "BACKENDS", ("numpy",))
        monkeypatch.setattr(selection, "_SHARED", {})
    # In one run a ReLU's input is 4e-8, whose sign rounding decides. The release's own backends went different ways.
    on_numpy = RECORDS[folder].get("examples on numpy", {}).get(page, expected)
    for ours, *outcomes in zip(losses_of(folder / f"{page}.md"), expected, on_numpy, strict=True):
        theirs = min(outcomes, key=lambda outcome: np.abs(np.subtract(ours, outcome)).max())
        # Processors' instructions for bfloat16 round their sums in their own ways.
        assert_close(ours, theirs, tolerance=2**-8 if page == "precision" else TOLERANCE)


@pytest.mark.parametrize(("folder", "name", "expected"), recorded("snapshots"))
def test_a_snapshot_predicts_and_resumes(folder, name, expected):
    label = "cpu" if name == "own-kernels" else "numpy"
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


@pytest.mark.parametrize("name", second_release.QUESTIONS)
def test_what_the_second_release_stored_predicts(name):
    assert_close(second_release.answers(name), SECOND["answers"][name])


@pytest.mark.parametrize("folder", RELEASES, ids=lambda folder: folder.name)
def test_models_of_awkward_tables_predict_as_they_did(folder):
    for name, expected in json.loads((awkward_tables.FOLDER / f"{folder.name}.json").read_text()).items():
        assert_close(awkward_tables.answers(name).ravel(), expected)


def test_recorded_layers_predict_without_their_classes():
    code = "import json, sys; from veles_lite.units import Sequences, load_model\n"
    code += "for file, x, lengths in json.load(sys.stdin):\n"
    code += "    print(load_model(file, 'numpy').predict(Sequences(x, lengths) if lengths else x).tolist())"
    names = ["timed.safetensors", "changes.safetensors", "batched.safetensors"]
    questions = [(second_release.FOLDER / name, second_release.QUESTIONS[name]) for name in names]
    plain = [
        [str(file), np.asarray(x).tolist(), np.asarray(getattr(x, "lengths", [])).tolist()] for file, x in questions
    ]
    output = subprocess.check_output([sys.executable, "-c", code], input=json.dumps(plain), text=True)
    for name, line in zip(names, output.splitlines(), strict=True):
        assert_close(json.loads(line), SECOND["answers"][name])


@pytest.mark.parametrize("name", second_release.TRAININGS)
def test_what_the_second_release_stored_resumes(name):
    shutil.copy(second_release.FOLDER / f"{name}.safetensors", "last.safetensors")
    history = second_release.TRAININGS[name][0]().fit("numpy", out=".", resume=True)
    assert_close(curve(history), SECOND["losses"][name])


def test_the_second_releases_folds_resume_but_not_as_todays_train():
    shutil.copytree(second_release.FOLDER / "table", "table")
    with pytest.raises(VelesError, match="holds another run's"):
        u.train(second_release.TABLE, "y", out="table", device="numpy", epochs=2, folds=2, resume=True)
    squares = []
    for number, data in enumerate(jobs.plan(second_release.TABLE, "y", Settings()).data.folds(2), start=1):
        facts = read_snapshot(Path(f"table/fold-{number}/last.safetensors")).facts
        embedding, members = ({"type": own["type"], "name": own["name"], **own["settings"]} for own in facts["layers"])
        optimizer = u.AdamW(u.Warmup(u.Cosine(2e-2)), weight_decay=0.1, betas=(0.9, 0.95))
        options = {name: facts["run"][name] for name in ("epochs", "batch_size", "ema")}
        training = u.Training(data, [embedding, members], u.MeanSquaredError(), optimizer, patience=12, **options)
        training.layers[0].tune(weight_decay=0)
        training.fit("numpy", out=f"table/fold-{number}", resume=True)
        squares += [training.evaluate(data.validation).rmse ** 2] * data.validation.samples
    assert np.sqrt(np.mean(squares)) == pytest.approx(SECOND["table"]["cross-validation RMSE"], rel=1e-4)


def test_the_second_releases_run_that_was_wired_by_hand_resumes(caplog):
    shutil.copy(second_release.FOLDER / "by-hand.safetensors", "last.safetensors")
    run_with_snapshots(flow := second_release.by_hand(), ".", resume=True)
    assert "from the beginning" not in caplog.text
    assert_close(second_release.outcome_by_hand(flow), SECOND["by hand"])


def test_a_run_on_a_releases_onnx_layers_resumes_twice(caplog):
    shutil.copy(second_release.FOLDER / "onnx-layers.safetensors", "last.safetensors")
    for epochs in (2, 3):
        (training := second_release.TRAININGS["onnx-layers"][0]()).epochs = epochs
        history = training.fit("numpy", out=".", resume=True)
    assert_close(curve(history), SECOND["losses"]["onnx-layers"])
    assert "goes on with the layers in its snapshot" in caplog.text


def test_an_onnx_graph_takes_the_place_of_no_layers_of_ours():
    def training(first):
        return second_release.training(second_release.ROWS, second_release.LABELS, [first, FullyConnected(3)])

    training(FullyConnected(5)).fit("numpy", out=".")
    with pytest.raises(BadFormatError, match="its layer 1 is dense1"):
        training(second_release.onnx_graph()).fit("numpy", out=".", resume=True)
