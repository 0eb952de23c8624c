"""Random values. They follow from the seed, the unit, the step and the place in the batch, on every backend alike."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from veles_lite import bits
from veles_lite.array import Values
from veles_lite.errors import BadFormatError
from veles_lite.ops.context import CONTEXT, Context
from veles_lite.ops.creation import arange
from veles_lite.ops.elementwise import cos, log, mix_bits, sqrt, top_bits
from veles_lite.ops.graph import Gradients, Node, Operation, Value, emit
from veles_lite.ops.sizes import as_shape
from veles_lite.ops.symbolic import extent, extents
from veles_lite.ops.views import with_shape
from veles_lite.settings import Pair


@dataclass(frozen=True)
class RandomFlipShift(Operation):
    """Mirrors or shifts each image by the draw of its key. Zeros come in. If `transposed`, it moves them back."""

    flips: tuple[bool, bool]
    shifts: Pair
    transposed: bool = False

    def compute(self, node: Node, *inputs: Values) -> Values:
        images, keys = inputs
        for axis, (flips, most) in enumerate(zip(self.flips, self.shifts, strict=True), start=1):
            drawn, cells = bits.mix(keys[:, None], axis - 1).astype(int), np.arange(images.shape[axis])
            shift = (drawn >> 1) % (2 * most + 1) - most
            sources = np.where(drawn & flips, cells[::-1], cells - shift if self.transposed else cells + shift)
            sources = np.expand_dims(sources, (3 - axis, 3))
            moved = np.take_along_axis(images, sources % len(cells), axis)
            images = np.where((sources >= 0) & (sources < len(cells)), moved, 0)
        return images

    def gradient(self, node: Node, dy: Value) -> Gradients:
        return [emit(replace(self, transposed=not self.transposed), [dy, node.inputs[1]], dy.shape)]


def uniform(shape: int | Sequence[int], low: float = 0.0, high: float = 1.0) -> Value:
    """Evenly distributed from `low` up to `high`, and drawn anew at each firing."""
    sizes = as_shape(shape)
    rows, columns = (sizes or (1,))[0], math.prod(extents(sizes[1:]))
    context, numbers = _context(), _row_numbers(rows)

    def drawn(key: Value) -> Value:
        return with_shape(mix_bits(with_shape(mix_bits(key, numbers), (extent(rows), 1)), arange(columns)), sizes)

    steps = top_bits(drawn(key := context.random_key()))
    if context.draws_doubles():  # the same draws as in float32, with 29 more digits
        steps = steps + (drawn(mix_bits(key, -2)) & 2**29 - 1) / 2**29
    values = steps * ((high - low) / 2**24)
    return values + low if low else values


def normal(shape: int | Sequence[int], mean: float = 0.0, std: float = 1.0) -> Value:
    """Normally distributed, and drawn anew at each firing."""
    return sqrt(-2 * log(1 - uniform(shape))) * cos(uniform(shape, -math.pi, math.pi)) * std + mean


def move(images: Value, keys: Value, flips: tuple[bool, bool], shifts: Pair) -> Value:
    return emit(RandomFlipShift(flips, shifts), [images, keys], images.shape)


def row_keys(rows: int) -> Value:
    """A random key for each row."""
    numbers = _row_numbers(rows)
    return mix_bits(_context().random_key(), numbers)


def _row_numbers(rows: int) -> Value:
    """Rows are numbered over all ranks, so splitting a batch changes no draw."""
    numbers, first = arange(extent(rows)), _context().first_row(extent(rows))
    return numbers + first if first else numbers


def _context() -> Context:
    if (context := CONTEXT.get()) is None:
        raise BadFormatError("random values can be drawn only in a forward, or in a jit function.")
    return context
