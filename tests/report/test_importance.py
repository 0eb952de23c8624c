"""The report's most important columns."""

import numpy as np
import pandas

from veles_lite import units as u
from veles_lite.models.model import Model
from veles_lite.report.importance import important_columns


def test_a_wide_table_takes_few_evaluations(monkeypatch):
    table = pandas.DataFrame(np.random.default_rng(0).normal(size=(400, 600))).add_prefix("x")
    data = u.load_dataset(
        table.assign(y=3 * table["x7"] + 2 * table["x333"] + table["x599"]), label="y", regression=True
    )
    dense, weights = u.FullyConnected(1), np.zeros((600, 1), np.float32)
    weights[[7, 333, 599], 0] = np.array([3, 2, 1]) / 14**0.5
    dense.weights.write(weights)
    training = u.Training(data, [dense], u.MeanSquaredError())
    training.initialize("numpy")
    rows, evaluate = [], Model.evaluate
    monkeypatch.setattr(Model, "evaluate", lambda model, pair: rows.append(len(pair[0])) or evaluate(model, pair))
    assert [name for name, _ in important_columns(training.as_model(), data, 3200)] == ["x7", "x333", "x599"]
    assert sum(rows) < 40 * 600 / 4
