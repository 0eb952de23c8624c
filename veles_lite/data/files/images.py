"""Image files: finding them, surveying them, and choosing one format for all."""

from __future__ import annotations

import logging
import math
import os
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np

from veles_lite.array import Values
from veles_lite.data.files import jpegs, pixels
from veles_lite.data.files.decoding import File, Header, InMemory, imread, opened
from veles_lite.data.files.loaded import in_natural_order
from veles_lite.data.files.spool import with_progress
from veles_lite.data.preprocessing import ImageFormat
from veles_lite.errors import BadFormatError

TIFF_SUFFIXES = (".tif", ".tiff", ".btf", ".tf8", ".lsm", ".stk")
SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".avif", ".ppm", ".pgm", ".jp2", *TIFF_SUFFIXES)
# Passing over these in silence would lose a part of the data.
_UNREADABLE = (".heic", ".heif", ".jxl", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".dcm")
_SYSTEM_FOLDERS = ("__MACOSX", "@eaDir")
_CROP_SIDE, _DEFAULT_SIDE = 128, 64
_FILES_A_TASK, _TASKS_A_THREAD, _VALUES_AHEAD = 4, 4, 2**26
_LOG = logging.getLogger("veles_lite.data")


def entries(folder: Path) -> list[Path]:
    """A folder's entries, without hidden and system files."""
    return [folder / name for name in in_natural_order(entry.name for entry in _scan(folder))]


def subfolders_of(folder: Path) -> list[Path]:
    return [folder / name for name in in_natural_order(entry.name for entry in _scan(folder) if entry.is_dir())]


def images_in(folder: Path, *, deep: bool = True) -> list[Path]:
    """If `deep`, those in its subfolders too."""
    is_folder = {entry.name: entry.is_dir() for entry in _scan(folder) if entry.is_dir() or _is_image(entry)}
    found = []
    for name in in_natural_order(is_folder):
        if not is_folder[name]:
            found.append(folder / name)
        elif deep:
            found += images_in(folder / name)
    return found


def other_files_in(folder: Path) -> Iterator[Path]:
    """Those that `images_in` passes over."""
    for entry in _scan(folder):
        if entry.is_dir():
            yield from other_files_in(folder / entry.name)
        elif not _is_image(entry):
            yield folder / entry.name


def _scan(folder: Path) -> list[os.DirEntry[str]]:
    """Such entries know their kinds, where each `Path` would have to ask the system."""
    try:
        found = [entry for entry in os.scandir(folder) if entry.name[0] != "." and entry.name not in _SYSTEM_FOLDERS]
        links = [Path(entry) for entry in found if entry.is_symlink() and entry.is_dir()]
    except OSError as error:
        raise BadFormatError(f"{error.filename} can't be read: {error.strerror}.") from None
    for link in links:
        if folder.resolve().is_relative_to(link.resolve()):
            raise BadFormatError(f"{link} leads back to a folder that holds it, so its images would count many times.")
    return found


def _is_image(file: os.DirEntry[str]) -> bool:
    if (name := file.name.lower()).endswith(_UNREADABLE):
        raise BadFormatError(
            f"{file.path} is in a format that can't be read. Convert it to JPEG or PNG, or move it away."
        )
    return name.endswith(SUFFIXES)


def survey(paths: Sequence[File]) -> list[Header]:
    """It reads only headers, and so refuses early."""
    with warnings.catch_warnings(action="ignore"):
        return [jpegs.untagged_header(path) or _header(path) for path in paths]


def _header(path: File) -> Header:
    with opened(path, tinted=True) as image:
        return image.header()


def fitting_format(
    paths: Sequence[Path], masks: Sequence[Path], size: tuple[int, int] | None, channels: int | None, resize: str
) -> ImageFormat:
    """By default, small images that are all alike keep their size, and all keep their channels and their bits.

    Others shrink, but those with masks are cut into crops.
    """
    found = survey(paths)
    sizes = {(header.rows, header.columns) for header in found}
    is_kept = size is None and len(sizes) == 1 and math.prod(min(sizes)) <= _CROP_SIDE**2
    if is_kept:
        size = sizes.pop()
    elif size is None and masks and resize == "stretch":
        rows, columns = (min(_CROP_SIDE, *sides) for sides in zip(*sizes, strict=True))
        size, resize = (rows, columns), "none"
    # A stack is one sample, unless its mask is a stack too.
    planes = 1 if any(header.planes > 1 for header in survey(masks)) else _common(paths, found, "planes")
    own = max(header.channels for header in found)
    own = own if all(header.channels in (1, 3) for header in found) else _common(paths, found, "channels")
    deep = _keeps_depth(paths, found)
    return ImageFormat(
        *(size or (_DEFAULT_SIDE, _DEFAULT_SIDE)), planes * (channels or own), resize,
        high_bit_depth=deep, deep_colours=deep and own > 1, planes=planes, own_scale=is_kept,
        quick_resize=not (is_kept or masks or deep),  # it may shift an edge by part of a pixel
    )  # fmt: skip


def _common(paths: Sequence[Path], found: Sequence[Header], what: str) -> int:
    counts: list[int] = [getattr(header, what) for header in found]
    for path, count in zip(paths, counts, strict=True):
        if count != counts[0]:
            raise BadFormatError(f"{path} has {count} {what}, but {paths[0]} has {counts[0]}. They must be alike.")
    return counts[0]


def _keeps_depth(paths: Sequence[Path], found: Sequence[Header]) -> bool:
    """Where types are mixed, each one's white is the same. Floats must then lie from 0 to 1."""
    shallow = [path for path, header in zip(paths, found, strict=True) if header.dtype == np.uint8]
    floats = [path for path, header in zip(paths, found, strict=True) if header.dtype.kind == "f"]
    for path in floats if len(floats) < len(paths) else ():
        pixels.require_shades(imread(path), 1, path)
    if not shallow:
        return True
    # Beside bytes, 32 bits are most likely numpy's default type, and say nothing of the range.
    if not floats and all(header.dtype.itemsize != 2 for header in found):
        return False
    _LOG.warning(
        "%d of the %d images have only 8 bits, such as %s. Their 255 counts as the others' white.",
        len(shallow), len(paths), shallow[0],
    )  # fmt: skip
    return True


def decoded(paths: Sequence[Path], read: Callable[[Path], Values], largest: int) -> Iterator[Values]:
    """The batches that `read` gives, a few joined at a time, decoded on all cores. None has over `largest` values."""
    count = min(16, os.cpu_count() or 1)
    ahead = max(1, min(_TASKS_A_THREAD * count, _VALUES_AHEAD // largest))
    step = max(1, min(_FILES_A_TASK, len(paths) // ahead, _VALUES_AHEAD // (largest * ahead)))

    def read_some(start: int) -> Values:
        return np.concatenate([*map(read, paths[start : start + step])]) if step > 1 else read(paths[start])

    def in_order() -> Iterator[Values]:
        tasks: deque[Future[Values]] = deque()
        with ThreadPoolExecutor(count) as threads:
            for start in range(0, len(paths), step):
                tasks.append(threads.submit(read_some, start))
                if len(tasks) == ahead:
                    yield tasks.popleft().result()
            while tasks:
                yield tasks.popleft().result()

    yield from with_progress(in_order(), "Decoding images", math.ceil(len(paths) / step))


def pixels_in(content: bytes, name: str) -> int:
    """From an image's header alone."""
    (header,) = survey([InMemory(name, content)])
    return header.planes * header.rows * header.columns * math.ceil(header.channels / 3)
