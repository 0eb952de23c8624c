"""Predicting for images and volumes of other sizes than in training: padded where strides need it, and in tiles."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from veles_lite.array import Shape, Values
from veles_lite.data.lazy import reading
from veles_lite.data.parts import as_parts, from_parts
from veles_lite.data.samples import Stored
from veles_lite.errors import BadFormatError, DeviceError, shape_text
from veles_lite.transforms import tiling
from veles_lite.transforms.free_batch import Ends
from veles_lite.transforms.guards import Guards
from veles_lite.transforms.tiling import Key, Tiling, TraceImage

_LOG = logging.getLogger("veles_lite.run")
_USUAL_STRIDES = 384
"""A multiple of most networks' whole stride."""
_STEPS = (1, 2, 3, 4, 5, 6, 8, 9, 12, 16, 32, 64, 128, 256)
_MOST_ROUTES, _ENTRIES_TO_WARN_OF = 64, 2**27

Compute = Callable[[Values], Iterator[tuple[slice, Any]]]
"""A model's results for a batch as it is, piece by piece."""


class Growth(NamedTuple):
    """How an axis of an output's sample follows one of the input's."""

    output: int
    axis: int
    ratio: Fraction


@dataclass(frozen=True)
class Route:
    """How samples of one shape go through a model."""

    sample: Shape
    padded: Shape
    results: list[Shape]
    """Of each output's sample, without what the padding adds."""
    rows: int
    """How many samples fit the memory of one tile."""
    tiles: Tiling | None
    obstacle: str | None
    """Why it has no tiles, though it is large."""

    @property
    def is_plain(self) -> bool:
        return self.tiles is None and self.padded == self.sample

    def run(self, x: Stored, compute: Compute, *, apart: bool) -> Iterator[tuple[slice, Any]]:
        """Only samples that stay `apart` may be cut up, or taken a few at a time."""
        size = self.rows if apart else len(x)
        for start in range(0, len(x), size):
            with reading():
                batch = x[start : start + size]
            if self.tiles and apart:
                yield slice(start, start + 1), self._in_tiles(batch, self.tiles, compute)
                continue
            for rows, results in self._whole(batch, compute):
                first, end, _ = rows.indices(len(batch))
                yield slice(start + first, start + end), results

    def _whole(self, batch: Values, compute: Compute) -> Iterator[tuple[slice, Any]]:
        try:
            for rows, results in compute(self._cut_out(batch, tuple(map(slice, self.padded)))):
                parts = zip(as_parts(results).items(), self.results, strict=True)
                yield rows, from_parts({key: y[:, *map(slice, shape)] for (key, y), shape in parts})
        except (BadFormatError, DeviceError, MemoryError) as error:
            if self.obstacle is None:
                raise
            raise DeviceError(
                f"A {shape_text(self.sample)} image failed as a whole ({error}). Tiles would give another result, "
                f"since {self.obstacle}."
            ) from None

    def _in_tiles(self, batch: Values, tiles: Tiling, compute: Compute) -> Any:
        whole: dict[str, Values] = {}
        for tile in tiles:
            ((_, results),) = compute(self._cut_out(batch, tile.source))
            for (key, y), shape, (taken, place) in zip(
                as_parts(results).items(), self.results, tile.parts, strict=True
            ):
                if key not in whole:
                    whole[key] = np.empty((1, *shape), y.dtype)
                target = whole[key][0][place]
                target[...] = y[0][taken][tuple(map(slice, target.shape))]
        return from_parts(whole)

    def _cut_out(self, batch: Values, key: Key) -> Values:
        """A part of the padded samples. The padding mirrors the image's end."""
        beyond = {axis: cut for axis, cut in enumerate(key) if cut.stop > self.sample[axis]}
        part = batch[:, *(slice(None) if axis in beyond else cut for axis, cut in enumerate(key))]
        for axis, cut in beyond.items():
            places = np.pad(np.arange(self.sample[axis]), (0, self.padded[axis] - self.sample[axis]), "reflect")
            part = np.moveaxis(np.moveaxis(part, 1 + axis, 0)[places[cut]], 0, 1 + axis)  # `take` would copy it all
        return np.ascontiguousarray(part)


