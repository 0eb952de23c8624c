"""A table's rows in folds, and those side by side as one data set."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from veles_lite import settings
from veles_lite.array import Values
from veles_lite.data.dataset import Dataset
from veles_lite.data.preprocessing import Column, Preprocessing
from veles_lite.data.rows import Rows, chunks
from veles_lite.data.samples import Stored
from veles_lite.data.split import Split
from veles_lite.data.splitting import last_of

_LATEST_SHARE = 0.2


class Fold(NamedTuple):
    train: Values
    held: Values


@dataclass(frozen=True)
class FoldedRows:
    """Train and validation together, with the `weights` of the rows."""

    data: Dataset
    rows: Split
    weights: Values
    folds: list[Fold]

    @cached_property
    def labels(self) -> Values:
        """Class numbers, or scaled numbers."""
        y, scaling = np.asarray(self.rows.y).ravel(), self.data.preprocessing.targets
        return scaling.apply(y) if scaling else y

    @property
    def outputs(self) -> int:
        return len(self.data.classes) if self.data.classes else 1

    def features(self, rows: Values) -> Values:
        """As the network gets them."""
        scaling = self.data.preprocessing.inputs
        assert scaling is not None
        return scaling.apply(self.rows.x[rows])

    def side_by_side(self, batch_size: int) -> Dataset:
        """Each sample has a row for each fold. Batches are all whole, so that one program serves."""
        train = self._stacked([fold.train for fold in self.folds], batch_size, repeats_count=True)
        held = self._stacked([fold.held for fold in self.folds], batch_size, repeats_count=False)
        return Dataset(train, held, preprocessing=Preprocessing(inputs=self.data.preprocessing.inputs))

    def _stacked(self, lists: list[Values], batch_size: int, *, repeats_count: bool) -> tuple[Rows, Values]:
        length, random = batch_size * math.ceil(max(map(len, lists)) / batch_size), np.random.default_rng(0)
        order = np.column_stack([np.resize(random.permutation(rows), length) for rows in lists])
        weights = self.weights[order] * (repeats_count or np.arange(length)[:, None] < [*map(len, lists)])
        targets = np.stack([self.labels[order], weights / weights.mean()], axis=-1)
        return Rows(_Stacked(self.rows.x, order)), targets.astype(np.float32)


class _Stacked:
    """The rows of x that each row of `order` names. A large table stays on disk."""

    def __init__(self, x: Stored, order: Values) -> None:
        self._x, self._order = x, order
        self.shape, self.dtype = (*order.shape, *x.shape[1:]), x.dtype

    def __len__(self) -> int:
        return len(self._order)

    def __getitem__(self, rows: Values) -> Values:
        return self._x[self._order[rows].ravel()].reshape(-1, *self.shape[1:])


def folds_of(data: Dataset, count: int) -> list[Fold]:
    """Of the rows of train and then validation. A single one is that split itself."""
    if settings.integer("folds", count) > 1:
        numbers = data.fold_numbers(count)
        return [Fold(np.flatnonzero(numbers != own), np.flatnonzero(numbers == own)) for own in range(count)]
    return [Fold(*np.split(np.arange(data.train.samples + data.validation.samples), [data.train.samples]))]


def latest_fold(data: Dataset, x: Stored) -> tuple[Column, Fold] | None:
    """A column of dates, and the fold that holds out its latest rows. Of several, the most recent tells the time."""
    form = data.preprocessing.table
    assert form is not None
    dated = [(column, start) for column, start in zip(form.columns, form.starts, strict=False) if column.kind == "date"]
    if not dated or data.split_by_time:
        return None
    column, start = max(dated, key=lambda pair: pair[0].fill)
    days = np.concatenate([x[rows][:, start] for rows in chunks(x.shape)])
    if days.min() == days.max():
        return None
    held = last_of(days, _LATEST_SHARE, "times")
    return column, Fold(np.flatnonzero(~held), np.flatnonzero(held))
