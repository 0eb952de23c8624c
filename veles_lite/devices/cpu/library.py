"""Shared libraries: keeping them in the cache, and loading them into the process."""

from __future__ import annotations

import ctypes
import hashlib
import os
import shutil
import sys
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path

from veles_lite.devices import cache, temporary
from veles_lite.devices.device import StaleBinaryError
from veles_lite.errors import DeviceError, VelesError

# macOS and Windows scan each new library, which is slow. On Linux a copy costs next to nothing, and spares a crash if
# the file is written over, or is deleted from another node.
LOADS_IN_PLACE = sys.platform != "linux"


class Library:
    """Its file in the cache is named by its digest, so whoever replaces that file writes the same bytes again."""

    def __init__(self, code: bytes) -> None:
        self.code, self.digest = code, hashlib.sha256(code).hexdigest()
        self._loaded: ctypes.CDLL | None = None

    @classmethod
    def find(cls, digest: str) -> Library | None:
        """The one in the cache, unless that is missing or damaged."""
        with suppress(OSError):
            if file := cache.read(_entry(digest), lambda file: True):
                with file:
                    library = cls(file.read())
                return library if library.digest == digest else None
        return None

    def store(self, entry: str | None = None) -> None:
        with suppress(VelesError):  # with nowhere to keep it, a library only costs time
            cache.write(entry or _entry(self.digest), [self.code]).close()

    def address(self, symbol: str) -> int:
        """It holds for as long as this object lives."""
        if self._loaded is None:
            self._loaded = self._load(ctypes.RTLD_LOCAL, _entry(self.digest))
            # A process has only so many memory maps. At exit, workers may still be running the code.
            weakref.finalize(self, _unload, ctypes.c_void_p(self._loaded._handle)).atexit = False  # noqa: SLF001
        return ctypes.addressof(ctypes.c_char.in_dll(self._loaded, symbol))

    def share(self, name: str) -> ctypes.CDLL:
        """Load it for good, and let later libraries use its symbols. On Windows they find it by its file's name."""
        entry = f"kernels/{self.digest}/{name}" if sys.platform == "win32" else _entry(self.digest)
        if LOADS_IN_PLACE and not self._lies_at(cache.cache_folder() / entry):
            self.store(entry)
        return self._load(ctypes.RTLD_GLOBAL, entry)

    def _lies_at(self, path: Path) -> bool:
        with suppress(OSError):
            return path.read_bytes() == self.code
        return False

    def _load(self, mode: int, entry: str) -> ctypes.CDLL:
        path = (cache.cache_folder() / entry).absolute()
        if LOADS_IN_PLACE and self._lies_at(path):
            with suppress(OSError):  # the system may run no code from there
                return ctypes.CDLL(os.fspath(path), mode)
        return self._load_a_copy(mode, path.name)

    def _load_a_copy(self, mode: int, name: str) -> ctypes.CDLL:
        try:
            folder = Path(tempfile.mkdtemp(dir=temporary.process_folder()))
            (folder / name).write_bytes(self.code)
        except OSError as error:
            raise DeviceError(f"a kernel can't be loaded: {error}. Set TMPDIR to a folder with room.") from None
        try:
            return ctypes.CDLL(os.fspath(folder / name), mode)
        except OSError as error:
            raise StaleBinaryError(f"a kernel can't be loaded: {error}") from None
        finally:
            shutil.rmtree(folder, ignore_errors=True)  # Windows keeps a loaded file


def _entry(digest: str) -> str:
    return f"kernels/{digest}.dll"


def _unload(handle: ctypes.c_void_p) -> None:
    if sys.platform == "win32":
        ctypes.windll.kernel32.FreeLibrary(handle)
    else:
        ctypes.CDLL(None).dlclose(handle)
