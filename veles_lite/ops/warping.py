"""Sampling images at computed places."""

import itertools
from collections.abc import Callable
from typing import Literal

import numpy as np

from veles_lite.ops.context import unchecked_indices
from veles_lite.ops.elementwise import astype, clip, floor, round, where
from veles_lite.ops.gathering import take_along_axis
from veles_lite.ops.graph import INT, Value
from veles_lite.ops.leaves import as_value, constant
from veles_lite.ops.resampling import cubic_far, cubic_near
from veles_lite.ops.views import broadcast_to

Tap = tuple[Value, Value | float]
"""The cells of an axis that it reads, and their weights."""


def warp(
    images: Value, source_of: Callable[[Value, Value], tuple[Value, Value]], outside: Literal["zero", "edge"]
) -> Value:
    """Floats are interpolated bilinearly, and integers take their nearest pixel.

    `source_of` turns the rows and columns of the result into those of each image. Both count from the centre.
    """
    batch, rows, columns, channels = images.shape
    pixels, centres = images.reshape(batch, -1, channels), ((rows - 1) / 2, (columns - 1) / 2)
    y, x = source_of(constant(np.arange(rows)[:, None] - centres[0]), constant(np.arange(columns) - centres[1]))
    y, x = (broadcast_to(v + centre, images.shape[:3])[..., None] for v, centre in zip((y, x), centres, strict=True))

    def at(row: Value, column: Value) -> Value:
        near_row, near_column = clip(row, 0, rows - 1), clip(column, 0, columns - 1)
        places = astype(near_row, INT) * columns + astype(near_column, INT)
        with unchecked_indices():
            taken = take_along_axis(pixels, places.reshape(batch, -1, 1), axis=1).reshape(images.shape)
        return taken if outside == "edge" else where((row == near_row) & (column == near_column), taken, 0)

    if images.dtype.kind != "f":
        return at(floor(y + 0.5), floor(x + 0.5))
    top, left = floor(y), floor(x)
    upper, lower = (at(row, left) * (1 - (x - left)) + at(row, left + 1) * (x - left) for row in (top, top + 1))
    return upper + (lower - upper) * (y - top)


def sample_grid(images: Value, grid: Value, mode: str, outside: str, align_corners: bool) -> Value:
    """The images at the grid's points, whose coordinates run from -1 to 1, in the reverse order of the axes.

    `mode` is "nearest", "linear" or "cubic", and `outside` is "zeros", "border" or "reflection".
    """
    (batch, *sizes, channels), points = images.shape, grid.reshape(int(grid.shape[0]), -1, grid.shape[-1])
    pixels = images.reshape(int(batch), -1, channels)
    taps = [
        _taps(points[..., len(sizes) - 1 - axis, None], size, mode, outside, align_corners)
        for axis, size in enumerate(sizes)
    ]
    terms = []
    for corner in itertools.product(*taps):
        place, weight, inside = as_value(0), as_value(1.0), as_value(True)
        for (cells, weights), size in zip(corner, sizes, strict=True):
            place, weight = place * size + clip(cells, 0, size - 1).astype(INT), weight * weights
            inside &= (cells >= 0) & (cells < size)
        terms.append(where(inside, take_along_axis(pixels, place, 1) * weight, 0))
    return sum(terms[1:], terms[0]).reshape(*map(int, grid.shape[:-1]), channels)


def _taps(coordinates: Value, size: int, mode: str, outside: str, align_corners: bool) -> list[Tap]:
    low, width = (0.0, size - 1) if align_corners else (-0.5, size)

    def bounded(places: Value) -> Value:
        if outside == "reflection" and width:
            distance = abs(places - low)
            places = low + where(floor(distance / width) % 2 == 0, distance % width, width - distance % width)
        return places if outside == "zeros" else clip(places, 0, size - 1)

    places = (coordinates + 1) / 2 * width + low if align_corners else ((coordinates + 1) * size - 1) / 2
    if mode == "nearest":
        return [(round(bounded(places)), 1.0)]
    if mode == "linear":
        fraction = (places := bounded(places)) - floor(places)
        return [(floor(places), 1 - fraction), (floor(places) + 1, fraction)]
    fraction = places - floor(places)
    weights = cubic_far(fraction + 1), cubic_near(fraction), cubic_near(1 - fraction), cubic_far(2 - fraction)
    return [(bounded(floor(places) + step), weight) for step, weight in enumerate(weights, start=-1)]
