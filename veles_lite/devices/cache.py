"""The cache on disk: compiled kernels and models, decoded data and downloads.

Entries are named like "kernels/3f9a". The cache may be deleted, read-only or full at any moment, so `read` and `write`
return open files, and what the cache can't take goes to a temporary folder.
"""

import hashlib
import logging
import math
import os
import stat
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from functools import cache, partial
from pathlib import Path
from typing import IO

import platformdirs

from veles_lite.devices.temporary import DAY, LockedFolder, process_folder, restore_process_folders, sweep
from veles_lite.errors import VelesError

LIMIT_BYTES = {"kernels": 2**30, "programs": 4 * 2**30, "decoded": 32 * 2**30}
# Entries used this recently outlast the limit. Removing a file that another node has mapped would crash its run.
_SPARED_SECONDS = DAY
_STARTED = time.time()
_DIGEST_BYTES = hashlib.sha256().digest_size
_NO_HOME = Path(os.devnull, "veles-lite")  # can't be made
_LOG = logging.getLogger("veles_lite.run")

_failures: dict[Path, OSError] = {}
_written_since_pruning: dict[Path, float] = {}


def cache_folder() -> Path:
    try:
        return Path(os.environ.get("VELES_LITE_CACHE") or platformdirs.user_cache_dir("veles-lite"))
    except RuntimeError:  # a container's user may have no home
        return _NO_HOME


def fetch(key: str, make: Callable[[], bytes], *, cheap: bool = False) -> bytes:
    """The kernel stored under the key. If it is missing or damaged, it is made and stored.

    What is `cheap` to make is worth no warning if the cache can't take it.
    """
    return find(key) or store(key, make(), cheap=cheap)


def find(key: str) -> bytes | None:
    def is_intact(file: IO[bytes]) -> bool:  # drivers crash on damaged binaries
        return file.read(_DIGEST_BYTES) == hashlib.sha256(file.read()).digest()

    restore_process_folders()  # for the compiler that is about to use one
    if file := read(_kernel_entry(key), is_intact):
        with suppress(OSError), file:
            return file.read()[_DIGEST_BYTES:]
    return None


def store(key: str, binary: bytes, *, cheap: bool = False) -> bytes:
    with suppress(VelesError):  # with nowhere to keep it, a kernel only costs time
        write(_kernel_entry(key), [hashlib.sha256(binary).digest() + binary], cheap=cheap).close()
    return binary


def read(entry: str, is_intact: Callable[[IO[bytes]], bool]) -> IO[bytes] | None:
    """The entry, open at its start, or None if it is missing or damaged."""
    root = cache_folder()
    _sweep_once(root)
    for folder in (cache_folder, _fallback_folder) if root in _failures else (cache_folder,):
        with suppress(OSError, VelesError), ExitStack() as unless_intact:
            file = unless_intact.enter_context((path := folder() / entry).open("rb"))
            if is_intact(file):
                with suppress(OSError):
                    os.utime(path)  # pruning goes by this time
                file.seek(0)
                unless_intact.pop_all()
                return file
    return None


def write(entry: str, chunks: Iterable[bytes], *, keep: bool = True, cheap: bool = False) -> IO[bytes]:
    """Writes the entry and returns it open. Without `keep`, the file has no name and goes when it is closed."""
    _sweep_once(cache_folder())
    return _filled(_Draft(entry, keep, cheap), chunks)


def write_private(entry: str, chunks: Iterable[bytes]) -> bool:
    """For what only this user may read, and only later runs have a use for. Says whether the cache took it."""
    with suppress(OSError):
        _filled(_PrivateDraft(entry, keep=True, cheap=True), chunks).close()
        return True
    return False


def _filled(draft: "_Draft", chunks: Iterable[bytes]) -> IO[bytes]:
    try:
        for chunk in chunks:
            draft.append(chunk)
    except BaseException:
        draft.discard()
        raise
    return draft.publish()


