"""Sampling images at computed places."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

import numpy as np

from veles_lite.array import Shape, Values
from veles_lite.ops.context import unchecked_indices
from veles_lite.ops.elementwise import astype, clip, floor, round, where
from veles_lite.ops.gathering import take_along_axis
from veles_lite.ops.graph import INT, Node, Operation, Value, emit
from veles_lite.ops.leaves import as_value
from veles_lite.ops.resampling import cubic_far, cubic_near

Outside = Literal["zero", "edge"]
Numbers = TypeVar("Numbers", Value, Values)
Tap = tuple[Value, Value | float]
"""The cells of an axis that it reads, and their weights."""


@dataclass(frozen=True)
class Warp(Operation):
    """Interpolates images bilinearly, each by its own affine map. See `warp`."""

    outside: Outside

    def compute(self, node: Node, *inputs: Values) -> Values:
        images, maps = inputs
        (batch, *sizes, _), result = images.shape, np.zeros_like(images)
        places = _sources(maps, images.shape)
        for corner in itertools.product((0, 1), repeat=2):
            cells, weight = [], np.ones((), images.dtype)
            for place, step, size in zip(places, corner, sizes, strict=True):
                cell = np.floor(place) + step
                nearest = np.fmin(np.fmax(cell, 0), size - 1)
                weight = weight * np.where((cell == nearest) | (self.outside == "edge"), 1 - abs(place - cell), 0)
                cells.append(nearest.astype(int))
            result += images[np.arange(batch)[:, None, None], *cells] * weight[..., None]
        return result

    def composed(self, node: Node, *inputs: Value) -> Sequence[Value]:
        return [_gathered(inputs[0], inputs[1], outside=self.outside)]


def warp(images: Value, maps: Value, outside: Outside) -> Value:
    """Floats are interpolated bilinearly, and integers take their nearest pixel.

    `maps` is (batch, 2, 3). Each turns a result's (row, column, 1) into its source's row and column, from the centre.
    """
    if images.dtype not in (np.float32, np.float64):
        return _gathered(images, maps, outside=outside)
    return emit(Warp(outside), [images, astype(maps, images.dtype)], images.shape)


def _sources(maps: Numbers, shape: Shape) -> list[Numbers]:
    """For each pixel of the result, the row and the column that it comes from."""
    centres = (shape[1] - 1) / 2, (shape[2] - 1) / 2
    y, x = (np.arange(size, dtype=maps.dtype) - centre for size, centre in zip(shape[1:3], centres, strict=True))
    factors = maps[..., None, None]
    return [
        factors[:, axis, 0] * y[:, None] + factors[:, axis, 1] * x + factors[:, axis, 2] + centre
        for axis, centre in enumerate(centres)
    ]


def _gathered(images: Value, maps: Value, *, outside: Outside) -> Value:
    batch, rows, columns, channels = images.shape
    pixels = images.reshape(batch, -1, channels)
    y, x = (places[..., None] for places in _sources(maps, images.shape))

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
