"""TIFF files, through tifffile: every page, in the file's own number type."""

from __future__ import annotations

import math
import struct
from typing import IO, Any
from xml.etree import ElementTree

import numpy as np
import tifffile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from veles_lite.array import Values
from veles_lite.errors import shape_text

# Each file stands for itself: one that names others, as a microscope's may, doesn't get them opened.
_ALONE: dict[str, Any] = {"_multifile": False, "is_mmstack": False, "is_ndtiff": False}
_MOST_PLANES, _MOST_REUSE = 2**22, 16
_PREVIEWS = ("Thumbnail", "Label", "Macro", "Overview", "Map")
_JPEG = (COMPRESSION.JPEG, COMPRESSION.ALT_JPEG, COMPRESSION.JPEG_LOSSY)
_PLAIN_COLOURS = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.RGB, PHOTOMETRIC.PALETTE, PHOTOMETRIC.CFA)
_FLIPS = {2: "X", 3: "YX", 4: "Y", 6: "Y", 7: "YX", 8: "X"}
"""By orientation, the axes to reverse. From 5 on, rows and columns then change places."""


class Tiff:
    """An open file. Nothing is decoded before `read`. What is wrong with it raises a ValueError."""

    def __init__(self, file: IO[bytes], most_pages: int | None, tinted: bool) -> None:
        self._file = tifffile.TiffFile(file, **_ALONE)
        if most_pages:
            _require_little_work(self._file, most_pages)
        self._series = _images_in(self._file)
        first, page = self._series[0], self._series[0].keyframe
        self._page, self._orientation = page, page.tags.valueof("Orientation", 1)
        sizes = dict(enumerate(first.shape))
        self._stored_axes = first.axes
        if "Y" not in first.axes or "X" not in first.axes:
            raise ValueError(f"its {shape_text(first.shape)} values have no rows and columns")
        self._order = sorted(sizes, key=lambda axis: max(-1, "YXS".find(first.axes[axis])))
        if self._orientation in (5, 6, 7, 8):
            rows = self._order.index(first.axes.index("Y"))
            self._order[rows : rows + 2] = self._order[rows + 1], self._order[rows]
        self.shape = tuple(sizes[axis] for axis in self._order)
        self.axes = "".join(first.axes[axis] for axis in self._order).replace("XY", "YX")
        """tifffile's letter for each axis. It ends in YX, or with samples such as red, green and blue in YXS."""
        self.dtype: np.dtype[Any] = first.dtype.newbyteorder("=")
        if self._series[1:]:
            self.shape, self.axes = (len(self._series), *self.shape), f"I{self.axes}"
        self._palette = self._colour_table(tinted and self.dtype.itemsize == 1)
        if self._palette is not None:
            self.dtype = self._palette.dtype
            self.shape, self.axes = self.shape + self._palette.shape[1:], self.axes + "S" * (self._palette.ndim - 1)

    @property
    def has_alpha(self) -> bool:
        extra, samples = tuple(self._page.extrasamples), self._page.samplesperpixel
        return (
            samples in (2, 4)
            and "C" not in self.axes
            and extra in ((EXTRASAMPLE.ASSOCALPHA,), (EXTRASAMPLE.UNASSALPHA,))
        )

    @property
    def is_premultiplied(self) -> bool:
        return EXTRASAMPLE.ASSOCALPHA in self._page.extrasamples

    @property
    def has_plain_colours(self) -> bool:
        """False for those that need converting, such as CMYK and Lab."""
        page = self._page
        return page.photometric in _PLAIN_COLOURS or (page.photometric == PHOTOMETRIC.YCBCR and self.is_jpeg)

    @property
    def is_jpeg(self) -> bool:
        return self._page.compression in _JPEG

    @property
    def nests_images(self) -> bool:
        """Whether its strips or tiles are image files, which state sizes of their own."""
        return any(series.keyframe.compression in tifffile.TIFF.IMAGE_COMPRESSIONS for series in self._series)

    @property
    def largest_tile(self) -> int:
        """In values. A tile may be far larger than its image."""
        return max(math.prod(series.keyframe.chunks) for series in self._series)

    def read(self) -> Values:
        if self._series[1:]:
            stored = np.empty((len(self._series), *self._series[0].shape), self._series[0].dtype.newbyteorder("="))
            for place, series in enumerate(self._series):
                stored[place] = series.asarray()
        else:
            stored = self._series[0].asarray()[None]
        if stored.shape[1:] != self._series[0].shape:
            raise ValueError("some of its pages are missing")
        flipped = np.flip(
            stored, tuple(1 + self._stored_axes.index(name) for name in _FLIPS.get(self._orientation, ""))
        )
        values = flipped.transpose(0, *(1 + axis for axis in self._order))
        values = values if self._palette is None else self._palette[values.view(f"u{values.itemsize}")]
        return np.ascontiguousarray(values, self.dtype).reshape(self.shape)

    def _colour_table(self, tinted: bool) -> Values | None:
        """What each stored number stands for. ImageJ's tables only tint measurements."""
        page, only_tints = self._page, self._file.is_imagej or self._file.is_lsm
        if (only_tints and (not tinted or "C" in self.axes)) or self.dtype.kind not in "bu" or page.samplesperpixel > 1:
            return None
        if page.photometric == PHOTOMETRIC.MINISWHITE and self.dtype.itemsize <= 2:
            return np.arange(2**page.bitspersample)[::-1].astype(self.dtype)
        if page.photometric != PHOTOMETRIC.PALETTE or page.colormap is None:
            return None
        colours = page.colormap.T
        if self.dtype.itemsize == 1:  # some programs leave out the scaling to 16 bits
            colours = (colours >> 8 if colours.max() > 255 else colours).astype(np.uint8)
        table: Values = colours[:, 0] if (colours == colours[:, :1]).all() else colours
        return table


