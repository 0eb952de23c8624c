"""The estimators, in scikit-learn's own checks and tools."""

import pickle

import numpy as np
import pytest
from sklearn.model_selection import cross_val_score
from sklearn.utils.estimator_checks import check_estimator

from tests.automatic.test_train import sales
from veles_lite.estimators import TableClassifier, TableRegressor

pytestmark = pytest.mark.usefixtures("small_table_nets")


@pytest.mark.parametrize("kind", [TableClassifier, TableRegressor])
@pytest.mark.parametrize(
    "settings",
    [{"epochs": 3, "folds": 1, "device": "numpy:float64"}, pytest.param({}, marks=pytest.mark.sweep)],
    ids=["brief", "defaults"],
)
@pytest.mark.slow
def test_scikit_learns_checks(kind, settings):
    results = check_estimator(kind(**settings), on_fail=None, on_skip=None)
    assert len(results) > 45
    assert [(own["check_name"], own["exception"]) for own in results if own["status"] == "failed"] == []


def test_a_frame_with_dates_and_words():
    table = sales()
    x, y = table.drop(columns=["price", "range"]), table["range"]
    estimator = TableClassifier(folds=1, epochs=30, device="numpy")
    assert cross_val_score(estimator, x, y, cv=2).min() > 0.8
    copy = pickle.loads(pickle.dumps(estimator.fit(x, y)))
    assert np.array_equal(copy.predict_proba(x), estimator.predict_proba(x))
