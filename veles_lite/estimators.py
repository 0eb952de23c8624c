"""scikit-learn estimators around the network that `train` uses for tables. They need the extra `sklearn`."""

import logging
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from veles_lite.array import Values
from veles_lite.automatic import tables
from veles_lite.automatic.settings import Settings
from veles_lite.automatic.table_ensemble import TableEnsemble
from veles_lite.data.tables.frames import columns_of
from veles_lite.data.tables.sheet import is_a_frame
from veles_lite.errors import BadFormatError, extra
from veles_lite.models.loading import load_model
from veles_lite.models.model import Model

extra("sklearn", "sklearn")

from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin  # noqa: E402
from sklearn.utils import _safe_indexing, check_random_state, multiclass, validation  # noqa: E402

__all__ = ["TableClassifier", "TableRegressor"]

_LABEL = "(label)"
_LOG = logging.getLogger("veles_lite.data")


class _TableEstimator(BaseEstimator):  # type: ignore[misc]
    def __init__(
        self,
        *,
        epochs: int | None = None,
        folds: int | None = None,
        categorical: tuple[str | int, ...] = (),
        ignore: tuple[str | int, ...] = (),
        device: str = "auto",
        random_state: Any = 0,
    ) -> None:
        self.epochs, self.folds, self.categorical, self.ignore = epochs, folds, categorical, ignore
        self.device, self.random_state = device, random_state

    @property
    def model_(self) -> Model:
        """For `export`, or to look inside."""
        validation.check_is_fitted(self)
        if not self._loaded:
            with tempfile.TemporaryDirectory() as folder:
                (path := Path(folder, "model.safetensors")).write_bytes(self.snapshot_)
                self._loaded.append(load_model(path, self.device))
        return self._loaded[0]

    def __getstate__(self) -> dict[str, Any]:
        """A model belongs to a device, so its snapshot travels."""
        state: dict[str, Any] = super().__getstate__()
        return state | {"_loaded": []} if "_loaded" in state else state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _fit(self, x: Any, y: Values, weights: Values, classes: Sequence[str] = (), balance: bool = False) -> Self:
        """`y` and `weights` are those of the rows of x that weigh anything."""
        if len(y) < 3:
            raise ValueError(f"It needs at least 3 samples, and has n_samples={len(y)}.")
        columns, seed = self._columns(x, reset=True), int(check_random_state(self.random_state).randint(2**24))
        try:
            settings = self._settings(x, columns)
            table = tables.open_table(columns | {_LABEL: y.tolist()}, _LABEL, settings)
            data = tables.table_dataset(table, _LABEL, settings, regression=not classes, classes=classes)
            places = np.argsort(np.argsort(np.concatenate([data.names["train"], data.names["validation"]])))
            data.train.weights, data.validation.weights = np.split(weights[places], [data.train.samples])
            folds = tables.folds_for(data, settings)
            ensemble = TableEnsemble(data, folds, self.epochs, balance=balance, scores_the_latest=False)
            ensemble.training.fit(self.device, seed, progress=False)
        except BadFormatError as error:
            raise ValueError(str(error)) from error
        for name, note in data.notes.items():
            if note.startswith("left out:"):
                _LOG.warning("The column %r is %s.", name, note)
        with tempfile.TemporaryDirectory() as folder:
            ensemble.blended().save(path := Path(folder, "model.safetensors"))
            self.snapshot_, self._loaded = path.read_bytes(), list[Model]()
        return self

    def _settings(self, x: Any, columns: dict[str, Any]) -> Settings:
        """An array holds numbers, and a frame's types are believed: no column of X is there to number its rows."""
        given = Settings.of({"folds": self.folds, "categorical": self.categorical, "ignore": self.ignore, "test": 0.0})
        types = dict(zip(columns, map(str, getattr(x, "dtypes", ())), strict=False))
        numeric = [*columns]
        if types:
            whole = (name for name in columns if "int" in types[name].lower())
            numeric = [name for name in whole if len(np.unique(np.asarray(columns[name]))) == len(columns[name])]
        categorical = [name for name in types if types[name] == "category"]
        return replace(given, numeric=(*numeric,), categorical=(*given.categorical, *categorical))

    def _outputs(self, x: Any) -> Values:
        model = self.model_
        return np.asarray(model.predict(self._columns(x, reset=False)), float)

    def _columns(self, x: Any, *, reset: bool) -> dict[str, Any]:
        if is_a_frame(x) and hasattr(x, "shape"):
            validation.validate_data(self, x, reset=reset, skip_check_array=True)
            columns = columns_of(x)
        else:
            columns = [*validation.validate_data(self, x, reset=reset, ensure_all_finite="allow-nan").T]
        return dict(zip(getattr(self, "feature_names_in_", map(str, range(len(columns)))), columns, strict=True))