class _Draft:
    """An entry that is being written. If the cache fails, it moves to the temporary folder with what it has so far."""

    _file: IO[bytes]

    def __init__(self, entry: str, keep: bool, cheap: bool) -> None:
        self._entry, self._keep, self._cheap = entry, keep, cheap
        self._in_cache = True
        self._folder: LockedFolder | None = None
        for retries in (2, 1, 0):  # the cache may be deleted between making a folder and opening a file in it
            try:
                self._open(cache_folder())
                break
            except OSError as error:
                if not retries:
                    self._fall_back(error)

    def append(self, chunk: bytes) -> None:
        rest = memoryview(chunk)
        while rest:
            try:
                rest = rest[self._file.write(rest) :]
            except OSError as error:
                with ExitStack() as old:
                    if self._folder:
                        old.callback(self._folder.remove)
                    so_far = old.enter_context(self._file)
                    self._fall_back(error)
                    self._copy(so_far)

    def publish(self) -> IO[bytes]:
        if self._folder:
            size, path = self._file.tell(), Path(self._file.name)
            if sys.platform == "win32":  # which can't rename an open file
                self._file.close()
            # The cache may be gone, or on Windows a faster process may have mapped the entry. The draft serves then.
            with suppress(OSError):
                self._path.parent.mkdir(parents=True, exist_ok=True)
                path = path.replace(self._path)  # atomic, so processes can share the cache
            if self._file.closed:
                self._file = path.open("rb")
            self._folder.remove()
            _prune_if_due(self._path.parent, size)
        self._file.seek(0)
        return self._file

    def discard(self) -> None:
        self._file.close()
        if self._folder:
            self._folder.remove()

    def _open(self, root: Path) -> None:
        self._path = root / self._entry
        self._path.parent.mkdir(parents=True, exist_ok=True)
        # Unbuffered, so that a failed write leaves nothing in doubt.
        if self._keep:
            self._folder = LockedFolder(root / self._entry.partition("/")[0])
            self._file = (self._folder.path / "draft").open("w+b", buffering=0)
        else:
            self._file = tempfile.TemporaryFile(buffering=0, dir=self._path.parent)  # noqa: SIM115

    def _copy(self, source: IO[bytes]) -> None:
        try:
            source.seek(0)
            for block in iter(partial(source.read, 2**20), b""):
                self.append(block)
        except OSError as error:
            raise _nowhere_to_write(error) from None

    def _fall_back(self, error: OSError) -> None:
        if self._cheap:
            raise VelesError(f"{self._entry} can't be written ({error.strerror}).") from None
        if not self._in_cache:
            raise _nowhere_to_write(error) from None
        self._in_cache = False
        if _failures.setdefault(cache_folder(), error) is error:
            _LOG.warning(
                "%s, so this run uses a temporary folder. To keep kernels and data between runs, set VELES_LITE_CACHE "
                "to a writable folder with room.",
                _failure(),
            )
        try:
            self._open(_fallback_folder())
        except OSError as second:
            raise _nowhere_to_write(second) from None


class _PrivateDraft(_Draft):
    def _open(self, root: Path) -> None:
        super()._open(root)
        os.chmod(self._file.name, 0o600)

    def _fall_back(self, error: OSError) -> None:
        raise error


def _kernel_entry(key: str) -> str:
    return f"kernels/{hashlib.sha256(key.encode()).hexdigest()}"


def _fallback_folder() -> Path:
    return process_folder(executable=False) / "cache"


def _failure() -> str:
    if (root := cache_folder()) == _NO_HOME:
        return "This user has no home folder for the cache"
    return f"The cache in {root} can't be written ({_failures[root].strerror})"


def _nowhere_to_write(error: OSError) -> VelesError:
    return VelesError(
        f"{_failure()}, and the temporary folder fails too ({error.strerror}). "
        "Set VELES_LITE_CACHE or TMPDIR to a writable folder with room."
    )


@cache
def _sweep_once(root: Path) -> None:
    """Sweeps the folders with few entries. The kernels' folder waits for a run that compiles."""
    sweep(root / "processes")
    for section in ("decoded", "data"):
        sweep(root / section, DAY)


def _prune_if_due(section: Path, added_bytes: int) -> None:
    """Removes the least recently used entries beyond the section's limit."""
    if (limit := LIMIT_BYTES.get(section.name)) is None:
        return
    _written_since_pruning[section] = written = _written_since_pruning.get(section, math.inf) + added_bytes
    if written < limit / 64:
        return
    _written_since_pruning[section] = 0
    sweep(section, DAY)
    entries = sorted(_files(section))
    excess = sum(size for _, size, _ in entries) - limit
    # One process can write any number of models, each as large as its weights.
    spared_after = math.inf if section.name == "programs" else _STARTED - _SPARED_SECONDS
    for used, size, path in entries:
        if excess <= 0 or used > spared_after:
            break
        with suppress(OSError):
            os.unlink(path)
            excess -= size


def _files(folder: Path) -> Iterable[tuple[float, int, str]]:
    """The last use, size and path of each."""
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            with suppress(OSError):
                if stat.S_ISREG((status := entry.stat()).st_mode):
                    yield status.st_mtime, status.st_size, entry.path
