"""Packed layouts of weights, and sums of partial gradients. See ocl/products/packing.cl."""

from __future__ import annotations

import math
from dataclasses import dataclass

from veles_lite.array import Array
from veles_lite.compiler.layouts import Dim, Layout
from veles_lite.compiler.products.geometry import Correlation
from veles_lite.devices.device import Target
from veles_lite.kernels.launch import Grid, Launch, PackLaunch, ceil_div, column_teams, spread

Extent = tuple[int, int]
"""An axis of the plain weights: its length and its step."""


@dataclass(frozen=True)
class Packing:
    """The layout (groups, blocks, *axes, lanes), where the axis `cut` is cut into blocks of `lanes`."""

    cut: Extent
    lanes: int
    axes: tuple[Extent, Extent, Extent] = ((1, 0), (1, 0), (1, 0))
    groups: Extent = (1, 0)
    start: int = 0
    taps: int | None = None
    """Which of the axes are a convolution's rows. Its columns come next."""
    bunch: Extent | None = None
    """If the cut axis goes on in bunches: their length, and the step from one to the next."""

    @classmethod
    def of(cls, geometry: Correlation, order: str, lanes: int) -> Packing:
        """`order` names the axes, the cut one last: y and x for the taps, c for channels and f for filters."""
        extents = {
            "y": (geometry.y.kernel, geometry.y_step),
            "x": (geometry.x.kernel, geometry.x_step),
            "c": (geometry.channels, geometry.channel_step),
            "f": (geometry.filters, geometry.filter_step),
        }
        outer, middle, inner, cut = (extents[letter] for letter in order)
        groups = geometry.groups, geometry.group_step
        return cls(cut, lanes, (outer, middle, inner), groups, geometry.first_weight, order.index("y"))

    @property
    def blocks(self) -> int:
        return ceil_div(self.cut[0], self.lanes)

    @property
    def size(self) -> int:
        return self.groups[0] * self.blocks * math.prod(length for length, _ in self.axes) * self.lanes

    def pack(self, target: Target, weights: Array, packed: Array, *, pairs: bool = False) -> Launch:
        """With `pairs`, the inner axis counts words of bfloat16, and the weights are still floats."""
        grid = spread(target, self.size // target.width)
        lengths = self.constants(target) | ({"PAIR_STEP": self.axes[-1][1] // 2} if pairs else {})
        sizes = {}
        if weights.is_constant:  # they are packed once, so a kernel for each shape would cost more than it gains
            fixed = {"LANES", "IN_SQUARES", "ALONG_TAPS", "RUN_PITCH", "RUN_STEP"}
            fixed |= {"BUNCH", "BUNCH_STEP"} | ({"LANE_STEP"} if self.cut[1] == 1 else set())
            sizes = {name: length for name, length in lengths.items() if name not in fixed}
        constants = {name: n for name, n in lengths.items() if name not in sizes}
        return PackLaunch(
            "products/pack.cl", grid=grid, reads=[weights], writes=[packed], constants=constants, sizes=sizes
        )

    def sum_parts(self, target: Target, parts: Array, gradient: Array) -> Launch:
        """Add up `parts`, which is (parts, size), into the plain layout."""
        count, vectors = parts.shape[0], self.size // target.width
        (across, team), constants = column_teams(target, vectors, count), self.constants(target)
        return Launch(
            "products/sum_parts.cl",
            grid=spread(target, vectors) if constants["IN_SQUARES"] else Grid(ceil_div(vectors, across), across * team),
            reads=[parts],
            writes=[gradient],
            constants={"TEAM": team, **constants},
            sizes={"PARTS": count},
        )

    def constants(self, target: Target) -> dict[str, int]:
        constants = {"START": self.start, "BLOCKS": self.blocks, "LANES": self.lanes}
        extents = self.groups, self.cut, *self.axes
        constants["END"] = self.start + 1 + sum((length - 1) * max(0, step) for length, step in extents)
        constants["GROUPS"], constants["GROUP_STEP"] = self.groups
        constants["LENGTH"], constants["LANE_STEP"] = self.cut
        for name, axis in zip(("OUTER", "MIDDLE", "INNER"), self.axes, strict=True):
            constants[name], constants[f"{name}_STEP"] = axis
        if self.bunch:
            constants["BUNCH"], constants["BUNCH_STEP"] = self.bunch
        may_turn = target.width > 1 and self.cut[1] != 1 and not self.bunch
        taps = self._run_of_taps() if may_turn else None
        inner, inner_step = self.axes[-1]
        constants["RUN"], constants["RUN_PITCH"], constants["RUN_STEP"] = taps or (inner, 1, 1)
        is_square = may_turn and inner_step == 1 and 2 * inner >= target.width
        return constants | {"IN_SQUARES": is_square or bool(taps), "ALONG_TAPS": bool(taps)}

    def slice_constants(self, length: int) -> dict[str, int]:
        """Where so much of a block's inner axis lies in the plain weights. See ocl/cpu/winograd_plain.cl."""
        outer, middle, (_, inner_step) = self.axes
        extents = outer, middle, (length, inner_step), (self.lanes, self.cut[1])
        dims = sorted((Dim(size, abs(step)) for size, step in extents), key=lambda dim: -dim.stride)
        padded = [Dim(1, 0), Dim(1, 0), *Layout((*dims,)).merged().dims]
        *runs, last = padded
        start = self.start + sum((size - 1) * min(0, step) for size, step in extents)
        constants = {"SLICE_START": start, "RUN_FLOATS": last.size * last.stride}
        constants["OUTER_RUNS"], constants["OUTER_RUN_STEP"] = runs[-2]
        constants["INNER_RUNS"], constants["INNER_RUN_STEP"] = runs[-1]
        return constants

    def _run_of_taps(self) -> tuple[int, int, int] | None:
        """If the taps lie side by side in the plain weights: their number, their packed pitch and their step."""
        if self.taps is None:
            return None
        (rows, row_step), (columns, step), *inner = self.axes[self.taps :]
        step = step if columns > 1 else row_step
        if rows * columns == 1 or abs(step) != 1 or (rows > 1 and row_step != columns * step):
            return None
        return rows * columns, inner[0][0] if inner else 1, step
