"""The shape rules of ONNX's operators."""

import math
from collections.abc import Sequence

import numpy as np

from veles_lite.array import Shape, Values
from veles_lite.kernels.launch import ceil_div
from veles_lite.ops.sizes import axes_of


def flattened(shape: Shape, axis: int) -> Shape:
    return math.prod(shape[:axis]), math.prod(shape[axis:])


def squeezed(shape: Shape, axes: Sequence[int] | None, *, unsqueeze: bool) -> Shape:
    stand_in, listed = np.broadcast_to(0, shape), () if axes is None else tuple(axes)
    return np.expand_dims(stand_in, listed).shape if unsqueeze else stand_in.squeeze(listed or None).shape


def slices(
    shape: Shape, starts: Sequence[int], ends: Sequence[int], axes: Sequence[int] | None, steps: Sequence[int] | None
) -> dict[int, slice]:
    chosen = axes_of([*map(int, range(len(starts)) if axes is None else axes)], len(shape))
    # Going backwards from before the first entry, ONNX takes that entry, and Python none.
    firsts = [max(start, -int(shape[axis])) for start, axis in zip(starts, chosen, strict=True)]
    return dict(zip(chosen, map(slice, firsts, ends, [1] * len(starts) if steps is None else steps), strict=True))


def split_sizes(size: int, count: int) -> list[int]:
    """Of a Split that states none: equal, but for a smaller last one."""
    piece = ceil_div(size, count)
    return [max(0, min(piece, size - piece * place)) for place in range(count)]


def split_slices(size: int, sizes: Sequence[int]) -> list[slice]:
    if sum(sizes) != size or min(sizes) < 0:
        raise ValueError(f"pieces of {sizes} don't make up an axis of size {size:,}")
    return [slice(end - own, end) for own, end in zip(sizes, np.cumsum(sizes).tolist(), strict=True)]


def pad_widths(rank: int, pads: Sequence[int], axes: Sequence[int] | None) -> dict[int, tuple[int, int]]:
    """Before and after each axis. Negative ones crop."""
    chosen, widths = axes_of([*map(int, range(rank) if axes is None else axes)], rank), [*map(int, pads)]
    return dict(zip(chosen, zip(widths[: len(chosen)], widths[len(chosen) :], strict=True), strict=True))


def from_zero(indices: Values, size: int) -> Values:
    """Constant indices into an axis, of which negative ones count from its end."""
    if indices.size and not -size <= int(indices.min()) <= int(indices.max()) < size:
        raise IndexError(out_of_range(size))
    return np.where(indices < 0, indices + np.int64(size), indices)


def out_of_range(size: int) -> str:
    return f"an index is out of the range of an axis of size {size:,}"
