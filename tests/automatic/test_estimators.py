"""The estimators, in scikit-learn's own checks and tools."""

import pickle

import numpy as np
import pandas
import polars
import pytest
from sklearn.model_selection import cross_val_score
from sklearn.utils.estimator_checks import check_estimator

from tests.automatic.test_train import sales
from veles_lite.estimators import TableClassifier, TableRegressor

pytestmark = pytest.mark.usefixtures("small_table_nets")
# scikit-learn's own forests and perceptrons are excused from it too.
BY_CHANCE = {"check_sample_weight_equivalence_on_dense_data": "Repeated rows fall into other batches and folds."}
QUICK = {"epochs": 2, "folds": 2, "device": "numpy"}


@pytest.mark.parametrize("kind", [TableClassifier, TableRegressor])
@pytest.mark.parametrize(
    "settings",
    [{"epochs": 3, "folds": 1, "device": "numpy:float64"}, pytest.param({}, marks=pytest.mark.sweep)],
    ids=["brief", "defaults"],
)
@pytest.mark.slow
def test_scikit_learns_checks(kind, settings):
    results = check_estimator(kind(**settings), expected_failed_checks=BY_CHANCE, on_fail=None, on_skip=None)
    assert len(results) > 45
    assert [(own["check_name"], own["exception"]) for own in results if own["status"] == "failed"] == []


def test_a_frame_with_dates_and_words():
    table = sales()
    x, y = table.drop(columns=["price", "range"]), table["range"]
    estimator = TableClassifier(folds=1, epochs=30, device="numpy")
    assert cross_val_score(estimator, x, y, cv=2).min() > 0.8
    copy = pickle.loads(pickle.dumps(estimator.fit(x, y)))
    assert np.array_equal(copy.predict_proba(x), estimator.predict_proba(x))


def test_weights_decide_between_rows_that_disagree():
    x, y = np.tile(np.linspace(0, 1, 100), 2)[:, None], np.repeat([0, 1], 100)
    weights = np.where(y, 4.0, 1)
    assert TableRegressor(**QUICK).fit(x, y, weights).predict(x).mean() == pytest.approx(0.8, abs=0.05)
    assert TableClassifier(**QUICK).fit(x, y, weights).predict_proba(x)[:, 1].mean() == pytest.approx(0.8, abs=0.07)


def test_rows_without_weight_are_absent_but_their_class_is_not():
    x, y = pandas.DataFrame({"a": np.arange(90) / 7}), np.array(["ash", "elm", "yew"] * 30)
    weighted, cut = (
        TableClassifier(**QUICK).fit(x, y, y != "elm"),
        TableClassifier(**QUICK).fit(x[y != "elm"], y[y != "elm"]),
    )
    assert weighted.classes_.tolist() == ["ash", "elm", "yew"]
    assert np.array_equal(weighted.predict_proba(x), np.insert(cut.predict_proba(x), 1, 0, axis=1))


@pytest.mark.parametrize("weights", [[0] * 9, [-1] + [1] * 8, [np.nan] + [1] * 8, [1] * 8])
def test_weights_that_will_not_do(weights):
    with pytest.raises(ValueError, match="sample_weight"):
        TableRegressor(**QUICK).fit(np.arange(9)[:, None], np.arange(9), weights)


def test_a_category_column_of_integers_holds_categories():
    x = pandas.DataFrame({"shop": pandas.Categorical(np.arange(60) % 5), "size": np.arange(60) % 7})
    shop, size = TableRegressor(**QUICK).fit(x, np.arange(60) % 5 == 3).model_.preprocessing.table.columns
    assert (shop.categories, size.categories) == ([*"01234"], None)


@pytest.mark.parametrize("frame", [pandas.DataFrame, polars.DataFrame])
def test_distinct_whole_numbers_are_learnt_and_identifiers_are_named(frame, caplog):
    dose = np.random.default_rng(0).permutation(60) + 20
    x = frame({"dose": dose, "patient": [f"p{number}" for number in range(60)]})
    assert TableRegressor(**QUICK).fit(x, 2.0 * dose).score(x, 2.0 * dose) > 0.9
    assert "The column 'patient' is left out" in caplog.text


def test_a_rare_class_goes_by_its_name_and_balance_finds_it(caplog):
    y = np.array(["ash"] * 400 + ["yew"] * 7)
    x = ((y == "yew") + np.random.default_rng(0).normal(size=len(y)))[:, None]
    found = [TableClassifier(**QUICK, balance=balance).fit(x, y).predict(x)[-7:] == "yew" for balance in (False, True)]
    assert found[0].sum() == 0 < 3 < found[1].sum()
    assert "rare in train: 'yew'" in caplog.text
