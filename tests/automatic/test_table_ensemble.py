"""The members of a table's model, their blend, and the honesty of its scores."""

import numpy as np
import pandas
import pytest
from sklearn.linear_model import LogisticRegression, Ridge

from veles_lite.automatic import jobs
from veles_lite.automatic.additive import Design, _Solver
from veles_lite.automatic.blending import shares_of
from veles_lite.automatic.settings import Settings
from veles_lite.testing import assert_close
from veles_lite.units import train

pytestmark = pytest.mark.usefixtures("small_table_nets")


@pytest.mark.parametrize("outputs", [1, 3])
def test_the_solver_finds_scikit_learns_ridge_for_each_fold(outputs):
    random = np.random.default_rng(0)
    x, codes, weights = random.normal(size=(300, 4)), random.integers(20, size=(300, 1)), random.random((300, 2))
    y = x[:, 0] + codes[:, 0] % 2 + random.normal(size=300)
    labels = y if outputs == 1 else np.digitize(y, [0, 1])
    design, dense = Design(x.astype(np.float32), codes), np.hstack([x, np.eye(20)[codes[:, 0]]])
    found = _Solver(design, weights, np.full(24, 5.0), outputs).solve(labels)
    for fold in range(2):
        peer = (
            Ridge(5, fit_intercept=False) if outputs == 1 else LogisticRegression(C=0.2, fit_intercept=False, tol=1e-8)
        )
        expected = peer.fit(dense, labels, weights[:, fold]).coef_.reshape(outputs, -1).T
        assert_close(found[:, fold], expected, tolerance=1e-3)


def test_shares_go_to_the_members_that_know_and_none_is_negative():
    first, second, noise = np.random.default_rng(0).normal(size=(3, 5000))
    members = np.stack([first, second, noise, -first - second - noise], axis=-1)[:, None]
    shares = shares_of(members[..., :3] * [1, 1, -1], 0.7 * first + 0.3 * second + 0.1 * noise, np.ones(5000))
    assert shares == pytest.approx([0.7, 0.3, 0], abs=0.01)
    classes = np.random.default_rng(1).random(5000) < 1 / (1 + np.exp(-2 * first))
    scores = np.concatenate([0 * members, members], axis=1)[..., :3]
    assert shares_of(scores, classes, np.ones(5000)) == pytest.approx([2, 0, 0], abs=0.15)


def test_the_model_gives_what_its_members_were_scored_by():
    random = np.random.default_rng(0)
    a, b, shop = random.normal(size=400), random.normal(size=400), random.integers(20, size=400)
    y = np.exp(0.7 * a + shop % 2) + 3 * np.abs(a * b) + 2 * (b + 5)
    table = pandas.DataFrame({"a": a, "b": b, "shop": [f"shop {number}" for number in shop], "y": y})
    ensemble = jobs.plan(table, "y", Settings(folds=2, epochs=3)).learner
    ensemble.training.fit("numpy")
    ensemble._shares = np.array([0.1, 0.2, 0.3, 0.4, 0.5, 0.6])
    expected = ensemble.data.preprocessing.targets.undo(ensemble._outputs_of(0).members @ ensemble._shares)
    assert_close(ensemble.scorer(first_fold_only=True).predict(ensemble.data.folds(2)[0].validation.x), expected)


@pytest.mark.parametrize(
    ("function", "error"), [(lambda x: 3 * x, 0.003), (np.exp, 0.15)], ids=["linear", "exponential"]
)
def test_a_small_table_gets_the_simple_function_behind_it(function, error):
    x = np.random.default_rng(0).normal(size=(400, 8))
    table = pandas.DataFrame(x).add_prefix("x").assign(y=function(x @ np.linspace(-0.4, 0.4, 8)))
    assert train(table, "y", device="numpy", epochs=2, folds=2).scores["test RMSE"] < error * table["y"].std()


def test_a_few_columns_are_found_among_many():
    random = np.random.default_rng(0)
    x, y = random.normal(size=(200, 500)), random.integers(3, size=200)
    x[np.arange(200), y] += 5
    table = pandas.DataFrame(x).add_prefix("x").assign(y=y)
    assert train(table, "y", device="numpy", epochs=2, folds=3).scores["cross-validation accuracy"] > 0.97


def test_a_single_row_to_blend_by():
    result = train([{"a": a, "y": a + 0.5} for a in (0.1, 0.9, 0.4, 0.7)], "y", device="numpy", epochs=1)
    assert result.scores["validation RMSE"] < 1


def test_cross_validation_finds_nothing_in_noise():
    """Picking anything by the rows that score it would beat the mean."""
    ratios = []
    for seed in range(4):
        table = pandas.DataFrame(np.random.default_rng(seed).normal(size=(50, 21))).add_prefix("x")
        result = train(table, "x0", device="numpy", epochs=8, test=0.0)
        ratios.append(result.scores["cross-validation RMSE"] / table["x0"].std(ddof=0))
    assert min(ratios) > 0.95
    assert np.mean(ratios) > 1


def test_no_fold_learns_from_the_rows_that_it_holds_out():
    table = pandas.DataFrame({"a": np.arange(103) / 3, "y": np.arange(103) ** 2})
    stacked = jobs.plan(table, "y", Settings(folds=4, test=0.0)).learner.training.data
    trained, held = (np.asarray(split.x)[..., 0] for split in (stacked.train, stacked.validation))
    for fold in range(4):
        assert sorted([*{*trained[:, fold]}, *{*held[:, fold]}]) == pytest.approx(table["a"].tolist())
    assert np.count_nonzero(np.asarray(stacked.validation.y)[..., 1]) == 103


def test_a_dated_table_is_also_scored_on_its_latest_rows():
    day, a = np.random.default_rng(0).permutation(300), np.random.default_rng(1).normal(size=300)
    born = np.datetime64("1970-01-01") + np.random.default_rng(2).integers(9000, size=300)
    table = pandas.DataFrame({"born": born, "day": np.datetime64("2020-01-01") + day, "a": a})
    scores = train(table.assign(y=a + 9 * (day > 245)), "y", device="numpy", epochs=4, folds=2).scores
    assert scores["cross-validation RMSE"] < 3 < 6 < scores["latest RMSE"]
    assert train(table.assign(y=a), "y", device="numpy", epochs=4, folds=2).scores["latest RMSE"] < 0.5
    assert "latest RMSE" not in train(table.assign(y=a), "y", device="numpy", epochs=1, time="day").scores