class TableClassifier(ClassifierMixin, _TableEstimator):  # type: ignore[misc]
    """Predicts a class from a table's row.

    X is an array of numbers, with NaN for gaps, or a frame, whose columns are read as `train` reads them.
    A column of the type `category` holds categories, also if those are numbers.

    Args:
        epochs: By default they follow from the number of rows.
        folds: Its members each hold out one of so many parts: by default eight, or fewer for large tables.
        categorical: Names of a frame's columns, or places in an array, to read as categories.
        ignore: The same, to leave out.
        device: As for `open_device`.
        random_state: Decides the initial weights and the shuffling.
        balance: Whether each class weighs alike.
    """

    balance = False
    _unlearnt: Any = np.zeros(0, int)
    """The classes whose rows all had the weight 0."""

    def __init__(
        self,
        *,
        epochs: int | None = None,
        folds: int | None = None,
        categorical: tuple[str | int, ...] = (),
        ignore: tuple[str | int, ...] = (),
        device: str = "auto",
        random_state: Any = 0,
        balance: bool = False,
    ) -> None:
        super().__init__(
            epochs=epochs, folds=folds, categorical=categorical, ignore=ignore, device=device, random_state=random_state
        )
        self.balance = balance

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        y = _targets(y, dtype=None)
        multiclass.check_classification_targets(y)
        self.classes_ = np.unique(y)
        x, y, weights = _weighing_anything(X, y, sample_weight)
        learnt, numbers = np.unique(y, return_inverse=True)
        if len(learnt) < 2:
            raise ValueError("It needs at least two classes, and y has one class.")
        self._unlearnt = np.flatnonzero(~np.isin(self.classes_, learnt))
        return self._fit(x, numbers, weights, [*map(str, learnt)], self.balance)

    def predict_proba(self, X: Any) -> Values:
        outputs = self._outputs(X)
        chances = np.zeros((len(outputs), len(self.classes_)))
        chances[:, np.delete(range(len(self.classes_)), self._unlearnt)] = outputs / outputs.sum(axis=1, keepdims=True)
        return chances

    def predict(self, X: Any) -> Values:
        likeliest = self.predict_proba(X).argmax(axis=1)
        classes: Values = self.classes_[likeliest]
        return classes


class TableRegressor(RegressorMixin, _TableEstimator):  # type: ignore[misc]
    """Predicts a number from a table's row. Its arguments are those of `TableClassifier`, but for `balance`."""

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        return self._fit(*_weighing_anything(X, _targets(y, dtype=float), sample_weight))

    def predict(self, X: Any) -> Values:
        return self._outputs(X)[:, 0]


def _weighing_anything(x: Any, y: Values, sample_weight: Any) -> tuple[Any, Values, Values]:
    """A row of the weight 0 is as good as absent."""
    x = x if is_a_frame(x) and hasattr(x, "shape") else validation.check_array(x, ensure_all_finite="allow-nan")
    weights = np.ones(len(y)) if sample_weight is None else np.asarray(sample_weight, float)
    weights = weights if weights.ndim else np.full(len(y), weights)
    validation.check_consistent_length(x, y)
    if weights.shape != y.shape:
        raise ValueError(f"sample_weight has the shape {weights.shape}, but there are {len(y)} samples.")
    if not (np.isfinite(weights).all() and weights.min() >= 0 and weights.any()):
        raise ValueError("sample_weight must be finite and not negative, and not all weights may be zero.")
    rows = np.flatnonzero(weights)
    return x if len(rows) == len(y) else _safe_indexing(x, rows), y[rows], weights[rows] / weights.max()


def _targets(y: Any, dtype: type | None) -> Values:
    if y is None:
        raise ValueError("It requires y to be passed, but the target y is None.")
    column: Values = validation.column_or_1d(validation.check_array(y, dtype=dtype, ensure_2d=False), warn=True)
    return column
