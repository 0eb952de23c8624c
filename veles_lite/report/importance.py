"""Which of a table's columns a model relies on, at a small part of the cost of its training."""

import math

import numpy as np

from veles_lite.array import Values
from veles_lite.data.dataset import Dataset
from veles_lite.data.rows import chunks
from veles_lite.models.model import Model
from veles_lite.report.scores import some_of

_MOST_SHOWN, _GROUPS, _GROUPS_KEPT = 16, 32, 8
_FEWEST_ROWS, _MOST_ROWS, _MOST_IN_ALL = 40, 2000, 40_000
_SHARE_OF_TRAINING = 0.1


def important_columns(model: Model, data: Dataset, trained: int) -> list[tuple[str, float]]:
    """How far the validation loss rises when a column is shuffled among the rows, as a part of the largest rise.

    Many columns are first shuffled in groups, and only the groups that matter most are taken apart. `trained` is the
    number of samples in all epochs.
    """
    form = data.preprocessing.table
    if form is None or data.validation.y is None:
        return []
    candidates, widths = np.arange(len(form.columns)), [column.width for column in form.columns]
    rounds = 1 + max(0, math.ceil(math.log(len(candidates) / _GROUPS, _GROUPS / _GROUPS_KEPT)))
    rows = min(_MOST_IN_ALL, _SHARE_OF_TRAINING * trained) / (rounds * min(_GROUPS, len(candidates)))
    x, y = map(np.asarray, some_of(data.validation, int(np.clip(rows, _FEWEST_ROWS, _MOST_ROWS)))[1])
    owners = np.repeat(candidates, widths)
    while True:
        groups = np.array_split(candidates, min(_GROUPS, len(candidates)))
        rises = _rises(model, x, y, np.array([np.isin(owners, group) for group in groups]))
        ranking = np.argsort(-rises, kind="stable")
        if len(groups) == len(candidates):
            break
        candidates = np.concatenate([groups[place] for place in ranking[:_GROUPS_KEPT]])
    shown = [place for place in ranking[:_MOST_SHOWN] if rises[place] > 0]
    return [(form.columns[candidates[place]].name, float(rises[place] / rises.max())) for place in shown]


def _rises(model: Model, x: Values, y: Values, shuffled: Values) -> Values:
    """Of the mean loss, for each row of `shuffled`, which marks features."""
    others, marks = x[np.random.default_rng(0).permutation(len(x))], np.pad(shuffled, [(1, 0), (0, 0)])
    losses = []
    for some in (marks[part] for part in chunks((len(marks), x.size))):
        tables = np.where(some[:, None], others, x).reshape(-1, x.shape[1])
        losses += [
            *model.evaluate((tables, np.concatenate([y] * len(some)))).losses.reshape(len(some), -1).mean(axis=1)
        ]
    rises: Values = np.array(losses[1:]) - losses[0]
    return rises
