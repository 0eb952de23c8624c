"""Decoded data on its way to a memory-mapped file, so that its size is no matter of the host's memory."""

import functools
import hashlib
import math
import mmap
import os
import stat
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from veles_lite.array import Shape, Values
from veles_lite.data import rows
from veles_lite.devices import cache

Item = TypeVar("Item")


def with_progress(items: Iterable[Item], description: str, total: int | None) -> Iterable[Item]:
    if not sys.stderr.isatty():
        return items
    from rich.console import Console
    from rich.progress import track

    return track(items, description, total, console=Console(stderr=True), transient=True)


def spooled(pieces: Iterable[Values], shape: Shape, dtype: DTypeLike) -> Values:
    """The pieces one after another: in memory, or if they are large in a file that goes with the array."""
    if math.prod(shape) * np.dtype(dtype).itemsize <= rows.IN_MEMORY_BYTES:
        whole, done = np.empty(math.prod(shape), dtype), 0
        for piece in pieces:
            whole[done : (done := done + piece.size)] = piece.ravel()
        return whole.reshape(shape)
    with cache.write("decoded/spool", _as_bytes(pieces, dtype), keep=False) as file:
        return np.memmap(file, dtype, "r+", shape=shape)


def on_disk(pieces: Iterable[Any]) -> mmap.mmap:
    """The pieces' bytes, in a file that goes with the map."""
    with cache.write("decoded/spool", pieces, keep=False) as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def cached(subject: str, files: Sequence[Path], pieces: Iterable[Values], shape: Shape, dtype: DTypeLike) -> Values:
    """Like `spooled`, but kept until one of the files changes. The pieces are drawn only if they are needed."""
    stem = f"decoded/{_digest((subject, shape[1:]))}"
    entry, size = f"{stem}-{_digest(_stamps(files))}", math.prod(shape) * np.dtype(dtype).itemsize
    if not (file := cache.read(entry, lambda found: found.seek(0, os.SEEK_END) == size)):
        _remove_outdated(stem, entry)
        file = cache.write(entry, _as_bytes(pieces, dtype))
    with file:
        return np.memmap(file, dtype, "r", shape=shape)


def _stamps(files: Sequence[Path]) -> list[tuple[str, int, int]]:
    """Each file's true place, size and time. Resolving a path is slow, so a folder's files share that."""
    real_folder, stamps = functools.cache(os.path.realpath), []
    for path in files:
        folder, name = os.path.split(path)
        place, status = os.path.join(real_folder(folder), name), os.lstat(path)
        if stat.S_ISLNK(status.st_mode):
            place, status = os.path.realpath(path), os.stat(path)
        stamps.append((place, status.st_size, status.st_mtime_ns))
    return stamps


def _remove_outdated(stem: str, current: str) -> None:
    root = cache.cache_folder()
    with suppress(OSError):  # the cache may be read-only, or another run may have the file open
        for outdated in set(root.glob(f"{stem}-*")) - {root / current}:  # another rank may just have made that
            outdated.unlink()


def _as_bytes(pieces: Iterable[Values], dtype: DTypeLike) -> Iterator[bytes]:
    # Writing through the map would turn a full disk into a bus error.
    return (piece.astype(dtype, copy=False).tobytes() for piece in pieces)


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:24]
