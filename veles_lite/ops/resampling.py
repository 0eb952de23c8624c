"""Resampling: pixels that are weighted sums of other pixels, axis by axis."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from veles_lite import limits
from veles_lite.array import Values
from veles_lite.errors import BadFormatError
from veles_lite.ops.creation import arange
from veles_lite.ops.elementwise import clip, maximum, minimum
from veles_lite.ops.gathering import rearranged
from veles_lite.ops.graph import Gradients, Node, Operation, Value, emit
from veles_lite.ops.leaves import as_value
from veles_lite.ops.masks import masked
from veles_lite.ops.sizes import time_of
from veles_lite.ops.views import named
from veles_lite.ops.window import as_images, per_axis, spatial_size
from veles_lite.settings import Pair


@dataclass(frozen=True, eq=False)
class Taps:
    """Along one axis, which of `sources` cells make each new cell. Both tables are (new cells, taps); -1 is none."""

    sources: int
    cells: Values
    weights: Values

    @classmethod
    def picking(cls, sources: int, cells: Values) -> Taps:
        return cls(sources, cells[:, None], np.ones((len(cells), 1)))

    @classmethod
    def identity(cls, size: int) -> Taps:
        return cls.picking(size, np.arange(size))

    def reversed(self) -> Taps:
        """The adjoint: the new cells that each source went into."""
        new, tap = np.nonzero(self.cells >= 0)
        order = np.argsort(self.cells[new, tap], kind="stable")
        new, tap = new[order], tap[order]
        source = self.cells[new, tap]
        place = np.arange(len(source)) - np.searchsorted(source, source)
        cells = np.full((self.sources, place.max(initial=0) + 1), -1)
        weights = np.zeros(cells.shape)
        cells[source, place], weights[source, place] = new, self.weights[new, tap]
        return Taps(len(self.cells), cells, weights)

    def matrix(self) -> Values:
        """(new cells, sources)"""
        matrix = np.zeros((len(self.cells), self.sources + 1))
        np.add.at(matrix, (np.arange(len(matrix))[:, None], self.cells), self.weights)
        return matrix[:, :-1]

    def equals(self, other: Taps) -> bool:
        if len(self.cells) != len(other.cells):
            return False
        # A probe spares the matrices, which for a long axis are huge.
        probe = np.random.default_rng(0).standard_normal((2, self.sources))
        return np.allclose(self.apply(probe, 1), other.apply(probe, 1), rtol=0, atol=1e-7)

    def apply(self, images: Values, axis: int) -> Values:
        terms = np.moveaxis(images, axis, -1)[..., self.cells] * self.weights.astype(images.dtype)
        return np.moveaxis(np.where(self.cells >= 0, terms, 0).sum(axis=-1), -1, axis)


@dataclass(frozen=True, eq=False)
class Resample(Operation):
    """A cell whose first tap is none, along either axis, is `fill`."""

    rows: Taps
    columns: Taps
    fill: float = 0.0

    def compute(self, node: Node, *inputs: Values) -> Values:
        covered = np.multiply.outer(self.rows.cells[:, 0] >= 0, self.columns.cells[:, 0] >= 0)[..., None]
        sums = self.columns.apply(self.rows.apply(as_images(inputs[0]), 1), 2)
        return np.where(covered, sums, self.fill).reshape(node.outputs[0].shape)

    def gradient(self, node: Node, dy: Value) -> Gradients:
        return [emit(Resample(self.rows.reversed(), self.columns.reversed()), [masked(dy)], node.inputs[0].shape)]


def resample(x: Value, rows: Taps, columns: Taps, fill: float = 0.0) -> Value:
    if time_of(x.shape):
        raise BadFormatError("it can't take sequences of unequal length.")
    size = (len(rows.cells), len(columns.cells))[4 - x.ndim :]
    return emit(Resample(rows, columns, fill), [x], (x.shape[0], *size, x.shape[-1]))


def upsample(x: Value, factor: Pair, mode: str, align_corners: bool) -> Value:
    size, factors, steps = spatial_size(x), per_axis(x, "factor", factor), time_of(x.shape)
    rows, columns = (upsampling_taps(*pair, mode, align_corners) for pair in zip(size, factors, strict=True))
    if steps is None:
        y = resample(x, rows, columns)
    elif mode == "nearest":
        longer = steps.through(np.arange(steps.extent + 1) * factors[1], len(columns.cells))
        y = emit(Resample(rows, columns), [x], (x.shape[0], longer, x.shape[2]))
    else:
        return _interpolated(x, factors[1], align_corners)
    return named(y, "upsample", x, factors=factors[4 - x.ndim :], mode=mode, align_corners=align_corners)


def _interpolated(x: Value, factor: int, align_corners: bool) -> Value:
    """`upsampling_taps`, for sequences, whose last steps have no neighbour."""
    steps = x.shape[1]
    new = arange(steps * factor)
    # As a whole numerator and denominator, so that no rounding moves a place to another step.
    above, below = (
        (new * (steps - 1), maximum(steps * factor - 1, 1))
        if align_corners
        else (clip(2 * new + 1 - factor, 0, 2 * factor * (steps - 1)), as_value(2 * factor))
    )
    first, fraction = above // below, (above % below / below)[:, None]
    return rearranged(x, first, 1) * (1 - fraction) + rearranged(x, minimum(first + 1, steps - 1), 1) * fraction


def upsampling_taps(cells: int, factor: int, mode: str, align_corners: bool) -> Taps:
    limits.require_axis(cells * factor)
    new = np.arange(cells * factor)
    if mode == "nearest":
        return Taps.picking(cells, new // factor)
    place = np.linspace(0, cells - 1, len(new)) if align_corners else (new + 0.5) / factor - 0.5
    fraction, first = np.modf(np.clip(place, 0, cells - 1))
    sources = np.stack([first, np.where(fraction > 0, first + 1, -1)], axis=1).astype(int)
    return Taps(cells, sources, np.stack([1 - fraction, fraction], axis=1))


def cubic_near(distance: Any) -> Any:
    """Keys's cubic kernel with a = -0.75, as in PyTorch, up to a distance of 1. It takes arrays or values."""
    return (1.25 * distance - 2.25) * distance * distance + 1


def cubic_far(distance: Any) -> Any:
    """The same kernel from 1 to 2."""
    return -0.75 * (distance - 1) * (distance - 2) * (distance - 2)
