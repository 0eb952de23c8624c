"""From an image file to a network's samples: in their size, their channels and their number type."""

from __future__ import annotations

import logging
import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from veles_lite.array import Values
from veles_lite.data.files import jpegs
from veles_lite.data.files.decoding import File, Header, InMemory, PillowImage, TiffImage, opened
from veles_lite.data.preprocessing import ImageFormat
from veles_lite.errors import BadFormatError

if TYPE_CHECKING:
    from PIL import Image

_LONGEST_RATIO, _FEWEST_LEVELS, _DEEP_WHITE = 64, 16, 2**16 - 1
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_PLACES = np.array([1 << 16, 1 << 8, 1], np.int32)
_LOG = logging.getLogger("veles_lite.data")


def is_picture(item: object) -> bool:
    """Whether it is one of Pillow's images. There can be none before Pillow is imported."""
    return isinstance(item, getattr(sys.modules.get("PIL.Image"), "Image", ()))


def sample_count(header: Header, path: object, wanted: ImageFormat) -> int:
    """Each plane of a stack is a sample, unless the format takes them as its channels."""
    if wanted.planes > 1 and header.planes != wanted.planes:
        raise BadFormatError(f"{path} has {header.planes} planes, and the model takes stacks of {wanted.planes}.")
    return header.planes // wanted.planes


def read_samples(path: File, wanted: ImageFormat) -> Values:
    """All that the file holds, as a batch."""
    if wanted.quick_resize and wanted.planes == 1 and (picture := jpegs.shrunk(path, wanted)):
        return _from_bytes(picture, len(picture.mode), path, wanted)[None]
    with opened(path, tinted=True) as image:
        if isinstance(image, PillowImage):
            return _from_pillow(image, path, wanted)[None]
        count, planes = sample_count(image.header(), path, wanted), image.planes()
        has_alpha, each = image.tiff.has_alpha, replace(wanted, channels=wanted.channels // wanted.planes, planes=1)
        fitted = [in_its_format(plane, path, each, has_alpha=has_alpha) for plane in planes]
    if count < len(planes):
        return np.concatenate(fitted, axis=2)[None]
    return np.stack(fitted) if count > 1 else fitted[0][None]


def read_image(path: File, wanted: ImageFormat) -> Values:
    """A file that must be one sample."""
    if len(samples := read_samples(path, wanted)) > 1:
        raise BadFormatError(f"{path} is a stack of {len(samples)} planes, where one image belongs.")
    sample: Values = samples[0]
    return sample


def read_picture(picture: Image.Image | bytes | str | Path, name: str, wanted: ImageFormat) -> Values:
    """One that is in memory gives what its file would."""
    from PIL import Image

    if isinstance(picture, str | os.PathLike):
        return read_image(Path(picture).expanduser(), wanted)
    if not isinstance(picture, Image.Image):
        return read_image(InMemory(name, picture), wanted)
    # One that is still to be decoded can take its file's shortcut, and isn't changed by that.
    if getattr(picture, "tile", None) and (file := getattr(picture, "fp", None)) and not picture.tell():
        file.seek(0)
        return read_image(InMemory(name, file.read()), wanted)
    return _from_pillow(PillowImage(picture.copy()), name, wanted)


def read_masks(path: Path, wanted: ImageFormat) -> Values:
    """For each plane, each pixel's colour as 0xRRGGBB. A grey value that no colour has is negative."""
    from PIL import Image

    with opened(path, tinted=True) as image:
        if image.is_jpeg:
            raise BadFormatError(f"{path} is a JPEG, which blurs a mask's labels. Save masks as PNG.")
        if isinstance(image, TiffImage):
            values, channels = image.planes(), image.header().channels
        elif (mask := image.upright()).mode[0] in "IFL" and mask.mode != "LAB":
            values, channels = np.atleast_3d(np.asarray(mask))[None], 1
        else:
            values, channels = np.asarray(mask.convert("RGBA"))[None], 3
    if channels == 1:
        grey = values[..., 0].astype(np.int32)
        if grey.min() < 0 or (values.dtype.kind == "f" and (grey != values[..., 0]).any()):
            raise BadFormatError(f"{path} has values that are no labels. A mask holds whole numbers from 0 up.")
        colours = np.where(grey < 256, grey * 0x010101, -grey)
    elif channels == 3:
        colours = (values[..., :3] >> 8 * (values.itemsize - 1)).astype(np.int32) @ _PLACES
    else:
        raise BadFormatError(f"{path} has {channels} channels. A mask is grey, or has a colour for each class.")
    return np.stack([_resized(Image.fromarray(plane), wanted, "nearest") for plane in colours])


def in_its_format(values: Values, path: object, wanted: ImageFormat, *, has_alpha: bool = False) -> Values:
    """From (rows, columns, channels) in a file's own type. What is transparent becomes white."""
    from PIL import Image

    channels = values.shape[2] - has_alpha
    if channels != wanted.channels and not {channels, wanted.channels} <= {1, 3}:
        raise BadFormatError(f"{path} has {channels} channels, and the model takes {wanted.channels}.")
    becomes_grey = channels == 3 and (wanted.channels == 1 or (wanted.high_bit_depth and not wanted.deep_colours))
    if not wanted.high_bit_depth:
        values = _as_bytes(values, path)
    if values.dtype == np.uint8 and (has_alpha or becomes_grey):
        mode = "L" if becomes_grey or channels == 1 else "RGB"
        values = np.atleast_3d(np.asarray(_on_white(Image.fromarray(values)).convert(mode)))
    if wanted.high_bit_depth:
        values = _as_floats(values, path)
        if values.shape[2] > channels:
            values = 1 - (1 - values[..., :-1]) * values[..., -1:]
        if becomes_grey and values.shape[2] == 3:
            values = (values @ _LUMA)[..., None]
    if wanted.resize != "none":
        values = np.dstack([_resized(Image.fromarray(channel), wanted) for channel in np.moveaxis(values, 2, 0)])
    if values.shape[2] < wanted.channels:
        values = np.repeat(values, wanted.channels, axis=2)
    return values.transpose(2, 0, 1) if wanted.channels_first else values


def require_shades(values: Values, white: float, path: object) -> None:
    if not 0 <= values.min() <= values.max() <= white:
        raise BadFormatError(f"{path} has values from {values.min():g} to {values.max():g}, not from 0 to {white}.")


def _from_pillow(image: PillowImage, path: object, wanted: ImageFormat) -> Values:
    sample_count(header := image.header(), path, wanted)
    if image.has_deep_colours or header.dtype != np.uint8:
        values = np.atleast_3d(image.frame())
        return in_its_format(values, path, wanted, has_alpha=values.shape[2] > header.channels)
    if not wanted.exact_resize and wanted.resize != "none":
        image.image.draft(None, (2 * max(wanted.rows, wanted.columns),) * 2)  # a JPEG can shrink while it is decoded
    return _from_bytes(_on_white(image.upright()), header.channels, path, wanted)


def _from_bytes(picture: Image.Image, channels: int, path: object, wanted: ImageFormat) -> Values:
    """From a picture of 8 bits that is upright and opaque."""
    mode = "L" if 1 in (wanted.channels, channels) else "RGB"
    picture = picture if picture.mode == mode else picture.convert(mode)
    if wanted.high_bit_depth or len(mode) != wanted.channels:
        return in_its_format(np.atleast_3d(np.asarray(picture)), path, wanted)
    pixels = np.atleast_3d(_resized(picture, wanted))
    return pixels.transpose(2, 0, 1) if wanted.channels_first else pixels


def _on_white(image: Image.Image) -> Image.Image:
    from PIL import Image

    if not image.has_transparency_data:
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))


