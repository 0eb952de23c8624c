"""scikit-learn estimators around the network that `train` uses for tables. They need the extra `sklearn`."""

import tempfile
from pathlib import Path
from typing import Any, Self

import numpy as np

from veles_lite.array import Values
from veles_lite.automatic import jobs, tables
from veles_lite.automatic.settings import Settings
from veles_lite.automatic.train import fitted
from veles_lite.data.tables.frames import columns_of
from veles_lite.data.tables.sheet import is_a_frame
from veles_lite.errors import BadFormatError, extra
from veles_lite.models.loading import load_model
from veles_lite.models.model import Model
from veles_lite.selection import as_device

extra("sklearn", "sklearn")

from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin  # noqa: E402
from sklearn.utils import check_random_state, multiclass, validation  # noqa: E402

__all__ = ["TableClassifier", "TableRegressor"]

_LABEL = "(label)"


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

    def _fit(self, x: Any, y: Values, job: str) -> Self:
        columns, plain = self._columns(x, reset=True), not hasattr(self, "feature_names_in_")
        validation.check_consistent_length(next(iter(columns.values())), y)
        if len(y) < 3:
            raise ValueError(f"It needs at least 3 samples, and has n_samples={len(y)}.")
        given = {name: getattr(self, name) for name in ("epochs", "folds", "categorical", "ignore")}
        numeric = [name for name in columns if plain]
        settings = Settings.of(given | {"job": job, "test": 0.0, "numeric": numeric})
        seed = int(check_random_state(self.random_state).randint(2**24))
        try:
            table = tables.open_table(columns | {_LABEL: y.tolist()}, _LABEL, settings)
            training = fitted(jobs.for_table(None, table, _LABEL, settings), as_device(self.device), seed)
        except BadFormatError as error:
            raise ValueError(str(error)) from error
        with tempfile.TemporaryDirectory() as folder:
            training.save(path := Path(folder, "model.safetensors"))
            self.snapshot_, self._loaded = path.read_bytes(), list[Model]()
        return self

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

    Args:
        epochs: By default they follow from the number of rows.
        folds: It averages so many networks: by default five for up to 5,000 rows, and else one.
        categorical: Names of a frame's columns, or places in an array, to read as categories.
        ignore: The same, to leave out.
        device: As for `open_device`.
        random_state: Decides the initial weights and the shuffling.
    """

    def fit(self, X: Any, y: Any) -> Self:
        y = _targets(y, dtype=None)
        multiclass.check_classification_targets(y)
        self.classes_, numbers = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError("It needs at least two classes, and y has one class.")
        return self._fit(X, numbers, "class")

    def predict_proba(self, X: Any) -> Values:
        chances = self._outputs(X)
        normalized: Values = chances / chances.sum(axis=1, keepdims=True)
        return normalized

    def predict(self, X: Any) -> Values:
        likeliest = self.predict_proba(X).argmax(axis=1)
        classes: Values = self.classes_[likeliest]
        return classes


class TableRegressor(RegressorMixin, _TableEstimator):  # type: ignore[misc]
    """Predicts a number from a table's row. Its arguments are those of `TableClassifier`."""

    def fit(self, X: Any, y: Any) -> Self:
        return self._fit(X, _targets(y, dtype=float), "number")

    def predict(self, X: Any) -> Values:
        return self._outputs(X)[:, 0]


def _targets(y: Any, dtype: type | None) -> Values:
    if y is None:
        raise ValueError("It requires y to be passed, but the target y is None.")
    column: Values = validation.column_or_1d(validation.check_array(y, dtype=dtype, ensure_2d=False), warn=True)
    return column
