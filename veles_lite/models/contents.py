"""A model's files, each read once and kept, so that what was hashed is what is loaded, however late."""

from __future__ import annotations

import glob
import hashlib
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypedDict

import numpy as np

from veles_lite.array import Values
from veles_lite.models.background import in_parallel, pieces


class Findings(TypedDict):
    """All that was learnt of a folder. Whatever was made from it follows from these."""

    matches: dict[str, list[str]]
    files: dict[str, tuple[int, list[str]]]
    """The size of each that was read, and the digests of its pieces."""


class Contents:
    """The files in a folder, as they were when each was first asked for."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._data: dict[str, Values] = {}
        self._matches: dict[str, list[str]] = {}

    def matching(self, pattern: str) -> list[str]:
        if pattern not in self._matches:
            names = glob.glob(pattern, root_dir=self.folder)
            self._matches[pattern] = sorted(name for name in names if os.path.isfile(self.folder / name))
        return self._matches[pattern]

    def was_matched(self, pattern: str) -> bool:
        return pattern in self._matches

    def has(self, name: str) -> bool:
        return bool(self.matching(glob.escape(name)))

    def was_read(self, name: str) -> bool:
        return name in self._data

    def read(self, name: str) -> Values:
        """The file's bytes. It raises OSError as `open` does."""
        if name not in self._data:
            self._data[name] = np.fromfile(self.folder / name, np.uint8)
        data = self._data[name].view()
        data.flags.writeable = False
        return data

    def findings(self) -> Findings:
        files = {
            name: (len(data), in_parallel([partial(_digest, data[piece]) for piece in pieces(len(data))]))
            for name, data in self._data.items()
        }
        return {"matches": dict(self._matches), "files": files}

    def checks(self, findings: Findings) -> list[Callable[[], bool]]:
        """Jobs for any threads. If all say yes, it has read the same again. Otherwise it must be discarded."""
        checks: list[Callable[[], bool]] = [
            lambda: all(self.matching(pattern) == names for pattern, names in findings["matches"].items())
        ]
        for name, (size, digests) in findings["files"].items():
            self._data[name] = np.empty(size, np.uint8)
            checks.append(partial(self._has_size, name, size))
            checks += [partial(self._reads_as, name, *own) for own in zip(pieces(size), digests, strict=True)]
        return checks

    def _has_size(self, name: str, size: int) -> bool:
        try:
            return os.path.getsize(self.folder / name) == size
        except OSError:
            return False

    def _reads_as(self, name: str, piece: slice, digest: str) -> bool:
        data = self._data[name][piece]
        try:
            with open(self.folder / name, "rb") as file:
                file.seek(piece.start)
                return file.readinto(data.data) == len(data) and _digest(data) == digest
        except OSError:
            return False


def _digest(data: Values) -> str:
    return hashlib.sha256(data.data).hexdigest()