def _as_floats(values: Values, path: object) -> Values:
    """With white as 1."""
    if values.dtype.kind != "f":
        return np.divide(values, 255 if values.itemsize == 1 else _DEEP_WHITE, dtype=np.float32)
    with np.errstate(over="ignore"):
        floats = values.astype(np.float32, copy=False)
    if not np.isfinite([floats.min(), floats.max()]).all():
        raise BadFormatError(f"{path} has values that are NaN or infinite.")
    return floats


def _as_bytes(values: Values, path: object) -> Values:
    """For a model that was trained on 8 bits."""
    if values.dtype == np.uint8:
        return values
    white = 1 if values.dtype.kind == "f" else _DEEP_WHITE
    if (
        values.dtype.kind != "f" and values.dtype != np.uint16 and values.max() < 256
    ):  # its type says nothing of its range
        white = 255
    require_shades(values, white, path)
    if (brightest := float(values[..., :3].max()) * 255 // white) < _FEWEST_LEVELS:
        _LOG.warning("%s is so dim that 8 bits keep only %d levels of it. Scale its values up.", path, brightest + 1)
    is_colour = values.dtype == np.uint16 and values.shape[2] > 1
    return (values >> 8 if is_colour else np.rint(values * (255 / white))).astype(np.uint8)


def _resized(image: Image.Image, wanted: ImageFormat, interpolation: str = "") -> Values:
    from PIL import Image, ImageOps

    size, resampling = (wanted.columns, wanted.rows), Image.Resampling[(interpolation or wanted.interpolation).upper()]
    if wanted.resize == "crop" and wanted.exact_resize:
        if max(image.size) > _LONGEST_RATIO * min(image.size):  # all of it, resized, could fill the memory
            width, height = (min(side, _LONGEST_RATIO * min(image.size)) for side in image.size)
            image = ImageOps.fit(image, (width, height))
        to_a_side, to_a_corner = (int, round) if wanted.rounds_as_timm else (round, int)
        width, height = (side * to_a_side(wanted.rows / wanted.share) // min(image.size) for side in image.size)
        left, top = to_a_corner((width - wanted.columns) / 2), to_a_corner((height - wanted.rows) / 2)
        image = image.resize((width, height), resampling).crop((left, top, left + wanted.columns, top + wanted.rows))
    elif wanted.resize == "crop":
        image = ImageOps.fit(image, size, resampling, bleed=(1 - wanted.share) / 2)
    elif wanted.resize == "stretch" and image.size != size:
        image = image.resize(size, resampling, reducing_gap=1 if wanted.quick_resize else None)
    return np.asarray(image)
