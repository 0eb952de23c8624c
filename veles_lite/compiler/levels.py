"""Rounding weights to bytes, with a scale for each filter."""

import numpy as np

from veles_lite.array import Values

_AT_ONCE = 2**20


def quantize_weights(weights: Values) -> tuple[Values, Values]:
    """From (filters, taps..., channels): whole numbers from -127 to 127, and each filter's scale.

    Inputs share a mean, and neighbouring pixels are alike, so errors that add up cost far more than those that cancel.
    A convolution's are rounded so that they cancel within each filter, and within each channel's taps.
    """
    scales = np.abs(weights).max(axis=tuple(range(1, weights.ndim))) / 127
    levels, step = np.empty(weights.shape, np.int8), max(1, _AT_ONCE // weights[0].size)
    for some in (slice(first, first + step) for first in range(0, len(weights), step)):
        with np.errstate(all="ignore"):  # NaN and infinity pass on through the scale
            exact = weights[some].reshape(len(scales[some]), -1, weights.shape[-1]) / scales[some, None, None]
        exact = np.nan_to_num(exact).clip(-127, 127)
        if weights.ndim > 2:
            sums = exact.sum(axis=1, keepdims=True)
            exact = _rounded_to(_rounded_to(np.rint(sums.sum(axis=2, keepdims=True)), sums, axis=2), exact, axis=1)
        levels[some] = np.rint(exact).clip(-127, 127).reshape(levels[some].shape)
    return levels, scales


def dequantize_weights(levels: Values, scales: Values) -> Values:
    """With the filters last."""
    weights: Values = np.moveaxis(levels, 0, -1) * scales
    weights.flags.writeable = False
    return weights


def _rounded_to(totals: Values, exact: Values, axis: int) -> Values:
    """Rounds the largest fractions up and the others down, so that the sums along the axis are the totals."""
    lower = np.floor(exact)
    ranks = np.argsort(np.argsort(lower - exact, axis, kind="stable"), axis)
    rounded: Values = lower + (ranks < totals - lower.sum(axis, keepdims=True))
    return rounded
