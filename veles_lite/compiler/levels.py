"""Rounding weights to bytes, with a scale for each filter."""

import numpy as np

from veles_lite.array import Values

_AT_ONCE = 2**20
# Bell-shaped weights need about a third more room for their pairs, and evenly spread ones twice as much.
_MOST_COARSENING = 1.4


def quantize_weights(weights: Values, *, small_pairs: bool = False) -> tuple[Values, Values]:
    """From (filters, taps..., channels): whole numbers from -127 to 127, and each filter's scale.

    Inputs share a mean, and neighbouring pixels are alike, so errors that add up cost far more than those that cancel.
    A convolution's are rounded so that they cancel within each filter, and within each channel's taps.
    With `small_pairs`, the scales grow until `has_small_pairs` holds, unless that would lose too much.
    """
    scales = np.abs(weights).max(axis=tuple(range(1, weights.ndim))) / 127
    if small_pairs and weights.shape[-1] % 2 == 0:
        coarser = np.maximum(scales, _largest_pairs(weights) / 127)
        scales = coarser if coarser.sum() <= _MOST_COARSENING * scales.sum() else scales
    levels = np.empty(weights.shape, np.int8)
    for some in _few_at_once(weights):
        with np.errstate(all="ignore"):  # NaN and infinity pass on through the scale
            exact = weights[some].reshape(len(scales[some]), -1, weights.shape[-1]) / scales[some, None, None]
        exact = np.nan_to_num(exact).clip(-127, 127)
        if weights.ndim > 2:
            sums = exact.sum(axis=1, keepdims=True)
            exact = _rounded_to(_rounded_to(np.rint(sums.sum(axis=2, keepdims=True)), sums, axis=2), exact, axis=1)
        levels[some] = np.rint(exact).clip(-127, 127).reshape(levels[some].shape)
    return levels, scales


def has_small_pairs(levels: Values) -> bool:
    """Whether x86's multiply of bytes is exact with them: it adds two neighbours' products in 16 bits."""
    return levels.shape[-1] % 2 == 0 and bool(_largest_pairs(np.atleast_2d(levels)).max() <= 128)


def dequantize_weights(levels: Values, scales: Values) -> Values:
    """With the filters last."""
    weights: Values = np.moveaxis(levels, 0, -1) * scales
    weights.flags.writeable = False
    return weights


def _largest_pairs(weights: Values) -> Values:
    """For each filter, the largest size of the sum of two neighbouring channels."""
    wide = np.promote_types(weights.dtype, np.int16)
    with np.errstate(all="ignore"):
        sums = (weights[some, ..., ::2].astype(wide) + weights[some, ..., 1::2] for some in _few_at_once(weights))
        return np.concatenate([np.abs(own).reshape(len(own), -1).max(axis=1) for own in sums])


def _few_at_once(weights: Values) -> list[slice]:
    step = max(1, _AT_ONCE // weights[0].size)
    return [slice(first, first + step) for first in range(0, len(weights), step)]


def _rounded_to(totals: Values, exact: Values, axis: int) -> Values:
    """Rounds the largest fractions up and the others down, so that the sums along the axis are the totals."""
    lower = np.floor(exact)
    ranks = np.argsort(np.argsort(lower - exact, axis, kind="stable"), axis)
    rounded: Values = lower + (ranks < totals - lower.sum(axis, keepdims=True))
    return rounded
