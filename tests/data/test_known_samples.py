"""`evaluate` on the files that a model was trained on."""

import json

import numpy as np
import pandas
import pytest

from tests.cli.test_own_files import in_own_folder, succeed  # noqa: F401
from tests.data.test_image_files import save
from veles_lite import units as u


def table(count=200, seed=0):
    x = np.random.default_rng(seed).normal(size=(count, 3)).round(4)
    return pandas.DataFrame(x, columns=[*"abc"]).assign(y=np.where(x.sum(axis=1) > 0, "up", "down"))


def trained(source, out="run", **options):
    training = u.Training(u.load_dataset(source, **options), [u.FullyConnected(2)], u.SoftmaxCrossEntropy(), epochs=1)
    training.fit("numpy", out=out)
    return training, u.load_model(f"{out}/best.safetensors", "numpy")


def counts(result):
    return {own.split: own.samples for own in (result, *result.apart.values())}


def test_the_held_out_rows_are_scored_and_the_others_apart():
    table().to_csv("table.csv", index=False)
    training, model = trained("table.csv", label="y")
    for result in (model.evaluate("table.csv"), training.evaluate(table()), model.evaluate(table()[::-1])):
        assert counts(result) == {"held-out": 20, "validation": 20, "train": 160}
        assert result.loss == pytest.approx(training.decision.test.loss)
    assert counts(model.evaluate("table.csv", split="all")) == {"all": 200}
    output = succeed("evaluate", "run/best.safetensors", "table.csv")
    assert "The held-out set, 20 samples" in output
    assert "the 160 train samples" in output
    scores = json.loads(succeed("evaluate", "run/best.safetensors", "table.csv", "--format", "json"))
    assert (scores["split"], scores["apart"]["train"]["samples"]) == ("held-out", 160)


def test_new_rows_count_as_held_out():
    _, model = trained(table(), label="y")
    assert counts(model.evaluate(pandas.concat([table(), table(300, 1)])))["held-out"] == 320
    assert counts(model.evaluate(table(300, 1))) == {"all": 300}


def test_rows_that_repeat_by_themselves_are_not_taken_for_old_ones():
    training, model = trained(table().round(), label="y")
    assert counts(model.evaluate(table(seed=1).round())) == {"all": 200}
    assert model.evaluate(table().round()).loss == pytest.approx(training.decision.test.loss)


def test_folds_have_learnt_from_all_but_the_test_rows():
    result = u.train(table(), "y", out="run", device="numpy", folds=2, epochs=1)
    for model in (result.model, u.load_model("run/best.safetensors", "numpy")):
        assert counts(model.evaluate(table())) == {"held-out": 20, "train": 180}
        assert model.evaluate(table()).accuracy == result.scores["test accuracy"]


def test_an_ensemble_holds_out_what_all_its_models_did():
    first, second = (trained(table(), f"run{seed}", label="y", test=0.4, seed=seed)[0].data for seed in (0, 1))
    both = u.load_model(["run0/best.safetensors", "run1/best.safetensors"], "numpy").evaluate(table())
    assert 0 < both.samples == len({*first.names["test"]} & {*second.names["test"]}) < 80


@pytest.mark.parametrize("source", ["photos", "set.npz"])
def test_images_and_arrays(source, tmp_path):
    x, y = np.random.default_rng(0).integers(256, size=(40, 6, 6), dtype=np.uint8), np.arange(40) % 2
    np.savez("set.npz", x=x, y=y)
    for number, picture in enumerate(x):
        save(tmp_path / f"photos/{y[number]}/{number}.png", picture)
    training, model = trained(source)
    assert counts(model.evaluate(source)) == {"held-out": 4, "validation": 4, "train": 32}
    assert model.evaluate(source).loss == pytest.approx(training.decision.test.loss)
