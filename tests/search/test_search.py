"""Searches, and ensembles of what they leave."""

import json
import os
import shlex
import subprocess
import sys

import numpy as np
import pytest
from typer.testing import CliRunner

from tests.search import tunable
from veles_lite import BadFormatError, VelesError
from veles_lite import units as u
from veles_lite.cli.app import app
from veles_lite.cli.searching import parse_space
from veles_lite.testing import assert_close

pytestmark = pytest.mark.usefixtures("no_reports")
SEARCH = ["search", tunable.__file__, "--device", "numpy"]
RATES = {"rate": u.Range(1e-3, 0.3, log=True)}


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def search(space, out, **options):
    return u.search(tunable.workflow, space, out, device="numpy", **options)


def start(out, trials, **environment):
    command = [sys.executable, "-m", "veles_lite", *SEARCH, "rate=0.001..0.3:log", "--out", out, "--trials", trials]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | environment)


@pytest.mark.parametrize("sampler", ["tpe", "genetic"])
def test_the_best_by_validation_lead_and_keep_their_snapshots(tmp_path, sampler):
    trials = search(RATES, tmp_path, trials=12, keep=2, sampler=sampler, prune=sampler == "tpe")
    assert sorted(trial.number for trial in trials) == [*range(12)]
    assert ("pruned" in {trial.outcome for trial in trials}) == (sampler == "tpe")
    finished = [trial for trial in trials if trial.outcome == "finished"]
    assert finished[0].best["validation_loss"] == min(trial.best["validation_loss"] for trial in finished) < 0.01
    assert set(tmp_path.glob("trials/*/best.safetensors")) == {trial.snapshot for trial in trials[:2]}
    assert_close(u.load_model(trials[0].snapshot, "numpy").predict([[1, 1, 1]]), [[6]], tolerance=0.05)


def test_trials_that_diverge_or_fail_are_recorded_and_none_is_repeated(tmp_path):
    trials = search({"rate": [0.05, 1e9], "width": u.Range(1, 2)}, tmp_path, trials=14)
    outcomes = sorted((*trial.settings.values(), trial.outcome) for trial in trials)
    assert outcomes == [(0.05, 1, "finished"), (0.05, 2, "failed"), (1e9, 1, "diverged"), (1e9, 2, "failed")]
    assert "targets don't fit" in next(trial.cause for trial in trials if trial.outcome == "failed")


def test_the_printed_command_repeats_the_best_trial(tmp_path):
    result = invoke(*SEARCH, "rate=1e-3..1e-2", "hidden=[],[2,2]", "epochs=2", "--trials", 3, "--out", tmp_path / "a")
    best = next(line for line in result.stdout.splitlines() if line.endswith("best.safetensors")).split()[-1]
    assert invoke(*shlex.split(result.stdout.splitlines()[-1])[1:], "--out", tmp_path / "b").exit_code == 0
    again, found = (u.load_model(path, "numpy").predict(tunable.X) for path in (tmp_path / "b/best.safetensors", best))
    assert np.array_equal(again, found)


def test_a_killed_search_goes_on_as_an_unbroken_one(tmp_path):
    killed = start(tmp_path / "a", "4", CUT="3")
    assert (killed.communicate()[0].count("finished"), killed.returncode) == (2, 9)
    first_epoch = (tmp_path / "a/trials/2/metrics.jsonl").read_text()
    resumed, unbroken = (search(RATES, tmp_path / name, trials=4) for name in "ab")
    assert [(t.number, t.settings, t.best["validation_loss"]) for t in resumed] == [
        (t.number, t.settings, t.best["validation_loss"]) for t in unbroken
    ]
    assert (tmp_path / "a/trials/2/metrics.jsonl").read_text().startswith(first_epoch)  # with its time


def test_processes_share_a_study(tmp_path):
    outputs = [process.communicate()[0] for process in [start(tmp_path, "10") for _ in range(2)]]
    numbers = [int(line.split()[1]) for text in outputs for line in text.splitlines() if " rate=" in line[:15]]
    assert sorted(numbers) == [*range(10)]
    assert len({trial.settings["rate"] for trial in search(RATES, tmp_path, trials=10)}) == 10


def test_a_folder_takes_one_search_unless_that_had_no_result(tmp_path):
    with pytest.raises(VelesError, match=r"Every trial has failed.*targets don't fit"):
        search(RATES | {"width": [2]}, tmp_path)
    assert len(search(RATES, tmp_path, trials=1)) == 1
    with pytest.raises(VelesError, match="in which epochs is 3, but here it is 2"):
        search(RATES | {"epochs": [2]}, tmp_path)


def test_a_bug_in_some_trials_stops_no_search(tmp_path):
    def workflow(rate):
        return tunable.workflow(0.01 / rate)

    first, second = u.search(workflow, {"rate": [0, 1]}, tmp_path, device="numpy")
    assert (first.outcome, second.outcome) == ("finished", "failed")
    assert second.cause.startswith(f"ZeroDivisionError in {__file__}")


