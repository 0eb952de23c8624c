"""Image files: finding them, and decoding them upright into one size and channel count."""

from __future__ import annotations

import io
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING

import numpy as np

from veles_lite.array import Values
from veles_lite.data.files.loaded import in_natural_order
from veles_lite.data.files.spool import with_progress
from veles_lite.data.preprocessing import ImageFormat
from veles_lite.errors import BadFormatError

if TYPE_CHECKING:
    from PIL import Image

MOST_PIXELS, LONGEST_SIDE, MOST_BYTES = 80_000_000, 65_535, 2**30
SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm", ".jp2")
# Passing over these in silence would lose a part of the data.
_UNREADABLE = (".heic", ".heif", ".jxl", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".dcm")
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM", "JPEG2000")
_GREY_MODES = ("1", "L", "LA", "I", "F", "I;16", "I;16B", "I;16L")
_LARGEST_KEPT, _DEFAULT_SIDE = 128 * 128, 64
_FILES_AHEAD, _LONGEST_RATIO, _FEWEST_LEVELS = 256, 64, 16
_LOG = logging.getLogger("veles_lite.data")


@dataclass(frozen=True)
class _Bytes:
    name: str
    content: bytes

    def open(self, mode: str) -> IO[bytes]:
        return io.BytesIO(self.content)

    def __str__(self) -> str:
        return self.name


def entries(folder: Path) -> list[Path]:
    """A folder's entries, without hidden and system files."""
    try:
        names = [name for name in os.listdir(folder) if name[0] != "." and name not in ("__MACOSX", "@eaDir")]
    except OSError as error:
        raise BadFormatError(f"{folder} can't be read: {error.strerror}.") from None
    paths = [folder / name for name in in_natural_order(names)]
    for link in filter(Path.is_symlink, paths):
        if link.is_dir() and folder.resolve().is_relative_to(link.resolve()):
            raise BadFormatError(f"{link} leads back to a folder that holds it, so its images would count many times.")
    return paths


def is_image(path: Path) -> bool:
    if path.suffix.lower() in _UNREADABLE:
        raise BadFormatError(f"{path} is in a format that can't be read. Convert it to JPEG or PNG, or move it away.")
    return path.suffix.lower() in SUFFIXES and not path.is_dir()


def images_in(folder: Path) -> list[Path]:
    """Those in its subfolders too."""
    return [
        found for path in entries(folder) for found in (images_in(path) if path.is_dir() else filter(is_image, [path]))
    ]


def survey(paths: Sequence[Path]) -> list[tuple[int, int, str]]:
    """Each image's upright rows and columns, and Pillow's mode. It reads only headers, and so refuses early."""
    from PIL import ExifTags

    found = []
    for path in paths:
        with warnings.catch_warnings(action="ignore"), _opened(path) as image:
            # A PNG's getexif would decode it, in case the tags come last.
            tags = image.getexif() if image.format != "PNG" or "exif" in image.info else {}
            turned = image.format != "TIFF" and tags.get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            rows, columns = image.size if turned else image.size[::-1]
            found.append((rows, columns, image.mode))
    return found


def fitting_format(
    paths: Sequence[Path], size: tuple[int, int] | None, channels: int | None, resize: str
) -> ImageFormat:
    """By default, small images that are all alike keep their size, grey ones one channel, and deep ones their bits."""
    found = survey(paths)
    sizes = {(rows, columns) for rows, columns, _ in found}
    if size is None:
        alike = len(sizes) == 1 and np.prod(next(iter(sizes))) <= _LARGEST_KEPT
        size = sizes.pop() if alike else (_DEFAULT_SIDE, _DEFAULT_SIDE)
    modes = {mode for *_, mode in found}
    grey, deep = modes <= {*_GREY_MODES}, all(mode[0] in "IF" for mode in modes)
    return ImageFormat(*size, channels or (1 if grey else 3), resize, high_bit_depth=deep)


def decoded(paths: Sequence[Path], read: Callable[[Path], Values]) -> Iterator[Values]:
    """Each file in turn, decoded on all cores."""

    def in_order() -> Iterator[Values]:
        with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as threads:
            for start in range(0, len(paths), _FILES_AHEAD):
                yield from threads.map(read, paths[start : start + _FILES_AHEAD])

    yield from with_progress(in_order(), "Decoding images", len(paths))


def pixels_in(content: bytes, name: str) -> int:
    """From an image's header alone."""
    with _opened(_Bytes(name, content)) as image:
        return image.width * image.height


def is_picture(item: object) -> bool:
    """Whether it is one of Pillow's images. There can be none before Pillow is imported."""
    return isinstance(item, getattr(sys.modules.get("PIL.Image"), "Image", ()))


def read_picture(picture: Image.Image | bytes | str | Path, name: str, wanted: ImageFormat) -> Values:
    """One that is in memory gives what its file would."""
    from PIL import Image, ImageOps

    if isinstance(picture, str | os.PathLike):
        return read_image(Path(picture).expanduser(), wanted)
    if not isinstance(picture, Image.Image):
        return read_image(_Bytes(name, picture), wanted)
    # One that is still to be decoded can take its file's shortcut, and isn't changed by that.
    if getattr(picture, "tile", None) and (file := getattr(picture, "fp", None)) and not picture.tell():
        file.seek(0)
        return read_image(_Bytes(name, file.read()), wanted)
    return reshaped(_as_seen(ImageOps.exif_transpose(picture), name, wanted), wanted)


