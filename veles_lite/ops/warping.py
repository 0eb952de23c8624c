"""Sampling images at computed places."""

from collections.abc import Callable
from typing import Literal

import numpy as np

from veles_lite.ops.context import unchecked_indices
from veles_lite.ops.elementwise import astype, clip, floor, where
from veles_lite.ops.gathering import take_along_axis
from veles_lite.ops.graph import INT, Value
from veles_lite.ops.leaves import constant
from veles_lite.ops.views import broadcast_to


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
