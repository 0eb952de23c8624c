"""The shares of an ensemble's members, from their outputs for rows that they didn't learn from."""

import numpy as np

from veles_lite.array import Values

_NEWTON_STEPS = 8
_PRIOR = 20.0
"""The precision of a Gaussian prior around equal shares. It decides only where the rows are few."""
_LEAST_SQUARES = 0.1
"""It is added to the sum of the squared errors, so that a few rows which are fitted exactly prove nothing."""


def slopes_of(outputs: Values, labels: Values) -> tuple[Values, Values | None]:
    """The loss's gradient by outputs whose first axis is the rows and whose last is the classes, and their chances.

    One output is a number, whose loss is half its squared error.
    """
    labels = labels.reshape(-1, *[1] * (outputs.ndim - 1))
    if outputs.shape[-1] == 1:
        return outputs - labels, None
    powers = np.exp(outputs - outputs.max(axis=-1, keepdims=True))
    chances = powers / powers.sum(axis=-1, keepdims=True)
    return chances - (labels == np.arange(outputs.shape[-1])), chances


def shares_of(members: Values, labels: Values, weights: Values) -> Values:
    """The likeliest factors, none negative, for the sum of (rows, outputs, members).

    They needn't add up to 1, so they also calibrate.
    """
    count = members.shape[-1]
    shares, flat = np.zeros(count), members.reshape(-1, count).astype(float)
    for _ in range(_NEWTON_STEPS):
        slopes, chances = slopes_of((flat @ shares).reshape(members.shape[:2]), labels)
        if chances is None:
            scales = weights * weights.sum() / (weights @ slopes[:, 0] ** 2 + _LEAST_SQUARES)
            curvature = (flat.T * scales) @ flat
        else:
            scales, means = weights, np.einsum("rom,ro->rm", members, chances)
            curvature = (flat.T * (weights[:, None] * chances).ravel()) @ flat - (means.T * weights) @ means
        gradient = (scales[:, None] * slopes).ravel() @ flat + _PRIOR * (shares - 1 / count)
        curvature += _PRIOR * np.eye(count)
        shares = _solved_without_negatives(curvature, curvature @ shares - gradient)
    return shares


def _solved_without_negatives(matrix: Values, right: Values) -> Values:
    """The most negative unknown is set to zero, until none is left."""
    free = np.ones(len(right), bool)
    while True:
        solution = np.zeros(len(right))
        solution[free] = np.linalg.solve(matrix[np.ix_(free, free)], right[free])
        if not (solution < 0).any():
            return solution
        free[solution.argmin()] = False
