"""`interpolate`, as the cells of each axis that make a new one, and `grid_sample`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from veles_lite import limits
from veles_lite.array import Values
from veles_lite.ops.graph import Value
from veles_lite.ops.resampling import Taps, cubic_far, cubic_near
from veles_lite.ops.warping import sample_grid
from veles_lite.torch.operators.table import Compute, computes, refuse
from veles_lite.torch.operators.windows import on_images, resampled

TapsOf = Callable[[int, int, Any, bool], Taps]
"""From the old size, the new one, how many old cells a new one spans, and `align_corners`."""


def _nearest(old: int, new: int, step: Any, _: bool) -> Taps:
    """PyTorch finds the cell in float32, but has short cuts for the same size and for twice that."""
    cells = (
        np.arange(new) * old // new if new in (old, 2 * old) else np.arange(new, dtype=np.float32) * np.float32(step)
    )
    return Taps.picking(old, np.minimum(cells.astype(int), old - 1))


def _nearest_exact(old: int, new: int, step: Any, _: bool) -> Taps:
    places = ((np.arange(new) + 0.5) * np.float32(step).item()).astype(np.float32)
    return Taps.picking(old, np.minimum(places.astype(int), old - 1))


def _places(new: int, step: Any, align_corners: bool) -> Values:
    cells = np.arange(new, dtype=step.dtype)
    places: Values = cells * step if align_corners else (cells + 0.5) * step - 0.5
    return places


def _linear(old: int, new: int, step: Any, align_corners: bool) -> Taps:
    if old == new:
        return Taps.identity(old)
    fraction, first = np.modf(np.clip(_places(new, step, align_corners), 0, old - 1))
    cells = np.stack([first, np.where(fraction > 0, first + 1, -1)], 1)
    return Taps(old, cells.astype(int), np.stack([1 - fraction, fraction], 1))


def _cubic(old: int, new: int, step: Any, align_corners: bool) -> Taps:
    first, fraction = np.divmod(_places(new, step, align_corners), 1)
    weights = cubic_far(fraction + 1), cubic_near(fraction), cubic_near(1 - fraction), cubic_far(2 - fraction)
    return Taps(old, np.clip(first.astype(int)[:, None] + np.arange(-1, 3), 0, old - 1), np.stack(weights, 1))


def _antialiased(reach: int, weight_at: Callable[[Values], Values]) -> TapsOf:
    """The filter widens by as much as the axis shrinks, and what hangs over an edge is left out."""

    def taps(old: int, new: int, step: Any, _: bool) -> Taps:
        if old == new:
            return Taps.identity(old)
        centres, width = (np.arange(new)[:, None] + 0.5) * step, max(step, 1)
        cells = np.maximum(centres - reach * width + 0.5, 0).astype(int) + np.arange(int(2 * reach * width) + 2)
        weights = np.where(cells < old, weight_at(abs(cells + 0.5 - centres) / width), 0)
        return Taps(old, np.where(cells < old, cells, -1), weights / weights.sum(1, keepdims=True))

    return taps


def _pillows_cubic(distance: Values) -> Values:
    """Keys's kernel with a = -0.5."""
    near, far = (1.5 * distance - 2.5) * distance**2 + 1, -0.5 * (distance - 1) * (distance - 2) ** 2
    return np.select([distance < 1, distance < 2], [near, far])


def _upsample(taps_of: TapsOf, rank: int, *, blends: bool) -> Compute:
    def compute(x: Value, sizes: Sequence[int] | None, *settings: Any) -> Any:
        align_corners, *factors = settings if blends else (False, *settings)
        factors = factors[0] if isinstance(factors[0], list) else [*factors, *[None] * rank][:rank]
        olds, taps = x.shape[-rank:], []
        news = sizes or [int(old * factor) for old, factor in zip(olds, factors, strict=True)]
        refuse(x.dtype.kind != "f", "of integers")
        for old, new, factor in zip(olds, news, factors, strict=True):
            limits.require_axis(new + (new / factor if factor else 0))
            step = (old - 1) / max(new - 1, 1) * (new > 1) if align_corners else 1 / factor if factor else old / new
            taps.append(taps_of(old, new, x.dtype.type(step), align_corners))
        return on_images(lambda images: resampled(images, taps), x, rank)

    return compute


for _rank, _linear_name in enumerate(["linear1d", "bilinear2d", "trilinear3d"], start=1):
    computes(f"upsample_nearest{_rank}d")(_upsample(_nearest, _rank, blends=False))
    computes(f"_upsample_nearest_exact{_rank}d")(_upsample(_nearest_exact, _rank, blends=False))
    computes(f"upsample_{_linear_name}")(_upsample(_linear, _rank, blends=True))
computes("upsample_bicubic2d")(_upsample(_cubic, 2, blends=True))
computes("_upsample_bilinear2d_aa")(_upsample(_antialiased(1, lambda d: np.maximum(1 - d, 0)), 2, blends=True))
computes("_upsample_bicubic2d_aa")(_upsample(_antialiased(2, _pillows_cubic), 2, blends=True))


@computes("grid_sampler grid_sampler_2d grid_sampler_3d")
def _grid_sample(x: Value, grid: Value, mode: int, outside: int, align_corners: bool) -> Any:
    settings = ("linear", "nearest", "cubic")[mode], ("zeros", "border", "reflection")[outside], align_corners
    return on_images(lambda images: sample_grid(images, grid, *settings), x, x.ndim - 2)
