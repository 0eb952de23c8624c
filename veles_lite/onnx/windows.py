"""The geometry of ONNX's convolutions and pools, from their attributes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from veles_lite.onnx.refusals import LONGEST_TABLE, RefusalError, require_room

AUTO_PADS = ["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]
_WIDEST = 2**16


@dataclass(frozen=True)
class WindowAxis:
    """A window along one axis."""

    kernel: int
    stride: int
    dilation: int
    pads: tuple[int, int]
    extra: int = 0
    """The output padding of a transposed convolution."""

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    def grown(self, size: int) -> int:
        """The size that a transposed convolution makes of this one."""
        return (size - 1) * self.stride + self.span - sum(self.pads) + self.extra


UNCHANGED = WindowAxis(1, 1, 1, (0, 0))


def conv_axes(attributes: Mapping[str, Any], size: Sequence[int], kernel: Sequence[int]) -> list[WindowAxis]:
    sides = _as_written(attributes, kernel)
    if "SAME" not in attributes.get("auto_pad", ""):
        return sides
    return [
        replace(side, pads=_halves((int(cells) - 1) // side.stride * side.stride + side.span - cells, attributes))
        for side, cells in zip(sides, size, strict=True)
    ]


def conv_transpose_axes(attributes: Mapping[str, Any], size: Sequence[int], kernel: Sequence[int]) -> list[WindowAxis]:
    """Each axis's window, with auto_pad and output_shape resolved."""
    sides = _as_written(attributes, kernel)
    if "output_shape" not in attributes and "SAME" not in attributes.get("auto_pad", ""):
        return sides
    wanted = attributes.get("output_shape", [int(cells) * s.stride for cells, s in zip(size, sides, strict=True)])
    totals = [
        side.grown(int(cells)) + sum(side.pads) - target
        for side, cells, target in zip(sides, size, wanted[-len(size) :], strict=True)
    ]
    return [
        replace(side, pads=_halves(total, attributes), extra=side.extra - min(0, total))
        for side, total in zip(sides, totals, strict=True)
    ]


def refuse_dilated_overhang(size: Sequence[int], sides: Sequence[WindowAxis]) -> None:
    """For an average that counts its padding, in ceil mode. ONNX's own case counts taps that its runtimes don't."""
    pairs = zip(size, sides, strict=True)
    if any(side.dilation > 1 and (cells + sum(side.pads) - side.span) % side.stride for cells, side in pairs):
        raise RefusalError("with count_include_pad, and a dilated window that ceil_mode lets hang over the edge")


def _as_written(attributes: Mapping[str, Any], kernel: Sequence[int]) -> list[WindowAxis]:
    rank = len(kernel)
    strides, dilations = (attributes.get(name) or [1] * rank for name in ("strides", "dilations"))
    pads, extras = attributes.get("pads") or [0] * 2 * rank, attributes.get("output_padding") or [0] * rank
    if np.max([*kernel, *strides, *dilations, *pads, *extras, *attributes.get("output_shape", ())]) > _WIDEST:
        raise RefusalError(f"with a kernel, a stride or padding of over {_WIDEST:,}")
    require_room([max(kernel), 1 + max(pads) // max(1, min(strides))], LONGEST_TABLE)
    pairs = zip(pads[:rank], pads[rank:], strict=True)
    return [WindowAxis(*row) for row in zip(map(int, kernel), strides, dilations, pairs, extras, strict=True)]


def _halves(total: int, attributes: Mapping[str, Any]) -> tuple[int, int]:
    total = max(0, total)
    before = total // 2 if attributes.get("auto_pad") == "SAME_UPPER" else total - total // 2
    return before, total - before
