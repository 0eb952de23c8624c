"""Padding, cropping and upsampling: layers whose pixels are weighted sums of input pixels, axis by axis."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from veles_lite import settings
from veles_lite.array import Array, Shape, Values
from veles_lite.devices.device import Target
from veles_lite.errors import BadFormatError, blame
from veles_lite.kernels.launch import Launch, ceil_div, spread
from veles_lite.settings import Pair, Sides, Size
from veles_lite.units.batches.tensor import input_text
from veles_lite.units.layers.layer import Layer
from veles_lite.units.window import along_time, as_images, resized, sides_of, spatial_size


@dataclass(frozen=True)
class Taps:
    """Along one axis, which of `sources` cells make each new cell. Both tables are (new cells, taps); -1 is none."""

    sources: int
    cells: Values
    weights: Values

    @classmethod
    def picking(cls, sources: int, cells: Values) -> Taps:
        return cls(sources, cells[:, None], np.ones((len(cells), 1)))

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


class Resampling(Layer):
    """A subclass supplies `taps`."""

    value = 0.0

    def taps(self, axis: int, cells: int) -> Taps:
        """For axis 0, the rows, or 1, the columns or time."""
        raise NotImplementedError

    def output_shape(self, shape: Shape) -> Shape:
        self._taps = [self.taps(axis, cells) for axis, cells in enumerate(spatial_size(self.input))]
        self._reversed = [taps.reversed() for taps in self._taps]
        return resized(shape, (len(self._taps[0].cells), len(self._taps[1].cells)), shape[-1])

    def numpy_forward(self, x: Values) -> Values:
        rows, columns = self._taps
        covered = np.multiply.outer(rows.cells[:, 0] >= 0, columns.cells[:, 0] >= 0)[..., None]
        return np.where(covered, columns.apply(rows.apply(as_images(x), 1), 2), self.value).reshape(self.output.shape)

    def numpy_backward(self, dy: Values) -> Values:
        rows, columns = self._reversed
        return columns.apply(rows.apply(as_images(dy), 1), 2).reshape(self.input.shape)

    def forward_launches(self, target: Target) -> Iterator[Launch]:
        yield _launch(target, self._taps, self.input, self.output, self.value)

    def backward_launches(self, target: Target) -> Iterator[Launch]:
        if self.input_gradient is not None:
            yield _launch(target, self._reversed, self.output.gradient, self.input_gradient, 0.0)


class Pad(Resampling):
    """A border of `value`, or with `mode="edge"` of the outermost cells, or with "reflect" of their mirror image."""

    MAPPING = ("pad",)

    def __init__(
        self,
        padding: int | Pair | Sides,
        mode: Literal["constant", "edge", "reflect"] = "constant",
        value: float = 0.0,
        *,
        name: str | None = None,
        force_numpy: bool = False,
    ) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        with blame(self):
            self.padding = settings.margins("padding", padding)
            self.mode = settings.choice("mode", mode, ("constant", "edge", "reflect"))
            self.value = settings.number("value", value, least=-np.inf)

    def taps(self, axis: int, cells: int) -> Taps:
        sides, own = sides_of(self.input, "padding", self.padding)[axis], np.arange(cells)
        if self.mode == "constant":
            return Taps.picking(cells, np.pad(own, sides, constant_values=-1))
        return Taps.picking(cells, np.pad(own, sides, "edge" if self.mode == "edge" else "reflect"))

    def output_lengths(self, lengths: Values) -> Values:
        if self.mode != "constant" or self.value:
            raise BadFormatError("it can pad sequences of unequal length only with zeros.")
        return np.where(lengths > 0, lengths + self.output.shape[1] - self.input.shape[1], 0)


class Crop(Resampling):
    """Cuts a `margin` off each side."""

    MAPPING = ("crop",)

    def __init__(self, margin: int | Pair | Sides, *, name: str | None = None, force_numpy: bool = False) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        with blame(self):
            self.margin = settings.margins("margin", margin)

    def taps(self, axis: int, cells: int) -> Taps:
        before, after = sides_of(self.input, "margin", self.margin)[axis]
        if before + after >= cells:
            raise BadFormatError(
                f"cutting off {before} and {after} leaves nothing of its "
                f"{input_text(self.input, self.input.shape[1:-1])}."
            )
        return Taps.picking(cells, np.arange(before, cells - after))

    def output_lengths(self, lengths: Values) -> Values:
        shorter: Values = np.maximum(0, lengths + self.output.shape[1] - self.input.shape[1])
        return shorter


class Upsample(Resampling):
    """Enlarges by a whole `factor`. "bilinear" takes cells as areas, unless `align_corners` pins the outer centres."""

    MAPPING = ("upsample",)

    def __init__(
        self,
        factor: Size = 2,
        mode: Literal["nearest", "bilinear"] = "nearest",
        *,
        align_corners: bool = False,
        name: str | None = None,
        force_numpy: bool = False,
    ) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        with blame(self):
            self.factor = settings.pair("factor", factor)
            self.mode = settings.choice("mode", mode, ("nearest", "bilinear"))
        self.align_corners = bool(align_corners)

    def taps(self, axis: int, cells: int) -> Taps:
        factor = (self.factor if len(self.input.shape) == 4 else (1, along_time("factor", self.factor)))[axis]
        new = np.arange(cells * factor)
        if self.mode == "nearest":
            return Taps.picking(cells, new // factor)
        place = np.linspace(0, cells - 1, len(new)) if self.align_corners else (new + 0.5) / factor - 0.5
        share, first = np.modf(np.clip(place, 0, cells - 1))
        sources = np.stack([first, np.where(share > 0, first + 1, -1)], axis=1).astype(int)
        return Taps(cells, sources, np.stack([1 - share, share], axis=1))

    def output_lengths(self, lengths: Values) -> Values:
        if self.mode != "nearest":
            raise BadFormatError('on sequences of unequal length, it needs mode="nearest".')
        return lengths * self.factor[1]


class Remap(Resampling):
    """Any other way, as imported graphs have them. `rows` and `columns` each hold the two tables of `Taps`."""

    MAPPING = ("remap",)

    def __init__(
        self,
        rows: Sequence[ArrayLike],
        columns: Sequence[ArrayLike],
        value: float = 0.0,
        *,
        name: str | None = None,
        force_numpy: bool = False,
    ) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        self._tables = [(np.array(cells, int), np.array(weights, float)) for cells, weights in (rows, columns)]
        with blame(self):
            self.value = settings.number("value", value, least=-np.inf)

    def taps(self, axis: int, cells: int) -> Taps:
        sources, weights = self._tables[axis]
        if sources.ndim != 2 or sources.shape != weights.shape or sources.max() >= cells:
            raise BadFormatError(f"its tables don't fit its {input_text(self.input)}.")
        return Taps(cells, sources, weights)

    def output_lengths(self, lengths: Values) -> Values:
        raise BadFormatError("it can't take sequences of unequal length.")


def _launch(target: Target, axes: list[Taps], source: Array, result: Array, filler: float) -> Launch:
    (rows, columns), channels = axes, source.shape[-1]
    tables = [table for taps in axes for table in (taps.cells.astype(np.int32), taps.weights.astype(np.float32))]
    return Launch(
        "shape/resample.cl",
        grid=spread(target, result.size // channels * ceil_div(channels, target.width)),
        reads=[source, *map(Array, tables)],
        writes=[result],
        constants={
            "BATCH": source.shape[0],
            "CHANNELS": channels,
            "FILLER": filler,
            **dict(zip(("ROWS", "TAPS_Y", "COLUMNS", "TAPS_X"), rows.cells.shape + columns.cells.shape, strict=True)),
            "SOURCE_ROWS": rows.sources,
            "SOURCE_COLUMNS": columns.sources,
        },
    )