def _require_little_work(file: tifffile.TiffFile, most_pages: int) -> None:
    """A small file can name any number of pages, and the same bytes for each of their strips."""
    count = stored = 0
    for page in file.pages:
        count, stored = count + 1 + len(page.subifds or ()), stored + sum(page.databytecounts)
        if count > most_pages:
            raise ValueError(f"it has more than {most_pages:,} pages")
        if stored > _MOST_REUSE * file.filehandle.size:
            raise ValueError("its strips are larger than the file")


def _images_in(file: tifffile.TiffFile) -> list[tifffile.TiffPageSeries]:
    """The series that hold its data, which are all alike. tifffile would pass over what is missing, or give zeros."""
    if not file.pages:
        raise ValueError("it has no pages")
    file.filehandle.seek(file.pages.next_page_offset or 0)
    if any(file.filehandle.read(struct.calcsize(file.tiff.offsetformat))) and not file.is_scanimage:
        raise ValueError(f"it breaks off after page {len(file.pages):,}")
    if file.is_ome and _planes_in(file.ome_metadata or "") > _MOST_PLANES:
        raise ValueError(f"it describes more than {_MOST_PLANES:,} planes")
    first, *others = file.series
    found = [first, *(own for own in others if not own.keyframe.is_reduced and own.name not in _PREVIEWS)]
    found = found[1:] if first.keyframe.is_reduced and found[1:] else found
    for series in found:
        if series.dtype is None or not series.size:
            raise ValueError("it holds no pixels of a known type")
        if (series.shape, series.dtype) != (found[0].shape, found[0].dtype):
            forms = [f"{shape_text(own.shape)} {own.dtype}" for own in (found[0], series)]
            raise ValueError(f"it holds images of {forms[0]} and of {forms[1]}, which make no stack")
        if series.kind == "ome" and any(page is None for page in series):
            raise ValueError("some of its pages are missing")
    planes = sum(series.size // series.keyframe.size for series in found)
    if not file.is_ome and planes < (promised := (file.imagej_metadata or {}).get("images", 0)):
        raise ValueError(f"it holds {planes:,} of its {promised:,} pages")
    return found


def _planes_in(ome: str) -> int:
    """tifffile makes a list of as many entries as the description asks for."""
    try:
        elements = [element.attrib for element in ElementTree.fromstring(ome).iter()]
    except ElementTree.ParseError:
        return 0
    sized = (math.prod(abs(int(own.get(f"Size{axis}", 1))) for axis in "ZCT") for own in elements if "SizeZ" in own)
    counts = (abs(int(own.get(name, 0))) for own in elements for name in ("NumPlanes", "PlaneCount"))
    return max(sum(sized), sum(counts))
