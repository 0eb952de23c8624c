"""Decoded data on its way to a memory-mapped file, so that its size is no matter of the host's memory."""

import hashlib
import math
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, TypeVar

import numpy as np
from numpy.typing import DTypeLike
from rich.console import Console
from rich.progress import track

from veles_lite.array import Shape, Values
from veles_lite.devices.cache import cache_folder
from veles_lite.errors import VelesError
from veles_lite.units.data import rows

Item = TypeVar("Item")


def with_progress(items: Iterable[Item], description: str, total: int | None) -> Iterable[Item]:
    return track(
        items, description, total, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()
    )


def spooled(pieces: Iterable[Values], shape: Shape, dtype: DTypeLike) -> Values:
    """The pieces one after another: in memory, or if they are large in a file that goes with the array."""
    if math.prod(shape) * np.dtype(dtype).itemsize <= rows.IN_MEMORY_BYTES:
        whole, done = np.empty(math.prod(shape), dtype), 0
        for piece in pieces:
            whole[done : (done := done + piece.size)] = piece.ravel()
        return whole.reshape(shape)
    with _writing() as folder, tempfile.TemporaryFile(dir=folder) as file:
        _fill(file, pieces, dtype)
        return np.memmap(file, dtype, "r+", shape=shape)


def cached(subject: str, files: Sequence[Path], pieces: Iterable[Values], shape: Shape, dtype: DTypeLike) -> Values:
    """Like `spooled`, but kept until one of the files changes. The pieces are drawn only if they are needed."""
    stamps = [(str(path.resolve()), (stat := path.stat()).st_size, stat.st_mtime_ns) for path in files]
    stem = _digest((subject, shape[1:]))
    with _writing() as folder:
        path = folder / f"{stem}-{_digest(stamps)}"
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if not _has_size(path, size):
            for outdated in set(folder.glob(f"{stem}-*")) - {path}:  # another rank may just have made that
                with suppress(OSError):  # another run may have it open
                    outdated.unlink()
            with tempfile.TemporaryDirectory(dir=folder) as drafts:
                with Path(drafts, stem).open("wb") as file:
                    _fill(file, pieces, dtype)
                if not _has_size(path, size):  # Windows can't replace what a faster process has mapped
                    Path(drafts, stem).replace(path)
        return np.memmap(path, dtype, "r", shape=shape)


def _has_size(path: Path, size: int) -> bool:
    return path.is_file() and path.stat().st_size == size


def _fill(file: IO[bytes], pieces: Iterable[Values], dtype: DTypeLike) -> None:
    # Writing through the map would turn a full disk into a bus error.
    for piece in pieces:
        file.write(piece.astype(dtype, copy=False).tobytes())
    file.flush()


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:24]


@contextmanager
def _writing() -> Iterator[Path]:
    folder = cache_folder() / "decoded"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield folder
    except OSError as error:
        raise VelesError(
            f"The decoded data can't be written into {folder}: {error.strerror}. Set VELES_LITE_CACHE to a folder "
            "with room."
        ) from None
