"""Ordinary JPEGs, which simplejpeg reads faster than Pillow does. Any other file is left to `decoding.opened`."""

from __future__ import annotations

import math
import os
from typing import TYPE_CHECKING

import numpy as np

from veles_lite.data.files.decoding import MOST_BYTES, MOST_PIXELS, SIDEWAYS, File, Header, PillowImage, opened, turned
from veles_lite.data.preprocessing import ImageFormat

if TYPE_CHECKING:
    from PIL import Image

_FIRST_MARKER, _TAGS_MARKER = b"\xff\xd8\xff", b"\xff\xe1"
_START_BYTES = 2048
"""The tables of a file without metadata fit into so many."""
_SMALL_BYTES = 2**16
_CHANNELS = {"Gray": 1, "YCbCr": 3}
_SCALES = (8, 4, 2)
"""The other eighths have no vector code in libjpeg-turbo."""


def untagged_header(path: File) -> Header | None:
    """The header of a JPEG that has no tags which could turn it."""
    try:
        with path.open("rb", buffering=0) as file:
            return _untagged_header(file.read(_START_BYTES))
    except OSError:
        return None


def shrunk(path: File, wanted: ImageFormat) -> Image.Image | None:
    """A JPEG, upright, and decoded as small as the format allows. If that stretches images, it has its size."""
    import simplejpeg
    from PIL import Image

    try:
        untagged = _untagged_header((content := _content(path))[:_START_BYTES])
        if (header := untagged or _stored_header(content)) is None:
            return None
        side = max(wanted.rows, wanted.columns)
        scale = next((scale for scale in _SCALES if min(header.rows, header.columns) >= scale * side), 1)
        values = simplejpeg.decode_jpeg(
            content, "GRAY" if header.channels == 1 else "RGB",
            min_height=math.ceil(header.rows / scale), min_width=math.ceil(header.columns / scale),
        )  # fmt: skip
    except (OSError, ValueError, MemoryError):  # Pillow bears with some damage, and names the rest
        return None
    picture = Image.fromarray(values[..., 0] if header.channels == 1 else values)
    orientation = 1 if untagged else _orientation(path)
    if wanted.resize == "stretch":
        size = (wanted.rows, wanted.columns) if orientation in SIDEWAYS else (wanted.columns, wanted.rows)
        box = 0, 0, header.columns / scale, header.rows / scale  # the last pixels lie partly outside the image
        picture = picture.resize(size, Image.Resampling[wanted.interpolation.upper()], box, reducing_gap=1)
    return turned(picture, orientation)


def _orientation(path: File) -> int:
    with opened(path) as image:
        assert isinstance(image, PillowImage)
        return image.orientation()


def _content(path: File) -> bytes:
    """Empty for other files. Each call of the system hands the GIL to another thread, so small files take few."""
    with path.open("rb", buffering=0) as file:
        if not (start := file.read(_SMALL_BYTES)).startswith(_FIRST_MARKER):
            return b""
        if len(start) < _SMALL_BYTES:
            return start
        if file.seek(0, os.SEEK_END) > MOST_BYTES:
            return b""
        file.seek(0)
        return file.read()


def _untagged_header(start: bytes) -> Header | None:
    return _stored_header(start) if _TAGS_MARKER not in start else None


def _stored_header(content: bytes) -> Header | None:
    """None if the content ends before the first pixel, or is of a kind or a size that Pillow must judge."""
    if not content.startswith(_FIRST_MARKER):
        return None
    import simplejpeg

    try:
        rows, columns, colours, _ = simplejpeg.decode_jpeg_header(content)
    except (ValueError, KeyError):  # the second for a rare subsampling
        return None
    if colours not in _CHANNELS or not 0 < rows * columns <= MOST_PIXELS:
        return None
    return Header(rows, columns, _CHANNELS[colours], np.dtype(np.uint8))
