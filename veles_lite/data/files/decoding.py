"""One image file's header and values. tifffile reads TIFFs, and Pillow all others."""

from __future__ import annotations

import io
import math
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from veles_lite.array import Values
from veles_lite.errors import BadFormatError

if TYPE_CHECKING:
    from PIL import Image

    from veles_lite.data.files.tiffs import Tiff

MOST_PIXELS, LONGEST_SIDE, MOST_BYTES = 80_000_000, 65_535, 2**30
_MOST_PAGES_IN_MEMORY, _MOST_GROWTH = 1024, 1024
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM", "JPEG2000")
_TIFF_MARKS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_GREY_MODES = ("1", "L", "LA", "La")
_ORIENTATION = 274
SIDEWAYS = (5, 6, 7, 8)
"""The orientations that swap rows and columns."""
_TURNS = {
    2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE", 6: "ROTATE_270", 7: "TRANSVERSE",
    8: "ROTATE_90",
}  # fmt: skip
# What the libraries raise for a damaged file. The codecs' errors are RuntimeErrors.
_DAMAGE = (
    OSError,
    SyntaxError,
    ValueError,
    EOFError,
    RuntimeError,
    LookupError,
    TypeError,
    ArithmeticError,
    struct.error,
)


@dataclass(frozen=True)
class InMemory:
    """A file's content. It may be a stranger's, so it gets the strictest limits."""

    name: str
    content: bytes

    def open(self, mode: str, buffering: int = -1) -> IO[bytes]:
        return io.BytesIO(self.content)

    def __str__(self) -> str:
        return self.name


File = Path | InMemory


@dataclass(frozen=True)
class Header:
    """Of the upright image."""

    rows: int
    columns: int
    channels: int
    """Without transparency."""
    dtype: np.dtype[Any]
    planes: int = 1
    """Of a stack: its depths and times, but not its channels."""


def imread(path: str | os.PathLike[str]) -> Values:
    """An image file's own values, in its own number type, and upright.

    The shape is rows × columns, and then colours if it has any. A TIFF's pages come first, as do the times, depths
    and channels of a hyperstack. A palette's colours are looked up, unless ImageJ has only tinted the values by it.

    Examples:
        >>> import tempfile, tifffile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     tifffile.imwrite(f"{folder}/stack.tif", np.full((5, 32, 48), 4095, np.uint16), compression="lzw")
        ...     stack = imread(f"{folder}/stack.tif")
        >>> stack.shape, stack.dtype
        ((5, 32, 48), dtype('uint16'))
    """
    if not isinstance(path, str | os.PathLike):
        raise BadFormatError(f"imread takes a path, not {path!r:.60}.")
    with opened(Path(path).expanduser()) as image:
        return image.values()


def read_planes(path: Path) -> Values:
    """A file's own values, as (planes, rows, columns, channels)."""
    with opened(path) as image:
        return image.planes() if isinstance(image, TiffImage) else np.atleast_3d(image.frame())[None]


def turned(image: Image.Image, orientation: int) -> Image.Image:
    """Pillow's `exif_transpose` also writes the other tags anew, and fails on odd ones."""
    from PIL import Image

    return image.transpose(Image.Transpose[_TURNS[orientation]]) if orientation in _TURNS else image


class PillowImage:
    def __init__(self, image: Image.Image, file: IO[bytes] | None = None) -> None:
        self.image, self._file = image, file
        self.is_jpeg = image.format in ("JPEG", "MPO")
        self._stored_as = str(getattr(image, "tile", ""))
        self.has_deep_colours = image.format == "PNG" and image.mode[0] != "I" and ";16" in self._stored_as
        """Pillow would keep only their upper bytes."""

    def header(self) -> Header:
        image = self.image
        # A PNG's getexif would decode it, in case the tags come last. A TIFF's size is upright already.
        has_tags = image.format != "TIFF" and (image.format != "PNG" or "exif" in image.info)
        lies_sideways = has_tags and self.orientation() in SIDEWAYS
        rows, columns = image.size if lies_sideways else image.size[::-1]
        deep = np.uint16 if self.has_deep_colours or image.mode.startswith("I;16") else np.uint8
        dtype = {"F": np.float32, "I": np.uint16 if image.format == "PPM" else np.int32}.get(image.mode, deep)
        grey = image.mode in _GREY_MODES or image.mode[0] in "IF" or (self.has_deep_colours and "LA" in self._stored_as)
        return Header(rows, columns, 1 if grey else 3, np.dtype(dtype))

    def orientation(self) -> int:
        """As EXIF numbers it."""
        number: int = self.image.getexif().get(_ORIENTATION, 1)
        return number

    def upright(self) -> Image.Image:
        self.image.load()
        return turned(self.image, self.orientation())

    def values(self) -> Values:
        count = 1 if self.is_jpeg or self.has_deep_colours else getattr(self.image, "n_frames", 1)
        if count * self.image.width * self.image.height > MOST_PIXELS:
            raise ValueError(f"its frames have more than {MOST_PIXELS:,} pixels")
        frames = []
        for number in range(count):
            self.image.seek(number)
            frames.append(self.frame())
        return np.stack(frames) if frames[1:] else frames[0]

    def frame(self) -> Values:
        if self.has_deep_colours:
            return self._deep_colours()
        dtype, image = self.header().dtype, self.upright()
        if image.mode not in ("1", "L", "LA", "RGB", "RGBA") and image.mode[0] not in "IF":
            image = image.convert("RGBA" if image.has_transparency_data else "RGB")
        return np.array(image, None if image.mode == "1" else dtype)

    def _deep_colours(self) -> Values:
        import imagecodecs
        from PIL import Image

        assert self._file is not None
        orientation = self.orientation()
        self._file.seek(0)
        values: Values = imagecodecs.png_decode(self._file.read())
        if orientation not in _TURNS:
            return values
        channels = (turned(Image.fromarray(channel), orientation) for channel in np.moveaxis(values, 2, 0))
        return np.dstack([*map(np.asarray, channels)])


