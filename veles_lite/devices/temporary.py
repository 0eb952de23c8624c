"""Temporary folders that a later run sweeps if their process is killed."""

import hashlib
import os
import shutil
import stat
import sys
import tempfile
import threading
import time
import weakref
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from veles_lite.devices import host
from veles_lite.errors import DeviceError

DAY = 24 * 3600
PREFIX = "veles-lite-process-"
# File locks may hold on one node only, so a folder's name says on which.
_NODE_PREFIX = f"{PREFIX}{hashlib.sha256(ascii(host.name()).encode()).hexdigest()[:8]}-"
_LOCK = ".lock"
# A compiler inside the process aborts it on a full disk.
_LEAST_FREE_BYTES = 16 * 2**20


class LockedFolder:
    """A new private folder, which `sweep` spares until `remove` is called or the process ends."""

    def __init__(self, parent: Path) -> None:
        parent.mkdir(parents=True, exist_ok=True)
        self.path = Path(tempfile.mkdtemp(prefix=_NODE_PREFIX, dir=parent.absolute()))
        self._locks: list[BinaryIO] = []
        # At exit finalizers run newest first, so a device finishes its launches before its folder goes.
        self.remove = weakref.finalize(self, _release, self.path, self._locks, os.getpid())
        self._locks.append(_new_lock(self.path))

    def restore(self) -> None:
        """Makes the folder again if it was deleted. The path stays, since PoCL remembers it."""
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        if not _is_own_folder(self.path):
            raise FileExistsError(f"{self.path} belongs to another user")
        if not any(self.path.glob(f"{_LOCK}*")):
            self.path.chmod(0o700)
            self._locks.append(_new_lock(self.path))
        os.utime(self.path)


_folders: dict[tuple[str | None, bool], LockedFolder] = {}
_mutex = threading.Lock()


def process_folder(preferred: str | None = None, *, executable: bool = True) -> Path:
    """A folder of this process alone, which exists on return and is removed at exit.

    It lies in the first that will do of `preferred`, the system's temporary folder and the cache. With `executable`,
    libraries can be loaded from it.
    """
    key = preferred, executable
    with _mutex:
        try:
            _folders[key].restore()
        except (KeyError, OSError):
            _folders[key] = _first_usable(preferred, executable)
        return _folders[key].path


def restore_process_folders() -> None:
    """Makes those again that were deleted."""
    with _mutex:
        for folder in _folders.values():
            with suppress(OSError):
                folder.restore()


def sweep_beside_own_folders() -> None:
    """After a child process was killed. It has had its folders where this process has."""
    for parent in {*_system_folder(), *(folder.path.parent for folder in [*_folders.values()])}:
        sweep(parent)


def sweep(parent: Path, idle_seconds: float = 30 * DAY) -> None:
    """Removes this user's folders whose process has ended. Where no lock can tell, they must have long been idle."""
    with suppress(OSError):
        for folder in [parent / name for name in os.listdir(parent) if name.startswith(PREFIX)]:
            with suppress(OSError):
                if _is_own_folder(folder) and _is_abandoned(folder, idle_seconds):
                    _remove(folder)


def _first_usable(preferred: str | None, executable: bool) -> LockedFolder:
    from veles_lite.devices.cache import cache_folder  # which imports this module

    failures = []
    for parent in [*([Path(preferred)] if preferred else []), *_system_folder(), cache_folder() / "processes"]:
        sweep(parent)
        try:
            folder = LockedFolder(parent)
            if executable and _is_noexec(parent):
                failures.append(f"{parent} is mounted noexec")
            elif shutil.disk_usage(parent).free < _LEAST_FREE_BYTES:
                failures.append(f"{parent} is full")
            else:
                return folder
            folder.remove()
        except OSError as error:
            failures.append(f"{parent}: {error.strerror}")
    raise DeviceError(
        f"No temporary folder can be used ({'; '.join(failures)}). "
        "Set TMPDIR or VELES_LITE_CACHE to a writable folder with room."
    )


def _system_folder() -> list[Path]:
    with suppress(OSError):
        folder = tempfile.gettempdir()
        named = folder in ("/tmp", *map(os.environ.get, ("TMPDIR", "TEMP", "TMP")))
        if named or Path(folder) != Path().resolve():  # the working directory is tempfile's last resort
            return [Path(folder)]
    return []


def _is_noexec(folder: Path) -> bool:
    return sys.platform == "linux" and bool(os.statvfs(folder).f_flag & os.ST_NOEXEC)


def _is_own_folder(path: Path) -> bool:
    status = path.lstat()
    return stat.S_ISDIR(status.st_mode) and (not hasattr(os, "getuid") or status.st_uid == os.getuid())


def _is_abandoned(folder: Path, idle_seconds: float) -> bool:
    if not (folder.name.startswith(_NODE_PREFIX) and (folder / _LOCK).exists()):
        return max(path.lstat().st_mtime for path in (folder, *folder.iterdir())) < time.time() - idle_seconds
    if sys.platform == "win32":
        (folder / _LOCK).unlink()  # refused while its owner has it open
        return True
    with (folder / _LOCK).open("r+b") as file:
        return _try_lock(file)


def _new_lock(folder: Path) -> BinaryIO:
    if sys.platform == "win32":
        return (folder / _LOCK).open("wb")
    # It gets its name once it is held, so that no sweep finds it free.
    file = (unheld := folder / f"{_LOCK}-unheld").open("wb")
    if _try_lock(file):
        unheld.replace(folder / _LOCK)
    return file


def _try_lock(file: BinaryIO) -> bool:
    # Importing filelock would add 60 ms to every start.
    with suppress(ImportError, OSError):
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def _release(folder: Path, locks: list[BinaryIO], owner: int) -> None:
    for lock in locks:
        lock.close()  # a forked child closes only its copy, which leaves the lock held
    if os.getpid() == owner:
        _remove(folder)


def _remove(folder: Path) -> None:
    with suppress(OSError):
        if _is_own_folder(folder):
            shutil.rmtree(folder, ignore_errors=True)
            if _is_own_folder(folder):  # Windows keeps open files. A free lock leaves them to the next sweep.
                (folder / _LOCK).touch()


def _forget_inherited_folders() -> None:
    global _mutex
    _mutex = threading.Lock()
    _folders.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_inherited_folders)
