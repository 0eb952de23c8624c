"""Cutting an image into overlapping tiles of one shape, whose results are the whole image's."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from veles_lite.array import Shape
from veles_lite.errors import VelesError
from veles_lite.ops.graph import Value, ancestors
from veles_lite.transforms.footprints import NO_ANCHOR, Footprint, Footprints, footprints
from veles_lite.transforms.free_batch import Ends

TraceImage = Callable[[Shape], Ends]
"""Traces a batch of one sample of this shape."""
Key = tuple[slice, ...]

GOOD_ENTRIES = 2**24
"""Of the largest value in a tile's graph, unless the overlap calls for more."""
_MOST_ENTRIES = 2**27
_LEAST_OVERLAPS = 6
"""A side is so many times the overlap, as far as `_MOST_ENTRIES` allows."""
_USUAL_MULTIPLE = 64
"""A graph may pad its input to a multiple of more than its strides need."""


class NoTilesError(VelesError):
    """Tiles wouldn't give the whole image's result."""


class _Cut(NamedTuple):
    """One tile, along one axis."""

    start: int
    parts: list[tuple[slice, slice]]
    """For each output: the entries to take from the tile's, and their place in the whole."""


class Tile(NamedTuple):
    """Its keys index a sample, without the batch."""

    source: Key
    parts: list[tuple[Key, Key]]


@dataclass(frozen=True)
class Tiling:
    shape: Shape
    """Of each tile."""
    cuts: dict[int, list[_Cut]]
    """By the axis of a sample."""
    output_axes: list[dict[int, int]]
    """For each output, which of its sample's axes each of those becomes."""

    def __iter__(self) -> Iterator[Tile]:
        for corner in itertools.product(*self.cuts.values()):
            cuts, parts = dict(zip(self.cuts, corner, strict=True)), []
            for number, axes in enumerate(self.output_axes):
                taken, place = ({axes[axis]: cut.parts[number][side] for axis, cut in cuts.items()} for side in (0, 1))
                parts.append((_key(taken), _key(place)))
            starts = (cuts[axis].start if axis in cuts else 0 for axis in range(len(self.shape)))
            yield Tile(tuple(slice(start, start + n) for start, n in zip(starts, self.shape, strict=True)), parts)


def largest_value(ends: Ends) -> int:
    """The most entries in a value that the inputs reach."""
    reached = {*ends[0]}
    for node in ancestors(y.node for y in ends[1]):
        if not reached.isdisjoint(node.inputs):
            reached.update(node.outputs)
    return max(value.padded_size for value in reached)


def tiling_of(trace: TraceImage, whole: Ends, axes: Sequence[int]) -> Tiling | None:
    """Along these axes of a sample. None if the image is best taken whole. Raises if it can only be taken so."""
    if (largest := largest_value(whole)) <= 2 * GOOD_ENTRIES:
        return None
    sizes = [whole[0][0].padded_shape[1 + axis] for axis in axes]
    sides = _sides(sizes, GOOD_ENTRIES / largest)
    long_axes = [axis for axis, size, side in zip(axes, sizes, sides, strict=True) if size > side]
    search = _Search(trace, whole, long_axes, largest)
    periods = [math.lcm(*(own.period for own in alike)) for alike in search.wanted]
    try:
        return search.tiling(periods)
    except VelesError:
        if coarser := search.tiling([math.lcm(period, _USUAL_MULTIPLE) for period in periods]):
            return coarser
        raise