class AnySize:
    """What a model's traces show about other sizes along these `axes` of a sample.

    The first of `usual` that it takes is the size to compare with. If it `keeps_proportion`, an output that has entries
    for each pixel there has them for each pixel of any image, even where pools would round the last ones away.
    """

    def __init__(self, trace: TraceImage, usual: Sequence[Shape], axes: Sequence[int], keeps_proportion: bool) -> None:
        self._trace, self._candidates, self._axes, self._keeps_proportion = trace, usual, axes, keeps_proportion
        self._routes: dict[Shape, tuple[Route | None, Guards]] = {}

    @cached_property
    def _usual(self) -> tuple[Shape, list[Shape]]:
        """A sample, and its results."""
        traced = ((sample, self._attempt(sample)) for sample in self._candidates)
        return next(((sample, _results(ends)) for sample, ends in traced if ends), ((), []))

    @property
    def usual(self) -> Shape:
        """Empty if it takes none of them."""
        return self._usual[0]

    @cached_property
    def growth(self) -> dict[int, list[Growth]]:
        """By each axis that may have other sizes."""
        (usual, results), growth = self._usual, {}
        for axis in self._axes if usual else ():
            for more in (_USUAL_STRIDES, usual[axis]):
                if ends := self._attempt(_grown(usual, axis, more)):
                    growth[axis] = [
                        Growth(output, place, Fraction(new - old, more))
                        for output, shapes in enumerate(zip(results, _results(ends), strict=False))
                        for place, (old, new) in enumerate(zip(*shapes, strict=False))
                        if new != old
                    ]
                    break
        return growth

    @property
    def is_dense(self) -> bool:
        """Whether it takes any size, and each of its outputs is a map of the image."""
        outputs = [*range(len(self._usual[1]))]
        maps = ([own.output for own in self.growth.get(axis, ())] for axis in self._axes)
        return bool(outputs and self._axes) and all(own == outputs for own in maps)

    def takes(self, sample: Shape) -> bool:
        usual = self.usual
        return len(sample) == len(usual) and all(
            n == usual[axis] or axis in self.growth for axis, n in enumerate(sample)
        )

    def route(self, sample: Shape) -> Route | None:
        """None if the graph takes no such size. Running it then says why."""
        route, guards = self._routes.get(sample, (None, None))
        if guards is None or not guards.hold():
            with (guards := Guards()).recording():
                route = self._planned(sample)
            self._routes = dict([*self._routes.items()][1 - _MOST_ROUTES :]) | {sample: (route, guards)}
        return route

    def _planned(self, sample: Shape) -> Route | None:
        padded, ends = self._padded(sample)
        if ends is None:
            return None
        results = [[*shape] for shape in _results(ends)]
        for axis, size in enumerate(sample):
            for output, place, ratio in self.growth[axis] if padded[axis] > size else ():
                results[output][place] -= math.floor((padded[axis] - size) * ratio)
        if min(size for shape in results for size in (1, *shape)) < 1:
            raise BadFormatError(f"A {shape_text(sample)} image is too small for the network to give a result.")
        tiles, obstacle, largest = None, None, tiling.largest_value(ends)
        try:
            tiles = tiling.tiling_of(self._trace, ends, self._axes)
        except Exception as error:  # users' code may refuse a tile's size in any way
            obstacle = str(error).rstrip(".")
        if obstacle and largest > _ENTRIES_TO_WARN_OF:
            _LOG.warning("A %s image is taken whole, which needs much memory, since %s.", shape_text(sample), obstacle)
        rows = 1 if tiles else max(1, tiling.GOOD_ENTRIES // largest)
        return Route(sample, padded, [*map(tuple, results)], rows, tiles, obstacle)

    def _padded(self, sample: Shape) -> tuple[Shape, Ends | None]:
        """The nearest size that the graph takes, and its trace."""
        sizes = [sample]
        if not (self._keeps_proportion and self.is_dense) and (ends := self._attempt(sample)):
            return sample, ends
        if self.takes(sample) and self.is_dense:
            size = tuple(n + (self.usual[axis] - n) % self.periods.get(axis, 1) for axis, n in enumerate(sample))
            sizes = [size, tuple(map(max, self.usual, size)), sample]
        return next(((size, ends) for size in dict.fromkeys(sizes) if (ends := self._attempt(size))), (sample, None))

    @cached_property
    def periods(self) -> dict[int, int]:
        """For each axis, the least that it can grow by."""
        periods = {}
        for axis in self.growth:
            steps = sorted({*_STEPS, self.usual[axis]})
            fitting = (more for more in steps if all(self._fits(_grown(self.usual, axis, n * more)) for n in (1, 2, 3)))
            periods[axis] = next(fitting, _USUAL_STRIDES)
        return periods

    def _fits(self, sample: Shape) -> bool:
        return (ends := self._attempt(sample)) is not None and self._is_in_proportion(sample, ends)

    def _is_in_proportion(self, sample: Shape, ends: Ends) -> bool:
        if not self._keeps_proportion:
            return True
        (usual, expected), results = self._usual, _results(ends)
        return all(
            results[output][place] == expected[output][place] + (sample[axis] - usual[axis]) * ratio
            for axis, growths in self.growth.items()
            for output, place, ratio in growths
            if ratio.denominator == 1
        )

    def _attempt(self, sample: Shape) -> Ends | None:
        with suppress(Exception):  # users' code may refuse a size in any way
            ends = self._trace(sample)
            if all(y.padded_shape[:1] == (1,) for y in ends[1]):
                return ends
        return None


def _grown(sample: Shape, axis: int, more: int) -> Shape:
    return (*sample[:axis], sample[axis] + more, *sample[axis + 1 :])


def _results(ends: Ends) -> list[Shape]:
    return [y.padded_shape[1:] for y in ends[1]]
