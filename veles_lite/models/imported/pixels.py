"""The images that an ONNX file wants. Nothing in the format says their range, so the user may have to."""

import logging
import math
from collections.abc import Sequence

import numpy as np

from veles_lite import settings
from veles_lite.array import Shape, Values
from veles_lite.data.preprocessing import ImageFormat, Scaling
from veles_lite.errors import BadFormatError, spelt
from veles_lite.models.inputs import pixels_between
from veles_lite.onnx.file import File, Node

_LOG = logging.getLogger("veles_lite.data")
_MOVING = ("Identity", "Cast", "Transpose", "Reshape", "Pad", "Resize", "Slice", "Gather")
# For pixels from 0 to 1, no file would subtract or divide by so much.
_BYTE_SIZED = 50, 256


class PixelRange:
    def __init__(self, given: Sequence[float] | None, file: File, source: str) -> None:
        self._source, self.stated = source, given is not None
        ends = (0, 1) if given is None else given
        if not isinstance(ends, Sequence) or len(ends) != 2 or ends[0] == ends[1]:
            raise BadFormatError(f"input_range takes a value for black and another for white, not {given!r}.")
        self._black, self._white = (settings.number("input_range", end, least=-math.inf) for end in ends)
        self._hint = None if self.stated else _sign_of_bytes(file)

    def apply(self, pixels: Values) -> Values:
        """Scales uint8 pixels to the file's input range."""
        self.warn()
        return pixels_between(pixels, self._black, self._white)

    @property
    def ends(self) -> tuple[float, float] | None:
        """Black and white, unless there is a warning to give."""
        return None if self._hint else (self._black, self._white)

    def scaling(self, count: int) -> Scaling:
        """The same for a loader, whose pixels are from 0 to 1."""
        width = self._white - self._black
        return Scaling([-self._black / width] * count, [1 / width] * count)

    def warn(self) -> None:
        hint, self._hint = self._hint, None
        if hint:
            fix = spelt("input_range=(0, 255)", "--input-range 0,255")
            _LOG.warning(
                "%s begins by %s, as if it wanted pixels from 0 to 255, but images go in from 0 to 1. If so, pass %s.",
                *(self._source, hint, fix),
            )


def image_format(sample: Shape) -> ImageFormat | None:
    match sample if all(sample) else ():
        case (1 | 3 as channels, rows, columns):
            return ImageFormat(rows, columns, channels, channels_first=True)
        case (rows, columns, 1 | 3 as channels):
            return ImageFormat(rows, columns, channels)
    return None


def _sign_of_bytes(file: File) -> str | None:
    raw = {*file.inputs}
    for node in (node for node in file.graph.nodes if raw.intersection(node.inputs)):
        if node.kind in _MOVING:
            raw.update(node.outputs)
        elif (values := _operand(file, node)) is not None and node.kind in ("Mul", "Div", "Sub", "Add"):
            with np.errstate(all="ignore"):
                sizes = np.abs(1 / values if node.kind == "Mul" else values)
            if _BYTE_SIZED[0] <= sizes.min() <= sizes.max() <= _BYTE_SIZED[1]:
                return f"{'dividing' if node.kind in ('Mul', 'Div') else 'shifting'} by {sizes.mean():.4g}"
    return None


def _operand(file: File, node: Node) -> Values | None:
    for name in node.inputs:
        maker = file.graph.producers.get(name)
        values = maker.attributes.get("value") if maker and maker.kind == "Constant" else file.graph.constants.get(name)
        if isinstance(values, np.ndarray) and values.dtype.kind == "f" and values.size:
            return values
    return None
