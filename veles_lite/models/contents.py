"""A model's files, each read once."""

import glob
import os
from pathlib import Path

import numpy as np

from veles_lite.array import Values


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

    def has(self, name: str) -> bool:
        return bool(self.matching(glob.escape(name)))

    def was_read(self, name: str) -> bool:
        return name in self._data

    def read(self, name: str) -> Values:
        """The file's bytes. It raises OSError as `open` does."""
        if name not in self._data:
            self._data[name] = np.fromfile(self.folder / name, np.uint8)
            self._data[name].flags.writeable = False
        return self._data[name]
