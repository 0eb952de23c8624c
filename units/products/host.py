"""The products of a convolution on numpy. Weights are (rows, columns, wide channels / groups, narrow channels).

Sequences, and their weights, have no rows.
"""

from collections.abc import Iterator

import numpy as np

from veles_lite.array import Values
from veles_lite.units.window import Window, resized

# Unfolding windows multiplies an image's size by the taps, so a batch goes through in pieces of this many values.
_PIECE_VALUES = 2**22


def narrow(window: Window, wide: Values, weights: Values, groups: int) -> Values:
    matrices = _by_group(weights, groups)
    pieces = [_unfold(window, wide[piece], groups) @ matrices for piece in _pieces(window, wide.shape[-1], len(wide))]
    return np.concatenate(pieces, axis=1).transpose(1, 0, 2).reshape(resized(wide.shape, window.narrow, -1))


def widen(window: Window, narrow: Values, weights: Values, groups: int) -> Values:
    matrices, channels = _by_group(weights, groups).transpose(0, 2, 1), weights.shape[-2] * groups
    pieces = []
    for piece in _pieces(window, channels, len(narrow)):
        patches = _by_group(narrow[piece], groups) @ matrices
        patches = np.moveaxis(patches.reshape(groups, -1, *window.narrow, *window.kernel, weights.shape[-2]), 0, -2)
        pieces.append(window.add_patches(patches.reshape(*patches.shape[:5], channels)))
    return np.concatenate(pieces).reshape(resized(narrow.shape, window.wide, channels))


def weight_gradient(window: Window, wide: Values, narrow: Values, groups: int) -> Values:
    channels, filters = wide.shape[-1], narrow.shape[-1]
    total = np.zeros((groups, np.prod(window.kernel) * channels // groups, filters // groups), wide.dtype)
    for piece in _pieces(window, channels, len(wide)):
        total += _unfold(window, wide[piece], groups).transpose(0, 2, 1) @ _by_group(narrow[piece], groups)
    return total.transpose(1, 0, 2).reshape(*window.kernel[4 - wide.ndim :], -1, filters)


def _by_group(values: Values, groups: int) -> Values:
    """(groups, everything else, last axis / groups)"""
    return values.reshape(-1, groups, values.shape[-1] // groups).transpose(1, 0, 2)


def _unfold(window: Window, wide: Values, groups: int) -> Values:
    """(groups, narrow pixels, taps × channels / groups)"""
    patches = window.patches(wide)
    patches = np.moveaxis(patches.reshape(*patches.shape[:5], groups, -1), -2, 0)
    return patches.reshape(groups, np.prod(patches.shape[1:4]), -1)


def _pieces(window: Window, channels: int, batch: int) -> Iterator[slice]:
    samples = max(1, _PIECE_VALUES // int(np.prod([*window.narrow, *window.kernel, channels])))
    return (slice(start, start + samples) for start in range(0, batch, samples))
