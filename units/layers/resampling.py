"""Padding, cropping and upsampling, of images or along the time of sequences."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from veles_lite import ops, settings
from veles_lite.errors import BadFormatError, blame
from veles_lite.ops import Value
from veles_lite.ops.elementwise import as_float
from veles_lite.ops.graph import input_text
from veles_lite.ops.resampling import Taps, resample, upsample
from veles_lite.ops.slicing import sliced
from veles_lite.ops.window import sides_of, spatial_size
from veles_lite.settings import Pair, Sides, Size
from veles_lite.units.layers.layer import Layer


class Pad(Layer):
    """A border of `value`, or with `mode="edge"` of the outermost cells, or with "reflect" of their mirror image.

    `padding` is written as for `Conv`.

    Examples:
        >>> Pad((1, 2), mode="edge")(np.ones((2, 6, 6, 3))).shape
        (2, 8, 10, 3)
    """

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
            self.mode: Any = settings.choice("mode", mode, ("constant", "edge", "reflect"))
            self.value = settings.number("value", value, least=-np.inf)

    def forward(self, x: Value) -> Value:
        sides = sides_of(x, "padding", self.padding)[4 - x.ndim :]
        return ops.pad(x, [(0, 0), *sides, (0, 0)], self.mode, constant_values=self.value)


class Crop(Layer):
    """Cuts a `margin` off each side.

    Examples:
        >>> Crop(((1, 0), (2, 2)))(np.ones((2, 6, 6, 3))).shape
        (2, 5, 2, 3)
    """

    MAPPING = ("crop",)

    def __init__(self, margin: int | Pair | Sides, *, name: str | None = None, force_numpy: bool = False) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        with blame(self):
            self.margin = settings.margins("margin", margin)

    def forward(self, x: Value) -> Value:
        sides = dict(enumerate(sides_of(x, "margin", self.margin)[4 - x.ndim :], start=1))
        for axis, (before, after) in sides.items():
            if before + after >= x.padded_shape[axis]:
                raise BadFormatError(
                    f"cutting off {before} and {after} leaves nothing of its {input_text(x, x.shape[1:-1])}."
                )
        return sliced(x, {axis: slice(before, -after or None) for axis, (before, after) in sides.items()})


class Upsample(Layer):
    """Enlarges by a whole `factor`. "bilinear" takes cells as areas, unless `align_corners` pins the outer centres.

    `mode` is "nearest" or "bilinear".

    Examples:
        >>> Upsample(2)(np.ones((2, 6, 6, 3))).shape
        (2, 12, 12, 3)
    """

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

    def forward(self, x: Value) -> Value:
        return upsample(as_float(x), self.factor, self.mode, self.align_corners)


class Remap(Layer):
    """Resamples by tables, for imported graphs. `rows` and `columns` each hold the indices and weights of `Taps`."""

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

    def forward(self, x: Value) -> Value:
        both = [Taps(cells, *tables) for cells, tables in zip(spatial_size(x), self._tables, strict=True)]
        for taps in both:
            if taps.cells.ndim != 2 or taps.cells.shape != taps.weights.shape or taps.cells.max() >= taps.sources:
                raise BadFormatError(f"its tables don't fit its {input_text(x)}.")
        return resample(as_float(x), both[0], both[1], self.value)