class _Search:
    """Lists have an entry for each of the axes."""

    def __init__(self, trace: TraceImage, whole: Ends, axes: Sequence[int], largest: int) -> None:
        self._trace, self._axes, self._sample = trace, axes, whole[0][0].padded_shape[1:]
        self._sizes = [self._sample[axis] for axis in axes]
        self._largest = largest
        self._others = self._other_sizes(whole[1], found := self._footprints(whole))
        self.wanted = [*zip(*found, strict=True)]

    def tiling(self, periods: Sequence[int]) -> Tiling | None:
        good, most = (_sides(self._sizes, entries / self._largest) for entries in (GOOD_ENTRIES, _MOST_ENTRIES))
        lengths = self._rounded(good, periods)
        while None in (overlaps := self._overlaps(lengths)):
            longer = [n if overlap is not None else 2 * n for n, overlap in zip(lengths, overlaps, strict=True)]
            lengths = self._rounded(longer, periods)
            if lengths == self._sizes:
                raise NoTilesError("its result at a pixel depends on the image's size, or on pixels far away")
        for number, size in enumerate(self._sizes):
            if lengths[number] < size:
                lengths[number] = _even_length(size, good[number], most[number], overlaps[number] or 0, periods[number])
        lengths = self._rounded(lengths, periods)
        if lengths == self._sizes:
            return None
        alongs = zip(self.wanted, self._in_a_tile(lengths), self._sizes, lengths, periods, strict=True)
        cuts = {axis: _cuts(*along) for axis, along in zip(self._axes, alongs, strict=True)}
        outputs = zip(*self.wanted, strict=True)
        output_axes = [{axis: own.axis - 1 for axis, own in zip(self._axes, found, strict=True)} for found in outputs]
        return Tiling(self._shape(lengths), cuts, output_axes)

    def _rounded(self, lengths: Sequence[int], periods: Sequence[int]) -> list[int]:
        """Up, so that the last tile starts at a multiple of the period, and ends as the image does."""
        return [
            min(size, n + (size - n) % period) for size, n, period in zip(self._sizes, lengths, periods, strict=True)
        ]

    def _overlaps(self, lengths: Sequence[int]) -> list[int | None]:
        """How many of a tile's pixels give no result. None where that is all of them."""
        try:
            found = self._in_a_tile(lengths)
        except VelesError:  # it may be smaller than a kernel
            return [0 if length == size else None for length, size in zip(lengths, self._sizes, strict=True)]
        return [_overlap(*along) for along in zip(self.wanted, found, self._sizes, lengths, strict=True)]

    def _in_a_tile(self, lengths: Sequence[int]) -> list[tuple[Footprint, ...]]:
        ends = self._trace(self._shape(lengths))
        if self._other_sizes(ends[1], found := self._footprints(ends)) != self._others:
            raise NoTilesError("its results have other axes for a part of the image")
        return [*zip(*found, strict=True)]

    def _shape(self, lengths: Sequence[int]) -> Shape:
        changed = dict(zip(self._axes, lengths, strict=True))
        return tuple(changed.get(axis, size) for axis, size in enumerate(self._sample))

    def _footprints(self, ends: Ends) -> list[Footprints]:
        return footprints(ends[0][0], [axis + 1 for axis in self._axes], ends[1])

    @staticmethod
    def _other_sizes(outputs: Sequence[Value], found: Sequence[Footprints]) -> list[list[int]]:
        """The outputs' shapes, with the image's axes as negative numbers."""
        shapes = [[*y.padded_shape] for y in outputs]
        for shape, alike in zip(shapes, found, strict=True):
            for number, own in enumerate(alike):
                shape[own.axis] = ~number
        return shapes


def _sides(sizes: Sequence[int], share: float) -> list[int]:
    """Those of a tile that has this share of the pixels, and is as square as the image allows."""
    pixels, sides = share * math.prod(sizes), [*sizes]
    for done, number in enumerate(np.argsort(sides).tolist()):
        sides[number] = min(sides[number], math.ceil(pixels ** (1 / (len(sides) - done))))
        pixels /= sides[number]
    return sides


def _even_length(size: int, good: int, most: int, overlap: int, period: int) -> int:
    """That of tiles which share the axis evenly."""
    overlap += -overlap % period
    longest = max(good, min(most, _LEAST_OVERLAPS * overlap), 2 * overlap, overlap + period)
    count = max(1, math.ceil((size - overlap) / (longest - overlap)))
    step = math.ceil((size - overlap) / count)
    return overlap + step + -step % period


def _equal(whole: Footprint, tile: Footprint, start: int) -> tuple[int, list[bool]]:
    """Where a tile that starts at this pixel lies in the whole's entries, and which of its own are the same."""
    offset = int(start / whole.scale)
    anchors, hashes = (own[offset : offset + len(tile.hashes)] for own in (whole.anchors, whole.hashes))
    shifted = np.where(tile.anchors == NO_ANCHOR, NO_ANCHOR, tile.anchors + start)[: len(anchors)]
    return offset, ((anchors == shifted) & (hashes == tile.hashes[: len(anchors)])).tolist()


def _overlap(wanted: Sequence[Footprint], found: Sequence[Footprint], size: int, length: int) -> int | None:
    """A tile at one end of the image shows what it loses at its other end."""
    if length == size:
        return 0
    overlap = 0
    for whole, tile in zip(wanted, found, strict=True):
        end = [*_equal(whole, tile, 0)[1], False].index(False)
        last = _equal(whole, tile, size - length)[1]
        begin = len(last) - [*last[::-1], False].index(False)
        if not last or end <= begin:
            return None
        overlap = max(overlap, length - math.floor((end - begin) * whole.scale))
    return overlap


def _cuts(wanted: Sequence[Footprint], found: Sequence[Footprint], size: int, length: int, period: int) -> list[_Cut]:
    """Each entry of each output is taken from a tile in which its footprint is the whole image's."""
    overlap = _overlap(wanted, found, size, length)
    if overlap is None or (length < size and length - overlap < period):
        raise NoTilesError("its result at a pixel depends on pixels far away")
    step = (length - overlap) // period * period
    cuts, done = [], [0] * len(wanted)
    for start in [*range(0, size - length, step or 1), size - length]:
        cuts.append(_Cut(start, []))
        for number, (whole, tile) in enumerate(zip(wanted, found, strict=True)):
            offset, equal = _equal(whole, tile, start)
            first = done[number] - offset
            count = [*equal[first:], False].index(False) if first >= 0 else 0
            cuts[-1].parts.append((slice(first, first + count), slice(done[number], done[number] + count)))
            done[number] += count
    if done != [len(whole.hashes) for whole in wanted]:
        raise NoTilesError("its result at a pixel depends on the pixel's place, or on the image's size")
    return cuts


def _key(cuts: dict[int, slice]) -> Key:
    return tuple(cuts.get(axis, slice(None)) for axis in range(max(cuts) + 1))