def read_image(path: Path | _Bytes, wanted: ImageFormat) -> Values:
    from PIL import ImageOps

    with _opened(path) as image:
        if not wanted.exact_resize:
            image.draft(None, (2 * max(wanted.rows, wanted.columns),) * 2)  # a JPEG can shrink while it is decoded
        deep = image.mode[0] not in "IF" and ";16" in str(getattr(image, "tile", ""))
        ImageOps.exif_transpose(image, in_place=True)
        if deep and image.format in ("PNG", "TIFF"):  # Pillow keeps only the upper byte of colours
            _warn_if_dim(np.asarray(image)[..., :3].max(), path)
        return reshaped(_as_seen(image, path, wanted), wanted)


def reshaped(image: Image.Image, wanted: ImageFormat) -> Values:
    from PIL import Image

    resampling = Image.Resampling[wanted.interpolation.upper()]
    if wanted.high_bit_depth:
        grey = image if image.mode == "F" else Image.fromarray(np.asarray(image.convert("L"), np.float32) / 255)
        return np.repeat(np.asarray(_resized(grey, wanted, resampling))[..., None], wanted.channels, axis=2)
    image = _resized(image.convert("L" if wanted.channels == 1 else "RGB"), wanted, resampling)
    pixels = np.asarray(image).reshape(wanted.rows, wanted.columns, wanted.channels)
    return pixels.transpose(2, 0, 1) if wanted.channels_first else pixels


def read_mask(path: Path, wanted: ImageFormat) -> Values:
    """Each pixel's colour as 0xRRGGBB. A grey value of 16 bits that no colour has is negative."""
    from PIL import Image, ImageOps

    with _opened(path) as image:
        if image.format == "JPEG":
            raise BadFormatError(f"{path} is a JPEG, which blurs a mask's labels. Save masks as PNG.")
        mask = _resized(ImageOps.exif_transpose(image), wanted, Image.Resampling.NEAREST)
        if mask.mode[0] in "IF":
            grey = np.asarray(mask).astype(np.int32)
            return np.where(grey < 256, grey * 0x010101, -grey)
        colours: Values = np.asarray(mask.convert("RGBA"))[..., :3] @ np.array([1 << 16, 1 << 8, 1], np.int32)
        return colours


def _resized(image: Image.Image, wanted: ImageFormat, resampling: Image.Resampling) -> Image.Image:
    from PIL import ImageOps

    size = wanted.columns, wanted.rows
    if wanted.resize == "crop" and wanted.exact_resize:
        if max(image.size) > _LONGEST_RATIO * min(image.size):  # all of it, resized, could fill the memory
            width, height = (min(side, _LONGEST_RATIO * min(image.size)) for side in image.size)
            image = ImageOps.fit(image, (width, height))
        width, height = (side * round(wanted.rows / wanted.share) // min(image.size) for side in image.size)
        left, top = (width - wanted.columns) // 2, (height - wanted.rows) // 2
        return image.resize((width, height), resampling).crop((left, top, left + wanted.columns, top + wanted.rows))
    if wanted.resize == "crop":
        return ImageOps.fit(image, size, resampling, bleed=(1 - wanted.share) / 2)
    return image.resize(size, resampling)


def _warn_if_dim(brightest: float, path: object) -> None:
    if brightest < _FEWEST_LEVELS:
        _LOG.warning("%s is so dim that 8 bits keep only %d levels of it. Scale its values up.", path, brightest + 1)


def _as_seen(image: Image.Image, path: object, wanted: ImageFormat) -> Image.Image:
    """In 8 bits or else as floats, and on white where it is transparent."""
    from PIL import Image

    if image.mode[0] in "IF":
        values, top = np.asarray(image), 1 if image.mode == "F" else 2**16 - 1
        if wanted.high_bit_depth and np.isfinite(values).all():
            return Image.fromarray((values / top).astype(np.float32))
        if image.mode == "I" and image.format == "TIFF" and values.max() < 256:  # 32 bits say nothing of the range
            top = 255
        if not 0 <= values.min() <= values.max() <= top:
            raise BadFormatError(f"{path} has values from {values.min():g} to {values.max():g}, not from 0 to {top}.")
        _warn_if_dim(float(values.max()) * 255 // top, path)
        return Image.fromarray(np.rint(values * (255 / top)).astype(np.uint8))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image


@contextmanager
def _opened(path: Path | _Bytes) -> Iterator[Image.Image]:
    from PIL import Image, UnidentifiedImageError

    too_large = BadFormatError(
        f"{path} is too large. An image may have {MOST_PIXELS:,} pixels, {LONGEST_SIDE:,} along a side, and "
        f"{MOST_BYTES:,} bytes."
    )
    try:
        if (len(path.content) if isinstance(path, _Bytes) else path.stat().st_size) > MOST_BYTES:
            raise too_large
        Image.init()
        # Given a name, Pillow maps a plain TIFF into memory, and garbles it if it is turned.
        with path.open("rb") as file, Image.open(file, formats=[n for n in _FORMATS if n in Image.OPEN]) as image:
            if image.width * image.height > MOST_PIXELS or max(image.size) > LONGEST_SIDE:
                raise too_large
            yield image
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        raise BadFormatError(f"{path} is not an image that can be read. Replace it, or move it away.") from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        cause = getattr(error, "strerror", None) or error
        raise BadFormatError(f"{path} can't be read: {cause}. Replace it, or move it away.") from None
