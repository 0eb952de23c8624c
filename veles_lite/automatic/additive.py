"""Fitting an ensemble's linear and additive members, for all folds at once.

They are ridge regressions, logistic for classes, and are solved by preconditioned conjugate gradients.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from veles_lite.array import Values
from veles_lite.automatic.blending import slopes_of
from veles_lite.automatic.folds import FoldedRows
from veles_lite.transforms.function import jit
from veles_lite.units.layers.table_members import Additive

_MOST_PIECES, _MOST_RAMPS = 12, 400
_MOST_VALUES, _MOST_TERMS_TO_INVERT = 2**23, 1500
_ITERATIONS, _LITTLE_NOISE = 12, 0.05
_ROUNDS, _ROWS_FOR_A_FEATURE = 3, 5
_PENALTY_OF_THE_INTERCEPT, _PENALTY, _STRONG_PENALTY = 0.1, 5.0, 10.0


@dataclass(frozen=True)
class Design:
    """What `Additive.terms` gives for some rows. Weights for it are (terms and then categories, folds, outputs)."""

    terms: Values
    category_rows: Values

    def times(self, weights: Values) -> Values:
        count = self.terms.shape[1]
        sums = (self.terms @ weights[:count].reshape(count, -1)).reshape(-1, *weights.shape[1:])
        for rows in self.category_rows.T:
            sums += weights[count + rows]
        return sums

    def transposed_times(self, values: Values, categories: int) -> Values:
        flat = values.reshape(len(values), -1)
        effects = np.zeros((categories, flat.shape[1]), np.float32)
        for rows in self.category_rows.T:
            np.add.at(effects, rows, flat)
        return np.concatenate([self.terms.T @ flat, effects]).reshape(-1, *values.shape[1:])


class AdditiveMembers:
    """The weights of a `linear` and a `curved` member for each fold, and for positive labels a `logarithmic` one."""

    def __init__(self, table: FoldedRows, numbers: list[int], categories: list[int], cardinalities: list[int]) -> None:
        pieces = int(np.clip(_MOST_RAMPS // max(1, len(numbers)), 1, _MOST_PIECES))
        self._table, self._arguments = table, (numbers, categories, cardinalities, table.outputs, pieces)
        layer, features = Additive(*self._arguments), table.rows.x.shape[1]
        self._terms_of, flags = jit(layer.terms, device="numpy"), layer.flags(features)
        # They have few weights, so a sample of a large table settles them.
        most = _MOST_VALUES // max(features + len(numbers) * (pieces + 1), len(table.folds) * table.outputs)
        rows = np.arange(0, table.rows.samples, 1 + table.rows.samples // max(1000, most))
        x = table.features(rows)
        self._knots = np.quantile(x[:, numbers or [0]], np.linspace(0, 1, pieces + 1), axis=0).T.astype(np.float32)
        design = self._design(x)
        weights = np.column_stack([np.isin(rows, fold.train) * table.weights[rows] for fold in table.folds])

        counts = [1, len(flags), len(numbers), len(numbers), len(numbers) * pieces, sum(cardinalities)]
        curved = np.repeat([_PENALTY_OF_THE_INTERCEPT, _PENALTY, np.inf, _PENALTY, _STRONG_PENALTY, _PENALTY], counts)
        linear = np.repeat([_PENALTY_OF_THE_INTERCEPT, *[_STRONG_PENALTY] * 2, np.inf, np.inf, _STRONG_PENALTY], counts)
        linear[1 + len(flags) :][: len(numbers)] *= x[:, numbers].var(axis=0) + 1e-6
        solver = _Solver(design, weights, curved, table.outputs)
        self.linear = _Solver(design, weights, linear, table.outputs).solve(table.labels[rows])
        if table.outputs == 1:  # the less noise there is, the less the weights need shrinking
            noise = np.average((design.times(self.linear)[..., 0] - table.labels[rows, None]) ** 2, weights=weights)
            if noise < _LITTLE_NOISE:
                self.linear = _Solver(design, weights, linear * (noise + 1e-6), 1).solve(table.labels[rows])
        owners = np.concatenate([flags, numbers, numbers, np.repeat(numbers, pieces)]).astype(int)
        freedom = np.ones((len(curved), len(table.folds), 1), np.float32)
        # Among many features, a ridge spreads its weights over the noise. Each round shrinks the irrelevant more.
        for _ in range(_ROUNDS if features * _ROWS_FOR_A_FEATURE > len(rows) else 1):
            self.curved = solver.solve(table.labels[rows], freedom)
            self.relevance = self._relevance(design, owners, features)
            """(folds, features): how much each feature's function varies in the curved member, from 0 to 1."""
            freedom[1:, :, 0] = self.relevance.T[[*owners, *np.repeat(categories, cardinalities).astype(int)]] + 0.01
        self.logarithmic = None
        y = np.asarray(table.rows.y).ravel()[rows]
        if table.outputs == 1 and y.min() > 0:
            # Their unit is the mean, which keeps the exponentials far from overflow.
            self._unit, self._ceiling = float(y.mean(dtype=float)), float(np.log(2 * y.max() / y.mean(dtype=float)))
            self.logarithmic = solver.solve(np.log(y / self._unit))
            # The exponential of a mean logarithm is below the mean.
            guesses = np.exp(np.minimum(design.times(self.logarithmic)[..., 0], self._ceiling))
            self.logarithmic[0, :, 0] += np.log(
                (y / self._unit @ weights + 1e-9) / (np.sum(guesses * weights, 0) + 1e-9)
            )

    def outputs(self, x: Values, fold: int) -> Values:
        """(rows, outputs, members), as the layers of `weighted` would give them."""
        design = self._design(x)
        outputs = [design.times(weights[:, fold]) for weights in (self.linear, self.curved)]
        if self.logarithmic is not None:
            factor, shift = self.exponential_scaling
            outputs.append(np.exp(np.minimum(design.times(self.logarithmic[:, fold]), self._ceiling)) * factor + shift)
        return np.stack(outputs, axis=-1)

    @property
    def exponential_scaling(self) -> tuple[float, float]:
        """The factor and the shift that turn the logarithmic member's output into a scaled label."""
        scaling = self._table.data.preprocessing.targets
        assert scaling is not None
        return self._unit / scaling.deviation[0], -scaling.mean[0] / scaling.deviation[0]

    def layer(self, weights: Values, *, logarithmic: bool = False) -> Additive:
        """With these weights, which are (terms and then categories, outputs)."""
        layer: Any = Additive(*self._arguments, ceiling=self._ceiling if logarithmic else None)
        terms, effects = np.split(weights.astype(np.float32), [len(weights) - sum(layer.cardinalities)])
        layer.knots, layer.weights = self._knots, terms
        if layer.categories:
            layer.effects = effects
        return layer  # type: ignore[no-any-return]

    def _design(self, x: Values) -> Design:
        terms, rows = self._terms_of(x, self._knots)
        return Design(np.asarray(terms), np.zeros((len(x), 0), int) if rows is None else np.asarray(rows))

    def _relevance(self, design: Design, owners: Values, features: int) -> Values:
        some = slice(None, None, 1 + len(design.terms) // 500)
        count, spreads = 1 + len(owners), np.zeros((features, len(self._table.folds)))
        terms, weights = design.terms[some, 1:], self.curved[1:count]
        for feature in np.unique(owners):
            own = np.flatnonzero(owners == feature)
            spreads[feature] = np.tensordot(terms[:, own], weights[own], 1).var(axis=0).mean(axis=-1)
        for feature, rows in zip(self._arguments[1], design.category_rows[some].T, strict=True):
            spreads[feature] = self.curved[count + rows].var(axis=0).mean(axis=-1)
        shares: Values = np.sqrt(spreads / (spreads.max(axis=0) + 1e-30))
        return shares.T


class _Solver:
    """`weights` are (rows, folds). A term whose penalty is infinite is left out."""

    def __init__(self, design: Design, weights: Values, penalties: Values, outputs: int) -> None:
        count, self._used = design.terms.shape[1], np.isfinite(penalties)
        self._design = Design(design.terms[:, self._used[:count]], design.category_rows)
        self._weights, self._outputs = weights[..., None].astype(np.float32), outputs
        self._penalties, self._categories = penalties[self._used, None, None].astype(np.float32), len(penalties) - count
        # One curvature serves all folds. That of a cross-entropy is about a tenth of a squared error's.
        terms, mean = self._design.terms, weights.mean(axis=1) * (1 if outputs == 1 else 0.1)
        scaled = terms * np.sqrt(mean, dtype=np.float32)[:, None]
        each = np.repeat(mean, design.category_rows.shape[1])
        sums = np.square(scaled).sum(axis=0), np.bincount(design.category_rows.ravel(), each, self._categories)
        self._diagonal, self._inverse = np.concatenate(sums)[:, None, None] + self._penalties, None
        if terms.shape[1] <= _MOST_TERMS_TO_INVERT:
            # The second term outweighs the product's rounding, which could make it indefinite.
            ridge = np.diag(penalties[self._used][: terms.shape[1]] + 1e-6 * sums[0])
            self._inverse = np.linalg.inv(scaled.T @ scaled + ridge)

    def solve(self, labels: Values, freedom: Values | None = None) -> Values:
        """Each penalty is divided by the square of its `freedom`, which is (terms, folds, 1)."""
        freedom = np.ones((1, 1, 1), np.float32) if freedom is None else freedom[self._used]
        penalties = self._penalties / freedom**2
        shape = self._weights.shape[1], self._outputs
        solution, outputs = (np.zeros((count, *shape), np.float32) for count in (len(self._penalties), len(labels)))
        direction, last_gradient, last_size = 0 * solution, 0 * solution, np.array(np.inf)
        for _ in range(_ITERATIONS):
            slopes, chances = slopes_of(outputs, labels.astype(np.float32))
            gradient = self._design.transposed_times(self._weights * slopes, self._categories)
            gradient += penalties * solution
            step = freedom * self._preconditioned(freedom * gradient)
            # Polak and Ribière's rule.
            direction = np.maximum(_dot(step, gradient - last_gradient) / last_size, 0) * direction - step
            last_gradient, last_size = gradient, _dot(step, gradient) + 1e-30
            change = self._design.times(direction)
            centred = change if chances is None else chances * (change - (chances * change).sum(-1, keepdims=True))
            curvature = _dot(self._weights * centred, change) + _dot(penalties * direction, direction)
            length = -_dot(gradient, direction) / (curvature + 1e-30)
            solution += length * direction
            outputs += length * change
        whole = np.zeros((len(self._used), *shape), np.float32)
        whole[self._used] = solution
        return whole

    def _preconditioned(self, gradient: Values) -> Values:
        step = gradient / self._diagonal
        if self._inverse is not None:
            step[: len(self._inverse)] = np.tensordot(self._inverse, gradient[: len(self._inverse)], 1)
        return step.astype(np.float32)


def _dot(first: Values, second: Values) -> Values:
    """For each fold."""
    products: Values = np.einsum("rfo,rfo->f", first, second)[:, None]
    return products