class TiffImage:
    def __init__(self, tiff: Tiff) -> None:
        self.tiff, self.is_jpeg = tiff, tiff.is_jpeg

    def header(self) -> Header:
        tiff = self.tiff
        sizes = {
            name: math.prod(n for n, own in zip(tiff.shape, tiff.axes, strict=True) if own == name) for name in "CYXS"
        }
        channels, planes = (
            sizes["C"] * (sizes["S"] - tiff.has_alpha),
            math.prod(tiff.shape) // math.prod(sizes.values()),
        )
        return Header(
            sizes["Y"], sizes["X"], channels, np.dtype(np.uint8) if tiff.dtype == bool else tiff.dtype, planes
        )

    def values(self) -> Values:
        return self.tiff.read()

    def planes(self) -> Values:
        """(planes, rows, columns, channels), with transparency as the last channel."""
        tiff, header, values = self.tiff, self.header(), self.tiff.read()
        values = values * np.uint8(255) if values.dtype == bool else values
        order = sorted(range(values.ndim), key=lambda axis: "YXCS".find(tiff.axes[axis]))
        planes = values.transpose(order).reshape(header.planes, header.rows, header.columns, -1)
        if tiff.has_alpha and tiff.is_premultiplied:
            white = 1 if planes.dtype.kind == "f" else np.iinfo(planes.dtype).max
            planes[..., :-1] = np.minimum(white, planes[..., :-1] / np.maximum(planes[..., -1:] / white, 1e-9))
        return planes


@contextmanager
def opened(path: File, *, tinted: bool = False) -> Iterator[PillowImage | TiffImage]:
    """What is too large is refused by its header. Any damage, also while it is decoded, names the file.

    If `tinted`, an 8-bit image from ImageJ has the colours that it shows.
    """
    from PIL import Image, UnidentifiedImageError

    try:
        size = len(path.content) if isinstance(path, InMemory) else path.stat().st_size
        with path.open("rb") as file:
            if tiff := _as_tiff(path, file, size, tinted):
                yield TiffImage(tiff)
                return
            if size > MOST_BYTES:
                raise _too_large(path)
            Image.init()
            # Given a name, Pillow maps a plain TIFF into memory, and garbles it if it is turned.
            with Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN]) as image:
                if image.width * image.height > MOST_PIXELS or max(image.size) > LONGEST_SIDE:
                    raise _too_large(path)
                yield PillowImage(image, file)
    except Image.DecompressionBombError:
        raise _too_large(path) from None
    except UnidentifiedImageError:
        raise BadFormatError(f"{path} is not an image that can be read. Replace it, or move it away.") from None
    except MemoryError:
        raise BadFormatError(f"{path} doesn't fit into the memory.") from None
    except _DAMAGE as error:
        cause = getattr(error, "strerror", None) or error
        raise BadFormatError(f"{path} can't be read: {cause}. Replace it, or move it away.") from None


def _as_tiff(path: File, file: IO[bytes], size: int, tinted: bool) -> Tiff | None:
    """None for what Pillow is to read."""
    is_tiff = file.read(4) in _TIFF_MARKS
    file.seek(0)
    if not is_tiff:
        return None
    from veles_lite.data.files.tiffs import Tiff

    in_memory = isinstance(path, InMemory)
    tiff = Tiff(file, _MOST_PAGES_IN_MEMORY if in_memory else None, tinted)
    values, is_stack = max(math.prod(tiff.shape), tiff.largest_tile), tiff.axes not in ("YX", "YXS")
    if in_memory and (values > MOST_PIXELS * (4 if "S" in tiff.axes else 1) or max(tiff.shape) > LONGEST_SIDE):
        raise _too_large(path)
    if values * tiff.dtype.itemsize > (most := MOST_BYTES if in_memory else max(MOST_BYTES, _MOST_GROWTH * size)):
        raise BadFormatError(f"{path} is too large. A TIFF of {size:,} bytes may unpack to {most:,}.")
    # Pillow converts colours, and checks a nested JPEG's size before it decodes that.
    if tiff.has_plain_colours and not (in_memory and tiff.nests_images):
        return tiff
    if is_stack:
        raise ValueError("a stack must be grey or RGB" + ", and not compressed as JPEG or the like" * in_memory)
    file.seek(0)
    return None


def _too_large(path: File) -> BadFormatError:
    return BadFormatError(
        f"{path} is too large. An image may have {MOST_PIXELS:,} pixels, {LONGEST_SIDE:,} along a side, and "
        f"{MOST_BYTES:,} bytes. Only TIFF files on a disk may be larger."
    )