def test_a_trial_that_always_kills_its_process_is_given_up(tmp_path):
    def workflow(rate):
        raise KeyboardInterrupt

    for _ in range(3):
        with pytest.raises(KeyboardInterrupt):
            u.search(workflow, RATES, tmp_path, trials=1, device="numpy")
    with pytest.raises(VelesError, match="killed 3 times"):
        u.search(workflow, RATES, tmp_path, trials=1, device="numpy")


def test_a_search_deletes_nothing_that_was_kept_or_is_not_its_own(tmp_path):
    search(RATES, tmp_path / "50%20", trials=3, keep=3)
    assert all(trial.snapshot.exists() for trial in search(RATES, tmp_path / "50%20", trials=3, keep=1))
    (tmp_path / "50%20" / "study.db").write_text("damaged" * 99)
    with pytest.raises(VelesError, match="can't be used: file is not a database"):
        search(RATES, tmp_path / "50%20")
    (tmp_path / "trials").mkdir()
    with pytest.raises(VelesError, match="of another program"):
        search(RATES, tmp_path)


def test_settings_are_read_by_their_types():
    assert parse_space(tunable.workflow, ["rate=1..2", "width=1..8:log", "epochs=2, 3", "hidden=4,8"]) == {
        "rate": u.Range(1.0, 2.0),
        "width": u.Range(1, 8, log=True),
        "epochs": [2, 3],
        "hidden": [(4,), (8,)],
    }


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("rte=1,2", "Did you mean 'rate'"),
        ("rate=0..1:log", "must start above 0"),
        ("rate=2..1", "from a low number to a higher one"),
        ("rate=1..2:lin", "a range is LOW..HIGH"),
        ("hidden=1..2", "for a single number"),
        ("width=1..2.5", "must be a whole number"),
        ("rate=0.1", "nothing to search"),
    ],
)
def test_a_mistaken_space(tmp_path, setting, message):
    assert message in invoke(*SEARCH, setting, "--out", tmp_path / "a").stderr
    assert not (tmp_path / "a").exists()


def trained(path, seed, classes="abc", loss=u.SoftmaxCrossEntropy, outputs=3, **options):
    y = tunable.X.argmax(axis=1) if outputs == 3 else (tunable.X[:, :1] > 0).astype(np.float32)
    data = u.Dataset((tunable.X, y), **{"classes": classes} if outputs == 3 else {}, **options)
    training = u.Training(data, [u.FullyConnected(outputs)], loss(), epochs=1, batch_size=5 + seed)
    training.fit("numpy", seed)
    training.save(path)
    return training.predict(tunable.X), y


@pytest.mark.parametrize(
    ("loss", "outputs", "expected"),
    [
        (u.SoftmaxCrossEntropy, 3, lambda p, y: -np.log(p[np.arange(40), y]).mean()),
        (u.BinaryCrossEntropy, 1, lambda p, y: -np.log(np.where(y, p, 1 - p)).mean()),
        (u.MeanSquaredError, 1, lambda p, y: np.square(p - y).mean()),
    ],
)
def test_an_ensemble_averages_its_models(tmp_path, loss, outputs, expected):
    paths = [tmp_path / f"{seed}.safetensors" for seed in range(2)]
    (a, y), (b, _) = (trained(path, n, loss=loss, outputs=outputs, normalize=n > 0) for n, path in enumerate(paths))
    np.savez(tmp_path / "data.npz", x=tunable.X, y=y)
    assert_close(u.load_model(paths, "numpy").predict(tunable.X), (a + b) / 2)
    arguments = [*paths, tmp_path / "data.npz", "--device", "numpy"]
    assert invoke("predict", *arguments, "--out", tmp_path / "y.npy").exit_code == 0
    assert_close(np.load(tmp_path / "y.npy"), (a + b) / 2)
    scores = json.loads(invoke("evaluate", *arguments, "--format", "json").stdout)
    assert_close(scores["loss"], expected((a + b) / 2, y))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"classes": "acb"}, "classes differ"), ({"loss": u.Huber, "outputs": 1}, "outputs differ")],
)
def test_models_that_answer_other_questions_make_no_ensemble(tmp_path, options, message):
    trained(tmp_path / "a", 0)
    trained(tmp_path / "b", 0, **options)
    with pytest.raises(BadFormatError, match=message):
        u.load_model([tmp_path / "a", tmp_path / "b"], "numpy")


def test_table_models_need_the_same_label_and_read_their_own_columns(tmp_path):
    def trained_on(name, header, label):
        (tmp_path / name).write_text(header + "".join(f"\n{n},{n % 7},k{n % 2},k{n // 2 % 2}" for n in range(20)))
        training = u.Training(
            u.load_dataset(tmp_path / name, label=label), u.FullyConnected(2), u.SoftmaxCrossEntropy()
        )
        training.initialize("numpy")
        training.save(tmp_path / name[0])
        return tmp_path / name[0]

    first = trained_on("a.csv", "p,q,r,s", "r")
    with pytest.raises(BadFormatError, match="labels differ"):
        u.load_model([first, trained_on("b.csv", "p,q,r,s", "s")], "numpy")
    swapped = u.load_model([first, trained_on("c.csv", "q,p,r,s", "r")], "numpy")
    assert swapped.predict(tmp_path / "a.csv").shape == (20, 2)
    with pytest.raises(BadFormatError, match="Give a file"):
        swapped.predict(np.zeros((1, 4)))
